//! `hipc diff`: planted faults are named, and right programs pass.

use std::fs;

use serde_json::{Value, json};

use crate::golden::{CASES, Case};
use crate::seeded::Seeded;
use crate::support::{Outcome, Scratch, fixture, gpu, header, hipc};

const DEVICES: [&str; 2] = ["reference", "cpu"];

pub fn diff(program: &str, weights: &str, against: &str, options: &[&str]) -> Outcome {
    let words: &[&str] = &["diff", program, weights, "--against", against];
    hipc(&[words, options].concat())
}

pub fn dump(name: &str) -> String {
    fixture(&format!("proof/{name}.safetensors"))
}

/// The JSON of a comparison that must fail.
#[track_caller]
pub fn failed(outcome: &Outcome) -> Value {
    assert_eq!(outcome.code, Some(1), "{}{}", outcome.stdout, outcome.stderr);
    serde_json::from_str(&outcome.stdout).expect(&outcome.stderr)
}

/// `proof/program.ron` with one change, as `program.ron` of a new folder.
pub fn planted(old: &str, new: &str) -> Scratch {
    let scratch = Scratch::with(&[]);
    scratch.write("program.ron", fs::read(fixture("proof/program.ron")).unwrap());
    scratch.replace("program.ron", old, new);
    scratch
}

#[track_caller]
fn assert_blames(program: &str, weights: &str, against: &str, layer: usize, step: &str, value: &str) {
    for device in DEVICES {
        let found = failed(&diff(program, weights, against, &["--device", device, "--json"]));
        let first = &found["first"];
        assert_eq!(found["agree"], false);
        assert_eq!(first["layer"], layer, "on {device}: {first}");
        assert_eq!(first["steps"], json!([step]), "on {device}: {first}");
        assert_eq!(first["value"], format!("`layers.{layer}.{value}`"), "on {device}: {first}");
        let layers = found["layers"].as_array().unwrap();
        assert_eq!(layers.iter().position(|entry| entry["wrong"] == true), Some(layer));
    }
}

/// Sets one of the program's switches in the first layer, and then in the last. `#` stands for the layer.
fn switch_is_blamed(old: &str, new: &str, step: &str, value: &str) {
    for layer in [0, 2] {
        let scratch = planted(old, &new.replace('#', &layer.to_string()));
        assert_blames(&scratch.path("program.ron"), &fixture("llama"), &dump("llama"), layer, step, value);
    }
}

/// Negates the last element of a BF16 tensor of a sharded checkpoint.
fn negate_last(model: &Scratch, tensor: &str) {
    let index: Value = serde_json::from_slice(&fs::read(model.path("model.safetensors.index.json")).unwrap()).unwrap();
    let shard = index["weight_map"][tensor].as_str().unwrap();
    let mut bytes = fs::read(model.path(shard)).unwrap();
    let (tensors, start) = header(&bytes);
    bytes[start + tensors[tensor]["data_offsets"][1].as_u64().unwrap() as usize - 1] ^= 0x80;
    model.write(shard, bytes);
}

#[test]
fn a_wrong_rope_pairing_is_named() {
    switch_is_blamed("adjacent: false", "adjacent: \"layer == #\"", "Attention", "self_attn.queries");
}

#[test]
fn a_wrong_norm_offset_is_named() {
    switch_is_blamed("offset: 0", "offset: \"1 if layer == # else 0\"", "Feed", "post_attention_layernorm");
}

#[test]
fn swapped_gate_and_up_are_named() {
    switch_is_blamed("swapped: false", "swapped: \"layer == #\"", "Feed", "mlp.down_proj.input");
}

#[test]
fn a_changed_norm_weight_is_named() {
    for (layer, step, norm) in [(0, "Attention", "input_layernorm"), (2, "Mlp", "post_attention_layernorm")] {
        let model = Scratch::with(&["llama"]);
        negate_last(&model, &format!("model.layers.{layer}.{norm}.weight"));
        assert_blames("auto", model.root(), &dump("llama"), layer, step, norm);
        assert_blames("auto", model.root(), &fixture("llama"), layer, step, norm);
    }
}

#[test]
fn a_window_off_by_one_is_named() {
    for (layer, change) in [(0, "+ 1"), (3, "- (1 if layer == 3 else 0)")] {
        let scratch = Scratch::with(&[]);
        let program = scratch.write("program.ron", hipc(&["programs", "gemma4"]).text());
        scratch.replace("program.ron", "else span", &format!("else span {change}"));
        let weights = fixture("gemma4-e");
        let against = dump("gemma4-e");
        assert_blames(&program, &weights, &against, layer, "SandwichAttention", "self_attn.o_proj.input");
    }
}

#[test]
fn a_report_gives_the_place_the_source_and_a_chart() {
    let scratch = planted("swapped: false", "swapped: \"layer == 2\"");
    let outcome = diff(&scratch.path("program.ron"), &fixture("llama"), &dump("llama"), &["--device=cpu"]);
    let text = &outcome.stdout;
    assert_eq!(outcome.code, Some(1));
    assert!(text.starts_with("layer 2, Feed: "), "{text}");
    assert!(text.contains("sigmoid(up if swapped else gate)") && text.contains("the noise expected there"), "{text}");
    let marked = text.lines().filter(|line| line.ends_with("  wrong")).map(|line| line.split_whitespace().next());
    assert_eq!(marked.collect::<Vec<_>>(), [Some("2"), Some("head")], "{text}");
}

#[test]
fn a_dump_of_layers_alone_names_the_layer_and_all_its_steps() {
    let scratch = planted("adjacent: false", "adjacent: \"layer == 2\"");
    let program = scratch.path("program.ron");
    let golden = fixture("llama/golden.safetensors");
    let found = failed(&diff(&program, &fixture("llama"), &golden, &["--device=cpu", "--json"]));
    assert_eq!(found["first"]["layer"], 2);
    assert_eq!(found["first"]["steps"], json!(["Attention", "Feed"]));
}

#[test]
fn a_value_that_is_not_finite_is_traced_to_its_step() {
    let model = Scratch::with(&["llama"]);
    model.plant_nan("model.layers.1.mlp.up_proj.weight");
    assert_blames("auto", model.root(), &dump("llama"), 1, "Mlp", "mlp.up_proj");
}

#[test]
fn no_golden_raises_an_alarm() {
    for name in CASES {
        let weights = Case::open(name).weights;
        let golden = fixture(&format!("{name}/golden.safetensors"));
        for device in DEVICES {
            diff("auto", &weights, &golden, &["--device", device]).prints(&["ok: all"]);
        }
    }
}

#[test]
fn every_value_of_a_dump_is_compared_and_agrees() {
    let own = fixture("proof/program.ron");
    for (program, name) in [("auto", "llama"), (own.as_str(), "llama"), ("auto", "gemma4-e")] {
        // All entries but the notes and the tokens.
        let values = header(&fs::read(dump(name)).unwrap()).0.as_object().unwrap().len() - 2;
        for device in DEVICES {
            let found = diff(program, &fixture(name), &dump(name), &["--device", device, "--json"]).json();
            assert_eq!(found["compared"], values);
            assert!(found["agree"] == true && found["first"].is_null(), "{found}");
        }
    }
}

#[test]
fn a_dump_in_bf16_raises_no_alarm() {
    for device in DEVICES {
        diff("auto", &fixture("llama"), &dump("llama-bf16"), &["--device", device]).prints(&["ok: all"]);
    }
}

#[test]
fn the_cpu_agrees_with_its_shadow_and_with_single_rows() {
    for name in CASES {
        for against in ["reference", "rows=1"] {
            diff("auto", &Case::open(name).weights, against, &["--device=cpu"]).prints(&["ok: all"]);
        }
    }
}

#[test]
fn a_gpu_agrees_with_its_shadows_and_with_direct_launches() {
    for against in ["reference", "cpu", "direct"] {
        diff("auto", &fixture("llama"), against, &["--device", gpu(), "-n", "4", "--rows=1"]).prints(&["ok: all"]);
    }
}

#[test]
fn weights_are_no_distance_from_themselves() {
    let weights = fixture("llama");
    let found = diff("auto", &weights, &weights, &["--device=cpu", "--json"]).json();
    let layers = found["layers"].as_array().unwrap();
    assert_eq!(layers.len(), 4);
    assert!(layers.iter().all(|layer| layer["error"] == 0.0 && layer["kl"] == 0.0), "{found}");
}

#[test]
fn eight_bits_agree_with_their_source_and_four_are_too_noisy_to_tell() {
    let weights = fixture("llama");
    let quantized = |format| diff("auto", &weights, &weights, &["--device=cpu", "--quantize", format, "--json"]);
    for (found, outcome) in [(quantized("q8_0").json(), "agrees"), (failed(&quantized("q4_0")), "inconclusive")] {
        assert!(found["outcome"] == outcome && found["first"].is_null(), "{found}");
        assert!(found["layers"].as_array().unwrap().iter().all(|layer| layer["kl"].as_f64().unwrap() > 0.0), "{found}");
    }
}

#[test]
fn a_tolerance_replaces_the_limits_both_ways() {
    let scratch = planted("offset: 0", "offset: 1");
    let weights = fixture("llama");
    diff(&scratch.path("program.ron"), &weights, &dump("llama"), &["--device=cpu", "--tolerance=100"]).prints(&["ok"]);
    // The first launch already rounds to bf16, which moves a row by about 2e-3.
    let found = failed(&diff("auto", &weights, "reference", &["--device=cpu", "--tolerance=1e-4", "--json"]));
    assert_eq!(found["first"]["value"], "the result in launch 0");
    assert!((found["first"]["limit"].as_f64().unwrap() - 1e-4).abs() < 1e-9);
}

#[test]
fn a_dump_of_another_model_or_input_is_refused() {
    let weights = fixture("llama");
    let against = dump("llama");
    diff("auto", &fixture("qwen3-moe"), &against, &["--device=cpu"]).refuses(&["another model", "2 layers"]);
    diff("auto", &weights, &fixture("qwen3-moe"), &["--device=cpu"]).refuses(&["another model", "2 layers"]);
    diff("auto", &weights, &against, &["-n", "5"]).refuses(&["another length", "12 tokens", "5 were"]);
    diff("auto", &weights, &against, &["--tokens=1,2,3,4,5,6,7,8,9,10,11,12"]).refuses(&["other tokens"]);
}

#[test]
fn a_dump_of_a_shallower_model_is_refused() {
    diff("auto", &fixture("gemma4-e"), &dump("llama"), &["--device=cpu"]).refuses(&["another model"]);
}

#[test]
fn a_damaged_dump_or_an_unknown_opponent_is_refused() {
    let scratch = Scratch::with(&[]);
    let weights = fixture("llama");
    let cut = scratch.write("cut.safetensors", &fs::read(dump("llama")).unwrap()[..100_000]);
    diff("auto", &weights, &cut, &[]).refuses(&["cut.safetensors", "cut short"]);
    diff("auto", &weights, "nonsense", &[]).refuses(&["nonsense", "rows=R"]);
    diff("auto", &weights, "rows=0", &[]).refuses(&["1 to 8192"]);
    assert_eq!(diff("auto", &weights, "cpu", &["--tokens=1", "-n", "2"]).code, Some(2));
}

/// A later launch copies the attention's result for the grouped product, and has no noise of its own.
#[test]
fn a_copy_of_a_rounded_result_is_no_fault() {
    let case = Seeded::build("deepseek_v3");
    hipc(&["diff", "auto", case.weights.root(), "--random", "f16", "--kv", "q8", "--device", "cpu"]).prints(&["ok"]);
}
