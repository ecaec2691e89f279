//! The kernel that dequantizes a matrix for cuBLAS. It is short enough to need no header.

use hipc_ir::primitive::linear::Expand;
use hipc_ir::tape::{Kernel, Matrix, STRIP};

use super::code::{KernelCode, THREADS, address, entry};
use super::shared::Shared;

/// Each thread writes a run of eight columns.
pub(super) fn code(kernel: &Kernel, expand: &Expand) -> KernelCode {
    let Matrix { rows, columns, .. } = kernel.ty(expand.weight);
    let runs = columns.next_multiple_of(STRIP) / 8;
    let weight = format!("weight_at<Matrix{}>({}, row, first + i)", expand.weight.param, address(expand.weight));
    let output = address(expand.output);
    let body = format!(
        "const u32 at = block_x() * THREADS + thread_id(), row = at / {runs}, first = at % {runs} * 8;
  if (row >= {rows}) return;
  auto value = [&](u32 i) {{ return first + i < {columns} ? {weight} : 0.0f; }};
  auto pair = [&](u32 i) {{ return to_bf16x2(value(i), value(i + 1)); }};
  ((uint4*){output})[at] = {{pair(0), pair(2), pair(4), pair(6)}};"
    );
    let grid = [(rows * runs).div_ceil(THREADS), 1, 1];
    KernelCode { text: entry(THREADS, &body), shared: Shared::default(), grid, threads: THREADS }
}
