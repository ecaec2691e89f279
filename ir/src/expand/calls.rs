//! Calls of steps, and the primitives that steer expansion: `If` and `Layers`.

use super::value::{Array, Value};
use super::{Expander, Frame, Outcome, Reported, Sees};
use crate::graph::Site;
use crate::syntax::expr::{Expr, ExprKind};
use crate::syntax::{Argument, Call, Param, Primitive, Step, Type};
use crate::{SiteId, limits};

impl<'a> Expander<'a> {
    pub(super) fn calls(&mut self, calls: &'a [Call]) {
        for call in calls {
            let site = self.site;
            let scope = self.frame.scope.clone();
            let result =
                self.spend(call.name.span, 40).and_then(|()| self.nested(call.name.span, |this| this.call(call)));
            (self.site, self.frame.scope) = (site, scope);
            if result.is_err() {
                self.poison(call);
            }
        }
    }

    /// Marks all that a failed call would have bound.
    fn poison(&mut self, call: &'a Call) {
        for name in call.out().into_iter().chain(call.binding("ids")) {
            self.frame.locals.insert(name, Err(Reported));
        }
        if matches!(call.primitive, Some(Primitive::If | Primitive::Layers)) {
            ["then", "else", "steps"].iter().flat_map(|param| call.steps(param)).for_each(|inner| self.poison(inner));
        }
    }

    fn call(&mut self, call: &'a Call) -> Outcome<()> {
        // `If` and `Layers` are no part of the chain that an error shows.
        let mut caller = Some(self.site);
        while let Some(site) = caller
            .map(|id| &self.graph.sites[id])
            .filter(|site| ["Program", "If", "Layers"].contains(&site.step.as_str()))
        {
            caller = site.caller;
        }
        self.graph.sites.push(Site { step: call.name.text.clone(), span: call.name.span, caller, layer: self.layer });
        self.site = SiteId(self.graph.sites.len() - 1);
        if call.primitive == Some(Primitive::Layers) {
            return self.layers(call);
        }
        let result = match (call.primitive, self.program.steps.get(&call.name.text)) {
            (None, Some(step)) => Some(self.step(call, step)?),
            (Some(Primitive::If), _) => {
                let branch = if self.flag(call, "when")? { "then" } else { "else" };
                self.enter_scope(call)?;
                self.calls(call.steps(branch));
                None
            }
            (primitive, _) => {
                self.enter_scope(call)?;
                self.primitive(call, primitive.ok_or(Reported)?)?.map(Value::from)
            }
        };
        self.frame.locals.extend(call.out().zip(result.map(Ok)));
        Ok(())
    }

    fn enter_scope(&mut self, call: &'a Call) -> Outcome<()> {
        if let Some(scope) = self.given(call, "scope", "text", Value::as_text)?.filter(|scope| !scope.is_empty()) {
            self.frame.scope = format!("{}{scope}.", self.frame.scope);
        }
        Ok(())
    }

    /// Runs `read` on the argument, or on what `defaults` gives in its place, in the frame where that was written.
    fn argument<T>(
        &mut self,
        call: &'a Call,
        param: &str,
        read: impl FnOnce(&mut Self, &'a Expr) -> Outcome<T>,
    ) -> Outcome<Option<T>> {
        match (call.get(param), self.program.default_for(call, param)) {
            (Some(Argument::Expr(expr)), _) => read(self, expr).map(Some),
            (None, Some(Argument::Expr(expr))) => {
                // A default serves many calls, so its fault names none of them.
                let site = std::mem::replace(&mut self.site, SiteId(0));
                let value = self.in_frame(Frame { sees: Sees::Program, ..Frame::default() }, |this| read(this, expr));
                self.site = site;
                value.map(Some)
            }
            _ => Ok(None),
        }
    }

    /// An optional argument of a primitive. Giving `none` is leaving it out.
    pub(super) fn given<T>(
        &mut self,
        call: &'a Call,
        param: &str,
        expected: &str,
        convert: impl Fn(&Value) -> Option<T>,
    ) -> Outcome<Option<T>> {
        Ok(self.argument(call, param, |this, expr| this.optional(expr, expected, convert))?.flatten())
    }

    pub(super) fn needed<T>(
        &mut self,
        call: &'a Call,
        param: &str,
        expected: &str,
        convert: impl Fn(&Value) -> Option<T>,
    ) -> Outcome<T> {
        self.argument(call, param, |this, expr| this.typed(expr, expected, convert))?.ok_or(Reported)
    }

    pub(super) fn flag(&mut self, call: &'a Call, param: &str) -> Outcome<bool> {
        Ok(self.given(call, param, "true or false", Value::as_bool)?.unwrap_or(false))
    }

    fn input_value(&mut self, call: &'a Call) -> Outcome<Value> {
        match self.argument(call, "in", Self::eval)? {
            Some(value) => Ok(value),
            None => self.lookup("x", call.name.span),
        }
    }

    pub(super) fn input(&mut self, call: &'a Call) -> Outcome<Array> {
        let value = self.input_value(call)?;
        value
            .as_array()
            .ok_or_else(|| self.fail_at(call.name.span, format!("`{}` needs an array, found {value}", call.name.text)))
    }

    fn parameter(&mut self, param: &Param, expr: &'a Expr) -> Outcome<Value> {
        let optional = param.default.as_ref().is_some_and(|default| matches!(default.kind, ExprKind::None));
        self.typed(expr, &format!("{} for `{}`", param.ty.describe(), param.name), |value| match param.ty {
            _ if optional && value.is_none() => Some(value.clone()),
            Type::Int => value.as_int().map(Value::Int),
            Type::Float => value.as_number().map(Value::Float),
            Type::Bool => value.as_bool().map(Value::Bool),
            Type::Shape => value.as_shape().map(|shape| Value::shape(&shape)),
            Type::Value => value.as_array().map(Value::from),
            Type::Any => Some(value.clone()),
            _ => value.as_text().map(|_| value.clone()),
        })
    }

    fn step(&mut self, call: &'a Call, step: &'a Step) -> Outcome<Value> {
        let mut locals = std::collections::HashMap::new();
        // A step that makes its own `x`, as an embedding does, may be called before there is one.
        if call.get("in").is_some() || self.frame.locals.contains_key("x") {
            locals.insert("x", self.input_value(call));
        }
        for param in &step.params {
            let given = self.argument(call, &param.name, |this, expr| this.parameter(param, expr));
            locals.extend(given.transpose().map(|value| (param.name.as_str(), value)));
        }
        self.enter_scope(call)?;
        self.in_frame(Frame { locals, ..self.inner_frame() }, |this| {
            for param in &step.params {
                if let (false, Some(default)) = (this.frame.locals.contains_key(param.name.as_str()), &param.default) {
                    let value = this.parameter(param, default);
                    this.frame.locals.insert(&param.name, value);
                }
            }
            // A failed requirement belongs to this call, so this call must be in its chain.
            let site = this.graph.sites[this.site].clone();
            this.graph.sites.push(Site { step: "If".into(), caller: Some(this.site), ..site });
            this.site = SiteId(this.graph.sites.len() - 1);
            step.require.iter().try_for_each(|condition| this.require(condition))?;
            this.calls(&step.body);
            this.lookup("x", step.name.span)
        })
    }

    fn layers(&mut self, call: &'a Call) -> Outcome<()> {
        if self.layer.is_some() || self.frame.routing.is_some() {
            return Err(self.fail_at(call.name.span, "`Layers` cannot stand inside `Layers` or `Experts`".into()));
        }
        let within = |value: &Value| usize::try_from(value.as_int()?).ok().filter(|&count| count <= limits::LAYERS);
        let count = self.needed(call, "count", &format!("a count of at most {}", limits::LAYERS), within)?;
        let scope = self.frame.scope.clone();
        if let (None, Some(Ok(Value::Array(x)))) = (self.graph.embedding, self.frame.locals.get("x").cloned()) {
            self.graph.embedding = Some(self.node(&x));
        }
        let result = (0..count).try_for_each(|layer| {
            self.layer = Some(layer);
            self.entries.clear();
            self.frame.locals.insert("layer", Ok(Value::Int(layer as i64)));
            self.frame.scope.clone_from(&scope);
            self.check_container();
            self.enter_scope(call)?;
            self.calls(call.steps("steps"));
            if let Some(Ok(Value::Array(residual))) = self.frame.locals.get("x").cloned() {
                let residual = self.node(&residual);
                self.graph.hidden.push(residual);
            }
            Ok(())
        });
        self.layer = None;
        self.entries.clear();
        self.frame.locals.remove("layer");
        result
    }
}
