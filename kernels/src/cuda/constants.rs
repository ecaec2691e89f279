//! The structs of constants that specialize a kernel's templates.

use std::fmt::Display;

use hipc_ir::format::{Book, Code, E2M1_DOUBLED, Float, Format, NON_LINEAR, Scale};
use hipc_ir::tape::{CacheShape, Kv, Matrix, Type};

use crate::layout::{Layout, Order, Planes, TILE, planes};

/// A C++ struct that is being written.
pub(super) struct Constants(String);

impl Constants {
    pub fn new(name: impl Display) -> Self {
        Self(format!("struct {name} {{\n"))
    }

    pub fn line(self, line: impl Display) -> Self {
        Self(format!("{}  {line}\n", self.0))
    }

    pub fn numbers(self, numbers: &[(&str, usize)]) -> Self {
        let each: Vec<_> = numbers.iter().map(|(name, value)| format!("{name} = {value}u")).collect();
        self.line(format!("static constexpr u32 {};", each.join(", ")))
    }

    /// A function of the launch's arguments.
    pub fn getter(self, declaration: &str, value: impl Display) -> Self {
        self.line(format!("DEVICE static {declaration}(const Args& args) {{ return {value}; }}"))
    }

    pub fn end(self) -> String {
        self.0 + "};\n"
    }
}

/// An expression with exactly this value.
pub(super) fn float(value: f32) -> String {
    if value.is_finite() { format!("({value:e}f)") } else { format!("__uint_as_float({}u)", value.to_bits()) }
}

/// `Matrix<at>` or `Cache<at>`, for a parameter that is one.
pub(super) fn of_param(at: usize, ty: Type) -> String {
    match ty {
        Type::Matrix(matrix) => of_matrix(at, matrix),
        Type::Cache(cache) => of_cache(at, cache),
        _ => String::new(),
    }
}

fn float_name(float: Float) -> String {
    format!("{float:?}").to_uppercase()
}

/// The bf16 that add up to one input of a matrix or a cache.
pub(super) fn terms(is_wide: bool) -> usize {
    if is_wide { 2 } else { 1 }
}

fn of_cache(at: usize, cache: CacheShape) -> String {
    Constants::new(format!("Cache{at}"))
        .numbers(&[("HEADS", cache.heads), ("PAGE", cache.page), ("POOL", cache.pool), ("POOLS", cache.pools)])
        .numbers(&[
            ("KEY_PITCH", cache.padded_key_width()),
            ("VALUE_PITCH", cache.padded_value_width()),
            ("READ_PITCH", cache.padded_read_width()),
            ("LATENT", (cache.latent_width > 0).into()),
            ("EVERY", cache.every),
            ("HEAD_BYTES", cache.head_bytes()),
            ("Q8", (cache.kv == Kv::Q8).into()),
        ])
        .line(format!("static constexpr u32 KIND = {};", float_name(cache.kv.float())))
        .numbers(&[("TERMS", terms(cache.kv.is_wide())), ("PLANES", cache.kv.float().bytes() / 2)])
        .end()
}

fn of_matrix(at: usize, matrix: Matrix) -> String {
    let layout = Layout::new(matrix, Order::Rows);
    let constants = Constants::new(format!("Matrix{at}")).numbers(&[
        ("COLUMNS", matrix.columns),
        ("INPUT_TERMS", terms(matrix.format.is_wide())),
        ("BLOCKS", layout.blocks),
        ("BLOCK_COLUMNS", layout.block_columns),
        ("BLOCK_BYTES", layout.block_bytes),
        ("TILE_BYTES", layout.tile_bytes),
    ]);
    let format = match matrix.format {
        Format::Float(float) => {
            return constants.line(format!("static constexpr u32 KIND = {}, ROW_SCALE = 0;", float_name(float))).end();
        }
        Format::Quantized(format) => format,
    };
    let bytes = ByteCodes::of(format.code);
    let Planes { low, high } = planes(format.code.bits());
    let kind = match format.code {
        Code::Int { .. } => "INTEGER",
        Code::NonLinear | Code::E2M1 => "TABLE",
        Code::Book(_) => "BOOK",
        Code::E4M3 => "E4M3",
    };
    let scale = match format.scale {
        Scale::Float(float) => float_name(float),
        Scale::NestedOdd => "NESTED_ODD".into(),
        scale => format!("{scale:?}").to_uppercase(),
    };
    let constants = if let Code::Book(book) = format.code { with_book(constants, book) } else { constants };
    let table = |word: usize| bytes.table.map_or(0, |table| u32::from_le_bytes(table.as_chunks().0[word]) as usize);
    constants
        .line(format!("static constexpr u32 KIND = {kind}, SCALE = SCALE_{scale};"))
        .line(format!("static constexpr float FACTOR = {};", float(bytes.factor)))
        .numbers(&[("LOW_BITS", low), ("HIGH_BITS", high), ("ZERO", bytes.zero.into()), ("WIDE", bytes.wide.into())])
        .numbers(&[("GROUP", format.group), ("BIAS", format.bias.into()), ("ROW_SCALE", format.row_scale.into())])
        .numbers(&[("BLOCKS_AT", layout.blocks_at), ("STRIP_BYTES", layout.strip_bytes)])
        .numbers(&[("SCALES_AT", layout.scales_at), ("BIASES_AT", layout.biases_at), ("CODES_AT", layout.codes_at)])
        .numbers(&[("TABLE0", table(0)), ("TABLE1", table(1)), ("TABLE2", table(2)), ("TABLE3", table(3))])
        .end()
}

/// The entries of each book that these parameters use.
pub(super) fn books(types: impl Iterator<Item = Type>) -> String {
    let mut books = Vec::new();
    for ty in types {
        if let Type::Matrix(Matrix { format: Format::Quantized(format), .. }) = ty
            && let Code::Book(book) = format.code
            && !books.contains(&book)
        {
            books.push(book);
        }
    }
    let declaration = |book: Book| {
        let entries = String::from_iter(book.entries().iter().map(|entry| format!("{entry:#x},")));
        format!("DEVICE_TABLE u32 BOOK_{book:?}[] = {{{entries}}};\n")
    };
    books.into_iter().map(declaration).collect()
}

/// Adds what a matrix needs to find its entries in a book.
fn with_book(constants: Constants, book: Book) -> Constants {
    let indices = book.indices();
    constants
        .numbers(&[("ENTRY_QUADS", indices.width / 4), ("INDEX_HIGH_BITS", indices.high_bits)])
        .numbers(&[("SIGNED", indices.is_signed.into()), ("SIGNS_AT", TILE * indices.signs_at())])
        .numbers(&[("HIGH_AT", TILE * indices.high_at()), ("HIGH_BYTES", indices.bytes() - indices.high_at())])
        .line(format!("DEVICE static u32 entry(u32 index) {{ return BOOK_{book:?}[index]; }}"))
}

/// Integer codes as unsigned bytes: a value is `(table[code] - zero) * factor`.
#[derive(Clone, Copy)]
struct ByteCodes {
    table: Option<[u8; 16]>,
    zero: u8,
    factor: f32,
    /// Whether a byte can exceed 127.
    wide: bool,
}

impl ByteCodes {
    fn of(code: Code) -> Self {
        let shifted = |values: [i8; 16], zero: u8| Some(values.map(|value| (value as u8).wrapping_add(zero)));
        match code {
            Code::Int { bits, zero } => Self { table: None, zero, factor: 1.0, wide: bits == 8 },
            Code::NonLinear => Self { table: shifted(NON_LINEAR, 128), zero: 128, factor: 1.0, wide: true },
            Code::E2M1 => Self { table: shifted(E2M1_DOUBLED, 12), zero: 12, factor: 0.5, wide: false },
            Code::Book(book) => Self { table: shifted(book.values(), 64), zero: 64, factor: book.unit(), wide: false },
            Code::E4M3 => Self { table: None, zero: 0, factor: 1.0, wide: true },
        }
    }
}
