//! Kernels for the CPU. Each gives a row the same bits for any number of rows and threads.

mod aligned;
mod attend;
mod backend;
mod call;
mod choose_keys;
mod conv;
mod floats;
mod integers;
pub mod limits;
pub(crate) mod math;
mod matmul;
mod pages;
mod panel;
mod pool;
mod recurrence;
mod rows;
pub mod sample;
mod score;
mod shares;
mod simd;
pub(crate) mod store;
mod widen;

pub use backend::VERSION;
pub(crate) use backend::{backend, build};
pub use call::{Call, LookUp, Threads};
use hipc_ir::tape::{Kernel, Work};
pub use simd::Isa;

/// A kernel with its planning done.
pub struct Prepared {
    kernel: Kernel,
    rows: rows::Plan,
}

impl Prepared {
    pub fn new(kernel: &Kernel) -> Self {
        let rows = if let Work::Rows(program) = &kernel.work {
            rows::Plan::new(kernel, program)
        } else {
            rows::Plan::default()
        };
        Self { kernel: kernel.clone(), rows }
    }

    pub fn kernel(&self) -> &Kernel {
        &self.kernel
    }

    /// # Safety
    /// The kernel is from a verified CPU tape, and the arguments are the buffers that the tape gives it, in their
    /// layouts. The table has no more rows than the kernel, and pages inside the caches for every slot and key.
    pub unsafe fn run(&self, call: &Call) {
        let kernel = &self.kernel;
        let rows = kernel.domain.count(call.table.header());
        // SAFETY: the caller's promises are those that each kernel asks for.
        unsafe {
            match &kernel.work {
                Work::Rows(work) => rows::run(kernel, work, &self.rows, call, rows),
                Work::Matmul(work) => matmul::run(kernel, work, call, rows),
                Work::Attend(work) => attend::run(kernel, work, call, rows),
                Work::ChooseKeys(work) => choose_keys::run(kernel, work, call, rows),
                Work::Conv(work) => conv::run(work, call),
                Work::Recurrence(work) => recurrence::run(work, call),
                Work::Pool(work) => pool::run(kernel, work, call, rows),
                Work::Sample(work) => sample::run(kernel, work, call, rows),
                Work::Gemm(_) | Work::Expand(_) | Work::Group(_) | Work::Merge(_) | Work::Survey(_) => {
                    unreachable!("the CPU does not claim to have it")
                }
                Work::Transfer(_) | Work::Collective(_) => unreachable!("no kernel moves rows between devices"),
            }
        }
    }
}
