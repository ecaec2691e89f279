//! How far rounding alone moves a value. An error is one row's L2 distance from the expected row, relative to that row.
//!
//! Each rounding adds an independent error of its dtype's unit, so several add as squares.

use hipc_ir::NodeId;
use hipc_ir::format::{Code, Float, Format, Weights};
use hipc_ir::graph::{Graph, Op};
use hipc_ir::lower::Options;
use hipc_ir::tape::{Encoding, Kernel, Kv, RowType};
use hipc_kernels::codec;

use crate::Seen;

/// Far above f32's own 3e-8: it stands for long sums in another order, and other libraries' functions.
pub const F32: f64 = 1e-5;
/// The root mean square of rounding to 8 bits.
pub const BF16: f64 = 0.0017;
/// The same for 11 bits.
pub const F16: f64 = BF16 / 8.0;
/// The same for 32 normal values that share one int8 scale.
pub const INT8: f64 = 0.0054;

pub fn of_encoding(encoding: Encoding) -> f64 {
    match encoding {
        Encoding::F32 | Encoding::Bf16x2 | Encoding::U32 => F32,
        Encoding::F16 => F16,
        Encoding::Bf16 => BF16,
        Encoding::Int8 => INT8,
    }
}

pub fn cache_encoding(kv: Kv) -> Encoding {
    match kv {
        Kv::F32 => Encoding::F32,
        Kv::F16 => Encoding::F16,
        Kv::Bf16 => Encoding::Bf16,
        Kv::Q8 => Encoding::Int8,
    }
}

/// The encoding to which the CPU's tape rounds a node's first input, if it does. A GPU has bf16 in place of int8.
pub fn input_encoding(graph: &Graph, weights: &dyn Weights, options: &Options, id: NodeId) -> Option<Encoding> {
    match graph[id].op {
        Op::Linear(matrix) if weights.format(matrix).is_wide() => None,
        Op::Linear(matrix) if weights.format(matrix).is_integer() => Some(Encoding::Int8),
        Op::Attend(ref node) if options.cache_shape(graph, node.cache).kv.is_wide() => None,
        ref op => op.rounds_input().then_some(Encoding::Bf16),
    }
}

/// Of storing normal weights in a format.
pub fn of_format(format: Format) -> f64 {
    match format {
        Format::Float(Float::F32) => 0.0,
        Format::Float(Float::F16) => F16,
        Format::Float(Float::Bf16) => BF16,
        Format::Quantized(format) if format.code == Code::E4M3 => BF16 * 16.0,
        Format::Quantized(format) => 1.5 / format.code.stored_bits().exp2(),
    }
}

/// Of the roundings inside a launch, which leave no buffer behind.
pub(crate) fn inside(kernel: &Kernel) -> f64 {
    if kernel.traits().rounds_inside { BF16 } else { 0.0 }
}

pub fn together(units: impl IntoIterator<Item = f64>) -> f64 {
    units.into_iter().map(|unit| unit * unit).sum::<f64>().sqrt()
}

/// One row against the expected one.
#[derive(Clone, Copy)]
pub struct Distance {
    apart: f64,
    size: f64,
}

impl Distance {
    pub fn new(found: &[f32], expected: &[f32]) -> Self {
        let apart =
            together(found.iter().zip(expected).map(|(&found, &expected)| f64::from(found) - f64::from(expected)));
        Self { apart, size: together(expected.iter().map(|&value| f64::from(value))) }
    }

    /// The size of a value's median row.
    pub fn usual_size(rows: &[Distance]) -> f64 {
        let mut sizes: Vec<_> = rows.iter().map(|row| row.size).collect();
        sizes.sort_by(f64::total_cmp);
        sizes.get(sizes.len() / 2).copied().unwrap_or(0.0)
    }

    /// A row of a few numbers can cancel to almost nothing while its rounding does not, so no row counts as smaller than
    /// the usual one. Infinite if either row has a value that is not finite.
    pub fn error(self, usual_size: f64) -> f64 {
        match self.apart {
            0.0 => 0.0,
            apart if apart.is_finite() => apart / self.size.max(usual_size),
            _ => f64::INFINITY,
        }
    }
}

/// As a probe of the reference, this rounds where a tape does. `int8_inputs` is as the tape's back end has it.
pub fn round_like_a_tape(seen: Seen, int8_inputs: bool) {
    let encoding = match seen.encoding {
        Encoding::F32 => return,
        Encoding::Int8 if !int8_inputs => Encoding::Bf16,
        other => other,
    };
    for row in seen.values {
        let ty = RowType { encoding, vectors: row.len() / seen.width, width: seen.width };
        *row = codec::decode(ty, &codec::encode(ty, row));
    }
}

/// A value as an engine that computes in `float` might have it. A whole number may be an index, and is left alone.
///
/// Another engine's f32 differs from ours by the order of its sums, which a random error of a few last bits stands for.
pub fn round_again(value: f32, float: Float, random: &mut fastrand::Rng) -> f32 {
    const REACH: f32 = 4.0 * f32::EPSILON;
    match float {
        _ if value.fract() == 0.0 => value,
        Float::Bf16 => half::bf16::from_f32(value).to_f32(),
        Float::F16 => half::f16::from_f32(value).to_f32(),
        Float::F32 => value + value * REACH * (2.0 * random.f32() - 1.0),
    }
}
