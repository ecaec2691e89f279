//! The hash follows what a tape computes, and nothing of how its program was written.

use std::collections::BTreeSet;

use hipc_ir::graph::Graph;
use hipc_ir::tape::Key;
use hipc_kernels::Target;

use crate::common::{BLOCK, SM_90, compile, edited, rows, tape};

fn hash(text: &str, target: Target, key: Key) -> String {
    let graph = compile(text).unwrap();
    tape(&graph, target, key).hash(&graph)
}

#[test]
fn a_byte_order_mark_and_crlf_give_the_same_graph() {
    let nodes =
        |graph: Graph| graph.ids().map(|id| (graph[id].op.clone(), graph[id].inputs.clone())).collect::<Vec<_>>();
    let plain = edited(&[("x + a", "x\n + a"), ("Logits(),", "// the end\nLogits(),")]);
    for text in [format!("\u{feff}{plain}"), plain.replace('\n', "\r\n")] {
        assert_eq!(nodes(compile(&text).unwrap()), nodes(compile(BLOCK).unwrap()));
    }
}

#[test]
fn wording_changes_no_hash() {
    let edits = [
        ("define: [", "// One comment,\n/* and another. */ define: ["),
        ("Mixer", "Attention"),
        ("frequencies", "speeds"),
        ("heads", "count"),
        ("Map(is: \"x + a\")", "If(when: true, then: [Map(is: \"(x) + a * 1\")])"),
        ("Norm(weight: \"norm\")", "Map(out: \"dead\", is: \"sin(x)\"), Norm(weight: \"norm\")"),
    ];
    for target in [Target::Cpu, SM_90] {
        for edit in edits {
            assert_eq!(hash(&edited(&[edit]), target, rows(1)), hash(BLOCK, target, rows(1)), "{edit:?}");
        }
    }
}

#[test]
fn each_change_of_meaning_gives_a_new_hash() {
    let swap = |a, b| edited(&[(a, "@"), (b, a), ("@", b)]);
    let programs = [
        BLOCK.to_owned(),
        swap("\"gate\"", "\"up\""),
        swap("mixer_norm", "gated_norm"),
        edited(&[("1e-6", "1e-5")]),
        edited(&[("window: 8", "window: 9")]),
        edited(&[(", window: 8", "")]),
        edited(&[("scale: 0.25", "scale: 0.5")]),
        edited(&[("10000", "10001")]),
        edited(&[("sigmoid", "tanh")]),
        edited(&[("weight: \"norm\"", "weight: \"norm\", offset: 1")]),
    ];
    let mut seen = BTreeSet::new();
    for (target, count) in [(Target::Cpu, 1), (Target::Cuda(80), 1), (SM_90, 1), (SM_90, 4)] {
        for text in &programs {
            assert!(seen.insert(hash(text, target, rows(count))), "{count} rows on {target}:\n{text}");
        }
    }
}
