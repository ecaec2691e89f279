//! Quantizing at load.

use hipc_arch::{Model, Quantization};
use hipc_ir::TensorId;
use hipc_ir::format::{Format, Row};
use safetensors::SafeTensors;
use serde_json::json;

use crate::common::{MATRIX, config, keys, load, values};
use crate::reference::ggml;
use crate::write::{Tensor, kind};

/// `input` is F32 [8, 64]: random rows of several sizes, zeros, exact ties, and peaks of both signs. `Q8_0` and `Q4_0`
/// are what gguf-py's `quantize` makes of it.
const FIXTURE: &[u8] = include_bytes!("../fixtures/quantize.safetensors");

fn row(model: &Model, at: usize) -> (Format, Row) {
    let mut row = Row::default();
    model.weights.read(TensorId(0), at, &mut row);
    (model.weights.format(TensorId(0)), row)
}

fn squared_error(found: impl Iterator<Item = f64>, expected: &[f32]) -> f64 {
    found.zip(expected).map(|(found, &expected)| (found - f64::from(expected)).powi(2)).sum()
}

#[test]
fn searched_scales_leave_less_error_than_those_of_ggml() {
    let fixture = SafeTensors::deserialize(FIXTURE).unwrap();
    let table = [Tensor::new("w.weight", "F32", &[8, 64], fixture.tensor("input").unwrap().data().to_vec())];
    for (quantization, name) in [(Quantization::Q8_0, "Q8_0"), (Quantization::Q4_0, "Q4_0")] {
        let mut model = load(MATRIX, &config(8, 64, json!({})), &table).unwrap();
        let input = values(&model, "w");
        assert!(quantization.apply(&mut model));
        let ours = squared_error(values(&model, "w").into_iter().map(f64::from), &input);
        let blocks = fixture.tensor(name).unwrap();
        let blocks = blocks.data().chunks(kind(name).3);
        let theirs = squared_error(blocks.flat_map(|block| (0..32).map(move |i| ggml(name, block, i))), &input);
        assert!(ours < 0.95 * theirs, "{name}: {ours} against {theirs}");
    }
}

#[test]
fn the_head_has_eight_bits_and_a_nan_stays_one() {
    let head = r#"Linear(weight: "inner", shape: "[columns]"), Linear(weight: "head", shape: "[rows]"), Logits()"#;
    let mut numbers = [0.5; 64];
    numbers[37] = f32::NAN;
    let tensors = [
        Tensor::floats("w.weight", &[2, 32], &numbers),
        Tensor::zeros("inner.weight", "F32", &[32, 32]),
        Tensor::zeros("head.weight", "F32", &[2, 32]),
    ];
    let mut model = load(&MATRIX.replace("Logits()", head), &config(2, 32, json!({})), &tensors).unwrap();
    assert!(Quantization::Q4_0.apply(&mut model));
    let formats = [0, 1, 2].map(|id| model.weights.format(TensorId(id)).to_string());
    assert_eq!(formats, ["i4/32*f16", "i4/32*f16", "i8/32*f16"]);
    let rounded = values(&model, "w");
    assert!(rounded[..32].iter().all(|value| (value - 0.5).abs() < 0.01) && rounded[37].is_nan());
}

#[test]
fn ragged_rows_and_quantized_matrices_stay_as_they_are() {
    for (dtype, columns) in [("F32", 40), ("Q5_0", 32)] {
        let mut model = load(MATRIX, &keys(2, columns), &[Tensor::zeros("w.weight", dtype, &[2, columns])]).unwrap();
        let before = row(&model, 1);
        assert!(!Quantization::Q4_0.apply(&mut model));
        assert_eq!(row(&model, 1), before);
    }
}
