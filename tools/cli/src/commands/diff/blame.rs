//! Finds the call that has made the first wrong value wrong.
//!
//! A value can be wrong in two ways. It may be *misplaced*: the other run has it too, but elsewhere, so the call that
//! reads it or hands it on has taken the wrong one. Or it may be *new*, and then some call since the last right values has
//! computed the wrong thing.

use std::collections::BTreeSet;

use anyhow::Result;
use hipc_ir::graph::{Graph, Op};
use hipc_ir::primitive::RowOp;
use hipc_ir::{NodeId, SiteId};

use super::comparison::Judged;
use crate::analysis::landmarks::{Kind, Landmark};
use crate::analysis::run::Run;
use crate::analysis::trace::Trace;
use crate::analysis::trail::Trail;
use crate::analysis::verdict::{Fault, Suspects};

/// A misplaced value was computed before the call at fault. So the first few wrong values are looked at, for the one
/// whose call comes first.
const CANDIDATES: usize = 8;

/// All that is known of a comparison which has failed.
pub(super) struct Evidence<'a> {
    /// Our run on the reference, which can show any node.
    pub run: Run<'a>,
    pub found: &'a Trace,
    pub expected: &'a Trace,
    pub trail: Option<Trail<'a>>,
    /// In the order of the run, without those that differ only in form.
    pub judged: &'a [&'a Judged<'a>],
}

impl Evidence<'_> {
    fn graph(&self) -> &Graph {
        &self.run.loaded.model.graph
    }

    /// Gives nothing if no value is wrong.
    pub fn fault(&self) -> Result<Option<Fault>> {
        let graph = self.graph();
        let mut candidates = Vec::new();
        for &wrong in self.judged.iter().filter(|judged| judged.finding.is_wrong()).take(CANDIDATES) {
            let misplaced_by = if self.is_misplaced(wrong)? { misplacer(graph, wrong.landmark) } else { None };
            // A new value that follows another is only its consequence.
            let has_new_value = candidates.iter().any(|&(_, by): &(_, Option<SiteId>)| by.is_none());
            if misplaced_by.is_some() || !has_new_value {
                candidates.push((wrong, misplaced_by));
            }
        }
        let call = |&(wrong, misplaced_by): &(&Judged, Option<SiteId>)| {
            misplaced_by.unwrap_or(graph[wrong.landmark.node].site)
        };
        let (wrong, suspects) = match candidates.into_iter().min_by_key(call) {
            None => return Ok(None),
            Some((wrong, None)) => (wrong, self.makers(wrong)?),
            Some((wrong, Some(blamed))) => {
                let note = "the other run has this value too, but in another place: see what this call reads".into();
                (wrong, Suspects { blamed, nodes: Vec::new(), notes: vec![note] })
            }
        };
        Ok(Some(Fault { finding: wrong.finding.clone(), suspects }))
    }

    /// Whether the last token shows that a landmark is wrong. The trail has no other.
    fn shows_at_the_end(&self, wrong: &Judged) -> bool {
        let errors = self.found.errors(self.expected, wrong.landmark).unwrap_or_default();
        errors.last().is_some_and(|last| last.position + 1 == self.found.tokens && last.error > wrong.limits.median)
    }

    fn is_misplaced(&self, wrong: &Judged) -> Result<bool> {
        let Landmark { name, node, kind, .. } = wrong.landmark;
        if matches!(kind, Kind::Chosen | Kind::State { .. }) {
            return Ok(false);
        }
        let agrees_elsewhere =
            self.judged.iter().any(|other| other.landmark.node == *node && !other.finding.is_wrong());
        // An error near its limit is past one name's and within another's.
        if agrees_elsewhere && wrong.finding.error > 2.0 * wrong.finding.limit {
            return Ok(true);
        }
        let last_row = self.found.row(name, self.found.tokens - 1).unwrap_or_default();
        Ok(self.shows_at_the_end(wrong) && self.is_in_trail(*node, last_row, wrong.limits.median)?)
    }

    fn is_in_trail(&self, node: NodeId, row: &[f32], limit: f64) -> Result<bool> {
        let Some(trail) = self.trail else { return Ok(false) };
        if trail.has(row, limit)? {
            return Ok(true);
        }
        // The trail has each chosen expert's values apart.
        let graph = self.graph();
        let mixture = graph.mixtures.iter().find(|mixture| (mixture.ids..=mixture.each).contains(&node));
        let Some(mixture) = mixture else { return Ok(false) };
        let parts = row.chunks((row.len() / graph[mixture.ids].len).max(1));
        Ok(!parts.map(|part| trail.has(part, limit)).collect::<Result<Vec<_>>>()?.contains(&false))
    }

    /// The suspects for a new value. Without a trail, the caret is on the call that gave it. With one, it is on the first
    /// call that gave a value which the other run has nowhere.
    fn makers(&self, wrong: &Judged) -> Result<Suspects> {
        let graph = self.graph();
        let last = wrong.landmark.node;
        let mut nodes = self.since_compared(last);
        let mut notes = Vec::new();
        let mut first = last;
        let is_elsewhere = |id: NodeId| graph[id].site != graph[last].site;
        let computed = Vec::from_iter(nodes.iter().copied().filter(|&id| is_computed(graph, id)));
        if self.trail.is_some() && self.shows_at_the_end(wrong) && computed.iter().any(|&id| is_elsewhere(id)) {
            nodes = self.not_cleared(computed, wrong)?;
            first = nodes.first().copied().unwrap_or(last);
        }
        if is_elsewhere(first) {
            notes.push(format!("the dump has no value like this call's, which leads to {}", wrong.finding.what));
        }
        nodes.push(last);
        let blamed = dropper_before(graph, first).unwrap_or(graph[first].site);
        Ok(Suspects { blamed, nodes, notes })
    }

    /// The nodes that a node depends on, back as far as the values that were compared, and no further than its layer.
    fn since_compared(&self, wrong: NodeId) -> Vec<NodeId> {
        let graph = self.graph();
        let compared = BTreeSet::from_iter(self.judged.iter().map(|judged| judged.landmark.node));
        let is_in_another_layer = |id| graph.layer_of(id).is_some() && graph.layer_of(id) != graph.layer_of(wrong);
        let mut nodes = BTreeSet::new();
        let mut open = graph[wrong].inputs.clone();
        while let Some(id) = open.pop() {
            if !compared.contains(&id) && !is_in_another_layer(id) && nodes.insert(id) {
                open.extend(&graph[id].inputs);
            }
        }
        Vec::from_iter(nodes)
    }

    /// Those of the nodes that are not in the trail, and have led to no value that is right. The other engine may have
    /// such a value in another form.
    fn not_cleared(&self, nodes: Vec<NodeId>, wrong: &Judged) -> Result<Vec<NodeId>> {
        let graph = self.graph();
        let landmarks = Vec::from_iter(nodes.iter().map(|&node| Landmark::new(node.0.to_string(), node, Kind::Inner)));
        let trace = self.run.record(&landmarks)?;
        let mut right = Vec::new();
        for Landmark { name, node, .. } in landmarks {
            if self.is_in_trail(node, trace.row(&name, trace.tokens - 1).unwrap_or_default(), wrong.limits.median)? {
                right.push(node);
            }
        }
        let after = descendants(graph, wrong.landmark.node);
        let agreeing =
            self.judged.iter().filter(|judged| !judged.finding.is_wrong()).map(|judged| judged.landmark.node);
        right.extend(agreeing.filter(|node| !after[node.0]));
        let is_cleared = graph.needed_by(right);
        Ok(nodes.into_iter().filter(|id| !is_cleared[id.0]).collect())
    }
}

/// For each node, whether it is `from` or depends on it.
fn descendants(graph: &Graph, from: NodeId) -> Vec<bool> {
    let mut depends = vec![false; graph.node_count()];
    for id in graph.ids() {
        depends[id.0] = id == from || graph[id].inputs.iter().any(|input| depends[input.0]);
    }
    depends
}

/// Whether another engine may have a node's value as a result of its own. A selection is only another look at a value,
/// and a constant counts only as the whole result of a call.
fn is_computed(graph: &Graph, id: NodeId) -> bool {
    let node = &graph[id];
    let is_plain = match &node.op {
        Op::Token | Op::Position | Op::Literal(_) | Op::CacheWrite(_) | Op::ChooseKeys(_) => false,
        Op::Row(RowOp::View(_) | RowOp::Gather { .. }) => false,
        Op::Row(op) => !op.chooses_indices(),
        _ => true,
    };
    is_plain && node.len > 0 && (!node.constant || graph.sites[node.site].gives == Some(id))
}

/// The last call before `end` that gives a node which an earlier call has computed.
fn last_to_hand_on(graph: &Graph, node: NodeId, end: SiteId) -> Option<SiteId> {
    let mut later_calls = (graph[node].site.0 + 1..end.0).map(SiteId);
    later_calls.rfind(|&call| graph.sites[call].gives == Some(node))
}

/// The call that has put a right value in a landmark's place, if one is known.
fn misplacer(graph: &Graph, landmark: &Landmark) -> Option<SiteId> {
    let layer = landmark.name.strip_prefix("hidden.").and_then(|layer| layer.parse::<usize>().ok());
    let end_of_layer = layer.and_then(|layer| graph.sites.iter().rposition(|site| site.layer == Some(layer)));
    let end = landmark.reader.or(end_of_layer.map(|last| SiteId(last + 1)))?;
    last_to_hand_on(graph, landmark.node, end).or(landmark.reader)
}

/// A call that only hands one of a node's inputs on, just after another whose result nothing uses. It has most likely left
/// that result out.
fn dropper_before(graph: &Graph, id: NodeId) -> Option<SiteId> {
    let live = graph.needed_by([graph.logits()]);
    let handing_on = graph[id].inputs.iter().filter_map(|&input| last_to_hand_on(graph, input, graph[id].site));
    let follows_waste = |call: &SiteId| {
        graph.sites[..call.0].iter().rev().find_map(|site| site.gives).is_some_and(|node| !live[node.0])
    };
    handing_on.filter(follows_waste).max()
}
