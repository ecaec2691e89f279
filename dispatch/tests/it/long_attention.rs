//! Every form of attention over several segments of keys, which the CPU's threads then share.

use std::sync::Arc;

use hipc_arch::Random;
use hipc_dispatch::{DeviceKind, Engine, Feed, Sampling, Settings, Want};
use hipc_ir::format::Format;

use crate::support::*;

const STEPS: &str = r#"
    Lookup(in: "token", out: "x", weight: "table", shape: "[96, 32]"),
    Linear(out: "q", weight: "q", shape: "[2, 32]"),
    Linear(out: "k", weight: "k", shape: "[1, 32]"),
    Rope(in: "k", freq: "0.8 ** range(16)"),
    CacheWrite(cache: "all", keys: "k", values: "k"),
    CacheWrite(cache: "index", keys: "k", values: "k"),
    CacheWrite(cache: "pooled", keys: "k", value_width: 32, every: 2),
    ChooseKeys(in: "q", out: "chosen", cache: "index", group: 4, count: 140),
    Attend(in: "q", out: "near", cache: "all", scale: 0.3, window: 600),
    Attend(in: "q", out: "sparse", cache: "all", scale: 0.3, only: "chosen"),
    Attend(in: "q", out: "far", lse: "lse", cache: "pooled", scale: 0.3, score: "score - head * key_position / 999"),
    Logits(in: "concat(near, sparse, far, lse)")"#;

/// The two prompts end on either side of the end of a segment.
const LENGTHS: [usize; 2] = [1100, 1020];
const DECODED: usize = 8;

/// The logits of the last tokens of two sequences, which are decoded side by side.
fn decode_together(engine: &mut Engine, texts: &[Vec<u32>; 2]) -> [Vec<f32>; 2] {
    let sequences = [0, 1].map(|_| engine.open(Sampling::GREEDY).unwrap());
    for nth in 0..2 {
        engine.feed(&sequences[nth], &texts[nth][..LENGTHS[nth]]).unwrap();
    }
    let mut found = [Vec::new(), Vec::new()];
    for step in 0..DECODED {
        let feed = |nth: usize| Feed {
            sequence: &sequences[nth],
            tokens: &texts[nth][LENGTHS[nth] + step..][..1],
            want: Want::All,
        };
        engine.run_batch(&[feed(0), feed(1)], false).unwrap();
        let both = engine.logits().unwrap();
        for (found, own) in found.iter_mut().zip(both.chunks(both.len() / 2)) {
            found.extend(own);
        }
    }
    found
}

#[test]
fn a_decode_on_many_threads_has_the_bits_of_a_prefill_on_one() {
    let mut model = program(STEPS, Format::BF16);
    model.weights = Arc::new(Random::everywhere(model.graph.clone(), Format::BF16));
    let texts = LENGTHS.map(|length| tokens(&model, length + DECODED, length as u64));
    let many = Settings { threads: 12, sequences: 2, ..settings(DeviceKind::Cpu, 2400) };
    let decoded = decode_together(&mut engine(&model, &many), &texts);
    for (text, decoded) in texts.iter().zip(decoded) {
        let prefilled = run(&model, DeviceKind::Cpu, text, 64);
        assert!(same_bits(&decoded, &prefilled[prefilled.len() - decoded.len()..]));
        // Rounding may change which keys a few rows choose.
        let errors = errors(&prefilled, &run(&model, DeviceKind::Reference, text, 64), text.len());
        let usual = errors[errors.len() * 9 / 10];
        assert!(usual < 1e-2, "{usual}");
    }
}
