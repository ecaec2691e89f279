//! `Conv`: a causal depthwise convolution, which keeps its newest inputs.

use std::fmt;

use serde::Serialize;

use super::check::{Check, KernelKind, Traits};
use super::expansion::{At, Expansion, SIZE};
use super::history::{History, Ring, RingOperand};
use super::kernel::{Access, Kernel, Operand};
use super::lowering::{Emit, OwnKernel, Read};
use super::signature::{Expands, ParamType, Primitive, Stands, optional, required};
use super::{Op, Work};
use crate::backend::Backend;
use crate::limits;
use crate::op::{Axis, View};
use crate::types::{CacheShape, Constant, RowType};
use crate::value::{Array, Outcome, Value};

pub(super) const PRIMITIVE: Primitive = Primitive {
    name: "Conv",
    doc: "Causal depthwise convolution. `taps` is a constant `[elements, taps]`, whose last tap meets the current row. \
          Rows before the start are zero.",
    params: &[required("taps", ParamType::Value), optional("dilation", ParamType::Int)],
    reads_input: true,
    stands: Stands::OnEveryToken,
    expands: Expands::ToValue(expand),
};

/// A convolution in the graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Node {
    pub ring: Ring,
}

/// The inputs of a [`Node`].
pub struct Inputs<T> {
    pub input: T,
    /// A constant `[taps, width]`.
    pub weights: T,
}

impl<T: Copy> Inputs<T> {
    pub fn of(inputs: &[T]) -> Self {
        Self { input: inputs[0], weights: inputs[1] }
    }
}

/// A convolution as a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Conv {
    pub input: Operand<RowType>,
    pub weights: Operand<Constant>,
    pub ring: RingOperand,
    pub output: Operand<RowType>,
}

fn expand(call: &mut dyn Expansion) -> Outcome<Array> {
    let x = call.input();
    let weights = call.array("taps");
    let x = x?;
    let weights = weights?;
    let dilation = call.given("dilation", SIZE, Value::as_size)?.unwrap_or(1);
    let width = x.len();
    let taps = weights.width();
    let weights_node = call.node(&weights);
    let is_shared = weights.len() == taps;
    let fits = is_shared || weights.len() == taps * width;
    if !call.is_constant(weights_node) || !fits || (taps - 1).saturating_mul(dilation) > limits::REACH {
        let wanted = format!("a constant [taps] or [{width}, taps] that reaches back at most {} rows", limits::REACH);
        let message = format!("expected {wanted}, found the shape {:?}", weights.shape);
        return Err(call.refuse(At::Argument("taps"), message));
    }
    let channels = Axis { size: width, stride: if is_shared { 0 } else { taps } };
    let by_tap = View::new(0, [Axis { size: taps, stride: 1 }, channels]);
    let weights = call.view(&weights, by_tap, vec![taps, width])?;
    let inputs = vec![call.node(&x), call.node(&weights)];
    let ring = History { width, taps, dilation }.declare(call);
    call.add(Op::Conv(Node { ring }), inputs, x.shape, 1)
}

impl OwnKernel for Node {
    fn reads(&self, inputs: &[Read], _: &Backend, _: &[CacheShape]) -> Vec<Read> {
        vec![Inputs::of(inputs).input]
    }

    fn rounds_input(&self) -> bool {
        false
    }

    fn can_round_output(&self, _: &Backend, _: RowType) -> bool {
        false
    }

    fn emit(&self, inputs: &[Read], launch: &mut dyn Emit) -> Work {
        let inputs = Inputs::of(inputs);
        Work::Conv(Conv {
            input: launch.read(inputs.input),
            output: launch.write(),
            ring: RingOperand { state: launch.state(self.ring.state), history: self.ring.history },
            weights: launch.constant(inputs.weights.node),
        })
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let History { taps, dilation, .. } = self.ring.history;
        write!(f, "conv state{}({taps} taps, dilation {dilation})", self.ring.state.0)
    }
}

impl KernelKind for Conv {
    fn name(&self) -> &'static str {
        "conv"
    }

    fn verify(&self, check: &mut Check) -> Option<()> {
        let History { width, taps, .. } = self.ring.history;
        self.ring.verify(check);
        check.expect("input", self.input, Access::Read, RowType::f32(width));
        check.expect("weights", self.weights, Access::Read, Constant(taps * width));
        check.expect("output", self.output, Access::Write, RowType::f32(width));
        Some(())
    }

    fn traits(&self, _: &Kernel) -> Traits {
        Traits::default()
    }
}
