use hipc_ir::DeviceId;
use hipc_ir::diagnostic::Report;
use hipc_ir::expand::{Facts, expand};
use hipc_ir::format::Format;
use hipc_ir::graph::Graph;
use hipc_ir::lower::{Lowering, Options, Placement};
use hipc_ir::syntax::{File, Libraries, Program};
use hipc_ir::tape::{Kernel, Key, Tape};
use hipc_kernels::Target;
use hipc_kernels::cuda::Thresholds;

/// A valid program of three transformer layers, which most tests edit.
pub const BLOCK: &str = include_str!("block.ron");
/// A router, and experts of two matmuls.
pub const MIXTURE: &str = r#"Program(version: 1, safetensors: (model_types: ["test"]), steps: [
    Lookup(in: "token", out: "x", weight: "table", shape: "[8, 1024]"),
    Linear(out: "p", weight: "router", shape: "[64]"),
    TopK(in: "p", count: 2, ids: "chosen"),
    Experts(count: 64, ids: "chosen", mix: "exp(p) / sum(exp(p))", steps: [
        Linear(weight: "up", shape: "[32]"), Linear(in: "x * x", out: "x", weight: "down", shape: "[8]"),
    ]),
    Logits()])"#;
pub const SM_90: Target = Target::Cuda(90);

/// [`BLOCK`] with each text replaced wherever it stands.
#[track_caller]
pub fn edited(edits: &[(&str, &str)]) -> String {
    let mut text = BLOCK.to_owned();
    for (from, to) in edits {
        assert!(text.contains(from), "the program has no `{from}`");
        text = text.replace(from, to);
    }
    text
}

pub fn compile_with(text: &str, libraries: Libraries) -> Result<Graph, Report> {
    let program = Program::parse(&File { name: "block.ron".into(), text: text.into(), is_built_in: false }, libraries)?;
    let config = serde_json::json!({"hidden_size": 64, "ffn_size": 96, "limits": [0.5, {"__float__": "Infinity"}]});
    let facts = Facts::of_config(&config, "config.json");
    expand(&program, program.containers.values().next().unwrap(), &facts)
}

pub fn compile(text: &str) -> Result<Graph, Report> {
    compile_with(text, &|_, _| Err("there are no libraries".into()))
}

#[track_caller]
pub fn refusal(text: &str) -> String {
    match compile(text) {
        Ok(_) => panic!("this was accepted:\n{text}"),
        Err(report) => report.0,
    }
}

#[track_caller]
pub fn says(report: &str, facts: &[&str]) {
    for fact in facts {
        assert!(report.contains(fact), "no `{fact}` in:\n{report}");
    }
}

/// A forward of `rows`, of which one wants logits.
pub fn rows(rows: usize) -> Key {
    Key { rows, logit_rows: 1, hidden: false, draft: false }
}

pub fn tape_on(graph: &Graph, formats: &[Format], targets: &[Target], placement: Placement, key: Key) -> Tape {
    let devices = Vec::from_iter(targets.iter().map(|target| target.backend(Thresholds::default())));
    let options = &Options { placement, ..Options::default() };
    let build = |device: DeviceId, kernel: &Kernel| targets[device.0].build(kernel);
    Tape::clone(&Lowering { graph, formats, devices: &devices, options }.tape(key, &build).unwrap())
}

pub fn tape_in(graph: &Graph, formats: &[Format], target: Target, key: Key) -> Tape {
    tape_on(graph, formats, &[target], Placement::default(), key)
}

pub fn all_bf16(graph: &Graph) -> Vec<Format> {
    vec![Format::BF16; graph.tensors.len()]
}

pub fn tape(graph: &Graph, target: Target, key: Key) -> Tape {
    tape_in(graph, &all_bf16(graph), target, key)
}
