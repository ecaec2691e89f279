//! How much of a checkpoint a program explains, for choosing where a new program should start.

use std::collections::BTreeSet;

use hipc_ir::graph::Graph;
use hipc_ir::syntax::{Program, Role};

use crate::bind::Binder;
use crate::checkpoint::Checkpoint;
use crate::contract::is_optional;
use crate::error::Error;
use crate::keys::Unread;
use crate::model::{self, Use};
use crate::names::Names;
use crate::programs;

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
        let mut survey = Survey { program: name, listed, ..Survey::default() };
        let names = Names::new(&container.rules, checkpoint.catalog.as_ref());
        let mut keys_read = BTreeSet::new();
        match model::expand_for(Use::Alone { context: None }, program, container, checkpoint, &names) {
            Ok(graph) => {
                survey.compare_tensors(&graph, checkpoint, &names);
                keys_read = graph.keys_read;
            }
            Err(report) => survey.refusal = Some(report.0),
        }
        survey.keys = Unread::new(container, checkpoint, &keys_read).outside_mentioned_tables(container);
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
