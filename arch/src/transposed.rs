//! The blocks of a grouped `Linear` that multiplies by their transposes.
//!
//! Kernels sum along rows, so such a block is turned as it is read. Quantized groups run along the stored rows and cannot be
//! turned with them, so a quantized block becomes bf16.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use hipc_ir::TensorId;
use hipc_ir::format::{Float, Format, Row, Weights};
use hipc_ir::graph::{Blocks, Graph};

use crate::random::push;
use crate::sorted::{Orders, column_at};

/// One block's bytes, row by row, once some reader has needed them.
type Turned = Arc<OnceLock<Vec<u8>>>;

/// Weights that are another's, with the blocks of some tensors transposed.
pub(crate) struct Transposer {
    source: Arc<dyn Weights>,
    graph: Arc<Graph>,
    /// The matrices that the source gives with their columns out of order.
    sorted: HashMap<TensorId, Orders>,
    /// By tensor and block, until their rows are released.
    turned: Mutex<HashMap<(TensorId, usize), Turned>>,
}

impl Transposer {
    /// `source` has each of the graph's own tensors as it is stored.
    pub fn new(source: Arc<dyn Weights>, graph: Arc<Graph>, sorted: HashMap<TensorId, Orders>) -> Self {
        Self { source, graph, sorted, turned: Mutex::default() }
    }

    /// The float in which a tensor's blocks are given, if they are transposed.
    fn float(&self, tensor: TensorId) -> Option<Float> {
        let is_transposed = self.graph.tensors[tensor].blocks == Some(Blocks::Transposed);
        is_transposed.then(|| if let Format::Float(float) = self.source.format(tensor) { float } else { Float::Bf16 })
    }

    /// The rows of one block, as the program sees them.
    fn block_rows(&self, tensor: TensorId) -> usize {
        self.graph.tensors[tensor].shape[1]
    }

    fn turn(&self, tensor: TensorId, block: usize, float: Float) -> Vec<u8> {
        let rows = self.block_rows(tensor);
        let columns = self.graph.tensors[tensor].columns();
        let mut stored = vec![0.0; rows * columns];
        let mut scratch = Row::default();
        for (row, values) in stored.chunks_mut(rows).enumerate() {
            self.source.dequantize(tensor, block * columns + row, &mut scratch, values);
            if let Some(orders) = self.sorted.get(&tensor) {
                let as_read = values.to_vec();
                for (place, &value) in as_read.iter().enumerate() {
                    values[column_at(orders, block, place)] = value;
                }
            }
        }
        self.source.release(tensor, block * columns..(block + 1) * columns);
        let mut bytes = Vec::with_capacity(stored.len() * float.bytes());
        for row in 0..rows {
            stored[row..].iter().step_by(rows).for_each(|&value| push(float, value, &mut bytes));
        }
        bytes
    }
}

impl Weights for Transposer {
    fn format(&self, tensor: TensorId) -> Format {
        self.float(tensor).map_or_else(|| self.source.format(tensor), Format::Float)
    }

    fn read(&self, tensor: TensorId, row: usize, out: &mut Row) {
        let Some(float) = self.float(tensor) else { return self.source.read(tensor, row, out) };
        let rows = self.block_rows(tensor);
        let block = self.turned.lock().expect("no holder panics").entry((tensor, row / rows)).or_default().clone();
        let bytes = block.get_or_init(|| self.turn(tensor, row / rows, float));
        let row_bytes = bytes.len() / rows;
        out.clear();
        out.codes.extend(&bytes[row % rows * row_bytes..][..row_bytes]);
    }

    fn release(&self, tensor: TensorId, rows: Range<usize>) {
        if self.float(tensor).is_none() {
            return self.source.release(tensor, rows);
        }
        // Rows are read roughly in order, so a block is done with once its last row is.
        let mut turned = self.turned.lock().expect("no holder panics");
        for block in rows.start / self.block_rows(tensor)..rows.end / self.block_rows(tensor) {
            turned.remove(&(tensor, block));
        }
    }

    fn changed_file(&self) -> Option<&Path> {
        self.source.changed_file()
    }
}
