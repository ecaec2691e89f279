//! The launch tape: plain data that an executor runs from top to bottom.

mod dot;
mod hash;
mod kernel;
mod text;
mod types;
mod verify;

use std::fmt;
use std::str::FromStr;

pub use hash::digest;
pub use kernel::{
    Access, Attend, Build, Geometry, Input, Instruction, Kernel, Matmul, Param, Part, Routing, RowProgram, Source,
    Store, Work,
};
use serde::Serialize;
pub use types::{CacheShape, CacheSlot, Encoding, INT8_BLOCK_BYTES, Kv, Matrix, RowType, STRIP, Type};
pub use verify::{Fault, Rule, Verified};

use crate::{BufferId, CacheId, KernelId, NodeId, StateId, TensorId};

/// The version of the tape's JSON and of what its hash covers.
pub const VERSION: u32 = 1;
/// Arena offsets are multiples of this.
pub const ALIGNMENT: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Cpu,
    /// A GPU of this compute capability, such as 90.
    Cuda(u32),
}

impl Target {
    /// The oldest GPU with bf16 tensor cores.
    pub const OLDEST_GPU: u32 = 80;

    pub fn is_gpu(self) -> bool {
        self != Target::Cpu
    }

    /// What runs a launch of this target's tape.
    pub fn side(self, on_host: bool) -> Target {
        if on_host { Target::Cpu } else { self }
    }

    /// Whether a launch can start while the one before it runs.
    pub fn overlaps(self) -> bool {
        matches!(self, Target::Cuda(90..))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Target::Cpu => f.write_str("cpu"),
            Target::Cuda(capability) => write!(f, "sm_{capability}"),
        }
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.strip_prefix("sm_").map(str::parse) {
            _ if text == "cpu" => Ok(Target::Cpu),
            Some(Ok(capability)) if capability >= Self::OLDEST_GPU => Ok(Target::Cuda(capability)),
            _ => Err(format!("a target is `cpu`, or `sm_{}` or later", Self::OLDEST_GPU)),
        }
    }
}

impl Serialize for Target {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Which tape of a program's family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Key {
    /// The most rows that a step may have.
    pub rows: usize,
    /// The most of them that may want logits.
    pub logit_rows: usize,
    /// Whether the residual after each layer is kept.
    pub hidden: bool,
    /// Whether it is the drafter's pass.
    pub draft: bool,
}

impl Key {
    /// The bucket that serves a step.
    pub fn serving(rows: usize, wanted: usize, hidden: bool) -> Key {
        let rows = rows.next_power_of_two();
        let logit_rows = [1, 16, 128].into_iter().find(|&bucket| wanted <= bucket).unwrap_or(rows).min(rows);
        Key { rows, logit_rows, hidden, draft: false }
    }

    /// The rows of each bucket, up to the one that serves `most_rows`.
    pub fn buckets(most_rows: usize) -> impl Iterator<Item = usize> {
        (0..=most_rows.next_power_of_two().ilog2()).map(|power| 1 << power)
    }

    /// Every key without taps for steps of up to `most_rows`.
    pub fn family(most_rows: usize) -> Vec<Key> {
        Key::up_to(most_rows, most_rows)
    }

    /// Those of the family for steps in which up to `most_wanted` rows want logits.
    pub fn up_to(most_rows: usize, most_wanted: usize) -> Vec<Key> {
        let keys_of = |rows| Key::buckets(most_wanted.min(rows)).map(move |wanted| Key::serving(rows, wanted, false));
        let mut keys = Vec::from_iter(Key::buckets(most_rows).flat_map(keys_of));
        keys.dedup();
        keys
    }

    pub fn rows_of(self, domain: Domain) -> usize {
        if domain == Domain::All { self.rows } else { self.logit_rows }
    }
}

/// The rows that a launch runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub enum Domain {
    All,
    /// Those that want logits.
    Wanted,
}

impl Domain {
    pub fn count(self, header: crate::table::Header) -> usize {
        (if self == Domain::All { header.rows } else { header.wanted }) as usize
    }
}

#[derive(Clone, Debug)]
pub struct Tape {
    pub target: Target,
    pub key: Key,
    /// The host has an arena of its own if it runs any launch. The two share one plan.
    pub arena_bytes: u64,
    pub buffers: Vec<Buffer>,
    pub kernels: Vec<Kernel>,
    /// For each kernel, what the backend made of it.
    pub builds: Vec<Build>,
    pub launches: Vec<Launch>,
    pub logits: BufferId,
    /// The token sampled for each wanted row.
    pub tokens: BufferId,
    pub hidden: Vec<BufferId>,
}

#[derive(Clone, Debug)]
pub struct Buffer {
    pub ty: Type,
    pub place: Place,
    /// Whether it lies on the host, in a GPU's tape.
    pub on_host: bool,
    /// The rows that it has room for; 1 for a type that has none.
    pub rows: usize,
    /// The graph value that it holds.
    pub value: Option<NodeId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Place {
    /// Scratch memory, at this offset.
    Arena(u64),
    Weight(TensorId),
    /// A value that was folded at load.
    Constant(NodeId),
    Cache(CacheId),
    State(StateId),
    /// Words that are zero between launches.
    Counters,
}

#[derive(Clone, Debug)]
pub struct Launch {
    pub kernel: KernelId,
    /// One for each of the kernel's parameters.
    pub args: Vec<BufferId>,
    /// For each argument, the float at which an [`Access::ReadPart`] starts in a row; otherwise 0.
    pub starts: Vec<usize>,
    /// Whether it may start before the launch above has ended.
    pub overlaps: bool,
    /// The graph nodes that it covers. Their sites lead back to the source.
    pub nodes: Vec<NodeId>,
    pub layer: Option<usize>,
}

impl Launch {
    /// The node that best stands for it: its matmul or attention, or else its last.
    pub fn subject(&self, graph: &crate::graph::Graph) -> Option<NodeId> {
        self.nodes.iter().find(|&&id| graph[id].op.is_heavy()).or(self.nodes.last()).copied()
    }
}

impl Buffer {
    /// Its size, if it is scratch and that fits 64 bits.
    pub fn bytes(&self) -> Option<u64> {
        self.ty.row_bytes()?.checked_mul(self.rows as u64)
    }
}

impl Tape {
    pub fn outputs(&self) -> impl Iterator<Item = BufferId> {
        [self.logits, self.tokens].into_iter().chain(self.hidden.iter().copied())
    }

    /// For each buffer, the first and last launch that need it. Outputs live past the last launch.
    pub fn lifetimes(&self) -> Vec<Option<(usize, usize)>> {
        let mut lifetimes = vec![None; self.buffers.len()];
        let uses =
            self.launches.iter().enumerate().flat_map(|(at, launch)| launch.args.iter().map(move |&arg| (at, arg)));
        for (at, buffer) in uses.chain(self.outputs().map(|output| (self.launches.len(), output))) {
            lifetimes[buffer.0].get_or_insert((at, at)).1 = at;
        }
        lifetimes
    }
}
