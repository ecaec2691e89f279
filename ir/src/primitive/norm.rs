//! `Norm`: RMS norm and layer norm. Only the division by the root is an operation of its own. The centring, the gain and
//! the bias are plain arithmetic, which the passes fuse as they do any other.

use serde::Serialize;

use super::RowOp;
use super::expansion::{At, Expansion};
use super::signature::{Expands, ParamType, Primitive, Stands, optional, required};
use crate::op::{Binary, Real};
use crate::value::{Array, Outcome, Value};

pub(super) const PRIMITIVE: Primitive = Primitive {
    name: "Norm",
    doc: "RMS norm over the last axis, or layer norm with `center`. With a `weight`, the result is multiplied by \
          `offset + weight`. With `bias`, the tensor `<weight>.bias` is then added.",
    params: &[
        required("eps", ParamType::Float),
        optional("weight", ParamType::Name),
        optional("offset", ParamType::Float),
        optional("center", ParamType::Bool),
        optional("bias", ParamType::Bool),
    ],
    reads_input: true,
    stands: Stands::Anywhere,
    expands: Expands::ToValue(expand),
};

/// Divides each `width` elements by the root of their mean square plus `eps`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Norm {
    pub width: usize,
    pub eps: Real,
}

fn expand(call: &mut dyn Expansion) -> Outcome<Array> {
    let eps = call.needed("eps", "a number that is not negative", |value| value.as_number().filter(|&eps| eps >= 0.0));
    let x = call.input();
    let offset = call.given("offset", "a number", Value::as_number);
    let mut x = x?;
    let eps = Real::new(eps? as f32);
    let offset = offset?.unwrap_or(0.0);
    let width = x.width();
    if call.flag("center")? {
        let total = call.reduce(Binary::Add, &x)?;
        let mean = call.binary(Binary::Div, total, Array::scalar(width as f64))?;
        x = call.binary(Binary::Sub, x, mean)?;
    }
    let normed = call.row(RowOp::Norm(Norm { width, eps }), &[&x], x.shape.clone())?;

    let name = call.given("weight", "text", Value::as_text)?;
    let biased = call.flag("bias")?;
    let Some(name) = name else {
        if biased {
            return call.fail("a norm's `bias` is named after its `weight`, which is missing");
        }
        if offset != 0.0 && call.gives("offset") {
            return call.fail("a norm's `offset` is added to its `weight`, which is missing");
        }
        return Ok(normed);
    };
    let weight = call.small_tensor(At::Call, &name, vec![width])?;
    let gain = call.binary(Binary::Add, weight, Array::scalar(offset))?;
    let scaled = call.binary(Binary::Mul, normed, gain)?;
    if !biased {
        return Ok(scaled);
    }
    let bias = call.small_tensor(At::Call, &format!("{name}.bias"), vec![width])?;
    call.binary(Binary::Add, scaled, bias)
}

impl Norm {
    pub(super) fn accepts(self, operands: &[usize], len: usize) -> bool {
        operands == [len] && len.is_multiple_of(self.width)
    }

    pub(super) fn apply(self, input: &[f32]) -> Vec<f32> {
        let mut result = Vec::with_capacity(input.len());
        for group in input.chunks(self.width) {
            let mean_square = group.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / self.width as f64;
            let root = (mean_square + f64::from(self.eps.get())).sqrt();
            result.extend(group.iter().map(|&x| (f64::from(x) / root) as f32));
        }
        result
    }
}
