//! The `score` of an `Attend`: a formula that takes the place of each score, inside the kernel.
//!
//! The expander evaluates the expression like any other, with a node for each [`Variable`]. Those nodes never run. What
//! depends on them becomes [`Term`]s, and what does not is computed before the attention, which then loads it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use serde::Serialize;

use super::expansion::{At, Expansion};
use super::{Op, RowOp};
use crate::id::NodeId;
use crate::limits;
use crate::op::{Binary, Real, Unary};
use crate::value::{Array, Outcome};

/// A number that differs from one score to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Variable {
    /// The product of the query and the key, times the attention's scale.
    Score,
    /// The query's.
    Head,
    QueryPosition,
    /// The key's entry in its cache.
    KeyPosition,
}

impl Variable {
    pub const ALL: [Self; 4] = [Self::Score, Self::Head, Self::QueryPosition, Self::KeyPosition];

    /// As a program spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Score => "score",
            Self::Head => "head",
            Self::QueryPosition => "query_position",
            Self::KeyPosition => "key_position",
        }
    }
}

/// One step of a [`Formula`]. Its operands are the places of earlier terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Term {
    Variable(Variable),
    Number(Real),
    Unary(Unary, usize),
    Binary(Binary, usize, usize),
    Select {
        condition: usize,
        yes: usize,
        no: usize,
    },
    /// The element of a table at an index, which is clamped into the table.
    Load {
        table: Table,
        index: usize,
    },
}

impl Term {
    pub fn operands(self) -> Vec<usize> {
        match self {
            Self::Variable(_) | Self::Number(_) => Vec::new(),
            Self::Unary(_, operand) | Self::Load { index: operand, .. } => vec![operand],
            Self::Binary(_, left, right) => vec![left, right],
            Self::Select { condition, yes, no } => vec![condition, yes, no],
        }
    }
}

/// Where a formula finds the arrays that it reads. Those of one table lie end to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Table {
    /// What depends on weights alone.
    Constants,
    /// What belongs to the query's row.
    Row,
}

/// Straight-line code on single numbers, whose last term is the new score.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Formula(pub Arc<[Term]>);

impl Formula {
    pub fn loads(&self, from: Table) -> bool {
        self.0.iter().any(|term| matches!(term, Term::Load { table, .. } if *table == from))
    }

    /// The same formula for a kernel whose heads have their true numbers in the table of constants, from `start` on. Gives
    /// nothing if it does not ask for a head. It gains three terms.
    pub(crate) fn with_heads_at(&self, start: usize) -> Option<Self> {
        let head = Term::Variable(Variable::Head);
        if !self.0.contains(&head) {
            return None;
        }
        let mut terms = vec![head, Term::Number(Real::new(start as f32)), Term::Binary(Binary::Add, 0, 1)];
        let added = terms.len();
        terms.extend(self.0.iter().map(|&term| match term {
            Term::Variable(Variable::Head) => Term::Load { table: Table::Constants, index: added - 1 },
            Term::Variable(_) | Term::Number(_) => term,
            Term::Unary(op, operand) => Term::Unary(op, operand + added),
            Term::Binary(op, left, right) => Term::Binary(op, left + added, right + added),
            Term::Select { condition, yes, no } => {
                Term::Select { condition: condition + added, yes: yes + added, no: no + added }
            }
            Term::Load { table, index } => Term::Load { table, index: index + added },
        }));
        Some(Self(terms.into()))
    }

    /// Whether it has a result, and each term uses only earlier ones.
    pub(super) fn is_in_order(&self) -> bool {
        let uses_earlier = |(at, term): (usize, &Term)| term.operands().iter().all(|&operand| operand < at);
        (1..=limits::SCORE_TERMS).contains(&self.0.len()) && self.0.iter().enumerate().all(uses_earlier)
    }
}

/// What the evaluation of a formula's expression has left in the graph.
#[derive(Clone, Copy)]
pub(crate) struct Trace {
    /// The first node of its variables, on which no earlier node depends.
    pub first: NodeId,
    pub result: NodeId,
}

/// A formula, with the nodes of the tables that it loads from.
pub(super) struct Compiled {
    pub formula: Formula,
    pub constants: Option<NodeId>,
    pub row: Option<NodeId>,
}

/// What stands for a node in a formula.
#[derive(Clone, Copy)]
enum Held {
    /// The place of a term.
    Number(usize),
    /// Consecutive elements of a table, from the index that the term at `start` gives.
    Elements { table: Table, start: usize },
}

/// A formula that is being written.
struct Compiler<'c> {
    call: &'c mut dyn Expansion,
    terms: Vec<Term>,
    held: HashMap<NodeId, Held>,
    constants: Option<Array>,
    row: Option<Array>,
}

/// Gives nothing if there is no `score`, or if it leaves each score as it is.
pub(super) fn compile(call: &mut dyn Expansion) -> Outcome<Option<Compiled>> {
    let Some(trace) = call.trace("score")? else { return Ok(None) };
    if *call.op(trace.result) == Op::Variable(Variable::Score) {
        return Ok(None);
    }
    let varying = varying_nodes(call, trace);
    let mut compiler = Compiler { call, terms: Vec::new(), held: HashMap::new(), constants: None, row: None };
    for node in varying {
        let held = compiler.translate(node)?;
        compiler.held.insert(node, held);
    }
    let result = compiler.number(trace.result)?;
    let Compiler { call, mut terms, constants, row, .. } = compiler;
    terms.truncate(result + 1);
    if terms.len() > limits::SCORE_TERMS {
        return Err(call.refuse(At::Argument("score"), format!("this has more than {} terms", limits::SCORE_TERMS)));
    }
    let constants = constants.map(|table| call.node(&table));
    let row = row.map(|table| call.node(&table));
    Ok(Some(Compiled { formula: Formula(terms.into()), constants, row }))
}

/// The nodes that lead from a variable to the result, inputs first.
fn varying_nodes(call: &dyn Expansion, trace: Trace) -> BTreeSet<NodeId> {
    let traced = (trace.first.0..=trace.result.0).map(NodeId);
    let mut needed = BTreeSet::from([trace.result]);
    for node in traced.clone().rev() {
        if needed.contains(&node) {
            needed.extend(call.inputs(node));
        }
    }
    let mut varying = BTreeSet::new();
    for node in traced.filter(|node| needed.contains(node)) {
        if matches!(call.op(node), Op::Variable(_)) || call.inputs(node).iter().any(|input| varying.contains(input)) {
            varying.insert(node);
        }
    }
    varying
}

impl Compiler<'_> {
    fn push(&mut self, term: Term) -> usize {
        self.terms.push(term);
        self.terms.len() - 1
    }

    /// A term that applies `op` to another and a whole number.
    fn with_number(&mut self, op: Binary, term: usize, number: usize) -> usize {
        let number = self.push(Term::Number(Real::new(number as f32)));
        self.push(Term::Binary(op, term, number))
    }

    /// A node that depends on a variable. Its inputs that do so too have been translated.
    fn translate(&mut self, node: NodeId) -> Outcome<Held> {
        let inputs = self.call.inputs(node).to_vec();
        let is_number = self.call.len(node) == 1;
        let term = match (self.call.op(node).clone(), &inputs[..]) {
            (Op::Variable(variable), _) => Term::Variable(variable),
            (Op::Row(RowOp::Unary(op)), &[operand]) if is_number => Term::Unary(op, self.number(operand)?),
            (Op::Row(RowOp::Binary(op)), &[a, b]) if is_number => Term::Binary(op, self.number(a)?, self.number(b)?),
            (Op::Row(RowOp::Select), &[condition, yes, no]) if is_number => {
                Term::Select { condition: self.number(condition)?, yes: self.number(yes)?, no: self.number(no)? }
            }
            (Op::Row(RowOp::Gather { count, inner, .. }), &[array, id]) if self.call.len(id) == 1 => {
                let offset = self.offset(id, count, inner)?;
                return self.advance(array, offset);
            }
            (Op::Row(RowOp::View(view)), &[array]) if view.is_contiguous() => {
                let offset = self.push(Term::Number(Real::new(view.offset as f32)));
                return self.advance(array, offset);
            }
            _ => return self.refuse(),
        };
        Ok(Held::Number(self.push(term)))
    }

    fn refuse<T>(&mut self) -> Outcome<T> {
        let rule = "a score's variables can go only through arithmetic on single numbers, and indices of other arrays";
        Err(self.call.refuse(At::Argument("score"), rule.into()))
    }

    /// Where an item starts among `count` that have `inner` elements each. Its `id` is clamped, as a gather's is.
    fn offset(&mut self, id: NodeId, count: usize, inner: usize) -> Outcome<usize> {
        let id = self.number(id)?;
        let whole = self.push(Term::Unary(Unary::Floor, id));
        let not_negative = self.with_number(Binary::Max, whole, 0);
        let clamped = self.with_number(Binary::Min, not_negative, count - 1);
        Ok(if inner == 1 { clamped } else { self.with_number(Binary::Mul, clamped, inner) })
    }

    /// An array's elements from an offset on.
    fn advance(&mut self, array: NodeId, offset: usize) -> Outcome<Held> {
        let Held::Elements { table, start } = self.hold(array)? else { return self.refuse() };
        Ok(Held::Elements { table, start: self.push(Term::Binary(Binary::Add, start, offset)) })
    }

    /// The term of a node that has one element.
    fn number(&mut self, node: NodeId) -> Outcome<usize> {
        if let Op::Row(RowOp::Scalar(number)) = *self.call.op(node) {
            return Ok(self.push(Term::Number(number)));
        }
        Ok(match self.hold(node)? {
            Held::Number(term) => term,
            Held::Elements { table, start } => self.push(Term::Load { table, index: start }),
        })
    }

    /// A node that depends on no variable joins a table when it is first needed.
    fn hold(&mut self, node: NodeId) -> Outcome<Held> {
        if let Some(&held) = self.held.get(&node) {
            return Ok(held);
        }
        let (table, joined) = if self.call.is_constant(node) {
            (Table::Constants, &mut self.constants)
        } else {
            (Table::Row, &mut self.row)
        };
        let own = Array::of_node(node, vec![self.call.len(node)], 1);
        let left = joined.as_ref().map_or(0, Array::len);
        let right = own.len();
        *joined = Some(match joined.take() {
            Some(before) => self.call.row(RowOp::Concat { left, right }, &[&before, &own], vec![left + right])?,
            None => own,
        });
        let held = Held::Elements { table, start: self.push(Term::Number(Real::new(left as f32))) };
        self.held.insert(node, held);
        Ok(held)
    }
}
