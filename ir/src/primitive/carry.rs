//! `Carry` and `Carried`: a drafter's own residual, handed from one position to the next. Both run inside row programs.

use super::Op;
use super::check::Check;
use super::expansion::Expansion;
use super::history::{History, Ring, RingOperand};
use super::signature::{Expands, Primitive, Stands};
use crate::value::{Array, Outcome};

pub(super) const CARRY: Primitive = Primitive {
    name: "Carry",
    doc: "In a drafter: keeps the input, so that `Carried` can read it at the next position.",
    params: &[],
    reads_input: true,
    stands: Stands::InDrafter,
    expands: Expands::ToEffect(expand_carry),
};

pub(super) const CARRIED: Primitive = Primitive {
    name: "Carried",
    doc: "In a drafter's `steps`: what `Carry` has kept at the position before.",
    params: &[],
    reads_input: false,
    stands: Stands::InDraft,
    expands: Expands::ToValue(expand_carried),
};

/// What all the `Carry`s of one drafter keep.
#[derive(Clone)]
pub(crate) struct Carried {
    ring: Ring,
    shape: Vec<usize>,
}

fn expand_carry(call: &mut dyn Expansion) -> Outcome<()> {
    let x = call.input()?;
    let carried = match call.carried().clone() {
        Some(earlier) => earlier,
        None => {
            let history = History { width: x.len(), taps: 2, dilation: 1 };
            Carried { ring: history.declare(call), shape: x.shape.clone() }
        }
    };
    if carried.shape != x.shape {
        return call.fail(format!("this carries the shape {:?}, but `follow` {:?}", x.shape, carried.shape));
    }
    let input = call.node(&x);
    call.add_write(Op::Carry(carried.ring), vec![input]);
    *call.carried() = Some(carried);
    Ok(())
}

fn expand_carried(call: &mut dyn Expansion) -> Outcome<Array> {
    match call.carried().clone() {
        Some(Carried { ring, shape }) => call.add(Op::Carried(ring), Vec::new(), shape, 1),
        None => call.fail("`follow` has no `Carry`"),
    }
}

/// The rule for a value of `len` elements that goes into a history, or comes out of it.
pub(super) fn verify(check: &mut Check, ring: RingOperand, len: usize) -> Option<()> {
    ring.verify(check);
    let width = ring.history.width;
    check.require(width == len, format_args!("{len} elements are carried in a history of width {width}"));
    Some(())
}
