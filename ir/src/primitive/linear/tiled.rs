//! A matmul of many rows, in which a block shares each input among many channels.

use serde::Serialize;

use super::Matmul;
use crate::primitive::check::Check;
use crate::primitive::kernel::{Access, Operand};
use crate::types::{Matrix, RowType, STRIP, Words};

/// How a tiled matmul differs from one that keeps each row's bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Tiled {
    /// Whether each weight is first rounded to bf16, as for a library.
    pub rounds_weights: bool,
    pub split: Option<ColumnSplit>,
}

/// Several blocks share a tile's columns, and the last to arrive adds their sums up in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct ColumnSplit {
    pub blocks: usize,
    /// Each block's sums.
    pub partials: Operand<RowType>,
    /// The blocks that have arrived.
    pub counters: Operand<Words>,
}

/// The size of a tiled matmul's result.
#[derive(Clone, Copy)]
pub struct Extent {
    pub sweeps: usize,
    /// Of all parts, each padded to a strip.
    pub channels: usize,
}

impl Extent {
    pub fn new(parts: impl Iterator<Item = Matrix>, rows: usize, sweep: usize) -> Self {
        let channels = parts.map(|matrix| matrix.rows.next_multiple_of(STRIP)).sum();
        Self { sweeps: rows.div_ceil(sweep.max(1)), channels }
    }

    /// The type of [`ColumnSplit::partials`].
    pub fn partials(self, blocks: usize) -> RowType {
        RowType::f32(blocks * self.channels)
    }

    /// The type of [`ColumnSplit::counters`]: one for each strip of channels in each sweep.
    pub fn counters(self) -> Words {
        Words(self.sweeps * self.channels / STRIP)
    }
}

impl Tiled {
    /// The matmul's parts have been verified.
    pub(super) fn verify(self, check: &mut Check, matmul: &Matmul) {
        let sweeps = check.backend.matmuls.tiles.map_or(&[][..], |tiles| tiles.sweeps);
        check.supports(sweeps.contains(&matmul.sweep), "tiled matmul with a sweep of that size");
        let is_plain = matmul.prologue().is_none() && matmul.sequel.is_none();
        check.require(is_plain, format_args!("it is tiled, and has a prologue or a sequel"));
        let is_grouped = matmul.routing.is_none_or(|routing| routing.tasks.is_some());
        check.require(is_grouped, format_args!("it is tiled, and its rows are not grouped by expert"));

        let Some(ColumnSplit { blocks, partials, counters }) = self.split else { return };
        check.require(matmul.routing.is_none(), format_args!("the columns of experts are split"));
        check.require(blocks > 1, format_args!("its columns are split among {blocks} blocks"));
        let parts = matmul.parts.iter().map(|part| check.kernel.ty(part.weight));
        let extent = Extent::new(parts, check.kernel.rows, matmul.sweep);
        check.expect("partials", partials, Access::Scratch, extent.partials(blocks));
        check.expect("counters", counters, Access::Scratch, extent.counters());
    }
}
