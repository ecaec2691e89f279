//! The second launch of a split attention, and the partial results that the first one leaves for it.

use serde::Serialize;

use super::attend::result_len;
use super::check::{Check, KernelKind, Traits};
use super::kernel::{Access, Kernel, Operand};
use crate::backend::Backend;
use crate::types::{Encoding, RowType, STRIP, Words};

/// The layout of a split attention's results. A *partial* is what one row gets from one split of its keys.
///
/// Each row first has two words: its first partial, and how many it has. The partials follow, and each has this for
/// every head: the weighted sums of the values, padded to a strip; the largest score, as a power of two; the total of the
/// weights, which are relative to that score; and two spare words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Partials {
    pub rows: usize,
    pub heads: usize,
    /// Of a value.
    pub width: usize,
    /// The most partials of one row.
    pub most: usize,
    /// The most partials of all rows together.
    pub room: usize,
}

impl Partials {
    /// The word of a head at which its largest score is.
    pub fn largest_at(self) -> usize {
        self.width.next_multiple_of(STRIP)
    }

    pub fn head_words(self) -> usize {
        self.largest_at() + 4
    }

    /// The word at which the first partial starts.
    pub fn first_at(self) -> usize {
        (2 * self.rows).next_multiple_of(4)
    }

    pub fn words(self) -> Words {
        Words(self.first_at() + self.room * self.heads * self.head_words())
    }
}

/// Adds up each row's partials, and divides by the total weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Merge {
    pub partials: Operand<Words>,
    pub layout: Partials,
    pub output: Operand<RowType>,
    /// Whether the order of its sums must be the same at any row count.
    pub keeps_bits: bool,
    /// Whether each head's log-sum-exp follows the results.
    pub gives_lse: bool,
    /// Whether a row may have no partial. Its results are then zeros.
    pub may_be_empty: bool,
}

/// Whether a back end's attention can store the results of so many heads in this type, ready for a matmul: as one vector of
/// bf16, or as one for each head.
pub(super) fn can_round(backend: &Backend, heads: usize, ty: RowType) -> bool {
    let needs_no_padding = [1, heads].contains(&ty.vectors) && ty.width.is_multiple_of(STRIP);
    backend.attention.splits.is_some() && ty.encoding == Encoding::Bf16 && needs_no_padding
}

impl KernelKind for Merge {
    fn name(&self) -> &'static str {
        "merge"
    }

    fn verify(&self, check: &mut Check) -> Option<()> {
        check.supports(check.backend.attention.splits.is_some(), "split attention");
        check.expect("partials", self.partials, Access::Read, self.layout.words());
        let len = result_len(self.layout.heads, self.layout.width, self.gives_lse);
        let output = check.operand("output", self.output, Access::Write)?;
        let is_rounded =
            !self.gives_lse && can_round(check.backend, self.layout.heads, output) && output.elements() == len;
        check.require(is_rounded || output == RowType::f32(len), format_args!("`output` is {output}, not f32[{len}]"));
        Some(())
    }

    fn traits(&self, _: &Kernel) -> Traits {
        // Its result is the first that shows the rounding of attention's weights.
        Traits { rounds_inside: true, ..Traits::default() }
    }
}
