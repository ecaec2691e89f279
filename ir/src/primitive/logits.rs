//! `Logits`: the end of a program, and the sampler that follows it.

use serde::Serialize;

use super::check::{Check, KernelKind, Traits};
use super::expansion::{ARRAY, Expansion, Section};
use super::kernel::{Access, Domain, Kernel, Operand};
use super::signature::{Expands, ParamType, Primitive, Stands, optional};
use crate::fault::Rule;
use crate::id::NodeId;
use crate::types::{Encoding, RowType};
use crate::value::{Outcome, Value};

pub(super) const PRIMITIVE: Primitive = Primitive {
    name: "Logits",
    doc: "Ends the program with a vector of scores, one for each token. A drafter may score only the tokens in `ids`.",
    params: &[optional("ids", ParamType::Value)],
    reads_input: true,
    stands: Stands::OutsideFollow,
    expands: Expands::ToEffect(expand),
};

/// What a token is sampled from.
#[derive(Clone, Copy, Debug)]
pub struct Scores {
    pub logits: NodeId,
    /// The token of each logit, if not every token has one.
    pub ids: Option<NodeId>,
}

/// The sampler as a kernel. Beside `tokens`, a device with a row table of its own writes each token there, at the row's
/// `sample_at`, for the next forward to find.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Sample {
    pub logits: Operand<RowType>,
    /// As in [`Scores`].
    pub ids: Option<Operand<RowType>>,
    pub tokens: Operand<RowType>,
    pub vocabulary: usize,
}

impl Sample {
    /// The type of its result.
    pub const TOKEN: RowType = RowType { encoding: Encoding::U32, vectors: 1, width: 1 };
}

fn expand(call: &mut dyn Expansion) -> Outcome<()> {
    let x = call.input()?;
    let logits = call.node(&x);
    let ids = call.given("ids", ARRAY, Value::as_array)?;
    if ids.as_ref().is_some_and(|ids| call.section() != Section::Draft || ids.shape != [x.len()]) {
        return call.fail("only a drafter gives `ids`, and then one for each score");
    }
    let ids = ids.map(|ids| call.node(&ids));
    if x.shape.len() != 1 {
        return call.fail(format!("`Logits` needs a vector, found the shape {:?}", x.shape));
    }
    if call.is_constant(logits) {
        return call.fail("these logits do not depend on the token");
    }
    match call.scores().replace(Scores { logits, ids }) {
        Some(_) => call.fail("the program has reached `Logits` already"),
        None => Ok(()),
    }
}

impl KernelKind for Sample {
    fn name(&self) -> &'static str {
        "sample"
    }

    fn verify(&self, check: &mut Check) -> Option<()> {
        let vocabulary = self.vocabulary;
        let logits = check.operand("logits", self.logits, Access::Read)?;
        check.require(logits.is_exact(), format_args!("`logits` is {logits}, not one vector of f32"));
        match self.ids {
            Some(ids) => check.expect("ids", ids, Access::Read, logits),
            None => check.require(logits.width == vocabulary, format_args!("{logits} scores {vocabulary} tokens")),
        }
        check.expect("tokens", self.tokens, Access::Write, Self::TOKEN);

        let room = check.vocabulary;
        let reason = format_args!("the vocabulary is {vocabulary}, but the table's sets of tokens are for {room}");
        check.require_by(Rule::RowTable, vocabulary == room, reason);
        let reason = format_args!("every row is sampled, but only those that want logits have a place for a token");
        check.require_by(Rule::RowTable, check.kernel.domain == Domain::Wanted, reason);
        Some(())
    }

    fn traits(&self, _: &Kernel) -> Traits {
        Traits::default()
    }
}
