//! `hipc tape`: what its hash covers.

use std::collections::HashSet;

use crate::support::{Scratch, fixture, hipc};

fn hash(program: &str, weights: &str, options: &[&str]) -> String {
    let words: &[&str] = &["tape", program, weights, "--hash"];
    hipc(&[words, options].concat()).text().trim().to_owned()
}

#[test]
fn only_a_change_of_meaning_changes_the_hash() {
    for target in ["--target=cpu", "--target=sm_90"] {
        let own = Scratch::with(&["own"]);
        let weights = fixture("llama");
        let original = hash(&fixture("own/program.ron"), &weights, &[target]);
        let edited = || hash(&own.path("program.ron"), &weights, &[target]);

        own.replace("program.ron", "Program(", "// A remark.\n\nProgram(");
        assert_eq!(edited(), original, "after a comment");
        own.replace("program.ron", "Sharpen", "Amplify");
        own.replace("program.ron", "Block", "Layer2");
        own.replace("blocks.ron", "Block", "Layer2");
        assert_eq!(edited(), original, "after renaming steps");
        own.replace("program.ron", "\n", "\r\n");
        assert_eq!(edited(), original, "with Windows line ends");
        own.replace("program.ron", "by: 3.0", "by: 5.0");
        assert_ne!(edited(), original, "after changing a constant");
    }
}

#[test]
fn the_hash_tells_rows_targets_and_formats_apart() {
    let options = ["--rows=1", "--rows=4", "--rows=512", "--target=sm_90", "--quantize=q8_0", "--quantize=q4_0"];
    let hashes: HashSet<String> = options.iter().map(|&option| hash("auto", &fixture("llama"), &[option])).collect();
    assert_eq!(hashes.len(), options.len());
}

#[test]
fn the_rows_that_want_logits_can_be_chosen() {
    let weights = fixture("llama");
    let tape = |options: &[&str]| hipc(&[&["tape", "auto", &weights, "--rows=64"], options].concat());
    assert_eq!(tape(&["--json"]).json()["logit_rows"], 1);
    assert_eq!(tape(&["--json", "--logit-rows=5"]).json()["logit_rows"], 16);
    assert_eq!(tape(&["--json", "--logit-rows=17"]).json()["logit_rows"], 64);
    tape(&["--logit-rows=65"]).refuses(&["--logit-rows is 65", "--rows is only 64"]);

    let saved = Scratch::with(&[]);
    let prefill = saved.write("prefill.json", tape(&["--json"]).text());
    assert!(tape(&["--logit-rows=64", "--diff", &prefill]).stdout.contains("gives logits for 1 of its rows"));
}

#[test]
fn a_bare_config_gives_the_tape_of_its_bf16_weights() {
    assert_eq!(hash("auto", &fixture("llama/config.json"), &[]), hash("auto", &fixture("llama"), &[]));
}

#[test]
fn text_and_json_carry_the_same_hash() {
    let weights = fixture("gemma4-moe");
    let hash = hash("auto", &weights, &[]);
    hipc(&["tape", "auto", &weights]).prints(&["attend", "matmul", &hash]);
    let found = hipc(&["tape", "auto", &weights, "--json"]).json();
    assert_eq!(found["hash"], hash.as_str());
    assert!(!found["launches"].as_array().unwrap().is_empty());
}

#[test]
fn a_run_reports_the_family_hash() {
    let weights = fixture("gemma4-e");
    let run = hipc(&["run", "auto", &weights, "--tokens", "5,6", "-n", "2", "--device", "cpu", "--json"]).json();
    assert_eq!(run["tape_hash"], hipc(&["tape", "auto", &weights, "--family-hash"]).text().trim());
}

#[test]
fn the_graph_is_printed_with_its_source_lines() {
    let graph = hipc(&["tape", "auto", &fixture("llama"), "--graph"]);
    graph.prints(&[
        "layer 1:",
        "= linear @layers.1.self_attn.q_proj <- n",
        "(Attention, <built-in>/steps/prenorm.ron:",
    ]);
}
