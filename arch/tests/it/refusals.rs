//! A quantized checkpoint that cannot be read rightly is refused, with the name of what is wrong.

use std::fs;

use serde_json::json;

use crate::common::{EXPERTS, MATRIX, bind, config, keys, load, refused, values};
use crate::write::{Tensor, checkpoint};

const PLAIN: &str = r#"{"quantization_config": null}"#;
const AFFINE: &str = r#"{"quantization": {"bits": 4, "group_size": 32}}"#;
const WIDE_GROUPS: &str = r#"{"quantization": {"bits": 4, "group_size": 128}}"#;
const SEVEN_BITS: &str = r#"{"quantization": {"bits": 7, "group_size": 32}}"#;
const MLX_NVFP4: &str = r#"{"quantization": {"mode": "nvfp4", "bits": 4, "group_size": 16}}"#;
const MODELOPT: &str = r#"{"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}"#;
const FP8: &str = r#"{"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}"#;
const GPTQ: &str = r#"{"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 32}}"#;
const COMPRESSED: &str = r#"{"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": {"num_bits": 7}}}}}"#;

/// Zeroed tensors of the module `w`, from a list such as `weight U32 4 8, scales F16 4 2`.
fn listed(list: &str) -> Vec<Tensor> {
    let tensor = |entry: &str| {
        let words: Vec<_> = entry.split(' ').collect();
        let shape: Vec<usize> = words[2..].iter().map(|size| size.parse().unwrap()).collect();
        Tensor::zeros(&format!("w.{}", words[0]), words[1], &shape)
    };
    list.split(", ").map(tensor).collect()
}

#[test]
fn incomplete_or_contradictory_modules() {
    let cases = [
        (AFFINE, "scales F16 4 2, biases F16 4 2", "`w.weight` is missing: `w.scales` is a scale without its codes"),
        (AFFINE, "weight U32 4 8", "`w.scales` is missing"),
        (AFFINE, "weight U32 4 8, scales F16 4 2", "`w.biases` is missing"),
        (
            AFFINE,
            "weight U32 4 16, scales F16 4 2, biases F16 4 2",
            "`w.weight` has 16 words in a row, which contradicts",
        ),
        (AFFINE, "weight U32 4 8, scales F16 4 1, biases F16 4 1", "`w.scales` is [4, 1]"),
        (AFFINE, "weight U32 4 8, scales F16 4 2, biases F16 2 4", "`w.biases` is [2, 4]"),
        (AFFINE, "weight U32 4 8, scales F16 4 2, biases BF16 4 2", "`w.biases` has the dtype BF16"),
        (AFFINE, "weight F16 4 64, scales F16 4 2", "`w.scales` is a scale that nothing declares"),
        (WIDE_GROUPS, "weight U32 4 8, scales F16 4 1, biases F16 4 1", "`w.weight`: a row of 64 is not whole groups"),
        (SEVEN_BITS, "weight U32 4 14, scales F16 4 2, biases F16 4 2", "7 bits in groups of 32 is not supported"),
        (MLX_NVFP4, "weight U32 4 8, scales U8 4 4, global_scale F32 1", "`w.global_scale` is a scale that nothing"),
        (MLX_NVFP4, "weight U32 4 8, scales U8 4 4, biases F16 4 4", "`w.biases` is a scale that nothing"),
        (MODELOPT, "weight U8 4 32, weight_scale_2 F32", "`w.weight_scale` is missing"),
        (MODELOPT, "weight U8 4 32, weight_scale F8_E4M3 4 4", "`w.weight_scale_2` is missing"),
        (MODELOPT, "weight U8 4 32, weight_scale F8_E4M3 4 4, weight_scale_2 F32 4", "one float for each matrix"),
        (MODELOPT, "weight U8 4 36, weight_scale F8_E4M3 4 5, weight_scale_2 F32", "72 is not whole groups of 16"),
        (FP8, "weight F8_E4M3 4 64", "`w.weight_scale_inv` is missing"),
        (FP8, "weight F8_E4M3 4 64, weight_scale_inv F32 2 1", "`w.weight_scale_inv` is [2, 1]"),
        (GPTQ, "qweight I32 8 8, scales F16 2 8", "`w.qzeros` is missing"),
        (GPTQ, "qweight I32 16 4, scales F16 2 4, qzeros I32 2 1", "contradicts the config's 4 bits"),
        (GPTQ, "qweight I32 8 4, scales F16 4 4, qzeros I32 4 1", "`w.scales` is [4, 4], which fits no block"),
        (GPTQ, "qweight I32 8 4, scales F16 2 4, qzeros I32 1 2", "need zero points in [2, 1]"),
        (GPTQ, "qweight I32 8 4, scales F16 2 4, qzeros I32 2 1, g_idx I32 63", "`w.g_idx` is I32 [63]"),
        (GPTQ, "qweight I32 8 4, scales F16 2 4, qzeros I32 2 1, g_idx I32 64", "does not give each group 32 columns"),
        (
            COMPRESSED,
            "weight I8 4 64, weight_scale F32 4 1, weight_zero_point I8 3 1",
            "`w.weight_zero_point` is I8 [3, 1]",
        ),
        (COMPRESSED, "weight_packed I32 4 14, weight_scale F32 4 1", "no kernel has codes of 7 bits"),
        (PLAIN, "weight U32 4 8, scales F16 4 2, biases F16 4 2", "the config declares no quantization"),
        (PLAIN, "weight F16 4 64, weight_scale_2 F32", "`w.weight_scale_2` is a scale that nothing"),
    ];
    for (declared, tensors, cause) in cases {
        refused(load(MATRIX, &config(4, 64, declared.parse().unwrap()), &listed(tensors)), &[cause]);
    }
}

#[test]
fn unknown_methods() {
    let cases = [
        (json!({"quant_method": "bitsandbytes"}), "bitsandbytes"),
        (json!({"quant_method": "gptq", "checkpoint_format": "marlin"}), "marlin"),
        (json!({"quant_method": "awq", "version": "gemv_fast"}), "gemv_fast"),
        (json!({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"w": {"quant_algo": "NVFP4_AWQ"}}}), "NVFP4_AWQ"),
        (json!({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}), "W4A8_AWQ"),
        (json!({"quant_method": "compressed-tensors", "format": "marlin-24"}), "marlin-24"),
        (
            json!({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-bitmask"}}),
            "sparse-bitmask",
        ),
    ];
    for (table, name) in cases {
        let config = config(4, 64, json!({"quantization_config": table}));
        refused(load(MATRIX, &config, &listed("weight F16 4 64")), &["config.json", name, "is not supported"]);
    }
}

#[test]
fn modelopt_may_be_declared_in_its_own_file_alone() {
    let tensors = listed("weight U8 4 32, weight_scale F8_E4M3 4 4, weight_scale_2 F32");
    let folder = checkpoint(&config(4, 64, json!({})), &tensors);
    refused(bind(MATRIX, folder.path()), &["`w.weight` has the dtype U8"]);
    let declare = |algorithm: &str| {
        let table = json!({"quantization": {"quant_algo": algorithm}});
        fs::write(folder.path().join("hf_quant_config.json"), table.to_string()).unwrap();
        bind(MATRIX, folder.path())
    };
    refused(declare("INT8"), &["hf_quant_config.json", "INT8"]);
    assert_eq!(values(&declare("NVFP4").unwrap(), "w"), [0.0; 256]);
}

#[test]
fn gguf_types_and_rows() {
    let cases = [
        ("weight Q8_K 4 256", "`w.weight`: Q8_K (type 15) is not supported"),
        ("weight U8 4 64", "`w.weight`: an unknown type (type 999)"),
        ("weight Q4_K 4 64", "`w.weight`: a row of 64 is not whole Q4_K blocks"),
        ("weight Q4_0 4 64, scale F32 1", "`w.scale` is a scale that nothing declares"),
        ("scale F32 1", "`w.scale` is a scale without its codes"),
    ];
    for (tensors, cause) in cases {
        refused(load(MATRIX, &keys(4, 64), &listed(tensors)), &[cause]);
    }
}

#[test]
fn experts_of_different_formats() {
    let expert = |(at, dtype): (usize, &str)| Tensor::zeros(&format!("experts.{at}.gate_up.weight"), dtype, &[8, 64]);
    let tensors = [(0, "Q4_0"), (1, "Q4_0"), (2, "Q8_0")].map(expert);
    refused(load(EXPERTS, &keys(4, 64), &tensors), &["`experts.2.gate_up.weight` is Q8_0", "must share a format"]);
}
