//! What a model's ranks hold more than once.

use std::collections::BTreeMap;

use hipc_ir::graph::shard::Repeat;
use hipc_ir::tape::Matrix;
use hipc_ir::{DeviceId, TensorId};
use hipc_kernels::layout::Layout;

use crate::{Compiler, Result};

/// A matrix of which the ranks together hold more than there is.
#[derive(Clone, Copy, Debug)]
pub struct Repeated {
    pub tensor: TensorId,
    /// Beyond those of one copy.
    pub bytes: u64,
    pub cause: Repeat,
}

fn elements(matrix: Matrix) -> usize {
    matrix.experts * matrix.rows * matrix.columns
}

impl Compiler {
    /// Empty for a model that has one rank. The padding of a rank's part is in its footprint, and not here.
    pub fn repeats(&self) -> Result<Vec<Repeated>> {
        let Some(sharded) = &self.sharded else { return Ok(Vec::new()) };
        let mut held = BTreeMap::<TensorId, usize>::new();
        for (&own, layout) in &self.fit_for_one_sequence(1)?.shares[DeviceId::MAIN.0].packed {
            if let Some(tensor) = sharded.part_of(own) {
                *held.entry(tensor).or_default() += self.options.ranks * elements(layout.matrix);
            }
        }
        let repeated = |(tensor, held): (TensorId, usize)| {
            let whole = Matrix::of(&self.graph.tensors[tensor], self.format(tensor));
            let copies = held.saturating_sub(elements(whole)) as f64 / elements(whole) as f64;
            let bytes = (copies * Layout::new(whole, self.target.order()).bytes() as f64) as u64;
            let cause = sharded.cause_of_repeats(tensor)?;
            (bytes > 0).then_some(Repeated { tensor, bytes, cause })
        };
        Ok(held.into_iter().filter_map(repeated).collect())
    }
}
