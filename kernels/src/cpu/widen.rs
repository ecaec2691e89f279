//! Turns a tile's narrow floats, which are weights or their scales, and bf16 inputs into f32.
//!
//! # Safety
//! Throughout, `S` is present, and a pointer has one item for each row of a tile.

#![allow(unsafe_op_in_unsafe_fn)]

use hipc_ir::format::{Float, Scale};

use super::math;
use super::simd::{Isa, Simd, Vectorized};
use crate::layout::TILE;

/// Fills `floats` from as many bf16.
///
/// # Safety
/// `from` is aligned and has that many.
pub unsafe fn vectors(isa: Isa, from: *const u8, floats: &mut [f32]) {
    /// The bf16 to read and the floats to fill, as code for any instruction set.
    struct Widen<'a> {
        from: &'a [u16],
        to: &'a mut [f32],
    }

    impl Vectorized for Widen<'_> {
        #[inline(always)]
        unsafe fn run<S: Simd>(self) {
            for (float, &bits) in self.to.iter_mut().zip(self.from) {
                *float = math::from_bf16(bits);
            }
        }
    }

    let from = std::slice::from_raw_parts(from.cast::<u16>(), floats.len());
    isa.run(Widen { from, to: floats });
}

/// Where [`super::floats::Pairs`] finds `count` vectors of bf16 that are `pitch` bytes apart, and the pitch there.
///
/// # Safety
/// `from` is aligned and has those vectors.
pub unsafe fn for_pairs(
    isa: Isa,
    from: *const u8,
    count: usize,
    pitch: usize,
    room: &mut Vec<f32>,
) -> (*const u8, usize) {
    if isa.takes_pairs() {
        return (from, pitch);
    }
    room.resize(count * pitch / 2, 0.0);
    vectors(isa, from, room);
    (room.as_ptr().cast(), 2 * pitch)
}

#[inline(always)]
pub unsafe fn load_float<S: Simd>(float: Float, from: *const u8) -> S::F {
    match float {
        Float::F32 => S::float_bits(S::load(from)),
        Float::F16 => S::load_f16(from),
        Float::Bf16 => S::low_half(S::load_u16(from)),
    }
}

/// The E4M3 value of each lane's low byte.
#[inline(always)]
pub unsafe fn e4m3<S: Simd>(bytes: S::I) -> S::F {
    let magnitude = S::and(bytes, S::splat(127));
    // Code 127 alone carries into bit 7, and from there sets the whole exponent: NaN.
    let invalid = S::shl(S::and(S::add_int(magnitude, S::splat(1)), S::splat(128)), 23);
    let exponent = S::or(S::or(invalid, S::shr(invalid, 1)), S::or(S::shr(invalid, 2), S::shr(invalid, 3)));
    let normal = S::float_bits(S::or(
        S::add_int(S::shl(magnitude, 20), S::splat(120 << 23)),
        S::or(exponent, S::shr(exponent, 4)),
    ));
    // A subnormal code, read as a normal one, is v = (1 + m/8) / 128. Its value 2v - 1/64 is less than v for those alone.
    let value = S::min(S::fma(normal, S::splat_float(2.0), S::splat_float(-1.0 / 64.0)), normal);
    S::mul(value, S::float_bits(S::or(S::shl(S::and(bytes, S::splat(128)), 24), S::splat(1f32.to_bits()))))
}

/// One group's scales or biases, for `T` tiles that are `apart`. `outer` is where their f16 factors are, if they are nested.
#[inline(always)]
pub unsafe fn factors<S: Simd, const T: usize>(
    scale: Scale,
    all: *const u8,
    group: usize,
    outer: *const u8,
    apart: usize,
) -> [S::F; T] {
    let mut factors = [S::splat_float(0.0); T];
    // The nibbles of two groups share a vector.
    let vector = if matches!(scale, Scale::NestedOdd) { group / 2 } else { group };
    // The loop is inside each case, where it is small enough to be unrolled.
    macro_rules! each {
        ($bytes:literal, |$at:ident, $outer:pat_param| $factor:expr) => {
            for (t, factor) in factors.iter_mut().enumerate() {
                let $at = all.add(t * apart + vector * TILE * $bytes);
                let $outer = outer.wrapping_add(t * apart);
                *factor = $factor;
            }
        };
    }
    match scale {
        Scale::Float(Float::F16) => each!(2, |at, _| S::load_f16(at)),
        Scale::Float(Float::Bf16) => each!(2, |at, _| load_float::<S>(Float::Bf16, at)),
        Scale::Float(Float::F32) => each!(4, |at, _| load_float::<S>(Float::F32, at)),
        Scale::Nested => each!(1, |at, outer| S::mul(S::load_f16(outer), S::to_float(S::load_i8(at)))),
        Scale::NestedOdd => each!(1, |at, outer| {
            let doubled = S::and(S::shr(S::shl(S::load_i8(at), 1), group % 2 * 4), S::splat(30));
            S::mul(S::load_f16(outer), S::to_float(S::or(doubled, S::splat(1))))
        }),
        Scale::E4M3 => each!(1, |at, _| e4m3::<S>(S::load_i8(at))),
        // Code 0 gives 0 in place of 2^-127, which no product with an activation could tell apart.
        Scale::E8M0 => each!(1, |at, _| S::float_bits(S::shl(S::and(S::load_i8(at), S::splat(255)), 23))),
    }
    factors
}
