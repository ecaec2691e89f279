//! Against a whole other run, at the values that both have. Errors add up along the way here, and so does the noise.

use std::collections::{BTreeSet, HashMap};
use std::ops::ControlFlow;

use anyhow::{Result, ensure};
use hipc_dispatch::{Capacity, DeviceKind, Overlap, Request, Sampling, Settings, lens, noise};
use hipc_ir::format::Format;
use hipc_ir::graph::Op;
use hipc_ir::lower::FEW_ROWS;
use hipc_ir::syntax::ContainerKind;
use hipc_ir::tape::Kv;
use hipc_ir::{NodeId, TensorId};

use super::Args;
use crate::analysis::landmarks::{self, LOGITS, Landmark};
use crate::analysis::stats::Softmax;
use crate::analysis::tensor_file::Reader;
use crate::analysis::trace::{Run, Trace, accumulated_noise};
use crate::analysis::verdict::{Finding, Verdict};
use crate::draft::DraftArgs;
use crate::load::Loaded;

/// How many times the noise the median row may be off, and the worst.
const MARGINS: [f64; 2] = [4.0, 12.0];
/// Rows this far apart have little in common, whatever the dtypes.
const UNRELATED: f64 = 0.8;
const CONTINUATION: usize = 16;
/// The last rows, whose residuals are read through the head for each layer's KL.
const LENS_ROWS: usize = 8;

struct Comparison<'a> {
    args: &'a Args,
    ours: Run<'a>,
    landmarks: Vec<Landmark>,
    /// What each weight, matmul or attention adds to the noise, besides our device's rounding. Without it, bits must be equal.
    theirs: Option<&'a dyn Fn(NodeId) -> f64>,
}

fn run<'a>(args: &Args, loaded: &'a Loaded, tokens: &'a [u32]) -> Result<Run<'a>> {
    Ok(Run { loaded, settings: args.settings(loaded, tokens.len())?, steps: args.steps(tokens), rounding: None })
}

fn all_landmarks(loaded: &Loaded) -> Vec<Landmark> {
    landmarks::all(&loaded.model.graph, loaded.checkpoint.kind == ContainerKind::Gguf)
}

/// The tensor that a node reads, and its format.
fn format_of(loaded: &Loaded, node: NodeId) -> Option<(TensorId, Format)> {
    let tensor = match loaded.model.graph[node].op {
        Op::Linear(tensor) | Op::Lookup(tensor) | Op::Tensor(tensor) => tensor,
        Op::Ngram(nth) => loaded.model.graph.ngrams[nth].table,
        _ => return None,
    };
    Some((tensor, loaded.model.weights.format(tensor)))
}

/// What a run adds at a node whose weights have this format.
fn rounding(settings: &Settings, on_cpu: bool, op: &Op, format: Option<Format>) -> f64 {
    match settings.device {
        _ if matches!(op, Op::CacheWrite(_)) && settings.lowering.kv == Kv::Q8 => noise::INT8,
        _ if !op.rounds_input() && !matches!(op, Op::CacheWrite(_)) => 0.0,
        DeviceKind::Reference => 0.0,
        _ if on_cpu && format.is_some_and(Format::is_integer) => noise::INT8,
        _ => noise::BF16,
    }
}

/// The median, and the worst but for the `excused`, with its position.
fn summary(errors: &[f64], excused: usize) -> [(f64, usize); 2] {
    let mut sorted: Vec<_> = errors.iter().copied().zip(0..).collect();
    sorted.sort_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(&a.1)));
    let finite = sorted.iter().all(|entry| entry.0.is_finite());
    [sorted[sorted.len() / 2], sorted[sorted.len() - 1 - if finite { excused } else { 0 }]]
}

impl Comparison<'_> {
    fn judge(&self, found: &Trace, expected: &Trace, against: String) -> Result<Verdict> {
        let graph = &self.ours.loaded.model.graph;
        let mut findings = self.findings(found, expected, None);
        let device = self.ours.settings.device;
        let mut measured = false;
        // Some models amplify rounding far more than others. Before blaming one, see what rounding alone does to it.
        if self.theirs.is_some()
            && device != DeviceKind::Reference
            && self.args.tolerance.is_none()
            && findings.iter().any(Finding::is_wrong)
        {
            let settings = Settings { device: DeviceKind::Reference, ..self.ours.settings.clone() };
            let plain = Run { settings, steps: self.ours.steps.clone(), ..self.ours };
            let exact = plain.record(&self.landmarks)?;
            let rounded = Run { rounding: Some(!found.on_cpu), ..plain }.record(&self.landmarks)?;
            (findings, measured) = (self.findings(found, expected, Some((&rounded, &exact))), true);
        }
        let compared: BTreeSet<_> = findings.iter().map(|finding| finding.node).collect();
        let mut verdict = Verdict::new(graph, against, &findings, |wrong| {
            let mut suspects = BTreeSet::new();
            let mut open = graph[wrong.node].inputs.clone();
            while let Some(id) = open.pop() {
                if !compared.contains(&id) && graph.layer_of(id) == graph.layer_of(wrong.node) && suspects.insert(id) {
                    open.extend(&graph[id].inputs);
                }
            }
            (suspects.into_iter().collect(), Vec::new())
        });
        verdict.notes.extend(
            measured.then(|| "the noise is at least what rounding like this device did to the reference".into()),
        );
        Ok(verdict)
    }

    fn findings(&self, found: &Trace, expected: &Trace, simulated: Option<(&Trace, &Trace)>) -> Vec<Finding> {
        let loaded = self.ours.loaded;
        let settings = &self.ours.settings;
        let rows = self.ours.steps.concat().len();
        let graph = &loaded.model.graph;
        let added = |theirs: &dyn Fn(NodeId) -> f64, node| {
            noise::together([
                rounding(settings, found.on_cpu, &graph[node].op, format_of(loaded, node).map(|found| found.1)),
                theirs(node),
            ])
        };
        let noises = self.theirs.map(|theirs| accumulated_noise(graph, |node| added(theirs, node)));
        let first_router = graph
            .ids()
            .find(|&id| matches!(graph[id].op, Op::Row(hipc_ir::op::RowOp::TopK { .. }) | Op::ChooseKeys { .. }));
        let finding = |landmark: &Landmark| {
            let mut noise = noises.as_ref().map_or(0.0, |noises| noises[landmark.node.0]);
            // Rounding can tip a close choice of experts, which changes that row outright.
            let excused = if noise > noise::BF16 && first_router.is_some_and(|router| router < landmark.node) {
                rows / 10
            } else {
                0
            };
            let [(median, _), (worst, position)] = summary(&found.errors(expected, &landmark.name, rows)?, excused);
            let seen = simulated
                .and_then(|(rounded, exact)| rounded.errors(exact, &landmark.name, rows))
                .map(|errors| summary(&errors, excused));
            let [seen_median, seen_worst] =
                seen.filter(|seen| seen[1].0.is_finite()).map_or([0.0; 2], |seen| seen.map(|entry| entry.0));
            noise = noise.max(seen_median);
            let own = [(MARGINS[0] * noise).min(UNRELATED), (MARGINS[1] * noise).max(MARGINS[0] * seen_worst)];
            let limits = self.args.tolerance.map_or(own, |tolerance| [f64::from(tolerance); 2]);
            let (error, limit, rows) = match median > limits[0] || worst <= limits[1] {
                true => (median, limits[0], "in the median row".into()),
                false => (worst, limits[1], format!("at position {position}")),
            };
            Some(Finding { node: landmark.node, what: format!("`{}`", landmark.name), error, rows, noise, limit })
        };
        self.landmarks.iter().filter_map(finding).collect()
    }
}

pub(super) fn direct(args: &Args, loaded: &Loaded, tokens: &[u32]) -> Result<Verdict> {
    launched_otherwise(args, loaded, tokens, "direct launches", [(true, Overlap::On), (false, Overlap::On)])
}

pub(super) fn serial(args: &Args, loaded: &Loaded, tokens: &[u32]) -> Result<Verdict> {
    launched_otherwise(
        args,
        loaded,
        tokens,
        "launches that do not overlap",
        [(true, Overlap::Stressed), (true, Overlap::Off)],
    )
}

/// `ways` says whether each run has graphs, and how its launches overlap.
fn launched_otherwise(
    args: &Args,
    loaded: &Loaded,
    tokens: &[u32],
    against: &str,
    ways: [(bool, Overlap); 2],
) -> Result<Verdict> {
    let usual = run(args, loaded, tokens)?;
    let landmarks = landmarks::layers(&loaded.model.graph);
    let [ours, theirs] = ways.map(|(graphs, overlap)| Run {
        settings: Settings { graphs, overlap, ..usual.settings.clone() },
        steps: usual.steps.clone(),
        ..usual
    });
    let found = ours.record(&landmarks)?;
    let expected = theirs.record(&landmarks)?;
    let mut verdict = Comparison { args, ours, landmarks, theirs: None }.judge(&found, &expected, against.into())?;
    verdict.notes.extend((!found.on_gpu).then(|| "this device has no graphs, so both runs launched directly".into()));
    Ok(verdict)
}

/// The prompt goes in both ways, and the continuation that `rows` gives then follows it token by token.
pub(super) fn rows(args: &Args, loaded: &Loaded, prompt: &[u32], rows: usize) -> Result<Verdict> {
    let settings = args.device.settings(loaded.context(args.device.context, prompt.len(), CONTINUATION)?);
    let in_steps = Settings { batch_rows: Some(rows), ..settings.clone() };
    let request = Request::new(prompt.to_vec(), Sampling::GREEDY, CONTINUATION);
    let generated = loaded
        .scheduler(&DraftArgs::default(), &in_steps, Capacity::ONE)?
        .generate(request, |_| ControlFlow::Continue(()));
    let continuation = loaded.blame(generated)?.tokens;
    let batched = args.rows.unwrap_or(2048);
    let steps = |rows| prompt.chunks(rows).chain(continuation[..continuation.len() - 1].chunks(1)).collect();
    let [ours, theirs] =
        [batched, rows].map(|rows| Run { loaded, settings: settings.clone(), steps: steps(rows), rounding: None });
    let same_kernels = settings.lowering.exact || batched.max(rows).min(prompt.len()) <= FEW_ROWS;
    let landmarks = all_landmarks(loaded);
    let found = ours.record(&landmarks)?;
    let expected = theirs.record(&landmarks)?;
    let exact = same_kernels || !found.on_gpu;
    let comparison = Comparison { args, ours, landmarks, theirs: if exact { None } else { Some(&|_| noise::BF16) } };
    let mut verdict = comparison.judge(&found, &expected, format!("{rows} row(s) a step"))?;
    let chosen = found.values[LOGITS]
        .chunks(loaded.model.graph.vocabulary())
        .skip(prompt.len() - 1)
        .map(|logits| Softmax::new(logits).best);
    let same = chosen.zip(&continuation).take_while(|&(chosen, &token)| chosen == token as usize).count();
    verdict.notes.push(format!("the continuations share their first {same} of {} tokens", continuation.len()));
    Ok(verdict)
}

pub(super) fn model(args: &Args, loaded: &Loaded, tokens: &[u32], other: &Loaded) -> Result<Verdict> {
    let [own, its] = [loaded, other].map(|loaded| {
        let graph = &loaded.model.graph;
        format!(
            "{} layers of width {} and {} tokens",
            graph.hidden.len(),
            graph.hidden.first().map_or(0, |&first| graph[first].len),
            graph.vocabulary()
        )
    });
    ensure!(own == its, "{} is another model: it has {its}, and this one {own}", args.against);
    let ours = run(args, loaded, tokens)?;
    let landmarks = all_landmarks(loaded);
    let found = ours.record(&landmarks)?;
    let expected = run(args, other, tokens)?.record(&all_landmarks(other))?;
    let tensors = other.model.graph.tensors.iter().enumerate();
    let formats: HashMap<_, _> =
        tensors.map(|(id, tensor)| (&tensor.name, other.model.weights.format(TensorId(id)))).collect();
    let settings = ours.settings.clone();
    let theirs = |node| {
        let pair = format_of(loaded, node)
            .and_then(|(tensor, own)| Some([own, *formats.get(&loaded.model.graph.tensors[tensor].name)?]));
        let stored = pair.filter(|pair| pair[0] != pair[1]).map_or([0.0; 2], |pair| pair.map(noise::of_format));
        noise::together([
            rounding(&settings, expected.on_cpu, &loaded.model.graph[node].op, pair.map(|pair| pair[1])),
            stored[0],
            stored[1],
        ])
    };
    let mut verdict =
        Comparison { args, ours, landmarks, theirs: Some(&theirs) }.judge(&found, &expected, args.against.clone())?;

    // Both runs' residuals go through the other model's head, so a layer's KL is that of its residual alone.
    let graph = &other.model.graph;
    let rows = LENS_ROWS.min(tokens.len());
    let seen = |trace: &Trace| {
        let residuals = (0..graph.hidden.len()).flat_map(|layer| {
            let all = &trace.values[&format!("hidden.{layer}")];
            all.rchunks(all.len() / tokens.len()).take(rows).map(<[f32]>::to_vec)
        });
        let residuals: Vec<_> = residuals.collect();
        let alike = residuals.iter().all(|row| Some(row.len()) == graph.hidden.last().map(|&last| graph[last].len));
        alike
            .then(|| lens(graph.clone(), other.model.weights.clone(), residuals))
            .flatten()
            .unwrap_or_default()
            .concat()
    };
    let kls = |found: &[f32], expected: &[f32], rows: usize| {
        let each = Vec::from_iter(
            found
                .chunks(graph.vocabulary())
                .zip(expected.chunks(graph.vocabulary()))
                .map(|(q, p)| Softmax::new(p).kl(&Softmax::new(q))),
        );
        Vec::from_iter(each.chunks(rows).map(|kls| kls.iter().sum::<f64>() / rows as f64))
    };
    verdict.set_kl(
        &kls(&seen(&found), &seen(&expected), rows),
        kls(&found.values[LOGITS], &expected.values[LOGITS], tokens.len())[0],
    );
    Ok(verdict)
}

pub(super) fn dump(args: &Args, loaded: &Loaded, tokens: &[u32], dump: &Reader) -> Result<Verdict> {
    let mut landmarks = all_landmarks(loaded);
    let expected = Trace::read(dump, loaded, &landmarks, tokens.len())?;
    landmarks.retain(|landmark| expected.values.contains_key(&landmark.name));
    // A run in 16 bits rounds after every operation: about four times for each matmul.
    let unit = 2.0 * noise::of_format(Format::Float(dump.float(LOGITS)?));
    let ours = run(args, loaded, tokens)?;
    let modules = landmarks.iter().any(|landmark| landmark.name.ends_with(".input"));
    let found = ours.record(&landmarks)?;
    let mut verdict =
        Comparison { args, ours, landmarks, theirs: Some(&|_| unit) }.judge(&found, &expected, args.against.clone())?;
    let quantized = (0..loaded.model.graph.tensors.len())
        .any(|id| matches!(loaded.model.weights.format(TensorId(id)), Format::Quantized(_)));
    let hints = [
        (!modules, "a dump with each module's values would narrow this down to one step"),
        (quantized, "these weights are quantized: if the dump is of their source, compare with those weights instead"),
    ];
    let agree = verdict.agree;
    verdict.notes.extend(hints.into_iter().filter(|hint| hint.0 && !agree).map(|hint| hint.1.to_owned()));
    Ok(verdict)
}
