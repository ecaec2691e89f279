//! Against a whole other run, at the values that both have. Errors add up along the way here, and so does the noise.

use std::collections::HashMap;
use std::ops::ControlFlow;

use anyhow::{Result, ensure};
use hipc_dispatch::FEW_ROWS;
use hipc_dispatch::{Capacity, Overlap, Request, Sampling, Settings, lens, noise};
use hipc_ir::format::Format;
use hipc_ir::graph::Graph;
use hipc_ir::syntax::ContainerKind;
use hipc_ir::{NodeId, TensorId};
use hipc_runtime::{Draft, Loaded};

use super::Args;
use super::comparison::{Comparison, format_of, rounding_noise, tensor_of};
use crate::analysis::landmarks::{self, LOGITS, Landmark};
use crate::analysis::stats::Softmax;
use crate::analysis::tensor_file::Reader;
use crate::analysis::trace::{Run, Trace};
use crate::analysis::verdict::Verdict;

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
    Ok(Run { loaded, settings, batches: args.batches(tokens), rounding: None })
}

fn all_landmarks(loaded: &Loaded) -> Vec<Landmark> {
    landmarks::all(&loaded.model.graph, loaded.checkpoint.kind == ContainerKind::Gguf)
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
    let landmarks = landmarks::layers(&loaded.model.graph);
    let [ours, theirs] = ways.map(|way| {
        let mut changed = usual.clone();
        changed.settings.graphs = way.graphs;
        changed.settings.overlap = way.overlap;
        changed
    });
    let found = ours.record(&landmarks)?;
    let expected = theirs.record(&landmarks)?;
    let comparison = Comparison { args, ours, landmarks, theirs: None };
    let mut verdict = comparison.judge(&found, &expected, against.into())?;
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
        Run { loaded, settings: settings.clone(), batches, rounding: None }
    });
    let landmarks = all_landmarks(loaded);
    let found = ours.record(&landmarks)?;
    let expected = theirs.record(&landmarks)?;

    // Only a GPU's kernels for many rows give other bits than those for one.
    let largest_batch = our_rows.max(rows).min(prompt.len());
    let same_bits = settings.lowering.exact || largest_batch <= FEW_ROWS || !found.on_gpu;
    let their_noise: &dyn Fn(NodeId) -> f64 = &|_| noise::BF16;
    let comparison = Comparison { args, ours, landmarks, theirs: if same_bits { None } else { Some(their_noise) } };
    let mut verdict = comparison.judge(&found, &expected, format!("{rows} row(s) a step"))?;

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
    let landmarks = all_landmarks(loaded);
    let found = ours.record(&landmarks)?;
    let expected = run(args, other, tokens)?.record(&all_landmarks(other))?;

    let their_formats = formats_by_name(other);
    let settings = ours.settings.clone();
    let their_noise = |node: NodeId| {
        let name = tensor_of(graph, node).map(|tensor| graph.tensors[tensor].name.as_str());
        let their_format = name.and_then(|name| their_formats.get(name).copied());
        let rounding = rounding_noise(&settings, expected.on_cpu, &graph[node].op, their_format);
        match (format_of(loaded, node), their_format) {
            // In two formats, each copy of a weight has an error of its own. In one format they have the same.
            (Some(own), Some(its)) if own != its => {
                noise::together([rounding, noise::of_format(own), noise::of_format(its)])
            }
            _ => rounding,
        }
    };
    let comparison = Comparison { args, ours, landmarks, theirs: Some(&their_noise) };
    let mut verdict = comparison.judge(&found, &expected, args.against.clone())?;
    add_kls(&mut verdict, other, &found, &expected, tokens.len());
    Ok(verdict)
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
pub(super) fn dump(args: &Args, loaded: &Loaded, tokens: &[u32], dump: &Reader) -> Result<Verdict> {
    let mut landmarks = all_landmarks(loaded);
    let expected = Trace::read(dump, loaded, &landmarks, tokens.len())?;
    landmarks.retain(|landmark| expected.values.contains_key(&landmark.name));
    // A run in 16 bits rounds after every operation: about four times for each matmul.
    let unit = 2.0 * noise::of_format(Format::Float(dump.float(LOGITS)?));
    let their_noise = |_: NodeId| unit;
    let ours = run(args, loaded, tokens)?;
    let has_modules = landmarks.iter().any(|landmark| landmark.name.ends_with(".input"));
    let found = ours.record(&landmarks)?;
    let comparison = Comparison { args, ours, landmarks, theirs: Some(&their_noise) };
    let mut verdict = comparison.judge(&found, &expected, args.against.clone())?;
    if verdict.agree {
        return Ok(verdict);
    }
    if !has_modules {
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
