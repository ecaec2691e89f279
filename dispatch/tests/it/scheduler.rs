//! Many requests at once: each gets what it would get alone.

use std::collections::HashMap;
use std::ops::ControlFlow;

use hipc_dispatch::{
    Capacity, Constraint, DeviceKind, Error, Finish, Generated, Request, Sampling, Scheduler, Settings, Speculation,
    Token, TokenKind, look_back,
};
use hipc_ir::format::Format;

use crate::support::*;

fn scored(scheduler: &mut Scheduler, request: Request) -> (Generated, Vec<Token>) {
    let mut seen = Vec::new();
    let generated = scheduler.generate(Request { logprobs: Some(1000), ..request }, |token| {
        seen.push(token);
        ControlFlow::Continue(())
    });
    (generated.unwrap(), seen)
}

#[test]
fn a_crowd_with_too_little_cache_changes_no_reply_and_loses_no_page() {
    for (target, drafter) in [("llama", "ngram"), ("gemma4-e", "qwen35"), ("qwen4", "none")].into_iter().chain(DRAFTERS)
    {
        let model = built_in(target);
        let mut random = fastrand::Rng::with_seed(1);
        let linked = if ["ngram", "none"].contains(&drafter) { built_in(target) } else { drafted(target, drafter) };
        let settings = Settings { batch_rows: Some(48), ..settings(DeviceKind::Cpu, 200) };
        let mut solo = scheduler(&model, &settings, Capacity::ONE, Speculation::default());
        let speculation =
            Speculation { guess: (drafter == "ngram").then(|| Box::new(look_back) as _), length: Some(3) };
        let mut crowd = scheduler(
            &linked,
            &Settings { cache_tokens: Some(384), ..settings },
            Capacity { running: 6, prefixes: 4 },
            speculation,
        );
        let mut expected = HashMap::new();
        let mut left = 60;
        let mut finished = 0;
        while left > 0 || !crowd.is_idle() {
            if left > 0 && crowd.stats().waiting < 3 {
                let start = tokens(&model, random.usize(..70), random.u64(..2));
                let prompt = [start, tokens(&model, random.usize(1..30), random.u64(..))].concat();
                let sampling = Sampling {
                    temperature: 0.8,
                    frequency_penalty: 0.1 * f32::from(random.bool()),
                    seed: left,
                    ..Sampling::GREEDY
                };
                let settled = random.usize(..=prompt.len());
                let new_tokens = random.usize(..120);
                let request = || Request {
                    settled,
                    stop_tokens: vec![9],
                    ..Request::new(prompt.clone(), sampling.clone(), new_tokens)
                };
                expected.insert(crowd.submit(request()).unwrap(), (generate(&mut solo, request()), Vec::new()));
                left -= 1;
            }
            if let Some(&id) = expected.keys().min()
                && random.usize(..100) == 0
            {
                crowd.cancel(id);
                expected.remove(&id);
            }
            let ended = crowd.advance(&mut |id, token| {
                expected.get_mut(&id).unwrap().1.push(token.id);
                ControlFlow::Continue(())
            });
            for (id, found) in ended {
                let (alone, shown) = expected.remove(&id).unwrap();
                let found = found.unwrap();
                assert_eq!((&found.tokens, found.finish), (&alone.tokens, alone.finish), "{target} with {drafter}");
                assert_eq!(shown, alone.tokens[..alone.tokens.len() - usize::from(alone.finish == Finish::Stop)]);
                finished += 1;
            }
        }
        let stats = crowd.stats();
        assert!(
            expected.is_empty() && finished > 40 && stats.preemptions > 0 && stats.cached_tokens > 0,
            "{target}: {stats:?}"
        );
        // A request of a full context can only run if every page can be had back.
        generate(&mut crowd, Request::new(tokens(&model, 200, 9), Sampling::GREEDY, 1));
        assert_eq!(stats.free_pages + stats.cached_pages, stats.pages);
    }
}

#[test]
fn a_later_turn_runs_only_its_new_tokens_and_has_a_cold_runs_logits() {
    for config in ["llama", "gemma4-e", "qwen35", "qwen4"] {
        let model = built_in(config);
        let settings = Settings { batch_rows: Some(64), ..settings(DeviceKind::Cpu, 512) };
        let mut cold = scheduler(&model, &settings, Capacity::ONE, Speculation::default());
        let mut warm = scheduler(&model, &settings, Capacity { running: 1, prefixes: 2 }, Speculation::default());
        let mut history = tokens(&model, 70, 1);
        let mut reusable = 0;
        for turn in 0..4 {
            let request = || Request {
                settled: history.len(),
                ..Request::new([&history[..], &[1, 2, 3]].concat(), Sampling::GREEDY, 80)
            };
            let (generated, found) = scored(&mut warm, request());
            let (_, expected) = scored(&mut cold, request());
            assert!(found == expected, "{config}, turn {turn}");
            assert_eq!(generated.cached, reusable, "{config}, turn {turn}");
            // Every other time, the template drops the reply.
            if turn % 2 == 0 {
                history.extend([&[1, 2, 3], &generated.tokens[..]].concat());
            }
            reusable = history.len() - usize::from(turn % 2 == 0);
            history.extend([7; 10]);
        }
    }
}

#[test]
fn clients_come_to_share_a_system_prompt_that_nobody_marked() {
    for (config, expected) in [("llama", [0, 100, 100]), ("gemma4-e", [0, 0, 100]), ("qwen35", [0, 0, 100])] {
        let model = built_in(config);
        let capacity = Capacity { running: 1, prefixes: 4 };
        let mut scheduler = scheduler(&model, &settings(DeviceKind::Cpu, 256), capacity, Speculation::default());
        let prompt = |client: u32| [tokens(&model, 100, 1), vec![client; 90]].concat();
        assert_eq!(
            [1, 2, 3].map(|client| generate(&mut scheduler, Request::new(prompt(client), Sampling::GREEDY, 4)).cached),
            expected
        );
    }
}

/// A prefix with a state or a window needs a place of its own, and the cache has pages for 64 short ones.
#[test]
fn spare_sequences_keep_prefixes_for_as_long_as_there_are_pages() {
    for config in ["llama", "gemma4-e", "qwen35"] {
        let model = built_in(config);
        let settings = Settings { spare_sequences: true, ..settings(DeviceKind::Cpu, 1024) };
        let mut scheduler = scheduler(&model, &settings, Capacity { running: 1, prefixes: 1 }, Speculation::default());
        let long = tokens(&model, 200, 1);
        let mut cached = |prompt: Vec<u32>| generate(&mut scheduler, Request::new(prompt, Sampling::GREEDY, 1)).cached;
        cached(long.clone());
        for short in 0..40 {
            cached(vec![short, 1, 2]);
        }
        assert_eq!(cached([&long[..], &[7]].concat()), 200, "{config}");
        // Past the last page, the oldest make way.
        for short in 0..90 {
            cached(vec![short, 2, 1]);
        }
        assert!(cached([&long[..], &[8]].concat()) < 200, "{config}");
    }
}

/// The most requests that ran at once, and the preemptions.
fn crowd(scheduler: &mut Scheduler, prompts: impl Iterator<Item = Vec<u32>>) -> (usize, u64) {
    prompts.for_each(|prompt| _ = scheduler.submit(Request::new(prompt, Sampling::GREEDY, 20)).unwrap());
    let mut most = 0;
    while !scheduler.is_idle() {
        assert!(scheduler.advance(&mut |_, _| ControlFlow::Continue(())).iter().all(|ended| ended.1.is_ok()));
        most = most.max(scheduler.stats().running);
    }
    (most, scheduler.stats().preemptions)
}

#[test]
fn admission_counts_a_shared_prompt_once_and_a_window_too() {
    let model = built_in("llama");
    let capacity = Capacity { running: 4, prefixes: 1 };
    let settings = Settings { cache_tokens: Some(512), ..settings(DeviceKind::Cpu, 512) };
    let prompts = (0..4).map(|client| [tokens(&model, 320, 1), vec![client; 5]].concat());
    assert_eq!(crowd(&mut scheduler(&model, &settings, capacity, Speculation::default()), prompts), (4, 0));
    let steps = r#"Lookup(in: "token", out: "x", weight: "table", shape: "[40, 32]"),
        Attention(heads: 1, head_dim: 16, freq: "frequencies(100, 16)", window: 400), Linear(weight: "head", shape: "[40]"), Logits()"#;
    let model = program(steps, Format::BF16);
    let prompts = (0..4).map(|seed| tokens(&model, 200, seed));
    assert_eq!(crowd(&mut scheduler(&model, &settings, capacity, Speculation::default()), prompts), (2, 0));
}

/// Allows the token after the last, until it has no answer.
struct Counting;

impl Constraint for Counting {
    fn allowed(&mut self, reply: &[u32]) -> Result<Option<Vec<u32>>, String> {
        if reply.len() < 6 { Ok(Some(vec![1 << (reply.len() + 10)])) } else { Err("no way on".into()) }
    }
}

#[test]
fn a_request_that_fails_harms_no_other() {
    let steps = r#"Lookup(in: "token", out: "x", weight: "table", shape: "[40, 32]"),
        Attention(heads: 1, head_dim: 16, freq: "frequencies(100, 16)"), Linear(weight: "head", shape: "[39]"), Logits()"#;
    let model = plant(program(steps, Format::BF16), "table", |row, column| {
        if row == 39 { f32::NAN } else { ((row * 7 + column * 3) % 11) as f32 - 5.0 }
    });
    let settings = settings(DeviceKind::Cpu, 64);
    let good = || Request::new(vec![1, 2], Sampling::GREEDY, 40);
    let mut crowd = scheduler(
        &model,
        &settings,
        Capacity { running: 3, prefixes: 1 },
        Speculation { guess: Some(Box::new(look_back)), length: Some(2) },
    );
    assert!(matches!(crowd.submit(Request::new(vec![40], Sampling::GREEDY, 1)), Err(Error::Token { .. })));
    assert!(matches!(crowd.submit(Request::new(vec![1; 65], Sampling::GREEDY, 1)), Err(Error::Context { .. })));
    let constrained = |new_tokens| Request {
        constraint: Some(Box::new(Counting)),
        ..Request::new(vec![3], Sampling::GREEDY, new_tokens)
    };
    let ids = [good(), Request::new(vec![39; 30], Sampling::GREEDY, 9), constrained(9), constrained(5), good()]
        .map(|request| crowd.submit(request).unwrap());
    let mut ended = HashMap::new();
    while !crowd.is_idle() {
        ended.extend(crowd.advance(&mut |_, _| ControlFlow::Continue(())));
    }
    let [first, damaged, stuck, counted, last] =
        ids.map(|id| ended.remove(&id).unwrap().map(|generated| generated.tokens));
    assert!(matches!((damaged, stuck), (Err(Error::NotFinite(29)), Err(Error::Usage(cause))) if cause == "no way on"));
    assert_eq!(counted.unwrap(), [10, 11, 12, 13, 14]);
    let alone = generate(&mut scheduler(&model, &settings, Capacity::ONE, Speculation::default()), good()).tokens;
    assert_eq!([first.unwrap(), last.unwrap()], [alone.clone(), alone]);
}

#[test]
fn log_probabilities_are_the_models_own() {
    let steps = r#"Lookup(in: "token", out: "x", weight: "table", shape: "[4, 4]"), Logits()"#;
    let model = plant(program(steps, Format::BF16), "table", |_, column| [0.1f32, 0.2, 0.4, 0.3][column].ln() + 3.0);
    let mut scheduler = scheduler(&model, &settings(DeviceKind::Cpu, 4), Capacity::ONE, Speculation::default());
    let token =
        scored(&mut scheduler, Request::new(vec![0], Sampling { banned: vec![2], ..Sampling::GREEDY }, 1)).1.remove(0);
    let percent = |logprob: f32| (100.0 * logprob.exp()).round();
    assert_eq!((token.id, token.logprob.map(percent)), (3, Some(30.0)));
    assert!(token.likeliest.iter().map(|&(id, logprob)| (id, percent(logprob))).eq([
        (2, 40.0),
        (3, 30.0),
        (1, 20.0),
        (0, 10.0)
    ]));
}

#[test]
fn a_scored_prompt_has_the_log_probabilities_of_its_logits_in_any_crowd() {
    for name in ["llama", "qwen35"] {
        let model = built_in(name);
        let settings = Settings { batch_rows: Some(48), cache_tokens: Some(256), ..settings(DeviceKind::Cpu, 200) };
        let mut crowd = scheduler(&model, &settings, Capacity { running: 4, prefixes: 2 }, Speculation::default());
        let prompts = [1, 2, 49, 130, 130, 97].map(|length| tokens(&model, length, 1));
        let mut ids = Vec::new();
        for (nth, prompt) in prompts.iter().enumerate() {
            crowd.submit(Request::new(tokens(&model, 60, nth as u64), Sampling::GREEDY, 120)).unwrap();
            let request = Request::new(prompt.clone(), Sampling::GREEDY, nth % 2);
            ids.push(crowd.submit(Request { scores_prompt: true, logprobs: Some(0), ..request }).unwrap());
        }
        let mut seen = HashMap::<_, Vec<Token>>::new();
        while !crowd.is_idle() {
            crowd.advance(&mut |id, token| {
                seen.entry(id).or_default().push(token);
                ControlFlow::Continue(())
            });
        }
        assert!(crowd.stats().preemptions > 0);
        for (nth, (id, prompt)) in ids.iter().zip(&prompts).enumerate() {
            let found = seen.remove(id).unwrap_or_default();
            assert_eq!(found.len(), prompt.len() - 1 + nth % 2);
            for (at, (token, row)) in found.iter().zip(crowd.logits(prompt).unwrap()).enumerate() {
                let total: f64 = row.iter().map(|&logit| f64::from(logit).exp()).sum();
                let expected = f64::from(row[token.id as usize]) - total.ln();
                assert!((f64::from(token.logprob.unwrap()) - expected).abs() < 1e-4, "{name}, {nth} at {at}");
                assert_eq!((token.kind == TokenKind::Prompt).then_some(&token.id), prompt.get(at + 1));
            }
        }
    }
}

#[test]
fn requests_that_follow_another_share_its_prompt() {
    for name in ["llama", "gemma4-e", "qwen35"] {
        let model = built_in(name);
        let settings = Settings { batch_rows: Some(32), ..settings(DeviceKind::Cpu, 200) };
        let mut crowd = scheduler(&model, &settings, Capacity { running: 4, prefixes: 2 }, Speculation::default());
        let request = |seed| Request {
            settled: 149,
            ..Request::new(tokens(&model, 150, 1), Sampling { temperature: 1.0, seed, ..Sampling::GREEDY }, 9)
        };
        let first = crowd.submit(request(0)).unwrap();
        let others = [1, 2].map(|seed| crowd.submit(Request { follows: Some(first), ..request(seed) }).unwrap());
        let mut ended = HashMap::new();
        while !crowd.is_idle() {
            ended.extend(crowd.advance(&mut |_, _| ControlFlow::Continue(())));
        }
        let mut solo = scheduler(&model, &settings, Capacity::ONE, Speculation::default());
        for (id, seed) in others.into_iter().zip(1..) {
            let found = ended.remove(&id).unwrap().unwrap();
            assert_eq!((found.cached, found.tokens), (149, generate(&mut solo, request(seed)).tokens), "{name}");
        }
    }
}
