//! Tensors that a file lays out otherwise than the program: interleaved, under other axes, or as blocks to be transposed.

use serde_json::json;

use crate::common::{load, refused, values};
use crate::write::Tensor;

/// These steps on an input of `[2, 3]`, with these rules.
fn program(steps: &str, rules: &str) -> String {
    format!(
        r#"Program(version: 1, safetensors: (model_types: [], tensors: [{rules}]),
            steps: [Map(is: "token * reshape(range(6), [2, 3])"), {steps}, Logits(in: "flat(x)")])"#
    )
}

/// A tensor whose elements count up from 0.
fn counting(name: &str, shape: &[usize]) -> Tensor {
    Tensor::floats(name, shape, &Vec::from_iter((0..shape.iter().product()).map(|at: usize| at as f32)))
}

fn floats<const N: usize>(numbers: [u8; N]) -> [f32; N] {
    numbers.map(f32::from)
}

#[test]
fn an_interleaved_cut_takes_every_other_row_and_element() {
    let steps = r#"Linear(in: "x[0]", out: "a", weight: "even", shape: "[2]", bias: true),
        Linear(in: "x[0]", out: "b", weight: "odd", shape: "[2]", bias: true), Map(is: "a + b")"#;
    let text = program(steps, r#"Cut(from: "both", into: ["even", "odd"], interleaved: true)"#);
    let model = load(&text, &json!({}), &[counting("both.weight", &[4, 3]), counting("both.bias", &[4])]).unwrap();
    assert_eq!(values(&model, "even"), floats([0, 1, 2, 6, 7, 8]));
    assert_eq!(values(&model, "odd"), floats([3, 4, 5, 9, 10, 11]));
    assert_eq!(values(&model, "odd.bias"), floats([1, 3]));
}

#[test]
fn a_reshape_keeps_the_order_of_elements_and_comes_before_a_transpose() {
    let steps = r#"Experts(in: "x[0]", out: "x", count: 2, ids: "[0]", mix: "[1]", steps: [Linear(weight: "w", shape: "[2]")])"#;
    let read = |rules: &str, shape: &[usize]| load(&program(steps, rules), &json!({}), &[counting("w", shape)]);
    let in_order = floats([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]);
    assert_eq!(values(&read(r#"Reshape(["w"])"#, &[4, 3]).unwrap(), "w"), in_order);
    let turned = read(r#"Reshape(["w"]), Transpose(["w"])"#, &[6, 2]).unwrap();
    assert_eq!(values(&turned, "w"), floats([0, 2, 4, 1, 3, 5, 6, 8, 10, 7, 9, 11]));
    refused(read("", &[4, 3]), &["[4, 3]", "[2, 2, 3]"]);
    refused(read(r#"Reshape(["w"])"#, &[5, 3]), &["[5, 3]", "[2, 2, 3]"]);
}

#[test]
fn a_matrix_that_fits_only_as_stored_is_not_transposed_and_leaves_a_square_one_in_doubt() {
    let wide = r#"Linear(in: "x[0]", out: "x", weight: "wide", shape: "[2]")"#;
    let rules = r#"Transpose(["wide", "square"])"#;
    let model = load(&program(wide, rules), &json!({}), &[counting("wide", &[2, 3])]).unwrap();
    assert_eq!(values(&model, "wide"), floats([0, 1, 2, 3, 4, 5]));

    let both = program(&format!(r#"{wide}, Linear(weight: "square", shape: "[2]")"#), rules);
    let read = |shape: &[usize]| load(&both, &json!({}), &[counting("wide", shape), counting("square", &[2, 2])]);
    assert_eq!(values(&read(&[3, 2]).unwrap(), "square"), floats([0, 2, 1, 3]));
    refused(read(&[2, 3]), &["`wide` is not transposed", "`square` may lie either way"]);
}

/// Each of two blocks has three rows for `down` and then one for `up`, all of two columns.
const BLOCKS: &str = r#"Linear(weight: "down", shape: "[2, 2]", grouped: true, transposed: true),
    Linear(weight: "up", shape: "[2, 1]", grouped: true)"#;
const CUT: &str = r#"Cut(from: "both", into: ["down", "up"])"#;

#[test]
fn blocks_are_cut_and_then_transposed_with_or_without_an_axis_of_their_own() {
    for shape in [&[8, 2][..], &[2, 4, 2]] {
        let model = load(&program(BLOCKS, CUT), &json!({}), &[counting("both.weight", shape)]).unwrap();
        assert_eq!(values(&model, "down"), floats([0, 2, 4, 1, 3, 5, 8, 10, 12, 9, 11, 13]));
        assert_eq!(values(&model, "up"), floats([6, 7, 14, 15]));
    }
    refused(load(&program(BLOCKS, CUT), &json!({}), &[counting("both.weight", &[2, 8])]), &["[2, 8]", "[8, 2]"]);
}

#[test]
fn a_grouped_bias_is_cut_as_its_blocks_are() {
    let steps = r#"Linear(out: "a", weight: "down", shape: "[2, 3]", grouped: true, bias: true),
        Linear(weight: "up", shape: "[2, 1]", grouped: true, bias: true), Map(is: "x + a")"#;
    let tensors = [counting("both.weight", &[8, 3]), counting("both.bias", &[8])];
    let model = load(&program(steps, CUT), &json!({}), &tensors).unwrap();
    assert_eq!(values(&model, "down.bias"), floats([0, 1, 2, 4, 5, 6]));
    assert_eq!(values(&model, "up.bias"), floats([3, 7]));
    let alternating = r#"Cut(from: "both", into: ["down", "up"], interleaved: true)"#;
    refused(load(&program(steps, alternating), &json!({}), &tensors), &["parts that alternate", "[3, 1]"]);
}

#[test]
fn a_quantized_block_is_transposed_with_its_scale() {
    // In E4M3 these are 1, 2, 4 and so on.
    let codes = Vec::from_iter((0..16).map(|at| 0x38 + 8 * (at % 8)));
    let tensors = [
        Tensor::new("both.weight", "F8_E4M3", &[8, 2], codes),
        Tensor::floats("both.weight_scale_inv", &[1, 1], &[3.0]),
    ];
    let config = json!({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}});
    let model = load(&program(BLOCKS, CUT), &config, &tensors).unwrap();
    assert_eq!(values(&model, "down"), floats([3, 12, 48, 6, 24, 96]).repeat(2));
}
