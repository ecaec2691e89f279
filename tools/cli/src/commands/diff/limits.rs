//! How much noise each landmark may have, and how its rows stand to that.

use hipc_dispatch::{DeviceKind, noise};
use hipc_ir::format::Format;
use hipc_ir::graph::{Graph, Op};
use hipc_ir::tape::Kv;
use hipc_ir::{NodeId, TensorId};
use hipc_runtime::Loaded;

use crate::analysis::landmarks::{Kind, Landmark};
use crate::analysis::trace::{RowError, Trace};
use crate::analysis::verdict::Finding;

/// How many times the noise the median row may be off.
pub(super) const MEDIAN_MARGIN: f64 = 4.0;
/// The same for the worst row.
const WORST_MARGIN: f64 = 12.0;
/// Rows this far apart have little in common, whatever the dtypes.
const UNRELATED: f64 = 0.8;
/// The share of its experts that rounding may change in the median row.
const TIPPED_EXPERTS: f64 = 0.5;

/// The errors of one landmark's rows, in brief.
#[derive(Clone, Copy, Default)]
pub(super) struct Errors {
    pub median: f64,
    pub worst: RowError,
}

impl Errors {
    /// With `excuses`, the worst tenth of the rows is left out, unless some error is not finite.
    pub fn new(mut rows: Vec<RowError>, excuses: bool) -> Self {
        let excused = if excuses && rows.iter().all(|row| row.error.is_finite()) { rows.len() / 10 } else { 0 };
        // Among equal errors the earliest position sorts last, so that is the one to be reported.
        rows.sort_by(|a, b| a.error.total_cmp(&b.error).then(b.position.cmp(&a.position)));
        Self { median: rows[rows.len() / 2].error, worst: rows[rows.len() - 1 - excused] }
    }
}

/// The largest errors that agree, for a landmark's median row and for its worst.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub noise: f64,
    pub median: f64,
    pub worst: f64,
}

impl Limits {
    /// `predicted` follows from the dtypes, and `measured` is what rounding alone was seen to do. With `may_tip`,
    /// rounding may have changed a choice of experts.
    pub fn new(kind: &Kind, predicted: f64, measured: Errors, may_tip: bool) -> Self {
        let noise = predicted.max(measured.median);
        if *kind == Kind::Chosen && may_tip {
            return Self { noise, median: TIPPED_EXPERTS.max(2.0 * measured.median), worst: f64::INFINITY };
        }
        let median = (MEDIAN_MARGIN * noise).min(UNRELATED).max(2.0 * measured.median);
        Self { noise, median, worst: (WORST_MARGIN * noise).max(MEDIAN_MARGIN * measured.worst.error) }
    }

    pub fn admit(self, errors: Errors) -> bool {
        errors.median <= self.median && errors.worst.error <= self.worst
    }

    /// Reports the median row, unless that agrees and the worst row does not.
    pub fn finding(self, landmark: &Landmark, errors: Errors) -> Finding {
        let Self { noise, .. } = self;
        let node = landmark.node;
        let what = format!("`{}`", landmark.name);
        if errors.median > self.median || errors.worst.error <= self.worst {
            let rows = "in the median row".to_owned();
            Finding { node, what, error: errors.median, rows, noise, limit: self.median }
        } else {
            let rows = format!("at position {}", errors.worst.position);
            Finding { node, what, error: errors.worst.error, rows, noise, limit: self.worst }
        }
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

/// The noise that a run on this device added at a node whose weights have this format.
pub(super) fn rounding_noise(device: DeviceKind, run: &Trace, op: &Op, format: Option<Format>) -> f64 {
    let kv = run.kv.unwrap_or(Kv::Bf16);
    match op {
        Op::CacheWrite(_) if kv == Kv::Q8 => noise::INT8,
        _ if device == DeviceKind::Reference => 0.0,
        Op::CacheWrite(_) => noise::of_encoding(noise::cache_encoding(kv)),
        Op::Attend(_) if kv.is_wide() => noise::F32,
        Op::Linear(_) if format.is_some_and(Format::is_wide) => noise::F32,
        Op::Linear(_) if run.on_cpu && format.is_some_and(Format::is_integer) => noise::INT8,
        _ if op.rounds_input() => noise::BF16,
        _ => 0.0,
    }
}

/// The noise at each node: that of the noisiest path to it, along which each weight, matmul and attention adds `added`.
pub(super) fn accumulated_noise(graph: &Graph, added: impl Fn(NodeId) -> f64) -> Vec<f64> {
    let mut noises = vec![noise::F32; graph.node_count()];
    for id in graph.ids() {
        let inherited = graph[id].inputs.iter().map(|input| noises[input.0]).fold(noise::F32, f64::max);
        let rounds = graph[id].op.rounds_input()
            || matches!(graph[id].op, Op::CacheWrite(_) | Op::Lookup(_) | Op::Tensor(_) | Op::Ngram(_));
        noises[id.0] = if rounds { noise::together([inherited, noise::F32, added(id)]) } else { inherited };
    }
    noises
}
