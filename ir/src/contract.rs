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
    /// How a GGUF file orders it, whichever kind of checkpoint this is. The error says why no order describes it.
    pub in_gguf: Result<Reordered, String>,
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

/// How the rows and the columns of a matrix have been moved from where safetensors have them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reordered {
    pub rows: Option<Reordering>,
    pub columns: Option<Reordering>,
}

impl Reordered {
    pub fn inverse(self) -> Self {
        let swapped = |order: Reordering| Reordering { outer: order.inner, inner: order.outer, ..order };
        Self { rows: self.rows.map(swapped), columns: self.columns.map(swapped) }
    }
}

/// Past the first `skipped` places, every `[outer, inner, run]` of them has become `[inner, outer, run]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reordering {
    pub skipped: usize,
    pub outer: usize,
    pub inner: usize,
    pub run: usize,
}

impl Reordering {
    pub(crate) fn fits(self, size: usize) -> bool {
        let period = self.outer.saturating_mul(self.inner).saturating_mul(self.run);
        size.checked_sub(self.skipped).is_some_and(|rest| rest.is_multiple_of(period))
    }

    /// Where what is now at this place came from.
    pub fn source(self, place: usize) -> usize {
        let Some(past) = place.checked_sub(self.skipped) else { return place };
        let within = past % (self.outer * self.inner * self.run);
        let outer = within / self.run % self.outer;
        let inner = within / self.run / self.outer;
        place - within + (outer * self.inner + inner) * self.run + within % self.run
    }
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

    /// The rows of one expert, which are all of them unless it is stacked.
    pub fn expert_rows(&self) -> usize {
        self.rows() / self.experts()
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
