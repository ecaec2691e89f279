//! Whole models on a GPU against the reference, in batches that take the kernels for many rows.

use hipc_arch::{Model, Quantization};
use hipc_dispatch::{DeviceKind, Engine, Feed, Sampling, Settings, Thresholds, Want};
use hipc_ir::format::Format;
use hipc_ir::lower::Options;

use crate::support::*;

/// What one sequence is fed in a batch.
#[derive(Clone, Copy)]
struct Part {
    rows: usize,
    want: Want,
}

const DECODES: Part = Part { rows: 1, want: Want::All };

/// 17 sequences start; then a prompt joins them, with an odd tail; and then they all decode.
fn batches(prompt: usize) -> [Vec<Part>; 3] {
    let mut joined = vec![DECODES; 17];
    joined.push(Part { rows: prompt, want: Want::Last });
    [vec![DECODES; 17], joined, vec![DECODES; 18]]
}

/// The logits of every wanted row.
fn run_mixed(model: &Model, settings: Settings, prompt: usize) -> Vec<f32> {
    let mut engine = engine(model, &Settings { sequences: 18, batch_rows: Some(128), ..settings });
    let sequences = Vec::from_iter((0..18).map(|_| engine.open(Sampling::GREEDY).unwrap()));
    let mut text = &tokens(model, 52 + prompt, 1)[..];
    let mut logits = Vec::new();
    for parts in batches(prompt) {
        let mut feeds = Vec::new();
        for (sequence, Part { rows, want }) in sequences.iter().zip(parts) {
            feeds.push(Feed { sequence, tokens: text.split_off(..rows).unwrap(), want });
        }
        engine.run_batch(&feeds, false).unwrap();
        logits.extend(engine.logits().unwrap());
    }
    logits
}

/// Rounding tips a router's choice in a few rows, so this judges the row that four in five are better than.
#[track_caller]
fn agrees_with_the_reference(name: &str, model: &Model, prompt: usize, limit: f64) {
    let usual = Settings { thresholds: Thresholds::default(), lowering: Options::default(), ..settings(gpu(), 128) };
    let found = run_mixed(model, usual, prompt);
    let expected = run_mixed(model, settings(DeviceKind::Reference, 128), prompt);
    let errors = errors(&found, &expected, 53);
    assert!(errors[42] < limit, "{name}: {errors:?}");
}

#[test]
fn a_prompt_that_joins_seventeen_sequences_agrees_with_the_reference() {
    agrees_with_the_reference("qwen35", &built_in("qwen35"), 21, 0.03);
    let mut mixture = built_in("qwen3-moe");
    assert!(Quantization::Q4_0.apply(&mut mixture));
    agrees_with_the_reference("qwen3-moe", &mixture, 21, 0.03);
}

#[test]
#[ignore = "it takes many minutes with no GPU, so .ci/slow runs it"]
fn published_geometries_agree_with_the_reference_in_mixed_batches() {
    for (geometry, format) in PUBLISHED_GEOMETRIES {
        agrees_with_the_reference(geometry, &cut_down(geometry, format), 21, 0.03);
    }
}

/// Of 40 experts, one has more pairs than a task takes, some have a few, and most have none.
#[test]
fn experts_may_be_empty_or_crowded() {
    let steps = r#"Lookup(in: "token", out: "x", weight: "table", shape: "[100, 160]"),
        Experts(count: 40, ids: "concat(token * 0 + 33, token % 5 * 7)", mix: "[1, 2]", steps: [Glu(width: 96, act: "'silu'")]),
        Logits()"#;
    let model = program(steps, random_format("q4_0"));
    let text = tokens(&model, 100, 1);
    let expected = run(&model, DeviceKind::Reference, &text, 50);
    for rows in [25, 100] {
        let worst = errors(&run(&model, gpu(), &text, rows), &expected, 100)[99];
        assert!(worst < 0.01, "{rows} rows: {worst}");
    }
}

/// Three and four matrices go to one epilogue, with their columns split among blocks.
#[test]
fn an_epilogue_of_many_products_agrees_with_the_reference() {
    for (names, format) in [("abc", "q4_k"), ("abcd", "nvfp4")] {
        let linear = |name| format!(r#"Linear(in: "x", out: "{name}", weight: "{name}", shape: "[70]"),"#);
        let sum = Vec::from_iter(names.chars().zip(1..).map(|(name, times)| format!("{times} * {name}"))).join(" + ");
        let linears = String::from_iter(names.chars().map(linear));
        let table = r#"Lookup(in: "token", out: "x", weight: "table", shape: "[40, 1280]")"#;
        let model = program(&format!(r#"{table}, {linears} Logits(in: "{sum}")"#), random_format(format));
        let text = tokens(&model, 70, 1);
        let expected = run(&model, DeviceKind::Reference, &text, 35);
        let mut engine = engine(&model, &Settings { thresholds: Thresholds::default(), ..settings(gpu(), 70) });
        for rows in [24, 70] {
            let worst = errors(&logits(&mut engine, &text, rows), &expected, 70)[69];
            assert!(worst < 0.006, "{names}, {rows} rows: {worst}");
        }
    }
}

/// A delta rule alone, whose inputs are not rounded. One token in seven all but wipes its matrices.
fn delta_rule(key_width: usize, value_width: usize) -> Model {
    let look_up = |name: &str, width: usize| {
        format!(
            r#"Lookup(in: "token", out: "{name}", weight: "{name}", shape: "[40, 2 * {width}]"),
            Map(out: "{name}", is: "reshape({name}, [2, {width}])"),"#
        )
    };
    let tables = [look_up("q", key_width), look_up("k", key_width), look_up("v", value_width)].concat();
    let steps = format!(
        r#"{tables} DeltaRule(in: "q", out: "x", keys: "k / sqrt(sum(k * k))", values: "v",
            beta: "sigmoid(token / 10 - [1, 3])", log_decay: "(token % 7 == 0) * -10000 - [0.01, 0.3]"), Logits(in: "flat(x)")"#
    );
    program(&steps, Format::BF16)
}

/// A prefill; tentative rows of which some are kept, beside a second sequence; and a prefill that takes those from the log.
pub fn run_around_a_commit(engine: &mut Engine, text: &[u32]) -> Vec<f32> {
    let [first, second] = [(); 2].map(|()| engine.open(Sampling::GREEDY).unwrap());
    let feed = |sequence, tokens| Feed { sequence, tokens, want: Want::All };
    engine.run_batch(&[feed(&first, &text[..53])], false).unwrap();
    let mut logits = engine.logits().unwrap();
    engine.run_tentative(&[feed(&first, &text[53..69]), feed(&second, &text[..9])]).unwrap();
    logits.extend(engine.logits().unwrap());
    engine.commit(&first, 11).unwrap();
    engine.run_batch(&[feed(&first, &text[69..90]), feed(&second, &text[9..10])], false).unwrap();
    logits.extend(engine.logits().unwrap());
    logits
}

#[test]
fn the_delta_rule_in_chunks_keeps_sixteen_bits() {
    for (key_width, value_width) in [(128, 128), (21, 70)] {
        let model = delta_rule(key_width, value_width);
        let text = tokens(&model, 90, 1);
        let [found, expected] = [gpu(), DeviceKind::Reference].map(|device| {
            run_around_a_commit(&mut engine(&model, &Settings { sequences: 2, ..settings(device, 90) }), &text)
        });
        let worst = errors(&found, &expected, 100)[99];
        assert!(worst < 2e-4, "{key_width} by {value_width}: {worst}");
    }
}

/// The third run of a count of rows replays a graph that holds the library's calls, and another count must not.
#[test]
fn a_captured_prefill_gives_the_bits_of_direct_launches() {
    let model = built_in("llama");
    let text = tokens(&model, 200, 1);
    let [captured, direct] = [true, false].map(|graphs| {
        let mut engine = engine(&model, &Settings { graphs, ..settings(gpu(), 200) });
        [logits(&mut engine, &text[..160], 40), logits(&mut engine, &text[..50], 50)].concat()
    });
    assert!(same_bits(&captured, &direct));
}
