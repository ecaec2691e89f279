//! How each primitive is computed in part: what a rank must then hold of its result, and what it needs of its inputs.

use super::cut::{Cut, Runs};
use super::tensors::TensorCut;
use crate::graph::{Graph, Node, Op};
use crate::id::NodeId;
use crate::limits;
use crate::op::index;
use crate::primitive::history::{History, Ring};
use crate::primitive::recurrence::Matrices;
use crate::primitive::{RowOp, attend, conv, recurrence};

/// What a node needs of one input: for each rank these elements in this order, or else all.
pub(super) type Wanted = Option<Cut>;

/// A node of which each rank computes some elements.
pub(super) struct Piece {
    /// Sorted, and as many for each rank.
    pub held: Cut,
    pub how: How,
    pub inputs: Vec<Wanted>,
}

/// What computes a [`Piece`] from what it wants of its inputs.
pub(super) enum How {
    Op(Op),
    /// Nothing: it is what it wants of this input.
    Taken(usize),
    /// Its `Linear`, by a part of the matrix.
    Product(TensorCut),
    /// An attention of these heads of queries.
    Attend(attend::Node, Cut),
}

/// Gives nothing if each rank would have to compute all. `demand` is sorted. For an attention, `kv_heads` has the heads that
/// each rank keeps of its cache.
pub(super) fn piece(graph: &Graph, id: NodeId, demand: &Cut, kv_heads: Option<&Cut>) -> Option<Piece> {
    let node = &graph[id];
    let rules = Rules { graph, node, demand };
    let piece = match &node.op {
        Op::Row(op) => rules.row(op),
        &Op::Linear(matrix) => Some(rules.product(&graph.tensors[matrix])),
        Op::Attend(attention) => rules.attention(attention, kv_heads?),
        &Op::Conv(conv::Node { ring }) => Some(rules.convolution(ring)),
        &Op::Recurrence(recurrence) => Some(rules.recurrence(recurrence)),
        Op::Token | Op::Position | Op::Literal(_) | Op::Tensor(_) | Op::Variable(_) => None,
        Op::Lookup(_) | Op::Ngram(_) | Op::Given(_) | Op::Carry(_) | Op::Carried(_) => None,
        Op::CacheWrite(_) | Op::ChooseKeys(_) | Op::Pool(_) | Op::Collective(_) => None,
    }?;
    (piece.held.count() < node.len).then_some(piece)
}

/// The heads of queries that these elements of an attention's result are of. Its log-sum-exps follow its values.
pub(super) fn heads_of(graph: &Graph, attention: &attend::Node, elements: &Cut) -> Cut {
    let width = graph.caches[attention.cache].read_width();
    let values = attention.heads * width;
    let by_values = elements.map(|runs| runs.within(0..values)).units(width);
    by_values.union(&elements.map(|runs| runs.within(values..values + attention.heads)))
}

/// The heads that each rank runs, if it needs `touched` and has the keys of `groups`, which each serve `size` heads. A kernel
/// gives all its keys equally many heads, so only a rank with a single key can leave some out.
fn heads_to_run(touched: &Cut, groups: &Cut, size: usize) -> Cut {
    let all = groups.elements(size);
    if groups.count() > 1 {
        return all;
    }
    let in_group = touched.map(|runs| runs.modulo(size)).evened(size);
    in_group.zip(&all, |own, group| own.shifted(group.nth(0)))
}

/// One node, with the elements that are asked of it.
struct Rules<'a> {
    graph: &'a Graph,
    node: &'a Node,
    demand: &'a Cut,
}

impl Rules<'_> {
    /// The units of the result that each rank computes.
    fn units(&self, width: usize) -> Cut {
        self.demand.units(width).evened(self.node.len / width)
    }

    fn input_len(&self, nth: usize) -> usize {
        self.graph[self.node.inputs[nth]].len
    }

    /// The same operation on some units. Each gives `width` elements, from so many of the first inputs. It takes the others whole.
    fn by_units(&self, width: usize, input_widths: &[usize]) -> Piece {
        let units = self.units(width);
        let mut inputs = Vec::from_iter(input_widths.iter().map(|&width| Some(units.elements(width))));
        inputs.resize(self.node.inputs.len(), None);
        Piece { held: units.elements(width), how: How::Op(self.node.op.clone()), inputs }
    }

    /// An operation that only moves the elements of its first input.
    fn moved(&self, source: impl Fn(usize) -> usize) -> Piece {
        let held = self.units(1);
        let sources = held.map(|runs| runs.indices().map(&source).map(|index| index..index + 1).collect());
        let mut inputs = vec![Some(sources)];
        inputs.resize(self.node.inputs.len(), None);
        Piece { held, how: How::Taken(0), inputs }
    }

    fn row(&self, op: &RowOp) -> Option<Piece> {
        Some(match *op {
            RowOp::Scalar(_) => return None,
            RowOp::Unary(_) | RowOp::Binary(_) | RowOp::Select => self.elementwise(),
            RowOp::View(ref view) => self.moved(|at| view.source(at)),
            RowOp::Concat { left, right } if left + right < self.node.len => {
                self.by_units(left + right, &[left, right])
            }
            RowOp::Concat { left, right } => self.end_to_end(left, right),
            RowOp::Gather { count, inner, picks } => {
                let ids = self.known(self.node.inputs[1])?;
                self.moved(|at| (at / inner / picks * count + index(ids[at / inner], count)) * inner + at % inner)
            }
            RowOp::Reduce { count, inner, .. } if inner < self.node.len => self.by_units(inner, &[count * inner]),
            RowOp::Reduce { fold, count, inner } => {
                let held = self.units(1);
                let op = Op::Row(RowOp::Reduce { fold, count, inner: held.count() });
                Piece { inputs: vec![Some(held.map(|runs| runs.in_each(count, inner)))], held, how: How::Op(op) }
            }
            RowOp::Norm(norm) => self.by_units(norm.width, &[norm.width]),
            RowOp::Rope(rope) => self.by_units(rope.width, &[rope.width]),
            RowOp::TopK(top_k) => self.by_units(top_k.count, &[top_k.width]),
        })
    }

    /// The values of a node that depends on no weight and no row.
    fn known(&self, id: NodeId) -> Option<Vec<f32>> {
        let graph = self.graph;
        let reads_weights = || graph.recipe(id).into_iter().any(|from| matches!(graph[from].op, Op::Tensor(_)));
        (graph[id].constant && !reads_weights()).then(|| graph.fold(id, &|_| Vec::new()))
    }

    /// A shorter operand repeats. It stays whole if it repeats in each rank's piece as well.
    fn elementwise(&self) -> Piece {
        let held = self.units(1);
        let wanted = |nth: usize| {
            let period = self.input_len(nth);
            let repeats = held.units(period).elements(period) == held;
            (!repeats).then(|| held.map(|runs| runs.modulo(period)))
        };
        let inputs = (0..self.node.inputs.len()).map(wanted).collect();
        Piece { held, how: How::Op(self.node.op.clone()), inputs }
    }

    fn end_to_end(&self, left: usize, right: usize) -> Piece {
        let first = self.demand.map(|runs| runs.within(0..left)).evened(left);
        let second = self.demand.map(|runs| runs.within(left..left + right)).evened(right);
        let held = first.then(&second.map(|runs| runs.shifted(left)));
        let how = match (first.count(), second.count()) {
            (_, 0) => How::Taken(0),
            (0, _) => How::Taken(1),
            (left, right) => How::Op(Op::Row(RowOp::Concat { left, right })),
        };
        Piece { held, how, inputs: vec![Some(first), Some(second)] }
    }

    /// Some blocks of a grouped matrix, or else the same rows of each expert.
    fn product(&self, matrix: &crate::graph::Tensor) -> Piece {
        let rows = matrix.expert_rows();
        if matrix.blocks.is_some() {
            let blocks = self.units(rows);
            let inputs = vec![Some(blocks.elements(matrix.columns())), None];
            return Piece { held: blocks.elements(rows), how: How::Product(TensorCut::Blocks(blocks)), inputs };
        }
        let own = self.demand.map(|runs| runs.modulo(rows).sorted()).evened(rows);
        let held = own.map(|runs| runs.in_each(self.node.len / rows, rows));
        Piece { held, how: How::Product(TensorCut::Rows(own)), inputs: vec![None; self.node.inputs.len()] }
    }

    fn attention(&self, attention: &attend::Node, kv_heads: &Cut) -> Option<Piece> {
        if attention.formula.as_ref().is_some_and(|formula| formula.0.len() + HEAD_TERMS > limits::SCORE_TERMS) {
            return None;
        }
        let cache = self.graph.caches[attention.cache];
        let touched = heads_of(self.graph, attention, self.demand);
        let heads = heads_to_run(&touched, kv_heads, attention.heads / cache.heads);
        let mut held = heads.elements(cache.read_width());
        if attention.gives_lse {
            held = held.then(&heads.map(|runs| runs.shifted(attention.heads * cache.read_width())));
        }

        let mut inputs = vec![None; self.node.inputs.len()];
        let places = attention.inputs(&Vec::from_iter(0..inputs.len()));
        inputs[places.queries] = Some(heads.elements(attention.key_width));
        let mut own = attend::Node { heads: heads.count(), ..attention.clone() };
        if let Some(only) = places.only
            && attention.lists > 1
        {
            inputs[only] = Some(kv_heads.elements(self.input_len(only) / attention.lists));
            own.lists = kv_heads.count();
        }
        Some(Piece { held, how: How::Attend(own, heads), inputs })
    }

    fn convolution(&self, ring: Ring) -> Piece {
        let held = self.units(1);
        let History { width, taps, .. } = ring.history;
        let inputs = vec![Some(held.clone()), Some(held.map(|runs| runs.in_each(taps, width)))];
        let ring = Ring { history: History { width: held.count(), ..ring.history }, ..ring };
        Piece { held, how: How::Op(Op::Conv(conv::Node { ring })), inputs }
    }

    fn recurrence(&self, node: recurrence::Node) -> Piece {
        let Matrices { heads: all_heads, key_heads, key_width, value_width, .. } = node.matrices;
        let size = all_heads / key_heads;
        let touched = self.demand.units(value_width);
        let keys = touched.units(size).evened(key_heads);
        let heads = heads_to_run(&touched, &keys, size);

        let by_head = |nth: usize| Some(heads.elements(self.input_len(nth) / all_heads));
        let mut inputs = Vec::from_iter((0..self.node.inputs.len()).map(by_head));
        let places = node.matrices.inputs(&Vec::from_iter(0..inputs.len()));
        inputs[places.queries] = Some(keys.elements(key_width));
        inputs[places.keys] = Some(keys.elements(key_width));
        let matrices = Matrices { heads: heads.count(), key_heads: keys.count(), ..node.matrices };
        let how = How::Op(Op::Recurrence(recurrence::Node { matrices, ..node }));
        Piece { held: heads.elements(value_width), how, inputs }
    }
}

/// The terms that a score's formula gains, to look up which of the model's heads a rank's head is.
pub(super) const HEAD_TERMS: usize = 3;

/// What a cache write needs of its keys and of its values, if each rank keeps these heads.
pub(super) fn written(graph: &Graph, id: NodeId, heads: &Cut, all_heads: usize) -> Vec<Wanted> {
    graph[id].inputs.iter().map(|&input| Some(heads.elements(graph[input].len / all_heads))).collect()
}

/// What a product by some columns needs of its input, which has a vector for all experts or for each.
pub(super) fn columns(graph: &Graph, id: NodeId, own: &Cut, all_columns: usize) -> Vec<Wanted> {
    let node = &graph[id];
    let vectors = graph[node.inputs[0]].len / all_columns;
    let mut inputs = vec![None; node.inputs.len()];
    inputs[0] = Some(own.map(|runs: &Runs| runs.in_each(vectors, all_columns)));
    inputs
}
