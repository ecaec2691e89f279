//! `TopK`: the largest values of an axis, with their indices, as a router needs them.

use std::cmp::Reverse;

use serde::Serialize;

use super::RowOp;
use super::expansion::Expansion;
use super::signature::{Expands, ParamType, Primitive, Stands, required};
use crate::limits;
use crate::op::rank;
use crate::value::{Array, Outcome, Value};

pub(super) const PRIMITIVE: Primitive = Primitive {
    name: "TopK",
    doc: "The `count` largest values of the last axis, largest first. Binds their indices to `ids`.",
    params: &[required("count", ParamType::Int), required("ids", ParamType::Binding)],
    reads_input: true,
    stands: Stands::Anywhere,
    expands: Expands::ToValue(expand),
};

/// The indices of the `count` largest of each `width` elements: largest first, ties to the lowest index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct TopK {
    pub width: usize,
    pub count: usize,
}

fn expand(call: &mut dyn Expansion) -> Outcome<Array> {
    let x = call.input()?;
    let width = x.width();
    let most = width.min(limits::TOP_K);
    let within = |value: &Value| value.as_size().filter(|&count| count <= most);
    let count = call.needed("count", &format!("a count from 1 to {most}"), within)?;
    let ids = call.row(RowOp::TopK(TopK { width, count }), &[&x], x.with_width(count))?;
    let values = call.row(RowOp::Gather { count: width, inner: 1, picks: count }, &[&x, &ids], ids.shape.clone())?;
    call.bind("ids", Array { below: Some(width), ..ids });
    Ok(values)
}

impl TopK {
    pub(super) fn accepts(self, operands: &[usize], len: usize) -> bool {
        let Self { width, count } = self;
        let &[input] = operands else { return false };
        (1..=width).contains(&count) && input.is_multiple_of(width) && input / width * count == len
    }

    pub(super) fn apply(self, input: &[f32]) -> Vec<f32> {
        let mut result = Vec::new();
        for group in input.chunks(self.width) {
            let mut order = Vec::from_iter(0..self.width);
            order.sort_by_key(|&at| Reverse(rank(group[at])));
            result.extend(order.into_iter().take(self.count).map(|at| at as f32));
        }
        result
    }
}
