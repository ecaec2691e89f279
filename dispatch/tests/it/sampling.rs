//! The sampler, on logits that are given outright.

use std::collections::{BTreeMap, BTreeSet};

use hipc_arch::Model;
use hipc_dispatch::{Capacity, DeviceKind, Feed, Finish, Request, Sampling, Settings, Speculation, Want};
use hipc_ir::format::Format;

use crate::support::*;

/// A model whose logits are the same after every token.
fn fixed(logits: Vec<f32>) -> Model {
    let steps = format!(r#"Lookup(in: "token", out: "x", weight: "table", shape: "[8, {}]"), Logits()"#, logits.len());
    plant(program(&steps, Format::BF16), "table", move |_, column| logits[column])
}

fn draws(model: &Model, device: DeviceKind, sampling: &Sampling, count: usize) -> Vec<u32> {
    draws_with(model, &settings(device, count), sampling, count)
}

fn draws_with(model: &Model, settings: &Settings, sampling: &Sampling, count: usize) -> Vec<u32> {
    let mut engine = engine(model, settings);
    let sequence = engine.open(sampling.clone()).unwrap();
    let tokens = vec![0; count];
    tokens
        .chunks(16)
        .flat_map(|tokens| {
            engine.run_batch(&[Feed { sequence: &sequence, tokens, want: Want::All }], false).unwrap().to_vec()
        })
        .collect()
}

const PROBABILITIES: [f32; 6] = [0.05, 0.4, 0.1, 0.25, 0.18, 0.02];
const PLAIN: Sampling = Sampling {
    repetition_penalty: 1.0,
    presence_penalty: 0.0,
    frequency_penalty: 0.0,
    banned: Vec::new(),
    biases: BTreeMap::new(),
    temperature: 1.0,
    top_k: 0,
    top_p: 1.0,
    min_p: 0.0,
    seed: 7,
};

#[test]
fn an_exact_tie_gives_the_lowest_id() {
    let model = fixed((0..2000).map(|token| if [1500, 37, 1061].contains(&token) { 2.5 } else { -1.0 }).collect());
    for device in all_devices() {
        assert_eq!(draws(&model, device, &Sampling::GREEDY, 1), [37], "{device:?}");
    }
    let steps = r#"TopK(in: "[1, 3, 3, 0, 3] + token", out: "x", ids: "ids", count: 2), Logits(in: "ids")"#;
    for device in all_devices() {
        assert_eq!(run(&program(steps, Format::BF16), device, &[0], 1), [1.0, 2.0], "{device:?}");
    }
}

#[test]
fn tokens_follow_the_softmax_at_the_temperature() {
    let count = 40_000;
    let weights = PROBABILITIES.map(|p| f64::from(p).powi(2));
    let drawn = draws(
        &fixed(PROBABILITIES.map(f32::ln).to_vec()),
        DeviceKind::Cpu,
        &Sampling { temperature: 0.5, ..PLAIN },
        count,
    );
    let term = |token: usize| {
        let expected = count as f64 * weights[token] / weights.iter().sum::<f64>();
        (drawn.iter().filter(|&&drawn| drawn as usize == token).count() as f64 - expected).powi(2) / expected
    };
    // The 99.9th percentile of chi-square with five degrees of freedom.
    assert!((0..6).map(term).sum::<f64>() < 20.5);
}

#[test]
fn filters_keep_what_they_should() {
    let model = fixed(PROBABILITIES.map(f32::ln).to_vec());
    let cases = [
        (Sampling { top_k: 2, ..PLAIN }, vec![1, 3]),
        (Sampling { top_p: 0.7, ..PLAIN }, vec![1, 3, 4]),
        (Sampling { top_p: 0.0, ..PLAIN }, vec![1]),
        (Sampling { min_p: 0.2, ..PLAIN }, vec![1, 2, 3, 4]),
        (Sampling { top_k: 3, top_p: 0.7, ..PLAIN }, vec![1, 3]),
        (Sampling { banned: vec![1, 5], top_k: 2, ..PLAIN }, vec![3, 4]),
        (Sampling { biases: BTreeMap::from([(0, 9.0), (1, -9.0), (77, 1.0)]), top_k: 1, ..PLAIN }, vec![0]),
        (Sampling { biases: BTreeMap::from([(1, -9.0)]), top_k: 2, ..PLAIN }, vec![3, 4]),
    ];
    for (sampling, kept) in cases {
        assert_eq!(
            Vec::from_iter(BTreeSet::from_iter(draws(&model, DeviceKind::Cpu, &sampling, 500))),
            kept,
            "{sampling:?}"
        );
    }
}

#[test]
fn a_gpu_draws_what_the_cpu_draws() {
    let mut random = fastrand::Rng::with_seed(1);
    let model = fixed((0..3001).map(|_| (random.f32() * 64.0).round() / 8.0 - 5.0).collect());
    let cases = [
        PLAIN,
        Sampling { top_k: 64, top_p: 0.95, temperature: 0.8, seed: u64::MAX, ..PLAIN },
        Sampling { top_k: 2000, min_p: 0.3, banned: (0..1500).collect(), ..PLAIN },
        Sampling { top_p: 0.1, repetition_penalty: 1.3, ..PLAIN },
        Sampling { top_k: 5000, top_p: 0.0, ..PLAIN },
        Sampling { biases: (0..1000).map(|nth| (3 * nth + 3, nth as f32 % 7.0 - 2.5)).collect(), top_k: 40, ..PLAIN },
        Sampling { biases: BTreeMap::from([(0, 9.0)]), ..PLAIN },
    ];
    for sampling in cases {
        let [cpu, gpu] = tape_devices().map(|device| draws(&model, device, &sampling, 32));
        assert!(cpu == gpu && BTreeSet::from_iter(&cpu).len() > 8, "{sampling:?}: {cpu:?} and {gpu:?}");
    }
}

/// Several blocks share these logits. With little room, the candidates of the wider filters overflow it.
#[test]
fn a_gpu_draws_what_the_cpu_draws_from_a_large_vocabulary() {
    let mut random = fastrand::Rng::with_seed(2);
    // A long tail under a few peaks, with ties at every height.
    let model = fixed((0..20_001).map(|_| (random.f32().powi(40) * 160.0).round() / 8.0 - 12.0).collect());
    let cases = [
        PLAIN,
        Sampling { min_p: 0.05, ..PLAIN },
        Sampling { top_k: 64, top_p: 0.95, presence_penalty: 1.5, ..PLAIN },
        Sampling { top_k: 20, banned: (0..17_000).collect(), temperature: 2.0, ..PLAIN },
        Sampling { top_k: 3000, temperature: 9.0, ..PLAIN },
        Sampling { top_p: 0.9, min_p: 0.01, ..PLAIN },
        Sampling { top_p: 0.5, temperature: 9.0, ..PLAIN },
    ];
    for sampling in cases {
        let expected = draws(&model, DeviceKind::Cpu, &sampling, 16);
        assert!(BTreeSet::from_iter(&expected).len() > 4, "{sampling:?}");
        for most_candidates in [16 * 20_001, 16 * 100] {
            let mut settings = settings(gpu(), 16);
            settings.thresholds.most_candidates = most_candidates;
            assert_eq!(draws_with(&model, &settings, &sampling, 16), expected, "{most_candidates}: {sampling:?}");
        }
    }
}

/// A router's, a clustered head's, and one with too many candidates to count against each other.
#[test]
fn a_gpu_finds_the_top_k_of_any_width() {
    for (width, count) in [(256, 8), (257, 256), (2048, 32), (5000, 60)] {
        let mut random = fastrand::Rng::with_seed(3);
        let scores = Vec::from_iter((0..width).map(|_| f32::from(random.i8(..))));
        let mut expected = Vec::from_iter(0..width);
        expected.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let expected = Vec::from_iter(expected[..count].iter().map(|&at| at as f32));
        let steps = format!(
            r#"Lookup(in: "token", out: "x", weight: "table", shape: "[1, {width}]"),
            TopK(count: {count}, ids: "ids"), Logits(in: "ids")"#
        );
        let model = plant(program(&steps, Format::BF16), "table", move |_, column| scores[column]);
        assert_eq!(run(&model, gpu(), &[0], 1), expected, "{count} of {width}");
    }
}

#[test]
fn the_penalty_steers_away_from_what_the_sequence_has() {
    let model = fixed(vec![4.0, 3.0, 2.5, 0.5, -1.0]);
    // The prompt's token takes only the repetition penalty.
    let cases = [
        (Sampling { repetition_penalty: 2.0, ..Sampling::GREEDY }, [0, 2, 0, 0, 0]),
        (Sampling { presence_penalty: 2.0, ..Sampling::GREEDY }, [0, 1, 2, 0, 0]),
        (Sampling { frequency_penalty: 0.8, ..Sampling::GREEDY }, [0, 0, 1, 2, 0]),
    ];
    for (device, (sampling, expected)) in
        tape_devices().into_iter().flat_map(|device| cases.clone().map(|case| (device, case)))
    {
        let mut scheduler = scheduler(&model, &settings(device, 5), Capacity::ONE, Speculation::default());
        let generated = generate(&mut scheduler, Request::new(vec![1], sampling, 99));
        assert_eq!((generated.tokens, generated.finish), (expected.to_vec(), Finish::Length), "{device:?}");
    }
}
