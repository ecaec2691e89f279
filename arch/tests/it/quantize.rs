//! Quantizing at load gives the very blocks that GGML's quantizer writes.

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

#[test]
fn codes_and_scales_equal_those_of_ggml() {
    let fixture = SafeTensors::deserialize(FIXTURE).unwrap();
    let table = |name: &str, dtype: &str| {
        [Tensor::new("w.weight", dtype, &[8, 64], fixture.tensor(name).unwrap().data().to_vec())]
    };
    for (quantization, name) in [(Quantization::Q8_0, "Q8_0"), (Quantization::Q4_0, "Q4_0")] {
        let mut model = load(MATRIX, &config(8, 64, json!({})), &table("input", "F32")).unwrap();
        assert!(quantization.apply(&mut model));
        let blocks = table(name, name);
        let from_file = load(MATRIX, &keys(8, 64), &blocks).unwrap();
        for at in 0..8 {
            assert_eq!(row(&model, at), row(&from_file, at), "{name}, row {at}");
        }
        let expected =
            blocks[0].bytes.chunks(kind(name).3).flat_map(|block| (0..32).map(move |i| ggml(name, block, i) as f32));
        assert_eq!(values(&model, "w"), expected.collect::<Vec<_>>(), "{name}");
    }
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
