//! A kernel's shared memory. One list of fields gives both the C++ struct and the bytes that the launch asks for.

use std::fmt::Write;

/// The type of a field's elements.
#[derive(Clone, Copy)]
pub(super) enum Element {
    U8,
    U16,
    U32,
    U64,
    F32,
}

impl Element {
    fn name(self) -> &'static str {
        match self {
            Self::U8 => "u8",
            Self::U16 => "u16",
            Self::U32 => "u32",
            Self::U64 => "u64",
            Self::F32 => "float",
        }
    }

    fn bytes(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::U16 => 2,
            Self::U32 | Self::F32 => 4,
            Self::U64 => 8,
        }
    }
}

/// Every field starts at a multiple of this, as the widest load needs.
const ALIGNMENT: usize = 16;

/// The `struct Shared` of one kernel, laid out as C++ lays it out.
#[derive(Default)]
pub(super) struct Shared {
    fields: String,
    bytes: usize,
}

impl Shared {
    /// Adds an array of this shape, or one element if the shape is empty.
    pub fn add(&mut self, element: Element, name: &str, shape: &[usize]) {
        let axes = String::from_iter(shape.iter().map(|size| format!("[{size}]")));
        _ = writeln!(self.fields, "  alignas({ALIGNMENT}) {} {name}{axes};", element.name());
        self.bytes += (element.bytes() * shape.iter().product::<usize>()).next_multiple_of(ALIGNMENT);
    }

    /// As [`Self::add`], in a chain.
    pub fn field(mut self, element: Element, name: &str, shape: &[usize]) -> Self {
        self.add(element, name, shape);
        self
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The struct, and `block_shared()`, which gives the block's own. Nothing if there are no fields.
    pub fn declaration(&self) -> String {
        if self.fields.is_empty() {
            return String::new();
        }
        let mut code = format!("struct Shared {{\n{}}};\n", self.fields);
        _ = writeln!(code, "static_assert(sizeof(Shared) == {});", self.bytes());
        code + "DEVICE Shared& block_shared() { return *(Shared*)shared_memory(); }\n"
    }
}
