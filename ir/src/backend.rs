//! What the compiler knows of a kind of device. A back end describes itself in these types, and the passes and the
//! verifier read nothing else, so this crate holds no vendor's rule.

use serde::Serialize;

use crate::id::{DeviceId, indexes};

/// What one back end's kernels can do, and the limits that they must keep.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backend {
    /// As `--target` spells it. Two devices with the same name run the same kernels.
    pub name: String,
    /// What a listing calls its device, such as "the host".
    pub called: &'static str,
    /// Present if it launches each kernel as a grid of blocks.
    pub blocks: Option<Blocks>,
    /// Whether a launch can start while the one before it runs.
    pub overlaps: bool,
    /// Past this many rows it has faster kernels, whose bits depend on the row count. Absent if no
    /// kernel's bits depend on it.
    pub few_rows: Option<usize>,
    pub row_kernels: RowKernels,
    pub matmuls: Matmuls,
    pub attention: Attention,
    /// The rows that a delta rule takes at a time, past `few_rows`.
    pub delta_chunk: usize,
}

indexes!(DeviceId => Backend);

/// The hardware under a grid of blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocks {
    /// How many a launch should fill. It is fixed for the back end and not read from the device, because the order of
    /// sums follows from it.
    pub multiprocessors: usize,
    /// The most shared memory that one block may have.
    pub shared_bytes: usize,
    /// The most threads in one block.
    pub threads: usize,
    /// The most blocks along each axis.
    pub grid: [usize; 3],
}

/// How large one row kernel may grow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowKernels {
    pub nodes: usize,
    /// The most loads that one element may come to, if every element is computed where it is used.
    pub loads: usize,
}

/// What a back end's matmul takes, and what it fuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matmuls {
    /// The most matrices in one launch.
    pub parts: usize,
    /// Whether those may have different formats.
    pub mixes_formats: bool,
    /// Whether integer codes are multiplied by int8 inputs, which its row kernels can then store. Otherwise every input
    /// is bf16.
    pub int8_inputs: bool,
    /// The counts of vectors that one sweep over the weights can serve, in rising order. Empty if any count will do.
    pub sweeps: &'static [usize],
    /// Whether it starts on the weights before the launch above it has ended.
    pub reads_early: bool,
    /// The most elementwise nodes that it computes on its products. 0 if it has no epilogues.
    pub epilogue_nodes: usize,
    /// Present if it can compute its own input.
    pub prologues: Option<Prologues>,
    /// Past this many rows, a launch of its own first sorts the rows by expert. Absent if the matmul sorts them itself.
    pub groups_past_rows: Option<usize>,
    /// Present if a library multiplies more than [`Backend::few_rows`].
    pub library: Option<Library>,
}

/// When a matmul computes its own input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prologues {
    /// The most rows.
    pub rows: usize,
    /// The most elements of the input, for all rows together.
    pub elements: usize,
}

/// A library of bf16 products. A matrix in any other format is expanded to bf16 for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Library {
    /// Expanding pays past this many rows.
    pub expands_past_rows: usize,
    /// The elements of the largest matrix that is worth its scratch.
    pub most_expanded: usize,
}

/// What a back end's attention can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attention {
    /// Present if, at few rows, several blocks share one row's keys.
    pub splits: Option<Splits>,
    /// Whether it can store its result as bf16, ready for a matmul.
    pub rounds_output: bool,
}

/// How one row's keys are shared among blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Splits {
    /// The blocks, for all heads together, that fill the device.
    pub blocks: usize,
    /// The keys that a block takes at a time.
    pub keys: usize,
    /// The most blocks for one head.
    pub most: usize,
}

/// What a back end has made of a kernel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Build {
    /// The [`Backend::name`] of its maker.
    pub backend: String,
    /// What stands for its code in the tape's hash: a digest of its source, or a version.
    pub source: String,
    pub geometry: Option<Geometry>,
}

/// The shape of a launch on a back end with [`Blocks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Geometry {
    pub grid: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Matmuls {
    /// The smallest sweep that serves all of `rows`, or else the largest.
    pub fn sweep_for(&self, rows: usize) -> usize {
        let enough = self.sweeps.iter().find(|&&sweep| sweep >= rows);
        enough.or(self.sweeps.last()).copied().unwrap_or(rows)
    }
}
