//! The convolution. It takes a sequence's rows one after another, so its bits cannot depend on how the rows were cut into
//! batches.

use std::ops::Range;

use hipc_ir::primitive::conv::Conv;
use hipc_ir::primitive::history::History;
use hipc_ir::table::Row;

use super::Call;
use super::simd::{Simd, Vectorized};

/// Channels in one task.
const CHANNELS: usize = 1024;

/// Some channels of one sequence's rows.
struct Task<'a> {
    conv: &'a Conv,
    call: &'a Call<'a>,
    first: Row,
    channels: Range<usize>,
}

/// # Safety
/// As for [`super::Prepared::run`].
pub(super) unsafe fn run(conv: &Conv, call: &Call) {
    let width = conv.ring.history.width;
    call.each_run(width.div_ceil(CHANNELS), |first, part| {
        let channels = part * CHANNELS..width.min((part + 1) * CHANNELS);
        // SAFETY: the caller's promises hold, and no other task has this run's channels.
        unsafe { call.isa.run(Task { conv, call, first, channels }) }
    });
}

impl Vectorized for Task<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let Task { conv, call, first, channels } = self;
        let History { width, taps, dilation } = conv.ring.history;
        let ring = conv.ring.history.ring_rows();
        let start = first.position as usize;
        let length = first.run_length as usize;
        let len = channels.len();
        let in_row = |row: usize| row * width + channels.start;
        let in_run = |index: usize| in_row(first.in_run(index));
        let in_ring = |position: usize| in_row(first.sequence as usize * ring + position % ring);
        // SAFETY: the verifier has matched the buffers to the state's sizes, and these channels are this task's alone.
        unsafe {
            for index in 0..length {
                let out = call.floats_mut(conv.output, in_run(index), len);
                out.fill(0.0);
                for tap in 0..taps {
                    let earlier = match (start + index).checked_sub((taps - 1 - tap) * dilation) {
                        Some(position) if position >= start => call.floats(conv.input, in_run(position - start), len),
                        Some(position) => call.floats(conv.ring.state, in_ring(position), len),
                        None => continue,
                    };
                    let weights = call.floats(conv.weights, in_row(tap), len);
                    for ((out, earlier), weight) in out.iter_mut().zip(earlier).zip(weights) {
                        *out += weight * earlier;
                    }
                }
            }
            for index in length.saturating_sub(ring)..length {
                let input = call.floats(conv.input, in_run(index), len);
                call.floats_mut(conv.ring.state, in_ring(start + index), len).copy_from_slice(input);
            }
        }
    }
}
