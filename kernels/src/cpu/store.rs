//! Writes f32 values in the encodings that other kernels read.

use hipc_ir::tape::{Encoding, Form, INT8_BLOCK_BYTES, STEP};

use super::math;

/// Fills one row of a buffer, padding included.
#[inline(always)]
pub(crate) fn encode(form: Form, values: &[f32], row: &mut [u8]) {
    for (values, vector) in values.chunks(form.width).zip(row.chunks_mut(form.pitch())) {
        match form.encoding {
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
            Encoding::Int8 => {
                let ((whole, rest), blocks) = (values.as_chunks(), vector.as_chunks_mut().0);
                for (values, block) in whole.iter().zip(&mut *blocks) {
                    quantize(values, block);
                }
                if !rest.is_empty() {
                    quantize(&std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0.0)), &mut blocks[whole.len()]);
                }
            }
        }
    }
}

#[inline(always)]
fn quantize(values: &[f32; STEP], block: &mut [u8; INT8_BLOCK_BYTES]) {
    // Magnitudes order as their bits do, with NaN above all: it becomes the unit, and so reaches the result.
    let peak = f32::from_bits(values.iter().fold(0, |peak, value| peak.max(value.abs().to_bits())));
    let (unit, inverse) = (peak / 127.0, if peak > 1e-30 { 127.0 / peak } else { 0.0 });
    let mut codes = [0; STEP];
    for at in 0..STEP {
        codes[at] = math::to_int(values[at] * inverse);
        block[at] = codes[at] as u8;
    }
    let sum = |half: &[i32]| half.iter().fold(0i32, |sum, &code| sum.wrapping_add(code)) as f32;
    let (low, high) = (sum(&codes[..STEP / 2]), sum(&codes[STEP / 2..]));
    block[STEP..]
        .copy_from_slice([unit, unit * low, unit * high, unit * (low + high)].map(f32::to_ne_bytes).as_flattened());
}
