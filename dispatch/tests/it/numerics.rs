//! Large values stay right, damage is reported, and rotations are the ones that were asked for.

use hipc_dispatch::{DeviceKind, Error, Sampling};
use hipc_ir::format::Format;

use crate::support::*;

#[test]
fn huge_residuals_and_saturated_gates_stay_close_to_f64() {
    let steps = r#"Lookup(in: "token", out: "x", weight: "table", shape: "[1, 32]"), Map(out: "big", is: "x * 1000"),
        Activate(out: "silu", act: "'silu'"), Activate(out: "gelu", act: "'gelu_pytorch_tanh'"), Softcap(in: "big", out: "capped", cap: 30),
        Norm(in: "big", out: "normed"), Linear(in: "big", out: "product", weight: "ones", shape: "[32]"),
        Logits(in: "concat(silu, gelu, capped, normed, product)")"#;
    let gate = |column: usize| [100.0, -100.0, 96.0, -2.0][column % 4];
    let model = plant(plant(program(steps, Format::BF16), "table", move |_, column| gate(column)), "ones", |_, _| 1.0);
    let all = || (0..32).map(|column| f64::from(gate(column)));
    let root = (all().map(|x| x * x).sum::<f64>() / 32.0).sqrt();
    let total = all().sum::<f64>();
    let gelu = |x: f64| x / 2.0 * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh());
    let functions: [&dyn Fn(f64) -> f64; 5] =
        [&|x| x / (1.0 + (-x).exp()), &gelu, &|x| 30.0 * (x * 1000.0 / 30.0).tanh(), &|x| x / root, &|_| {
            total * 1000.0
        }];
    let expected: Vec<_> =
        functions.iter().flat_map(|function| all().map(function)).map(|value| value as f32).collect();
    for device in all_devices() {
        let errors = errors(&run(&model, device, &[0], 1), &expected, 5);
        assert!(errors[3] < 1e-6 && errors[4] < 0.01, "{device:?}: {errors:?}");
    }
}

#[test]
fn a_planted_nan_ends_in_an_error_and_harms_no_later_sequence() {
    for (name, format) in [
        ("layers.0.self_attn.k_proj", "bf16"),
        ("layers.1.mlp.gate", "bf16"),
        ("layers.0.self_attn.v_proj", "q4_0"),
        ("embed_tokens", "q4_0"),
    ] {
        let mut model = built_in("qwen3-moe");
        let format = hipc_arch::RANDOM_FORMATS.iter().find(|known| known.0 == format).unwrap().1;
        model.weights = std::sync::Arc::new(hipc_arch::Random::new(model.graph.clone(), format));
        let model =
            plant(
                model,
                name,
                |row, column| if (row, column) == (3, 5) { f32::NAN } else { 0.01 * ((row + column) % 7) as f32 },
            );
        for device in all_devices() {
            let mut engine = engine(&model, &settings(device, 8));
            let sequence = engine.open(Sampling::GREEDY).unwrap();
            assert!(matches!(engine.feed(&sequence, &[1]), Err(Error::NotFinite(0))), "{name} on {device:?}");
        }
    }
    let steps = r#"Lookup(in: "token", out: "x", weight: "table", shape: "[4, 32]"), Attention(heads: 1, head_dim: 16, freq: "frequencies(100, 16)"), Logits()"#;
    let model = plant(
        program(steps, Format::BF16),
        "table",
        |row, column| if row == 3 { f32::NAN } else { (row + column) as f32 },
    );
    for device in all_devices() {
        let mut engine = engine(&model, &settings(device, 8));
        let before = logits(&mut engine, &[0, 1, 2], 1);
        let sequence = engine.open(Sampling::GREEDY).unwrap();
        assert!(matches!(engine.feed(&sequence, &[3; 8]), Err(Error::NotFinite(7))));
        engine.close(sequence);
        assert!(same_bits(&logits(&mut engine, &[0, 1, 2], 1), &before), "{device:?}");
    }
}

/// Gemma's kind pairs and scales by the whole head; the other kind by the rotated part.
#[test]
fn the_two_partial_rotations_are_told_apart() {
    const POSITIONS: [usize; 3] = [1, 1000, 100_000];
    let expected = |position: usize, gap: usize| {
        let mut heads = vec![0.0; 32 * 32];
        (0..32).for_each(|lane| heads[lane * 33] = 1.0);
        for pair in 0..4 {
            let frequency = 1e6f64.powf(-(pair as f64) / gap as f64) as f32;
            let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
            let low = pair;
            let high = pair + gap;
            for (from, to, value) in [(low, low, cos), (low, high, sin), (high, low, -sin), (high, high, cos)] {
                heads[from * 32 + to] = value as f32;
            }
        }
        heads
    };
    for (freq, gap, other_gap) in [("frequencies(1e6, 32) * (range(16) < 4)", 16, 4), ("frequencies(1e6, 8)", 4, 16)] {
        let steps =
            format!(r#"Rope(in: "range(32)[:, none] == range(32)", out: "x", freq: "{freq}"), Logits(in: "flat(x)")"#);
        let model = program(&steps, Format::BF16);
        for device in tape_devices() {
            let mut engine = engine(&model, &settings(device, 100_001));
            let sequence = engine.open(Sampling::GREEDY).unwrap();
            for position in POSITIONS {
                engine.feed(&sequence, &vec![0; position + 1 - engine.length(&sequence)]).unwrap();
                let found = engine.logits().unwrap();
                assert!(errors(&found, &expected(position, gap), 1)[0] < 1e-6, "{freq} at {position} on {device:?}");
                assert!(errors(&found, &expected(position, other_gap), 1)[0] > 0.1);
            }
        }
    }
}

/// A bf16 row whose width is a multiple of 512 has a gap after it, and so has nearly every row of a real model.
#[test]
fn every_kernel_keeps_to_the_pitch_of_a_wide_row() {
    let steps = r#"Lookup(in: "token", out: "x", weight: "table", shape: "[20, 32]"),
        Attention(heads: 1, head_dim: 512, freq: "frequencies(100, 512)"), Mlp(width: 512, act: "'silu'"),
        MoeMlp(scope: "routed", experts: 2, top: 2, width: 512, act: "'silu'"),
        Linear(weight: "wide", shape: "[512]"), Norm(), Linear(weight: "head", shape: "[20]"), Logits()"#;
    let model = program(steps, Format::BF16);
    let text = tokens(&model, 18, 1);
    let expected = run(&model, DeviceKind::Reference, &text, 18);
    for device in tape_devices() {
        for (rows, length) in [(2, 4), (4, 4), (18, 18)] {
            let found = run(&model, device, &text[..length], rows);
            assert!(errors(&found, &expected[..20 * length], length)[length - 1] < 0.03, "{device:?}, {rows} rows");
        }
    }
}
