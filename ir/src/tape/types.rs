//! What a buffer holds.

use std::fmt;

use serde::Serialize;

use crate::format::Format;
use crate::graph::State;
use crate::table::{Row, Table};

/// Columns that a matmul takes at a time. Its inputs are padded with zeros to a multiple of this.
pub const STRIP: usize = 32;
/// [`STRIP`] signed bytes, their scale, and -128 times the scaled sums of both halves and of the whole.
pub const INT8_BLOCK_BYTES: usize = STRIP + 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub enum Encoding {
    F32,
    Bf16,
    Int8,
    U32,
}

/// One row of a value in memory: `vectors` of `width` elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct RowType {
    pub encoding: Encoding,
    pub vectors: usize,
    pub width: usize,
}

impl RowType {
    pub fn f32(len: usize) -> RowType {
        RowType { encoding: Encoding::F32, vectors: 1, width: len }
    }

    pub fn elements(self) -> usize {
        self.vectors * self.width
    }

    /// Bytes from one vector to the next.
    pub fn pitch(self) -> usize {
        let steps = self.width.div_ceil(STRIP);
        match self.encoding {
            Encoding::F32 | Encoding::U32 => 4 * self.width,
            // Rows a multiple of 1 KiB apart would compete for the same few cache sets.
            Encoding::Bf16 => 2 * STRIP * (steps + usize::from(steps.is_multiple_of(16))),
            Encoding::Int8 => INT8_BLOCK_BYTES * steps,
        }
    }

    pub fn row_bytes(self) -> usize {
        self.vectors * self.pitch()
    }
}

/// `experts` matrices of `[rows, columns]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Matrix {
    pub format: Format,
    pub experts: usize,
    pub rows: usize,
    pub columns: usize,
}

/// How a cache keeps its keys and values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub enum Kv {
    #[default]
    Bf16,
    /// A signed byte each, and a bf16 scale for every [`STRIP`] of a vector. What is read is their product, rounded to bf16.
    Q8,
}

/// A paged K/V cache. Caches that keep the same window share a pool, and so a page table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct CacheShape {
    pub heads: usize,
    pub key_width: usize,
    pub value_width: usize,
    pub window: Option<usize>,
    /// Positions in a page.
    pub page: usize,
    pub pool: usize,
    pub pools: usize,
    pub kv: Kv,
}

impl CacheShape {
    pub fn padded_key_width(&self) -> usize {
        self.key_width.next_multiple_of(STRIP)
    }

    pub fn padded_value_width(&self) -> usize {
        self.value_width.next_multiple_of(STRIP)
    }

    /// Elements of one head in one page: its keys, then its values.
    pub fn head_elements(&self) -> usize {
        self.page * (self.padded_key_width() + self.padded_value_width())
    }

    /// In 8 bits, the scales follow the elements, as `[step][slot]`.
    pub fn head_bytes(&self) -> usize {
        let elements = self.head_elements();
        if self.kv == Kv::Q8 { elements + 2 * elements / STRIP } else { 2 * elements }
    }

    pub fn page_bytes(&self) -> usize {
        self.heads * self.head_bytes()
    }

    /// Where a row's own key and value are kept. The row must have a slot.
    pub fn slot_of(&self, table: Table, row: &Row) -> CacheSlot {
        let slot = row.slot as usize;
        let page = table.page(row, slot / self.page, self.pool, self.pools);
        CacheSlot { page_offset: page * self.page_bytes(), in_page: slot % self.page }
    }
}

/// The place of one position in a cache.
#[derive(Clone, Copy, Debug)]
pub struct CacheSlot {
    /// The bytes from the start of the cache to its page.
    pub page_offset: usize,
    /// Which of the page's positions it is.
    pub in_page: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Type {
    Rows(RowType),
    /// So many f32, the same for every row.
    Constant(usize),
    Matrix(Matrix),
    /// A matrix in row-major bf16, with its columns padded to [`STRIP`].
    Expanded {
        rows: usize,
        columns: usize,
    },
    Cache(CacheShape),
    /// One for each sequence.
    State(State),
    /// So many 32-bit words, whose meaning is the kernel's own.
    Words(usize),
}

impl Type {
    /// Bytes for each row of a buffer, for the types that can be scratch.
    pub fn row_bytes(self) -> Option<u64> {
        match self {
            Type::Rows(form) => Some(form.row_bytes() as u64),
            Type::Expanded { rows, columns } => (rows as u64).checked_mul(2 * columns.next_multiple_of(STRIP) as u64),
            Type::Words(words) => (words as u64).checked_mul(4),
            Type::Constant(_) | Type::Matrix(_) | Type::Cache(_) | Type::State(_) => None,
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let times = |count: usize| if count == 1 { String::new() } else { format!("{count}x") };
        match *self {
            Type::Rows(RowType { encoding, vectors, width }) => {
                write!(f, "{}[{}{width}]", format!("{encoding:?}").to_lowercase(), times(vectors))
            }
            Type::Constant(len) => write!(f, "f32[{len}]"),
            Type::Matrix(Matrix { format, experts, rows, columns }) => {
                write!(f, "{format}[{}{rows}x{columns}]", times(experts))
            }
            Type::Expanded { rows, columns } => write!(f, "bf16[{rows}x{columns}]"),
            Type::Cache(cache) => {
                let name = if cache.kv == Kv::Q8 { "kv8" } else { "kv" };
                write!(f, "{name}[{}({}+{})]", times(cache.heads), cache.key_width, cache.value_width)
            }
            Type::State(state) => write!(f, "f32[{}]", state.floats()),
            Type::Words(words) => write!(f, "words[{words}]"),
        }
    }
}
