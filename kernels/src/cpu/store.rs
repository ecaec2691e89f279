//! Writes f32 values in the encodings that other kernels read.

#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use hipc_ir::tape::{Encoding, INT8_BLOCK_BYTES, RowType, STRIP};

use super::math::{self, ROUNDER};
use super::simd::{Isa, Simd, Vectorized};

/// Blocks that go through each stage of quantizing together, one in each lane.
const BLOCKS_AT_ONCE: usize = 16;

/// Fills one row of a buffer, padding included.
pub(crate) fn encode(ty: RowType, values: &[f32], row: &mut [u8]) {
    /// The arguments, as code for any instruction set.
    struct Encode<'a> {
        ty: RowType,
        values: &'a [f32],
        row: &'a mut [u8],
    }

    impl Vectorized for Encode<'_> {
        #[inline(always)]
        unsafe fn run<S: Simd>(self) {
            encode_with::<S>(self.ty, self.values, self.row);
        }
    }

    // SAFETY: `Encode` has no conditions.
    unsafe { Isa::best().run(Encode { ty, values, row }) };
}

/// [`encode`], for a kernel that has its instruction set.
///
/// # Safety
/// `S` is present.
#[inline(always)]
pub(super) unsafe fn encode_with<S: Simd>(ty: RowType, values: &[f32], row: &mut [u8]) {
    for (values, vector) in values.chunks(ty.width).zip(row.chunks_mut(ty.pitch())) {
        match ty.encoding {
            Encoding::F32 | Encoding::U32 => {
                vector.as_chunks_mut().0.iter_mut().zip(values).for_each(|(to, value)| *to = value.to_ne_bytes())
            }
            Encoding::Bf16 => {
                let (used, padding) = vector.split_at_mut(2 * values.len());
                used.as_chunks_mut()
                    .0
                    .iter_mut()
                    .zip(values)
                    .for_each(|(to, &value)| *to = math::to_bf16(value).to_ne_bytes());
                padding.fill(0);
            }
            Encoding::Bf16x2 | Encoding::F16 => encode_seldom(ty.encoding, values, vector),
            Encoding::Int8 => {
                let (whole, rest) = values.as_chunks();
                let blocks = vector.as_chunks_mut().0;
                for (values, blocks) in whole.chunks(BLOCKS_AT_ONCE).zip(blocks.chunks_mut(BLOCKS_AT_ONCE)) {
                    quantize::<S>(values, blocks);
                }
                if !rest.is_empty() {
                    quantize::<S>(
                        &[std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0.0))],
                        &mut blocks[whole.len()..],
                    );
                }
            }
        }
    }
}

/// The encodings that no kernel of the CPU reads. They are for a GPU beside it, or for the tools that look at a run.
#[inline(never)]
fn encode_seldom(encoding: Encoding, values: &[f32], vector: &mut [u8]) {
    vector.fill(0);
    let halves = vector.as_chunks_mut().0;
    for (at, &value) in values.iter().enumerate() {
        if encoding == Encoding::F16 {
            halves[at] = half::f16::from_f32(value).to_ne_bytes();
            continue;
        }
        let larger = math::to_bf16(value);
        let smaller = math::to_bf16(value - math::from_bf16(larger));
        let place = at / STRIP * 2 * STRIP + at % STRIP;
        halves[place] = larger.to_ne_bytes();
        halves[place + STRIP] = smaller.to_ne_bytes();
    }
}

/// Turns up to [`BLOCKS_AT_ONCE`] strips into blocks of int8 codes, each with its unit and offsets.
///
/// # Safety
/// `S` is present.
#[inline(always)]
unsafe fn quantize<S: Simd>(strips: &[[f32; STRIP]], blocks: &mut [[u8; INT8_BLOCK_BYTES]]) {
    let mut lanes = [S::splat(0); BLOCKS_AT_ONCE];
    for (lanes, strip) in lanes.iter_mut().zip(strips) {
        // Magnitudes order as their bits do, with NaN above all: it becomes the unit, and so reaches the result.
        let low = S::and(S::load(strip.as_ptr().cast()), S::splat(u32::MAX >> 1));
        let high = S::and(S::load(strip[STRIP / 2..].as_ptr().cast()), S::splat(u32::MAX >> 1));
        *lanes = S::max_int(low, high);
    }
    let peaks = join_lanes::<S, true>(&lanes).map(f32::from_bits);
    let mut units = [0.0; BLOCKS_AT_ONCE];
    let mut inverses = [0.0; BLOCKS_AT_ONCE];
    for at in 0..BLOCKS_AT_ONCE {
        // With 12 bits, a unit's product with a sum of codes is exact. The peak still rounds to 127.
        units[at] = f32::from_bits((peaks[at] / 127.0).to_bits() & !0xfff);
        inverses[at] = if peaks[at] > 1e-30 { 1.0 / units[at] } else { 0.0 };
    }

    for (((lanes, strip), block), &inverse) in lanes.iter_mut().zip(strips).zip(&mut *blocks).zip(&inverses) {
        let mut codes = [S::splat(0); 2];
        for half in 0..2 {
            let scaled = S::mul(S::load_floats(strip[half * STRIP / 2..].as_ptr()), S::splat_float(inverse));
            // The low 16 bits are the code.
            codes[half] = S::to_bits(S::add(scaled, S::splat_float(ROUNDER)));
            S::store_u8(block[half * STRIP / 2..].as_mut_ptr(), codes[half]);
        }
        // One word sums the first half's codes in its low bits, and the second half's in its high ones.
        *lanes = S::add_int(codes[0], S::shl(codes[1], 16));
    }
    let sums = join_lanes::<S, false>(&lanes);
    let mut lows = [0.0; BLOCKS_AT_ONCE];
    let mut highs = [0.0; BLOCKS_AT_ONCE];
    for at in 0..BLOCKS_AT_ONCE {
        let both = sums[at].wrapping_sub(ROUNDER.to_bits().wrapping_mul(16)) as i32;
        let low = both << 16 >> 16;
        let high = both.wrapping_sub(low) >> 16;
        lows[at] = low as f32 * (-128.0 * units[at]);
        highs[at] = high as f32 * (-128.0 * units[at]);
    }
    for (at, block) in blocks.iter_mut().take(strips.len()).enumerate() {
        let floats = [units[at], lows[at], highs[at], lows[at] + highs[at]];
        block[STRIP..].copy_from_slice(floats.map(f32::to_ne_bytes).as_flattened());
    }
}

/// The sum of each vector's lanes, or its `LARGEST` lane.
///
/// # Safety
/// `S` is present.
#[inline(always)]
unsafe fn join_lanes<S: Simd, const LARGEST: bool>(vectors: &[S::I; 16]) -> [u32; 16] {
    // Each step joins neighbouring lanes, and so puts two vectors into one.
    macro_rules! join {
        ($from:expr, $($nth:literal)*) => {[$({
            let [even, odd] = S::unzip($from[2 * $nth], $from[2 * $nth + 1]);
            if LARGEST { S::max_int(even, odd) } else { S::add_int(even, odd) }
        }),*]};
    }
    let eight = join!(vectors, 0 1 2 3 4 5 6 7);
    let four = join!(eight, 0 1 2 3);
    let two = join!(four, 0 1);
    let [one] = join!(two, 0);
    let mut joined = [0u32; 16];
    S::store(joined.as_mut_ptr().cast(), S::float_bits(one));
    joined
}
