//! The 8-bit KV cache.

use hipc_dispatch::{Compiler, DeviceKind, Settings, Want, shadow};
use hipc_ir::format::Format;
use hipc_ir::tape::Kv;

use crate::support::*;

fn q8(device: DeviceKind, context: usize) -> Settings {
    let mut settings = settings(device, context);
    settings.lowering.kv = Some(Kv::Q8);
    settings
}

/// A window of one key gives back the value that was written.
#[test]
fn each_step_of_a_vector_has_its_own_scale() {
    // Two heads of 40: a step whose unit is 1/4 and a short one whose unit is 8, and then zeros and a unit of 1/1024.
    let unit = |column: usize| [0.25, 8.0, 0.0, 1.0 / 1024.0][column / 40 * 2 + column % 40 / 32];
    let level = |token: usize, column: usize| {
        if column % 40 % 32 == 3 { -127.0 } else { ((token * 37 + column * 11) % 250) as f32 - 125.0 }
    };
    let steps = r#"Lookup(in: "token", out: "x", weight: "table", shape: "[9, 80]"), Map(is: "reshape(x, [2, 40])"),
        CacheWrite(cache: "kv", keys: "x", values: "x"), Attend(cache: "kv", scale: 0, window: 1), Logits()"#;
    let off = |column: usize| if column % 40 % 32 == 3 { 0.0 } else { [0.4, -0.4][column % 2] };
    let model = plant(program(steps, Format::BF16), "table", move |token, column| {
        (level(token, column) + off(column)) * unit(column)
    });
    let text = tokens(&model, 40, 1);
    let expected = Vec::from_iter(
        text.iter().flat_map(|&token| (0..80).map(move |column| level(token as usize, column) * unit(column))),
    );
    for device in all_devices() {
        assert_eq!(logits(&mut engine(&model, &q8(device, 40)), &text, 8), expected, "{device:?}");
    }
}

#[test]
fn it_agrees_with_the_reference_and_keeps_its_bits_for_any_rows() {
    let steps = r#"Lookup(in: "token", out: "x", weight: "table", shape: "[30, 48]"),
        Attention(heads: 4, kv_heads: 2, head_dim: 72, freq: "frequencies(100, 72)", window: 40),
        Map(out: "k", is: "reshape(x, [1, 48])"), CacheWrite(cache: "index", keys: "k", values: "k"), CacheWrite(cache: "all", keys: "k", values: "2 * k"),
        ChooseKeys(in: "k", out: "chosen", cache: "index", group: 3, count: 4),
        Attend(in: "k", out: "a", cache: "all", scale: 0.2, only: "chosen"), Logits(in: "x + a")"#;
    let model = program(steps, Format::BF16);
    let text = tokens(&model, 76, 1);
    let exact = run(&model, DeviceKind::Reference, &text, 16);
    for device in tape_devices() {
        let mut ours = engine(&model, &q8(device, 76));
        let mut reference = engine(&model, &q8(DeviceKind::Reference, 76));
        let compared =
            shadow(&mut ours, &mut reference, &[(&text[..60], Want::All), (&text[60..], Want::All)], &|_| {}).unwrap();
        assert!(
            compared.len() > 10 && compared.iter().all(|found| found.error <= 3.0 * found.noise),
            "{device:?}: {compared:?}"
        );
        let found = logits(&mut ours, &text, 16);
        assert!(same_bits(&found, &logits(&mut ours, &text, 11)), "{device:?}");
        assert!(
            errors(&found, &exact, 76)[38] < 0.02 && !same_bits(&found, &run(&model, device, &text, 16)),
            "{device:?}"
        );
    }
}

#[test]
fn it_takes_eight_and_a_half_bits() {
    let model = built_in("gemma4-e");
    let bytes = |settings: Settings| {
        Compiler::new(model.graph.clone(), &*model.weights, hipc_dispatch::Target::Cpu, settings.lowering)
            .footprint(256)
            .unwrap()
            .caches
    };
    assert_eq!(32 * bytes(q8(DeviceKind::Cpu, 256)), 17 * bytes(settings(DeviceKind::Cpu, 256)));
}
