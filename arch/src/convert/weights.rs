//! A source's weights as a GGUF file holds them: under the file's graph, and with their rows and columns in its order.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use hipc_ir::TensorId;
use hipc_ir::format::{Float, Format, Row, Weights};
use hipc_ir::graph::{Graph, Reordered, Reordering};

use super::align::Alignment;
use crate::random::push;

/// Where one of the file's matrices comes from.
#[derive(Clone, Copy)]
pub struct Origin {
    pub tensor: TensorId,
    pub order: Reordered,
}

/// The weights of the file's graph.
pub(super) struct Converted {
    graph: Arc<Graph>,
    source: Arc<dyn Weights>,
    pub origins: HashMap<TensorId, Origin>,
    /// The values of each tensor that is no matrix.
    small: HashMap<TensorId, Vec<f32>>,
    /// Whether any row or column has moved.
    pub has_moved: bool,
}

fn source_of(order: Option<Reordering>, place: usize) -> usize {
    order.map_or(place, |order| order.source(place))
}

/// A bias moves as its matrix's rows do.
fn order_of(graph: &Graph, tensor: TensorId) -> Result<Reordered, String> {
    let own = &graph.tensors[tensor];
    let matrix = own.name.strip_suffix(".bias").and_then(|name| graph.tensors.iter().find(|other| other.name == name));
    let order = matrix
        .unwrap_or(own)
        .in_gguf
        .clone()
        .map_err(|reason| format!("`{}` cannot be derived: {reason}", own.name))?;
    let is_vector = own.shape.len() == 1 || matrix.is_some();
    Ok(if is_vector { Reordered { rows: None, columns: order.rows } } else { order })
}

impl Converted {
    pub fn new(graph: Arc<Graph>, source: Arc<dyn Weights>, mut alignment: Alignment) -> Result<Self, String> {
        let mut converted =
            Self { graph: graph.clone(), source, origins: HashMap::new(), small: HashMap::new(), has_moved: false };
        for (id, tensor) in (0..).map(TensorId).zip(&graph.tensors) {
            let order = order_of(&graph, id)?;
            converted.has_moved |= order != Reordered::default();
            if let Some(&source) = alignment.matrices.get(&id) {
                converted.origins.insert(id, Origin { tensor: source, order });
                continue;
            }
            let values = match alignment.small.remove(&id) {
                Some(values) if !tensor.integers => values,
                _ => return Err(format!("nothing in the checkpoint gives the file's `{}`", tensor.name)),
            };
            let columns = tensor.columns();
            let moved = |at: usize| {
                values[converted.source_row(id, order, at / columns) * columns + source_of(order.columns, at % columns)]
            };
            converted.small.insert(id, (0..values.len()).map(moved).collect());
        }
        Ok(converted)
    }

    /// Each expert's rows move among themselves.
    fn source_row(&self, tensor: TensorId, order: Reordered, row: usize) -> usize {
        let tensor = &self.graph.tensors[tensor];
        let rows = tensor.expert_rows().max(1);
        row / rows * rows + source_of(order.rows, row % rows)
    }
}

impl Weights for Converted {
    fn format(&self, tensor: TensorId) -> Format {
        match self.origins.get(&tensor).map(|origin| (self.source.format(origin.tensor), origin.order.columns)) {
            // Columns cannot move out of their groups, so a quantized matrix becomes floats for that.
            Some((format @ Format::Float(_), _) | (format, None)) => format,
            _ => Format::Float(Float::F32),
        }
    }

    fn read(&self, tensor: TensorId, row: usize, out: &mut Row) {
        let columns = self.graph.tensors[tensor].columns();
        let Some(origin) = self.origins.get(&tensor) else {
            out.clear();
            return self.small[&tensor][row * columns..][..columns]
                .iter()
                .for_each(|&value| push(Float::F32, value, &mut out.codes));
        };
        self.source.read(origin.tensor, self.source_row(tensor, origin.order, row), out);
        if let (Some(order), Format::Float(float)) = (origin.order.columns, self.format(tensor)) {
            let mut values = vec![0.0; columns];
            self.source.format(origin.tensor).dequantize(out, &mut values);
            out.clear();
            (0..columns).for_each(|column| push(float, values[order.source(column)], &mut out.codes));
        }
    }

    fn release(&self, tensor: TensorId, rows: Range<usize>) {
        // Rows move only a short way, so these are nearly the same ones.
        if let Some(origin) = self.origins.get(&tensor) {
            self.source.release(origin.tensor, rows);
        }
    }

    fn changed_file(&self) -> Option<&Path> {
        self.source.changed_file()
    }
}
