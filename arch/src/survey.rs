//! How much of a checkpoint a program explains, for choosing where a new program should start.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use hipc_ir::graph::Graph;
use hipc_ir::syntax::{Program, Role};
use rayon::prelude::*;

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
    /// Its requirements that the config does not meet.
    pub requirements: Vec<String>,
    /// Tensors that no step uses, with their shapes.
    pub unexpected: Vec<String>,
    /// Tensors that steps need and the checkpoint lacks, or has in another shape.
    pub unmet: Vec<String>,
    /// Config keys that it never mentions, with their values.
    pub keys: Vec<String>,
    /// How many characters the model type shares, from its start, with one that the program lists.
    likeness: usize,
}

/// How far a program is from a checkpoint. Each field counts only among programs that are equal in those before it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Distance {
    is_unlisted: bool,
    tensors: usize,
    /// Unread keys, unmet requirements and a refusal.
    objections: usize,
    likeness: Reverse<usize>,
    /// Of programs that explain as much, the one with the most variants is the plainest.
    variants: Reverse<usize>,
}

/// Model types that share fewer characters than this do so by chance.
const LEAST_LIKENESS: usize = 3;

impl Survey {
    /// The built-in program that leaves the least unexplained.
    pub fn nearest(checkpoint: &Checkpoint) -> Result<Survey, Error> {
        let survey = |name| {
            let program = programs::load(name)?;
            Ok((Self::new(name, &program, checkpoint), program.parent))
        };
        let surveyed = Vec::from_iter(hipc_programs::names()).into_par_iter().map(survey);
        let (all, parents): (Vec<_>, Vec<_>) = surveyed.collect::<Result<Vec<_>, Error>>()?.into_iter().unzip();
        let variants = |name: &str| parents.iter().filter(|parent| parent.as_deref() == Some(name)).count();
        let stored = checkpoint.catalog.as_ref().map_or(0, |catalog| catalog.tensors.len());
        let distance = |survey: &Survey| survey.distance(stored, variants(survey.program));
        let nearest = all.into_iter().flatten().min_by_key(distance);
        nearest.ok_or_else(|| Error::file(&checkpoint.origin, "no built-in program reads such files"))
    }

    /// The checkpoint has `stored` tensors. A program that cannot be expanded is taken to explain half of them.
    fn distance(&self, stored: usize, variants: usize) -> Distance {
        let is_refused = self.refusal.is_some();
        Distance {
            is_unlisted: !self.listed,
            tensors: if is_refused { stored.div_ceil(2).max(1) } else { self.unexpected.len() + self.unmet.len() },
            objections: self.keys.len() + self.requirements.len() + usize::from(is_refused),
            likeness: Reverse(if self.likeness < LEAST_LIKENESS { 0 } else { self.likeness }),
            variants: Reverse(variants),
        }
    }

    /// There is none for a drafter, or for a program that does not read the checkpoint's kind of file.
    fn new(name: &'static str, program: &Program, checkpoint: &Checkpoint) -> Option<Survey> {
        if program.role() != Role::Model {
            return None;
        }
        let container = program.containers.get(&checkpoint.kind)?;
        let model_type = checkpoint.model_types.first().cloned().unwrap_or_default();
        let listed = container.model_types.contains(&model_type);
        let shared = |own: &String| own.chars().zip(model_type.chars()).take_while(|(a, b)| a == b).count();
        let likeness = container.model_types.iter().map(shared).max().unwrap_or(0);
        let mut survey = Survey { program: name, listed, likeness, ..Survey::default() };
        let names = Names::new(&container.rules, checkpoint.catalog.as_ref());
        let mut keys_read = BTreeSet::new();
        match model::expand_for(Use::Survey, program, container, checkpoint, &names) {
            Ok(graph) => {
                survey.compare_tensors(&graph, checkpoint, &names);
                survey.requirements = graph.unmet_requirements;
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
