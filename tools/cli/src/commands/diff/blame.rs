//! Finds the call that has made the first wrong value wrong.
//!
//! A value can be wrong in two ways. It may be *misplaced*: the other run has it too, but elsewhere, so the call that
//! reads it or hands it on has taken the wrong one. Or it may be *new*, and then some call since the last right values has
//! computed the wrong thing.

use std::collections::BTreeSet;

use anyhow::Result;
use hipc_ir::graph::{Graph, Op};
use hipc_ir::{NodeId, SiteId};

use super::calls::{self, descendants, is_computed};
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
            let misplaced_by = self.misplacer(wrong)?;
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
                let note =
                    "the other run has this value too, but in another place: see what this call reads and gives".into();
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

    /// The call that has put a right value in a landmark's place, if that is what has happened.
    fn misplacer(&self, wrong: &Judged) -> Result<Option<SiteId>> {
        let graph = self.graph();
        let &Landmark { ref name, node, reader, .. } = wrong.landmark;
        let Some(end) = calls::taken_at(graph, wrong.landmark) else { return Ok(None) };
        let handed_on_by = calls::last_to_hand_on(graph, node, end);
        if handed_on_by.is_some() && calls::is_chosen_scores(graph, node) {
            return Ok(handed_on_by);
        }
        let agrees = |other: &&Judged| other.landmark.node == node && !other.finding.is_wrong();
        // An error near its limit is past one name's and within another's.
        let has_another_name = self.judged.iter().any(agrees) && wrong.finding.error > 2.0 * wrong.finding.limit;
        let last_row = self.found.row(name, self.found.tokens - 1).unwrap_or_default();
        let is_in_trail = self.shows_at_the_end(wrong) && self.is_in_trail(node, last_row, wrong.limits.median)?;
        if !has_another_name && !is_in_trail {
            return Ok(None);
        }
        if let Some(call) = handed_on_by.or(self.stray_call(wrong, graph[node].site, end)?) {
            return Ok(Some(call));
        }
        // An expression that gives the only value on offer has stopped short of the one that was due.
        let is_expression = matches!(graph[node].op, Op::Row(_)) && !has_another_name;
        let is_unfinished = is_expression && reader.is_some_and(|reader| calls::had_no_choice(graph, reader, node));
        Ok(if is_unfinished { Some(graph[node].site) } else { reader })
    }

    /// The first call between two others whose result is wrong too, but does not lead to the wrong landmark. It was most
    /// likely meant to, and has been given another value to work on.
    fn stray_call(&self, wrong: &Judged, start: SiteId, end: SiteId) -> Result<Option<SiteId>> {
        let graph = self.graph();
        let leads_to_it = graph.needed_by([wrong.landmark.node]);
        let results = calls::results_between(graph, start, end).map(|(_, result)| result);
        // A call of `Experts` comes before those inside it, and gives its result after them.
        let is_aside = |id: NodeId| !leads_to_it[id.0] && !graph.mixtures.iter().any(|mixture| mixture.result == id);
        let aside = Vec::from_iter(results.filter(|&id| is_aside(id) && is_computed(graph, id)));
        if aside.is_empty() || self.trail.is_none() || !self.shows_at_the_end(wrong) {
            return Ok(None);
        }
        Ok(self.not_cleared(aside, wrong)?.first().map(|&id| graph[id].site))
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
        let end = graph[first].site;
        let start = graph[first].inputs.iter().map(|&input| graph[input].site).min().unwrap_or(end);
        let blamed = calls::dropper_before(graph, first).or(self.stray_call(wrong, start, end)?).unwrap_or(end);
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
