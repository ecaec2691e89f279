//! Writes the header of a GGUF file.

use serde_json::{Map, Value};

/// The bytes to which the header and each tensor are padded. It is the format's default.
pub const ALIGNMENT: usize = 32;
const VERSION: u32 = 3;

/// The types of a key's value, by their numbers in a file.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    U32 = 4,
    I32 = 5,
    F32 = 6,
    Bool = 7,
    Text = 8,
    Array = 9,
    U64 = 10,
    I64 = 11,
}

/// A tensor as a header lists it.
pub struct Listed<'a> {
    pub name: &'a str,
    /// Outermost axis first.
    pub shape: &'a [usize],
    /// The number of its type.
    pub type_id: u32,
    pub bytes: usize,
}

/// A header, and where the rest of its file goes.
pub struct Layout {
    pub header: Vec<u8>,
    /// The byte of the file at which each tensor starts.
    pub starts: Vec<u64>,
    pub file_bytes: u64,
}

/// The narrowest of the usual types that holds the value. Readers take no other for a key that they know.
fn kind_of(value: &Value) -> Kind {
    match value {
        Value::Bool(_) => Kind::Bool,
        Value::String(_) => Kind::Text,
        Value::Array(_) => Kind::Array,
        _ => match (value.as_u64(), value.as_i64()) {
            (Some(number), _) if u32::try_from(number).is_ok() => Kind::U32,
            (Some(_), _) => Kind::U64,
            (None, Some(number)) if i32::try_from(number).is_ok() => Kind::I32,
            (None, Some(_)) => Kind::I64,
            (None, None) => Kind::F32,
        },
    }
}

/// The same for all of an array's items. Whole numbers are signed there.
fn kind_of_items(items: &[Value]) -> Kind {
    let is_narrow = |item: &Value| item.as_i64().is_some_and(|number| i32::try_from(number).is_ok());
    match items.first().map(kind_of) {
        // The one list that a file may need and have nothing in is a tokenizer's merges.
        None => Kind::Text,
        Some(kind @ (Kind::Bool | Kind::Text | Kind::Array)) => kind,
        _ if items.iter().any(|item| kind_of(item) == Kind::F32) => Kind::F32,
        _ if items.iter().all(is_narrow) => Kind::I32,
        _ if items.iter().all(Value::is_u64) => Kind::U64,
        _ => Kind::I64,
    }
}

/// A header as it grows.
#[derive(Default)]
struct Writer(Vec<u8>);

impl Writer {
    fn u32(&mut self, number: u32) {
        self.0.extend(number.to_le_bytes());
    }

    /// A count, a length or an offset, all of which have 64 bits.
    fn size(&mut self, number: usize) {
        self.0.extend((number as u64).to_le_bytes());
    }

    fn text(&mut self, text: &str) {
        self.size(text.len());
        self.0.extend(text.as_bytes());
    }

    fn value(&mut self, kind: Kind, value: &Value) {
        let integer = || value.as_u64().or(value.as_i64().map(i64::cast_unsigned)).unwrap_or_default();
        match kind {
            Kind::U32 | Kind::I32 => self.u32(integer() as u32),
            Kind::U64 | Kind::I64 => self.0.extend(integer().to_le_bytes()),
            // JSON has no number that is not finite, and reads one as a null.
            Kind::F32 => self.0.extend((value.as_f64().unwrap_or(f64::NAN) as f32).to_le_bytes()),
            Kind::Bool => self.0.push(value.as_bool().unwrap_or_default().into()),
            Kind::Text => self.text(value.as_str().unwrap_or_default()),
            Kind::Array => {
                let items = value.as_array().map_or(&[][..], Vec::as_slice);
                let kind = kind_of_items(items);
                self.u32(kind as u32);
                self.size(items.len());
                items.iter().for_each(|item| self.value(kind, item));
            }
        }
    }
}

pub fn lay_out(keys: &Map<String, Value>, tensors: &[Listed]) -> Layout {
    let mut writer = Writer::default();
    writer.0.extend(b"GGUF");
    writer.u32(VERSION);
    writer.size(tensors.len());
    writer.size(keys.len());
    for (name, value) in keys {
        let kind = kind_of(value);
        writer.text(name);
        writer.u32(kind as u32);
        writer.value(kind, value);
    }
    let mut offsets = Vec::new();
    let mut data_bytes = 0;
    for tensor in tensors {
        writer.text(tensor.name);
        writer.u32(tensor.shape.len() as u32);
        tensor.shape.iter().rev().for_each(|&size| writer.size(size));
        writer.u32(tensor.type_id);
        writer.size(data_bytes);
        offsets.push(data_bytes);
        data_bytes += tensor.bytes.next_multiple_of(ALIGNMENT);
    }
    let mut header = writer.0;
    header.resize(header.len().next_multiple_of(ALIGNMENT), 0);
    let starts = offsets.into_iter().map(|offset| (header.len() + offset) as u64).collect();
    Layout { starts, file_bytes: (header.len() + data_bytes) as u64, header }
}
