//! Reads the codes of a strip, as [`crate::layout`] packs them, for the products of [`super::integers`].

#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use hipc_ir::format::{Book, Indices};
use hipc_ir::tape::STRIP;

use super::simd::Simd;
use crate::layout::{Planes, TILE, VECTOR_BYTES, byte_mask, planes};

/// Words of four columns in a strip.
pub(super) const QUADS: usize = STRIP / 4;

/// Where a format's codes come from. `BITS` is the width of its levels.
///
/// # Safety
/// Every method needs `S` to be present.
pub(super) trait Source {
    /// Whether a code has four bits and selects its level from a table. If not, it is the level.
    const TABLE: bool;

    /// The words that hold the codes of a whole strip, which must be at this address. Those that it does not need are zero.
    unsafe fn words<S: Simd, const BITS: usize>(&self, strip: *const u8) -> [S::I; QUADS];

    /// The codes of the columns `4J..4J + 4`, one in each byte, moved up by `lift`.
    unsafe fn quad<S: Simd, const BITS: usize, const J: usize>(words: &[S::I; QUADS], lift: usize) -> S::I;
}

/// Codes in planes, which are the levels.
pub(super) struct Direct;

impl Source for Direct {
    const TABLE: bool = false;

    #[inline(always)]
    unsafe fn words<S: Simd, const BITS: usize>(&self, strip: *const u8) -> [S::I; QUADS] {
        let mut words = [S::splat(0); QUADS];
        for nth in 0..BITS {
            words[nth] = S::load(strip.add(nth * VECTOR_BYTES));
        }
        words
    }

    #[inline(always)]
    unsafe fn quad<S: Simd, const BITS: usize, const J: usize>(words: &[S::I; QUADS], lift: usize) -> S::I {
        let Planes { low, high } = const { planes(BITS) };
        let bytes = field::<S>(words[J % low], low, J / low * low, lift);
        if const { BITS.is_power_of_two() } {
            return bytes;
        }
        S::or(bytes, field::<S>(words[low + J % high], high, J / high * high, lift + low))
    }
}

/// Codes in one plane of four bits.
pub(super) struct Tabled;

impl Source for Tabled {
    const TABLE: bool = true;

    #[inline(always)]
    unsafe fn words<S: Simd, const BITS: usize>(&self, strip: *const u8) -> [S::I; QUADS] {
        Direct.words::<S, 4>(strip)
    }

    #[inline(always)]
    unsafe fn quad<S: Simd, const BITS: usize, const J: usize>(words: &[S::I; QUADS], lift: usize) -> S::I {
        Direct::quad::<S, 4, J>(words, lift)
    }
}

/// Codes from a book whose entries have `WIDTH` columns.
pub(super) struct FromBook<const WIDTH: usize> {
    /// There is one for every value that the bits of an index can have.
    entries: &'static [u32],
    indices: Indices,
}

impl<const WIDTH: usize> FromBook<WIDTH> {
    pub fn new(book: Book) -> Self {
        let indices = book.indices();
        let entries = book.entries();
        assert!(indices.width == WIDTH && entries.len() == 256 << indices.high_bits);
        Self { entries, indices }
    }

    /// The entry of a strip's nth index. `high` has the bits of all its indices above their low bytes.
    #[inline(always)]
    unsafe fn entry<S: Simd>(&self, strip: *const u8, high: S::I, nth: usize) -> S::I {
        let high_bits = self.indices.high_bits;
        let low = S::and(S::shr(S::load(strip.add(nth / 4 * VECTOR_BYTES)), nth % 4 * 8), S::splat(255));
        let high = S::and(S::shr(high, nth * high_bits), S::splat(((1 << high_bits) - 1) << 8));
        S::gather(self.entries.as_ptr(), S::or(low, high))
    }
}

impl<const WIDTH: usize> Source for FromBook<WIDTH> {
    const TABLE: bool = true;

    /// Each of the first four has two quads, the first in its low nibbles.
    #[inline(always)]
    unsafe fn words<S: Simd, const BITS: usize>(&self, strip: *const u8) -> [S::I; QUADS] {
        let indices = self.indices;
        let signs = if indices.is_signed { S::load(strip.add(TILE * indices.signs_at())) } else { S::splat(0) };
        let high_at = strip.add(TILE * indices.high_at());
        let high = match indices.bytes() - indices.high_at() {
            0 => S::splat(0),
            1 => S::shl(S::load_i8(high_at), 8),
            _ => S::shl(S::load_u16(high_at), 8),
        };
        let mut words = [S::splat(0); QUADS];
        // Written out, so that every shift is a constant.
        macro_rules! fill {
            ($($pair:literal)*) => {$(
                let digits = if const { WIDTH == 8 } {
                    self.entry::<S>(strip, high, $pair)
                } else {
                    let second = self.entry::<S>(strip, high, 2 * $pair + 1);
                    S::or(self.entry::<S>(strip, high, 2 * $pair), S::shl(second, 4))
                };
                words[$pair] = S::or(digits, S::and(S::shl(signs, 3 - $pair), S::splat(0x8888_8888)));
            )*};
        }
        fill!(0 1 2 3);
        words
    }

    #[inline(always)]
    unsafe fn quad<S: Simd, const BITS: usize, const J: usize>(words: &[S::I; QUADS], lift: usize) -> S::I {
        field::<S>(words[J / 2], 4, J % 2 * 4, lift)
    }
}

/// `bits` of each byte, moved from one place in it to another.
#[inline(always)]
pub(super) unsafe fn field<S: Simd>(word: S::I, bits: usize, from: usize, to: usize) -> S::I {
    S::and(if from < to { S::shl(word, to - from) } else { S::shr(word, from - to) }, S::splat(byte_mask(bits) << to))
}
