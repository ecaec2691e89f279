//! How each kind of checkpoint spells a program's config and tensors.

use std::collections::{HashMap, HashSet};
use std::fmt;

use serde_json::{Map, Value as Json};

use super::expr::{self, Expr};
use super::read::{Fields, Reader};
use super::tree::{Tree, TreeKind};
use super::{Rule, Word};
use crate::diagnostic::{Diagnostic, Span};
use crate::limits;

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
    /// Values for the keys that a config lacks. A null withdraws an inherited one.
    assumed: Map<String, Json>,
    /// Roughly what a copy of it takes.
    bytes: usize,
    pub(crate) config: Vec<(Word, Expr)>,
    pub(crate) require: Vec<Expr>,
    /// By the endings of names, how a GGUF file has moved the rows of matrices. Of two that match, the later counts.
    pub(crate) reordered_rows: Vec<(Word, Expr)>,
    pub(crate) reordered_columns: Vec<(Word, Expr)>,
    /// What a GGUF file that hipc writes has, where `config` and `rules` do not show it. Of two with one name, the later counts.
    pub(crate) written_keys: Vec<(Word, Expr)>,
    pub(crate) written_tensors: Vec<(Word, Expr)>,
}

/// The dotted path under `cfg` that an expression is, if it is one.
pub(crate) fn key_path(expr: &Expr) -> Option<String> {
    match &expr.kind {
        expr::ExprKind::Name(name) if name == "cfg" => Some(String::new()),
        expr::ExprKind::Field(table, key) => {
            key_path(table).map(|path| if path.is_empty() { key.clone() } else { format!("{path}.{key}") })
        }
        _ => None,
    }
}

impl Container {
    /// The dotted paths under `cfg` that it mentions.
    pub fn keys(&self) -> std::collections::BTreeSet<String> {
        fn paths(expr: &Expr) -> Vec<String> {
            key_path(expr).map_or_else(|| expr.children().into_iter().flat_map(paths).collect(), |path| vec![path])
        }
        self.config.iter().map(|entry| &entry.1).chain(&self.require).flat_map(paths).collect()
    }

    pub(crate) fn reorderings(&self) -> impl Iterator<Item = &Expr> {
        self.reordered_rows.iter().chain(&self.reordered_columns).map(|entry| &entry.1)
    }

    /// The name `layer`, and those of the entries that depend on it, directly or not.
    pub(crate) fn names_by_layer(&self) -> HashSet<&str> {
        let mut users = HashMap::<&str, Vec<&str>>::new();
        for (entry, value) in &self.config {
            value.names().into_iter().for_each(|(name, _)| users.entry(name).or_default().push(&entry.text));
        }
        let mut by_layer = HashSet::new();
        let mut open = vec!["layer"];
        while let Some(name) = open.pop() {
            by_layer.insert(name);
            open.extend(users.remove(name).unwrap_or_default());
        }
        by_layer
    }

    /// Lays `later` over it. Entries replace those of their names, and the later rules run first.
    fn lay(&mut self, later: Container) {
        let places = HashMap::<_, _>::from_iter(self.config.iter().map(|entry| entry.0.text.clone()).zip(0..));
        for (name, value) in later.config {
            match places.get(&name.text) {
                Some(&place) => self.config[place] = (name, value),
                None => self.config.push((name, value)),
            }
        }
        self.bytes += later.bytes;
        self.assumed.extend(later.assumed);
        self.require.extend(later.require);
        self.ignore.extend(later.ignore);
        self.reordered_rows.extend(later.reordered_rows);
        self.reordered_columns.extend(later.reordered_columns);
        self.written_keys.extend(later.written_keys);
        self.written_tensors.extend(later.written_tensors);
        self.rules.splice(..0, later.rules);
    }

    /// A checkpoint's config, with the assumed value of each key that it lacks.
    pub(crate) fn completed(&self, config: &Json) -> Json {
        let mut config = config.clone();
        if let Json::Object(keys) = &mut config {
            for (key, value) in self.assumed.iter().filter(|(_, value)| !value.is_null()) {
                keys.entry(key).or_insert_with(|| value.clone());
            }
        }
        config
    }
}

/// The fields of a container, and of a shared one, besides its name or its model types.
pub(super) const FIELDS: [&str; 10] = [
    "use",
    "config",
    "assume",
    "require",
    "ignore",
    "tensors",
    "reordered_rows",
    "reordered_columns",
    "written_keys",
    "written_tensors",
];

impl Reader<'_> {
    /// Gives the last program of a lineage the containers that it lists, each laid over its ancestors'.
    pub(super) fn containers(&mut self, lineage: &[Fields]) -> Option<()> {
        let own = lineage.last()?;
        for kind in [ContainerKind::Safetensors, ContainerKind::Gguf] {
            let mut laid = Container::default();
            let mut is_whole = true;
            for tree in lineage.iter().filter_map(|fields| fields.get(kind.name())) {
                is_whole &= self.lay_own(&mut laid, tree, true).is_some();
            }
            if is_whole && own.contains_key(kind.name()) {
                self.program.containers.insert(kind, laid);
            } else if is_whole && kind == ContainerKind::Gguf && !laid.model_types.is_empty() {
                self.program.inherited_gguf = Some(laid);
            }
        }
        let has_mlx = own.contains_key(ContainerKind::Mlx.name());
        let has_base = self.program.containers.contains_key(&ContainerKind::Safetensors);
        let mlx = if has_mlx || has_base { self.mlx(lineage, has_base) } else { None };
        self.program.containers.extend(mlx.map(|mlx| (ContainerKind::Mlx, mlx)));
        if !ContainerKind::ALL.iter().any(|kind| own.contains_key(kind.name())) {
            let missing = Diagnostic::at(self.program.span, "this program has no container");
            return self.fail(missing.help("add `safetensors: (model_types: [..], config: {..})`"));
        }
        Some(())
    }

    /// Each program's `safetensors`, and then its `mlx`, in which a list replaces all that came before it. Unless the last
    /// program `has_base`, its `mlx` must give the model types.
    fn mlx(&mut self, lineage: &[Fields], has_base: bool) -> Option<Container> {
        let mut container = Container::default();
        for (generation, fields) in lineage.iter().enumerate() {
            if let Some(tree) = fields.get(ContainerKind::Safetensors.name()) {
                self.lay_own(&mut container, tree, true)?;
            }
            let Some(tree) = fields.get(ContainerKind::Mlx.name()) else { continue };
            if tree.field("require").is_some() {
                container.require.clear();
            }
            if tree.field("ignore").is_some() {
                container.ignore.clear();
            }
            if tree.field("tensors").is_some() {
                container.rules.clear();
            }
            self.lay_own(&mut container, tree, !has_base && generation + 1 == lineage.len())?;
        }
        Some(container)
    }

    /// Lays a program's own container over `container`.
    fn lay_own(&mut self, container: &mut Container, tree: &Tree, needs_types: bool) -> Option<()> {
        let required = if needs_types { &["model_types"][..] } else { &[] };
        let fields = self.fields(tree, required, &[&["model_types"], &FIELDS[..]].concat())?;
        container.span = tree.span.first_byte();
        if let Some(types) = fields.get("model_types") {
            container.model_types = self.texts(types);
        }
        container.lay(self.container(tree, &fields));
        Some(())
    }

    /// The [`FIELDS`] of a container, laid over the shared ones that it uses.
    pub(super) fn container(&mut self, tree: &Tree, fields: &Fields) -> Container {
        let mut container = Container { span: tree.span.first_byte(), ..Container::default() };
        for name in fields.get("use").map(|names| self.list(names)).unwrap_or_default() {
            let Some(shared) = self.shared_container(name, container.bytes) else { break };
            container.lay(shared);
        }
        container.lay(Container {
            config: fields.get("config").map(|config| self.named_expressions(config)).unwrap_or_default(),
            assumed: fields.get("assume").map(|keys| self.table(keys)).unwrap_or_default(),
            require: fields.get("require").map(|list| self.expressions(list)).unwrap_or_default(),
            ignore: fields.get("ignore").map(|patterns| self.texts(patterns)).unwrap_or_default(),
            rules: fields.get("tensors").map(|rules| self.rules(rules)).unwrap_or_default(),
            reordered_rows: fields.get("reordered_rows").map(|map| self.by_path(map)).unwrap_or_default(),
            reordered_columns: fields.get("reordered_columns").map(|map| self.by_path(map)).unwrap_or_default(),
            written_keys: fields.get("written_keys").map(|map| self.by_path(map)).unwrap_or_default(),
            written_tensors: fields.get("written_tensors").map(|map| self.by_path(map)).unwrap_or_default(),
            bytes: tree.size(),
            ..Container::default()
        });
        container
    }

    /// A copy of a shared container, to be laid over one of so many `bytes`.
    fn shared_container(&mut self, name: &Tree, bytes: usize) -> Option<Container> {
        let name = self.text(name)?;
        let Some(shared) = self.shared_containers.get(&name.text) else {
            let unknown = Diagnostic::at(name.span, format!("there is no shared container `{}`", name.text));
            return self.fail(unknown.suggest(&name.text, self.shared_containers.keys()));
        };
        if self.copied_bytes > limits::COPIED_BYTES {
            // That was reported where it happened.
            return None;
        }
        self.copied_bytes += bytes + shared.bytes;
        if self.copied_bytes > limits::COPIED_BYTES {
            let message = format!("the containers that are used come to more than {} bytes", limits::COPIED_BYTES);
            return self.fail(Diagnostic::at(name.span, message));
        }
        Some(shared.clone())
    }

    /// A map to expressions, from the paths of keys or the endings of tensors' names.
    fn by_path(&mut self, tree: &Tree) -> Vec<(Word, Expr)> {
        self.entries(tree).into_iter().filter_map(|(ending, value)| Some((ending, self.expression(value)?))).collect()
    }

    /// A map of plain data, as a config would have it.
    fn table(&mut self, tree: &Tree) -> Map<String, Json> {
        self.entries(tree).into_iter().filter_map(|(key, value)| Some((key.text, self.data(value)?))).collect()
    }

    fn data(&mut self, tree: &Tree) -> Option<Json> {
        let data = match &tree.kind {
            TreeKind::Text(text) => Some(text.as_str().into()),
            TreeKind::Bare(text) => serde_json::from_str(&text.replace('_', "")).ok(),
            TreeKind::List(items) => Some(items.iter().filter_map(|item| self.data(item)).collect()),
            TreeKind::Map(_) => Some(self.table(tree).into()),
            TreeKind::Record(record) => (record.name.text == "none").then_some(Json::Null),
        };
        data.or_else(|| self.mismatch(tree, "a value as JSON would have it, or `none`"))
    }
}
