//! Where each tensor of a contract has its rows in a checkpoint, and reading them from there.

use std::ops::Range;

use hipc_ir::TensorId;
use hipc_ir::format::{Format, Row, Weights};

use crate::module::Module;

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
    pub experts: usize,
    /// For a vector that is cut from a longer one, its bytes in the module's one row.
    pub run: Option<Range<usize>>,
}

impl Bound {
    /// The module, the row in it, and how many rows it has.
    fn locate(&self, row: usize) -> (&Module, usize, usize) {
        let expert = row / self.rows;
        let within = self.first + row % self.rows;
        match &self.modules[..] {
            [only] => (only, expert * self.stride + within, self.experts * self.stride),
            each => (&each[expert], within, self.stride),
        }
    }

    pub fn bytes(&self) -> usize {
        let whole = || self.modules.iter().map(|module| module.bytes() / self.stride * self.rows).sum();
        self.run.as_ref().map_or_else(whole, |run| self.experts * run.len())
    }
}

/// A checkpoint that has met its contract.
pub(crate) struct Binding {
    pub bound: Vec<Bound>,
    /// The id of the first of these.
    pub first: usize,
}

impl Bound {
    /// Its one row, as I64.
    pub fn integers(&self) -> Vec<i64> {
        self.modules[0].codes.bytes().as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect()
    }
}

impl Weights for Binding {
    fn format(&self, tensor: TensorId) -> Format {
        self.bound[tensor.0 - self.first].modules[0].format
    }

    fn read(&self, tensor: TensorId, row: usize, out: &mut Row) {
        let (module, row, rows) = self.bound[tensor.0 - self.first].locate(row);
        module.read(row, rows, out);
        if let Some(run) = &self.bound[tensor.0 - self.first].run {
            out.codes.truncate(run.end);
            out.codes.drain(..run.start);
        }
    }

    fn release(&self, tensor: TensorId, mut rows: Range<usize>) {
        let bound = &self.bound[tensor.0 - self.first];
        while !rows.is_empty() {
            let count = rows.len().min(bound.rows - rows.start % bound.rows);
            let (module, first, total) = bound.locate(rows.start);
            module.release(first..first + count, total);
            rows.start += count;
        }
    }
}
