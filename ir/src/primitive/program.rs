//! Row programs: straight-line code over one row's arrays. One is a kernel by itself, or is fused into a matmul.

use serde::Serialize;

use super::check::{Check, KernelKind, Traits};
use super::history::RingOperand;
use super::kernel::{Access, Kernel, Operand};
use super::{RowOp, cache_write, carry, lookup, ngram};
use crate::types::{CacheShape, Constant, Encoding, Matrix, RowType};

/// Values that are computed in order, and then stores of some of them. A value is named by its place in `values`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct RowProgram {
    pub values: Vec<Instruction>,
    pub stores: Vec<Store>,
}

/// What gives one value of a row program.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Instruction {
    pub source: Source,
    /// Earlier values.
    pub operands: Vec<usize>,
    pub len: usize,
}

/// Where a value comes from.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Source {
    /// The row of a buffer of f32.
    Load(Operand<RowType>),
    /// One run of that row, from where the launch says.
    LoadPart(Operand<RowType>),
    Constant(Operand<Constant>),
    Token,
    Position,
    /// The row's fetched floats, from this one on.
    Fetched(usize),
    /// What a history has at the position before.
    Carried(RingOperand),
    /// Rows of a table, at the ids in the one operand.
    Lookup(Operand<Matrix>),
    /// In an epilogue, the product with this part.
    Product(usize),
    /// In a sequel, the row of f32 that its own launch has stored.
    Reload(Operand<RowType>),
    Op(RowOp),
}

/// Where a value goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Store {
    /// Encodes a value as the operand's type says.
    Value { value: usize, to: Operand<RowType> },
    /// Puts keys and values in the row's slot.
    Cache { keys: usize, values: Option<usize>, to: Operand<CacheShape> },
    /// Puts a value in a history, at the row's position.
    Carry { value: usize, to: RingOperand },
}

impl Store {
    /// The values that it stores.
    pub fn values(self) -> Vec<usize> {
        match self {
            Store::Value { value, .. } | Store::Carry { value, .. } => vec![value],
            Store::Cache { keys, values, .. } => [keys].into_iter().chain(values).collect(),
        }
    }
}

/// What a matmul has ready for a row program in it. Any other program has neither.
#[derive(Clone, Copy, Default)]
pub(super) struct Given<'a> {
    /// For an epilogue, the length of each product.
    pub products: &'a [usize],
    /// For a sequel, what the launch has stored before it.
    pub stored: &'a [Operand<RowType>],
}

impl RowProgram {
    /// The operands in which it stores rows.
    pub(super) fn stored_rows(&self) -> impl Iterator<Item = Operand<RowType>> {
        self.stores.iter().filter_map(|store| if let &Store::Value { to, .. } = store { Some(to) } else { None })
    }

    pub(super) fn verify_with(&self, check: &mut Check, given: Given) -> Option<()> {
        for (at, value) in self.values.iter().enumerate() {
            let is_in_order = value.operands.iter().all(|&operand| operand < at);
            check.require(is_in_order, format_args!("value {at} has an operand that does not come before it"));
            if is_in_order {
                let operands = Vec::from_iter(value.operands.iter().map(|&operand| self.values[operand].len));
                value.verify(check, at, &operands, given);
            }
        }
        for &store in &self.stores {
            let is_computed = store.values().into_iter().all(|value| value < self.values.len());
            check.require(is_computed, format_args!("a value is stored that it does not compute"));
            if is_computed {
                self.verify_store(check, store, given.products);
            }
        }
        Some(())
    }

    fn verify_store(&self, check: &mut Check, store: Store, products: &[usize]) -> Option<()> {
        let len = |value: usize| self.values[value].len;
        let is_plain = matches!(store, Store::Value { .. });
        check.require(is_plain || products.is_empty(), format_args!("an epilogue writes a cache or a state"));
        match store {
            Store::Value { value, to } => {
                let ty = check.operand("result", to, Access::Write)?;
                let is_encodable = match ty.encoding {
                    Encoding::F32 | Encoding::Bf16x2 | Encoding::Bf16 => true,
                    Encoding::Int8 => check.backend.matmuls.int8_inputs,
                    Encoding::F16 | Encoding::U32 => false,
                };
                check.supports(is_encodable, "way to store a value in that encoding");
                let len = len(value);
                check.require(len == ty.elements(), format_args!("{len} elements are stored as {ty}"));
                let fits = products.iter().all(|&product| product == len);
                check.require(fits, format_args!("an epilogue stores {len} elements, from products of {products:?}"));
                Some(())
            }
            Store::Cache { keys, values, to } => cache_write::verify(check, to, len(keys), values.map_or(0, len)),
            Store::Carry { value, to } => carry::verify(check, to, len(value)),
        }
    }

    /// The names of its operations, as a listing shows them.
    pub(super) fn summary(&self) -> String {
        let values = self.values.iter().filter_map(|value| match &value.source {
            Source::Load(_) | Source::LoadPart(_) | Source::Constant(_) => None,
            Source::Product(_) | Source::Reload(_) => None,
            Source::Token | Source::Position | Source::Op(RowOp::Scalar(_)) => None,
            Source::Op(op) => Some(op.name()),
            Source::Lookup(_) => Some("lookup".into()),
            Source::Fetched(_) => Some("fetched".into()),
            Source::Carried(_) => Some("carried".into()),
        });
        let writes = self.stores.iter().filter_map(|store| match store {
            Store::Cache { .. } => Some("cache".into()),
            Store::Carry { .. } => Some("carry".into()),
            Store::Value { .. } => None,
        });
        let words = Vec::from_iter(values.chain(writes));
        if words.is_empty() { "copy".into() } else { words.join(" ") }
    }
}

impl Instruction {
    /// `at` is its place in the program, and `operands` has the length of each of its operands.
    fn verify(&self, check: &mut Check, at: usize, operands: &[usize], given: Given) -> Option<()> {
        let Given { products, stored } = given;
        let len = self.len;
        let takes_operands = matches!(self.source, Source::Lookup(_) | Source::Op(_));
        check
            .require(takes_operands || operands.is_empty(), format_args!("value {at} takes no operands, but has some"));
        match self.source {
            Source::Load(rows) => check.expect("input", rows, Access::Read, RowType::f32(len)),
            Source::LoadPart(rows) => {
                let ty = check.operand("input", rows, Access::ReadPart)?;
                check.require(ty.is_exact(), format_args!("a part is read of {ty}, which is not one vector of f32"));
            }
            Source::Constant(constant) => check.expect("constant", constant, Access::Read, Constant(len)),
            Source::Token | Source::Position => {
                check.require(len == 1, format_args!("value {at} is one number of the row table, but has {len}"));
            }
            Source::Fetched(first) => ngram::verify(check, first, len),
            Source::Carried(from) => carry::verify(check, from, len)?,
            Source::Lookup(table) => match *operands {
                [ids] => lookup::verify(check, table, ids, len)?,
                _ => check.require(false, format_args!("the look-up in value {at} needs one operand")),
            },
            Source::Product(part) => {
                let exists = products.get(part) == Some(&len);
                check.require(exists, format_args!("part {part} has no product of {len} elements"));
            }
            Source::Reload(rows) => {
                check.require(stored.contains(&rows), format_args!("value {at} reloads what has not been stored"));
                check.expect("input", rows, Access::Write, RowType::f32(len));
            }
            Source::Op(ref op) => {
                let fits = op.accepts(operands, len);
                check.require(fits, format_args!("value {at}, {op:?}, cannot make {len} elements of {operands:?}"));
                let is_local = op.is_elementwise() || matches!(op, RowOp::View(_));
                check.require(is_local || products.is_empty(), format_args!("an epilogue has {op:?}"));
            }
        }
        Some(())
    }
}

impl KernelKind for RowProgram {
    fn name(&self) -> &'static str {
        "rows"
    }

    fn verify(&self, check: &mut Check) -> Option<()> {
        self.verify_with(check, Given::default())
    }

    fn traits(&self, _: &Kernel) -> Traits {
        Traits::default()
    }

    fn details(&self) -> Vec<String> {
        vec![self.summary()]
    }

    fn programs(&self) -> Vec<&RowProgram> {
        vec![self]
    }
}
