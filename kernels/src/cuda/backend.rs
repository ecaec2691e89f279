//! An NVIDIA GPU, as the compiler sees it.

use hipc_ir::backend::{Attention, Backend, Blocks, Library, Matmuls, Prologues, RowKernels, Splits};

/// The oldest compute capability that has bf16 tensor cores.
pub const OLDEST: u32 = 80;
/// The rows up to which each row gets the bits that it would get alone.
pub const FEW_ROWS: usize = 16;
/// The most blocks that can share one head's keys, since one warp adds their results up.
pub const MOST_SPLITS: usize = 32;
/// The limits that every supported GPU meets.
pub const LEAST_BLOCKS: Blocks = Blocks {
    // As many as a large GPU has. A smaller one runs the same grids in more waves.
    multiprocessors: 132,
    shared_bytes: 99 << 10,
    threads: 1024,
    grid: [i32::MAX as usize, 65_535, 65_535],
};

/// The blocks that fill a GPU: two for each multiprocessor.
pub(super) const FULL_GRID: usize = 2 * LEAST_BLOCKS.multiprocessors;
/// The keys that a block of attention takes at a time.
pub(super) const ATTENTION_KEYS: usize = 64;

/// Thresholds that tests lower, so that a tiny model reaches every kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// The most blocks that share one head's keys, in few-row attention: 1 to [`MOST_SPLITS`].
    pub attention_splits: usize,
    /// Past this many rows, weights that are not bf16 are expanded for cuBLAS.
    pub expand_rows: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self { attention_splits: MOST_SPLITS, expand_rows: 128 }
    }
}

/// The most shared memory that a block can ask for.
fn shared_bytes(capability: u32) -> usize {
    match capability {
        80 | 87 => 163 << 10,
        90..=110 => 227 << 10,
        _ => LEAST_BLOCKS.shared_bytes,
    }
}

pub(crate) fn backend(name: String, capability: u32, tuning: Tuning) -> Backend {
    /// Up to this many rows, a launch costs more than what it would save.
    const FUSED_ROWS: usize = 2;
    Backend {
        name,
        called: "the GPU",
        blocks: Some(Blocks { shared_bytes: shared_bytes(capability), ..LEAST_BLOCKS }),
        // Programmatic dependent launch.
        overlaps: capability >= 90,
        few_rows: Some(FEW_ROWS),
        row_kernels: RowKernels { nodes: 96, loads: 256 },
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
            groups_past_rows: Some(FUSED_ROWS),
            library: Some(Library { expands_past_rows: tuning.expand_rows, most_expanded: 1 << 28 }),
        },
        attention: Attention {
            // A power of two, as counts of heads usually are.
            splits: Some(Splits {
                blocks: 1 << FULL_GRID.ilog2(),
                keys: ATTENTION_KEYS,
                most: tuning.attention_splits,
            }),
            rounds_output: true,
        },
        delta_chunk: 16,
    }
}
