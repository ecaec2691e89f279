//! Runs a row program. Each instruction is one vectorized pass over arrays that stay in cache.

use std::cell::RefCell;
use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use hipc_ir::op::{Binary, RowOp, Unary, View, index, rank};
use hipc_ir::table::{NO_SLOT, Row};
use hipc_ir::tape::{Kernel, RowProgram, Source, Store, Type};

use super::simd::{Simd, Vectorized};
use super::{Call, math, store};

/// Elements of work that are worth a task of their own.
const TASK_WORK: usize = 16 << 10;

/// Where each value lies in a thread's scratch. A value takes the place of a dead one of its length.
#[derive(Default)]
pub(super) struct Plan {
    offsets: Vec<usize>,
    floats: usize,
    work: usize,
}

impl Plan {
    pub fn new(program: &RowProgram) -> Self {
        let mut last_use = vec![usize::MAX; program.values.len()];
        for (at, value) in program.values.iter().enumerate() {
            value.operands.iter().for_each(|&operand| last_use[operand] = at);
        }
        for store in &program.stores {
            let (Store::Value { value: a @ b, .. }
            | Store::Carry { value: a @ b, .. }
            | Store::Cache { keys: a, values: b, .. }) = *store;
            (last_use[a], last_use[b]) = (usize::MAX, usize::MAX);
        }
        // (offset, length, the value that is there).
        let mut plan = Plan::default();
        let mut places = Vec::<(usize, usize, usize)>::new();
        for (at, value) in program.values.iter().enumerate() {
            let len = if matches!(value.source, Source::Load(_)) { 0 } else { value.len.next_multiple_of(16) };
            let free = places.iter().position(|place| place.1 == len && last_use[place.2] < at).unwrap_or_else(|| {
                places.push((plan.floats, len, at));
                plan.floats += len;
                places.len() - 1
            });
            places[free].2 = at;
            plan.offsets.push(places[free].0);
            plan.work += value.len;
        }
        plan
    }
}

thread_local!(static SCRATCH: RefCell<Vec<f32>> = RefCell::default());

/// # Safety
/// As for [`super::Prepared::run`].
pub(super) unsafe fn run(kernel: &Kernel, program: &RowProgram, plan: &Plan, call: &Call, rows: usize) {
    let each = (TASK_WORK / plan.work.max(1)).max(rows / (8 * call.threads.count())).max(1);
    call.threads.run(rows.div_ceil(each), &|task| {
        SCRATCH.with_borrow_mut(|scratch| {
            scratch.resize(scratch.len().max(plan.floats + 16), 0.0);
            let scratch = scratch.as_mut_ptr().wrapping_add(scratch.as_ptr().align_offset(64).min(16));
            // SAFETY: the caller's promises hold, the scratch has the plan's size, and no other task has these rows.
            unsafe {
                call.isa.run(Rows {
                    kernel,
                    program,
                    plan,
                    call,
                    scratch,
                    rows: task * each..rows.min((task + 1) * each),
                })
            };
        });
    });
}

struct Rows<'a> {
    kernel: &'a Kernel,
    program: &'a RowProgram,
    plan: &'a Plan,
    call: &'a Call<'a>,
    scratch: *mut f32,
    rows: Range<usize>,
}

impl Rows<'_> {
    /// Where a sequence's history has a position.
    fn in_ring(&self, param: usize, row: &Row, position: u32, width: usize) -> *mut f32 {
        let ring = self.kernel.state(param).ring();
        self.call.args[param]
            .cast::<f32>()
            .wrapping_add((row.sequence as usize * ring + position as usize % ring) * width)
    }

    /// # Safety
    /// The value has been computed for this row, and its place has not been taken since.
    #[inline(always)]
    unsafe fn value(&self, at: usize, row: usize) -> &[f32] {
        let value = &self.program.values[at];
        let start = match value.source {
            Source::Load(param) if matches!(self.kernel.params[param].ty, Type::Constant(_)) => {
                self.call.args[param].cast()
            }
            Source::Load(param) => {
                self.call.args[param].cast::<f32>().wrapping_add(row * self.kernel.form(param).width)
            }
            _ => self.scratch.wrapping_add(self.plan.offsets[at]),
        };
        // SAFETY: the verifier has matched a loaded buffer to the length, and the plan has room for any other value.
        unsafe { from_raw_parts(start, value.len) }
    }
}

impl Vectorized for Rows<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let Rows { kernel, program, call, .. } = self;
        for row in self.rows.clone() {
            let entry = call.table.row(row);
            // SAFETY: operands come before their users, and the plan keeps them until the last one.
            let value = |at: usize| unsafe { self.value(at, row) };
            for (instruction, &offset) in
                program.values.iter().zip(&self.plan.offsets).filter(|entry| !matches!(entry.0.source, Source::Load(_)))
            {
                // SAFETY: the plan gives each result a place apart from every live value.
                let out = unsafe { from_raw_parts_mut(self.scratch.add(offset), instruction.len) };
                let operands: [&[f32]; 3] =
                    std::array::from_fn(|at| instruction.operands.get(at).map_or(&[][..], |&operand| value(operand)));
                match &instruction.source {
                    Source::Token => out[0] = call.table.token(&entry) as f32,
                    &Source::Carried(param) => {
                        let from = self.in_ring(param, &entry, entry.position.saturating_sub(1), out.len());
                        // SAFETY: the ring has rows of this width, and this one is an earlier pass's.
                        out.copy_from_slice(unsafe { from_raw_parts(from, out.len()) });
                    }
                    Source::Position => out[0] = entry.rope_position as f32,
                    Source::Fetched(at) => out
                        .iter_mut()
                        .zip(&call.table.0[entry.fetched as usize + at..])
                        .for_each(|(out, &word)| *out = f32::from_bits(word)),
                    &Source::Lookup(param) => {
                        let table = kernel.matrix(param);
                        out.chunks_mut(table.columns)
                            .zip(operands[0])
                            .for_each(|(out, &id)| (call.look_up)(param, index(id, table.rows), out));
                    }
                    Source::Op(op) => apply(op, operands, out),
                    Source::Load(_) | Source::Product(_) => {}
                }
            }
            for &store in &program.stores {
                match store {
                    Store::Value { value: stored, to } => {
                        let bytes = kernel.form(to).row_bytes();
                        // SAFETY: the buffer has this row, and only this task writes it.
                        store::encode(kernel.form(to), value(stored), unsafe {
                            from_raw_parts_mut(call.args[to].add(row * bytes), bytes)
                        });
                    }
                    Store::Cache { keys, values, to } if entry.slot != NO_SLOT => {
                        let cache = kernel.cache(to);
                        let slot = cache.slot_of(call.table, &entry);
                        // SAFETY: the table's pages are inside the cache, and each row has a slot of its own.
                        unsafe {
                            crate::kv::write(
                                &cache,
                                false,
                                call.args[to].add(slot.page_offset),
                                slot.in_page,
                                value(keys),
                                value(values),
                            )
                        };
                    }
                    // A long run would go round the ring, and only its end is read again.
                    Store::Carry { value: kept, to }
                        if (entry.run_length - entry.run_index) as usize <= kernel.state(to).ring() =>
                    {
                        let (kept, width) = (value(kept), program.values[kept].len);
                        // SAFETY: the ring has rows of this width, and no other row of the launch has this one.
                        unsafe { from_raw_parts_mut(self.in_ring(to, &entry, entry.position, width), width) }
                            .copy_from_slice(kept);
                    }
                    Store::Cache { .. } | Store::Carry { .. } => {}
                }
            }
        }
    }
}

#[inline(always)]
fn map(a: &[f32], out: &mut [f32], function: impl Fn(f32) -> f32) {
    for (out, &a) in out.iter_mut().zip(a) {
        *out = function(a);
    }
}

/// An operand that is shorter than the result repeats.
#[inline(always)]
fn zip(a: &[f32], b: &[f32], out: &mut [f32], function: impl Fn(f32, f32) -> f32) {
    match (a, b) {
        (_, &[b]) if a.len() == out.len() => map(a, out, |a| function(a, b)),
        (&[a], _) if b.len() == out.len() => map(b, out, |b| function(a, b)),
        _ => {
            let mut at = 0;
            while at < out.len() {
                let a = &a[at % a.len()..];
                let b = &b[at % b.len()..];
                for ((out, &a), &b) in out[at..].iter_mut().zip(a).zip(b) {
                    *out = function(a, b);
                }
                at += a.len().min(b.len());
            }
        }
    }
}

/// [`RowOp::apply`], in f32 and in place.
#[inline(always)]
fn apply(op: &RowOp, [a, b, c]: [&[f32]; 3], out: &mut [f32]) {
    match *op {
        RowOp::Scalar(value) => out[0] = value.get(),
        RowOp::Unary(Unary::Exp) => map(a, out, math::exp),
        RowOp::Unary(Unary::Sigmoid) => map(a, out, math::sigmoid),
        RowOp::Unary(Unary::Tanh) => map(a, out, math::tanh),
        RowOp::Unary(Unary::Sqrt) => map(a, out, f32::sqrt),
        RowOp::Unary(Unary::Abs) => map(a, out, f32::abs),
        RowOp::Unary(Unary::Erf) => map(a, out, libm::erff),
        RowOp::Unary(rare) => map(a, out, |a| rare.apply(f64::from(a)) as f32),
        RowOp::Binary(Binary::Add) => zip(a, b, out, |a, b| a + b),
        RowOp::Binary(Binary::Sub) => zip(a, b, out, |a, b| a - b),
        RowOp::Binary(Binary::Mul) => zip(a, b, out, |a, b| a * b),
        RowOp::Binary(Binary::Div) => zip(a, b, out, |a, b| a / b),
        RowOp::Binary(Binary::Max) => zip(a, b, out, math::max),
        RowOp::Binary(Binary::Min) => zip(a, b, out, |a, b| if a < b || a.is_nan() { a } else { b }),
        RowOp::Binary(rare) => zip(a, b, out, |a, b| rare.apply(f64::from(a), f64::from(b)) as f32),
        RowOp::Select => {
            let operands = a.iter().cycle().zip(b.iter().cycle().zip(c.iter().cycle()));
            out.iter_mut()
                .zip(operands)
                .for_each(|(out, (&mask, (&yes, &no)))| *out = if mask != 0.0 { yes } else { no });
        }
        RowOp::View(ref view) => copy_view(view, a, out),
        RowOp::Concat { left, right } => {
            for (out, (a, b)) in out.chunks_mut(left + right).zip(a.chunks(left).zip(b.chunks(right))) {
                out[..left].copy_from_slice(a);
                out[left..].copy_from_slice(b);
            }
        }
        RowOp::Gather { count, inner, picks } => {
            for (at, (out, &id)) in out.chunks_mut(inner).zip(b).enumerate() {
                out.copy_from_slice(&a[(at / picks * count + index(id, count)) * inner..][..inner]);
            }
        }
        RowOp::Reduce { fold: Binary::Add, count, inner } => reduce(a, count, inner, out, 0.0, |a, b| a + b),
        RowOp::Reduce { count, inner, .. } => reduce(a, count, inner, out, f32::NEG_INFINITY, math::max),
        RowOp::Norm { width, eps } => {
            for (out, a) in out.chunks_mut(width).zip(a.chunks(width)) {
                let inverse = 1.0 / (math::fold(a, 0.0, |a| a * a, |a, b| a + b) / width as f32 + eps.get()).sqrt();
                // Squares that overflow must not turn a row into zeros in silence.
                let inverse = if inverse == 0.0 { f32::NAN } else { inverse };
                map(a, out, |a| a * inverse);
            }
        }
        RowOp::Rope { width, pairs, adjacent } => {
            for (out, a) in out.chunks_mut(width).zip(a.chunks(width)) {
                out[2 * pairs..].copy_from_slice(&a[2 * pairs..]);
                rotate(&a[..2 * pairs], &b[..pairs], &c[..pairs], adjacent, &mut out[..2 * pairs]);
            }
        }
        RowOp::TopK { width, count } => {
            for (out, a) in out.chunks_mut(count).zip(a.chunks(width)) {
                let keys = || a.iter().zip(0u32..).map(|(&value, at)| u64::from(rank(value)) << 32 | u64::from(!at));
                let mut previous = u64::MAX;
                for (nth, out) in out.iter_mut().enumerate() {
                    previous = keys().map(|key| if nth == 0 || key < previous { key } else { 0 }).fold(0, u64::max);
                    *out = !(previous as u32) as f32;
                }
            }
        }
    }
}

#[inline(always)]
fn copy_view(view: &View, a: &[f32], out: &mut [f32]) {
    let (run, stride) = view.axes.last().copied().unwrap_or((1, 1));
    for (nth, out) in out.chunks_mut(run).enumerate() {
        let from = &a[view.source(nth * run)..];
        match stride {
            0 => out.fill(from[0]),
            1 => out.copy_from_slice(&from[..run]),
            _ => out.iter_mut().zip(from.iter().step_by(stride)).for_each(|(out, &a)| *out = a),
        }
    }
}

#[inline(always)]
fn reduce(a: &[f32], count: usize, inner: usize, out: &mut [f32], neutral: f32, join: impl Fn(f32, f32) -> f32) {
    for (out, a) in out.chunks_mut(inner).zip(a.chunks(count * inner)) {
        if inner == 1 {
            out[0] = math::fold(a, neutral, |a| a, &join);
            continue;
        }
        out.copy_from_slice(&a[..inner]);
        for next in a[inner..].chunks(inner) {
            out.iter_mut().zip(next).for_each(|(out, &next)| *out = join(*out, next));
        }
    }
}

#[inline(always)]
fn rotate(a: &[f32], cos: &[f32], sin: &[f32], adjacent: bool, out: &mut [f32]) {
    let turn = |x: f32, y: f32, (cos, sin): (&f32, &f32)| [x * cos - y * sin, y * cos + x * sin];
    let angles = cos.iter().zip(sin);
    if adjacent {
        for ((out, &[x, y]), angle) in out.as_chunks_mut().0.iter_mut().zip(a.as_chunks().0).zip(angles) {
            *out = turn(x, y, angle);
        }
    } else {
        let (xs, ys) = a.split_at(cos.len());
        let (first, second) = out.split_at_mut(cos.len());
        for (((first, second), (&x, &y)), angle) in first.iter_mut().zip(second).zip(xs.iter().zip(ys)).zip(angles) {
            [*first, *second] = turn(x, y, angle);
        }
    }
}
