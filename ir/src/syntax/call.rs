//! Calls of primitives and steps. Each argument is read as its parameter's type says.

use super::expr::{self, Expr};
use super::read::Reader;
use super::tree::{Tree, TreeKind};
use super::{Argument, Call};
use crate::diagnostic::{Diagnostic, closest};
use crate::primitive;
use crate::primitive::signature::ParamType;

/// The arguments that every step takes.
pub(super) const COMMON: [(&str, ParamType); 3] =
    [("in", ParamType::Value), ("out", ParamType::Binding), ("scope", ParamType::Name)];

impl Reader<'_> {
    pub(super) fn calls(&mut self, tree: &Tree) -> Vec<Call> {
        self.list(tree).iter().filter_map(|call| self.call(call)).collect()
    }

    /// A faulty call is kept as far as it can be read: what it binds still counts, so its fault stays the only one.
    fn call(&mut self, tree: &Tree) -> Option<Call> {
        let record = match &tree.kind {
            TreeKind::Record(record) if !record.name.text.is_empty() => record,
            _ => return self.mismatch(tree, "a call, such as `Norm(weight: \"norm\")`"),
        };
        let name = record.name.clone();
        let primitive = self.program.primitive(&name);
        let mut params: Vec<(String, ParamType)> = COMMON.iter().map(|&(name, ty)| (name.to_owned(), ty)).collect();
        match (primitive, self.program.steps.get(&name.text)) {
            (Some(primitive), _) => {
                params.retain(|(name, _)| match name.as_str() {
                    "in" => primitive.reads_input,
                    "out" => primitive.has_result(),
                    _ => true,
                });
                params.extend(primitive.params.iter().map(|param| (param.name.to_owned(), param.ty)));
            }
            (None, Some(step)) => params.extend(step.params.iter().map(|param| (param.name.clone(), param.ty))),
            (None, None) => {
                let primitives = primitive::ALL.iter().map(|primitive| primitive.name.to_owned());
                let known = self.program.steps.keys().cloned().chain(primitives);
                let unknown = Diagnostic::at(name.span, format!("there is no step `{}`", name.text));
                self.fail::<()>(unknown.suggest(&name.text, known));
                let out = record.fields.iter().find(|field| field.0.text == "out");
                let out = out.and_then(|out| self.argument(&out.1, "out", ParamType::Binding));
                return Some(Call { name, primitive, args: Vec::from_iter(out.map(|out| ("out".to_owned(), out))) });
            }
        }
        let known: Vec<_> = params.iter().map(|param| param.0.as_str()).collect();
        let fields = self.fields(tree, &[], &known)?;
        let mut args = Vec::new();
        for (param, ty) in &params {
            if let Some(value) = fields.get(param.as_str()) {
                let argument = self.argument(value, param, *ty);
                args.push((param.clone(), argument.unwrap_or(Argument::Expr(Expr::none(value.span)))));
            }
        }
        // A misspelt argument is not also a missing one.
        for (word, value) in record.fields.iter().filter(|field| !fields.contains_key(field.0.text.as_str())) {
            let meant = closest(&word.text, &known);
            args.extend(meant.map(|param| (param, Argument::Expr(Expr::none(value.span)))));
        }
        Some(Call { name, primitive, args })
    }

    fn argument(&mut self, tree: &Tree, param: &str, ty: ParamType) -> Option<Argument> {
        Some(match ty {
            ParamType::Name => Argument::Expr(self.template(tree)?),
            ParamType::Names => {
                Argument::Exprs(self.list(tree).iter().filter_map(|name| self.template(name)).collect())
            }
            ParamType::Binding => Argument::Binding(self.text(tree).and_then(|word| self.name(word))?),
            ParamType::Steps => Argument::Steps(self.calls(tree)),
            _ => {
                let value = self.expression(tree)?;
                if !literal_fits(&value.kind, ty) {
                    return self.mismatch(tree, &format!("{} for `{param}`", ty.describe()));
                }
                Argument::Expr(value)
            }
        })
    }
}

/// Whether a literal can have this type. Any other expression is checked when its value is known.
fn literal_fits(kind: &expr::ExprKind, ty: ParamType) -> bool {
    match kind {
        _ if matches!(ty, ParamType::Any | ParamType::Formula) => true,
        expr::ExprKind::Bool(_) => matches!(ty, ParamType::Bool | ParamType::Value),
        expr::ExprKind::Int(_) => matches!(ty, ParamType::Int | ParamType::Float | ParamType::Value),
        expr::ExprKind::Float(number) => {
            matches!(ty, ParamType::Float | ParamType::Value) || (ty == ParamType::Int && number.fract() == 0.0)
        }
        expr::ExprKind::Text(_) => ty == ParamType::Text,
        expr::ExprKind::List(_) => matches!(ty, ParamType::Shape | ParamType::Value),
        _ => true,
    }
}
