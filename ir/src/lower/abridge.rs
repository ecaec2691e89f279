//! Cuts a tape down to one launch of each kernel, so that trying a model's kernels costs the same for any count of layers.
//!
//! A launch that is left out has the same kernel as an earlier one, and so its results have the same types. Whatever read
//! them reads the earlier launch's in their place. The logits mean nothing, but each kernel gets values of the usual kind.

use std::collections::{HashMap, HashSet};

use super::{Lowering, memory};
use crate::id::{BufferId, DeviceId, KernelId};
use crate::tape::{Access, Faults, Launch, Tape, Type, Verified};

/// A tape with the kernels of a longer one.
pub struct Abridged {
    pub tape: Verified,
    /// For each of its launches, that launch's place in the whole tape.
    pub origins: Vec<usize>,
}

impl Lowering<'_> {
    /// `whole` is one of this family's tapes.
    pub fn abridge(self, whole: &Tape, reuse_buffers: bool) -> Result<Abridged, Faults> {
        let origins = kept_launches(whole);
        let mut launches = Vec::<Launch>::new();
        let mut newest = HashMap::<(KernelId, DeviceId), usize>::new();
        // For each buffer, the one that is read in its place.
        let mut substitutes = Vec::from_iter((0..whole.buffers.len()).map(BufferId));
        for (at, launch) in whole.launches.iter().enumerate() {
            if origins.binary_search(&at).is_err() {
                let twin = &launches[newest[&(launch.kernel, launch.device)]];
                for param in params_with(whole, launch, Access::Write) {
                    substitutes[launch.args[param].0] = twin.args[param];
                }
                continue;
            }
            let args = launch.args.iter().map(|arg| substitutes[arg.0]).collect();
            let overlaps = launches.last().is_some_and(|above| whole.can_overlap(above, launch));
            newest.insert((launch.kernel, launch.device), launches.len());
            launches.push(Launch { args, overlaps, ..launch.clone() });
        }
        let logits = substitutes[whole.logits.0];
        let mut tape = Tape { launches, logits, hidden: Vec::new(), arena_bytes: 0, ..whole.clone() };
        memory::plan(&mut tape, reuse_buffers);
        Ok(Abridged { tape: self.verify(tape)?, origins })
    }
}

/// The first launch of each kernel on each device, and those that prepare its operands: a grouping must be of the very ids that the
/// launch reads, and an expanded matrix is too large to keep for long.
fn kept_launches(tape: &Tape) -> Vec<usize> {
    let mut kept = Vec::new();
    let mut has_run = HashSet::new();
    let mut writers = HashMap::<BufferId, usize>::new();
    for (at, launch) in tape.launches.iter().enumerate() {
        if has_run.insert((launch.kernel, launch.device)) {
            kept.push(at);
            let is_prepared = |arg: &&BufferId| matches!(tape.buffers[**arg].ty, Type::Words(_) | Type::Expanded(_));
            kept.extend(launch.args.iter().filter(is_prepared).filter_map(|arg| writers.get(arg)));
        }
        writers.extend(params_with(tape, launch, Access::Write).map(|param| (launch.args[param], at)));
    }
    kept.sort_unstable();
    kept.dedup();
    kept
}

fn params_with(tape: &Tape, launch: &Launch, access: Access) -> impl Iterator<Item = usize> {
    let params = tape.kernels[launch.kernel].params.iter().enumerate();
    params.filter(move |(_, param)| param.access == access).map(|(at, _)| at)
}
