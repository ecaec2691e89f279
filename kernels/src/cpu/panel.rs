//! Any number of vectors against a run of tiles, cut into register blocks. Matmuls and attention both use it.

#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use std::ops::Range;

use hipc_ir::format::{Float, Format};

use super::dot;
use super::simd::{Simd, Vectorized};
use crate::layout::{Layout, Levels, TILE};

#[derive(Clone, Copy)]
pub(super) enum Tiles<'a> {
    Packed(&'a Layout),
    /// bf16 tiles so many bytes apart, of which so many pairs of columns count.
    Bf16 {
        tile_bytes: usize,
        pairs: usize,
    },
}

/// # Safety
/// `weights` has the `tiles`, which start and end at even numbers. Each input is a whole vector in the encoding that the
/// format takes. Each output has `width` floats, and nothing else touches those under these tiles.
#[derive(Clone)]
pub(super) struct Panel<'a> {
    pub kind: Tiles<'a>,
    pub weights: *const u8,
    pub tiles: Range<usize>,
    pub inputs: &'a [*const u8],
    pub outputs: &'a [*mut f32],
    pub width: usize,
    /// Whether float tiles add to the outputs, which are then whole tiles wide.
    pub accumulate: bool,
}

impl Vectorized for &Panel<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let quantized =
            matches!(self.kind, Tiles::Packed(layout) if matches!(layout.matrix.format, Format::Quantized(_)));
        for tile in self.tiles.clone().step_by(if S::ROOMY && !quantized { 2 } else { 1 }) {
            let mut first = 0;
            while first < self.inputs.len() {
                first += match (self.inputs.len() - first, S::ROOMY, quantized) {
                    (1, _, true) => self.quantized::<S, 1>(tile, first),
                    (2, _, true) => self.quantized::<S, 2>(tile, first),
                    (5.., true, true) => self.quantized::<S, 8>(tile, first),
                    (_, _, true) => self.quantized::<S, 4>(tile, first),
                    (1, true, _) => self.floats::<S, 2, 1>(tile, first),
                    (2, true, _) => self.floats::<S, 2, 2>(tile, first),
                    (3 | 4, true, _) => self.floats::<S, 2, 4>(tile, first),
                    (5 | 6, true, _) => self.floats::<S, 2, 6>(tile, first),
                    (_, true, _) => self.floats::<S, 2, 8>(tile, first),
                    (1, ..) => self.floats::<S, 1, 1>(tile, first),
                    _ => self.floats::<S, 1, 4>(tile, first),
                };
            }
        }
    }
}

impl Panel<'_> {
    /// `R` inputs from `first`. A block that is not full repeats the last one.
    #[inline(always)]
    fn block<const R: usize>(&self, first: usize) -> [*const u8; R] {
        std::array::from_fn(|r| self.inputs[(first + r).min(self.inputs.len() - 1)])
    }

    #[inline(always)]
    unsafe fn floats<S: Simd, const T: usize, const R: usize>(&self, tile: usize, first: usize) -> usize {
        let (float, tile_bytes, pairs) = match self.kind {
            Tiles::Packed(&Layout { matrix, tile_bytes, .. }) => (
                if let Format::Float(float) = matrix.format { float } else { Float::Bf16 },
                tile_bytes,
                matrix.columns.div_ceil(2),
            ),
            Tiles::Bf16 { tile_bytes, pairs } => (Float::Bf16, tile_bytes, pairs),
        };
        let mut sums = [[S::splat_float(0.0); T]; R];
        if self.accumulate {
            for r in 0..R {
                for t in 0..T {
                    sums[r][t] = S::float_bits(S::load(
                        self.outputs[(first + r).min(self.outputs.len() - 1)].add((tile + t) * TILE).cast(),
                    ));
                }
            }
        }
        dot::floats::<S, T, R>(
            float,
            (self.weights.add(tile * tile_bytes), tile_bytes),
            pairs,
            &self.block(first),
            &mut sums,
        );
        for r in 0..R {
            for t in 0..T {
                self.store::<S>(first + r, tile + t, sums[r][t]);
            }
        }
        R
    }

    #[inline(always)]
    unsafe fn quantized<S: Simd, const R: usize>(&self, tile: usize, first: usize) -> usize {
        let Tiles::Packed(layout) = self.kind else { return R };
        let Format::Quantized(format) = layout.matrix.format else { return R };
        let weights = self.weights.add(tile * layout.tile_bytes);
        let sums = if layout.matrix.format.is_integer() {
            dot::integers::<S, R>(layout, format, &Levels::of(format.code), weights, &self.block(first))
        } else {
            dot::small_floats::<S, R>(layout, format, weights, &self.block(first))
        };
        let factor = if format.row_scale { S::float_bits(S::load(weights)) } else { S::splat_float(1.0) };
        for r in 0..R {
            self.store::<S>(first + r, tile, S::mul(sums[r], factor));
        }
        R
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(&self, vector: usize, tile: usize, sums: S::F) {
        let (Some(output), column) = (self.outputs.get(vector), tile * TILE) else { return };
        if column + TILE <= self.width {
            S::store(output.add(column), sums);
        } else if column < self.width {
            let mut lanes = [0.0; TILE];
            S::store(lanes.as_mut_ptr(), sums);
            output.add(column).copy_from_nonoverlapping(lanes.as_ptr(), self.width - column);
        }
    }
}
