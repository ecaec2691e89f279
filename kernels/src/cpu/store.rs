//! Writes f32 values in the encodings that other kernels read.

use hipc_ir::tape::{Encoding, INT8_BLOCK_BYTES, RowType, STRIP};

use super::math;

/// Blocks that go through each stage of quantizing together, so that none waits for its own divisions.
const BLOCKS_AT_ONCE: usize = 16;

/// Fills one row of a buffer, padding included.
#[inline(always)]
pub(crate) fn encode(ty: RowType, values: &[f32], row: &mut [u8]) {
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
                    quantize(values, blocks);
                }
                if !rest.is_empty() {
                    quantize(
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
#[inline(always)]
fn quantize(strips: &[[f32; STRIP]], blocks: &mut [[u8; INT8_BLOCK_BYTES]]) {
    let mut peaks = [0.0; BLOCKS_AT_ONCE];
    let mut units = [0.0; BLOCKS_AT_ONCE];
    let mut inverses = [0.0; BLOCKS_AT_ONCE];
    for (peak, values) in peaks.iter_mut().zip(strips) {
        // Magnitudes order as their bits do, with NaN above all: it becomes the unit, and so reaches the result.
        *peak = f32::from_bits(values.iter().fold(0, |peak, value| peak.max(value.abs().to_bits())));
        one_at_a_time();
    }
    for at in 0..BLOCKS_AT_ONCE {
        // With 12 bits, a unit's product with a sum of codes is exact. The peak still rounds to 127.
        units[at] = f32::from_bits((peaks[at] / 127.0).to_bits() & !0xfff);
        inverses[at] = if peaks[at] > 1e-30 { 1.0 / units[at] } else { 0.0 };
    }
    for ((values, block), inverse) in strips.iter().zip(&mut *blocks).zip(inverses) {
        let mut codes = [0; STRIP];
        for at in 0..STRIP {
            codes[at] = math::to_int(values[at] * inverse) as u8;
        }
        block[..STRIP].copy_from_slice(&codes);
        one_at_a_time();
    }
    for (block, unit) in blocks.iter_mut().zip(units).take(strips.len()) {
        // A sum of unsigned bytes is one instruction.
        let sum = |half: &[u8]| half.iter().map(|&code| i32::from(code ^ 128)).sum::<i32>() - 64 * STRIP as i32;
        let offset = |half: &[u8]| sum(half) as f32 * (-128.0 * unit);
        let low = offset(&block[..STRIP / 2]);
        let high = offset(&block[STRIP / 2..STRIP]);
        block[STRIP..].copy_from_slice([unit, low, high, low + high].map(f32::to_ne_bytes).as_flattened());
        one_at_a_time();
    }
}

/// Keeps a loop over blocks from being vectorized across them, with gathers, rather than within each.
#[inline(always)]
fn one_at_a_time() {
    std::hint::black_box(());
}
