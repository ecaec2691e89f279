//! What the compiler knows of a kind of device. A back end describes itself in these types, and the passes and the
//! verifier read nothing else, so this crate holds no vendor's rule.

use crate::types::Encoding;
use serde::Serialize;

use crate::id::{DeviceId, indexes};

/// What one back end's kernels can do, and the limits that they must keep.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backend {
    /// As `--target` spells it. Two devices with the same name run the same kernels.
    pub name: String,
    /// What a listing calls its device, such as "the host".
    pub called: String,
    /// Present if it launches each kernel as a grid of blocks.
    pub blocks: Option<Blocks>,
    /// Whether a launch can start while the one before it runs.
    pub overlaps: bool,
    /// Past this many rows it has faster kernels, whose bits depend on the row count. Absent if no
    /// kernel's bits depend on it.
    pub few_rows: Option<usize>,
    /// How it takes the inputs of a wide matrix, and the queries of a wide cache.
    pub wide_inputs: Encoding,
    pub row_kernels: RowKernels,
    pub matmuls: Matmuls,
    pub attention: Attention,
    /// Present if several blocks share one row's logits.
    pub wide_sampler: Option<WideSampler>,
    /// The rows that a recurrence takes at a time, past `few_rows`.
    pub recurrence_chunk: usize,
}

indexes!(DeviceId => Backend);

/// The hardware under a grid of blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocks {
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
    /// A fold with no more results than this is computed once, so that each later use of it is one load.
    pub held_results: usize,
}

/// What a back end's matmul takes, and what it fuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matmuls {
    /// The most matrices in one launch.
    pub parts: usize,
    /// Whether those may have different formats.
    pub mixes_formats: bool,
    /// Whether integer codes are multiplied by int8 inputs, which its row kernels can then store. Otherwise they
    /// take bf16.
    pub int8_inputs: bool,
    /// The counts of vectors that one sweep over the weights can serve, in rising order. Empty if any count will do.
    pub sweeps: &'static [usize],
    /// Whether it starts on the weights before the launch above it has ended.
    pub reads_early: bool,
    /// The most elementwise nodes that it computes on its products. 0 if it has no epilogues.
    pub epilogue_nodes: usize,
    /// Present if it can compute its own input.
    pub prologues: Option<Prologues>,
    /// Present if it can run the row kernel after it.
    pub sequels: Option<Sequels>,
    /// Past this many rows, a launch of its own first sorts the rows by expert. Absent if the matmul sorts them itself.
    pub groups_past_rows: Option<usize>,
    /// Present if it has a tiled kernel for more than [`Backend::few_rows`].
    pub tiles: Option<Tiles>,
    /// Present if a library multiplies more rows still.
    pub library: Option<Library>,
}

/// When a matmul computes its own input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prologues {
    /// The most rows.
    pub rows: usize,
    /// The most elements of the input, for all rows together. One of a wide matrix counts twice.
    pub elements: usize,
}

/// When a matmul runs the row kernel after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sequels {
    /// The most rows.
    pub rows: usize,
    /// The most elements of any value. One block runs a sequel, where a kernel of its own could have many.
    pub elements: usize,
    /// The most indices that it chooses, which need shared memory beside the matmul's own.
    pub indices: usize,
}

/// A matmul in which a block shares each input among many channels.
///
/// The order of its sums follows from these, so they are fixed for a back end and never read from a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiles {
    /// As in [`Matmuls::sweeps`].
    pub sweeps: &'static [usize],
    /// In a sweep of more vectors than this, quantized weights are first rounded to bf16.
    pub rounds_past: usize,
    /// The channels of one block.
    pub channels: usize,
    /// The blocks that fill the device. A launch with fewer splits its columns.
    pub blocks: usize,
    /// The fewest columns in a split.
    pub least_columns: usize,
    pub most_splits: usize,
}

/// A library of bf16 products. A quantized matrix is expanded to bf16 for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Library {
    /// A matrix that is bf16 already goes to it past this many rows.
    pub takes_past_rows: usize,
    /// Expanding pays past this many rows.
    pub expands_past_rows: usize,
    /// The elements of the largest matrix that is worth its scratch.
    pub most_expanded: usize,
}

/// What a back end's attention can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attention {
    /// Present if several blocks share one row's keys. A launch of its own then merges their results.
    pub splits: Option<Splits>,
}

/// How one row's keys are shared among blocks.
///
/// The order of sums follows from these, so they are fixed for a back end and never read from a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Splits {
    /// The blocks, for all heads of one row together, that fill the device.
    pub blocks: usize,
    /// The keys that a block takes at a time.
    pub keys: usize,
    /// The most blocks for one head.
    pub most: usize,
    /// Past [`Backend::few_rows`], the words of scratch for the results of all splits but each row's first.
    pub spare_words: usize,
}

/// A sampler that first surveys the logits, and then gathers the tokens that the filters may keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WideSampler {
    /// The survey finds the best of each so many logits.
    pub group: usize,
    /// The most tokens that are gathered, for all rows together.
    pub most_candidates: usize,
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

/// The smallest of `sweeps` that serves so many vectors, or else the largest. With none, any count will do.
pub fn sweep_for(sweeps: &[usize], vectors: usize) -> usize {
    let enough = sweeps.iter().find(|&&sweep| sweep >= vectors);
    enough.or(sweeps.last()).copied().unwrap_or(vectors)
}
