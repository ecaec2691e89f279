//! How a matrix lies in memory. Packing moves bits and rounds nothing.
//!
//! A matrix is cut into *tiles* of [`TILE`] rows, and a tile into *blocks* of whole groups. Everything in a block is a
//! vector with one entry for each row, which is a SIMD register on the CPU and a tensor core's operand on the GPU:
//!
//! ```text
//! tile:  [row scales: f32]?  block...
//! block: [outer scales, outer biases: f16]?  scales...  biases...  strip...
//! strip:  32 columns as planes of 8, 4, 2 or 1 bits, lowest first
//! ```
//!
//! A plane of `w` bits is `w` vectors of 32-bit words. Columns `4j..4j + 4` are the bytes of word `j % w`, shifted up by
//! `j / w * w`. A strip of a code book has the parts of its [`Indices`] in place of planes, each as vectors: words of low
//! bytes, the word of signs, and the other bits as one item of 8 or 16.
//!
//! Floats are row-major on a GPU, where cuBLAS reads them in place. On the CPU they go column by column,
//! bf16 in pairs of columns. On a GPU, the signed bytes of nested scales have 128 added, which spares an instruction.

use hipc_ir::TensorId;
use hipc_ir::format::{Code, Factors, Float, Format, Indices, NESTED_COLUMNS, Quantized, Row, Scale, Weights};
use hipc_ir::tape::{Matrix, STRIP};

pub const TILE: usize = 16;
/// Bytes of one 32-bit word for each row of a tile.
pub const VECTOR_BYTES: usize = 4 * TILE;

/// How a back end wants floating-point matrices, and the pages of a cache. Quantized matrices are always in tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// In tiles of [`TILE`] rows, from which one entry of each row makes a SIMD vector.
    Tiles,
    /// Row by row, as a library of products takes them.
    Rows,
}

/// Where each part of a packed matrix lies.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub matrix: Matrix,
    order: Order,
    pub row_major: bool,
    /// Tiles of one expert: an even number, the last ones padded with zeros.
    pub tiles: usize,
    pub tile_bytes: usize,
    /// Where a tile's blocks start.
    pub blocks_at: usize,
    pub blocks: usize,
    pub block_columns: usize,
    pub block_bytes: usize,
    /// Places in a block.
    pub scales_at: usize,
    pub biases_at: usize,
    pub codes_at: usize,
    pub strip_bytes: usize,
}

/// The bits of a code that lie in each of its two planes.
pub struct Planes {
    pub low: usize,
    pub high: usize,
}

pub const fn planes(bits: usize) -> Planes {
    let low = 1 << bits.ilog2();
    Planes { low, high: bits - low }
}

/// Where a block has its scales, or its biases.
struct FactorPlaces {
    /// The f16 factors of a nested scale.
    outer: usize,
    groups: usize,
}

impl Layout {
    pub fn new(matrix: Matrix, order: Order) -> Self {
        let mut blocks_at = 0;
        let mut scales_at = 0;
        let mut biases_at = 0;
        let mut codes_at = 0;
        let (block_columns, strip_bytes) = match matrix.format {
            Format::Float(float) => (STRIP, TILE * STRIP * float.bytes()),
            Format::Quantized(format) => {
                let nested = format.scale.is_nested();
                let columns = if nested { NESTED_COLUMNS } else { format.group.max(STRIP) };
                let factors = columns / format.group * TILE * format.scale.bits() / 8;
                blocks_at = usize::from(format.row_scale) * VECTOR_BYTES;
                scales_at = usize::from(nested) * 2 * TILE * (1 + usize::from(format.bias));
                biases_at = scales_at + factors;
                codes_at = biases_at + usize::from(format.bias) * factors;
                match format.code {
                    Code::Book(book) => (columns, TILE * book.indices().bytes()),
                    code => (columns, code.bits() * VECTOR_BYTES),
                }
            }
        };
        let blocks = matrix.columns.div_ceil(block_columns);
        let block_bytes = codes_at + block_columns / STRIP * strip_bytes;
        let row_major = order == Order::Rows && matches!(matrix.format, Format::Float(_));
        let tiles = 2 * matrix.rows.div_ceil(2 * TILE);
        let tile_bytes = match matrix.format {
            // The CPU reads no padding beside floats, and a matrix as narrow as an adapter's would be half padding.
            Format::Float(float) if !row_major => TILE * float.bytes() * matrix.columns.next_multiple_of(2),
            _ => blocks_at + blocks * block_bytes,
        };
        Self {
            matrix,
            order,
            row_major,
            tiles,
            tile_bytes,
            blocks_at,
            blocks,
            block_columns,
            block_bytes,
            scales_at,
            biases_at,
            codes_at,
            strip_bytes,
        }
    }

    pub fn expert_bytes(&self) -> usize {
        self.tiles * self.tile_bytes
    }

    pub fn bytes(&self) -> usize {
        self.matrix.experts * self.expert_bytes()
    }

    /// Fills the zeroed `out` with tiles from `first` on, counted through all experts, and releases their source.
    pub fn pack(&self, weights: &dyn Weights, tensor: TensorId, first: usize, out: &mut [u8]) {
        let mut row = Row::default();
        let rows = self.matrix.rows;
        let first_row = |tile: usize| tile / self.tiles * rows + (tile % self.tiles * TILE).min(rows);
        let end = first + out.len() / self.tile_bytes;
        for (at, tile) in (first..).zip(out.chunks_exact_mut(self.tile_bytes)) {
            for (lane, source) in (first_row(at)..first_row(at + 1)).enumerate() {
                weights.read(tensor, source, &mut row);
                self.place(&mut row, lane, tile);
            }
        }
        weights.release(tensor, first_row(first)..first_row(end));
    }

    fn place(&self, row: &mut Row, lane: usize, tile: &mut [u8]) {
        match self.matrix.format {
            _ if self.row_major => tile[lane * self.tile_bytes / TILE..][..row.codes.len()].copy_from_slice(&row.codes),
            Format::Float(Float::F16) => scatter::<2>(&row.codes, lane, tile),
            Format::Float(_) => {
                row.codes.resize(row.codes.len().next_multiple_of(4), 0);
                scatter::<4>(&row.codes, lane, tile);
            }
            Format::Quantized(format) => {
                if format.row_scale {
                    scatter::<4>(&row.row_scale.to_le_bytes(), lane, tile);
                }
                if self.order == Order::Rows && format.scale == Scale::Nested {
                    row.scales.groups.iter_mut().chain(&mut row.biases.groups).for_each(|byte| *byte ^= 0x80);
                }
                let blocks = &mut tile[self.blocks_at..];
                self.place_factors(
                    format,
                    &row.scales,
                    FactorPlaces { outer: 0, groups: self.scales_at },
                    lane,
                    blocks,
                );
                self.place_factors(
                    format,
                    &row.biases,
                    FactorPlaces { outer: 2 * TILE, groups: self.biases_at },
                    lane,
                    blocks,
                );
                if let Code::Book(book) = format.code {
                    return self.place_indices(book.indices(), &row.codes, lane, blocks);
                }
                row.codes.resize(self.blocks * self.block_columns, 0);
                let place = match format.code.bits() {
                    1 => Self::place_codes::<1>,
                    2 => Self::place_codes::<2>,
                    3 => Self::place_codes::<3>,
                    4 => Self::place_codes::<4>,
                    5 => Self::place_codes::<5>,
                    6 => Self::place_codes::<6>,
                    _ => Self::place_codes::<8>,
                };
                place(self, &row.codes, lane, blocks);
            }
        }
    }

    fn place_factors(
        &self,
        format: Quantized,
        factors: &Factors,
        places: FactorPlaces,
        lane: usize,
        blocks: &mut [u8],
    ) {
        let bits = format.scale.bits();
        let each = self.block_columns / format.group * bits / 8;
        for (block, groups) in blocks.chunks_exact_mut(self.block_bytes).zip(factors.groups.chunks(each)) {
            match bits {
                4 | 8 => scatter::<1>(groups, lane, &mut block[places.groups..]),
                16 => scatter::<2>(groups, lane, &mut block[places.groups..]),
                _ => scatter::<4>(groups, lane, &mut block[places.groups..]),
            }
        }
        for (block, outer) in blocks.chunks_exact_mut(self.block_bytes).zip(factors.outer.chunks(2)) {
            scatter::<2>(outer, lane, &mut block[places.outer..]);
        }
    }

    fn place_indices(&self, indices: Indices, strips: &[u8], lane: usize, blocks: &mut [u8]) {
        let places = blocks.chunks_exact_mut(self.block_bytes);
        let places = places.flat_map(|block| block[self.codes_at..].chunks_exact_mut(self.strip_bytes));
        for (place, strip) in places.zip(strips.chunks_exact(indices.bytes())) {
            let (words, high) = strip.split_at(indices.high_at());
            scatter::<4>(words, lane, place);
            let high_place = &mut place[TILE * indices.high_at()..];
            match high.len() {
                2 => scatter::<2>(high, lane, high_place),
                _ => scatter::<1>(high, lane, high_place),
            }
        }
    }

    fn place_codes<const BITS: usize>(&self, codes: &[u8], lane: usize, blocks: &mut [u8]) {
        let Planes { low, high } = planes(BITS);
        for (block, codes) in blocks.chunks_exact_mut(self.block_bytes).zip(codes.chunks_exact(self.block_columns)) {
            for (strip, codes) in
                block[self.codes_at..].chunks_exact_mut(BITS * VECTOR_BYTES).zip(codes.as_chunks::<STRIP>().0)
            {
                let mut words = [0; BITS];
                for (j, four) in codes.as_chunks().0.iter().map(|four| u32::from_le_bytes(*four)).enumerate() {
                    words[j % low] |= (four & byte_mask(low)) << (j / low * low);
                    if let Some(plane) = j.checked_div(high) {
                        words[low + j % high] |= (four >> low & byte_mask(high)) << (plane * high);
                    }
                }
                scatter::<4>(words.map(u32::to_le_bytes).as_flattened(), lane, strip);
            }
        }
    }
}

/// The low `bits` of each byte of a word.
pub const fn byte_mask(bits: usize) -> u32 {
    ((1 << bits) - 1) * 0x0101_0101
}

/// Puts items of `N` bytes into one lane of successive vectors.
#[inline(always)]
fn scatter<const N: usize>(items: &[u8], lane: usize, vectors: &mut [u8]) {
    for (vector, item) in
        vectors.as_chunks_mut::<N>().0.as_chunks_mut::<TILE>().0.iter_mut().zip(items.as_chunks::<N>().0)
    {
        vector[lane % TILE] = *item;
    }
}
