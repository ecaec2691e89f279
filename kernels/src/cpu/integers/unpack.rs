//! Turns the codes and scales of one integer format into [`Strip`]s.

use std::ops::Range;

use hipc_ir::format::Quantized;
use hipc_ir::tape::STRIP;

use super::codes::{Prepared, QUADS, Source, UNPREPARED, field};
use super::strip::{Coding, Strip, each_quad};
use crate::cpu::simd::{Dot, Simd};
use crate::cpu::widen::factors;
use crate::layout::{Layout, TILE};

/// How a format's values follow from unsigned *levels*, whose zero is taken to be the middle one.
pub(super) struct Levels {
    table: [u8; 16],
    /// What 1 is worth in the byte that has a level as its top bits.
    factor: f32,
    /// How far the format's own zero is below the middle. It joins the bias.
    shortfall: f32,
}

impl Levels {
    /// `unit` is the value of one level, and `values` those of a table's codes in such units.
    pub fn new(bits: u8, zero: u8, values: [i8; 16], unit: f32) -> Self {
        let middle = 1u8 << (bits - 1);
        Self {
            table: values.map(|value| (value as u8).wrapping_add(middle)),
            factor: unit / f32::from(128 / middle),
            shortfall: f32::from(middle) - f32::from(zero),
        }
    }
}

/// Reads a matrix whose levels have `BITS`, and follow from the codes that `C` reads. Each strip has `GROUPS` scales.
pub(super) struct Unpacker<'a, C, const BITS: usize, const GROUPS: usize> {
    pub source: C,
    pub layout: &'a Layout,
    pub format: Quantized,
    pub levels: Levels,
}

/// The tiles that are multiplied together.
#[derive(Clone, Copy)]
pub(super) struct Tiles {
    pub first: *const u8,
    /// Bytes from each to the next.
    pub apart: usize,
}

/// What takes strips as they are unpacked.
pub(super) trait Sink<S: Simd, const T: usize, const GROUPS: usize, const DIGITS: usize> {
    /// # Safety
    /// `S` is present, and this is the strip after the last one that was taken.
    unsafe fn take(&mut self, strip: Strip<S, T, GROUPS, DIGITS>);
}

impl<C: Source, const BITS: usize, const GROUPS: usize> Unpacker<'_, C, BITS, GROUPS> {
    #[inline(always)]
    pub fn coding(&self) -> Coding {
        let is_biased = C::ONLY_SCALE.is_none() && (self.format.bias || self.levels.shortfall != 0.0);
        Coding { bits: BITS, is_biased, has_row_scale: self.format.row_scale }
    }

    /// Gives some strips of `T` tiles to `sink`, in order.
    ///
    /// # Safety
    /// `S` is present, the tiles have these strips, and `DIGITS` is what [`super::strip::digits`] says.
    #[inline(always)]
    pub unsafe fn unpack<S: Simd, const T: usize, const DIGITS: usize>(
        &self,
        tiles: Tiles,
        strips: Range<usize>,
        sink: &mut impl Sink<S, T, GROUPS, DIGITS>,
    ) {
        let layout = self.layout;
        let block_strips = layout.block_columns / STRIP;
        let mut block = tiles.first.add(layout.blocks_at + strips.start / block_strips * layout.block_bytes);
        let mut within = strips.start % block_strips;
        let mut prepared = [UNPREPARED; T];
        for nth in strips.clone() {
            if within == 0 || nth == strips.start {
                for t in 0..T {
                    self.source.prepare::<S>(block.add(t * tiles.apart + layout.codes_at), &mut prepared[t]);
                }
            }
            sink.take(self.strip::<S, T, DIGITS>(block, tiles.apart, within, &prepared));
            within += 1;
            if within == block_strips {
                block = block.add(layout.block_bytes);
                within = 0;
            }
        }
    }

    /// Unpacks the strip whose place in `block` is `within`.
    #[inline(always)]
    unsafe fn strip<S: Simd, const T: usize, const DIGITS: usize>(
        &self,
        block: *const u8,
        apart: usize,
        within: usize,
        prepared: &[Prepared; T],
    ) -> Strip<S, T, GROUPS, DIGITS> {
        let Self { layout, format, ref levels, .. } = *self;
        let zeros = [S::splat_float(0.0); T];
        let mut scales = [zeros; GROUPS];
        let mut biases = [zeros; GROUPS];
        let scale = C::ONLY_SCALE.unwrap_or(format.scale);
        let nth = if GROUPS == 2 { 2 * within } else { (within * STRIP) >> format.group.trailing_zeros() };
        macro_rules! group {
            ($group:expr) => {{
                let stored = factors::<S, T>(scale, block.add(layout.scales_at), nth + $group, block, apart);
                for t in 0..T {
                    scales[$group][t] = S::mul(stored[t], S::splat_float(levels.factor));
                }
                if self.coding().is_biased {
                    let own = if format.bias {
                        factors::<S, T>(
                            format.scale,
                            block.add(layout.biases_at),
                            nth + $group,
                            block.add(2 * TILE),
                            apart,
                        )
                    } else {
                        zeros
                    };
                    for t in 0..T {
                        let whole = S::fma(stored[t], S::splat_float(levels.shortfall), own[t]);
                        biases[$group][t] = S::mul(whole, S::splat_float(-1.0 / 128.0));
                    }
                }
            }};
        }
        group!(0);
        if const { GROUPS == 2 } {
            group!(GROUPS - 1);
        }
        let codes = block.add(layout.codes_at + within * layout.strip_bytes);
        let mut words = [[S::splat(0); QUADS]; T];
        // Written out, since a loop over a book's look-ups is too long to be unrolled, and passes the words through memory.
        const { assert!(T <= 2) };
        words[0] = self.source.words::<S, BITS>(codes, prepared[0].get_unchecked(within));
        if const { T == 2 } {
            words[T - 1] = self.source.words::<S, BITS>(codes.add(apart), prepared[T - 1].get_unchecked(within));
        }
        let mut operands = [[[S::splat(0); T]; QUADS]; DIGITS];
        each_quad!(J => {
            for t in 0..T {
                let digits = self.operands::<S, J>(&words[t]);
                for digit in 0..DIGITS {
                    operands[digit][J][t] = digits[digit];
                }
            }
        });
        Strip { operands, scales, biases }
    }

    /// Columns `4J..4J + 4` of a strip, as the instruction set's product takes them.
    #[inline(always)]
    unsafe fn operands<S: Simd, const J: usize>(&self, words: &[S::I; QUADS]) -> [S::I; 2] {
        // 16-bit sums need small operands, and are multiplied up when they are widened.
        let lift = const { if matches!(S::DOT, Dot::Short) { 0 } else { 8 - BITS } };
        let bytes = if C::TABLE {
            S::shl(S::look_up(&self.levels.table, C::quad::<S, BITS, J>(words, 0)), lift)
        } else {
            C::quad::<S, BITS, J>(words, lift)
        };
        if const { matches!(S::DOT, Dot::Short) && BITS == 8 } {
            [field::<S>(bytes, 4, 0, 0), field::<S>(bytes, 4, 4, 0)]
        } else if const { matches!(S::DOT, Dot::Signed) } {
            [S::xor(bytes, S::splat(0x8080_8080)); 2]
        } else {
            [bytes; 2]
        }
    }
}
