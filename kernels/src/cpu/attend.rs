//! Attention, one page of keys at a time, with a running softmax.
//!
//! Pages are aligned to absolute positions, and a key that a query does not see adds an exact zero, so a query's bits do
//! not depend on the others in its tile. A page holds keys and values as bf16 tiles, which makes both products panels.

use std::cell::RefCell;
use std::ops::Range;

use hipc_ir::tape::{Attend, CacheShape, Kernel, Kv, STEP};

use super::panel::{Panel, Tiles};
use super::simd::{Simd, Vectorized};
use super::{Call, math};
use crate::layout::TILE;

/// Queries that share one pass over the keys.
const TILE_QUERIES: usize = 96;

/// Where element `column` of `row` stands in bf16 tiles of `columns`.
#[inline(always)]
pub(crate) fn tiled(row: usize, column: usize, columns: usize) -> usize {
    row / TILE * TILE * columns + column / 2 * 2 * TILE + row % TILE * 2 + column % 2
}

/// # Safety
/// As for [`super::Prepared::run`].
pub(super) unsafe fn run(kernel: &Kernel, attend: &Attend, call: &Call, rows: usize) {
    let cache = kernel.cache(attend.cache);
    let group = kernel.form(attend.queries).vectors / cache.heads;
    let tile_rows = (TILE_QUERIES / group).max(1);
    let tiles = rows.div_ceil(tile_rows);
    // With fewer tiles and heads than threads, a group's queries are shared out too.
    let slices = call.threads.count().div_ceil((tiles * cache.heads).max(1)).min(group);
    call.threads.run(tiles * cache.heads * slices, &|task| {
        // Later rows see more keys, so they go first.
        let (tile, head, slice) = (tiles - 1 - task / slices / cache.heads, task / slices % cache.heads, task % slices);
        let queries = head * group + slice * group / slices..head * group + (slice + 1) * group / slices;
        let (mut first, end) = (tile * tile_rows, rows.min((tile + 1) * tile_rows));
        while first < end {
            let sequence = call.table.row(first).pages;
            let last = (first..end).find(|&row| call.table.row(row).pages != sequence).unwrap_or(end);
            let mut scratch = SCRATCH.take();
            // SAFETY: the caller's promises hold, and no other task has these rows and heads.
            unsafe {
                call.isa.run(Pass {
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

#[derive(Default)]
struct Scratch {
    queries: Vec<Query>,
    /// The current page in bf16, if the cache has 8 bits.
    expanded: Vec<u16>,
    scores: Vec<f32>,
    weights: Vec<u16>,
    sums: Vec<f32>,
    /// The queries that see the current page, and their operands for each product.
    active: Vec<usize>,
    inputs: [Vec<*const u8>; 2],
    outputs: [Vec<*mut f32>; 2],
}

struct Query {
    /// `row * heads + head`.
    at: usize,
    keys: Range<usize>,
    largest: f32,
    total: f32,
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

/// Some query heads of some rows of one sequence, against one K/V head.
struct Pass<'a> {
    kernel: &'a Kernel,
    attend: &'a Attend,
    call: &'a Call<'a>,
    cache: CacheShape,
    head: usize,
    rows: Range<usize>,
    queries: Range<usize>,
    scratch: &'a mut Scratch,
}

impl Vectorized for Pass<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let Pass { kernel, attend, call, cache, head, .. } = self;
        let Scratch { queries, expanded, scores, weights, sums, active, inputs, outputs } = self.scratch;
        let (form, page, width) = (kernel.form(attend.queries), cache.page, cache.padded_value_width());
        queries.clear();
        for row in self.rows.clone() {
            let keys = call.table.row(row).keys(attend.window, attend.ahead);
            queries.extend(self.queries.clone().map(|query| Query {
                at: row * form.vectors + query,
                keys: keys.clone(),
                largest: f32::MIN,
                total: 0.0,
            }));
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
            let (found, count) = (
                call.table.page(&sequence, nth, cache.pool, cache.pools),
                (end - base).min(page).next_multiple_of(STEP),
            );
            let mut keys = call.args[attend.cache].wrapping_add(found * cache.page_bytes() + head * cache.head_bytes());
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
                    .map(|&at| call.args[attend.queries].wrapping_add(queries[at].at * form.pitch()).cast_const()),
            );
            pointers(&mut outputs[0], active, scores.as_mut_ptr(), page);
            let kind =
                Tiles::Bf16 { tile_bytes: 2 * TILE * cache.padded_key_width(), pairs: cache.key_width.div_ceil(2) };
            let panel = Panel {
                kind,
                weights: keys,
                tiles: 0..count / TILE,
                inputs: &inputs[0],
                outputs: &outputs[0],
                width: count,
                accumulate: false,
            };
            // SAFETY: the page has `count` keys as tiles, and each query has a page of scores.
            unsafe { call.isa.run(&panel) };

            for &at in active.iter() {
                let (scores, weights) = (&mut scores[at * page..][..count], &mut weights[at * page..][..count]);
                let row = queries[at].at / form.vectors;
                let only = attend.only.map(|only| {
                    let len = kernel.form(only).width;
                    // SAFETY: the buffer has a count and then positions, for each row.
                    let list = unsafe { std::slice::from_raw_parts(call.args[only].cast::<f32>().add(row * len), len) };
                    &list[1..=(list[0] as usize).min(len - 1)]
                });
                queries[at].absorb(base, only, attend.scale.get(), scores, weights, &mut sums[at * width..][..width]);
            }

            inputs[1].clear();
            inputs[1].extend(active.iter().map(|&at| weights[at * page..].as_ptr().cast::<u8>()));
            pointers(&mut outputs[1], active, sums.as_mut_ptr(), width);
            let (kind, values) = (
                Tiles::Bf16 { tile_bytes: 2 * TILE * page, pairs: count / 2 },
                keys.wrapping_add(2 * page * cache.padded_key_width()),
            );
            let panel = Panel {
                kind,
                weights: values,
                tiles: 0..width / TILE,
                inputs: &inputs[1],
                outputs: &outputs[1],
                width,
                accumulate: true,
            };
            // SAFETY: the values follow the keys as `width` rows of one page, and each query has `width` sums.
            unsafe { call.isa.run(&panel) };
        }

        for (query, sums) in queries.iter().zip(sums.chunks(width)) {
            // SAFETY: the output has `value_width` floats for each query, and this one is ours alone.
            let output = unsafe {
                std::slice::from_raw_parts_mut(
                    call.args[attend.output].cast::<f32>().add(query.at * cache.value_width),
                    cache.value_width,
                )
            };
            output.iter_mut().zip(sums).for_each(|(output, sum)| *output = sum / query.total);
        }
    }
}

fn pointers(list: &mut Vec<*mut f32>, active: &[usize], all: *mut f32, each: usize) {
    list.clear();
    list.extend(active.iter().map(|&at| all.wrapping_add(at * each)));
}

impl Query {
    /// Turns a page's scores into weights, and rescales the sums so far if the largest score has grown.
    #[inline(always)]
    fn absorb(
        &mut self,
        base: usize,
        only: Option<&[f32]>,
        scale: f32,
        scores: &mut [f32],
        weights: &mut [u16],
        sums: &mut [f32],
    ) {
        let (from, to) = (self.keys.start.saturating_sub(base) as u32, (self.keys.end - base) as u32);
        for (key, score) in (0u32..).zip(scores.iter_mut()) {
            *score = if key >= from && key < to { *score * scale } else { f32::NEG_INFINITY };
        }
        if let Some(only) = only {
            let mut chosen =
                only[only.partition_point(|&key| key < base as f32)..].iter().map(|&key| key as usize).peekable();
            for (key, score) in (base..).zip(scores.iter_mut()) {
                *score = chosen.next_if_eq(&key).map_or(f32::NEG_INFINITY, |_| *score);
            }
        }
        // A NaN is passed over here, and comes back as a weight.
        let largest = math::fold(scores, self.largest, |score| score, |a, b| if b > a { b } else { a });
        if largest > self.largest {
            let shrink = math::exp(self.largest - largest);
            sums.iter_mut().for_each(|sum| *sum *= shrink);
            (self.largest, self.total) = (largest, self.total * shrink);
        }
        for (score, weight) in scores.iter_mut().zip(weights) {
            *weight = math::to_bf16(math::exp(*score - largest));
            *score = math::from_bf16(*weight);
        }
        self.total += math::fold(scores, 0.0, |weight| weight, |a, b| a + b);
    }
}
