//! What the host knows of each sequence, and the row table through which a device learns it.
//!
//! Every kind of state is addressed by position, so dropping tentative rows is only a change of length here.

use std::collections::VecDeque;
use std::ops::Range;

use hipc_ir::table::{Header, Row, Table};

use crate::Sampling;
use crate::engine::Keep;

/// Pages of the caches that keep one window.
struct Pool {
    window: Option<usize>,
    /// The page freed last is taken first, so memory that was never needed is never touched.
    free: Vec<u32>,
    /// How many sequences have each page.
    holders: Vec<u32>,
}

impl Pool {
    fn take(&mut self) -> u32 {
        let page = self.free.pop().expect("a pool has pages for every sequence at full context");
        self.holders[page as usize] = 1;
        page
    }

    fn give_back(&mut self, pages: impl Iterator<Item = u32>) {
        for page in pages {
            self.holders[page as usize] -= 1;
            self.free.extend((self.holders[page as usize] == 0).then_some(page));
        }
    }
}

#[derive(Clone)]
struct Open {
    /// With the tentative ones, which follow the first `committed`.
    tokens: Vec<u32>,
    committed: usize,
    /// The positions that a delta rule's matrices have taken in.
    folded: usize,
    sampling: Sampling,
    /// For each pool, which run of positions its oldest page holds, and its pages.
    pages: Vec<(usize, VecDeque<u32>)>,
}

/// What a device must copy for a new sequence to go on from another.
pub(crate) struct Fork {
    pub from: usize,
    pub to: usize,
    /// (pool, from, to) for each page that is not yet full.
    pub pages: Vec<(usize, usize, usize)>,
}

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub step_rows: usize,
    pub context: usize,
    pub sequences: usize,
    pub vocabulary: usize,
    pub page: usize,
    /// Floats for each row.
    pub fetched: usize,
}

pub(crate) struct State {
    /// The header, the rows, their fetched floats, and a region for each sequence: its seen tokens, its banned tokens,
    /// and its page table.
    words: Vec<u32>,
    /// The words of the regions that a device has not seen yet.
    changed: Range<usize>,
    /// (pool, page) for each page that was taken for the coming step.
    pub fresh: Vec<(usize, usize)>,
    /// The first row of each run of the coming step.
    runs: Vec<u32>,
    shape: Shape,
    pools: Vec<Pool>,
    sequences: Vec<Option<Open>>,
}

impl State {
    /// `pools` has each pool's window and pages.
    pub fn new(shape: &Shape, pools: impl Iterator<Item = (Option<usize>, usize)>) -> Self {
        let pools = pools
            .map(|(window, pages)| Pool { window, free: (0..pages as u32).rev().collect(), holders: vec![0; pages] })
            .collect();
        let sequences = vec![None; shape.sequences];
        let mut state = Self {
            words: Vec::new(),
            changed: 0..0,
            fresh: Vec::new(),
            runs: Vec::new(),
            shape: *shape,
            pools,
            sequences,
        };
        state.words = vec![0; state.region(shape.sequences)[0]];
        state
    }

    pub fn words(&self) -> &[u32] {
        &self.words
    }

    fn fetched(&self, row: usize) -> usize {
        Table::row_offset(self.shape.step_rows) + row * self.shape.fetched
    }

    /// Where a sequence's seen tokens, banned tokens and page table start.
    fn region(&self, sequence: usize) -> [usize; 3] {
        let (set, table) =
            (self.shape.vocabulary.div_ceil(32), self.shape.context.div_ceil(self.shape.page) * self.pools.len());
        [0, 1, 2].map(|nth| self.fetched(self.shape.step_rows) + sequence * (2 * set + table) + nth * set)
    }

    fn change(&mut self, words: Range<usize>) -> &mut [u32] {
        let known = std::mem::take(&mut self.changed);
        self.changed =
            if known.is_empty() { words.clone() } else { known.start.min(words.start)..known.end.max(words.end) };
        &mut self.words[words]
    }

    fn insert(&mut self, set: usize, tokens: &[u32]) {
        let vocabulary = self.shape.vocabulary;
        for token in tokens.iter().map(|&token| token as usize).filter(|&token| token < vocabulary) {
            self.change(set + token / 32..set + token / 32 + 1)[0] |= 1 << (token % 32);
        }
    }

    fn map_page(&mut self, sequence: usize, nth: usize, pool: usize, page: u32) {
        let at = self.region(sequence)[2] + nth * self.pools.len() + pool;
        self.change(at..at + 1)[0] = page;
    }

    /// Lends a sequence to `change`, which may then use the rest of the state too.
    fn with<T>(&mut self, sequence: usize, change: impl FnOnce(&mut Self, &mut Open) -> T) -> T {
        let mut open = self.sequences[sequence].take().expect("the engine has checked that it is open");
        let result = change(self, &mut open);
        self.sequences[sequence] = Some(open);
        result
    }

    pub fn open(&mut self, sampling: Sampling) -> Option<usize> {
        let sequence = self.sequences.iter().position(Option::is_none)?;
        let [seen, banned, pages] = self.region(sequence);
        self.change(seen..pages).fill(0);
        self.insert(banned, &sampling.banned);
        let pages = vec![Default::default(); self.pools.len()];
        self.sequences[sequence] = Some(Open { tokens: Vec::new(), committed: 0, folded: 0, sampling, pages });
        Some(sequence)
    }

    pub fn close(&mut self, sequence: usize) {
        let held = self.sequences.get_mut(sequence).and_then(Option::take).map(|open| open.pages).unwrap_or_default();
        self.pools.iter_mut().zip(held).for_each(|(pool, (_, pages))| pool.give_back(pages.into_iter().rev()));
    }

    pub fn fork(&mut self, from: usize) -> Option<Fork> {
        let (to, mut open) = (self.sequences.iter().position(Option::is_none)?, self.sequences[from].clone()?);
        let (source, target) = (self.region(from)[0]..self.region(from + 1)[0], self.region(to)[0]);
        self.change(target..target + source.len());
        self.words.copy_within(source, target);
        let (mut copied, whole) = (Vec::new(), open.tokens.len() / self.shape.page);
        for (pool, (oldest, pages)) in open.pages.iter_mut().enumerate() {
            for (nth, page) in (*oldest..).zip(pages) {
                if nth < whole {
                    self.pools[pool].holders[*page as usize] += 1;
                    continue;
                }
                let shared = std::mem::replace(page, self.pools[pool].take());
                self.map_page(to, nth, pool, *page);
                copied.push((pool, shared as usize, *page as usize));
            }
        }
        self.sequences[to] = Some(open);
        Some(Fork { from, to, pages: copied })
    }

    pub fn length(&self, sequence: usize) -> Option<usize> {
        Some(self.sequences.get(sequence)?.as_ref()?.tokens.len())
    }

    pub fn tentative(&self, sequence: usize) -> usize {
        self.sequences[sequence].as_ref().map_or(0, |open| open.tokens.len() - open.committed)
    }

    /// Keeps the first `rows` of the tentative ones. Only kept tokens take the repetition penalty.
    pub fn commit(&mut self, sequence: usize, rows: usize) {
        self.with(sequence, |state, open| {
            open.tokens.truncate(open.committed + rows);
            if open.sampling.repetition_penalty != 1.0 {
                state.insert(state.region(sequence)[0], &open.tokens[open.committed..]);
            }
            open.committed = open.tokens.len();
            for (pool, (oldest, pages)) in state.pools.iter_mut().zip(&mut open.pages) {
                pool.give_back(pages.drain(open.committed.div_ceil(state.shape.page) - *oldest..));
            }
        });
    }

    /// Gives back the pages that a sequence's window has left, and takes those that `tokens` need. Gives what their rows
    /// have in common, with the first one's position.
    pub fn extend(&mut self, sequence: usize, tokens: &[u32], keep: Keep) -> Row {
        let start = self.with(sequence, |state, open| {
            let (start, page) = (open.tokens.len(), state.shape.page);
            open.tokens.extend(tokens);
            for (at, (oldest, pages)) in open.pages.iter_mut().enumerate() {
                // The next row sees `window - 1` earlier keys. One more is kept, for a drafter that looks from one row back.
                let unneeded =
                    state.pools[at].window.map_or(0, |window| open.committed.saturating_sub(window) / page) - *oldest;
                state.pools[at].give_back(pages.drain(..unneeded));
                *oldest += unneeded;
                for nth in *oldest + pages.len()..open.tokens.len().div_ceil(page) {
                    let page = state.pools[at].take();
                    pages.push_back(page);
                    state.fresh.push((at, page as usize));
                    state.map_page(sequence, nth, at, page);
                }
            }
            start
        });
        if keep == Keep::All {
            self.commit(sequence, self.tentative(sequence));
        }
        self.with(sequence, |state, open| {
            let Sampling { repetition_penalty: penalty, temperature, top_k, top_p, min_p, seed, .. } = open.sampling;
            let ([seen, banned, pages], [seed_low, seed_high]) =
                (state.region(sequence).map(|at| at as u32), [seed as u32, (seed >> 32) as u32]);
            let folded = std::mem::replace(&mut open.folded, open.committed);
            let [sequence, position, folded, settled] =
                [sequence, start, folded, open.committed].map(|number| number as u32);
            Row {
                pages,
                sequence,
                position,
                folded,
                settled,
                temperature,
                top_k,
                top_p,
                min_p,
                penalty,
                seed_low,
                seed_high,
                seen,
                banned,
                ..Row::default()
            }
        })
    }

    /// `fetch` is given the sequence's tokens as far as this row, and fills the row's floats.
    pub fn set_row(&mut self, at: usize, row: Row, fetch: impl FnOnce(&[u32], &mut [f32])) {
        let floats = self.fetched(at)..self.fetched(at + 1);
        self.words[Table::row_offset(at)..][..Row::WORDS]
            .copy_from_slice(&Row { fetched: floats.start as u32, ..row }.words());
        if let Some(open) = &self.sequences[row.sequence as usize] {
            fetch(&open.tokens[..=row.position as usize], bytemuck::cast_slice_mut(&mut self.words[floats]));
        }
        self.runs.extend((row.run_index == 0).then_some(at as u32));
    }

    /// Ends the table of a step, and gives the words that a device has not seen.
    pub fn finish(&mut self, rows: usize, wanted: usize) -> [Range<usize>; 3] {
        let header = Header { rows: rows as u32, wanted: wanted as u32, runs: self.runs.len() as u32 };
        self.words[..Header::WORDS].copy_from_slice(&header.words());
        for (nth, nth_run) in self.runs.drain(..).enumerate() {
            let words = &mut self.words[Table::row_offset(nth)..][..Row::WORDS];
            words.copy_from_slice(&Row { nth_run, ..Row::read(words) }.words());
        }
        [0..Table::row_offset(rows), self.fetched(0)..self.fetched(rows), std::mem::take(&mut self.changed)]
    }
}
