//! A program joined with a checkpoint.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use hipc_ir::TensorId;
use hipc_ir::diagnostic::Report;
use hipc_ir::expand::{Facts, expand, link};
use hipc_ir::format::{Float, Format, Row, Weights};
use hipc_ir::graph::{Graph, Tensor};
use hipc_ir::syntax::{Container, Program, Role};

use crate::bind;
use crate::checkpoint::Checkpoint;
use crate::contract::{self, Summary};
use crate::error::Error;
use crate::names::Names;
use crate::random::Random;

pub struct Model {
    pub graph: Arc<Graph>,
    pub weights: Arc<dyn Weights>,
    /// Absent for a bare config, whose weights are random.
    pub summary: Option<Summary>,
}

impl Model {
    /// Expands the program and checks its contract, from headers alone.
    pub fn bind(program: &Program, checkpoint: &Checkpoint) -> Result<Model, Error> {
        Self::bind_after(None, program, checkpoint)
    }

    /// This model with a drafter, which is bound as any model is. The summary is then the drafter's.
    pub fn with_drafter(&self, program: &Program, checkpoint: &Checkpoint) -> Result<Model, Error> {
        let drafter = Self::bind_after(Some(&self.graph), program, checkpoint)?;
        let joined = Joined { parts: [self.weights.clone(), drafter.weights], second: self.graph.tensors.len() };
        Ok(Model { weights: Arc::new(joined), ..drafter })
    }

    fn bind_after(target: Option<&Graph>, program: &Program, checkpoint: &Checkpoint) -> Result<Model, Error> {
        let no_container =
            || Error::file(&checkpoint.origin, format!("the program has no `{}` container", checkpoint.kind));
        let container = program.containers.get(&checkpoint.kind).ok_or_else(no_container)?;
        let catalog = checkpoint.catalog.as_ref();
        let names = Names::new(&container.rules, catalog);
        let graph = Arc::new(expand_for(target, program, container, checkpoint, &names)?);
        let Some(catalog) = catalog else {
            let float = match ["dtype", "torch_dtype"].iter().find_map(|key| checkpoint.config[key].as_str()) {
                Some("float32") => Float::F32,
                Some("float16") => Float::F16,
                _ => Float::Bf16,
            };
            let weights = Arc::new(Random::new(graph.clone(), Format::Float(float)));
            return Ok(Model { weights, graph, summary: None });
        };
        let own = &graph.tensors[graph.first_own_tensor()..];
        let is_head = program.role() == Role::Head;
        let absent = |tensor: &Tensor| bind::stored_shape(&names, catalog, &tensor.name).is_none();
        if let Some(first) = own.first().filter(|_| is_head && own.iter().all(absent)) {
            let cause = format!("it has no draft head: there is no `{}`", names.in_file(&first.name));
            return Err(Error::file(checkpoint.path(), cause));
        }
        let (binding, summary) = contract::check(&graph, checkpoint, catalog, &names, is_head)?;
        Ok(Model { graph, weights: Arc::new(binding), summary: Some(summary) })
    }
}

/// A target's weights, and from the tensor `second` on its drafter's.
struct Joined {
    parts: [Arc<dyn Weights>; 2],
    second: usize,
}

impl Joined {
    fn part(&self, tensor: TensorId) -> &dyn Weights {
        &*self.parts[usize::from(tensor.0 >= self.second)]
    }
}

impl Weights for Joined {
    fn format(&self, tensor: TensorId) -> Format {
        self.part(tensor).format(tensor)
    }

    fn read(&self, tensor: TensorId, row: usize, out: &mut Row) {
        self.part(tensor).read(tensor, row, out);
    }

    fn release(&self, tensor: TensorId, rows: Range<usize>) {
        self.part(tensor).release(tensor, rows);
    }
}

pub(crate) fn expand_for(
    target: Option<&Graph>,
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
    let expanded =
        target.map_or_else(|| expand(program, container, &facts), |target| link(target, program, container, &facts));
    expanded.map_err(|mut report| {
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
