//! GGML's block types. Each is one row of a table: a [`Quantized`] format, and where a block keeps its planes.

mod books;
mod join;

use half::f16;
use hipc_ir::format::{BOOK_COLUMNS, Book, Code, Float, Quantized, Row, Scale};

/// One of GGML's quantized types, which store a matrix's row as blocks of a fixed size.
#[derive(Debug)]
pub struct BlockType {
    pub name: &'static str,
    /// The type's number in a GGUF header.
    pub id: u32,
    /// Weights in one block.
    pub weights: usize,
    /// Bytes in one block.
    pub bytes: usize,
    pub format: Quantized,
    /// Fills a block's codes, and appends its scales and biases to the row's.
    split: fn(&[u8], &mut [u8], &mut Row),
}

impl PartialEq for BlockType {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl BlockType {
    /// Takes whole blocks apart, into a cleared row.
    pub fn unpack(&self, blocks: &[u8], row: &mut Row) {
        let mut codes = std::mem::take(&mut row.codes);
        let code_bytes = match self.format.code {
            Code::Book(book) => self.weights / BOOK_COLUMNS * book.indices().bytes(),
            _ => self.weights,
        };
        codes.resize(blocks.len() / self.bytes * code_bytes, 0);
        for (block, codes) in blocks.chunks_exact(self.bytes).zip(codes.chunks_exact_mut(code_bytes)) {
            (self.split)(block, codes, row);
        }
        row.codes = codes;
    }
}

/// The block types of activations, which no weight has. They are listed so that a refusal can name them.
pub(crate) const REFUSED: &[(u32, &str)] = &[(9, "Q8_1"), (15, "Q8_K")];

const F16: Scale = Scale::Float(Float::F16);

const fn int(bits: u8, zero: u8) -> Code {
    Code::Int { bits, zero }
}

const fn without_bias(code: Code, group: usize, scale: Scale) -> Quantized {
    Quantized { code, group, scale, bias: false, row_scale: false }
}

const fn with_bias(code: Code, group: usize, scale: Scale) -> Quantized {
    Quantized { bias: true, ..without_bias(code, group, scale) }
}

const fn from_book(book: Book, group: usize) -> Quantized {
    without_bias(Code::Book(book), group, Scale::NestedOdd)
}

/// A ternary block has one scale, which is repeated for its two groups.
const TERNARY: Quantized = without_bias(int(2, 1), 128, F16);

/// The block types that hipc reads.
pub static BLOCK_TYPES: [BlockType; 25] = [
    BlockType {
        name: "Q4_0",
        id: 2,
        weights: 32,
        bytes: 18,
        format: without_bias(int(4, 8), 32, F16),
        split: scale_and_nibbles,
    },
    BlockType {
        name: "Q4_1",
        id: 3,
        weights: 32,
        bytes: 20,
        format: with_bias(int(4, 0), 32, F16),
        split: |block, codes, row| {
            row.scales.groups.extend(&block[..2]);
            row.biases.groups.extend(&block[2..4]);
            planes::<4, 16>(&block[4..20], codes, 0);
        },
    },
    BlockType {
        name: "Q5_0",
        id: 6,
        weights: 32,
        bytes: 22,
        format: without_bias(int(5, 16), 32, F16),
        split: |block, codes, row| {
            row.scales.groups.extend(&block[..2]);
            planes::<1, 1>(&block[2..6], codes, 4);
            planes::<4, 16>(&block[6..22], codes, 0);
        },
    },
    BlockType {
        name: "Q5_1",
        id: 7,
        weights: 32,
        bytes: 24,
        format: with_bias(int(5, 0), 32, F16),
        split: |block, codes, row| {
            row.scales.groups.extend(&block[..2]);
            row.biases.groups.extend(&block[2..4]);
            planes::<1, 1>(&block[4..8], codes, 4);
            planes::<4, 16>(&block[8..24], codes, 0);
        },
    },
    BlockType {
        name: "Q8_0",
        id: 8,
        weights: 32,
        bytes: 34,
        format: without_bias(int(8, 128), 32, F16),
        split: |block, codes, row| {
            row.scales.groups.extend(&block[..2]);
            for (code, byte) in codes.iter_mut().zip(&block[2..]) {
                *code = byte ^ 128;
            }
        },
    },
    BlockType {
        name: "Q2_K",
        id: 10,
        weights: 256,
        bytes: 84,
        format: with_bias(int(2, 0), 16, Scale::Nested),
        split: |block, codes, row| {
            row.scales.groups.extend(block[..16].iter().map(|byte| byte & 15));
            row.biases.groups.extend(block[..16].iter().map(|byte| (byte >> 4).wrapping_neg()));
            planes::<2, 32>(&block[16..80], codes, 0);
            row.scales.outer.extend(&block[80..82]);
            row.biases.outer.extend(&block[82..84]);
        },
    },
    BlockType {
        name: "Q3_K",
        id: 11,
        weights: 256,
        bytes: 110,
        format: without_bias(int(3, 4), 16, Scale::Nested),
        split: |block, codes, row| {
            planes::<1, 32>(&block[..32], codes, 2);
            planes::<2, 32>(&block[32..96], codes, 0);
            let mut scales = [0; 16];
            planes::<4, 8>(&block[96..104], &mut scales, 0);
            planes::<2, 4>(&block[104..108], &mut scales, 4);
            row.scales.groups.extend(scales.map(|scale| scale.wrapping_sub(32)));
            row.scales.outer.extend(&block[108..110]);
        },
    },
    BlockType {
        name: "Q4_K",
        id: 12,
        weights: 256,
        bytes: 144,
        format: with_bias(int(4, 0), 32, Scale::Nested),
        split: |block, codes, row| {
            six_bit_factors(block, row);
            planes::<4, 32>(&block[16..144], codes, 0);
        },
    },
    BlockType {
        name: "Q5_K",
        id: 13,
        weights: 256,
        bytes: 176,
        format: with_bias(int(5, 0), 32, Scale::Nested),
        split: |block, codes, row| {
            six_bit_factors(block, row);
            planes::<1, 32>(&block[16..48], codes, 4);
            planes::<4, 32>(&block[48..176], codes, 0);
        },
    },
    BlockType {
        name: "Q6_K",
        id: 14,
        weights: 256,
        bytes: 210,
        format: without_bias(int(6, 32), 16, Scale::Nested),
        split: |block, codes, row| {
            planes::<4, 64>(&block[..128], codes, 0);
            planes::<2, 32>(&block[128..192], codes, 4);
            row.scales.groups.extend(&block[192..208]);
            row.scales.outer.extend(&block[208..210]);
        },
    },
    BlockType {
        name: "IQ4_NL",
        id: 20,
        weights: 32,
        bytes: 18,
        format: without_bias(Code::NonLinear, 32, F16),
        split: scale_and_nibbles,
    },
    BlockType {
        name: "IQ4_XS",
        id: 23,
        weights: 256,
        bytes: 136,
        format: without_bias(Code::NonLinear, 32, Scale::Nested),
        split: |block, codes, row| {
            row.scales.outer.extend(&block[..2]);
            let mut scales = [0; 8];
            planes::<2, 1>(&block[2..4], &mut scales, 4);
            planes::<4, 1>(&block[4..8], &mut scales, 0);
            row.scales.groups.extend(scales.map(|scale| scale.wrapping_sub(32)));
            planes::<4, 16>(&block[8..136], codes, 0);
        },
    },
    BlockType {
        name: "MXFP4",
        id: 39,
        weights: 32,
        bytes: 17,
        format: without_bias(Code::E2M1, 32, Scale::E8M0),
        split: |block, codes, row| {
            row.scales.groups.push(block[0]);
            planes::<4, 16>(&block[1..17], codes, 0);
        },
    },
    BlockType {
        name: "NVFP4",
        id: 40,
        weights: 64,
        bytes: 36,
        format: without_bias(Code::E2M1, 16, Scale::E4M3),
        split: |block, codes, row| {
            row.scales.groups.extend(&block[..4]);
            planes::<4, 8>(&block[4..36], codes, 0);
        },
    },
    BlockType { name: "IQ1_S", id: 19, weights: 256, bytes: 50, format: from_book(Book::Iq1, 32), split: books::iq1_s },
    BlockType { name: "IQ1_M", id: 29, weights: 256, bytes: 56, format: from_book(Book::Iq1, 16), split: books::iq1_m },
    BlockType {
        name: "IQ2_XXS",
        id: 16,
        weights: 256,
        bytes: 66,
        format: from_book(Book::Iq2Xxs, 32),
        split: books::iq2_xxs,
    },
    BlockType {
        name: "IQ2_XS",
        id: 17,
        weights: 256,
        bytes: 74,
        format: from_book(Book::Iq2Xs, 16),
        split: books::iq2_xs,
    },
    BlockType {
        name: "IQ2_S",
        id: 22,
        weights: 256,
        bytes: 82,
        format: from_book(Book::Iq2S, 16),
        split: books::iq2_s,
    },
    BlockType {
        name: "IQ3_XXS",
        id: 18,
        weights: 256,
        bytes: 98,
        format: from_book(Book::Iq3Xxs, 32),
        split: books::iq3_xxs,
    },
    BlockType {
        name: "IQ3_S",
        id: 21,
        weights: 256,
        bytes: 110,
        format: from_book(Book::Iq3S, 32),
        split: books::iq3_s,
    },
    BlockType {
        name: "TQ1_0",
        id: 34,
        weights: 256,
        bytes: 54,
        format: TERNARY,
        split: |block, codes, row| {
            row.scales.groups.extend(block[52..54].iter().chain(&block[52..54]));
            ternary_digits(&block[..32], &mut codes[..160]);
            ternary_digits(&block[32..48], &mut codes[160..240]);
            ternary_digits(&block[48..52], &mut codes[240..]);
        },
    },
    BlockType {
        name: "TQ2_0",
        id: 35,
        weights: 256,
        bytes: 66,
        format: TERNARY,
        split: |block, codes, row| {
            row.scales.groups.extend(block[64..66].iter().chain(&block[64..66]));
            planes::<2, 32>(&block[..64], codes, 0);
        },
    },
    BlockType {
        name: "Q1_0",
        id: 41,
        weights: 128,
        bytes: 18,
        format: with_bias(int(1, 0), 128, F16),
        split: |block, codes, row| {
            // A weight is the stored number or its negation.
            let magnitude = f16::from_le_bytes([block[0], block[1]]);
            row.scales.groups.extend((magnitude + magnitude).to_le_bytes());
            row.biases.groups.extend((-magnitude).to_le_bytes());
            planes::<1, 1>(&block[2..18], codes, 0);
        },
    },
    BlockType {
        name: "Q2_0",
        id: 42,
        weights: 64,
        bytes: 18,
        format: without_bias(int(2, 1), 64, F16),
        split: |block, codes, row| {
            row.scales.groups.extend(&block[..2]);
            planes::<2, 1>(&block[2..18], codes, 0);
        },
    },
];

/// Each run of `RUN` bytes holds `RUN` codes in its lowest `BITS` bits, the next `RUN` in the bits above, and so on.
/// Adds them to `codes`, moved up by `shift`.
#[inline(always)]
fn planes<const BITS: usize, const RUN: usize>(bytes: &[u8], codes: &mut [u8], shift: u32) {
    let (runs, _) = bytes.as_chunks::<RUN>();
    for (run, codes) in runs.iter().zip(codes.chunks_exact_mut(RUN * 8 / BITS)) {
        let (each_plane, _) = codes.as_chunks_mut::<RUN>();
        for (plane, codes) in each_plane.iter_mut().enumerate() {
            *codes = std::array::from_fn(|at| {
                let bits: u8 = (run[at] >> (plane * BITS)) & ((1 << BITS) - 1);
                codes[at] | (bits << shift)
            });
        }
    }
}

/// Each byte, as a fraction of 256, starts with several digits in base 3. The first digits of all bytes come first.
fn ternary_digits(bytes: &[u8], codes: &mut [u8]) {
    for (place, codes) in (0..).zip(codes.chunks_exact_mut(bytes.len())) {
        for (code, byte) in codes.iter_mut().zip(bytes) {
            let fraction = byte.wrapping_mul(3u8.pow(place));
            *code = ((u16::from(fraction) * 3) >> 8) as u8;
        }
    }
}

fn scale_and_nibbles(block: &[u8], codes: &mut [u8], row: &mut Row) {
    row.scales.groups.extend(&block[..2]);
    planes::<4, 16>(&block[2..18], codes, 0);
}

/// Two f16 factors, then eight scales and eight minima of six bits in twelve bytes. A minimum is a negated bias.
fn six_bit_factors(block: &[u8], row: &mut Row) {
    row.scales.outer.extend(&block[..2]);
    row.biases.outer.extend(&block[2..4]);
    let packed = &block[4..16];
    for group in 0..8 {
        // The first four groups have the low six bits of bytes 0 to 7. The other four have the nibbles of bytes 8 to 11,
        // under the two bits that those first bytes have to spare.
        let scale = match group {
            0..4 => packed[group] & 63,
            _ => (packed[group + 4] & 15) | (packed[group - 4] >> 6 << 4),
        };
        let minimum = match group {
            0..4 => packed[group + 4] & 63,
            _ => (packed[group + 4] >> 4) | (packed[group] >> 6 << 4),
        };
        row.scales.groups.push(scale);
        row.biases.groups.push(minimum.wrapping_neg());
    }
}
