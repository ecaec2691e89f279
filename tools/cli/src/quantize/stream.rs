//! Runs a graph a stage at a time over many windows of tokens. What one stage hands to the next waits in files.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;
use std::sync::{Arc, PoisonError, RwLock};

use anyhow::{Context, Result};
use hipc_dispatch::{Engine, Feed, Sampling, Settings, Want};
use hipc_files::Temporary;
use hipc_ir::format::{Float, Format, Row, Weights};
use hipc_ir::graph::{Graph, Stage, Stages};
use hipc_ir::{NodeId, TensorId};
use tempfile::{NamedTempFile, TempPath};

use crate::analysis::hessians::{self, Input};

/// Tokens that start from an empty cache.
pub type Window = Vec<u32>;

/// How and where stages run.
#[derive(Clone, Copy)]
pub struct Setup<'a> {
    /// Its context is the longest window.
    pub settings: &'a Settings,
    /// The folder for values that wait.
    pub scratch: &'a Path,
}

/// A graph's stages. Each but the last ends at the input of some matrices, and the next starts by multiplying with them.
pub struct StagesByInput<'a> {
    graph: &'a Graph,
    stages: Stages<'a>,
    inputs: std::vec::IntoIter<Input>,
}

impl<'a> StagesByInput<'a> {
    pub fn new(graph: &'a Graph, setup: Setup) -> Self {
        let mut inputs = hessians::inputs(graph);
        let first_product = |input: &Input| graph.ids().find(|&id| input.is_used_by(graph, id));
        inputs.sort_by_cached_key(first_product);
        Self { graph, stages: Stages::new(graph, setup.settings.context), inputs: inputs.into_iter() }
    }

    /// The stages that are left, without the last.
    pub fn len(&self) -> usize {
        self.inputs.len()
    }

    /// The stage that ends at the next input, with that input.
    pub fn next_input(&mut self) -> Option<(Stage, Input)> {
        let input = self.inputs.next()?;
        let used = input.first_use();
        let wanted = Vec::from_iter([used.node].into_iter().chain(used.ids));
        Some((self.stages.up_to(&wanted), input))
    }

    /// The stage that gives the logits.
    pub fn last(mut self) -> Stage {
        self.stages.up_to(&[self.graph.logits()])
    }
}

/// An empty file. None is made once an interrupt has begun to clean up, so the folder can then be removed.
pub fn scratch_file(folder: &Path) -> Result<Temporary<TempPath>> {
    let file = Temporary::new(|| Ok(NamedTempFile::new_in(folder)?.into_temp_path()));
    file.with_context(|| format!("cannot write in {}", folder.display()))
}

/// One node's value for every token of a stream, in a file.
pub struct Spool {
    path: Temporary<TempPath>,
    width: usize,
}

impl Spool {
    /// The file is taken as vectors of `width`. This gives those at some `places`, which do not descend.
    pub fn vectors(&self, width: usize, places: impl ExactSizeIterator<Item = usize>) -> Result<Vec<f32>> {
        let mut values = vec![0f32; places.len() * width];
        let read = || {
            let mut file = BufReader::with_capacity(1 << 16, File::open(&*self.path)?);
            let mut next = 0;
            for (place, vector) in places.zip(values.chunks_mut(width)) {
                file.seek_relative((place as i64 - next) * size_of_val(vector) as i64)?;
                file.read_exact(bytemuck::cast_slice_mut(vector))?;
                next = place as i64 + 1;
            }
            std::io::Result::Ok(())
        };
        read().with_context(|| format!("cannot read {}", self.path.display()))?;
        Ok(values)
    }

    /// The values of some tokens.
    pub fn rows(&self, tokens: Range<usize>) -> Result<Vec<f32>> {
        self.vectors(self.width, tokens)
    }
}

/// Windows on their way through a model. A clone shares the values so far, and goes on alone.
#[derive(Clone)]
pub struct Stream<'a> {
    pub windows: &'a [Window],
    values: BTreeMap<NodeId, Rc<Spool>>,
}

impl<'a> Stream<'a> {
    pub fn new(windows: &'a [Window]) -> Self {
        Self { windows, values: BTreeMap::new() }
    }

    /// Of a node that the last stage has kept.
    pub fn value(&self, node: NodeId) -> &Spool {
        &self.values[&node]
    }

    pub fn tokens(&self) -> usize {
        self.windows.iter().map(Vec::len).sum()
    }

    /// Where a window's tokens are among all.
    fn tokens_of(&self, window: usize) -> Range<usize> {
        let start = self.windows[..window].iter().map(Vec::len).sum();
        start..start + self.windows[window].len()
    }
}

/// A model's weights, followed by the tables from which a stage reads one window's earlier values.
struct WithTables {
    model: Arc<dyn Weights>,
    /// The id of the first table.
    first: usize,
    widths: Vec<usize>,
    tables: RwLock<Vec<Vec<f32>>>,
}

impl Weights for WithTables {
    fn format(&self, tensor: TensorId) -> Format {
        if tensor.0 < self.first { self.model.format(tensor) } else { Format::Float(Float::F32) }
    }

    fn read(&self, tensor: TensorId, row: usize, out: &mut Row) {
        let Some(table) = tensor.0.checked_sub(self.first) else { return self.model.read(tensor, row, out) };
        let width = self.widths[table];
        let tables = self.tables.read().unwrap_or_else(PoisonError::into_inner);
        out.clear();
        out.codes.extend(bytemuck::cast_slice::<f32, u8>(&tables[table][row * width..][..width]));
    }

    fn release(&self, tensor: TensorId, rows: Range<usize>) {
        if tensor.0 < self.first {
            self.model.release(tensor, rows);
        }
    }

    fn changed_file(&self) -> Option<&Path> {
        self.model.changed_file()
    }
}

/// One stage, loaded with one set of weights.
pub struct Runner<'a> {
    stage: &'a Stage,
    scratch: &'a Path,
    weights: Arc<WithTables>,
    /// Absent if the stage has nothing to run.
    engine: Option<Engine>,
}

impl<'a> Runner<'a> {
    pub fn new(stage: &'a Stage, model: Arc<dyn Weights>, setup: Setup<'a>) -> Result<Self> {
        let first = stage.graph.tensors.len() - stage.reads.len();
        let widths = stage.graph.tensors[first..].iter().map(|table| table.columns()).collect();
        let weights = Arc::new(WithTables { model, first, widths, tables: RwLock::default() });
        let load = || Engine::new(stage.graph.clone(), weights.clone(), setup.settings, &|_, _| {});
        let engine = (!stage.gives.is_empty()).then(load).transpose()?;
        Ok(Self { stage, scratch: setup.scratch, weights, engine })
    }

    /// What the stage gives for one window, in the order of its `gives`.
    pub fn window(&mut self, stream: &Stream, window: usize) -> Result<Vec<Vec<f32>>> {
        let Some(engine) = &mut self.engine else { return Ok(Vec::new()) };
        let tables = self.stage.reads.iter().map(|&node| stream.value(node).rows(stream.tokens_of(window)));
        *self.weights.tables.write().unwrap_or_else(PoisonError::into_inner) = tables.collect::<Result<_>>()?;
        let mut values = vec![Vec::new(); self.stage.gives.len()];
        let sequence = engine.open(Sampling::GREEDY)?;
        for tokens in stream.windows[window].chunks(engine.batch_rows()) {
            engine.run_batch(&[Feed { sequence: &sequence, tokens, want: Want::Nothing }], true)?;
            for (tap, values) in values.iter_mut().enumerate() {
                values.append(&mut engine.hidden(tap)?);
            }
        }
        engine.close(sequence);
        Ok(values)
    }

    /// Takes all of a stream's windows through the stage.
    pub fn advance(&mut self, stream: &mut Stream) -> Result<()> {
        let scratch = self.scratch;
        let cannot_write = || format!("cannot write in {}", scratch.display());
        let paths = self.stage.gives.iter().map(|_| scratch_file(scratch)).collect::<Result<Vec<_>>>()?;
        let files = paths.iter().map(|path| File::options().write(true).open(&**path));
        let mut files = files.collect::<Result<Vec<_>, _>>().with_context(cannot_write)?;
        for window in 0..stream.windows.len() {
            for (file, values) in files.iter_mut().zip(self.window(stream, window)?) {
                file.write_all(bytemuck::cast_slice(&values)).with_context(cannot_write)?;
            }
        }
        stream.values.retain(|node, _| self.stage.kept.contains(node));
        let graph = &self.stage.graph;
        for ((&node, path), &tap) in self.stage.gives.iter().zip(paths).zip(&graph.hidden) {
            stream.values.insert(node, Rc::new(Spool { path, width: graph[tap].len }));
        }
        Ok(())
    }
}
