//! `Recurrence`: a gated linear recurrence, which keeps a matrix for each head. `DeltaRule` is its case with `beta`.

use std::fmt;

use serde::Serialize;

use super::check::{Check, KernelKind, Traits};
use super::expansion::{ARRAY, Expansion};
use super::kernel::{Access, Kernel, Operand};
use super::lowering::{Emit, OwnKernel, Read};
use super::signature::{Expands, ParamType, Primitive, Stands, optional, required};
use super::{Op, Work};
use crate::backend::Backend;
use crate::id::StateId;
use crate::limits::{self, TENTATIVE};
use crate::types::{CacheShape, Constant, RowType, State};
use crate::value::{Array, Outcome, Value};

pub(super) const PRIMITIVE: Primitive = Primitive {
    name: "Recurrence",
    doc: "A gated linear recurrence, as in Mamba and linear attention. Each head keeps a matrix `S`. A row first decays it, \
          `S *= exp(log_decay * rate)`. It then adds `outer(key, value)` or, with `beta`, `outer(key, beta * (value - key . \
          S))`. The result is `query . S`, where the input has the queries.",
    params: &[
        required("keys", ParamType::Value),
        required("values", ParamType::Value),
        required("log_decay", ParamType::Value),
        optional("beta", ParamType::Value),
        optional("rate", ParamType::Value),
    ],
    reads_input: true,
    stands: Stands::OnEveryToken,
    expands: Expands::ToValue(expand),
};

pub(super) const DELTA_RULE: Primitive = Primitive {
    name: "DeltaRule",
    doc: "The gated delta rule of linear attention: a `Recurrence` that has `beta`.",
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

/// What a row's `log_decay` has a number for, in each head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Decay {
    ByHead,
    /// Each element of the key, and so each line of the matrix.
    ByKey,
    /// Each element of the value, and so each column.
    ByValue,
}

/// The form of a recurrence, and so of its state. Each head has its matrix, and then a ring by position that logs the inputs
/// which the matrix has not yet taken in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Matrices {
    pub heads: usize,
    /// Consecutive heads share a query and a key, of which there are so many.
    pub key_heads: usize,
    pub key_width: usize,
    pub value_width: usize,
    pub decay: Decay,
    /// Whether it has `beta`, and so corrects what the matrix knows of a key.
    pub corrects: bool,
}

impl Matrices {
    /// Entries in a log. A forward reads those of the last one's tentative rows while it writes its own.
    pub const LOG_ROWS: usize = 2 * TENTATIVE;

    /// The floats of one entry: a key, a value, the log of the decay and `beta`. The last two take an even number of floats,
    /// so that a GPU can load in pairs.
    pub fn entry_floats(self) -> usize {
        self.key_width + self.value_width + (self.decay_width() + 1).next_multiple_of(2)
    }

    /// The elements of `log_decay` for one head.
    pub fn decay_width(self) -> usize {
        match self.decay {
            Decay::ByHead => 1,
            Decay::ByKey => self.key_width,
            Decay::ByValue => self.value_width,
        }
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

    /// Names a node's inputs.
    pub fn inputs<T: Copy>(self, inputs: &[T]) -> Inputs<T> {
        let (beta, rate) = if self.corrects { (inputs.get(4), None) } else { (None, inputs.get(4)) };
        let &[queries, keys, values, log_decay, ..] = inputs else {
            unreachable!("a recurrence has four inputs or five")
        };
        Inputs { queries, keys, values, log_decay, beta: beta.copied(), rate: rate.copied() }
    }
}

/// A recurrence in the graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Node {
    pub state: StateId,
    pub matrices: Matrices,
}

/// The inputs of a recurrence, each by head. `Rate` stands for the one that is the same in every row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Inputs<T, Rate = T> {
    pub queries: T,
    pub keys: T,
    pub values: T,
    pub log_decay: T,
    pub beta: Option<T>,
    /// A factor of `log_decay` for each element of each matrix. It goes with [`Decay::ByValue`].
    pub rate: Option<Rate>,
}

/// A recurrence as a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Recurrence {
    pub inputs: Inputs<Operand<RowType>, Operand<Constant>>,
    pub state: Operand<State>,
    pub output: Operand<RowType>,
    pub matrices: Matrices,
    /// The rows that it takes at a time. Only a chunk of 1 gives a row the same bits in any batch.
    pub chunk: usize,
}

fn expand(call: &mut dyn Expansion) -> Outcome<Array> {
    let needed = [call.input(), call.array("keys"), call.array("values"), call.array("log_decay")];
    let beta = call.given("beta", ARRAY, Value::as_array);
    let rate = call.given("rate", ARRAY, Value::as_array);
    let [queries, keys, values, log_decay] = needed;
    let inputs =
        Inputs { queries: queries?, keys: keys?, values: values?, log_decay: log_decay?, beta: beta?, rate: rate? };
    let matrices = form(&inputs).or_else(|fault| call.fail(fault))?;
    let Inputs { queries, keys, values, log_decay, beta, rate } = inputs;
    let rate = rate.map(|rate| call.node(&rate));
    if rate.is_some_and(|rate| !call.is_constant(rate)) {
        return call.fail("`rate` must depend on weights alone");
    }
    let of_rows = [queries, keys, values, log_decay].into_iter().chain(beta);
    let inputs = of_rows.map(|array| call.node(&array)).chain(rate).collect();
    let state = call.new_state(matrices.state());
    call.add(Op::Recurrence(Node { state, matrices }), inputs, vec![matrices.heads, matrices.value_width], 1)
}

/// The form that the inputs' shapes give, or why they give none.
fn form(inputs: &Inputs<Array>) -> Result<Matrices, String> {
    let Inputs { queries, keys, values, log_decay, beta, rate } = inputs;
    let most = limits::RECURRENCE_WIDTH;
    let (key_heads, key_width, heads, value_width) = match (&queries.shape[..], &values.shape[..]) {
        (&[key_heads, k], &[heads, v])
            if keys.shape == queries.shape && heads.is_multiple_of(key_heads) && k <= most =>
        {
            (key_heads, k, heads, v)
        }
        (queries, values) => {
            let wanted = format!("[n, k], [n, k] and [heads, v], where n divides heads and k is at most {most}");
            return Err(format!(
                "queries, keys and values are {queries:?}, {:?} and {values:?}: expected {wanted}",
                keys.shape
            ));
        }
    };
    let decay = match &log_decay.shape {
        shape if *shape == [heads] => Decay::ByHead,
        shape if *shape == [heads, key_width] => Decay::ByKey,
        shape if *shape == [heads, 1, value_width] => Decay::ByValue,
        shape => {
            let wanted = format!("[{heads}], [{heads}, {key_width}] or [{heads}, 1, {value_width}]");
            return Err(format!("`log_decay` is {shape:?}: expected {wanted}"));
        }
    };
    if beta.as_ref().is_some_and(|beta| beta.shape != [heads] || decay == Decay::ByValue) {
        return Err(format!("`beta` must be [{heads}], and goes with a decay by head or by key"));
    }
    let whole = [heads, key_width, value_width];
    if rate.as_ref().is_some_and(|rate| rate.shape != whole || decay != Decay::ByValue) {
        return Err(format!("`rate` must be {whole:?}, and goes with a decay by value"));
    }
    Ok(Matrices { heads, key_heads, key_width, value_width, decay, corrects: beta.is_some() })
}

impl OwnKernel for Node {
    fn reads(&self, inputs: &[Read], _: &Backend, _: &[CacheShape]) -> Vec<Read> {
        let Inputs { queries, keys, values, log_decay, beta, .. } = self.matrices.inputs(inputs);
        [queries, keys, values, log_decay].into_iter().chain(beta).collect()
    }

    fn rounds_input(&self) -> bool {
        false
    }

    fn can_round_output(&self, _: &Backend, _: RowType) -> bool {
        false
    }

    fn emit(&self, inputs: &[Read], launch: &mut dyn Emit) -> Work {
        let inputs = self.matrices.inputs(inputs);
        Work::Recurrence(Recurrence {
            inputs: Inputs {
                queries: launch.read(inputs.queries),
                keys: launch.read(inputs.keys),
                values: launch.read(inputs.values),
                beta: inputs.beta.map(|beta| launch.read(beta)),
                log_decay: launch.read(inputs.log_decay),
                rate: inputs.rate.map(|rate| launch.constant(rate.node)),
            },
            output: launch.write(),
            state: launch.state(self.state),
            matrices: self.matrices,
            chunk: if launch.keeps_bits() { 1 } else { launch.backend().recurrence_chunk },
        })
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Matrices { heads, key_width, value_width, .. } = self.matrices;
        write!(f, "delta state{}({heads} heads of {key_width}x{value_width})", self.state.0)
    }
}

impl KernelKind for Recurrence {
    fn name(&self) -> &'static str {
        "delta"
    }

    fn verify(&self, check: &mut Check) -> Option<()> {
        let Matrices { heads, key_heads, key_width, value_width, decay, corrects } = self.matrices;
        let Inputs { queries, keys, values, log_decay, beta, rate } = self.inputs;
        let has_keys = heads.is_multiple_of(key_heads) && key_width <= limits::RECURRENCE_WIDTH;
        check.require(has_keys, format_args!("{heads} heads cannot share {key_heads} keys of {key_width}"));
        let suits_decay = if decay == Decay::ByValue { !corrects } else { rate.is_none() };
        check.require(
            suits_decay && corrects == beta.is_some(),
            format_args!("`beta` or `rate` does not suit its form"),
        );
        check.expect("queries", queries, Access::Read, RowType::f32(key_heads * key_width));
        check.expect("keys", keys, Access::Read, RowType::f32(key_heads * key_width));
        check.expect("values", values, Access::Read, RowType::f32(heads * value_width));
        check.expect("log_decay", log_decay, Access::Read, RowType::f32(heads * self.matrices.decay_width()));
        if let Some(beta) = beta {
            check.expect("beta", beta, Access::Read, RowType::f32(heads));
        }
        if let Some(rate) = rate {
            check.expect("rate", rate, Access::Read, Constant(heads * key_width * value_width));
        }
        check.expect("state", self.state, Access::Update, self.matrices.state());
        check.expect("output", self.output, Access::Write, RowType::f32(heads * value_width));
        check.supports([1, check.backend.recurrence_chunk].contains(&self.chunk), "chunks of that size");
        Some(())
    }

    fn traits(&self, _: &Kernel) -> Traits {
        Traits::default()
    }

    fn details(&self) -> Vec<String> {
        if self.chunk > 1 { vec![format!("chunks of {}", self.chunk)] } else { Vec::new() }
    }
}
