//! Specializes `tiled.cuh`.

use hipc_ir::format::Format;
use hipc_ir::primitive::linear::{Input, Matmul, Tiled};
use hipc_ir::tape::{Kernel, STRIP};

use super::code::{KernelCode, address};
use super::constants::terms;
use super::products::{self, Products};
use super::shared::{Element, Shared};
use super::tuning::Tuning;
use crate::layout::{Layout, TILE};

/// With two tiles each, so many warps have 128 channels.
const WARPS: usize = 4;
/// The most vectors in a sweep.
const WIDEST: usize = 64;
/// The largest stage of which two blocks can each have two, on the cards with the least shared memory.
const STAGE_BYTES: usize = 24 << 10;

/// How a block's warps share its tiles.
#[derive(Clone, Copy)]
struct Block {
    warps: usize,
    /// Of each warp.
    tiles: usize,
    sweep: usize,
}

/// One stage of a block's ring.
struct Stage {
    columns: usize,
    /// From one input vector to the next.
    input_bytes: usize,
    bytes: usize,
}

/// The bytes that so many columns of a tile take in a stage. Of a longer block, that is a `Slice` of `tiled.cuh`.
fn staged_bytes(layout: Layout, columns: usize) -> usize {
    match layout.matrix.format {
        Format::Quantized(format) if columns < layout.block_columns => {
            let factors = (layout.codes_at - layout.scales_at) / (layout.block_columns / format.group);
            let codes = (layout.block_bytes - layout.codes_at) / (layout.block_columns / columns);
            layout.scales_at + columns.div_ceil(format.group) * factors + codes
        }
        _ => columns / layout.block_columns * layout.block_bytes,
    }
}

/// The fewest columns that a stage can have. Groups whose scales share a byte are staged together.
fn shortest_stage(layout: Layout) -> usize {
    match layout.matrix.format {
        Format::Quantized(format) if format.scale.bits() < 8 => 2 * format.group,
        _ => STRIP,
    }
}

impl Stage {
    fn of(layout: Layout, block: Block, columns: usize) -> Self {
        // A lane reads 16 bytes of an input beside floats, and 8 beside codes. The padding spreads those over the banks.
        let padding = if layout.row_major { 64 } else { 32 };
        let input_bytes = (2 * terms(layout.matrix.format.is_wide()) * columns).next_multiple_of(128) + padding;
        let bytes = block.warps * block.tiles * staged_bytes(layout, columns) + block.sweep * input_bytes;
        Self { columns, input_bytes, bytes }
    }

    /// The longest that is small enough, since each stage costs a barrier.
    fn longest(layout: Layout, block: Block) -> Self {
        let mut stages = [128, 64].into_iter().map(|columns| Self::of(layout, block, columns));
        stages
            .find(|stage| stage.bytes <= STAGE_BYTES)
            .unwrap_or_else(|| Self::of(layout, block, shortest_stage(layout)))
    }
}

pub(super) fn code(kernel: &Kernel, matmul: &Matmul, tiled: Tiled, tuning: &Tuning) -> KernelCode {
    let Input::Stored(input) = matmul.input else { unreachable!("a tiled matmul has no prologue") };
    let products = Products::new(kernel, matmul);
    let layout = products.layout;
    let tiles = products.turns.max(2);
    let units = products.tiles * products.turns / tiles;
    // Experts at many rows have blocks to spare, so each can share its inputs among more channels.
    let is_wide = matmul.routing.is_some() && matmul.sweep == WIDEST && tiles == 2;
    let block = Block { warps: if is_wide { tuning.tiled_warps } else { WARPS }, tiles, sweep: matmul.sweep };
    // Where the columns are split, the stages decide the order of sums. No such matmul is wide.
    let stage = Stage::longest(layout, block);
    // This pitch spreads the sums of one fragment over the banks.
    let sums_pitch = tiles * TILE + 4;
    let sums_bytes = 4 * block.warps * block.sweep * sums_pitch;
    // The sums take the ring's place at the end, so as many stages as they have room for cost nothing.
    let fitting = tuning.card.stages(0, stage.bytes, 2).max(sums_bytes / stage.bytes);
    let depth = fitting.min(tuning.tiled_depth).max(2);

    let is_sliced = stage.columns < layout.block_columns;
    let staged = if is_sliced { format!("Slice<Format, {}>", stage.columns) } else { "Format".into() };
    let splits = tiled.split.map_or(1, |split| split.blocks);
    // With no split these are never used, so any address will do.
    let partials = tiled.split.map_or(address(input), |split| address(split.partials));
    let counters = tiled.split.map_or(address(input), |split| address(split.counters));
    let spec = products
        .spec(kernel.ty(input))
        .line(format!("using Staged = {staged};"))
        .numbers(&[("M", tiles), ("UNITS", units), ("SPLITS", splits), ("ROUNDED", tiled.rounds_weights.into())])
        .numbers(&[("STAGE_COLUMNS", stage.columns), ("INPUT_BYTES", stage.input_bytes), ("STAGE_BYTES", stage.bytes)])
        .numbers(&[("DEPTH", depth), ("SUMS_PITCH", sums_pitch)])
        .getter("const u8* input", address(input))
        .getter("float* partials", format!("(float*){partials}"))
        .getter("u32* counters", format!("(u32*){counters}"))
        .end();
    let entry = "KERNEL(THREADS, 2) { Tiled<Spec>(args).run(); }\n";
    KernelCode {
        text: [products::HEADER, include_str!("tiled.cuh"), &spec, entry].concat(),
        shared: Shared::default().field(Element::U8, "ring", &[sums_bytes.max(depth * stage.bytes)]),
        grid: [units.div_ceil(block.warps), products.tasks, splits],
        threads: 32 * block.warps,
    }
}
