//! The self-check passes sound kernels, names a wrong one, and remembers both.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use hipc_arch::{Model, Quantization};
use hipc_dispatch::Thresholds;
use hipc_dispatch::{Engine, Error, Portion, Sampling, Settings, Stage, Workload};
use hipc_ir::TensorId;
use hipc_ir::format::Format;
use hipc_ir::lower::{Options, Placement};
use hipc_ir::tape::Kv;

use crate::support::*;

/// For one prompt of this length, with so many drafts in a round.
fn checking(prompt: usize, drafts: usize, verdicts: &Path) -> Settings {
    Settings {
        workload: Some(Workload { running: 1, drafts, only_prompt: Some(prompt), scores_texts: false }),
        self_check: true,
        verdict_cache: Some(verdicts.to_owned()),
        ..settings(gpu(), 48)
    }
}

/// The engine, and the count of tapes that were tried. `on_checking` runs after the weights have loaded.
fn load(model: &Model, settings: &Settings, on_checking: impl Fn() + Sync) -> (Result<Engine, Error>, u64) {
    let tapes = AtomicU64::new(0);
    let progress = |stage, portion: Portion| {
        if stage == Stage::Checking {
            tapes.store(portion.total, Relaxed);
            on_checking();
        }
    };
    (Engine::new(model.graph.clone(), model.weights.clone(), settings, &progress), tapes.into_inner())
}

/// Every kernel gets a verdict, and the check leaves no trace in the results.
#[track_caller]
pub fn passes(name: &str, model: &Model, prompt: usize, drafts: usize, adjust: impl Fn(&mut Settings)) {
    let verdicts = tempfile::tempdir().unwrap();
    let mut settings = checking(prompt, drafts, verdicts.path());
    adjust(&mut settings);
    let (checked, tapes) = load(model, &settings, || {});
    let mut checked = checked.unwrap_or_else(|error| panic!("{name}: {error}"));
    assert!(tapes > 0, "{name}");
    assert_eq!(load(model, &settings, || {}).1, 0, "{name}");
    for verdict in std::fs::read_dir(verdicts.path()).unwrap() {
        let verdict = std::fs::read(verdict.unwrap().path()).unwrap();
        let is_good = verdict.starts_with(br#""Right""#) || verdict.starts_with(br#"{"Agrees":{"graphs":true"#);
        assert!(is_good, "{name}: {}", String::from_utf8_lossy(&verdict));
    }
    let text = tokens(model, 3, 1);
    let mut unchecked = engine(model, &Settings { self_check: false, ..settings });
    assert!(same_bits(&logits(&mut checked, &text, 1), &logits(&mut unchecked, &text, 1)), "{name}");
}

#[test]
fn every_family_of_kernels_passes() {
    for config in CONFIGS {
        let mut model = built_in(config);
        if config == "qwen3-moe" {
            assert!(Quantization::Q4_0.apply(&mut model));
        }
        passes(config, &model, 42, 0, |_| {});
    }
}

#[test]
#[ignore = "it takes many minutes with no GPU, so .ci/slow runs it"]
fn published_geometries_pass() {
    // The two large dense models add no kernel to these.
    for (geometry, format) in [("gemma4-e4b", "q4_0"), ("gemma4-26b-a4b", "nvfp4"), ("qwen35-35b-a3b", "q4_k")] {
        passes(geometry, &cut_down(geometry, format), 20, 0, |settings| {
            settings.lowering = Options::default();
            settings.thresholds = Thresholds::default();
        });
    }
}

#[test]
fn drafters_pass() {
    for (target, drafter) in DRAFTERS {
        passes(drafter, &drafted(target, drafter), 4, 3, |_| {});
    }
}

#[test]
fn wide_weights_and_caches_pass() {
    for (format, kv) in [("f16", Kv::F16), ("f32", Kv::F32)] {
        let model = in_format(built_in("qwen3-moe"), format);
        passes(format, &model, 4, 0, |settings| settings.lowering.kv = Some(kv));
    }
}

#[test]
fn an_eight_bit_cache_and_a_split_model_pass() {
    passes("q8", &built_in("llama"), 4, 0, |settings| settings.lowering.kv = Some(Kv::Q8));
    let experts = Placement { host_experts: true, ..Placement::default() };
    passes("host experts", &built_in("qwen3-moe"), 4, 0, |settings| settings.lowering.placement = experts);
    let two_layers = Placement { main_layers: Some(2), ..Placement::default() };
    passes("two layers", &built_in("gemma4-e"), 4, 0, |settings| settings.lowering.placement = two_layers);
}

#[test]
fn scores_in_the_tens_of_thousands_pass() {
    let steps = r#"Lookup(in: "token", out: "x", weight: "table", shape: "[50, 128]"),
        Attention(scope: "a", heads: 1, kv_heads: 1, head_dim: 128, freq: "frequencies(1e9, 2) * 1e-6", bias: true), Logits()"#;
    let large = |_, column: usize| 100.0 + column as f32;
    let model =
        plant(plant(program(steps, Format::BF16), "a.self_attn.q_proj.bias", large), "a.self_attn.k_proj.bias", large);
    passes("large scores", &model, 42, 0, |_| {});
}

#[test]
fn other_kernels_and_damaged_verdicts_are_checked_anew() {
    let verdicts = tempfile::tempdir().unwrap();
    let model = built_in("llama");
    let tried = |prompt| load(&model, &checking(prompt, 0, verdicts.path()), || {}).1;
    assert_eq!([tried(1), tried(1), tried(4), tried(3)], [1, 0, 1, 0]);
    for verdict in std::fs::read_dir(verdicts.path()).unwrap() {
        std::fs::write(verdict.unwrap().path(), br#"{"Wrong":"it is not"}"#).unwrap();
    }
    assert_eq!([tried(4), tried(4)], [2, 0]);
}

/// To the check, a kernel that drops a column is one whose matrix had zeros there as it loaded.
#[test]
fn a_dropped_column_is_blamed_on_its_kernel_and_remembered() {
    const NAME: &str = "layers.0.mlp.down_proj";
    let sound = built_in("llama");
    let id = TensorId(sound.graph.tensors.iter().position(|tensor| tensor.name == NAME).unwrap());
    let values = sound.weights.values(id, &sound.graph.tensors[id]);
    let width = sound.graph.tensors[id].columns();
    let has_loaded = Arc::new(AtomicBool::new(false));
    let is_sound = has_loaded.clone();
    let model = plant(sound, NAME, move |row, column| {
        if column + 1 == width && !is_sound.load(Relaxed) { 0.0 } else { values[row * width + column] }
    });
    let verdicts = tempfile::tempdir().unwrap();
    let settings = checking(1, 0, verdicts.path());
    let [first, second] = [1, 0].map(|expected_tapes| {
        let (engine, tapes) = load(&model, &settings, || has_loaded.store(true, Relaxed));
        assert_eq!(tapes, expected_tapes);
        engine.err().expect("the kernel is wrong").to_string()
    });
    assert!(first.contains("the `matmul` kernel") && first.contains("`Mlp`") && first.contains("is wrong"), "{first}");
    assert_eq!(first, second);
    assert!(load(&model, &Settings { self_check: false, ..settings }, || {}).0.is_ok());
}

#[test]
fn a_damaged_weight_is_not_blamed_on_the_gpu() {
    let model = plant(built_in("llama"), "layers.0.mlp.down_proj", |_, _| f32::NAN);
    let verdicts = tempfile::tempdir().unwrap();
    let mut engine = load(&model, &checking(1, 0, verdicts.path()), || {}).0.unwrap();
    let sequence = engine.open(Sampling::GREEDY).unwrap();
    assert!(matches!(engine.feed(&sequence, &[1]), Err(Error::NotFinite(0))));
    // Its kernel has no verdict, so a later load tries it again.
    assert_eq!(load(&model, &checking(1, 0, verdicts.path()), || {}).1, 1);
}

#[test]
fn an_infinite_or_huge_weight_leaves_no_verdict_against_the_gpu() {
    let tensors = [
        "layers.0.self_attn.q_proj",
        "layers.0.self_attn.k_proj",
        "layers.0.self_attn.v_proj",
        "layers.0.mlp.down_proj",
        "layers.0.input_layernorm",
    ];
    for kv in [Kv::Bf16, Kv::Q8] {
        for tensor in tensors {
            for damage in [f32::INFINITY, f32::NEG_INFINITY, 3e38, 1e30] {
                let sound = |row, column| ((7 * row + 13 * column) % 17) as f32 / 64.0 - 0.12;
                let one_value = move |row, column| if (row, column) == (0, 5) { damage } else { sound(row, column) };
                let model = plant(built_in("llama"), tensor, one_value);
                let verdicts = tempfile::tempdir().unwrap();
                let mut settings = checking(1, 0, verdicts.path());
                settings.lowering.kv = Some(kv);
                if let Err(error) = load(&model, &settings, || {}).0 {
                    panic!("{damage} in {tensor}, with a {kv:?} cache: {error}");
                }
            }
        }
    }
}

#[test]
fn programs_that_are_sound_but_touchy_pass() {
    let table = r#"Lookup(in: "token", out: "x", weight: "table", shape: "[50, 64]")"#;
    // Abridged, both products are one, and their difference has no length to divide by.
    let difference = r#"Linear(out: "a", weight: "a", shape: "[64]"), Linear(in: "a", out: "b", weight: "b", shape: "[64]"),
        Linear(in: "b", out: "c", weight: "c", shape: "[64]"), Linear(in: "c", out: "d", weight: "d", shape: "[64]"),
        Linear(in: "(d - c) / sqrt(sum((d - c) * (d - c)))", out: "x", weight: "e", shape: "[50]")"#;
    // A last bit tips some of these many signs.
    let signs = r#"Linear(out: "a", weight: "a", shape: "[4000]"), Map(is: "sign(sin(a * 30))", out: "x")"#;
    for steps in [difference, signs] {
        passes(steps, &program(&format!("{table}, {steps}, Logits()"), Format::BF16), 42, 0, |_| {});
    }
}
