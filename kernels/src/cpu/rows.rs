//! Runs a row program. Each instruction is one vectorized loop over arrays that stay in cache.

use std::cell::RefCell;
use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use hipc_ir::op::{Axis, Binary, Unary, View, index, rank};
use hipc_ir::primitive::RowOp;
use hipc_ir::primitive::history::RingOperand;
use hipc_ir::primitive::norm::Norm;
use hipc_ir::primitive::program::{RowProgram, Source, Store};
use hipc_ir::primitive::rope::Rope;
use hipc_ir::primitive::top_k::TopK;
use hipc_ir::table::Row;
use hipc_ir::tape::Kernel;

use super::simd::{Simd, Vectorized};
use super::{Call, math, store};
use crate::kv;
use crate::layout::Order;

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
        for value in program.stores.iter().flat_map(|store| store.values()) {
            last_use[value] = usize::MAX;
        }
        let mut plan = Plan::default();
        let mut places = Vec::<Place>::new();
        for (at, value) in program.values.iter().enumerate() {
            let len = if is_loaded(&value.source) { 0 } else { value.len.next_multiple_of(16) };
            match places.iter_mut().find(|place| place.len == len && last_use[place.value] < at) {
                Some(free) => {
                    free.value = at;
                    plan.offsets.push(free.offset);
                }
                None => {
                    places.push(Place { offset: plan.floats, len, value: at });
                    plan.offsets.push(plan.floats);
                    plan.floats += len;
                }
            }
            plan.work += value.len;
        }
        plan
    }
}

/// Floats of a thread's scratch, with the newest value that was put there.
struct Place {
    offset: usize,
    len: usize,
    value: usize,
}

/// Whether a value is read where it lies, and so is never computed.
#[inline(always)]
fn is_loaded(source: &Source) -> bool {
    matches!(source, Source::Load(_) | Source::LoadPart(_) | Source::Constant(_))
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

/// Some rows of one launch.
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
    fn in_ring(&self, ring: RingOperand, row: &Row, position: u32) -> *mut f32 {
        let rows = ring.history.ring_rows();
        let nth = row.sequence as usize * rows + position as usize % rows;
        self.call.address(ring.state).cast::<f32>().wrapping_add(nth * ring.history.width)
    }

    /// # Safety
    /// The value has been computed for this row, and its place has not been taken since.
    #[inline(always)]
    unsafe fn value(&self, at: usize, row: usize) -> &[f32] {
        let value = &self.program.values[at];
        let start = match value.source {
            Source::Constant(constant) => self.call.address(constant).cast(),
            Source::Load(rows) | Source::LoadPart(rows) => {
                self.call.address(rows).cast::<f32>().wrapping_add(row * self.kernel.ty(rows).width)
            }
            _ => self.scratch.wrapping_add(self.plan.offsets[at]),
        };
        // SAFETY: the verifier has matched a loaded buffer to the length, and the plan has room for any other value.
        unsafe { from_raw_parts(start, value.len) }
    }

    /// # Safety
    /// The values before this one have been computed for the row, whose entry this is.
    #[inline(always)]
    unsafe fn compute(&self, at: usize, row: usize, entry: &Row) {
        let Rows { kernel, call, .. } = *self;
        let instruction = &self.program.values[at];
        // SAFETY: the plan gives each result a place apart from every live value.
        let out = unsafe { from_raw_parts_mut(self.scratch.add(self.plan.offsets[at]), instruction.len) };
        // SAFETY: operands come before their users, and the plan keeps them until the last one.
        let value = |&operand: &usize| unsafe { self.value(operand, row) };
        let operands: [&[f32]; 3] = std::array::from_fn(|nth| instruction.operands.get(nth).map_or(&[][..], value));
        match instruction.source {
            Source::Token => out[0] = call.table.token(entry) as f32,
            Source::Position => out[0] = entry.rope_position as f32,
            Source::Carried(ring) => {
                let from = self.in_ring(ring, entry, entry.position.saturating_sub(1));
                // SAFETY: the ring has rows of this width, and this one is an earlier forward's.
                out.copy_from_slice(unsafe { from_raw_parts(from, out.len()) });
            }
            Source::Fetched(first) => {
                let words = &call.table.0[entry.fetched as usize + first..];
                out.iter_mut().zip(words).for_each(|(out, &word)| *out = f32::from_bits(word));
            }
            Source::Lookup(table) => {
                let matrix = kernel.ty(table);
                for (out, &id) in out.chunks_mut(matrix.columns).zip(operands[0]) {
                    (call.look_up)(table, index(id, matrix.rows), out);
                }
            }
            Source::Op(ref op) => apply(op, operands, out),
            Source::Load(_) | Source::LoadPart(_) | Source::Constant(_) => {}
            Source::Product(_) | Source::Reload(_) => unreachable!("the CPU fuses nothing into a matmul"),
        }
    }

    /// # Safety
    /// Every value has been computed for the row, whose entry this is.
    #[inline(always)]
    unsafe fn store(&self, store: Store, row: usize, entry: &Row) {
        let Rows { kernel, call, .. } = *self;
        // SAFETY: the plan keeps a stored value to the end.
        let value = |at: usize| unsafe { self.value(at, row) };
        match store {
            Store::Value { value: stored, to } => {
                let ty = kernel.ty(to);
                // SAFETY: the buffer has this row, and only this task writes it.
                let bytes = unsafe { from_raw_parts_mut(call.address(to).add(row * ty.row_bytes()), ty.row_bytes()) };
                store::encode(ty, value(stored), bytes);
            }
            Store::Cache { keys, values, to } => {
                let cache = kernel.ty(to);
                let Some(slot) = cache.slot_of(call.table, entry) else { return };
                let page = call.address(to).wrapping_add(slot.page_offset);
                // SAFETY: the table's pages are inside the cache, and each row has a slot of its own.
                unsafe {
                    kv::write(
                        &cache,
                        Order::Tiles,
                        page,
                        slot.in_page,
                        value(keys),
                        values.map(value).unwrap_or_default(),
                    )
                };
            }
            // A long run would go round the ring, and only its end is read again.
            Store::Carry { to, .. } if (entry.run_length - entry.run_index) as usize > to.history.ring_rows() => {}
            Store::Carry { value: kept, to } => {
                // SAFETY: the ring has rows of this width, and no other row of the launch has this one.
                let place = unsafe { from_raw_parts_mut(self.in_ring(to, entry, entry.position), to.history.width) };
                place.copy_from_slice(value(kept));
            }
        }
    }
}

impl Vectorized for Rows<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        for row in self.rows.clone() {
            let entry = self.call.table.row(row);
            for (at, instruction) in self.program.values.iter().enumerate() {
                if !is_loaded(&instruction.source) {
                    // SAFETY: the values are computed in order.
                    unsafe { self.compute(at, row, &entry) };
                }
            }
            for &store in &self.program.stores {
                // SAFETY: all have been computed.
                unsafe { self.store(store, row, &entry) };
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
/// Operands that the operation does not take may be anything.
#[inline(always)]
pub(super) fn apply(op: &RowOp, [a, b, c]: [&[f32]; 3], out: &mut [f32]) {
    match *op {
        RowOp::Scalar(value) => out[0] = value.get(),
        RowOp::Unary(Unary::Exp) => map(a, out, math::exp),
        RowOp::Unary(Unary::Sigmoid) => map(a, out, math::sigmoid),
        RowOp::Unary(Unary::Tanh) => map(a, out, math::tanh),
        RowOp::Unary(Unary::Sqrt) => map(a, out, f32::sqrt),
        RowOp::Unary(Unary::Abs) => map(a, out, f32::abs),
        RowOp::Unary(Unary::Floor) => map(a, out, f32::floor),
        RowOp::Unary(Unary::Erf) => map(a, out, libm::erff),
        RowOp::Unary(rare) => map(a, out, |a| rare.apply(f64::from(a)) as f32),
        RowOp::Binary(Binary::Add) => zip(a, b, out, |a, b| a + b),
        RowOp::Binary(Binary::Sub) => zip(a, b, out, |a, b| a - b),
        RowOp::Binary(Binary::Mul) => zip(a, b, out, |a, b| a * b),
        RowOp::Binary(Binary::Div) => zip(a, b, out, |a, b| a / b),
        RowOp::Binary(Binary::Max) => zip(a, b, out, math::max),
        RowOp::Binary(Binary::Min) => zip(a, b, out, |a, b| if a < b || a.is_nan() { a } else { b }),
        RowOp::Binary(Binary::Less) => zip(a, b, out, |a, b| f32::from(a < b)),
        RowOp::Binary(Binary::LessEqual) => zip(a, b, out, |a, b| f32::from(a <= b)),
        RowOp::Binary(Binary::Equal) => zip(a, b, out, |a, b| f32::from(a == b)),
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
        RowOp::Norm(Norm { width, eps }) => {
            for (out, a) in out.chunks_mut(width).zip(a.chunks(width)) {
                let inverse = 1.0 / (math::fold(a, 0.0, |a| a * a, |a, b| a + b) / width as f32 + eps.get()).sqrt();
                // Squares that overflow must not turn a row into zeros in silence.
                let inverse = if inverse == 0.0 { f32::NAN } else { inverse };
                map(a, out, |a| a * inverse);
            }
        }
        RowOp::Rope(Rope { width, pairs, adjacent }) => {
            for (out, a) in out.chunks_mut(width).zip(a.chunks(width)) {
                out[2 * pairs..].copy_from_slice(&a[2 * pairs..]);
                rotate(&a[..2 * pairs], &b[..pairs], &c[..pairs], adjacent, &mut out[..2 * pairs]);
            }
        }
        RowOp::TopK(TopK { width, count }) => {
            for (out, a) in out.chunks_mut(count).zip(a.chunks(width)) {
                // A key is a value's rank above its inverted index, so the largest is the best, and of equals the first.
                let keys = || a.iter().zip(0u32..).map(|(&value, at)| u64::from(rank(value)) << 32 | u64::from(!at));
                let mut previous = u64::MAX;
                for (nth, out) in out.iter_mut().enumerate() {
                    // The largest key below the last one that was taken.
                    previous = keys().map(|key| if nth == 0 || key < previous { key } else { 0 }).fold(0, u64::max);
                    *out = !(previous as u32) as f32;
                }
            }
        }
    }
}

#[inline(always)]
fn copy_view(view: &View, a: &[f32], out: &mut [f32]) {
    let Axis { size: run, stride } = view.axes.last().copied().unwrap_or(Axis { size: 1, stride: 1 });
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
