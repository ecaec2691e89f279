//! Seeded random weights, made as they are read. Speed depends on shapes and formats, so these serve for benchmarks.

use std::sync::Arc;

use half::{bf16, f16};
use hipc_ir::TensorId;
use hipc_ir::format::{BOOK_COLUMNS, Code, Factors, Float, Format, NESTED_COLUMNS, Quantized, Row, Scale, Weights};
use hipc_ir::graph::{Graph, Op};

use crate::quantizable::{Q4_0, Q8_0, quantizable};

/// The formats that have a name on the command line.
pub const RANDOM_FORMATS: [(&str, Format); 7] = [
    ("bf16", Format::BF16),
    ("f16", Format::Float(Float::F16)),
    ("f32", Format::Float(Float::F32)),
    ("q8_0", Q8_0),
    ("q4_0", Q4_0),
    (
        "q4_k",
        Format::Quantized(Quantized {
            code: Code::Int { bits: 4, zero: 0 },
            group: 32,
            scale: Scale::Nested,
            bias: true,
            row_scale: false,
        }),
    ),
    (
        "nvfp4",
        Format::Quantized(Quantized { code: Code::E2M1, group: 16, scale: Scale::E4M3, bias: false, row_scale: true }),
    ),
];

/// Weights that are made up as they are read. A row's values follow from its tensor's id and its number.
pub struct Random {
    graph: Arc<Graph>,
    formats: Vec<Format>,
    /// Whether each tensor is a matrix. The others are gains, near 1.
    matrices: Vec<bool>,
}

impl Random {
    /// A matrix whose rows are not whole groups of `format` stays bf16, and so do routers.
    pub fn new(graph: Arc<Graph>, format: Format) -> Self {
        let mut random = Self::everywhere(graph, format);
        if let Format::Quantized(quantized) = format {
            let group = if quantized.scale.is_nested() { NESTED_COLUMNS } else { quantized.group };
            let fits = quantizable(&random.graph, group);
            random.formats = fits.into_iter().map(|fits| if fits { format } else { Format::BF16 }).collect();
        }
        random
    }

    /// Gives every tensor the format, whatever its shape.
    pub fn everywhere(graph: Arc<Graph>, format: Format) -> Self {
        let mut matrices = vec![false; graph.tensors.len()];
        for id in graph.ids() {
            if let Op::Linear(tensor) | Op::Lookup(tensor) = graph[id].op {
                matrices[tensor.0] = true;
            }
        }
        for ngram in &graph.ngrams {
            matrices[ngram.table.0] = true;
        }
        Self { graph, formats: vec![format; matrices.len()], matrices }
    }
}

/// Appends `value` as the little-endian bytes of a `float`.
pub(crate) fn push(float: Float, value: f32, bytes: &mut Vec<u8>) {
    match float {
        Float::F32 => bytes.extend(value.to_le_bytes()),
        Float::F16 => bytes.extend(f16::from_f32(value).to_le_bytes()),
        Float::Bf16 => bytes.extend(bf16::from_f32(value).to_le_bytes()),
    }
}

/// Appends the scale or the bias of one group, chosen at random near `value`.
fn push_factor(format: Quantized, group: usize, value: f32, random: &mut fastrand::Rng, to: &mut Factors) {
    let exponent = value.abs().log2().round() as i32;
    match format.scale {
        Scale::Float(float) => push(float, value * (0.75 + random.f32() / 2.0), &mut to.groups),
        Scale::E4M3 => {
            let biased = (exponent + 7).clamp(0, 14) as u8;
            let mantissa = random.u8(..8);
            to.groups.push((biased << 3) | mantissa);
        }
        Scale::E8M0 => to.groups.push((exponent + 126) as u8 + random.u8(..2)),
        Scale::Nested => to.groups.push(random.u8(24..40)),
        Scale::NestedOdd if group.is_multiple_of(2) => to.groups.push(random.u8(..) | 0xcc),
        Scale::NestedOdd => {}
    }
    if format.scale.is_nested() && (group * format.group).is_multiple_of(NESTED_COLUMNS) {
        push(Float::F16, value / 32.0, &mut to.outer);
    }
}

/// Fills a cleared row with random codes, and with factors that spread their values over a width of twice `reach`.
fn fill_quantized(format: Quantized, columns: usize, reach: f32, random: &mut fastrand::Rng, out: &mut Row) {
    let largest_code = ((1u32 << format.code.bits()) - 1) as u8;
    // One E4M3 exponent bit stays clear, which rules out NaN.
    let mask = if format.code == Code::E4M3 { 0xbf } else { largest_code };
    if let Code::Book(book) = format.code {
        out.codes.resize(columns / BOOK_COLUMNS * book.indices().bytes(), 0);
        random.fill(&mut out.codes);
    } else {
        out.codes.resize(columns, 0);
        random.fill(&mut out.codes);
        for code in &mut out.codes {
            *code &= mask;
        }
    }
    let mut low = 0f32;
    let mut high = 0f32;
    for code in 0..=mask {
        let value = format.code.value(code & mask);
        low = low.min(value);
        high = high.max(value);
    }
    out.row_scale = if format.row_scale { 0.25 + random.f32() / 4.0 } else { 1.0 };
    let scale = 2.0 * reach / (high - low) / out.row_scale;
    let bias = -scale * (high + low) / 2.0;
    for group in 0..columns.div_ceil(format.group) {
        push_factor(format, group, scale, random, &mut out.scales);
        if format.bias {
            push_factor(format, group, bias, random, &mut out.biases);
        }
    }
}

impl Weights for Random {
    fn format(&self, tensor: TensorId) -> Format {
        self.formats[tensor.0]
    }

    fn read(&self, tensor: TensorId, row: usize, out: &mut Row) {
        let key = ((tensor.0 as u64) << 32) | row as u64;
        let mut random = fastrand::Rng::with_seed(key.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let columns = self.graph.tensors[tensor].columns();
        out.clear();
        if self.graph.tensors[tensor].integers {
            for _ in 0..columns {
                out.codes.extend(random.i64(1..1 << 20).to_le_bytes());
            }
            return;
        }
        // Values are uniform within `reach` of `middle`. A matrix's reach keeps a product as large as its input.
        let is_matrix = self.matrices[tensor.0];
        let middle: f32 = if is_matrix { 0.0 } else { 0.75 };
        let reach: f32 = if is_matrix { (3.0 / columns as f32).sqrt() } else { 0.25 };
        match self.formats[tensor.0] {
            Format::Quantized(format) => fill_quantized(format, columns, reach, &mut random, out),
            Format::Float(float) => {
                for _ in 0..columns {
                    let unit = random.i16(..) as f32 / 32768.0;
                    push(float, middle + reach * unit, &mut out.codes);
                }
            }
        }
    }
}
