//! Evaluates the functions that every expression may call.

use super::Expander;
use crate::builtin::Builtin;
use crate::op::{Axis, Binary, Unary, View};
use crate::syntax::expr::Expr;
use crate::value::{Array, Outcome, Value};

impl<'a> Expander<'a> {
    pub(super) fn shape(&mut self, expr: &'a Expr) -> Outcome<Vec<usize>> {
        self.typed(expr, "a list of whole numbers above 0", Value::as_shape)
    }

    pub(super) fn builtin(&mut self, expr: &Expr, builtin: Builtin, args: &'a [Expr]) -> Outcome<Value> {
        match builtin {
            Builtin::First => {
                let mut found = Value::NONE;
                for arg in args {
                    if found.is_none() {
                        found = self.eval(arg)?;
                    } else {
                        self.pass_over(arg);
                    }
                }
                Ok(found)
            }
            Builtin::At => match self.eval(&args[0])? {
                Value::List(items) => Ok(items[self.position(&args[1], items.len())?].clone()),
                scalar => Ok(scalar),
            },
            Builtin::Stored => {
                let name = self.typed(&args[0], "a tensor's name", Value::as_text)?;
                let shape = (self.facts.stored)(&format!("{}{name}", self.frame.scope));
                Ok(shape.map_or(Value::NONE, |shape| Value::shape(&shape)))
            }
            Builtin::Differs => {
                let one = self.typed(&args[0], "a tensor's name", Value::as_text)?;
                let other = self.typed(&args[1], "a tensor's name", Value::as_text)?;
                let scope = &self.frame.scope;
                Ok(Value::Bool((self.facts.differ)(&format!("{scope}{one}"), &format!("{scope}{other}"))))
            }
            Builtin::Len => {
                let count = self.typed(&args[0], "a list, text, a table of the config or none", Value::len)?;
                self.spend(expr.span, count)?;
                Ok(Value::Int(count as i64))
            }
            Builtin::Count => {
                let items = self.typed(&args[0], "a list or text", Value::items)?;
                let wanted = self.eval(&args[1])?;
                self.spend(expr.span, items.len())?;
                Ok(Value::Int(items.iter().filter(|item| item.equals(&wanted)).count() as i64))
            }
            Builtin::StretchedContext => {
                let original = self.typed(&args[0], "a number of positions", Value::as_size)?;
                let end = self.graph.asked_context.map_or(original, |asked| asked.max(original));
                self.graph.regime_end = Some(self.graph.regime_end.map_or(end, |other| other.min(end)));
                Ok(Value::Int(end as i64))
            }
            Builtin::Weight => {
                let name = self.typed(&args[0], "a tensor's name", Value::as_text)?;
                let shape = self.shape(&args[1])?;
                Ok(self.small_tensor(&args[1], &name, shape)?.into())
            }
            Builtin::Integers => {
                let name = self.typed(&args[0], "a tensor's name", Value::as_text)?;
                let first_new = self.graph.tensors.len();
                let sizes = |value: &Value| value.as_size().map(|count| vec![count]).or(value.as_shape());
                let shape = self.typed(&args[1], "a whole number above 0, or a shape", sizes)?;
                let values = self.small_tensor(&args[1], &name, shape)?;
                match self.graph.tensors.get_mut(first_new).filter(|tensor| !tensor.stacked) {
                    Some(tensor) => tensor.integers = true,
                    None => {
                        return Err(self.fail_at(expr.span, format!("`{name}` is read once, and outside `Experts`")));
                    }
                }
                Ok(values.into())
            }
            Builtin::Primes => {
                let from = self.typed(&args[0], "a whole number from 1 to 2^32", |value| {
                    value.as_size().filter(|&from| from <= 1 << 32)
                })?;
                let count = self.typed(&args[1], "a whole number above 0", Value::as_size)?;
                self.spend(expr.span, count.saturating_mul(1 + from.isqrt()).saturating_mul(1 + count.isqrt()))?;
                let is_prime =
                    |number: &usize| *number > 1 && (2..=number.isqrt()).all(|factor| !number.is_multiple_of(factor));
                Ok(Array::known(vec![count], (from..).filter(is_prime).take(count).map(|prime| prime as f64)).into())
            }
            Builtin::Range => {
                let count = self.typed(&args[0], "a whole number above 0", Value::as_size)?;
                self.spend(expr.span, count)?;
                Ok(Array::known(vec![count], (0..count).map(|at| at as f64)).into())
            }
            _ => {
                let array = self.array(&args[0])?;
                self.on_array(expr, builtin, array, &args[1..])
            }
        }
    }

    fn on_array(&mut self, expr: &Expr, builtin: Builtin, array: Array, rest: &'a [Expr]) -> Outcome<Value> {
        let last = array.shape.len().saturating_sub(1);
        let result = match builtin {
            Builtin::Unary(op) => self.unary(expr, op, array)?,
            Builtin::Binary(op) => {
                let other = self.array(&rest[0])?;
                self.binary(expr, op, array, other)?
            }
            Builtin::Fold(fold) => {
                let axis = rest.first().map_or(Ok(last), |axis| self.position(axis, array.shape.len()))?;
                self.reduce(expr.span, fold, &array, axis)?
            }
            Builtin::Softmax => {
                let largest = self.reduce(expr.span, Binary::Max, &array, last)?;
                let shifted = self.binary(expr, Binary::Sub, array, largest)?;
                let weights = self.unary(expr, Unary::Exp, shifted)?;
                let total = self.reduce(expr.span, Binary::Add, &weights, last)?;
                self.binary(expr, Binary::Div, weights, total)?
            }
            Builtin::Concat => rest.iter().try_fold(array, |joined, next| {
                let next = self.array(next)?;
                self.concat(expr, &joined, &next)
            })?,
            Builtin::Reshape => {
                let shape = self.shape(&rest[0])?;
                if self.measure(expr.span, &shape, 1)? != array.len() {
                    return Err(self.fail_about(expr, format!("{:?} cannot be reshaped to {shape:?}", array.shape)));
                }
                Array { shape, ..array }
            }
            Builtin::Transpose => {
                let [.., rows, columns] = array.shape[..] else {
                    return Err(self.fail_about(expr, format!("the shape {:?} has no two axes to swap", array.shape)));
                };
                let matrices = Axis { size: array.copies * array.len() / (rows * columns), stride: rows * columns };
                let view =
                    View::new(0, [matrices, Axis { size: columns, stride: 1 }, Axis { size: rows, stride: columns }]);
                let shape = [&array.shape[..last - 1], &[columns, rows]].concat();
                self.view(expr.span, &array, view, shape, array.copies)?
            }
            Builtin::Flat => Array { shape: vec![array.len()], ..array },
            _ => return Ok(Value::shape(&array.shape)),
        };
        Ok(result.into())
    }
}
