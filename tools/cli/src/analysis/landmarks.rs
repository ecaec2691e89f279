//! Names for the values of a graph that another run of the same model would have too.
//!
//! `hidden.<i>` and `logits` are those of `hipc logits`. A linear or a norm is named by its weight, with `.input` for what
//! it reads. An attention has `.queries`, `.keys` and `.values`, under the module that holds its query projection.

use hipc_ir::NodeId;
use hipc_ir::graph::{Graph, Op};
use hipc_ir::op::Binary;
use hipc_ir::primitive::RowOp;
use hipc_ir::primitive::rope::Rope;

pub const LOGITS: &str = "logits";

/// A node, under the name that another run would give to the same value.
#[derive(Clone, Debug)]
pub struct Landmark {
    pub name: String,
    pub node: NodeId,
}

/// Each layer's residual, and the logits.
pub fn layers(graph: &Graph) -> Vec<Landmark> {
    let mut found = Vec::new();
    for (layer, &node) in graph.hidden.iter().enumerate() {
        found.push(Landmark { name: format!("hidden.{layer}"), node });
    }
    found.push(Landmark { name: LOGITS.into(), node: graph.logits() });
    found
}

/// The name of the one tensor that a node is made of, if the node is a constant and has exactly one.
fn made_of(graph: &Graph, id: NodeId) -> Option<&str> {
    if !graph[id].constant {
        return None;
    }
    let mut tensors = Vec::new();
    for part in graph.recipe(id) {
        if let Op::Tensor(tensor) = graph[part].op {
            tensors.push(tensor);
        }
    }
    match tensors[..] {
        [only] => Some(graph.tensors[only].name.as_str()),
        _ => None,
    }
}

/// A linear or a norm, which a checkpoint knows by the name of its weight.
struct Module<'a> {
    name: &'a str,
    input: NodeId,
}

/// The module whose result a node is: the product of a linear, or a norm times its gain.
fn module(graph: &Graph, id: NodeId) -> Option<Module<'_>> {
    match (&graph[id].op, &graph[id].inputs[..]) {
        (Op::Linear(tensor), &[input]) => Some(Module { name: &graph.tensors[*tensor].name, input }),
        (Op::Row(RowOp::Binary(Binary::Mul)), &[normed, gain])
            if matches!(graph[normed].op, Op::Row(RowOp::Norm(_))) =>
        {
            let name = made_of(graph, gain)?;
            // A layer norm first takes away the mean. That is the module's own work, so its input is from before.
            let input = before_centring(graph, graph[normed].inputs[0]);
            Some(Module { name, input })
        }
        _ => None,
    }
}

/// `x` if the node is `x - mean(x)`, and otherwise the node itself.
fn before_centring(graph: &Graph, id: NodeId) -> NodeId {
    if graph[id].op != Op::Row(RowOp::Binary(Binary::Sub)) {
        return id;
    }
    let x = graph[id].inputs[0];
    let subtracted = graph[id].inputs[1];
    // A mean is a reduction of `x`, followed by a few nodes that scale it.
    let reduces_x = |node: NodeId| matches!(graph[node].op, Op::Row(RowOp::Reduce { .. })) && graph[node].inputs == [x];
    let chain = std::iter::successors(Some(subtracted), |&node| graph[node].inputs.first().copied());
    let is_mean = chain.take(4).any(reduces_x);
    if is_mean { x } else { id }
}

/// A node, and those before it along first inputs as far as a linear.
fn since_linear(graph: &Graph, id: NodeId) -> impl Iterator<Item = NodeId> {
    std::iter::successors(
        Some(id),
        |&id| {
            if graph[id].op.is_heavy() { None } else { graph[id].inputs.first().copied() }
        },
    )
}

/// The input and the output of the module that ends at a node. If the module has a bias, its output includes that.
fn around_module(graph: &Graph, id: NodeId) -> Option<[Landmark; 2]> {
    let Module { name, input } = module(graph, id)?;
    let bias = format!("{name}.bias");
    let adds_bias = |user: &NodeId| {
        let operand = graph[*user].inputs.get(1);
        operand.is_some_and(|&operand| made_of(graph, operand) == Some(bias.as_str()))
    };
    let output = graph.users(id).find(adds_bias).unwrap_or(id);
    Some([Landmark { name: format!("{name}.input"), node: input }, Landmark { name: name.into(), node: output }])
}

/// The queries, keys and values of an attention, if a linear with a name makes its queries.
fn attention_inputs(graph: &Graph, attend: NodeId) -> Option<[Landmark; 3]> {
    let queries = graph[attend].inputs[0];
    let cache_write = &graph[graph[attend].inputs[1]];
    let projection = since_linear(graph, queries).last()?;
    let (owner, _) = module(graph, projection)?.name.rsplit_once('.')?;
    let parts = [("queries", queries), ("keys", cache_write.inputs[0]), ("values", cache_write.inputs[1])];
    Some(parts.map(|(part, node)| Landmark { name: format!("{owner}.{part}"), node }))
}

/// Every landmark, in the order in which the program computes them. With `reordered`, those around a rotation of
/// adjacent pairs are left out: a GGUF file has the same numbers there in another order.
pub fn all(graph: &Graph, reordered: bool) -> Vec<Landmark> {
    let mut found = layers(graph);
    let live = graph.needed_by([graph.logits()]);
    let mut unordered = Vec::new();
    for id in graph.ids().filter(|id| live[id.0] && !graph[*id].constant) {
        if let Some(landmarks) = around_module(graph, id) {
            found.extend(landmarks);
        }
        match graph[id].op {
            Op::Attend(_) => {
                if let Some(landmarks) = attention_inputs(graph, id) {
                    found.extend(landmarks);
                }
            }
            Op::Row(RowOp::Rope(Rope { adjacent: true, .. })) if reordered => unordered.extend(since_linear(graph, id)),
            _ => {}
        }
    }
    found.retain(|landmark| !unordered.contains(&landmark.node));
    found.sort_by_key(|landmark| landmark.node);
    found
}
