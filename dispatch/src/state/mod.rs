//! What the host knows of each sequence, and the row table through which a device learns it.
//!
//! Every kind of state is addressed by position, so dropping tentative rows is only a change of length here.

mod batch;
mod pool;
mod words;

use std::collections::{HashSet, VecDeque};

pub(crate) use batch::{Batch, Keep, Order};
use hipc_ir::drafter::Drafts;
use pool::Pool;
use words::Words;

use crate::Sampling;

/// Tokens that a drafter with a model of its own may fall behind while it is not asked for drafts.
pub(crate) const MOST_LAG: usize = 64;
/// Drafts never bring a step to more rows with logits than this. Rows are no longer cheap by then, and logits are large.
pub(crate) const MOST_VERIFIED: usize = 128;

/// The most rows that want logits in a step, if each sequence has one and may have up to `each`.
pub(crate) fn most_wanted(sequences: usize, each: usize) -> usize {
    (sequences * each).min(MOST_VERIFIED).max(sequences)
}

#[derive(Clone)]
struct Open {
    /// With the tentative ones, which follow the first `committed`.
    tokens: Vec<u32>,
    committed: usize,
    /// The tokens that a drafter with a model of its own has run. It is `usize::MAX` where there is none.
    shown: usize,
    /// The positions that a delta rule's matrices have taken in: the target's, and the drafter's.
    folded: [usize; 2],
    sampling: Sampling,
    /// Where the reply starts.
    reply: usize,
    /// For each pool, which run of positions its oldest page holds, and its pages.
    pages: Vec<(usize, VecDeque<u32>)>,
}

/// What a device must copy for a new sequence to go on from another.
pub(crate) struct Fork {
    pub from: usize,
    pub to: usize,
    /// (pool, from, to) for each page that may yet be written.
    pub pages: Vec<(usize, usize, usize)>,
}

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub batch_rows: usize,
    pub context: usize,
    pub sequences: usize,
    pub vocabulary: usize,
    pub page: usize,
    /// Floats for each row.
    pub fetched: usize,
    /// Whether anything but caches is kept.
    pub has_states: bool,
    pub drafts: Option<Drafts>,
    pub drafter_reads_target: bool,
}

/// Pages of one pool, or of all.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pages {
    pub all: usize,
    pub free: usize,
    /// By the sequences that were asked about.
    pub held: usize,
}

pub(crate) struct State {
    pub words: Words,
    /// (pool, page) for each page that a device has yet to hear of.
    pub fresh: Vec<(usize, usize)>,
    pub shape: Shape,
    pools: Vec<Pool>,
    sequences: Vec<Option<Open>>,
}

impl State {
    /// `pools` has each pool's window and pages.
    pub fn new(shape: Shape, pools: impl Iterator<Item = (Option<usize>, usize)>) -> Self {
        let pools = Vec::from_iter(pools.map(|(window, pages)| Pool::new(window, pages)));
        let words = Words::new(shape, pools.len());
        let sequences = vec![None; shape.sequences];
        Self { words, fresh: Vec::new(), shape, pools, sequences }
    }

    fn get(&self, sequence: usize) -> &Open {
        self.sequences[sequence].as_ref().expect("the engine has checked that it is open")
    }

    /// Lends a sequence to `change`, which may then use the rest of the state too.
    fn with<T>(&mut self, sequence: usize, change: impl FnOnce(&mut Self, &mut Open) -> T) -> T {
        let mut open = self.sequences[sequence].take().expect("the engine has checked that it is open");
        let result = change(self, &mut open);
        self.sequences[sequence] = Some(open);
        result
    }

    fn map_page(&mut self, sequence: usize, nth: usize, pool: usize, page: u32) {
        *self.words.word(self.words.region(sequence).pages + nth * self.pools.len() + pool) = page;
    }

    /// With its tentative ones.
    pub fn tokens(&self, sequence: usize) -> Option<&[u32]> {
        Some(&self.sequences.get(sequence)?.as_ref()?.tokens)
    }

    pub fn tentative(&self, sequence: usize) -> &[u32] {
        &self.get(sequence).tokens[self.get(sequence).committed..]
    }

    pub fn open(&mut self) -> Option<usize> {
        let sequence = self.sequences.iter().position(Option::is_none)?;
        let pages = vec![Default::default(); self.pools.len()];
        let shown = if self.shape.drafts == Some(Drafts::Model) { 0 } else { usize::MAX };
        let sampling = Sampling::GREEDY;
        self.sequences[sequence] =
            Some(Open { tokens: Vec::new(), committed: 0, shown, folded: [0; 2], sampling, reply: 0, pages });
        Some(sequence)
    }

    pub fn close(&mut self, sequence: usize) {
        let held = self.sequences.get_mut(sequence).and_then(Option::take).map(|open| open.pages).unwrap_or_default();
        self.pools.iter_mut().zip(held).for_each(|(pool, (_, pages))| pool.give_back(pages.into_iter().rev()));
    }

    /// The settings of a sequence, and where its reply starts.
    pub fn sampling(&self, sequence: usize) -> (Sampling, usize) {
        (self.get(sequence).sampling.clone(), self.get(sequence).reply)
    }

    pub fn set_sampling(&mut self, sequence: usize, sampling: Sampling, reply: usize) {
        self.with(sequence, |state, open| {
            (open.sampling, open.reply) = (sampling, reply);
            if open.sampling.has_penalty() {
                let region = state.words.region(sequence);
                state.words.change(region.seen..region.banned).fill(0);
                state.penalize(sequence, open, 0..open.committed);
            }
        });
        self.allow(sequence, None);
    }

    /// Bans the tokens that the settings ban, and those that are not in `allowed`.
    pub fn allow(&mut self, sequence: usize, allowed: Option<&[u32]>) {
        self.with(sequence, |state, open| {
            let region = state.words.region(sequence);
            let vocabulary = state.shape.vocabulary;
            let banned = state.words.change(region.banned..region.pages);
            for (at, word) in banned.iter_mut().enumerate() {
                let exists = u32::MAX >> (32 * (at + 1)).saturating_sub(vocabulary);
                *word = allowed.map_or(0, |allowed| !allowed.get(at).copied().unwrap_or(0) & exists);
            }
            for &token in open.sampling.banned.iter().filter(|&&token| (token as usize) < vocabulary) {
                banned[token as usize / 32] |= 1 << (token % 32);
            }
        });
    }

    fn penalize(&mut self, sequence: usize, open: &Open, positions: std::ops::Range<usize>) {
        let region = self.words.region(sequence);
        let vocabulary = self.shape.vocabulary;
        for (position, token) in positions.map(|at| (at, open.tokens[at] as usize)).filter(|found| found.1 < vocabulary)
        {
            *self.words.word(region.seen + token / 32) |= 1 << (token % 32);
            if position >= open.reply {
                let word = self.words.word(region.counts + token / 2);
                let shift = token % 2 * 16;
                // A count stops at its largest.
                *word += u32::from(*word >> shift & 0xffff < 0xffff) << shift;
            }
        }
    }

    /// The first run of positions that a sequence of this length needs of a pool.
    fn first_page(&self, pool: usize, open: &Open, length: usize) -> usize {
        // The next row sees `window - 1` earlier keys. One more is kept, for a drafter that looks from one row back.
        self.pools[pool].window.map_or(0, |window| length.min(open.shown).saturating_sub(window) / self.shape.page)
    }

    /// Whether a sequence still has all that it had at any length.
    pub fn forgets_nothing(&self) -> bool {
        !self.shape.has_states && self.pools.iter().all(|pool| pool.window.is_none())
    }

    /// Whether a sequence still has all that it had at this length.
    pub fn remembers(&self, sequence: usize, length: usize) -> bool {
        let open = self.get(sequence);
        let covered = open.pages.iter().enumerate().all(|(pool, pages)| pages.0 <= self.first_page(pool, open, length));
        length == open.committed || (length < open.committed && !self.shape.has_states && covered)
    }

    /// Starts a sequence from a length that another remembers. Gives nothing if it has no place or no page.
    pub fn fork(&mut self, from: usize, length: usize) -> Option<Fork> {
        let to = self.sequences.iter().position(Option::is_none)?;
        let mut open = self.get(from).clone();
        let page = self.shape.page;
        open.cut(length);
        // A page is shared only if nothing will write to it again, and a drafter may be behind.
        let finished = length.min(open.shown) / page;
        if self.pools.iter().any(|pool| pool.free() < length.div_ceil(page) - finished) {
            return None;
        }
        let mut copied = Vec::new();
        for (pool, (oldest, pages)) in open.pages.iter_mut().enumerate() {
            pages.truncate(length.div_ceil(page) - *oldest);
            for (nth, own) in (*oldest..).zip(pages) {
                if nth < finished {
                    self.pools[pool].share(*own);
                } else {
                    let shared = std::mem::replace(own, self.pools[pool].take());
                    copied.push((pool, shared as usize, *own as usize));
                }
                self.map_page(to, nth, pool, *own);
            }
        }
        self.sequences[to] = Some(open);
        Some(Fork { from, to, pages: copied })
    }

    /// Keeps the first `rows` of the tentative ones.
    fn keep(&mut self, sequence: usize, rows: usize) {
        self.with(sequence, |state, open| {
            let kept = open.committed..open.committed + rows;
            open.cut(kept.end);
            if open.sampling.has_penalty() {
                state.penalize(sequence, open, kept);
            }
        });
    }

    /// As [`Self::keep`], and gives back the pages that are left behind or not reached.
    pub fn commit(&mut self, sequence: usize, rows: usize) {
        self.keep(sequence, rows);
        self.with(sequence, |state, open| {
            for pool in 0..state.pools.len() {
                let first = state.first_page(pool, open, open.committed);
                let end = open.committed.div_ceil(state.shape.page);
                let (oldest, pages) = &mut open.pages[pool];
                state.pools[pool].give_back(pages.drain(end - *oldest..).rev());
                state.pools[pool].give_back(pages.drain(..first - *oldest));
                *oldest = first;
            }
        });
    }

    /// Whether each sequence can have pages up to a position.
    fn has_room(&self, reaches: impl Iterator<Item = (usize, usize)> + Clone) -> bool {
        self.pools.iter().enumerate().all(|(at, pool)| {
            let needed = reaches.clone().map(|(sequence, reach)| {
                let (oldest, pages) = &self.get(sequence).pages[at];
                reach.div_ceil(self.shape.page).saturating_sub(oldest + pages.len())
            });
            needed.sum::<usize>() <= pool.free()
        })
    }

    fn take_pages(&mut self, sequence: usize, reach: usize) {
        self.with(sequence, |state, open| {
            for (at, (oldest, pages)) in open.pages.iter_mut().enumerate() {
                for nth in *oldest + pages.len()..reach.div_ceil(state.shape.page) {
                    let page = state.pools[at].take();
                    pages.push_back(page);
                    state.fresh.push((at, page as usize));
                    state.map_page(sequence, nth, at, page);
                }
            }
        });
    }

    /// For each pool, its window and the state of its pages.
    pub fn pages(&self, holders: &[usize]) -> impl Iterator<Item = (Option<usize>, Pages)> {
        self.pools.iter().enumerate().map(move |(at, pool)| {
            let held =
                HashSet::<&u32>::from_iter(holders.iter().flat_map(|&holder| &self.get(holder).pages[at].1)).len();
            (pool.window, Pages { all: pool.pages(), free: pool.free(), held })
        })
    }
}

impl Open {
    fn cut(&mut self, length: usize) {
        self.tokens.truncate(length);
        self.committed = length;
        self.shown = if self.shown == usize::MAX { usize::MAX } else { self.shown.min(length) };
    }
}
