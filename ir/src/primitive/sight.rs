//! What three primitives do otherwise in a decoder that sees, so that no decoder's program need know of images.

use super::expansion::Expansion;
use super::{Op, RowOp};
use crate::encoder::{AXES, Given, TwoWay};
use crate::op::Binary;
use crate::value::{Array, Outcome};

/// The result of a `Lookup` of `ids`. The first one of `token` is taken for the embedding, and there
/// a picture's rows have the tower's in its place.
pub(super) fn embedding(call: &mut dyn Expansion, ids: &Array, looked_up: Array) -> Outcome<Array> {
    let Some(sight) = call.sight() else { return Ok(looked_up) };
    let ids = call.node(ids);
    if *call.op(ids) != Op::Token || call.takes(Given::Seen) {
        return Ok(looked_up);
    }
    let is_seen = call.given_floats(Given::IsSeen, Vec::new())?;
    let seen = call.given_floats(Given::Seen, vec![sight.width])?;
    if looked_up.len() != sight.width {
        return call.fail(format!("the tower gives rows of {}, but a token has {}", sight.width, looked_up.len()));
    }
    call.row(RowOp::Select, &[&is_seen, &seen, &looked_up], looked_up.shape.clone())
}

/// The position for each of so many frequencies of a `Rope`, from the row's own.
pub(super) fn positions(call: &mut dyn Expansion, position: Array, frequencies: usize) -> Outcome<Array> {
    let axes = call.sight().map(|sight| sight.tower.axes).unwrap_or_default();
    if axes.is_empty() {
        return Ok(position);
    }
    let axis_of = |nth: usize| axes.get(nth).copied().unwrap_or(0) as f64;
    let axes = Array::known(vec![frequencies], (0..frequencies).map(axis_of));
    let offsets = call.given_floats(Given::Offsets, vec![AXES])?;
    let gather = RowOp::Gather { count: AXES, inner: 1, picks: frequencies };
    let offsets = call.row(gather, &[&offsets, &axes], vec![frequencies])?;
    call.binary(Binary::Add, position, offsets)
}

/// Whether an `Attend` with this window shows a picture's rows the whole picture.
pub(super) fn is_two_way(call: &dyn Expansion, window: Option<usize>) -> bool {
    match call.sight().map_or(TwoWay::None, |sight| sight.tower.two_way) {
        TwoWay::None => false,
        TwoWay::Windowed => window.is_some(),
        TwoWay::All => true,
    }
}
