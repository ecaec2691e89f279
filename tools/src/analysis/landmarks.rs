//! Names for the values of a graph that another run of the same model would have too.
//!
//! `hidden.<i>` and `logits` are those of `hipc logits`. A linear or a norm is named by its weight, with `.input` for what
//! it reads. An attention has `.queries`, `.keys` and `.values`, under the module that holds its query projection.

use hipc_ir::NodeId;
use hipc_ir::graph::{Graph, Op};
use hipc_ir::op::{Binary, RowOp};

pub const LOGITS: &str = "logits";

#[derive(Clone, Debug)]
pub struct Landmark {
    pub name: String,
    pub node: NodeId,
}

/// Each layer's residual, and the logits.
pub fn layers(graph: &Graph) -> Vec<Landmark> {
    let hidden =
        graph.hidden.iter().enumerate().map(|(layer, &node)| Landmark { name: format!("hidden.{layer}"), node });
    hidden.chain([Landmark { name: LOGITS.into(), node: graph.logits() }]).collect()
}

/// The one tensor that a constant is made of.
fn made_of(graph: &Graph, id: NodeId) -> Option<&str> {
    let mut tensors = graph[id]
        .constant
        .then(|| graph.recipe(id))?
        .into_iter()
        .filter_map(|id| if let Op::Tensor(tensor) = graph[id].op { Some(tensor) } else { None });
    tensors.next().filter(|_| tensors.next().is_none()).map(|tensor| graph.tensors[tensor].name.as_str())
}

/// The module that a node is the product or the gain of, and that module's input.
fn module(graph: &Graph, id: NodeId) -> Option<(&str, NodeId)> {
    match (&graph[id].op, &graph[id].inputs[..]) {
        (Op::Linear(tensor), &[input]) => Some((&graph.tensors[*tensor].name, input)),
        (Op::Row(RowOp::Binary(Binary::Mul)), &[normed, gain])
            if matches!(graph[normed].op, Op::Row(RowOp::Norm { .. })) =>
        {
            let input = graph[normed].inputs[0];
            // A layer norm first takes away the mean, which is its own work.
            let mean_of = |x: NodeId, mean: NodeId| {
                std::iter::successors(Some(mean), |&id| graph[id].inputs.first().copied())
                    .take(4)
                    .any(|id| matches!(graph[id].op, Op::Row(RowOp::Reduce { .. })) && graph[id].inputs == [x])
            };
            let centred = graph[input].op == Op::Row(RowOp::Binary(Binary::Sub))
                && mean_of(graph[input].inputs[0], graph[input].inputs[1]);
            Some((made_of(graph, gain)?, if centred { graph[input].inputs[0] } else { input }))
        }
        _ => None,
    }
}

/// A node, and those before it along first inputs as far as a linear.
fn since_linear(graph: &Graph, id: NodeId) -> impl Iterator<Item = NodeId> {
    std::iter::successors(Some(id), |&id| graph[id].inputs.first().copied().filter(|_| !graph[id].op.is_heavy()))
}

/// Every landmark, in the order in which the program computes them. With `reordered`, those around a rotation of
/// adjacent pairs are left out: a GGUF file has the same numbers there in another order.
pub fn all(graph: &Graph, reordered: bool) -> Vec<Landmark> {
    let mut found = layers(graph);
    let live = graph.needed_by([graph.logits()]);
    let mut unordered = Vec::new();
    for id in graph.ids().filter(|id| live[id.0] && !graph[*id].constant) {
        if let Some((name, input)) = module(graph, id) {
            let biased = graph.users(id).find(|&user| {
                graph[user].inputs.get(1).and_then(|&bias| made_of(graph, bias)) == Some(&format!("{name}.bias"))
            });
            found.extend([
                Landmark { name: format!("{name}.input"), node: input },
                Landmark { name: name.into(), node: biased.unwrap_or(id) },
            ]);
        }
        match graph[id].op {
            Op::Attend { .. } => {
                let queries = graph[id].inputs[0];
                let written = &graph[graph[id].inputs[1]].inputs;
                let owner =
                    since_linear(graph, queries).last().and_then(|linear| module(graph, linear)?.0.rsplit_once('.'));
                let parts = [("queries", queries), ("keys", written[0]), ("values", written[1])];
                found.extend(owner.into_iter().flat_map(|(owner, _)| {
                    parts.map(|(part, node)| Landmark { name: format!("{owner}.{part}"), node })
                }));
            }
            Op::Row(RowOp::Rope { adjacent: true, .. }) if reordered => unordered.extend(since_linear(graph, id)),
            _ => {}
        }
    }
    found.retain(|landmark| !unordered.contains(&landmark.node));
    found.sort_by_key(|landmark| landmark.node);
    found
}
