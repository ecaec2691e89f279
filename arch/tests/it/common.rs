use std::path::Path;

use hipc_arch::{Checkpoint, Error, Model, programs};
use hipc_ir::TensorId;
use serde_json::{Value, json};

use crate::write::{Tensor, checkpoint};

pub const MATRIX: &str = include_str!("matrix.ron");
pub const EXPERTS: &str = include_str!("experts.ron");

/// A `config.json` for either program: the sizes, added to what `declared` says of quantization.
pub fn config(rows: usize, columns: usize, mut declared: Value) -> Value {
    declared["rows"] = rows.into();
    declared["columns"] = columns.into();
    declared
}

/// The same sizes as GGUF keys.
pub fn keys(rows: usize, columns: usize) -> Value {
    json!({"general.architecture": "tiny", "tiny.rows": rows, "tiny.columns": columns})
}

pub fn bind(program: &str, path: &Path) -> Result<Model, Error> {
    Model::bind(&programs::parse("test.ron", program)?, &Checkpoint::open(path)?)
}

/// The model's maps outlive the temporary files.
pub fn load(program: &str, config: &Value, tensors: &[Tensor]) -> Result<Model, Error> {
    bind(program, checkpoint(config, tensors).path())
}

#[track_caller]
pub fn values(model: &Model, name: &str) -> Vec<f32> {
    let at = model.graph.tensors.iter().position(|tensor| tensor.name == name).unwrap();
    model.weights.values(TensorId(at), &model.graph.tensors[at])
}

/// The error, which must state each of the facts.
#[track_caller]
pub fn refused<T>(result: Result<T, Error>, facts: &[&str]) -> String {
    let Err(error) = result else { panic!("accepted, where this was expected: {facts:?}") };
    let message = error.to_string();
    for fact in facts {
        assert!(message.contains(fact), "no `{fact}` in:\n{message}");
    }
    message
}
