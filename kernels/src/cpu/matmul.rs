//! Shares a launch's products among threads: blocks of vectors that stay in cache, against runs of tiles.

use std::cell::RefCell;
use std::ops::Range;
use std::slice::from_raw_parts_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use hipc_ir::format::Format;
use hipc_ir::op::index;
use hipc_ir::primitive::linear::{Input, Matmul};
use hipc_ir::tape::{Encoding, Kernel, Matrix};

use super::floats::{Bytes, Columns, Pairs};
use super::panel::{MOST_VECTORS, Panel};
use super::shares::Shares;
use super::{Call, Isa, integers, widen};
use crate::layout::{Layout, Order};

/// The bytes of a block's vectors: half of a small second-level cache.
const BLOCK_BYTES: usize = 384 << 10;
/// The same for int8 vectors. They are read slowly enough to come from the third level, and more of them share an unpacking.
const INT8_VECTORS_BYTES: usize = 1 << 20;
/// A number of vectors that fills every size of register block.
const WHOLE: usize = 8;
/// Fetching weights takes about as long as multiplying them by so many vectors.
const FETCH_COST: usize = 4;
/// Weight bytes times such costs that are worth a task of their own.
const TASK_WORK: usize = 4 << 20;
/// Elements that are worth a task of widening.
const WIDEN_TASK: usize = 64 << 10;

/// A launch's pairs of a row and a choice, sorted by expert. The calling thread keeps it for the next launch.
#[derive(Default)]
struct Grouping {
    /// (expert, pair), where pair is `row * chosen + choice`.
    pairs: Vec<(usize, usize)>,
    /// Runs of pairs with one expert.
    blocks: Vec<Range<usize>>,
    /// The input as f32, for the products that take that.
    widened: Vec<f32>,
}

thread_local!(static GROUPING: RefCell<Grouping> = RefCell::default());

/// The vectors of an input.
#[derive(Clone, Copy)]
struct Vectors {
    first: *const u8,
    /// The bytes from each to the next.
    pitch: usize,
}

// SAFETY: tasks only read the vectors.
unsafe impl Sync for Vectors {}

impl Vectors {
    fn at(&self, nth: usize) -> *const u8 {
        self.first.wrapping_add(nth * self.pitch)
    }

    /// # Safety
    /// There are `count` vectors of bf16.
    unsafe fn widen(self, call: &Call, count: usize, room: &mut Vec<f32>) -> Vectors {
        let floats = count * self.pitch / 2;
        room.resize(room.len().max(floats), 0.0);
        let to = AtomicPtr::new(room.as_mut_ptr());
        call.threads.run(floats.div_ceil(WIDEN_TASK), &|task| {
            let start = task * WIDEN_TASK;
            let len = WIDEN_TASK.min(floats - task * WIDEN_TASK);
            // SAFETY: both have this range, and no other task has it.
            unsafe {
                widen::vectors(
                    call.isa,
                    self.at(0).add(2 * start),
                    from_raw_parts_mut(to.load(Relaxed).add(start), len),
                )
            };
        });
        Vectors { first: to.into_inner().cast(), pitch: 2 * self.pitch }
    }
}

/// # Safety
/// As for [`super::Prepared::run`].
pub(super) unsafe fn run(kernel: &Kernel, matmul: &Matmul, call: &Call, rows: usize) {
    let Input::Stored(input) = matmul.input else { unreachable!("the verifier keeps prologues out of CPU tapes") };
    let ty = kernel.ty(input);
    let chosen = matmul.chosen();
    let layouts = || matmul.parts.iter().map(|part| (part, Layout::new(kernel.ty(part.weight), Order::Tiles)));
    let experts = kernel.ty(matmul.parts[0].weight).experts;
    GROUPING.with_borrow_mut(|Grouping { pairs, blocks, widened }| {
        let stored = Vectors { first: call.address(input), pitch: ty.pitch() };
        let native = call.isa.takes_pairs();
        let widens =
            |layout: &Layout| ty.encoding == Encoding::Bf16 && !(native && layout.matrix.format == Format::BF16);
        let any_widens = layouts().any(|(_, layout)| widens(&layout));
        // SAFETY: the input has these vectors.
        let wide = if any_widens { unsafe { stored.widen(call, rows * ty.vectors, widened) } } else { stored };
        // SAFETY: the ids have one float for each pair.
        let id = |ids, pair| unsafe { *call.address(ids).cast::<f32>().add(pair) };
        let expert = |pair| matmul.routing.map_or(0, |routing| index(id(routing.ids, pair), experts));
        pairs.clear();
        pairs.extend((0..rows * chosen).map(|pair| (expert(pair), pair)));
        pairs.sort_unstable();
        blocks.clear();
        let block_bytes = if ty.encoding == Encoding::Int8 { INT8_VECTORS_BYTES } else { BLOCK_BYTES };
        let most = (block_bytes / wide.pitch / WHOLE * WHOLE).clamp(4 * WHOLE, MOST_VECTORS);
        for of_one_expert in pairs.chunk_by(|a, b| a.0 == b.0) {
            // As few blocks as can hold them, and those as even as they can be.
            let count = of_one_expert.len().div_ceil(most);
            let each = of_one_expert.len().div_ceil(count).next_multiple_of(WHOLE);
            for block in of_one_expert.chunks(each) {
                let first = blocks.last().map_or(0, |last| last.end);
                blocks.push(first..first + block.len());
            }
        }

        let twins: usize = layouts().map(|(_, layout)| layout.tiles / 2).sum();
        let bytes: usize = layouts().map(|(_, layout)| layout.expert_bytes()).sum();
        let multiply_block = |block: &[(usize, usize)], twins: Range<usize>| {
            let mut inputs = [std::ptr::null(); MOST_VECTORS];
            let mut outputs = [std::ptr::null_mut(); MOST_VECTORS];
            let mut wanted = 2 * twins.start..2 * twins.end;
            for (part, layout) in layouts() {
                let tiles = wanted.start.min(layout.tiles)..wanted.end.min(layout.tiles);
                wanted = wanted.start.saturating_sub(layout.tiles)..wanted.end.saturating_sub(layout.tiles);
                if tiles.is_empty() {
                    continue;
                }
                let output = part.output.expect("the verifier keeps epilogues out of CPU tapes");
                let width = layout.matrix.rows;
                let vectors = if widens(&layout) { wide } else { stored };
                for (at, &(_, pair)) in block.iter().enumerate() {
                    inputs[at] = vectors.at(pair * ty.vectors / chosen);
                    outputs[at] = call.address(output).cast::<f32>().wrapping_add(pair * width);
                }
                let panel = Panel {
                    weights: call.address(part.weight).wrapping_add(block[0].0 * layout.expert_bytes()),
                    next: None,
                    tile_bytes: layout.tile_bytes,
                    tiles,
                    inputs: &inputs[..block.len()],
                    outputs: &outputs[..block.len()],
                    width,
                    accumulate: false,
                };
                // SAFETY: the verifier has matched the buffers to the matrix, and no other task has these pairs and tiles.
                unsafe { multiply(call.isa, &layout, &panel) };
            }
        };

        // All work lies on one line: block after block, and in each the twins of tiles through all parts.
        let twin_cost = |block: &Range<usize>| block.len() + FETCH_COST;
        let costs: usize = blocks.iter().map(twin_cost).sum();
        let shares = Shares::new(twins * costs, call.threads.count(), bytes * costs / TASK_WORK);
        call.threads.run(shares.count(), &|task| {
            let share = shares.nth(task);
            let mut block_start = 0;
            for block in blocks.iter() {
                let twin_at = |place: usize| place.saturating_sub(block_start).div_ceil(twin_cost(block)).min(twins);
                let own = twin_at(share.start)..twin_at(share.end);
                if !own.is_empty() {
                    multiply_block(&pairs[block.clone()], own);
                }
                block_start += twins * twin_cost(block);
            }
        });
    });
}

/// # Safety
/// As for [`Panel`], with weights in this layout.
unsafe fn multiply(isa: Isa, layout: &Layout, panel: &Panel) {
    let Matrix { format, columns, .. } = layout.matrix;
    // SAFETY: each product is the one for its format.
    unsafe {
        match format {
            Format::BF16 => isa.run((Pairs(columns.div_ceil(2)), panel)),
            Format::Float(float) => isa.run((Columns(float, columns), panel)),
            Format::Quantized(codes) if format.is_integer() => integers::multiply(isa, layout, codes, panel),
            Format::Quantized(codes) => isa.run((Bytes(layout, codes), panel)),
        }
    }
}
