//! `Rope`: rotary position embedding. The angles are plain arithmetic, and only the rotation is an operation of its own.

use serde::Serialize;

use super::expansion::Expansion;
use super::signature::{Expands, ParamType, Primitive, Stands, optional, required};
use super::{Op, RowOp, sight};
use crate::op::{Binary, Unary};
use crate::value::{Array, Outcome, Value};

pub(super) const PRIMITIVE: Primitive = Primitive {
    name: "Rope",
    doc: "Rotary position embedding. With `n` frequencies in `freq`, it rotates the first `2 * n` elements of the last \
          axis, in pairs, by the angles `(position + shift) * freq`. Element `i` is paired with `i + n`, or with its \
          neighbour if `adjacent` is true. `at` stands in place of `position`: one number, or one for each frequency.",
    params: &[
        required("freq", ParamType::Value),
        optional("adjacent", ParamType::Bool),
        optional("shift", ParamType::Int),
        optional("at", ParamType::Value),
    ],
    reads_input: true,
    stands: Stands::Anywhere,
    expands: Expands::ToValue(expand),
};

/// Rotates the first `2 * pairs` of each `width` elements. Its operands are the input, the cosines and the sines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Rope {
    pub width: usize,
    pub pairs: usize,
    pub adjacent: bool,
}

fn expand(call: &mut dyn Expansion) -> Outcome<Array> {
    let vector = |value: &Value| value.as_array().filter(|freq| freq.shape.len() == 1 && freq.copies == 1);
    let x = call.input();
    let freq = call.needed("freq", "a vector of frequencies", vector);
    let x = x?;
    let freq = freq?;
    let adjacent = call.flag("adjacent")?;
    let width = x.width();
    let pairs = freq.len();
    if 2 * pairs > width {
        return call.fail(format!("{pairs} frequencies rotate {} elements, but a head has {width}", 2 * pairs));
    }
    let positions = |value: &Value| {
        value.as_array().filter(|at| at.copies == 1 && [&[][..], &[1], &[pairs]].contains(&&at.shape[..]))
    };
    let position = match call.given("at", &format!("one position, or {pairs}"), positions)? {
        Some(at) => at,
        None => {
            let own = call.add(Op::Position, Vec::new(), Vec::new(), 1)?;
            sight::positions(call, own, pairs)?
        }
    };
    let shift = call.given("shift", "a whole number", Value::as_int)?.unwrap_or(0);
    let position = call.binary(Binary::Add, position, Array::scalar(shift as f64))?;
    let angles = call.binary(Binary::Mul, position, freq)?;
    let cos = call.unary(Unary::Cos, angles.clone())?;
    let sin = call.unary(Unary::Sin, angles)?;
    call.row(RowOp::Rope(Rope { width, pairs, adjacent }), &[&x, &cos, &sin], x.shape.clone())
}

impl Rope {
    pub(super) fn accepts(self, operands: &[usize], len: usize) -> bool {
        let Self { width, pairs, .. } = self;
        operands == [len, pairs, pairs] && len.is_multiple_of(width) && 2 * pairs <= width
    }

    pub(super) fn apply(self, input: &[f32], cos: &[f32], sin: &[f32]) -> Vec<f32> {
        let mut result = input.to_vec();
        for head in result.chunks_mut(self.width) {
            for pair in 0..self.pairs {
                let first = if self.adjacent { 2 * pair } else { pair };
                let second = first + if self.adjacent { 1 } else { self.pairs };
                let [x, y, cos, sin] = [head[first], head[second], cos[pair], sin[pair]].map(f64::from);
                head[first] = (x * cos - y * sin) as f32;
                head[second] = (y * cos + x * sin) as f32;
            }
        }
        result
    }
}
