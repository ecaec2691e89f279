//! Which tapes a scheduler can come to need, so that a GPU has them all before its first batch.

use hipc_ir::encoder::Pooling;
use hipc_ir::graph::Drafts;
use hipc_ir::limits::TENTATIVE;
use hipc_ir::tape::Key;

use crate::generate::LOGIT_ROWS;
use crate::state::{MOST_LAG, most_wanted};

/// What a scheduler will be asked for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Workload {
    /// Requests that run at once.
    pub running: usize,
    /// The most drafts in a round.
    pub drafts: usize,
    /// The prompt's length, if there is to be only one request.
    pub only_prompt: Option<usize>,
    /// Whether the logits of every position of a text may be asked for.
    pub scores_texts: bool,
}

/// Every key of up to `rows` that all want logits.
fn all_wanted(rows: usize) -> impl Iterator<Item = Key> {
    Key::buckets(rows).map(|rows| Key::serving(rows, rows, false))
}

/// The keys of an encoder's tapes, whatever it is asked for.
pub(crate) fn encoder_keys(batch_rows: usize, pooling: Pooling) -> Vec<Key> {
    let buckets = Key::buckets(batch_rows).filter(|&rows| rows >= pooling.unit());
    buckets.map(|rows| Key::serving(rows, 1, false).pooled(Some(pooling))).collect()
}

impl Workload {
    /// The keys of the tapes that it can need. Those with the fewest rows come first.
    pub fn keys(&self, batch_rows: usize, drafter: Option<Drafts>) -> Vec<Key> {
        let mut keys = self.target_keys(batch_rows);
        if let Some(drafter) = drafter {
            for key in self.drafter_keys(batch_rows, drafter) {
                keys.push(Key { draft: true, ..key });
            }
        }
        keys.sort_by_key(|key| (key.rows, key.logit_rows, key.draft));
        keys.dedup();
        keys
    }

    /// The most rows that want logits in a batch, if each request has up to `each`.
    fn decoding_rows(&self, each: usize, batch_rows: usize) -> usize {
        most_wanted(self.running, each).min(batch_rows)
    }

    fn target_keys(&self, batch_rows: usize) -> Vec<Key> {
        let decoding = self.decoding_rows(1 + self.drafts, batch_rows);
        let mut keys = Vec::from_iter(all_wanted(decoding));
        match self.only_prompt {
            Some(length) => {
                // The prompt goes in full batches, and then one for the rest.
                let chunks = [length.min(batch_rows), length % batch_rows];
                keys.extend(chunks.map(|rows| Key::serving(rows, 1, false)));
            }
            None if self.running == 1 => keys.extend(Key::up_to(batch_rows, 1)),
            None => keys.extend(Key::up_to(batch_rows, decoding)),
        }
        if self.scores_texts {
            keys.extend(all_wanted(batch_rows.min(LOGIT_ROWS)));
        }
        keys
    }

    fn drafter_keys(&self, batch_rows: usize, drafter: Drafts) -> Vec<Key> {
        match drafter {
            Drafts::Chain { .. } => all_wanted(self.decoding_rows(1, batch_rows)).collect(),
            Drafts::Block { size, .. } => all_wanted(self.decoding_rows(size, batch_rows)).collect(),
            // It catches up in forwards that want no logits, and its first draft takes one more token along.
            Drafts::Model => {
                let behind = self.only_prompt.map_or(batch_rows, |length| length + MOST_LAG + TENTATIVE);
                let catching_up = Key::up_to(behind.min(batch_rows), 1);
                let drafting = Key::up_to((2 * self.running).min(batch_rows), self.running);
                [catching_up, drafting].concat()
            }
        }
    }
}
