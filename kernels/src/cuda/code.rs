//! What each kernel's module gives back, and the pieces of C++ that they all write.

use hipc_ir::tape::Operand;

use super::shared::Shared;

/// The threads of a block, unless its kernel has a reason for another count.
pub(super) const THREADS: usize = 256;
pub(super) const WARPS: usize = THREADS / 32;

/// One kernel's own source, with the shape of its launch.
pub(super) struct KernelCode {
    /// It follows the declaration of `shared`, and defines the entry point.
    pub text: String,
    pub shared: Shared,
    pub grid: [usize; 3],
    pub threads: usize,
}

/// The address of an operand, as a `u8*`.
pub(super) fn address<T>(operand: Operand<T>) -> String {
    format!("args.p[{}]", operand.param)
}

/// The entry point of a kernel that has nothing to do before the previous launch ends.
pub(super) fn entry(body: &str) -> String {
    format!("KERNEL(THREADS, 1) {{\n  let_next_launch_start();\n  wait_for_previous_launch();\n  {body}\n}}\n")
}
