//! What launches leave in a GPU's memory, beside the values that the CPU computes too.

use std::ops::Range;

use hipc_ir::BufferId;
use hipc_ir::table::Table;
use hipc_ir::tape::{Access, Place, Tape, Type, Work};
use hipc_kernels::codec;

use crate::Result;
use crate::executor::Rig;

/// Bytes on each side of a result that are watched. A kernel that overruns its buffer lands there first.
const GUARD_BYTES: u64 = 16 << 10;

/// The arena's bytes beside each result of a launch, without those that the launch may write.
#[derive(PartialEq)]
pub(super) struct Surroundings(Vec<u8>);

/// Empty for a buffer outside the arena.
fn span(tape: &Tape, id: BufferId) -> Range<u64> {
    match tape.buffers[id].place {
        Place::Arena(start) => start..start + tape.buffers[id].bytes().unwrap_or(0),
        _ => 0..0,
    }
}

impl Surroundings {
    pub fn of(rig: &mut Rig, at: usize) -> Result<Self> {
        let tape = rig.tape;
        let launch = &tape.launches[at];
        let args = tape.kernels[launch.kernel].params.iter().zip(&launch.args);
        let written = args.filter(|(param, _)| matches!(param.access, Access::Write | Access::Scratch));
        let own = Vec::from_iter(written.map(|(_, &arg)| span(tape, arg)).filter(|span| !span.is_empty()));
        let mut bytes = Vec::new();
        for span in &own {
            let before = span.start.saturating_sub(GUARD_BYTES)..span.start;
            let after = span.end..tape.arena_bytes.min(span.end + GUARD_BYTES);
            for guard in [before, after] {
                let found = guard.clone().zip(rig.read_arena(guard)?);
                let others = found.filter(|(place, _)| !own.iter().any(|span| span.contains(place)));
                bytes.extend(others.map(|(_, byte)| byte));
            }
        }
        Ok(Self(bytes))
    }
}

/// The tokens that the sampler has posted in the GPU's table, where a later forward looks for them.
fn posted_tokens(rig: &mut Rig, table: Table) -> Result<Vec<u8>> {
    let places = (0..table.header().wanted as usize).map(|row| table.row(row).sample_at as usize);
    Ok(places.map(|at| rig.read_table(at..at + 1)).collect::<Result<Vec<_>>>()?.concat())
}

/// What a launch with right results has done wrong besides, in words. `before` is from just before it ran.
pub(super) fn fault(rig: &mut Rig, at: usize, table: Table, before: &Surroundings) -> Result<Option<&'static str>> {
    let tape = rig.tape;
    let launch = &tape.launches[at];
    if Surroundings::of(rig, at)? != *before {
        return Ok(Some("it writes outside its buffers"));
    }
    for &counters in launch.args.iter().filter(|&&arg| tape.buffers[arg].place == Place::Counters) {
        if rig.read(counters, 0)?.iter().any(|&byte| byte != 0) {
            return Ok(Some("it does not leave its counters at zero for the next launch"));
        }
    }
    let is_sampler = matches!(tape.kernels[launch.kernel].work, Work::Sample(_));
    if is_sampler
        && let Some(tokens) = tape.tokens
        && posted_tokens(rig, table)? != rig.read(tokens, table.header().wanted as usize)?
    {
        return Ok(Some("it does not post its tokens for the next forward"));
    }
    Ok(None)
}

/// All that a run of the tape leaves: posted tokens, caches, states, counters, and the rows whose memory no later launch
/// has taken.
pub(super) fn left_behind(rig: &mut Rig, table: Table) -> Result<Vec<Vec<u8>>> {
    let tape = rig.tape;
    let has_sampler = tape.launches.last().is_some_and(|last| last.device == rig.card);
    let mut results = if has_sampler { vec![posted_tokens(rig, table)?] } else { Vec::new() };
    for (at, launch) in tape.launches.iter().enumerate() {
        let kernel = &tape.kernels[launch.kernel];
        let rows = kernel.domain.count(table.header());
        for (param, &arg) in kernel.params.iter().zip(&launch.args) {
            match (tape.buffers[arg].place, param.ty, param.access) {
                (Place::Cache(_), _, Access::Write) | (Place::State(_) | Place::Counters, _, _) => {
                    results.push(rig.read(arg, rows)?)
                }
                // The padding between vectors may hold anything.
                (_, Type::Rows(ty), Access::Write) if !is_overwritten(tape, arg, at) => {
                    let values = codec::decode_rows(ty, &rig.read(arg, rows)?).concat();
                    results.push(bytemuck::cast_slice(&values).to_vec());
                }
                _ => {}
            }
        }
    }
    Ok(results)
}

/// Whether a launch after `at` has another buffer in any of this one's bytes.
fn is_overwritten(tape: &Tape, id: BufferId, at: usize) -> bool {
    let own = span(tape, id);
    let later = tape.launches[at + 1..].iter().flat_map(|launch| &launch.args);
    let mut others = later.filter(|&&other| other != id).map(|&other| span(tape, other));
    others.any(|other| other.start < own.end && own.start < other.end)
}
