//! Kernels for the CPU. Each gives a row the same bits for any number of rows and threads.

pub(crate) mod attend;
mod choose;
mod floats;
mod integers;
pub mod limits;
pub(crate) mod math;
mod matmul;
mod panel;
mod recurrent;
mod rows;
pub mod sample;
mod simd;
mod softmax;
pub(crate) mod store;
mod widen;

use std::sync::LazyLock;

use hipc_ir::table::Table;
use hipc_ir::tape::{Build, Kernel, Work, digest};
pub use simd::Isa;

/// The text of the kernels, which the tape hash covers. Comments and layout are left out.
static SOURCE: LazyLock<String> = LazyLock::new(|| {
    macro_rules! texts {
        ($($file:literal),*) => { [$(include_str!($file)),*] };
    }
    let texts = texts![
        "../kv.rs",
        "../layout.rs",
        "attend.rs",
        "floats.rs",
        "integers.rs",
        "widen.rs",
        "math.rs",
        "matmul.rs",
        "panel.rs",
        "rows.rs",
        "sample.rs",
        "softmax.rs",
        "store.rs"
    ];
    let texts = [
        &texts[..],
        &texts!["choose.rs", "recurrent.rs", "simd/mod.rs", "simd/neon.rs", "simd/portable.rs", "simd/x86.rs"],
    ]
    .concat();
    digest(&texts.into_iter().map(crate::without_comments).collect::<Vec<_>>())
});

pub(crate) fn build() -> Build {
    Build { source: SOURCE.clone(), geometry: None }
}

pub trait Threads: Sync {
    fn count(&self) -> usize;

    /// Runs `task(0)` to `task(tasks - 1)`, each once, and returns when all have ended.
    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync));
}

/// One launch.
pub struct Call<'a> {
    /// The address of each parameter's buffer. A table that is only looked up needs none.
    pub args: &'a [*mut u8],
    pub table: Table<'a>,
    /// Fills a slice with one row of the table in a parameter.
    pub look_up: &'a (dyn Fn(usize, usize, &mut [f32]) + Sync),
    pub threads: &'a dyn Threads,
    pub isa: Isa,
}

// SAFETY: the tasks of a launch write disjoint parts of the buffers, and read none that the launch writes.
unsafe impl Sync for Call<'_> {}

/// A kernel with its planning done.
pub struct Prepared {
    kernel: Kernel,
    rows: rows::Plan,
}

impl Prepared {
    pub fn new(kernel: &Kernel) -> Self {
        let rows =
            if let Work::Rows(program) = &kernel.work { rows::Plan::new(program) } else { rows::Plan::default() };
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
        let rows = self.kernel.domain.count(call.table.header());
        // SAFETY: the caller's promises are those that each kernel asks for.
        unsafe {
            match &kernel.work {
                Work::Rows(program) => rows::run(kernel, program, &self.rows, call, rows),
                Work::Matmul(matmul) => matmul::run(kernel, matmul, call, rows),
                Work::Attend(attend) => attend::run(kernel, attend, call, rows),
                &Work::ChooseKeys { queries, cache, output, group, count } => {
                    choose::run(kernel, [queries, cache, output], group, count, call, rows)
                }
                &Work::Conv { input, weights, state, output } => {
                    recurrent::conv(kernel.state(state), [input, weights, state, output], call)
                }
                &Work::DeltaRule { inputs, state, output, .. } => {
                    recurrent::delta_rule(kernel.state(state), inputs, [state, output], call)
                }
                &Work::Sample { logits, ids, vocabulary, tokens } => call.threads.run(rows, &|row| {
                    let width = kernel.form(logits).width;
                    let floats = |param: usize| {
                        std::slice::from_raw_parts(call.args[param].cast::<f32>().add(row * width), width)
                    };
                    let token = sample::sample(floats(logits), ids.map(floats), vocabulary, call.table, row);
                    *call.args[tokens].cast::<u32>().add(row) = token;
                }),
                work => unreachable!("the verifier keeps `{}` out of CPU tapes", work.name()),
            }
        }
    }
}
