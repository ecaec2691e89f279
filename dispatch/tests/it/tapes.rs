//! What the built-in programs lower to.

use hipc_arch::{Model, programs};
use hipc_dispatch::{Compiler, Error, FEW_ROWS, Target};
use hipc_ir::format::Format;
use hipc_ir::lower::{Options, Placement};
use hipc_ir::tape::{Key, Place, Work};

use crate::support::*;

const SM_90: Target = Target::Cuda(90);

/// A config, a target and rows, each with what its tape shows that those above it do not.
const SHOWN: [(&str, Target, usize); 17] = [
    ("llama", Target::Cpu, 1),     // the plain layer
    ("llama", Target::Cpu, 512),   // work for the logits alone
    ("llama", SM_90, 1),           // prologues and epilogues
    ("llama", SM_90, 4),           // epilogues alone
    ("llama", SM_90, 512),         // the library's products
    ("gpt2", SM_90, 1),            // biases, layer norms and a table by position
    ("gemma4-e", Target::Cpu, 1),  // parts of rows, windows and shared caches
    ("gemma4-e", SM_90, 1),        // the same, fused
    ("gemma4-moe", SM_90, 1),      // experts beside a dense MLP
    ("qwen3-moe", Target::Cpu, 1), // experts
    ("qwen3-moe", SM_90, 1),       // experts with an epilogue
    ("qwen3-moe", SM_90, 4),       // rows grouped by expert
    ("qwen3-moe", SM_90, 32),      // tiled matmuls
    ("qwen35", SM_90, 1),          // a convolution and a delta rule
    ("qwen35", SM_90, 512),        // a delta rule in chunks
    ("qwen4", Target::Cpu, 1),     // chosen keys and n-grams
    ("qwen4", SM_90, 1),           // the same, fused
];

#[test]
fn lowered_tapes() {
    for (config, target, rows) in SHOWN {
        let model = built_in(config);
        let compiler = Compiler::new(model.graph.clone(), &*model.weights, target, Options::default());
        let wanted = if rows <= FEW_ROWS { rows } else { 1 };
        let text = compiler.tape(Key::serving(rows, wanted, false)).unwrap().text(&model.graph);
        insta::assert_snapshot!(format!("{config}-{target}-{rows}"), text);
    }
}

#[test]
fn drafters_tapes() {
    for (config, drafter) in DRAFTERS {
        let model = drafted(config, drafter);
        let compiler = Compiler::new(model.graph.clone(), &*model.weights, SM_90, Options::default());
        let tape = compiler.tape(Key { draft: true, ..Key::serving(1, 1, false) }).unwrap();
        insta::assert_snapshot!(format!("{drafter}-{SM_90}"), tape.text(&model.graph));
    }
}

/// It is the device's fault and not hipc's, so the default device falls back to the CPU.
#[test]
fn a_model_too_wide_for_a_gpus_blocks_is_refused_as_a_fault_of_the_device() {
    let steps = r#"Lookup(in: "token", out: "x", weight: "table", shape: "[8, 65536]"),
        TopK(in: "reshape(x, [256, 256])", out: "x", count: 128, ids: "ids"), Map(is: "flat(x)"), Logits()"#;
    let model = program(steps, Format::BF16);
    let tape = |target| {
        Compiler::new(model.graph.clone(), &*model.weights, target, Options::default()).tape(Key::serving(1, 1, false))
    };
    assert!(tape(Target::Cpu).is_ok() && tape(SM_90).is_ok());
    let Err(Error::Device(message)) = tape(Target::Cuda(86)) else { panic!("sm_86 has only 99 KiB") };
    assert!(message.contains("`rows` needs 131120 bytes of shared memory, and sm_86 has 101376"), "{message}");
    assert!(message.contains(" at test.ron:"), "{message}");
}

#[test]
fn a_split_tape_shows_its_placement() {
    let model = built_in("qwen3-moe");
    let placement = Placement { main_layers: Some(1), host_experts: true, host_tables: false, ..Placement::default() };
    let compiler = Compiler::new(
        model.graph.clone(),
        &*model.weights,
        Target::Cuda(90),
        Options { placement, ..Options::default() },
    );
    insta::assert_snapshot!(compiler.tape(Key::serving(1, 1, false)).unwrap().text(&model.graph));
}

#[test]
fn a_dense_decode_layer_has_at_most_ten_launches() {
    for config in ["llama", "gemma4-e"] {
        let model = built_in(config);
        let tape = Compiler::new(model.graph.clone(), &*model.weights, SM_90, Options::default())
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
    let compiler = Compiler::new(model.graph.clone(), &*model.weights, SM_90, Options::default());
    let tape = compiler.tape(Key::serving(8192, 8192, false)).unwrap();
    assert_eq!(tape.buffers[tape.logits].bytes(), Some(4 * 8192 * 262_144));
    assert!(tape.buffers.iter().any(|buffer| matches!(buffer.place, Place::Arena(offset) if offset > 1 << 32)));
    let needed = compiler.footprint(1 << 24).unwrap();
    assert_eq!(needed.caches, (1 << 24) * 64 * 512 * 2 * 2);
    assert_eq!(needed.weights, 2 * 8960 * (2 * 262_144 + 4 * 64 * 512));
}

/// The order of a tiled matmul's sums follows from its parts. The head needs the last layer's queries for every row, and
/// they must not join its keys and values.
#[test]
fn a_drafter_leaves_each_of_the_targets_matmuls_as_it_was() {
    let matmuls = |model: &Model, key: Key| {
        let tape = Compiler::new(model.graph.clone(), &*model.weights, SM_90, Options::default()).tape(key).unwrap();
        let mut found = Vec::new();
        for launch in &tape.launches {
            let kernel = &tape.kernels[launch.kernel];
            let Work::Matmul(matmul) = &kernel.work else { continue };
            let weights =
                Vec::from_iter(matmul.parts.iter().map(|part| tape.buffers[launch.args[part.weight.param]].place));
            let splits = matmul.tiled.map(|tiled| tiled.split.map_or(1, |split| split.blocks));
            found.push((weights, kernel.rows, splits));
        }
        found
    };
    let plain = cut_down("qwen35-27b", "q4_k");
    let drafted = cut_down_with("qwen35-27b", "q4_k", |model, checkpoint| {
        model.with_drafter(&programs::choose_head(checkpoint, &[]).unwrap().1, checkpoint).unwrap()
    });
    for key in [Key::serving(32, 1, false), Key::serving(32, 32, false), Key::serving(256, 128, false)] {
        let with_drafter = matmuls(&drafted, key);
        for matmul in matmuls(&plain, key) {
            assert!(with_drafter.contains(&matmul), "{key:?}: {matmul:?}");
        }
    }
}
