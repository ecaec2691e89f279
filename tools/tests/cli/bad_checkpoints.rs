//! A fault in a checkpoint is refused with the file and the cause.

use std::fs;

use serde_json::json;

use crate::support::{Outcome, Scratch, fixture, hipc};

const SHARD: &str = "model-00002-of-00003.safetensors";

fn check(model: &Scratch) -> Outcome {
    hipc(&["check", "auto", model.root()])
}

#[test]
fn an_unknown_model_type_lists_the_known_ones() {
    let model = Scratch::with(&["llama"]);
    model.set_config("model_type", json!("novel"));
    check(&model).refuses(&["config.json", "`novel`", "gemma4", "llama", "qwen3"]);
    model.set_config("model_type", json!("reformer"));
    check(&model).refuses(&["config.json", "`reformer`", "What it lacks"]);
}

#[test]
fn a_config_that_is_not_json() {
    let model = Scratch::with(&["llama"]);
    model.write("config.json", "{\n\"vocab_size\": }");
    check(&model).refuses(&["config.json", "line 2"]);
}

#[test]
fn a_config_value_that_the_program_cannot_honour() {
    let model = Scratch::with(&["llama"]);
    model.set_config("rope_scaling", json!({"rope_type": "spiral"}));
    check(&model).refuses(&["config.json", "cannot honour", "rope_scaling"]);
}

#[test]
fn an_unknown_quantization_method() {
    let model = Scratch::with(&["llama"]);
    model.set_config("quantization_config", json!({"quant_method": "hqq", "bits": 4}));
    check(&model).refuses(&["config.json", "hqq"]);
}

#[test]
fn missing_and_unexpected_tensors_are_named() {
    let model = Scratch::with(&["llama"]);
    model.set_config("num_hidden_layers", json!(4));
    check(&model).refuses(&["`model.layers.3.mlp.up_proj.weight` is missing"]);
    model.set_config("num_hidden_layers", json!(2));
    check(&model).refuses(&["model.layers.2."]);
}

#[test]
fn the_tensors_of_a_damaged_shard_are_unchecked_and_not_missing() {
    let model = Scratch::with(&["llama"]);
    let refused = |cause: &str| {
        let done = check(&model);
        done.refuses(&[SHARD, cause, "not checked"]);
        assert!(!done.stderr.contains("missing"), "{}", done.stderr);
    };
    let bytes = fs::read(model.path(SHARD)).unwrap();
    model.write(SHARD, &bytes[..bytes.len() - 1]);
    refused("cut short");
    fs::remove_file(model.path(SHARD)).unwrap();
    refused("absent");
    fs::create_dir(model.path(SHARD)).unwrap();
    refused("not a regular file");
}

#[test]
fn a_gguf_cut_anywhere() {
    let scratch = Scratch::with(&[]);
    let bytes = fs::read(fixture("gguf-llama-q8_0/model.gguf")).unwrap();
    for length in [6, 20, 300, 2000, bytes.len() / 2, bytes.len() - 1] {
        hipc(&["check", "auto", &scratch.write("cut.gguf", &bytes[..length])]).refuses(&["cut.gguf"]);
    }
}

#[test]
fn a_nan_ends_in_an_error_and_never_in_a_token() {
    // The head's NaN reaches one logit alone, which a plain argmax would pass over.
    for tensor in ["model.layers.0.self_attn.k_proj.weight", "lm_head.weight"] {
        let model = Scratch::with(&["llama"]);
        model.plant_nan(tensor);
        for device in ["--device=reference", "--device=cpu"] {
            for temperature in ["--temp=0", "--temp=1"] {
                hipc(&["run", "auto", model.root(), "--tokens", "5,6", "-n", "4", device, temperature])
                    .refuses(&[model.root(), "not finite"]);
            }
        }
    }
}

#[test]
fn a_model_too_large_for_memory_says_how_much_it_needs() {
    let model = Scratch::with(&["llama"]);
    // 200 layers of 3 x 32768 x 262144 MLP weights and 2 x 32768 x 33024 attention weights are 11.2 TB in bf16.
    let sizes = [
        ("num_hidden_layers", 200),
        ("hidden_size", 32768),
        ("intermediate_size", 262144),
        ("num_attention_heads", 256),
    ];
    for (key, size) in sizes {
        model.set_config(key, json!(size));
    }
    let bare = Scratch::with(&[]);
    let config = bare.write("config.json", fs::read(model.path("config.json")).unwrap());
    hipc(&["bench", "auto", &config, "--random", "bf16", "--device", "cpu"]).refuses(&["config.json", "needs 11.2 TB"]);
}

#[test]
fn weights_that_are_nowhere() {
    hipc(&["check", "auto", &fixture("nowhere")]).refuses(&["nowhere", "absent"]);
    hipc(&["check", "auto", "nobody/nothing"]).refuses(&["nobody/nothing", "HF_HUB_OFFLINE"]);
}
