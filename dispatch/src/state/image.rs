//! A sequence as data that can outlive its engine: which pages and states make it up, and how it is put together again.

use std::ops::Range;

use hipc_ir::graph::Drafts;
use hipc_ir::limits::TENTATIVE;

use super::{MOST_LAG, NEVER_BEHIND, State};

/// How far each part of a model has come in a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Marks {
    pub length: usize,
    /// The positions that every cache has. It is less than the length where a drafter is behind.
    pub written: usize,
    pub target_taken_in: usize,
    pub drafter_taken_in: usize,
}

impl Marks {
    /// Of a sequence in which nothing is behind.
    pub fn at(length: usize) -> Self {
        Self { length, written: length, target_taken_in: length, drafter_taken_in: length }
    }

    /// Of the sequence's first `length` tokens.
    pub fn cut(self, length: usize) -> Self {
        Self {
            length: self.length.min(length),
            written: self.written.min(length),
            target_taken_in: self.target_taken_in.min(length),
            drafter_taken_in: self.drafter_taken_in.min(length),
        }
    }
}

/// Memory that a device has in equal parts: the pages of a pool, or each sequence's states.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bank {
    Pool(usize),
    States,
}

/// One part of a bank, on the devices.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub bank: Bank,
    pub index: usize,
}

/// One part of a sequence, wherever it lies.
#[derive(Clone, Copy)]
pub(crate) struct Part {
    pub bank: Bank,
    /// Which run of positions a page holds.
    nth: usize,
}

/// Which parts of a sequence an extent has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    /// Whole pages of the pools that keep every position. They are the same in every sequence that has these tokens.
    Block,
    /// The last pages of those pools, with the windows and the states: all else that a sequence needs to go on.
    Point,
}

/// A sequence's positions from `start` to the length of its marks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub kind: Kind,
    /// It is a multiple of [`State::block_tokens`].
    pub start: usize,
    pub marks: Marks,
}

impl State {
    /// Whether a pool keeps every position, as one does whose window no sequence can fill.
    fn keeps_all(&self, pool: usize) -> bool {
        self.pools[pool].window.is_none_or(|window| window >= self.shape.context)
    }

    /// For each pool, whether blocks have its pages.
    pub fn pools_in_blocks(&self) -> Vec<bool> {
        (0..self.pools.len()).map(|pool| self.keeps_all(pool)).collect()
    }

    /// Whether a sequence can go on from blocks alone.
    pub fn blocks_suffice(&self) -> bool {
        !self.shape.has_states && (0..self.pools.len()).all(|pool| self.keeps_all(pool))
    }

    /// The positions of a block: the fewest, from `least` up, that end on a page in each of its pools.
    pub fn block_tokens(&self, least: usize) -> usize {
        let mut whole = self.shape.page;
        for pool in &self.pools {
            let step = whole;
            // No sequence fills a block that is longer than the context, so its length is then of no account.
            while !whole.is_multiple_of(pool.span) && whole <= self.shape.context {
                whole += step;
            }
        }
        least.next_multiple_of(whole)
    }

    /// Of a sequence's committed tokens.
    pub fn marks(&self, sequence: usize) -> Marks {
        let open = self.get(sequence);
        let marks = Marks {
            length: open.committed,
            written: open.shown,
            target_taken_in: open.target_taken_in,
            drafter_taken_in: open.drafter_taken_in,
        };
        marks.cut(open.committed)
    }

    /// Whether a sequence of this model could have these marks. The mailbox and the logs have room for no others.
    pub fn allows(&self, marks: Marks) -> bool {
        let is_near = |mark: usize, end: usize, most: usize| end.checked_sub(mark).is_some_and(|lag| lag <= most);
        let drafter_lags = self.shape.drafts == Some(Drafts::Model);
        let most_unwritten = if drafter_lags { MOST_LAG + TENTATIVE } else { 0 };
        let target_fits = is_near(marks.target_taken_in, marks.length, TENTATIVE);
        let drafter_fits = !drafter_lags || is_near(marks.drafter_taken_in, marks.written, TENTATIVE);
        let logs_fit = !self.shape.has_states || (target_fits && drafter_fits);
        logs_fit && is_near(marks.written, marks.length, most_unwritten)
    }

    /// The runs of positions for which a sequence with these marks has pages of a pool.
    fn runs(&self, pool: usize, marks: Marks) -> Range<usize> {
        self.pools[pool].first_run(marks.written)..marks.length.div_ceil(self.pools[pool].span)
    }

    /// An extent's parts, always in the same order.
    pub fn parts(&self, extent: Extent) -> Vec<Part> {
        let mut parts = Vec::new();
        for pool in 0..self.pools.len() {
            let all = self.runs(pool, extent.marks);
            let runs = match extent.kind {
                _ if self.keeps_all(pool) => extent.start / self.pools[pool].span..all.end,
                Kind::Point => all,
                Kind::Block => continue,
            };
            parts.extend(runs.map(|nth| Part { bank: Bank::Pool(pool), nth }));
        }
        if extent.kind == Kind::Point {
            parts.push(Part { bank: Bank::States, nth: 0 });
        }
        parts
    }

    /// Where a sequence has a part, if it reaches that far.
    pub fn slot(&self, sequence: usize, Part { bank, nth }: Part) -> Option<Slot> {
        let Bank::Pool(pool) = bank else { return Some(Slot { bank, index: sequence }) };
        let held = &self.get(sequence).held[pool];
        let page = held.pages.get(nth.checked_sub(held.oldest)?)?;
        Some(Slot { bank, index: *page as usize })
    }

    /// Whether an extent, with the blocks before it, has all that a sequence had at a length within it.
    pub fn can_resume(&self, extent: Extent, length: usize) -> bool {
        if extent.kind == Kind::Block {
            return self.blocks_suffice();
        }
        // A state cannot go back, and a window can only as far as it still has its pages.
        let has_pages = |pool| self.runs(pool, extent.marks).start == self.runs(pool, extent.marks.cut(length)).start;
        length == extent.marks.length || (!self.shape.has_states && (0..self.pools.len()).all(has_pages))
    }

    /// Gives back all of a sequence's pages but those of the blocks before `start`, which it has. It must then be
    /// refilled or closed.
    pub fn strip(&mut self, sequence: usize, start: usize) {
        self.with(sequence, |state, open| {
            for (pool, held) in open.held.iter_mut().enumerate() {
                let kept = if state.keeps_all(pool) { start / state.pools[pool].span } else { 0 };
                state.pools[pool].give_back(held.pages.drain(kept..).rev());
            }
        });
    }

    /// Gives a stripped sequence its tokens, its marks and the pages that it lacks, which the caller must fill. If a pool
    /// has too few, it says so and changes nothing.
    pub fn refill(&mut self, sequence: usize, tokens: &[u32], marks: Marks) -> bool {
        let held = &self.get(sequence).held;
        let lacking = |pool: usize| self.runs(pool, marks).len() - held[pool].pages.len();
        if (0..self.pools.len()).any(|pool| lacking(pool) > self.pools[pool].free()) {
            return false;
        }
        self.with(sequence, |state, open| {
            open.tokens = tokens[..marks.length].to_vec();
            open.committed = marks.length;
            open.target_taken_in = marks.target_taken_in;
            open.drafter_taken_in = marks.drafter_taken_in;
            if open.shown != NEVER_BEHIND {
                open.shown = marks.written;
            }
            for (pool, held) in open.held.iter_mut().enumerate() {
                let runs = state.runs(pool, marks);
                held.oldest = runs.start;
                // These pages do not count as fresh, since a device may clear those.
                for nth in held.end()..runs.end {
                    let page = state.pools[pool].take();
                    held.pages.push_back(page);
                    state.map_page(sequence, nth, pool, page);
                }
            }
        });
        true
    }
}
