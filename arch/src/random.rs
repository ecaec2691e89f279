//! Seeded random weights, made as they are read. Speed depends on shapes and formats, so these serve for benchmarks.

use std::sync::Arc;

use half::{bf16, f16};
use hipc_ir::TensorId;
use hipc_ir::format::{Code, Factors, Float, Format, NESTED_COLUMNS, Quantized, Row, Scale, Weights};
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
            let group = if quantized.scale == Scale::Nested { NESTED_COLUMNS } else { quantized.group };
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
        graph.ngrams.iter().for_each(|ngram| matrices[ngram.table.0] = true);
        Self { graph, formats: vec![format; matrices.len()], matrices }
    }
}

fn push(float: Float, value: f32, bytes: &mut Vec<u8>) {
    match float {
        Float::F32 => bytes.extend(value.to_le_bytes()),
        Float::F16 => bytes.extend(f16::from_f32(value).to_le_bytes()),
        Float::Bf16 => bytes.extend(bf16::from_f32(value).to_le_bytes()),
    }
}

/// Appends a factor near `value`.
fn push_factor(format: Quantized, group: usize, value: f32, random: &mut fastrand::Rng, to: &mut Factors) {
    let exponent = value.abs().log2().round() as i32;
    match format.scale {
        Scale::Float(float) => push(float, value * (0.75 + random.f32() / 2.0), &mut to.groups),
        Scale::E4M3 => to.groups.push(((exponent + 7).clamp(0, 14) as u8) << 3 | random.u8(..8)),
        Scale::E8M0 => to.groups.push((exponent + 126) as u8 + random.u8(..2)),
        Scale::Nested => {
            if (group * format.group).is_multiple_of(NESTED_COLUMNS) {
                push(Float::F16, value / 32.0, &mut to.outer);
            }
            to.groups.push(random.u8(24..40));
        }
    }
}

impl Weights for Random {
    fn format(&self, tensor: TensorId) -> Format {
        self.formats[tensor.0]
    }

    fn read(&self, tensor: TensorId, row: usize, out: &mut Row) {
        let mut random =
            fastrand::Rng::with_seed(((tensor.0 as u64) << 32 | row as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let columns = self.graph.tensors[tensor].columns();
        // Uniform weights of this reach keep a product as large as its input.
        let (middle, reach) = if self.matrices[tensor.0] { (0.0, (3.0 / columns as f32).sqrt()) } else { (0.75, 0.25) };
        out.clear();
        if self.graph.tensors[tensor].integers {
            return out.codes.extend((0..columns).flat_map(|_| random.i64(1..1 << 20).to_le_bytes()));
        }
        let format = match self.formats[tensor.0] {
            Format::Quantized(format) => format,
            Format::Float(float) => {
                return (0..columns)
                    .for_each(|_| push(float, middle + reach * (random.i16(..) as f32 / 32768.0), &mut out.codes));
            }
        };
        let largest_code = ((1u32 << format.code.bits()) - 1) as u8;
        out.codes.resize(columns, 0);
        random.fill(&mut out.codes);
        // One E4M3 exponent bit stays clear, which rules out NaN.
        let mask = if format.code == Code::E4M3 { 0xbf } else { largest_code };
        out.codes.iter_mut().for_each(|code| *code &= mask);
        let (low, high) = (0..=mask)
            .map(|code| format.code.value(code & mask))
            .fold((0f32, 0f32), |(low, high), value| (low.min(value), high.max(value)));
        out.row_scale = if format.row_scale { 0.25 + random.f32() / 4.0 } else { 1.0 };
        let scale = 2.0 * reach / (high - low) / out.row_scale;
        for group in 0..columns.div_ceil(format.group) {
            push_factor(format, group, scale, &mut random, &mut out.scales);
            if format.bias {
                push_factor(format, group, -scale * (high + low) / 2.0, &mut random, &mut out.biases);
            }
        }
    }
}
