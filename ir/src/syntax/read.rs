//! From a file's tree to a [`Program`]. Reading goes on past each fault, so that one run reports them all.

use std::collections::{BTreeMap, BTreeSet};

use super::expr::{self, Expr};
use super::tree::{Tree, TreeKind};
use super::{ContainerKind, File, Libraries, Program, Rule, VERSION, Word};
use crate::diagnostic::{Diagnostic, Span};
use crate::limits;

/// A record's values, by the names of their fields.
pub(super) type Fields<'t> = BTreeMap<&'t str, &'t Tree>;

/// A program that is being read, with the faults found so far.
pub(super) struct Reader<'a> {
    pub program: Program,
    pub shared_rules: BTreeMap<String, Vec<Rule>>,
    /// Step bodies, which are read once every signature is known.
    pub bodies: Vec<(String, Tree)>,
    libraries: Libraries<'a>,
    used: BTreeSet<String>,
    errors: Vec<Diagnostic>,
}

pub(super) fn program(file: &File, libraries: Libraries) -> (Program, Vec<Diagnostic>) {
    let mut reader = Reader {
        program: Program::default(),
        shared_rules: BTreeMap::new(),
        bodies: Vec::new(),
        libraries,
        used: BTreeSet::new(),
        errors: Vec::new(),
    };
    reader.main(file);
    (reader.program, reader.errors)
}

impl Reader<'_> {
    fn main(&mut self, file: &File) -> Option<()> {
        let tree = self.file(file, "Program")?;
        let optional = ["doc", "use", "define", "defaults", "drafter", "safetensors", "mlx", "gguf"];
        let fields = self.fields(&tree, &["version", "steps"], &optional)?;
        self.program.span = tree.span.first_byte();
        self.program.doc = self.doc(&fields);
        self.preamble(&fields)?;
        for (name, body) in std::mem::take(&mut self.bodies) {
            self.program.steps.get_mut(&name)?.body = self.calls(&body);
        }
        self.program.defaults = fields.get("defaults").map(|calls| self.calls(calls)).unwrap_or_default();
        self.program.drafter = fields.get("drafter").and_then(|drafter| self.drafter(drafter));
        self.program.body = self.calls(fields["steps"]);
        for kind in ContainerKind::ALL {
            let base = match kind {
                ContainerKind::Mlx => self.program.containers.get(&ContainerKind::Safetensors).cloned(),
                ContainerKind::Safetensors | ContainerKind::Gguf => None,
            };
            let container = match fields.get(kind.name()) {
                Some(tree) => self.container(tree, base),
                None => base,
            };
            self.program.containers.extend(container.map(|container| (kind, container)));
        }
        if !ContainerKind::ALL.iter().any(|kind| fields.contains_key(kind.name())) {
            let missing = Diagnostic::at(self.program.span, "this program has no container");
            return self.fail(missing.help("add `safetensors: (model_types: [..], config: {..})`"));
        }
        Some(())
    }

    /// Reads `use` and `define`. A library that fails stops the reading, since every use of it would fail too.
    fn preamble(&mut self, fields: &Fields) -> Option<()> {
        let mut whole = Some(());
        for used in fields.get("use").map(|list| self.list(list)).unwrap_or_default() {
            whole = self.library(used).and(whole);
        }
        for definition in fields.get("define").map(|list| self.list(list)).unwrap_or_default() {
            whole = self.definition(definition).and(whole);
        }
        whole
    }

    fn library(&mut self, name: &Tree) -> Option<()> {
        let name = self.text(name)?;
        let file = match (self.libraries)(self.program.sources.name(name.span.file), &name.text) {
            Ok(file) => file,
            Err(cause) => return self.fail(Diagnostic::at(name.span, format!("cannot use `{}`: {cause}", name.text))),
        };
        if !self.used.insert(file.name.clone()) {
            return Some(());
        }
        if self.used.len() > limits::LIBRARIES {
            return self.fail(Diagnostic::at(name.span, format!("more than {} libraries", limits::LIBRARIES)));
        }
        let tree = self.file(&file, "Library")?;
        let fields = self.fields(&tree, &["version", "define"], &["doc", "use"])?;
        self.preamble(&fields)
    }

    fn file(&mut self, file: &File, kind: &str) -> Option<Tree> {
        if file.text.len() > limits::FILE_BYTES {
            return self.fail(Diagnostic::new(format!("{} is larger than {} bytes", file.name, limits::FILE_BYTES)));
        }
        let text = file.text.trim_start_matches('\u{feff}');
        let index = self.program.sources.add(File { name: file.name.clone(), text: text.into(), ..*file });
        let tree = Tree::parse(index, text);
        let tree = self.kept(tree)?;
        let record = match &tree.kind {
            TreeKind::Record(record) if record.name.text == kind => record,
            _ => return self.mismatch(&tree, &format!("`{kind}(..)`")),
        };
        match record.fields.iter().find(|field| field.0.text == "version") {
            Some((_, version)) if !matches!(&version.kind, TreeKind::Bare(number) if number.parse() == Ok(VERSION)) => {
                self.mismatch(version, &format!("version {VERSION}, the one that this hipc reads"))
            }
            _ => Some(tree),
        }
    }

    pub fn fail<T>(&mut self, error: Diagnostic) -> Option<T> {
        self.errors.push(error);
        None
    }

    fn kept<T>(&mut self, result: Result<T, Diagnostic>) -> Option<T> {
        result.map_err(|error| self.errors.push(error)).ok()
    }

    pub fn mismatch<T>(&mut self, tree: &Tree, expected: &str) -> Option<T> {
        let span = match &tree.kind {
            TreeKind::Text(_) | TreeKind::Bare(_) => tree.span,
            TreeKind::Record(record) if !record.name.text.is_empty() => record.name.span,
            _ => tree.span.first_byte(),
        };
        self.fail(Diagnostic::at(span, format!("expected {expected}, found {}", tree.describe())))
    }

    /// A record's fields. Unknown ones are reported and left out; with a required one missing there is no result.
    pub fn fields<'t>(&mut self, tree: &'t Tree, required: &[&str], optional: &[&str]) -> Option<Fields<'t>> {
        let record = match &tree.kind {
            TreeKind::Record(record) => record,
            _ => return self.mismatch(tree, "fields in round brackets"),
        };
        if let Some(item) = record.items.first() {
            return self.mismatch(item, "`name: value`");
        }
        let owner = if record.name.text.is_empty() { "this".into() } else { format!("`{}`", record.name.text) };
        let mut fields = Fields::new();
        for (name, value) in &record.fields {
            let known = required.iter().chain(optional);
            if !known.clone().any(|field| *field == name.text) {
                let all = known.clone().map(|field| format!("`{field}`")).collect::<BTreeSet<_>>();
                let unknown = Diagnostic::at(name.span, format!("{owner} has no `{}`", name.text));
                let unknown = unknown.note(format!("it takes {}", Vec::from_iter(all).join(", ")));
                self.errors.push(unknown.suggest(&name.text, known));
            } else if fields.insert(name.text.as_str(), value).is_some() {
                self.errors.push(Diagnostic::at(name.span, format!("`{}` is given twice", name.text)));
            }
        }
        let missing = required.iter().find(|field| !fields.contains_key(**field));
        match missing {
            Some(field) => self.fail(Diagnostic::at(tree.span.first_byte(), format!("{owner} needs `{field}`"))),
            None => Some(fields),
        }
    }

    pub fn list<'t>(&mut self, tree: &'t Tree) -> &'t [Tree] {
        match &tree.kind {
            TreeKind::List(items) => items,
            _ => self.mismatch(tree, "a list in square brackets").unwrap_or_default(),
        }
    }

    pub fn entries<'t>(&mut self, tree: &'t Tree) -> Vec<(Word, &'t Tree)> {
        let TreeKind::Map(pairs) = &tree.kind else {
            return self.mismatch(tree, "a map in braces").unwrap_or_default();
        };
        let mut keys = BTreeSet::new();
        let entry = |(key, value): &'t (Tree, Tree)| match self.text(key)? {
            key if keys.insert(key.text.clone()) => Some((key, value)),
            key => self.fail(Diagnostic::at(key.span, format!("`{}` is given twice", key.text))),
        };
        pairs.iter().filter_map(entry).collect()
    }

    /// A string, with the span inside its quotes.
    pub fn text(&mut self, tree: &Tree) -> Option<Word> {
        let TreeKind::Text(text) = &tree.kind else { return self.mismatch(tree, "a string in double quotes") };
        let written = self.program.sources.text(tree.span);
        let first = written.find('"')?;
        let last = written.rfind('"')?;
        let span = Span { start: tree.span.start + first + 1, end: tree.span.start + last, ..tree.span };
        Some(Word { text: text.clone(), span })
    }

    pub fn doc(&mut self, fields: &Fields) -> String {
        fields.get("doc").and_then(|doc| self.text(doc)).unwrap_or_default().text
    }

    pub fn texts(&mut self, tree: &Tree) -> Vec<String> {
        self.list(tree).iter().filter_map(|item| Some(self.text(item)?.text)).collect()
    }

    /// Keeps a word that an expression could refer to.
    pub fn name(&mut self, word: Word) -> Option<Word> {
        if expr::is_name(&word.text) {
            return Some(word);
        }
        let error = Diagnostic::at(word.span, format!("`{}` cannot be a name", word.text));
        self.fail(error.note("a name has letters, digits and `_`, and is not a keyword"))
    }

    pub fn expression(&mut self, tree: &Tree) -> Option<Expr> {
        let word = match &tree.kind {
            TreeKind::Bare(text) => Word { text: text.clone(), span: tree.span },
            TreeKind::Text(_) => self.text(tree)?,
            _ => return self.mismatch(tree, "a number, a bool, or an expression in double quotes"),
        };
        self.kept(Expr::parse(&word.text, word.span))
    }

    pub fn template(&mut self, tree: &Tree) -> Option<Expr> {
        let word = self.text(tree)?;
        self.kept(Expr::parse_name(&word.text, word.span))
    }

    pub fn expressions(&mut self, tree: &Tree) -> Vec<Expr> {
        self.list(tree).iter().filter_map(|item| self.expression(item)).collect()
    }

    /// An entry that does not parse keeps its name, so that its uses raise no second error.
    pub fn named_expressions(&mut self, tree: &Tree) -> Vec<(Word, Expr)> {
        let entries = self.entries(tree);
        let entry = |(name, value): (Word, &Tree)| {
            Some((self.name(name)?, self.expression(value).unwrap_or_else(|| Expr::none(value.span))))
        };
        entries.into_iter().filter_map(entry).collect()
    }
}
