//! Specializes `merge.cuh`.

use hipc_ir::primitive::attend::EMPTY_LSE;
use hipc_ir::primitive::merge::{Merge, Partials};
use hipc_ir::tape::{Encoding, Kernel, Operand, Words};

use super::code::{KernelCode, THREADS, WARPS, address, entry};
use super::constants::{Constants, float};
use super::shared::Shared;

/// What both launches of a split attention include.
pub(super) const PARTIALS: &str = include_str!("partials.cuh");

/// Starts a `Spec` with what [`PARTIALS`] needs.
pub(super) fn partials_spec(partials: Operand<Words>, layout: Partials) -> Constants {
    Constants::new("Spec")
        .numbers(&[("QUERY_HEADS", layout.heads), ("HEAD_WORDS", layout.head_words())])
        .numbers(&[("FIRST_AT", layout.first_at()), ("LARGEST_AT", layout.largest_at())])
        .getter("u8* partials", address(partials))
}

pub(super) fn code(kernel: &Kernel, merge: &Merge) -> KernelCode {
    let Partials { heads, width, most, room, .. } = merge.layout;
    // Few rows have many partials each, and most of many rows have one.
    let ways = if merge.keeps_bits { 4 } else { 1 };
    let runs = width.div_ceil(4 * 32 / ways);
    let output = kernel.ty(merge.output);
    let head_pitch = if output.vectors > 1 { output.pitch() / 2 } else { width };
    let spec = partials_spec(merge.partials, merge.layout)
        .numbers(&[("WIDTH", width), ("WAYS", ways), ("RUNS", runs), ("MOST", most.min(room)), ("ROOM", room)])
        .numbers(&[("ROW_BYTES", output.row_bytes()), ("ROUNDS", (output.encoding == Encoding::Bf16).into())])
        .numbers(&[("LSE", merge.gives_lse.into()), ("MAY_BE_EMPTY", merge.may_be_empty.into())])
        .numbers(&[("HEAD_PITCH", head_pitch)])
        .getter("float empty_lse", float(EMPTY_LSE))
        .getter("u8* output", address(merge.output))
        .end();
    KernelCode {
        text: [PARTIALS, include_str!("merge.cuh"), &spec, &entry("merge<Spec>(args);")].concat(),
        shared: Shared::default(),
        grid: [(kernel.rows * heads * runs).div_ceil(WARPS), 1, 1],
        threads: THREADS,
    }
}
