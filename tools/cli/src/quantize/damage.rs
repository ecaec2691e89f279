//! Looks for weights that no type can hold, before any long work. Otherwise they would show only as logits that are not finite.

use anyhow::{Result, ensure};
use hipc_arch::{Conversion, GgmlType, Role};
use hipc_ir::TensorId;
use hipc_ir::format::{Float, Row};
use rayon::prelude::*;

const LARGEST_F16: f32 = 65504.0;
/// The rows that one thread reads, and then gives back.
const TILE_ROWS: usize = 256;

/// NaN if any weight is.
fn largest_magnitude(conversion: &Conversion, tensor: TensorId) -> f32 {
    let weights = &conversion.model.weights;
    let own = &conversion.model.graph.tensors[tensor];
    let starts = Vec::from_iter((0..own.rows()).step_by(TILE_ROWS));
    // Magnitudes order as their bits do, and a NaN is above them all.
    let largest_in = |start: usize| {
        let tile = start..own.rows().min(start + TILE_ROWS);
        let mut scratch = Row::default();
        let mut values = vec![0.0; own.columns()];
        let mut largest = 0;
        for row in tile.clone() {
            weights.dequantize(tensor, row, &mut scratch, &mut values);
            largest = values.iter().fold(largest, |largest, value| largest.max(value.abs().to_bits()));
        }
        weights.release(tensor, tile);
        largest
    };
    f32::from_bits(starts.into_par_iter().map(largest_in).max().unwrap_or(0))
}

/// `types` has one for each of the file's tensors, unless they are still to be chosen.
pub fn refuse(conversion: &Conversion, types: &[GgmlType]) -> Result<()> {
    for (nth, tensor) in conversion.tensors.iter().enumerate() {
        for part in tensor.holds().filter(|&part| !conversion.model.graph.tensors[part].integers) {
            let name = &conversion.model.graph.tensors[part].name;
            let largest = largest_magnitude(conversion, part);
            // A small tensor may be a limit that is never reached.
            let is_sound = if tensor.role == Role::Exact { !largest.is_nan() } else { largest.is_finite() };
            ensure!(is_sound, "`{name}` has a value that is not finite");
            let is_f16 = types.get(nth) == Some(&GgmlType::Float(Float::F16));
            ensure!(
                !is_f16 || largest <= LARGEST_F16,
                "`{name}` has a value past the range of F16, which BF16 would hold"
            );
        }
    }
    Ok(())
}
