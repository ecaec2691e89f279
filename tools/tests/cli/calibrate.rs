//! `hipc calibrate` against Hessians from PyTorch hooks.

use std::fs;

use safetensors::SafeTensors;
use serde_json::Value;

use crate::diff::failed;
use crate::golden::{Tensors, errors};
use crate::seeded::Seeded;
use crate::support::{Outcome, Scratch, fixture, header, hipc, list};

fn hooks() -> Tensors {
    Tensors::read(&fixture("proof/qwen3-moe-hessians.safetensors"))
}

/// On the tokens and windows that the hooks saw.
fn calibrate(name: &str, options: &[&str]) -> Outcome {
    let weights = fixture(name);
    let tokens = list(&hooks().ids("tokens"));
    let words: &[&str] = &["calibrate", "auto", &weights, "--tokens", &tokens, "--window=40", "--json"];
    hipc(&[words, options].concat())
}

/// The bytes of a weight's matrix, or with the ending `.rows` of its count, under whichever name holds them.
fn stored(path: &str, weight: &str, ending: &str) -> Vec<u8> {
    let bytes = fs::read(path).unwrap();
    let shared: Value = serde_json::from_str(header(&bytes).0["__metadata__"]["shared"].as_str().unwrap()).unwrap();
    let name = format!("{}{ending}", shared[weight].as_str().unwrap_or(weight));
    SafeTensors::deserialize(&bytes).unwrap().tensor(&name).unwrap().data().to_vec()
}

#[track_caller]
fn assert_matches(found: &[u8], expected: Vec<f64>, weight: &str) {
    let found = Vec::from_iter(found.as_chunks::<4>().0.iter().map(|word| f64::from(f32::from_le_bytes(*word))));
    let (_, error) = errors(&[found], &[expected]);
    assert!(error < 1e-4, "{weight} is off by {error}");
}

#[test]
fn hessians_diagonals_and_counts_match_the_hooks() {
    let folder = Scratch::with(&[]);
    let hooks = hooks();
    let whole = folder.path("whole");
    let diagonal = folder.path("diagonal");
    assert_eq!(calibrate("qwen3-moe", &["--device=reference", "--out", &whole]).json()["tokens"], 96);
    assert_eq!(calibrate("qwen3-moe", &["--device=reference", "--out", &diagonal, "--diagonal"]).json()["tokens"], 96);
    let weights = Vec::from_iter(hooks.names().into_iter().filter(|name| name.ends_with(".weight")));
    assert_eq!(weights.len(), 9);
    for weight in &weights {
        let expected = hooks.rows(weight);
        let rows = i64::from(hooks.ids(&format!("{weight}.rows"))[0]);
        assert_matches(&stored(&whole, weight, ""), expected.concat(), weight);
        let squares = expected.iter().enumerate().map(|(at, row)| row[at]).collect();
        assert_matches(&stored(&diagonal, weight, ""), squares, weight);
        assert_eq!(stored(&whole, weight, ".rows"), rows.to_le_bytes(), "{weight}");
    }
    let (tensors, _) = header(&fs::read(&whole).unwrap());
    assert!(tensors["__metadata__"]["format"] == "hipc-calibration" && tensors["__metadata__"]["version"] == "1");
    assert!(tensors["model.layers.0.self_attn.k_proj.weight"].is_null(), "it shares the matrix of q_proj");
}

#[test]
fn several_runs_over_the_text_give_the_bits_of_one() {
    let folder = Scratch::with(&[]);
    let one = folder.path("one");
    let many = folder.path("many");
    assert_eq!(calibrate("gemma4-moe", &["--device=cpu", "--out", &one]).json()["passes"], 1);
    let found = calibrate("gemma4-moe", &["--device=cpu", "--out", &many, "--memory=0"]).json();
    assert_eq!(found["passes"], found["matrices"]);
    let [one, many] = [one, many].map(|path| fs::read(path).unwrap());
    let (tensors, start) = header(&one);
    assert_eq!(tensors, header(&many).0);
    assert!(one[start..] == many[start..]);
}

/// The counts are those of transformers' linears, with three for each expert.
#[test]
fn every_linear_is_covered() {
    let folder = Scratch::with(&[]);
    for (name, linears) in [("llama", 22), ("qwen3-moe", 47), ("gemma4-e", 52), ("gemma4-moe", 78)] {
        let found = calibrate(name, &["--device=cpu", "--out", &folder.path(name), "--require-coverage"]).json();
        assert!(found["linears"] == linears && found["covered"] == linears, "{name}: {found}");
    }
}

/// One token goes to two of six experts, in each of two layers.
#[test]
fn experts_that_no_token_reached_are_named() {
    let folder = Scratch::with(&[]);
    let weights = fixture("qwen3-moe");
    let out = folder.path("out");
    let words: &[&str] = &["calibrate", "auto", &weights, "--tokens=5", "--device=cpu", "--out", &out];
    hipc(words).prints(&["23 of 47", "no token reached layers.1.mlp.experts"]);
    let found = failed(&hipc(&[words, &["--require-coverage", "--json"]].concat()));
    for layer in 0..2 {
        let idle = found["unreached"][format!("layers.{layer}.mlp.experts")].as_array().unwrap();
        assert_eq!(idle.len(), 4);
        for expert in idle {
            let weight = format!("model.layers.{layer}.mlp.experts.{expert}.down_proj.weight");
            assert_eq!(stored(&out, &weight, ".rows"), [0; 8]);
        }
    }
}

#[test]
fn an_importance_matrix_has_the_diagonals_under_gguf_names() {
    let folder = Scratch::with(&[]);
    let path = folder.path("imatrix.gguf");
    assert_eq!(calibrate("qwen3-moe", &["--device=reference", "--imatrix", &path]).json()["covered"], 47);
    let bytes = fs::read(&path).unwrap();
    assert!(bytes.starts_with(b"GGUF\x03\0\0\0"));
    // After a tensor's name come its rank, two lengths, a type and an offset.
    let after = |name: &str| bytes.windows(name.len()).position(|part| part == name.as_bytes()).unwrap() + name.len();
    let number = |at: usize| u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap()) as usize;
    let header_end = bytes.windows(7).rposition(|part| part == b".counts").unwrap() + 7 + 32;
    for (name, experts, expert, weight) in [
        ("blk.0.attn_k", 1, 0, "model.layers.0.self_attn.k_proj.weight"),
        ("blk.1.ffn_down_exps", 6, 5, "model.layers.1.mlp.experts.5.down_proj.weight"),
    ] {
        let at = after(&format!("{name}.weight.in_sum2"));
        assert_eq!((number(at + 4), number(at + 12)), (64, experts));
        let start = header_end.next_multiple_of(32) + number(at + 24) + 4 * 64 * expert;
        let squares = hooks().rows(weight).iter().enumerate().map(|(at, row)| row[at]).collect();
        assert_matches(&bytes[start..start + 4 * 64], squares, weight);
    }
}

#[test]
fn a_failure_leaves_the_folder_as_it_was() {
    let model = Scratch::with(&["llama", "text"]);
    let folder = Scratch::with(&[]);
    model.plant_nan("model.embed_tokens.weight");
    let old = folder.write("old", "earlier results");
    let new = folder.path("new");
    let words: &[&str] = &["calibrate", "auto", model.root(), "--device=cpu", "--out", &old, "--imatrix", &new];
    hipc(&[words, &["--tokens=5,6,255", "--rows=1"]].concat()).refuses(&["not finite"]);
    hipc(&[words, &["-f", &model.write("empty.txt", "")]].concat()).refuses(&["empty.txt", "no tokens"]);
    assert_eq!(fs::read_to_string(&old).unwrap(), "earlier results");
    assert_eq!(folder.names(), ["old"]);
}

#[test]
fn a_matrix_that_is_applied_again_or_cut_for_two_inputs_is_calibrated() {
    let scratch = Scratch::with(&[]);
    let calibrated = |name: &str| {
        let out = scratch.path(name);
        hipc(&["calibrate", "auto", Seeded::build(name).weights.root(), "--tokens", "4,5,6", "--out", &out]).text();
        Tensors::read(&out)
    };
    let latent = calibrated("deepseek_v3");
    for part in ["k_b_proj", "v_b_proj"] {
        let counts = latent.ids(&format!("model.layers.0.self_attn.kv_b_proj.weight:{part}.rows"));
        assert_eq!(counts, [3; 4], "each of four heads has every token");
    }
    // Its two outer cycles each run the lower stack twice.
    let looped = calibrated("hrm_text");
    assert_eq!(looped.ids("model.L_module.layers.0.mlp.down_proj.weight.rows"), [12]);
}
