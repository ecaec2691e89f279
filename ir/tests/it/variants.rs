//! A variant gives the graph of the program that it stands for, written out.

use hipc_ir::diagnostic::Report;
use hipc_ir::graph::Graph;
use hipc_ir::syntax::{File, Wanted};

use crate::common::{compile, compile_with, says};

const ROOT: &str = r#"Program(version: 1,
    define: [
        Step(name: "Widen", params: {"by": Int(default: 1)}, steps: [Linear(weight: "up", shape: "[by * shape(x)[0]]")]),
        Container(name: "sizes", config: {"hidden": "cfg.hidden_size", "ffn": "cfg.ffn_size"}, require: ["hidden > 0"]),
    ],
    defaults: [Norm(eps: 1)],
    steps: [
        Lookup(in: "token", out: "x", weight: "table", shape: "[8, hidden]"),
        Layers(count: "layers", scope: "{layer}", steps: [Part(name: "block", steps: [Norm(), Widen()])]),
        Logits(),
    ],
    safetensors: (model_types: ["root"], use: ["sizes"], assume: {"layers": 2, "hidden_size": 1}, config: {"layers": "cfg.layers"}),
)"#;

/// Compiles the last of some generations, of which each has these fields and extends the one before.
fn descendant(generations: &[&str]) -> Result<Graph, Report> {
    let text = |nth: usize| match nth.checked_sub(1) {
        None => ROOT.to_owned(),
        Some(parent) if generations[parent].contains("safetensors") => {
            format!(r#"Program(version: 1, extends: "{parent}", {})"#, generations[parent])
        }
        Some(parent) => {
            format!(
                r#"Program(version: 1, extends: "{parent}", safetensors: (model_types: []), {})"#,
                generations[parent]
            )
        }
    };
    compile_with(&text(generations.len()), &|_, wanted| match wanted {
        Wanted::Parent(name) => Ok(File { name: name.into(), text: text(name.parse().unwrap()), is_built_in: false }),
        Wanted::Library(_) => Err("there are no libraries".into()),
    })
}

/// What a graph computes, without where it was written.
fn computation(graph: &Graph) -> String {
    let nodes = Vec::from_iter(graph.ids().map(|id| (&graph[id].op, &graph[id].inputs)));
    let tensors = Vec::from_iter(graph.tensors.iter().map(|tensor| (&tensor.name, &tensor.shape)));
    format!("{nodes:?} {tensors:?}")
}

/// The variant is the root with so many `layers` of these steps.
#[track_caller]
fn stands_for(generations: &[&str], layers: usize, steps: &str) {
    let written_out = format!(
        r#"Program(version: 1, safetensors: (model_types: []), steps: [
            Lookup(in: "token", out: "x", weight: "table", shape: "[8, 64]"),
            Layers(count: {layers}, scope: "{{layer}}", steps: [{steps}]), Logits()])"#
    );
    assert_eq!(computation(&descendant(generations).unwrap()), computation(&compile(&written_out).unwrap()));
}

const SAME_WIDTH: &str = r#"Linear(weight: "up", shape: "shape(x)")"#;

#[test]
fn a_variant_that_says_nothing_is_its_parent() {
    stands_for(&[""], 2, &format!("Norm(eps: 1), {SAME_WIDTH}"));
}

#[test]
fn a_call_is_replaced_or_given_other_arguments() {
    stands_for(&[r#"replace: {"Norm": []}"#], 2, SAME_WIDTH);
    let widened = r#"replace: {"Widen": [Inherited(by: "ffn / 32"), Norm(eps: 2)]}"#;
    stands_for(&[widened], 2, r#"Norm(eps: 1), Linear(weight: "up", shape: "[3 * shape(x)[0]]"), Norm(eps: 2)"#);
    stands_for(&[r#"replace: {"Layers": [Inherited(count: 1, steps: [Norm()])]}"#], 1, "Norm(eps: 1)");
}

#[test]
fn a_part_can_be_replaced_again_in_each_generation() {
    let skips = r#"replace: {"block": [If(when: "layer != 0", then: [Inherited()])]}"#;
    let adds = r#"replace: {"block": [Inherited(), Map(is: "x + 1")]}"#;
    let steps = format!(r#"If(when: "layer != 0", then: [Norm(eps: 1), {SAME_WIDTH}]), Map(is: "x + 1")"#);
    stands_for(&[skips, adds], 2, &steps);
}

#[test]
fn definitions_and_defaults_of_a_variant_come_first() {
    let own = r#"define: [Step(name: "Widen", steps: [Map(is: "2 * x")])], defaults: [Norm(eps: 3)]"#;
    stands_for(&[own], 2, r#"Norm(eps: 3), Map(is: "2 * x")"#);
}

#[test]
fn entries_are_replaced_by_name_and_may_use_later_ones() {
    let steps = format!("Norm(eps: 1), {SAME_WIDTH}");
    stands_for(&[r#"safetensors: (model_types: [], assume: {"layers": 3})"#], 3, &steps);
    stands_for(&[r#"safetensors: (model_types: [], config: {"layers": "pairs * 2", "pairs": 2})"#], 4, &steps);
}

#[test]
fn a_fault_of_a_variant_is_named() {
    let refusal = |fields: &str| descendant(&[fields]).unwrap_err().0;
    says(&refusal(r#"replace: {"Widn": []}"#), &["no `Widn` to replace", "`Widen`", "`block`"]);
    says(&refusal(r#"replace: {"Widen": [Inherited(wide: 2)]}"#), &["`Widen` has no `wide`"]);
    says(&refusal(r#"steps: [], replace: {}"#), &["`steps` of its own"]);
    says(&refusal(r#"safetensors: (model_types: [], use: ["size"])"#), &["no shared container `size`", "`sizes`"]);
    says(
        &refusal(r#"safetensors: (model_types: [], config: {"hidden": "ffn", "ffn": "hidden"})"#),
        &["depends on itself"],
    );
    says(&refusal(r#"safetensors: (model_types: [], config: {"hidden": -1})"#), &["hidden > 0"]);
    says(&refusal(r#"safetensors: (model_types: [], assume: {"layers": none})"#), &["the config has no `layers`"]);
    says(&refusal(r#"safetensors: (model_types: [], assume: {"layers": Two})"#), &["as JSON would have it"]);
}

#[test]
fn a_lineage_is_refused_past_its_limits() {
    assert!(descendant(&[""; 16]).is_ok());
    says(&descendant(&[""; 17]).unwrap_err().0, &["more than 16 deep"]);
    let multiplies = format!(r#"replace: {{"Norm": [{}]}}"#, "Inherited(),".repeat(100));
    says(&descendant(&[multiplies.as_str(); 5]).unwrap_err().0, &["these replacements come to more than"]);
    let doubles = |nth: usize| format!(r#"Container(name: "c{}", use: ["c{nth}", "c{nth}"]),"#, nth + 1);
    let chain =
        format!(r#"define: [Container(name: "c0", require: ["true"]), {}]"#, String::from_iter((0..60).map(doubles)));
    says(&descendant(&[&chain]).unwrap_err().0, &["the containers that are used come to more than"]);
}
