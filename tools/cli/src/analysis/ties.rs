//! Makes the reference break a router's near ties as another run did. Rounding decides such a choice, and either expert
//! is right, but the row then changes outright, and so do the rows that attend to it.

use std::collections::HashMap;

use hipc_ir::NodeId;
use hipc_ir::graph::{Graph, Op};

use super::landmarks::{Kind, Landmark};
use super::trace::Trace;

/// Whose choices to follow, and how far.
#[derive(Clone, Copy)]
pub struct Ties<'a> {
    pub as_in: &'a Trace,
    /// Two scores are tied if they are within this share of the row's largest.
    pub within: f32,
}

/// One router of the model.
struct Router {
    /// The name of the landmark that has its choices.
    chosen: String,
    scores: NodeId,
}

/// A probe that puts the other run's experts in place of those that they are tied with.
pub struct TieBreaker<'a> {
    ties: Ties<'a>,
    /// By the node of their ids.
    routers: HashMap<NodeId, Router>,
    /// Each router's scores in the present batch.
    scores: HashMap<NodeId, Vec<Vec<f32>>>,
}

impl<'a> TieBreaker<'a> {
    pub fn new(ties: Ties<'a>, graph: &Graph, landmarks: &[Landmark]) -> Self {
        let mut routers = HashMap::new();
        let mut scores = HashMap::new();
        for landmark in landmarks.iter().filter(|landmark| landmark.kind == Kind::Chosen) {
            let ids = &graph[landmark.node];
            if matches!(&ids.op, Op::Row(op) if op.chooses_indices()) {
                routers.insert(landmark.node, Router { chosen: landmark.name.clone(), scores: ids.inputs[0] });
                scores.insert(ids.inputs[0], Vec::new());
            }
        }
        Self { ties, routers, scores }
    }

    /// Is shown each node's rows, of which the first is at `first_position`.
    pub fn visit(&mut self, node: NodeId, rows: &mut [Vec<f32>], first_position: usize) {
        if let Some(kept) = self.scores.get_mut(&node) {
            *kept = rows.to_vec();
        }
        let Some(router) = self.routers.get(&node) else { return };
        for (nth, (ids, scores)) in rows.iter_mut().zip(&self.scores[&router.scores]).enumerate() {
            if let Some(theirs) = self.ties.as_in.row(&router.chosen, first_position + nth) {
                follow(ids, theirs, scores, self.ties.within);
            }
        }
    }
}

/// Replaces the `ids` that `theirs` lacks with those that only it has, if all of those are tied.
fn follow(ids: &mut [f32], theirs: &[f32], scores: &[f32], within: f32) {
    let only_theirs = Vec::from_iter(theirs.iter().copied().filter(|id| !ids.contains(id)));
    let only_ours = Vec::from_iter(ids.iter().copied().filter(|id| !theirs.contains(id)));
    // An id that is not one of ours has no score, and is tied with nothing.
    let score = |id: &f32| scores.get(*id as usize).copied().unwrap_or(f32::NAN);
    let largest = scores.iter().filter(|score| score.is_finite()).fold(0.0, |largest, score| score.abs().max(largest));
    let is_tied = |ours: &f32| only_theirs.iter().all(|its| score(ours) - score(its) <= within * largest);
    if only_ours.len() == only_theirs.len() && only_ours.iter().all(is_tied) {
        let places = ids.iter_mut().filter(|id| !theirs.contains(id));
        places.zip(only_theirs).for_each(|(place, id)| *place = id);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_near_tie_is_broken_the_other_way() {
        let scores = [4.0, 1.0, 1.9999, 2.0];
        for (theirs, expected) in [([0.0, 2.0], [0.0, 2.0]), ([0.0, 1.0], [0.0, 3.0]), ([0.0, 9.0], [0.0, 3.0])] {
            let mut ids = [0.0, 3.0];
            super::follow(&mut ids, &theirs, &scores, 1e-4);
            assert_eq!(ids, expected);
        }
    }
}
