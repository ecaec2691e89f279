//! Which nodes of a GPU's tape the host runs.
//!
//! The choice follows from the graph alone. The two devices differ in their last bits, so a node that moved with the
//! row count would change a result.

use std::fmt;

use crate::NodeId;
use crate::graph::{Graph, Op};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// How many of the last layers are on the GPU, if not all. The head and a drafter go with the very last.
    pub gpu_layers: Option<usize>,
    pub host_experts: bool,
    /// Whether tokens are looked up on the host, even for a first layer on the GPU.
    pub host_tables: bool,
}

impl Placement {
    /// Without what would move nothing of this graph.
    pub fn for_graph(self, graph: &Graph) -> Self {
        let gpu_layers = self.gpu_layers.filter(|&layers| layers < graph.hidden.len().max(1));
        Self {
            gpu_layers,
            host_experts: self.host_experts && graph.tensors.iter().any(|tensor| tensor.stacked),
            ..self
        }
    }
    /// For each node, whether the host runs it.
    pub fn on_host(self, graph: &Graph) -> Vec<bool> {
        let layers = graph.hidden.len();
        let host_layers = layers.saturating_sub(self.gpu_layers.unwrap_or(layers));
        let is_drafters = |id: NodeId| graph.drafter.as_ref().is_some_and(|drafter| drafter.nodes.contains(&id.0));
        let mut on_host = Vec::<bool>::new();
        let mut caches = vec![None; graph.caches.len()];
        for id in graph.ids() {
            let by_layer = match graph.layer_of(id).filter(|_| !is_drafters(id)) {
                Some(layer) => layer < host_layers,
                None if graph.hidden.first().is_some_and(|&first| id < first) => host_layers > 0,
                None => self.gpu_layers == Some(0),
            };
            let in_experts = || graph.chain(graph[id].site).any(|site| site.step == "Experts");
            on_host.push(match graph[id].op {
                // A cache is where it was first written, and attention goes to it.
                Op::CacheWrite(cache) | Op::Attend { cache, .. } | Op::ChooseKeys { cache, .. } => {
                    *caches[cache.0].get_or_insert(by_layer)
                }
                Op::Lookup(_) if self.host_tables && !is_drafters(id) => true,
                _ => by_layer || (self.host_experts && in_experts()),
            });
        }
        on_host
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.gpu_layers {
            Some(layers) => write!(f, "{layers} layers on the GPU")?,
            None => f.write_str("all layers on the GPU")?,
        }
        let kept = [(self.host_experts, ", experts on the host"), (self.host_tables, ", tables on the host")];
        kept.iter().filter(|kept| kept.0).try_for_each(|kept| f.write_str(kept.1))
    }
}
