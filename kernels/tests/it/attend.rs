//! Attention over pages that are out of order.

use std::ops::Range;

use fastrand::Rng;
use hipc_ir::op::Real;
use hipc_ir::primitive::attend::{Attend, Output};
use hipc_ir::table::Row;
use hipc_ir::tape::{CacheShape, Encoding, Kv, Operand, RowType, Type, Work};
use hipc_kernels::codec::{decode, encode};
use hipc_kernels::cpu::Isa;
use hipc_kernels::kv;
use hipc_kernels::layout::Order;

use crate::support::*;

const SCALE: f32 = 0.9;
const CACHE: CacheShape = CacheShape {
    heads: 2,
    key_width: 64,
    value_width: 64,
    latent_width: 0,
    every: 1,
    window: None,
    page: 64,
    pool: 0,
    pools: 1,
    kv: Kv::Bf16,
};

/// Queries at some positions of one sequence.
struct Case {
    cache: CacheShape,
    /// Query heads for each KV head.
    group: usize,
    positions: Range<usize>,
    /// What multiplies the keys at a position.
    key_size: fn(usize) -> f32,
}

const SHORT: Case = Case { cache: CACHE, group: 3, positions: 0..150, key_size: |_| 1.0 };
/// Its queries stand on both sides of the end of a segment of keys, with two whole ones before that.
const LONG: Case =
    Case { cache: CacheShape { heads: 1, key_width: 32, value_width: 32, ..CACHE }, positions: 1531..1541, ..SHORT };

/// A cache that has every position of a case.
struct Filled {
    pages: Vec<u8>,
    page_table: Vec<u32>,
    /// Each position's keys and then its values, as the cache gives them back.
    slots: Vec<Vec<f32>>,
}

impl Case {
    fn fill(&self, random: &mut Rng) -> Filled {
        let cache @ CacheShape { heads, key_width, value_width, page, .. } = self.cache;
        let mut page_table = Vec::from_iter(0..self.positions.end.div_ceil(page) as u32);
        page_table.rotate_right(1);
        let mut pages = vec![0; page_table.len() * cache.page_bytes()];
        let mut slots = Vec::new();
        for position in 0..self.positions.end {
            let mut keys = noise(random, heads * key_width);
            keys.iter_mut().for_each(|key| *key *= (self.key_size)(position));
            let values = noise(random, heads * value_width);
            let own = &mut pages[page_table[position / page] as usize * cache.page_bytes()..];
            // SAFETY: a whole page starts there.
            unsafe { kv::write(&cache, Order::Tiles, own.as_mut_ptr(), position % page, &keys, &values) };
            let stored = kv::read(&cache, Order::Tiles, own, position % page);
            let written = Vec::from_iter(keys.iter().chain(&values).map(|&value| f64::from(value)));
            assert!(distance(&stored, &written) < 1e-2, "position {position} is not read as it was written");
            slots.push(stored);
        }
        Filled { pages, page_table, slots }
    }

    /// Attention in f64, for the nth query of the case.
    fn expected(&self, slots: &[Vec<f32>], nth: usize, query: &[f32]) -> Vec<f64> {
        let CacheShape { heads, key_width, value_width, window, .. } = self.cache;
        let end = self.positions.start + nth / (heads * self.group) + 1;
        let head = nth / self.group % heads;
        let seen = &slots[window.map_or(0, |window| end.saturating_sub(window))..end];
        let score = |slot: &Vec<f32>| {
            let terms = query.iter().zip(&slot[head * key_width..]).map(|(&q, &k)| f64::from(q) * f64::from(k));
            f64::from(SCALE) * terms.sum::<f64>()
        };
        let best = seen.iter().map(score).fold(f64::MIN, f64::max);
        let weights = Vec::from_iter(seen.iter().map(|slot| (score(slot) - best).exp()));
        let total: f64 = weights.iter().sum();
        let mixed = |at: usize| {
            let values = seen.iter().map(|slot| f64::from(slot[heads * key_width + head * value_width + at]));
            values.zip(&weights).map(|(value, weight)| value * weight).sum::<f64>() / total
        };
        (0..value_width).map(mixed).collect()
    }

    fn check(&self) {
        let cache @ CacheShape { heads, key_width, value_width, window, .. } = self.cache;
        let random = &mut Rng::with_seed(1);
        let encoding = if cache.kv.is_wide() { Encoding::F32 } else { Encoding::Bf16 };
        let form = RowType { encoding, vectors: heads * self.group, width: key_width };
        let queries =
            Vec::from_iter(self.positions.clone().flat_map(|_| encode(form, &noise(random, form.elements()))));
        let Filled { pages, page_table, slots } = self.fill(random);
        let output = RowType::f32(form.vectors * value_width);
        let attend = |how: (Isa, usize), rows: usize| -> Vec<f32> {
            let batch = |(nth, queries): (usize, &[u8])| {
                let first = self.positions.start + nth * rows;
                let row = |at: usize| Row { keys_end: (first + at + 1) as u32, ..Row::default() };
                let rows = Vec::from_iter((0..queries.len() / form.row_bytes()).map(row));
                let work = Attend {
                    lists: 0,
                    score: None,
                    gives_lse: false,
                    queries: Operand::new(0),
                    cache: Operand::new(1),
                    output: Output::Whole(Operand::new(2)),
                    scale: Real::new(SCALE),
                    window,
                    ahead: false,
                    reach: None,
                    only: None,
                };
                let buffers = [(Type::Rows(form), queries), (Type::Cache(cache), &pages[..])];
                // SAFETY: the queries have the keys' width, and the pages hold every position.
                unsafe { launch(how, Work::Attend(work), &buffers, Type::Rows(output), &rows, &page_table) }
            };
            queries.chunks(rows * form.row_bytes()).enumerate().flat_map(batch).collect()
        };

        let single = attend((Isa::best(), 1), 1);
        // But for a wide cache, the weights are rounded to bf16.
        let limit = if cache.kv.is_wide() { 2e-5 } else { 4e-3 };
        for (nth, (query, found)) in
            decode(form, &queries).chunks(key_width).zip(single.chunks(value_width)).enumerate()
        {
            let distance = distance(found, &self.expected(&slots, nth, query));
            assert!(distance < limit, "query {nth}: {distance}");
        }
        for isa in Isa::available() {
            for (rows, threads) in [(1, 4), (3, 1), (4, 32), (self.positions.len(), 2)] {
                assert!(
                    bits(&attend((isa, threads), rows)) == bits(&single),
                    "{rows} rows, {threads} threads, {isa:?}"
                );
            }
        }
    }
}

#[test]
fn full_attention_is_right_and_has_the_same_bits_everywhere() {
    SHORT.check();
}

#[test]
fn so_is_a_window_with_ragged_heads() {
    let cache = CacheShape { heads: 1, key_width: 41, value_width: 24, window: Some(37), ..CACHE };
    Case { cache, group: 8, ..SHORT }.check();
}

#[test]
fn so_are_keys_that_threads_share_in_every_format() {
    for kv in [Kv::Bf16, Kv::F16, Kv::F32, Kv::Q8] {
        Case { cache: CacheShape { kv, ..LONG.cache }, ..LONG }.check();
    }
}

/// Its first key moves into the next segment as the queries go on.
#[test]
fn so_is_a_window_over_several_segments() {
    Case { cache: CacheShape { window: Some(1023), ..LONG.cache }, ..LONG }.check();
}

#[test]
fn so_are_pages_that_are_small_or_larger_than_a_segment() {
    for page in [32, 1024] {
        Case { cache: CacheShape { page, ..LONG.cache }, ..LONG }.check();
    }
}

/// The best score so far is passed again and again, or never, and by more than a float's exponent could hold.
#[test]
fn so_are_scores_that_grow_or_shrink_along_the_keys() {
    Case { key_size: |position| position as f32 / 30.0, ..LONG }.check();
    Case { key_size: |position| 50.0 / (1.0 + position as f32 / 10.0), ..LONG }.check();
}
