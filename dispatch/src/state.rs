//! What the host knows of each sequence, and the row table through which a device learns it.

use std::collections::VecDeque;
use std::ops::Range;

use hipc_ir::table::{Header, Row, Table};

use crate::Sampling;

/// Pages of the caches that keep one window.
struct Pool {
    window: Option<usize>,
    /// The page freed last is taken first, so memory that was never needed is never touched.
    free: Vec<u32>,
}

struct Open {
    length: usize,
    sampling: Sampling,
    /// For each pool, which run of positions its oldest page holds, and its pages.
    pages: Vec<(usize, VecDeque<u32>)>,
}

pub(crate) struct State {
    words: Vec<u32>,
    /// The words after the rows that a device has not seen yet.
    changed: Range<usize>,
    /// (pool, page) for each page that was taken for the coming step.
    pub fresh: Vec<(usize, usize)>,
    page: usize,
    pools: Vec<Pool>,
    sequences: Vec<Option<Open>>,
    /// Each sequence has a region: its seen tokens, its banned tokens, and its page table.
    regions_at: usize,
    region_words: usize,
    set_words: usize,
}

pub(crate) struct Shape {
    pub step_rows: usize,
    pub context: usize,
    pub sequences: usize,
    pub vocabulary: usize,
    pub page: usize,
}

impl State {
    /// `pools` has each pool's window and pages.
    pub fn new(shape: &Shape, pools: impl Iterator<Item = (Option<usize>, usize)>) -> Self {
        let pools: Vec<_> =
            pools.map(|(window, pages)| Pool { window, free: (0..pages as u32).rev().collect() }).collect();
        let (regions_at, set_words) = (Table::row_offset(shape.step_rows), shape.vocabulary.div_ceil(32));
        let region_words = 2 * set_words + shape.context.div_ceil(shape.page) * pools.len();
        let (words, sequences) =
            (vec![0; regions_at + shape.sequences * region_words], (0..shape.sequences).map(|_| None).collect());
        Self {
            words,
            changed: 0..0,
            fresh: Vec::new(),
            page: shape.page,
            pools,
            sequences,
            regions_at,
            region_words,
            set_words,
        }
    }

    pub fn words(&self) -> &[u32] {
        &self.words
    }

    pub fn take_changed(&mut self) -> Range<usize> {
        std::mem::take(&mut self.changed)
    }

    fn change(&mut self, words: Range<usize>) -> &mut [u32] {
        self.changed = if self.changed.is_empty() {
            words.clone()
        } else {
            self.changed.start.min(words.start)..self.changed.end.max(words.end)
        };
        &mut self.words[words]
    }

    fn insert(&mut self, set: usize, token: u32) {
        if token as usize / 32 < self.set_words {
            let at = set + token as usize / 32;
            self.change(at..at + 1)[0] |= 1 << (token % 32);
        }
    }

    /// Where a sequence's seen tokens, banned tokens and page table start.
    fn region(&self, sequence: usize) -> [usize; 3] {
        [0, 1, 2].map(|nth| self.regions_at + sequence * self.region_words + nth * self.set_words)
    }

    pub fn open(&mut self, sampling: Sampling) -> Option<usize> {
        let sequence = self.sequences.iter().position(Option::is_none)?;
        let [seen, banned, pages] = self.region(sequence);
        self.change(seen..pages).fill(0);
        sampling.banned.iter().for_each(|&token| self.insert(banned, token));
        self.sequences[sequence] =
            Some(Open { length: 0, sampling, pages: vec![Default::default(); self.pools.len()] });
        Some(sequence)
    }

    pub fn close(&mut self, sequence: usize) {
        let held = self.sequences[sequence].take().map(|open| open.pages).unwrap_or_default();
        self.pools.iter_mut().zip(held).for_each(|(pool, (_, pages))| pool.free.extend(pages.into_iter().rev()));
    }

    pub fn length(&self, sequence: usize) -> Option<usize> {
        Some(self.sequences.get(sequence)?.as_ref()?.length)
    }

    /// Gives back the pages that a sequence's window has left, and takes those that `tokens` need. Gives the row that
    /// the first of them has, but for the token itself.
    pub fn extend(&mut self, sequence: usize, tokens: &[u32]) -> Row {
        let [seen, banned, table] = self.region(sequence);
        let mut open = self.sequences[sequence].take().expect("the engine has checked that it is open");
        let (start, pools) = (open.length, self.pools.len());
        open.length += tokens.len();
        for (at, (oldest, pages)) in open.pages.iter_mut().enumerate() {
            // The new rows see `window - 1` earlier keys. One more is kept, for a drafter that looks from one row back.
            let unneeded = self.pools[at]
                .window
                .map_or(0, |window| start.saturating_sub(window) / self.page)
                .saturating_sub(*oldest);
            self.pools[at].free.extend(pages.drain(..unneeded));
            *oldest += unneeded;
            for nth in *oldest + pages.len()..open.length.div_ceil(self.page) {
                let page = self.pools[at].free.pop().expect("a pool has pages for every sequence at full context");
                pages.push_back(page);
                self.fresh.push((at, page as usize));
                self.change(table + nth * pools + at..table + nth * pools + at + 1)[0] = page;
            }
        }
        let Sampling { repetition_penalty: penalty, temperature, top_k, top_p, min_p, seed, .. } = open.sampling;
        if penalty != 1.0 {
            tokens.iter().for_each(|&token| self.insert(seen, token));
        }
        self.sequences[sequence] = Some(open);
        let (pages, seen, banned, position) = (table as u32, seen as u32, banned as u32, start as u32);
        let (seed_low, seed_high) = (seed as u32, (seed >> 32) as u32);
        Row {
            pages,
            position,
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
    }

    pub fn set_header(&mut self, header: Header) {
        self.words[..Header::WORDS].copy_from_slice(&header.words());
    }

    pub fn set_row(&mut self, at: usize, row: &Row) {
        self.words[Table::row_offset(at)..][..Row::WORDS].copy_from_slice(&row.words());
    }
}
