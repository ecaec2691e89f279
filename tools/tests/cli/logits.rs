//! `hipc logits` against transformers.

use crate::golden::{Case, errors};
use crate::support::gpu;

#[test]
fn a_gpu_matches_a_golden() {
    Case::open("llama").assert_matches_with_residuals("auto", gpu());
}

#[test]
fn residuals_are_written_only_on_request() {
    let case = Case::open("llama");
    assert_eq!(case.logits("llama", &["--device", "cpu"]).names(), ["logits", "tokens"]);
    let tapped = case.logits("llama", &["--device", "cpu", "--hidden"]);
    assert_eq!(tapped.names(), ["hidden.0", "hidden.1", "hidden.2", "logits", "tokens"]);
}

#[test]
fn rows_and_threads_change_no_bit_on_the_cpu() {
    for name in ["gemma4-moe", "gguf-llama-q8_0"] {
        let case = Case::open(name);
        let prefill = case.logits("auto", &["--device", "cpu"]);
        for (rows, threads) in [("1", "1"), ("5", "3"), ("17", "2")] {
            let batched = case.logits("auto", &["--device", "cpu", "--rows", rows, "--threads", threads]);
            assert!(batched == prefill, "{name} differs at {rows} rows on {threads} threads");
        }
    }
}

/// A weight moves by about 0.5% of its block's spread in 8 bits and 9% in 4. Three layers multiply that a few times.
#[test]
fn quantizing_at_load_costs_what_the_bit_width_predicts() {
    let case = Case::open("llama");
    for (format, expected) in [("q8_0", 0.005..0.05), ("q4_0", 0.09..0.6)] {
        for device in ["reference", "cpu"] {
            let found = case.logits("auto", &["--device", device, "--quantize", format]);
            let (median, _) = errors(&found.rows("logits"), &case.golden.rows("logits"));
            assert!(expected.contains(&median), "{format} on {device} is off by {median}");
        }
    }
}

#[test]
fn widening_at_load_takes_away_the_rounding_of_activations() {
    let case = Case::open("llama");
    let error = |flags: &[&str]| {
        let found = case.logits("auto", &[&["--device", "cpu", "--kv", "f32"], flags].concat());
        errors(&found.rows("logits"), &case.golden.rows("logits")).0
    };
    let plain = error(&[]);
    let wide = error(&["--quantize", "f32"]);
    assert!(wide < 1e-3 && wide < plain / 5.0, "{wide} against {plain}");
}
