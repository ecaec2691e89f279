//! The host's copy of the row table, and which of its words a device has not seen.
//!
//! In order, it has the header and rows of one forward, their fetched floats and a row of zeros, the batch's mailbox of tokens, the rows of
//! staged forwards, and a region for each sequence.

use std::ops::Range;

use hipc_ir::limits::TENTATIVE;
use hipc_ir::table::Table;

use super::{MOST_LAG, Shape};
use crate::Sampling;

/// Rows that the forwards of one chain may have in all.
const STAGED_ROWS: usize = 1024;
/// Changed words that are closer than this go to a device in one copy.
const GAP: usize = 1024;

/// The words of the row table, and the ranges of them that have changed since the last flush.
pub(crate) struct Words {
    all: Vec<u32>,
    changed: Vec<Range<usize>>,
    shape: Shape,
    pools: usize,
}

/// Where the parts of a sequence's region start. The counts end where the banned tokens start.
pub(super) struct Region {
    pub seen: usize,
    pub counts: usize,
    pub banned: usize,
    pub biases: usize,
    pub pages: usize,
}

/// The words of one sequence's region: two sets of tokens, a count for each token, its biases and its page table.
pub(crate) fn region_words(vocabulary: usize, page_words: usize) -> usize {
    2 * vocabulary.div_ceil(32) + vocabulary.div_ceil(2) + bias_words(vocabulary) + page_words
}

/// A count, and then a token and a float for each bias.
fn bias_words(vocabulary: usize) -> usize {
    1 + 2 * vocabulary.min(Sampling::MOST_BIASES)
}

impl Words {
    pub(super) fn new(shape: Shape, pools: usize) -> Self {
        let mut words = Self { all: Vec::new(), changed: Vec::new(), shape, pools };
        words.all = vec![0; words.region(shape.sequences).seen];
        words
    }

    pub fn table(&self) -> Table<'_> {
        Table(&self.all)
    }

    /// Where a row's fetched floats start. They follow room for a power of two of rows, since a chain copies all the rows
    /// of a tape's key to the front, however few the forward has.
    pub(super) fn fetched(&self, row: usize) -> usize {
        Table::row_offset(self.shape.batch_rows.next_power_of_two()) + row * self.shape.fetched
    }

    /// Where the floats of every row are that has been given none. They stay zero, so the host has nothing to do for it.
    pub(super) fn zeros(&self) -> usize {
        self.fetched(self.shape.batch_rows)
    }

    /// Where the mailbox starts.
    pub(super) fn mailbox(&self) -> usize {
        self.zeros() + self.shape.fetched
    }

    /// The mailbox has two words of its own, a token and a sample for each row, and what each sequence needs of its
    /// earlier tokens.
    fn mailbox_words(&self) -> usize {
        2 + 2 * self.shape.batch_rows + self.shape.sequences * (MOST_LAG + 4 * TENTATIVE)
    }

    /// Where the rows of a chain's forwards wait for their turn at the front.
    pub fn staging(&self) -> Range<usize> {
        let start = self.mailbox() + self.mailbox_words();
        start..start + Table::row_offset(STAGED_ROWS)
    }

    pub(super) fn region(&self, sequence: usize) -> Region {
        let Shape { vocabulary, context, page, .. } = self.shape;
        let set_words = vocabulary.div_ceil(32);
        let count_words = vocabulary.div_ceil(2);
        let page_words = context.div_ceil(page) * self.pools;
        let seen = self.staging().end + sequence * region_words(vocabulary, page_words);
        let counts = seen + set_words;
        let banned = counts + count_words;
        let biases = banned + set_words;
        let pages = biases + bias_words(vocabulary);
        Region { seen, counts, banned, biases, pages }
    }

    /// Lends words to be written, and notes that a device must be sent them.
    pub(super) fn change(&mut self, words: Range<usize>) -> &mut [u32] {
        if !words.is_empty() {
            self.changed.push(words.clone());
        }
        &mut self.all[words]
    }

    /// As [`Self::change`], for one word.
    pub(super) fn word(&mut self, at: usize) -> &mut u32 {
        &mut self.change(at..at + 1)[0]
    }

    /// For words that a device has written itself.
    pub fn receive(&mut self, words: Range<usize>) -> &mut [u32] {
        &mut self.all[words]
    }

    /// Shows the words that have changed since the last call.
    pub fn flush<T>(&mut self, show: impl FnOnce(Table, &[Range<usize>]) -> T) -> T {
        self.changed.sort_unstable_by_key(|range| range.start);
        self.changed.dedup_by(|next, merged| {
            let near = next.start <= merged.end + GAP;
            if near {
                merged.end = merged.end.max(next.end);
            }
            near
        });
        let shown = show(Table(&self.all), &self.changed);
        self.changed.clear();
        shown
    }
}
