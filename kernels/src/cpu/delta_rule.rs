//! The delta rule. It takes a sequence's rows one after another, so its bits cannot depend on how the rows were cut into
//! batches.

use std::cell::RefCell;

use hipc_ir::primitive::delta_rule::{DeltaRule, Matrices};
use hipc_ir::table::Row;

use super::simd::{Simd, Vectorized};
use super::{Call, math};

/// One head of one sequence's rows.
struct Task<'a> {
    delta: &'a DeltaRule,
    call: &'a Call<'a>,
    first: Row,
    head: usize,
    /// The matrix as tentative rows leave it.
    spare: &'a mut Vec<f32>,
}

/// One head's inputs at one position.
#[derive(Clone, Copy)]
struct Update<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    beta: f32,
    log_decay: f32,
}

thread_local!(static SPARE: RefCell<Vec<f32>> = RefCell::default());

/// # Safety
/// As for [`super::Prepared::run`].
pub(super) unsafe fn run(delta: &DeltaRule, call: &Call) {
    call.each_run(delta.matrices.heads, |first, head| {
        // SAFETY: the caller's promises hold, and no other task has this run's head.
        SPARE.with_borrow_mut(|spare| unsafe { call.isa.run(Task { delta, call, first, head, spare }) })
    });
}

impl<'a> Update<'a> {
    /// `nth` counts heads through all rows.
    ///
    /// # Safety
    /// The launch's inputs have that head.
    #[inline(always)]
    unsafe fn of_inputs(delta: &DeltaRule, call: &Call, nth: usize) -> Self {
        let Matrices { key_width, value_width, .. } = delta.matrices;
        // SAFETY: the verifier has matched the inputs to these widths.
        unsafe {
            Self {
                query: call.floats(delta.inputs.queries, nth * key_width, key_width),
                key: call.floats(delta.inputs.keys, nth * key_width, key_width),
                value: call.floats(delta.inputs.values, nth * value_width, value_width),
                beta: call.floats(delta.inputs.beta, nth, 1)[0],
                log_decay: call.floats(delta.inputs.log_decay, nth, 1)[0],
            }
        }
    }

    /// A logged position gives no result, so any query will do.
    #[inline(always)]
    fn of_log(entry: &'a [f32], matrices: Matrices) -> Self {
        let (key, rest) = entry.split_at(matrices.key_width);
        let (value, factors) = rest.split_at(matrices.value_width);
        Self { query: key, key, value, beta: factors[0], log_decay: factors[1] }
    }

    #[inline(always)]
    fn log(self, entry: &mut [f32]) {
        let (key, rest) = entry.split_at_mut(self.key.len());
        let (value, factors) = rest.split_at_mut(self.value.len());
        key.copy_from_slice(self.key);
        value.copy_from_slice(self.value);
        factors.copy_from_slice(&[self.beta, self.log_decay]);
    }
}

impl Vectorized for Task<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let Task { delta, call, first, head, spare } = self;
        let matrices @ Matrices { heads, key_width, value_width } = delta.matrices;
        let each = matrices.head_floats();
        let entry = matrices.entry_floats();
        let start = first.position as usize;
        // SAFETY: the state has each sequence's heads, and this one is this task's alone.
        let own = unsafe { call.floats_mut(delta.state, (first.sequence as usize * heads + head) * each, each) };
        let (kept, log) = own.split_at_mut(key_width * value_width);
        if first.taken_before == 0 {
            kept.fill(0.0);
        }
        for position in first.taken_before as usize..start + first.run_length as usize {
            if position == first.taken_after as usize {
                kept.clone_into(spare);
            }
            let is_tentative = position >= first.taken_after as usize;
            let logged = &mut log[position % Matrices::LOG_ROWS * entry..][..entry];
            let matrix = if is_tentative { &mut spare[..] } else { &mut *kept };
            let Some(index) = position.checked_sub(start) else {
                advance(matrix, Update::of_log(logged, matrices), None);
                continue;
            };
            let nth = first.in_run(index) * heads + head;
            // SAFETY: the inputs have every head of the run's rows.
            let update = unsafe { Update::of_inputs(delta, call, nth) };
            // SAFETY: so has the output, and this head is this task's alone.
            let out = unsafe { call.floats_mut(delta.output, nth * value_width, value_width) };
            advance(matrix, update, Some(out));
            if is_tentative {
                update.log(logged);
            }
        }
    }
}

/// One row. Columns of the matrix do not mix, so it goes in runs of columns whose sums stay in registers.
#[inline(always)]
fn advance(matrix: &mut [f32], update: Update, mut out: Option<&mut [f32]>) {
    let width = update.value.len();
    let decay = math::exp(update.log_decay);
    let mut at = 0;
    while at < width {
        let out = out.as_deref_mut().map(|out| &mut out[at..]);
        at += match width - at {
            64.. => columns::<64>(matrix, at, update, decay, out),
            16.. => columns::<16>(matrix, at, update, decay, out),
            _ => columns::<1>(matrix, at, update, decay, out),
        };
    }
}

/// Advances `N` columns from `at`, and gives `N`.
#[inline(always)]
fn columns<const N: usize>(
    matrix: &mut [f32],
    at: usize,
    update: Update,
    decay: f32,
    out: Option<&mut [f32]>,
) -> usize {
    let Update { query, key, value, beta, .. } = update;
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
    if let Some(out) = out {
        out[..N].copy_from_slice(&result);
    }
    N
}
