//! The primitives that steer expansion: `If`, `Layers`, `Repeat`, `Part`, `Experts` and `Unused`.

use super::Expander;
use crate::graph::Mixture;
use crate::id::NodeId;
use crate::limits;
use crate::op::Binary;
use crate::primitive::control::Control;
use crate::primitive::expansion::{Choice, SIZE};
use crate::primitive::signature::Primitive;
use crate::primitive::{Op, RowOp};
use crate::syntax::expr::Expr;
use crate::syntax::{Argument, Call};
use crate::value::{Array, Data, Outcome, Reported, Value};

impl<'a> Expander<'a> {
    /// `at` is where a fault of the call as a whole is shown.
    pub(super) fn control(
        &mut self,
        call: &'a Call,
        primitive: &Primitive,
        control: Control,
        at: &Expr,
    ) -> Outcome<Option<Array>> {
        // The others enter their scope themselves: for each round, or once the branch is known.
        if !control.is_transparent() {
            self.enter_primitive(call, primitive)?;
        }
        match control {
            Control::If => self.branch(call, at).map(|()| None),
            Control::Layers => self.layers(call, at).map(|()| None),
            Control::Repeat => self.repeat(call, at).map(|()| None),
            Control::Part => self.scoped_steps(call).map(|()| None),
            Control::Unused => self.unused(call).map(|()| None),
            Control::Experts => self.experts(call, at).map(Some),
            Control::Tap => self.tap(call, at).map(Some),
            Control::Borrow => self.borrow(call, at).map(Some),
        }
    }

    fn branch(&mut self, call: &'a Call, at: &Expr) -> Outcome<()> {
        let branch = if self.at_call(call, at).arguments().flag("when")? { "then" } else { "else" };
        self.enter_scope(call)?;
        self.calls(call.steps(branch));
        Ok(())
    }

    fn scoped_steps(&mut self, call: &'a Call) -> Outcome<()> {
        self.enter_scope(call)?;
        self.calls(call.steps("steps"));
        Ok(())
    }

    fn rounds(&mut self, call: &'a Call, at: &Expr) -> Outcome<usize> {
        let within = |value: &Value| usize::try_from(value.as_int()?).ok().filter(|&count| count <= limits::LAYERS);
        let expected = format!("a count of at most {}", limits::LAYERS);
        self.at_call(call, at).arguments().needed("count", &expected, within)
    }

    fn repeat(&mut self, call: &'a Call, at: &Expr) -> Outcome<()> {
        let count = self.rounds(call, at)?;
        let scope = self.frame.scope.clone();
        let index = call.binding("index");
        let hidden = index.and_then(|name| self.frame.locals.remove_entry(name));
        let result = (0..count).try_for_each(|round| {
            self.spend(at.span, 1)?;
            self.frame.locals.extend(index.map(|name| (name, Ok(Value::Int(round as i64)))));
            scope.clone_into(&mut self.frame.scope);
            self.scoped_steps(call)
        });
        self.frame.locals.retain(|&name, _| Some(name) != index);
        self.frame.locals.extend(hidden);
        result
    }

    fn layers(&mut self, call: &'a Call, at: &Expr) -> Outcome<()> {
        if self.layer.is_some() || self.frame.choice.is_some() {
            return Err(self.fail_at(at.span, "`Layers` cannot stand inside `Layers` or `Experts`".into()));
        }
        let count = self.rounds(call, at)?;
        if self.graph.embedding.is_none() {
            self.graph.embedding = self.residual();
        }
        let scope = self.frame.scope.clone();
        let result = (0..count).try_for_each(|layer| self.one_layer(call, layer, &scope));
        self.layer = None;
        self.entries.retain(|name, _| !self.by_layer.contains(name));
        self.frame.locals.remove("layer");
        result
    }

    /// `scope` is the one around the `Layers`.
    fn one_layer(&mut self, call: &'a Call, layer: usize, scope: &str) -> Outcome<()> {
        self.layer = Some(layer);
        self.entries.retain(|name, _| !self.by_layer.contains(name));
        self.frame.locals.insert("layer", Ok(Value::Int(layer as i64)));
        scope.clone_into(&mut self.frame.scope);
        self.check_container();
        self.scoped_steps(call)?;
        if let Some(residual) = self.residual() {
            self.graph.hidden.push(residual);
        }
        Ok(())
    }

    /// The node of `x`, if that is an array.
    fn residual(&mut self) -> Option<NodeId> {
        let Some(Ok(Value::Array(x))) = self.frame.locals.get("x").cloned() else { return None };
        Some(self.node(&x))
    }

    fn experts(&mut self, call: &'a Call, at: &Expr) -> Outcome<Array> {
        let vector = |value: &Value| value.as_array().filter(|ids| ids.shape.len() == 1 && ids.len() <= limits::TOP_K);
        let mut at_call = self.at_call(call, at);
        let arguments = at_call.arguments();
        let x = arguments.input();
        let count = arguments.needed("count", SIZE, Value::as_size);
        let ids = arguments.needed("ids", "a vector of ids", vector);
        let mix = arguments.given("mix", "a vector", vector);
        let has_own_inputs = arguments.flag("each");
        let mut x = x?;
        let count = count?;
        let ids = ids?;
        let mix = mix?;
        self.check_ids(call.expr("ids").unwrap_or(at), &ids, count)?;
        let chosen = ids.len();
        if let Some(mix) = mix.as_ref().filter(|mix| mix.len() != chosen) {
            return Err(self.fail_at(at.span, format!("{chosen} ids, but {} weights in `mix`", mix.len())));
        }
        if has_own_inputs? {
            if x.shape.first() != Some(&chosen) {
                return Err(self.fail_at(at.span, format!("{chosen} ids, but the input has the shape {:?}", x.shape)));
            }
            x = Array::of_node(self.node(&x), x.shape[1..].to_vec(), chosen);
        }

        let mut frame = self.frame.clone();
        let ids = self.node(&ids);
        frame.choice = Some(Choice { ids, chosen, count });
        frame.locals.insert("x", Ok(x.clone().into()));
        let each = self.in_frame(frame, |this| {
            this.calls(call.steps("steps"));
            this.lookup("x", at.span)?.as_array().ok_or(Reported)
        })?;

        let Some(mix) = mix else {
            let all = self.broadcast(at.span, &each, &each.shape, chosen)?;
            return Ok(Array::of_node(self.node(&all), [&[chosen], &each.shape[..]].concat(), 1));
        };
        let mix = self.node(&mix);
        let operands = [each.clone(), Array::of_node(mix, Vec::new(), chosen)];
        let weighted = self.elementwise(at, RowOp::Binary(Binary::Mul), &operands)?;
        let sum = RowOp::Reduce { fold: Binary::Add, count: chosen, inner: weighted.len() };
        let summed = self.node(&weighted);
        let result = self.emit(at.span, Op::Row(sum), vec![summed], weighted.shape, 1)?;
        if let [Data::Node(input), Data::Node(each), Data::Node(result)] = [x.data, each.data, result.data.clone()] {
            let scope = self.frame.scope.trim_end_matches('.').to_owned();
            self.graph.mixtures.push(Mixture { scope, input, ids, mix, each, result });
        }
        Ok(result)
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
