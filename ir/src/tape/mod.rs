//! The launch tape: plain data that an executor runs from top to bottom.

mod dot;
mod hash;
mod key;
mod text;
mod verify;

pub use hash::digest;
pub use key::Key;
use serde::Serialize;
pub use verify::{Allocated, Meeting, Verified};

use crate::backend::{Backend, Build};
pub use crate::fault::{Fault, Faults, Rule};
use crate::graph::Graph;
use crate::id::{BufferId, CacheId, DeviceId, KernelId, NodeId, StateId, TensorId, indexes};
pub use crate::primitive::Work;
pub use crate::primitive::check::Traits;
pub use crate::primitive::kernel::{Access, Domain, Kernel, Operand, Param};
pub use crate::types::{
    CacheShape, CacheSlot, Constant, Encoding, Expanded, INT8_BLOCK_BYTES, Kv, Matrix, RowType, STRIP, State, Type,
    Typed, Words,
};

/// The version of the tape's JSON and of what its hash covers.
pub const VERSION: u32 = 1;
/// Arena offsets are multiples of this.
pub const ALIGNMENT: u64 = 256;

/// All that one forward of a model does, for up to some number of rows: launches of kernels on buffers, in order.
#[derive(Clone, Debug)]
pub struct Tape {
    /// The back end of each device.
    pub devices: Vec<Backend>,
    pub key: Key,
    /// Each device has an arena of this size. They share one plan.
    pub arena_bytes: u64,
    pub buffers: Vec<Buffer>,
    pub kernels: Vec<Kernel>,
    /// For each kernel, what its back end has made of it.
    pub builds: Vec<Build>,
    pub launches: Vec<Launch>,
    /// Or an encoder's vectors.
    pub logits: BufferId,
    /// The token sampled for each wanted row. An encoder has none.
    pub tokens: Option<BufferId>,
    /// The graph's taps, if the key keeps them.
    pub hidden: Vec<BufferId>,
}

/// Typed memory on one device.
#[derive(Clone, Debug)]
pub struct Buffer {
    pub ty: Type,
    pub place: Place,
    pub device: DeviceId,
    /// The rows that it has room for; 1 for a type that has none.
    pub rows: usize,
    /// The graph value that it holds.
    pub value: Option<NodeId>,
}

indexes!(BufferId => Buffer);

/// What a buffer's memory is, which says how long it lives.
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

/// One run of a kernel, on one device.
#[derive(Clone, Debug)]
pub struct Launch {
    pub kernel: KernelId,
    pub device: DeviceId,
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

/// The first and the last launch that need a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lifetime {
    pub first: usize,
    pub last: usize,
}

impl Launch {
    /// The node that best stands for it: its matmul or attention, or else its last.
    pub fn subject(&self, graph: &Graph) -> Option<NodeId> {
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
    /// The name of the main device's back end.
    pub fn target(&self) -> &str {
        &self.devices[DeviceId::MAIN].name
    }

    pub fn outputs(&self) -> impl Iterator<Item = BufferId> {
        [self.logits].into_iter().chain(self.tokens).chain(self.hidden.iter().copied())
    }

    /// The kernels that one device launches, each once, in the order of their ids.
    pub fn kernels_on(&self, device: DeviceId) -> impl Iterator<Item = KernelId> + use<> {
        let launched = self.launches.iter().filter(|launch| launch.device == device).map(|launch| launch.kernel);
        std::collections::BTreeSet::from_iter(launched).into_iter()
    }

    /// Whether `second` could start while `first`, the launch above it, runs.
    pub fn can_overlap(&self, first: &Launch, second: &Launch) -> bool {
        let may_overlap = |launch: &Launch| self.kernels[launch.kernel].may_overlap(&self.devices[launch.device]);
        first.device == second.device && may_overlap(first) && may_overlap(second)
    }

    /// Absent for a buffer that nothing uses. Outputs live past the last launch.
    pub fn lifetimes(&self) -> Vec<Option<Lifetime>> {
        let mut lifetimes = vec![None; self.buffers.len()];
        let mut used = |buffer: BufferId, at: usize| {
            lifetimes[buffer.0].get_or_insert(Lifetime { first: at, last: at }).last = at;
        };
        for (at, launch) in self.launches.iter().enumerate() {
            launch.args.iter().for_each(|&arg| used(arg, at));
        }
        self.outputs().for_each(|output| used(output, self.launches.len()));
        lifetimes
    }
}
