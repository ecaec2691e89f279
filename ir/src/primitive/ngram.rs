//! `NgramLookup`: rows of a table, by hashes of the newest tokens.
//!
//! The table is far too large for a device, and the hash needs 64-bit integers and nothing but tokens. So the host does
//! both, and puts the result in the row table, where a row program reads it.

use super::Op;
use super::check::Check;
use super::expansion::{At, Expansion};
use super::signature::{Expands, ParamType, Primitive, Stands, required};
use crate::fault::Rule;
use crate::id::TensorId;
use crate::limits;
use crate::value::{Array, Outcome, Value};

pub(super) const PRIMITIVE: Primitive = Primitive {
    name: "NgramLookup",
    doc: "Hashed n-gram embeddings, from a table `[shards, rows, width]` that stays on the host. For each length from 2 \
          to `longest`, the newest tokens of that length are hashed: each token is multiplied by its entry of \
          `multipliers`, and the products are combined by xor. Each length has `heads` heads, and a head reads row \
          `hash % size + offset`, with its own entries of `sizes` and `offsets`. An n-gram does not reach across the \
          token `boundary`: the latest earlier one, all before it, and all before the start count as `boundary`. \
          `multipliers`, `sizes` and `offsets` name tensors of I64.",
    params: &[
        required("weight", ParamType::Name),
        required("shape", ParamType::Shape),
        required("longest", ParamType::Int),
        required("heads", ParamType::Int),
        required("boundary", ParamType::Int),
        required("multipliers", ParamType::Name),
        required("sizes", ParamType::Name),
        required("offsets", ParamType::Name),
    ],
    reads_input: false,
    stands: Stands::OutsideExperts,
    expands: Expands::ToValue(expand),
};

/// One table, with all that the host needs to look a row's entries up.
#[derive(Clone, Debug)]
pub struct Ngram {
    /// `[shards, rows, width]`.
    pub table: TensorId,
    /// One for each token of the longest n-gram, newest first.
    pub multipliers: TensorId,
    /// Each head's part of the table. Heads are shared equally among the lengths from 2 up.
    pub sizes: TensorId,
    pub offsets: TensorId,
    /// Stands for every token before the start, or before its own last appearance.
    pub boundary: u32,
    /// Where its result stands among a row's fetched floats, and how many it has.
    pub at: usize,
    pub len: usize,
}

fn expand(call: &mut dyn Expansion) -> Outcome<Array> {
    let three_axes = |value: &Value| <[usize; 3]>::try_from(value.as_shape()?).ok();
    let shape = call.needed("shape", "[shards, rows, width]", three_axes);
    let longest = call.size_to("longest", limits::REACH);
    let heads = call.size_to("heads", limits::REACH);
    let boundary = call.needed("boundary", "a token id", |value| u32::try_from(value.as_int()?).ok());
    let [shards, rows, width] = shape?;
    let longest = longest?;
    let heads = heads? * (longest - 1);
    let boundary = boundary?;
    if longest < 2 || shards > limits::LAYERS {
        return call.fail(format!("an n-gram has at least 2 tokens, and a table at most {} shards", limits::LAYERS));
    }

    let first_new = call.tensors().len();
    let mut tensor = |param, at, shape: &[usize]| {
        let name = call.text(param)?;
        call.tensor(at, &name, shape)
    };
    let table = tensor("weight", At::Argument("shape"), &[rows, width])?;
    let multipliers = tensor("multipliers", At::Call, &[longest])?;
    let sizes = tensor("sizes", At::Call, &[heads])?;
    let offsets = tensor("offsets", At::Call, &[heads])?;
    if call.tensors().len() != first_new + 4 {
        return call.fail("its four tensors can have no other use");
    }
    let tensors = call.tensors();
    tensors[table].shape.insert(0, shards);
    tensors[table].stacked = true;
    for vector in [multipliers, sizes, offsets] {
        tensors[vector].integers = true;
    }

    let nth = call.ngrams().len();
    let at = call.ngrams().last().map_or(0, |last| last.at + last.len);
    let result = call.add(Op::Ngram(nth), Vec::new(), vec![heads, width], 1)?;
    call.ngrams().push(Ngram { table, multipliers, sizes, offsets, boundary, at, len: result.len() });
    Ok(result)
}

/// The rule for a read of `len` fetched floats, from `first` on.
pub(super) fn verify(check: &mut Check, first: usize, len: usize) {
    let fetched = check.fetched;
    let is_fetched = first.checked_add(len).is_some_and(|end| end <= fetched);
    let reason = format_args!("{len} fetched floats are read from {first}, but a row has {fetched}");
    check.require_by(Rule::RowTable, is_fetched, reason);
}
