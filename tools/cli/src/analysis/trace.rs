//! A run's values at its landmarks, and how far two such records are apart.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use hipc_dispatch::{DeviceKind, Engine, Error, Feed, Probe, Sampling, Seen, Settings, Want, noise};
use hipc_ir::NodeId;
use hipc_ir::graph::{Graph, Op};
use hipc_ir::syntax::ContainerKind;
use hipc_runtime::Loaded;

use super::landmarks::{LOGITS, Landmark};
use super::tensor_file::Reader;
use crate::output::token_progress;

/// The values that one run, or a dump of one, has at its landmarks.
#[derive(Default)]
pub struct Trace {
    /// By a landmark's name: one row for each token.
    pub values: HashMap<String, Vec<f32>>,
    /// The only tokens that have logits, in a dump that keeps a sample.
    pub columns: Option<Vec<u32>>,
    /// Whether the CPU ran any of it.
    pub on_cpu: bool,
    /// Whether a GPU ran any of it.
    pub on_gpu: bool,
}

/// Whose tapes the reference imitates, by rounding where they do.
#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    Cpu,
    Gpu,
}

/// One way to run a model over some tokens.
#[derive(Clone)]
pub struct Run<'a> {
    pub loaded: &'a Loaded,
    pub settings: Settings,
    /// The tokens of each batch.
    pub batches: Vec<&'a [u32]>,
    /// Only for the reference, which by itself rounds nothing.
    pub rounding: Option<Rounding>,
}

impl Run<'_> {
    /// The tokens of all batches together.
    pub fn rows(&self) -> usize {
        self.batches.iter().map(|batch| batch.len()).sum()
    }

    pub fn record(&self, landmarks: &[Landmark]) -> Result<Trace> {
        let taps = landmarks.iter().map(|landmark| landmark.node).collect();
        let graph = Arc::new(self.loaded.model.graph.tapping(taps));
        let batch_rows = self.batches.iter().map(|batch| batch.len()).max();
        let settings = Settings { batch_rows, ..self.settings.clone() };
        let mut engine = self.loaded.engine_for(graph, &settings)?;
        let on_gpu = !engine.compiler().target.is_host();
        let on_cpu = engine.compiler().uses_host();
        let mut trace = Trace { on_cpu, on_gpu, ..Trace::default() };

        // Taps change a tape. So the tokens run again without them, for the logits of the tape that users run.
        let with_taps: &[bool] = if settings.device == DeviceKind::Reference { &[true] } else { &[true, false] };
        let bar = token_progress(engine.name(), with_taps.len() * self.rows());
        for &tapped in with_taps {
            let sequence = engine.open(Sampling::GREEDY)?;
            trace.values.remove(LOGITS);
            for &tokens in &self.batches {
                self.run_batch(&mut engine, Feed { sequence: &sequence, tokens, want: Want::All }, tapped)?;
                if tapped {
                    trace.append_taps(&mut engine, landmarks)?;
                }
                trace.append(LOGITS, engine.logits()?);
                bar.inc(tokens.len() as u64);
            }
            engine.close(sequence);
        }
        Ok(trace)
    }

    fn run_batch(&self, engine: &mut Engine, feed: Feed, tapped: bool) -> Result<()> {
        let like_a_gpu = self.rounding == Some(Rounding::Gpu);
        let mut round = |seen: Seen| noise::round_like_a_tape(seen, like_a_gpu);
        let probe = if self.rounding.is_some() { Probe::Values(&mut round) } else { Probe::None };
        match engine.run_probed(&[feed], tapped, probe) {
            // Logits that are not finite are no error here: the trace is there to show where that starts.
            Ok(_) | Err(Error::NotFinite(_)) => Ok(()),
            Err(error) => self.loaded.blame(Err(error)),
        }
    }
}

impl Trace {
    fn append(&mut self, name: &str, rows: Vec<f32>) {
        self.values.entry(name.to_owned()).or_default().extend(rows);
    }

    /// Keeps what the last batch left at every landmark but the logits. The engine has one tap for each, in order.
    fn append_taps(&mut self, engine: &mut Engine, landmarks: &[Landmark]) -> Result<()> {
        for (tap, landmark) in landmarks.iter().enumerate() {
            if landmark.name != LOGITS {
                self.append(&landmark.name, engine.hidden(tap)?);
            }
        }
        Ok(())
    }

    /// Reads a dump of `rows` tokens, and refuses one that is not of this model.
    pub fn read(dump: &Reader, loaded: &Loaded, landmarks: &[Landmark], rows: usize) -> Result<Trace> {
        let graph = &loaded.model.graph;
        let mut trace = Trace::default();
        // A dump without logits is refused.
        dump.info(LOGITS)?;
        if dump.header.info("columns").is_some() {
            let ids = dump.integers("columns", 0..dump.elements("columns")?)?;
            trace.columns = Some(loaded.tokens(&ids, &dump.path)?);
        }
        let widths: HashMap<_, _> =
            landmarks.iter().map(|landmark| (landmark.name.as_str(), graph[landmark.node].len)).collect();
        for stored in BTreeSet::from_iter(dump.header.tensors().into_keys()) {
            let Some(name) = landmark_name(dump, loaded, &stored)? else { continue };
            let Some(&full_width) = widths.get(name.as_str()) else { continue };
            let width = match &trace.columns {
                Some(columns) if stored == LOGITS => columns.len(),
                _ => full_width,
            };
            if is_comparable(dump, graph, &stored, &name, rows, width)? {
                trace.values.insert(name, dump.floats(&stored, 0..rows * width)?);
            }
        }
        // A dump of residuals alone may keep a sample of the layers. One with modules has them all.
        let has_modules = trace.values.keys().any(|name| name.ends_with(".input"));
        if has_modules && !graph.hidden.is_empty() {
            let last = format!("hidden.{}", graph.hidden.len() - 1);
            ensure!(
                trace.values.contains_key(&last),
                "{} is of another model: it has no `{last}`",
                dump.path.display()
            );
        }
        Ok(trace)
    }

    /// Each row's error against `expected`, if both have the landmark at one size.
    pub fn errors(&self, expected: &Trace, name: &str, rows: usize) -> Option<Vec<f64>> {
        let found = self.values.get(name)?;
        let wanted = expected.values.get(name)?;
        let sampled = match &expected.columns {
            Some(columns) if name == LOGITS => Some(only_columns(found, rows, columns)),
            _ => None,
        };
        let found = sampled.as_ref().unwrap_or(found);
        let width = wanted.len() / rows;
        if found.len() != wanted.len() || width == 0 {
            return None;
        }
        let pairs = found.chunks(width).zip(wanted.chunks(width));
        let distances: Vec<_> = pairs.map(|(found, wanted)| noise::Distance::new(found, wanted)).collect();
        let usual_size = noise::Distance::usual_size(&distances);
        Some(distances.iter().map(|row| row.error(usual_size)).collect())
    }
}

/// The layer of a residual's name, `hidden.<i>`.
fn layer_named(name: &str) -> Option<usize> {
    name.strip_prefix("hidden.")?.parse().ok()
}

/// Whether a name is that of a residual or of the logits, and so means the same in any dump of a model.
fn is_residual_or_logits(name: &str) -> bool {
    layer_named(name).is_some() || name == LOGITS
}

/// The program's name for a dump's tensor, unless the program skips it. A layer past the model's last is an error.
fn landmark_name(dump: &Reader, loaded: &Loaded, stored: &str) -> Result<Option<String>> {
    let layers = loaded.model.graph.hidden.len();
    ensure!(
        layer_named(stored).is_none_or(|layer| layer < layers),
        "{} is of another model: it has `{stored}`, but this one has {layers} layers",
        dump.path.display()
    );
    if is_residual_or_logits(stored) {
        return Ok(Some(stored.to_owned()));
    }
    // transformers names its modules as a safetensors file does.
    let container = loaded.definition.containers.get(&ContainerKind::Safetensors);
    let rules = container.map_or(&[][..], |container| &container.rules[..]);
    Ok(hipc_arch::names::in_program(rules, stored).ok())
}

/// Whether the dump's tensor `stored` has the `rows` and `width` of the landmark `name`. Another shape is an error
/// for a residual, the logits or a linear's output. Any other value may just be laid out differently, and is warned of.
fn is_comparable(dump: &Reader, graph: &Graph, stored: &str, name: &str, rows: usize, width: usize) -> Result<bool> {
    let path = dump.path.display();
    let found = dump.table(stored, rows)?;
    let wanted = (rows, width);
    if found == wanted {
        return Ok(true);
    }
    let (found_rows, found_width) = found;
    let must_fit = is_residual_or_logits(stored);
    if must_fit && found_rows != rows {
        bail!("{path} is of another length: `{stored}` has {found_rows} rows for {rows} tokens");
    }
    let is_linear = graph.tensors.iter().any(|tensor| tensor.name == name && tensor.shape.len() == 2);
    if must_fit || is_linear {
        bail!("{path} is of another model: `{stored}` is {found_width} wide, and this model's is {width}");
    }
    tracing::warn!("{path}: `{stored}` is {found:?} and the program's is {wanted:?}, so it is not compared");
    Ok(false)
}

/// Those columns of each of the `rows` rows. A column past a row's end gives NaN.
fn only_columns(values: &[f32], rows: usize, columns: &[u32]) -> Vec<f32> {
    let mut kept = Vec::new();
    for row in values.chunks(values.len() / rows) {
        for &column in columns {
            kept.push(row.get(column as usize).copied().unwrap_or(f32::NAN));
        }
    }
    kept
}

/// The noise at each node: that of the noisiest path to it, along which each weight, matmul and attention adds `added`.
pub fn accumulated_noise(graph: &Graph, added: impl Fn(NodeId) -> f64) -> Vec<f64> {
    let mut noises = vec![noise::F32; graph.node_count()];
    for id in graph.ids() {
        let inherited = graph[id].inputs.iter().map(|input| noises[input.0]).fold(noise::F32, f64::max);
        let rounds = graph[id].op.rounds_input()
            || matches!(graph[id].op, Op::CacheWrite(_) | Op::Lookup(_) | Op::Tensor(_) | Op::Ngram(_));
        noises[id.0] = if rounds { noise::together([inherited, noise::F32, added(id)]) } else { inherited };
    }
    noises
}
