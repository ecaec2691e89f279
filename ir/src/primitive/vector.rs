//! `Vector`: the end of an encoder. Nothing is sampled from it.

use super::expansion::Expansion;
use super::logits::Scores;
use super::signature::{Expands, Primitive, Stands};
use crate::value::Outcome;

pub(super) const PRIMITIVE: Primitive = Primitive {
    name: "Vector",
    doc: "Ends an encoder with what it has made of a pooled row: an embedding, a score, or a row for the decoder.",
    params: &[],
    reads_input: true,
    stands: Stands::InEncoder,
    expands: Expands::ToEffect(expand),
};

fn expand(call: &mut dyn Expansion) -> Outcome<()> {
    let x = call.input()?;
    let vector = call.node(&x);
    if !call.is_pooled(vector) {
        return call.fail("`Vector` needs what follows from a `Pool`");
    }
    match call.scores().replace(Scores { logits: vector, ids: None }) {
        Some(_) => call.fail("the program has reached `Vector` already"),
        None => Ok(()),
    }
}
