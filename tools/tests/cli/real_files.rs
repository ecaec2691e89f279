//! Checkpoints as tools really leave them. Each must give what the clean one gives.

use std::fs;

use serde_json::{Value, json};

use crate::golden::{Case, F32_LIMITS, assert_close};
use crate::support::{Scratch, fixture, header, hipc, tensor_file};

#[track_caller]
fn assert_is(name: &str, weights: &str) {
    let case = Case { weights: weights.to_owned(), ..Case::open(name) };
    let found = case.logits("auto", &["--device", "reference"]);
    assert_close(&found.rows("logits"), &case.golden.rows("logits"), F32_LIMITS, weights);
}

/// A copy of a case whose one safetensors file has had its header changed.
fn with_header(name: &str, change: impl FnOnce(&mut serde_json::Map<String, Value>, &mut Vec<u8>)) -> Scratch {
    let scratch = Scratch::with(&[name]);
    let bytes = fs::read(scratch.path("model.safetensors")).unwrap();
    let (mut header, start) = header(&bytes);
    let mut data = bytes[start..].to_vec();
    change(header.as_object_mut().unwrap(), &mut data);
    scratch.write("model.safetensors", tensor_file(&header, &data));
    scratch
}

/// A copy of a case with one more tensor, whose bytes are all `byte`.
fn with_tensor(name: &str, tensor: &str, byte: u8) -> Scratch {
    with_header(name, |header, data| {
        header.insert(
            tensor.into(),
            json!({"dtype": "F16", "shape": [64], "data_offsets": [data.len(), data.len() + 128]}),
        );
        data.extend([byte; 128]);
    })
}

#[test]
fn a_file_is_known_by_its_first_bytes() {
    let scratch = Scratch::with(&["qwen3-moe"]);
    let gguf = fs::read(fixture("gguf-llama-q8_0/model.gguf")).unwrap();
    assert_is("gguf-llama-q8_0", &scratch.write("sha256-0123abcd", &gguf));
    assert_is("gguf-llama-q8_0", &scratch.write("misnamed.safetensors", &gguf));
    fs::rename(scratch.path("model.safetensors"), scratch.path("weights.bin")).unwrap();
    assert_is("qwen3-moe", &scratch.path("weights.bin"));
    hipc(&["check", "auto", &scratch.write("pytorch_model.bin", b"PK\x03\x04....")]).refuses(&["PyTorch"]);
}

#[test]
fn the_notes_of_macos_and_a_models_companions_are_not_models() {
    let scratch = Scratch::with(&["gguf-llama-q8_0"]);
    for name in ["._model.gguf", "._model.safetensors", "mmproj-F16.gguf", "mtp-model.gguf", "imatrix.gguf"] {
        scratch.write(name, "not a model");
    }
    assert_is("gguf-llama-q8_0", scratch.root());
}

#[test]
fn whole_shards_load_beside_a_stale_index_or_none() {
    const INDEX: &str = "model.safetensors.index.json";
    for (old, new) in [("-of-00003", "-of-00005"), ("model.layers.0.", "language_model.layers.0.")] {
        let scratch = Scratch::with(&["llama"]);
        scratch.replace(INDEX, old, new);
        assert_is("llama", scratch.root());
        assert_is("llama", &scratch.path("model-00002-of-00003.safetensors"));
        hipc(&["check", "auto", scratch.root()]).warns(&[INDEX, "stale"]);
        fs::remove_file(scratch.path(INDEX)).unwrap();
        assert_is("llama", scratch.root());
    }
}

#[test]
fn what_follows_from_the_config_may_be_stored() {
    for stray in
        ["model.rotary_emb.inv_freq", "model.layers.0.self_attn.rotary_emb.cos_cached", "vision_tower.x.weight"]
    {
        assert_is("qwen3-moe", with_tensor("qwen3-moe", stray, 7).root());
    }
}

#[test]
fn gptq_may_have_biases_that_the_model_lacks_if_they_are_zero() {
    let bias = "model.layers.0.self_attn.o_proj.bias";
    assert_is("gptq-act-order", with_tensor("gptq-act-order", bias, 0).root());
    hipc(&["check", "auto", with_tensor("gptq-act-order", bias, 1).root()]).refuses(&[bias, "unexpected"]);
}

#[test]
fn a_tied_model_may_store_only_its_head() {
    let only_head = with_header("gptq-4bit", |header, _| {
        let table = header.remove("model.embed_tokens.weight").unwrap();
        header.insert("lm_head.weight".into(), table);
    });
    assert_is("gptq-4bit", only_head.root());
    only_head.set_config("tie_word_embeddings", false.into());
    hipc(&["check", "auto", only_head.root()]).refuses(&["embed_tokens.weight` is missing"]);
}

/// Writes every whole number with a fraction of zero.
fn with_fractions(value: &mut Value) {
    match value {
        Value::Number(number) => *value = number.as_f64().unwrap().into(),
        Value::Array(items) => items.iter_mut().for_each(with_fractions),
        Value::Object(entries) => entries.values_mut().for_each(with_fractions),
        _ => {}
    }
}

#[test]
fn numbers_may_be_as_python_writes_them() {
    for name in ["gemma4-moe", "qwen35", "mlx-qwen35-4bit", "gptq-dynamic", "ct-fp8-block"] {
        let scratch = Scratch::with(&[name]);
        let mut config: Value = serde_json::from_slice(&fs::read(scratch.path("config.json")).unwrap()).unwrap();
        with_fractions(&mut config);
        let odd =
            r#"{"task_specific_params": {"limit": [-Infinity, Infinity], "loss": NaN, "note": "NaN \" Infinity"},"#;
        scratch.write("config.json", config.to_string().replacen('{', odd, 1));
        assert_is(name, scratch.root());
    }
}

#[test]
fn a_whole_float_samples_as_the_integer_does() {
    let reply = |top_k: &str| {
        let scratch = Scratch::with(&["llama"]);
        scratch.write(
            "generation_config.json",
            format!(r#"{{"temperature": 2, "top_k": {top_k}, "eos_token_id": [1.0]}}"#),
        );
        hipc(&["run", "auto", scratch.root(), "--tokens", "5,6", "-n", "12", "--seed", "1", "--json"]).json()["tokens"]
            .take()
    };
    assert_eq!(reply("3.0"), reply("3"));
    assert_ne!(reply("3.0"), reply("200"));
}

#[test]
fn what_a_config_declares_must_be_there() {
    for (name, part) in
        [("ct-w4a16-asym-moe", "weight_zero_point"), ("ct-act-order", "weight_g_idx"), ("gptq-act-order", "g_idx")]
    {
        let without = with_header(name, |header, _| {
            let renamed = |(name, entry): (String, Value)| (name.replace(part, "inv_freq"), entry);
            *header = std::mem::take(header).into_iter().map(renamed).collect();
        });
        hipc(&["check", "auto", without.root()]).refuses(&[&format!(".{part}` is missing")]);
    }
}

#[test]
fn a_side_file_counts_where_the_config_is_silent_and_the_weights_are_quantized() {
    let scratch = Scratch::with(&["gptq-v2-act-order"]);
    scratch.set_config("quantization_config", json!({"quant_method": "gptq", "bits": 4, "group_size": 32}));
    assert_is("gptq-v2-act-order", scratch.root());

    let floats = Scratch::with(&["qwen3-moe"]);
    floats.write("quantize_config.json", r#"{"checkpoint_format": "marlin"}"#);
    floats.set_config("compression_config", json!({"sparsity_config": {"format": "dense"}}));
    assert_is("qwen3-moe", floats.root());
    let scale = "model.layers.0.self_attn.o_proj.output_scale";
    hipc(&["check", "auto", with_tensor("qwen3-moe", scale, 1).root()]).refuses(&[scale, "unexpected"]);
}
