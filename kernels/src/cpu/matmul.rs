//! Shares a launch's products among threads: blocks of vectors that stay in cache, against runs of tiles.

use std::cell::RefCell;
use std::ops::Range;

use hipc_ir::op::index;
use hipc_ir::tape::{Input, Kernel, Matmul};

use super::Call;
use super::panel::{Panel, Tiles};
use crate::layout::Layout;

/// Vectors in a block, and bytes of them: half of a small second-level cache.
const MOST_VECTORS: usize = 256;
const BLOCK_BYTES: usize = 384 << 10;
/// Weight bytes times vectors that are worth a task of their own. Finer tasks balance better but restart the prefetch.
const TASK_WORK: usize = 512 << 10;

#[derive(Default)]
struct Grouping {
    /// (expert, pair), where pair is `row * chosen + choice`.
    pairs: Vec<(usize, usize)>,
    /// Runs of pairs with one expert.
    blocks: Vec<Range<usize>>,
}

thread_local!(static GROUPING: RefCell<Grouping> = RefCell::default());

/// # Safety
/// As for [`super::Prepared::run`].
pub(super) unsafe fn run(kernel: &Kernel, matmul: &Matmul, call: &Call, rows: usize) {
    let Input::Param(input) = matmul.input else { unreachable!("the verifier keeps prologues out of CPU tapes") };
    let (form, chosen) = (kernel.form(input), matmul.routing.map_or(1, |routing| routing.chosen));
    let layouts = || matmul.parts.iter().map(|part| (part, Layout::new(kernel.matrix(part.weight), false)));
    let experts = kernel.matrix(matmul.parts[0].weight).experts;
    GROUPING.with_borrow_mut(|Grouping { pairs, blocks }| {
        // SAFETY: the ids have one float for each pair.
        let id = |ids: usize, pair| unsafe { *call.args[ids].cast::<f32>().add(pair) };
        let expert = |pair| matmul.routing.map_or(0, |routing| index(id(routing.ids, pair), experts));
        pairs.clear();
        pairs.extend((0..rows * chosen).map(|pair| (expert(pair), pair)));
        pairs.sort_unstable();
        blocks.clear();
        let most = (BLOCK_BYTES / form.pitch() / 8 * 8).clamp(32, MOST_VECTORS);
        for run in pairs
            .chunk_by(|a, b| a.0 == b.0)
            .flat_map(|same| same.chunks(same.len().div_ceil(same.len().div_ceil(most)).next_multiple_of(8)))
        {
            let first = blocks.last().map_or(0, |block| block.end);
            blocks.push(first..first + run.len());
        }

        // A block's pairs of tiles, through all parts, are cut into equal shares.
        let (twins, bytes) = layouts()
            .fold((0, 0), |(twins, bytes), (_, layout)| (twins + layout.tiles / 2, bytes + layout.expert_bytes()));
        let (threads, work) = (call.threads.count(), bytes * pairs.len());
        let tasks = threads * (work / threads / TASK_WORK).clamp(1, 16);
        let shares = tasks.div_ceil(blocks.len().max(1)).min(twins);
        call.threads.run(blocks.len() * shares, &|task| {
            let (block, share) = (&pairs[blocks[task / shares].clone()], task % shares);
            let (mut inputs, mut outputs) = ([std::ptr::null(); MOST_VECTORS], [std::ptr::null_mut(); MOST_VECTORS]);
            let mut wanted = 2 * (share * twins / shares)..2 * ((share + 1) * twins / shares);
            for (part, layout) in layouts() {
                let tiles = wanted.start.min(layout.tiles)..wanted.end.min(layout.tiles);
                wanted = wanted.start.saturating_sub(layout.tiles)..wanted.end.saturating_sub(layout.tiles);
                let (Some(output), width) = (part.output.filter(|_| !tiles.is_empty()), layout.matrix.rows) else {
                    continue;
                };
                for (at, &(_, pair)) in block.iter().enumerate() {
                    inputs[at] =
                        call.args[input].wrapping_add(pair * form.vectors / chosen * form.pitch()).cast_const();
                    outputs[at] = call.args[output].cast::<f32>().wrapping_add(pair * width);
                }
                let weights = call.args[part.weight].wrapping_add(block[0].0 * layout.expert_bytes());
                let (inputs, outputs) = (&inputs[..block.len()], &outputs[..block.len()]);
                // SAFETY: the verifier has matched the buffers to the matrix, and no other task has these pairs and tiles.
                unsafe {
                    call.isa.run(&Panel {
                        kind: Tiles::Packed(&layout),
                        weights,
                        tiles,
                        inputs,
                        outputs,
                        width,
                        accumulate: false,
                    })
                };
            }
        });
    });
}
