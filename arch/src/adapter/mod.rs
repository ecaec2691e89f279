//! LoRA adapters. One is never merged into the weights, which may be quantized: its products run beside theirs.
//!
//! An adapter's names go through the program's container for the adapter's own kind of file, so it fits a model of any kind.

mod change;
mod file;
mod gguf;
mod pairs;
mod peft;
mod view;

use std::path::Path;
use std::sync::Arc;

use change::Change;
pub use file::Adapter;
use hipc_ir::TensorId;
use hipc_ir::format::{Float, Format, Weights};
use hipc_ir::graph::{Blocks, Graph, Op, Reordered, Tensor};
use hipc_ir::syntax::{ContainerKind, Program};
use pairs::Pairs;

use crate::beside::ADAPTER_FILES;
use crate::bind::Binder;
use crate::binding::Binding;
use crate::catalog::Catalog;
use crate::contract::is_optional;
use crate::error::Error;
use crate::kind::FileKind;
use crate::made::{Changes, Made};
use crate::model::Model;
use crate::names::{Names, in_program};
use crate::scheme::Scheme;

impl Adapter {
    /// Opens a PEFT folder, either of its files, or a GGUF adapter.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let in_folder = |folder: &Path| {
            let weights = folder.join(ADAPTER_FILES[1]);
            if !hipc_files::is_present(&weights) && hipc_files::is_present(&folder.join("adapter_model.bin")) {
                return Err(Error::file(
                    folder,
                    "hipc does not read `adapter_model.bin`: save the adapter as safetensors",
                ));
            }
            if !hipc_files::is_present(&weights) {
                return Err(Error::file(
                    folder,
                    format!("it has no `{}`. Name a GGUF adapter by its file", ADAPTER_FILES[1]),
                ));
            }
            peft::open(&weights)
        };
        if path.is_dir() {
            return in_folder(path);
        }
        match FileKind::of(path)? {
            FileKind::Gguf => gguf::open(path),
            FileKind::Safetensors => peft::open(path),
            FileKind::Json => in_folder(&path.with_file_name("")),
        }
    }

    /// Takes out the part that is for a decoder's tower: what the one program skips, and the other does not.
    pub fn take_towers_part(&mut self, decoder: &Program, tower: &Program) -> Self {
        let kind = self.kind;
        let has = |program: &Program, name: &str| {
            program.containers.get(&kind).is_some_and(|container| in_program(&container.rules, name).is_ok())
        };
        let is_towers = |name: &str| kind != ContainerKind::Gguf && !has(decoder, name) && has(tower, name);
        let pairs = self.pairs.extract_if(.., |pair| is_towers(&pair.targets[0].module)).collect();
        let tensors = self.replacements.tensors.extract_if(.., |name, _| is_towers(name)).collect();
        Self { path: self.path.clone(), kind, pairs, replacements: Catalog { tensors, ..Catalog::default() } }
    }

    pub fn is_empty(&self) -> bool {
        self.pairs.is_empty() && self.replacements.tensors.is_empty()
    }

    /// What is assumed in order to fit it to a model of this kind, if anything is.
    pub fn warning(&self, program: &Program, kind: ContainerKind) -> Option<String> {
        let crosses = (kind == ContainerKind::Gguf) != (self.kind == ContainerKind::Gguf);
        let assumption =
            "the program has no `reordered_rows`, so GGUF's rows are taken to be in the order of safetensors'";
        (crosses && program.leaves_order_unsaid()).then(|| format!("{}: {assumption}", self.path.display()))
    }
}

/// The floats in which a model holds its adapters' pairs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AdapterFloats {
    /// F32 becomes F16, unless the matrix that it changes is F32 too. PEFT saves F32, whose bytes would cost decode twice as
    /// much, and F16 still has more bits than the inputs of that matrix get.
    #[default]
    Narrow,
    AsStored,
}

impl Model {
    /// The model with each adapter added at its scale. `program` and `kind` are those that it was bound with.
    pub fn adapted(
        self,
        program: &Program,
        kind: ContainerKind,
        adapters: &[(Adapter, f32)],
        floats: AdapterFloats,
    ) -> Result<Model, Error> {
        let mut changes = Changes::new(&self.graph);
        for (nth, (adapter, scale)) in adapters.iter().enumerate() {
            let name = format!("lora{nth}");
            let fitting = Fitting {
                adapter,
                scale: *scale,
                name,
                model_kind: kind,
                floats,
                graph: &self.graph,
                weights: &self.weights,
            };
            fitting.add_to(program, &mut changes).map_err(|cause| Error::file(&adapter.path, cause))?;
        }
        if changes.is_empty() {
            return Ok(self);
        }
        let (graph, weights) = changes.apply(self.weights.clone());
        Ok(Model { graph, weights, ..self })
    }
}

/// One adapter that is being fitted to a model.
struct Fitting<'a> {
    adapter: &'a Adapter,
    scale: f32,
    /// What its tensors are called in the graph, after the names of those that they change.
    name: String,
    model_kind: ContainerKind,
    floats: AdapterFloats,
    graph: &'a Graph,
    weights: &'a Arc<dyn Weights>,
}

/// One way in which the graph uses a tensor.
struct Use {
    op: Op,
    id: TensorId,
    /// The tensor, under each name that an adapter may have for this use of it.
    spellings: Vec<Tensor>,
}

/// Each use of each tensor. A tied head is the embedding, but an adapter knows it by the name that the program leaves unused.
fn uses(graph: &Graph) -> Vec<Use> {
    let mut seen = std::collections::HashSet::new();
    let ops = Vec::from_iter(graph.ids().map(|id| &graph[id].op).filter(|&op| seen.insert(op)));
    let of_op = |&op: &&Op| {
        let (Op::Linear(id) | Op::Lookup(id) | Op::Tensor(id)) = *op else { return None };
        let tensor = &graph.tensors[id];
        let is_tied_head = *op == Op::Linear(id) && seen.contains(&Op::Lookup(id));
        let in_no_layer = |name: &&String| !name.split('.').any(|segment| segment.parse::<usize>().is_ok());
        let spellings = match is_tied_head {
            true => graph
                .unused
                .iter()
                .filter(in_no_layer)
                .map(|name| Tensor { name: name.clone(), ..tensor.clone() })
                .collect(),
            false => vec![tensor.clone()],
        };
        Some(Use { op: op.clone(), id, spellings })
    };
    ops.iter().filter_map(of_op).collect()
}

impl Fitting<'_> {
    fn add_to(&self, program: &Program, changes: &mut Changes) -> Result<(), String> {
        let Self { adapter, graph, .. } = *self;
        let container = program.containers.get(&adapter.kind);
        let rules = &container
            .ok_or_else(|| format!("the program has no `{}` container to name its tensors", adapter.kind))?
            .rules;
        let targets = pairs::catalog_of_targets(adapter);
        let target_names = Names::new(rules, Some(&targets));
        let mut pairs = Pairs::new(adapter, Binder::new(graph, &target_names, &targets, &Scheme::None));
        let replacement_names = Names::new(rules, Some(&adapter.replacements));
        let mut replacements = Binder::new(graph, &replacement_names, &adapter.replacements, &Scheme::None);
        if let Some(fault) = target_names.faults.iter().chain(&replacement_names.faults).next() {
            return Err(fault.clone());
        }
        for used in uses(graph) {
            for tensor in &used.spellings {
                self.replace(&used, tensor, &mut replacements, changes)?;
                self.add_product(&used, tensor, &mut pairs, changes)?;
            }
        }
        // What the model itself may hold and not use, such as a vision tower, an adapter may too.
        let matters = |file: &str| in_program(rules, file).is_ok_and(|name| !is_optional(graph, &name));
        let unused_pairs =
            adapter.pairs.iter().zip(&pairs.is_used).filter(|(_, is_used)| !**is_used).map(|(pair, _)| pair);
        let unused_pairs =
            unused_pairs.filter(|pair| matters(&pair.targets[0].module)).map(|pair| pair.a.name.as_str());
        let unclaimed =
            replacement_names.files.iter().filter(|(name, _)| !replacements.claimed.contains(name.as_str()));
        let unused = Vec::from_iter(unused_pairs.chain(unclaimed.map(|(_, &file)| file).filter(|file| matters(file))));
        match unused[..] {
            [only] => return Err(format!("`{only}` fits none of the model's weights")),
            [first, ..] => {
                return Err(format!("`{first}` and {} more fit none of the model's weights", unused.len() - 1));
            }
            [] if !pairs.is_used.contains(&true) && replacements.claimed.is_empty() => {
                return Err("it changes none of the weights that the program uses".into());
            }
            [] => {}
        }
        changes.files.extend(targets.files().into_iter().chain(adapter.replacements.files()));
        Ok(())
    }

    /// From the model's rows and columns of a tensor to the adapter's.
    fn order(&self, tensor: &Tensor) -> Result<Reordered, String> {
        let is_model_gguf = self.model_kind == ContainerKind::Gguf;
        if is_model_gguf == (self.adapter.kind == ContainerKind::Gguf) {
            return Ok(Reordered::default());
        }
        match &tensor.in_gguf {
            Ok(order) => Ok(if is_model_gguf { *order } else { order.inverse() }),
            Err(reason) => {
                Err(format!("its change to `{}` needs a model of its own kind of file: {reason}", tensor.name))
            }
        }
    }

    fn add_product(&self, used: &Use, tensor: &Tensor, pairs: &mut Pairs, changes: &mut Changes) -> Result<(), String> {
        let is_table = matches!(used.op, Op::Lookup(_));
        if matches!(used.op, Op::Tensor(_)) {
            return Ok(());
        }
        let Some(mut products) = pairs.products(tensor, is_table)? else { return Ok(()) };
        let graph = self.graph;
        let name = &tensor.name;
        let has_gains = products.iter().flatten().any(|product| product.magnitudes.is_some());
        if has_gains && (is_table || tensor.stacked || graph.is_sorted(used.id)) {
            return Err(format!("hipc applies DoRA to no table, experts or act-order matrix, and `{name}` is one"));
        }
        if is_table && graph.ids().any(|id| graph[id].op == used.op && graph[id].len != tensor.columns()) {
            return Err(format!("the program reads several rows of `{name}` at once, which an adapter cannot follow"));
        }
        products.iter_mut().flatten().for_each(|product| product.scale *= self.scale);
        let narrows = self.floats == AdapterFloats::Narrow && self.weights.format(used.id) != Format::Float(Float::F32);
        let change = Change { products, order: self.order(tensor)?, narrows };
        let addition = match is_table {
            true => change.for_lookup(tensor, &self.name, changes),
            false => change.for_linear(used.id, self.weights, &self.name, changes),
        };
        changes.amendments.entry(used.op.clone()).or_default().additions.push(addition);
        Ok(())
    }

    /// Puts the adapter's copy of a whole tensor in place of the model's, if it has one.
    fn replace(&self, used: &Use, tensor: &Tensor, binder: &mut Binder, changes: &mut Changes) -> Result<(), String> {
        if binder.find(&tensor.as_stored()).is_none() {
            return Ok(());
        }
        let name = &tensor.name;
        // Converters move the rows of some matrices, and add to the values of some vectors.
        let may_differ = matches!(used.op, Op::Tensor(_)) || self.order(tensor) != Ok(Reordered::default());
        if self.adapter.kind != self.model_kind && may_differ || tensor.blocks == Some(Blocks::Transposed) {
            return Err(format!("it has a whole `{name}`, which this {} model may store otherwise", self.model_kind));
        }
        let bound = binder.bind(tensor).map_err(|problems| problems[0].message().unwrap_or_default())?;
        let binding = Binding { bound: vec![bound], first: 0, files: Vec::new() };
        let only = TensorId(0);
        let made = Made { format: binding.format(only), read: Box::new(move |row, out| binding.read(only, row, out)) };
        let replacement = changes.add(tensor, &self.name, &tensor.shape[usize::from(tensor.stacked)..], made);
        match changes.amendments.entry(used.op.clone()).or_default().replacement.replace(replacement) {
            Some(_) => Err(format!("it has a whole `{name}`, and so has an earlier adapter")),
            None => Ok(()),
        }
    }
}
