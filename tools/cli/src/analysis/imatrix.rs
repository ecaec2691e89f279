//! Importance matrices, in the GGUF form that GGML's quantizer reads.

use hipc_arch::GgmlType;
use hipc_arch::gguf_header::{Listed, lay_out};
use serde_json::{Map, json};

/// What one weight read over the whole text.
pub struct Entry<'a> {
    /// The weight's name in a GGUF file.
    pub name: String,
    /// For each expert, the sum of squares of each column.
    pub squares: &'a [f32],
    /// For each expert, how many vectors those sums are over.
    pub rows: &'a [i64],
}

/// One of the file's tensors, with the same number of values for each expert.
struct Tensor {
    name: String,
    shape: [usize; 2],
    bytes: Vec<u8>,
}

impl Tensor {
    fn new(name: String, values: &[f32], experts: usize) -> Self {
        Self { name, shape: [experts, values.len() / experts], bytes: GgmlType::F32.round(values, 1, None) }
    }

    fn listed(&self) -> Listed<'_> {
        Listed { name: &self.name, shape: &self.shape, type_id: GgmlType::F32.id(), bytes: self.bytes.len() }
    }
}

/// The whole file, for the text named `text`, which was read in `windows` windows of `window` tokens.
pub fn file(entries: &[Entry], text: &str, windows: usize, window: usize) -> Vec<u8> {
    let keys = Map::from_iter([
        ("general.type".into(), json!("imatrix")),
        ("imatrix.datasets".into(), json!([text])),
        ("imatrix.chunk_count".into(), json!(windows)),
        ("imatrix.chunk_size".into(), json!(window)),
    ]);
    let mut tensors = Vec::new();
    for entry in entries {
        let experts = entry.rows.len();
        let counts: Vec<f32> = entry.rows.iter().map(|&rows| rows as f32).collect();
        tensors.push(Tensor::new(format!("{}.in_sum2", entry.name), entry.squares, experts));
        tensors.push(Tensor::new(format!("{}.counts", entry.name), &counts, experts));
    }
    let layout = lay_out(&keys, &Vec::from_iter(tensors.iter().map(Tensor::listed)));
    let mut file = layout.header;
    for (tensor, start) in tensors.iter().zip(layout.starts) {
        file.resize(start as usize, 0);
        file.extend(&tensor.bytes);
    }
    file.resize(layout.file_bytes as usize, 0);
    file
}
