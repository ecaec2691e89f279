//! A user's step or function may have a name that hipc has too. So a release can add a name and break no program.

use hipc_ir::graph::{Graph, Op};
use hipc_ir::op::Unary;
use hipc_ir::primitive::RowOp;
use hipc_ir::syntax::File;

use crate::common::{compile_with, says};

/// It calls the primitive `Norm` and the function `sigmoid`.
const LIBRARY: &str = r#"Library(version: 1, define: [
    Step(name: "Shared", steps: [Norm(eps: 0.5), Map(is: "sigmoid(x)")]),
])"#;
const OWN_NORM: &str = r#"Step(name: "Norm", params: {"eps": Float}, steps: [Map(is: "cos(x) + eps")])"#;

fn expanded(define: &str, defaults: &str, steps: &str, is_built_in: bool) -> Graph {
    let text = format!(
        r#"Program(version: 1, use: ["shared.ron"], define: [{define}], defaults: [{defaults}],
            steps: [Lookup(in: "token", out: "x", weight: "table", shape: "[8, 4]"), {steps}, Logits()],
            safetensors: (model_types: ["test"]))"#
    );
    compile_with(&text, &|_, _| Ok(File { name: "library.ron".into(), text: LIBRARY.into(), is_built_in })).unwrap()
}

fn operations(graph: &Graph) -> Vec<String> {
    let name = |id| match &graph[id].op {
        Op::Row(op @ (RowOp::Unary(_) | RowOp::Norm(_))) => Some(op.name()),
        _ => None,
    };
    graph.ids().filter_map(name).collect()
}

#[test]
fn a_users_step_wins_over_a_primitive_and_takes_its_defaults() {
    assert_eq!(operations(&expanded(OWN_NORM, "Norm(eps: 2)", "Norm()", true)), ["cos"]);
}

#[test]
fn it_wins_in_the_users_libraries_but_not_in_ours() {
    assert_eq!(operations(&expanded(OWN_NORM, "", "Shared()", false)), ["cos", "sigmoid"]);
    assert_eq!(operations(&expanded(OWN_NORM, "", "Shared(), Norm(eps: 1)", true)), ["norm", "sigmoid", "cos"]);
}

#[test]
fn it_may_wrap_a_step_of_ours_that_calls_the_primitive() {
    let wrapper = r#"Step(name: "Norm", steps: [Shared()])"#;
    assert_eq!(operations(&expanded(wrapper, "", "Norm()", true)), ["norm", "sigmoid"]);
}

#[test]
fn defaults_for_it_do_not_reach_the_primitive() {
    let own = r#"Step(name: "Norm", params: {"center": Bool}, steps: [Map(is: "cos(x)")])"#;
    let graph = expanded(own, "Norm(center: true)", "Shared()", true);
    assert!(graph.ids().all(|id| !matches!(graph[id].op, Op::Row(RowOp::Reduce { .. }))));
}

#[test]
fn it_takes_on_nothing_of_a_primitive_that_steers_expansion() {
    let own = r#"Step(name: "Layers", steps: [Map(is: "cos(x)")])"#;
    let graph = expanded(own, "", "Layers()", true);
    let cos = graph.ids().find(|&id| graph[id].op == Op::Row(RowOp::Unary(Unary::Cos))).unwrap();
    assert_eq!((graph.step_of(cos).step.as_str(), graph.layer_of(cos)), ("Layers", None));
}

/// The first release let a program do this, and so every later one must.
#[test]
fn a_function_of_the_first_release_is_replaced_in_our_libraries_too() {
    let own = r#"Function(name: "sigmoid", params: ["v"], is: "tanh(v)")"#;
    assert_eq!(operations(&expanded(own, "", "Shared()", true)), ["norm", "tanh"]);
}

#[test]
fn a_default_that_it_keeps_from_the_primitive_is_explained() {
    let library = LIBRARY.replace("eps: 0.5", "");
    let text = format!(
        r#"Program(version: 1, use: ["shared.ron"], define: [{OWN_NORM}], defaults: [Norm(eps: 2)],
            steps: [Lookup(in: "token", out: "x", weight: "table", shape: "[8, 4]"), Shared(), Logits()],
            safetensors: (model_types: ["test"]))"#
    );
    let refused =
        compile_with(&text, &|_, _| Ok(File { name: "library.ron".into(), text: library.clone(), is_built_in: true }));
    says(&refused.unwrap_err().to_string(), &["`Norm` needs `eps`", "`defaults` go to your own step `Norm`"]);
}
