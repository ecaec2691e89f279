//! The CPU, as the compiler sees it.

use hipc_ir::backend::{Attention, Backend, Build, Matmuls, RowKernels};
use hipc_ir::tape::Encoding;

/// Stands for the kernels' arithmetic in the tape's hash. Raise it with any change that alters a bit of a result. The
/// test `cpu_bits` in `dispatch` holds a digest of results for each version, and fails until you do.
pub const VERSION: u32 = 5;

/// A launch costs next to nothing here, so a matmul fuses no row-wise work.
pub(crate) fn backend(name: String) -> Backend {
    Backend {
        name,
        called: "the host".into(),
        blocks: None,
        overlaps: false,
        few_rows: None,
        wide_inputs: Encoding::F32,
        row_kernels: RowKernels { nodes: 96, loads: 256, held_results: usize::MAX },
        matmuls: Matmuls {
            parts: 4,
            mixes_formats: true,
            int8_inputs: true,
            sweeps: &[],
            reads_early: false,
            epilogue_nodes: 0,
            prologues: None,
            sequels: None,
            groups_past_rows: None,
            tiles: None,
            library: None,
        },
        attention: Attention { splits: None },
        wide_sampler: None,
        recurrence_chunk: 1,
    }
}

pub(crate) fn build(backend: String) -> Build {
    Build { backend, source: format!("version {VERSION}"), geometry: None }
}
