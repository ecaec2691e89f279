//! F16 and F32 weights, and caches of those floats: nothing on their way is rounded to bf16.

use half::f16;
use hipc_arch::Model;
use hipc_dispatch::{Compiler, DeviceKind, Isa, Settings, Target};
use hipc_ir::format::Format;
use hipc_ir::lower::{Options, Placement};
use hipc_ir::tape::Kv;

use crate::support::*;

/// Ragged widths, experts, a window, and products of a slice and of a constant.
const STEPS: &str = r#"Lookup(in: "token", out: "x", weight: "table", shape: "[30, 72]"),
    Attention(heads: 4, kv_heads: 2, head_dim: 40, freq: "frequencies(100, 40)", window: 50),
    MoeMlp(experts: 3, top: 3, width: 40, act: "'silu'"),
    Linear(in: "x[5:45]", out: "part", weight: "of_part", shape: "[72]"),
    Linear(in: "weight('latent', [24])", out: "fixed", weight: "of_latent", shape: "[72]"),
    Logits(in: "x + part + fixed")"#;

fn with_cache(device: DeviceKind, kv: Kv) -> Settings {
    let mut settings = settings(device, 70);
    settings.lowering.kv = Some(kv);
    settings
}

/// One rounding to bf16 would give 2e-3, and one to f16 2e-4.
#[test]
fn with_an_f32_cache_wide_weights_give_the_references_logits() {
    for format in ["f16", "f32"] {
        let model = program(STEPS, random_format(format));
        let text = tokens(&model, 70, 1);
        let exact = run(&model, DeviceKind::Reference, &text, 16);
        let mut split = with_cache(gpu(), Kv::F32);
        split.lowering.placement = Placement { host_experts: true, ..Placement::default() };
        for settings in [with_cache(DeviceKind::Cpu, Kv::F32), with_cache(gpu(), Kv::F32), split] {
            let mut engine = engine(&model, &settings);
            for rows in [1, 14, 70] {
                let worst = errors(&logits(&mut engine, &text, rows), &exact, 70)[69];
                assert!(worst < 4e-5, "{format} on {:?}, {rows} rows: {worst}", settings.device);
            }
        }
    }
}

#[test]
fn a_wide_cache_keeps_its_bits_for_any_rows_and_instruction_set() {
    let model = program(STEPS, random_format("f16"));
    let text = tokens(&model, 70, 2);
    for kv in [Kv::F16, Kv::F32] {
        let alone = logits(&mut engine(&model, &with_cache(DeviceKind::Cpu, kv)), &text, 1);
        for isa in Isa::available() {
            let mut engine = engine(&model, &Settings { isa, ..with_cache(DeviceKind::Cpu, kv) });
            assert!(same_bits(&logits(&mut engine, &text, 33), &alone), "{kv:?}, {isa:?}");
        }
        let mut engine = engine(&model, &with_cache(gpu(), kv));
        assert!(same_bits(&logits(&mut engine, &text, 14), &logits(&mut engine, &text, 1)), "{kv:?}");
    }
}

/// A window of one key gives back the value that was written. Ties, subnormals and the largest f16 are among these.
#[test]
fn an_f16_cache_rounds_as_ieee_754_does() {
    let edges = [0.0, 1.0 + 0.5 / 1024.0, 1.0 + 1.5 / 1024.0, 65519.0, 6.1e-5, 6.103e-5, 2.98e-8, 3e-8, 8.94e-8, 1e-9];
    let value = move |token: usize, column: usize| {
        let mut random = fastrand::Rng::with_seed((token * 32 + column) as u64);
        let size = edges.get(column).copied().unwrap_or_else(|| (40.0 * random.f32() - 25.0).exp2());
        if token.is_multiple_of(2) { size } else { -size }
    };
    let steps = r#"Lookup(in: "token", out: "x", weight: "table", shape: "[16, 32]"), Map(is: "reshape(x, [1, 32])"),
        CacheWrite(cache: "kv", keys: "x", values: "x"), Attend(cache: "kv", scale: 0, window: 1), Logits()"#;
    let model = plant(program(steps, Format::BF16), "table", value);
    let expected = Vec::from_iter((0..16 * 32).map(|at| f16::from_f32(value(at / 32, at % 32)).to_f32()));
    for device in tape_devices() {
        let found = logits(&mut engine(&model, &with_cache(device, Kv::F16)), &Vec::from_iter(0..16), 16);
        assert_eq!(found, expected, "{device:?}");
    }
}

/// The keys that choose are few enough for all to be chosen, so their own rounding changes nothing.
#[test]
fn chosen_keys_are_read_from_a_wide_cache() {
    let steps = r#"Lookup(in: "token", out: "x", weight: "table", shape: "[30, 48]"), Map(out: "k", is: "reshape(x, [1, 48])"),
        CacheWrite(cache: "index", keys: "k", values: "k"), CacheWrite(cache: "all", keys: "k", values: "2 * k"),
        ChooseKeys(in: "k", out: "chosen", cache: "index", group: 8, count: 9),
        Attend(in: "k", out: "a", cache: "all", scale: 0.2, only: "chosen"), Logits(in: "a")"#;
    let model = program(steps, random_format("f16"));
    let text = tokens(&model, 70, 3);
    let exact = run(&model, DeviceKind::Reference, &text, 16);
    for device in tape_devices() {
        for kv in [Kv::F16, Kv::F32] {
            let worst = errors(&logits(&mut engine(&model, &with_cache(device, kv)), &text, 14), &exact, 70)[69];
            assert!(worst < 4e-5, "{device:?}, {kv:?}: {worst}");
        }
    }
}

#[test]
fn the_cache_follows_the_weights_unless_it_is_chosen() {
    let cache_of = |model: &Model, kv: Option<Kv>| {
        let options = Options { kv, ..Options::default() };
        Compiler::new(model.graph.clone(), &*model.weights, Target::Cpu, options).options.kv.unwrap()
    };
    for (format, usual) in [("f32", Kv::F16), ("f16", Kv::F16), ("bf16", Kv::Bf16), ("q8_0", Kv::Bf16)] {
        let model = program(
            r#"Lookup(in: "token", out: "x", weight: "table", shape: "[64, 64]"), Mlp(width: 64, act: "'silu'"), Logits()"#,
            random_format(format),
        );
        assert_eq!(cache_of(&model, None), usual, "{format}");
        assert_eq!(cache_of(&model, Some(Kv::Q8)), Kv::Q8, "{format}");
    }
}
