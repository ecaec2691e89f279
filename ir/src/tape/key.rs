//! The keys of a family of tapes. Row counts go in buckets, so that a few tapes serve every forward.

use serde::Serialize;

use crate::encoder::Pooling;
use crate::primitive::kernel::Domain;

/// Which tape of a program's family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Key {
    /// The most rows that a forward may have.
    pub rows: usize,
    /// The most of them that may want logits.
    pub logit_rows: usize,
    /// Whether the residual after each layer is kept.
    pub hidden: bool,
    /// Whether it is the drafter's forward.
    pub draft: bool,
}

impl Key {
    /// The bucket that serves a forward.
    pub fn serving(rows: usize, wanted: usize, hidden: bool) -> Key {
        let rows = rows.next_power_of_two();
        let logit_rows = [1, 16, 128].into_iter().find(|&bucket| wanted <= bucket).unwrap_or(rows).min(rows);
        Key { rows, logit_rows, hidden, draft: false }
    }

    /// The key that serves an encoder, if there is a pooling. Its wanted rows follow from its rows.
    pub fn pooled(self, pooling: Option<Pooling>) -> Key {
        Key { logit_rows: pooling.map_or(self.logit_rows, |pooling| pooling.room(self.rows)), ..self }
    }

    /// The rows of each bucket, up to the one that serves `most_rows`.
    pub fn buckets(most_rows: usize) -> impl Iterator<Item = usize> {
        (0..=most_rows.next_power_of_two().ilog2()).map(|power| 1 << power)
    }

    /// Every key without taps for forwards of up to `most_rows`.
    pub fn family(most_rows: usize) -> Vec<Key> {
        Key::up_to(most_rows, most_rows)
    }

    /// The keys of the family for forwards in which up to `most_wanted` rows want logits.
    pub fn up_to(most_rows: usize, most_wanted: usize) -> Vec<Key> {
        let keys_of = |rows| Key::buckets(most_wanted.min(rows)).map(move |wanted| Key::serving(rows, wanted, false));
        let mut keys = Vec::from_iter(Key::buckets(most_rows).flat_map(keys_of));
        keys.dedup();
        keys
    }

    pub fn rows_of(self, domain: Domain) -> usize {
        if domain == Domain::All { self.rows } else { self.logit_rows }
    }
}
