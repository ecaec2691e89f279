//! The type rule of each primitive, the nodes that it adds, and the tensors that it puts in the contract.

use super::value::{Array, Data, Value};
use super::{Expander, Outcome, Reported, Routing};
use crate::drafter::Scores;
use crate::graph::{Op, Tensor};
use crate::op::{Binary, Real, RowOp, Unary};
use crate::syntax::expr::Expr;
use crate::syntax::{Argument, Call, Primitive};
use crate::{TensorId, limits};

pub(super) const ARRAY: &str = "a number or an array";
pub(super) const SIZE: &str = "a whole number above 0";
pub(super) const SHAPE: &str = "a list of whole numbers above 0";

impl<'a> Expander<'a> {
    pub(super) fn primitive(&mut self, call: &'a Call, primitive: Primitive) -> Outcome<Option<Array>> {
        use Primitive::*;
        if self.frame.routing.is_some() && !matches!(primitive, Map | Linear | Norm | Rope | TopK | Unused) {
            return Err(self.fail_at(call.name.span, format!("`{}` cannot stand inside `Experts`", call.name.text)));
        }
        // Where a fault that belongs to the call as a whole is shown.
        let at = &Expr::none(call.name.span);
        self.check_place(primitive, at)?;
        match primitive {
            Tap => self.tap(call, at).map(Some),
            Borrow => self.borrow(call, at).map(Some),
            Carried => self.carried(at).map(Some),
            Carry => self.carry(call, at).map(|()| None),
            Map => self.needed(call, "is", ARRAY, Value::as_array).map(Some),
            Lookup => self.table(call, at).map(Some),
            Linear => self.linear(call, at).map(Some),
            Norm => self.norm(call, at).map(Some),
            Rope => self.rope(call, at).map(Some),
            Attend => self.attend(call, at).map(Some),
            ChooseKeys => self.choose_keys(call, at).map(Some),
            Conv => self.conv(call, at).map(Some),
            DeltaRule => self.delta_rule(call, at).map(Some),
            NgramLookup => self.ngram_lookup(call, at).map(Some),
            TopK => self.top_k(call, at).map(Some),
            Experts => self.experts(call, at).map(Some),
            CacheWrite => self.cache_write(call, at).map(|()| None),
            Logits => self.logits(call, at).map(|()| None),
            Unused => self.unused(call).map(|()| None),
            If | Layers => Ok(None),
        }
    }

    /// Adds a tensor to the contract. Inside `Experts` it gains a first axis. `from` is where its shape was written.
    pub(super) fn tensor(&mut self, from: &Expr, name: &str, shape: &[usize]) -> Outcome<TensorId> {
        let name = format!("{}{name}", self.frame.scope);
        let stacked = self.frame.routing.is_some();
        let shape: Vec<_> =
            self.frame.routing.iter().map(|routing| routing.count).chain(shape.iter().copied()).collect();
        if let Some(&known) = self.tensors.get(&name) {
            let first = &self.graph.tensors[known];
            if (&first.shape, first.stacked, first.integers) == (&shape, stacked, false) {
                return Ok(known);
            }
            let error =
                crate::diagnostic::Diagnostic::at(from.span, format!("`{name}` is used with the shape {shape:?}"));
            return Err(
                self.fail(error.label(self.graph.sites[first.site].span, format!("but here with {:?}", first.shape)))
            );
        }
        let tensor = Tensor {
            name: name.clone(),
            shape,
            stacked,
            integers: false,
            site: self.site,
            because: self.explain(from).join(", "),
        };
        self.measure(from.span, &tensor.shape[..tensor.shape.len().saturating_sub(1)], 1)?;
        self.measure(from.span, &[tensor.columns()], 1)?;
        self.graph.tensors.push(tensor);
        Ok(*self.tensors.entry(name).or_insert(TensorId(self.graph.tensors.len() - 1)))
    }

    pub(super) fn small_tensor(&mut self, from: &Expr, name: &str, shape: Vec<usize>) -> Outcome<Array> {
        let tensor = self.tensor(from, name, &shape)?;
        let whole =
            self.emit(from.span, Op::Tensor(tensor), Vec::new(), self.graph.tensors[tensor].shape.clone(), 1)?;
        match self.frame.routing {
            Some(routing) => {
                let ids =
                    Array { shape: Vec::new(), data: Data::Node(routing.ids), copies: routing.chosen, below: None };
                self.gather(from, &whole, &ids)
            }
            None => Ok(whole),
        }
    }

    fn table(&mut self, call: &'a Call, at: &Expr) -> Outcome<Array> {
        let name = self.needed(call, "weight", "text", Value::as_text)?;
        let two = |value: &Value| value.as_shape().filter(|shape| shape.len() == 2);
        let ids = self.input(call);
        let shape = self.needed(call, "shape", "a table's rows and width", two);
        let ids = ids?;
        let shape = shape?;
        self.check_ids(at, &ids, shape[0])?;
        let table = self.tensor(call.expr("shape").unwrap_or(at), &name, &shape)?;
        let input = self.node(&ids);
        self.emit(at.span, Op::Lookup(table), vec![input], [&ids.shape, &shape[1..]].concat(), 1)
    }

    fn linear(&mut self, call: &'a Call, at: &Expr) -> Outcome<Array> {
        let name = self.needed(call, "weight", "text", Value::as_text)?;
        let x = self.input(call);
        let shape = self.needed(call, "shape", SHAPE, Value::as_shape);
        let biased = self.flag(call, "bias");
        let (x, shape, from) = (x?, shape?, call.expr("shape").unwrap_or(at));
        if x.len() != x.width() {
            return Err(
                self.fail_at(at.span, format!("`Linear` needs a vector, found the shape {:?}: use `flat`", x.shape))
            );
        }
        let outputs = self.measure(from.span, &shape, 1)?;
        let weight = self.tensor(from, &name, &[outputs, x.width()])?;
        let routing = self.frame.routing;
        let inputs = std::iter::once(self.node(&x)).chain(routing.map(|routing| routing.ids)).collect();
        let product =
            self.emit(at.span, Op::Linear(weight), inputs, shape.clone(), routing.map_or(1, |routing| routing.chosen))?;
        if !biased? {
            return Ok(product);
        }
        let bias = self.small_tensor(from, &format!("{name}.bias"), vec![outputs])?;
        self.binary(at, Binary::Add, product, Array { shape, ..bias })
    }

    fn norm(&mut self, call: &'a Call, at: &Expr) -> Outcome<Array> {
        let eps = self
            .needed(call, "eps", "a number that is not negative", |value| value.as_number().filter(|&eps| eps >= 0.0));
        let x = self.input(call);
        let offset = self.given(call, "offset", "a number", Value::as_number);
        let mut x = x?;
        let eps = Real::new(eps? as f32);
        let offset = offset?.unwrap_or(0.0);
        let width = x.width();
        if self.flag(call, "center")? {
            let total = self.reduce(at.span, Binary::Add, &x, x.shape.len().saturating_sub(1))?;
            let mean = self.binary(at, Binary::Div, total, Array::scalar(width as f64))?;
            x = self.binary(at, Binary::Sub, x, mean)?;
        }
        x = self.row(at.span, RowOp::Norm { width, eps }, &[&x], x.shape.clone())?;
        match (self.given(call, "weight", "text", Value::as_text)?, self.flag(call, "bias")?) {
            (Some(name), biased) => {
                let weight = self.small_tensor(at, &name, vec![width])?;
                let gain = self.binary(at, Binary::Add, weight, Array::scalar(offset))?;
                x = self.binary(at, Binary::Mul, x, gain)?;
                if biased {
                    let bias = self.small_tensor(at, &format!("{name}.bias"), vec![width])?;
                    x = self.binary(at, Binary::Add, x, bias)?;
                }
                Ok(x)
            }
            (None, true) => {
                Err(self.fail_at(at.span, "a norm's `bias` is named after its `weight`, which is missing".into()))
            }
            (None, false) if offset != 0.0 && call.get("offset").is_some() => {
                Err(self.fail_at(at.span, "a norm's `offset` is added to its `weight`, which is missing".into()))
            }
            (None, false) => Ok(x),
        }
    }

    fn rope(&mut self, call: &'a Call, at: &Expr) -> Outcome<Array> {
        let vector = |value: &Value| value.as_array().filter(|freq| freq.shape.len() == 1 && freq.copies == 1);
        let x = self.input(call);
        let freq = self.needed(call, "freq", "a vector of frequencies", vector);
        let x = x?;
        let freq = freq?;
        let adjacent = self.flag(call, "adjacent")?;
        let width = x.width();
        let pairs = freq.len();
        if 2 * pairs > width {
            return Err(self.fail_at(
                at.span,
                format!("{pairs} frequencies rotate {} elements, but a head has {width}", 2 * pairs),
            ));
        }
        let position = self.emit(at.span, Op::Position, Vec::new(), Vec::new(), 1)?;
        let shift = self.given(call, "shift", "a whole number", Value::as_int)?.unwrap_or(0);
        let position = self.binary(at, Binary::Add, position, Array::scalar(shift as f64))?;
        let angles = self.binary(at, Binary::Mul, position, freq)?;
        let cos = self.unary(at, Unary::Cos, angles.clone())?;
        let sin = self.unary(at, Unary::Sin, angles)?;
        self.row(at.span, RowOp::Rope { width, pairs, adjacent }, &[&x, &cos, &sin], x.shape.clone())
    }

    fn top_k(&mut self, call: &'a Call, at: &Expr) -> Outcome<Array> {
        let x = self.input(call)?;
        let width = x.width();
        let most = x.width().min(limits::TOP_K);
        let count = self.needed(call, "count", &format!("a count from 1 to {most}"), |value| {
            value.as_size().filter(|&count| count <= most)
        })?;
        let ids = self.row(at.span, RowOp::TopK { width, count }, &[&x], x.with_width(count))?;
        let values =
            self.row(at.span, RowOp::Gather { count: width, inner: 1, picks: count }, &[&x, &ids], ids.shape.clone())?;
        self.frame.locals.extend(call.binding("ids").zip(Some(Ok(Value::Array(Array { below: Some(width), ..ids })))));
        Ok(values)
    }

    fn experts(&mut self, call: &'a Call, at: &Expr) -> Outcome<Array> {
        let vector = |value: &Value| value.as_array().filter(|ids| ids.shape.len() == 1 && ids.len() <= limits::TOP_K);
        let x = self.input(call);
        let count = self.needed(call, "count", SIZE, Value::as_size);
        let ids = self.needed(call, "ids", "a vector of ids", vector);
        let mix = self.needed(call, "mix", "a vector", vector);
        let x = x?;
        let count = count?;
        let ids = ids?;
        let mix = mix?;
        self.check_ids(call.expr("ids").unwrap_or(at), &ids, count)?;
        let chosen = ids.len();
        if mix.len() != chosen {
            return Err(self.fail_at(at.span, format!("{chosen} ids, but {} weights in `mix`", mix.len())));
        }
        let mut frame = self.frame.clone();
        frame.routing = Some(Routing { ids: self.node(&ids), chosen, count });
        frame.locals.insert("x", Ok(x.into()));
        let each = self.in_frame(frame, |this| {
            this.calls(call.steps("steps"));
            this.lookup("x", at.span)?.as_array().ok_or(Reported)
        })?;
        let mix = Array { shape: Vec::new(), data: Data::Node(self.node(&mix)), copies: chosen, below: None };
        let weighted = self.elementwise(at, RowOp::Binary(Binary::Mul), &[each, mix])?;
        let sum = RowOp::Reduce { fold: Binary::Add, count: chosen, inner: weighted.len() };
        let input = self.node(&weighted);
        self.emit(at.span, Op::Row(sum), vec![input], weighted.shape, 1)
    }

    fn logits(&mut self, call: &'a Call, at: &Expr) -> Outcome<()> {
        let x = self.input(call)?;
        let logits = self.node(&x);
        let ids = self.scored_ids(call, x.len(), at)?;
        let fault = match x.shape[..] {
            [_] if self.graph[logits].constant => "these logits do not depend on the token".into(),
            [_] if self.scores.replace(Scores { logits, ids }).is_none() => return Ok(()),
            [_] => "the program has reached `Logits` already".into(),
            _ => format!("`Logits` needs a vector, found the shape {:?}", x.shape),
        };
        Err(self.fail_at(at.span, fault))
    }

    fn unused(&mut self, call: &'a Call) -> Outcome<()> {
        if let Some(Argument::Exprs(names)) = call.get("weights") {
            for name in names {
                let name = self.typed(name, "text", Value::as_text)?;
                self.graph.unused.push(format!("{}{name}", self.frame.scope));
            }
        }
        Ok(())
    }
}
