//! What `hipc check` reports about a sound checkpoint.

use serde_json::json;

use crate::support::{fixture, hipc};

/// From the `llama` fixture's config: two tables and a norm, then three layers of four attention matrices, three MLP
/// matrices and two norms.
const WEIGHTS: u64 = 2 * 256 * 64 + 64 + 3 * ((64 + 32 + 32 + 64) * 64 + 3 * 96 * 64 + 2 * 64);

#[test]
fn json_counts_tensors_and_bytes() {
    let found = hipc(&["check", "auto", &fixture("llama"), "--json"]).json();
    assert_eq!(found["program"], "llama");
    assert_eq!(found["container"], "safetensors");
    assert_eq!(found["layers"], 3);
    assert_eq!(found["tensors"]["required"], 3 + 3 * 9);
    assert_eq!(found["tensors"]["formats"], json!([{"format": "BF16", "tensors": 30, "bytes": 2 * WEIGHTS}]));
}

#[test]
fn the_cache_grows_with_the_context() {
    let cache = |context: &str| {
        let found = hipc(&["check", "auto", &fixture("llama"), "--context", context, "--json"]).json();
        found["memory"]["caches"].as_u64().unwrap()
    };
    // Three layers, K and V, two heads of 16 that are padded to 32, in bf16.
    let position = 3 * 2 * 2 * 32 * 2;
    assert_eq!(cache("1024") - cache("512"), 512 * position);
}

#[test]
fn formats_and_skipped_towers_are_named() {
    hipc(&["check", "auto", &fixture("gemma4-e")]).prints(&["ok: gemma4", "2 skipped", "vision_tower", "memory"]);
    hipc(&["check", "auto", &fixture("gguf-llama-q8_0/model.gguf")]).prints(&["ok: llama", "Q8_0", "F32", "%"]);
    hipc(&["check", "auto", &fixture("mlx-gemma4-e-4bit")]).prints(&["ok: gemma4", "MLX affine 4-bit"]);
}

#[test]
fn without_weights_it_says_what_was_left_unchecked() {
    hipc(&["check", "auto", &fixture("llama/config.json")]).prints(&["30 tensors", "none was checked"]);
    hipc(&["check", &fixture("own/program.ron")]).prints(&["well formed", "give weights"]);
}
