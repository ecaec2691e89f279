//! Speculation changes no token, whatever the drafter and however the run ends.

use std::ops::ControlFlow;
use std::sync::Arc;

use hipc_arch::{Model, programs};
use hipc_dispatch::{
    Capacity, Constraint, DeviceKind, Finish, Generated, Request, Sampling, Scheduler, Settings, Speculation, look_back,
};
use hipc_ir::TensorId;
use hipc_ir::format::{Format, Row, Weights};

use crate::support::*;

fn samplings(seed: u64) -> [Sampling; 4] {
    let warm = Sampling { temperature: 0.8, seed, ..Sampling::GREEDY };
    let penalized = Sampling { repetition_penalty: 1.3, presence_penalty: 0.4, frequency_penalty: 0.3, ..warm.clone() };
    [Sampling::GREEDY, Sampling { top_p: 0.8, ..warm.clone() }, penalized, warm]
}

fn fixed(length: usize) -> Speculation {
    Speculation { guess: None, length: Some(length) }
}

fn alone(model: &Model, settings: &Settings, speculation: Speculation) -> Scheduler {
    scheduler(model, settings, Capacity::ONE, speculation)
}

fn accepted(generated: &Generated) -> usize {
    generated.rounds.iter().map(|round| round.accepted).sum()
}

/// The weights of a model, as the tensors from `first` on.
struct Moved {
    parts: [Arc<dyn Weights>; 2],
    first: usize,
}

impl Moved {
    fn find(&self, tensor: TensorId) -> (&dyn Weights, TensorId) {
        let second = usize::from(tensor.0 >= self.first);
        (&*self.parts[second], TensorId(tensor.0 - second * self.first))
    }
}

impl Weights for Moved {
    fn format(&self, tensor: TensorId) -> Format {
        self.find(tensor).0.format(self.find(tensor).1)
    }

    fn read(&self, tensor: TensorId, row: usize, out: &mut Row) {
        self.find(tensor).0.read(self.find(tensor).1, row, out);
    }
}

/// The drafter has the weights that it has alone.
fn with_model(target: &str, drafter: &str) -> Model {
    let own = built_in(target);
    let alone = built_in(drafter);
    let weights = Arc::new(Moved { parts: [own.weights, alone.weights], first: own.graph.tensors.len() });
    Model { weights, ..drafted(target, drafter) }
}

#[test]
fn every_drafter_gives_the_plain_tokens_however_the_run_ends() {
    let others = [("gemma4-e", "qwen35"), ("qwen35", "gemma4-e"), ("qwen4", "qwen4"), ("llama", "ngram")];
    for (target, drafter) in DRAFTERS.into_iter().chain(others) {
        let model = built_in(target);
        let settings = Settings { batch_rows: Some(32), ..settings(DeviceKind::Cpu, 150) };
        let linked = if drafter == "ngram" { built_in(target) } else { drafted(target, drafter) };
        let mut plain = alone(&model, &settings, Speculation::default());
        let mut all = [Some(1), Some(4), Some(15), None]
            .map(|length| alone(&linked, &settings, Speculation { guess: Some(Box::new(look_back)), length }));
        let mut hits = 0;
        for (seed, sampling) in (0..3).flat_map(|seed| samplings(seed).map(|sampling| (seed, sampling))) {
            let prompt = tokens(&model, [1, 33, 70][seed as usize], seed);
            let whole = generate(&mut plain, Request::new(prompt.clone(), sampling.clone(), 999));
            assert_eq!((prompt.len() + whole.tokens.len(), whole.finish), (151, Finish::Length));
            // By the context, the limit, a stop token, and the caller.
            for (limit, stop, broken_at) in
                [(999, None, 0), (23, None, 0), (999, Some(whole.tokens[20]), 0), (999, None, 18)]
            {
                let run = |scheduler: &mut Scheduler| {
                    let request = Request {
                        stop_tokens: Vec::from_iter(stop),
                        ..Request::new(prompt.clone(), sampling.clone(), limit)
                    };
                    let mut shown = Vec::new();
                    let generated = scheduler.generate(request, |token| {
                        shown.push(token.id);
                        if shown.len() == broken_at { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
                    });
                    (generated.unwrap(), shown)
                };
                let expected = run(&mut plain);
                let found = run(&mut all[(seed as usize + limit + broken_at) % 4]);
                assert_eq!(
                    (&found.0.tokens, found.0.finish, found.1),
                    (&expected.0.tokens, expected.0.finish, expected.1),
                    "{drafter} for {target}, {sampling:?}"
                );
                hits += accepted(&found.0);
            }
        }
        assert!(hits > 0, "{drafter} for {target} was never right");
        assert!(all.iter().all(|scheduler| scheduler.stats().free_pages == scheduler.stats().pages));
    }
}

/// Rounds accept each pair of counts from 0 to 6 in turn, with an empty round after each pair. Windows wrap many times.
#[test]
fn a_scripted_drafter_leaves_the_logits_of_plain_decoding() {
    for config in ["gemma4-e", "qwen35", "qwen4"] {
        let model = built_in(config);
        let settings = settings(DeviceKind::Cpu, 480);
        let sampling = Sampling { temperature: 1.0, ..Sampling::GREEDY };
        let run = |speculation| {
            let request = Request::new(vec![5, 6, 7, 8], sampling.clone(), 460);
            let mut seen = Vec::new();
            let generated =
                alone(&model, &settings, speculation).generate(Request { logprobs: Some(8), ..request }, |token| {
                    seen.push(token);
                    ControlFlow::Continue(())
                });
            (generated.unwrap(), seen)
        };
        let (plain, expected) = run(Speculation::default());
        let script = Vec::from_iter((0..49).flat_map(|pair| [Some(pair / 7), Some(pair % 7), None]));
        let mut rounds = script.clone().into_iter();
        let truth = plain.tokens;
        let vocabulary = model.graph.vocabulary() as u32;
        let guess = move |known: &[u32], most: usize| {
            let Some(Some(right)) = rounds.next() else { return Vec::new() };
            let next = truth[known.len() - 4..].iter().take(most).enumerate();
            next.map(|(at, token)| (token + u32::from(at == right)) % vocabulary).collect()
        };
        let (drafted, found) = run(Speculation { guess: Some(Box::new(guess)), length: Some(6) });
        assert!(found == expected, "{config}");
        assert!(
            drafted
                .rounds
                .iter()
                .map(|round| round.accepted)
                .take(script.len())
                .eq(script.iter().map(|right| right.unwrap_or(0)))
        );
    }
}

/// A wrong drafter changes no output, so its own state is checked by its drafts.
#[test]
fn a_drafting_model_drafts_what_it_would_say_alone() {
    for (target, drafter) in [("gemma4-e", "qwen35"), ("qwen35", "gemma4-e"), ("qwen4", "qwen4")] {
        let model = with_model(target, drafter);
        let settings = Settings { batch_rows: Some(24), ..settings(DeviceKind::Cpu, 220) };
        let mut itself = alone(&built_in(drafter), &settings, Speculation::default());
        let prompt = tokens(&model, 90, 1);
        let sampling = Sampling { temperature: 2.0, repetition_penalty: 1.2, ..Sampling::GREEDY };
        let generated =
            generate(&mut alone(&model, &settings, fixed(3)), Request::new(prompt.clone(), sampling.clone(), 60));
        let mut known = 1;
        for round in &generated.rounds {
            let request = Request::new([&prompt[..], &generated.tokens[..known]].concat(), sampling.clone(), 3);
            assert_eq!(round.drafted, generate(&mut itself, request).tokens, "{drafter} for {target}, at {known}");
            known += round.accepted + 1;
        }
        let refused = generated.rounds.iter().rev().skip(1).any(|round| round.accepted < 3);
        assert!(accepted(&generated) > 5 && refused == (target != drafter), "{drafter} for {target}");
    }
}

#[test]
fn a_captured_round_equals_direct_launches_and_plain_decoding() {
    // Random weights agree only where the noise decides.
    let [.., penalized, _] = samplings(4);
    let sampling = Sampling { temperature: 6.0, ..penalized };
    for (target, drafter) in DRAFTERS.into_iter().chain([("qwen35", "qwen35")]) {
        let model = drafted(target, drafter);
        let settings = Settings { batch_rows: Some(4), ..settings(gpu(), 64) };
        let run = |model: &Model, graphs, speculation| {
            let request = Request::new(tokens(model, 16, 1), sampling.clone(), 21);
            generate(&mut alone(model, &Settings { graphs, ..settings.clone() }, speculation), request)
        };
        let [captured, direct] = [true, false].map(|graphs| run(&model, graphs, fixed(3)));
        assert_eq!(captured.rounds, direct.rounds, "{drafter}");
        assert!(accepted(&captured) > 0, "{drafter}");
        // With graphs, plain decoding runs several tokens ahead of the host.
        for graphs in [true, false] {
            assert_eq!(captured.tokens, run(&built_in(target), graphs, Speculation::default()).tokens, "{drafter}");
        }
    }
}

#[test]
fn a_captured_round_may_have_a_key_with_more_rows_than_any_step() {
    let steps = r#"Lookup(in: "token", out: "x", weight: "table", shape: "[30, 30]"), Logits()"#;
    let text = format!("Program(version: 1, steps: [{steps}], safetensors: (model_types: []))");
    let model = program(steps, Format::BF16)
        .with_drafter(&programs::parse("own.ron", &text).unwrap(), &checkpoint("llama"))
        .unwrap();
    // Both count upwards.
    let model = plant(model, "table", |row, column| f32::from(column == row + 1));
    let generated =
        generate(&mut alone(&model, &settings(gpu(), 12), fixed(9)), Request::new(vec![5, 9], Sampling::GREEDY, 9));
    assert_eq!((generated.tokens, generated.rounds.len()), (Vec::from_iter(10..19), 1));
}

#[test]
fn speculated_tokens_follow_the_targets_distribution() {
    const PROBABILITIES: [f32; 6] = [0.05, 0.4, 0.1, 0.25, 0.18, 0.02];
    let steps = |name| format!(r#"Lookup(in: "token", out: "x", weight: "{name}", shape: "[6, 6]"), Logits()"#);
    let text = format!(r#"Program(version: 1, steps: [{}], safetensors: (model_types: []))"#, steps("other"));
    let target = plant(program(&steps("table"), Format::BF16), "table", |_, column| PROBABILITIES[column].ln());
    let model = target.with_drafter(&programs::parse("other.ron", &text).unwrap(), &checkpoint("llama")).unwrap();
    let model = plant(model, "other", |_, column| PROBABILITIES[5 - column].ln());
    let count = 30_000;
    let sampling = Sampling { temperature: 1.0, seed: 3, ..Sampling::GREEDY };
    let generated = generate(
        &mut alone(&model, &settings(DeviceKind::Cpu, count + 8), fixed(4)),
        Request::new(vec![0], sampling, count),
    );
    assert!((count / 4..3 * count / 4).contains(&accepted(&generated)));
    // Pairs, so that a token that leans on the one before it shows too.
    let term = |pair: usize| {
        let expected = (count / 2) as f32 * PROBABILITIES[pair / 6] * PROBABILITIES[pair % 6];
        (generated.tokens.chunks(2).filter(|two| (6 * two[0] + two[1]) as usize == pair).count() as f32 - expected)
            .powi(2)
            / expected
    };
    // The 99.9th percentile of chi-square with 35 degrees of freedom.
    assert!((0..36).map(term).sum::<f32>() < 66.6);
}

#[test]
fn looking_back_continues_the_longest_match() {
    assert_eq!(look_back(&[1, 2, 3, 4, 5, 9, 2, 3, 7, 1, 2, 3], 3), [4, 5, 9]);
    assert_eq!(look_back(&[2, 3, 4, 2, 3, 7, 8, 9, 6, 2, 3], 9), [7, 8, 9, 6]);
    assert_eq!(look_back(&[1, 2, 1, 2, 1], 5), [2, 1, 2, 1, 2]);
    assert!(look_back(&[1, 2, 3, 1], 5).is_empty() && look_back(&[1], 5).is_empty());
}

/// Bans a third of the tokens. Which third depends on the reply's last token.
struct Shifting;

impl Constraint for Shifting {
    fn allowed(&mut self, reply: &[u32]) -> Result<Option<Vec<u32>>, String> {
        let banned = 0x4924_9249u32 << (reply.last().unwrap_or(&0) % 3);
        Ok(Some(vec![!banned; 64]))
    }
}

#[test]
fn drafts_are_accepted_under_a_constraint_and_change_no_token() {
    let devices = [(DeviceKind::Cpu, 60), (gpu(), 10)];
    for ((device, length), (target, drafter)) in
        devices.into_iter().flat_map(|on| [(on, ("llama", "llama")), (on, ("qwen35", "qwen35"))])
    {
        let mut settings = Settings { batch_rows: Some(8), ..settings(device, 100) };
        settings.lowering.exact = true;
        let mut plain = alone(&built_in(target), &settings, Speculation::default());
        let mut drafting = alone(&with_model(target, drafter), &settings, fixed(3));
        let mut hits = 0;
        for sampling in samplings(1) {
            let request = || Request {
                constraint: Some(Box::new(Shifting)),
                ..Request::new(vec![1, 2, 3], Sampling { top_k: 5, ..sampling.clone() }, length)
            };
            let expected = generate(&mut plain, request());
            let found = generate(&mut drafting, request());
            assert_eq!(found.tokens, expected.tokens, "{target} on {device:?}, {sampling:?}");
            assert!(found.tokens.windows(2).all(|pair| pair[1] % 32 % 3 != pair[0] % 3));
            hits += accepted(&found);
        }
        assert!(hits > 0, "{target} on {device:?}");
    }
}
