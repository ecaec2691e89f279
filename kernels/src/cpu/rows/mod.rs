//! Runs a row program. Each instruction is one vectorized loop over arrays that stay in cache.

mod ops;

use std::cell::RefCell;
use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use hipc_ir::op::index;
use hipc_ir::primitive::history::RingOperand;
use hipc_ir::primitive::program::{RowProgram, Source, Store};
use hipc_ir::table::Row;
use hipc_ir::tape::Kernel;

pub(super) use self::ops::apply;
use super::aligned::Lanes;
use super::simd::{Simd, Vectorized};
use super::{Call, store};
use crate::kv;
use crate::layout::{Order, VECTOR_BYTES};

/// Elements of work that are worth a task of their own.
const TASK_WORK: usize = 16 << 10;

/// Where each value lies in a thread's scratch. A value takes the place of a dead one of its length.
#[derive(Default)]
pub(super) struct Plan {
    offsets: Vec<usize>,
    floats: usize,
    work: usize,
    inputs: Vec<Input>,
}

/// A buffer whose rows a program reads. Another thread may have written them, so they are prefetched.
struct Input {
    param: usize,
    row_bytes: usize,
    /// Cache lines to prefetch with each value that is computed or stored.
    lines_for_a_step: usize,
}

impl Plan {
    pub fn new(kernel: &Kernel, program: &RowProgram) -> Self {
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
        let steps = program.values.iter().filter(|value| !is_loaded(&value.source)).count() + program.stores.len();
        for value in &program.values {
            if let Source::Load(rows) | Source::LoadPart(rows) = value.source {
                plan.inputs.push(Input {
                    param: rows.param,
                    row_bytes: 4 * kernel.ty(rows).width,
                    lines_for_a_step: (4 * value.len).div_ceil(VECTOR_BYTES * steps.max(1)),
                });
            }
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

thread_local!(static SCRATCH: RefCell<Vec<Lanes>> = RefCell::default());

/// # Safety
/// As for [`super::Prepared::run`].
pub(super) unsafe fn run(kernel: &Kernel, program: &RowProgram, plan: &Plan, call: &Call, rows: usize) {
    let each = (TASK_WORK / plan.work.max(1)).max(rows / (8 * call.threads.count())).max(1);
    call.threads.run(rows.div_ceil(each), &|task| {
        SCRATCH.with_borrow_mut(|scratch| {
            Lanes::reserve(scratch, plan.floats.div_ceil(16));
            let scratch = scratch.as_mut_ptr().cast();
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

    /// Asks for a share of a row's inputs, if the task has that row. Each step of the row before asks for the next share.
    ///
    /// # Safety
    /// `S` is present.
    #[inline(always)]
    unsafe fn prefetch<S: Simd>(&self, row: usize, step: usize) {
        if row >= self.rows.end {
            return;
        }
        for input in &self.plan.inputs {
            let first = self.call.args[input.param].wrapping_add(row * input.row_bytes);
            for line in step * input.lines_for_a_step..(step + 1) * input.lines_for_a_step {
                // SAFETY: `S` is present, and any address will do.
                unsafe { S::prefetch(first.wrapping_add(line * VECTOR_BYTES)) };
            }
        }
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
        let value = |operand: usize| unsafe { self.value(operand, row) };
        let mut operands: [&[f32]; 3] = [&[]; 3];
        for (place, &operand) in operands.iter_mut().zip(&instruction.operands) {
            *place = value(operand);
        }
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
    /// `S` is present, and every value has been computed for the row, whose entry this is.
    #[inline(always)]
    unsafe fn store<S: Simd>(&self, store: Store, row: usize, entry: &Row) {
        let Rows { kernel, call, .. } = *self;
        // SAFETY: the plan keeps a stored value to the end.
        let value = |at: usize| unsafe { self.value(at, row) };
        match store {
            Store::Value { value: stored, to } => {
                let ty = kernel.ty(to);
                // SAFETY: the buffer has this row, and only this task writes it.
                let bytes = unsafe { from_raw_parts_mut(call.address(to).add(row * ty.row_bytes()), ty.row_bytes()) };
                // SAFETY: `S` is present.
                unsafe { store::encode_with::<S>(ty, value(stored), bytes) };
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
        // SAFETY: `S` is present, and a row's values are all computed, in order, before any is stored.
        unsafe {
            for row in self.rows.clone() {
                let entry = self.call.table.row(row);
                let mut step = 0;
                for (at, instruction) in self.program.values.iter().enumerate() {
                    if !is_loaded(&instruction.source) {
                        self.prefetch::<S>(row + 1, step);
                        self.compute(at, row, &entry);
                        step += 1;
                    }
                }
                for &store in &self.program.stores {
                    self.prefetch::<S>(row + 1, step);
                    self.store::<S>(store, row, &entry);
                    step += 1;
                }
            }
        }
    }
}
