//! A drafter as part of its target's graph. The two then share weights, caches and pages, and differ only in where a
//! forward ends: the target's logits, or the drafter's.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use super::{Graph, Op};
use crate::id::{NodeId, TensorId};
use crate::primitive::logits::Scores;

/// How a drafter comes by its tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drafts {
    /// A model of its own, which must be shown every token.
    Model,
    /// One token a forward. The rotations' position grows by `advance`, and keys before `first_key` are not seen.
    Chain { advance: usize, first_key: usize },
    /// One forward over the newest token and then `fill`, to `size` rows. Each later row drafts its own position.
    Block { size: usize, fill: u32 },
}

/// The part of a graph that drafts tokens for the rest.
#[derive(Clone, Debug)]
pub struct Drafter {
    pub drafts: Drafts,
    /// Whether it attends to the target's caches, which hold no draft.
    pub reads_target: bool,
    /// Its own nodes. Those before `first_in_forward` run with the target, on the target's rows.
    pub nodes: Range<usize>,
    pub(crate) first_in_forward: usize,
    pub(crate) first_tensor: usize,
    pub(crate) scores: Scores,
    /// The target's logits again, from nodes that the drafter does not read.
    pub(crate) logits_apart: Option<NodeId>,
}

impl Graph {
    /// Where the tensors of the program that was expanded last start: the drafter's, if there is one.
    pub fn first_own_tensor(&self) -> usize {
        self.drafter.as_ref().map_or(0, |drafter| drafter.first_tensor)
    }

    /// The count of the target's tensors, which come first.
    pub fn target_tensors(&self) -> usize {
        self.drafter.as_ref().map_or(self.tensors.len(), |drafter| drafter.first_tensor)
    }

    /// Whether a node is one of the drafter's own.
    pub(crate) fn is_drafters(&self, id: NodeId) -> bool {
        self.drafter.as_ref().is_some_and(|drafter| drafter.nodes.contains(&id.0))
    }

    /// What the target samples from, or its drafter.
    pub fn scores(&self, draft: bool) -> Scores {
        match &self.drafter {
            Some(drafter) if draft => drafter.scores,
            _ => Scores { logits: self.logits(), ids: None },
        }
    }

    /// The nodes that write state in a forward of the target, or of its drafter.
    pub fn writes(&self, draft: bool) -> impl Iterator<Item = NodeId> {
        let first_in_forward = self.drafter.as_ref().map_or(usize::MAX, |drafter| drafter.first_in_forward);
        self.ids().filter(move |&id| self[id].op.writes_state() && (id.0 >= first_in_forward) == draft)
    }

    /// The last product before the logits.
    fn head_product(&self) -> Option<NodeId> {
        self.recipe(self.logits()).into_iter().rfind(|&id| matches!(self[id].op, Op::Linear(_)))
    }

    /// The last matrix before the logits.
    pub fn head(&self) -> Option<TensorId> {
        let Op::Linear(matrix) = self[self.head_product()?].op else { return None };
        Some(matrix)
    }

    /// What the last matrix before the logits is given.
    pub(crate) fn head_input(&self) -> Option<NodeId> {
        if self.head_input.is_some() {
            return self.head_input;
        }
        Some(self[self.head_product()?].inputs[0])
    }

    /// The nodes that compute `root` from `from`, inputs first, unless they look at other rows.
    pub(crate) fn function(&self, from: NodeId, root: NodeId) -> Option<BTreeSet<NodeId>> {
        let mut found = BTreeSet::new();
        let mut open = vec![root];
        while let Some(id) = open.pop() {
            if self[id].op.writes_state() || matches!(self[id].op, Op::Ngram(_)) {
                return None;
            }
            if id != from && !self[id].constant && found.insert(id) {
                open.extend(&self[id].inputs);
            }
        }
        Some(found)
    }

    /// A drafter may need, for every row, what the target needs for its logits alone. Past a back end's few rows, other
    /// kernels would then compute those logits, with other bits. So they get nodes of their own.
    pub(crate) fn set_logits_apart(&mut self, first_node: usize) -> Option<NodeId> {
        let for_all_rows = |own: bool| {
            let writes = self.writes(false).filter(|&id| !matches!(self[id].op, Op::Carry(_)));
            self.needed_by(writes.filter(|id| (id.0 < first_node) == own))
        };
        let own = for_all_rows(true);
        let followed = for_all_rows(false);
        let mut tail = self.recipe(self.logits());
        tail.retain(|&id| !own[id.0] && !self[id].constant);
        tail.iter().find(|id| followed[id.0])?;
        let mut copies = HashMap::new();
        for id in tail {
            let node = self[id].clone();
            let inputs = node.inputs.iter().map(|input| *copies.get(input).unwrap_or(input)).collect();
            copies.insert(id, self.add_apart(node.op, inputs, node.len, node.site));
        }
        copies.get(&self.logits()).copied()
    }
}
