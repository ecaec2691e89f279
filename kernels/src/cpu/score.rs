//! An attention's formula, on a page of one query's scores at a time.
//!
//! Each term is one loop over the page, or a single number if it is the same for every key.

use hipc_ir::op::index;
use hipc_ir::primitive::RowOp;
use hipc_ir::primitive::score::{Formula, Table, Term, Variable};

use super::rows::apply;

/// What a formula sees of one query.
pub(super) struct Query<'a> {
    pub scale: f32,
    pub head: usize,
    pub position: u32,
    pub constants: &'a [f32],
    pub row: &'a [f32],
}

/// The values of a formula's terms. A thread keeps it, so that it allocates nothing.
#[derive(Default)]
pub(super) struct Terms {
    /// A page for each term.
    values: Vec<f32>,
    /// How much of its page each term has filled.
    lengths: Vec<usize>,
}

impl Terms {
    /// Replaces a query's products with the keys at `positions` by their scores.
    #[inline(always)]
    pub fn evaluate(&mut self, formula: &Formula, query: &Query, positions: &[f32], products: &mut [f32]) {
        let page = products.len();
        self.values.resize(formula.0.len() * page, 0.0);
        self.lengths.clear();
        for (at, &term) in formula.0.iter().enumerate() {
            let (earlier, own) = self.values.split_at_mut(at * page);
            let value = |term: usize| &earlier[term * page..][..self.lengths[term]];
            let length = match term {
                Term::Variable(Variable::Score) => {
                    own.iter_mut().zip(&*products).for_each(|(score, product)| *score = query.scale * product);
                    page
                }
                Term::Variable(Variable::KeyPosition) => copy(positions, own),
                Term::Variable(Variable::Head) => copy(&[query.head as f32], own),
                Term::Variable(Variable::QueryPosition) => copy(&[query.position as f32], own),
                Term::Number(number) => copy(&[number.get()], own),
                Term::Unary(op, operand) => compute(&RowOp::Unary(op), [value(operand), &[], &[]], own),
                Term::Binary(op, left, right) => compute(&RowOp::Binary(op), [value(left), value(right), &[]], own),
                Term::Select { condition, yes, no } => select([condition, yes, no].map(value), own),
                Term::Load { table, index: ids } => {
                    let table = if table == Table::Row { query.row } else { query.constants };
                    own.iter_mut().zip(value(ids)).for_each(|(out, &id)| *out = table[index(id, table.len())]);
                    value(ids).len()
                }
            };
            self.lengths.push(length);
        }
        let last = formula.0.len() - 1;
        match self.values[last * page..][..self.lengths[last]] {
            [same] => products.fill(same),
            ref each => products.copy_from_slice(each),
        }
    }
}

/// Each of these three fills the start of `out`, and gives how much of it.
#[inline(always)]
fn copy(values: &[f32], out: &mut [f32]) -> usize {
    out[..values.len()].copy_from_slice(values);
    values.len()
}

#[inline(always)]
fn compute(op: &RowOp, operands: [&[f32]; 3], out: &mut [f32]) -> usize {
    let length = operands[0].len().max(operands[1].len());
    apply(op, operands, &mut out[..length]);
    length
}

#[inline(always)]
fn select([condition, yes, no]: [&[f32]; 3], out: &mut [f32]) -> usize {
    let length = condition.len().max(yes.len()).max(no.len());
    let element = |values: &[f32], at: usize| values[at.min(values.len() - 1)];
    for (at, out) in out[..length].iter_mut().enumerate() {
        *out = if element(condition, at) != 0.0 { element(yes, at) } else { element(no, at) };
    }
    length
}
