//! Evaluates expressions. What is known at compile time is computed; the rest becomes nodes.

use super::Expander;
use crate::builtin::Builtin;
use crate::op::{Binary, Unary};
use crate::primitive::RowOp;
use crate::syntax::Word;
use crate::syntax::expr::{Expr, ExprKind, Infix, Subscript};
use crate::value::{Array, Outcome, Reported, Value};

/// Items in a list, or bytes in a text, that an expression may build.
const LARGEST_LITERAL: usize = 4096;

impl<'a> Expander<'a> {
    /// Evaluates and converts, or says what was expected and what was found.
    pub(super) fn typed<T>(
        &mut self,
        expr: &'a Expr,
        expected: &str,
        convert: impl Fn(&Value) -> Option<T>,
    ) -> Outcome<T> {
        let value = self.eval(expr)?;
        convert(&value).ok_or_else(|| self.fail_about(expr, format!("expected {expected}, found {value}")))
    }

    pub(super) fn optional<T>(
        &mut self,
        expr: &'a Expr,
        expected: &str,
        convert: impl Fn(&Value) -> Option<T>,
    ) -> Outcome<Option<T>> {
        self.typed(expr, expected, |value| if value.is_none() { Some(None) } else { convert(value).map(Some) })
    }

    pub(super) fn array(&mut self, expr: &'a Expr) -> Outcome<Array> {
        self.typed(expr, "a number or an array", Value::as_array)
    }

    pub(super) fn truth(&mut self, expr: &'a Expr) -> Outcome<bool> {
        self.typed(expr, "true or false", Value::as_bool)
    }

    /// Evaluates every expression, even after one has failed.
    fn all(&mut self, exprs: &'a [Expr]) -> Outcome<Vec<Value>> {
        exprs.iter().map(|expr| self.eval(expr)).collect::<Vec<_>>().into_iter().collect()
    }

    pub(super) fn eval(&mut self, expr: &'a Expr) -> Outcome<Value> {
        self.spend(expr.span, 1)?;
        Ok(match &expr.kind {
            ExprKind::None => Value::NONE,
            ExprKind::Bool(flag) => Value::Bool(*flag),
            ExprKind::Int(number) => Value::Int(*number),
            ExprKind::Float(number) => Value::Float(*number),
            ExprKind::Text(text) => Value::Text(text.as_str().into()),
            ExprKind::Join(pieces) => self.join(expr, pieces)?,
            ExprKind::Name(name) => self.lookup(name, expr.span)?,
            ExprKind::List(items) => {
                let list = Value::List(self.all(items)?.into());
                self.bounded(expr, list)?
            }
            ExprKind::Field(table, key) => {
                let is_table = |value: &Value| value.key(key).map(|_| value.clone());
                let table = self.typed(table, "a table of the config", is_table)?;
                self.read_key(&table, key)
            }
            ExprKind::Index(inner, subscripts) => self.subscripted(expr, inner, subscripts)?,
            ExprKind::Call(name, args) => self.function(expr, name, args)?,
            ExprKind::Not(inner) => Value::Bool(!self.truth(inner)?),
            ExprKind::Negate(inner) => {
                let value = self.eval(inner)?;
                self.arithmetic(expr, Infix::Multiply, &Value::Int(-1), &value)?
            }
            ExprKind::Infix(infix, sides) => self.infix(expr, *infix, sides)?,
            ExprKind::Choice(parts) => self.choice(expr, parts)?,
        })
    }

    /// A table's entry, which then counts as read.
    fn read_key(&mut self, table: &Value, key: &str) -> Value {
        if let Value::Table(path, _) = table {
            let path = if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") };
            self.graph.keys_read.insert(path);
        }
        table.key(key).unwrap_or(Value::NONE)
    }

    /// Counts the key that an expression names as read, and evaluates nothing. A program that prefers another spelling
    /// of a key has still taken this one into account.
    pub(super) fn pass_over(&mut self, expr: &Expr) {
        if let ExprKind::Field(table, key) = &expr.kind
            && let Some(table) = self.peek(table)
        {
            self.read_key(&table, key);
        }
    }

    fn bounded(&mut self, expr: &Expr, value: Value) -> Outcome<Value> {
        let size = value.size_up_to(LARGEST_LITERAL);
        self.spend(expr.span, size)?;
        if size > LARGEST_LITERAL {
            return Err(self.fail_at(expr.span, format!("this is longer than {LARGEST_LITERAL} items")));
        }
        Ok(value)
    }

    fn join(&mut self, expr: &Expr, pieces: &'a [Expr]) -> Outcome<Value> {
        let mut text = String::new();
        for piece in pieces {
            let written = |value: &Value| value.as_text().or(value.as_int().map(|number| number.to_string()));
            text += &self.typed(piece, "text or a whole number", written)?;
        }
        self.bounded(expr, Value::Text(text.into()))
    }

    fn choice(&mut self, expr: &Expr, [yes, condition, no]: &'a [Expr; 3]) -> Outcome<Value> {
        let decided = |value: &Value| match value {
            Value::Array(mask) => Some(Err(mask.clone())),
            _ => value.as_bool().map(Ok),
        };
        match self.typed(condition, "true, false or an array", decided)? {
            Ok(flag) => self.eval(if flag { yes } else { no }),
            Err(mask) => {
                let operands = [mask, self.array(yes)?, self.array(no)?];
                Ok(self.elementwise(expr, RowOp::Select, &operands)?.into())
            }
        }
    }

    fn infix(&mut self, expr: &Expr, infix: Infix, [left, right]: &'a [Expr; 2]) -> Outcome<Value> {
        match infix {
            Infix::Or => return Ok(Value::Bool(self.truth(left)? || self.truth(right)?)),
            Infix::And => return Ok(Value::Bool(self.truth(left)? && self.truth(right)?)),
            _ => {}
        }
        let a = self.eval(left);
        let b = self.eval(right);
        let a = a?;
        let b = b?;
        let has_array = matches!(a, Value::Array(_)) || matches!(b, Value::Array(_));
        if let (Infix::In | Infix::NotIn, Value::Text(text)) = (infix, &b) {
            self.spend(expr.span, text.len())?;
        }
        match (infix, &b) {
            (Infix::In | Infix::NotIn, _) => match b.contains(&a) {
                Some(has) => Ok(Value::Bool(has == (infix == Infix::In))),
                None => Err(self.fail_about(right, format!("expected a list, found {b}"))),
            },
            (Infix::Equal | Infix::NotEqual, _) if !has_array || a.is_none() || b.is_none() => {
                Ok(Value::Bool(a.equals(&b) == (infix == Infix::Equal)))
            }
            _ => self.arithmetic(expr, infix, &a, &b),
        }
    }

    fn arithmetic(&mut self, expr: &Expr, infix: Infix, a: &Value, b: &Value) -> Outcome<Value> {
        if let (Value::Int(a), Value::Int(b)) = (a, b)
            && let Some(exact) = exact(infix, *a, *b)
        {
            return Ok(Value::Int(exact));
        }
        // As in numpy, a list is an array only beside one.
        let has_array = matches!(a, Value::Array(_)) || matches!(b, Value::Array(_));
        let operand = |value: &Value| match value {
            Value::List(_) if !has_array => None,
            _ => value.as_array(),
        };
        let (Some(x), Some(y)) = (operand(a), operand(b)) else {
            return Err(
                self.fail_about(expr, format!("`{}` needs numbers or arrays, not {a} and {b}", infix.spelling()))
            );
        };
        let result = match infix {
            Infix::Add => self.binary(expr, Binary::Add, x, y)?,
            Infix::Subtract => self.binary(expr, Binary::Sub, x, y)?,
            Infix::Multiply => self.binary(expr, Binary::Mul, x, y)?,
            Infix::Divide => self.binary(expr, Binary::Div, x, y)?,
            Infix::Power => self.power(expr, x, y)?,
            Infix::FloorDivide | Infix::Remainder => {
                let quotient = self.binary(expr, Binary::Div, x.clone(), y.clone())?;
                let whole = self.unary(expr, Unary::Floor, quotient)?;
                if infix == Infix::FloorDivide {
                    whole
                } else {
                    let covered = self.binary(expr, Binary::Mul, whole, y)?;
                    self.binary(expr, Binary::Sub, x, covered)?
                }
            }
            _ => {
                let mask = match infix {
                    Infix::Less => self.binary(expr, Binary::Less, x, y)?,
                    Infix::LessEqual => self.binary(expr, Binary::LessEqual, x, y)?,
                    Infix::Greater => self.binary(expr, Binary::Less, y, x)?,
                    Infix::GreaterEqual => self.binary(expr, Binary::LessEqual, y, x)?,
                    Infix::Equal => self.binary(expr, Binary::Equal, x, y)?,
                    _ => self.binary(expr, Binary::NotEqual, x, y)?,
                };
                return Ok(mask.as_scalar().map_or(Value::Array(mask), |flag| Value::Bool(flag != 0.0)));
            }
        };
        Ok(result.into())
    }

    /// Small whole powers are products, which are exact where `pow` is not and far faster.
    fn power(&mut self, expr: &Expr, base: Array, exponent: Array) -> Outcome<Array> {
        match exponent.as_scalar() {
            Some(0.5) => self.unary(expr, Unary::Sqrt, base),
            Some(times) if [1.0, 2.0, 3.0, 4.0].contains(&times) => (1..times as usize)
                .try_fold(base.clone(), |product, _| self.binary(expr, Binary::Mul, product, base.clone())),
            _ => self.binary(expr, Binary::Pow, base, exponent),
        }
    }

    fn subscripted(&mut self, expr: &Expr, inner: &'a Expr, subscripts: &'a [Subscript]) -> Outcome<Value> {
        match (self.eval(inner)?, subscripts) {
            (Value::Array(array), _) => Ok(self.index(expr, array, subscripts)?.into()),
            (Value::List(items), [Subscript::At(index)]) => Ok(items[self.position(index, items.len())?].clone()),
            (Value::List(items), [Subscript::Slice(from, to)]) => {
                Ok(Value::List(items.get(self.bounds(from, to, items.len())?).unwrap_or_default().into()))
            }
            (Value::Text(text), [subscript]) => {
                self.spend(expr.span, text.len())?;
                let characters = Vec::from_iter(text.chars());
                let piece = match subscript {
                    Subscript::At(index) => self.position(index, characters.len()).map(|at| at..at + 1)?,
                    Subscript::Slice(from, to) => self.bounds(from, to, characters.len())?,
                };
                Ok(Value::Text(String::from_iter(characters.get(piece).unwrap_or_default()).into()))
            }
            (table @ (Value::Table(..) | Value::None(_)), [Subscript::At(key)]) => {
                let written = |key: &Value| key.as_text().or(key.as_int().map(|number| number.to_string()));
                let key = self.typed(key, "text or a whole number", written)?;
                Ok(self.read_key(&table, &key))
            }
            (value, _) => Err(self.fail_about(expr, format!("{value} cannot be indexed like this"))),
        }
    }

    /// An index into `count` items. A negative one counts from the end.
    pub(super) fn position(&mut self, index: &'a Expr, count: usize) -> Outcome<usize> {
        self.typed(index, &format!("an index below {count}"), |value| from_end(value, count).filter(|&at| at < count))
    }

    /// A slice of `count` items, which may be empty, or even end before it starts.
    fn bounds(
        &mut self,
        from: &'a Option<Expr>,
        to: &'a Option<Expr>,
        count: usize,
    ) -> Outcome<std::ops::Range<usize>> {
        let mut bound = |bound: &'a Option<Expr>, absent| match bound {
            Some(bound) => self.typed(bound, &format!("a bound of at most {count}"), |value| from_end(value, count)),
            None => Ok(absent),
        };
        Ok(bound(from, 0)?..bound(to, count)?)
    }

    /// The same for an axis of an array, which keeps at least one element.
    pub(super) fn range(
        &mut self,
        expr: &Expr,
        from: &'a Option<Expr>,
        to: &'a Option<Expr>,
        count: usize,
    ) -> Outcome<std::ops::Range<usize>> {
        let range = self.bounds(from, to, count)?;
        if range.is_empty() {
            Err(self.fail_about(expr, format!("the slice {}:{} is empty", range.start, range.end)))
        } else {
            Ok(range)
        }
    }

    fn function(&mut self, expr: &'a Expr, name: &Word, args: &'a [Expr]) -> Outcome<Value> {
        let Some(function) = self.program.function(name) else {
            return self.builtin(expr, Builtin::named(&name.text).ok_or(Reported)?, args);
        };
        let mut frame = self.inner_frame();
        frame
            .locals
            .extend(function.params.iter().map(|param| param.text.as_str()).zip(self.all(args)?.into_iter().map(Ok)));
        let first_new = self.errors.len();
        let result = self.nested(expr.span, |this| {
            this.in_frame(frame, |this| {
                function.require.iter().try_for_each(|condition| this.require(condition))?;
                for (name, value) in &function.lets {
                    let value = this.eval(value)?;
                    this.frame.locals.insert(&name.text, Ok(value));
                }
                this.eval(&function.is)
            })
        });
        let raised = self.errors.split_off(first_new);
        self.errors
            .extend(raised.into_iter().map(|error| error.label(name.span, format!("in this call of `{}`", name.text))));
        result
    }
}

fn from_end(index: &Value, count: usize) -> Option<usize> {
    let index = index.as_int()?;
    usize::try_from(if index < 0 { index + count as i64 } else { index }).ok().filter(|&at| at <= count)
}

/// The result on whole numbers, where it is one too.
fn exact(infix: Infix, a: i64, b: i64) -> Option<i64> {
    match infix {
        Infix::Add => a.checked_add(b),
        Infix::Subtract => a.checked_sub(b),
        Infix::Multiply => a.checked_mul(b),
        Infix::Divide if a.checked_rem(b)? == 0 => a.checked_div(b),
        Infix::FloorDivide if b > 0 => a.checked_div_euclid(b),
        Infix::Remainder if b > 0 => a.checked_rem_euclid(b),
        Infix::Power => a.checked_pow(b.try_into().ok()?),
        _ => None,
    }
}
