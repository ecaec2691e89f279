//! A checkpoint as a GGUF file would hold it. All of that follows from the program's `gguf` container.

mod align;
mod draft;
mod listing;
mod weights;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hipc_ir::expand::{Facts, FileFacts, expand, written};
use hipc_ir::graph::{Graph, Reordered};
use hipc_ir::syntax::{Container, ContainerKind, Program, ends_in};
use hipc_ir::{NodeId, TensorId};
use serde_json::{Map, Value};

pub use self::draft::Draft;
pub use self::listing::{FileTensor, Role};
use self::weights::Converted;
pub use self::weights::Origin;
use crate::checkpoint::Checkpoint;
use crate::error::Error;
use crate::model::Model;
use crate::names::{Names, has_prefix};
use crate::{bind, gguf, known, programs};

/// The keys of a GGUF file that say how it was stored, and so do not hold for another.
const OF_ONE_FILE: [&str; 4] = ["split", "quantize", "general.alignment", "general.file_type"];

/// A GGUF file that has not been written, and whose matrices have no types yet.
pub struct Conversion {
    /// What the file would load as, if nothing were rounded.
    pub model: Model,
    /// Those of the architecture or, for a source in GGUF, all.
    pub keys: Map<String, Value>,
    pub tensors: Vec<FileTensor>,
    /// Whether rows have moved, or needed to. Then only a run shows that `model` gives the source's logits.
    pub needs_a_run: bool,
    /// Absent where the file's graph is the source's own.
    origins: Option<HashMap<TensorId, Origin>>,
    /// The program that reads the file's architecture, if that is not the source's own.
    reader: Option<Program>,
}

impl Conversion {
    /// `model` is the program, bound to the checkpoint's weights. It is refused by name if no GGUF file would load as the same.
    /// `folders` are those in which `auto` looks for programs.
    pub fn new(program: &Program, checkpoint: &Checkpoint, model: &Model, folders: &[PathBuf]) -> Result<Self, Error> {
        let conversion = match program.gguf_to_write() {
            _ if model.is_amended() => {
                Err("it has an adapter, or columns that a quantizer has sorted (act-order)".into())
            }
            None => Err("the program has no `gguf` container".into()),
            Some(gguf) if checkpoint.kind == ContainerKind::Gguf => Self::of_gguf(gguf, checkpoint, model),
            Some(gguf) => Self::derived(program, gguf, checkpoint, model, folders),
        };
        conversion.map_err(|cause| Error::file(checkpoint.path(), format!("it cannot be written as GGUF: {cause}")))
    }

    /// The program's tensors that get a type, which is all but the exact ones.
    pub fn matrices(&self) -> impl Iterator<Item = TensorId> {
        self.tensors.iter().filter(|tensor| tensor.role != Role::Exact).flat_map(FileTensor::holds)
    }

    /// The source's matrix that one of the file's comes from.
    pub fn origin(&self, matrix: TensorId) -> Origin {
        self.origins.as_ref().map_or(Origin { tensor: matrix, order: Reordered::default() }, |origins| origins[&matrix])
    }

    /// Opens the file once it has been written. It must give the graph that was checked. `program` is the source's.
    pub fn open_written(&self, program: &Program, path: &Path) -> Result<Model, Error> {
        let written = Model::bind(self.reader.as_ref().unwrap_or(program), &Checkpoint::open(path)?)?;
        let [found, expected] = [&written.graph, &self.model.graph];
        let is_same = |id: NodeId| found[id].op == expected[id].op && found[id].inputs == expected[id].inputs;
        if found.node_count() != expected.node_count() || !found.ids().all(is_same) {
            return Err(Error::file(path, "its tensors make the program take other steps than were checked"));
        }
        Ok(written)
    }

    fn of_gguf(gguf: &Container, checkpoint: &Checkpoint, model: &Model) -> Result<Self, String> {
        let catalog = checkpoint.catalog.as_ref().ok_or("it has no weights")?;
        if let Some(key) = catalog.keys.first() {
            return Err(format!("its key `{key}` has 64-bit integers"));
        }
        let mut keys = checkpoint.keys.clone();
        keys.retain(|key, _| !OF_ONE_FILE.iter().any(|prefix| has_prefix(key, prefix)));
        let tensors = listing::copied(&model.graph, &*model.weights, gguf, catalog)?;
        let model = Model { graph: model.graph.clone(), weights: model.weights.clone(), summary: None };
        Ok(Self { model, keys, tensors, needs_a_run: false, origins: None, reader: None })
    }

    fn derived(
        program: &Program,
        gguf: &Container,
        checkpoint: &Checkpoint,
        source: &Model,
        folders: &[PathBuf],
    ) -> Result<Self, String> {
        let written = written_of(program, gguf, checkpoint, &source.graph)?;
        let architecture = written.architecture.as_ref().ok_or("the `gguf` container has no model type")?;
        let mut keys = Map::from_iter([
            ("general.architecture".into(), architecture.as_str().into()),
            ("general.type".into(), "model".into()),
        ]);
        for (path, value) in &written.keys {
            keys.insert(format!("{architecture}.{path}"), known::as_gguf_stores(path, value));
        }

        let reader = other_reader(program, architecture, folders)?;
        let reading = reader.as_ref().unwrap_or(program);
        let gguf = &reading.containers[&ContainerKind::Gguf];
        let graph =
            Arc::new(graph_of_file(reading, gguf, &gguf::config(&keys, architecture), &written, &source.graph)?);
        let alignment = align::align(&graph, &source.graph, &*source.weights);
        let alignment =
            alignment.map_err(|difference| format!("under the architecture `{architecture}`, {difference}"))?;
        let relies_on_order = alignment.relies_on_order;
        let weights = Converted::new(graph.clone(), source.weights.clone(), alignment)?;
        Ok(Self {
            keys,
            tensors: listing::derived(&graph, gguf, &written)?,
            needs_a_run: relies_on_order || weights.has_moved,
            origins: Some(weights.origins.clone()),
            model: Model { graph, weights: Arc::new(weights), summary: None },
            reader,
        })
    }
}

/// The program that a file of this architecture will be read with, unless `program` lists that itself.
fn other_reader(program: &Program, architecture: &str, folders: &[PathBuf]) -> Result<Option<Program>, String> {
    if programs::lists(program, ContainerKind::Gguf, architecture) {
        return Ok(None);
    }
    let found = programs::for_architecture(architecture, folders).map_err(|error| error.to_string())?;
    found.map(Some).ok_or_else(|| format!("no program reads the architecture `{architecture}`"))
}

fn written_of(
    program: &Program,
    gguf: &Container,
    checkpoint: &Checkpoint,
    graph: &Graph,
) -> Result<FileFacts, String> {
    let own = &program.containers[&checkpoint.kind];
    let catalog = checkpoint.catalog.as_ref().ok_or("it has no weights")?;
    let names = Names::new(&own.rules, Some(catalog));
    let origin = checkpoint.origin.to_string_lossy();
    let facts = Facts {
        stored: &|name| bind::stored_shape(&names, catalog, name),
        differ: &|one, other| bind::differ(&names, catalog, one, other),
        ..Facts::of_config(&checkpoint.config, &origin)
    };
    Ok(written(program, own, gguf, &facts, graph.hidden.len()))
}

/// Expands the program for a file that has this config, the source's tensors, and those that the container lists.
fn graph_of_file(
    program: &Program,
    gguf: &Container,
    config: &Value,
    written: &FileFacts,
    source: &Graph,
) -> Result<Graph, String> {
    let shapes = HashMap::<&str, _>::from_iter(
        source.tensors.iter().map(|tensor| (tensor.name.as_str(), tensor.as_stored().shape)),
    );
    let stored = |name: &str| {
        let is_listed = || written.tensors.keys().any(|ending| ends_in(name, ending));
        shapes.get(name).cloned().or_else(|| is_listed().then(Vec::new))
    };
    let facts = Facts {
        stored: &stored,
        differ: &|one, other| shapes.contains_key(one) && shapes.contains_key(other),
        ..Facts::of_config(config, "the GGUF file")
    };
    expand(program, gguf, &facts)
        .map_err(|report| format!("the keys that can be derived for it are not enough\n\n{report}"))
}
