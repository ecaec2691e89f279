//! Specializes `sample.cuh`.

use hipc_ir::primitive::logits::Sample;
use hipc_ir::tape::Kernel;

use super::code::{KernelCode, address, entry};
use super::shared::{Element, Shared};

/// One block takes a whole row of logits, so it is as large as a block can be. `sample.cuh` has the same.
const THREADS: usize = 1024;

pub(super) fn code(kernel: &Kernel, sample: &Sample) -> KernelCode {
    let Sample { logits, ids, tokens, vocabulary } = *sample;
    let width = kernel.ty(logits).width;
    let row_of = |operand| format!("(const float*){} + u64(block_x()) * {width}", address(operand));
    let sampler = format!("Sampler<{width}, {vocabulary}, {}>", ids.is_some());
    let call = format!(
        "if (block_x() >= row_count(args)) return;
  const Row& row = row_at(args, block_x());
  const u32 token = {sampler}(args, {}, {}, row).run();
  if (thread_id() == 0) ((u32*){})[block_x()] = ((u32*)args.table)[row.sample_at] = token;",
        row_of(logits),
        row_of(ids.unwrap_or(logits)),
        address(tokens)
    );
    let shared = Shared::default()
        // One for each value of a byte.
        .field(Element::U64, "bins", &[256])
        .field(Element::U64, "scratch", &[THREADS / 32])
        .field(Element::U64, "needed", &[])
        .field(Element::U64, "prefix", &[]);
    let text = include_str!("sample.cuh").to_owned() + &entry(THREADS, &call);
    KernelCode { text, shared, grid: [kernel.rows, 1, 1], threads: THREADS }
}
