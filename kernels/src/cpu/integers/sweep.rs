//! A few vectors against a run of tiles. Memory sets the pace, so each strip is multiplied as soon as it is unpacked.

use hipc_ir::tape::{INT8_BLOCK_BYTES, STRIP};

use super::codes::Source;
use super::strip::{Coding, Strip, digits};
use super::unpack::{Sink, Tiles, Unpacker};
use crate::cpu::panel::{AHEAD, Panel};
use crate::cpu::simd::{Isa, Simd, Uses, Vectorized};
use crate::layout::VECTOR_BYTES;

/// The most vectors in any sweep.
const FEW: usize = 16;

/// The most vectors for which a sweep is faster than a GEMM. That is fewer where a strip does not fit in the registers.
pub(super) fn most_vectors(isa: Isa) -> usize {
    if isa.is_roomy() { FEW } else { FEW / 2 }
}

/// The product of a panel that has no more than [`FEW`] vectors.
pub(super) struct Sweep<'a, C, const BITS: usize, const GROUPS: usize> {
    pub unpacker: &'a Unpacker<'a, C, BITS, GROUPS>,
    pub panel: &'a Panel<'a>,
}

impl<C: Source, const BITS: usize, const GROUPS: usize> Vectorized for Sweep<'_, C, BITS, GROUPS> {
    const USES: Uses = Uses::Bytes;

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        // Conditions on constants alone keep the other versions from being compiled at all.
        if const { S::ROOMY && digits::<S>(BITS) == 2 } {
            self.tiles::<S, 2, 2>()
        } else if const { S::ROOMY } {
            self.tiles::<S, 2, 1>()
        } else if const { digits::<S>(BITS) == 2 } {
            self.tiles::<S, 1, 2>()
        } else {
            self.tiles::<S, 1, 1>()
        }
    }
}

impl<C: Source, const BITS: usize, const GROUPS: usize> Sweep<'_, C, BITS, GROUPS> {
    /// Multiplies all the panel's tiles, `T` at a time.
    #[inline(always)]
    unsafe fn tiles<S: Simd, const T: usize, const DIGITS: usize>(self) {
        let Self { unpacker, panel } = self;
        let layout = unpacker.layout;
        let coding = unpacker.coding();
        let mut room = [[S::splat_float(0.0); T]; FEW];
        // One tile comes from each part of the run, so that memory sees `T` unbroken streams.
        let run = panel.tiles.len() / T;
        for tile in panel.tiles.start..panel.tiles.start + run {
            let tiles = Tiles { first: panel.weights.add(tile * layout.tile_bytes), apart: run * layout.tile_bytes };
            let mut sums = Sums::<S, T, BITS> {
                coding,
                inputs: panel.inputs,
                sums: &mut room[..panel.inputs.len()],
                at: 0,
                ahead: Tiles { first: tiles.first.wrapping_add(AHEAD), ..tiles },
                lines: 1 + if C::TABLE { 4 } else { BITS },
                stride: layout.block_bytes.div_ceil(layout.block_columns / STRIP),
            };
            unpacker.unpack::<S, T, DIGITS>(tiles, 0..layout.matrix.columns.div_ceil(STRIP), &mut sums);
            for (sums, &output) in room.iter_mut().zip(panel.outputs) {
                for t in 0..T {
                    panel.store::<S>(
                        output,
                        tile + t * run,
                        coding.finish::<S>(tiles.first.add(t * tiles.apart), sums[t]),
                    );
                    sums[t] = S::splat_float(0.0);
                }
            }
        }
    }
}

/// Each vector's sums with `T` tiles, so far.
struct Sums<'a, S: Simd, const T: usize, const BITS: usize> {
    coding: Coding,
    inputs: &'a [*const u8],
    sums: &'a mut [[S::F; T]],
    /// Where each input has its block for the next strip.
    at: usize,
    /// What is prefetched with the next strip: so many cache lines of each tile, which then move on by `stride`.
    ahead: Tiles,
    lines: usize,
    stride: usize,
}

impl<S: Simd, const T: usize, const BITS: usize, const GROUPS: usize, const DIGITS: usize> Sink<S, T, GROUPS, DIGITS>
    for Sums<'_, S, T, BITS>
{
    #[inline(always)]
    unsafe fn take(&mut self, strip: Strip<S, T, GROUPS, DIGITS>) {
        for line in 0..self.lines {
            for t in 0..T {
                S::prefetch(self.ahead.first.wrapping_add(t * self.ahead.apart + line * VECTOR_BYTES));
            }
        }
        self.ahead.first = self.ahead.first.wrapping_add(self.stride);
        let mut done = 0;
        if const { DIGITS == 1 } {
            while done + 2 <= self.inputs.len() {
                done += self.add::<GROUPS, DIGITS, 2>(&strip, done);
            }
            if done < self.inputs.len() {
                self.add::<GROUPS, DIGITS, 1>(&strip, done);
            }
        } else {
            while done < self.inputs.len() {
                done += self.add::<GROUPS, DIGITS, 1>(&strip, done);
            }
        }
        self.at += INT8_BLOCK_BYTES;
    }
}

impl<S: Simd, const T: usize, const BITS: usize> Sums<'_, S, T, BITS> {
    /// Adds a strip's products with `R` vectors from `first` on, and returns `R`.
    #[inline(always)]
    unsafe fn add<const GROUPS: usize, const DIGITS: usize, const R: usize>(
        &mut self,
        strip: &Strip<S, T, GROUPS, DIGITS>,
        first: usize,
    ) -> usize {
        let mut blocks = [std::ptr::null(); R];
        let mut sums = [[S::splat_float(0.0); T]; R];
        for r in 0..R {
            blocks[r] = self.inputs.get_unchecked(first + r).add(self.at);
            sums[r] = *self.sums.get_unchecked(first + r);
        }
        strip.add::<BITS, R>(self.coding, blocks, &mut sums);
        for r in 0..R {
            *self.sums.get_unchecked_mut(first + r) = sums[r];
        }
        R
    }
}
