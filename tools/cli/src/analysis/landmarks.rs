//! Names for the values of a graph that another run of the same model would have too.
//!
//! `hidden.<i>` and `logits` are those of `hipc logits`. A linear, a norm or a convolution is named by its weight, with
//! `.input` for what it reads. An attention has `.queries`, `.keys` and `.values`, under the module that holds its query
//! projection, and a recurrence has `.beta`, `.log_decay` and `.state` too. A mixture is named by its scope, with `.input`,
//! `.chosen`, `.mix` and `.each`.

use hipc_ir::graph::{Graph, Mixture, Op};
use hipc_ir::op::Binary;
use hipc_ir::primitive::rope::Rope;
use hipc_ir::primitive::{RowOp, conv, linear};
use hipc_ir::{NodeId, SiteId};

pub const LOGITS: &str = "logits";

/// A node, under the name that another run would give to the same value.
#[derive(Clone, Debug)]
pub struct Landmark {
    pub name: String,
    pub node: NodeId,
    pub kind: Kind,
    /// The call that reads it, if it is named as that call's input.
    pub reader: Option<SiteId>,
}

/// What a landmark's rows hold, which decides how they are compared.
#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    /// A residual or the logits. Every right program has these in the same form.
    Outer,
    /// A value on the way to one of those.
    Inner,
    /// The ids of a mixture's chosen experts, in rising order.
    Chosen,
    /// A part for each expert that the landmark of this name has, in that order.
    ByExpert { chosen: String },
    /// One row, with a recurrence's matrices after the last token. Its inputs are the landmarks of this module.
    State { module: String },
}

impl Landmark {
    pub fn new(name: String, node: NodeId, kind: Kind) -> Self {
        Self { name, node, kind, reader: None }
    }

    fn input(name: String, node: NodeId, reader: SiteId) -> Self {
        Self { name, node, kind: Kind::Inner, reader: Some(reader) }
    }

    /// Its rows in a run over so many tokens.
    pub fn rows(&self, tokens: usize) -> usize {
        if matches!(self.kind, Kind::State { .. }) { 1 } else { tokens }
    }

    /// The elements of one row.
    pub fn width(&self, graph: &Graph) -> usize {
        match (&self.kind, &graph[self.node].op) {
            (Kind::State { .. }, Op::Recurrence(rule)) => {
                rule.matrices.heads * rule.matrices.key_width * rule.matrices.value_width
            }
            _ => graph[self.node].len,
        }
    }
}

/// Each layer's residual, and the logits.
pub fn layers(graph: &Graph) -> Vec<Landmark> {
    let mut found = Vec::new();
    for (layer, &node) in graph.hidden.iter().enumerate() {
        found.push(Landmark::new(format!("hidden.{layer}"), node, Kind::Outer));
    }
    found.push(Landmark::new(LOGITS.into(), graph.logits(), Kind::Outer));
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

/// A linear, a norm or a convolution, which a checkpoint knows by the name of its weight.
struct Module<'a> {
    name: &'a str,
    input: NodeId,
}

/// The module whose result a node is: the product of a linear, a convolution, or a norm times its gain.
fn module(graph: &Graph, id: NodeId) -> Option<Module<'_>> {
    match (&graph[id].op, &graph[id].inputs[..]) {
        (Op::Linear(tensor), &[input, ..]) => Some(Module { name: &graph.tensors[*tensor].name, input }),
        (Op::Conv(_), inputs) => {
            let conv::Inputs { input, weights } = conv::Inputs::of(inputs);
            Some(Module { name: made_of(graph, weights)?, input })
        }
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

/// All experts' values, if the node is those of the chosen ones, and otherwise the node itself.
fn before_choice(graph: &Graph, id: NodeId) -> NodeId {
    if matches!(graph[id].op, Op::Row(RowOp::Gather { .. })) { graph[id].inputs[0] } else { id }
}

/// The input and the output of the module that ends at a node. If the module has a bias, its output includes that.
fn around_module(graph: &Graph, id: NodeId) -> Option<[Landmark; 2]> {
    let Module { name, input } = module(graph, id)?;
    let bias = format!("{name}.bias");
    let adds_bias = |user: &NodeId| {
        let operand = graph[*user].inputs.get(1);
        operand.is_some_and(|&operand| made_of(graph, before_choice(graph, operand)) == Some(bias.as_str()))
    };
    let output = graph.users(id).find(adds_bias).unwrap_or(id);
    Some([
        Landmark::input(format!("{name}.input"), input, graph[id].site),
        Landmark::new(name.into(), output, Kind::Inner),
    ])
}

/// The module that holds the linear from which a node comes.
fn owner(graph: &Graph, id: NodeId) -> Option<&str> {
    let projection = since_linear(graph, id).last()?;
    Some(module(graph, projection)?.name.rsplit_once('.')?.0)
}

/// The queries, keys and values of an attention, if a linear with a name makes its queries.
fn attention_inputs(graph: &Graph, attend: NodeId) -> Option<[Landmark; 3]> {
    let queries = graph[attend].inputs[0];
    let cache_write = &graph[graph[attend].inputs[1]];
    let owner = owner(graph, queries)?;
    // A latent cache has other keys and queries than the textbook's attention, and no values.
    let &[keys, values] = &cache_write.inputs[..] else { return None };
    Some([
        Landmark::input(format!("{owner}.queries"), queries, graph[attend].site),
        Landmark::input(format!("{owner}.keys"), keys, cache_write.site),
        Landmark::input(format!("{owner}.values"), values, cache_write.site),
    ])
}

/// The names of a delta rule's inputs, under its module.
pub fn delta_inputs(module: &str) -> [String; 5] {
    ["queries", "keys", "values", "log_decay", "beta"].map(|part| format!("{module}.{part}"))
}

/// The inputs and the state of a delta rule, if a linear with a name makes one of its inputs.
fn around_delta_rule(graph: &Graph, rule: NodeId) -> Option<Vec<Landmark>> {
    let inputs = &graph[rule].inputs;
    let module = inputs.iter().find_map(|&input| owner(graph, input))?;
    let named = delta_inputs(module).into_iter().zip(inputs);
    let mut found = Vec::from_iter(named.map(|(name, &node)| Landmark::input(name, node, graph[rule].site)));
    found.push(Landmark::new(format!("{module}.state"), rule, Kind::State { module: module.into() }));
    Some(found)
}

/// A mixture's own values, and those around its experts' linears.
fn around_mixture(graph: &Graph, mixture: &Mixture) -> Vec<Landmark> {
    let name = |part: &str| format!("{}.{part}", mixture.scope);
    let call = graph[mixture.result].site;
    let by_expert = |landmark: Landmark| {
        let has_parts = graph[landmark.node].len.is_multiple_of(graph[mixture.ids].len);
        has_parts.then(|| Landmark { kind: Kind::ByExpert { chosen: name("chosen") }, ..landmark })
    };
    let mut found = vec![
        Landmark::input(name("input"), mixture.input, call),
        Landmark::new(name("chosen"), mixture.ids, Kind::Chosen),
        Landmark::new(mixture.scope.clone(), mixture.result, Kind::Inner),
    ];
    found.extend(by_expert(Landmark::input(name("mix"), mixture.mix, call)));
    let linears = Vec::from_iter(graph.users(mixture.ids).filter(|&id| is_expert_linear(graph, id)));
    for &id in &linears {
        let Some([input, output]) = around_module(graph, id) else { continue };
        found.extend(by_expert(output));
        // Any other input is one vector for all experts.
        let leading_to_it = graph.needed_by([input.node]);
        if linears.iter().any(|earlier| leading_to_it[earlier.0]) {
            found.extend(by_expert(input));
        }
    }
    found.extend(by_expert(Landmark::new(name("each"), mixture.each, Kind::Inner)));
    found
}

fn is_expert_linear(graph: &Graph, id: NodeId) -> bool {
    matches!(graph[id].op, Op::Linear(_)) && linear::Inputs::of(&graph[id].inputs).ids.is_some()
}

/// Every landmark, in the order in which the program computes them. Of two with one name, the first is kept. With
/// `reordered`, those around a rotation of adjacent pairs are left out: a GGUF file has the same numbers there in another
/// order.
pub fn all(graph: &Graph, reordered: bool) -> Vec<Landmark> {
    let mut found = layers(graph);
    let live = graph.needed_by([graph.logits()]);
    let mut unordered = Vec::new();
    let is_outside_experts = |id: NodeId| !graph.sites[graph[id].site].in_experts;
    for id in graph.ids().filter(|&id| live[id.0] && !graph[id].constant && is_outside_experts(id)) {
        found.extend(around_module(graph, id).into_iter().flatten());
        match graph[id].op {
            Op::Attend(_) => found.extend(attention_inputs(graph, id).into_iter().flatten()),
            Op::Recurrence(rule) if rule.matrices.corrects => {
                found.extend(around_delta_rule(graph, id).into_iter().flatten())
            }
            Op::Row(RowOp::Rope(Rope { adjacent: true, .. })) if reordered => unordered.extend(since_linear(graph, id)),
            _ => {}
        }
    }
    for mixture in graph.mixtures.iter().filter(|mixture| live[mixture.result.0]) {
        found.extend(around_mixture(graph, mixture));
    }
    found.retain(|landmark| !unordered.contains(&landmark.node));
    found.sort_by_key(|landmark| landmark.node);
    let mut names = std::collections::HashSet::new();
    found.retain(|landmark| names.insert(landmark.name.clone()));
    found
}
