//! Any number of vectors against a run of tiles of floats, cut into register blocks. Matmuls and attention both use it.
//!
//! Each output is one chain of sums along the columns, whatever the block, so a row has the same bits in any batch. Decode
//! and GEMM are the same code at different `R`.

#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use std::ops::Range;

use super::simd::{Simd, Uses, Vectorized};
use crate::layout::TILE;

/// How far ahead of its reads a single sweep asks for weights, in bytes.
pub(super) const AHEAD: usize = 3072;

/// The most vectors that a matmul puts in one panel.
pub(super) const MOST_VECTORS: usize = 256;

/// The innermost product for one family of formats.
pub(super) trait Product: Copy {
    /// Whether it needs a second accumulator for each output, which halves the largest block.
    const GROUPED: bool;
    /// As for [`Vectorized`].
    const USES: Uses = Uses::Neither;

    /// Adds the products of `R` vectors with `T` tiles.
    ///
    /// # Safety
    /// `S` is present, the tiles are whole and in this product's layout, and the vectors in the encoding that it takes.
    unsafe fn add<S: Simd, const T: usize, const R: usize>(
        self,
        tiles: Tiles,
        x: &[*const u8; R],
        sums: &mut [[S::F; T]; R],
    );
}

/// The tiles of one register block.
#[derive(Clone, Copy)]
pub(super) struct Tiles {
    pub first: *const u8,
    /// Bytes from each to the next.
    pub apart: usize,
    /// What to prefetch for the first tile. It need not be valid.
    pub ahead: *const u8,
    /// The bytes to prefetch for each 64 that are read.
    pub pace: usize,
}

impl Tiles {
    /// Multiplies by the row scales that each tile starts with.
    #[inline(always)]
    pub unsafe fn scale_rows<S: Simd, const T: usize, const R: usize>(self, sums: &mut [[S::F; T]; R]) {
        for t in 0..T {
            let factor = S::load_floats(self.first.add(t * self.apart).cast());
            for r in 0..R {
                sums[r][t] = S::mul(sums[r][t], factor);
            }
        }
    }
}

/// One task's share of a matmul: a run of tiles, the vectors that it multiplies, and where their products go.
///
/// # Safety
/// `weights` has the `tiles`, which are even in number. Each input is a whole vector in the encoding that the product
/// takes. Each has an output of `width` floats, and nothing else touches those under these tiles.
#[derive(Clone)]
pub(super) struct Panel<'a> {
    pub weights: *const u8,
    /// Weights of the same shape to prefetch, in place of the bytes after these. They need not be valid.
    pub next: Option<*const u8>,
    pub tile_bytes: usize,
    pub tiles: Range<usize>,
    pub inputs: &'a [*const u8],
    pub outputs: &'a [*mut f32],
    pub width: usize,
    /// Whether the products add to the outputs, which are then whole tiles wide.
    pub accumulate: bool,
}

/// Where a register block lies in its panel.
#[derive(Clone, Copy)]
struct BlockPlace {
    /// Its first vector.
    first: usize,
    /// Its first tile.
    tile: usize,
    /// Tiles from each of its own to the next.
    apart: usize,
}

impl<P: Product> Vectorized for (P, &Panel<'_>) {
    const USES: Uses = P::USES;

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let (product, panel) = self;
        // A block takes one tile from each half of the run, so that memory sees two unbroken streams.
        let vectors = panel.inputs.len();
        let run = panel.tiles.len() / if S::ROOMY { 2 } else { 1 };
        let most = match (S::ROOMY, P::GROUPED) {
            (true, false) => 8,
            (true, true) => 4,
            (false, false) => 6,
            (false, true) => 2,
        };
        // Several sweeps over a tile fetch the next one between them, so none waits for memory.
        let sweeps = vectors.div_ceil(most).max(1);
        let pace = 64usize.div_ceil(sweeps);
        let distance = if sweeps > 1 { panel.tile_bytes } else { AHEAD };
        for tile in panel.tiles.start..panel.tiles.start + run {
            // A tile past the matrix's last row is padding, whose sums are not stored. It need not be fetched.
            if tile * TILE >= panel.width {
                break;
            }
            let apart = if (tile + run) * TILE < panel.width { run * panel.tile_bytes } else { 0 };
            let first = panel.weights.add(tile * panel.tile_bytes);
            let in_next = panel.next.map(|next| next.wrapping_add(tile * panel.tile_bytes));
            let mut tiles = Tiles { first, apart, ahead: in_next.unwrap_or(first.wrapping_add(distance)), pace };
            let mut done = 0;
            while done < vectors {
                let at = BlockPlace { first: done, tile, apart: run };
                // Conditions on constants alone keep the other blocks from being compiled at all.
                done += if const { S::ROOMY } {
                    match vectors - done {
                        1 => panel.block::<S, P, 2, 1>(product, tiles, at),
                        5.. if const { !P::GROUPED } => panel.block::<S, P, 2, 8>(product, tiles, at),
                        _ => panel.block::<S, P, 2, 4>(product, tiles, at),
                    }
                } else {
                    match vectors - done {
                        1 => panel.block::<S, P, 1, 1>(product, tiles, at),
                        5 | 6 | 9.. if const { !P::GROUPED } => panel.block::<S, P, 1, 6>(product, tiles, at),
                        3.. if const { !P::GROUPED } => panel.block::<S, P, 1, 4>(product, tiles, at),
                        _ => panel.block::<S, P, 1, 2>(product, tiles, at),
                    }
                };
                tiles.ahead = tiles.ahead.wrapping_add(panel.tile_bytes * pace / 64);
            }
        }
    }
}

impl Panel<'_> {
    /// Multiplies `R` vectors by `T` tiles, and returns `R`. A block that is not full repeats its last vector.
    #[inline(always)]
    unsafe fn block<S: Simd, P: Product, const T: usize, const R: usize>(
        &self,
        product: P,
        tiles: Tiles,
        BlockPlace { first, tile, apart }: BlockPlace,
    ) -> usize {
        let mut x = [std::ptr::null(); R];
        let mut outputs = [std::ptr::null_mut::<f32>(); R];
        for r in 0..R {
            let vector = (first + r).min(self.inputs.len() - 1);
            x[r] = *self.inputs.get_unchecked(vector);
            outputs[r] = *self.outputs.get_unchecked(vector);
        }
        let mut sums = [[S::splat_float(0.0); T]; R];
        let column = |t: usize| (tile + t * apart) * TILE;
        if self.accumulate {
            for r in 0..R {
                for t in 0..T {
                    sums[r][t] = S::load_floats(outputs[r].add(column(t)));
                }
            }
        }
        product.add::<S, T, R>(tiles, &x, &mut sums);
        let is_whole = column(T - 1) + TILE <= self.width;
        for r in 0..R {
            for t in 0..T {
                if is_whole {
                    S::store(outputs[r].add(column(t)), sums[r][t]);
                } else {
                    self.store::<S>(outputs[r], tile + t * apart, sums[r][t]);
                }
            }
        }
        R
    }

    /// Stores those of a tile's sums that are inside the matrix.
    #[inline(always)]
    pub unsafe fn store<S: Simd>(&self, output: *mut f32, tile: usize, sums: S::F) {
        let column = tile * TILE;
        S::store_first(output.wrapping_add(column), self.width.saturating_sub(column).min(TILE), sums);
    }
}
