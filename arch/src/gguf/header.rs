//! The header of one GGUF file. Every count is held against the bytes that remain before anything is made of it.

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

pub(super) struct Header {
    pub keys: Map<String, Value>,
    pub tensors: Vec<Stored>,
}

struct Cursor<'a> {
    bytes: &'a [u8],
    at: usize,
    items: u64,
}

type Read<T> = Result<T, String>;

impl<'a> Cursor<'a> {
    fn take<const N: usize>(&mut self) -> Read<[u8; N]> {
        let taken =
            self.bytes[self.at..].first_chunk().ok_or_else(|| format!("cut short at byte {}", self.bytes.len()))?;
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
        if count > (self.bytes.len() - self.at) as u64 / each {
            return Err(format!(
                "cut short or damaged: {count} {what} at byte {at} exceed the file's {} bytes",
                self.bytes.len()
            ));
        }
        if count > most {
            Err(format!("{count} {what} at byte {at} are past the limit of {most}"))
        } else {
            Ok(count as usize)
        }
    }

    fn string(&mut self) -> Read<String> {
        let length = self.count("bytes of text", 1, LONGEST_STRING)?;
        self.at += length;
        Ok(String::from_utf8_lossy(&self.bytes[self.at - length..self.at]).into_owned())
    }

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
            9 if depth < MOST_NESTING => {
                let kind = self.u32()?;
                let each = [1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8]
                    .get(kind as usize)
                    .ok_or_else(|| format!("unknown value type {kind}"))?;
                let count = self.count("items", *each, MOST_ITEMS - self.items)?;
                self.items += count as u64;
                (0..count).map(|_| self.value(kind, depth + 1)).collect::<Read<_>>()?
            }
            9 => return Err(format!("arrays nest more than {MOST_NESTING} deep")),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.take()?).into(),
            12 => f64::from_le_bytes(self.take()?).into(),
            _ => return Err(format!("unknown value type {kind}")),
        })
    }

    /// A tensor's type, shape, offset and size.
    fn entry(&mut self) -> Read<(Element, Vec<usize>, u64, u64)> {
        let rank = u64::from(self.u32()?);
        if rank > MOST_RANK {
            return Err(format!("{rank} axes are past the limit of {MOST_RANK}"));
        }
        let sizes = (0..rank).map(|_| self.u64()).collect::<Read<Vec<_>>>()?;
        let id = self.u32()?;
        let offset = self.u64()?;
        let (element, weights, bytes) = match (id, BLOCK_TYPES.iter().find(|kind| kind.id == id)) {
            (0, _) => (Element::Plain(Dtype::F32), 1, 4),
            (1, _) => (Element::Plain(Dtype::F16), 1, 2),
            (30, _) => (Element::Plain(Dtype::BF16), 1, 2),
            (_, Some(kind)) => (Element::Blocks(kind), kind.weights as u64, kind.bytes as u64),
            (_, None) => {
                let name =
                    REFUSED.iter().find(|refused| refused.0 == id).map_or("an unknown type", |refused| refused.1);
                let known: Vec<_> = BLOCK_TYPES.iter().map(|kind| kind.name).collect();
                return Err(format!(
                    "{name} (type {id}) is not supported; hipc reads F32, F16, BF16, {}",
                    known.join(", ")
                ));
            }
        };
        let columns = sizes.first().copied().unwrap_or(1);
        if columns % weights != 0 {
            return Err(format!("a row of {columns} is not whole {element} blocks of {weights}"));
        }
        let elements = sizes.iter().try_fold(1u64, |count, &size| count.checked_mul(size));
        let size = elements
            .and_then(|count| (count / weights).checked_mul(bytes))
            .ok_or_else(|| format!("the shape {sizes:?} exceeds the file"))?;
        Ok((element, sizes.iter().rev().map(|&size| size as usize).collect(), offset, size))
    }
}

pub(super) fn read(file: &Arc<Mapped>) -> Read<Header> {
    let mut cursor = Cursor { bytes: &file.bytes, at: 0, items: 0 };
    if &cursor.take()? != b"GGUF" {
        return Err("not a GGUF file: it does not start with `GGUF`".into());
    }
    let version = cursor.u32()?;
    if !(2..=3).contains(&version) {
        return Err(format!("GGUF version {version}; hipc reads little-endian versions 2 and 3"));
    }
    let tensor_count = cursor.count("tensors", 24, MOST_TENSORS)?;
    let key_count = cursor.count("keys", 13, MOST_KEYS)?;
    let mut keys = Map::new();
    for _ in 0..key_count {
        let name = cursor.string()?;
        let value = cursor
            .u32()
            .and_then(|kind| cursor.value(kind, 0))
            .map_err(|cause| format!("key `{}`: {cause}", shown(&name)))?;
        keys.insert(name, value);
    }
    let mut entries = Vec::new();
    for _ in 0..tensor_count {
        let name = cursor.string()?;
        entries.push((cursor.entry().map_err(|cause| format!("tensor `{}`: {cause}", shown(&name)))?, name));
    }
    let alignment = keys
        .get("general.alignment")
        .map_or(Some(32), Value::as_u64)
        .filter(|&to| to.is_power_of_two() && to <= 1 << 30);
    let alignment = alignment.ok_or("`general.alignment` is not a power of two")?;
    let start = (cursor.at as u64).next_multiple_of(alignment);
    let tensors = entries.into_iter().map(|((element, shape, offset, size), name)| {
        let end = start
            .checked_add(offset)
            .and_then(|from| from.checked_add(size))
            .filter(|&end| end <= file.bytes.len() as u64);
        let end = end.ok_or_else(|| {
            format!("cut short: tensor `{}` ends past the file's {} bytes", shown(&name), file.bytes.len())
        })?;
        Ok(Stored { name, element, shape, file: file.clone(), range: (end - size) as usize..end as usize })
    });
    let mut tensors = tensors.collect::<Read<Vec<_>>>()?;
    tensors.sort_by_key(|tensor| (tensor.range.start, tensor.range.end));
    let mut free = 0;
    for tensor in &tensors {
        if tensor.range.start < std::mem::replace(&mut free, tensor.range.end)
            || !(tensor.range.start as u64).is_multiple_of(alignment)
        {
            return Err(format!("damaged: tensor `{}` is misaligned, or overlaps another", shown(&tensor.name)));
        }
    }
    Ok(Header { tensors, keys })
}

/// A damaged length can make a name of any bytes.
fn shown(name: &str) -> String {
    name.chars().take(120).flat_map(char::escape_debug).collect()
}
