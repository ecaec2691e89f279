//! What a buffer holds.

use std::fmt;

use serde::Serialize;

use crate::contract::Tensor;
use crate::format::{Float, Format};
use crate::id::{CacheId, StateId, indexes};
use crate::table::{Row, Table};

/// Columns that a matmul takes at a time. Its inputs are padded with zeros to a multiple of this.
pub const STRIP: usize = 32;
/// [`STRIP`] signed bytes, and then four floats: the bytes' *unit*, and an *offset* for each half of the strip and for the
/// whole. An offset is -128 times the sum of those values, which undoes the shift of a weight to an unsigned byte.
pub const INT8_BLOCK_BYTES: usize = STRIP + 16;

/// How the numbers of a row are stored, from the most exact to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub enum Encoding {
    F32,
    /// The sum of two bf16, which keeps 16 bits. Each [`STRIP`] has its larger terms, and then its smaller ones.
    Bf16x2,
    /// Only caches have this.
    F16,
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

    /// One vector of bf16.
    pub fn bf16(len: usize) -> RowType {
        RowType { encoding: Encoding::Bf16, vectors: 1, width: len }
    }

    /// Whether it is one vector of f32, which is how a value is stored with no rounding.
    pub fn is_exact(self) -> bool {
        self == Self::f32(self.width)
    }

    pub fn elements(self) -> usize {
        self.vectors * self.width
    }

    /// Bytes from one vector to the next.
    pub fn pitch(self) -> usize {
        let strips = self.width.div_ceil(STRIP);
        match self.encoding {
            Encoding::F32 | Encoding::U32 => 4 * self.width,
            // Rows a multiple of 1 KiB apart would compete for the same few cache sets.
            Encoding::Bf16 | Encoding::F16 => 2 * STRIP * (strips + usize::from(strips.is_multiple_of(16))),
            Encoding::Bf16x2 => 4 * STRIP * (strips + usize::from(strips.is_multiple_of(8))),
            Encoding::Int8 => INT8_BLOCK_BYTES * strips,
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

impl Matrix {
    pub fn of(tensor: &Tensor, format: Format) -> Self {
        let experts = tensor.experts();
        Self { format, experts, rows: tensor.rows() / experts, columns: tensor.columns() }
    }
}

/// A matrix in row-major bf16, with its columns padded to [`STRIP`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Expanded {
    pub rows: usize,
    pub columns: usize,
}

/// So many f32, the same for every row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Constant(pub usize);

/// So many 32-bit words, whose meaning is the kernel's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Words(pub usize);

/// What a recurrent primitive keeps for each sequence. Only that primitive knows how the floats are laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct State {
    pub floats: usize,
    /// The floats that a launch must read and write for one sequence, each direction counted.
    pub moved_floats: usize,
    /// Whether it only logs tentative rows, so that each forward works through all of them again.
    pub replays_tentative_rows: bool,
}

indexes!(StateId => State);

/// A KV cache as a program declares it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Cache {
    pub heads: usize,
    pub key_width: usize,
    /// Of the values that it stores beside its keys, which may be none.
    pub value_width: usize,
    /// In a *latent* cache, which stores no values, so many elements at the start of each key are its value too.
    pub latent_width: usize,
    /// How many of the newest keys its widest reader sees. `None` is all of them.
    pub window: Option<usize>,
    /// It has one *entry* for so many positions, which the last of them writes.
    pub every: usize,
}

indexes!(CacheId => Cache);

impl Cache {
    /// The width of the values that attention reads.
    pub fn read_width(&self) -> usize {
        self.value_width + self.latent_width
    }

    pub fn retention(&self) -> Retention {
        Retention { every: self.every, window: self.window }
    }
}

/// Which positions a cache keeps. Caches that keep the same ones share a pool, and so a page table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Retention {
    pub every: usize,
    pub window: Option<usize>,
}

/// How a cache keeps its keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Kv {
    Bf16,
    F16,
    F32,
    /// A signed byte each, and a bf16 scale for every [`STRIP`] of a vector. What is read is their product, rounded to bf16.
    Q8,
}

impl Kv {
    /// The float that attention reads from it.
    pub fn float(self) -> Float {
        match self {
            Self::Bf16 | Self::Q8 => Float::Bf16,
            Self::F16 => Float::F16,
            Self::F32 => Float::F32,
        }
    }

    /// Whether it has more bits than bf16. Attention then rounds neither its queries nor its weights to bf16.
    pub fn is_wide(self) -> bool {
        self.float() != Float::Bf16
    }
}

/// A [`Cache`], with the layout of its pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct CacheShape {
    pub heads: usize,
    pub key_width: usize,
    pub value_width: usize,
    pub latent_width: usize,
    pub window: Option<usize>,
    pub every: usize,
    /// Entries in a page.
    pub page: usize,
    pub pool: usize,
    pub pools: usize,
    pub kv: Kv,
}

impl CacheShape {
    /// The cache as the program declared it, without its layout.
    pub fn declared(&self) -> Cache {
        let Self { heads, key_width, value_width, latent_width, window, every, .. } = *self;
        Cache { heads, key_width, value_width, latent_width, window, every }
    }

    /// The width of the values that attention reads.
    pub fn read_width(&self) -> usize {
        self.declared().read_width()
    }

    pub fn padded_read_width(&self) -> usize {
        self.read_width().next_multiple_of(STRIP)
    }

    #[inline]
    pub fn padded_key_width(&self) -> usize {
        self.key_width.next_multiple_of(STRIP)
    }

    #[inline]
    pub fn padded_value_width(&self) -> usize {
        self.value_width.next_multiple_of(STRIP)
    }

    /// Elements of one head in one page: its keys, then its values.
    #[inline]
    pub fn head_elements(&self) -> usize {
        self.page * (self.padded_key_width() + self.padded_value_width())
    }

    /// In 8 bits, the scales follow the elements, as `[strip][slot]`.
    #[inline]
    pub fn head_bytes(&self) -> usize {
        let elements = self.head_elements();
        if self.kv == Kv::Q8 { elements + 2 * elements / STRIP } else { self.kv.float().bytes() * elements }
    }

    #[inline]
    pub fn page_bytes(&self) -> usize {
        self.heads * self.head_bytes()
    }

    /// Where a row's own key and value are kept, if it writes any.
    #[inline]
    pub fn slot_of(&self, table: Table, row: &Row) -> Option<CacheSlot> {
        let entry = row.entry(self.every)?;
        let page = table.page(row, entry / self.page, self.pool, self.pools);
        Some(CacheSlot { page_offset: page * self.page_bytes(), in_page: entry % self.page })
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

/// The type of a buffer, and of a kernel's parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Type {
    Rows(RowType),
    Constant(Constant),
    Matrix(Matrix),
    Expanded(Expanded),
    Cache(CacheShape),
    /// One for each sequence.
    State(State),
    Words(Words),
}

/// What one variant of [`Type`] holds. An operand names it, and so can be used only as that.
pub trait Typed: Copy + PartialEq + Into<Type> {
    /// In words, as in "it is not rows".
    const KIND: &str;

    fn of(ty: Type) -> Option<Self>;
}

macro_rules! typed {
    ($($variant:ident($held:ty) is $kind:literal;)*) => {$(
        impl From<$held> for Type {
            fn from(held: $held) -> Type {
                Type::$variant(held)
            }
        }

        impl Typed for $held {
            const KIND: &str = $kind;

            #[inline]
            fn of(ty: Type) -> Option<Self> {
                if let Type::$variant(held) = ty { Some(held) } else { None }
            }
        }
    )*};
}

typed! {
    Rows(RowType) is "rows";
    Constant(Constant) is "a constant";
    Matrix(Matrix) is "a matrix";
    Expanded(Expanded) is "an expanded matrix";
    Cache(CacheShape) is "a cache";
    State(State) is "a state";
    Words(Words) is "words";
}

impl Type {
    /// Bytes for each row of a buffer, for the types that can be scratch.
    pub fn row_bytes(self) -> Option<u64> {
        match self {
            Type::Rows(row) => Some(row.row_bytes() as u64),
            Type::Expanded(Expanded { rows, columns }) => {
                (rows as u64).checked_mul(2 * columns.next_multiple_of(STRIP) as u64)
            }
            Type::Words(Words(words)) => (words as u64).checked_mul(4),
            Type::Constant(_) | Type::Matrix(_) | Type::Cache(_) | Type::State(_) => None,
        }
    }
}

/// The first axis of a shape, which is left out if it is 1.
fn times(count: usize) -> String {
    if count == 1 { String::new() } else { format!("{count}x") }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for RowType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}{}]", self.encoding, times(self.vectors), self.width)
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Type::Rows(row) => row.fmt(f),
            Type::Constant(Constant(len)) => write!(f, "f32[{len}]"),
            Type::Matrix(Matrix { format, experts, rows, columns }) => {
                write!(f, "{format}[{}{rows}x{columns}]", times(experts))
            }
            Type::Expanded(Expanded { rows, columns }) => write!(f, "bf16[{rows}x{columns}]"),
            Type::Cache(cache) => {
                let name = match cache.kv {
                    Kv::Bf16 => "kv",
                    Kv::F16 => "kv_f16",
                    Kv::F32 => "kv_f32",
                    Kv::Q8 => "kv8",
                };
                write!(f, "{name}[{}({}+{})]", times(cache.heads), cache.key_width, cache.value_width)?;
                if cache.every > 1 { write!(f, "/{}", cache.every) } else { Ok(()) }
            }
            Type::State(state) => write!(f, "f32[{}]", state.floats),
            Type::Words(Words(words)) => write!(f, "words[{words}]"),
        }
    }
}
