//! Reads the codes of a strip, as [`crate::layout`] packs them.

use std::mem::MaybeUninit;

use hipc_ir::format::{Book, NESTED_COLUMNS, Scale};
use hipc_ir::tape::STRIP;

use crate::cpu::simd::Simd;
use crate::layout::{Planes, TILE, VECTOR_BYTES, byte_mask, planes};

/// Words of four columns in a strip.
pub(super) const QUADS: usize = STRIP / 4;

/// Room for the indices of a strip: up to four vectors, with two in each lane.
pub(super) type StripRoom = [MaybeUninit<[u32; TILE]>; 4];
/// The same for each strip of the longest block.
pub(super) type Prepared = [StripRoom; NESTED_COLUMNS / STRIP];
pub(super) const UNPREPARED: Prepared = [[MaybeUninit::uninit(); 4]; NESTED_COLUMNS / STRIP];

/// Where a format's codes come from. `BITS` is the width of its levels.
///
/// # Safety
/// Every method needs `S` to be present.
pub(super) trait Source {
    /// Whether a code has four bits and selects its level from a table. If not, it is the level.
    const TABLE: bool;
    /// The kind of scale, if all its formats have one kind and no bias. Their code is then compiled for that alone.
    const ONLY_SCALE: Option<Scale> = None;

    /// Does what must be done for a block before its first strip is read. `strips` is where its codes start.
    #[inline(always)]
    unsafe fn prepare<S: Simd>(&self, _strips: *const u8, _prepared: &mut Prepared) {}

    /// The words that hold the codes of a whole strip, which must be at this address. Those that it does not need are zero.
    /// `prepared` is the strip's part of what was prepared for its block.
    unsafe fn words<S: Simd, const BITS: usize>(&self, strip: *const u8, prepared: &StripRoom) -> [S::I; QUADS];

    /// The codes of the columns `4J..4J + 4`, one in each byte, moved up by `lift`.
    unsafe fn quad<S: Simd, const BITS: usize, const J: usize>(words: &[S::I; QUADS], lift: usize) -> S::I;
}

/// Codes in planes, which are the levels.
pub(super) struct Direct;

impl Source for Direct {
    const TABLE: bool = false;

    #[inline(always)]
    unsafe fn words<S: Simd, const BITS: usize>(&self, strip: *const u8, _: &StripRoom) -> [S::I; QUADS] {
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
    unsafe fn words<S: Simd, const BITS: usize>(&self, strip: *const u8, prepared: &StripRoom) -> [S::I; QUADS] {
        Direct.words::<S, 4>(strip, prepared)
    }

    #[inline(always)]
    unsafe fn quad<S: Simd, const BITS: usize, const J: usize>(words: &[S::I; QUADS], lift: usize) -> S::I {
        Direct::quad::<S, 4, J>(words, lift)
    }
}

/// Codes from a book whose entries have `WIDTH` columns. Its blocks have [`NESTED_COLUMNS`].
pub(super) struct FromBook<const WIDTH: usize> {
    /// There is one for every value that the bits of an index can have.
    entries: &'static [u32],
    /// The bits of an index above its low byte, and the bytes that a row has of those in a strip.
    high_bits: usize,
    high_bytes: usize,
    /// Places in a strip.
    signs_at: Option<usize>,
    high_at: usize,
    strip_bytes: usize,
}

impl<const WIDTH: usize> FromBook<WIDTH> {
    pub fn new(book: Book) -> Self {
        let indices = book.indices();
        let entries = book.entries();
        assert!(indices.width == WIDTH && entries.len() == 256 << indices.high_bits);
        Self {
            entries,
            high_bits: indices.high_bits,
            high_bytes: indices.bytes() - indices.high_at(),
            signs_at: indices.is_signed.then_some(TILE * indices.signs_at()),
            high_at: TILE * indices.high_at(),
            strip_bytes: TILE * indices.bytes(),
        }
    }

    /// The entry of a strip's nth index.
    #[inline(always)]
    unsafe fn entry<S: Simd>(&self, prepared: &StripRoom, nth: usize) -> S::I {
        let vector = prepared[nth / 4 * 2 + nth % 2].as_ptr().cast::<u16>();
        S::gather(self.entries.as_ptr(), vector.add(nth / 2 % 2))
    }
}

impl<const WIDTH: usize> Source for FromBook<WIDTH> {
    const TABLE: bool = true;
    const ONLY_SCALE: Option<Scale> = Some(Scale::NestedOdd);

    /// Joins the two parts of each index. Loading an index that has only just been stored is slow, so this does a whole
    /// block's ahead of their use. Of four indices, one vector has the first and the third, and the next the other two.
    #[inline(always)]
    unsafe fn prepare<S: Simd>(&self, strips: *const u8, prepared: &mut Prepared) {
        const HALVES: u32 = 0x0001_0001;
        let high_mask = S::splat((((1 << self.high_bits) - 1) << 8) * HALVES);
        for (nth, room) in prepared.iter_mut().enumerate() {
            let strip = strips.add(nth * self.strip_bytes);
            let high = match self.high_bytes {
                0 => S::splat(0),
                1 => S::and(S::load_i8(strip.add(self.high_at)), S::splat(255)),
                _ => S::load_u16(strip.add(self.high_at)),
            };
            // The upper half has the bits of the index that is two further on.
            let high = S::or(S::shl(high, 8), S::shl(high, 24 - 2 * self.high_bits));
            for vector in 0..STRIP / WIDTH / 2 {
                let low = S::shr(S::load(strip.add(vector / 2 * VECTOR_BYTES)), vector % 2 * 8);
                let own_high = S::shr(high, (vector / 2 * 4 + vector % 2) * self.high_bits);
                let both = S::or(S::and(low, S::splat(255 * HALVES)), S::and(own_high, high_mask));
                S::store(room[vector].as_mut_ptr().cast(), S::float_bits(both));
            }
        }
    }

    /// Each of the first four has two quads, the first in its low nibbles.
    #[inline(always)]
    unsafe fn words<S: Simd, const BITS: usize>(&self, strip: *const u8, prepared: &StripRoom) -> [S::I; QUADS] {
        let signs = match self.signs_at {
            Some(at) => S::load(strip.add(at)),
            None => S::splat(0),
        };
        let mut words = [S::splat(0); QUADS];
        // Written out, so that every shift is a constant.
        macro_rules! fill {
            ($($pair:literal)*) => {$(
                let digits = if const { WIDTH == 8 } {
                    self.entry::<S>(prepared, $pair)
                } else {
                    let second = self.entry::<S>(prepared, 2 * $pair + 1);
                    S::or(self.entry::<S>(prepared, 2 * $pair), S::shl(second, 4))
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
