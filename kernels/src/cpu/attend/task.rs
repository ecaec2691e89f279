//! Some queries against one KV head. A page holds keys and values as tiles of floats, which makes both products panels.

use std::ops::Range;

use hipc_ir::format::Float;
use hipc_ir::primitive::attend::{EMPTY_LSE, Output, result_len};

use super::Launch;
use super::page::{Page, PageRoom, Pages};
use super::softmax::{Softmax, Weights};
use crate::cpu::aligned::Lanes;
use crate::cpu::floats::{Columns, Pairs};
use crate::cpu::panel::Panel;
use crate::cpu::score::{self, Terms};
use crate::cpu::simd::{Simd, Vectorized};
use crate::cpu::widen;
use crate::layout::TILE;

/// The size of a *squad*: queries that go through a page's stages together. Their scores stay in the first-level cache, beside the page.
const SQUAD: usize = 24;
/// The entries in a page, unless the settings ask for another count.
const USUAL_PAGE: usize = 64;

/// Which segments a task takes, and what becomes of their results.
#[derive(Clone, Copy)]
pub(super) enum Job {
    /// It takes all, merges them, and writes the output.
    Whole,
    /// It takes one of so many equal shares, and keeps each one's results.
    Split { split: usize, splits: usize, kept: Kept },
    /// It merges the results that were kept, and writes the output.
    Merge { kept: Kept },
}

/// Room for the softmax of so many `segments` of each query of a launch.
#[derive(Clone, Copy)]
pub(super) struct Kept {
    pub first: *mut Lanes,
    pub segments: usize,
}

// SAFETY: in a phase, each softmax is used by one task alone.
unsafe impl Sync for Kept {}

/// What a thread keeps from one task to the next, so that it allocates nothing.
#[derive(Default)]
pub(super) struct Scratch {
    queries: Vec<Query>,
    page: PageRoom,
    /// The entries of the current page, if a formula needs them.
    entries: Vec<f32>,
    terms: Terms,
    /// The queries as f32, where the product takes that.
    widened: Vec<f32>,
    /// Each query's softmax of the current segment, and of all before it.
    current: Vec<Lanes>,
    merged: Vec<Lanes>,
    /// The queries that see the current page.
    active: Vec<usize>,
    /// A page of each for every query of a squad. The weights are bf16, where the product takes that.
    scores: Vec<Lanes>,
    weights: Vec<Lanes>,
}

/// One head of one row.
struct Query {
    /// `row * heads + head`.
    at: usize,
    row: usize,
    /// Entries of the cache, or places among the chosen ones.
    keys: Range<usize>,
    /// Its vector, as the product takes it.
    vector: *const u8,
}

/// Some query heads of some rows of one sequence, against one KV head.
pub(super) struct Task<'a> {
    pub launch: Launch<'a>,
    pub job: Job,
    pub head: usize,
    pub rows: Range<usize>,
    /// The entries that it sees, if it has one row that does not see all.
    pub chosen: Option<&'a [f32]>,
    pub queries: Range<usize>,
    pub scratch: &'a mut Scratch,
}

impl Vectorized for Task<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(mut self) {
        let launch = self.launch;
        // SAFETY: `S` is present, and the task's promises are those of `super::run`.
        unsafe {
            self.start::<S>();
            let start = self.scratch.queries.iter().map(|query| query.keys.start).min().unwrap_or(0);
            let end = self.scratch.queries.iter().map(|query| query.keys.end).max().unwrap_or(0);
            let all = launch.segments(&(start..end));
            let segments = match self.job {
                Job::Split { split, splits, .. } => {
                    all.start + split * all.len() / splits..all.start + (split + 1) * all.len() / splits
                }
                Job::Whole | Job::Merge { .. } => all,
            };
            let pages = Pages {
                launch,
                sequence: launch.call.table.row(self.rows.start),
                head: self.head,
                chosen: self.chosen,
                end: end.min(segments.end * launch.segment_keys()),
            };
            for segment in segments {
                let keys = segment * launch.segment_keys()..(segment + 1) * launch.segment_keys();
                if !matches!(self.job, Job::Merge { .. }) {
                    self.attend::<S>(&pages, keys.start.max(start)..keys.end.min(end));
                }
                self.close_segment::<S>(segment, keys);
            }
            if !matches!(self.job, Job::Split { .. }) {
                self.finish::<S>();
            }
        }
    }
}

/// The stages of a task, in their order. Each unsafe one needs `S`, the promises of [`super::run`], and the stages before it.
impl Task<'_> {
    /// Lists the queries, and makes room for their scores and sums.
    #[inline(always)]
    unsafe fn start<S: Simd>(&mut self) {
        let Launch { kernel, attend, call, cache, heads, .. } = self.launch;
        let Scratch { queries, widened, current, merged, scores, weights, .. } = self.scratch;
        let pitch = kernel.ty(attend.queries).pitch();
        queries.clear();
        for row in self.rows.clone() {
            let keys = self.chosen.map_or(self.launch.visible(row), |chosen| 0..chosen.len());
            for head in self.queries.clone() {
                let at = row * heads + head;
                let vector = call.address(attend.queries).wrapping_add(at * pitch);
                queries.push(Query { at, row, keys: keys.clone(), vector });
            }
        }
        if !self.launch.takes_pairs && !cache.kv.is_wide() {
            widened.resize(queries.len() * pitch / 2, 0.0);
            for (query, widened) in queries.iter_mut().zip(widened.chunks_mut(pitch / 2)) {
                // SAFETY: the buffer has this query as bf16, with its padding.
                unsafe { widen::vectors(call.isa, query.vector, widened) };
                query.vector = widened.as_ptr().cast();
            }
        }
        let len = self.launch.softmax_len;
        Lanes::reserve(scores, SQUAD * cache.page / TILE);
        Lanes::reserve(weights, SQUAD * cache.page / TILE / 2);
        Lanes::reserve(current, queries.len() * len);
        Lanes::reserve(merged, queries.len() * len);
        for merged in merged.chunks_mut(len).take(queries.len()) {
            // SAFETY: `S` is present.
            unsafe { Softmax(merged).clear::<S>() };
        }
    }

    /// Makes each query's current softmax that of those of `keys` that it sees.
    #[inline(always)]
    unsafe fn attend<S: Simd>(&mut self, pages: &Pages, keys: Range<usize>) {
        let Launch { attend, cache, .. } = self.launch;
        for current in self.scratch.current.chunks_mut(self.launch.softmax_len).take(self.scratch.queries.len()) {
            // SAFETY: `S` is present.
            unsafe { Softmax(current).clear::<S>() };
        }
        let mut active = std::mem::take(&mut self.scratch.active);
        active.clear();
        let first_end = self.scratch.queries.iter().map(|query| query.keys.end).min().unwrap_or(0);
        for nth in keys.start / cache.page..keys.end.div_ceil(cache.page) {
            let queries = &self.scratch.queries;
            let slots = nth * cache.page..(nth + 1) * cache.page;
            // Once all are active, they stay so until the keys of one end.
            if active.len() < queries.len() || slots.start >= first_end {
                active.clear();
                active.extend((0..queries.len()).filter(|&at| queries[at].sees(&slots)));
            }
            if active.is_empty() {
                continue;
            }
            // SAFETY: a query sees the page, which is used only until the next is opened.
            unsafe {
                let mut page = pages.open(nth, &mut self.scratch.page);
                if attend.score.is_some() {
                    pages.entries(page, &mut self.scratch.entries);
                }
                for squad in active.chunks(SQUAD) {
                    self.score(page, squad);
                    self.apply_formula(page, squad);
                    self.weigh::<S>(page, squad);
                    self.add_values(page, squad);
                    // The first squad has asked for the next page.
                    page.next_keys = page.keys;
                    page.next_values = page.values;
                }
            }
        }
        self.scratch.active = active;
    }

    /// Multiplies a squad of queries by the page's keys.
    #[inline(always)]
    unsafe fn score(&mut self, page: Page, squad: &[usize]) {
        let cache = self.launch.cache;
        let queries = &self.scratch.queries[..];
        let first_scores = self.scratch.scores.as_mut_ptr().cast::<f32>();
        let mut inputs = [std::ptr::null(); SQUAD];
        let mut outputs = [std::ptr::null_mut(); SQUAD];
        for (nth, &at) in squad.iter().enumerate() {
            inputs[nth] = queries[at].vector;
            outputs[nth] = first_scores.wrapping_add(nth * cache.page);
        }
        let panel = Panel {
            weights: page.keys,
            next: Some(page.next_keys),
            tile_bytes: cache.kv.float().bytes() * TILE * cache.padded_key_width(),
            tiles: 0..page.slots / TILE,
            inputs: &inputs[..squad.len()],
            outputs: &outputs[..squad.len()],
            width: page.slots,
            accumulate: false,
        };
        // SAFETY: the page has `slots` keys as tiles, and each query has a page of scores.
        unsafe { self.multiply(cache.key_width, &panel) };
    }

    /// Replaces the squad's products by the scores that the attention's formula gives, if it has one.
    #[inline(always)]
    unsafe fn apply_formula(&mut self, page: Page, squad: &[usize]) {
        let Launch { kernel, attend, call, cache, heads, .. } = self.launch;
        let Some(score) = &attend.score else { return };
        let Scratch { queries, scores, entries, terms, .. } = self.scratch;
        // SAFETY: the buffer has these constants.
        let constants = score.constants.map(|table| unsafe { call.floats(table, 0, kernel.ty(table).0) });
        for (&at, scores) in squad.iter().zip(Lanes::floats(scores).chunks_mut(cache.page)) {
            let row = queries[at].row;
            let own_table = score.row.map(|table| {
                let len = kernel.ty(table).width;
                // SAFETY: the buffer has a table for each row.
                unsafe { call.floats(table, row * len, len) }
            });
            let query = score::Query {
                scale: attend.scale.get(),
                head: queries[at].at % heads,
                position: call.table.row(row).rope_position,
                constants: constants.unwrap_or_default(),
                row: own_table.unwrap_or_default(),
            };
            terms.evaluate(&score.formula, &query, entries, &mut scores[..page.slots]);
        }
    }

    /// Takes the scores into each query's softmax, which turns them into weights and rescales the sums so far.
    #[inline(always)]
    unsafe fn weigh<S: Simd>(&mut self, page: Page, squad: &[usize]) {
        let Launch { cache, takes_pairs, .. } = self.launch;
        // SAFETY: the conditions are this function's own. Each call is compiled for its kind of weights.
        unsafe {
            if takes_pairs {
                let first = self.scratch.weights.as_mut_ptr().cast::<u16>();
                self.weigh_as::<S>(page, squad, |nth| Weights::Pairs(first.wrapping_add(nth * cache.page)));
            } else if cache.kv.is_wide() {
                self.weigh_as::<S>(page, squad, |_| Weights::Exact);
            } else {
                self.weigh_as::<S>(page, squad, |_| Weights::Rounded);
            }
        }
    }

    /// `weights` gives those of the squad's nth query, with room for a page.
    #[inline(always)]
    unsafe fn weigh_as<S: Simd>(&mut self, page: Page, squad: &[usize], weights: impl Fn(usize) -> Weights) {
        let Launch { attend, cache, softmax_len, .. } = self.launch;
        // A formula has taken the scale in already.
        let scale = if attend.score.is_some() { 1.0 } else { attend.scale.get() };
        let queries = &self.scratch.queries[..];
        let current = &mut self.scratch.current[..];
        let all_scores = self.scratch.scores.chunks_exact_mut(cache.page / TILE);
        for (nth, (&at, scores)) in squad.iter().zip(all_scores).enumerate() {
            let keys = &queries[at].keys;
            let seen = keys.start.saturating_sub(page.first_position)..keys.end - page.first_position;
            let mut softmax = Softmax(&mut current[at * softmax_len..][..softmax_len]);
            // SAFETY: `S` is present. The usual case has code of its own, with no loop and no mask.
            unsafe {
                if page.slots == USUAL_PAGE && seen.start == 0 && seen.end >= USUAL_PAGE {
                    softmax.absorb::<S>(&mut scores[..USUAL_PAGE / TILE], scale, 0..USUAL_PAGE, weights(nth));
                } else {
                    softmax.absorb::<S>(&mut scores[..page.slots / TILE], scale, seen, weights(nth));
                }
            }
        }
    }

    /// Adds the page's values to each query's sums, by its weights.
    #[inline(always)]
    unsafe fn add_values(&mut self, page: Page, squad: &[usize]) {
        let Launch { cache, takes_pairs, softmax_len, .. } = self.launch;
        let Scratch { scores, weights, current, .. } = self.scratch;
        let first_weights = if takes_pairs { weights.as_ptr() } else { scores.as_ptr() };
        let first_softmax = current.as_mut_ptr();
        let weight_bytes = if takes_pairs { 2 } else { 4 };
        let mut inputs = [std::ptr::null(); SQUAD];
        let mut outputs = [std::ptr::null_mut(); SQUAD];
        for (nth, &at) in squad.iter().enumerate() {
            inputs[nth] = first_weights.cast::<u8>().wrapping_add(nth * cache.page * weight_bytes);
            outputs[nth] = first_softmax.wrapping_add(at * softmax_len + Softmax::SUMS_AT).cast();
        }
        let width = (softmax_len - Softmax::SUMS_AT) * TILE;
        let panel = Panel {
            weights: page.values,
            next: Some(page.next_values),
            tile_bytes: cache.kv.float().bytes() * TILE * cache.page,
            tiles: 0..width / TILE,
            inputs: &inputs[..squad.len()],
            outputs: &outputs[..squad.len()],
            width,
            accumulate: true,
        };
        // SAFETY: the values are `width` rows of one page, and each query has `width` sums.
        unsafe { self.multiply(page.slots, &panel) };
    }

    /// # Safety
    /// As for [`Panel`], with tiles of so many `columns` of the cache's floats.
    #[inline(always)]
    unsafe fn multiply(&self, columns: usize, panel: &Panel) {
        let Launch { call, cache, .. } = self.launch;
        // SAFETY: each product is the one for its float.
        unsafe {
            match cache.kv.float() {
                Float::Bf16 => call.isa.run((Pairs(columns.div_ceil(2)), panel)),
                wide => call.isa.run((Columns(wide, columns), panel)),
            }
        }
    }

    /// Merges or keeps the softmax of a segment, for each query that sees any of its `keys`.
    #[inline(always)]
    unsafe fn close_segment<S: Simd>(&mut self, segment: usize, keys: Range<usize>) {
        let launch = self.launch;
        let Scratch { queries, current, merged, .. } = self.scratch;
        let len = launch.softmax_len;
        for ((query, current), merged) in queries.iter().zip(current.chunks(len)).zip(merged.chunks_mut(len)) {
            if !query.sees(&keys) {
                continue;
            }
            let place = |kept: Kept| {
                let nth = segment - launch.segments(&query.keys).start;
                assert!(nth < kept.segments, "there is room for every segment of a query");
                // SAFETY: there is room for so many segments of each query, and no other task of the phase has this one.
                unsafe { std::slice::from_raw_parts_mut(kept.first.add((query.at * kept.segments + nth) * len), len) }
            };
            let later = match self.job {
                Job::Whole => current,
                Job::Merge { kept } => place(kept),
                Job::Split { kept, .. } => {
                    place(kept).copy_from_slice(current);
                    continue;
                }
            };
            // SAFETY: `S` is present.
            unsafe { Softmax(merged).merge::<S>(later) };
        }
    }

    /// Stores each query's sums, divided by its softmax's total, and its log-sum-exp if that is wanted.
    #[inline(always)]
    unsafe fn finish<S: Simd>(&mut self) {
        let Launch { attend, call, cache, heads, .. } = self.launch;
        let Scratch { queries, merged, .. } = self.scratch;
        let Output::Whole(whole) = attend.output else { unreachable!("the CPU's tapes do not split attention") };
        let width = cache.read_width();
        for (query, merged) in queries.iter().zip(merged.chunks_mut(self.launch.softmax_len)) {
            let softmax = Softmax(merged);
            let row_start = query.row * result_len(heads, width, attend.gives_lse);
            let head = query.at - query.row * heads;
            // SAFETY: `S` is present. The output has `width` floats for each query, and this one is ours alone. A row's
            // results are followed by one float for each head, if those are wanted.
            unsafe {
                if attend.gives_lse {
                    let lse = call.floats_mut(whole, row_start + heads * width + head, 1);
                    lse[0] = if query.keys.is_empty() { EMPTY_LSE } else { softmax.log_sum_exp::<S>() };
                }
                let total = if query.keys.is_empty() { 1.0 } else { softmax.total::<S>() };
                let output = call.floats_mut(whole, row_start + head * width, width);
                for (output, sum) in output.iter_mut().zip(Lanes::floats(&mut merged[Softmax::SUMS_AT..])) {
                    *output = *sum / total;
                }
            }
        }
    }
}

impl Query {
    #[inline(always)]
    fn sees(&self, keys: &Range<usize>) -> bool {
        self.keys.start.max(keys.start) < self.keys.end.min(keys.end)
    }
}
