//! The header of one GGUF file. Every count is held against the bytes that remain before anything is made of it.

use std::ops::Range;
use std::sync::Arc;

use safetensors::Dtype;
use serde_json::{Map, Value};

use crate::blocks::{BLOCK_TYPES, REFUSED};
use crate::catalog::{Element, Stored};
use crate::file::Mapped;

/// Limits far above any published file. They bound what a header can make us allocate.
const MOST_KEYS: u64 = 1 << 16;
const MOST_TENSORS: u64 = 1 << 20;
const MOST_ITEMS: u64 = 1 << 23;
const LONGEST_STRING: u64 = 64 << 20;
const MOST_NESTING: usize = 4;
const MOST_RANK: u64 = 8;

/// The fewest bytes that a value takes, by the number of its type.
const FEWEST_BYTES: [u64; 13] = [1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8];

/// What one file's header holds.
pub(super) struct Header {
    pub keys: Map<String, Value>,
    pub tensors: Vec<Stored>,
    /// Each key that is an array of 64-bit integers, as a tensor.
    pub long_arrays: Vec<Stored>,
}

/// A tensor as the header describes it, before its place in the file is checked.
struct Entry {
    element: Element,
    /// Outermost axis first, which is the reverse of the file's order.
    shape: Vec<usize>,
    /// Bytes from the start of the file's tensor data.
    offset: u64,
    /// Its length in bytes.
    size: u64,
}

/// A tensor's type, with the size of one of its blocks. A plain number is a block of one weight.
struct TensorType {
    element: Element,
    weights: u64,
    bytes: u64,
}

impl TensorType {
    fn from_id(id: u32) -> Read<Self> {
        let plain = |dtype, bytes| Self { element: Element::Plain(dtype), weights: 1, bytes };
        match id {
            0 => Ok(plain(Dtype::F32, 4)),
            1 => Ok(plain(Dtype::F16, 2)),
            24 => Ok(plain(Dtype::I8, 1)),
            25 => Ok(plain(Dtype::I16, 2)),
            26 => Ok(plain(Dtype::I32, 4)),
            27 => Ok(plain(Dtype::I64, 8)),
            28 => Ok(plain(Dtype::F64, 8)),
            30 => Ok(plain(Dtype::BF16, 2)),
            43 => Ok(plain(Dtype::F8_E4M3, 1)),
            _ => {
                let kind = BLOCK_TYPES.iter().find(|kind| kind.id == id).ok_or_else(|| unsupported(id))?;
                Ok(Self { element: Element::Blocks(kind), weights: kind.weights as u64, bytes: kind.bytes as u64 })
            }
        }
    }
}

/// The number of the type that a tensor was read with.
pub(crate) fn type_id(element: Element) -> u32 {
    let is_it = |&id: &u32| TensorType::from_id(id).is_ok_and(|kind| kind.element == element);
    (0..=u8::MAX.into()).find(is_it).expect("a GGUF file had this type")
}

/// The refusal of a tensor type that hipc does not read.
fn unsupported(id: u32) -> String {
    let refused = REFUSED.iter().find(|&&(refused, _)| refused == id);
    let name = refused.map_or("an unknown type", |&(_, name)| name);
    let known: Vec<_> = BLOCK_TYPES.iter().map(|kind| kind.name).collect();
    format!("{name} (type {id}) is not supported; hipc reads F32, F16, BF16, F8_E4M3, {}", known.join(", "))
}

/// Reads a header's fields one after another.
struct Cursor<'a> {
    bytes: &'a [u8],
    at: usize,
    /// The items of all arrays so far, which [`MOST_ITEMS`] bounds together.
    items: u64,
    /// Whether a field has reached past the end of the bytes.
    has_run_out: bool,
    /// The keys so far that are arrays of 64-bit integers, with where their items are.
    long_arrays: Vec<(String, Range<usize>)>,
}

/// What was read, or what is wrong with the file. The caller adds the file's name.
type Read<T> = Result<T, String>;

impl<'a> Cursor<'a> {
    fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, at: 0, items: 0, has_run_out: false, long_arrays: Vec::new() }
    }

    fn take<const N: usize>(&mut self) -> Read<[u8; N]> {
        let Some(taken) = self.bytes[self.at..].first_chunk() else {
            self.has_run_out = true;
            return Err(format!("cut short at byte {}", self.bytes.len()));
        };
        self.at += N;
        Ok(*taken)
    }

    fn u32(&mut self) -> Read<u32> {
        self.take().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Read<u64> {
        self.take().map(u64::from_le_bytes)
    }

    /// A count of things that each take at least `each` bytes.
    fn count(&mut self, what: &str, each: u64, most: u64) -> Read<usize> {
        let at = self.at;
        let count = self.u64()?;
        let size = self.bytes.len();
        let remaining = (size - self.at) as u64;
        if count > remaining / each {
            self.has_run_out = true;
            return Err(format!("cut short or damaged: {count} {what} at byte {at} exceed the file's {size} bytes"));
        }
        if count > most {
            return Err(format!("{count} {what} at byte {at} are past the limit of {most}"));
        }
        Ok(count as usize)
    }

    fn string(&mut self) -> Read<String> {
        let length = self.count("bytes of text", 1, LONGEST_STRING)?;
        self.at += length;
        Ok(String::from_utf8_lossy(&self.bytes[self.at - length..self.at]).into_owned())
    }

    /// A value of the type numbered `kind`, which lies inside `depth` arrays.
    fn value(&mut self, kind: u32, depth: usize) -> Read<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.take()?).into(),
            1 => i8::from_le_bytes(self.take()?).into(),
            2 => u16::from_le_bytes(self.take()?).into(),
            3 => i16::from_le_bytes(self.take()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.take()?).into(),
            6 => f64::from(f32::from_le_bytes(self.take()?)).into(),
            7 => (self.take()? != [0]).into(),
            8 => self.string()?.into(),
            9 if depth < MOST_NESTING => self.array(depth)?,
            9 => return Err(format!("arrays nest more than {MOST_NESTING} deep")),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.take()?).into(),
            12 => f64::from_le_bytes(self.take()?).into(),
            _ => return Err(format!("unknown value type {kind}")),
        })
    }

    fn array(&mut self, depth: usize) -> Read<Value> {
        let kind = self.u32()?;
        let each = FEWEST_BYTES.get(kind as usize).ok_or_else(|| format!("unknown value type {kind}"))?;
        let count = self.count("items", *each, MOST_ITEMS - self.items)?;
        self.items += count as u64;
        (0..count).map(|_| self.value(kind, depth + 1)).collect()
    }

    fn keys(&mut self, count: usize) -> Read<Map<String, Value>> {
        let mut keys = Map::new();
        for _ in 0..count {
            let name = self.string()?;
            let start = self.at;
            let value = self.u32().and_then(|kind| self.value(kind, 0));
            let value = value.map_err(|cause| format!("key `{}`: {cause}", shown(&name)))?;
            // An array's type is followed by that of its items, and by their count.
            if let [9, 0, 0, 0, 10 | 11, 0, 0, 0, ..] = self.bytes[start..] {
                self.long_arrays.push((name.clone(), start + 16..self.at));
            }
            keys.insert(name, value);
        }
        Ok(keys)
    }

    /// Each tensor's name and description.
    fn entries(&mut self, count: usize) -> Read<Vec<(String, Entry)>> {
        let mut entries = Vec::new();
        for _ in 0..count {
            let name = self.string()?;
            let entry = self.entry().map_err(|cause| format!("tensor `{}`: {cause}", shown(&name)))?;
            entries.push((name, entry));
        }
        Ok(entries)
    }

    fn entry(&mut self) -> Read<Entry> {
        let rank = u64::from(self.u32()?);
        if rank > MOST_RANK {
            return Err(format!("{rank} axes are past the limit of {MOST_RANK}"));
        }
        let sizes = (0..rank).map(|_| self.u64()).collect::<Read<Vec<_>>>()?;
        let id = self.u32()?;
        let offset = self.u64()?;
        let TensorType { element, weights, bytes } = TensorType::from_id(id)?;
        let columns = sizes.first().copied().unwrap_or(1);
        if columns % weights != 0 {
            return Err(format!("a row of {columns} is not whole {element} blocks of {weights}"));
        }
        let elements = sizes.iter().try_fold(1u64, |count, &size| count.checked_mul(size));
        let size = elements
            .and_then(|count| (count / weights).checked_mul(bytes))
            .ok_or_else(|| format!("the shape {sizes:?} exceeds the file"))?;
        let shape = sizes.iter().rev().map(|&size| size as usize).collect();
        Ok(Entry { element, shape, offset, size })
    }
}

/// Whether reading the header runs past the end of these bytes.
pub(super) fn goes_on(start: &[u8]) -> bool {
    let mut cursor = Cursor::new(start);
    fields(&mut cursor).is_err() && cursor.has_run_out
}

/// The header's keys, and its description of each tensor.
type Fields = (Map<String, Value>, Vec<(String, Entry)>);

fn fields(cursor: &mut Cursor) -> Read<Fields> {
    if &cursor.take()? != b"GGUF" {
        return Err("not a GGUF file: it does not start with `GGUF`".into());
    }
    let version = cursor.u32()?;
    if !(2..=3).contains(&version) {
        return Err(format!("GGUF version {version}; hipc reads little-endian versions 2 and 3"));
    }
    let tensor_count = cursor.count("tensors", 24, MOST_TENSORS)?;
    let key_count = cursor.count("keys", 13, MOST_KEYS)?;
    let keys = cursor.keys(key_count)?;
    Ok((keys, cursor.entries(tensor_count)?))
}

pub(super) fn read(file: &Arc<Mapped>) -> Read<Header> {
    let mut cursor = Cursor::new(&file.bytes);
    let (keys, entries) = fields(&mut cursor)?;
    let alignment = alignment(&keys)?;
    let data = (cursor.at as u64).next_multiple_of(alignment);
    let mut tensors = Vec::new();
    for (name, entry) in entries {
        tensors.push(locate(file, data, name, entry)?);
    }
    tensors.sort_by_key(|tensor| (tensor.range.start, tensor.range.end));
    check_places(&tensors, alignment)?;
    let as_tensor = |(name, range): (String, Range<usize>)| Stored {
        name,
        element: Element::Plain(Dtype::I64),
        shape: vec![range.len() / 8],
        file: file.clone(),
        range,
    };
    Ok(Header { tensors, keys, long_arrays: cursor.long_arrays.into_iter().map(as_tensor).collect() })
}

/// The bytes to which the start of each tensor is aligned.
fn alignment(keys: &Map<String, Value>) -> Read<u64> {
    let Some(declared) = keys.get("general.alignment") else { return Ok(32) };
    match declared.as_u64() {
        Some(alignment) if alignment.is_power_of_two() && alignment <= 1 << 30 => Ok(alignment),
        _ => Err("`general.alignment` is not a power of two".into()),
    }
}

/// Finds an entry's bytes in the file, whose tensor data starts at the byte `data`.
fn locate(file: &Arc<Mapped>, data: u64, name: String, entry: Entry) -> Read<Stored> {
    let file_size = file.bytes.len() as u64;
    let end = data.checked_add(entry.offset).and_then(|start| start.checked_add(entry.size));
    let Some(end) = end.filter(|&end| end <= file_size) else {
        return Err(format!("cut short: tensor `{}` ends past the file's {file_size} bytes", shown(&name)));
    };
    let range = (end - entry.size) as usize..end as usize;
    Ok(Stored { name, element: entry.element, shape: entry.shape, file: file.clone(), range })
}

/// Each tensor must be aligned, and start no earlier than the one before it ends. `tensors` are in the file's order.
fn check_places(tensors: &[Stored], alignment: u64) -> Read<()> {
    let mut previous_end = 0;
    for tensor in tensors {
        let overlaps = tensor.range.start < previous_end;
        let aligned = (tensor.range.start as u64).is_multiple_of(alignment);
        if overlaps || !aligned {
            return Err(format!("damaged: tensor `{}` is misaligned, or overlaps another", shown(&tensor.name)));
        }
        previous_end = tensor.range.end;
    }
    Ok(())
}

/// A name as a message shows it: shortened and escaped, because a damaged length can make a name of any bytes.
fn shown(name: &str) -> String {
    name.chars().take(120).flat_map(char::escape_debug).collect()
}
