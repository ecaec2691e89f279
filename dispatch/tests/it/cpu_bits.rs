//! A tape's hash knows the CPU's kernels only by their version. This keeps that version honest.

use std::sync::Arc;

use hipc_arch::Random;
use hipc_dispatch::{DeviceKind, Encoder, Input, Isa, Sampling, Settings};
use hipc_ir::format::Format;
use hipc_ir::tape::{Kv, digest};
use hipc_kernels::cpu::VERSION;

use crate::formats::{first_formats, later_formats};
use crate::support::*;

/// The digest of each version's results, from version 1 on. A line is never edited: if the kernels give other bits, raise
/// the version and add one. Other tests hold the results against a reference, and this one only notices a change.
const DIGESTS: [&str; 5] = [
    "7e2fcab4e69a185393c8a3827ea7df57",
    "f5de3f7e869753f55ee1856adc288c30",
    "7ccfe362f110fc8252635ccea2d5e111",
    "18350c0612d2d35ac34e06817f336912",
    "8320e1e28ebd51b94a98f0797c66b6f5",
];
/// The same for the formats that came with version 3, from then on.
const LATER_DIGESTS: [&str; 3] =
    ["efbc1d46d93aa8c3234fde7026506325", "6cc2e9b599d39d38484c56e89d4538d3", "e0eaf4f92bc654be7018c481c13b4464"];
/// The same for attention over several segments of keys, which came with version 4.
const LONG_DIGESTS: [&str; 2] = ["01a6061bf03628b6f69b300e192bd7cb", "01a6061bf03628b6f69b300e192bd7cb"];
/// The same for an encoder, which came with version 5.
const ENCODER_DIGESTS: [&str; 1] = ["d85e55c1d67b7662ed397f2008f4f528"];

/// Every kernel and every row operation that computes, in primitives alone, so that no change to a library moves a bit.
/// `Carry` and `NgramLookup` only copy.
const STEPS: &str = r#"
    Lookup(in: "token", out: "x", weight: "table", shape: "[96, 256]"),
    Norm(weight: "gain", center: true, bias: true),
    Linear(out: "q", weight: "q", shape: "[4, 64]"),
    Linear(out: "k", weight: "k", shape: "[2, 64]"),
    Linear(out: "v", weight: "v", shape: "[2, 40]"),
    Rope(in: "q", freq: "0.9 ** range(16)"),
    Rope(in: "k", freq: "0.8 ** range(32)", adjacent: true),
    CacheWrite(cache: "all", keys: "k", values: "v"),
    CacheWrite(cache: "index", keys: "k[0:1]", values: "v[0:1]"),
    ChooseKeys(in: "q", out: "chosen", cache: "index", group: 4, count: 3),
    Attend(in: "q", out: "near", cache: "all", scale: 0.1, window: 9),
    Attend(in: "q", out: "sparse", cache: "all", scale: 0.1, only: "chosen"),
    Conv(taps: "weight('taps', [256, 4])", dilation: 2),
    DeltaRule(in: "k", out: "mixed", keys: "k / 16", values: "v", beta: "sigmoid(x[0:2])", log_decay: "-softplus(x[2:4])"),
    CacheWrite(cache: "pooled", keys: "k", value_width: 40, every: 2),
    Attend(in: "q", out: "far", lse: "lse", cache: "pooled", scale: 0.1, score: "tanh(score) - head * key_position / 99"),
    Recurrence(in: "k[:, :8]", out: "by_key", keys: "k[:, 8:16]", values: "v", log_decay: "-abs(k[:, 16:24])"),
    Recurrence(in: "k[:, :8]", out: "by_value", keys: "k[:, 8:16]", values: "v", log_decay: "-abs(v)[:, none]", rate: "weight('rate', [2, 8, 40])"),
    Map(out: "mixed", is: "mixed + (by_key + by_value) / 8"),
    Map(out: "near", is: "near + flat(reshape(far, [4, 40]) * sigmoid(lse)[:, none])"),
    Linear(in: "concat(near, sparse, flat(mixed), x[0:112])", out: "y", weight: "o", shape: "[256]"),
    Map(is: "x + tanh(y) + erf(y) * sin(y) - cos(y) * sign(y) + floor(y) / exp(abs(y)) + log(1 + sqrt(abs(y)))"),
    Map(is: "(min(x, y) if x < y else max(x, 0)) + (abs(y) + 1) ** 0.3 - largest(y)"),
    TopK(in: "softmax(x[0:4])", out: "mix", count: 2, ids: "ids"),
    Experts(count: 4, ids: "ids", mix: "mix", steps: [Linear(weight: "expert", shape: "[256]")]),
    Norm(),
    Linear(weight: "head", shape: "[96]"),
    Logits()"#;

const SAMPLING: Sampling = Sampling {
    repetition_penalty: 1.3,
    presence_penalty: 0.5,
    frequency_penalty: 0.25,
    banned: Vec::new(),
    biases: std::collections::BTreeMap::new(),
    temperature: 2.0,
    top_k: 40,
    top_p: 0.95,
    min_p: 0.01,
    seed: 7,
};

#[test]
fn the_kernels_give_the_bits_of_their_version() {
    assert_eq!(VERSION as usize, DIGESTS.len(), "each version has a digest");
    assert_digest(first_formats(), DIGESTS[DIGESTS.len() - 1]);
}

#[test]
fn the_later_formats_give_the_bits_of_their_version() {
    assert_eq!(VERSION as usize, 2 + LATER_DIGESTS.len(), "each version has a digest");
    assert_digest(later_formats(), LATER_DIGESTS[LATER_DIGESTS.len() - 1]);
}

#[test]
fn long_attention_gives_the_bits_of_its_version() {
    assert_eq!(VERSION as usize, 3 + LONG_DIGESTS.len(), "each version has a digest");
    let steps = r#"
        Lookup(in: "token", out: "x", weight: "table", shape: "[96, 32]"),
        Linear(out: "k", weight: "k", shape: "[1, 32]"),
        Rope(in: "k", freq: "0.8 ** range(16)"),
        CacheWrite(cache: "all", keys: "k", values: "k"),
        Attend(in: "k", out: "x", cache: "all", scale: 0.5),
        Linear(weight: "head", shape: "[96]"),
        Logits()"#;
    let mut model = program(steps, Format::BF16);
    model.weights = Arc::new(Random::everywhere(model.graph.clone(), Format::BF16));
    let prompt = Vec::from_iter((0..1100).map(|at| at * 37 % 96));
    let found = logits(&mut engine(&model, &portable(2048)), &prompt, 300);
    assert_eq!(
        digest(&Vec::from_iter(found.into_iter().map(f32::to_bits))),
        LONG_DIGESTS[LONG_DIGESTS.len() - 1],
        "{CHANGED}"
    );
}

#[test]
fn an_encoder_gives_the_bits_of_its_version() {
    assert_eq!(VERSION as usize, 4 + ENCODER_DIGESTS.len(), "each version has a digest");
    let steps = r#"
        Lookup(in: "token", out: "x", weight: "table", shape: "[96, 32]"),
        Linear(out: "k", weight: "k", shape: "[1, 32]"),
        CacheWrite(cache: "all", keys: "k", values: "k"),
        Attend(in: "k", out: "near", cache: "all", scale: 0.5, ahead: true, window: 4, reach: 3),
        Attend(in: "k", out: "far", cache: "all", scale: 0.5, ahead: true),
        Pool(in: "near", how: "'mean'"),
        Pool(in: "far", how: "'max'"),
        Vector(in: "concat(near, far)")"#;
    let model = program_with("encodes: Text(),", steps, Format::BF16);
    let weights = Arc::new(Random::everywhere(model.graph.clone(), Format::BF16));
    let mut encoder = Encoder::new(model.graph, weights, &portable(64), &|_, _| {}).unwrap();
    let tokens = Vec::from_iter((0..40).map(|at| at * 37 % 96));
    let inputs = [&tokens[..], &tokens[..7]].map(|tokens| Input::Text { tokens, segments: &[] });
    let bits = Vec::from_iter(encoder.encode(&inputs).unwrap().concat().into_iter().map(f32::to_bits));
    assert_eq!(digest(&bits), ENCODER_DIGESTS[ENCODER_DIGESTS.len() - 1], "{CHANGED}");
}

const CHANGED: &str = "the CPU's bits have changed: raise `hipc_kernels::cpu::VERSION`, and add this digest";

/// The CPU, with the one instruction set that every processor has.
fn portable(context: usize) -> Settings {
    let mut settings = settings(DeviceKind::Cpu, context);
    settings.isa = Isa::available().into_iter().find(|isa| isa.name() == "portable").unwrap();
    settings
}

#[track_caller]
fn assert_digest(formats: Vec<Format>, expected: &str) {
    let mut results = Vec::new();
    for format in formats {
        let mut model = program(STEPS, format);
        model.weights = Arc::new(Random::everywhere(model.graph.clone(), format));
        let prompt = Vec::from_iter((0..40).map(|at| at * 37 % 96));
        for kv in [Kv::Bf16, Kv::F16, Kv::F32, Kv::Q8] {
            let mut settings = portable(64);
            settings.lowering.kv = Some(kv);
            let mut engine = engine(&model, &settings);
            results.extend(logits(&mut engine, &prompt, 13).into_iter().map(f32::to_bits));
            let sequence = engine.open(SAMPLING).unwrap();
            let mut token = 1;
            for _ in 0..8 {
                token = engine.feed(&sequence, &[token]).unwrap();
                results.push(token);
            }
        }
    }
    assert_eq!(digest(&results), expected, "{CHANGED}");
}
