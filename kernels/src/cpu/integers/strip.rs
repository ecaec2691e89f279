//! One unpacked strip of weights, and its products with blocks of int8 vectors.

use hipc_ir::tape::STRIP;

use super::codes::QUADS;
use crate::cpu::simd::{Dot, Simd};

/// The floats that follow a block's bytes: see `INT8_BLOCK_BYTES`.
const UNIT_AT: usize = STRIP;
const HALVES_AT: usize = UNIT_AT + 4;
const WHOLE_AT: usize = HALVES_AT + 8;

/// What a product needs to know of the format that its strips came from.
#[derive(Clone, Copy)]
pub(super) struct Coding {
    /// The width of a level.
    pub bits: usize,
    /// Whether the strips' biases count.
    pub is_biased: bool,
    /// Whether each tile starts with a scale for each of its rows.
    pub has_row_scale: bool,
}

impl Coding {
    /// Turns a tile's sums over all its strips into its results.
    #[inline(always)]
    pub unsafe fn finish<S: Simd>(self, tile: *const u8, sums: S::F) -> S::F {
        if self.has_row_scale { S::mul(sums, S::load_floats(tile.cast())) } else { sums }
    }
}

/// The *digits* of a level, each of which takes a product. 16-bit sums cannot take whole bytes, so they take two nibbles.
pub(super) const fn digits<S: Simd>(bits: usize) -> usize {
    if matches!(S::DOT, Dot::Short) && bits == 8 { 2 } else { 1 }
}

/// The quads of levels whose products with bytes up to 127 fit in one 16-bit sum.
const fn chain(bits: usize) -> usize {
    match bits {
        5 => 4,
        6 => 2,
        7 => 1,
        _ => QUADS,
    }
}

/// Runs a block for each quad of a strip, written out so that it is certain to be unrolled. Conditions on the quad are
/// `const`, so that what they rule out is never compiled.
macro_rules! each_quad {
    ($j:ident => $body:block) => { each_quad!($j => $body 0 1 2 3 4 5 6 7) };
    ($j:ident => $body:block $($value:literal)*) => {$({
        const $j: usize = $value;
        $body
    })*};
}
pub(super) use each_quad;

/// One strip of `T` tiles, ready for vectors.
pub(super) struct Strip<S: Simd, const T: usize, const GROUPS: usize, const DIGITS: usize> {
    /// The operands of each quad. Of two digits, the second has the high nibbles.
    pub operands: [[[S::I; T]; QUADS]; DIGITS],
    pub scales: [[S::F; T]; GROUPS],
    /// What multiplies a vector's offset.
    pub biases: [[S::F; T]; GROUPS],
}

impl<S: Simd, const T: usize, const GROUPS: usize, const DIGITS: usize> Strip<S, T, GROUPS, DIGITS> {
    /// Adds the products with one block of each of `R` vectors. No level has more than `BITS`.
    #[inline(always)]
    pub unsafe fn add<const BITS: usize, const R: usize>(
        &self,
        coding: Coding,
        x: [*const u8; R],
        sums: &mut [[S::F; T]; R],
    ) {
        let zeros = [[S::splat(0); T]; R];
        let mut dots = zeros;
        let mut shorts = [zeros; DIGITS];
        each_quad!(J => {
            for r in 0..R {
                let quad = S::broadcast(x[r].add(4 * J));
                for digit in 0..DIGITS {
                    let to = if const { matches!(S::DOT, Dot::Short) } { &mut shorts[digit][r] } else { &mut dots[r] };
                    for t in 0..T {
                        to[t] = S::dot_bytes(to[t], self.operands[digit][J][t], quad);
                    }
                }
            }
            if const { matches!(S::DOT, Dot::Short) && ((J + 1).is_multiple_of(chain(BITS)) || Self::ends_group(J)) } {
                for digit in 0..DIGITS {
                    Self::widen(shorts[digit], 1 << (8 - coding.bits + 4 * digit), &mut dots);
                }
                shorts = [zeros; DIGITS];
            }
            if const { Self::ends_group(J) } {
                self.add_group(coding, J * GROUPS / QUADS, x, dots, sums);
                dots = zeros;
            }
        });
    }

    /// Lays the operands out for [`Self::add_by_twos`], and no longer for [`Self::add`].
    #[inline(always)]
    pub unsafe fn interleave(&mut self) {
        for [first, second] in self.operands[0].as_chunks_mut().0 {
            for t in 0..T {
                [first[t], second[t]] = S::interleave([first[t], second[t]]);
            }
        }
    }

    /// As [`Self::add`], with the instruction that takes two vectors at once. `R` is even.
    #[inline(always)]
    pub unsafe fn add_by_twos<const R: usize>(&self, coding: Coding, x: [*const u8; R], sums: &mut [[S::F; T]; R]) {
        for group in 0..GROUPS {
            let mut dots = [[S::splat(0); T]; R];
            for r in (0..R).step_by(2) {
                for t in 0..T {
                    let mut both = [S::splat(0); 2];
                    for j in (group * QUADS / GROUPS..(group + 1) * QUADS / GROUPS).step_by(2) {
                        let operands = [self.operands[0][j][t], self.operands[0][j + 1][t]];
                        both = S::dot_by_twos(both, operands, [x[r].add(4 * j), x[r + 1].add(4 * j)]);
                    }
                    [dots[r][t], dots[r + 1][t]] = S::by_vector(both);
                }
            }
            self.add_group(coding, group, x, dots, sums);
        }
    }

    const fn ends_group(quad: usize) -> bool {
        (quad + 1).is_multiple_of(QUADS / GROUPS)
    }

    /// Adds 16-bit sums, times `factor`, to 32-bit ones.
    #[inline(always)]
    unsafe fn widen<const R: usize>(shorts: [[S::I; T]; R], factor: i16, dots: &mut [[S::I; T]; R]) {
        for r in 0..R {
            for t in 0..T {
                dots[r][t] = S::add_int(dots[r][t], S::widen_shorts(shorts[r][t], factor));
            }
        }
    }

    /// Scales one group's integer products, and adds them and its bias to the float sums.
    #[inline(always)]
    unsafe fn add_group<const R: usize>(
        &self,
        coding: Coding,
        group: usize,
        x: [*const u8; R],
        dots: [[S::I; T]; R],
        sums: &mut [[S::F; T]; R],
    ) {
        let offset_at = if GROUPS == 1 { WHOLE_AT } else { HALVES_AT + 4 * group };
        for r in 0..R {
            let unit = S::float_bits(S::broadcast(x[r].add(UNIT_AT)));
            let offset = S::float_bits(S::broadcast(x[r].add(offset_at)));
            for t in 0..T {
                let dot = S::to_float(dots[r][t]);
                let product =
                    if const { matches!(S::DOT, Dot::Signed) } { S::mul(dot, unit) } else { S::fma(dot, unit, offset) };
                sums[r][t] = S::fma(product, self.scales[group][t], sums[r][t]);
            }
        }
        if coding.is_biased {
            for r in 0..R {
                let offset = S::float_bits(S::broadcast(x[r].add(offset_at)));
                for t in 0..T {
                    sums[r][t] = S::fma(offset, self.biases[group][t], sums[r][t]);
                }
            }
        }
    }
}
