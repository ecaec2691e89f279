//! The convolution and the delta rule. Both take a sequence's rows one after another, so their bits cannot depend on how
//! the rows were cut into steps.

use std::cell::RefCell;
use std::ops::Range;
use std::slice::from_raw_parts_mut;

use hipc_ir::graph::State;
use hipc_ir::table::Row;

use super::simd::{Simd, Vectorized};
use super::{Call, math};

/// Channels of a convolution in one task.
const CHANNELS: usize = 1024;

/// # Safety
/// The parameter has these floats, and while the slice lives, nothing else writes them or, if they are written, reads them.
#[inline(always)]
unsafe fn floats<'a>(call: &Call, param: usize, start: usize, len: usize) -> &'a mut [f32] {
    // SAFETY: the caller vouches for the range.
    unsafe { from_raw_parts_mut(call.args[param].cast::<f32>().add(start), len) }
}

/// # Safety
/// The parameter has these floats, and the launch does not write them while the slice lives.
#[inline(always)]
unsafe fn input<'a>(call: &Call, param: usize, start: usize, len: usize) -> &'a [f32] {
    // SAFETY: the caller vouches for the range.
    unsafe { std::slice::from_raw_parts(call.args[param].cast::<f32>().add(start), len) }
}

/// Runs `task` on each run's first row, once for each of `parts`.
fn each_run(call: &Call, parts: usize, task: impl Fn(Row, usize) + Sync) {
    call.threads.run(call.table.header().runs as usize * parts, &|at| {
        task(call.table.row(call.table.row(at / parts).nth_run as usize), at % parts)
    });
}

struct Conv<'a> {
    state: State,
    params: [usize; 4],
    call: &'a Call<'a>,
    first: Row,
    channels: Range<usize>,
}

/// # Safety
/// As for [`super::Prepared::run`].
pub(super) unsafe fn conv(state: State, params: [usize; 4], call: &Call) {
    let State::History { width, .. } = state else { return };
    each_run(call, width.div_ceil(CHANNELS), |first, part| {
        // SAFETY: the caller's promises hold, and no other task has this run's channels.
        unsafe {
            call.isa.run(Conv {
                state,
                params,
                call,
                first,
                channels: part * CHANNELS..width.min((part + 1) * CHANNELS),
            })
        }
    });
}

impl Vectorized for Conv<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let Conv {
            state: state @ State::History { width, taps, dilation },
            params: [x, weights, history, output],
            call,
            first,
            channels,
        } = self
        else {
            return;
        };
        let start = first.position as usize;
        let length = first.run_length as usize;
        let ring = state.ring();
        let in_row = |row: usize| row * width + channels.start;
        let len = channels.len();
        let in_ring = |position: usize| first.sequence as usize * state.floats() + in_row(position % ring);
        // SAFETY: the verifier has matched the buffers to the state's sizes, and these channels are this task's alone.
        unsafe {
            for index in 0..length {
                let out = floats(call, output, in_row(first.in_run(index)), len);
                out.fill(0.0);
                for tap in 0..taps {
                    let earlier = match (start + index).checked_sub((taps - 1 - tap) * dilation) {
                        Some(position) if position >= start => {
                            input(call, x, in_row(first.in_run(position - start)), len)
                        }
                        Some(position) => input(call, history, in_ring(position), len),
                        None => continue,
                    };
                    for ((out, earlier), weight) in
                        out.iter_mut().zip(earlier).zip(input(call, weights, in_row(tap), len))
                    {
                        *out += weight * earlier;
                    }
                }
            }
            for index in length.saturating_sub(ring)..length {
                floats(call, history, in_ring(start + index), len).copy_from_slice(input(
                    call,
                    x,
                    in_row(first.in_run(index)),
                    len,
                ));
            }
        }
    }
}

struct Delta<'a> {
    state: State,
    inputs: [usize; 5],
    params: [usize; 2],
    call: &'a Call<'a>,
    first: Row,
    head: usize,
    /// The matrix as tentative rows leave it.
    spare: &'a mut Vec<f32>,
}

thread_local!(static SPARE: RefCell<Vec<f32>> = RefCell::default());

/// # Safety
/// As for [`super::Prepared::run`].
pub(super) unsafe fn delta_rule(state: State, inputs: [usize; 5], params: [usize; 2], call: &Call) {
    let State::Matrices { heads, .. } = state else { return };
    each_run(call, heads, |first, head| {
        // SAFETY: the caller's promises hold, and no other task has this run's head.
        SPARE
            .with_borrow_mut(|spare| unsafe { call.isa.run(Delta { state, inputs, params, call, first, head, spare }) })
    });
}

impl Vectorized for Delta<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let Delta {
            state: state @ State::Matrices { heads, key_width, value_width },
            params: [states, output],
            call,
            first,
            head,
            spare,
            ..
        } = self
        else {
            return;
        };
        let each = state.floats() / heads;
        let entry = key_width + value_width + 2;
        let start = first.position as usize;
        // SAFETY: the state has each sequence's heads, and this one is this task's alone.
        let own = unsafe { floats(call, states, (first.sequence as usize * heads + head) * each, each) };
        let (kept, log) = own.split_at_mut(key_width * value_width);
        if first.folded == 0 {
            kept.fill(0.0);
        }
        for position in first.folded as usize..start + first.run_length as usize {
            if position == first.settled as usize {
                kept.clone_into(spare);
            }
            let tentative = position >= first.settled as usize;
            let logged = &mut log[position % state.ring() * entry..][..entry];
            let matrix = if tentative { &mut spare[..] } else { &mut *kept };
            let Some(row) = position.checked_sub(start).map(|index| first.in_run(index)) else {
                let (key, rest) = logged.split_at(key_width);
                advance(matrix, [key, key, &rest[..value_width]], rest[value_width], rest[value_width + 1], None);
                continue;
            };
            let widths = [key_width, key_width, value_width, 1, 1];
            // SAFETY: the verifier has matched the inputs and the output to these widths.
            let ([query, key, value, beta, log_decay], out) = unsafe {
                let inputs = std::array::from_fn(|nth| {
                    input(call, self.inputs[nth], (row * heads + head) * widths[nth], widths[nth])
                });
                (inputs, floats(call, output, (row * heads + head) * value_width, value_width))
            };
            advance(matrix, [query, key, value], beta[0], log_decay[0], Some(out));
            if tentative {
                logged
                    .iter_mut()
                    .zip(key.iter().chain(value).chain(beta).chain(log_decay))
                    .for_each(|(to, from)| *to = *from);
            }
        }
    }
}

/// One row. Columns of the matrix do not mix, so it goes in strips whose sums stay in registers.
#[inline(always)]
fn advance(matrix: &mut [f32], vectors: [&[f32]; 3], beta: f32, log_decay: f32, mut out: Option<&mut [f32]>) {
    let width = vectors[2].len();
    let decay = math::exp(log_decay);
    let mut at = 0;
    while at < width {
        let out = out.as_deref_mut().map(|out| &mut out[at..]);
        at += match width - at {
            64.. => strip::<64>(matrix, at, vectors, beta, decay, out),
            16.. => strip::<16>(matrix, at, vectors, beta, decay, out),
            _ => strip::<1>(matrix, at, vectors, beta, decay, out),
        };
    }
}

#[inline(always)]
fn strip<const N: usize>(
    matrix: &mut [f32],
    at: usize,
    [query, key, value]: [&[f32]; 3],
    beta: f32,
    decay: f32,
    out: Option<&mut [f32]>,
) -> usize {
    let mut change = [0.0; N];
    let mut result = [0.0; N];
    for (line, key) in matrix.chunks_exact(value.len()).zip(key) {
        change.iter_mut().zip(&line[at..][..N]).for_each(|(known, element)| *known += key * element);
    }
    change.iter_mut().zip(&value[at..][..N]).for_each(|(known, value)| *known = beta * (value - decay * *known));
    for ((line, key), query) in matrix.chunks_exact_mut(value.len()).zip(key).zip(query) {
        for ((element, change), result) in line[at..][..N].iter_mut().zip(&change).zip(&mut result) {
            *element = decay * *element + key * change;
            *result += query * *element;
        }
    }
    out.into_iter().for_each(|out| out[..N].copy_from_slice(&result));
    N
}
