//! Judges two traces: how much noise each landmark may have, and which landmark first has more.

use std::collections::BTreeSet;

use anyhow::Result;
use hipc_dispatch::{DeviceKind, Settings, noise};
use hipc_ir::format::Format;
use hipc_ir::graph::{Graph, Op};
use hipc_ir::tape::Kv;
use hipc_ir::{NodeId, TensorId};
use hipc_runtime::Loaded;

use super::Args;
use crate::analysis::landmarks::Landmark;
use crate::analysis::trace::{Rounding, Run, Trace, accumulated_noise};
use crate::analysis::verdict::{Finding, Suspects, Verdict};

/// How many times the noise the median row may be off.
const MEDIAN_MARGIN: f64 = 4.0;
/// The same for the worst row.
const WORST_MARGIN: f64 = 12.0;
/// Rows this far apart have little in common, whatever the dtypes.
const UNRELATED: f64 = 0.8;

/// Our run, and what is known of the run that it is held against.
pub(super) struct Comparison<'a> {
    pub args: &'a Args,
    pub ours: Run<'a>,
    pub landmarks: Vec<Landmark>,
    /// What the other run adds to the noise at each weight, matmul or attention, besides our device's rounding.
    /// Without it, the two runs must have equal bits.
    pub theirs: Option<&'a dyn Fn(NodeId) -> f64>,
}

/// A trace, and the one that it should match.
#[derive(Clone, Copy)]
struct Traces<'a> {
    found: &'a Trace,
    expected: &'a Trace,
}

/// The errors of one landmark's rows, in brief.
#[derive(Default)]
struct Errors {
    median: f64,
    worst: f64,
    worst_position: usize,
}

/// The largest errors that agree, for a landmark's median row and for its worst.
struct Limits {
    median: f64,
    worst: f64,
}

impl Traces<'_> {
    /// Leaves the `excused` largest errors out of the worst, unless some error is not finite.
    fn errors(self, landmark: &Landmark, rows: usize, excused: usize) -> Option<Errors> {
        let errors = self.found.errors(self.expected, &landmark.name, rows)?;
        let excused = if errors.iter().all(|error| error.is_finite()) { excused } else { 0 };
        // Among equal errors the earliest position sorts last, so that is the one to be reported.
        let mut positions: Vec<usize> = (0..errors.len()).collect();
        positions.sort_by(|&a, &b| errors[a].total_cmp(&errors[b]).then(b.cmp(&a)));
        let median_position = positions[positions.len() / 2];
        let worst_position = positions[positions.len() - 1 - excused];
        Some(Errors { median: errors[median_position], worst: errors[worst_position], worst_position })
    }
}

/// The tensor that a node reads.
pub(super) fn tensor_of(graph: &Graph, node: NodeId) -> Option<TensorId> {
    match graph[node].op {
        Op::Linear(tensor) | Op::Lookup(tensor) | Op::Tensor(tensor) => Some(tensor),
        Op::Ngram(nth) => Some(graph.ngrams[nth].table),
        _ => None,
    }
}

/// The format of the tensor that a node reads.
pub(super) fn format_of(loaded: &Loaded, node: NodeId) -> Option<Format> {
    let tensor = tensor_of(&loaded.model.graph, node)?;
    Some(loaded.model.weights.format(tensor))
}

/// The noise that a run's rounding adds at a node whose weights have this format.
pub(super) fn rounding_noise(settings: &Settings, on_cpu: bool, op: &Op, format: Option<Format>) -> f64 {
    let writes_cache = matches!(op, Op::CacheWrite(_));
    if writes_cache && settings.lowering.kv == Some(Kv::Q8) {
        return noise::INT8;
    }
    let rounds = op.rounds_input() || writes_cache;
    if !rounds || settings.device == DeviceKind::Reference {
        return 0.0;
    }
    if on_cpu && format.is_some_and(Format::is_integer) { noise::INT8 } else { noise::BF16 }
}

/// The nodes of its own layer that a wrong value depends on, back as far as the values that were compared.
fn suspects(graph: &Graph, findings: &[Finding], wrong: NodeId) -> Suspects {
    let compared: BTreeSet<_> = findings.iter().map(|finding| finding.node).collect();
    let mut nodes = BTreeSet::new();
    let mut open = graph[wrong].inputs.clone();
    while let Some(id) = open.pop() {
        if compared.contains(&id) || graph.layer_of(id) != graph.layer_of(wrong) {
            continue;
        }
        if nodes.insert(id) {
            open.extend(&graph[id].inputs);
        }
    }
    Suspects { nodes: nodes.into_iter().collect(), notes: Vec::new() }
}

impl Comparison<'_> {
    pub(super) fn judge(&self, found: &Trace, expected: &Trace, against: String) -> Result<Verdict> {
        let graph = &self.ours.loaded.model.graph;
        let traces = Traces { found, expected };
        let mut findings = self.findings(traces, None);
        // Some models amplify rounding far more than others. Before blaming one, see what rounding alone does to it.
        let may_be_rounding = self.theirs.is_some()
            && self.ours.settings.device != DeviceKind::Reference
            && self.args.tolerance.is_none()
            && findings.iter().any(Finding::is_wrong);
        if may_be_rounding {
            let rounding = if found.on_cpu { Rounding::Cpu } else { Rounding::Gpu };
            let exact = self.reference(None)?;
            let rounded = self.reference(Some(rounding))?;
            findings = self.findings(traces, Some(Traces { found: &rounded, expected: &exact }));
        }
        let mut verdict = Verdict::new(graph, against, &findings, |wrong| suspects(graph, &findings, wrong.node));
        if may_be_rounding {
            verdict.notes.push("the noise is at least what rounding like this device did to the reference".into());
        }
        Ok(verdict)
    }

    /// Our run again, on the reference executor.
    fn reference(&self, rounding: Option<Rounding>) -> Result<Trace> {
        let mut run = self.ours.clone();
        run.settings.device = DeviceKind::Reference;
        run.rounding = rounding;
        run.record(&self.landmarks)
    }

    /// For each node, the noise that the dtypes of both runs predict.
    fn predicted_noise(&self, on_cpu: bool) -> Vec<f64> {
        let loaded = self.ours.loaded;
        let graph = &loaded.model.graph;
        let Some(theirs) = self.theirs else { return vec![0.0; graph.node_count()] };
        accumulated_noise(graph, |node| {
            let ours = rounding_noise(&self.ours.settings, on_cpu, &graph[node].op, format_of(loaded, node));
            noise::together([ours, theirs(node)])
        })
    }

    /// One for each landmark that both traces have. `simulated` holds the reference with rounding against the
    /// reference without. Where those two are further apart than was predicted, the limits widen.
    fn findings(&self, traces: Traces, simulated: Option<Traces>) -> Vec<Finding> {
        let graph = &self.ours.loaded.model.graph;
        let rows = self.ours.rows();
        let noises = self.predicted_noise(traces.found.on_cpu);
        let is_router = |op: &Op| matches!(op, Op::ChooseKeys(_)) || matches!(op, Op::Row(op) if op.chooses_indices());
        let first_router = graph.ids().find(|&id| is_router(&graph[id].op));
        let mut findings = Vec::new();
        for landmark in &self.landmarks {
            let predicted = noises[landmark.node.0];
            // Rounding can tip a close choice of experts, which changes that row outright.
            let follows_router = first_router.is_some_and(|router| router < landmark.node);
            let excused = if predicted > noise::BF16 && follows_router { rows / 10 } else { 0 };
            let Some(errors) = traces.errors(landmark, rows, excused) else { continue };
            let from_rounding = simulated
                .and_then(|simulated| simulated.errors(landmark, rows, excused))
                .filter(|errors| errors.worst.is_finite())
                .unwrap_or_default();
            let noise = predicted.max(from_rounding.median);
            findings.push(finding(landmark, &errors, noise, &self.limits(noise, from_rounding.worst)));
        }
        findings
    }

    /// `worst_from_rounding` is the worst row's error that rounding alone was seen to make, or 0.
    fn limits(&self, noise: f64, worst_from_rounding: f64) -> Limits {
        match self.args.tolerance {
            Some(tolerance) => Limits { median: f64::from(tolerance), worst: f64::from(tolerance) },
            None => Limits {
                median: (MEDIAN_MARGIN * noise).min(UNRELATED),
                worst: (WORST_MARGIN * noise).max(MEDIAN_MARGIN * worst_from_rounding),
            },
        }
    }
}

/// Reports the median row, unless that agrees and the worst row does not.
fn finding(landmark: &Landmark, errors: &Errors, noise: f64, limits: &Limits) -> Finding {
    let node = landmark.node;
    let what = format!("`{}`", landmark.name);
    if errors.median > limits.median || errors.worst <= limits.worst {
        let rows = "in the median row".to_owned();
        Finding { node, what, error: errors.median, rows, noise, limit: limits.median }
    } else {
        let rows = format!("at position {}", errors.worst_position);
        Finding { node, what, error: errors.worst, rows, noise, limit: limits.worst }
    }
}
