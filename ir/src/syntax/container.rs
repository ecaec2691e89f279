//! How each kind of checkpoint spells a program's config and tensors.

use std::fmt;

use super::Word;
use super::expr::{self, Expr};
use super::read::Reader;
use super::tree::{Tree, TreeKind};
use crate::diagnostic::{Diagnostic, Span};

/// A kind of checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ContainerKind {
    Safetensors,
    Mlx,
    Gguf,
}

impl ContainerKind {
    pub(crate) const ALL: [Self; 3] = [Self::Safetensors, Self::Mlx, Self::Gguf];

    pub fn name(self) -> &'static str {
        match self {
            Self::Safetensors => "safetensors",
            Self::Mlx => "mlx",
            Self::Gguf => "gguf",
        }
    }
}

impl fmt::Display for ContainerKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// What a program says of one kind of checkpoint: the model types that it takes, its config and its tensors' names.
#[derive(Clone, Debug, Default)]
pub struct Container {
    pub model_types: Vec<String>,
    pub rules: Vec<Rule>,
    /// Patterns for the config's keys that the program knows to be harmless.
    pub ignore: Vec<String>,
    pub(crate) span: Span,
    pub(crate) types_span: Span,
    pub(crate) config: Vec<(Word, Expr)>,
    pub(crate) require: Vec<Expr>,
}

impl Container {
    /// The bytes of the program's own file that list its model types.
    pub fn types_range(&self) -> std::ops::Range<usize> {
        self.types_span.start..self.types_span.end
    }

    /// The dotted paths under `cfg` that it mentions.
    pub fn keys(&self) -> std::collections::BTreeSet<String> {
        fn path(expr: &Expr) -> Option<String> {
            match &expr.kind {
                expr::ExprKind::Name(name) if name == "cfg" => Some(String::new()),
                expr::ExprKind::Field(table, key) => {
                    path(table).map(|path| if path.is_empty() { key.clone() } else { format!("{path}.{key}") })
                }
                _ => None,
            }
        }
        fn paths(expr: &Expr) -> Vec<String> {
            path(expr).map_or_else(|| expr.children().into_iter().flat_map(paths).collect(), |path| vec![path])
        }
        self.config.iter().map(|entry| &entry.1).chain(&self.require).flat_map(paths).collect()
    }
}

/// One change on the way from the file's tensors to the program's. Names match whole dotted segments.
#[derive(Clone, Debug)]
pub enum Rule {
    /// Prefixes of tensors that are no part of the text model.
    Skip(Vec<String>),
    /// One pass over each name, taking the longest match at each segment.
    Rename(Vec<(String, String)>),
    /// A tensor that holds the rows of several, in this order.
    Cut { from: String, into: Vec<String> },
    /// Matrices that are stored as `[in, out]`.
    Transpose(Vec<String>),
    /// Experts that are stored one by one, with `#` for the number.
    Stack { from: String, into: String },
}

impl Reader<'_> {
    /// `base` gives the fields and config entries that the container leaves out.
    pub(super) fn container(&mut self, tree: &Tree, base: Option<Container>) -> Option<Container> {
        let optional = ["model_types", "config", "require", "ignore", "tensors"];
        let required = if base.is_some() { &[][..] } else { &["model_types"] };
        let fields = self.fields(tree, required, &optional)?;
        let mut container = Container { span: tree.span.first_byte(), ..base.unwrap_or_default() };
        if let Some(types) = fields.get("model_types") {
            container.model_types = self.texts(types);
            container.types_span = types.span;
        }
        if let Some(config) = fields.get("config") {
            for (name, value) in self.named_expressions(config) {
                match container.config.iter_mut().find(|inherited| inherited.0.text == name.text) {
                    Some(inherited) => *inherited = (name, value),
                    None => container.config.push((name, value)),
                }
            }
        }
        if let Some(require) = fields.get("require") {
            container.require = self.expressions(require);
        }
        if let Some(patterns) = fields.get("ignore") {
            container.ignore = self.texts(patterns);
        }
        if let Some(rules) = fields.get("tensors") {
            container.rules = self.rules(rules);
        }
        Some(container)
    }

    pub(super) fn rules(&mut self, tree: &Tree) -> Vec<Rule> {
        self.list(tree).iter().filter_map(|rule| self.rule(rule)).flatten().collect()
    }

    fn rule(&mut self, tree: &Tree) -> Option<Vec<Rule>> {
        const KINDS: [&str; 6] = ["Skip", "Rename", "Cut", "Stack", "Transpose", "Use"];
        let TreeKind::Record(record) = &tree.kind else {
            return self.mismatch(tree, "a tensor rule, such as `Skip([..])`");
        };
        let rule = match (record.name.text.as_str(), &record.items[..]) {
            ("Skip", [prefixes]) => Rule::Skip(self.texts(prefixes)),
            ("Transpose", [names]) => Rule::Transpose(self.texts(names)),
            ("Rename", [names]) => {
                let entries = self.entries(names);
                let pair = |(from, to): (Word, &Tree)| Some((from.text, self.text(to)?.text));
                Rule::Rename(entries.into_iter().filter_map(pair).collect())
            }
            ("Cut", _) => {
                let fields = self.fields(tree, &["from", "into"], &[])?;
                Rule::Cut { from: self.text(fields["from"])?.text, into: self.texts(fields["into"]) }
            }
            ("Stack", _) => {
                let fields = self.fields(tree, &["from", "into"], &[])?;
                let from = self.text(fields["from"])?;
                if from.text.matches('#').count() != 1 {
                    return self.fail(Diagnostic::at(from.span, "this needs one `#`, for the number"));
                }
                Rule::Stack { from: from.text, into: self.text(fields["into"])?.text }
            }
            ("Use", [name]) => {
                let name = self.text(name)?;
                if let Some(rules) = self.shared_rules.get(&name.text) {
                    return Some(rules.clone());
                }
                let unknown = Diagnostic::at(name.span, format!("there are no tensor rules `{}`", name.text));
                return self.fail(unknown.suggest(&name.text, self.shared_rules.keys()));
            }
            (kind, _) if KINDS.contains(&kind) => {
                return self
                    .fail(Diagnostic::at(record.name.span, format!("`{kind}` takes one argument, with no name")));
            }
            (kind, _) => {
                let unknown = Diagnostic::at(record.name.span, format!("there is no tensor rule `{kind}`"));
                return self.fail(unknown.suggest(kind, KINDS));
            }
        };
        Some(vec![rule])
    }
}
