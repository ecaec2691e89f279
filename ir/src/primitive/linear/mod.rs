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
use crate::contract::Blocks;
use crate::limits;
use crate::op::Binary;
use crate::types::{Encoding, Matrix};
use crate::value::{Array, Outcome, Value};

pub(super) const PRIMITIVE: Primitive = Primitive {
    name: "Linear",
    doc: "A vector times a matrix. `shape` is that of the result. With `bias`, the tensor `<weight>.bias` is added. \
          With `grouped`, the input is `[groups, n]` and the result `[groups, m]`, and each group has its own block of the \
          matrix. With `transposed` as well, each block is stored as `[n, m]`.",
    params: &[
        required("weight", ParamType::Name),
        required("shape", ParamType::Shape),
        optional("bias", ParamType::Bool),
        optional("grouped", ParamType::Bool),
        optional("transposed", ParamType::Bool),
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
    /// The chosen experts or, if it is grouped, every block. There is one product for each.
    pub ids: Option<T>,
}

impl<T: Copy> Inputs<T> {
    pub fn of(inputs: &[T]) -> Self {
        Self { input: inputs[0], ids: inputs.get(1).copied() }
    }
}

const SHAPE_AT: At = At::Argument("shape");

fn expand(call: &mut dyn Expansion) -> Outcome<Array> {
    let name = call.text("weight")?;
    let x = call.input();
    let shape = call.needed("shape", SHAPE, Value::as_shape);
    let biased = call.flag("bias");
    let grouped = call.flag("grouped");
    let transposed = call.flag("transposed");
    let x = x?;
    let shape = shape?;
    let outputs = call.measure(SHAPE_AT, &shape)?;
    let product = match (grouped?, transposed?) {
        (false, false) => whole_product(call, &name, &x, &shape)?,
        (false, true) => return call.fail("`transposed` goes with `grouped`; a whole matrix has the rule `Transpose`"),
        (true, false) => grouped_product(call, &name, &x, &shape, Blocks::Plain)?,
        (true, true) => grouped_product(call, &name, &x, &shape, Blocks::Transposed)?,
    };
    if !biased? {
        return Ok(product);
    }
    let name = format!("{name}.bias");
    let bias = if grouped? {
        // It has the matrix's blocks, so that a `Cut` divides both alike.
        let bias = call.blocks(SHAPE_AT, &name, &[shape[0], outputs / shape[0]], Blocks::Plain)?;
        call.add(Op::Tensor(bias), Vec::new(), vec![outputs], 1)?
    } else {
        call.small_tensor(SHAPE_AT, &name, vec![outputs])?
    };
    call.binary(Binary::Add, product, Array { shape, ..bias })
}

fn whole_product(call: &mut dyn Expansion, name: &str, x: &Array, shape: &[usize]) -> Outcome<Array> {
    if x.len() != x.width() {
        return call.fail(format!("`Linear` needs a vector, found the shape {:?}: use `flat`", x.shape));
    }
    let weight = call.tensor(SHAPE_AT, name, &[shape.iter().product(), x.width()])?;
    let choice = call.choice();
    let inputs = [call.node(x)].into_iter().chain(choice.map(|choice| choice.ids)).collect();
    let copies = choice.map_or(1, |choice| choice.chosen);
    call.add(Op::Linear(weight), inputs, shape.to_vec(), copies)
}

/// The blocks are experts that every row chooses, so they have the kernels of a mixture.
fn grouped_product(call: &mut dyn Expansion, name: &str, x: &Array, shape: &[usize], blocks: Blocks) -> Outcome<Array> {
    if call.choice().is_some() {
        return call.fail("a grouped `Linear` cannot stand inside `Experts`");
    }
    let (groups, columns) = match x.shape[..] {
        [groups, columns] if shape.len() > 1 && shape[0] == groups && groups <= limits::TOP_K => (groups, columns),
        _ => {
            let wanted = format!("[groups, n] to [groups, m], for at most {} groups", limits::TOP_K);
            return call.fail(format!("a grouped `Linear` takes {wanted}, not {:?} to {shape:?}", x.shape));
        }
    };
    let weight = call.blocks(SHAPE_AT, name, &[groups, shape[1..].iter().product(), columns], blocks)?;
    let ids = Array::known(vec![groups], (0..groups).map(|group| group as f64));
    let inputs = vec![call.node(x), call.node(&ids)];
    call.add(Op::Linear(weight), inputs, shape.to_vec(), 1)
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
