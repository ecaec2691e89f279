//! Writers of safetensors and GGUF files that share no code with the readers.

use std::fs;

use serde_json::{Map, Value, json};
use tempfile::TempDir;

/// A dtype's name and GGML id, and the weights and bytes in one of its blocks.
pub type Kind = (&'static str, u32, usize, usize);

pub const BLOCKS: [Kind; 14] = [
    ("Q4_0", 2, 32, 18),
    ("Q4_1", 3, 32, 20),
    ("Q5_0", 6, 32, 22),
    ("Q5_1", 7, 32, 24),
    ("Q8_0", 8, 32, 34),
    ("Q2_K", 10, 256, 84),
    ("Q3_K", 11, 256, 110),
    ("Q4_K", 12, 256, 144),
    ("Q5_K", 13, 256, 176),
    ("Q6_K", 14, 256, 210),
    ("IQ4_NL", 20, 32, 18),
    ("IQ4_XS", 23, 256, 136),
    ("MXFP4", 39, 32, 17),
    ("NVFP4", 40, 64, 36),
];
/// The types whose values the tests know only from gguf-py.
pub const BOOKS: [Kind; 11] = [
    ("IQ1_S", 19, 256, 50),
    ("IQ1_M", 29, 256, 56),
    ("IQ2_XXS", 16, 256, 66),
    ("IQ2_XS", 17, 256, 74),
    ("IQ2_S", 22, 256, 82),
    ("IQ3_XXS", 18, 256, 98),
    ("IQ3_S", 21, 256, 110),
    ("TQ1_0", 34, 256, 54),
    ("TQ2_0", 35, 256, 66),
    ("Q1_0", 41, 128, 18),
    ("Q2_0", 42, 64, 18),
];
/// GGML has no type 999.
const OTHERS: [Kind; 10] = [
    ("F32", 0, 1, 4),
    ("F16", 1, 1, 2),
    ("BF16", 30, 1, 2),
    ("I32", 26, 1, 4),
    ("I64", 27, 1, 8),
    ("I8", 24, 1, 1),
    ("Q8_K", 15, 256, 292),
    ("U8", 999, 1, 1),
    ("U32", 999, 1, 4),
    ("F8_E4M3", 43, 1, 1),
];

pub fn kind(dtype: &str) -> Kind {
    BLOCKS.into_iter().chain(BOOKS).chain(OTHERS).find(|kind| kind.0 == dtype).unwrap()
}

#[derive(Clone)]
pub struct Tensor {
    pub name: String,
    pub kind: Kind,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub fn new(name: &str, dtype: &str, shape: &[usize], bytes: Vec<u8>) -> Self {
        Self { name: name.into(), kind: kind(dtype), shape: shape.to_vec(), bytes }
    }

    pub fn zeros(name: &str, dtype: &str, shape: &[usize]) -> Self {
        let empty = Self::new(name, dtype, shape, Vec::new());
        Self { bytes: vec![0; empty.size()], ..empty }
    }

    pub fn floats(name: &str, shape: &[usize], values: &[f32]) -> Self {
        Self::new(name, "F32", shape, values.iter().flat_map(|value| value.to_le_bytes()).collect())
    }

    /// The bytes that a header promises for it.
    pub fn size(&self) -> usize {
        self.shape.iter().product::<usize>() / self.kind.2 * self.kind.3
    }
}

pub fn safetensors(tensors: &[Tensor]) -> Vec<u8> {
    let mut header = Map::new();
    let mut data = Vec::<u8>::new();
    for tensor in tensors {
        let offsets = [data.len(), data.len() + tensor.size()];
        header.insert(
            tensor.name.clone(),
            json!({"dtype": tensor.kind.0, "shape": tensor.shape, "data_offsets": offsets}),
        );
        data.extend(&tensor.bytes);
    }
    [text(&Value::Object(header).to_string()), data].concat()
}

fn long(number: usize) -> Vec<u8> {
    (number as u64).to_le_bytes().to_vec()
}

fn word(number: u32) -> Vec<u8> {
    number.to_le_bytes().to_vec()
}

fn text(text: &str) -> Vec<u8> {
    [long(text.len()), text.as_bytes().to_vec()].concat()
}

/// A GGUF value's type and bytes.
fn encoded(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(string) => (8, text(string)),
        Value::Array(items) => {
            let item =
                |item: &Value| item.as_i64().map_or_else(|| encoded(item), |whole| (11, whole.to_le_bytes().to_vec()));
            let bytes = items.iter().flat_map(|own| item(own).1).collect();
            (9, [word(items.first().map_or(11, |first| item(first).0)), long(items.len()), bytes].concat())
        }
        Value::Object(_) => (6, word(value["__float__"].as_str().unwrap().parse::<f32>().unwrap().to_bits())),
        number => match number.as_u64() {
            Some(whole) => (4, word(whole as u32)),
            None => (6, word((number.as_f64().unwrap() as f32).to_bits())),
        },
    }
}

/// The file ends with its last tensor, so that every cut takes something away.
pub fn gguf(keys: &Value, tensors: &[Tensor]) -> Vec<u8> {
    let keys = keys.as_object().unwrap();
    let mut data = Vec::<u8>::new();
    let mut file = [b"GGUF".to_vec(), word(3), long(tensors.len()), long(keys.len())].concat();
    for (key, value) in keys {
        let (kind, bytes) = encoded(value);
        file.extend([text(key), word(kind), bytes].concat());
    }
    for tensor in tensors {
        data.resize(data.len().next_multiple_of(32), 0);
        let sizes = tensor.shape.iter().rev().flat_map(|&size| long(size)).collect();
        let rank = tensor.shape.len() as u32;
        file.extend([text(&tensor.name), word(rank), sizes, word(tensor.kind.1), long(data.len())].concat());
        data.extend(&tensor.bytes);
    }
    file.resize(file.len().next_multiple_of(32), 0);
    [file, data].concat()
}

pub fn folder(files: &[(&str, Vec<u8>)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    folder
}

/// A GGUF file if `config` has GGUF's keys, and otherwise safetensors beside a `config.json`.
pub fn checkpoint(config: &Value, tensors: &[Tensor]) -> TempDir {
    if config.get("general.architecture").is_some() {
        folder(&[("model.gguf", gguf(config, tensors))])
    } else {
        folder(&[("config.json", config.to_string().into_bytes()), ("model.safetensors", safetensors(tensors))])
    }
}
