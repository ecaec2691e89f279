//! `hipc profile`: its sums and its trace. No test here depends on how long anything takes.

use std::fs;

use serde_json::Value;

use crate::support::{Outcome, Scratch, fixture, hipc};

fn profile(options: &[&str]) -> Outcome {
    let weights = fixture("llama");
    let words: &[&str] = &["profile", "auto", &weights, "--repeat=1"];
    hipc(&[words, options].concat())
}

fn column(costs: &Value, field: &str) -> Vec<f64> {
    costs.as_array().unwrap().iter().map(|cost| cost[field].as_f64().unwrap()).collect()
}

#[test]
fn every_table_adds_up_to_the_total() {
    for rows in ["--rows=1", "--rows=32"] {
        let found = profile(&["--device=cpu", "--depth=5", rows, "--json"]).json();
        for table in ["kernels", "steps", "layers", "launches"] {
            for field in ["launches", "seconds", "gap_seconds", "bytes"] {
                let sum: f64 = column(&found[table], field).iter().sum();
                let total = found["total"][field].as_f64().unwrap();
                assert!((sum - total).abs() <= 1e-9 * total.abs(), "{field} of {table}: {sum} and {total}");
            }
        }
        let layers = Vec::from_iter(found["layers"].as_array().unwrap().iter().map(|layer| layer["name"].clone()));
        assert_eq!(layers, ["0", "1", "2", "outside"]);
    }
}

#[test]
fn the_launches_are_those_of_the_tape_without_taps() {
    let found = profile(&["--device=cpu", "--json"]).json();
    let tape = hipc(&["tape", "auto", &fixture("llama"), "--json"]).json();
    assert_eq!(found["total"]["launches"], tape["launches"].as_array().unwrap().len());
    for (at, launch) in tape["launches"].as_array().unwrap().iter().enumerate() {
        assert_eq!(found["launches"][at]["name"], format!("{at} {}", launch["text"].as_str().unwrap()));
    }
}

#[test]
fn a_decoded_token_reads_each_matrix_once() {
    // In BF16: three layers of q, k, v, o, gate, up and down, and the head. Activations add a few percent.
    let weights = 2.0 * 64.0 * (3.0 * (64.0 + 32.0 + 32.0 + 64.0 + 3.0 * 96.0) + 256.0);
    let found = profile(&["--device=cpu", "--json"]).json();
    let matmul = found["kernels"].as_array().unwrap().iter().find(|kernel| kernel["name"] == "matmul").unwrap();
    assert!((weights..1.1 * weights).contains(&matmul["bytes"].as_f64().unwrap()), "{matmul}");
}

#[test]
fn the_trace_has_one_event_for_each_launch() {
    let folder = Scratch::with(&[]);
    let path = folder.path("trace.json");
    let found = profile(&["--device=cpu", "--json", "--trace", &path]).json();
    let trace: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let launches = found["launches"].as_array().unwrap();
    assert_eq!(events.len(), launches.len());
    for (event, launch) in events.iter().zip(launches) {
        assert!(event["ph"] == "X" && event["ts"].is_number() && event["dur"].is_number(), "{event}");
        assert_eq!(event["args"]["name"], launch["name"]);
    }
    assert_eq!(folder.names(), ["trace.json"]);
}

#[test]
fn the_text_names_kernels_and_steps() {
    profile(&["--device=cpu"]).prints(&["bandwidth", "matmul", "Attention", "Mlp", "total"]);
}

#[test]
fn the_reference_is_refused_and_leaves_no_trace() {
    let folder = Scratch::with(&[]);
    profile(&["--device=reference", "--trace", &folder.path("trace.json")]).refuses(&["no launches"]);
    assert!(folder.names().is_empty());
}
