//! Which device runs each node.
//!
//! The choice follows from the graph alone. Devices differ in their last bits, so a node that moved with the row count
//! would change a result.

use std::ops::Range;

use crate::graph::{Graph, Op};
use crate::id::{DeviceId, NodeId};
use crate::limits;
use crate::primitive::lowering::Kept;

/// Where the parts of a model run. By default, all are on the main device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// How many of the last layers stay on the cards, if not all. The head and a drafter go with the very last.
    pub main_layers: Option<usize>,
    pub host_experts: bool,
    /// Whether tokens are looked up on the host, even for a first layer on a card.
    pub host_tables: bool,
    pub cards: Cards,
}

/// How the layers that are not the host's are dealt out to the *cards*: the main device, and any further ones after it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cards {
    /// The first layer of each further card, in order.
    starts: [Option<u16>; limits::CARDS - 1],
}

impl Cards {
    /// The further cards start at these layers, which rise.
    pub fn starting_at(layers: impl IntoIterator<Item = usize>) -> Self {
        let mut cards = Self::default();
        for (start, layer) in cards.starts.iter_mut().zip(layers) {
            *start = u16::try_from(layer).ok();
        }
        cards
    }

    pub fn count(self) -> usize {
        1 + self.starts.iter().flatten().count()
    }

    fn of_layer(self, layer: usize) -> DeviceId {
        DeviceId(self.starts.iter().flatten().filter(|&&start| usize::from(start) <= layer).count())
    }
}

impl Placement {
    /// Without what would move nothing of this graph.
    pub fn for_graph(self, graph: &Graph) -> Self {
        Self {
            main_layers: self.main_layers.filter(|&layers| layers < graph.layer_ends().len().max(1)),
            host_experts: self.host_experts
                && graph.tensors.iter().any(|tensor| tensor.stacked && tensor.blocks.is_none()),
            ..self
        }
    }

    /// Whether the host takes anything from the cards.
    pub fn uses_host(self) -> bool {
        self.main_layers.is_some() || self.host_experts || self.host_tables
    }

    /// The layers that are on cards.
    pub fn card_layers(self, graph: &Graph) -> Range<usize> {
        let layers = graph.layer_ends().len();
        layers.saturating_sub(self.main_layers.unwrap_or(layers))..layers
    }

    /// The layer that a node goes with. What comes before the layers goes with the first, and what comes after with the last.
    pub fn layer_for(graph: &Graph, id: NodeId) -> usize {
        let ends = graph.layer_ends();
        let is_before_layers = ends.first().is_some_and(|&first| id < first);
        match graph.layer_of(id) {
            Some(layer) if !graph.is_drafters(id) => layer,
            _ if is_before_layers => 0,
            _ => ends.len().saturating_sub(1),
        }
    }

    /// The device of each node, in a list of `count` that has the cards and then the host.
    pub fn devices(self, graph: &Graph, count: usize) -> Vec<DeviceId> {
        let host = DeviceId(count - 1);
        let first_on_cards = self.card_layers(graph).start;
        let mut caches = vec![None; graph.caches.len()];
        let mut devices = Vec::new();
        for id in graph.ids() {
            let layer = Self::layer_for(graph, id);
            let is_moved = layer < first_on_cards || self.main_layers == Some(0);
            let by_layer = if is_moved { host } else { self.cards.of_layer(layer) };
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

    /// In words, for cards that are `called` so.
    pub fn describe(self, graph: &Graph, called: &[String]) -> String {
        let layers = match called {
            [only] => {
                format!("{} layers on {only}", self.main_layers.map_or("all".into(), |layers| layers.to_string()))
            }
            _ => {
                let share = |(card, called): (usize, &String)| {
                    let count = self.card_layers(graph).filter(|&layer| self.cards.of_layer(layer).0 == card).count();
                    format!("{count} layer{} on {called}", if count == 1 { "" } else { "s" })
                };
                Vec::from_iter(called.iter().enumerate().map(share)).join(", ")
            }
        };
        let experts = if self.host_experts { ", experts on the host" } else { "" };
        let tables = if self.host_tables { ", tables on the host" } else { "" };
        format!("{layers}{experts}{tables}")
    }
}
