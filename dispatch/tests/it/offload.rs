//! Models that are split between a GPU and the host.

use hipc_arch::{Model, RANDOM_FORMATS, Random};
use hipc_dispatch::Target;
use hipc_dispatch::{
    Capacity, Compiler, DeviceKind, Engine, Error, Request, Sampling, Settings, Speculation, Want, shadow,
};
use hipc_ir::lower::{Options, Placement};
use hipc_ir::tape::Key;

use crate::support::*;

fn split(main_layers: Option<usize>, host_experts: bool, context: usize) -> Settings {
    let mut settings = settings(gpu(), context);
    settings.lowering.placement = Placement { main_layers, host_experts, ..Placement::default() };
    settings
}

#[test]
fn every_placement_agrees_with_the_reference_launch_by_launch() {
    // The last two layers of the second read caches that the host has written.
    for (config, layers, experts) in
        [("qwen3-moe", None, true), ("gemma4-e", Some(2), false), ("qwen35", Some(2), false), ("qwen4", Some(0), false)]
    {
        let model = built_in(config);
        let text = tokens(&model, 12, 1);
        let settings = Settings { poison: true, ..split(layers, experts, 12) };
        let mut reference = engine(&model, &Settings::new(DeviceKind::Reference, 12));
        let mut engine = engine(&model, &settings);
        let steps = Vec::from_iter(text.chunks(4).map(|tokens| (tokens, Want::All)));
        let compared = shadow(&mut engine, &mut reference, &steps, &|_| {}).unwrap();
        assert!(compared.len() > 50 && compared.iter().all(|found| found.error <= 4.0 * found.noise), "{config}");
        let captured = logits(&mut crate::support::engine(&model, &split(layers, experts, 12)), &text, 4);
        assert!(same_bits(&captured, &logits(&mut engine, &text, 4)), "{config}");
    }
}

#[test]
fn every_split_of_every_model_passes_the_verifier() {
    let models = CONFIGS.map(built_in).into_iter().chain(DRAFTERS.map(|(target, drafter)| drafted(target, drafter)));
    for (nth, model) in models.enumerate() {
        let quantized = Random::new(model.graph.clone(), RANDOM_FORMATS[4].1);
        for layers in 0..=model.graph.hidden.len() {
            for (host_experts, host_tables, weights) in [
                (false, false, &*model.weights),
                (true, false, &quantized),
                (true, true, &*model.weights),
                (false, true, &quantized),
            ] {
                let placement =
                    Placement { main_layers: Some(layers), host_experts, host_tables, ..Placement::default() };
                let compiler = Compiler::new(
                    model.graph.clone(),
                    weights,
                    Target::Cuda(90),
                    Options { placement, ..Options::default() },
                );
                for (rows, wanted, hidden) in [(1, 1, true), (4, 4, false), (512, 1, false)] {
                    for draft in [false, model.graph.drafter.is_some()] {
                        let lowered = compiler.tape(Key { draft, ..Key::serving(rows, wanted, hidden && !draft) });
                        assert!(lowered.is_ok(), "model {nth}, {placement:?}, {rows} rows: {:?}", lowered.err());
                    }
                }
            }
        }
    }
}

#[test]
fn with_no_layer_on_the_gpu_the_bits_are_the_cpus() {
    let model = built_in("gemma4-moe");
    let text = tokens(&model, 40, 1);
    assert!(same_bits(
        &logits(&mut engine(&model, &split(Some(0), false, 40)), &text, 20),
        &run(&model, DeviceKind::Cpu, &text, 1)
    ));
}

#[test]
fn speculation_works_across_the_split() {
    for (target, drafter) in DRAFTERS {
        let run = |model: &Model| {
            let settings = Settings { batch_rows: Some(4), ..split(Some(2), false, 40) };
            let speculation = Speculation { guess: None, length: Some(3) };
            let request = Request::new(tokens(model, 8, 1), Sampling { temperature: 8.0, ..Sampling::GREEDY }, 12);
            generate(&mut scheduler(model, &settings, Capacity::ONE, speculation), request)
        };
        let plain = run(&built_in(target));
        let found = run(&drafted(target, drafter));
        assert!(plain.tokens == found.tokens && found.rounds.iter().any(|round| round.accepted > 0), "{drafter}");
    }
}

#[test]
fn a_gpu_keeps_as_much_as_fits() {
    let model = built_in("qwen3-moe");
    let open = |gpu_memory, settings: Settings| {
        Engine::new(
            model.graph.clone(),
            model.weights.clone(),
            &Settings { gpu_memory: Some(gpu_memory), gpus: cards(1), ..settings },
            &|_, _| {},
        )
    };
    let mut memory = u64::MAX;
    let mut chosen = Vec::new();
    // Each time there is one byte too few for the last choice.
    while let Ok(engine) = open(memory, split(None, false, 64)) {
        let needed = engine.compiler().footprint(64).unwrap().total();
        assert!(needed <= memory);
        chosen.push(engine.compiler().options.placement);
        memory = needed - 1;
    }
    let experts = Placement { main_layers: None, host_experts: true, host_tables: true, ..Placement::default() };
    let fewer = (0..model.graph.hidden.len()).rev().map(|layers| Placement { main_layers: Some(layers), ..experts });
    assert_eq!(chosen[0], Placement::default());
    assert!(chosen.ends_with(&Vec::from_iter([experts].into_iter().chain(fewer))), "{chosen:?}");
    assert!(matches!(open(memory + 1, split(Some(1), false, 64)), Err(Error::Memory { .. })));
}

#[test]
fn the_cache_makes_way_for_a_later_load_and_the_layers_do_not() {
    let model = built_in("llama");
    let roomy = Settings { sequences: 8, ..split(None, false, 256) };
    let whole = engine(&model, &roomy).gpu_bytes();
    let leaving = |later_bytes| engine(&model, &Settings { gpu_memory: Some(whole), later_bytes, ..roomy.clone() });
    assert_eq!(leaving(0).gpu_bytes(), whole);
    assert!(leaving(1000).gpu_bytes() <= whole - 1000);
    assert_eq!(leaving(whole).compiler().options.placement, Placement::default());
}
