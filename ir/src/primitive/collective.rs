//! The exchange of a value among all ranks. No program calls it: sharding adds one wherever the ranks must meet.

use serde::Serialize;

use super::Work;
use super::check::{Check, KernelKind, Traits};
use super::kernel::{Access, Kernel, Operand};
use super::lowering::{Emit, OwnKernel, Read};
use crate::backend::Backend;
use crate::types::{CacheShape, RowType};

/// What every rank gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub enum Kind {
    /// The sum of the ranks' values.
    AllReduce,
    /// The ranks' values, end to end.
    AllGather,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
            Self::AllGather => "all_gather",
        }
    }
}

/// A collective in the graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Node {
    pub kind: Kind,
    pub ranks: usize,
}

impl Node {
    /// For an input of `len`.
    pub fn result_len(self, len: usize) -> usize {
        match self.kind {
            Kind::AllReduce => len,
            Kind::AllGather => self.ranks * len,
        }
    }

    /// A library gathers all rows of one rank, and then those of the next. Several rows must then be sorted.
    fn needs_staging(self, rows: usize) -> bool {
        self.kind == Kind::AllGather && rows > 1
    }
}

/// A collective as a kernel. It moves all the rows that its kernel has room for, so its size is the tape's and not the batch's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Collective {
    pub node: Node,
    pub input: Operand<RowType>,
    /// As large as the output.
    pub staging: Option<Operand<RowType>>,
    pub output: Operand<RowType>,
}

impl Collective {
    /// What each rank puts in. The kernel has been verified.
    pub fn bytes(self, kernel: &Kernel) -> usize {
        kernel.rows * kernel.ty(self.input).row_bytes()
    }
}

impl OwnKernel for Node {
    fn reads(&self, inputs: &[Read], _: &Backend, _: &[CacheShape]) -> Vec<Read> {
        inputs.to_vec()
    }

    fn rounds_input(&self) -> bool {
        false
    }

    fn can_round_output(&self, _: &Backend, _: RowType) -> bool {
        false
    }

    fn emit(&self, inputs: &[Read], launch: &mut dyn Emit) -> Work {
        let input = launch.read(inputs[0]);
        let result = RowType::f32(self.result_len(inputs[0].ty.elements()));
        let staging = self.needs_staging(launch.rows()).then(|| launch.scratch_rows(result));
        Work::Collective(Collective { node: *self, input, staging, output: launch.write() })
    }
}

impl KernelKind for Collective {
    fn name(&self) -> &'static str {
        self.node.kind.name()
    }

    fn verify(&self, check: &mut Check) -> Option<()> {
        let input = check.operand("input", self.input, Access::Read)?;
        check.require(input.is_exact(), format_args!("`input` is {input}, which is not one vector of f32"));
        let result = RowType::f32(self.node.result_len(input.elements()));
        check.expect("output", self.output, Access::Write, result);
        let is_staged = self.staging.is_some() == self.node.needs_staging(check.kernel.rows);
        check.require(is_staged, format_args!("only a gather of several rows has `staging`, and each does"));
        if let Some(staging) = self.staging {
            check.expect("staging", staging, Access::Scratch, result);
        }
        Some(())
    }

    fn traits(&self, _: &Kernel) -> Traits {
        Traits::default()
    }

    fn details(&self) -> Vec<String> {
        vec![format!("{} ranks", self.node.ranks)]
    }
}
