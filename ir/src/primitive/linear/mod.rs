//! `Linear`: a vector times a matrix. The passes join and fuse it, so it has several kernels: [`Matmul`] and the
//! [`Group`] that sorts its rows by expert, or a library's [`Gemm`] and the [`Expand`] that prepares its matrix.

mod library;
mod matmul;
mod tiled;

pub use library::{Expand, Gemm, GemmWeight};
pub use matmul::{Group, Input, Matmul, Part, Routing, Sequel, TaskList};
pub use tiled::{ColumnSplit, Extent, Tiled};

use super::Op;
use super::expansion::{At, Expansion, SHAPE};
use super::lowering::Read;
use super::signature::{Expands, ParamType, Primitive, Stands, optional, required};
use crate::backend::Backend;
use crate::op::Binary;
use crate::types::{Encoding, Matrix};
use crate::value::{Array, Outcome, Value};

pub(super) const PRIMITIVE: Primitive = Primitive {
    name: "Linear",
    doc: "A vector times a matrix. `shape` is that of the result. With `bias`, the tensor `<weight>.bias` is added.",
    params: &[
        required("weight", ParamType::Name),
        required("shape", ParamType::Shape),
        optional("bias", ParamType::Bool),
    ],
    reads_input: true,
    stands: Stands::Anywhere,
    expands: Expands::ToValue(expand),
};

/// The inputs of an [`Op::Linear`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Inputs<T> {
    /// With `ids`, it holds one vector for all the chosen experts, or one for each.
    pub input: T,
    /// Inside `Experts`, the chosen ones. There is one product for each.
    pub ids: Option<T>,
}

impl<T: Copy> Inputs<T> {
    pub fn of(inputs: &[T]) -> Self {
        Self { input: inputs[0], ids: inputs.get(1).copied() }
    }
}

fn expand(call: &mut dyn Expansion) -> Outcome<Array> {
    const SHAPE_AT: At = At::Argument("shape");
    let name = call.text("weight")?;
    let x = call.input();
    let shape = call.needed("shape", SHAPE, Value::as_shape);
    let biased = call.flag("bias");
    let x = x?;
    let shape = shape?;
    if x.len() != x.width() {
        return call.fail(format!("`Linear` needs a vector, found the shape {:?}: use `flat`", x.shape));
    }
    let outputs = call.measure(SHAPE_AT, &shape)?;
    let weight = call.tensor(SHAPE_AT, &name, &[outputs, x.width()])?;
    let choice = call.choice();
    let inputs = [call.node(&x)].into_iter().chain(choice.map(|choice| choice.ids)).collect();
    let copies = choice.map_or(1, |choice| choice.chosen);
    let product = call.add(Op::Linear(weight), inputs, shape.clone(), copies)?;
    if !biased? {
        return Ok(product);
    }
    let bias = call.small_tensor(SHAPE_AT, &format!("{name}.bias"), vec![outputs])?;
    call.binary(Binary::Add, product, Array { shape, ..bias })
}

/// How a back end takes the input of a product with this matrix.
fn input_encoding(matrix: Matrix, backend: &Backend) -> Encoding {
    if matrix.format.is_wide() {
        backend.wide_inputs
    } else if matrix.format.is_integer() && backend.matmuls.int8_inputs {
        Encoding::Int8
    } else {
        Encoding::Bf16
    }
}

/// A node's inputs, in the types in which its kernel reads them.
pub(crate) fn reads(inputs: &[Read], matrix: Matrix, backend: &Backend) -> Inputs<Read> {
    let Inputs { input, ids } = Inputs::of(inputs);
    Inputs { input: input.rounded(input_encoding(matrix, backend), matrix.columns), ids }
}
