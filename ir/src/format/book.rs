//! Code books: formats in which one index stands for the codes of several columns.
//!
//! The books are those of GGML's IQ types. Each file under `books/` lists one book's entries in order, with a digit for each
//! column. A column's code is that digit, with a sign bit above it, and [`Book::values`] says what the code is worth.

use std::sync::LazyLock;

use serde::Serialize;

/// The columns whose indices are stored together. It is the strip of the kernels.
pub const BOOK_COLUMNS: usize = 32;
/// The bit of a code that is not the book's digit.
const SIGN: u8 = 8;

/// One of the code books.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Book {
    /// Ternary digits, all moved up or down by an eighth. The index's top bit says which way, and takes the signs' place.
    Iq1,
    Iq2Xxs,
    Iq2Xs,
    Iq2S,
    Iq3Xxs,
    Iq3S,
}

/// How the indices of [`BOOK_COLUMNS`] columns are stored: their low bytes, a word of signs, and their other bits.
///
/// A column's sign is in the byte `column % 4` of the word, so that one mask takes four columns' signs. Its bit there is
/// [`Self::sign_bit`]. The indices' other bits form a little-endian stream.
#[derive(Clone, Copy, Debug)]
pub struct Indices {
    /// The columns in one entry of the book: 4 or 8.
    pub width: usize,
    /// The bits of an index above its low byte.
    pub high_bits: usize,
    pub is_signed: bool,
}

impl Indices {
    /// Those in a strip, which is also the bytes that their low parts take.
    pub const fn count(self) -> usize {
        BOOK_COLUMNS / self.width
    }

    pub const fn signs_at(self) -> usize {
        self.count()
    }

    pub const fn high_at(self) -> usize {
        self.signs_at() + if self.is_signed { 4 } else { 0 }
    }

    pub const fn bytes(self) -> usize {
        self.high_at() + (self.count() * self.high_bits).div_ceil(8)
    }

    /// The bit for the columns `4 * quad..4 * quad + 4`. Two quads that follow each other are a nibble apart, as their digits
    /// are in an entry.
    pub const fn sign_bit(quad: usize) -> usize {
        quad / 2 + quad % 2 * 4
    }

    /// Fills the zeroed bytes of a strip. Bit `i` of `signs` is column `i`'s.
    #[inline]
    pub fn write(self, indices: &[u16], signs: u32, strip: &mut [u8]) {
        let mut high = 0u16;
        for (nth, &index) in indices.iter().enumerate() {
            strip[nth] = index as u8;
            high |= index >> 8 << (nth * self.high_bits);
        }
        if self.is_signed {
            // The product puts each of a quad's four bits at the bottom of a byte of its own.
            let spread = |quad: usize| ((signs >> (4 * quad) & 15) * 0x0020_4081) & 0x0101_0101;
            let word = (0..BOOK_COLUMNS / 4).fold(0, |word, quad| word | spread(quad) << Self::sign_bit(quad));
            strip[self.signs_at()..][..4].copy_from_slice(&word.to_le_bytes());
        }
        for (byte, bits) in strip[self.high_at()..].iter_mut().zip(high.to_le_bytes()) {
            *byte = bits;
        }
    }
}

impl Book {
    pub const fn indices(self) -> Indices {
        let (width, high_bits) = match self {
            Self::Iq1 => (8, 4),
            Self::Iq2Xxs => (8, 0),
            Self::Iq2Xs => (8, 1),
            Self::Iq2S => (8, 2),
            Self::Iq3Xxs => (4, 0),
            Self::Iq3S => (4, 1),
        };
        Indices { width, high_bits, is_signed: !matches!(self, Self::Iq1) }
    }

    /// What each code is worth, in [`Self::unit`]s.
    pub const fn values(self) -> [i8; 16] {
        match self {
            Self::Iq1 => [-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0],
            Self::Iq2Xxs | Self::Iq2Xs | Self::Iq2S => [8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43, 0, 0, 0, 0, 0],
            Self::Iq3Xxs => [4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62],
            Self::Iq3S => [1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15],
        }
    }

    pub const fn unit(self) -> f32 {
        match self {
            Self::Iq1 | Self::Iq2Xxs | Self::Iq2Xs | Self::Iq2S => 0.125,
            Self::Iq3Xxs => 0.25,
            Self::Iq3S => 1.0,
        }
    }

    /// A word for every index. Column `i` of an entry is the nibble `i / 4` of the byte `i % 4`.
    pub fn entries(self) -> &'static [u32] {
        macro_rules! read {
            ($entries:expr) => {{
                static ENTRIES: LazyLock<Vec<u32>> = LazyLock::new(|| $entries);
                &ENTRIES
            }};
        }
        match self {
            Self::Iq1 => read!(with_both_signs(parse(include_str!("books/iq1.txt")))),
            Self::Iq2Xxs => read!(parse(include_str!("books/iq2_xxs.txt"))),
            Self::Iq2Xs => read!(parse(include_str!("books/iq2_xs.txt"))),
            Self::Iq2S => read!(parse(include_str!("books/iq2_s.txt"))),
            Self::Iq3Xxs => read!(parse(include_str!("books/iq3_xxs.txt"))),
            Self::Iq3S => read!(parse(include_str!("books/iq3_s.txt"))),
        }
    }

    /// The code of each column of a strip.
    pub fn codes(self, strip: &[u8]) -> [u8; BOOK_COLUMNS] {
        let indices = self.indices();
        let entries = self.entries();
        let high = strip[indices.high_at()..].iter().rev().fold(0, |word, &byte| word << 8 | usize::from(byte));
        std::array::from_fn(|column| {
            let nth = column / indices.width;
            let high_part = high >> (nth * indices.high_bits) & ((1 << indices.high_bits) - 1);
            let entry = entries[high_part << 8 | usize::from(strip[nth])];
            let digit = (entry >> nibble_at(column % indices.width)) as u8 & 15;
            let sign_bit = Indices::sign_bit(column / 4);
            let is_negative = indices.is_signed && strip[indices.signs_at() + column % 4] >> sign_bit & 1 == 1;
            if is_negative { digit | SIGN } else { digit }
        })
    }
}

/// The lowest bit of a column's digit in an entry.
fn nibble_at(column: usize) -> usize {
    column % 4 * 8 + column / 4 * 4
}

fn parse(book: &str) -> Vec<u32> {
    let placed = |(column, digit): (usize, u8)| u32::from(digit - b'0') << nibble_at(column);
    book.split_whitespace().map(|entry| entry.bytes().enumerate().map(placed).sum()).collect()
}

/// The entries, and then the same with the sign bit in every column.
fn with_both_signs(entries: Vec<u32>) -> Vec<u32> {
    let signs = u32::from(SIGN) * 0x1111_1111;
    entries.iter().copied().chain(entries.iter().map(|entry| entry | signs)).collect()
}
