//! Which device runs each node.
//!
//! The choice follows from the graph alone. Devices differ in their last bits, so a node that moved with the row count
//! would change a result.

use crate::graph::{Graph, Op};
use crate::id::{DeviceId, NodeId};
use crate::primitive::lowering::Kept;

/// The parts of a model that go from the main device to the host. By default, none do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// How many of the last layers stay on the main device, if not all. The head and a drafter go with the very last.
    pub main_layers: Option<usize>,
    pub host_experts: bool,
    /// Whether tokens are looked up on the host, even for a first layer on the main device.
    pub host_tables: bool,
}

impl Placement {
    /// Without what would move nothing of this graph.
    pub fn for_graph(self, graph: &Graph) -> Self {
        Self {
            main_layers: self.main_layers.filter(|&layers| layers < graph.hidden.len().max(1)),
            host_experts: self.host_experts
                && graph.tensors.iter().any(|tensor| tensor.stacked && tensor.blocks.is_none()),
            ..self
        }
    }

    /// The device of each node, in a list of `count` whose last is the host.
    pub fn devices(self, graph: &Graph, count: usize) -> Vec<DeviceId> {
        let host = DeviceId(count - 1);
        let mut caches = vec![None; graph.caches.len()];
        let mut devices = Vec::new();
        for id in graph.ids() {
            let by_layer = if self.moves_layer_of(graph, id) { host } else { DeviceId::MAIN };
            let node = &graph[id];
            let is_table = matches!(node.op, Op::Lookup(_)) && !graph.is_drafters(id);
            devices.push(match node.op.kept() {
                // A cache is where it was first written, and attention goes to it.
                Kept::WritesCache(cache) | Kept::ReadsCache(cache) => *caches[cache.0].get_or_insert(by_layer),
                _ if self.host_tables && is_table => host,
                _ if self.host_experts && graph.sites[node.site].in_experts => host,
                _ => by_layer,
            });
        }
        devices
    }

    /// What comes before the layers goes with the first, and what comes after them with the last.
    fn moves_layer_of(self, graph: &Graph, id: NodeId) -> bool {
        let layers = graph.hidden.len();
        let host_layers = layers.saturating_sub(self.main_layers.unwrap_or(layers));
        let is_before_layers = graph.hidden.first().is_some_and(|&first| id < first);
        match graph.layer_of(id) {
            Some(layer) if !graph.is_drafters(id) => layer < host_layers,
            _ if is_before_layers => host_layers > 0,
            _ => self.main_layers == Some(0),
        }
    }

    /// In words, for a main device that is `called` so.
    pub fn describe(self, called: &str) -> String {
        let layers = self.main_layers.map_or("all".into(), |layers| layers.to_string());
        let experts = if self.host_experts { ", experts on the host" } else { "" };
        let tables = if self.host_tables { ", tables on the host" } else { "" };
        format!("{layers} layers on {called}{experts}{tables}")
    }
}
