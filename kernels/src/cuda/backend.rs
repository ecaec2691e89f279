//! An NVIDIA GPU, as the compiler sees it.

use hipc_ir::backend::{
    Attention, Backend, Blocks, Library, Matmuls, Prologues, RowKernels, Sequels, Splits, Tiles, WideSampler,
};
use hipc_ir::tape::Encoding;

use super::tuning::Card;

/// The most results of a fold along any axis that a block keeps in shared memory.
pub(super) const HELD_RESULTS: usize = 16;
/// The oldest compute capability that has bf16 tensor cores.
pub const OLDEST: u32 = 80;
/// The rows up to which each row gets the bits that it would get alone.
pub const FEW_ROWS: usize = 16;
/// The most blocks that share one head's keys. With them, a model that has one KV head fills a large card.
pub const MOST_SPLITS: usize = 128;
/// The limits that every supported GPU meets.
pub const LEAST_BLOCKS: Blocks =
    Blocks { shared_bytes: 99 << 10, threads: 1024, grid: [i32::MAX as usize, 65_535, 65_535] };

/// The keys that a block of attention takes at a time.
pub(super) const ATTENTION_KEYS: usize = 64;
/// The logits that one warp of the sampler has.
pub(super) const SAMPLER_GROUP: usize = 256;
/// The rows that the recurrence takes at a time in a prefill: one tensor-core operand's.
const DELTA_CHUNK: usize = 16;
/// The blocks that fill a large card: about two for each multiprocessor, and a power of two, as counts of heads usually
/// are. The order of sums follows from it, so it is the same for every card.
const FULL_GRID: usize = 256;

/// Sizes at which a tape changes its kernels. Tests lower them, so that a tiny model reaches every kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Thresholds {
    /// The most blocks that share one head's keys: 1 to [`MOST_SPLITS`].
    pub attention_splits: usize,
    /// Past this many rows, every dense matrix goes to cuBLAS. Without it, each goes where that pays on the target.
    pub library_rows: Option<usize>,
    /// As in [`WideSampler`].
    pub most_candidates: usize,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self { attention_splits: MOST_SPLITS, library_rows: None, most_candidates: 1 << 24 }
    }
}

fn library(capability: u32, thresholds: Thresholds) -> Library {
    // Only these cards have tensor-core instructions that cuBLAS uses and our kernels do not, so it gains more on them.
    let expands_past_rows = if (90..=110).contains(&capability) { 256 } else { 512 };
    Library {
        takes_past_rows: thresholds.library_rows.unwrap_or(128),
        expands_past_rows: thresholds.library_rows.unwrap_or(expands_past_rows),
        most_expanded: 1 << 28,
    }
}

pub(crate) fn backend(name: String, capability: u32, thresholds: Thresholds) -> Backend {
    /// Up to this many rows, a launch costs more than what it would save.
    const FUSED_ROWS: usize = 2;
    Backend {
        name,
        called: "the GPU".into(),
        blocks: Some(Blocks { shared_bytes: Card::typical(capability).shared_bytes_for(1), ..LEAST_BLOCKS }),
        // Programmatic dependent launch.
        overlaps: capability >= 90,
        few_rows: Some(FEW_ROWS),
        // Every product is then one of bf16, which has the range of f32.
        wide_inputs: Encoding::Bf16x2,
        row_kernels: RowKernels { nodes: 96, loads: 256, held_results: HELD_RESULTS },
        matmuls: Matmuls {
            parts: 4,
            // A kernel is compiled for one format.
            mixes_formats: false,
            int8_inputs: false,
            sweeps: &[8, 16, 32],
            reads_early: true,
            epilogue_nodes: 48,
            // The input must fit in shared memory beside the weights.
            prologues: Some(Prologues { rows: FUSED_ROWS, elements: 12 << 10 }),
            sequels: Some(Sequels { rows: FUSED_ROWS, elements: 12 << 10, indices: 256 }),
            groups_past_rows: Some(FUSED_ROWS),
            tiles: Some(Tiles {
                sweeps: &[8, 16, 32, 64],
                // Scaling the sums costs more with each row, and rounding the weights does not.
                rounds_past: 32,
                channels: 128,
                blocks: FULL_GRID,
                least_columns: 512,
                most_splits: 8,
            }),
            library: Some(library(capability, thresholds)),
        },
        attention: Attention {
            splits: Some(Splits {
                blocks: FULL_GRID,
                keys: ATTENTION_KEYS,
                most: thresholds.attention_splits,
                spare_words: 8 << 20,
            }),
        },
        wide_sampler: Some(WideSampler { group: SAMPLER_GROUP, most_candidates: thresholds.most_candidates }),
        recurrence_chunk: DELTA_CHUNK,
    }
}
