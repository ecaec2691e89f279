//! Runs a model over some tokens, and records its landmarks. The reference can be made to round as another run does.

use std::sync::Arc;

use anyhow::Result;
use hipc_dispatch::{DeviceKind, Engine, Error, Feed, Probe, Sampling, Seen, Settings, Want, noise};
use hipc_ir::format::Float;
use hipc_ir::graph::Graph;
use hipc_ir::tape::Kv;
use hipc_runtime::Loaded;

use super::landmarks::{LOGITS, Landmark};
use super::ties::{TieBreaker, Ties};
use super::trace::Trace;
use crate::output::token_progress;

/// Whose tapes the reference imitates, by rounding where they do.
#[derive(Clone, Copy, PartialEq)]
pub enum Tapes {
    Cpu,
    Gpu,
}

/// How the reference departs from its own arithmetic, in which it rounds to nothing but f32.
#[derive(Clone, Copy, Default)]
pub struct Imitation<'a> {
    pub tapes: Option<Tapes>,
    /// Every value is rounded to this float, as in an engine that computes in it.
    pub float: Option<Float>,
    pub ties: Option<Ties<'a>>,
}

/// One way to run a model over some tokens.
#[derive(Clone)]
pub struct Run<'a> {
    pub loaded: &'a Loaded,
    pub settings: Settings,
    /// The tokens of each batch.
    pub batches: Vec<&'a [u32]>,
    /// It counts only on the reference.
    pub imitation: Imitation<'a>,
}

impl<'a> Run<'a> {
    pub fn new(loaded: &'a Loaded, settings: Settings, batches: Vec<&'a [u32]>) -> Self {
        Self { loaded, settings, batches, imitation: Imitation::default() }
    }

    /// The tokens of all batches together.
    pub fn rows(&self) -> usize {
        self.batches.iter().map(|batch| batch.len()).sum()
    }

    /// Whether it rounds to nothing but f32.
    pub fn is_exact(&self) -> bool {
        self.settings.device == DeviceKind::Reference && self.settings.lowering.kv != Some(Kv::Q8)
    }

    /// The same tokens on the reference. Its caches are exact too, unless it imitates tapes.
    pub fn on_reference<'b>(&self, imitation: Imitation<'b>) -> Run<'b>
    where
        'a: 'b,
    {
        let mut settings = Settings { device: DeviceKind::Reference, ..self.settings.clone() };
        if imitation.tapes.is_none() {
            settings.lowering.kv = Some(Kv::F32);
        }
        Run { loaded: self.loaded, settings, batches: self.batches.clone(), imitation }
    }

    pub fn record(&self, landmarks: &[Landmark]) -> Result<Trace> {
        let model = &self.loaded.model.graph;
        let taps = landmarks.iter().map(|landmark| landmark.node).collect();
        let batch_rows = self.batches.iter().map(|batch| batch.len()).max();
        let settings = Settings { batch_rows, ..self.settings.clone() };
        let mut engine = self.loaded.engine_for(Arc::new(model.tapping(taps)), &settings)?;
        let on_gpu = !engine.compiler().target.is_host();
        let on_cpu = engine.compiler().uses_host();
        let kv = engine.compiler().options.kv;
        let mut trace = Trace { tokens: self.rows(), on_cpu, on_gpu, kv, ..Trace::default() };

        let is_reference = settings.device == DeviceKind::Reference;
        let mut imitator = is_reference.then(|| Imitator::new(self, landmarks));
        // Taps change a tape. So the tokens run again without them, for the logits of the tape that users run.
        let with_taps: &[bool] = if is_reference { &[true] } else { &[true, false] };
        let bar = token_progress(engine.name(), with_taps.len() * self.rows());
        for &tapped in with_taps {
            let sequence = engine.open(Sampling::GREEDY)?;
            engine.give_noise(&sequence, self.rows());
            let mut logits = Vec::new();
            for &tokens in &self.batches {
                let feed = Feed { sequence: &sequence, tokens, want: Want::All };
                self.run_batch(&mut engine, feed, tapped, imitator.as_mut())?;
                if tapped {
                    append_taps(&mut trace, &mut engine, landmarks)?;
                }
                logits.extend(engine.logits()?);
                bar.inc(tokens.len() as u64);
            }
            trace.values.insert(LOGITS.into(), logits);
            engine.close(sequence);
        }
        spread_pooled(&mut trace, model, landmarks);
        trace.settle(model, landmarks);
        Ok(trace)
    }

    fn run_batch(&self, engine: &mut Engine, feed: Feed, tapped: bool, imitator: Option<&mut Imitator>) -> Result<()> {
        let first_position = engine.length(feed.sequence);
        let mut visit = imitator.map(|imitator| move |seen: Seen| imitator.visit(seen, first_position));
        let probe = visit.as_mut().map_or(Probe::None, |visit| Probe::Values(visit));
        match engine.run_probed(&[feed], tapped, probe) {
            // Logits that are not finite are no error here: the trace is there to show where that starts.
            Ok(_) | Err(Error::NotFinite(_)) => Ok(()),
            Err(error) => self.loaded.blame(Err(error)),
        }
    }
}

/// Gives each token of an encoder's input the pooled row that it has gone into, so that every landmark has a row for each.
fn spread_pooled(trace: &mut Trace, graph: &Graph, landmarks: &[Landmark]) {
    for landmark in landmarks.iter().filter(|landmark| graph[landmark.node].pooled) {
        let Some(values) = trace.values.get_mut(&landmark.name) else { continue };
        let rows = values.chunks(graph[landmark.node].len);
        let tokens_each = trace.tokens / rows.len();
        *values = rows.flat_map(|row| row.repeat(tokens_each)).collect();
    }
}

/// Keeps what the last batch left at every landmark but the logits. The engine has one tap for each, in order.
fn append_taps(trace: &mut Trace, engine: &mut Engine, landmarks: &[Landmark]) -> Result<()> {
    for (tap, landmark) in landmarks.iter().enumerate() {
        if landmark.name != LOGITS {
            trace.values.entry(landmark.name.clone()).or_default().extend(engine.hidden(tap)?);
        }
    }
    Ok(())
}

/// The probe that carries out an [`Imitation`].
struct Imitator<'a> {
    imitation: Imitation<'a>,
    tie_breaker: Option<TieBreaker<'a>>,
    random: fastrand::Rng,
}

impl<'a> Imitator<'a> {
    fn new(run: &Run<'a>, landmarks: &[Landmark]) -> Self {
        let imitation = run.imitation;
        let tie_breaker = imitation.ties.map(|ties| TieBreaker::new(ties, &run.loaded.model.graph, landmarks));
        Self { imitation, tie_breaker, random: fastrand::Rng::with_seed(0) }
    }

    fn visit(&mut self, seen: Seen, first_position: usize) {
        if let Some(float) = self.imitation.float {
            for value in seen.values.iter_mut().flatten() {
                *value = noise::round_again(*value, float, &mut self.random);
            }
        }
        if let Some(tie_breaker) = &mut self.tie_breaker {
            tie_breaker.visit(seen.node, seen.values, first_position);
        }
        if let Some(tapes) = self.imitation.tapes {
            noise::round_like_a_tape(seen, tapes == Tapes::Cpu);
        }
    }
}
