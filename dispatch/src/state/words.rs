//! The host's copy of the row table, and which of its words a device has not seen.
//!
//! In order, it has the header and rows of one pass, their fetched floats, the step's mailbox of tokens, the rows of
//! staged passes, and a region for each sequence.

use std::ops::Range;

use hipc_ir::limits::TENTATIVE;
use hipc_ir::table::Table;

use super::{MOST_LAG, Shape};

/// Rows that the passes of one chain may have in all.
const STAGED_ROWS: usize = 1024;
/// Changed words that are closer than this go to a device in one copy.
const GAP: usize = 1024;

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
    pub pages: usize,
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

    /// A chain copies all the rows of a tape's key to the front, however few the pass has.
    pub(super) fn fetched(&self, row: usize) -> usize {
        Table::row_offset(self.shape.batch_rows.next_power_of_two()) + row * self.shape.fetched
    }

    /// It has room for a token and a sample for each row, and for what each sequence needs of its earlier tokens.
    pub(super) fn mailbox(&self) -> usize {
        self.fetched(self.shape.batch_rows)
    }

    pub fn staging(&self) -> Range<usize> {
        let start = self.mailbox() + 2 + 2 * self.shape.batch_rows + self.shape.sequences * (MOST_LAG + 4 * TENTATIVE);
        start..start + Table::row_offset(STAGED_ROWS)
    }

    pub(super) fn region(&self, sequence: usize) -> Region {
        let Shape { vocabulary, context, page, .. } = self.shape;
        let set = vocabulary.div_ceil(32);
        let counts = vocabulary.div_ceil(2);
        let seen = self.staging().end + sequence * (2 * set + counts + context.div_ceil(page) * self.pools);
        Region { seen, counts: seen + set, banned: seen + set + counts, pages: seen + 2 * set + counts }
    }

    pub(super) fn change(&mut self, words: Range<usize>) -> &mut [u32] {
        self.changed.extend((!words.is_empty()).then(|| words.clone()));
        &mut self.all[words]
    }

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
            merged.end = if near { merged.end.max(next.end) } else { merged.end };
            near
        });
        let shown = show(Table(&self.all), &self.changed);
        self.changed.clear();
        shown
    }
}
