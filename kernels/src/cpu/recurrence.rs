//! The recurrence. It takes a sequence's rows one after another, so its bits cannot depend on how the rows were cut into
//! batches.

use std::cell::RefCell;

use hipc_ir::limits::RECURRENCE_WIDTH;
use hipc_ir::primitive::recurrence::{Decay, Matrices, Recurrence};
use hipc_ir::table::Row;

use super::simd::{Simd, Vectorized};
use super::{Call, math};

/// One head of one sequence's rows.
struct Task<'a> {
    work: &'a Recurrence,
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
    /// It is 1 if the recurrence does not correct.
    beta: f32,
    log_decay: &'a [f32],
}

thread_local!(static SPARE: RefCell<Vec<f32>> = RefCell::default());

/// # Safety
/// As for [`super::Prepared::run`].
pub(super) unsafe fn run(work: &Recurrence, call: &Call) {
    call.each_run(work.matrices.heads, |first, head| {
        // SAFETY: the caller's promises hold, and no other task has this run's head.
        SPARE.with_borrow_mut(|spare| unsafe { call.isa.run(Task { work, call, first, head, spare }) })
    });
}

impl<'a> Update<'a> {
    /// `nth` counts heads through all rows.
    ///
    /// # Safety
    /// The launch's inputs have that head.
    #[inline(always)]
    unsafe fn of_inputs(work: &Recurrence, call: &Call, nth: usize) -> Self {
        let Matrices { heads, key_heads, key_width, value_width, .. } = work.matrices;
        let key_at = nth / (heads / key_heads) * key_width;
        let decay_width = work.matrices.decay_width();
        // SAFETY: the verifier has matched the inputs to these widths.
        unsafe {
            Self {
                query: call.floats(work.inputs.queries, key_at, key_width),
                key: call.floats(work.inputs.keys, key_at, key_width),
                value: call.floats(work.inputs.values, nth * value_width, value_width),
                beta: work.inputs.beta.map_or(1.0, |beta| call.floats(beta, nth, 1)[0]),
                log_decay: call.floats(work.inputs.log_decay, nth * decay_width, decay_width),
            }
        }
    }

    /// A logged position gives no result, so any query will do.
    #[inline(always)]
    fn of_log(entry: &'a [f32], matrices: Matrices) -> Self {
        let (key, rest) = entry.split_at(matrices.key_width);
        let (value, factors) = rest.split_at(matrices.value_width);
        let (log_decay, beta) = factors.split_at(matrices.decay_width());
        Self { query: key, key, value, beta: beta[0], log_decay }
    }

    #[inline(always)]
    fn log(self, entry: &mut [f32]) {
        let (key, rest) = entry.split_at_mut(self.key.len());
        let (value, factors) = rest.split_at_mut(self.value.len());
        key.copy_from_slice(self.key);
        value.copy_from_slice(self.value);
        let (log_decay, beta) = factors.split_at_mut(self.log_decay.len());
        log_decay.copy_from_slice(self.log_decay);
        beta[0] = self.beta;
    }
}

impl Vectorized for Task<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let Task { work, call, first, head, spare } = self;
        let matrices @ Matrices { heads, key_width, value_width, .. } = work.matrices;
        let each = matrices.head_floats();
        let entry = matrices.entry_floats();
        let start = first.position as usize;
        // SAFETY: the state has each sequence's heads, and this one is this task's alone.
        let own = unsafe { call.floats_mut(work.state, (first.sequence as usize * heads + head) * each, each) };
        let (kept, log) = own.split_at_mut(key_width * value_width);
        // SAFETY: the rates are a matrix for each head.
        let rate = work.inputs.rate.map(|rate| unsafe { call.floats(rate, head * kept.len(), kept.len()) });
        let mut form = Form { matrices, rate, line_decays: [0.0; RECURRENCE_WIDTH] };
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
                form.advance(matrix, Update::of_log(logged, matrices), None);
                continue;
            };
            let nth = first.in_run(index) * heads + head;
            // SAFETY: the inputs have every head of the run's rows.
            let update = unsafe { Update::of_inputs(work, call, nth) };
            // SAFETY: so has the output, and this head is this task's alone.
            let out = unsafe { call.floats_mut(work.output, nth * value_width, value_width) };
            form.advance(matrix, update, Some(out));
            if is_tentative {
                update.log(logged);
            }
        }
    }
}

/// How one head takes a row in.
struct Form<'a> {
    matrices: Matrices,
    rate: Option<&'a [f32]>,
    /// The current row's decay of each line of the matrix, unless it decays by value.
    line_decays: [f32; RECURRENCE_WIDTH],
}

impl Form<'_> {
    /// One row. Columns of the matrix do not mix, so it goes in runs of columns whose sums stay in registers.
    #[inline(always)]
    fn advance(&mut self, matrix: &mut [f32], update: Update, mut out: Option<&mut [f32]>) {
        let line_decays = &mut self.line_decays[..update.key.len()];
        match self.matrices.decay {
            Decay::ByHead => line_decays.fill(math::exp(update.log_decay[0])),
            Decay::ByKey => {
                line_decays.iter_mut().zip(update.log_decay).for_each(|(decay, &log)| *decay = math::exp(log))
            }
            Decay::ByValue => {}
        }
        let width = update.value.len();
        let mut at = 0;
        while at < width {
            let out = out.as_deref_mut().map(|out| &mut out[at..]);
            at += match width - at {
                64.. => self.columns::<64>(matrix, at, update, out),
                16.. => self.columns::<16>(matrix, at, update, out),
                _ => self.columns::<1>(matrix, at, update, out),
            };
        }
    }

    /// What `N` columns from `at` gain, for each unit of the key.
    #[inline(always)]
    fn change<const N: usize>(&self, matrix: &[f32], at: usize, update: Update) -> [f32; N] {
        let Update { key, value, beta, .. } = update;
        if !self.matrices.corrects {
            return std::array::from_fn(|column| value[at..][..N][column]);
        }
        let mut known = [0.0; N];
        for ((line, key), decay) in matrix.chunks_exact(value.len()).zip(key).zip(&self.line_decays) {
            let decayed_key = decay * key;
            known.iter_mut().zip(&line[at..][..N]).for_each(|(known, element)| *known += decayed_key * element);
        }
        known.iter_mut().zip(&value[at..][..N]).for_each(|(known, value)| *known = beta * (value - *known));
        known
    }

    /// Advances `N` columns from `at`, and gives `N`.
    #[inline(always)]
    fn columns<const N: usize>(&self, matrix: &mut [f32], at: usize, update: Update, out: Option<&mut [f32]>) -> usize {
        let Update { query, key, value, log_decay, .. } = update;
        let change = self.change::<N>(matrix, at, update);
        let mut result = [0.0; N];
        let lines = matrix.chunks_exact_mut(value.len()).map(|line| &mut line[at..][..N]);
        if self.matrices.decay == Decay::ByValue {
            let log_decay = &log_decay[at..][..N];
            for (nth, line) in lines.enumerate() {
                let rate = self.rate.map_or(&[1.0; N][..], |rate| &rate[nth * value.len() + at..][..N]);
                for column in 0..N {
                    line[column] =
                        math::exp(log_decay[column] * rate[column]) * line[column] + key[nth] * change[column];
                    result[column] += query[nth] * line[column];
                }
            }
        } else {
            for (((line, key), query), decay) in lines.zip(key).zip(query).zip(&self.line_decays) {
                for ((element, change), result) in line.iter_mut().zip(&change).zip(&mut result) {
                    *element = decay * *element + key * change;
                    *result += query * *element;
                }
            }
        }
        if let Some(out) = out {
            out[..N].copy_from_slice(&result);
        }
        N
    }
}
