//! What a CPU kernel is given for one launch.

use hipc_ir::table::{Row, Table};
use hipc_ir::tape::{Matrix, Operand};

use super::simd::Isa;

/// The threads that share a launch's tasks.
pub trait Threads: Sync {
    fn count(&self) -> usize;

    /// Runs `task(0)` to `task(tasks - 1)`, each once, and returns when all have ended.
    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync));
}

/// Fills a slice with one row of a table.
pub type LookUp<'a> = &'a (dyn Fn(Operand<Matrix>, usize, &mut [f32]) + Sync);

/// One launch.
pub struct Call<'a> {
    /// The address of each parameter's buffer. A table that is only looked up needs none.
    pub args: &'a [*mut u8],
    pub table: Table<'a>,
    pub look_up: LookUp<'a>,
    pub threads: &'a dyn Threads,
    pub isa: Isa,
}

// SAFETY: the tasks of a launch write disjoint parts of the buffers, and read none that the launch writes.
unsafe impl Sync for Call<'_> {}

impl Call<'_> {
    #[inline(always)]
    pub(super) fn address<T>(&self, operand: Operand<T>) -> *mut u8 {
        self.args[operand.param]
    }

    /// # Safety
    /// The operand has these floats, and the launch does not write them while the slice lives.
    #[inline(always)]
    pub(super) unsafe fn floats<'s, T>(&self, operand: Operand<T>, start: usize, len: usize) -> &'s [f32] {
        // SAFETY: the caller vouches for the range.
        unsafe { std::slice::from_raw_parts(self.address(operand).cast::<f32>().add(start), len) }
    }

    /// # Safety
    /// The operand has these floats, and nothing else reads or writes them while the slice lives.
    #[inline(always)]
    pub(super) unsafe fn floats_mut<'s, T>(&self, operand: Operand<T>, start: usize, len: usize) -> &'s mut [f32] {
        // SAFETY: the caller vouches for the range.
        unsafe { std::slice::from_raw_parts_mut(self.address(operand).cast::<f32>().add(start), len) }
    }

    /// Runs `task` on the first row of each sequence's run, once for each of `parts`.
    pub(super) fn each_run(&self, parts: usize, task: impl Fn(Row, usize) + Sync) {
        self.threads.run(self.table.header().runs as usize * parts, &|at| {
            let first = self.table.row(at / parts).nth_run as usize;
            task(self.table.row(first), at % parts)
        });
    }
}
