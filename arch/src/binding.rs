//! Where each tensor of a contract has its rows in a checkpoint, and reading them from there.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use hipc_ir::TensorId;
use hipc_ir::format::{Format, Row, Weights};

use crate::file::Mapped;
use crate::module::Module;
use crate::sorted::Orders;

/// Where one tensor's rows are.
#[derive(Debug)]
pub(crate) struct Bound {
    /// One module, or one for each expert.
    pub modules: Vec<Module>,
    /// The tensor's rows for each expert.
    pub rows: usize,
    /// The module's rows for each expert. They are more than `rows` if the tensor is cut from a larger one.
    pub stride: usize,
    /// Where the tensor's rows start among those.
    pub first: usize,
    /// From each of them to the next.
    pub step: usize,
    pub experts: usize,
    /// For a vector that is cut from a longer one, its part of the module's one row.
    pub elements: Option<Elements>,
}

/// Evenly spaced elements of a row of floats.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Elements {
    /// Of each one.
    pub bytes: usize,
    pub first: usize,
    pub step: usize,
    pub count: usize,
}

/// Where one row of a tensor is.
struct Place<'a> {
    module: &'a Module,
    /// The row's number in the module.
    row: usize,
    /// How many rows the module has.
    rows: usize,
}

impl Bound {
    /// Finds a row, which is numbered through all of the tensor's experts.
    fn locate(&self, row: usize) -> Place<'_> {
        let expert = row / self.rows;
        let within = self.first + row % self.rows * self.step;
        match &self.modules[..] {
            [only] => Place { module: only, row: expert * self.stride + within, rows: self.experts * self.stride },
            each => Place { module: &each[expert], row: within, rows: self.stride },
        }
    }

    /// The tensor's share of its modules' bytes.
    pub fn bytes(&self) -> usize {
        match self.elements {
            Some(elements) => self.experts * elements.count * elements.bytes,
            None => self.modules.iter().map(|module| module.bytes() / self.stride * self.rows).sum(),
        }
    }

    /// Its one row, as I64.
    pub fn integers(&self) -> Vec<i64> {
        let mut row = Row::default();
        self.modules[0].read(0, 1, &mut row);
        row.codes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect()
    }
}

/// The weights of a checkpoint that has met its contract.
pub(crate) struct Binding {
    pub bound: Vec<Bound>,
    /// The id of the first of these. A drafter's tensors are numbered after its target's.
    pub first: usize,
    pub files: Vec<Arc<Mapped>>,
}

impl Binding {
    /// The matrices whose rows are read with their columns out of order.
    pub fn sorted(&self) -> HashMap<TensorId, Orders> {
        let orders = |bound: &Bound| Orders::from_iter(bound.modules.iter().map(Module::order));
        let all = (self.first..).map(TensorId).zip(self.bound.iter().map(orders));
        all.filter(|(_, orders)| orders.iter().any(Option::is_some)).collect()
    }

    fn of(&self, tensor: TensorId) -> &Bound {
        &self.bound[tensor.0 - self.first]
    }
}

impl Weights for Binding {
    fn format(&self, tensor: TensorId) -> Format {
        self.of(tensor).modules[0].format
    }

    fn read(&self, tensor: TensorId, row: usize, out: &mut Row) {
        let bound = self.of(tensor);
        let place = bound.locate(row);
        place.module.read(place.row, place.rows, out);
        if let Some(Elements { bytes, first, step, count }) = bound.elements {
            out.codes = out.codes.chunks(bytes).skip(first).step_by(step).take(count).flatten().copied().collect();
        }
    }

    fn changed_file(&self) -> Option<&Path> {
        self.files.iter().find(|file| file.has_changed()).map(|file| file.path.as_path())
    }

    fn release(&self, tensor: TensorId, mut rows: Range<usize>) {
        let bound = self.of(tensor);
        // Only the rows of one expert are sure to lie together in a file.
        while !rows.is_empty() {
            let left_in_expert = bound.rows - rows.start % bound.rows;
            let count = rows.len().min(left_in_expert);
            let place = bound.locate(rows.start);
            place.module.release(place.row..place.row + (count - 1) * bound.step + 1, place.rows);
            rows.start += count;
        }
    }
}
