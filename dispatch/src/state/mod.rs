//! What the host knows of each sequence, and the row table through which a device learns it.
//!
//! Every kind of state is addressed by position, so dropping tentative rows is only a change of length here.

mod batch;
mod given;
mod image;
mod pool;
mod words;

use std::collections::{HashSet, VecDeque};

pub(crate) use batch::{Batch, Keep, Order};
use given::GivenRows;
pub(crate) use given::{MARK, PictureRows};
use hipc_ir::encoder::Pooling;
use hipc_ir::graph::{Drafts, Graph, Retention};
pub(crate) use image::{Bank, Extent, Kind, Marks, Slot};
use pool::Pool;
use words::Words;
pub(crate) use words::region_words;

use crate::Sampling;

/// Tokens that a drafter with a model of its own may fall behind while it is not asked for drafts.
pub(crate) const MOST_LAG: usize = 64;
/// Drafts never bring a batch to more rows with logits than this. Rows are no longer cheap by then, and logits are large.
pub(crate) const MOST_VERIFIED: usize = 128;
/// Stands for the tokens that a drafter has been shown, where there is none with a model of its own.
const NEVER_BEHIND: usize = usize::MAX;

/// The most rows that want logits in a batch, if each sequence has one and may have up to `each`.
pub(crate) fn most_wanted(sequences: usize, each: usize) -> usize {
    (sequences * each).min(MOST_VERIFIED).max(sequences)
}

/// An open sequence.
#[derive(Clone)]
struct Open {
    /// With the tentative ones, which follow the first `committed`.
    tokens: Vec<u32>,
    committed: usize,
    /// The tokens that a drafter with a model of its own has run. It is [`NEVER_BEHIND`] where there is none.
    shown: usize,
    /// The positions that the matrices of the target's delta rules have taken in.
    target_taken_in: usize,
    /// The same for the drafter's.
    drafter_taken_in: usize,
    sampling: Sampling,
    /// Where the reply starts.
    reply: usize,
    /// One for each pool.
    held: Vec<Held>,
    pictures: Vec<PictureRows>,
    given: Vec<GivenRows>,
}

/// The pages that a sequence has of one pool.
#[derive(Clone, Default)]
struct Held {
    /// Which run of positions the first page holds. It moves on as a window leaves pages behind.
    oldest: usize,
    pages: VecDeque<u32>,
}

impl Held {
    /// The first run of positions that has no page yet.
    fn end(&self) -> usize {
        self.oldest + self.pages.len()
    }
}

/// What a device must copy for a new sequence to go on from another.
#[derive(Clone)]
pub(crate) struct Fork {
    pub from: usize,
    pub to: usize,
    /// The pages that may yet be written.
    pub pages: Vec<PageCopy>,
}

/// A page to copy, within its pool.
#[derive(Clone, Copy)]
pub(crate) struct PageCopy {
    pub pool: usize,
    pub from: usize,
    pub to: usize,
}

/// A page that a sequence has just taken.
#[derive(Clone, Copy)]
pub(crate) struct FreshPage {
    pub pool: usize,
    pub page: usize,
}

/// How far a sequence needs pages.
#[derive(Clone, Copy)]
struct Reach {
    sequence: usize,
    positions: usize,
}

/// The sizes and the facts of a model from which its state is laid out.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub batch_rows: usize,
    pub context: usize,
    pub sequences: usize,
    pub vocabulary: usize,
    /// Positions in a page.
    pub page: usize,
    /// Floats that the host fetches for each row.
    pub fetched: usize,
    /// Whether those come from n-gram tables, for every row. Otherwise a row has them only if it has been given them.
    pub has_ngrams: bool,
    /// Present for an encoder.
    pub pooling: Option<Pooling>,
    /// The token that a device is given for a picture's row.
    pub picture_token: u32,
    /// Whether a picture's rows have positions on several axes.
    pub has_axes: bool,
    /// Whether anything but caches is kept.
    pub has_states: bool,
    pub drafts: Option<Drafts>,
    pub drafter_reads_target: bool,
}

/// How much a state has room for.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    pub batch_rows: usize,
    pub context: usize,
    pub sequences: usize,
    pub page: usize,
}

impl Shape {
    pub fn of(graph: &Graph, Sizes { batch_rows, context, sequences, page }: Sizes) -> Self {
        let tower = graph.sight.as_ref().map(|sight| &sight.tower);
        Self {
            batch_rows,
            context,
            sequences,
            vocabulary: graph.vocabulary(),
            page,
            fetched: graph.fetched(),
            has_ngrams: !graph.ngrams.is_empty(),
            pooling: graph.pooling(),
            picture_token: tower.map_or(0, |tower| tower.token),
            has_axes: tower.is_some_and(|tower| !tower.axes.is_empty()),
            has_states: !graph.states.is_empty(),
            drafts: graph.drafts(),
            drafter_reads_target: graph.drafter.as_ref().is_some_and(|drafter| drafter.reads_target),
        }
    }
}

/// How the pages of one pool are used.
#[derive(Clone, Copy)]
pub(crate) struct Pages {
    pub window: Option<usize>,
    /// The positions that one page is for.
    pub span: usize,
    pub all: usize,
    pub free: usize,
    /// By the sequences that were asked about.
    pub held: usize,
}

/// The open sequences of an engine, the pages of its KV cache, and the host's copy of its row table.
pub(crate) struct State {
    pub words: Words,
    /// The pages that a device has yet to hear of.
    pub fresh: Vec<FreshPage>,
    pub shape: Shape,
    pools: Vec<Pool>,
    sequences: Vec<Option<Open>>,
}

impl State {
    /// `pools` has what each pool keeps, and its pages.
    pub fn new(shape: Shape, pools: impl Iterator<Item = (Retention, usize)>) -> Self {
        let pools = Vec::from_iter(pools.map(|(kept, pages)| Pool::new(kept, shape.page, pages)));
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

    /// Writes into a sequence's page table which page of a pool has its `nth` run of positions.
    fn map_page(&mut self, sequence: usize, nth: usize, pool: usize, page: u32) {
        let at = self.words.region(sequence).pages + nth * self.pools.len() + pool;
        *self.words.word(at) = page;
    }

    /// The rows of a block of drafts that starts at a position, if the drafter drafts in blocks.
    pub fn draft_block_rows(&self, start: usize) -> Option<usize> {
        let Some(Drafts::Block { size, .. }) = self.shape.drafts else { return None };
        Some(size.min(self.shape.batch_rows).min(self.shape.context - start))
    }

    /// A sequence's tokens, with its tentative ones, if it is open.
    pub fn tokens(&self, sequence: usize) -> Option<&[u32]> {
        Some(&self.sequences.get(sequence)?.as_ref()?.tokens)
    }

    pub fn tentative(&self, sequence: usize) -> &[u32] {
        let open = self.get(sequence);
        &open.tokens[open.committed..]
    }

    /// Starts an empty sequence. Gives nothing if it has no place.
    pub fn open(&mut self) -> Option<usize> {
        let sequence = self.sequences.iter().position(Option::is_none)?;
        self.sequences[sequence] = Some(Open {
            tokens: Vec::new(),
            committed: 0,
            shown: if self.shape.drafts == Some(Drafts::Model) { 0 } else { NEVER_BEHIND },
            target_taken_in: 0,
            drafter_taken_in: 0,
            sampling: Sampling::GREEDY,
            reply: 0,
            held: vec![Held::default(); self.pools.len()],
            pictures: Vec::new(),
            given: Vec::new(),
        });
        Some(sequence)
    }

    /// Gives a sequence's place and pages back. One that is not open is ignored.
    pub fn close(&mut self, sequence: usize) {
        let Some(open) = self.sequences.get_mut(sequence).and_then(Option::take) else { return };
        for (pool, held) in self.pools.iter_mut().zip(open.held) {
            pool.give_back(held.pages.into_iter().rev());
        }
    }

    /// The settings of a sequence, and where its reply starts.
    pub fn sampling(&self, sequence: usize) -> (Sampling, usize) {
        let open = self.get(sequence);
        (open.sampling.clone(), open.reply)
    }

    /// Sets those two, and writes the sequence's biased, penalized and banned tokens anew.
    pub fn set_sampling(&mut self, sequence: usize, sampling: Sampling, reply: usize) {
        self.with(sequence, |state, open| {
            open.sampling = sampling;
            open.reply = reply;
            open.sampling.biases.retain(|&token, _| (token as usize) < state.shape.vocabulary);
            state.write_biases(sequence, &open.sampling);
            if open.sampling.has_penalty() {
                let region = state.words.region(sequence);
                state.words.change(region.seen..region.banned).fill(0);
                state.penalize(sequence, open, 0..open.committed);
            }
        });
        self.allow(sequence, None);
    }

    fn write_biases(&mut self, sequence: usize, sampling: &Sampling) {
        if sampling.biases.is_empty() {
            return;
        }
        let mut words = vec![sampling.biases.len() as u32];
        for (&token, bias) in &sampling.biases {
            words.extend([token, bias.to_bits()]);
        }
        let start = self.words.region(sequence).biases;
        self.words.change(start..start + words.len()).copy_from_slice(&words);
    }

    /// Bans the tokens that the settings ban, and those that are not in `allowed`, which has a bit for each token.
    pub fn allow(&mut self, sequence: usize, allowed: Option<&[u32]>) {
        self.with(sequence, |state, open| {
            let region = state.words.region(sequence);
            let vocabulary = state.shape.vocabulary;
            let banned = state.words.change(region.banned..region.biases);
            if let Some(allowed) = allowed {
                for (at, word) in banned.iter_mut().enumerate() {
                    // The last word may have bits past the vocabulary, which stay 0.
                    let exists = u32::MAX >> (32 * (at + 1)).saturating_sub(vocabulary);
                    *word = !allowed.get(at).copied().unwrap_or(0) & exists;
                }
            } else {
                banned.fill(0);
            }
            for &token in open.sampling.banned.iter().filter(|&&token| (token as usize) < vocabulary) {
                banned[token as usize / 32] |= 1 << (token % 32);
            }
        });
    }

    /// Marks the tokens at these positions as seen, and counts those that are in the reply.
    fn penalize(&mut self, sequence: usize, open: &Open, positions: std::ops::Range<usize>) {
        let region = self.words.region(sequence);
        for position in positions {
            let token = open.tokens[position] as usize;
            if token >= self.shape.vocabulary {
                continue;
            }
            *self.words.word(region.seen + token / 32) |= 1 << (token % 32);
            if position >= open.reply {
                // A word has two counts of 16 bits. A count stops at its largest.
                let word = self.words.word(region.counts + token / 2);
                let shift = token % 2 * 16;
                let count = (*word >> shift) & 0xffff;
                if count < 0xffff {
                    *word += 1 << shift;
                }
            }
        }
    }

    /// The first run of positions that a sequence of this length needs of a pool.
    fn first_page(&self, pool: usize, open: &Open, length: usize) -> usize {
        self.pools[pool].first_run(length.min(open.shown))
    }

    /// Whether a sequence still has all that it had at any length.
    pub fn forgets_nothing(&self) -> bool {
        !self.shape.has_states && self.pools.iter().all(|pool| pool.window.is_none())
    }

    /// Whether a sequence still has all that it had at this length.
    pub fn remembers(&self, sequence: usize, length: usize) -> bool {
        let open = self.get(sequence);
        if length == open.committed {
            return true;
        }
        // A state cannot go back, and a window can only as far as it still has its pages.
        let has_pages = |(pool, held): (usize, &Held)| held.oldest <= self.first_page(pool, open, length);
        length < open.committed && !self.shape.has_states && open.held.iter().enumerate().all(has_pages)
    }

    /// Starts a sequence from a length that another remembers. Gives nothing if it has no place or no page.
    pub fn fork(&mut self, from: usize, length: usize) -> Option<Fork> {
        let to = self.sequences.iter().position(Option::is_none)?;
        let mut open = self.get(from).clone();
        open.cut(length);
        open.given.clear();
        // A page is shared only if nothing will write to it again, and a drafter may be behind.
        let written = length.min(open.shown);
        let unfinished = |pool: &Pool| written / pool.span..length.div_ceil(pool.span);
        if self.pools.iter().any(|pool| pool.free() < unfinished(pool).len()) {
            return None;
        }
        let mut copied = Vec::new();
        for (pool, held) in open.held.iter_mut().enumerate() {
            let unfinished = unfinished(&self.pools[pool]);
            held.pages.truncate(unfinished.end - held.oldest);
            for (nth, own) in (held.oldest..).zip(&mut held.pages) {
                if nth < unfinished.start {
                    self.pools[pool].share(*own);
                } else {
                    let shared = std::mem::replace(own, self.pools[pool].take());
                    copied.push(PageCopy { pool, from: shared as usize, to: *own as usize });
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
            open.given.retain(|given| given.positions.end > open.committed);
            for pool in 0..state.pools.len() {
                let first = state.first_page(pool, open, open.committed);
                let end = open.committed.div_ceil(state.pools[pool].span);
                let held = &mut open.held[pool];
                let not_reached = held.pages.drain(end - held.oldest..);
                state.pools[pool].give_back(not_reached.rev());
                let left_behind = held.pages.drain(..first - held.oldest);
                state.pools[pool].give_back(left_behind);
                held.oldest = first;
            }
        });
    }

    /// Whether each sequence can have pages as far as its reach.
    fn has_room(&self, reaches: impl Iterator<Item = Reach> + Clone) -> bool {
        for (at, pool) in self.pools.iter().enumerate() {
            let mut needed = 0;
            for Reach { sequence, positions } in reaches.clone() {
                let held = &self.get(sequence).held[at];
                needed += positions.div_ceil(pool.span).saturating_sub(held.end());
            }
            if needed > pool.free() {
                return false;
            }
        }
        true
    }

    /// Gives a sequence pages of every pool, up to a position.
    fn take_pages(&mut self, sequence: usize, reach: usize) {
        self.with(sequence, |state, open| {
            for (pool, held) in open.held.iter_mut().enumerate() {
                for nth in held.end()..reach.div_ceil(state.pools[pool].span) {
                    let page = state.pools[pool].take();
                    held.pages.push_back(page);
                    state.fresh.push(FreshPage { pool, page: page as usize });
                    state.map_page(sequence, nth, pool, page);
                }
            }
        });
    }

    /// How each pool's pages are used. A page that several of `holders` share counts once.
    pub fn pages(&self, holders: &[usize]) -> impl Iterator<Item = Pages> {
        self.pools.iter().enumerate().map(move |(at, pool)| {
            let held = holders.iter().flat_map(|&holder| &self.get(holder).held[at].pages);
            let distinct = HashSet::<&u32>::from_iter(held);
            Pages { window: pool.window, span: pool.span, all: pool.pages(), free: pool.free(), held: distinct.len() }
        })
    }
}

impl Open {
    /// Commits its first `length` tokens, and drops the others.
    fn cut(&mut self, length: usize) {
        self.tokens.truncate(length);
        self.committed = length;
        if self.shown != NEVER_BEHIND {
            self.shown = self.shown.min(length);
        }
    }
}
