//! Carries out a plan: writes the one graph that all ranks run.

use std::collections::HashMap;

use petgraph::graph::DiGraph;

use super::Sharding;
use super::cut::{Cut, Runs, Shares};
use super::nodes::Nodes;
use super::origin::{Origin, Spread};
use super::pieces::{How, Piece, Wanted};
use super::plan::{Form, Plan};
use super::tensors::{Source, TensorCut};
use crate::contract::{Reordered, Tensor};
use crate::graph::{Graph, Op};
use crate::id::{NodeId, SiteId, TensorId};
use crate::op::{Axis, Binary, View};
use crate::primitive::collective::{self, Kind};
use crate::primitive::{RowOp, attend};

/// Stands for no bound on a token's id.
const FAR: f32 = 1e30;

/// The ranks' graph, as it is written.
pub(super) struct Builder<'a> {
    whole: &'a Graph,
    plan: &'a Plan,
    ranks: usize,
    sums_in_order: bool,
    pub graph: Graph,
    /// For each tensor of the graph.
    pub sources: Vec<Source>,
    pub origins: HashMap<NodeId, Origin>,
    /// For each live node of the model so far, the one that computes a rank's part.
    parts: HashMap<NodeId, NodeId>,
    /// The tensor that holds each part of each of the model's.
    tensors: HashMap<(TensorId, TensorCut), TensorId>,
    /// For each of the model's tensors, whether some part has taken its id.
    is_taken: Vec<bool>,
    rank: TensorId,
}

impl<'a> Builder<'a> {
    pub fn new(whole: &'a Graph, plan: &'a Plan, Sharding { ranks, exact }: Sharding) -> Self {
        let mut graph = Graph { nodes: DiGraph::new(), known: HashMap::new(), ..whole.clone() };
        graph.ranks = Some(ranks);
        graph.token_limit = Some(whole.token_limit());
        for (cache, heads) in graph.caches.iter_mut().zip(&plan.kv_heads) {
            cache.heads = heads.count();
        }
        let as_it_is = |tensor| Source::Part { tensor: TensorId(tensor), cut: TensorCut::Whole };
        let mut sources = Vec::from_iter((0..whole.tensors.len()).map(as_it_is));
        let rank = TensorId(sources.len());
        sources.push(Source::Rank);
        graph.tensors.push(Tensor {
            name: "rank".into(),
            shape: vec![1],
            stacked: false,
            blocks: None,
            integers: false,
            in_gguf: Ok(Reordered::default()),
            site: SiteId(0),
            because: String::new(),
        });
        Self {
            whole,
            plan,
            ranks,
            // Two terms have one sum in any order.
            sums_in_order: exact && ranks > 2,
            graph,
            sources,
            origins: HashMap::new(),
            parts: HashMap::new(),
            tensors: HashMap::new(),
            is_taken: vec![false; whole.tensors.len()],
            rank,
        }
    }

    pub fn build(&mut self) {
        let whole = self.whole;
        // For each node of the model, the first that was made for it.
        let mut starts = Vec::new();
        for id in whole.ids() {
            starts.push(self.graph.node_count());
            let part = match &self.plan.forms[id.0] {
                Form::Dead => continue,
                Form::Whole => self.repeated(id),
                Form::Piece(piece) => self.piece(id, piece),
                Form::Columns(shares) => self.by_columns(id, shares),
                Form::Rows(shares) => self.by_rows(id, shares),
            };
            self.parts.insert(id, part);
            self.trace_part(id, part);
        }
        starts.push(self.graph.node_count());
        self.name_outputs(&starts);
    }

    /// Only tapes are made of this graph, so it names no node that they do not need.
    fn name_outputs(&mut self, starts: &[usize]) {
        let whole = self.whole;
        self.graph.logits = Some(self.all_of(whole.logits()));
        self.graph.hidden = whole.hidden.iter().map(|&tap| self.all_of(tap)).collect();
        self.graph.drafter = whole.drafter.clone().map(|mut drafter| {
            drafter.nodes = starts[drafter.nodes.start]..starts[drafter.nodes.end];
            drafter.first_in_forward = starts[drafter.first_in_forward];
            drafter.scores.logits = self.all_of(drafter.scores.logits);
            drafter.scores.ids = drafter.scores.ids.map(|ids| self.all_of(ids));
            drafter.logits_apart = drafter.logits_apart.map(|logits| self.all_of(logits));
            drafter
        });
        self.graph.untapped = None;
        self.graph.embedding = None;
        self.graph.head_input = None;
        self.graph.mixtures.clear();
        self.graph.sites.iter_mut().for_each(|site| site.gives = None);
    }

    fn at(&mut self, id: NodeId) -> Nodes<'_> {
        Nodes { graph: &mut self.graph, site: self.whole[id].site, rank: self.rank }
    }

    /// Adds the node that does the work of one of the model's. It stays apart from its equals if that one did.
    fn add(&mut self, id: NodeId, op: Op, inputs: Vec<NodeId>, len: usize) -> NodeId {
        let node = &self.whole[id];
        if self.whole.known.get(&(node.op.clone(), node.inputs.clone())) == Some(&id) {
            self.graph.add(op, inputs, len, node.site)
        } else {
            self.graph.add_apart(op, inputs, len, node.site)
        }
    }

    /// The first part of a tensor keeps its id, and any other part of it is a further tensor.
    fn tensor(&mut self, tensor: TensorId, cut: TensorCut) -> TensorId {
        if let Some(&known) = self.tensors.get(&(tensor, cut.clone())) {
            return known;
        }
        let whole = &self.whole.tensors[tensor];
        let part = Tensor { shape: cut.shape(whole), ..whole.clone() };
        let source = Source::Part { tensor, cut: cut.clone() };
        let own = if std::mem::replace(&mut self.is_taken[tensor.0], true) {
            self.graph.tensors.push(part);
            self.sources.push(source);
            TensorId(self.sources.len() - 1)
        } else {
            self.graph.tensors[tensor.0] = part;
            self.sources[tensor.0] = source;
            tensor
        };
        *self.tensors.entry((tensor, cut)).or_insert(own)
    }

    fn trace(&mut self, own: NodeId, node: NodeId, len: usize, spread: Spread) {
        let is_complete = match &spread {
            Spread::Repeated | Spread::Terms => true,
            Spread::Elements(cut) | Spread::Counted(cut) => cut.covers(len),
        };
        if is_complete {
            self.origins.entry(own).or_insert(Origin { node, len, spread });
        }
    }

    fn trace_part(&mut self, id: NodeId, part: NodeId) {
        let node = &self.whole[id];
        if let Op::CacheWrite(cache) = node.op {
            let heads = &self.plan.kv_heads[cache.0];
            let cache = self.whole.caches[cache];
            let keys = cache.heads * cache.key_width;
            let values = heads.elements(cache.value_width).map(|runs| runs.shifted(keys));
            let both = heads.elements(cache.key_width).then(&values);
            return self.trace(part, id, keys + cache.heads * cache.value_width, Spread::Elements(both));
        }
        let spread = match &self.plan.forms[id.0] {
            Form::Piece(piece) => Spread::Elements(piece.held.clone()),
            _ if self.plan.sums.is_in_terms(id) => Spread::Terms,
            _ => Spread::Repeated,
        };
        self.trace(part, id, node.len, spread);
    }

    fn collective(&mut self, id: NodeId, kind: Kind) -> NodeId {
        let part = self.parts[&id];
        let node = collective::Node { kind, ranks: self.ranks };
        self.graph.add(Op::Collective(node), vec![part], node.result_len(self.graph[part].len), self.whole[id].site)
    }

    /// An `all_reduce` adds in an order that may depend on the rows of a batch. Where no bit may, each rank adds for itself.
    fn sum(&mut self, id: NodeId) -> NodeId {
        if !self.sums_in_order {
            return self.collective(id, Kind::AllReduce);
        }
        let len = self.whole[id].len;
        let terms = self.collective(id, Kind::AllGather);
        let sum = RowOp::Reduce { fold: Binary::Add, count: self.ranks, inner: len };
        self.at(id).row(sum, &[terms], len)
    }

    /// The whole value of a node, on every rank.
    fn all_of(&mut self, id: NodeId) -> NodeId {
        let len = self.whole[id].len;
        let all = match &self.plan.forms[id.0] {
            Form::Piece(Piece { held, .. }) => {
                let gathered = self.collective(id, Kind::AllGather);
                let mut places = vec![0; len];
                for (place, index) in held.0.iter().flat_map(Runs::indices).enumerate() {
                    places[index] = place;
                }
                let places = Runs::from_iter(places.into_iter().map(|place| place..place + 1));
                let places = Cut(vec![places; self.ranks]);
                self.at(id).select(gathered, &places)
            }
            _ if self.plan.sums.is_in_terms(id) => self.sum(id),
            _ => return self.parts[&id],
        };
        self.trace(all, id, len, Spread::Repeated);
        all
    }

    /// What each rank wants of a node.
    fn some_of(&mut self, id: NodeId, wanted: &Wanted) -> NodeId {
        let Some(wanted) = wanted else { return self.all_of(id) };
        let (source, places) = match &self.plan.forms[id.0] {
            Form::Piece(piece) => (self.parts[&id], wanted.zip(&piece.held, Runs::places_in)),
            _ => (self.all_of(id), wanted.clone()),
        };
        let selected = self.at(id).select(source, &places);
        self.trace(selected, id, self.whole[id].len, Spread::Elements(wanted.clone()));
        selected
    }

    fn input(&mut self, id: NodeId, nth: usize) -> NodeId {
        self.some_of(self.whole[id].inputs[nth], &self.plan.wants[id.0][nth])
    }

    fn inputs(&mut self, id: NodeId) -> Vec<NodeId> {
        (0..self.whole[id].inputs.len()).map(|nth| self.input(id, nth)).collect()
    }

    /// A node with its whole length, which may work on terms.
    fn repeated(&mut self, id: NodeId) -> NodeId {
        let node = &self.whole[id];
        let sums = &self.plan.sums;
        let is_view = matches!(node.op, Op::Row(RowOp::View(_)));
        // What a small view wants of its input is its own value.
        if is_view && !sums.is_in_terms(id) && self.plan.wants[id.0][0].is_some() {
            return self.input(id, 0);
        }
        let adds_terms = sums.is_in_terms(id) && matches!(node.op, Op::Row(RowOp::Binary(Binary::Add | Binary::Sub)));
        let mut inputs = Vec::new();
        for (nth, &input) in node.inputs.iter().enumerate() {
            inputs.push(if sums.takes(id, input) {
                self.parts[&input]
            } else if adds_terms {
                self.as_terms(input)
            } else {
                self.input(id, nth)
            });
        }
        let op = match node.op {
            Op::Tensor(tensor) => Op::Tensor(self.tensor(tensor, TensorCut::Whole)),
            Op::Linear(matrix) => Op::Linear(self.tensor(matrix, TensorCut::Whole)),
            Op::Lookup(table) => Op::Lookup(self.tensor(table, TensorCut::Whole)),
            _ => node.op.clone(),
        };
        self.add(id, op, inputs, node.len)
    }

    /// A value that all ranks have, as the first rank's term.
    fn as_terms(&mut self, id: NodeId) -> NodeId {
        let value = self.all_of(id);
        let is_first = Vec::from_iter((0..self.ranks).map(|rank| vec![f32::from(rank == 0)]));
        let is_first = self.at(id).by_rank(is_first);
        self.at(id).zeroed_unless(is_first, value)
    }

    fn piece(&mut self, id: NodeId, piece: &Piece) -> NodeId {
        let len = piece.held.count();
        match (&piece.how, &self.whole[id].op) {
            (&How::Taken(nth), _) => self.input(id, nth),
            (How::Op(op), _) => {
                match op {
                    Op::Conv(conv) => self.graph.states[conv.ring.state.0] = conv.ring.history.state(),
                    Op::Recurrence(node) => self.graph.states[node.state.0] = node.matrices.state(),
                    _ => {}
                }
                let inputs = self.inputs(id);
                self.add(id, op.clone(), inputs, len)
            }
            (How::Product(cut), &Op::Linear(matrix)) => {
                let mut inputs = self.inputs(id);
                if let TensorCut::Blocks(blocks) = cut {
                    inputs[1] = self.at(id).literal((0..blocks.count()).map(|block| block as f32));
                }
                let op = Op::Linear(self.tensor(matrix, cut.clone()));
                self.add(id, op, inputs, len)
            }
            (How::Product(_), _) => unreachable!("only a `Linear` is a product"),
            (How::Attend(attention, heads), _) => self.attention(id, attention.clone(), heads, len),
        }
    }

    /// A formula knows a head by its number in the model, so a rank's numbers join the formula's constants.
    fn attention(&mut self, id: NodeId, mut attention: attend::Node, heads: &Cut, len: usize) -> NodeId {
        let inputs = self.inputs(id);
        let attend::Inputs { queries, write, only, mut constants, row } = attention.inputs(&inputs);
        let known = constants.map_or(0, |constants| self.graph[constants].len);
        if let Some(renumbered) = attention.formula.as_ref().and_then(|formula| formula.with_heads_at(known)) {
            let mut nodes = self.at(id);
            let numbers = nodes.indices(heads);
            let joined = RowOp::Concat { left: known, right: heads.count() };
            let both = constants.map(|constants| nodes.row(joined, &[constants, numbers], known + heads.count()));
            constants = both.or(Some(numbers));
            attention.formula = Some(renumbered);
        }
        let inputs = [queries, write].into_iter().chain(only).chain(constants).chain(row).collect();
        self.add(id, Op::Attend(attention), inputs, len)
    }

    /// A rank's input is zero in the columns that another rank answers for.
    fn by_columns(&mut self, id: NodeId, shares: &Shares) -> NodeId {
        let node = &self.whole[id];
        let Op::Linear(matrix) = node.op else { unreachable!("only a `Linear` is cut by columns") };
        let mut inputs = self.inputs(id);
        if let (true, Some(wanted)) = (shares.overlap(), &self.plan.wants[id.0][0]) {
            let ranges = shares.held.iter().zip(&shares.counted);
            let masks = ranges.map(|(held, counted)| held.clone().map(|at| f32::from(counted.contains(&at))).collect());
            let mask = self.at(id).by_rank(masks.collect());
            inputs[0] = self.at(id).zeroed_unless(mask, inputs[0]);
            let source = node.inputs[0];
            self.trace(inputs[0], source, self.whole[source].len, Spread::Counted(wanted.clone()));
        }
        let op = Op::Linear(self.tensor(matrix, TensorCut::Columns(shares.held.clone())));
        self.add(id, op, inputs, node.len)
    }

    /// An id outside the table stands for its nearest row, so the first and the last rank answer for those too.
    fn by_rows(&mut self, id: NodeId, shares: &Shares) -> NodeId {
        let node = &self.whole[id];
        let Op::Lookup(table) = node.op else { unreachable!("only a `Lookup` is cut by its table's rows") };
        let columns = self.whole.tensors[table].columns();
        let ids = self.input(id, 0);
        let mut bounds = Vec::from_iter(shares.counted.iter().map(|counted| vec![counted.start as f32]));
        bounds[0] = vec![-FAR];
        bounds.push(vec![FAR]);

        let mut nodes = self.at(id);
        let first_held = nodes.by_rank(shares.held.iter().map(|held| vec![held.start as f32]).collect());
        let own_ids = nodes.binary(Binary::Sub, ids, first_held);
        let start = nodes.by_rank(bounds[..bounds.len() - 1].to_vec());
        let end = nodes.by_rank(bounds[1..].to_vec());
        let is_before_start = nodes.binary(Binary::Less, ids, start);
        let is_before_end = nodes.binary(Binary::Less, ids, end);
        let is_own = nodes.binary(Binary::Sub, is_before_end, is_before_start);
        let along_rows =
            View::new(0, [Axis { size: node.len / columns, stride: 1 }, Axis { size: columns, stride: 0 }]);
        let is_own = nodes.row(RowOp::View(along_rows), &[is_own], node.len);

        let op = Op::Lookup(self.tensor(table, TensorCut::Rows(shares.cut())));
        let found = self.add(id, op, vec![own_ids], node.len);
        self.at(id).zeroed_unless(is_own, found)
    }
}
