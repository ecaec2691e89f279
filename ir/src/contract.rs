//! The contract: the tensors that a program needs of a checkpoint.

use crate::id::{SiteId, TensorId, indexes};

/// A tensor that the program needs.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: String,
    pub shape: Vec<usize>,
    /// Whether the first axis counts experts, or blocks.
    pub stacked: bool,
    /// Present for the matrix and the bias of a grouped `Linear`.
    pub blocks: Option<Blocks>,
    /// Whether it holds I64.
    pub integers: bool,
    pub site: SiteId,
    /// The values that gave the shape, in words.
    pub because: String,
}

indexes!(TensorId => Tensor);

/// How a checkpoint stores the blocks of a grouped `Linear`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocks {
    /// As `[out, in]`, like any matrix.
    Plain,
    Transposed,
}

impl Tensor {
    /// The same tensor, in the shape in which a checkpoint has it.
    pub fn as_stored(&self) -> Tensor {
        let mut stored = self.clone();
        if self.blocks == Some(Blocks::Transposed) {
            stored.shape.swap(1, 2);
        }
        stored
    }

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
