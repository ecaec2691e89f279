//! A program joined with a checkpoint.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use hipc_ir::TensorId;
use hipc_ir::diagnostic::Report;
use hipc_ir::encoder::{Encodes, Sight};
use hipc_ir::expand::{Facts, ImagePlan, Size, expand, link, plan_image};
use hipc_ir::format::{Float, Format, Row, Weights};
use hipc_ir::graph::{Graph, Tensor};
use hipc_ir::syntax::{Container, Program, Role};

use crate::bind;
use crate::catalog::Catalog;
use crate::checkpoint::Checkpoint;
use crate::contract::{self, Summary};
use crate::error::Error;
use crate::keys::Unread;
use crate::names::Names;
use crate::random::Random;
use crate::sorted::sort_inputs;
use crate::transposed::Transposer;

/// A program's graph, with the weights of its tensors.
pub struct Model {
    pub graph: Arc<Graph>,
    pub weights: Arc<dyn Weights>,
    /// Absent for a bare config, whose weights are random.
    pub summary: Option<Summary>,
}

/// What a program is expanded for.
#[derive(Clone, Copy)]
pub(crate) enum Use<'a> {
    /// To run as a model, perhaps in a context that the user has asked for, or with a tower's rows.
    Alone {
        context: Option<usize>,
        sight: Option<&'a Sight>,
    },
    Drafting {
        target: &'a Graph,
    },
    /// Only to see how much of a checkpoint it explains, whatever its requirements say.
    Survey,
}

impl Model {
    /// Expands the program and checks its contract, from headers alone.
    pub fn bind(program: &Program, checkpoint: &Checkpoint) -> Result<Model, Error> {
        Self::bind_for(None, program, checkpoint)
    }

    /// The same for a context that the user has asked for, by which a program may choose its frequencies.
    pub fn bind_for(context: Option<usize>, program: &Program, checkpoint: &Checkpoint) -> Result<Model, Error> {
        Self::bind_as(Use::Alone { context, sight: None }, program, checkpoint)
    }

    /// The same for a decoder that is to take a tower's rows.
    pub fn bind_seeing(
        sight: &Sight,
        context: Option<usize>,
        program: &Program,
        checkpoint: &Checkpoint,
    ) -> Result<Model, Error> {
        Self::bind_as(Use::Alone { context, sight: Some(sight) }, program, checkpoint)
    }

    /// This model with a drafter, which is bound as any model is. The summary is then the drafter's.
    pub fn with_drafter(&self, program: &Program, checkpoint: &Checkpoint) -> Result<Model, Error> {
        let drafter = Self::bind_as(Use::Drafting { target: &self.graph }, program, checkpoint)?;
        let joined = Joined {
            target: self.weights.clone(),
            drafter: drafter.weights,
            first_of_drafter: self.graph.tensors.len(),
        };
        Ok(Model { weights: Arc::new(joined), ..drafter })
    }

    /// Whether a pass has added tensors to those of the checkpoint, for an adapter or for act-order.
    pub fn is_amended(&self) -> bool {
        let own = self.graph.tensors.len() - self.graph.first_own_tensor();
        self.summary.as_ref().is_some_and(|summary| summary.stored_names.len() < own)
    }

    /// What the checkpoint has and the model leaves aside: keys of its config, and weights in other files. With
    /// them come a variant's entries that nothing uses. `program`
    /// and `checkpoint` are those that were bound last.
    pub fn warnings(&self, program: &Program, checkpoint: &Checkpoint) -> Vec<String> {
        let container = &program.containers[&checkpoint.kind];
        if program.role() == Role::Tower {
            // Its config and its files are mostly its decoder's, which answers for them.
            return program.unused_entries(container).into_iter().chain(checkpoint.lack_of_processor()).collect();
        }
        let keys = Unread::new(container, checkpoint, &self.graph.keys_read).warning();
        let is_embedder = self.graph.encodes == Some(Encodes::Text { pairs: false });
        let modules = if is_embedder { checkpoint.lack_of_modules() } else { None };
        let files = checkpoint.oddities().chain(checkpoint.weights_left_aside()).chain(modules);
        keys.into_iter().chain(program.unused_entries(container)).chain(files).collect()
    }

    fn bind_as(used: Use, program: &Program, checkpoint: &Checkpoint) -> Result<Model, Error> {
        let Some(container) = program.containers.get(&checkpoint.kind) else {
            return Err(Error::file(&checkpoint.origin, format!("the program has no `{}` container", checkpoint.kind)));
        };
        let catalog = checkpoint.catalog.as_ref();
        let names = Names::new(&container.rules, catalog);
        let graph = Arc::new(expand_for(used, program, container, checkpoint, &names)?);
        let is_head = program.role() == Role::Head;
        // A head or a tower shares the config of the model that it serves, which has answered for its keys.
        if !is_head && program.role() != Role::Tower {
            Unread::new(container, checkpoint, &graph.keys_read).refuse()?;
        }
        let Some(catalog) = catalog else {
            let format = Format::Float(declared_float(checkpoint));
            let weights = Arc::new(Random::new(graph.clone(), format));
            return Ok(Model { weights, graph, summary: None });
        };
        if is_head {
            require_head(&graph, checkpoint, catalog, &names)?;
        }
        let (binding, summary) = contract::check(&graph, checkpoint, catalog, &names, is_head)?;
        let sorted = binding.sorted();
        let changes = sort_inputs(&graph, &sorted).map_err(|cause| Error::file(checkpoint.path(), cause))?;
        let weights = Arc::new(Transposer::new(Arc::new(binding), graph.clone(), sorted));
        let (graph, weights) = if changes.is_empty() { (graph, weights as _) } else { changes.apply(weights) };
        Ok(Model { graph, weights, summary: Some(summary) })
    }
}

/// The float in which a config says that its weights are stored, or else bf16.
fn declared_float(checkpoint: &Checkpoint) -> Float {
    let config = &checkpoint.config;
    match config["dtype"].as_str().or(config["torch_dtype"].as_str()) {
        Some("float32") => Float::F32,
        Some("float16") => Float::F16,
        _ => Float::Bf16,
    }
}

/// Refuses a checkpoint that has none of a draft head's tensors. One line then says more than a list of them all.
fn require_head(graph: &Graph, checkpoint: &Checkpoint, catalog: &Catalog, names: &Names) -> Result<(), Error> {
    let own = &graph.tensors[graph.first_own_tensor()..];
    let absent = |tensor: &Tensor| bind::stored_shape(names, catalog, &tensor.name).is_none();
    if let Some(first) = own.first()
        && own.iter().all(absent)
    {
        let cause = format!("it has no draft head: there is no `{}`", names.in_file(&first.name));
        return Err(Error::file(checkpoint.path(), cause));
    }
    Ok(())
}

/// The weights of a target and of its drafter, as one set.
struct Joined {
    target: Arc<dyn Weights>,
    drafter: Arc<dyn Weights>,
    /// The id of the drafter's first tensor. All before it are the target's.
    first_of_drafter: usize,
}

impl Joined {
    fn part(&self, tensor: TensorId) -> &dyn Weights {
        if tensor.0 < self.first_of_drafter { &*self.target } else { &*self.drafter }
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

    fn changed_file(&self) -> Option<&Path> {
        self.target.changed_file().or_else(|| self.drafter.changed_file())
    }
}

/// Expands a program with a checkpoint's config and stored shapes.
pub(crate) fn expand_for(
    used: Use,
    program: &Program,
    container: &Container,
    checkpoint: &Checkpoint,
    names: &Names,
) -> Result<Graph, Report> {
    with_facts(checkpoint, names, |facts| match used {
        Use::Drafting { target } => link(target, program, container, &facts),
        Use::Survey => expand(program, container, &Facts { is_tolerant: true, ..facts }),
        Use::Alone { context, sight } => expand(program, container, &Facts { context, sight, ..facts }),
    })
    .map_err(|Unexpanded { report, absent }| explain(report, checkpoint, names, &absent))
}

impl Checkpoint {
    /// What a `tower` that has been bound to this checkpoint does with an image of this size.
    pub fn plan_image(&self, tower: &Program, size: Size) -> Result<ImagePlan, Error> {
        let container = &tower.containers[&self.kind];
        let names = Names::new(&container.rules, self.catalog.as_ref());
        let plan = with_facts(self, &names, |facts| plan_image(tower, container, &facts, size));
        Ok(plan.map_err(|unexpanded| unexpanded.report)?)
    }
}

/// Why a program could not be evaluated.
struct Unexpanded {
    report: Report,
    /// The tensors that it asked about and did not find.
    absent: BTreeSet<String>,
}

/// Lends `evaluate` what a program may ask of a checkpoint.
fn with_facts<T>(
    checkpoint: &Checkpoint,
    names: &Names,
    evaluate: impl FnOnce(Facts) -> Result<T, Report>,
) -> Result<T, Unexpanded> {
    let catalog = checkpoint.catalog.as_ref();
    let absent = RefCell::new(BTreeSet::new());
    let stored = |name: &str| {
        let shape = bind::stored_shape(names, catalog?, name);
        if shape.is_none() {
            absent.borrow_mut().insert(name.to_owned());
        }
        shape
    };
    let differ = |one: &str, other: &str| catalog.is_some_and(|catalog| bind::differ(names, catalog, one, other));
    let origin = checkpoint.config_files();
    let facts = Facts { stored: &stored, differ: &differ, ..Facts::of_config(&checkpoint.config, &origin) };
    evaluate(facts).map_err(|report| Unexpanded { report, absent: absent.take() })
}

/// Adds what the checkpoint may have to do with a failed expansion. `absent` names the tensors that the program asked
/// about and did not find.
fn explain(report: Report, checkpoint: &Checkpoint, names: &Names, absent: &BTreeSet<String>) -> Report {
    let mut text = String::new();
    // A shard that is not there explains more than what follows from its absence, so the files' faults come first.
    if let Some(catalog) = &checkpoint.catalog {
        for fault in &catalog.faults {
            text += &format!("error: {fault}\n\n");
        }
    }
    let origin = checkpoint.origin.to_string_lossy();
    text += &format!("{report}\n\nerror: the program cannot be expanded for {origin}");
    // A size that the program takes from a tensor is `none` if that tensor is missing.
    if !absent.is_empty() {
        let asked: Vec<_> = absent.iter().take(4).map(|name| format!("`{}`", names.in_file(name))).collect();
        text += &format!("\nnote: the program looked for {}, which the checkpoint lacks", asked.join(" and "));
    }
    Report(text)
}
