//! Specializes `expand.cuh`.

use hipc_ir::primitive::linear::Expand;
use hipc_ir::tape::{Kernel, Matrix, STRIP};

use super::code::{KernelCode, THREADS, WARPS, address, entry};
use super::constants::Constants;
use super::shared::Shared;
use crate::layout::TILE;

/// The strips of a tile that one warp expands.
const STRIPS: usize = 4;

pub(super) fn code(kernel: &Kernel, expand: &Expand) -> KernelCode {
    let Matrix { rows, columns, .. } = kernel.ty(expand.weight);
    let runs = columns.div_ceil(STRIPS * STRIP);
    let spec = Constants::new("Spec")
        .line(format!("using Format = Matrix{};", expand.weight.param))
        .numbers(&[("ROWS", rows), ("STRIPS", STRIPS), ("RUNS", runs)])
        .getter("const u8* weights", address(expand.weight))
        .getter("u8* output", address(expand.output))
        .end();
    KernelCode {
        text: [include_str!("expand.cuh"), &spec, &entry("expand<Spec>(args);")].concat(),
        shared: Shared::default(),
        grid: [(rows.div_ceil(TILE) * runs).div_ceil(WARPS), 1, 1],
        threads: THREADS,
    }
}
