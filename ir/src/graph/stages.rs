//! Cuts a graph into stages that run one after another over the same tokens, so that only one stage's weights are loaded at a time.
//!
//! A stage is a graph like any other. It takes each value of an earlier stage from a table that has a row for each position, and
//! hands its own on as taps.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::{Graph, Op, Reordered, Tensor};
use crate::id::{NodeId, SiteId, TensorId};

/// One part of a graph. Its nodes are named by their ids in the whole.
pub struct Stage {
    /// Its tensors are the whole graph's, and then a table for each of `reads`. Its taps are `gives`, and its logits mean nothing.
    pub graph: Arc<Graph>,
    pub reads: Vec<NodeId>,
    pub gives: Vec<NodeId>,
    /// The matrices that it multiplies by, or looks rows up in.
    pub matrices: BTreeSet<TensorId>,
    /// The values that later stages may read, of this one and of earlier ones.
    pub kept: BTreeSet<NodeId>,
}

/// A graph whose stages are being cut off its front.
pub struct Stages<'a> {
    whole: &'a Graph,
    /// The length of the longest sequence.
    positions: usize,
    is_live: Vec<bool>,
    /// Whether a node is handed on. The others cost little, or have no value, and each stage that needs one runs it again.
    is_handed_on: Vec<bool>,
    has_run: Vec<bool>,
    kept: BTreeSet<NodeId>,
}

impl<'a> Stages<'a> {
    /// The graph has no drafter.
    pub fn new(whole: &'a Graph, positions: usize) -> Self {
        let mut follows_product = vec![false; whole.node_count()];
        let mut is_handed_on = follows_product.clone();
        for id in whole.ids() {
            let node = &whole[id];
            follows_product[id.0] =
                matches!(node.op, Op::Linear(_)) || node.inputs.iter().any(|input| follows_product[input.0]);
            is_handed_on[id.0] = follows_product[id.0] && !matches!(node.op, Op::CacheWrite(_));
        }
        let is_live = whole.needed_by([whole.logits()]);
        Self {
            whole,
            positions,
            is_live,
            is_handed_on,
            has_run: vec![false; whole.node_count()],
            kept: BTreeSet::new(),
        }
    }

    /// The stage that runs what `wanted` still lacks. Afterwards those values are among the kept ones.
    pub fn up_to(&mut self, wanted: &[NodeId]) -> Stage {
        let mut runs = BTreeSet::new();
        let mut reads = BTreeSet::new();
        let mut open = Vec::from_iter(wanted.iter().copied().filter(|id| !self.kept.contains(id)));
        while let Some(id) = open.pop() {
            if self.kept.contains(&id) {
                reads.insert(id);
            } else if runs.insert(id) {
                open.extend(&self.whole[id].inputs);
            }
        }
        runs.iter().for_each(|id| self.has_run[id.0] = true);

        let candidates = self.kept.iter().chain(runs.iter().filter(|id| self.is_handed_on[id.0]));
        self.kept = candidates.copied().filter(|&id| self.is_read_later(id)).chain(wanted.iter().copied()).collect();
        let gives = Vec::from_iter(runs.intersection(&self.kept).copied());
        let matrix_of = |&id: &NodeId| {
            if let Op::Linear(matrix) | Op::Lookup(matrix) = self.whole[id].op { Some(matrix) } else { None }
        };
        let matrices = runs.iter().filter_map(matrix_of).collect();
        let reads = Vec::from_iter(reads);
        Stage { graph: Arc::new(self.graph_of(&runs, &reads, &gives)), reads, gives, matrices, kept: self.kept.clone() }
    }

    /// A cache is written again by each stage that attends to it, so its keys and values are read until the last has.
    fn is_read_later(&self, id: NodeId) -> bool {
        let is_write = |user: NodeId| matches!(self.whole[user].op, Op::CacheWrite(_));
        let mut users = self.whole.users(id).filter(|user| self.is_live[user.0]);
        users.any(|user| !self.has_run[user.0] || (is_write(user) && self.is_read_later(user)))
    }

    fn graph_of(&self, runs: &BTreeSet<NodeId>, reads: &[NodeId], gives: &[NodeId]) -> Graph {
        let whole = self.whole;
        let mut graph = Graph {
            tensors: whole.tensors.clone(),
            caches: whole.caches.clone(),
            states: whole.states.clone(),
            ngrams: whole.ngrams.clone(),
            sites: whole.sites.clone(),
            sources: whole.sources.clone(),
            ..Graph::default()
        };
        graph.sites.iter_mut().for_each(|site| site.gives = None);
        let program = SiteId(0);
        let position = graph.add(Op::Position, Vec::new(), 1, program);
        graph.logits = Some(position);
        graph.token_limit = Some(whole.token_limit());

        let mut own = HashMap::new();
        for &id in reads {
            let table = TensorId(graph.tensors.len());
            graph.tensors.push(self.table_of(id));
            own.insert(id, graph.add(Op::Lookup(table), vec![position], whole[id].len, whole[id].site));
        }
        for &id in runs {
            let node = &whole[id];
            let inputs = node.inputs.iter().map(|input| own[input]).collect();
            own.insert(id, graph.add(node.op.clone(), inputs, node.len, node.site));
        }
        graph.hidden = gives.iter().map(|id| own[id]).collect();
        graph
    }

    fn table_of(&self, id: NodeId) -> Tensor {
        Tensor {
            name: format!("value.{}", id.0),
            shape: vec![self.positions, self.whole[id].len],
            stacked: false,
            blocks: None,
            integers: false,
            in_gguf: Ok(Reordered::default()),
            site: self.whole[id].site,
            because: String::new(),
        }
    }
}
