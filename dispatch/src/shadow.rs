//! The shadow diff. A step runs on one executor, and all that its launches store is recorded. It then runs on the shadow,
//! where each value is compared and then *replaced* by the recorded one. Every launch is thus replayed from the inputs
//! that it really had, and an error shows at the launch that made it and not after.

use std::collections::HashMap;

use hipc_ir::NodeId;
use hipc_ir::graph::Op;
use hipc_ir::tape::{Encoding, Key, Kv};

use crate::noise::Distance;
use crate::{Engine, Error, Feed, Probe, Result, Sampling, Seen, Want, noise};

/// Earlier rows that tell a value's usual size.
const USUAL_ROWS: usize = 64;

/// One value that one launch stored.
#[derive(Clone, Debug)]
pub struct Compared {
    /// The position of the step's first token, and which tape it ran.
    pub position: usize,
    pub key: Key,
    /// The launch's place in that tape. Without a tape, the node's id.
    pub launch: usize,
    /// For the sampled tokens, the logits.
    pub node: NodeId,
    pub sampled: bool,
    /// The worst row's.
    pub error: f64,
    pub noise: f64,
}

struct Record {
    launch: usize,
    encoding: Encoding,
    values: Vec<Vec<f32>>,
    /// Each row against the shadow's, and the encoding that the shadow had.
    against: Option<(Vec<Distance>, Encoding)>,
}

/// A value that is not finite is a finding here, and no reason to stop.
fn step(engine: &mut Engine, feed: Feed, visit: &mut dyn FnMut(Seen)) -> Result<()> {
    match engine.run_probed(&[feed], false, Probe::Values(visit)) {
        Ok(_) | Err(Error::NotFinite(_)) => Ok(()),
        Err(other) => Err(other),
    }
}

/// Runs the steps on both engines, which have the same graph. `progress` is told each step's rows as it ends.
pub fn shadow(
    engine: &mut Engine,
    shadow: &mut Engine,
    steps: &[(&[u32], Want)],
    progress: &dyn Fn(usize),
) -> Result<Vec<Compared>> {
    let ours = engine.open(Sampling::GREEDY)?;
    let theirs = shadow.open(Sampling::GREEDY)?;
    let graph = engine.compiler().graph.clone();
    // Two tapes differ in what they fuse and in how they round a matmul's input.
    let integers =
        (0..graph.tensors.len()).any(|tensor| engine.compiler().format(hipc_ir::TensorId(tensor)).is_integer());
    let mut compared = Vec::new();
    let mut position = 0;
    let mut earlier = HashMap::<NodeId, Vec<Distance>>::new();
    for &(tokens, want) in steps {
        let mut records = HashMap::<NodeId, Vec<Record>>::new();
        let mut taped = [false; 2];
        step(
            engine,
            Feed { sequence: &ours, tokens, want },
            &mut |Seen { launch, node, encoding, values, .. }| {
                taped[0] = launch.is_some();
                // The reference shows a value again where a tape would round it, and does not round it.
                let again =
                    launch.is_none() && encoding != Encoding::F32 && !matches!(graph[node].op, Op::CacheWrite(_));
                let record =
                    Record { launch: launch.unwrap_or(node.0), encoding, values: values.clone(), against: None };
                records.entry(node).or_default().extend((!again).then_some(record));
            },
        )?;
        step(
            shadow,
            Feed { sequence: &theirs, tokens, want },
            &mut |Seen { launch, node, encoding, values, .. }| {
                taped[1] = launch.is_some();
                let Some(records) = records.get_mut(&node) else { return };
                for record in records.iter_mut().filter(|record| record.against.is_none()) {
                    let rows =
                        record.values.iter().zip(values.iter()).map(|(found, expected)| Distance::new(found, expected));
                    record.against = Some((rows.collect(), encoding));
                }
                // What was rounded for a matmul must not replace the exact value that row-wise steps go on with.
                let usable =
                    records.iter().filter(|record| encoding != Encoding::F32 || record.encoding == Encoding::F32);
                if let Some(record) = usable.max_by_key(|record| (record.encoding == encoding, record.encoding)) {
                    values.iter_mut().zip(&record.values).for_each(|(row, recorded)| row.clone_from(recorded));
                }
            },
        )?;

        let key = Key::serving(tokens.len(), engine.sampled().len(), false);
        let tape = engine.compiler().tape(key)?;
        let between_tapes = if !taped[1] {
            0.0
        } else if integers || engine.compiler().options.kv == Kv::Q8 {
            noise::INT8
        } else {
            noise::BF16
        };
        let first_new = compared.len();
        for (node, record) in
            records.into_iter().flat_map(|(node, records)| records.into_iter().map(move |record| (node, record)))
        {
            let Some((rows, encoding)) = record.against else { continue };
            let known = earlier.entry(node).or_default();
            known.extend(&rows);
            let usual_size = Distance::usual_size(&known[known.len().saturating_sub(rows.len() + USUAL_ROWS)..]);
            let error = rows.iter().map(|row| row.error(usual_size)).fold(0.0, f64::max);
            let inside = if taped[0] { noise::inside(&tape.kernels[tape.launches[record.launch].kernel]) } else { 0.0 };
            let noise = noise::together([
                noise::of_encoding(record.encoding),
                noise::of_encoding(encoding),
                inside,
                between_tapes,
            ]);
            compared.push(Compared { position, key, launch: record.launch, node, sampled: false, error, noise });
        }
        let error = f64::from(engine.sampled() != shadow.sampled());
        let launch = if taped[0] { tape.launches.len() - 1 } else { graph.node_count() };
        compared.push(Compared { position, key, launch, node: graph.logits(), sampled: true, error, noise: 0.0 });
        compared[first_new..].sort_by_key(|found| (found.launch, found.node));
        position += tokens.len();
        progress(tokens.len());
    }
    engine.close(ours);
    shadow.close(theirs);
    Ok(compared)
}
