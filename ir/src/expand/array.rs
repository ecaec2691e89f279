//! numpy's broadcasting and indexing, in terms of operations on flat arrays.

use super::Expander;
use crate::diagnostic::Span;
use crate::id::NodeId;
use crate::limits;
use crate::op::{Axis, Binary, Real, Unary, View};
use crate::primitive::{Op, RowOp};
use crate::syntax::expr::{Expr, Subscript};
use crate::value::{Array, Data, Outcome, Value};

fn strides(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len()).map(|from| shape[from..].iter().product()).collect()
}

/// The view that repeats `array` to fill `copies` of `shape`.
fn stretched(array: &Array, shape: &[usize], copies: usize) -> View {
    let own = [vec![1; shape.len() - array.shape.len()], array.shape.clone()].concat();
    let own = [&[array.copies], &own[..]].concat();
    let all = [&[copies], shape].concat();
    let strides = strides(&own);
    let axis = |at: usize| Axis { size: all[at], stride: if own[at] == 1 { 0 } else { strides[at] } };
    View::new(0, (0..all.len()).map(axis))
}

impl<'a> Expander<'a> {
    /// The elements in `copies` of `shape`, if that is within the limits.
    pub(super) fn measure(&mut self, span: Span, shape: &[usize], copies: usize) -> Outcome<usize> {
        let len = shape.iter().try_fold(copies, |len, &size| len.checked_mul(size));
        len.filter(|&len| len <= limits::ELEMENTS && shape.len() <= limits::RANK).ok_or_else(|| {
            let elements = limits::ELEMENTS;
            let axes = limits::RANK;
            self.fail_at(
                span,
                format!("an array of shape {shape:?} is past the limit of {elements} elements or {axes} axes"),
            )
        })
    }

    pub(super) fn node(&mut self, array: &Array) -> NodeId {
        match &array.data {
            Data::Node(id) => *id,
            Data::Known(items) => {
                self.work = self.work.saturating_add(items.len()).min(self.work.max(limits::WORK));
                let op = match items[..] {
                    [scalar] => Op::Row(RowOp::Scalar(Real::new(scalar as f32))),
                    _ => Op::Literal(items.iter().map(|&item| Real::new(item as f32)).collect()),
                };
                self.graph.add(op, Vec::new(), items.len(), self.site)
            }
        }
    }

    pub(super) fn emit(
        &mut self,
        span: Span,
        op: Op,
        inputs: Vec<NodeId>,
        shape: Vec<usize>,
        copies: usize,
    ) -> Outcome<Array> {
        let len = self.measure(span, &shape, copies)?;
        Ok(Array::of_node(self.graph.add(op, inputs, len, self.site), shape, copies))
    }

    /// A row operation whose result has as many copies as its first operand.
    pub(super) fn row(&mut self, span: Span, op: RowOp, operands: &[&Array], shape: Vec<usize>) -> Outcome<Array> {
        let inputs = operands.iter().map(|operand| self.node(operand)).collect();
        self.emit(span, Op::Row(op), inputs, shape, operands[0].copies)
    }

    pub(super) fn view(
        &mut self,
        span: Span,
        array: &Array,
        view: View,
        shape: Vec<usize>,
        copies: usize,
    ) -> Outcome<Array> {
        let len = self.measure(span, &shape, copies)?;
        let data = match &array.data {
            same if view.is_contiguous() && len == array.len() * array.copies => same.clone(),
            Data::Known(items) if copies == 1 => {
                self.spend(span, len)?;
                Data::Known((0..len).map(|at| items[view.source(at)]).collect())
            }
            _ => {
                let input = self.node(array);
                Data::Node(self.graph.add(Op::Row(RowOp::View(view)), vec![input], len, self.site))
            }
        };
        Ok(Array { shape, data, copies, below: array.below })
    }

    pub(super) fn broadcast(&mut self, span: Span, array: &Array, shape: &[usize], copies: usize) -> Outcome<Array> {
        self.measure(span, shape, copies)?;
        self.view(span, array, stretched(array, shape, copies), shape.to_vec(), copies)
    }

    pub(super) fn unary(&mut self, expr: &Expr, op: Unary, a: Array) -> Outcome<Array> {
        self.elementwise(expr, RowOp::Unary(op), &[a])
    }

    pub(super) fn binary(&mut self, expr: &Expr, op: Binary, a: Array, b: Array) -> Outcome<Array> {
        match (op, a.as_scalar(), b.as_scalar()) {
            (Binary::Mul | Binary::Div, _, Some(1.0)) | (Binary::Add | Binary::Sub, _, Some(0.0)) => Ok(a),
            (Binary::Mul, Some(1.0), _) | (Binary::Add, Some(0.0), _) => Ok(b),
            _ => self.elementwise(expr, RowOp::Binary(op), &[a, b]),
        }
    }

    pub(super) fn elementwise(&mut self, expr: &Expr, op: RowOp, operands: &[Array]) -> Outcome<Array> {
        let mut shape = vec![1; operands.iter().map(|operand| operand.shape.len()).max().unwrap_or(0)];
        for operand in operands {
            for (size, &own) in shape.iter_mut().rev().zip(operand.shape.iter().rev()) {
                if *size != own && *size != 1 && own != 1 {
                    let shapes: Vec<_> = operands.iter().map(|operand| format!("{:?}", operand.shape)).collect();
                    return Err(self.fail_about(expr, format!("the shapes {} do not broadcast", shapes.join(" and "))));
                }
                *size = own.max(*size);
            }
        }
        let copies = operands.iter().map(|operand| operand.copies).max().unwrap_or(1);
        let len = self.measure(expr.span, &shape, copies)?;
        let views: Vec<_> = operands.iter().map(|operand| stretched(operand, &shape, copies)).collect();
        let known =
            operands.iter().map(|operand| if let Data::Known(items) = &operand.data { Some(items) } else { None });
        if let Some(known) = known.collect::<Option<Vec<_>>>() {
            self.spend(expr.span, len)?;
            let item = |operand: usize, at| known[operand][views[operand].source(at)];
            let items = (0..len).map(|at| match op {
                RowOp::Unary(op) => op.apply(item(0, at)),
                RowOp::Binary(op) => op.apply(item(0, at), item(1, at)),
                _ => item(if item(0, at) != 0.0 { 1 } else { 2 }, at),
            });
            let result = Array::known(shape, items);
            return match result.as_scalar() {
                Some(number) if !number.is_finite() => {
                    Err(self.fail_about(expr, format!("this is {number}, not a finite number")))
                }
                _ => Ok(result),
            };
        }
        let mut inputs = Vec::new();
        for (operand, view) in operands.iter().zip(views) {
            // An operand that only repeats as a whole needs no view: the operation repeats it.
            let repeats = view.only_repeats();
            let operand =
                if repeats { operand.clone() } else { self.view(expr.span, operand, view, shape.clone(), copies)? };
            inputs.push(self.node(&operand));
        }
        self.emit(expr.span, Op::Row(op), inputs, shape, copies)
    }

    /// Folds one axis, which stays with length 1.
    pub(super) fn reduce(&mut self, span: Span, fold: Binary, array: &Array, axis: usize) -> Outcome<Array> {
        let mut shape = array.shape.clone();
        let Some(count) = shape.get_mut(axis).map(|size| std::mem::replace(size, 1)) else { return Ok(array.clone()) };
        let inner: usize = shape[axis..].iter().product();
        if let Data::Known(items) = &array.data {
            self.spend(span, items.len())?;
            let folded = |at: usize| {
                (0..count)
                    .map(|nth| items[(at / inner * count + nth) * inner + at % inner])
                    .reduce(|a, b| fold.apply(a, b))
            };
            return Ok(Array::known(shape, (0..items.len() / count).filter_map(folded)));
        }
        self.row(span, RowOp::Reduce { fold, count, inner }, &[array], shape)
    }

    pub(super) fn concat(&mut self, expr: &Expr, a: &Array, b: &Array) -> Outcome<Array> {
        let left = a.width();
        let right = b.width();
        let copies = a.copies.max(b.copies);
        if a.with_width(1) != b.with_width(1) {
            return Err(self.fail_about(expr, format!("{:?} and {:?} differ before their last axis", a.shape, b.shape)));
        }
        let a = self.broadcast(expr.span, a, &a.shape, copies)?;
        let b = self.broadcast(expr.span, b, &b.shape, copies)?;
        self.row(expr.span, RowOp::Concat { left, right }, &[&a, &b], a.with_width(left + right))
    }

    /// Refuses ids that can be known to reach past `count`. Any others are clamped when the program runs.
    pub(super) fn check_ids(&mut self, expr: &Expr, ids: &Array, count: usize) -> Outcome<()> {
        let fits = match &ids.data {
            Data::Known(items) => items.iter().all(|&id| id.fract() == 0.0 && (0.0..count as f64).contains(&id)),
            Data::Node(_) => ids.below.is_none_or(|below| below <= count),
        };
        if fits {
            Ok(())
        } else {
            Err(self.fail_about(expr, format!("these ids are not all whole numbers below {count}")))
        }
    }

    /// Picks along the first axis.
    pub(super) fn gather(&mut self, expr: &Expr, array: &Array, ids: &Array) -> Outcome<Array> {
        let count = array.shape[0];
        let rest = &array.shape[1..];
        self.check_ids(expr, ids, count)?;
        let copies = array.copies.max(ids.copies);
        let all_ids = self.broadcast(expr.span, ids, &ids.shape, copies)?;
        let op = RowOp::Gather { count, inner: rest.iter().product(), picks: ids.len() * copies / array.copies };
        let inputs = vec![self.node(array), self.node(&all_ids)];
        let picked = self.emit(expr.span, Op::Row(op), inputs, [&ids.shape, rest].concat(), copies)?;
        Ok(Array { below: array.below, ..picked })
    }

    pub(super) fn index(&mut self, expr: &Expr, array: Array, subscripts: &'a [Subscript]) -> Outcome<Array> {
        let mut own =
            array.shape.iter().copied().zip(strides(&array.shape)).map(|(size, stride)| Axis { size, stride });
        let mut offset = 0;
        let mut axes = Vec::new();
        for subscript in subscripts {
            let at = if let Subscript::At(index) = subscript { Some(self.eval(index)?) } else { None };
            if at.as_ref().is_some_and(Value::is_none) {
                axes.push(Axis { size: 1, stride: 0 });
                continue;
            }
            let Some(Axis { size, stride }) = own.next() else {
                return Err(self.fail_about(expr, format!("too many indices for the shape {:?}", array.shape)));
            };
            match (subscript, at) {
                (Subscript::At(index), Some(Value::Array(_) | Value::List(_))) if subscripts.len() == 1 => {
                    let ids = self.array(index)?;
                    return self.gather(expr, &array, &ids);
                }
                (Subscript::At(index), _) => offset += stride * self.position(index, size)?,
                (Subscript::Slice(from, to), _) => {
                    let range = self.range(expr, from, to, size)?;
                    offset += stride * range.start;
                    axes.push(Axis { size: range.len(), stride });
                }
            }
        }
        axes.extend(own);
        let shape = axes.iter().map(|axis| axis.size).collect();
        let copies = Axis { size: array.copies, stride: array.len() };
        let view = View::new(offset, std::iter::once(copies).chain(axes));
        self.view(expr.span, &array, view, shape, array.copies)
    }
}
