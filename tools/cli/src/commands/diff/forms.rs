//! Tells a value that differs only in form from one that is wrong.
//!
//! Two right programs may order a value's elements differently, or move a gain from one step to the next. What shows
//! that such a difference is harmless is that the values after it agree.

use std::collections::{BTreeMap, BTreeSet};

use hipc_ir::NodeId;
use hipc_ir::graph::Graph;

use super::comparison::Judged;
use super::limits::{Errors, Limits};
use crate::analysis::landmarks::Kind;
use crate::analysis::trace::{RowPair, errors};
use crate::analysis::trail::sorted;

/// A difference has left no trace in a later value whose error is so many times smaller.
const FADED: f64 = 100.0;
/// The same for one of a known form. A small fault can look like a gain, and is then just as large in what follows.
const FADED_IF_KNOWN: f64 = 4.0;
/// With fewer rows, a factor for each column could fit anything.
const LEAST_ROWS: usize = 4;

/// The factor by which the first of each pair comes nearest to the second.
fn best_factor(pairs: impl Iterator<Item = (f32, f32)> + Clone) -> f32 {
    let across: f64 = pairs.clone().map(|(found, expected)| f64::from(found) * f64::from(expected)).sum();
    let along: f64 = pairs.map(|(found, _)| f64::from(found).powi(2)).sum();
    if along == 0.0 { 0.0 } else { (across / along) as f32 }
}

/// Whether the rows agree once each column has a gain of its own.
fn differs_by_gains(rows: &[RowPair], limits: Limits) -> bool {
    let of_column = |at: usize| best_factor(rows.iter().map(move |row| (row.found[at], row.expected[at])));
    let gains = Vec::from_iter((0..rows[0].found.len()).map(of_column));
    let scaled = Vec::from_iter(rows.iter().map(|row| {
        let found = row.found.iter().zip(&gains).map(|(value, gain)| value * gain).collect();
        RowPair { found, ..*row }
    }));
    rows.len() >= LEAST_ROWS && limits.admit(Errors::new(errors(&scaled), false))
}

/// Whether the rows agree once each is sorted, and all have one gain.
fn differs_by_order(rows: &[RowPair], limits: Limits) -> bool {
    let found = Vec::from_iter(rows.iter().map(|row| sorted(&row.found)));
    let expected = Vec::from_iter(rows.iter().map(|row| sorted(row.expected)));
    let gain = best_factor(found.iter().flatten().copied().zip(expected.iter().flatten().copied()));
    let mut scaled = Vec::new();
    for ((row, found), expected) in rows.iter().zip(found).zip(&expected) {
        let found = found.into_iter().map(|value| value * gain).collect();
        scaled.push(RowPair { position: row.position, found, expected });
    }
    limits.admit(Errors::new(errors(&scaled), false))
}

/// The compared nodes that a node reaches without passing another.
fn next_compared(graph: &Graph, compared: &BTreeMap<NodeId, Vec<usize>>, from: NodeId) -> BTreeSet<NodeId> {
    let mut reached = BTreeSet::new();
    let mut open = Vec::from_iter(graph.users(from));
    while let Some(id) = open.pop() {
        if reached.insert(id) && !compared.contains_key(&id) {
            open.extend(graph.users(id));
        }
    }
    reached.retain(|id| compared.contains_key(id));
    reached
}

/// For each of the landmarks, which are in the order of the run, whether it is past its limit and yet differs only in
/// form. `rows_of` gives a landmark's rows in both runs.
pub(super) fn only_in_form<'a>(
    graph: &Graph,
    all: &[Judged],
    rows_of: impl Fn(&Judged) -> Option<Vec<RowPair<'a>>>,
) -> Vec<bool> {
    let mut compared = BTreeMap::<NodeId, Vec<usize>>::new();
    for (nth, judged) in all.iter().enumerate() {
        compared.entry(judged.landmark.node).or_default().push(nth);
    }
    let mut harmless = vec![false; all.len()];
    // Whether all is right from here to the next residual or the logits. It is unknown if none of those is compared.
    let mut rest_agrees = None;
    for (nth, judged) in all.iter().enumerate().rev() {
        if judged.landmark.kind == Kind::Outer {
            rest_agrees = Some(!judged.finding.is_wrong());
            continue;
        }
        let Some(is_rest_right) = rest_agrees.filter(|_| judged.finding.is_wrong()) else { continue };
        let later = next_compared(graph, &compared, judged.landmark.node);
        let later = later.iter().flat_map(|node| &compared[node]);
        let unexplained = Vec::from_iter(later.filter(|&&next| !harmless[next]).map(|&next| &all[next].finding));
        let has_faded =
            |times: f64| unexplained.iter().all(|next| !next.is_wrong() && times * next.error < judged.finding.error);
        let has_known_form = || {
            let rows = rows_of(judged).filter(|_| judged.landmark.kind != Kind::Chosen);
            rows.is_some_and(|rows| differs_by_order(&rows, judged.limits) || differs_by_gains(&rows, judged.limits))
        };
        harmless[nth] = has_faded(FADED) || (is_rest_right && has_faded(FADED_IF_KNOWN) && has_known_form());
        rest_agrees = Some(is_rest_right && harmless[nth]);
    }
    harmless
}
