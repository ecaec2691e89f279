//! `Lookup`: rows of a table, such as an embedding. It runs inside a row program.

use super::check::Check;
use super::expansion::{At, Expansion};
use super::kernel::{Access, Operand};
use super::signature::{Expands, ParamType, Primitive, Stands, required};
use super::{Op, sight};
use crate::types::Matrix;
use crate::value::{Array, Outcome, Value};

pub(super) const PRIMITIVE: Primitive = Primitive {
    name: "Lookup",
    doc: "The rows of a table `[rows, width]` at the ids in the input.",
    params: &[required("weight", ParamType::Name), required("shape", ParamType::Shape)],
    reads_input: true,
    stands: Stands::OutsideExperts,
    expands: Expands::ToValue(expand),
};

fn expand(call: &mut dyn Expansion) -> Outcome<Array> {
    let name = call.text("weight")?;
    let two_axes = |value: &Value| <[usize; 2]>::try_from(value.as_shape()?).ok();
    let ids = call.input();
    let shape = call.needed("shape", "a table's rows and width", two_axes);
    let ids = ids?;
    let [rows, width] = shape?;
    call.check_ids(&ids, rows)?;
    let table = call.tensor(At::Argument("shape"), &name, &[rows, width])?;
    let input = call.node(&ids);
    let looked_up = call.add(Op::Lookup(table), vec![input], [&ids.shape[..], &[width]].concat(), 1)?;
    sight::embedding(call, &ids, looked_up)
}

/// The rule for a look-up of `ids` rows that gives `len` elements.
pub(super) fn verify(check: &mut Check, table: Operand<Matrix>, ids: usize, len: usize) -> Option<()> {
    let Matrix { experts, columns, .. } = check.operand("table", table, Access::Read)?;
    check.require(experts == 1, format_args!("a table has {experts} experts"));
    check.require(ids * columns == len, format_args!("{ids} rows of {columns} are looked up as {len} elements"));
    Some(())
}
