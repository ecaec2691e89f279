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
use super::panel::Panel;
use super::{Call, Isa, integers, widen};
use crate::layout::{Layout, Order};

/// Vectors in a block, and bytes of them: half of a small second-level cache.
const MOST_VECTORS: usize = 256;
const BLOCK_BYTES: usize = 384 << 10;
/// A number of vectors that fills every size of register block.
const WHOLE: usize = 8;
/// Weight bytes times vectors that are worth a task of their own. Finer tasks balance better but restart the prefetch.
const TASK_WORK: usize = 512 << 10;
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
        let most = (BLOCK_BYTES / wide.pitch / WHOLE * WHOLE).clamp(4 * WHOLE, MOST_VECTORS);
        for of_one_expert in pairs.chunk_by(|a, b| a.0 == b.0) {
            // As few blocks as can hold them, and those as even as they can be.
            let count = of_one_expert.len().div_ceil(most);
            let each = of_one_expert.len().div_ceil(count).next_multiple_of(WHOLE);
            for block in of_one_expert.chunks(each) {
                let first = blocks.last().map_or(0, |last| last.end);
                blocks.push(first..first + block.len());
            }
        }

        // A block's pairs of tiles, through all parts, are cut into equal shares.
        let twins: usize = layouts().map(|(_, layout)| layout.tiles / 2).sum();
        let bytes: usize = layouts().map(|(_, layout)| layout.expert_bytes()).sum();
        let threads = call.threads.count();
        let work = bytes * pairs.len();
        let tasks = threads * (work / threads / TASK_WORK).clamp(1, 16);
        let shares = tasks.div_ceil(blocks.len().max(1)).min(twins);
        call.threads.run(blocks.len() * shares, &|task| {
            let block = &pairs[blocks[task / shares].clone()];
            let share = task % shares;
            let mut inputs = [std::ptr::null(); MOST_VECTORS];
            let mut outputs = [std::ptr::null_mut(); MOST_VECTORS];
            let mut wanted = 2 * (share * twins / shares)..2 * ((share + 1) * twins / shares);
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
                let weights = call.address(part.weight).wrapping_add(block[0].0 * layout.expert_bytes());
                let inputs = &inputs[..block.len()];
                let outputs = &outputs[..block.len()];
                let panel =
                    Panel { weights, tile_bytes: layout.tile_bytes, tiles, inputs, outputs, width, accumulate: false };
                // SAFETY: the verifier has matched the buffers to the matrix, and no other task has these pairs and tiles.
                unsafe { multiply(call.isa, &layout, &panel) };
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
