//! The primitives: the calls that are written in Rust. Each has one module here, with its signature, its shapes, its
//! state, its kernel's operands and the verifier's rule for that kernel.
//!
//! A primitive's module reaches the rest of the compiler only through four small interfaces:
//!
//! | Stage | Interface | In |
//! |---|---|---|
//! | Parse | `Primitive` | `signature.rs` |
//! | Expand | `Expansion` | `expansion.rs` |
//! | Lower | `OwnKernel`, `Emit` | `lowering.rs` |
//! | Verify and print | `KernelKind`, `Check` | `check.rs` |
//!
//! This file lists the primitives. Its matches have no wildcard, so the compiler says what a new one lacks.

pub mod attend;
pub mod cache_write;
pub mod carry;
pub(crate) mod check;
pub mod choose_keys;
pub mod collective;
pub(crate) mod control;
pub mod conv;
pub(crate) mod expansion;
pub mod history;
mod input;
pub(crate) mod kernel;
pub mod linear;
pub mod logits;
mod lookup;
pub(crate) mod lowering;
mod map;
pub mod merge;
pub mod ngram;
pub mod norm;
pub mod pool;
pub mod program;
pub mod recurrence;
pub mod rope;
mod row_op;
pub mod score;
mod sight;
pub(crate) mod signature;
pub mod top_k;
pub mod transfer;
mod vector;

use std::sync::Arc;

use check::KernelKind;
use history::Ring;
use lowering::{Kept, RowWise, Runs};
pub use row_op::RowOp;
use serde::Serialize;
use signature::Primitive;

use crate::contract::Tensor;
use crate::encoder::GivenFloats;
use crate::id::{CacheId, TensorId};
use crate::op::Real;

/// Every primitive, in the order of the manual's reference.
pub(crate) const ALL: &[&Primitive] = &[
    &map::PRIMITIVE,
    &lookup::PRIMITIVE,
    &linear::PRIMITIVE,
    &norm::PRIMITIVE,
    &rope::PRIMITIVE,
    &cache_write::PRIMITIVE,
    &attend::PRIMITIVE,
    &choose_keys::PRIMITIVE,
    &conv::PRIMITIVE,
    &recurrence::PRIMITIVE,
    &recurrence::DELTA_RULE,
    &ngram::PRIMITIVE,
    &top_k::PRIMITIVE,
    &control::EXPERTS,
    &logits::PRIMITIVE,
    &input::PRIMITIVE,
    &pool::PRIMITIVE,
    &vector::PRIMITIVE,
    &control::IF,
    &control::LAYERS,
    &control::REPEAT,
    &control::PART,
    &control::UNUSED,
    &control::TAP,
    &control::BORROW,
    &carry::CARRY,
    &carry::CARRIED,
];

pub(crate) fn named(name: &str) -> Option<&'static Primitive> {
    ALL.iter().copied().find(|primitive| primitive.name == name)
}

/// What a node of the graph computes. Where it has several inputs, its primitive's `Inputs` names them.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Op {
    Token,
    /// The position that rotations use.
    Position,
    Literal(Arc<[Real]>),
    /// A small tensor, whole.
    Tensor(TensorId),
    Row(RowOp),
    /// The table's rows at the ids in the input.
    Lookup(TensorId),
    /// The input times the matrix, or times each chosen expert's.
    Linear(TensorId),
    /// Stores keys and values at the row's position. It has no elements.
    CacheWrite(CacheId),
    Attend(attend::Node),
    /// What the formula of an attention's score is written in. It never runs.
    Variable(score::Variable),
    ChooseKeys(choose_keys::Node),
    Conv(conv::Node),
    Recurrence(recurrence::Node),
    /// What the host has looked up for this one of the graph's n-gram tables.
    Ngram(usize),
    /// Keeps a row for the next position. It has no elements, and runs only on rows that want logits.
    Carry(Ring),
    /// What an earlier forward has kept at the position before.
    Carried(Ring),
    /// What the host has given the row.
    Given(GivenFloats),
    Pool(pool::Node),
    Collective(collective::Node),
}

impl Op {
    pub(crate) fn runs(&self) -> Runs<'_> {
        match self {
            Op::Literal(_) | Op::Tensor(_) | Op::Variable(_) => Runs::AtLoad,
            Op::Token => Runs::WhereUsed(RowWise::Token),
            Op::Position => Runs::WhereUsed(RowWise::Position),
            Op::Ngram(nth) => Runs::WhereUsed(RowWise::Fetched(*nth)),
            Op::Given(floats) => Runs::WhereUsed(RowWise::Given(floats.at)),
            Op::Row(view @ RowOp::View(_)) => Runs::WhereUsed(RowWise::Op(view)),
            Op::Row(op) => Runs::InRowKernel(RowWise::Op(op)),
            Op::Lookup(table) => Runs::InRowKernel(RowWise::Lookup(*table)),
            Op::CacheWrite(cache) => Runs::InRowKernel(RowWise::Cache(*cache)),
            Op::Carry(ring) => Runs::InRowKernel(RowWise::Carry(*ring)),
            Op::Carried(ring) => Runs::InRowKernel(RowWise::Carried(*ring)),
            Op::Linear(tensor) => Runs::InMatmul(*tensor),
            Op::Attend(node) => Runs::Alone(node),
            Op::ChooseKeys(node) => Runs::Alone(node),
            Op::Conv(node) => Runs::Alone(node),
            Op::Recurrence(node) => Runs::Alone(node),
            Op::Pool(node) => Runs::Alone(node),
            Op::Collective(node) => Runs::Alone(node),
        }
    }

    pub(crate) fn kept(&self) -> Kept {
        match self {
            Op::Token | Op::Position | Op::Literal(_) | Op::Tensor(_) | Op::Row(_) => Kept::Nothing,
            Op::Lookup(_) | Op::Linear(_) | Op::Ngram(_) | Op::Variable(_) | Op::Given(_) | Op::Pool(_) => {
                Kept::Nothing
            }
            Op::Collective(_) => Kept::Nothing,
            Op::CacheWrite(cache) => Kept::WritesCache(*cache),
            Op::Attend(node) => Kept::ReadsCache(node.cache),
            Op::ChooseKeys(node) => Kept::ReadsCache(node.cache),
            Op::Conv(_) | Op::Recurrence(_) | Op::Carry(_) => Kept::WritesState,
            Op::Carried(_) => Kept::ReadsState,
        }
    }

    /// As the graph's text shows it. `@` marks a tensor.
    pub(crate) fn describe(&self, tensors: &[Tensor], ngrams: &[ngram::Ngram]) -> String {
        let name = |tensor: &TensorId| &tensors[tensor.0].name;
        match self {
            Op::Token => "token".into(),
            Op::Position => "position".into(),
            Op::Literal(items) => describe_literal(items),
            Op::Tensor(tensor) => format!("@{}", name(tensor)),
            Op::Row(op) => op.describe(),
            Op::Lookup(table) => format!("lookup @{}", name(table)),
            Op::Linear(matrix) => format!("linear @{}", name(matrix)),
            Op::CacheWrite(cache) => format!("write cache{}", cache.0),
            Op::Attend(node) => node.to_string(),
            Op::Variable(variable) => variable.name().into(),
            Op::ChooseKeys(node) => node.to_string(),
            Op::Conv(node) => node.to_string(),
            Op::Recurrence(node) => node.to_string(),
            Op::Ngram(nth) => format!("ngram @{}", name(&ngrams[*nth].table)),
            Op::Carry(ring) => format!("carry state{}", ring.state.0),
            Op::Carried(ring) => format!("carried state{}", ring.state.0),
            Op::Given(floats) => format!("given {:?}", floats.what).to_lowercase(),
            Op::Pool(node) => node.to_string(),
            Op::Collective(node) => node.kind.name().into(),
        }
    }

    /// Whether it is a matmul, or has a kernel of its own.
    pub fn is_heavy(&self) -> bool {
        matches!(self.runs(), Runs::InMatmul(_) | Runs::Alone(_))
    }

    /// Whether a tape rounds its first input.
    pub fn rounds_input(&self) -> bool {
        match self.runs() {
            Runs::AtLoad | Runs::WhereUsed(_) | Runs::InRowKernel(_) => false,
            Runs::InMatmul(_) => true,
            Runs::Alone(node) => node.rounds_input(),
        }
    }

    /// Whether it gives indices that it has chosen, as a router does.
    pub(crate) fn chooses_indices(&self) -> bool {
        matches!(self, Op::Row(op) if op.chooses_indices())
    }

    /// Whether later rows depend on its having run.
    pub fn writes_state(&self) -> bool {
        matches!(self.kept(), Kept::WritesCache(_) | Kept::WritesState)
    }
}

/// A short literal whole, and a long one by its ends.
fn describe_literal(items: &[Real]) -> String {
    let list = |items: &[Real]| Vec::from_iter(items.iter().map(|item| item.get().to_string())).join(", ");
    match items.len() {
        ..=4 => format!("literal [{}]", list(items)),
        len => format!("literal [{}, ..., {}]", list(&items[..2]), list(&items[len - 1..])),
    }
}

/// What a kernel of a tape does.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Work {
    Rows(program::RowProgram),
    Matmul(linear::Matmul),
    Gemm(linear::Gemm),
    Expand(linear::Expand),
    Group(linear::Group),
    Attend(attend::Attend),
    Merge(merge::Merge),
    ChooseKeys(choose_keys::ChooseKeys),
    Conv(conv::Conv),
    #[serde(rename = "DeltaRule")] // as saved tapes have it
    Recurrence(recurrence::Recurrence),
    Pool(pool::Pool),
    Survey(logits::Survey),
    Sample(logits::Sample),
    Transfer(transfer::Transfer),
    Collective(collective::Collective),
}

impl Work {
    pub(crate) fn kind(&self) -> &dyn KernelKind {
        match self {
            Work::Rows(work) => work,
            Work::Matmul(work) => work,
            Work::Gemm(work) => work,
            Work::Expand(work) => work,
            Work::Group(work) => work,
            Work::Attend(work) => work,
            Work::Merge(work) => work,
            Work::ChooseKeys(work) => work,
            Work::Conv(work) => work,
            Work::Recurrence(work) => work,
            Work::Pool(work) => work,
            Work::Survey(work) => work,
            Work::Sample(work) => work,
            Work::Transfer(work) => work,
            Work::Collective(work) => work,
        }
    }
}
