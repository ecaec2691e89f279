//! What a checkpoint has and a program does not read is warned of, honoured or refused.

use std::fs;

use serde_json::json;

use crate::golden::{CASES, Case, Tensors};
use crate::support::{Outcome, Scratch, fixture, header, hipc, tensor_file};

fn check(weights: &str) -> Outcome {
    hipc(&["check", "auto", weights])
}

#[test]
fn no_test_checkpoint_gets_a_warning() {
    for name in CASES {
        assert_eq!(check(&Case::open(name).weights).stderr, "", "{name}");
    }
    assert_eq!(check(&fixture("gguf-llama-split-f16")).stderr, "");
}

#[test]
fn a_rotation_is_refused_unless_it_is_in_the_weights() {
    let with = |location: &str| {
        let model = Scratch::with(&["ct-qwen3-moe"]);
        let transforms =
            json!({ "config_groups": { "u": { "type": "hadamard", "apply": [{ "location": location }] } } });
        model.replace(
            "config.json",
            "\"quant_method\"",
            &format!("\"transform_config\": {transforms}, \"quant_method\""),
        );
        check(model.root())
    };
    with("weight_output").prints(&["ok"]);
    with("input").refuses(&["config.json", "transform_config", "input"]);
}

#[test]
fn a_key_that_is_not_read_is_named_at_any_depth() {
    let model = Scratch::with(&["llama"]);
    model.set_config("attention_sink_count", json!(4));
    model.set_config("unset_switch", json!(null));
    model.set_config("resid_dropout", json!(0.1));
    model.replace("config.json", "\"factor\"", "\"stretch\":2,\"factor\"");
    let outcome = check(model.root());
    outcome.warns(&["config.json", "`attention_sink_count = 4`", "`rope_scaling.stretch = 2`"]);
    assert!(
        !["unset_switch", "resid_dropout", "factor"].iter().any(|key| outcome.stderr.contains(key)),
        "{}",
        outcome.stderr
    );
}

#[test]
fn a_program_can_say_that_a_key_is_harmless_but_not_that_it_is_read() {
    let model = Scratch::with(&["llama"]);
    let program = model.write("mine.ron", fs::read(fixture("proof/program.ron")).unwrap());
    hipc(&["check", &program, model.root()]).warns(&["`hidden_size = 64`", "`rope_theta = 10000`"]);
    model.replace("mine.ron", "tensors: [", "ignore: [\"*_size\", \"num_*\", \"rope_theta\"], tensors: [");
    let warned = hipc(&["check", &program, model.root()]).stderr;
    assert!(warned.contains("hidden_act") && !warned.contains("_size") && !warned.contains("rope"), "{warned}");
}

#[test]
fn weights_beside_the_model_are_named() {
    let model = Scratch::with(&["llama"]);
    let shard = fs::read(model.path("model-00001-of-00003.safetensors")).unwrap();
    for name in
        ["model-00004-of-00004.safetensors", "adapter_model.safetensors", "pytorch_model.bin", "training_args.bin"]
    {
        model.write(name, &shard);
    }
    let outcome = check(model.root());
    outcome.warns(&["00004.safetensors", "adapter_model.safetensors", "pytorch_model.bin", "--lora"]);
    assert!(!outcome.stderr.contains("training_args") && !outcome.stderr.contains("golden"), "{}", outcome.stderr);

    // One file of several was chosen on purpose.
    let models = Scratch::with(&["gguf-llama-q8_0"]);
    models.write("other.gguf", b"");
    assert_eq!(check(&models.path("model.gguf")).stderr, "");
    models.write("style-LoRA-f16.gguf", b"");
    check(&models.path("model.gguf")).warns(&["style-LoRA-f16.gguf"]);
}

/// The fixture's head is its own, so the golden logits are those of the stored head.
#[test]
fn a_stored_head_is_used_unless_it_is_the_embedding() {
    let model = Scratch::with(&["qwen3-moe"]);
    model.set_config("tie_word_embeddings", json!(true));
    let golden = fixture("qwen3-moe/golden.safetensors");
    hipc(&["diff", "auto", model.root(), "--against", &golden, "--device=reference"]).prints(&["ok: all"]);

    let bytes = fs::read(model.path("model.safetensors")).unwrap();
    let (tensors, start) = header(&bytes);
    let offset = |name: &str, end: usize| tensors[name]["data_offsets"][end].as_u64().unwrap() as usize;
    let mut data = bytes[start..].to_vec();
    let embedding = "model.embed_tokens.weight";
    data.copy_within(offset(embedding, 0)..offset(embedding, 1), offset("lm_head.weight", 0));
    let file = model.write("model.safetensors", tensor_file(&tensors, &data));
    assert_eq!(Tensors::read(&file).shape(embedding), Tensors::read(&file).shape("lm_head.weight"));
    check(model.root()).prints(&["1 unused"]);
}
