//! An output file appears whole or not at all.

use std::fs;

use crate::golden::Tensors;
use crate::support::{Outcome, Scratch, fixture, hipc};

fn logits(weights: &str, out: &str) -> Outcome {
    hipc(&["logits", "auto", weights, "--tokens", "5,6,255", "--rows", "1", "--device", "cpu", "--out", out])
}

#[test]
fn success_replaces_the_file_and_leaves_no_other() {
    let folder = Scratch::with(&[]);
    let out = folder.write("out", vec![b'x'; 100_000]);
    assert_eq!(logits(&fixture("llama"), &out).text(), "");
    assert_eq!(Tensors::read(&out).rows("logits").len(), 3);
    assert_eq!(folder.names(), ["out"]);
}

#[test]
fn a_failure_midway_leaves_the_folder_as_it_was() {
    let model = Scratch::with(&["llama"]);
    let folder = Scratch::with(&[]);
    // This is the row of the last token, so two batches succeed first.
    model.plant_nan("model.embed_tokens.weight");
    logits(model.root(), &folder.path("new")).refuses(&["position 2", "not finite"]);
    let old = folder.write("old", "earlier results");
    logits(model.root(), &old).refuses(&["not finite"]);
    assert_eq!(fs::read_to_string(old).unwrap(), "earlier results");
    assert_eq!(folder.names(), ["old"]);
}

#[test]
fn a_path_that_cannot_be_written_is_named() {
    let folder = Scratch::with(&[]);
    logits(&fixture("llama"), &folder.path("absent/out")).refuses(&["cannot write", "absent/out"]);
    logits(&fixture("llama"), folder.root()).refuses(&[folder.root(), "not a regular file"]);
}
