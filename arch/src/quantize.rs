//! Quantizes floating-point matrices as they are read, with the rounding of GGML's own quantizer.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use half::f16;
use hipc_ir::TensorId;
use hipc_ir::format::{Format, Row, Weights};

use crate::model::Model;
use crate::quantizable::{self, GROUP};

/// A format to which floating-point matrices can be quantized at load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantization {
    Q8_0,
    Q4_0,
}

impl Quantization {
    fn format(self) -> Format {
        match self {
            Self::Q8_0 => quantizable::Q8_0,
            Self::Q4_0 => quantizable::Q4_0,
        }
    }

    /// A group's scale and codes.
    fn round(self, values: [f32; GROUP]) -> (f32, [u8; GROUP]) {
        // The value of the largest magnitude, with its sign. A NaN wins, so that it reaches the scale.
        let mut peak = 0f32;
        for value in values {
            if value.abs() > peak.abs() || value.is_nan() {
                peak = value;
            }
        }
        let scale = if self == Self::Q8_0 { peak.abs() / 127.0 } else { peak / -8.0 };
        let inverse = if scale == 0.0 { 0.0 } else { scale.recip() };
        let code = |value: f32| match self {
            Self::Q8_0 => ((value * inverse).round() + 128.0) as u8,
            Self::Q4_0 => ((value * inverse + 8.5) as u8).min(15),
        };
        (scale, values.map(code))
    }

    /// Makes the model's floating-point matrices read as this format. Changes nothing and gives `false` if it has none
    /// that could be quantized. Of a model with a drafter, only the drafter changes.
    pub fn apply(self, model: &mut Model) -> bool {
        let source = model.weights.clone();
        let mut chosen = quantizable::quantizable(&model.graph, GROUP);
        let first_own = model.graph.first_own_tensor();
        for (id, chosen) in chosen.iter_mut().enumerate() {
            // A drafter's own tensors are numbered after its target's.
            *chosen &= id >= first_own && matches!(source.format(TensorId(id)), Format::Float(_));
        }
        let any = chosen.contains(&true);
        model.weights = Arc::new(Quantizer { source, chosen, to: self });
        any
    }
}

/// Weights that are another's, with some tensors quantized row by row as they are read.
struct Quantizer {
    source: Arc<dyn Weights>,
    /// Whether each tensor is quantized.
    chosen: Vec<bool>,
    to: Quantization,
}

impl Weights for Quantizer {
    fn format(&self, tensor: TensorId) -> Format {
        if self.chosen[tensor.0] { self.to.format() } else { self.source.format(tensor) }
    }

    fn read(&self, tensor: TensorId, row: usize, out: &mut Row) {
        self.source.read(tensor, row, out);
        if !self.chosen[tensor.0] {
            return;
        }
        let Format::Float(float) = self.source.format(tensor) else { return };
        let groups = out.codes.len() / float.bytes() / GROUP;
        // Codes are shorter than floats, so they can take their place.
        for group in 0..groups {
            let values: [f32; GROUP] = std::array::from_fn(|at| float.read(&out.codes, group * GROUP + at));
            let (scale, codes) = self.to.round(values);
            out.codes[group * GROUP..][..GROUP].copy_from_slice(&codes);
            out.scales.groups.extend(f16::from_f32(scale).to_le_bytes());
        }
        out.codes.truncate(groups * GROUP);
    }

    fn release(&self, tensor: TensorId, rows: Range<usize>) {
        self.source.release(tensor, rows);
    }

    fn changed_file(&self) -> Option<&Path> {
        self.source.changed_file()
    }
}
