//! Attention, one page of keys at a time, with a running softmax.
//!
//! Pages are aligned to absolute positions, and a key that a query does not see adds an exact zero, so a query's bits do
//! not depend on the others in its tile. A page holds keys and values as tiles of floats, which makes both products panels.
//! A row that sees only some chosen keys gathers them into pages of its own, and never reads the others.

use std::cell::RefCell;
use std::ops::Range;

use hipc_ir::format::Float;
use hipc_ir::primitive::attend::{Attend, EMPTY_LSE, Output, result_len};
use hipc_ir::table::Row;
use hipc_ir::tape::{CacheShape, Kernel, Kv, STRIP};

use super::floats::{Columns, Pairs};
use super::pages::{self, Slot};
use super::panel::Panel;
use super::score::{self, Terms};
use super::simd::{Simd, Vectorized};
use super::softmax::Softmax;
use super::{Call, widen};
use crate::layout::TILE;

/// Queries that share one read of the keys.
const TILE_QUERIES: usize = 96;

/// # Safety
/// As for [`super::Prepared::run`].
pub(super) unsafe fn run(kernel: &Kernel, attend: &Attend, call: &Call, rows: usize) {
    let cache = kernel.ty(attend.cache);
    let group = kernel.ty(attend.queries).vectors / cache.heads;
    let tile_rows = (TILE_QUERIES / group).max(1);
    let tiles = rows.div_ceil(tile_rows);
    // With fewer tiles and heads than threads, a group's queries are shared out too.
    let slices = call.threads.count().div_ceil((tiles * cache.heads).max(1)).min(group);
    call.threads.run(tiles * cache.heads * slices, &|task| {
        // Later rows see more keys, so they go first.
        let tile = tiles - 1 - task / slices / cache.heads;
        let head = task / slices % cache.heads;
        let slice = task % slices;
        let queries = head * group + slice * group / slices..head * group + (slice + 1) * group / slices;
        let mut first = tile * tile_rows;
        let end = rows.min((tile + 1) * tile_rows);
        while first < end {
            let sequence = call.table.row(first).pages;
            // SAFETY: the caller's promises hold, and these are rows of the table.
            let chosen_of = |row: usize| unsafe { chosen(kernel, attend, call, row, head) };
            let chosen = chosen_of(first);
            let stands_apart = |&row: &usize| call.table.row(row).pages != sequence || chosen_of(row).is_some();
            let last = if chosen.is_some() { first + 1 } else { (first..end).find(stands_apart).unwrap_or(end) };
            let mut scratch = SCRATCH.take();
            // SAFETY: the caller's promises hold, and no other task has these rows and heads.
            unsafe {
                call.isa.run(Task {
                    kernel,
                    attend,
                    call,
                    cache,
                    head,
                    rows: first..last,
                    chosen,
                    queries: queries.clone(),
                    scratch: &mut scratch,
                })
            };
            SCRATCH.set(scratch);
            first = last;
        }
    });
}

/// The entries that one KV head of a row sees, unless those are all that the row could see.
///
/// # Safety
/// As for [`run`], and the table has the row.
unsafe fn chosen<'a>(kernel: &Kernel, attend: &Attend, call: &Call, row: usize, head: usize) -> Option<&'a [f32]> {
    let only = attend.only?;
    let len = kernel.ty(only).width / attend.lists;
    // SAFETY: the buffer has these lists for each row. Each is a count, and then entries.
    let list = unsafe { call.floats(only, (row * attend.lists + head % attend.lists) * len, len) };
    let list = &list[1..=(list[0] as usize).min(len - 1)];
    let visible = call.table.row(row).keys(kernel.ty(attend.cache).every, None, false);
    let list = &list[list.partition_point(|&entry| entry < visible.start as f32)..];
    (list.len() < visible.len()).then_some(list)
}

/// What a thread keeps from one task to the next, so that it allocates nothing.
#[derive(Default)]
struct Scratch {
    queries: Vec<Query>,
    /// The current page, if it is one of chosen keys. Words keep its floats aligned.
    gathered: Vec<u32>,
    /// Its values, if the cache is latent.
    latent_values: Vec<u32>,
    /// Its keys' entries in the cache, if a formula needs them.
    entries: Vec<f32>,
    terms: Terms,
    /// The current page in bf16, if the cache has 8 bits.
    expanded: Vec<u16>,
    /// The queries as f32, where the product takes that.
    widened: Vec<f32>,
    scores: Vec<f32>,
    weights: Vec<u16>,
    sums: Vec<f32>,
    /// The queries that see the current page, and their operands in the current product.
    active: Vec<usize>,
    inputs: Vec<*const u8>,
    outputs: Vec<*mut f32>,
}

/// One head of one row, with its softmax so far.
struct Query {
    /// `row * heads + head`.
    at: usize,
    row: usize,
    /// Entries of the cache, or places among the chosen ones.
    keys: Range<usize>,
    softmax: Softmax,
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

/// Some query heads of some rows of one sequence, against one KV head.
struct Task<'a> {
    kernel: &'a Kernel,
    attend: &'a Attend,
    call: &'a Call<'a>,
    cache: CacheShape,
    head: usize,
    rows: Range<usize>,
    /// The entries that it sees, if it has one row that does not see all.
    chosen: Option<&'a [f32]>,
    queries: Range<usize>,
    scratch: &'a mut Scratch,
}

/// The keys and values of one head in one page, as tiles of floats.
#[derive(Clone, Copy)]
struct Page {
    keys: *const u8,
    values: *const u8,
    first_position: usize,
    /// The slots that are multiplied, in whole strips.
    slots: usize,
}

impl Vectorized for Task<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(mut self) {
        let page_slots = self.cache.page;
        // SAFETY: `S` is present, and the task's promises are those of `run`. A page is used only until the next is opened.
        unsafe {
            self.start();
            let start = self.scratch.queries.iter().map(|query| query.keys.start).min().unwrap_or(0);
            let end = self.scratch.queries.iter().map(|query| query.keys.end).max().unwrap_or(0);
            let sequence = self.call.table.row(self.rows.start);
            for nth in start / page_slots..end.div_ceil(page_slots) {
                self.find_active(nth * page_slots..(nth + 1) * page_slots);
                if self.scratch.active.is_empty() {
                    continue;
                }
                let page = self.open_page(&sequence, nth, end);
                self.score(page);
                self.apply_formula(page);
                self.weigh::<S>(page);
                self.add_values(page);
            }
            self.finish();
        }
    }
}

/// The stages of a task, in their order. Each unsafe one needs the promises of [`run`], and the stages before it.
impl Task<'_> {
    /// Whether the products take their vectors as bf16. Otherwise they take f32.
    #[inline(always)]
    fn takes_pairs(&self) -> bool {
        self.call.isa.takes_pairs() && !self.cache.kv.is_wide()
    }

    /// Whether the queries are stored as bf16, and taken as f32.
    #[inline(always)]
    fn widens_queries(&self) -> bool {
        !self.call.isa.takes_pairs() && !self.cache.kv.is_wide()
    }

    /// Lists the queries, and makes room for their scores and sums.
    #[inline(always)]
    unsafe fn start(&mut self) {
        let Task { kernel, attend, call, cache, .. } = *self;
        let widens_queries = self.widens_queries();
        let Scratch { queries, widened, scores, weights, sums, .. } = self.scratch;
        let ty = kernel.ty(attend.queries);
        queries.clear();
        for row in self.rows.clone() {
            let visible = call.table.row(row).keys(cache.every, attend.window, attend.ahead);
            let keys = self.chosen.map_or(visible, |chosen| 0..chosen.len());
            queries.extend(self.queries.clone().map(|query| Query {
                at: row * ty.vectors + query,
                keys: keys.clone(),
                row,
                softmax: Softmax::empty(cache.kv),
            }));
        }
        if widens_queries {
            let floats = ty.pitch() / 2;
            widened.resize(queries.len() * floats, 0.0);
            for (query, widened) in queries.iter().zip(widened.chunks_mut(floats)) {
                let stored = call.address(attend.queries).wrapping_add(query.at * ty.pitch());
                // SAFETY: the buffer has this query, with its padding.
                unsafe { widen::vectors(call.isa, stored, widened) };
            }
        }
        scores.resize(queries.len() * cache.page, 0.0);
        weights.resize(queries.len() * cache.page, 0);
        sums.clear();
        sums.resize(queries.len() * cache.padded_read_width(), 0.0);
    }

    /// Finds the queries that see any of these positions.
    #[inline(always)]
    fn find_active(&mut self, positions: Range<usize>) {
        let Scratch { queries, active, .. } = self.scratch;
        let sees = |&at: &usize| queries[at].keys.start < positions.end && queries[at].keys.end > positions.start;
        active.clear();
        active.extend((0..queries.len()).filter(sees));
    }

    /// The head's part of the sequence's nth page.
    #[inline(always)]
    unsafe fn stored<'p>(&self, sequence: &Row, nth: usize) -> &'p [u8] {
        let Task { attend, call, cache, head, .. } = *self;
        let found = call.table.page(sequence, nth, cache.pool, cache.pools);
        let start = call.address(attend.cache).wrapping_add(found * cache.page_bytes() + head * cache.head_bytes());
        // SAFETY: the cache has this page, and no launch writes it now.
        unsafe { std::slice::from_raw_parts(start, cache.head_bytes()) }
    }

    /// Copies some entries into a page, and the last of them again until it has so many `slots`.
    #[inline(always)]
    unsafe fn gather<'p>(&mut self, sequence: &Row, entries: &[f32], slots: usize) -> &'p [u8] {
        let cache = self.cache;
        let newest = sequence.keys(cache.every, None, false).end - 1;
        self.scratch.gathered.resize(cache.head_bytes() / 4, 0);
        for slot in 0..slots {
            let entry = (entries[slot.min(entries.len() - 1)] as usize).min(newest);
            // SAFETY: the row sees this entry, so the sequence has its page.
            let from = Slot { head: unsafe { self.stored(sequence, entry / cache.page) }, slot: entry % cache.page };
            pages::copy_slot(&cache, from, Slot { head: bytemuck::cast_slice_mut(&mut self.scratch.gathered), slot });
        }
        // SAFETY: these are the scratch's own bytes, which stay until the next page is opened.
        unsafe { std::slice::from_raw_parts(self.scratch.gathered.as_ptr().cast(), cache.head_bytes()) }
    }

    /// The nth page of the task's keys, of which none from `end` on is needed.
    #[inline(always)]
    unsafe fn open_page(&mut self, sequence: &Row, nth: usize, end: usize) -> Page {
        let cache = self.cache;
        let first_position = nth * cache.page;
        let slots = (end - first_position).min(cache.page).next_multiple_of(STRIP);
        // SAFETY: the task's keys are ones that its rows see.
        let mut floats = unsafe {
            match self.chosen {
                Some(chosen) => self.gather(sequence, &chosen[first_position..], slots),
                None => self.stored(sequence, nth),
            }
        };
        let Scratch { expanded, latent_values, entries, .. } = self.scratch;
        if cache.kv == Kv::Q8 {
            expanded.resize(cache.head_elements(), 0);
            crate::kv::expand(&cache, floats, slots, expanded);
            floats = bytemuck::cast_slice(expanded);
        }
        let column_bytes = cache.kv.float().bytes() * cache.page;
        let (keys, mut values) = floats.split_at(column_bytes * cache.padded_key_width());
        if cache.latent_width > 0 {
            latent_values.resize(column_bytes * cache.padded_read_width() / 4, 0);
            pages::latent_values(&cache, keys, slots, bytemuck::cast_slice_mut(latent_values));
            values = bytemuck::cast_slice(latent_values);
        }
        if self.attend.score.is_some() {
            let entry =
                |place: usize| self.chosen.and_then(|chosen| chosen.get(place).copied()).unwrap_or(place as f32);
            entries.clear();
            entries.extend((first_position..first_position + slots).map(entry));
        }
        Page { keys: keys.as_ptr(), values: values.as_ptr(), first_position, slots }
    }

    /// Multiplies the active queries by the page's keys.
    #[inline(always)]
    unsafe fn score(&mut self, page: Page) {
        let Task { kernel, attend, call, cache, .. } = *self;
        let widens_queries = self.widens_queries();
        let Scratch { queries, widened, scores, active, inputs, outputs, .. } = self.scratch;
        let pitch = kernel.ty(attend.queries).pitch();
        let stored = call.address(attend.queries).cast_const();
        inputs.clear();
        if widens_queries {
            inputs.extend(active.iter().map(|&at| widened[at * (pitch / 2)..].as_ptr().cast::<u8>()));
        } else {
            inputs.extend(active.iter().map(|&at| stored.wrapping_add(queries[at].at * pitch)));
        }
        pointers(outputs, active, scores.as_mut_ptr(), cache.page);
        let panel = Panel {
            tile_bytes: cache.kv.float().bytes() * TILE * cache.padded_key_width(),
            weights: page.keys,
            tiles: 0..page.slots / TILE,
            inputs,
            outputs,
            width: page.slots,
            accumulate: false,
        };
        // SAFETY: the page has `slots` keys as tiles, and each query has a page of scores.
        unsafe { multiply(call, cache.kv, cache.key_width, &panel) };
    }

    /// Replaces the active queries' products by the scores that the attention's formula gives, if it has one.
    #[inline(always)]
    unsafe fn apply_formula(&mut self, page: Page) {
        let Task { kernel, attend, call, cache, .. } = *self;
        let Some(score) = &attend.score else { return };
        let Scratch { queries, scores, active, entries, terms, .. } = self.scratch;
        let heads = kernel.ty(attend.queries).vectors;
        // SAFETY: the buffer has these constants.
        let constants = score.constants.map(|table| unsafe { call.floats(table, 0, kernel.ty(table).0) });
        for &at in active.iter() {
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
            terms.evaluate(&score.formula, &query, entries, &mut scores[at * cache.page..][..page.slots]);
        }
    }

    /// Takes the scores into each query's softmax, which turns them into weights and rescales the sums so far.
    #[inline(always)]
    unsafe fn weigh<S: Simd>(&mut self, page: Page) {
        let Task { attend, cache, .. } = *self;
        // A formula has taken the scale in already.
        let scale = if attend.score.is_some() { 1.0 } else { attend.scale.get() };
        let takes_pairs = self.takes_pairs();
        let Scratch { queries, scores, weights, sums, active, .. } = self.scratch;
        let Page { first_position, slots, .. } = page;
        let width = cache.padded_read_width();
        for &at in active.iter() {
            let scores = &mut scores[at * cache.page..][..slots];
            let Query { ref keys, ref mut softmax, .. } = queries[at];
            let seen = keys.start.saturating_sub(first_position)..keys.end - first_position;
            let sums = &mut sums[at * width..][..width];
            // SAFETY: `S` is present.
            unsafe { softmax.absorb::<S>(scores, scale, seen, sums) };
            if takes_pairs {
                for (weight, score) in weights[at * cache.page..][..slots].iter_mut().zip(&*scores) {
                    *weight = (score.to_bits() >> 16) as u16;
                }
            }
        }
    }

    /// Adds the page's values to each query's sums, by its weights.
    #[inline(always)]
    unsafe fn add_values(&mut self, page: Page) {
        let Task { call, cache, .. } = *self;
        let takes_pairs = self.takes_pairs();
        let element_bytes = cache.kv.float().bytes();
        let Scratch { scores, weights, sums, active, inputs, outputs, .. } = self.scratch;
        let width = cache.padded_read_width();
        inputs.clear();
        if takes_pairs {
            inputs.extend(active.iter().map(|&at| weights[at * cache.page..].as_ptr().cast::<u8>()));
        } else {
            inputs.extend(active.iter().map(|&at| scores[at * cache.page..].as_ptr().cast::<u8>()));
        }
        pointers(outputs, active, sums.as_mut_ptr(), width);
        let panel = Panel {
            weights: page.values,
            tile_bytes: element_bytes * TILE * cache.page,
            tiles: 0..width / TILE,
            inputs,
            outputs,
            width,
            accumulate: true,
        };
        // SAFETY: the values are `width` rows of one page, and each query has `width` sums.
        unsafe { multiply(call, cache.kv, page.slots, &panel) };
    }

    /// Stores each query's sums, divided by its softmax's total, and its log-sum-exp if that is wanted.
    #[inline(always)]
    unsafe fn finish(&self) {
        let Task { kernel, attend, call, cache, .. } = *self;
        let Scratch { queries, sums, .. } = &*self.scratch;
        let Output::Whole(whole) = attend.output else { unreachable!("the CPU does not split attention") };
        let heads = kernel.ty(attend.queries).vectors;
        let width = cache.read_width();
        for (query, sums) in queries.iter().zip(sums.chunks(cache.padded_read_width())) {
            let row_start = query.row * result_len(heads, width, attend.gives_lse);
            let head = query.at % heads;
            // SAFETY: the output has `width` floats for each query, and this one is ours alone.
            let output = unsafe { call.floats_mut(whole, row_start + head * width, width) };
            let total = if query.keys.is_empty() { 1.0 } else { query.softmax.total() };
            output.iter_mut().zip(sums).for_each(|(output, sum)| *output = sum / total);
            if attend.gives_lse {
                // SAFETY: a row's results are followed by one float for each head.
                let lse = unsafe { call.floats_mut(whole, row_start + heads * width + head, 1) };
                lse[0] = if query.keys.is_empty() { EMPTY_LSE } else { query.softmax.log_sum_exp() };
            }
        }
    }
}

/// # Safety
/// As for [`Panel`], with tiles of so many `columns` of the cache's floats.
#[inline(always)]
unsafe fn multiply(call: &Call, kv: Kv, columns: usize, panel: &Panel) {
    // SAFETY: each product is the one for its float.
    unsafe {
        match kv.float() {
            Float::Bf16 => call.isa.run((Pairs(columns.div_ceil(2)), panel)),
            wide => call.isa.run((Columns(wide, columns), panel)),
        }
    }
}

fn pointers(list: &mut Vec<*mut f32>, active: &[usize], all: *mut f32, each: usize) {
    list.clear();
    list.extend(active.iter().map(|&at| all.wrapping_add(at * each)));
}
