//! Gives each scratch buffer the lowest offset that is free for its whole life.

use crate::tape::{ALIGNMENT, Place, Tape};

pub(super) fn plan(tape: &mut Tape, reuse: bool) {
    let lifetimes = tape.lifetimes();
    let mut buffers = Vec::from_iter(tape.buffers.iter_mut().zip(lifetimes));
    buffers.sort_by_key(|(_, life)| life.map(|life| life.0));
    // (start, end, last launch), by start.
    let mut live: Vec<(u64, u64, usize)> = Vec::new();
    for (buffer, life) in buffers {
        let (Place::Arena(_), Some(bytes), Some((first, last))) = (buffer.place, buffer.bytes(), life) else {
            continue;
        };
        // A launch's inputs are live while it writes, so an output never takes their place.
        live.retain(|&(_, _, until)| until >= first || !reuse);
        let mut start = 0;
        let mut at = 0;
        while let Some(&(_, end, _)) = live.get(at).filter(|next| next.0 < start + bytes) {
            (start, at) = (end, at + 1);
        }
        let end = (start + bytes).next_multiple_of(ALIGNMENT);
        live.insert(at, (start, end, last));
        buffer.place = Place::Arena(start);
        tape.arena_bytes = tape.arena_bytes.max(end);
    }
}
