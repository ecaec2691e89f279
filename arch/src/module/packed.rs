//! Matrices of small integers, as quantizers pack them into words. Codes are stored so, and so are zero points.

use crate::catalog::Stored;

const WORD_BYTES: usize = 4;
/// For each of eight outputs, the nibble of a word in which AWQ has it.
const AWQ_NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// How a tensor holds a matrix with a row for each output. A *stream* is little-endian bits, one number after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Packing {
    /// Each row is a stream.
    Rows,
    /// Each row is signed bytes, which are read with 128 added.
    SignedBytes,
    /// Each row is the bytes of one column, in one of several matrices.
    BytesDownColumns,
    /// Each row is a stream that runs down one column of the tensor's words.
    RowsDownColumns,
    /// Each column is a stream that runs down one column of the tensor's words.
    Columns,
    /// Each column is a stream in one row of the tensor.
    ColumnsAlongRows,
    /// The same, with 1 taken from every number.
    LoweredColumnsAlongRows,
    /// The same, with the nibbles of each word in AWQ's order.
    ShuffledColumnsAlongRows,
}

/// A matrix of unsigned integers.
#[derive(Clone, Debug)]
pub(super) struct Packed {
    pub stored: Stored,
    pub packing: Packing,
    pub bits: usize,
    /// The matrix's own, through all its experts.
    pub rows: usize,
    pub columns: usize,
}

/// The 32-bit words that so many numbers take.
pub(super) fn words(count: usize, bits: usize) -> usize {
    count.saturating_mul(bits).div_ceil(32)
}

impl Packed {
    /// The shape of a tensor of words that holds a matrix so.
    pub fn shape_in_words(packing: Packing, bits: usize, rows: usize, columns: usize) -> [usize; 2] {
        match packing {
            Packing::Rows => [rows, words(columns, bits)],
            Packing::SignedBytes => [rows, columns],
            Packing::BytesDownColumns => [columns, rows],
            Packing::RowsDownColumns => [words(columns, bits), rows],
            Packing::Columns => [words(rows, bits), columns],
            _ => [columns, words(rows, bits)],
        }
    }

    /// Whether the bytes of some rows lie together.
    pub fn is_by_row(&self) -> bool {
        matches!(self.packing, Packing::Rows | Packing::SignedBytes)
    }

    /// Fills the empty `out` with a byte for each number of a row.
    pub fn read(&self, row: usize, out: &mut Vec<u8>) {
        let bits = self.bits;
        let (all, _) = self.stored.bytes().as_chunks::<WORD_BYTES>();
        let pitch = self.stored.columns();
        let word = |at: usize| u32::from_le_bytes(all[at]);
        let each_column = 0..self.columns;
        match self.packing {
            Packing::Rows => unpack_stream(self.stored.row(row, self.rows), bits, out),
            Packing::SignedBytes => out.extend(self.stored.row(row, self.rows).iter().map(|byte| byte ^ 128)),
            Packing::BytesDownColumns => {
                let matrix = self.stored.row(row / pitch, self.rows / pitch);
                out.extend(matrix[row % pitch..].iter().step_by(pitch));
            }
            Packing::RowsDownColumns => {
                let stream = Vec::from_iter(all[row..].iter().step_by(pitch).copied());
                unpack_stream(stream.as_flattened(), bits, out);
            }
            Packing::Columns => {
                out.extend(each_column.map(|column| field(|nth| word(nth * pitch + column), row, bits)))
            }
            Packing::ColumnsAlongRows => {
                out.extend(each_column.map(|column| field(|nth| word(column * pitch + nth), row, bits)));
            }
            // Where numbers do not cross words, the 1 was taken from all of a word's at once, so a 0 borrowed from the next.
            Packing::LoweredColumnsAlongRows if bits.is_power_of_two() => {
                let ones = u32::MAX / ((1 << bits) - 1);
                out.extend(
                    each_column.map(|column| field(|nth| word(column * pitch + nth).wrapping_add(ones), row, bits)),
                );
            }
            Packing::LoweredColumnsAlongRows => {
                out.extend(
                    each_column.map(|column| (field(|nth| word(column * pitch + nth), row, bits) + 1) % (1 << bits)),
                );
            }
            Packing::ShuffledColumnsAlongRows => {
                let shift = 4 * AWQ_NIBBLES[row % 8];
                out.extend(
                    all[row / 8..].iter().step_by(pitch).map(|word| (u32::from_le_bytes(*word) >> shift) as u8 & 15),
                );
            }
        }
        out.truncate(self.columns);
    }

    /// Whether every number is this one.
    pub fn is_all(&self, number: u8) -> bool {
        let mut numbers = Vec::new();
        // Equal bytes throughout repeat the first rows, which is so in every symmetric file but those of 3 bits.
        let bytes = self.stored.bytes();
        let rows = if bytes.iter().all(|&byte| byte == bytes[0]) { self.rows.min(32) } else { self.rows };
        let is_all = (0..rows).all(|row| {
            numbers.clear();
            self.read(row, &mut numbers);
            numbers.iter().all(|&found| found == number)
        });
        self.stored.release(&(0..1), 1);
        is_all
    }
}

/// The nth number of a stream, whose words `word` gives.
fn field(word: impl Fn(usize) -> u32, nth: usize, bits: usize) -> u8 {
    let first = nth * bits / 32;
    let shift = nth * bits % 32;
    let next = if shift + bits > 32 { word(first + 1) } else { 0 };
    let both = u64::from(next) << 32 | u64::from(word(first));
    (both >> shift) as u8 & (u8::MAX >> (8 - bits))
}

/// Appends one byte for each number in a stream. Its last bits may give some more than it has.
fn unpack_stream(bytes: &[u8], bits: usize, codes: &mut Vec<u8>) {
    match bits {
        8 => codes.extend(bytes),
        4 => codes.extend(bytes.iter().flat_map(|byte| [byte & 15, byte >> 4])),
        _ => codes.extend(bytes.chunks(bits).flat_map(|run| eight_codes(run, bits))),
    }
}

/// The eight codes that fill a run of `bits` bytes.
fn eight_codes(run: &[u8], bits: usize) -> [u8; 8] {
    let word = run.iter().rev().fold(0u64, |word, &byte| word << 8 | u64::from(byte));
    let mask: u8 = (1 << bits) - 1;
    std::array::from_fn(|at| (word >> (at * bits)) as u8 & mask)
}
