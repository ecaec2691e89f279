//! Each form of attention, key choice, recurrence and grouped product, alone in a model.
//!
//! The seeded cases hold the reference to transformers. These hold the kernels to the reference, at widths that have tails and
//! over texts that cross pages.

use hipc_arch::Model;
use hipc_dispatch::{DeviceKind, Isa, Sampling, Settings};
use hipc_ir::format::Format;
use hipc_ir::tape::Kv;

use crate::mixed::run_around_a_commit;
use crate::ranks::{agrees_launch_by_launch, gpu_for_ranks, on_ranks};
use crate::self_check::passes;
use crate::state::speculate;
use crate::support::*;

/// Steps that bind each name to an array `[heads, width]` of the token's own, with elements of about 1.
fn arrays(shapes: &[(&str, usize, usize)]) -> String {
    let steps = shapes.iter().map(|(name, heads, width)| {
        format!(
            r#"Lookup(in: "token", out: "{name}", weight: "{name}", shape: "[40, {heads} * {width}]"),
            Map(out: "{name}", is: "reshape({name}, [{heads}, {width}]) * sqrt({heads} * {width})"),"#
        )
    });
    steps.collect()
}

/// A model whose logits are all of `x`.
fn model(shapes: &[(&str, usize, usize)], steps: &str) -> Model {
    program(&format!(r#"{} {steps}, Logits(in: "flat(x)")"#, arrays(shapes)), Format::BF16)
}

/// Keys and values in one vector, between the products with each head's blocks.
fn latent(key_width: usize, value_width: usize) -> Model {
    let steps = format!(
        r#"Linear(in: "q", weight: "absorb", shape: "[5, {key_width}]", grouped: true, transposed: true),
        CacheWrite(cache: "kv", keys: "k", value_width: {value_width}),
        Attend(in: "q", out: "a", cache: "kv", scale: "1 / sqrt({key_width})"),
        Linear(in: "reshape(a, [5, {value_width}])", out: "x", weight: "expand", shape: "[5, 12]", grouped: true, bias: true)"#
    );
    model(&[("q", 5, 24), ("k", 1, key_width)], &steps)
}

/// A cap, a slope for each head, a row's own table by distance, a mask and a sink.
fn scored() -> Model {
    let steps = r#"CacheWrite(cache: "kv", keys: "k", values: "v"),
        Map(out: "slopes", is: "[0.01, 0.02, 0.05, 0.1, 0, 0.2]"),
        Attend(in: "q", out: "a", lse: "lse", cache: "kv", scale: 0.3, window: 70, score: "-1e30 if key_position % 7 == 3
            else 2 * tanh(score / 2) - slopes[head] * (query_position - key_position) + near[head][query_position - key_position]"),
        Map(out: "x", is: "reshape(a, [6, 20]) * sigmoid(lse - slopes)[:, none]")"#;
    model(&[("q", 6, 24), ("k", 2, 24), ("v", 2, 20), ("near", 6, 5)], steps)
}

/// Small whole numbers, so that every executor makes the same choice. Many of their scores tie.
const WHOLE: &str = r#"Map(out: "iq", is: "floor(2 * iq)"), Map(out: "ik", is: "floor(2 * ik)"), Map(out: "w", is: "floor(2 * flat(w))"),"#;

/// Attention to the keys that these steps bind to `chosen`.
fn sparse(key_heads: usize, every: usize, choose: &str) -> Model {
    let steps = format!(
        r#"{WHOLE} CacheWrite(cache: "index", keys: "ik", value_width: 0, every: {every}), {choose},
        CacheWrite(cache: "kv", keys: "k", values: "v", every: {every}),
        Attend(in: "q", out: "a", lse: "lse", cache: "kv", scale: 0.2, only: "chosen", score: "score + key_position / 100"),
        Map(out: "x", is: "concat(a, max(lse, -1))")"#
    );
    model(&[("iq", 18, 40), ("ik", key_heads, 40), ("w", 1, 18), ("q", 4, 24), ("k", 2, 24), ("v", 2, 40)], &steps)
}

fn sparse_forms() -> [(&'static str, Model); 3] {
    let blocks = r#"ChooseKeys(in: "iq", out: "chosen", cache: "index", count: 9, group: 4, choices: 2, rectify: false,
        by_best: true, competes: true, first: 1)"#;
    let twice = r#"ChooseKeys(in: "iq", out: "pool", cache: "index", count: 14, group: 3, competes: true),
        ChooseKeys(in: "iq", out: "chosen", cache: "index", count: 35, weights: "w", among: "pool", first: 2, last: 3)"#;
    let strided = r#"ChooseKeys(in: "iq", out: "chosen", cache: "index", count: 7, weights: "w")"#;
    [("blocks", sparse(2, 1, blocks)), ("two rounds", sparse(1, 1, twice)), ("strided", sparse(1, 3, strided))]
}

/// One softmax over a window and over a latent cache that has an entry for every three positions.
fn merged() -> Model {
    let steps = r#"CacheWrite(cache: "near", keys: "k", value_width: 40), CacheWrite(cache: "far", keys: "-k", value_width: 40, every: 3),
        Attend(in: "q", out: "a", lse: "near", cache: "near", scale: 0.2, window: 5),
        Attend(in: "q", out: "b", lse: "far", cache: "far", scale: 0.2),
        Map(out: "x", is: "reshape(a, [3, 40]) * sigmoid(near - far)[:, none] + reshape(b, [3, 40]) * sigmoid(far - near)[:, none]")"#;
    model(&[("q", 3, 40), ("k", 1, 40)], steps)
}

fn attention_forms() -> Vec<(&'static str, Model)> {
    [("latent", latent(72, 40)), ("scored", scored()), ("merged", merged())].into_iter().chain(sparse_forms()).collect()
}

/// Four heads that share two keys. One token in seven all but wipes their matrices.
fn recurrence(key_width: usize, value_width: usize, arguments: &str) -> Model {
    let steps = format!(
        r#"Map(out: "wipe", is: "(token % 7 == 0) * -10000"), Map(out: "beta", is: "sigmoid(token / 10 - [1, 3, 0, 2])"),
        Recurrence(in: "q", out: "x", keys: "k / sqrt(sum(k * k) + 1)", values: "v", {arguments})"#
    );
    model(&[("q", 2, key_width), ("k", 2, key_width), ("v", 4, value_width), ("d", 4, key_width)], &steps)
}

fn recurrence_forms() -> [(&'static str, Model); 6] {
    let by_key = r#"log_decay: "wipe - d * d / 10""#;
    let by_value = r#"log_decay: "wipe - v[:, none] ** 2 / 10""#;
    [
        ("by head", recurrence(32, 70, r#"log_decay: "wipe - [0.01, 0.3, 0.1, 0]""#)),
        ("by key", recurrence(21, 19, by_key)),
        ("by key, correcting", recurrence(128, 64, &format!(r#"{by_key}, beta: "beta""#))),
        ("by a wide key", recurrence(136, 16, &format!(r#"{by_key}, beta: "beta""#))),
        ("by value", recurrence(1, 70, by_value)),
        ("by value and rate", recurrence(16, 83, &format!(r#"{by_value}, rate: "weight('rate', [4, 16, 83])""#))),
    ]
}

fn worst_error(found: &[f32], expected: &[f32], rows: usize) -> f64 {
    errors(found, expected, rows)[rows - 1]
}

#[test]
fn each_attention_agrees_with_the_reference_and_keeps_its_bits() {
    const LENGTH: usize = 150;
    for (name, model) in attention_forms() {
        let text = tokens(&model, LENGTH, 1);
        let expected = run(&model, DeviceKind::Reference, &text, 50);
        for device in tape_devices() {
            let mut engine = engine(&model, &settings(device, LENGTH));
            let single = logits(&mut engine, &text, 1);
            assert!(same_bits(&logits(&mut engine, &text, 15), &single), "{name} on {device:?}");
            for found in [single, logits(&mut engine, &text, 75)] {
                let worst = worst_error(&found, &expected, LENGTH);
                assert!(worst < 0.02, "{name} on {device:?}: {worst}");
            }
        }
    }
}

#[test]
fn each_form_shards() {
    for (name, model) in attention_forms().into_iter().chain(recurrence_forms()) {
        for ranks in [2, 3, 4] {
            agrees_launch_by_launch(name, &model, &on_ranks(DeviceKind::Cpu, ranks, 30));
        }
    }
    for (name, model) in [("latent", latent(72, 40)), ("scored", scored())] {
        agrees_launch_by_launch(name, &model, &on_ranks(gpu_for_ranks(), 4, 30));
    }
}

#[test]
fn latent_and_gathered_keys_may_have_any_format() {
    let [blocks, ..] = sparse_forms();
    for (name, model) in [("latent", latent(72, 40)), blocks] {
        let text = tokens(&model, 80, 2);
        for kv in [Kv::Q8, Kv::F16, Kv::F32] {
            let [expected, on_cpu, on_gpu] = all_devices().map(|device| {
                let mut settings = settings(device, 80);
                settings.lowering.kv = Some(kv);
                logits(&mut engine(&model, &settings), &text, 40)
            });
            let worst = worst_error(&on_cpu, &expected, 80).max(worst_error(&on_gpu, &expected, 80));
            assert!(worst < 0.02, "{name} in {kv:?}: {worst}");
        }
    }
}

#[test]
fn a_latent_of_512_and_64_is_all_that_is_stored() {
    let model = latent(576, 512);
    let cache = settings(gpu(), 40).lowering.cache_shapes(&model.graph)[0];
    assert_eq!(cache.page_bytes() / cache.page, 2 * 576);
    let text = tokens(&model, 40, 3);
    let [expected, on_cpu, on_gpu] = all_devices().map(|device| run(&model, device, &text, 20));
    assert!(worst_error(&on_cpu, &expected, 40) < 0.02 && worst_error(&on_gpu, &expected, 40) < 0.02);
}

/// The candidates are far more than a GPU has room for at once.
#[test]
fn every_executor_chooses_the_same_keys_of_a_long_text() {
    let steps = format!(
        r#"{WHOLE} CacheWrite(cache: "index", keys: "ik + position % 5", value_width: 0),
        ChooseKeys(in: "iq", out: "x", cache: "index", count: 50, weights: "w", first: 3, last: 4)"#
    );
    let model = model(&[("iq", 3, 8), ("ik", 1, 8), ("w", 1, 3)], &steps);
    let text = tokens(&model, 1100, 4);
    let [expected, on_cpu, on_gpu] = all_devices().map(|device| {
        let mut engine = engine(&model, &settings(device, text.len()));
        let sequence = engine.open(Sampling::GREEDY).unwrap();
        engine.feed(&sequence, &text).unwrap();
        engine.logits().unwrap()
    });
    assert_eq!(expected[..4], [50.0, 0.0, 1.0, 2.0]);
    assert_eq!(expected[47..], [1096.0, 1097.0, 1098.0, 1099.0]);
    assert_eq!(on_cpu, expected);
    assert_eq!(on_gpu, expected);
}

#[test]
fn each_recurrence_keeps_sixteen_bits_in_chunks_and_around_a_commit() {
    for (name, model) in recurrence_forms() {
        let text = tokens(&model, 90, 1);
        let [expected, on_cpu, on_gpu] = all_devices().map(|device| {
            run_around_a_commit(&mut engine(&model, &Settings { sequences: 2, ..settings(device, 90) }), &text)
        });
        let worst = worst_error(&on_cpu, &expected, 100).max(worst_error(&on_gpu, &expected, 100));
        assert!(worst < 3e-4, "{name}: {worst}");
    }
}

#[test]
fn the_cpu_gives_each_form_the_same_bits_for_any_rows_threads_and_instruction_set() {
    for (name, model) in attention_forms().into_iter().chain(recurrence_forms()) {
        let text = tokens(&model, 150, 5);
        let single = run(&model, DeviceKind::Cpu, &text, 1);
        for (isa, threads) in Isa::available().into_iter().zip([3, 2, 1, 5].into_iter().cycle()) {
            let mut engine = engine(&model, &Settings { isa, threads, ..settings(DeviceKind::Cpu, 150) });
            for rows in [1, 7, 150] {
                assert!(same_bits(&logits(&mut engine, &text, rows), &single), "{name}: {rows} rows, {isa:?}");
            }
        }
    }
}

#[test]
fn rejected_rows_leave_no_trace_in_any_form() {
    for (_, model) in attention_forms().into_iter().chain(recurrence_forms()) {
        (0..3).for_each(|seed| speculate(&model, DeviceKind::Cpu, 120, seed));
    }
    let [_, _, by_key, _, _, by_value] = recurrence_forms();
    for model in [merged(), by_key.1, by_value.1] {
        speculate(&model, gpu(), 50, 1);
    }
}

/// A page of the strided cache lasts for 96 positions, so a snapshot shares whole ones and copies the last.
#[test]
fn a_snapshot_of_a_strided_cache_goes_its_own_way() {
    let model = merged();
    let start = tokens(&model, 131, 1);
    let ends = [2, 3].map(|seed| tokens(&model, 70, seed));
    for device in all_devices() {
        let mut engine = engine(&model, &Settings { sequences: 2, batch_rows: Some(16), ..settings(device, 201) });
        let last_row = 200 * model.graph.vocabulary();
        let cold = ends.each_ref().map(|end| logits(&mut engine, &[&start[..], end].concat(), 16).split_off(last_row));
        let mut sequence = engine.open(Sampling::GREEDY).unwrap();
        engine.feed(&sequence, &start).unwrap();
        for (end, cold) in ends.iter().zip(cold) {
            let saved = engine.snapshot(&sequence).unwrap();
            engine.feed(&sequence, end).unwrap();
            assert!(same_bits(&engine.logits().unwrap(), &cold), "{device:?}");
            engine.close(std::mem::replace(&mut sequence, saved));
        }
    }
}

#[test]
fn the_self_check_passes_each_form() {
    for (name, model) in attention_forms().into_iter().chain(recurrence_forms()) {
        passes(name, &model, 42, 0, |_| {});
    }
}
