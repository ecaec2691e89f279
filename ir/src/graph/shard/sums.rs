//! Where the ranks add up their terms.
//!
//! A linear operation can be applied to each term, so a sum can wait. It waits while that leads to a shorter array, as past a
//! mixture's weights, or to another sum that it can join, as a shared expert's joins the others'.

use std::collections::HashSet;

use super::plan::Form;
use crate::graph::{Graph, Op};
use crate::id::NodeId;
use crate::op::Binary;
use crate::primitive::RowOp;

/// The nodes of which each rank computes a term.
pub(super) struct Sums {
    /// For each node, the one that takes its terms as they are, if any does.
    takers: Vec<Option<NodeId>>,
    in_terms: Vec<bool>,
}

/// The inputs whose terms an operation can take, of those that are `offered`.
fn linear_in(graph: &Graph, id: NodeId, offered: impl Fn(NodeId) -> bool) -> Vec<NodeId> {
    let node = &graph[id];
    let inputs = node.inputs.iter().copied();
    match node.op {
        Op::Row(RowOp::Binary(Binary::Add | Binary::Sub)) => inputs.filter(|&input| offered(input)).collect(),
        Op::Row(RowOp::Binary(Binary::Mul)) => {
            inputs.filter(|&input| offered(input)).max_by_key(|&input| graph[input].len).into_iter().collect()
        }
        Op::Row(RowOp::Binary(Binary::Div) | RowOp::View(_) | RowOp::Reduce { fold: Binary::Add, .. })
        | Op::Linear(_) => inputs.take(1).filter(|&input| offered(input)).collect(),
        _ => Vec::new(),
    }
}

impl Sums {
    pub fn new(graph: &Graph, forms: &[Form], outputs: &HashSet<NodeId>) -> Self {
        let starts_terms = |id: NodeId| matches!(forms[id.0], Form::Columns(_) | Form::Rows(_));
        // With a second user, the sum is needed at once anyway.
        let has_one_user = |id: NodeId| {
            !outputs.contains(&id) && graph.users(id).filter(|user| !matches!(forms[user.0], Form::Dead)).count() == 1
        };
        let mut could_take = Vec::<Vec<NodeId>>::new();
        for id in graph.ids() {
            let offered =
                |input: NodeId| (starts_terms(input) || !could_take[input.0].is_empty()) && has_one_user(input);
            let taken = if matches!(forms[id.0], Form::Whole) { linear_in(graph, id, offered) } else { Vec::new() };
            could_take.push(taken);
        }

        let mut sums = Self { takers: vec![None; forms.len()], in_terms: vec![false; forms.len()] };
        for id in graph.ids().rev() {
            let taken = &could_take[id.0];
            let pays = taken.len() > 1 || taken.iter().any(|&input| graph[id].len < graph[input].len);
            if pays || starts_terms(id) || sums.takers[id.0].is_some() {
                sums.in_terms[id.0] = true;
                taken.iter().for_each(|input| sums.takers[input.0] = Some(id));
            }
        }
        sums
    }

    pub fn is_in_terms(&self, id: NodeId) -> bool {
        self.in_terms[id.0]
    }

    /// Whether `user` takes the terms of `input`, and not their sum.
    pub fn takes(&self, user: NodeId, input: NodeId) -> bool {
        self.takers[input.0] == Some(user)
    }

    /// The node at which the terms of this one are added up.
    pub fn reduced_at(&self, mut id: NodeId) -> NodeId {
        while let Some(taker) = self.takers[id.0] {
            id = taker;
        }
        id
    }
}
