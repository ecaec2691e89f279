//! `hipc tune`. Which settings it keeps depends on the clock, so nothing here says which.

use std::path::Path;

use crate::support::{Scratch, fixture, gpu, hipc, hipc_caching_in};

const PROGRAM: &str = r#"Program(version: 1, safetensors: (model_types: []), steps: [
    Lookup(in: "token", out: "x", weight: "table", shape: "[30, 32]"), Linear(weight: "head", shape: "[30]"), Logits()])"#;

#[test]
fn it_tries_the_settings_that_matter_and_later_runs_use_what_it_keeps() {
    let scratch = Scratch::with(&[]);
    let program = scratch.write("own.ron", PROGRAM);
    let config = scratch.write("config.json", "{}");
    let call = |command: &str, flags: &[&str]| {
        hipc_caching_in(
            scratch.root(),
            &[&[command, &program, &config, "--random=bf16", "--device", gpu()], flags].concat(),
        )
    };
    let diff = || call("diff", &["-n", "1", "--verbose"]);
    let before = diff();
    assert!(!before.stderr.contains("hipc tune"), "{}", before.stderr);

    let report = call("tune", &["--depth", "1", "--prompt", "1", "--repeat", "1", "--json"]).json();
    assert_eq!(report["batches"].as_array().unwrap().len(), 1);
    // The model has no attention, and so few tiles that only the depth of the matmul's ring changes a kernel.
    let tried = report["tried"].as_array().unwrap();
    assert_eq!(Vec::from_iter(tried.iter().map(|tried| &tried["setting"])), ["matmul-depth"; 3]);
    assert!(Path::new(report["file"].as_str().unwrap()).starts_with(scratch.path("hipc/tuning")));

    let after = diff();
    assert!(after.stderr.contains("using what `hipc tune` has found"), "{}", after.stderr);
    assert_eq!(after.text(), before.text());
}

#[test]
fn the_cpu_has_nothing_to_tune() {
    hipc(&["tune", "auto", &fixture("llama"), "--device", "cpu"]).refuses(&["only a GPU has settings to tune"]);
}

#[test]
fn a_folder_that_cannot_be_written_is_named() {
    let scratch = Scratch::with(&[]);
    let file = scratch.write("cache", "");
    let tune = ["tune", "auto", &fixture("llama"), "--device", gpu(), "--context", "8", "--depth", "6"];
    hipc_caching_in(&file, &tune).refuses(&["cannot keep the tuning in", &file]);
}
