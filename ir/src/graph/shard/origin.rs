//! Leads from the ranks' values back to the model's, for the tools that compare those.

use super::cut::Cut;
use crate::id::NodeId;

/// The node of the model that a node of the ranks' graph stands for.
#[derive(Clone, Debug)]
pub struct Origin {
    pub node: NodeId,
    /// The elements that it has. A cache write has its keys, and then its values.
    pub(super) len: usize,
    pub(super) spread: Spread,
}

/// How the ranks have a value between them.
#[derive(Clone, Debug)]
pub(super) enum Spread {
    /// Each has all of it.
    Repeated,
    /// It is the sum of theirs.
    Terms,
    /// Each has these elements, and some rank has each.
    Elements(Cut),
    /// The same, but where several have an element, all but one have 0 in its place.
    Counted(Cut),
}

impl Origin {
    /// One row of the model's value, from that row on each rank.
    pub fn assemble(&self, of_ranks: &[&[f32]]) -> Vec<f32> {
        let mut whole = vec![0.0; self.len];
        for (rank, own) in of_ranks.iter().enumerate() {
            match &self.spread {
                // A rank whose copy has gone astray must show, so any that differs wins.
                Spread::Repeated if rank == 0 || *own != of_ranks[0] => whole.copy_from_slice(own),
                Spread::Repeated => {}
                Spread::Terms => whole.iter_mut().zip(*own).for_each(|(sum, term)| *sum += term),
                Spread::Elements(cut) => cut.0[rank].indices().zip(*own).for_each(|(at, &value)| whole[at] = value),
                Spread::Counted(cut) => cut.0[rank].indices().zip(*own).for_each(|(at, value)| whole[at] += value),
            }
        }
        whole
    }
}
