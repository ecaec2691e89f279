//! Deals consecutive layers out to cards, so that each is about as full as the others.

use std::collections::HashSet;

use hipc_ir::DeviceId;
use hipc_ir::graph::Op;
use hipc_ir::lower::{Cards, Placement};

use super::Fit;
use crate::{Compiler, NumberedCard, Result};

/// A card, and the bytes that a model may take of it.
#[derive(Clone, Copy)]
pub(super) struct Offer {
    pub card: NumberedCard,
    pub bytes: u64,
}

/// The layers of a model on the cards that get any.
pub(super) struct Deal {
    pub compiler: Compiler,
    /// Each of those cards' places among the offers.
    pub taken: Vec<usize>,
}

/// The first layer that each card gets, if it gets any. Nothing if they cannot all be placed with each card filled to at most
/// this part of its room.
fn fill(layers: &[u64], rooms: &[u64], part: f64) -> Option<Vec<Option<usize>>> {
    let mut next = 0;
    let mut starts = Vec::new();
    for &room in rooms {
        let first = next;
        let mut held = 0;
        while next < layers.len() && (held + layers[next]) as f64 <= part * room as f64 {
            held += layers[next];
            next += 1;
        }
        starts.push((next > first).then_some(first));
    }
    (next == layers.len()).then_some(starts)
}

/// The same for the least part that will do, which may be more than all.
fn least_fill(layers: &[u64], rooms: &[u64]) -> Option<Vec<Option<usize>>> {
    let largest = *rooms.iter().max()?;
    let mut too_little = 0.0;
    let mut enough = 2.0 * layers.iter().sum::<u64>() as f64 / largest.max(1) as f64;
    for _ in 0..f64::MANTISSA_DIGITS {
        let middle = (too_little + enough) / 2.0;
        match fill(layers, rooms, middle) {
            Some(_) => enough = middle,
            None => too_little = middle,
        }
    }
    fill(layers, rooms, enough)
}

impl Fit {
    /// What each layer takes of the one card. The first has the tables too, and the last the head.
    fn layer_bytes(&self) -> Vec<u64> {
        let graph = &self.compiler.graph;
        let share = &self.shares[DeviceId::MAIN.0];
        let devices = self.compiler.options.placement.devices(graph, self.shares.len());
        let mut layers = vec![0; graph.layer_ends().len()];
        let mut counted = HashSet::new();
        for id in graph.ids().filter(|id| devices[id.0] == DeviceId::MAIN) {
            let layer = Placement::layer_for(graph, id);
            let of_state = |state| share.states.get(state).map(|state| 4 * state.floats * self.sequences);
            let bytes = match &graph[id].op {
                Op::Linear(matrix) | Op::Lookup(matrix) if counted.insert((layer, *matrix)) => {
                    share.packed.get(matrix).map(|layout| layout.bytes())
                }
                Op::CacheWrite(cache) => {
                    share.caches.get(cache).map(|shape| shape.page_bytes() * self.pool_pages[shape.pool])
                }
                Op::Conv(node) => of_state(&node.ring.state),
                Op::Recurrence(node) => of_state(&node.state),
                _ => None,
            };
            if let Some(sum) = layers.get_mut(layer) {
                *sum += bytes.unwrap_or(0) as u64;
            }
        }
        layers
    }

    /// This fit has one card, whose layers are dealt out. If the offers have no room at all, the first gets them.
    pub(super) fn deal(&self, offers: &[Offer]) -> Deal {
        let placement = self.compiler.options.placement;
        let on_cards = placement.card_layers(&self.compiler.graph);
        let rooms = Vec::from_iter(offers.iter().map(|offer| offer.bytes.saturating_sub(self.scratch)));
        let starts = least_fill(&self.layer_bytes()[on_cards.clone()], &rooms).unwrap_or_default();

        let mut taken = Vec::from_iter((0..starts.len()).filter(|&offer| starts[offer].is_some()));
        if taken.is_empty() {
            taken.push(0);
        }
        let cards = Cards::starting_at(starts.iter().flatten().skip(1).map(|start| on_cards.start + start));
        let numbered = Vec::from_iter(taken.iter().map(|&offer| offers[offer].card));
        Deal { compiler: self.compiler.placed(Placement { cards, ..placement }, &numbered), taken }
    }
}

impl Compiler {
    /// The same model on cards of its target that all have as much memory, with room for one sequence of this context.
    pub fn on_equal_cards(&self, numbers: &[usize], context: usize) -> Result<Compiler> {
        let offer = |&number: &usize| Offer { card: NumberedCard { number, target: self.target }, bytes: 1 << 50 };
        Ok(self.fit_for_one_sequence(context)?.deal(&Vec::from_iter(numbers.iter().map(offer))).compiler)
    }
}
