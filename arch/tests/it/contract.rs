//! The contract of a built-in program, on a Gemma 4 of four layers whose last two share keys and values.

use hipc_arch::{Checkpoint, Error, Model, Summary, programs};
use serde_json::{Value, json};

use crate::common::refused;
use crate::write::{Tensor, checkpoint};

const PREFIX: &str = "model.language_model";

/// A layer's tensors in safetensors and in GGUF. The first three are those that a sharing layer does not use.
fn layer(head: usize) -> [(&'static str, &'static str, Vec<usize>); 14] {
    [
        ("self_attn.k_proj.weight", "attn_k", vec![head, 24]),
        ("self_attn.v_proj.weight", "attn_v", vec![head, 24]),
        ("self_attn.k_norm.weight", "attn_k_norm", vec![head]),
        ("self_attn.q_proj.weight", "attn_q", vec![2 * head, 24]),
        ("self_attn.q_norm.weight", "attn_q_norm", vec![head]),
        ("self_attn.o_proj.weight", "attn_output", vec![24, 2 * head]),
        ("mlp.gate_proj.weight", "ffn_gate", vec![40, 24]),
        ("mlp.up_proj.weight", "ffn_up", vec![40, 24]),
        ("mlp.down_proj.weight", "ffn_down", vec![24, 40]),
        ("input_layernorm.weight", "attn_norm", vec![24]),
        ("post_attention_layernorm.weight", "post_attention_norm", vec![24]),
        ("pre_feedforward_layernorm.weight", "ffn_norm", vec![24]),
        ("post_feedforward_layernorm.weight", "post_ffw_norm", vec![24]),
        ("layer_scalar", "layer_output_scale", vec![1]),
    ]
}

fn tensors(gguf: bool, with_unused: bool) -> Vec<Tensor> {
    let tensor = |own: &str, in_gguf: &str, shape: &[usize]| {
        Tensor::zeros(&if gguf { format!("{in_gguf}.weight") } else { format!("{PREFIX}.{own}") }, "F32", shape)
    };
    let mut all =
        vec![tensor("embed_tokens.weight", "token_embd", &[10, 24]), tensor("norm.weight", "output_norm", &[24])];
    for (at, head) in [8, 16, 8, 16].into_iter().enumerate() {
        for (own, in_gguf, shape) in layer(head).into_iter().skip(if at < 2 || with_unused { 0 } else { 3 }) {
            all.push(tensor(&format!("layers.{at}.{own}"), &format!("blk.{at}.{in_gguf}"), &shape));
        }
    }
    if gguf {
        all.push(tensor("", "rope_freqs", &[8]));
    }
    all
}

const CONFIG: &str = r#"{"model_type": "gemma4", "text_config": {
    "vocab_size": 10, "hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 4, "num_kv_shared_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "global_head_dim": 16, "sliding_window": 4,
    "rms_norm_eps": 1e-6, "hidden_activation": "gelu_pytorch_tanh", "hidden_size_per_layer_input": 0,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
    "rope_parameters": {"sliding_attention": {"rope_theta": 100}, "full_attention": {"rope_theta": 1000}}
}}"#;
const KEYS: &str = r#"{"general.architecture": "gemma4",
    "gemma4.embedding_length": 24, "gemma4.feed_forward_length": 40, "gemma4.block_count": 4,
    "gemma4.attention.shared_kv_layers": 2, "gemma4.attention.head_count": 2, "gemma4.attention.head_count_kv": 1,
    "gemma4.attention.key_length": 16, "gemma4.attention.key_length_swa": 8, "gemma4.attention.sliding_window": 4,
    "gemma4.attention.layer_norm_rms_epsilon": 1e-6, "gemma4.attention.sliding_window_pattern": [true, false, true, false],
    "gemma4.rope.freq_base": 1000, "gemma4.rope.freq_base_swa": 100
}"#;

fn auto(config: &Value, tensors: &[Tensor]) -> Result<Summary, Error> {
    let folder = checkpoint(config, tensors);
    let opened = Checkpoint::open(folder.path())?;
    Ok(Model::bind(&programs::choose(&opened, &[])?.1, &opened)?.summary.unwrap())
}

fn check(gguf: bool, tensors: &[Tensor]) -> Result<Summary, Error> {
    let text = if gguf { KEYS } else { CONFIG };
    auto(&text.parse().unwrap(), tensors)
}

#[test]
fn sharing_layers_may_carry_or_omit_their_unused_tensors() {
    for gguf in [false, true] {
        for (with_unused, unused) in [(false, 0), (true, 6)] {
            let summary = check(gguf, &tensors(gguf, with_unused)).unwrap();
            assert_eq!((summary.required, summary.unused), (52 + usize::from(gguf), unused));
        }
    }
}

#[test]
fn removing_any_required_tensor_is_refused_by_name() {
    for gguf in [false, true] {
        let whole = tensors(gguf, false);
        for (at, tensor) in whole.iter().enumerate() {
            let result = check(gguf, &[&whole[..at], &whole[at + 1..]].concat());
            match tensor.name.as_str() {
                // Its absence is how GGUF says that a full layer's keys are its values too.
                "blk.1.attn_v.weight" => assert_eq!(result.unwrap().required, 52),
                // The vocabulary's size comes from it, so the program fails before it has a contract.
                "token_embd.weight" => _ = refused(result, &["stored('embed_tokens')"]),
                name => {
                    let message = refused(result, &[&format!("`{name}` is missing")]);
                    assert_eq!(message.matches("is missing").count(), 1, "{message}");
                }
            }
        }
    }
}

#[test]
fn adding_an_unknown_tensor_is_refused_by_name() {
    let cases = [
        (false, "model.language_model.layers.4.mlp.up_proj.weight"),
        (false, "model.language_model.layers.0.self_attn.q_proj.bias"),
        (false, "model.language_model.layers.3.self_attn.k_proj_2.weight"),
        (false, "model.vision_tower_2.weight"),
        (true, "blk.4.ffn_up.weight"),
        (true, "blk.0.attn_sinks.weight"),
    ];
    for (gguf, name) in cases {
        let tensors = [tensors(gguf, true), vec![Tensor::zeros(name, "F32", &[24])]].concat();
        refused(check(gguf, &tensors), &[&format!("`{name}` is unexpected")]);
    }
}

#[test]
fn every_kind_of_fault_is_named_in_one_run() {
    let mut tensors = tensors(false, false);
    let changes = [
        (
            "layers.0.mlp.up_proj.weight",
            "F32",
            vec![24, 40],
            "has the shape [24, 40], but the program expects [40, 24]",
        ),
        ("layers.1.self_attn.q_norm.weight", "F32", vec![8], "has the shape [8], but the program expects [16]"),
        ("layers.2.layer_scalar", "F32", vec![2], "has the shape [2], but the program expects [1]"),
        ("layers.3.input_layernorm.weight", "I32", vec![24], "has the dtype I32"),
        ("stray.weight", "F32", vec![1], "is unexpected"),
    ];
    let mut facts = vec![format!("`{PREFIX}.norm.weight` is missing")];
    tensors.remove(1);
    for (name, dtype, shape, fault) in changes {
        let name = format!("{PREFIX}.{name}");
        tensors.retain(|tensor| tensor.name != name);
        tensors.push(Tensor::zeros(&name, dtype, &shape));
        facts.push(format!("`{name}` {fault}"));
    }
    refused(check(false, &tensors), &facts.iter().map(String::as_str).collect::<Vec<_>>());
}

#[test]
fn a_fault_in_every_layer_is_explained_once_and_lists_each_tensor() {
    let mut tensors = tensors(true, false);
    tensors.retain(|tensor| !tensor.name.contains("ffn_up"));
    let message = refused(check(true, &tensors), &["`blk.0.ffn_up.weight`", "`blk.3.ffn_up.weight`"]);
    assert_eq!((message.matches("this needs").count(), message.matches("is missing").count()), (1, 4), "{message}");
}

#[test]
fn vision_and_audio_are_skipped_and_counted() {
    let others = ["model.vision_tower.a.weight", "model.vision_tower.b", "model.audio_tower.a", "model.embed_audio.a"];
    let others = others.map(|name| Tensor::zeros(name, "I32", &[3]));
    let summary = check(false, &[tensors(false, false), others.to_vec()].concat()).unwrap();
    assert_eq!(
        json!(summary.skipped),
        json!({"model.vision_tower": 2, "model.audio_tower": 1, "model.embed_audio": 1})
    );
    assert_eq!((summary.required, summary.unused), (52, 0));
}

#[test]
fn an_unknown_model_type_lists_the_known_ones() {
    let wrapper = json!({"model_type": "other", "text_config": {"model_type": "llama"}});
    for config in [json!({"model_type": "other"}), wrapper, json!({"general.architecture": "other"})] {
        refused(auto(&config, &tensors(false, false)), &["unknown model type `other`", "gemma4", "llama", "qwen3"]);
    }
}
