//! The typed graph of primitives that a program expands to, with its tensor contract.

use std::collections::{BTreeMap, HashMap};
use std::ops::Index;
use std::sync::Arc;

use petgraph::Direction;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, Reversed};
use serde::Serialize;

use crate::diagnostic::{Diagnostic, Sources, Span};
use crate::drafter::Drafter;
use crate::limits::TENTATIVE;
use crate::op::{Real, RowOp};
use crate::{CacheId, NodeId, SiteId, StateId, TensorId};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Op {
    Token,
    /// The position that rotations use.
    Position,
    Literal(Arc<[Real]>),
    /// A small tensor, whole.
    Tensor(TensorId),
    Row(RowOp),
    /// The table's rows at the ids in the input.
    Lookup(TensorId),
    /// The input times the matrix. With ids as a second input, one product for each chosen expert; the first input
    /// then holds one vector for all of them, or one for each.
    Linear(TensorId),
    /// Stores keys and values at the row's position. It has no elements.
    CacheWrite(CacheId),
    /// Takes queries, the write that it must follow, and perhaps a [`Op::ChooseKeys`] that limits what it sees. A constant
    /// stands for a write that an earlier pass has made. With `ahead`, it sees the later rows of its run too.
    Attend {
        cache: CacheId,
        heads: usize,
        scale: Real,
        window: Option<usize>,
        ahead: bool,
    },
    /// Takes queries and a write. A group of `group` positions has the key of its last one, and scores the sum over the
    /// heads of `relu(query . key)`. Gives a count, and then in order the positions of the `count` best whole groups and
    /// of the unfinished one.
    ChooseKeys {
        cache: CacheId,
        group: usize,
        count: usize,
    },
    /// Takes a row and constant weights `[taps, width]`. The last tap is the row itself, and there are zeros before the start.
    Conv(StateId),
    /// Takes queries, keys, values, and for each head `beta` and the log of its decay.
    DeltaRule(StateId),
    /// What the host has looked up for one of [`Graph::ngrams`].
    Ngram(usize),
    /// Keeps a row for the next position. It has no elements, and runs only on rows that want logits.
    Carry(StateId),
    /// What an earlier pass has kept at the position before.
    Carried(StateId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum State {
    /// The newest inputs, in a ring by position.
    History { width: usize, taps: usize, dilation: usize },
    /// For each head a matrix, and a ring of the inputs that it has not yet taken in.
    Matrices { heads: usize, key_width: usize, value_width: usize },
}

impl State {
    /// Rows in the ring. A history has those that rolling back brings into reach again. A step reads the log of the last
    /// one's tentative rows while it writes its own.
    pub fn ring(self) -> usize {
        match self {
            State::History { taps, dilation, .. } => (taps - 1) * dilation + TENTATIVE,
            State::Matrices { .. } => 2 * TENTATIVE,
        }
    }

    /// For one sequence.
    pub fn floats(self) -> usize {
        match self {
            State::History { width, .. } => self.ring() * width,
            State::Matrices { heads, key_width, value_width } => {
                heads * (key_width * value_width + self.ring() * (key_width + value_width + 2))
            }
        }
    }
}

/// Rows of a table, by hashes of the newest tokens. The table is far too large for a device, and the hash needs 64-bit
/// integers and nothing but tokens, so the host does both and puts the result in the row table.
#[derive(Clone, Debug)]
pub struct Ngram {
    /// `[shards, rows, width]`.
    pub table: TensorId,
    /// One for each token of the longest n-gram, newest first.
    pub multipliers: TensorId,
    /// Each head's part of the table. Heads are shared equally among the lengths from 2 up.
    pub sizes: TensorId,
    pub offsets: TensorId,
    /// Stands for every token before the start, or before its own last appearance.
    pub boundary: u32,
    /// Where its result stands among a row's fetched floats, and how many it has.
    pub at: usize,
    pub len: usize,
}

impl Op {
    /// Whether it has a kernel of its own.
    pub fn is_heavy(&self) -> bool {
        self.rounds_input() || matches!(self, Op::Conv(_) | Op::DeltaRule(_))
    }

    /// Whether a tape rounds its first input.
    pub fn rounds_input(&self) -> bool {
        matches!(self, Op::Linear(_) | Op::Attend { .. } | Op::ChooseKeys { .. })
    }

    /// Whether later rows depend on its having run.
    pub fn writes_state(&self) -> bool {
        matches!(self, Op::CacheWrite(_) | Op::Conv(_) | Op::DeltaRule(_) | Op::Carry(_))
    }
}

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    pub inputs: Vec<NodeId>,
    /// Elements in one row.
    pub len: usize,
    /// Whether it depends on weights alone, and is therefore computed once, at load.
    pub constant: bool,
    pub site: SiteId,
}

/// A tensor that the program needs.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: String,
    pub shape: Vec<usize>,
    /// Whether the first axis counts experts.
    pub stacked: bool,
    /// Whether it holds I64.
    pub integers: bool,
    pub site: SiteId,
    /// The values that gave the shape, in words.
    pub because: String,
}

impl Tensor {
    pub fn experts(&self) -> usize {
        if self.stacked { self.shape[0] } else { 1 }
    }

    /// The length of the last axis.
    pub fn columns(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// Rows of all experts together.
    pub fn rows(&self) -> usize {
        self.shape.iter().rev().skip(1).product()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Cache {
    pub heads: usize,
    pub key_width: usize,
    pub value_width: usize,
    /// How many of the newest keys its widest reader sees. `None` is all of them.
    pub window: Option<usize>,
}

/// A call as one layer reached it.
#[derive(Clone, Debug)]
pub struct Site {
    pub step: String,
    pub span: Span,
    pub caller: Option<SiteId>,
    pub layer: Option<usize>,
}

#[derive(Clone, Debug, Default)]
pub struct Graph {
    nodes: DiGraph<Node, ()>,
    known: HashMap<(Op, Vec<NodeId>), NodeId>,
    pub tensors: Vec<Tensor>,
    /// Tensors that a checkpoint may hold or leave out.
    pub unused: Vec<String>,
    pub caches: Vec<Cache>,
    pub states: Vec<State>,
    pub ngrams: Vec<Ngram>,
    pub sites: Vec<Site>,
    pub sources: Sources,
    /// The values that a run with taps keeps: the residual after each layer, unless [`Graph::tapping`] chose others.
    pub hidden: Vec<NodeId>,
    pub(crate) logits: Option<NodeId>,
    /// The positions that the checkpoint was made for, if it says.
    pub context: Option<usize>,
    /// What enters the first layer, and the newest cache of each name.
    pub(crate) embedding: Option<NodeId>,
    pub(crate) cache_names: BTreeMap<String, CacheId>,
    pub drafter: Option<Drafter>,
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
        let key = (op, inputs);
        if let Some(&found) = self.known.get(&key) {
            return found;
        }
        let added = self.add_apart(key.0.clone(), key.1.clone(), len, site);
        *self.known.entry(key).or_insert(added)
    }

    /// Adds a node, even if another computes the same.
    pub(crate) fn add_apart(&mut self, op: Op, inputs: Vec<NodeId>, len: usize, site: SiteId) -> NodeId {
        let foldable = matches!(op, Op::Literal(_) | Op::Tensor(_) | Op::Row(_));
        let constant = foldable && inputs.iter().all(|&input| self[input].constant);
        let added = self.nodes.add_node(Node { op, inputs: inputs.clone(), len, constant, site });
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

    /// The same graph with other taps.
    pub fn tapping(&self, taps: Vec<NodeId>) -> Graph {
        Graph { hidden: taps, ..self.clone() }
    }

    /// The outermost call that led to a node: the step as the program itself names it.
    pub fn step_of(&self, id: NodeId) -> &Site {
        self.chain(self[id].site).last().unwrap_or(&self.sites[self[id].site])
    }

    pub fn layer_of(&self, id: NodeId) -> Option<usize> {
        self.sites[self[id].site].layer
    }

    pub fn logits(&self) -> NodeId {
        self.logits.expect("expansion refuses a program without `Logits`")
    }

    /// Floats that the host fetches for each row.
    pub fn fetched(&self) -> usize {
        self.ngrams.iter().map(|ngram| ngram.len).sum()
    }

    pub fn vocabulary(&self) -> usize {
        self[self.logits()].len
    }

    /// One more than the largest token id that every table has a row for.
    pub fn token_limit(&self) -> usize {
        self.fewest_rows(&Op::Token).unwrap_or(self.vocabulary())
    }

    /// The positions that every table has a row for, if any table is by position.
    pub fn position_limit(&self) -> Option<usize> {
        self.fewest_rows(&Op::Position)
    }

    fn fewest_rows(&self, indexed_by: &Op) -> Option<usize> {
        let tables = self.ids().filter_map(|id| match self[id].op {
            Op::Lookup(table) if self[self[id].inputs[0]].op == *indexed_by => Some(self.tensors[table].rows()),
            _ => None,
        });
        tables.min()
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
    pub fn recipe(&self, root: NodeId) -> std::collections::BTreeSet<NodeId> {
        let mut found = std::collections::BTreeSet::new();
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
