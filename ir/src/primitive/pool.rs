//! `Pool`: makes one row of several, in an encoder. All that follows it runs on those fewer rows.

use std::fmt;

use serde::Serialize;

use super::check::{Check, KernelKind, Traits};
use super::expansion::Expansion;
use super::kernel::{Access, Domain, Kernel, Operand};
use super::lowering::{Emit, OwnKernel, Read};
use super::signature::{Expands, ParamType, Primitive, Stands, required};
use super::{Op, Work};
use crate::backend::Backend;
use crate::encoder::Pooling;
use crate::fault::Rule;
use crate::table::Table;
use crate::types::{CacheShape, RowType};
use crate::value::{Array, Outcome, Value};

pub(super) const PRIMITIVE: Primitive = Primitive {
    name: "Pool",
    doc: "In an encoder: makes one row of all the rows of a text, or of each square of an image's patches. `how` is `mean`, \
          `max`, `first` or `last`. For an image it may be `join`, which puts the rows end to end. Later steps may use only \
          its result and weights.",
    params: &[required("how", ParamType::Text)],
    reads_input: true,
    stands: Stands::InEncoder,
    expands: Expands::ToValue(expand),
};

/// How several rows become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum How {
    Mean,
    Max,
    First,
    Last,
    /// End to end.
    Join,
}

/// A pooling in the graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Node {
    pub how: How,
    pub pooling: Pooling,
}

/// A pooling as a kernel. It reads all rows, and writes the wanted ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Pool {
    pub node: Node,
    pub input: Operand<RowType>,
    pub output: Operand<RowType>,
}

impl How {
    const ALL: [Self; 5] = [Self::Mean, Self::Max, Self::First, Self::Last, Self::Join];

    pub fn name(self) -> &'static str {
        match self {
            Self::Mean => "mean",
            Self::Max => "max",
            Self::First => "first",
            Self::Last => "last",
            Self::Join => "join",
        }
    }

    fn of(value: &Value) -> Option<Self> {
        let name = value.as_text()?;
        Self::ALL.into_iter().find(|how| how.name() == name)
    }
}

fn expand(call: &mut dyn Expansion) -> Outcome<Array> {
    let x = call.input();
    let how = call.needed("how", "`mean`, `max`, `first`, `last` or `join`", How::of);
    let x = x?;
    let node = Node { how: how?, pooling: call.encodes()?.pooling() };
    let input = call.node(&x);
    if call.is_constant(input) {
        return call.fail("what is pooled does not depend on the input");
    }
    let shape = match (node.how, node.pooling) {
        (How::Join, Pooling::Whole) => return call.fail("texts differ in length, so their rows cannot be joined"),
        (How::Join, Pooling::Every(count)) => vec![count * x.len()],
        _ => x.shape,
    };
    call.add(Op::Pool(node), vec![input], shape, 1)
}

impl Node {
    /// The rows of a table that become its `nth` pooled row. An encoder's runs lie end to end.
    pub fn rows(self, table: Table, nth: usize) -> std::ops::Range<usize> {
        match self.pooling {
            Pooling::Every(count) => nth * count..(nth + 1) * count,
            Pooling::Whole => {
                let first = table.row(nth).nth_run as usize;
                first..first + table.row(first).run_length as usize
            }
        }
    }

    /// The length of its result, for rows of a `width`.
    fn result_len(self, width: usize) -> usize {
        if self.how == How::Join { self.pooling.unit() * width } else { width }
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
        Work::Pool(Pool { node: *self, input: launch.read(inputs[0]), output: launch.write() })
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.pooling {
            Pooling::Whole => write!(f, "pool({})", self.how.name()),
            Pooling::Every(count) => write!(f, "pool({} of {count})", self.how.name()),
        }
    }
}

impl KernelKind for Pool {
    fn name(&self) -> &'static str {
        "pool"
    }

    fn verify(&self, check: &mut Check) -> Option<()> {
        let input = check.operand("input", self.input, Access::Read)?;
        check.require(input.is_exact(), format_args!("`input` is {input}, not one vector of f32"));
        check.expect("output", self.output, Access::Write, RowType::f32(self.node.result_len(input.width)));
        let joins_texts = self.node == Node { how: How::Join, pooling: Pooling::Whole };
        check.require(!joins_texts, format_args!("it joins rows whose count is not fixed"));
        let reason = format_args!("it writes every row, but only the wanted ones have rows to pool");
        check.require_by(Rule::RowTable, check.kernel.domain == Domain::Wanted, reason);
        Some(())
    }

    fn traits(&self, _: &Kernel) -> Traits {
        Traits::default()
    }

    fn details(&self) -> Vec<String> {
        vec![self.node.how.name().into()]
    }
}
