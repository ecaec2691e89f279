//! How much of a device's memory a model may take.

use std::fmt;

use hipc_ir::tape::Key;

use crate::device::{Description, Device, host_bytes};
use crate::{Compiler, NumberedCard, Result, Settings, Target, size};

/// Left free on a GPU, for kernels, constants and its library's workspace.
pub(crate) const GPU_RESERVE: u64 = 512 << 20;
/// Left free beside that on each rank, for NCCL's kernels and buffers. It takes them only after the model has loaded.
const NCCL_RESERVE: u64 = 1536 << 20;
/// Graphs get memory for this many forwards of the decode tape and its drafter's, and at most these bytes.
const GRAPH_FORWARDS: usize = 128;
const MOST_GRAPH_BYTES: u64 = 256 << 20;

/// The memory that a model may take.
#[derive(Clone)]
pub(crate) struct Room {
    pub name: String,
    pub card: NumberedCard,
    /// The bytes that are free on the device.
    pub free: u64,
    /// How many of those the model may have.
    pub available: u64,
    /// The bytes that are free on the host.
    host: u64,
    /// Whether what the device takes is lost to the host.
    is_shared: bool,
    /// The commands that the device's graphs may have in all. Their memory is not in `available`.
    pub graph_nodes: usize,
}

impl Room {
    pub fn of_the_host() -> Self {
        let host = host_bytes();
        let card = NumberedCard { number: 0, target: Target::Cpu };
        Self { name: "the host".into(), card, free: host, available: host, host, is_shared: false, graph_nodes: 0 }
    }

    /// `number` is a GPU's.
    pub fn of(device: &dyn Device, number: usize, compiler: &Compiler, settings: &Settings) -> Result<Self> {
        let free = device.available_bytes()?;
        let Description { name, target, shares_host_memory, graph_node_bytes: node_bytes, .. } = device.description();
        let mut room =
            Self { name, card: NumberedCard { number, target }, free, available: free, ..Self::of_the_host() };
        let promised = settings.neighbours.map_or(0, |others| others.promised_host_bytes);
        room.host = room.host.saturating_sub(promised);
        if compiler.target.is_host() {
            room.available = free.saturating_sub(promised) / compiler.options.ranks as u64;
        } else {
            if settings.graphs {
                let mut wanted = 0;
                for key in compiler.with_drafter(Key::serving(1, 1, false)) {
                    wanted += GRAPH_FORWARDS * compiler.tape(key)?.launches.len();
                }
                room.graph_nodes = wanted.min((MOST_GRAPH_BYTES / node_bytes.max(1)) as usize);
            }
            let for_nccl = if compiler.options.ranks > 1 { NCCL_RESERVE } else { 0 };
            let kept = GPU_RESERVE + for_nccl + room.graph_nodes as u64 * node_bytes;
            room.available = free.saturating_sub(kept).min(settings.gpu_memory.unwrap_or(u64::MAX));
            room.is_shared = shares_host_memory;
        }
        Ok(room)
    }

    /// What the host has for its part of a split model, once the GPU holds `gpu_bytes`.
    pub fn beside(&self, gpu_bytes: u64) -> Self {
        let taken = if self.is_shared { gpu_bytes + GPU_RESERVE } else { 0 };
        let left = self.host.saturating_sub(taken);
        Self { free: left, available: left, ..Self::of_the_host() }
    }
}

impl fmt::Display for Room {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} has {} available", self.name, size(self.available))?;
        if self.available < self.free {
            write!(f, " ({} is free, and hipc leaves {} of it)", size(self.free), size(self.free - self.available))?;
        }
        Ok(())
    }
}
