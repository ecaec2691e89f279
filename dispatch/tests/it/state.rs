//! Tentative rows, commits and snapshots, for every kind of state; and the choice of keys.

use hipc_arch::Model;
use hipc_dispatch::{DeviceKind, Engine, Error, Feed, Sampling, Sequence, Settings, Want};
use hipc_ir::format::Format;

use crate::support::*;

/// One of each: a windowed and a full cache, a dilated history, a delta rule, n-grams and an indexer's groups.
fn every_state() -> Model {
    let steps = r#"Lookup(in: "token", out: "x", weight: "table", shape: "[30, 32]"),
        NgramLookup(out: "e", weight: "ngrams", shape: "[2, 50, 8]", longest: 3, heads: 2, boundary: 1, multipliers: "m", sizes: "s", offsets: "o"),
        Conv(in: "x + flat(e)", out: "x", taps: "weight('taps', [32, 3])", dilation: 3),
        GatedDeltaNet(out: "d", key_heads: 1, value_heads: 2, key_dim: 8, value_dim: 8, taps: 4),
        Attention(in: "x + d", out: "x", heads: 1, head_dim: 16, freq: "frequencies(100, 16)", window: 8),
        Map(out: "k", is: "reshape(x, [1, 32])"), CacheWrite(cache: "all", keys: "k", values: "k"),
        ChooseKeys(in: "k", out: "chosen", cache: "all", group: 3, count: 2),
        Attend(in: "k", out: "a", cache: "all", scale: 0.2, only: "chosen"), Logits(in: "x + a")"#;
    program(steps, Format::BF16)
}

fn tentative(engine: &mut Engine, sequence: &Sequence, tokens: &[u32]) -> Vec<f32> {
    engine.run_tentative(&[Feed { sequence, tokens, want: Want::All }]).unwrap();
    engine.logits().unwrap()
}

/// Each round feeds the next true token, `kept` more, and then wrong ones, in one step or two.
pub fn speculate(model: &Model, device: DeviceKind, length: usize, seed: u64) {
    let text = tokens(model, length + 16, seed);
    let width = model.graph.vocabulary();
    let mut random = fastrand::Rng::with_seed(seed);
    let mut engine = engine(model, &Settings { batch_rows: Some(16), ..settings(device, length + 16) });
    let plain = logits(&mut engine, &text, 16);
    let sequence = engine.open(Sampling::GREEDY).unwrap();
    let mut at = 0;
    while at < length {
        let rows = random.choice([1, 3, 7, 7, 16]).unwrap();
        let kept = random.usize(..=rows.min(7));
        let cut = random.usize(..rows);
        let drafts =
            Vec::from_iter((0..rows).map(|row| if row < kept { text[at + row] } else { (text[at + row] + 1) % 30 }));
        let steps = [&drafts[..cut], &drafts[cut..]].into_iter().filter(|tokens| !tokens.is_empty());
        let found = Vec::from_iter(steps.flat_map(|tokens| tentative(&mut engine, &sequence, tokens)));
        assert!(
            same_bits(&found[..kept * width], &plain[at * width..][..kept * width]),
            "{device:?} at {at}, keeping {kept} of {rows}"
        );
        engine.commit(&sequence, kept).unwrap();
        at += kept;
        if random.bool() {
            engine.feed(&sequence, &text[at..=at]).unwrap();
            assert!(
                same_bits(&engine.logits().unwrap(), &plain[at * width..][..width]),
                "{device:?} at {at}, with no draft"
            );
            at += 1;
        }
        assert_eq!(engine.length(&sequence), at);
    }
}

#[test]
fn rejected_rows_leave_no_trace() {
    (0..20).for_each(|seed| speculate(&every_state(), DeviceKind::Cpu, 120, seed));
    for config in ["gemma4-e", "qwen35", "qwen4"] {
        speculate(&built_in(config), DeviceKind::Cpu, 120, 1);
    }
    speculate(&every_state(), DeviceKind::Reference, 60, 2);
    speculate(&every_state(), gpu(), 70, 3);
}

#[test]
fn a_snapshot_and_its_source_go_their_own_ways() {
    let model = every_state();
    let start = tokens(&model, 37, 1);
    let ends = [2, 3, 4].map(|seed| tokens(&model, 11, seed));
    let width = model.graph.vocabulary();
    for device in all_devices() {
        let mut engine = engine(&model, &Settings { sequences: 2, batch_rows: Some(16), ..settings(device, 48) });
        let cold =
            ends.each_ref().map(|end| logits(&mut engine, &[&start[..], end].concat(), 16).split_off(47 * width));
        let mut sequence = engine.open(Sampling::GREEDY).unwrap();
        engine.feed(&sequence, &start[..34]).unwrap();
        // The last three rows are still in a delta rule's log.
        tentative(&mut engine, &sequence, &[start[34], start[35], start[36], 0]);
        assert!(matches!(engine.snapshot(&sequence), Err(Error::Usage(_))));
        engine.commit(&sequence, 3).unwrap();
        for (end, cold) in ends.iter().zip(cold) {
            let saved = engine.snapshot(&sequence).unwrap();
            engine.feed(&sequence, end).unwrap();
            assert!(same_bits(&engine.logits().unwrap(), &cold), "{device:?}");
            engine.close(std::mem::replace(&mut sequence, saved));
        }
    }
}

#[test]
fn sequences_keep_their_own_states_in_one_step() {
    let model = every_state();
    let texts = [tokens(&model, 40, 1), tokens(&model, 6, 2)];
    let width = model.graph.vocabulary();
    for device in tape_devices() {
        let mut engine = engine(&model, &Settings { sequences: 2, ..settings(device, 40) });
        let sequences = [(); 2].map(|()| engine.open(Sampling::GREEDY).unwrap());
        for half in 0..2 {
            let feeds = [0, 1].map(|nth| Feed {
                sequence: &sequences[nth],
                tokens: texts[nth].chunks(texts[nth].len() / 2).nth(half).unwrap(),
                want: Want::Last,
            });
            engine.run_batch(&feeds, false).unwrap();
        }
        let expected = texts
            .each_ref()
            .map(|text| run(&model, DeviceKind::Reference, text, 1).split_off((text.len() - 1) * width))
            .concat();
        assert!(errors(&engine.logits().unwrap(), &expected, 2)[1] < 0.02, "{device:?}");
    }
}

#[test]
fn no_more_than_sixteen_rows_are_tentative() {
    let mut engine = engine(&every_state(), &settings(DeviceKind::Cpu, 40));
    let sequence = engine.open(Sampling::GREEDY).unwrap();
    tentative(&mut engine, &sequence, &[2; 16]);
    assert!(matches!(
        engine.run_tentative(&[Feed { sequence: &sequence, tokens: &[2], want: Want::Last }]),
        Err(Error::Usage(_))
    ));
    assert!(matches!(engine.commit(&sequence, 17), Err(Error::Usage(_))));
}

/// Small integers make every score exact, and many of them tie.
#[test]
fn the_best_groups_are_chosen_and_ties_go_to_the_earliest() {
    const LENGTH: usize = 701;
    let element = |token: usize, column: usize| ((token * 31 + column * column * 7 + token * column) % 7) as f32 - 3.0;
    let steps = r#"Lookup(in: "token", out: "x", weight: "table", shape: "[50, 24]"), Map(is: "reshape(x, [3, 8])"),
        CacheWrite(cache: "index", keys: "x[2:]", values: "x[2:]"), ChooseKeys(in: "x[:2]", out: "x", cache: "index", group: 2, count: 40), Logits()"#;
    let model = plant(program(steps, Format::BF16), "table", element);
    let text = tokens(&model, LENGTH, 1);
    let dot = |head: usize, group: usize| {
        (0..8)
            .map(|at| {
                element(text[LENGTH - 1] as usize, 8 * head + at) * element(text[2 * group + 1] as usize, 16 + at)
            })
            .sum::<f32>()
    };
    let mut groups = Vec::from_iter(0..LENGTH / 2);
    groups.sort_by_key(|&group| -(dot(0, group).max(0.0) + dot(1, group).max(0.0)) as i32);
    groups[..40].sort();
    let positions = groups[..40].iter().flat_map(|group| [2 * group, 2 * group + 1]).chain([LENGTH - 1]);
    let expected = Vec::from_iter(std::iter::once(81).chain(positions).map(|number| number as f32));
    for device in all_devices() {
        let mut engine = engine(&model, &settings(device, LENGTH));
        let sequence = engine.open(Sampling::GREEDY).unwrap();
        engine.feed(&sequence, &text).unwrap();
        assert_eq!(engine.logits().unwrap(), expected, "{device:?}");
    }
}
