//! The spelling that each format's own tool gives a family, as `programs/cases/containers.py` has recorded it.
//!
//! A record has keys, names and shapes, and no values. That script holds the logits of the same files to transformers'.

use std::fs;

use serde_json::Value;

use crate::seeded::expand;
use crate::support::{Scratch, files_in, header, hipc, tensor_file, workspace};
use crate::write::{Tensor, gguf, safetensors};

/// A checkpoint of zeros that is spelt as a record says.
pub struct Spelt {
    pub name: String,
    pub weights: Scratch,
}

fn tensors(record: &Value) -> Vec<Tensor> {
    let mut tensors = Vec::new();
    for (pattern, entry) in record["tensors"].as_object().unwrap() {
        let dtype = entry[0].as_str().unwrap();
        let shape: Vec<usize> = serde_json::from_value(entry[1].clone()).unwrap();
        for name in expand(pattern) {
            let mut tensor = Tensor::zeros(&name, dtype, &shape);
            let (.., size) = tensor.kind;
            for (bytes, value) in tensor.bytes.chunks_mut(size).zip(entry[2].as_array().into_iter().flatten()) {
                bytes.copy_from_slice(&value.as_i64().unwrap().to_le_bytes()[..size]);
            }
            tensors.push(tensor);
        }
    }
    tensors
}

impl Spelt {
    /// Builds each in its turn.
    pub fn all() -> impl Iterator<Item = Self> {
        let folder = workspace().join("programs/cases/spelt");
        let files = ["gguf", "mlx"].into_iter().flat_map(move |container| files_in(&folder.join(container), "json"));
        files.map(|path| {
            let record: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
            let weights = Scratch::with(&[]);
            if record["keys"].is_object() {
                weights.write("model.gguf", gguf(&record["keys"], &tensors(&record)));
            } else {
                let file = safetensors(&tensors(&record));
                let (mut header, start) = header(&file);
                header["__metadata__"] = serde_json::json!({"format": "mlx"});
                weights.write("model.safetensors", tensor_file(&header, &file[start..]));
                weights.write("config.json", record["config"].to_string());
            }
            Self { name: path.display().to_string(), weights }
        })
    }
}

#[test]
fn every_recorded_spelling_fits_its_program_with_no_warning() {
    let mut count = 0;
    for spelt in Spelt::all() {
        let outcome = hipc(&["check", "auto", spelt.weights.root()]);
        assert_eq!((outcome.code, outcome.stderr.as_str()), (Some(0), ""), "{}", spelt.name);
        count += 1;
    }
    assert!(count > 150, "only {count} records were found");
}
