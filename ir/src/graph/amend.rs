//! A pass that changes how a graph uses some of its tensors, whatever program it came from. Adapters are such changes, and so
//! is a matrix whose columns a quantizer has sorted.

use std::collections::HashMap;

use petgraph::graph::DiGraph;

use super::{Graph, Node, Op, Tensor};
use crate::id::{NodeId, SiteId, TensorId};
use crate::op::{Binary, Real};
use crate::primitive::RowOp;
use crate::primitive::linear::Inputs;

/// What changes about one use of a tensor: a `Linear`, a `Lookup`, or reading it whole.
#[derive(Clone, Debug, Default)]
pub struct Amendment {
    /// A tensor of the same shape that stands in its place.
    pub replacement: Option<TensorId>,
    /// For each column of the matrix, or of each expert's, the element of the input that it takes.
    pub input_order: Option<TensorId>,
    pub additions: Vec<LowRank>,
}

/// A term `scale * up(down(x))` that is added to a result. `down` is used as the amended tensor is.
#[derive(Clone, Copy, Debug)]
pub struct LowRank {
    pub down: TensorId,
    pub up: TensorId,
    pub scale: f32,
    /// A factor for each element of the result, once the term is in it.
    pub gains: Option<TensorId>,
}

impl Graph {
    /// The graph with the `added` tensors after its own, and with each node amended whose operation is a key.
    pub fn amended(&self, added: Vec<Tensor>, amendments: &HashMap<Op, Amendment>) -> Graph {
        let mut graph = Graph { nodes: DiGraph::new(), known: HashMap::new(), ..self.clone() };
        graph.tensors.extend(added);
        graph.head_input = self.head_input();
        // For each old node: the new one that gives its value, and the first that was made for it.
        let mut results = Vec::<NodeId>::new();
        let mut starts = Vec::new();
        for id in self.ids() {
            let inputs = self[id].inputs.iter().map(|input| results[input.0]).collect();
            let node = Node { inputs, ..self[id].clone() };
            let is_shared = self.known.get(&(node.op.clone(), self[id].inputs.clone())) == Some(&id);
            starts.push(graph.node_count());
            results.push(match amendments.get(&node.op) {
                Some(amendment) => Builder { graph: &mut graph, site: node.site }.amend(node, amendment),
                None if is_shared => graph.add(node.op, node.inputs, node.len, node.site),
                None => graph.add_apart(node.op, node.inputs, node.len, node.site),
            });
        }
        starts.push(graph.node_count());
        graph.renumber(&results, &starts);
        graph
    }

    /// Makes all that names a node name the one that now gives its value.
    fn renumber(&mut self, results: &[NodeId], starts: &[usize]) {
        let mut named = Vec::from_iter(self.hidden.iter_mut().chain(&mut self.logits).chain(&mut self.embedding));
        named.extend(self.untapped.iter_mut().flatten().chain(&mut self.head_input));
        named.extend(self.sites.iter_mut().filter_map(|site| site.gives.as_mut()));
        for mixture in &mut self.mixtures {
            named.extend([
                &mut mixture.input,
                &mut mixture.ids,
                &mut mixture.mix,
                &mut mixture.each,
                &mut mixture.result,
            ]);
        }
        if let Some(drafter) = &mut self.drafter {
            drafter.nodes = starts[drafter.nodes.start]..starts[drafter.nodes.end];
            drafter.first_in_forward = starts[drafter.first_in_forward];
            named.push(&mut drafter.scores.logits);
            named.extend(drafter.scores.ids.iter_mut().chain(&mut drafter.logits_apart));
        }
        for id in named {
            *id = results[id.0];
        }
    }
}

/// Adds the nodes that stand for one old node.
struct Builder<'a> {
    graph: &'a mut Graph,
    site: SiteId,
}

impl Builder<'_> {
    fn add(&mut self, op: Op, inputs: Vec<NodeId>, len: usize) -> NodeId {
        self.graph.add(op, inputs, len, self.site)
    }

    /// The second operand repeats, if it is shorter.
    fn binary(&mut self, op: Binary, a: NodeId, b: NodeId) -> NodeId {
        self.add(Op::Row(RowOp::Binary(op)), vec![a, b], self.graph[a].len)
    }

    fn whole(&mut self, tensor: TensorId) -> NodeId {
        self.add(Op::Tensor(tensor), Vec::new(), self.graph.tensors[tensor].shape.iter().product())
    }

    fn amend(&mut self, node: Node, amendment: &Amendment) -> NodeId {
        let (Op::Linear(tensor) | Op::Lookup(tensor) | Op::Tensor(tensor)) = node.op else {
            unreachable!("only the use of a tensor is amended")
        };
        let with = |tensor| match node.op {
            Op::Linear(_) => Op::Linear(tensor),
            Op::Lookup(_) => Op::Lookup(tensor),
            _ => Op::Tensor(tensor),
        };
        // An adapter's matrices have their columns in the program's order, whatever an earlier pass has done for this one.
        let mut unsorted = node.inputs.clone();
        if self.graph.sorted.contains(&tensor) {
            unsorted[0] = self.graph[unsorted[0]].inputs[0];
        }
        let mut inputs = if amendment.replacement.is_some() { unsorted.clone() } else { node.inputs.clone() };
        if let Some(order) = amendment.input_order {
            inputs[0] = self.sorted(Inputs::of(&inputs), order);
            self.graph.sorted.insert(tensor);
        }
        let mut result = self.add(with(amendment.replacement.unwrap_or(tensor)), inputs, node.len);
        for addition in &amendment.additions {
            let term = self.term(*addition, with(addition.down), &unsorted, node.len);
            result = self.binary(Binary::Add, result, term);
            if let Some(gains) = addition.gains {
                let gains = self.whole(gains);
                result = self.binary(Binary::Mul, result, gains);
            }
        }
        result
    }

    /// The input's elements in the order that the matrix, or each chosen expert, takes them.
    fn sorted(&mut self, inputs: Inputs<NodeId>, order: TensorId) -> NodeId {
        let experts = self.graph.tensors[order].experts();
        let columns = self.graph.tensors[order].columns();
        let mut places = self.whole(order);
        if let Some(ids) = inputs.ids {
            let chosen = self.graph[ids].len;
            let of_chosen = RowOp::Gather { count: experts, inner: columns, picks: chosen };
            places = self.add(Op::Row(of_chosen), vec![places, ids], chosen * columns);
        }
        let len = self.graph[places].len;
        let vectors = self.graph[inputs.input].len / columns;
        let gather = RowOp::Gather { count: columns, inner: 1, picks: len / vectors };
        self.add(Op::Row(gather), vec![inputs.input, places], len)
    }

    /// `first` is the operation on `down`, which takes the amended node's `inputs`.
    fn term(&mut self, addition: LowRank, first: Op, inputs: &[NodeId], len: usize) -> NodeId {
        let up = &self.graph.tensors[addition.up];
        let products = len / up.expert_rows();
        let narrow = self.add(first, inputs.to_vec(), products * up.columns());
        let inputs = [narrow].into_iter().chain(Inputs::of(inputs).ids).collect();
        let term = self.add(Op::Linear(addition.up), inputs, len);
        if addition.scale == 1.0 {
            return term;
        }
        // Here the scale joins the kernel that adds the term. Between the two products it would be a launch of its own.
        let scale = self.add(Op::Row(RowOp::Scalar(Real::new(addition.scale))), Vec::new(), 1);
        self.binary(Binary::Mul, term, scale)
    }
}
