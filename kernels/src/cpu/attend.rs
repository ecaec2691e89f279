//! Attention, one page of keys at a time, with a running softmax.
//!
//! Pages are aligned to absolute positions, and a key that a query does not see adds an exact zero, so a query's bits do
//! not depend on the others in its tile. A page holds keys and values as bf16 tiles, which makes both products panels.

use std::cell::RefCell;
use std::ops::Range;

use hipc_ir::primitive::attend::Attend;
use hipc_ir::tape::{CacheShape, Kernel, Kv, STRIP};

use super::floats::Pairs;
use super::panel::Panel;
use super::simd::{Simd, Vectorized};
use super::softmax::Softmax;
use super::{Call, widen};
use crate::layout::TILE;

/// Queries that share one read of the keys.
const TILE_QUERIES: usize = 96;

/// Where element `column` of `row` stands in bf16 tiles of `columns`.
#[inline(always)]
pub(crate) fn tiled(row: usize, column: usize, columns: usize) -> usize {
    row / TILE * TILE * columns + column / 2 * 2 * TILE + row % TILE * 2 + column % 2
}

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
            let last = (first..end).find(|&row| call.table.row(row).pages != sequence).unwrap_or(end);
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
                    queries: queries.clone(),
                    scratch: &mut scratch,
                })
            };
            SCRATCH.set(scratch);
            first = last;
        }
    });
}

/// What a thread keeps from one task to the next, so that it allocates nothing.
#[derive(Default)]
struct Scratch {
    queries: Vec<Query>,
    /// The current page in bf16, if the cache has 8 bits.
    expanded: Vec<u16>,
    /// The queries as f32, where the product takes that.
    widened: Vec<f32>,
    scores: Vec<f32>,
    weights: Vec<u16>,
    sums: Vec<f32>,
    /// The queries that see the current page, and their operands for each product.
    active: Vec<usize>,
    inputs: [Vec<*const u8>; 2],
    outputs: [Vec<*mut f32>; 2],
}

/// One head of one row, with its softmax so far.
struct Query {
    /// `row * heads + head`.
    at: usize,
    row: usize,
    keys: Range<usize>,
    softmax: Softmax,
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

/// Some query heads of some rows of one sequence, against one K/V head.
struct Task<'a> {
    kernel: &'a Kernel,
    attend: &'a Attend,
    call: &'a Call<'a>,
    cache: CacheShape,
    head: usize,
    rows: Range<usize>,
    queries: Range<usize>,
    scratch: &'a mut Scratch,
}

impl Vectorized for Task<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let Task { kernel, attend, call, cache, head, .. } = self;
        let Scratch { queries, expanded, widened, scores, weights, sums, active, inputs, outputs } = self.scratch;
        let ty = kernel.ty(attend.queries);
        let page = cache.page;
        let width = cache.padded_value_width();
        queries.clear();
        for row in self.rows.clone() {
            let keys = call.table.row(row).keys(attend.window, attend.ahead);
            queries.extend(self.queries.clone().map(|query| Query {
                at: row * ty.vectors + query,
                keys: keys.clone(),
                row,
                softmax: Softmax::EMPTY,
            }));
        }
        let pairs = call.isa.takes_pairs();
        let floats = ty.pitch() / 2;
        let stored = |query: &Query| call.address(attend.queries).wrapping_add(query.at * ty.pitch()).cast_const();
        if !pairs {
            widened.resize(queries.len() * floats, 0.0);
            for (query, widened) in queries.iter().zip(widened.chunks_mut(floats)) {
                // SAFETY: the buffer has this query, with its padding.
                unsafe { widen::vectors(call.isa, stored(query), widened) };
            }
        }
        scores.resize(queries.len() * page, 0.0);
        weights.resize(queries.len() * page, 0);
        sums.clear();
        sums.resize(queries.len() * width, 0.0);
        let (start, end) = queries
            .iter()
            .fold((usize::MAX, 0), |(start, end), query| (query.keys.start.min(start), query.keys.end.max(end)));
        let sequence = call.table.row(self.rows.start);

        for nth in start / page..end.div_ceil(page) {
            let base = nth * page;
            active.clear();
            active.extend(
                (0..queries.len()).filter(|&at| queries[at].keys.start < base + page && queries[at].keys.end > base),
            );
            if active.is_empty() {
                continue;
            }
            let found = call.table.page(&sequence, nth, cache.pool, cache.pools);
            let count = (end - base).min(page).next_multiple_of(STRIP);
            let mut keys =
                call.address(attend.cache).wrapping_add(found * cache.page_bytes() + head * cache.head_bytes());
            if cache.kv == Kv::Q8 {
                expanded.resize(cache.head_elements(), 0);
                // SAFETY: the cache has this page, and no launch writes it now.
                crate::kv::expand(
                    &cache,
                    unsafe { std::slice::from_raw_parts(keys, cache.head_bytes()) },
                    count,
                    expanded,
                );
                keys = expanded.as_mut_ptr().cast();
            }
            inputs[0].clear();
            inputs[0].extend(
                active
                    .iter()
                    .map(|&at| if pairs { stored(&queries[at]) } else { widened[at * floats..].as_ptr().cast() }),
            );
            pointers(&mut outputs[0], active, scores.as_mut_ptr(), page);
            let panel = Panel {
                tile_bytes: 2 * TILE * cache.padded_key_width(),
                weights: keys,
                tiles: 0..count / TILE,
                inputs: &inputs[0],
                outputs: &outputs[0],
                width: count,
                accumulate: false,
            };
            // SAFETY: the page has `count` keys as tiles, and each query has a page of scores.
            unsafe { call.isa.run((Pairs(cache.key_width.div_ceil(2)), &panel)) };

            for &at in active.iter() {
                let scores = &mut scores[at * page..][..count];
                let weights = &mut weights[at * page..][..count];
                let Query { row, ref keys, ref mut softmax, .. } = queries[at];
                let only = attend.only.map(|only| {
                    let len = kernel.ty(only).width;
                    // SAFETY: the buffer has a count and then positions, for each row.
                    let list = unsafe { call.floats(only, row * len, len) };
                    &list[1..=(list[0] as usize).min(len - 1)]
                });
                let seen = keys.start.saturating_sub(base)..keys.end - base;
                let sums = &mut sums[at * width..][..width];
                // SAFETY: `S` is present.
                unsafe { softmax.absorb::<S>(scores, attend.scale.get(), seen, only.map(|only| (only, base)), sums) };
                if pairs {
                    weights
                        .iter_mut()
                        .zip(&*scores)
                        .for_each(|(weight, score)| *weight = (score.to_bits() >> 16) as u16);
                }
            }

            inputs[1].clear();
            inputs[1].extend(active.iter().map(|&at| {
                if pairs { weights[at * page..].as_ptr().cast::<u8>() } else { scores[at * page..].as_ptr().cast() }
            }));
            pointers(&mut outputs[1], active, sums.as_mut_ptr(), width);
            let panel = Panel {
                weights: keys.wrapping_add(2 * page * cache.padded_key_width()),
                tile_bytes: 2 * TILE * page,
                tiles: 0..width / TILE,
                inputs: &inputs[1],
                outputs: &outputs[1],
                width,
                accumulate: true,
            };
            // SAFETY: the values follow the keys as `width` rows of one page, and each query has `width` sums.
            unsafe { call.isa.run((Pairs(count / 2), &panel)) };
        }

        for (query, sums) in queries.iter().zip(sums.chunks(width)) {
            // SAFETY: the output has `value_width` floats for each query, and this one is ours alone.
            let output = unsafe { call.floats_mut(attend.output, query.at * cache.value_width, cache.value_width) };
            let total = query.softmax.total();
            output.iter_mut().zip(sums).for_each(|(output, sum)| *output = sum / total);
        }
    }
}

fn pointers(list: &mut Vec<*mut f32>, active: &[usize], all: *mut f32, each: usize) {
    list.clear();
    list.extend(active.iter().map(|&at| all.wrapping_add(at * each)));
}
