//! Each fusion, beside the cases in which it must not fire.

use hipc_ir::format::{Float, Format};
use hipc_ir::graph::Graph;
use hipc_ir::primitive::linear::{Input, Matmul};
use hipc_ir::tape::{Domain, Kernel, Key, Place, Tape, Work};
use hipc_kernels::Target;

use crate::common::{BLOCK, MIXTURE, SM_90, compile, edited, rows, tape, tape_in};

/// The launch that reads a matrix: its kernel, and all the matrices that it reads.
fn reader(graph: &Graph, tape: &Tape, matrix: &str) -> Option<(Kernel, Vec<String>)> {
    tape.launches.iter().find_map(|launch| {
        let names = launch.args.iter().filter_map(|&arg| match tape.buffers[arg].place {
            Place::Weight(tensor) => Some(graph.tensors[tensor].name.clone()),
            _ => None,
        });
        let names: Vec<_> = names.collect();
        names.iter().any(|name| name == matrix).then(|| (tape.kernels[launch.kernel].clone(), names))
    })
}

fn launch(text: &str, target: Target, key: Key, matrix: &str) -> (Kernel, Vec<String>) {
    let graph = compile(text).unwrap();
    reader(&graph, &tape(&graph, target, key), matrix).unwrap()
}

/// Whether the matmul has a prologue, and whether it has an epilogue.
fn fused(text: &str, target: Target, count: usize, matrix: &str) -> (bool, bool) {
    match launch(text, target, rows(count), matrix).0.work {
        Work::Matmul(Matmul { input, epilogue, .. }) => (matches!(input, Input::Prologue { .. }), epilogue.is_some()),
        other => panic!("`{matrix}` is read by `{}`", other.name()),
    }
}

#[test]
fn matrices_with_one_input_share_a_launch() {
    for (target, count) in [(Target::Cpu, 1), (Target::Cpu, 512), (SM_90, 1), (SM_90, 16)] {
        assert_eq!(launch(BLOCK, target, rows(count), "layers.1.q").1, ["layers.1.q", "layers.1.k", "layers.1.v"]);
        assert_eq!(launch(BLOCK, target, rows(count), "layers.1.up").1, ["layers.1.gate", "layers.1.up"]);
    }
}

#[test]
fn matrices_with_different_inputs_stay_apart() {
    let text = edited(&[("in: \"f\", out: \"u\"", "in: \"x\", out: \"u\"")]);
    for target in [Target::Cpu, SM_90] {
        assert_eq!(launch(&text, target, rows(1), "layers.1.up").1, ["layers.1.up"]);
    }
}

#[test]
fn only_the_cpu_joins_across_formats() {
    let graph = compile(BLOCK).unwrap();
    let format = |name: &str| Format::Float(if name.ends_with(".k") { Float::F32 } else { Float::F16 });
    let formats: Vec<_> = graph.tensors.iter().map(|tensor| format(&tensor.name)).collect();
    let with_q = |target| reader(&graph, &tape_in(&graph, &formats, target, rows(1)), "layers.1.q").unwrap().1;
    assert_eq!(with_q(Target::Cpu), ["layers.1.q", "layers.1.k", "layers.1.v"]);
    assert_eq!(with_q(SM_90), ["layers.1.q", "layers.1.v"]);
}

#[test]
fn one_row_on_a_gpu_fuses_norms_gates_and_residuals() {
    // Rotation mixes elements, so it cannot follow q and k inside their launch.
    assert_eq!(fused(BLOCK, SM_90, 1, "layers.1.q"), (true, false));
    assert_eq!(fused(BLOCK, SM_90, 1, "layers.1.o"), (false, true));
    assert_eq!(fused(BLOCK, SM_90, 1, "layers.1.gate"), (true, true));
    assert_eq!(fused(BLOCK, SM_90, 1, "layers.1.down"), (false, true));
}

#[test]
fn more_rows_and_the_cpu_fuse_less() {
    assert_eq!(fused(BLOCK, SM_90, 4, "layers.1.gate"), (false, true));
    assert_eq!(fused(BLOCK, Target::Cpu, 1, "layers.1.gate"), (false, false));
    let (kernel, matrices) = launch(BLOCK, SM_90, rows(512), "layers.1.gate");
    assert_eq!((kernel.work.name(), matrices.len()), ("gemm", 1));
}

#[test]
fn a_prologue_must_fit_in_shared_memory() {
    assert_eq!(fused(&edited(&[("cfg.hidden_size", "16384")]), SM_90, 1, "layers.1.gate"), (false, true));
}

#[test]
fn an_epilogue_never_reads_what_its_own_prologue_stores() {
    let text = edited(&[("cfg.ffn_size", "64"), ("g * sigmoid(g) * u", "g * u * f")]);
    assert_eq!(fused(&text, SM_90, 1, "layers.1.gate"), (false, true));
}

#[test]
fn work_that_feeds_only_logits_runs_on_the_wanted_rows() {
    for target in [Target::Cpu, SM_90] {
        let runs_on = |key: Key, matrix: &str| {
            let kernel = launch(BLOCK, target, key, matrix).0;
            (kernel.domain, kernel.rows)
        };
        for matrix in ["layers.2.q", "layers.2.o", "layers.2.down", "head"] {
            assert_eq!(runs_on(rows(512), matrix), (Domain::Wanted, 1), "{matrix}");
        }
        for matrix in ["layers.1.down", "layers.2.k", "layers.2.v"] {
            assert_eq!(runs_on(rows(512), matrix), (Domain::All, 512), "{matrix}");
        }
        let tapped = Key { hidden: true, ..rows(512) };
        assert_eq!(runs_on(tapped, "layers.2.down"), (Domain::All, 512));
        assert_eq!(runs_on(tapped, "head"), (Domain::Wanted, 1));
    }
}

#[test]
fn dead_work_stays_in_the_contract_but_is_not_launched() {
    let graph =
        compile(&edited(&[("Logits()", "Linear(out: \"y\", weight: \"dead\", shape: \"[8]\"), Logits()")])).unwrap();
    assert!(graph.tensors.iter().any(|tensor| tensor.name == "dead"));
    assert!(reader(&graph, &tape(&graph, SM_90, rows(1)), "dead").is_none());
}

fn kernel_names(target: Target, count: usize) -> String {
    let tape = tape(&compile(MIXTURE).unwrap(), target, Key::serving(count, count, false));
    Vec::from_iter(tape.launches.iter().map(|launch| tape.kernels[launch.kernel].work.name())).join(" ")
}

#[test]
fn routing_is_the_routers_sequel_at_very_few_rows_and_never_stands_between_experts() {
    assert_eq!(kernel_names(SM_90, 2), "matmul experts experts rows survey sample");
    assert_eq!(kernel_names(SM_90, 4), "rows matmul rows group experts experts rows survey sample");
}

#[test]
fn a_matmul_is_tiled_past_few_rows_with_a_sweep_for_the_rows_that_it_is_likely_to_get() {
    let tiled_sweep = |count, matrix| match launch(MIXTURE, SM_90, Key::serving(count, count, false), matrix).0.work {
        Work::Matmul(matmul) => matmul.tiled.map(|_| matmul.sweep),
        _ => None,
    };
    assert_eq!([16, 32, 128, 256].map(|count| tiled_sweep(count, "router")), [None, Some(32), Some(64), None]);
    assert_eq!([16, 32, 256, 2048].map(|count| tiled_sweep(count, "up")), [None, Some(8), Some(16), Some(64)]);
}

/// They would need shared memory beside the matmul's own, and together might not fit.
#[test]
fn a_top_k_of_many_indices_is_no_sequel() {
    let has_sequel = |count: usize| {
        let text = format!(
            r#"Program(version: 1, safetensors: (model_types: ["test"]), steps: [
                Lookup(in: "token", out: "x", weight: "table", shape: "[8, 32]"), Linear(weight: "scores", shape: "[2, 256]"),
                TopK(count: {count}, ids: "ids"), Logits(in: "flat(x)")])"#
        );
        matches!(launch(&text, SM_90, rows(1), "scores").0.work, Work::Matmul(Matmul { sequel: Some(_), .. }))
    };
    assert_eq!([128, 129].map(has_sequel), [true, false]);
}
