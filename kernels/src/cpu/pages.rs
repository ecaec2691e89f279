//! The pages that attention makes for itself: one of chosen keys, and the values of a latent cache's.
//!
//! Each is one head's part of a page, in the tiles that `kv.rs` describes.

use hipc_ir::format::Float;
use hipc_ir::tape::{CacheShape, Kv, STRIP};

use crate::layout::TILE;

/// One slot of one head's page.
pub(super) struct Slot<Bytes> {
    pub head: Bytes,
    pub slot: usize,
}

/// Copies a slot's key and value, and their scales if they have any.
#[inline(always)]
pub(super) fn copy_slot(cache: &CacheShape, from: Slot<&[u8]>, to: Slot<&mut [u8]>) {
    match cache.kv {
        Kv::Q8 => copy_elements::<1, 2>(cache, from, to),
        Kv::Bf16 => copy_elements::<2, 4>(cache, from, to),
        Kv::F16 => copy_elements::<2, 2>(cache, from, to),
        Kv::F32 => copy_elements::<4, 4>(cache, from, to),
    }
}

/// An element has `BYTES`. A row of a tile has `CELL` bytes side by side, which are one element or a pair.
#[inline(always)]
fn copy_elements<const BYTES: usize, const CELL: usize>(cache: &CacheShape, from: Slot<&[u8]>, to: Slot<&mut [u8]>) {
    let per_cell = CELL / BYTES;
    let lines = cache.padded_key_width() / per_cell;
    let first_line = |slot: usize| slot / TILE * lines;
    let source = &from.head.as_chunks::<CELL>().0.as_chunks::<TILE>().0[first_line(from.slot)..][..lines];
    let target = &mut to.head.as_chunks_mut::<CELL>().0.as_chunks_mut::<TILE>().0[first_line(to.slot)..][..lines];
    for (target, source) in target.iter_mut().zip(source) {
        target[to.slot % TILE] = source[from.slot % TILE];
    }

    // A tile of values has 16 columns, and a line for each slot or pair of slots.
    let first_element = |slot: usize| slot / per_cell * per_cell * TILE + slot % per_cell;
    let source = from.head.as_chunks::<BYTES>().0;
    let target = to.head.as_chunks_mut::<BYTES>().0;
    for tile in 0..cache.padded_value_width() / TILE {
        let start = cache.page * (cache.padded_key_width() + tile * TILE);
        let source = &source[start + first_element(from.slot)..][..(TILE - 1) * per_cell + 1];
        let target = &mut target[start + first_element(to.slot)..][..(TILE - 1) * per_cell + 1];
        for column in 0..TILE {
            target[column * per_cell] = source[column * per_cell];
        }
    }

    if cache.kv == Kv::Q8 {
        let source = from.head[cache.head_elements()..].as_chunks::<2>().0;
        let target = to.head[cache.head_elements()..].as_chunks_mut::<2>().0;
        for strip in 0..(cache.padded_key_width() + cache.padded_value_width()) / STRIP {
            target[strip * cache.page + to.slot] = source[strip * cache.page + from.slot];
        }
    }
}

/// Lays the start of the first `slots` keys out as tiles of values. Both are in the float that attention reads.
#[inline(always)]
pub(super) fn latent_values(cache: &CacheShape, keys: &[u8], slots: usize, values: &mut [u8]) {
    let square_bytes = TILE * TILE * cache.kv.float().bytes();
    for of_slots in 0..slots / TILE {
        for of_columns in 0..cache.padded_read_width() / TILE {
            let source =
                &keys[(of_slots * cache.padded_key_width() / TILE + of_columns) * square_bytes..][..square_bytes];
            let target = &mut values[(of_columns * cache.page / TILE + of_slots) * square_bytes..][..square_bytes];
            match cache.kv.float() {
                Float::Bf16 => transpose::<8, 8>(source, target, swap_middle),
                Float::F16 => transpose::<2, TILE>(source, target, |element| element),
                Float::F32 => transpose::<4, TILE>(source, target, |element| element),
            }
        }
    }
}

/// Transposes a square of `SIDE` by `SIDE` cells, and then each cell with `turn`.
#[inline(always)]
fn transpose<const CELL: usize, const SIDE: usize>(
    source: &[u8],
    target: &mut [u8],
    turn: impl Fn([u8; CELL]) -> [u8; CELL],
) {
    let source = &source.as_chunks::<CELL>().0.as_chunks::<SIDE>().0[..SIDE];
    let target = &mut target.as_chunks_mut::<CELL>().0.as_chunks_mut::<SIDE>().0[..SIDE];
    for (row, target) in target.iter_mut().enumerate() {
        *target = std::array::from_fn(|column| turn(source[column][row]));
    }
}

/// Transposes two pairs of bf16.
#[inline(always)]
fn swap_middle(four: [u8; 8]) -> [u8; 8] {
    let bits = u64::from_le_bytes(four);
    let difference = (bits ^ (bits >> 16)) & 0xffff_0000;
    (bits ^ difference ^ (difference << 16)).to_le_bytes()
}
