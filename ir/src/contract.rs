//! The contract: the tensors that a program needs of a checkpoint.

use crate::id::{SiteId, TensorId, indexes};

/// A tensor that the program needs.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: String,
    pub shape: Vec<usize>,
    /// Whether the first axis counts experts.
    pub stacked: bool,
    /// Whether it holds I64.
    pub integers: bool,
    pub site: SiteId,
    /// The values that gave the shape, in words.
    pub because: String,
}

indexes!(TensorId => Tensor);

impl Tensor {
    pub fn experts(&self) -> usize {
        if self.stacked { self.shape[0] } else { 1 }
    }

    /// The length of the last axis.
    pub fn columns(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// Rows of all experts together.
    pub fn rows(&self) -> usize {
        self.shape.iter().rev().skip(1).product()
    }
}
