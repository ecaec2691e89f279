//! Quantizes floating-point matrices as they are read.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use hipc_ir::TensorId;
use hipc_ir::format::{Float, Format, Row, Weights};

use crate::blocks::{BLOCK_TYPES, BlockType};
use crate::model::Model;
use crate::quantizable::{self, GROUP};
use crate::rounding::plain_row;

/// A format to which floating-point matrices can be quantized at load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantization {
    Q8_0,
    Q4_0,
    /// No rounding but the reverse: a matrix of F32 takes its inputs as F32 too, where one of BF16 rounds them.
    F32,
}

/// How one tensor is read.
#[derive(Clone, Copy)]
enum Stored {
    F32,
    Blocks(&'static BlockType),
}

impl Quantization {
    /// What a matrix becomes. A head is not cut below 8 bits.
    fn stored(self, is_head: bool) -> Stored {
        let name = match self {
            Self::F32 => return Stored::F32,
            Self::Q4_0 if !is_head => "Q4_0",
            Self::Q8_0 | Self::Q4_0 => "Q8_0",
        };
        Stored::Blocks(BLOCK_TYPES.iter().find(|blocks| blocks.name == name).expect("both are among GGML's types"))
    }

    /// Makes the model's floating-point matrices read as this format, and its head as at least Q8_0, since an error there goes straight
    /// into the logits. Changes nothing and gives `false` if it has none that could be quantized. Of a model with a drafter,
    /// only the drafter changes.
    pub fn apply(self, model: &mut Model) -> bool {
        let source = model.weights.clone();
        let first_own = model.graph.first_own_tensor();
        let head = model.graph.head();
        let mut types = Vec::new();
        for (id, fits) in (0..).map(TensorId).zip(quantizable::quantizable(&model.graph, GROUP)) {
            // A drafter's own tensors are numbered after its target's.
            let is_chosen = fits && id.0 >= first_own && matches!(source.format(id), Format::Float(_));
            types.push(is_chosen.then(|| self.stored(head == Some(id))));
        }
        let any = types.iter().any(Option::is_some);
        model.weights = Arc::new(Quantizer { source, types });
        any
    }
}

/// Weights that are another's, with some tensors quantized row by row as they are read.
struct Quantizer {
    source: Arc<dyn Weights>,
    /// For each tensor, its type if it is quantized.
    types: Vec<Option<Stored>>,
}

impl Weights for Quantizer {
    fn format(&self, tensor: TensorId) -> Format {
        match self.types[tensor.0] {
            None => self.source.format(tensor),
            Some(Stored::F32) => Format::Float(Float::F32),
            Some(Stored::Blocks(blocks)) => Format::Quantized(blocks.format),
        }
    }

    fn read(&self, tensor: TensorId, row: usize, out: &mut Row) {
        self.source.read(tensor, row, out);
        if let (Some(stored), Format::Float(float)) = (self.types[tensor.0], self.source.format(tensor)) {
            let mut values = vec![0.0; out.codes.len() / float.bytes()];
            Format::Float(float).dequantize(out, &mut values);
            match stored {
                Stored::F32 => out.codes = values.into_iter().flat_map(f32::to_le_bytes).collect(),
                Stored::Blocks(blocks) => *out = plain_row(blocks, &values),
            }
        }
    }

    fn release(&self, tensor: TensorId, rows: Range<usize>) {
        self.source.release(tensor, rows);
    }

    fn changed_file(&self) -> Option<&Path> {
        self.source.changed_file()
    }
}
