//! A program joined with a checkpoint.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use hipc_ir::diagnostic::Report;
use hipc_ir::expand::{Facts, expand};
use hipc_ir::format::{Float, Format, Weights};
use hipc_ir::graph::Graph;
use hipc_ir::syntax::{Container, Program};

use crate::names::Names;
use crate::{Checkpoint, Error, Random, Summary, bind, contract};

pub struct Model {
    pub graph: Arc<Graph>,
    pub weights: Arc<dyn Weights>,
    /// Absent for a bare config, whose weights are random.
    pub summary: Option<Summary>,
}

impl Model {
    /// Expands the program and checks its contract, from headers alone.
    pub fn bind(program: &Program, checkpoint: &Checkpoint) -> Result<Model, Error> {
        let no_container =
            || Error::file(&checkpoint.origin, format!("the program has no `{}` container", checkpoint.kind));
        let container = program.containers.get(&checkpoint.kind).ok_or_else(no_container)?;
        let catalog = checkpoint.catalog.as_ref();
        let names = Names::new(&container.rules, catalog);
        let graph = Arc::new(expand_for(program, container, checkpoint, &names)?);
        let Some(catalog) = catalog else {
            let float = match ["dtype", "torch_dtype"].iter().find_map(|key| checkpoint.config[key].as_str()) {
                Some("float32") => Float::F32,
                Some("float16") => Float::F16,
                _ => Float::Bf16,
            };
            return Ok(Model {
                weights: Arc::new(Random::new(graph.clone(), Format::Float(float))),
                graph,
                summary: None,
            });
        };
        let (binding, summary) = contract::check(&graph, checkpoint, catalog, &names)?;
        Ok(Model { graph, weights: Arc::new(binding), summary: Some(summary) })
    }
}

pub(crate) fn expand_for(
    program: &Program,
    container: &Container,
    checkpoint: &Checkpoint,
    names: &Names,
) -> Result<Graph, Report> {
    let catalog = checkpoint.catalog.as_ref();
    let absent = RefCell::new(BTreeSet::new());
    let stored = |name: &str| {
        let shape = bind::stored_shape(names, catalog?, name);
        absent.borrow_mut().extend(shape.is_none().then(|| name.to_owned()));
        shape
    };
    let facts = Facts { config: &checkpoint.config, origin: &checkpoint.origin.to_string_lossy(), stored: &stored };
    expand(program, container, &facts).map_err(|mut report| {
        // A shard that is not there explains more than what follows from its absence.
        let faults = catalog.iter().flat_map(|catalog| &catalog.faults).map(|fault| format!("error: {fault}\n\n"));
        report.0 = format!(
            "{}{report}\n\nerror: the program cannot be expanded for {}",
            String::from_iter(faults),
            facts.origin
        );
        // A size that the program takes from a tensor is `none` if that tensor is missing.
        let asked = Vec::from_iter(absent.borrow().iter().take(4).map(|name| format!("`{}`", names.in_file(name))));
        report
            .0
            .extend((!asked.is_empty()).then(|| {
                format!("\nnote: the program looked for {}, which the checkpoint lacks", asked.join(" and "))
            }));
        report
    })
}
