//! `DeltaRule`: gated linear attention, which keeps a matrix for each head.

use std::fmt;

use serde::Serialize;

use super::check::{Check, KernelKind, Traits};
use super::expansion::Expansion;
use super::kernel::{Access, Kernel, Operand};
use super::lowering::{Emit, OwnKernel, Read};
use super::signature::{Expands, ParamType, Primitive, Stands, required};
use super::{Op, Work};
use crate::backend::Backend;
use crate::id::StateId;
use crate::limits::{self, TENTATIVE};
use crate::types::{CacheShape, RowType, State};
use crate::value::{Array, Outcome};

pub(super) const PRIMITIVE: Primitive = Primitive {
    name: "DeltaRule",
    doc: "The gated delta rule of linear attention, on the queries `[heads, width]`. Each head keeps a matrix `S`. A row \
          first decays it, `S *= exp(log_decay)`, and then corrects it, `S += outer(key, beta * (value - key . S))`. The \
          result is `query . S`.",
    params: &[
        required("keys", ParamType::Value),
        required("values", ParamType::Value),
        required("beta", ParamType::Value),
        required("log_decay", ParamType::Value),
    ],
    reads_input: true,
    stands: Stands::OnEveryToken,
    expands: Expands::ToValue(expand),
};

/// The shape of a delta rule's state. Each head has its matrix, and then a ring by position that logs the inputs which
/// the matrix has not yet taken in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Matrices {
    pub heads: usize,
    pub key_width: usize,
    pub value_width: usize,
}

impl Matrices {
    /// Entries in a log. A forward reads those of the last one's tentative rows while it writes its own.
    pub const LOG_ROWS: usize = 2 * TENTATIVE;

    /// The floats of one entry: a key, a value, `beta` and the log of the decay.
    pub fn entry_floats(self) -> usize {
        self.key_width + self.value_width + 2
    }

    /// The floats of one head: its matrix and its log.
    pub fn head_floats(self) -> usize {
        self.key_width * self.value_width + Self::LOG_ROWS * self.entry_floats()
    }

    pub fn state(self) -> State {
        State {
            floats: self.heads * self.head_floats(),
            moved_floats: 2 * self.heads * self.key_width * self.value_width,
            replays_tentative_rows: true,
        }
    }

    /// The elements that each input has for one head.
    pub fn widths(self) -> Inputs<usize> {
        Inputs { queries: self.key_width, keys: self.key_width, values: self.value_width, beta: 1, log_decay: 1 }
    }
}

/// A delta rule in the graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Node {
    pub state: StateId,
    pub matrices: Matrices,
}

/// The inputs of a delta rule, each by head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Inputs<T> {
    pub queries: T,
    pub keys: T,
    pub values: T,
    pub beta: T,
    pub log_decay: T,
}

impl<T: Copy> Inputs<T> {
    pub const NAMES: [&str; 5] = ["queries", "keys", "values", "beta", "log_decay"];

    pub fn of(inputs: &[T]) -> Self {
        Self { queries: inputs[0], keys: inputs[1], values: inputs[2], beta: inputs[3], log_decay: inputs[4] }
    }

    /// In the order of a node's inputs.
    pub fn all(self) -> [T; 5] {
        [self.queries, self.keys, self.values, self.beta, self.log_decay]
    }
}

/// A delta rule as a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct DeltaRule {
    pub inputs: Inputs<Operand<RowType>>,
    pub state: Operand<State>,
    pub output: Operand<RowType>,
    pub matrices: Matrices,
    /// The rows that it takes at a time. Only a chunk of 1 gives a row the same bits in any batch.
    pub chunk: usize,
}

fn expand(call: &mut dyn Expansion) -> Outcome<Array> {
    let arrays = [call.input(), call.array("keys"), call.array("values"), call.array("beta"), call.array("log_decay")];
    let arrays = arrays.into_iter().collect::<Outcome<Vec<_>>>()?;
    let Inputs { queries, values, .. } = Inputs::of(&Vec::from_iter(&arrays));
    let heads = queries.shape.first().copied().unwrap_or(1);
    let key_width = queries.width();
    let value_width = values.width();
    let shapes = Vec::from_iter(arrays.iter().map(|array| &array.shape[..]));
    let expected = [&[heads, key_width][..], &[heads, key_width], &[heads, value_width], &[heads], &[heads]];
    if shapes != expected || key_width > limits::DELTA_WIDTH {
        let most = limits::DELTA_WIDTH;
        let wanted = format!("[heads, k], [heads, k], [heads, v], [heads] and [heads], with k at most {most}");
        return call.fail(format!("queries, keys, values, beta and log_decay are {shapes:?}: expected {wanted}"));
    }
    let inputs = arrays.iter().map(|array| call.node(array)).collect();
    let matrices = Matrices { heads, key_width, value_width };
    let state = call.new_state(matrices.state());
    call.add(Op::DeltaRule(Node { state, matrices }), inputs, vec![heads, value_width], 1)
}

impl OwnKernel for Node {
    fn reads(&self, inputs: &[Read], _: &Backend, _: &[CacheShape]) -> Vec<Read> {
        inputs.to_vec()
    }

    fn rounds_input(&self) -> bool {
        false
    }

    fn can_round_output(&self, _: &Backend, _: usize) -> bool {
        false
    }

    fn emit(&self, inputs: &[Read], launch: &mut dyn Emit) -> Work {
        Work::DeltaRule(DeltaRule {
            inputs: Inputs::of(&Inputs::of(inputs).all().map(|input| launch.read(input))),
            output: launch.write(),
            state: launch.state(self.state),
            matrices: self.matrices,
            chunk: if launch.keeps_bits() { 1 } else { launch.backend().delta_chunk },
        })
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Matrices { heads, key_width, value_width } = self.matrices;
        write!(f, "delta state{}({heads} heads of {key_width}x{value_width})", self.state.0)
    }
}

impl KernelKind for DeltaRule {
    fn name(&self) -> &'static str {
        "delta"
    }

    fn verify(&self, check: &mut Check) -> Option<()> {
        let Matrices { heads, value_width, .. } = self.matrices;
        let widths = self.matrices.widths().all();
        for (nth, input) in self.inputs.all().into_iter().enumerate() {
            check.expect(Inputs::<usize>::NAMES[nth], input, Access::Read, RowType::f32(heads * widths[nth]));
        }
        check.expect("state", self.state, Access::Update, self.matrices.state());
        check.expect("output", self.output, Access::Write, RowType::f32(heads * value_width));
        check.supports([1, check.backend.delta_chunk].contains(&self.chunk), "chunks of that size");
        Some(())
    }

    fn traits(&self, _: &Kernel) -> Traits {
        Traits::default()
    }

    fn details(&self) -> Vec<String> {
        if self.chunk > 1 { vec![format!("chunks of {}", self.chunk)] } else { Vec::new() }
    }
}
