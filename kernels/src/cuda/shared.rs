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

/// The `struct Shared` of one kernel, laid out as C++ lays it out.
#[derive(Default)]
pub(super) struct Shared {
    fields: String,
    end: usize,
    alignment: usize,
}

impl Shared {
    /// Adds an array of this shape, or one element if the shape is empty.
    pub fn field(mut self, element: Element, name: &str, shape: &[usize]) -> Self {
        let axes = String::from_iter(shape.iter().map(|size| format!("[{size}]")));
        _ = writeln!(self.fields, "  {} {name}{axes};", element.name());
        self.end = self.end.next_multiple_of(element.bytes()) + element.bytes() * shape.iter().product::<usize>();
        self.alignment = self.alignment.max(element.bytes());
        self
    }

    pub fn bytes(&self) -> usize {
        self.end.next_multiple_of(self.alignment.max(1))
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
