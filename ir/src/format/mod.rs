//! How weights are coded. Every quantized format is `row_scale * (scale[group] * value(code) + bias[group])`.

mod book;

use std::fmt;
use std::ops::Range;

use half::{bf16, f16};
use serde::Serialize;

pub use self::book::{BOOK_COLUMNS, Book, Indices};
use crate::contract::Tensor;
use crate::id::TensorId;

/// Columns that share the outer factor of a [nested](Scale::is_nested) scale.
pub const NESTED_COLUMNS: usize = 256;

/// How a tensor's values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Format {
    Float(Float),
    Quantized(Quantized),
}

/// A floating-point type that a whole tensor, or its scales, may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Float {
    F32,
    F16,
    Bf16,
}

/// Small codes, with factors that groups of columns share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Quantized {
    pub code: Code,
    /// Columns that share a scale: 16, 32, 64 or 128.
    pub group: usize,
    pub scale: Scale,
    /// Whether each group has a bias, coded as its scale is.
    pub bias: bool,
    /// Whether each row has a factor of its own, which is how a global scale survives cutting and merging.
    pub row_scale: bool,
}

/// What the bits of one quantized weight mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Code {
    /// The unsigned code less `zero`. `bits` is 1, 2, 3, 4, 5, 6 or 8.
    Int {
        bits: u8,
        zero: u8,
    },
    /// Four bits that index [`NON_LINEAR`].
    NonLinear,
    E2M1,
    E4M3,
    /// Four bits that are not stored, but looked up for several columns at once.
    Book(Book),
}

/// How the scale of a group is stored, and its bias if it has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Scale {
    Float(Float),
    E4M3,
    E8M0,
    /// A signed byte, times one f16 for every [`NESTED_COLUMNS`].
    Nested,
    /// An odd number, `2n + 1` for a nibble `n`, times such an f16. Two groups share a byte, the first in its low half.
    NestedOdd,
}

pub const NON_LINEAR: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice each E2M1 value, which makes them integers.
pub const E2M1_DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

pub fn e4m3(byte: u8) -> f32 {
    let exponent = u32::from(byte >> 3 & 15);
    let mantissa = f32::from(byte & 7);
    let magnitude = match (exponent, byte & 127) {
        (_, 127) => f32::NAN,
        (0, _) => mantissa / 512.0,
        _ => (8.0 + mantissa) * f32::from_bits((exponent + 117) << 23),
    };
    if byte > 127 { -magnitude } else { magnitude }
}

pub fn e8m0(byte: u8) -> f32 {
    f32::from_bits((u32::from(byte) << 23).max(1 << 22))
}

impl Float {
    pub const fn bytes(self) -> usize {
        if matches!(self, Self::F32) { 4 } else { 2 }
    }

    /// Fills `out` from the start of little-endian `bytes`.
    fn read_all(self, bytes: &[u8], out: &mut [f32]) {
        let bytes = &bytes[..out.len() * self.bytes()];
        let halves = bytes.as_chunks().0.iter().map(|&half| u16::from_le_bytes(half));
        match self {
            Self::F32 => {
                out.iter_mut().zip(bytes.as_chunks().0).for_each(|(value, &word)| *value = f32::from_le_bytes(word))
            }
            Self::F16 => out.iter_mut().zip(halves).for_each(|(value, bits)| *value = f16::from_bits(bits).to_f32()),
            Self::Bf16 => out.iter_mut().zip(halves).for_each(|(value, bits)| *value = bf16::from_bits(bits).to_f32()),
        }
    }

    /// Element `at` of little-endian `bytes`.
    #[inline]
    pub fn read(self, bytes: &[u8], at: usize) -> f32 {
        match self {
            Self::F32 => f32::from_le_bytes(bytes.as_chunks().0[at]),
            Self::F16 => f16::from_le_bytes(bytes.as_chunks().0[at]).to_f32(),
            Self::Bf16 => bf16::from_le_bytes(bytes.as_chunks().0[at]).to_f32(),
        }
    }
}

impl Code {
    pub const fn bits(self) -> usize {
        match self {
            Self::Int { bits, .. } => bits as usize,
            Self::NonLinear | Self::E2M1 | Self::Book(_) => 4,
            Self::E4M3 => 8,
        }
    }

    /// The bits that are stored for a weight, on average.
    pub fn stored_bits(self) -> f64 {
        match self {
            Self::Book(book) => (8 * book.indices().bytes()) as f64 / BOOK_COLUMNS as f64,
            _ => self.bits() as f64,
        }
    }

    #[inline]
    pub fn value(self, code: u8) -> f32 {
        match self {
            Self::Int { zero, .. } => f32::from(code) - f32::from(zero),
            Self::NonLinear => f32::from(NON_LINEAR[usize::from(code)]),
            Self::E2M1 => f32::from(E2M1_DOUBLED[usize::from(code)]) / 2.0,
            Self::E4M3 => e4m3(code),
            Self::Book(book) => f32::from(book.values()[usize::from(code)]) * book.unit(),
        }
    }
}

impl Scale {
    pub const fn bits(self) -> usize {
        match self {
            Self::Float(float) => 8 * float.bytes(),
            Self::E4M3 | Self::E8M0 | Self::Nested => 8,
            Self::NestedOdd => 4,
        }
    }

    /// Whether groups share an outer factor.
    pub const fn is_nested(self) -> bool {
        matches!(self, Self::Nested | Self::NestedOdd)
    }
}

impl Quantized {
    /// Why no kernel could decode a row of so many columns, if none could.
    pub fn fault(self, columns: usize) -> Option<String> {
        let Self { code, group, scale, .. } = self;
        if ![1, 2, 3, 4, 5, 6, 8].contains(&code.bits()) {
            return Some(format!("no kernel has codes of {} bits", code.bits()));
        }
        if ![16, 32, 64, 128].contains(&group) {
            return Some(format!("no kernel has groups of {group}"));
        }
        let comes_in_sixteens = match code {
            Code::Book(book) => book.indices().width == 8,
            _ => matches!(code, Code::Int { bits: 2 | 3 | 4 | 6, .. } | Code::E2M1),
        };
        if group == 16 && !comes_in_sixteens {
            return Some(format!("no kernel has {code:?} in groups of 16"));
        }
        if matches!(code, Code::Book(_)) && (scale != Scale::NestedOdd || self.bias) {
            return Some(format!("no kernel has {code:?} with a bias, or with other scales than odd ones"));
        }
        if scale.is_nested() && !columns.is_multiple_of(NESTED_COLUMNS) {
            return Some(format!("{columns} columns are not whole blocks of {NESTED_COLUMNS}"));
        }
        None
    }
}

impl Format {
    pub const BF16: Self = Self::Float(Float::Bf16);

    /// Whether it is a float with more bits than bf16, whose products therefore take inputs with more bits too.
    pub fn is_wide(self) -> bool {
        matches!(self, Self::Float(Float::F16 | Float::F32))
    }

    /// Whether the codes are small integers, which the CPU multiplies by int8 activations.
    pub fn is_integer(self) -> bool {
        matches!(self, Self::Quantized(quantized) if quantized.code != Code::E4M3)
    }

    /// The value of each column of a row.
    pub fn dequantize(self, row: &Row, out: &mut [f32]) {
        let format = match self {
            Self::Float(float) => return float.read_all(&row.codes, out),
            Self::Quantized(format) => format,
        };
        let looked_up: Vec<u8>;
        let codes = match format.code {
            Code::Book(book) => {
                looked_up = row.codes.chunks(book.indices().bytes()).flat_map(|strip| book.codes(strip)).collect();
                &looked_up
            }
            _ => &row.codes,
        };
        for (group, (values, codes)) in out.chunks_mut(format.group).zip(codes.chunks(format.group)).enumerate() {
            let scale = row.scales.value(format, group);
            let bias = if format.bias { row.biases.value(format, group) } else { -0.0 };
            let factor = if format.row_scale { row.row_scale } else { 1.0 };
            for (value, &code) in values.iter_mut().zip(codes) {
                *value = (scale * format.code.value(code) + bias) * factor;
            }
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lower = |name: &dyn fmt::Debug| format!("{name:?}").to_lowercase();
        let format = match self {
            Self::Float(float) => return f.write_str(&lower(float)),
            Self::Quantized(format) => format,
        };
        let code = match format.code {
            Code::Int { bits, zero: 0 } => format!("u{bits}"),
            Code::Int { bits, .. } => format!("i{bits}"),
            Code::Book(book) => lower(&book),
            code => lower(&code),
        };
        let scale = if let Scale::Float(float) = format.scale { lower(&float) } else { lower(&format.scale) };
        let bias = if format.bias { "+bias" } else { "" };
        let row = if format.row_scale { "*row" } else { "" };
        write!(f, "{code}/{}*{scale}{bias}{row}", format.group)
    }
}

/// One row of a tensor, taken apart but not rounded: the form between a file's layout and a kernel's.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Row {
    /// One byte for each code, the [`Indices`] of each strip, or the little-endian bytes of each float.
    pub codes: Vec<u8>,
    pub scales: Factors,
    pub biases: Factors,
    pub row_scale: f32,
}

/// A row's scales or biases, as little-endian bytes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Factors {
    pub groups: Vec<u8>,
    /// The f16 factors of a nested scale.
    pub outer: Vec<u8>,
}

impl Factors {
    fn value(&self, format: Quantized, group: usize) -> f32 {
        let outer = || Float::F16.read(&self.outer, group * format.group / NESTED_COLUMNS);
        match format.scale {
            Scale::Float(float) => float.read(&self.groups, group),
            Scale::E4M3 => e4m3(self.groups[group]),
            Scale::E8M0 => e8m0(self.groups[group]),
            Scale::Nested => outer() * f32::from(self.groups[group] as i8),
            Scale::NestedOdd => outer() * f32::from(2 * (self.groups[group / 2] >> (group % 2 * 4) & 15) + 1),
        }
    }
}

impl Row {
    pub fn clear(&mut self) {
        let Self { codes, scales, biases, .. } = self;
        for plane in [codes, &mut scales.groups, &mut scales.outer, &mut biases.groups, &mut biases.outer] {
            plane.clear();
        }
        self.row_scale = 1.0;
    }
}

/// The values of a contract's tensors. Rows are numbered through all of a tensor's experts.
pub trait Weights: Send + Sync {
    fn format(&self, tensor: TensorId) -> Format;

    /// Replaces the contents of `out`.
    fn read(&self, tensor: TensorId, row: usize, out: &mut Row);

    /// Says that these rows will not be read again soon, so that their memory can be given back.
    fn release(&self, _tensor: TensorId, _rows: Range<usize>) {}

    /// A file that has been written to since it was opened, so that its rows can no longer be trusted.
    fn changed_file(&self) -> Option<&std::path::Path> {
        None
    }

    fn dequantize(&self, tensor: TensorId, row: usize, scratch: &mut Row, out: &mut [f32]) {
        self.read(tensor, row, scratch);
        self.format(tensor).dequantize(scratch, out);
    }

    /// A vector of I64, whose row is their bytes.
    fn integers(&self, tensor: TensorId) -> Vec<i64> {
        let mut row = Row::default();
        self.read(tensor, 0, &mut row);
        row.codes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect()
    }

    /// All values of a small tensor.
    fn values(&self, id: TensorId, tensor: &Tensor) -> Vec<f32> {
        if tensor.integers {
            let mut values = Vec::new();
            let mut scratch = Row::default();
            for row in 0..tensor.rows() {
                self.read(id, row, &mut scratch);
                values.extend(scratch.codes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes) as f32));
            }
            return values;
        }
        let mut values = vec![0.0; tensor.rows() * tensor.columns()];
        let mut scratch = Row::default();
        for (row, out) in values.chunks_mut(tensor.columns()).enumerate() {
            self.dequantize(id, row, &mut scratch, out);
        }
        values
    }
}
