//! From a file's tree to a [`Program`]. Reading goes on past each fault, so that one run reports them all.

use std::collections::{BTreeMap, BTreeSet};

use super::expr::{self, Expr};
use super::tree::{Tree, TreeKind};
use super::{Container, File, Libraries, Program, Rule, VERSION, Wanted, Word};
use crate::diagnostic::{Diagnostic, Span};
use crate::limits;

/// A record's values, by the names of their fields.
pub(super) type Fields<'t> = BTreeMap<&'t str, &'t Tree>;

/// A program that is being read, with the faults found so far.
pub(super) struct Reader<'a> {
    pub program: Program,
    pub shared_rules: BTreeMap<String, Vec<Rule>>,
    pub shared_containers: BTreeMap<String, Container>,
    /// What has been copied of those so far.
    pub copied_bytes: usize,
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
        shared_containers: BTreeMap::new(),
        copied_bytes: 0,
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
        let trees = self.lineage(file)?;
        let lineage = Vec::from_iter(trees.iter().map(|tree| self.program_fields(tree)));
        let lineage = lineage.into_iter().collect::<Option<Vec<_>>>()?;
        let own = lineage.last()?;
        self.program.span = trees.last()?.span.first_byte();
        self.program.doc = self.doc(own);
        self.preamble(&lineage)?;
        for (name, body) in std::mem::take(&mut self.bodies) {
            self.program.steps.get_mut(&name)?.body = self.calls(&body);
        }
        // The first default that fits a call is taken, so a variant's come before its parent's.
        for defaults in lineage.iter().rev().filter_map(|fields| fields.get("defaults")) {
            let calls = self.calls(defaults);
            self.program.defaults.extend(calls);
        }
        let drafter = lineage.iter().rev().find_map(|fields| fields.get("drafter"));
        self.program.drafter = drafter.and_then(|drafter| self.drafter(drafter));
        let encodes = lineage.iter().rev().find_map(|fields| fields.get("encodes"));
        self.program.encodes = encodes.and_then(|encodes| self.encodes(encodes));
        if let (Some(_), Some(encodes)) = (drafter, encodes) {
            return self.fail(Diagnostic::at(encodes.span.first_byte(), "a drafter cannot be an encoder too"));
        }
        let steps = self.inherited_steps(&lineage)?;
        self.program.body = self.calls(&steps);
        self.containers(&lineage)
    }

    /// The trees of a program's ancestors, the oldest first, and then its own.
    fn lineage(&mut self, file: &File) -> Option<Vec<Tree>> {
        let mut trees = vec![self.file(file, "Program")?];
        while let Some(name) = trees[0].field("extends").cloned() {
            let name = self.text(&name)?;
            if trees.len() > limits::ANCESTORS {
                let message =
                    format!("programs extend each other more than {} deep, or in a circle", limits::ANCESTORS);
                return self.fail(Diagnostic::at(name.span, message));
            }
            let parent = self.find(&name, Wanted::Parent(&name.text))?;
            trees.insert(0, self.file(&parent, "Program")?);
            self.program.parent.get_or_insert(name.text);
        }
        Some(trees)
    }

    fn program_fields<'t>(&mut self, tree: &'t Tree) -> Option<Fields<'t>> {
        let common =
            ["doc", "use", "define", "defaults", "drafter", "encodes", "safetensors", "mlx", "gguf", "extends"];
        match tree.field("extends") {
            Some(_) => self.fields(tree, &["version"], &[&common[..], &["steps", "replace"]].concat()),
            None => self.fields(tree, &["version", "steps"], &common),
        }
    }

    /// Reads `use` and `define` of some files, every library before any definition. A library that fails stops the reading,
    /// since every use of it would fail too.
    fn preamble(&mut self, files: &[Fields]) -> Option<()> {
        let mut whole = Some(());
        for list in files.iter().filter_map(|fields| fields.get("use")) {
            for used in self.list(list) {
                whole = self.library(used).and(whole);
            }
        }
        for list in files.iter().filter_map(|fields| fields.get("define")) {
            for definition in self.list(list) {
                whole = self.definition(definition).and(whole);
            }
        }
        whole
    }

    /// `name` is where the file is asked for.
    fn find(&mut self, name: &Word, wanted: Wanted) -> Option<File> {
        let verb = match wanted {
            Wanted::Library(_) => "use",
            Wanted::Parent(_) => "extend",
        };
        let found = (self.libraries)(self.program.sources.name(name.span.file), wanted);
        self.kept(found.map_err(|cause| Diagnostic::at(name.span, format!("cannot {verb} `{}`: {cause}", name.text))))
    }

    fn library(&mut self, name: &Tree) -> Option<()> {
        let name = self.text(name)?;
        let file = self.find(&name, Wanted::Library(&name.text))?;
        if !self.used.insert(file.name.clone()) {
            return Some(());
        }
        if self.used.len() > limits::LIBRARIES {
            return self.fail(Diagnostic::at(name.span, format!("more than {} libraries", limits::LIBRARIES)));
        }
        let tree = self.file(&file, "Library")?;
        let fields = self.fields(&tree, &["version", "define"], &["doc", "use"])?;
        self.preamble(&[fields])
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

    /// A bare `true` or `false`.
    pub fn flag(&mut self, tree: &Tree) -> Option<bool> {
        let parsed = if let TreeKind::Bare(word) = &tree.kind { word.parse().ok() } else { None };
        parsed.or_else(|| self.mismatch(tree, "true or false"))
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
