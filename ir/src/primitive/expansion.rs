//! What a primitive may ask of the expander, while one call of it becomes nodes.
//!
//! Each method that can fail records its own diagnostic. To report every faulty argument in one run, read them all before
//! the first `?`.

use std::ops::RangeInclusive;

use super::carry::Carried;
use super::logits::Scores;
use super::ngram::Ngram;
use super::score::Trace;
use super::{Op, RowOp};
use crate::contract::{Blocks, Tensor};
use crate::encoder::{Encodes, Given, Sight};
use crate::id::{CacheId, NodeId, StateId, TensorId};
use crate::op::{Binary, Unary, View};
use crate::types::{Cache, State};
use crate::value::{Array, Outcome, Reported, Value};

/// What each of the usual conversions expects, in the words of its fault.
pub(crate) const ARRAY: &str = "a number or an array";
pub(crate) const SIZE: &str = "a whole number above 0";
pub(crate) const SHAPE: &str = "a list of whole numbers above 0";

/// Where in a call a fault is shown.
#[derive(Clone, Copy)]
pub(crate) enum At {
    Call,
    /// This argument, if the call itself gives it.
    Argument(&'static str),
}

/// The part of a program that is being expanded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Section {
    /// The `steps` of a program that has no `drafter` or `encodes` field.
    Model,
    /// Those of a program that has `encodes`.
    Encoder,
    /// A drafter's `follow`, which runs with the target on the target's rows.
    Follow,
    /// A drafter's `steps`.
    Draft,
}

/// The experts that a row has chosen, inside `Experts`.
#[derive(Clone, Copy)]
pub(crate) struct Choice {
    pub ids: NodeId,
    /// How many the row has chosen.
    pub chosen: usize,
    /// How many there are.
    pub count: usize,
}

/// A cache, with the node that its readers must follow.
#[derive(Clone, Copy)]
pub(crate) struct Written {
    pub cache: CacheId,
    pub write: NodeId,
}

/// One call of a primitive, and the graph that it adds to.
pub(crate) trait Expansion {
    /// The value of `in`, or else of `x`.
    fn input(&mut self) -> Outcome<Array>;
    /// The value of an argument, from the call or from `defaults`. It fails, naming what is `expected`, unless the value is
    /// one that it `accepts`.
    fn argument(&mut self, param: &str, expected: &str, accepts: &dyn Fn(&Value) -> bool) -> Outcome<Option<Value>>;
    /// Evaluates an argument with the variables of a score bound, if it is given.
    fn trace(&mut self, param: &str) -> Outcome<Option<Trace>>;
    /// Whether the call itself gives this argument, and not `defaults`.
    fn gives(&self, param: &str) -> bool;
    /// Binds a second result to the name that this argument gives.
    fn bind(&mut self, param: &str, value: Array);
    fn refuse(&mut self, at: At, message: String) -> Reported;
    fn section(&self) -> Section;
    /// Present inside `Experts`.
    fn choice(&self) -> Option<Choice>;
    /// In an encoder, its input. It fails in silence if the program's `encodes` has.
    fn encodes(&self) -> Outcome<Encodes>;
    /// Present in a decoder that sees.
    fn sight(&self) -> Option<Sight>;

    /// The node that holds an array.
    fn node(&mut self, array: &Array) -> NodeId;
    fn op(&self, node: NodeId) -> &Op;
    fn inputs(&self, node: NodeId) -> &[NodeId];
    /// The elements of a node's result.
    fn len(&self, node: NodeId) -> usize;
    /// Whether a node depends on weights alone.
    fn is_constant(&self, node: NodeId) -> bool;
    /// Whether a node follows from a `Pool`.
    fn is_pooled(&self, node: NodeId) -> bool;
    /// Floats that the host is to give each row.
    fn given_floats(&mut self, what: Given, shape: Vec<usize>) -> Outcome<Array>;
    /// Whether some call has asked for those.
    fn takes(&self, what: Given) -> bool;
    /// Adds a node whose result is `copies` of `shape`.
    fn add(&mut self, op: Op, inputs: Vec<NodeId>, shape: Vec<usize>, copies: usize) -> Outcome<Array>;
    /// Adds a node that has no elements.
    fn add_write(&mut self, op: Op, inputs: Vec<NodeId>) -> NodeId;
    fn unary(&mut self, op: Unary, a: Array) -> Outcome<Array>;
    /// The operands broadcast.
    fn binary(&mut self, op: Binary, a: Array, b: Array) -> Outcome<Array>;
    /// Folds the last axis, which stays with length 1.
    fn reduce(&mut self, fold: Binary, array: &Array) -> Outcome<Array>;
    fn view(&mut self, array: &Array, view: View, shape: Vec<usize>) -> Outcome<Array>;
    /// The elements of a shape, if that is within the limits.
    fn measure(&mut self, at: At, shape: &[usize]) -> Outcome<usize>;
    /// Refuses ids that can be known to reach past `count`.
    fn check_ids(&mut self, ids: &Array, count: usize) -> Outcome<()>;

    /// Adds a tensor to the contract. Inside `Experts` it gains a first axis. `at` is where its shape was written.
    fn tensor(&mut self, at: At, name: &str, shape: &[usize]) -> Outcome<TensorId>;
    /// The same for the matrix of a grouped `Linear`, `[groups, out, in]`, or for its bias, `[groups, out]`.
    fn blocks(&mut self, at: At, name: &str, shape: &[usize], blocks: Blocks) -> Outcome<TensorId>;
    /// The same for a tensor that is read whole, such as a bias. It gives the values.
    fn small_tensor(&mut self, at: At, name: &str, shape: Vec<usize>) -> Outcome<Array>;
    fn tensors(&mut self) -> &mut Vec<Tensor>;
    fn ngrams(&mut self) -> &mut Vec<Ngram>;

    fn new_state(&mut self, state: State) -> StateId;
    /// A new cache or, in a drafter's `steps`, the next of those that `follow` keeps up to date.
    fn new_cache(&mut self, cache: Cache) -> Outcome<CacheId>;
    /// Says what the name of a cache means from here on.
    fn name_cache(&mut self, name: String, written: Outcome<Written>);
    /// The newest write under a name, for a reader that sees `window` keys.
    fn read_cache(&mut self, name: &str, window: Option<usize>) -> Outcome<Written>;
    fn cache(&self, id: CacheId) -> Cache;
    /// What a drafter carries from one position to the next, once its first `Carry` has said.
    fn carried(&mut self) -> &mut Option<Carried>;
    /// What the program samples from, once it has reached `Logits`.
    fn scores(&mut self) -> &mut Option<Scores>;
}

impl dyn Expansion + '_ {
    /// A required argument.
    pub fn needed<T>(&mut self, param: &str, expected: &str, convert: impl Fn(&Value) -> Option<T>) -> Outcome<T> {
        let value = self.argument(param, expected, &|value| convert(value).is_some())?;
        value.as_ref().and_then(convert).ok_or(Reported)
    }

    /// An optional argument. Giving `none` is leaving it out.
    pub fn given<T>(
        &mut self,
        param: &str,
        expected: &str,
        convert: impl Fn(&Value) -> Option<T>,
    ) -> Outcome<Option<T>> {
        let value = self.argument(param, expected, &|value| value.is_none() || convert(value).is_some())?;
        Ok(value.as_ref().filter(|value| !value.is_none()).and_then(convert))
    }

    pub fn text(&mut self, param: &str) -> Outcome<String> {
        self.needed(param, "text", Value::as_text)
    }

    pub fn array(&mut self, param: &str) -> Outcome<Array> {
        self.needed(param, ARRAY, Value::as_array)
    }

    /// One that is left out is false.
    pub fn flag(&mut self, param: &str) -> Outcome<bool> {
        Ok(self.given(param, "true or false", Value::as_bool)?.unwrap_or(false))
    }

    /// A whole number in a range, or `absent` if it is left out.
    pub fn number_in(&mut self, param: &str, range: RangeInclusive<usize>, absent: usize) -> Outcome<usize> {
        let within = |value: &Value| usize::try_from(value.as_int()?).ok().filter(|number| range.contains(number));
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        Ok(self.given(param, &expected, within)?.unwrap_or(absent))
    }

    /// A whole number from 1 to `most`.
    pub fn size_to(&mut self, param: &str, most: usize) -> Outcome<usize> {
        let within = |value: &Value| value.as_size().filter(|&size| size <= most);
        self.needed(param, &format!("a whole number from 1 to {most}"), within)
    }

    /// Fails at the call as a whole.
    pub fn fail<T>(&mut self, message: impl Into<String>) -> Outcome<T> {
        Err(self.refuse(At::Call, message.into()))
    }

    /// A row operation whose result has as many copies as its first operand.
    pub fn row(&mut self, op: RowOp, operands: &[&Array], shape: Vec<usize>) -> Outcome<Array> {
        let inputs = operands.iter().map(|operand| self.node(operand)).collect();
        self.add(Op::Row(op), inputs, shape, operands[0].copies)
    }
}
