//! The shadow diff. A batch runs on one executor, and all that its launches store is recorded. It then runs on the shadow,
//! where each value is compared and then *replaced* by the recorded one. Every launch is thus replayed from the inputs
//! that it really had, and an error shows at the launch that made it and not after.

use std::collections::HashMap;

use hipc_ir::graph::{Graph, Op};
use hipc_ir::tape::{Encoding, Key, Kv};
use hipc_ir::{NodeId, TensorId};

use crate::noise::Distance;
use crate::{Compiler, Engine, Error, Feed, Probe, Result, Sampling, Seen, Want, noise};

/// Earlier rows that tell a value's usual size.
const USUAL_ROWS: usize = 64;

/// One value that one launch stored.
#[derive(Clone, Debug)]
pub struct Compared {
    /// The position of the batch's first token.
    pub position: usize,
    /// Which tape the batch ran.
    pub key: Key,
    /// The launch's place in that tape. Without a tape, the node's id.
    pub launch: usize,
    /// For the sampled tokens, the logits.
    pub node: NodeId,
    /// Whether it stands for the sampled tokens, whose error is 1 if any differs.
    pub sampled: bool,
    /// The worst row's.
    pub error: f64,
    /// The error that rounding alone would give.
    pub noise: f64,
}

/// A node's value, as one launch stored it.
struct Record {
    launch: usize,
    encoding: Encoding,
    values: Vec<Vec<f32>>,
    /// Known once the shadow has shown the same node.
    against: Option<Against>,
}

/// How a recorded value stands to the shadow's.
struct Against {
    rows: Vec<Distance>,
    /// The shadow's.
    encoding: Encoding,
}

/// All that the launches of one batch stored.
#[derive(Default)]
struct Recording {
    records: HashMap<NodeId, Vec<Record>>,
    /// Whether the engine runs a tape, as all but the reference do.
    has_tape: bool,
    shadow_has_tape: bool,
}

impl Recording {
    /// Keeps a value that the engine shows.
    fn record(&mut self, graph: &Graph, seen: Seen) {
        let Seen { launch, node, encoding, values, .. } = seen;
        self.has_tape = launch.is_some();
        // The reference shows a value again where a tape would round it, and does not round it.
        let is_shown_again =
            launch.is_none() && encoding != Encoding::F32 && !matches!(graph[node].op, Op::CacheWrite(_));
        if !is_shown_again {
            let record = Record { launch: launch.unwrap_or(node.0), encoding, values: values.clone(), against: None };
            self.records.entry(node).or_default().push(record);
        }
    }

    /// Measures the records of a node against the value that the shadow shows, and then puts one of them in its place.
    fn replay(&mut self, seen: Seen) {
        let Seen { launch, node, encoding, values, .. } = seen;
        self.shadow_has_tape = launch.is_some();
        let Some(records) = self.records.get_mut(&node) else { return };
        for record in records.iter_mut().filter(|record| record.against.is_none()) {
            let pairs = record.values.iter().zip(values.iter());
            let rows = Vec::from_iter(pairs.map(|(found, expected)| Distance::new(found, expected)));
            record.against = Some(Against { rows, encoding });
        }
        // What was rounded for a matmul must not replace the exact value that row-wise nodes go on with.
        let usable = records.iter().filter(|record| encoding != Encoding::F32 || record.encoding == Encoding::F32);
        // A record in the shadow's own encoding is the best, and goes last. It may have fewer rows than another.
        let mut usable = Vec::from_iter(usable);
        usable.sort_by_key(|record| (record.encoding == encoding, record.encoding));
        for record in usable {
            values.iter_mut().zip(&record.values).for_each(|(row, recorded)| row.clone_from(recorded));
        }
    }
}

/// What the batches so far have shown.
#[derive(Default)]
struct Findings {
    compared: Vec<Compared>,
    /// The position of the next batch's first token.
    position: usize,
    /// Every row so far of each node.
    earlier: HashMap<NodeId, Vec<Distance>>,
}

impl Findings {
    /// Adds a batch of so many rows, which both engines have just run. Its findings go in the order of their launches.
    fn add_batch(&mut self, recording: Recording, rows: usize, engine: &Engine, shadow: &Engine) -> Result<()> {
        let Recording { records, has_tape, shadow_has_tape } = recording;
        let compiler = engine.compiler();
        let key = Key::serving(rows, engine.sampled().len(), false);
        let tape = compiler.tape(key)?;
        let between_tapes = if shadow_has_tape { noise_between_tapes(compiler) } else { 0.0 };
        let position = self.position;
        let first_new = self.compared.len();

        for (node, records) in records {
            // A launch that only copies a value passes on the noise of the launch that made it.
            let inside = |record: &Record| noise::inside(&tape.kernels[tape.launches[record.launch].kernel]);
            let inside = if has_tape { records.iter().map(inside).fold(0.0, f64::max) } else { 0.0 };
            for Record { launch, encoding, against, .. } in records {
                let Some(against) = against else { continue };
                let error = self.worst_error(node, &against.rows);
                let ours = noise::of_encoding(encoding);
                let theirs = noise::of_encoding(against.encoding);
                let noise = noise::together([ours, theirs, inside, between_tapes]);
                self.compared.push(Compared { position, key, launch, node, sampled: false, error, noise });
            }
        }

        if tape.tokens.is_some() {
            // The sampler is a tape's last launch.
            let launch = if has_tape { tape.launches.len() - 1 } else { compiler.graph.node_count() };
            let node = compiler.graph.logits();
            let error = f64::from(engine.sampled() != shadow.sampled());
            self.compared.push(Compared { position, key, launch, node, sampled: true, error, noise: 0.0 });
        }

        self.compared[first_new..].sort_by_key(|found| (found.launch, found.node));
        self.position += rows;
        Ok(())
    }

    /// The largest error among a node's new rows. They and the rows just before them tell the node's usual size.
    fn worst_error(&mut self, node: NodeId, rows: &[Distance]) -> f64 {
        let known = self.earlier.entry(node).or_default();
        known.extend_from_slice(rows);
        let recent = &known[known.len().saturating_sub(rows.len() + USUAL_ROWS)..];
        let usual_size = Distance::usual_size(recent);
        rows.iter().map(|row| row.error(usual_size)).fold(0.0, f64::max)
    }
}

/// Two tapes differ in what they fuse and in how they round a matmul's input. This is the noise that comes of that.
fn noise_between_tapes(compiler: &Compiler) -> f64 {
    let has_integers = (0..compiler.graph.tensors.len()).any(|tensor| compiler.format(TensorId(tensor)).is_integer());
    if has_integers || compiler.options.kv == Some(Kv::Q8) { noise::INT8 } else { noise::BF16 }
}

/// Runs a batch, and shows `visit` what its launches store. A value that is not finite is a finding here, and no reason to
/// stop.
fn run_watched(engine: &mut Engine, feed: Feed, visit: &mut dyn FnMut(Seen)) -> Result<()> {
    match engine.run_probed(&[feed], false, Probe::Values(visit)) {
        Ok(_) | Err(Error::NotFinite(_)) => Ok(()),
        Err(other) => Err(other),
    }
}

/// Runs the batches on both engines, which have the same graph. `progress` is told each batch's rows as it ends.
pub fn shadow(
    engine: &mut Engine,
    shadow: &mut Engine,
    batches: &[(&[u32], Want)],
    progress: &dyn Fn(usize),
) -> Result<Vec<Compared>> {
    let ours = engine.open(Sampling::GREEDY)?;
    let theirs = shadow.open(Sampling::GREEDY)?;
    let rows = batches.iter().map(|(tokens, _)| tokens.len()).sum();
    engine.give_noise(&ours, rows);
    shadow.give_noise(&theirs, rows);
    let graph = engine.compiler().graph.clone();
    let mut findings = Findings::default();
    for &(tokens, want) in batches {
        let mut recording = Recording::default();
        run_watched(engine, Feed { sequence: &ours, tokens, want }, &mut |seen| recording.record(&graph, seen))?;
        run_watched(shadow, Feed { sequence: &theirs, tokens, want }, &mut |seen| recording.replay(seen))?;
        findings.add_batch(recording, tokens.len(), engine, shadow)?;
        progress(tokens.len());
    }
    engine.close(ours);
    shadow.close(theirs);
    Ok(findings.compared)
}
