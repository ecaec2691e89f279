//! The recurrence. It takes a sequence's rows one after another, so its bits cannot depend on how the rows were cut into
//! batches.

use std::cell::RefCell;

use hipc_ir::limits::RECURRENCE_WIDTH;
use hipc_ir::primitive::recurrence::{Decay, Matrices, Recurrence};
use hipc_ir::table::Row;

use super::simd::{Simd, Vectorized};
use super::{Call, math};

/// The floats of a vector.
const LANES: usize = 16;
/// The columns that go together. With their changes, they fill most of 16 registers of half a vector each.
const RUN: usize = 2 * LANES;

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
                // SAFETY: `S` is present.
                unsafe { form.advance::<S>(matrix, Update::of_log(logged, matrices), None) };
                continue;
            };
            let nth = first.in_run(index) * heads + head;
            // SAFETY: the inputs have every head of the run's rows.
            let update = unsafe { Update::of_inputs(work, call, nth) };
            // SAFETY: so has the output, and this head is this task's alone.
            let out = unsafe { call.floats_mut(work.output, nth * value_width, value_width) };
            // SAFETY: `S` is present.
            unsafe { form.advance::<S>(matrix, update, Some(out)) };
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

/// Consecutive columns of a matrix, which fill `VECTORS` or else are the last few.
#[derive(Clone, Copy)]
struct Columns<const VECTORS: usize> {
    first: usize,
    count: usize,
}

/// Its methods need `S` to be present.
impl<const VECTORS: usize> Columns<VECTORS> {
    /// These columns of a line, with zeros after the last.
    #[inline(always)]
    unsafe fn load<S: Simd>(self, line: &[f32]) -> [S::F; VECTORS] {
        let mut own = &line[self.first..][..self.count];
        let mut padded = [[0.0; LANES]; VECTORS];
        if self.count < VECTORS * LANES {
            padded.as_flattened_mut()[..self.count].copy_from_slice(own);
            own = padded.as_flattened();
        }
        // SAFETY: `own` has all the lanes of so many vectors.
        unsafe {
            let mut vectors = [S::splat_float(0.0); VECTORS];
            for (nth, vector) in vectors.iter_mut().enumerate() {
                *vector = S::load_floats(own.as_ptr().add(nth * LANES));
            }
            vectors
        }
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(self, line: &mut [f32], vectors: [S::F; VECTORS]) {
        for (own, vector) in line[self.first..][..self.count].chunks_mut(LANES).zip(vectors) {
            // SAFETY: it stores no more lanes than `own` has.
            unsafe { S::store_first(own.as_mut_ptr(), own.len(), vector) };
        }
    }
}

/// Its methods need `S` to be present.
impl Form<'_> {
    /// One row. Columns of the matrix do not mix, so it goes in runs of columns whose sums stay in registers.
    #[inline(always)]
    unsafe fn advance<S: Simd>(&mut self, matrix: &mut [f32], update: Update, mut out: Option<&mut [f32]>) {
        let line_decays = &mut self.line_decays[..update.key.len()];
        match self.matrices.decay {
            Decay::ByHead => line_decays.fill(math::exp(update.log_decay[0])),
            Decay::ByKey => {
                line_decays.iter_mut().zip(update.log_decay).for_each(|(decay, &log)| *decay = math::exp(log))
            }
            Decay::ByValue => {}
        }
        let width = update.value.len();
        let mut first = 0;
        while first < width {
            let out = out.as_deref_mut();
            // SAFETY: `S` is present.
            first += unsafe {
                match width - first {
                    RUN.. => self.columns::<S, { RUN / LANES }>(matrix, Columns { first, count: RUN }, update, out),
                    LANES.. => self.columns::<S, 1>(matrix, Columns { first, count: LANES }, update, out),
                    count => self.columns::<S, 1>(matrix, Columns { first, count }, update, out),
                }
            };
        }
    }

    /// What the columns gain, for each unit of the key.
    #[inline(always)]
    unsafe fn change<S: Simd, const N: usize>(&self, matrix: &[f32], columns: Columns<N>, update: Update) -> [S::F; N] {
        let Update { key, value, beta, .. } = update;
        // SAFETY: `S` is present.
        unsafe {
            let mut change = columns.load::<S>(value);
            if !self.matrices.corrects {
                return change;
            }
            for ((line, key), decay) in matrix.chunks_exact(value.len()).zip(key).zip(&self.line_decays) {
                let factor = S::splat_float(-decay * key);
                for (change, elements) in change.iter_mut().zip(columns.load::<S>(line)) {
                    *change = S::fma(factor, elements, *change);
                }
            }
            for change in &mut change {
                *change = S::mul(*change, S::splat_float(beta));
            }
            change
        }
    }

    /// The decay of the columns of the nth line.
    #[inline(always)]
    unsafe fn decay<S: Simd, const N: usize>(&self, nth: usize, columns: Columns<N>, update: Update) -> [S::F; N] {
        // SAFETY: `S` is present.
        unsafe {
            if self.matrices.decay != Decay::ByValue {
                return [S::splat_float(self.line_decays[nth]); N];
            }
            let mut decays = columns.load::<S>(update.log_decay);
            if let Some(rate) = self.rate {
                for (decay, rate) in decays.iter_mut().zip(columns.load::<S>(&rate[nth * update.value.len()..])) {
                    *decay = S::mul(*decay, rate);
                }
            }
            for decay in &mut decays {
                let mut lanes = [0.0; LANES];
                S::store(lanes.as_mut_ptr(), *decay);
                for lane in &mut lanes {
                    *lane = math::exp(*lane);
                }
                *decay = S::load_floats(lanes.as_ptr());
            }
            decays
        }
    }

    /// Advances some columns, and gives how many.
    #[inline(always)]
    unsafe fn columns<S: Simd, const N: usize>(
        &self,
        matrix: &mut [f32],
        columns: Columns<N>,
        update: Update,
        out: Option<&mut [f32]>,
    ) -> usize {
        // SAFETY: `S` is present.
        unsafe {
            let change = self.change::<S, N>(matrix, columns, update);
            let mut result = [S::splat_float(0.0); N];
            for (nth, line) in matrix.chunks_exact_mut(update.value.len()).enumerate() {
                let key = S::splat_float(update.key[nth]);
                let query = S::splat_float(update.query[nth]);
                let decay = self.decay::<S, N>(nth, columns, update);
                let mut elements = columns.load::<S>(line);
                for at in 0..N {
                    elements[at] = S::fma(key, change[at], S::mul(decay[at], elements[at]));
                    result[at] = S::fma(query, elements[at], result[at]);
                }
                columns.store::<S>(line, elements);
            }
            if let Some(out) = out {
                columns.store::<S>(out, result);
            }
        }
        columns.count
    }
}
