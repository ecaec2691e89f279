//! Attention over pages that are out of order.

use fastrand::Rng;
use hipc_ir::op::Real;
use hipc_ir::primitive::attend::{Attend, Output};
use hipc_ir::table::Row;
use hipc_ir::tape::{CacheShape, Encoding, Kv, Operand, RowType, Type, Work};
use hipc_kernels::codec::{decode, encode, from_bf16, to_bf16};
use hipc_kernels::cpu::Isa;
use hipc_kernels::kv;
use hipc_kernels::layout::Order;

use crate::support::*;

const PAGES: [u32; 3] = [2, 0, 1];
const POSITIONS: usize = 150;
const SCALE: f32 = 0.9;

fn check(cache: CacheShape, group: usize) {
    let CacheShape { heads, key_width, value_width, window, page, .. } = cache;
    let random = &mut Rng::with_seed(1);
    let form = RowType { encoding: Encoding::Bf16, vectors: heads * group, width: key_width };
    let queries = Vec::from_iter((0..POSITIONS).flat_map(|_| encode(form, &noise(random, form.elements()))));
    let mut pages = vec![0; PAGES.len() * cache.page_bytes()];
    let mut slots = Vec::new();
    for position in 0..POSITIONS {
        let rounded = |value| from_bf16(to_bf16(value));
        let entries = Vec::from_iter(noise(random, heads * (key_width + value_width)).into_iter().map(rounded));
        let own = &mut pages[PAGES[position / page] as usize * cache.page_bytes()..];
        let (keys, values) = entries.split_at(heads * key_width);
        // SAFETY: a whole page starts there.
        unsafe { kv::write(&cache, Order::Tiles, own.as_mut_ptr(), position % page, keys, values) };
        slots.push(Vec::from_iter(entries.into_iter().map(f64::from)));
    }
    let output = RowType::f32(form.vectors * value_width);
    let attend = |how: (Isa, usize), rows: usize| -> Vec<f32> {
        let batch = |(nth, queries): (usize, &[u8])| {
            let row = |at: usize| Row { keys_end: (nth * rows + at + 1) as u32, ..Row::default() };
            let rows = Vec::from_iter((0..queries.len() / form.row_bytes()).map(row));
            let scale = Real::new(SCALE);
            let work = Attend {
                lists: 0,
                score: None,
                gives_lse: false,
                queries: Operand::new(0),
                cache: Operand::new(1),
                output: Output::Whole(Operand::new(2)),
                scale,
                window,
                ahead: false,
                only: None,
            };
            let buffers = [(Type::Rows(form), queries), (Type::Cache(cache), &pages[..])];
            // SAFETY: the queries have the keys' width, and the pages hold every position.
            unsafe { launch(how, Work::Attend(work), &buffers, Type::Rows(output), &rows, &PAGES) }
        };
        queries.chunks(rows * form.row_bytes()).enumerate().flat_map(batch).collect()
    };

    let single = attend((Isa::best(), 1), 1);
    for (nth, (query, found)) in decode(form, &queries).chunks(key_width).zip(single.chunks(value_width)).enumerate() {
        let end = nth / form.vectors + 1;
        let head = nth % form.vectors / group;
        let seen = &slots[window.map_or(0, |window| end.saturating_sub(window))..end];
        let score =
            |slot: &Vec<f64>| query.iter().zip(&slot[head * key_width..]).map(|(&q, k)| f64::from(q) * k).sum::<f64>();
        let weights = Vec::from_iter(seen.iter().map(|slot| (f64::from(SCALE) * score(slot)).exp()));
        let mixed = |at: usize| {
            let terms = seen
                .iter()
                .zip(&weights)
                .map(|(slot, weight)| weight * slot[heads * key_width + head * value_width + at]);
            terms.sum::<f64>() / weights.iter().sum::<f64>()
        };
        // The weights are rounded to bf16.
        let distance = distance(found, &Vec::from_iter((0..value_width).map(mixed)));
        assert!(distance < 4e-3, "query {nth}: {distance}");
    }
    for isa in Isa::available() {
        for (rows, threads) in [(1, 4), (3, 1), (POSITIONS, 2)] {
            assert!(bits(&attend((isa, threads), rows)) == bits(&single), "{rows} rows, {isa:?}");
        }
    }
}

#[test]
fn full_attention_is_right_and_has_the_same_bits_everywhere() {
    check(
        CacheShape {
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
        },
        3,
    );
}

#[test]
fn so_is_a_window_with_ragged_heads() {
    check(
        CacheShape {
            heads: 1,
            key_width: 41,
            value_width: 24,
            latent_width: 0,
            every: 1,
            window: Some(37),
            page: 64,
            pool: 0,
            pools: 1,
            kv: Kv::Bf16,
        },
        8,
    );
}
