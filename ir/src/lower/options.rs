//! The choices of a lowering that are the user's, and not a back end's.

use super::Placement;
use crate::graph::{Cache, Graph, Op};
use crate::id::CacheId;
use crate::tape::{CacheShape, Kv};

/// What may differ between two lowerings of one graph for the same devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    /// Keeps a back end to its few-row kernels at any row count, so that a row's bits never depend on the others.
    pub exact: bool,
    pub kv: Kv,
    /// Positions in a cache page: a power of two, at least 32.
    pub page: usize,
    /// Whether a dead buffer's memory serves a later one.
    pub reuse_buffers: bool,
    /// It counts only where there are several devices.
    pub placement: Placement,
}

impl Default for Options {
    fn default() -> Self {
        Self { exact: false, kv: Kv::Bf16, page: 64, reuse_buffers: true, placement: Placement::default() }
    }
}

impl Options {
    pub fn cache_shapes(&self, graph: &Graph) -> Vec<CacheShape> {
        (0..graph.caches.len()).map(|cache| self.cache_shape(graph, CacheId(cache))).collect()
    }

    pub fn cache_shape(&self, graph: &Graph, id: CacheId) -> CacheShape {
        let Cache { heads, key_width, value_width, window } = graph.caches[id];
        let pools = graph.pools();
        let pool = pools.partition_point(|&other| other < window);
        // Keys that choose other keys are few, and an error there changes what is seen.
        let chooses = || graph.ids().any(|node| matches!(graph[node].op, Op::ChooseKeys(choice) if choice.cache == id));
        let kv = if self.kv == Kv::Q8 && !chooses() { Kv::Q8 } else { Kv::Bf16 };
        CacheShape { heads, key_width, value_width, window, page: self.page, pool, pools: pools.len(), kv }
    }
}
