//! Reads the values that another engine has recorded, and matches their names to a program's landmarks.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Result, bail, ensure};
use hipc_arch::names;
use hipc_ir::graph::Graph;
use hipc_ir::syntax::{ContainerKind, Rule};
use hipc_runtime::Loaded;

use super::landmarks::{Kind, LOGITS, Landmark};
use super::tensor_file::Reader;
use super::trace::Trace;

/// How the names of a trail's tensors start.
pub const TRAIL: &str = "trail.";

/// A dump, as far as it has the values of a program.
pub struct Dump {
    pub trace: Trace,
    /// Each of the dump's values by its own name, with the landmarks that it has gone to. Some have none.
    pub values: BTreeMap<String, Vec<String>>,
}

/// What the reading of one dump needs at hand.
struct Reading<'a> {
    file: &'a Reader,
    graph: &'a Graph,
    /// transformers names its modules as a safetensors file does.
    rules: &'a [Rule],
    landmarks: HashMap<&'a str, &'a Landmark>,
    trace: Trace,
}

/// The layer of a residual's name, `hidden.<i>`.
fn layer_named(name: &str) -> Option<usize> {
    name.strip_prefix("hidden.")?.parse().ok()
}

/// A name without the prefix of its model: from its layer's number on or, if it has none, its module's own name.
fn without_prefix(name: &str) -> String {
    let segments = Vec::from_iter(name.split('.'));
    let own = segments.len().saturating_sub(if name.ends_with(".input") { 2 } else { 1 });
    let first = segments.iter().position(|segment| segment.parse::<usize>().is_ok()).unwrap_or(own);
    segments[first..].join(".")
}

/// The names that are the only ones of their kind without their prefixes, by what is left of them.
fn unique_without_prefix<'a>(names: impl Iterator<Item = &'a str>) -> HashMap<String, &'a str> {
    let mut groups = HashMap::<String, Vec<&str>>::new();
    for name in names {
        groups.entry(without_prefix(name)).or_default().push(name);
    }
    groups.into_iter().filter(|(_, names)| names.len() == 1).map(|(rest, names)| (rest, names[0])).collect()
}

impl Dump {
    /// Reads a dump of so many tokens, and refuses one that is not of this model.
    pub fn read(file: &Reader, loaded: &Loaded, landmarks: &[Landmark], tokens: usize) -> Result<Self> {
        // A dump without logits is refused.
        file.info(LOGITS)?;
        let mut trace = Trace { tokens, ..Trace::default() };
        if file.header.info("columns").is_some() {
            let ids = file.integers("columns", 0..file.elements("columns")?)?;
            trace.columns = Some(loaded.tokens(&ids, &file.path)?);
        }
        let container = loaded.definition.containers.get(&ContainerKind::Safetensors);
        let mut reading = Reading {
            file,
            graph: &loaded.model.graph,
            rules: container.map_or(&[][..], |container| &container.rules[..]),
            landmarks: landmarks.iter().map(|landmark| (landmark.name.as_str(), landmark)).collect(),
            trace,
        };
        let mut values = BTreeMap::new();
        for stored in BTreeSet::from_iter(file.header.tensors().into_keys()) {
            let is_value = file.float(&stored).is_ok() || stored.ends_with(".chosen");
            if is_value && !stored.starts_with(TRAIL) {
                let taken = reading.by_name(&stored)?;
                values.insert(stored, taken);
            }
        }
        reading.by_ending(&mut values)?;
        reading.require_last_layer()?;
        Ok(Self { trace: reading.trace, values })
    }

    /// Whether it has more than residuals and logits.
    pub fn has_modules(&self) -> bool {
        self.values.keys().any(|name| name.ends_with(".input"))
    }
}

impl Reading<'_> {
    /// Takes a value under the name that the program's rules give it. Gives the landmarks that it has gone to.
    fn by_name(&mut self, stored: &str) -> Result<Vec<String>> {
        let path = self.file.path.display();
        let layers = self.graph.hidden.len();
        let layer = layer_named(stored);
        ensure!(
            layer.is_none_or(|layer| layer < layers),
            "{path} is of another model: it has `{stored}`, but this one has {layers} layers"
        );
        let name = match names::in_program(self.rules, stored) {
            _ if layer.is_some() || stored == LOGITS => stored.to_owned(),
            Ok(name) => name,
            Err(_skipped) => return Ok(Vec::new()),
        };
        if let Some(&landmark) = self.landmarks.get(name.as_str()) {
            self.require_shape(stored, landmark)?;
        }
        self.take(stored, &name)
    }

    /// Takes the values that are left by the ends of their names, since a family's modules may have another prefix than
    /// its files' tensors.
    fn by_ending(&mut self, values: &mut BTreeMap<String, Vec<String>>) -> Result<()> {
        let mut left = BTreeMap::new();
        for (stored, _) in values.iter().filter(|(_, taken)| taken.is_empty()) {
            if let Ok(name) = names::in_program(self.rules, stored) {
                left.insert(name, stored.clone());
            }
        }
        let is_free =
            |landmark: &&Landmark| landmark.kind != Kind::Outer && !self.trace.values.contains_key(&landmark.name);
        let free = self.landmarks.values().copied().filter(is_free);
        let ours = unique_without_prefix(free.map(|landmark| landmark.name.as_str()));
        for (ending, name) in unique_without_prefix(left.keys().map(String::as_str)) {
            if let Some(own) = ours.get(&ending) {
                let stored = &left[name];
                values.insert(stored.clone(), self.take(stored, own)?);
            }
        }
        Ok(())
    }

    /// The elements in one row of the dump's value for a landmark.
    fn width(&self, landmark: &Landmark) -> usize {
        match &self.trace.columns {
            Some(columns) if landmark.name == LOGITS => columns.len(),
            _ => landmark.width(self.graph),
        }
    }

    /// Another shape is an error for a residual, the logits or a linear's output. Any other value may just be laid out
    /// differently.
    fn require_shape(&self, stored: &str, landmark: &Landmark) -> Result<()> {
        let path = self.file.path.display();
        let tokens = self.trace.tokens;
        let width = self.width(landmark);
        let (found_rows, found_width) = self.file.table(stored, tokens)?;
        let is_outer = landmark.kind == Kind::Outer;
        if is_outer && found_rows != tokens {
            bail!("{path} is of another length: `{stored}` has {found_rows} rows for {tokens} tokens");
        }
        let is_linear = self.graph.tensors.iter().any(|tensor| tensor.name == landmark.name && tensor.shape.len() == 2);
        if (is_outer || is_linear) && (found_rows, found_width) != (tokens, width) {
            bail!("{path} is of another model: `{stored}` is {found_width} wide, and this model's is {width}");
        }
        Ok(())
    }

    /// Puts a value into the trace under `name` or, if the program cuts that module apart, under the names of the parts.
    /// Gives those names, or none if the shapes do not fit.
    fn take(&mut self, stored: &str, name: &str) -> Result<Vec<String>> {
        let mut names = match names::parts(self.rules, name) {
            Some(parts) if !self.landmarks.contains_key(name) => parts,
            _ => vec![name.to_owned()],
        };
        // All parts have the same input.
        if name.ends_with(".input") {
            names.truncate(1);
        }
        let parts = names.iter().map(|name| self.landmarks.get(name.as_str()).copied());
        let Some(parts) = parts.collect::<Option<Vec<_>>>() else { return Ok(Vec::new()) };
        let rows = parts[0].rows(self.trace.tokens);
        let (found_rows, found_width) = self.file.table(stored, rows)?;
        if found_rows != rows {
            return Ok(Vec::new());
        }
        // Another count of experts is a difference to report.
        if parts[0].kind == Kind::Chosen {
            let ids = self.file.integers(stored, 0..rows * found_width)?;
            self.trace.values.insert(name.to_owned(), ids.into_iter().map(|id| id as f32).collect());
            return Ok(names);
        }
        let widths = Vec::from_iter(parts.iter().map(|part| self.width(part)));
        if found_width == 0 || found_width != widths.iter().sum::<usize>() {
            return Ok(Vec::new());
        }
        let values = self.file.floats(stored, 0..rows * found_width)?;
        let mut first = 0;
        for (name, width) in names.iter().zip(widths) {
            let columns = values.chunks(found_width).flat_map(|row| &row[first..first + width]);
            self.trace.values.insert(name.clone(), columns.copied().collect());
            first += width;
        }
        Ok(names)
    }

    /// A dump of residuals alone may keep a sample of the layers. One with modules has them all.
    fn require_last_layer(&self) -> Result<()> {
        let has_modules = self.trace.values.keys().any(|name| name.ends_with(".input"));
        if has_modules && let Some(last) = self.graph.hidden.len().checked_sub(1) {
            let last = format!("hidden.{last}");
            let path = self.file.path.display();
            ensure!(self.trace.values.contains_key(&last), "{path} is of another model: it has no `{last}`");
        }
        Ok(())
    }
}
