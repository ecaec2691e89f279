//! The entries of `define`: steps, functions, and the tensor rules and entries that containers share.

use super::call::COMMON;
use super::read::{Fields, Reader};
use super::tree::{Tree, TreeKind};
use super::{Function, Param, Step, Word, container};
use crate::diagnostic::{Diagnostic, Span};
use crate::primitive::signature::ParamType;

const TYPES: [(&str, ParamType); 8] = [
    ("Int", ParamType::Int),
    ("Float", ParamType::Float),
    ("Bool", ParamType::Bool),
    ("Text", ParamType::Text),
    ("Shape", ParamType::Shape),
    ("Any", ParamType::Any),
    ("Value", ParamType::Value),
    ("Name", ParamType::Name),
];

impl Reader<'_> {
    pub(super) fn definition(&mut self, tree: &Tree) -> Option<()> {
        let kind = if let TreeKind::Record(record) = &tree.kind { record.name.text.as_str() } else { "" };
        match kind {
            "Step" => {
                let fields = self.fields(tree, &["name", "steps"], &["doc", "params", "require"])?;
                self.step(&fields)
            }
            "Function" => {
                let fields = self.fields(tree, &["name", "params", "is"], &["doc", "require", "let"])?;
                self.function(&fields)
            }
            "Tensors" => {
                let fields = self.fields(tree, &["name", "rules"], &["doc"])?;
                let name = self.text(fields["name"])?;
                let rules = self.rules(fields["rules"]);
                self.shared_rules.insert(name.text, rules);
                Some(())
            }
            "Container" => {
                let fields = self.fields(tree, &["name"], &[&["doc"], &container::FIELDS[..]].concat())?;
                let name = self.text(fields["name"])?;
                let shared = self.container(tree, &fields);
                self.shared_containers.insert(name.text, shared);
                Some(())
            }
            _ => self.mismatch(tree, "`Step`, `Function`, `Tensors` or `Container`"),
        }
    }

    /// A later file may replace a definition, so that a library can grow without breaking a program.
    fn defined_name(&mut self, fields: &Fields, earlier: impl Fn(&Self, &str) -> Option<Span>) -> Option<Word> {
        let name = self.text(fields["name"]).and_then(|name| self.name(name))?;
        match earlier(self, &name.text).filter(|first| first.file == name.span.file) {
            Some(first) => {
                let twice = Diagnostic::at(name.span, format!("`{}` is defined twice", name.text));
                self.fail(twice.label(first, "first here"))
            }
            None => Some(name),
        }
    }

    fn step(&mut self, fields: &Fields) -> Option<()> {
        let name = self.defined_name(fields, |reader, name| Some(reader.program.steps.get(name)?.name.span))?;
        let entries = fields.get("params").map(|params| self.entries(params)).unwrap_or_default();
        let params: Vec<_> = entries.into_iter().map(|(name, ty)| self.param(name, ty)).collect();
        let params = params.into_iter().collect::<Option<_>>()?;
        let require = fields.get("require").map(|list| self.expressions(list)).unwrap_or_default();
        self.bodies.push((name.text.clone(), fields["steps"].clone()));
        let doc = self.doc(fields);
        self.program.steps.insert(name.text.clone(), Step { name, doc, params, require, body: Vec::new() });
        Some(())
    }

    fn param(&mut self, name: Word, tree: &Tree) -> Option<Param> {
        if name.text == "x" || COMMON.iter().any(|common| common.0 == name.text) {
            return self.fail(Diagnostic::at(name.span, format!("every step has `{}` already", name.text)));
        }
        let name = self.name(name)?.text;
        let TreeKind::Record(record) = &tree.kind else { return self.mismatch(tree, "a type, such as `Int`") };
        let Some(&(_, ty)) = TYPES.iter().find(|known| known.0 == record.name.text) else {
            let names = TYPES.map(|known| known.0);
            let unknown = Diagnostic::at(record.name.span, format!("there is no type `{}`", record.name.text));
            return self
                .fail(unknown.note(format!("the types are {}", names.join(", "))).suggest(&record.name.text, names));
        };
        let default = match self.fields(tree, &[], &["default"])?.get("default") {
            Some(text) if ty == ParamType::Name => Some(self.template(text)?),
            Some(value) => Some(self.expression(value)?),
            None => None,
        };
        Some(Param { name, ty, required: default.is_none(), default })
    }

    fn function(&mut self, fields: &Fields) -> Option<()> {
        let name = self.defined_name(fields, |reader, name| Some(reader.program.functions.get(name)?.name.span))?;
        let params = self.list(fields["params"]).iter().map(|param| self.text(param).and_then(|word| self.name(word)));
        let function = Function {
            params: params.collect::<Option<_>>()?,
            require: fields.get("require").map(|list| self.expressions(list)).unwrap_or_default(),
            lets: fields.get("let").map(|map| self.named_expressions(map)).unwrap_or_default(),
            is: self.expression(fields["is"])?,
            doc: self.doc(fields),
            name,
        };
        self.program.functions.insert(function.name.text.clone(), function);
        Some(())
    }
}
