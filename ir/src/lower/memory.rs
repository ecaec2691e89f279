//! Gives each scratch buffer the lowest offset that is free for its whole life.

use crate::tape::{ALIGNMENT, Lifetime, Place, Tape};

/// Bytes of the arena that a buffer holds.
struct Taken {
    start: u64,
    end: u64,
    /// The last launch that needs them.
    until: usize,
}

pub(super) fn plan(tape: &mut Tape, reuse: bool) {
    let lifetimes = tape.lifetimes();
    let mut buffers = Vec::from_iter(tape.buffers.iter_mut().zip(lifetimes));
    buffers.sort_by_key(|(_, life)| life.map(|life| life.first));
    // In the order of their starts.
    let mut taken = Vec::<Taken>::new();
    for (buffer, life) in buffers {
        let (Place::Arena(_), Some(bytes), Some(Lifetime { first, last })) = (buffer.place, buffer.bytes(), life)
        else {
            continue;
        };
        if reuse {
            // A launch's inputs are live while it writes, so an output never takes their place.
            taken.retain(|other| other.until >= first);
        }
        let mut start = 0;
        let mut at = 0;
        while let Some(in_the_way) = taken.get(at).filter(|next| next.start < start + bytes) {
            start = in_the_way.end;
            at += 1;
        }
        let end = (start + bytes).next_multiple_of(ALIGNMENT);
        taken.insert(at, Taken { start, end, until: last });
        buffer.place = Place::Arena(start);
        tape.arena_bytes = tape.arena_bytes.max(end);
    }
}
