//! Products of vectors with tiles of floats.
//!
//! The vectors come as f32, so that the innermost loop has only to load them. The exception is [`Pairs`] on an
//! instruction set that takes pairs.

#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use hipc_ir::format::{Float, Quantized};

use super::panel::{Product, Tiles};
use super::simd::{Simd, Uses};
use super::widen::{e4m3, factors, load_float};
use crate::layout::{Layout, TILE, VECTOR_BYTES};

/// Tiles of bf16, of which so many pairs of columns count.
#[derive(Clone, Copy)]
pub(super) struct Pairs(pub usize);

impl Product for Pairs {
    const USES: Uses = Uses::Pairs;
    const GROUPED: bool = false;

    #[inline(always)]
    unsafe fn add<S: Simd, const T: usize, const R: usize>(
        self,
        tiles: Tiles,
        x: &[*const u8; R],
        sums: &mut [[S::F; T]; R],
    ) {
        for pair in 0..self.0 {
            let mut w = [S::splat(0); T];
            for t in 0..T {
                S::prefetch(tiles.ahead.wrapping_add(t * tiles.apart + pair * tiles.pace));
                w[t] = S::load(tiles.first.add(t * tiles.apart + pair * VECTOR_BYTES));
            }
            if const { S::PAIRS } {
                for r in 0..R {
                    let x = S::broadcast(x[r].add(4 * pair));
                    for t in 0..T {
                        sums[r][t] = S::dot_pairs(sums[r][t], w[t], x);
                    }
                }
            } else {
                let mut column = [S::splat_float(0.0); T];
                for t in 0..T {
                    column[t] = S::high_half(w[t]);
                }
                add_column::<S, T, R>(column, x, 2 * pair + 1, sums);
                // Loading them again leaves the registers to the sums.
                for t in 0..T {
                    column[t] = S::low_half(S::load_again(tiles.first.add(t * tiles.apart + pair * VECTOR_BYTES)));
                }
                add_column::<S, T, R>(column, x, 2 * pair, sums);
            }
        }
    }
}

/// Tiles of f16 or f32, with so many columns.
#[derive(Clone, Copy)]
pub(super) struct Columns(pub Float, pub usize);

impl Product for Columns {
    const GROUPED: bool = false;

    #[inline(always)]
    unsafe fn add<S: Simd, const T: usize, const R: usize>(
        self,
        tiles: Tiles,
        x: &[*const u8; R],
        sums: &mut [[S::F; T]; R],
    ) {
        let Columns(float, columns) = self;
        let bytes = float.bytes();
        for column in 0..columns {
            let mut w = [S::splat_float(0.0); T];
            let at = column * TILE * bytes;
            for t in 0..T {
                S::prefetch(tiles.ahead.wrapping_add(t * tiles.apart + at * tiles.pace / VECTOR_BYTES));
                w[t] = load_float::<S>(float, tiles.first.add(t * tiles.apart + at));
            }
            add_column::<S, T, R>(w, x, column, sums);
        }
    }
}

/// Tiles of E4M3 codes, whose groups are whole strips.
#[derive(Clone, Copy)]
pub(super) struct Bytes<'a>(pub &'a Layout, pub Quantized);

impl Product for Bytes<'_> {
    const GROUPED: bool = true;

    #[inline(always)]
    unsafe fn add<S: Simd, const T: usize, const R: usize>(
        self,
        tiles: Tiles,
        x: &[*const u8; R],
        sums: &mut [[S::F; T]; R],
    ) {
        let Bytes(layout, format) = self;
        let quads = layout.matrix.columns.div_ceil(4);
        let each = layout.block_columns / 4;
        for nth in 0..layout.blocks {
            let block = layout.blocks_at + nth * layout.block_bytes;
            let mut group = [[S::splat_float(0.0); T]; R];
            for quad in 0..each.min(quads - nth * each) {
                let at = block + layout.codes_at + quad * VECTOR_BYTES;
                let mut codes = [S::splat(0); T];
                for t in 0..T {
                    S::prefetch(tiles.ahead.wrapping_add(t * tiles.apart + at * tiles.pace / VECTOR_BYTES));
                    codes[t] = S::load(tiles.first.add(t * tiles.apart + at));
                }
                for byte in 0..4 {
                    let mut w = [S::splat_float(0.0); T];
                    for t in 0..T {
                        w[t] = e4m3::<S>(S::shr(codes[t], 8 * byte));
                    }
                    add_column::<S, T, R>(w, x, 4 * (nth * each + quad) + byte, &mut group);
                }
            }
            let block = tiles.first.add(block);
            let scales = factors::<S, T>(format.scale, block.add(layout.scales_at), 0, block, tiles.apart);
            for r in 0..R {
                for t in 0..T {
                    sums[r][t] = S::fma(scales[t], group[r][t], sums[r][t]);
                }
            }
        }
        if format.row_scale {
            tiles.scale_rows::<S, T, R>(sums);
        }
    }
}

/// Adds the products of one column of `T` tiles with that element of each of `R` vectors of f32.
#[inline(always)]
unsafe fn add_column<S: Simd, const T: usize, const R: usize>(
    w: [S::F; T],
    x: &[*const u8; R],
    column: usize,
    sums: &mut [[S::F; T]; R],
) {
    for r in 0..R {
        let x = S::float_bits(S::broadcast(x[r].add(4 * column)));
        for t in 0..T {
            sums[r][t] = S::fma(w[t], x, sums[r][t]);
        }
    }
}
