//! The typed graph of primitives that a program expands to, with its tensor contract.

mod amend;
mod drafter;
pub mod shard;
mod stages;
mod text;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Index;

pub use amend::{Amendment, LowRank};
pub use drafter::{Drafter, Drafts};
use petgraph::Direction;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, Reversed};
pub use stages::{Stage, Stages};

pub use crate::contract::{Blocks, Reordered, Reordering, Tensor};
use crate::diagnostic::{Diagnostic, Sources, Span};
use crate::encoder::{Encodes, Given, GivenFloats, Pooling, Sight};
use crate::id::{CacheId, NodeId, SiteId, TensorId, indexes};
use crate::op::Binary;
pub use crate::primitive::Op;
use crate::primitive::RowOp;
use crate::primitive::lowering::Kept;
use crate::primitive::ngram::Ngram;
pub use crate::types::{Cache, Retention, State};

/// One operation on one row's arrays.
#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    pub inputs: Vec<NodeId>,
    /// Elements in one row.
    pub len: usize,
    /// Whether it depends on weights alone, and is therefore computed once, at load.
    pub constant: bool,
    /// Whether it follows from a `Pool`, and so has a value for each pooled row.
    pub pooled: bool,
    pub site: SiteId,
}

/// A call as one layer reached it.
#[derive(Clone, Debug)]
pub struct Site {
    pub step: String,
    pub span: Span,
    pub caller: Option<SiteId>,
    pub layer: Option<usize>,
    /// A primitive's result. It is another call's node if this one computes nothing new.
    pub gives: Option<NodeId>,
    /// Whether it is a call of `Experts`, or stands inside one.
    pub in_experts: bool,
    /// Whether an error leaves it out of the chain of calls, as it does the program itself, `If` and `Layers`.
    pub(crate) is_transparent: bool,
}

indexes!(SiteId => Site);

/// One call of `Experts`, for the tools that compare its values with another run's.
#[derive(Clone, Debug)]
pub struct Mixture {
    /// What the names of its tensors start with.
    pub scope: String,
    pub input: NodeId,
    pub ids: NodeId,
    pub mix: NodeId,
    /// The chosen experts' results, side by side.
    pub each: NodeId,
    pub result: NodeId,
}

/// A program as it applies to one checkpoint: its nodes, with the tensors, caches and states that they use.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    nodes: DiGraph<Node, ()>,
    /// Each computation that has a node, so that an equal one shares it.
    known: HashMap<(Op, Vec<NodeId>), NodeId>,
    pub tensors: Vec<Tensor>,
    /// Tensors that a checkpoint may hold or leave out.
    pub unused: Vec<String>,
    /// The dotted paths of the config's keys that expansion has read. With a drafter, they are the drafter's.
    pub keys_read: BTreeSet<String>,
    pub caches: Vec<Cache>,
    pub states: Vec<State>,
    pub ngrams: Vec<Ngram>,
    /// What the host gives each row. A graph that has any has no n-gram table.
    pub given: Vec<GivenFloats>,
    /// Present in an encoder, whose vector then stands where a decoder has its logits.
    pub encodes: Option<Encodes>,
    /// Present in a decoder that takes a tower's rows.
    pub sight: Option<Sight>,
    pub mixtures: Vec<Mixture>,
    pub sites: Vec<Site>,
    pub sources: Sources,
    /// The values that a run with taps keeps: the residual after each layer, unless [`Graph::tapping`] chose others.
    pub hidden: Vec<NodeId>,
    /// The residual after each layer, once `hidden` has other taps.
    untapped: Option<Vec<NodeId>>,
    pub(crate) logits: Option<NodeId>,
    /// The positions that the checkpoint was made for, if it says.
    pub context: Option<usize>,
    /// The context that the user has asked for, which a program may choose its frequencies by.
    pub(crate) asked_context: Option<usize>,
    /// The positions for which those frequencies hold, if the program has chosen so.
    pub regime_end: Option<usize>,
    /// The requirements that do not hold, as they are written. Only a tolerant expansion goes on past one.
    pub unmet_requirements: Vec<String>,
    /// What enters the first layer.
    pub(crate) embedding: Option<NodeId>,
    /// The newest cache of each name.
    pub(crate) cache_names: BTreeMap<String, CacheId>,
    /// What the head was given before an amendment put other products after it.
    head_input: Option<NodeId>,
    /// For a [`Stage`], which may have no table of tokens, the whole graph's [`Graph::token_limit`].
    token_limit: Option<usize>,
    /// The matrices that take their input through an [`Amendment::input_order`].
    sorted: BTreeSet<TensorId>,
    pub drafter: Option<Drafter>,
    /// Present in a [sharded](shard) graph: how many ranks run it.
    pub ranks: Option<usize>,
}

impl Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[NodeIndex::new(id.0)]
    }
}

impl Graph {
    /// Adds a node, or finds the one that computes the same.
    pub(crate) fn add(&mut self, op: Op, inputs: Vec<NodeId>, len: usize, site: SiteId) -> NodeId {
        let computation = (op, inputs);
        if let Some(&found) = self.known.get(&computation) {
            return found;
        }
        let (op, inputs) = computation.clone();
        let added = self.add_apart(op, inputs, len, site);
        self.known.insert(computation, added);
        added
    }

    /// Adds a node, even if another computes the same.
    pub(crate) fn add_apart(&mut self, op: Op, inputs: Vec<NodeId>, len: usize, site: SiteId) -> NodeId {
        let foldable = matches!(op, Op::Literal(_) | Op::Tensor(_) | Op::Row(_));
        let constant = foldable && inputs.iter().all(|&input| self[input].constant);
        let pooled = matches!(op, Op::Pool(_)) || inputs.iter().any(|&input| self[input].pooled);
        let added = self.nodes.add_node(Node { op, inputs: inputs.clone(), len, constant, pooled, site });
        for input in inputs {
            self.nodes.add_edge(NodeIndex::new(input.0), added, ());
        }
        NodeId(added.index())
    }

    pub fn node_count(&self) -> usize {
        self.nodes.node_count()
    }

    /// Every node, inputs first.
    pub fn ids(&self) -> impl DoubleEndedIterator<Item = NodeId> + use<> {
        (0..self.node_count()).map(NodeId)
    }

    pub fn users(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        self.nodes.neighbors_directed(NodeIndex::new(id.0), Direction::Outgoing).map(|user| NodeId(user.index()))
    }

    /// For each node, whether one of `roots` depends on it.
    pub fn needed_by(&self, roots: impl IntoIterator<Item = NodeId>) -> Vec<bool> {
        let inputs = Reversed(&self.nodes);
        let mut needed = vec![false; self.node_count()];
        let mut search = Dfs::empty(inputs);
        search.stack.extend(roots.into_iter().map(|root| NodeIndex::new(root.0)));
        while let Some(found) = search.next(inputs) {
            needed[found.index()] = true;
        }
        needed
    }

    /// Whether a matrix has its columns in another order than the program's.
    pub fn is_sorted(&self, matrix: TensorId) -> bool {
        self.sorted.contains(&matrix)
    }

    /// The same graph with other taps.
    pub fn tapping(&self, taps: Vec<NodeId>) -> Graph {
        Graph { hidden: taps, untapped: Some(self.layer_ends().to_vec()), ..self.clone() }
    }

    /// The residual after each layer.
    pub fn layer_ends(&self) -> &[NodeId] {
        self.untapped.as_ref().unwrap_or(&self.hidden)
    }

    /// The outermost call that led to a node: the step as the program itself names it.
    pub fn step_of(&self, id: NodeId) -> &Site {
        self.outermost(self[id].site)
    }

    /// The same for a call.
    pub fn outermost(&self, site: SiteId) -> &Site {
        self.chain(site).last().unwrap_or(&self.sites[site])
    }

    /// A node's operation and its size, for a message.
    pub fn describe(&self, id: NodeId) -> String {
        let operation = self[id].op.describe(&self.tensors, &self.ngrams);
        match self[id].op {
            Op::Linear(matrix) | Op::Lookup(matrix) => format!("`{operation}` of {:?}", self.tensors[matrix].shape),
            _ => format!("`{operation}` of {} elements", self[id].len),
        }
    }

    pub fn layer_of(&self, id: NodeId) -> Option<usize> {
        self.sites[self[id].site].layer
    }

    /// How its drafter drafts, if it has one.
    pub fn drafts(&self) -> Option<Drafts> {
        self.drafter.as_ref().map(|drafter| drafter.drafts)
    }

    /// What each pool of cache pages keeps. Caches that keep the same share a pool.
    pub fn pools(&self) -> Vec<Retention> {
        Vec::from_iter(BTreeSet::from_iter(self.caches.iter().map(Cache::retention)))
    }

    pub fn logits(&self) -> NodeId {
        self.logits.expect("expansion refuses a program without `Logits`")
    }

    /// Floats that the host fetches for each row.
    pub fn fetched(&self) -> usize {
        let given = self.given.iter().map(|floats| floats.len);
        self.ngrams.iter().map(|ngram| ngram.len).chain(given).sum()
    }

    /// Where a row's fetched floats have this, if the graph takes it.
    pub fn floats_of(&self, what: Given) -> Option<GivenFloats> {
        self.given.iter().copied().find(|floats| floats.what == what)
    }

    /// Present in an encoder.
    pub fn pooling(&self) -> Option<Pooling> {
        self.encodes.as_ref().map(Encodes::pooling)
    }

    /// The most rows that must run in one forward: an encoder's whole input, or a picture whose rows see each other.
    pub fn rows_together(&self, context: usize) -> usize {
        if self.encodes.is_some() {
            return context;
        }
        self.sight.as_ref().map_or(1, |sight| sight.tower.rows_together())
    }

    /// Whether a cache may take over the memory of an earlier one. An encoder keeps nothing for a later forward, so it may
    /// once every reader of the earlier has run, as one has that the later's write depends on.
    pub fn may_take_over(&self, later: CacheId, earlier: CacheId) -> bool {
        if self.encodes.is_none() {
            return false;
        }
        let before = self.needed_by(self.ids().filter(|&id| self[id].op == Op::CacheWrite(later)));
        let uses_earlier = |&id: &NodeId| matches!(self[id].op.kept(), Kept::ReadsCache(cache) | Kept::WritesCache(cache) if cache == earlier);
        self.ids().filter(uses_earlier).all(|id| before[id.0])
    }

    pub fn vocabulary(&self) -> usize {
        self[self.logits()].len
    }

    /// One more than the largest token id that every table has a row for.
    pub fn token_limit(&self) -> usize {
        self.token_limit.or_else(|| self.fewest_rows(&Op::Token)).unwrap_or(self.vocabulary())
    }

    /// The positions that every table has a row for, if any table is by position.
    pub fn position_limit(&self) -> Option<usize> {
        self.fewest_rows(&Op::Position)
    }

    fn fewest_rows(&self, indexed_by: &Op) -> Option<usize> {
        let tables = self.ids().filter_map(|id| {
            let Op::Lookup(table) = self[id].op else { return None };
            let offset = self.offset_from(indexed_by, self[id].inputs[0])?;
            Some(self.tensors[table].rows().saturating_sub(offset))
        });
        tables.min()
    }

    /// The number that a node adds to the token or the position, if it does no more than that.
    fn offset_from(&self, base: &Op, id: NodeId) -> Option<usize> {
        match (&self[id].op, &self[id].inputs[..]) {
            (op, _) if op == base => Some(0),
            (Op::Row(RowOp::Binary(Binary::Add)), &[a, b]) => match [&self[a].op, &self[b].op] {
                [op, Op::Row(RowOp::Scalar(offset))] | [Op::Row(RowOp::Scalar(offset)), op] if op == base => {
                    Some(offset.get() as usize)
                }
                _ => None,
            },
            _ => None,
        }
    }

    /// The value of a constant node. `tensor` gives a small tensor's values.
    pub fn fold(&self, root: NodeId, tensor: &dyn Fn(TensorId) -> Vec<f32>) -> Vec<f32> {
        let mut values = HashMap::<NodeId, Vec<f32>>::new();
        for id in self.recipe(root) {
            let node = &self[id];
            let value = match &node.op {
                Op::Literal(items) => items.iter().map(|item| item.get()).collect(),
                Op::Tensor(id) => tensor(*id),
                Op::Row(op) => {
                    op.apply(&node.inputs.iter().map(|input| &values[input][..]).collect::<Vec<_>>(), node.len)
                }
                op => unreachable!("{op:?} is never constant"),
            };
            values.insert(id, value);
        }
        values.remove(&root).unwrap_or_default()
    }

    /// A node and all that it depends on, inputs first. Unlike [`Self::needed_by`], its cost follows the result's size.
    pub fn recipe(&self, root: NodeId) -> BTreeSet<NodeId> {
        let mut found = BTreeSet::new();
        let mut open = vec![root];
        while let Some(id) = open.pop() {
            if found.insert(id) {
                open.extend(&self[id].inputs);
            }
        }
        found
    }

    /// A call and the calls that led to it, innermost first.
    pub fn chain(&self, site: SiteId) -> impl Iterator<Item = &Site> {
        std::iter::successors(Some(&self.sites[site]), |site| site.caller.map(|caller| &self.sites[caller]))
    }

    /// Adds to a diagnostic the calls of steps that led to `site`.
    pub fn with_callers(&self, diagnostic: Diagnostic, site: SiteId) -> Diagnostic {
        self.chain(site).skip(1).fold(diagnostic, |diagnostic, caller| {
            diagnostic.label(caller.span, format!("in this call of `{}`", caller.step))
        })
    }
}
