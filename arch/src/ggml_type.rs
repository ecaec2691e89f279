//! The types in which hipc writes a GGUF file's tensors.

use std::fmt;

use hipc_ir::format::{Float, Format, Row};

use crate::blocks::{BLOCK_TYPES, BlockType};

/// A float, or one of the block types that hipc can round to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GgmlType {
    Float(Float),
    Blocks(&'static BlockType),
}

impl GgmlType {
    pub const F32: Self = Self::Float(Float::F32);

    /// Every type that can be written.
    pub fn all() -> impl Iterator<Item = Self> {
        let blocks = BLOCK_TYPES.iter().filter(|blocks| blocks.writable().is_some());
        [Float::F32, Float::F16, Float::Bf16].map(Self::Float).into_iter().chain(blocks.map(Self::Blocks))
    }

    /// The name may be in either case.
    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|kind| kind.name().eq_ignore_ascii_case(name))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Float(Float::F32) => "F32",
            Self::Float(Float::F16) => "F16",
            Self::Float(Float::Bf16) => "BF16",
            Self::Blocks(blocks) => blocks.name,
        }
    }

    /// Its number in a GGUF header.
    pub fn id(self) -> u32 {
        match self {
            Self::Float(Float::F32) => 0,
            Self::Float(Float::F16) => 1,
            Self::Float(Float::Bf16) => 30,
            Self::Blocks(blocks) => blocks.id,
        }
    }

    pub fn format(self) -> Format {
        match self {
            Self::Float(float) => Format::Float(float),
            Self::Blocks(blocks) => Format::Quantized(blocks.format),
        }
    }

    /// Whether a row of so many columns is whole blocks.
    pub fn fits(self, columns: usize) -> bool {
        match self {
            Self::Float(_) => true,
            Self::Blocks(blocks) => columns.is_multiple_of(blocks.weights),
        }
    }

    /// The bytes of so many weights, which are whole blocks.
    pub fn bytes(self, weights: usize) -> usize {
        match self {
            Self::Float(float) => weights * float.bytes(),
            Self::Blocks(blocks) => weights / blocks.weights * blocks.bytes,
        }
    }

    /// Replaces the contents of `row` with those of one stored row.
    pub fn unpack(self, bytes: &[u8], row: &mut Row) {
        row.clear();
        match self {
            Self::Float(_) => row.codes.extend(bytes),
            Self::Blocks(blocks) => blocks.unpack(bytes, row),
        }
    }
}

impl fmt::Display for GgmlType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
