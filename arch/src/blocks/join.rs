//! Puts a row's codes and factors together as GGML's blocks, which is the inverse of [`BlockType::unpack`].

use std::ops::RangeInclusive;

use hipc_ir::format::{Row, Scale};

use super::BlockType;

/// One block's share of a [`Row`].
struct Planes<'a> {
    codes: &'a [u8],
    scales: &'a [u8],
    biases: &'a [u8],
    outer_scale: &'a [u8],
    outer_bias: &'a [u8],
}

/// What it takes to write one block type.
pub(crate) struct Writable {
    name: &'static str,
    /// The whole numbers that a nested scale may be. A nested bias is the negation of one of them.
    pub multiples: RangeInclusive<i8>,
    /// Fills a block of zeros.
    join: fn(&Planes, &mut [u8]),
}

const NOT_NESTED: RangeInclusive<i8> = 1..=1;

static WRITABLE: [Writable; 12] = [
    Writable { name: "Q4_0", multiples: NOT_NESTED, join: scale_and_nibbles },
    Writable { name: "IQ4_NL", multiples: NOT_NESTED, join: scale_and_nibbles },
    Writable {
        name: "Q4_1",
        multiples: NOT_NESTED,
        join: |from, block| {
            block[..2].copy_from_slice(from.scales);
            block[2..4].copy_from_slice(from.biases);
            plane(4, 16, from.codes, 0, &mut block[4..]);
        },
    },
    Writable {
        name: "Q5_0",
        multiples: NOT_NESTED,
        join: |from, block| {
            block[..2].copy_from_slice(from.scales);
            plane(1, 1, from.codes, 4, &mut block[2..6]);
            plane(4, 16, from.codes, 0, &mut block[6..]);
        },
    },
    Writable {
        name: "Q5_1",
        multiples: NOT_NESTED,
        join: |from, block| {
            block[..2].copy_from_slice(from.scales);
            block[2..4].copy_from_slice(from.biases);
            plane(1, 1, from.codes, 4, &mut block[4..8]);
            plane(4, 16, from.codes, 0, &mut block[8..]);
        },
    },
    Writable {
        name: "Q8_0",
        multiples: NOT_NESTED,
        join: |from, block| {
            block[..2].copy_from_slice(from.scales);
            for (byte, code) in block[2..].iter_mut().zip(from.codes) {
                *byte = code ^ 128;
            }
        },
    },
    Writable {
        name: "Q2_K",
        multiples: 0..=15,
        join: |from, block| {
            for (group, byte) in block[..16].iter_mut().enumerate() {
                *byte = from.scales[group] | (from.biases[group].wrapping_neg() << 4);
            }
            plane(2, 32, from.codes, 0, &mut block[16..80]);
            block[80..82].copy_from_slice(from.outer_scale);
            block[82..].copy_from_slice(from.outer_bias);
        },
    },
    Writable {
        name: "Q3_K",
        multiples: -32..=31,
        join: |from, block| {
            plane(1, 32, from.codes, 2, &mut block[..32]);
            plane(2, 32, from.codes, 0, &mut block[32..96]);
            let scales: [u8; 16] = raised(from.scales);
            plane(4, 8, &scales, 0, &mut block[96..104]);
            plane(2, 4, &scales, 4, &mut block[104..108]);
            block[108..].copy_from_slice(from.outer_scale);
        },
    },
    Writable {
        name: "Q4_K",
        multiples: 0..=63,
        join: |from, block| {
            six_bit_factors(from, block);
            plane(4, 32, from.codes, 0, &mut block[16..]);
        },
    },
    Writable {
        name: "Q5_K",
        multiples: 0..=63,
        join: |from, block| {
            six_bit_factors(from, block);
            plane(1, 32, from.codes, 4, &mut block[16..48]);
            plane(4, 32, from.codes, 0, &mut block[48..]);
        },
    },
    Writable {
        name: "Q6_K",
        multiples: -128..=127,
        join: |from, block| {
            plane(4, 64, from.codes, 0, &mut block[..128]);
            plane(2, 32, from.codes, 4, &mut block[128..192]);
            block[192..208].copy_from_slice(from.scales);
            block[208..].copy_from_slice(from.outer_scale);
        },
    },
    Writable {
        name: "IQ4_XS",
        multiples: -32..=31,
        join: |from, block| {
            block[..2].copy_from_slice(from.outer_scale);
            let scales: [u8; 8] = raised(from.scales);
            plane(2, 1, &scales, 4, &mut block[2..4]);
            plane(4, 1, &scales, 0, &mut block[4..8]);
            plane(4, 16, from.codes, 0, &mut block[8..]);
        },
    },
];

impl BlockType {
    /// Present for the types that hipc can write.
    pub(crate) fn writable(&self) -> Option<&'static Writable> {
        WRITABLE.iter().find(|writable| writable.name == self.name)
    }

    /// Appends a row's blocks. The type is a writable one.
    pub(crate) fn pack(&self, row: &Row, out: &mut Vec<u8>) {
        let join = self.writable().expect("only writable types are packed").join;
        let factor_bytes = self.weights / self.format.group * self.format.scale.bits() / 8;
        let outer_bytes = if self.format.scale == Scale::Nested { 2 } else { 0 };
        for (nth, codes) in row.codes.chunks_exact(self.weights).enumerate() {
            let planes = Planes {
                codes,
                scales: share(&row.scales.groups, nth, factor_bytes),
                biases: share(&row.biases.groups, nth, factor_bytes),
                outer_scale: share(&row.scales.outer, nth, outer_bytes),
                outer_bias: share(&row.biases.outer, nth, outer_bytes),
            };
            let start = out.len();
            out.resize(start + self.bytes, 0);
            join(&planes, &mut out[start..]);
        }
    }
}

/// The `nth` run of so many bytes, or nothing of a plane that the format lacks.
fn share(all: &[u8], nth: usize, bytes: usize) -> &[u8] {
    all.get(nth * bytes..(nth + 1) * bytes).unwrap_or_default()
}

/// Takes `bits` of each code, from bit `shift` up. Each `run` bytes get `run` codes in their lowest bits, the next `run` in the
/// bits above, and so on.
fn plane(bits: usize, run: usize, codes: &[u8], shift: usize, bytes: &mut [u8]) {
    let mask = (1 << bits) - 1;
    for (bytes, codes) in bytes.chunks_exact_mut(run).zip(codes.chunks_exact(run * 8 / bits)) {
        for (nth, codes) in codes.chunks_exact(run).enumerate() {
            for (byte, code) in bytes.iter_mut().zip(codes) {
                *byte |= ((code >> shift) & mask) << (nth * bits);
            }
        }
    }
}

/// Signed scales of six bits, as they are stored: with 32 added.
fn raised<const GROUPS: usize>(scales: &[u8]) -> [u8; GROUPS] {
    std::array::from_fn(|group| scales[group].wrapping_add(32))
}

fn scale_and_nibbles(from: &Planes, block: &mut [u8]) {
    block[..2].copy_from_slice(from.scales);
    plane(4, 16, from.codes, 0, &mut block[2..]);
}

/// The layout is described where it is read.
fn six_bit_factors(from: &Planes, block: &mut [u8]) {
    block[..2].copy_from_slice(from.outer_scale);
    block[2..4].copy_from_slice(from.outer_bias);
    let minimum = |group: usize| from.biases[group].wrapping_neg();
    for early in 0..4 {
        let late = early + 4;
        block[4 + early] = from.scales[early] | (from.scales[late] >> 4 << 6);
        block[8 + early] = minimum(early) | (minimum(late) >> 4 << 6);
        block[12 + early] = (from.scales[late] & 15) | (minimum(late) << 4);
    }
}
