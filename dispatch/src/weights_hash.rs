//! Digests of a model's weights, by their values, whichever files hold them.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hipc_ir::TensorId;
use hipc_ir::format::{Row, Weights};
use hipc_ir::graph::Graph;
use rayon::prelude::*;
use twox_hash::XxHash3_128;

/// A thread hashes about so many weights at a time, and then gives their pages back.
const PIECE_WEIGHTS: usize = 1 << 22;

/// Some rows of a tensor.
struct Piece {
    tensor: TensorId,
    rows: Range<usize>,
}

/// A digest of each piece, unless nobody wants them any more. The pieces do not depend on the count of threads.
pub(crate) fn hash_weights(graph: &Graph, weights: &dyn Weights, is_abandoned: &AtomicBool) -> Option<Vec<u128>> {
    let mut pieces = Vec::new();
    for (id, tensor) in (0..).map(TensorId).zip(&graph.tensors) {
        let step = PIECE_WEIGHTS.div_ceil(tensor.columns().max(1));
        for first in (0..tensor.rows()).step_by(step) {
            pieces.push(Piece { tensor: id, rows: first..tensor.rows().min(first + step) });
        }
    }
    let hash = |piece| if is_abandoned.load(Relaxed) { None } else { Some(hash_piece(weights, piece)) };
    pieces.into_par_iter().map(hash).collect()
}

fn hash_piece(weights: &dyn Weights, Piece { tensor, rows }: Piece) -> u128 {
    let mut hasher = XxHash3_128::new();
    let mut row = Row::default();
    for at in rows.clone() {
        // A reader need not set what its format lacks.
        row.clear();
        weights.read(tensor, at, &mut row);
        let Row { codes, scales, biases, row_scale } = &row;
        for plane in [codes, &scales.groups, &scales.outer, &biases.groups, &biases.outer] {
            hasher.write(plane);
        }
        hasher.write(&row_scale.to_le_bytes());
    }
    weights.release(tensor, rows);
    hasher.finish_128()
}
