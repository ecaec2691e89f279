//! How much of a checkpoint a program explains, for choosing where a new program should start.

use hipc_ir::graph::Graph;
use hipc_ir::syntax::{Container, ContainerKind, Program, Role};
use serde_json::Value;

use crate::bind::Binder;
use crate::checkpoint::Checkpoint;
use crate::contract::is_optional;
use crate::error::Error;
use crate::model;
use crate::names::{Names, has_prefix};
use crate::programs;

/// Config keys that have no effect on a forward.
const BOOKKEEPING: [&str; 12] = [
    "architectures",
    "model_type",
    "dtype",
    "torch_dtype",
    "transformers_version",
    "use_cache",
    "initializer_range",
    "auto_map",
    "_name_or_path",
    "quantization",
    "pretraining_tp",
    "output_router_logits",
];
/// The endings of more such keys.
const BOOKKEEPING_ENDINGS: [&str; 6] = ["_token_id", "_token_index", "dropout", "_pdrop", "_config", "_loss_coef"];

/// What one built-in program leaves unexplained in a checkpoint.
#[derive(Debug, Default)]
pub struct Survey {
    pub program: &'static str,
    /// Whether the program lists the model type.
    pub listed: bool,
    /// Why it cannot be expanded for this config, in which case tensors were not compared.
    pub refusal: Option<String>,
    /// Tensors that no step uses, with their shapes.
    pub unexpected: Vec<String>,
    /// Tensors that steps need and the checkpoint lacks, or has in another shape.
    pub unmet: Vec<String>,
    /// Config keys that it never mentions, with their values.
    pub keys: Vec<String>,
}

impl Survey {
    /// The built-in program that leaves the least unexplained.
    pub fn nearest(checkpoint: &Checkpoint) -> Result<Survey, Error> {
        let mut all = Vec::new();
        for name in hipc_programs::names() {
            let program = programs::load(name)?;
            if let Some(survey) = Self::new(name, &program, checkpoint) {
                all.push(survey);
            }
        }
        let nearest = all.into_iter().min_by_key(Self::distance);
        nearest.ok_or_else(|| Error::file(&checkpoint.origin, "no built-in program reads such files"))
    }

    /// Orders surveys from the nearest. Each part counts only among surveys that are equal in those before it.
    fn distance(&self) -> (bool, bool, usize, usize) {
        let tensors = self.unexpected.len() + self.unmet.len();
        (!self.listed, self.refusal.is_some(), tensors, self.keys.len())
    }

    /// There is none for a drafter, or for a program that does not read the checkpoint's kind of file.
    fn new(name: &'static str, program: &Program, checkpoint: &Checkpoint) -> Option<Survey> {
        if program.role() != Role::Model {
            return None;
        }
        let container = program.containers.get(&checkpoint.kind)?;
        let listed = checkpoint.model_types.first().is_some_and(|found| container.model_types.contains(found));
        let keys = unmentioned_keys(container, checkpoint);
        let mut survey = Survey { program: name, listed, keys, ..Survey::default() };
        let names = Names::new(&container.rules, checkpoint.catalog.as_ref());
        match model::expand_for(None, program, container, checkpoint, &names) {
            Ok(graph) => survey.compare_tensors(&graph, checkpoint, &names),
            Err(report) => survey.refusal = Some(report.0),
        }
        Some(survey)
    }

    /// Fills `unmet` and `unexpected`. A bare config has no tensors to compare.
    fn compare_tensors(&mut self, graph: &Graph, checkpoint: &Checkpoint, names: &Names) {
        let Some(catalog) = &checkpoint.catalog else { return };
        let mut binder = Binder::new(graph, names, catalog, &checkpoint.scheme);
        for tensor in &graph.tensors {
            if let Err(problems) = binder.bind(tensor) {
                self.unmet.extend(problems.iter().filter_map(|problem| problem.message()));
            }
        }
        for (name, file) in &names.files {
            let explained = binder.claimed.contains(name.as_str()) || is_optional(graph, name);
            if !explained && let Some(stored) = catalog.tensors.get(*file) {
                self.unexpected.push(format!("{file} {:?}", stored.shape));
            }
        }
    }
}

/// The config's keys that may matter and that the container never mentions, each with the start of its value.
fn unmentioned_keys(container: &Container, checkpoint: &Checkpoint) -> Vec<String> {
    let paths = container.keys();
    let mut keys = Vec::new();
    for (key, value) in leaves(&checkpoint.config, checkpoint.kind == ContainerKind::Gguf) {
        // To mention a table is to mention its entries, and the other way round.
        let mentioned = paths.iter().any(|path| has_prefix(&key, path) || has_prefix(path, &key));
        if mentioned || is_bookkeeping(&key) || value.is_null() {
            continue;
        }
        let shown: String = value.to_string().chars().take(80).collect();
        keys.push(format!("{key} = {shown}"));
    }
    keys
}

fn is_bookkeeping(key: &str) -> bool {
    BOOKKEEPING.contains(&key) || BOOKKEEPING_ENDINGS.iter().any(|ending| key.ends_with(ending))
}

/// A config's entries. With `nested`, a table's entries stand in its place, under dotted keys.
fn leaves(config: &Value, nested: bool) -> Vec<(String, &Value)> {
    let Some(table) = config.as_object() else { return Vec::new() };
    let mut entries = Vec::new();
    for (key, value) in table {
        if nested && value.is_object() {
            for (inner, leaf) in leaves(value, true) {
                entries.push((format!("{key}.{inner}"), leaf));
            }
        } else {
            entries.push((key.clone(), value));
        }
    }
    entries
}
