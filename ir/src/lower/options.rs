//! The choices of a lowering that are the user's, and not a back end's.

use std::collections::BTreeSet;

use super::Placement;
use crate::format::Format;
use crate::graph::{Cache, Graph, Op};
use crate::id::CacheId;
use crate::tape::{CacheShape, Kv};

/// What may differ between two lowerings of one graph for the same devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    /// Keeps a back end to its few-row kernels at any row count, so that a row's bits never depend on the others.
    pub exact: bool,
    /// Without it, what suits the weights: see [`Options::for_weights`].
    pub kv: Option<Kv>,
    /// Positions in a cache page: a power of two, at least 32.
    pub page: usize,
    /// Whether a dead buffer's memory serves a later one.
    pub reuse_buffers: bool,
    /// It counts only where there are several devices.
    pub placement: Placement,
    /// With more than one, the graph is [sharded](crate::graph::shard) before it is lowered.
    pub ranks: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self { exact: false, kv: None, page: 64, reuse_buffers: true, placement: Placement::default(), ranks: 1 }
    }
}

impl Options {
    /// Settles the caches' format. Unless one was asked for, it is f16 for a model that multiplies mostly F16 or F32 weights,
    /// and otherwise bf16. A drafter has no say, since it must not change its target's bits.
    pub fn for_weights(self, graph: &Graph, formats: &[Format]) -> Self {
        let matrices = graph.ids().filter_map(|id| match graph[id].op {
            Op::Linear(matrix) if matrix.0 < graph.target_tensors() => Some(matrix),
            _ => None,
        });
        let mut all = 0;
        let mut wide = 0;
        for matrix in BTreeSet::from_iter(matrices) {
            let elements = graph.tensors[matrix].rows() * graph.tensors[matrix].columns();
            all += elements;
            if formats[matrix.0].is_wide() {
                wide += elements;
            }
        }
        let suited = if 2 * wide > all { Kv::F16 } else { Kv::Bf16 };
        Self { kv: Some(self.kv.unwrap_or(suited)), ..self }
    }

    pub fn cache_shapes(&self, graph: &Graph) -> Vec<CacheShape> {
        (0..graph.caches.len()).map(|cache| self.cache_shape(graph, CacheId(cache))).collect()
    }

    pub fn cache_shape(&self, graph: &Graph, id: CacheId) -> CacheShape {
        let cache @ Cache { heads, key_width, value_width, latent_width, window, every } = graph.caches[id];
        let pools = graph.pools();
        let pool = pools.partition_point(|&other| other < cache.retention());
        // Keys that choose other keys are always bf16. They are few, and in 8 bits an error would change what is seen.
        let chooses = || graph.ids().any(|node| matches!(graph[node].op, Op::ChooseKeys(choice) if choice.cache == id));
        let kv = self.kv.filter(|&kv| kv == Kv::Bf16 || !chooses()).unwrap_or(Kv::Bf16);
        CacheShape {
            heads,
            key_width,
            value_width,
            latent_width,
            window,
            every,
            page: self.page,
            pool,
            pools: pools.len(),
            kv,
        }
    }
}
