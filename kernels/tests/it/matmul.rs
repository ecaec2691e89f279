//! Every kind of code and scale, at ragged sizes.

use fastrand::Rng;
use half::{bf16, f16};
use hipc_ir::format::{
    BOOK_COLUMNS, Book, Code, Factors, Float, Format, NESTED_COLUMNS, Quantized, Row, Scale, Weights,
};
use hipc_ir::primitive::linear::{Input, Matmul, Part};
use hipc_ir::tape::{Encoding, INT8_BLOCK_BYTES, Matrix, Operand, RowType, STRIP, Type, Work};
use hipc_ir::{TensorId, table};
use hipc_kernels::codec::{decode, encode};
use hipc_kernels::cpu::Isa;
use hipc_kernels::layout::{Layout, Order};

use crate::support::*;

/// Four tiles and a part, so that the last is all padding.
const OUTPUTS: usize = 69;

fn formats() -> Vec<Format> {
    let int = |bits, zero| Code::Int { bits, zero };
    let half = Scale::Float(Float::F16);
    let plain = |code, group, scale| Quantized { code, group, scale, bias: false, row_scale: false };
    let biased = |code, group, scale| Quantized { bias: true, ..plain(code, group, scale) };
    let quantized = [
        biased(int(1, 0), 128, half),
        plain(int(2, 1), 64, half),
        plain(Code::Book(Book::Iq1), 16, Scale::NestedOdd),
        plain(Code::Book(Book::Iq1), 32, Scale::NestedOdd),
        plain(Code::Book(Book::Iq2Xxs), 32, Scale::NestedOdd),
        plain(Code::Book(Book::Iq2Xs), 16, Scale::NestedOdd),
        plain(Code::Book(Book::Iq2S), 16, Scale::NestedOdd),
        plain(Code::Book(Book::Iq3Xxs), 32, Scale::NestedOdd),
        plain(Code::Book(Book::Iq3S), 32, Scale::NestedOdd),
        plain(int(3, 4), 16, Scale::Nested),
        plain(int(4, 8), 32, half),
        plain(int(4, 3), 32, half),
        plain(int(5, 16), 32, half),
        plain(int(6, 32), 16, Scale::Nested),
        plain(int(8, 128), 32, half),
        biased(int(2, 0), 16, Scale::Nested),
        biased(int(3, 0), 64, half),
        biased(int(4, 0), 32, Scale::Nested),
        biased(int(5, 0), 32, Scale::Float(Float::F32)),
        biased(int(6, 0), 64, Scale::Float(Float::Bf16)),
        biased(int(8, 0), 128, Scale::Float(Float::Bf16)),
        plain(Code::NonLinear, 32, Scale::Nested),
        plain(Code::E2M1, 32, Scale::E8M0),
        Quantized { row_scale: true, ..plain(Code::E2M1, 16, Scale::E4M3) },
        Quantized { row_scale: true, ..plain(Code::E4M3, 32, Scale::E8M0) },
        plain(Code::E4M3, 128, Scale::Float(Float::F32)),
    ];
    [Float::Bf16, Float::F16, Float::F32]
        .map(Format::Float)
        .into_iter()
        .chain(quantized.map(Format::Quantized))
        .collect()
}

fn floats(float: Float, values: Vec<f32>) -> Vec<u8> {
    match float {
        Float::F32 => values.into_iter().flat_map(f32::to_le_bytes).collect(),
        Float::F16 => values.into_iter().flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
        Float::Bf16 => values.into_iter().flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
    }
}

/// Random rows. Of integer codes, the first row is all the largest and the second all the smallest.
struct Noise(Matrix);

impl Weights for Noise {
    fn format(&self, _: TensorId) -> Format {
        self.0.format
    }

    fn read(&self, _: TensorId, row: usize, out: &mut Row) {
        let random = &mut Rng::with_seed(row as u64);
        let columns = self.0.columns;
        out.clear();
        let format = match self.0.format {
            Format::Float(float) => return out.codes = floats(float, noise(random, columns)),
            Format::Quantized(format) => format,
        };
        let (largest, code_bytes) = match format.code {
            Code::Book(book) => (u8::MAX, columns / BOOK_COLUMNS * book.indices().bytes()),
            code => (u8::MAX >> (8 - code.bits()), columns),
        };
        out.codes.extend((0..code_bytes).map(|_| match (format.code, row) {
            (Code::E4M3, _) => random.u8(..127) | random.u8(..2) << 7,
            (_, 0) => largest,
            (_, 1) => 0,
            _ => random.u8(..=largest),
        }));
        let groups = columns.div_ceil(format.group);
        let mut factors = Factors::default();
        for wanted in [Some(&mut out.scales), format.bias.then_some(&mut out.biases)].into_iter().flatten() {
            factors.groups = match format.scale {
                Scale::Float(float) => floats(float, noise(random, groups)),
                Scale::E4M3 => (0..groups).map(|_| random.u8(..127)).collect(),
                Scale::E8M0 => (0..groups).map(|_| random.u8(124..130)).collect(),
                Scale::Nested => (0..groups).map(|_| random.u8(..)).collect(),
                Scale::NestedOdd => (0..groups / 2).map(|_| random.u8(..)).collect(),
            };
            if format.scale.is_nested() {
                factors.outer = floats(Float::F16, noise(random, columns / NESTED_COLUMNS));
            }
            wanted.clone_from(&factors);
        }
        out.row_scale = 0.5 + random.f32();
    }
}

/// A few groups, and a part of one where the format allows that.
fn few_columns(format: Format) -> usize {
    match format {
        Format::Float(_) | Format::Quantized(Quantized { code: Code::E4M3, group: 128, .. }) => 163,
        Format::Quantized(Quantized { scale: Scale::Nested | Scale::NestedOdd, .. }) => 2 * NESTED_COLUMNS,
        Format::Quantized(format) => 3 * format.group,
    }
}

#[test]
fn products_are_right_and_have_the_same_bits_everywhere() {
    for format in formats() {
        check(format, few_columns(format), 67, &[(1, 1), (2, 3), (5, 1), (8, 2), (15, 1), (67, 2)]);
    }
}

/// Their strips are unpacked in several chunks, some of which start inside a block of scales.
#[test]
fn so_have_those_of_long_rows() {
    for format in formats().into_iter().filter(|format| format.is_integer()) {
        check(format, 7 * NESTED_COLUMNS, 19, &[(19, 2)]);
    }
}

/// Every count of rows that a register block can leave over, and more rows than one panel takes.
#[test]
fn so_have_those_of_any_batch_on_any_threads() {
    let chosen = formats().into_iter().filter(|format| match format {
        Format::Quantized(format) => matches!(format.code, Code::Int { bits: 4 | 8, .. }) && !format.bias,
        Format::Float(float) => *float == Float::Bf16,
    });
    for format in chosen {
        let batches = Vec::from_iter((3..=23).map(|rows| (rows, 1 + rows % 7)));
        check(format, 64, 23, &batches);
        check(format, 64, 301, &[(301, 1), (301, 3), (301, 40)]);
    }
}

/// Holds the products of single vectors to f64, and those of each batch, given as rows and threads, to their bits.
fn check(format: Format, columns: usize, vectors: usize, batches: &[(usize, usize)]) {
    let matrix = Matrix { format, experts: 1, rows: OUTPUTS, columns };
    let layout = Layout::new(matrix, Order::Tiles);
    let width = matrix.columns;
    let mut packed = vec![0; layout.bytes()];
    layout.pack(&Noise(matrix), TensorId(0), 0, &mut packed);
    let form =
        RowType { encoding: if format.is_integer() { Encoding::Int8 } else { Encoding::Bf16 }, vectors: 1, width };
    // The two constant vectors take 16-bit sums to their limits.
    let values =
        [vec![0.7; width], vec![-0.3; width], noise(&mut Rng::with_seed(1000), (vectors - 2) * width)].concat();
    let inputs = Vec::from_iter(values.chunks(width).flat_map(|vector| encode(form, vector)));
    let multiply = |how: (Isa, usize), rows: usize| -> Vec<f32> {
        let strip = |inputs: &[u8]| {
            let parts = vec![Part { weight: Operand::new(1), output: Some(Operand::new(2)) }];
            let work = Work::Matmul(Matmul {
                input: Input::Stored(Operand::new(0)),
                parts,
                routing: None,
                epilogue: None,
                sequel: None,
                sweep: 1,
                tiled: None,
            });
            let rows = vec![table::Row::default(); inputs.len() / form.pitch()];
            let buffers = [(Type::Rows(form), inputs), (Type::Matrix(matrix), &packed[..])];
            // SAFETY: the input is in the format's encoding, and the matrix in its layout.
            unsafe { launch(how, work, &buffers, Type::Rows(RowType::f32(OUTPUTS)), &rows, &[]) }
        };
        inputs.chunks(rows * form.pitch()).flat_map(strip).collect()
    };

    let mut weights = vec![0.0; OUTPUTS * width];
    for (row, out) in weights.chunks_mut(width).enumerate() {
        Noise(matrix).dequantize(TensorId(0), row, &mut Row::default(), out);
    }
    let single = multiply((Isa::best(), 1), 1);
    for (vector, found) in decode(form, &inputs).chunks(width).zip(single.chunks(OUTPUTS)) {
        let product = |row: &[f32]| row.iter().zip(vector).map(|(&w, &x)| f64::from(w) * f64::from(x)).sum();
        let distance = distance(found, &Vec::from_iter(weights.chunks(width).map(product)));
        assert!(distance < 2e-6, "{format}: {distance}");
    }
    for isa in Isa::available() {
        for &(rows, threads) in batches {
            assert!(bits(&multiply((isa, threads), rows)) == bits(&single), "{format}: {rows} rows, {isa:?}");
        }
    }
}

#[test]
fn int8_inputs_are_within_half_a_step_of_their_block() {
    let form = RowType { encoding: Encoding::Int8, vectors: 1, width: 32 };
    for seed in 0..2000 {
        let size = 1.37f32.powi(seed % 200 - 100);
        let values = Vec::from_iter(noise(&mut Rng::with_seed(seed as u64), 32).into_iter().map(|value| value * size));
        let peak = values.iter().fold(0f32, |peak, value| peak.max(value.abs()));
        for (found, value) in decode(form, &encode(form, &values)).into_iter().zip(&values) {
            assert!((found - value).abs() <= 0.5001 * peak / 127.0, "{value} became {found}");
        }
    }
}

/// The products above hold only the offset that their format reads, and only to rounding.
#[test]
fn int8_offsets_are_exact_sums_of_their_block() {
    // More blocks than are quantized at once, and a part of one.
    let form = RowType { encoding: Encoding::Int8, vectors: 1, width: 37 * STRIP + 5 };
    let mut values = noise(&mut Rng::with_seed(3), form.width);
    values[..STRIP / 2].fill(-1.0);
    values[STRIP / 2..STRIP + STRIP / 2].fill(1.0);
    values[2 * STRIP..3 * STRIP].fill(0.0);
    for block in encode(form, &values).chunks(INT8_BLOCK_BYTES) {
        let float = |nth: usize| f64::from(f32::from_ne_bytes(block[STRIP..].as_chunks().0[nth]));
        let offset = |codes: &[u8]| -128.0 * float(0) * codes.iter().map(|&code| f64::from(code as i8)).sum::<f64>();
        assert_eq!(float(1), offset(&block[..STRIP / 2]));
        assert_eq!(float(2), offset(&block[STRIP / 2..STRIP]));
        assert_eq!(float(3), offset(&block[..STRIP]));
    }
}
