//! A workload's keys are all that its scheduler ever asks for, so no step waits for a compiler or runs unchecked.

use std::collections::HashSet;
use std::ops::ControlFlow;

use hipc_arch::Model;
use hipc_dispatch::{Capacity, DeviceKind, Guess, Request, Sampling, Scheduler, Settings, Speculation, Workload};
use hipc_ir::format::Format;
use hipc_ir::tape::Key;

use crate::support::*;

const CONTEXT: usize = 200;

/// Gives the keys of all the tapes that were bound at any time.
fn serve(scheduler: &mut Scheduler, model: &Model, workload: Workload, random: &mut fastrand::Rng) -> HashSet<Key> {
    let mut bound = HashSet::new();
    let mut requests = if workload.only_prompt.is_some() { 1 } else { 3 * workload.running };
    while requests > 0 || !scheduler.is_idle() {
        if requests > 0 && random.bool() {
            let length = workload.only_prompt.unwrap_or_else(|| random.usize(1..150));
            let sampling = Sampling { temperature: 8.0, seed: random.u64(..), ..Sampling::GREEDY };
            scheduler
                .submit(Request::new(tokens(model, length, random.u64(..3)), sampling, random.usize(1..90)))
                .unwrap();
            requests -= 1;
        }
        for (_, ended) in scheduler.advance(&mut |_, _| ControlFlow::Continue(())) {
            ended.unwrap();
        }
        bound.extend(scheduler.engine().ready_keys());
    }
    if workload.scores_texts {
        scheduler.logits(&tokens(model, random.usize(1..CONTEXT), 0)).unwrap();
        bound.extend(scheduler.engine().ready_keys());
    }
    bound
}

/// The CPU binds a tape when a step first needs it, so it shows which were needed.
#[test]
fn no_step_needs_another_tape() {
    let drafters = DRAFTERS.into_iter().chain([("llama", "llama")]).map(|(target, drafter)| drafted(target, drafter));
    let models = Vec::from_iter(drafters.chain([built_in("llama")]));
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let model = &models[seed as usize % models.len()];
        let running = [1, 1, 3, 20][random.usize(..4)];
        let only_prompt = (running == 1 && random.bool()).then(|| random.usize(1..CONTEXT));
        let workload = Workload { running, drafts: random.usize(..16), only_prompt, scores_texts: random.bool() };
        let capacity = Capacity { running, prefixes: if only_prompt.is_some() { 0 } else { 2 } };
        let batch_rows = [5, 48, 256][random.usize(..3)];
        let settings = Settings { batch_rows: Some(batch_rows), ..settings(DeviceKind::Cpu, CONTEXT) };
        let guess: Guess = Box::new(|tokens, most| vec![1; tokens.len() % (most + 1)]);
        let speculation = Speculation { guess: Some(guess), length: Some(workload.drafts) };
        let mut scheduler = scheduler(model, &settings, capacity, speculation);
        let needed = serve(&mut scheduler, model, workload, &mut random);

        let engine = scheduler.engine();
        let keys = workload.keys(engine.batch_rows(), model.graph.drafter.as_ref().map(|drafter| drafter.drafts));
        assert!(!needed.is_empty());
        for key in needed {
            assert!(keys.contains(&key), "seed {seed}: {workload:?} lacks {key:?}");
        }
    }
}

#[test]
fn a_gpu_has_every_tape_before_its_first_step() {
    let model = program(r#"Lookup(in: "token", out: "x", weight: "table", shape: "[30, 30]"), Logits()"#, Format::BF16);
    let workload = Workload { running: 2, drafts: 0, only_prompt: None, scores_texts: false };
    let settings = Settings { workload: Some(workload), batch_rows: Some(8), ..settings(gpu(), CONTEXT) };
    let mut scheduler = scheduler(&model, &settings, Capacity { running: 2, prefixes: 2 }, Speculation::default());
    let ready = |scheduler: &mut Scheduler| {
        let mut keys = Vec::from_iter(scheduler.engine().ready_keys().iter().map(|key| (key.rows, key.logit_rows)));
        keys.sort_unstable();
        keys
    };
    let expected = [(1, 1), (2, 1), (2, 2), (4, 1), (4, 4), (8, 1), (8, 8)];
    assert_eq!(ready(&mut scheduler), expected);
    assert_eq!(serve(&mut scheduler, &model, workload, &mut fastrand::Rng::with_seed(0)).len(), expected.len());
}
