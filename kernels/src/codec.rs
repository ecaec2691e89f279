//! Between f32 and what lies in a tape's buffers, for the tools that look at a run.

use hipc_ir::tape::{Encoding, INT8_BLOCK_BYTES, RowType, STRIP};

pub use crate::cpu::math::{from_bf16, to_bf16};
use crate::cpu::store;

/// The values in one row of a buffer.
pub fn decode(ty: RowType, row: &[u8]) -> Vec<f32> {
    let word = |bytes: &[u8], at: usize| u32::from_ne_bytes(bytes[at..].as_chunks().0[0]);
    let value = |vector: &[u8], at: usize| match ty.encoding {
        Encoding::F32 => f32::from_bits(word(vector, 4 * at)),
        Encoding::U32 => word(vector, 4 * at) as f32,
        Encoding::Bf16 => from_bf16(u16::from_ne_bytes(vector.as_chunks().0[at])),
        Encoding::F16 => half::f16::from_ne_bytes(vector.as_chunks().0[at]).to_f32(),
        Encoding::Bf16x2 => {
            let strip = &vector.as_chunks().0[at / STRIP * 2 * STRIP..];
            let term = |nth: usize| from_bf16(u16::from_ne_bytes(strip[nth * STRIP + at % STRIP]));
            term(0) + term(1)
        }
        Encoding::Int8 => {
            let block = &vector[at / STRIP * INT8_BLOCK_BYTES..];
            f32::from(block[at % STRIP] as i8) * f32::from_bits(word(block, STRIP))
        }
    };
    row.chunks(ty.pitch()).flat_map(|vector| (0..ty.width).map(move |at| value(vector, at))).collect()
}

/// The values in each of several rows.
pub fn decode_rows(ty: RowType, rows: &[u8]) -> Vec<Vec<f32>> {
    rows.chunks(ty.row_bytes()).map(|row| decode(ty, row)).collect()
}

/// One row of a buffer that holds these values, padding included.
pub fn encode(ty: RowType, values: &[f32]) -> Vec<u8> {
    let mut row = vec![0; ty.row_bytes()];
    store::encode(ty, values, &mut row);
    row
}
