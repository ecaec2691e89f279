//! A run's values at its landmarks, and how far two such records are apart.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use hipc_dispatch::{DeviceKind, Error, Feed, Probe, Sampling, Settings, Want, noise};
use hipc_ir::NodeId;
use hipc_ir::graph::{Graph, Op};
use hipc_ir::syntax::ContainerKind;

use super::landmarks::{self, LOGITS, Landmark};
use super::tensor_file::Reader;
use crate::load::Loaded;
use crate::output::token_progress;

#[derive(Default)]
pub struct Trace {
    /// One row for each token.
    pub values: HashMap<String, Vec<f32>>,
    /// The only tokens that have logits, in a dump that keeps a sample.
    pub columns: Option<Vec<u32>>,
    /// Whether the CPU ran any of it.
    pub on_cpu: bool,
    /// Whether a GPU ran any of it.
    pub on_gpu: bool,
}

pub struct Run<'a> {
    pub loaded: &'a Loaded,
    pub settings: Settings,
    /// The tokens of each step.
    pub steps: Vec<&'a [u32]>,
    /// For the reference: round as a tape does, and whether as a GPU's.
    pub rounding: Option<bool>,
}

impl Run<'_> {
    pub fn record(&self, landmarks: &[Landmark]) -> Result<Trace> {
        let graph = Arc::new(self.loaded.model.graph.tapping(landmarks.iter().map(|landmark| landmark.node).collect()));
        let settings = Settings { batch_rows: self.steps.iter().map(|step| step.len()).max(), ..self.settings.clone() };
        let mut engine = self.loaded.engine_for(graph, &settings)?;
        let mut trace = Trace::default();
        trace.on_gpu = engine.compiler().options.target.is_gpu();
        trace.on_cpu = !trace.on_gpu || engine.compiler().options.is_split();
        // Taps change a tape, so the logits come from a second pass on the tape that users run.
        let passes: &[bool] = if settings.device == DeviceKind::Reference { &[true] } else { &[true, false] };
        let bar = token_progress(engine.name(), passes.len() * self.steps.concat().len());
        for &tapped in passes {
            let sequence = engine.open(Sampling::GREEDY)?;
            trace.values.remove(LOGITS);
            for &tokens in &self.steps {
                let mut round = |seen: hipc_dispatch::Seen| noise::round_like_a_tape(seen, self.rounding == Some(true));
                let probe = if self.rounding.is_some() { Probe::Values(&mut round) } else { Probe::None };
                match engine.run_probed(&[Feed { sequence: &sequence, tokens, want: Want::All }], tapped, probe) {
                    // Finding where that starts is the point.
                    Ok(_) | Err(Error::NotFinite(_)) => {}
                    other => _ = self.loaded.blame(other)?,
                }
                for (tap, landmark) in
                    landmarks.iter().enumerate().filter(|(_, landmark)| tapped && landmark.name != LOGITS)
                {
                    trace.values.entry(landmark.name.clone()).or_default().extend(engine.hidden(tap)?);
                }
                trace.values.entry(LOGITS.into()).or_default().extend(engine.logits()?);
                bar.inc(tokens.len() as u64);
            }
            engine.close(sequence);
        }
        Ok(trace)
    }
}

impl Trace {
    /// Reads a dump of `rows` tokens, and refuses one that is not of this model.
    pub fn read(dump: &Reader, loaded: &Loaded, landmarks: &[Landmark], rows: usize) -> Result<Trace> {
        let graph = &loaded.model.graph;
        let path = dump.path.display();
        let mut trace = Trace::default();
        dump.info(LOGITS)?;
        if dump.header.info("columns").is_some() {
            trace.columns = Some(loaded.tokens(&dump.integers("columns", 0..dump.elements("columns")?)?, &dump.path)?);
        }
        // transformers names its modules as a safetensors file does.
        let rules =
            loaded.definition.containers.get(&ContainerKind::Safetensors).map_or(&[][..], |container| &container.rules);
        let own: HashMap<_, _> =
            landmarks.iter().map(|landmark| (landmark.name.as_str(), graph[landmark.node].len)).collect();
        for stored in std::collections::BTreeSet::from_iter(dump.header.tensors().into_keys()) {
            let layer = stored.strip_prefix("hidden.").and_then(|layer| layer.parse::<usize>().ok());
            let main = layer.is_some() || stored == LOGITS;
            ensure!(
                layer < Some(graph.hidden.len()),
                "{path} is of another model: it has `{stored}`, but this one has {} layers",
                graph.hidden.len()
            );
            let name = if main { Ok(stored.clone()) } else { hipc_arch::names::in_program(rules, &stored) };
            let Some((name, &width)) = name.ok().and_then(|name| own.get_key_value(name.as_str())) else { continue };
            let width = trace.columns.as_ref().filter(|_| stored == LOGITS).map_or(width, Vec::len);
            match dump.table(&stored, rows)? {
                found if found == (rows, width) => {
                    _ = trace.values.insert((*name).to_owned(), dump.floats(&stored, 0..rows * width)?)
                }
                (found, _) if main && found != rows => {
                    anyhow::bail!("{path} is of another length: `{stored}` has {found} rows for {rows} tokens")
                }
                (_, found)
                    if main || graph.tensors.iter().any(|tensor| tensor.name == *name && tensor.shape.len() == 2) =>
                {
                    anyhow::bail!("{path} is of another model: `{stored}` is {found} wide, and this model's is {width}")
                }
                found => tracing::warn!(
                    "{path}: `{stored}` is {found:?} and the program's is {:?}, so it is not compared",
                    (rows, width)
                ),
            }
        }
        // A dump of residuals alone may keep a sample of the layers. One with modules has them all.
        let modules = trace.values.keys().any(|name| name.ends_with(".input"));
        let last = format!("hidden.{}", graph.hidden.len().saturating_sub(1));
        ensure!(
            !modules || graph.hidden.is_empty() || trace.values.contains_key(&last),
            "{path} is of another model: it has no `{last}`"
        );
        Ok(trace)
    }

    /// Each row's error against `expected`, if both have the landmark at one size.
    pub fn errors(&self, expected: &Trace, name: &str, rows: usize) -> Option<Vec<f64>> {
        let found = self.values.get(name)?;
        let wanted = expected.values.get(name)?;
        let sampled =
            expected.columns.as_ref().filter(|_| name == landmarks::LOGITS).map(|columns| {
                Vec::from_iter(found.chunks(found.len() / rows).flat_map(|row| {
                    columns.iter().map(|&column| row.get(column as usize).copied().unwrap_or(f32::NAN))
                }))
            });
        let found = sampled.as_ref().unwrap_or(found);
        let width = wanted.len() / rows;
        let rows = (found.len() == wanted.len() && width > 0).then(|| found.chunks(width).zip(wanted.chunks(width)))?;
        let distances: Vec<_> = rows.map(|(found, wanted)| noise::Distance::new(found, wanted)).collect();
        let usual_size = noise::Distance::usual_size(&distances);
        Some(distances.iter().map(|row| row.error(usual_size)).collect())
    }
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
