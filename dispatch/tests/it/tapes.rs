//! What the built-in programs lower to.

use hipc_dispatch::Compiler;
use hipc_ir::format::Format;
use hipc_ir::lower::{Options, Placement};
use hipc_ir::tape::{Key, Place, Target};

use crate::support::{CONFIGS, DRAFTERS, FAMILIES, built_in, drafted, program};

#[test]
fn lowered_tapes() {
    for config in CONFIGS.into_iter().chain(FAMILIES).chain(["deepseek"]) {
        let model = built_in(config);
        for target in [Target::Cpu, Target::Cuda(90)] {
            let compiler = Compiler::new(model.graph.clone(), &*model.weights, Options::new(target));
            for (rows, wanted) in [(1, 1), (4, 4), (512, 1)] {
                let text = compiler.tape(Key::serving(rows, wanted, false)).unwrap().text(&model.graph);
                insta::assert_snapshot!(format!("{config}-{target}-{rows}"), text);
            }
        }
    }
}

#[test]
fn drafters_tapes() {
    for (config, drafter) in DRAFTERS {
        let model = drafted(config, drafter);
        for target in [Target::Cpu, Target::Cuda(90)] {
            let compiler = Compiler::new(model.graph.clone(), &*model.weights, Options::new(target));
            let tape = compiler.tape(Key { draft: true, ..Key::serving(1, 1, false) }).unwrap();
            insta::assert_snapshot!(format!("{drafter}-{target}"), tape.text(&model.graph));
        }
    }
}

#[test]
fn a_split_tape_shows_its_placement() {
    let model = built_in("qwen3-moe");
    let placement = Placement { gpu_layers: Some(1), host_experts: true, host_tables: false };
    let compiler =
        Compiler::new(model.graph.clone(), &*model.weights, Options { placement, ..Options::new(Target::Cuda(90)) });
    insta::assert_snapshot!(compiler.tape(Key::serving(1, 1, false)).unwrap().text(&model.graph));
}

#[test]
fn a_dense_decode_layer_has_at_most_ten_launches() {
    for config in ["llama", "gemma4-e"] {
        let model = built_in(config);
        let tape = Compiler::new(model.graph.clone(), &*model.weights, Options::new(Target::Cuda(90)))
            .tape(Key::serving(1, 1, false))
            .unwrap();
        for layer in 0..model.graph.hidden.len() {
            let launches = tape.launches.iter().filter(|launch| launch.layer == Some(layer)).count();
            assert!((4..=10).contains(&launches), "{config}: {launches} in layer {layer}");
        }
    }
}

#[test]
fn offsets_past_32_bits_are_planned_without_allocating() {
    let steps = r#"Lookup(in: "token", out: "x", weight: "table", shape: "[262144, 8960]"),
        Attention(heads: 64, head_dim: 512, freq: "frequencies(10000, 512)"), Linear(weight: "head", shape: "[262144]"), Softcap(cap: 30), Logits()"#;
    let model = program(steps, Format::BF16);
    let compiler = Compiler::new(model.graph.clone(), &*model.weights, Options::new(Target::Cuda(90)));
    let tape = compiler.tape(Key::serving(8192, 8192, false)).unwrap();
    assert_eq!(tape.buffers[tape.logits].bytes(), Some(4 * 8192 * 262_144));
    assert!(tape.buffers.iter().any(|buffer| matches!(buffer.place, Place::Arena(offset) if offset > 1 << 32)));
    let needed = compiler.footprint(1 << 24).unwrap();
    assert_eq!(needed.caches, (1 << 24) * 64 * 512 * 2 * 2);
    assert_eq!(needed.weights, 2 * 8960 * (2 * 262_144 + 4 * 64 * 512));
}
