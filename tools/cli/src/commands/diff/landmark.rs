//! Against a whole other run, at the values that both have. Errors add up along the way here, and so does the noise.

use std::collections::HashMap;
use std::ops::ControlFlow;

use anyhow::{Result, ensure};
use hipc_dispatch::{Capacity, FEW_ROWS, Overlap, Request, Sampling, Settings, lens, noise};
use hipc_ir::format::{Float, Format};
use hipc_ir::graph::Graph;
use hipc_ir::syntax::ContainerKind;
use hipc_ir::{NodeId, TensorId};
use hipc_runtime::{Draft, Loaded};

use super::Args;
use super::comparison::{Comparison, EXACT_TIE, Theirs};
use super::limits::{format_of, rounding_noise, tensor_of};
use crate::analysis::dump::Dump;
use crate::analysis::landmarks::{self, Kind, LOGITS, Landmark};
use crate::analysis::run::{Imitation, Run};
use crate::analysis::stats::Softmax;
use crate::analysis::tensor_file::Reader;
use crate::analysis::ties::Ties;
use crate::analysis::trace::Trace;
use crate::analysis::trail::Trail;
use crate::analysis::verdict::{Outcome, Verdict};

/// Tokens that `rows=R` generates after the prompt.
const CONTINUATION: usize = 16;
/// The last rows, whose residuals are read through the head for each layer's KL.
const LENS_ROWS: usize = 8;

/// How a GPU starts a tape's launches.
#[derive(Clone, Copy)]
struct Launching {
    /// Whether it replays captured graphs.
    graphs: bool,
    overlap: Overlap,
}

/// The run that the flags describe.
fn run<'a>(args: &Args, loaded: &'a Loaded, tokens: &'a [u32]) -> Result<Run<'a>> {
    let settings = args.settings(loaded, tokens.len())?;
    Ok(Run::new(loaded, settings, args.batches(loaded, tokens)))
}

pub(super) fn all_landmarks(loaded: &Loaded) -> Vec<Landmark> {
    landmarks::all(&loaded.model.graph, loaded.checkpoint.kind == ContainerKind::Gguf)
}

/// The values of a run that has these landmarks, each of which stands for our own of that name.
fn by_own_names(landmarks: &[Landmark]) -> Vec<(String, Vec<String>)> {
    landmarks.iter().map(|landmark| (landmark.name.clone(), vec![landmark.name.clone()])).collect()
}

/// Captured graphs, against launches that are made one by one.
pub(super) fn direct(args: &Args, loaded: &Loaded, tokens: &[u32]) -> Result<Verdict> {
    let ours = Launching { graphs: true, overlap: Overlap::On };
    let theirs = Launching { graphs: false, overlap: Overlap::On };
    launched_otherwise(args, loaded, tokens, "direct launches", [ours, theirs])
}

/// Launches that overlap under stress, against launches that wait for each other.
pub(super) fn serial(args: &Args, loaded: &Loaded, tokens: &[u32]) -> Result<Verdict> {
    let ours = Launching { graphs: true, overlap: Overlap::Stressed };
    let theirs = Launching { graphs: true, overlap: Overlap::Off };
    launched_otherwise(args, loaded, tokens, "launches that do not overlap", [ours, theirs])
}

/// Two runs that differ only in how they launch, and so must have equal bits. `ways` has ours, and then the other.
fn launched_otherwise(
    args: &Args,
    loaded: &Loaded,
    tokens: &[u32],
    against: &str,
    ways: [Launching; 2],
) -> Result<Verdict> {
    let usual = run(args, loaded, tokens)?;
    let landmarks = &landmarks::layers(&loaded.model.graph);
    let [ours, theirs] = ways.map(|way| {
        let mut changed = usual.clone();
        changed.settings.graphs = way.graphs;
        changed.settings.overlap = way.overlap;
        changed
    });
    let found = ours.record(landmarks)?;
    let expected = theirs.record(landmarks)?;
    let their_values = &by_own_names(landmarks);
    let comparison = Comparison { args, ours, landmarks, against, theirs: Theirs::Same, their_values, trail: None };
    let mut verdict = comparison.judge(&found, &expected)?;
    if !found.on_gpu {
        verdict.notes.push("this device has no graphs, so both runs launched directly".into());
    }
    Ok(verdict)
}

/// A prompt in large batches, against the same prompt in batches of `rows`. Both runs then go on token by token,
/// with the continuation that batches of `rows` give.
pub(super) fn rows(args: &Args, loaded: &Loaded, prompt: &[u32], rows: usize) -> Result<Verdict> {
    let context = loaded.context(args.device.context, prompt.len(), CONTINUATION)?;
    let settings = args.device.settings(context);
    let continuation = greedy_continuation(loaded, prompt, &Settings { batch_rows: Some(rows), ..settings.clone() })?;
    // The last token is only predicted, and never runs.
    let decoded = &continuation[..continuation.len() - 1];
    let our_rows = args.rows.unwrap_or(2048);
    let [ours, theirs] = [our_rows, rows].map(|rows| {
        let batches = prompt.chunks(rows).chain(decoded.chunks(1)).collect();
        Run::new(loaded, settings.clone(), batches)
    });
    let landmarks = &all_landmarks(loaded);
    let found = ours.record(landmarks)?;
    let expected = theirs.record(landmarks)?;

    // Only a GPU's kernels for many rows give other bits than those for one.
    let largest_batch = our_rows.max(rows).min(prompt.len());
    let same_bits = settings.lowering.exact || largest_batch <= FEW_ROWS || !found.on_gpu;
    let theirs = if same_bits { Theirs::Same } else { Theirs::Noise(&|_| noise::BF16) };
    let against = &format!("{rows} row(s) a step");
    let their_values = &by_own_names(landmarks);
    let comparison = Comparison { args, ours, landmarks, against, theirs, their_values, trail: None };
    let mut verdict = comparison.judge(&found, &expected)?;

    let predictions = found.values[LOGITS].chunks(loaded.model.graph.vocabulary()).skip(prompt.len() - 1);
    let chosen = predictions.map(|logits| Softmax::new(logits).best);
    let same = chosen.zip(&continuation).take_while(|&(chosen, &token)| chosen == token as usize).count();
    verdict.notes.push(format!("the continuations share their first {same} of {} tokens", continuation.len()));
    Ok(verdict)
}

fn greedy_continuation(loaded: &Loaded, prompt: &[u32], settings: &Settings) -> Result<Vec<u32>> {
    let request = Request::new(prompt.to_vec(), Sampling::GREEDY, CONTINUATION);
    let mut scheduler = Draft::default().scheduler(loaded, settings, Capacity::ONE)?;
    let generated = scheduler.generate(request, |_| ControlFlow::Continue(()));
    Ok(loaded.blame(generated)?.tokens)
}

/// Against other weights or another program, on the same device.
pub(super) fn model(args: &Args, loaded: &Loaded, tokens: &[u32], other: &Loaded) -> Result<Verdict> {
    let graph = &loaded.model.graph;
    let own = geometry(graph);
    let its = geometry(&other.model.graph);
    ensure!(own == its, "{} is another model: it has {its}, and this one {own}", args.against);
    let ours = run(args, loaded, tokens)?;
    let landmarks = &all_landmarks(loaded);
    let found = ours.record(landmarks)?;
    let its_run = run(args, other, tokens)?;
    let its_landmarks = &all_landmarks(other);
    let expected = its_run.record(its_landmarks)?;

    let their_formats = formats_by_name(other);
    let their_format = |node: NodeId| their_formats.get(graph.tensors[tensor_of(graph, node)?].name.as_str()).copied();
    // In two formats, each copy of a weight has an error of its own. In one format they have the same.
    let storage_noise = |node: NodeId| match (format_of(loaded, node), their_format(node)) {
        (Some(own), Some(its)) if own != its => noise::together([noise::of_format(own), noise::of_format(its)]),
        _ => 0.0,
    };
    let device = ours.settings.device;
    let their_noise = |node: NodeId| {
        noise::together([rounding_noise(device, &expected, &graph[node].op, their_format(node)), storage_noise(node)])
    };
    let has_same_formats = graph.ids().all(|node| storage_noise(node) == 0.0);
    let theirs =
        if has_same_formats && ours.is_exact() { Theirs::Float(Float::F32) } else { Theirs::Noise(&their_noise) };
    let their_values = &by_own_names(its_landmarks);
    let comparison = Comparison { args, ours, landmarks, against: &args.against, theirs, their_values, trail: None };

    let mut verdict = comparison.judge(&found, &expected)?;
    // Equal logits need no second look.
    if has_same_formats && comparison.wants_second_look() && found.values[LOGITS] != expected.values[LOGITS] {
        let exact = its_run.on_reference(Imitation::default()).record(its_landmarks)?;
        verdict = second_look(&comparison, &exact, verdict)?;
    }
    add_kls(&mut verdict, other, &found, &expected, tokens.len());
    Ok(verdict)
}

/// Our run, with near ties broken as the `expected` run broke them if it is on the reference.
fn following<'a>(run: Run<'a>, expected: &'a Trace) -> Run<'a> {
    let ties = Some(Ties { as_in: expected, within: EXACT_TIE });
    Run { imitation: Imitation { ties, ..Imitation::default() }, ..run }
}

/// A device's rounding can hide a fault of the program, or blur its place. So the program is judged again on the
/// reference, against a run that is `exact` too. `on_device` is the verdict so far.
fn second_look(comparison: &Comparison, exact: &Trace, mut on_device: Verdict) -> Result<Verdict> {
    let ours = following(comparison.ours.on_reference(Imitation::default()), exact);
    let found = ours.record(comparison.landmarks)?;
    let sharp = Comparison { ours, theirs: Theirs::Float(Float::F32), ..comparison.clone() };
    let mut on_reference = sharp.judge(&found, exact)?;
    if on_reference.outcome() != Outcome::Agrees {
        on_reference.notes.push("these figures are from `reference`, which rounds less than this device".into());
        return Ok(on_reference);
    }
    let next = match on_device.outcome() {
        Outcome::Agrees => "",
        Outcome::Differs | Outcome::Inconclusive => ": `--against reference` holds each of this device's kernels to it",
    };
    on_device.notes.push(format!("on `reference`, the program agrees to within the noise of f32{next}"));
    Ok(on_device)
}

/// What two models must have in common to be compared, in words.
fn geometry(graph: &Graph) -> String {
    let layers = graph.hidden.len();
    let width = graph.hidden.first().map_or(0, |&first| graph[first].len);
    format!("{layers} layers of width {width} and {} tokens", graph.vocabulary())
}

fn formats_by_name(loaded: &Loaded) -> HashMap<&str, Format> {
    let tensors = loaded.model.graph.tensors.iter().enumerate();
    tensors.map(|(id, tensor)| (tensor.name.as_str(), loaded.model.weights.format(TensorId(id)))).collect()
}

/// Both runs' residuals go through the `other` model's head, so a layer's KL is that of its residual alone.
fn add_kls(verdict: &mut Verdict, other: &Loaded, found: &Trace, expected: &Trace, tokens: usize) {
    let vocabulary = other.model.graph.vocabulary();
    let rows = LENS_ROWS.min(tokens);
    let found_by_layer = through_head(other, found, tokens, rows);
    let expected_by_layer = through_head(other, expected, tokens, rows);
    let by_layer = mean_kls(&found_by_layer, &expected_by_layer, vocabulary, rows);
    let of_logits = mean_kls(&found.values[LOGITS], &expected.values[LOGITS], vocabulary, tokens);
    verdict.set_kl(&by_layer, of_logits[0]);
}

/// The logits that a model's head makes of the last `rows` of a trace's `tokens` residuals, layer after layer. There
/// are none if the head cannot read those residuals.
fn through_head(loaded: &Loaded, trace: &Trace, tokens: usize, rows: usize) -> Vec<f32> {
    let graph = &loaded.model.graph;
    let mut residuals: Vec<Vec<f32>> = Vec::new();
    for layer in 0..graph.hidden.len() {
        let all = &trace.values[&format!("hidden.{layer}")];
        let last_rows = all.rchunks(all.len() / tokens).take(rows);
        residuals.extend(last_rows.map(<[f32]>::to_vec));
    }
    let head_width = graph.hidden.last().map(|&last| graph[last].len);
    if residuals.iter().any(|row| Some(row.len()) != head_width) {
        return Vec::new();
    }
    lens(graph.clone(), loaded.model.weights.clone(), residuals).unwrap_or_default().concat()
}

/// The mean of KL(expected ‖ found) over each group of `rows` rows of logits.
fn mean_kls(found: &[f32], expected: &[f32], vocabulary: usize, rows: usize) -> Vec<f64> {
    let pairs = found.chunks(vocabulary).zip(expected.chunks(vocabulary));
    let kls: Vec<f64> = pairs.map(|(found, expected)| Softmax::new(expected).kl(&Softmax::new(found))).collect();
    kls.chunks(rows).map(|group| group.iter().sum::<f64>() / rows as f64).collect()
}

/// Against the values that some other run recorded.
pub(super) fn dump(args: &Args, loaded: &Loaded, tokens: &[u32], file: &Reader) -> Result<Verdict> {
    let mut landmarks = all_landmarks(loaded);
    let dump = Dump::read(file, loaded, &landmarks, tokens.len())?;
    let expected = &dump.trace;
    // Each tap costs memory, so a dump of residuals gets no others.
    let is_stored = |landmark: &Landmark| expected.values.contains_key(&landmark.name);
    if !landmarks.iter().any(|landmark| landmark.kind != Kind::Outer && is_stored(landmark)) {
        landmarks.retain(is_stored);
    }
    let float = file.float(LOGITS)?;
    let ours = following(run(args, loaded, tokens)?, expected);
    let found = ours.record(&landmarks)?;
    let comparison = Comparison {
        args,
        ours,
        landmarks: &landmarks,
        against: &args.against,
        theirs: Theirs::Float(float),
        their_values: &Vec::from_iter(dump.values.clone()),
        trail: Trail::of(file),
    };
    let mut verdict = comparison.judge(&found, expected)?;
    if float == Float::F32 && comparison.wants_second_look() {
        verdict = second_look(&comparison, expected, verdict)?;
    }
    if verdict.outcome() == Outcome::Agrees {
        return Ok(verdict);
    }
    if float != Float::F32 {
        verdict.notes.push("a dump in f32 would allow far narrower limits".into());
    }
    if !dump.has_modules() && verdict.outcome() == Outcome::Differs {
        verdict.notes.push("a dump with each module's values would narrow this down to one step".into());
    }
    if has_quantized_weights(loaded) {
        let hint = "these weights are quantized: if the dump is of their source, compare with those weights instead";
        verdict.notes.push(hint.into());
    }
    Ok(verdict)
}

fn has_quantized_weights(loaded: &Loaded) -> bool {
    let model = &loaded.model;
    (0..model.graph.tensors.len()).any(|id| matches!(model.weights.format(TensorId(id)), Format::Quantized(_)))
}
