//! Judges two traces: which landmark is the first to be wrong or, if none is, whether a fault could hide in the noise.

use anyhow::Result;
use hipc_dispatch::noise;
use hipc_ir::NodeId;
use hipc_ir::format::Float;
use hipc_ir::graph::Op;

use super::blame::Evidence;
use super::limits::{Errors, Limits, MEDIAN_MARGIN, accumulated_noise, format_of, rounding_noise};
use super::{Args, forms};
use crate::analysis::landmarks::{Kind, Landmark};
use crate::analysis::run::{Imitation, Run, Tapes};
use crate::analysis::ties::Ties;
use crate::analysis::trace::Trace;
use crate::analysis::trail::Trail;
use crate::analysis::verdict::{Finding, Verdict, in_brief};

/// A residual or logits this far from the other run's prove nothing, even if rounding would explain it.
const TOO_NOISY: f64 = 0.1;
/// How near two of a router's scores must be for f32 to order them either way, and for fewer bits to.
pub(super) const EXACT_TIE: f32 = 1e-4;
const ROUNDED_TIE: f32 = 0.05;

/// What is known of the other run's rounding.
#[derive(Clone, Copy)]
pub(super) enum Theirs<'a> {
    /// It is ours, so the two runs must have equal bits.
    Same,
    /// It has every value in this float.
    Float(Float),
    /// It adds so much noise at each weight, matmul or attention.
    Noise(&'a dyn Fn(NodeId) -> f64),
}

/// Our run, and what is known of the run that it is held against.
#[derive(Clone)]
pub(super) struct Comparison<'a> {
    pub args: &'a Args,
    pub ours: Run<'a>,
    pub landmarks: &'a [Landmark],
    /// The other run's name.
    pub against: &'a str,
    pub theirs: Theirs<'a>,
    /// Each of the other run's values by its own name, with the landmarks that stand for it.
    pub their_values: &'a [(String, Vec<String>)],
    pub trail: Option<Trail<'a>>,
}

/// A trace, and the one that it should match.
#[derive(Clone, Copy)]
struct Traces<'a> {
    found: &'a Trace,
    expected: &'a Trace,
}

/// One landmark that both traces have.
pub(super) struct Judged<'a> {
    pub landmark: &'a Landmark,
    pub limits: Limits,
    pub finding: Finding,
    /// The median row's error from rounding alone, if that was measured.
    measured: Option<f64>,
}

impl Theirs<'_> {
    fn noise(self, node: NodeId) -> f64 {
        match self {
            Self::Same | Self::Float(Float::F32) => 0.0,
            // Such a run rounds after every operation: about four times for each matmul.
            Self::Float(Float::F16) => 2.0 * noise::F16,
            Self::Float(Float::Bf16) => 2.0 * noise::BF16,
            Self::Noise(noise) => noise(node),
        }
    }

    fn has_16_bits(self) -> bool {
        matches!(self, Self::Float(Float::F16 | Float::Bf16))
    }
}

impl<'a> Comparison<'a> {
    /// Whether neither run rounds to less than f32, or both round alike.
    fn is_sharp(&self) -> bool {
        match self.theirs {
            Theirs::Same => true,
            Theirs::Float(float) => float == Float::F32 && self.ours.is_exact(),
            Theirs::Noise(_) => false,
        }
    }

    /// Whether the limits follow from the noise, and not from a flag or from a promise of equal bits.
    fn follows_noise(&self) -> bool {
        self.args.tolerance.is_none() && !matches!(self.theirs, Theirs::Same)
    }

    /// Whether our run rounds, so that the reference could be held to narrower limits.
    pub fn wants_second_look(&self) -> bool {
        self.follows_noise() && !self.ours.is_exact()
    }

    pub fn judge(&self, found: &Trace, expected: &Trace) -> Result<Verdict> {
        let graph = &self.ours.loaded.model.graph;
        let traces = Traces { found, expected };
        let mut all = self.judge_each(traces, None);
        // Some models amplify rounding far more than others. Before blaming one, see what rounding alone does to it. That
        // is also the only way to tell whether the wide limits of a run in 16 bits hide anything.
        let is_wrong = |judged: &Judged| judged.finding.is_wrong();
        let measures = self.follows_noise() && (all.iter().any(is_wrong) || self.theirs.has_16_bits());
        if measures {
            let [rounded, exact] = self.with_and_without_rounding(traces)?;
            all = self.judge_each(traces, Some(Traces { found: &rounded, expected: &exact }));
        }

        let only_in_form = forms::only_in_form(graph, &all, |judged| found.rows_beside(expected, judged.landmark));
        let mut other_forms = Vec::new();
        let mut counted = Vec::new();
        for (judged, is_only_in_form) in all.iter().zip(only_in_form) {
            if is_only_in_form {
                other_forms.push(judged.landmark.name.clone());
            } else {
                counted.push(judged);
            }
        }
        let run = self.ours.on_reference(Imitation { ties: self.ties(expected), ..Imitation::default() });
        let fault = Evidence { run, found, expected, trail: self.trail, judged: &counted }.fault()?;
        let findings = Vec::from_iter(counted.iter().map(|judged| judged.finding.clone()));
        let mut verdict = Verdict::new(graph, self.against.into(), &findings, fault);
        self.set_coverage(&mut verdict, &all);
        if let Some(doubt) = all.iter().find_map(|judged| self.doubt(judged)) {
            verdict.doubt(doubt);
        }
        if !other_forms.is_empty() {
            let names = in_brief(&other_forms);
            verdict.notes.push(format!("these differ only in form, since what follows from them agrees: {names}"));
        }
        if measures {
            verdict
                .notes
                .push("the noise is at least what rounding like that of the two runs did to the reference".into());
        }
        Ok(verdict)
    }

    /// How the reference breaks a near tie: as the run that it stands for.
    fn ties<'t>(&self, as_in: &'t Trace) -> Option<Ties<'t>> {
        Some(Ties { as_in, within: if self.is_sharp() { EXACT_TIE } else { ROUNDED_TIE } })
    }

    /// Our run on the reference: with the rounding of both runs, and with none.
    fn with_and_without_rounding(&self, traces: Traces) -> Result<[Trace; 2]> {
        let tapes = if traces.found.on_cpu { Tapes::Cpu } else { Tapes::Gpu };
        let tapes = (!self.ours.is_exact()).then_some(tapes);
        let float = if let Theirs::Float(float) = self.theirs { float } else { Float::F32 };
        let rounding = Imitation { tapes, float: Some(float), ties: self.ties(traces.found) };
        let exactly = Imitation { ties: self.ties(traces.expected), ..Imitation::default() };
        let rounded = self.ours.on_reference(rounding).record(self.landmarks)?;
        let exact = self.ours.on_reference(exactly).record(self.landmarks)?;
        Ok([rounded, exact])
    }

    /// For each node, the noise that the dtypes of both runs predict.
    fn predicted_noise(&self, found: &Trace) -> Vec<f64> {
        let loaded = self.ours.loaded;
        let graph = &loaded.model.graph;
        if matches!(self.theirs, Theirs::Same) {
            return vec![0.0; graph.node_count()];
        }
        accumulated_noise(graph, |node| {
            let ours = rounding_noise(self.ours.settings.device, found, &graph[node].op, format_of(loaded, node));
            noise::together([ours, self.theirs.noise(node)])
        })
    }

    /// Whether `--ignore` names a landmark, by the program's name for it or by the other run's.
    fn is_ignored(&self, landmark: &Landmark) -> bool {
        let mut theirs = self.their_values.iter().filter(|(_, landmarks)| landmarks.contains(&landmark.name));
        !self.args.ignore.is_empty()
            && (self.args.ignores(&landmark.name) || theirs.any(|(name, _)| self.args.ignores(name)))
    }

    /// `simulated` holds the reference with rounding against the reference without. Where those two are further apart
    /// than was predicted, the limits widen.
    fn judge_each(&self, traces: Traces, simulated: Option<Traces>) -> Vec<Judged<'a>> {
        let graph = &self.ours.loaded.model.graph;
        let noises = self.predicted_noise(traces.found);
        let is_router = |op: &Op| matches!(op, Op::ChooseKeys(_)) || matches!(op, Op::Row(op) if op.chooses_indices());
        let first_router = graph.ids().find(|&id| is_router(&graph[id].op));
        let mut all = Vec::new();
        for landmark in self.landmarks.iter().filter(|landmark| !self.is_ignored(landmark)) {
            // Rounding can tip a close choice of experts, which changes that row outright.
            let may_tip = !self.is_sharp() && first_router.is_some_and(|router| router <= landmark.node);
            let errors_in =
                |traces: Traces| Some(Errors::new(traces.found.errors(traces.expected, landmark)?, may_tip));
            let Some(errors) = errors_in(traces) else { continue };
            let measured = simulated.and_then(errors_in).filter(|errors| errors.worst.error.is_finite());
            let mut limits =
                Limits::new(&landmark.kind, noises[landmark.node.0], measured.unwrap_or_default(), may_tip);
            if let Some(tolerance) = self.args.tolerance.filter(|_| landmark.kind != Kind::Chosen || !may_tip) {
                limits = Limits { median: tolerance.into(), worst: tolerance.into(), ..limits };
            }
            let finding = limits.finding(landmark, errors);
            all.push(Judged { landmark, limits, finding, measured: measured.map(|errors| errors.median) });
        }
        all
    }

    /// Why it proves nothing that a landmark is within its limit, if that is so.
    fn doubt(&self, judged: &Judged) -> Option<String> {
        let Finding { what, error, .. } = &judged.finding;
        if judged.landmark.kind != Kind::Outer || !self.follows_noise() {
            return None;
        }
        if *error > TOO_NOISY {
            return Some(format!("{what} is off by {error:.1e}. Rounding may explain that, but so may a fault"));
        }
        let measured = judged.measured.filter(|_| self.theirs.has_16_bits())?;
        let cause = format!(
            "{what} is off by {error:.1e}, which 16 bits allow, but rounding moved the reference by {measured:.1e}"
        );
        (*error > MEDIAN_MARGIN * measured.max(self.theirs.noise(judged.landmark.node))).then_some(cause)
    }

    fn set_coverage(&self, verdict: &mut Verdict, all: &[Judged]) {
        let judged =
            std::collections::HashSet::<&str>::from_iter(all.iter().map(|judged| judged.landmark.name.as_str()));
        let is_compared = |landmarks: &[String]| landmarks.iter().any(|name| judged.contains(name.as_str()));
        let left_out = self.their_values.iter().filter(|(_, landmarks)| !is_compared(landmarks));
        let left_out = Vec::from_iter(left_out.map(|(name, _)| name.clone()));
        verdict.set_coverage(self.their_values.len() - left_out.len(), left_out);
    }
}
