//! Calls: their arguments, their scopes, and the steps that files define.

use super::{Expander, Frame, Sees};
use crate::graph::Site;
use crate::id::SiteId;
use crate::primitive::control::Control;
use crate::primitive::signature::ParamType;
use crate::syntax::expr::{Expr, ExprKind};
use crate::syntax::{Argument, Call, Param, Step};
use crate::value::{Array, Data, Outcome, Reported, Value};

impl<'a> Expander<'a> {
    pub(super) fn calls(&mut self, calls: &'a [Call]) {
        for call in calls {
            let site = self.site;
            let scope = self.frame.scope.clone();
            let result =
                self.spend(call.name.span, 40).and_then(|()| self.nested(call.name.span, |this| this.call(call)));
            self.site = site;
            self.frame.scope = scope;
            if result.is_err() {
                self.poison(call);
            }
        }
    }

    /// Marks all that a failed call would have bound.
    fn poison(&mut self, call: &'a Call) {
        for name in call.bound_names() {
            self.frame.locals.insert(name, Err(Reported));
        }
        if call.control().is_some_and(Control::is_transparent) {
            ["then", "else", "steps"].iter().flat_map(|param| call.steps(param)).for_each(|inner| self.poison(inner));
        }
    }

    fn call(&mut self, call: &'a Call) -> Outcome<()> {
        self.enter_site(call);
        let result = match (call.primitive, self.program.step(call)) {
            (Some(primitive), _) => {
                let site = self.site;
                let result = self.primitive(call, primitive)?;
                if let Some(Array { data: Data::Node(node), .. }) = result {
                    self.graph.sites[site.0].gives = Some(node);
                }
                result.map(Value::from)
            }
            (None, Some(step)) => Some(self.step(call, step)?),
            (None, None) => return Err(Reported),
        };
        if let (Some(name), Some(value)) = (call.out(), result) {
            self.frame.locals.insert(name, Ok(value));
        }
        Ok(())
    }

    /// Makes the call the site of the nodes and faults that follow.
    fn enter_site(&mut self, call: &Call) {
        let mut caller = Some(self.site);
        while let Some(site) = caller.map(|id| &self.graph.sites[id]).filter(|site| site.is_transparent) {
            caller = site.caller;
        }
        self.push_site(Site {
            step: call.name.text.clone(),
            span: call.name.span,
            caller,
            layer: self.layer,
            gives: None,
            in_experts: self.graph.sites[self.site].in_experts || call.control() == Some(Control::Experts),
            is_transparent: call.control().is_some_and(Control::is_transparent),
        });
    }

    fn push_site(&mut self, site: Site) {
        self.site = SiteId(self.graph.sites.len());
        self.graph.sites.push(site);
    }

    pub(super) fn enter_scope(&mut self, call: &'a Call) -> Outcome<()> {
        let scope = self.argument(call, "scope", |this, expr| this.optional(expr, "text", Value::as_text))?;
        if let Some(scope) = scope.flatten().filter(|scope| !scope.is_empty()) {
            self.frame.scope = format!("{}{scope}.", self.frame.scope);
        }
        Ok(())
    }

    /// Runs `read` on the argument, or on what `defaults` gives in its place, in the frame where that was written.
    pub(super) fn argument<T>(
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
            ParamType::Int => value.as_int().map(Value::Int),
            ParamType::Float => value.as_number().map(Value::Float),
            ParamType::Bool => value.as_bool().map(Value::Bool),
            ParamType::Shape => value.as_shape().map(|shape| Value::shape(&shape)),
            ParamType::Value => value.as_array().map(Value::from),
            ParamType::Any => Some(value.clone()),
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
            this.push_site(Site { caller: Some(this.site), is_transparent: true, ..site });
            step.require.iter().try_for_each(|condition| this.require(condition))?;
            this.calls(&step.body);
            this.lookup("x", step.name.span)
        })
    }
}
