//! `Logits`: the end of a program, and the sampler that follows it.

use serde::Serialize;

use super::check::{Check, KernelKind, Traits};
use super::expansion::{ARRAY, Expansion, Section};
use super::kernel::{Access, Domain, Kernel, Operand};
use super::signature::{Expands, ParamType, Primitive, Stands, optional};
use crate::backend::WideSampler;
use crate::fault::Rule;
use crate::id::NodeId;
use crate::types::{Encoding, RowType, Words};
use crate::value::{Outcome, Value};

pub(super) const PRIMITIVE: Primitive = Primitive {
    name: "Logits",
    doc: "Ends the program with a vector of scores, one for each token. A drafter may score only the tokens in `ids`.",
    params: &[optional("ids", ParamType::Value)],
    reads_input: true,
    stands: Stands::BeforeSampler,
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
    /// Present on a back end with a [`WideSampler`].
    pub wide: Option<Wide>,
}

/// What a sampler needs to share one row's logits among blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Wide {
    /// What a [`Survey`] has found.
    pub tops: Operand<Words>,
    /// The logit and the id of each token that the filters may keep.
    pub candidates: Operand<RowType>,
    pub counters: Operand<Words>,
}

/// The launch before a wide sampler. It finds the best token of each group of logits, after penalties and bans.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Survey {
    pub logits: Operand<RowType>,
    /// As in [`Scores`].
    pub ids: Option<Operand<RowType>>,
    pub tops: Operand<Words>,
    pub vocabulary: usize,
}

/// The types of the operands of a [`Wide`].
pub struct WideTypes {
    pub tops: Words,
    pub candidates: RowType,
    pub counters: Words,
}

impl WideTypes {
    /// For each row: the blocks that have arrived, the count of candidates, and two words of their total mass.
    pub const COUNTERS: usize = 4;

    /// For so many rows, of `scored` logits each.
    pub fn new(sampler: WideSampler, rows: usize, scored: usize) -> Self {
        let groups = scored.div_ceil(sampler.group);
        let room = (sampler.most_candidates / rows).max(groups).min(scored);
        // A top and a candidate each have a logit and a token.
        Self {
            tops: Words(2 * rows * groups),
            candidates: RowType::f32(2 * room),
            counters: Words(Self::COUNTERS * rows),
        }
    }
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

/// The rules that a sampler and its survey have in common. Gives the count of logits in a row.
fn verify_scores(
    check: &mut Check,
    logits: Operand<RowType>,
    ids: Option<Operand<RowType>>,
    vocabulary: usize,
) -> Option<usize> {
    let logits = check.operand("logits", logits, Access::Read)?;
    check.require(logits.is_exact(), format_args!("`logits` is {logits}, not one vector of f32"));
    match ids {
        Some(ids) => check.expect("ids", ids, Access::Read, logits),
        None => check.require(logits.width == vocabulary, format_args!("{logits} scores {vocabulary} tokens")),
    }
    let room = check.vocabulary;
    let reason = format_args!("the vocabulary is {vocabulary}, but the table's sets of tokens are for {room}");
    check.require_by(Rule::RowTable, vocabulary == room, reason);
    Some(logits.width)
}

fn wide_types(check: &mut Check, scored: usize) -> Option<WideTypes> {
    let sampler = check.backend.wide_sampler;
    check.supports(sampler.is_some(), "sampler of several blocks");
    Some(WideTypes::new(sampler?, check.kernel.rows.max(1), scored))
}

impl KernelKind for Survey {
    fn name(&self) -> &'static str {
        "survey"
    }

    fn verify(&self, check: &mut Check) -> Option<()> {
        let scored = verify_scores(check, self.logits, self.ids, self.vocabulary)?;
        let types = wide_types(check, scored)?;
        check.expect("tops", self.tops, Access::Write, types.tops);
        Some(())
    }

    fn traits(&self, _: &Kernel) -> Traits {
        Traits::default()
    }
}

impl KernelKind for Sample {
    fn name(&self) -> &'static str {
        "sample"
    }

    fn verify(&self, check: &mut Check) -> Option<()> {
        let scored = verify_scores(check, self.logits, self.ids, self.vocabulary)?;
        check.expect("tokens", self.tokens, Access::Write, Self::TOKEN);
        let reason = format_args!("every row is sampled, but only those that want logits have a place for a token");
        check.require_by(Rule::RowTable, check.kernel.domain == Domain::Wanted, reason);

        let Some(wide) = self.wide else {
            check.supports(check.backend.wide_sampler.is_none(), "sampler that goes without a survey");
            return Some(());
        };
        let types = wide_types(check, scored)?;
        check.expect("tops", wide.tops, Access::Read, types.tops);
        check.expect("candidates", wide.candidates, Access::Scratch, types.candidates);
        check.expect("counters", wide.counters, Access::Scratch, types.counters);
        Some(())
    }

    fn traits(&self, _: &Kernel) -> Traits {
        Traits::default()
    }
}
