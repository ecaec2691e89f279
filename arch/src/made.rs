//! Tensors that a pass adds to a model, whose rows are computed as they are read.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use hipc_ir::TensorId;
use hipc_ir::format::{Float, Format, Row, Weights};
use hipc_ir::graph::{Amendment, Graph, Op, Reordered, Tensor};

use crate::file::Mapped;
use crate::random::push;

/// Fills a cleared row, given its number.
type Reader = Box<dyn Fn(usize, &mut Row) + Send + Sync>;

/// The values of one added tensor.
pub(crate) struct Made {
    pub format: Format,
    pub read: Reader,
}

impl Made {
    /// `values` gives those of a row, which are rounded to `float`.
    pub fn of_floats(float: Float, values: impl Fn(usize) -> Vec<f32> + Send + Sync + 'static) -> Self {
        let read =
            move |row, out: &mut Row| values(row).into_iter().for_each(|value| push(float, value, &mut out.codes));
        Self { format: Format::Float(float), read: Box::new(read) }
    }
}

/// Changes to a graph, as they are gathered.
pub(crate) struct Changes<'a> {
    pub graph: &'a Graph,
    pub amendments: HashMap<Op, Amendment>,
    /// The files that the added tensors are read from.
    pub files: Vec<Arc<Mapped>>,
    tensors: Vec<Tensor>,
    made: Vec<Made>,
}

impl<'a> Changes<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        Self { graph, amendments: HashMap::new(), files: Vec::new(), tensors: Vec::new(), made: Vec::new() }
    }

    /// Adds a tensor that goes with `owner`, and is named after it. `shape` is that of one expert, if the owner has several.
    pub fn add(&mut self, owner: &Tensor, suffix: &str, shape: &[usize], made: Made) -> TensorId {
        let shape = [&owner.shape[..usize::from(owner.stacked)], shape].concat();
        let name = format!("{}.{suffix}", owner.name);
        self.tensors.push(Tensor { name, shape, blocks: None, in_gguf: Ok(Reordered::default()), ..owner.clone() });
        self.made.push(made);
        TensorId(self.graph.tensors.len() + self.tensors.len() - 1)
    }

    pub fn is_empty(&self) -> bool {
        self.amendments.is_empty()
    }

    /// The changed graph and its weights. `source` has those of the graph as it was.
    pub fn apply(self, source: Arc<dyn Weights>) -> (Arc<Graph>, Arc<dyn Weights>) {
        let weights = Extended { source, first_made: self.graph.tensors.len(), made: self.made, files: self.files };
        (Arc::new(self.graph.amended(self.tensors, &self.amendments)), Arc::new(weights))
    }
}

/// Weights that are another's, with some more after them.
struct Extended {
    source: Arc<dyn Weights>,
    first_made: usize,
    made: Vec<Made>,
    files: Vec<Arc<Mapped>>,
}

impl Extended {
    fn made(&self, tensor: TensorId) -> Option<&Made> {
        self.made.get(tensor.0.checked_sub(self.first_made)?)
    }
}

impl Weights for Extended {
    fn format(&self, tensor: TensorId) -> Format {
        self.made(tensor).map_or_else(|| self.source.format(tensor), |made| made.format)
    }

    fn read(&self, tensor: TensorId, row: usize, out: &mut Row) {
        let Some(made) = self.made(tensor) else { return self.source.read(tensor, row, out) };
        out.clear();
        (made.read)(row, out);
    }

    fn release(&self, tensor: TensorId, rows: Range<usize>) {
        if self.made(tensor).is_none() {
            return self.source.release(tensor, rows);
        }
        // A made row may come from anywhere in its file.
        self.files.iter().for_each(|file| file.release(0..file.bytes.len()));
    }

    fn changed_file(&self) -> Option<&Path> {
        let own = self.files.iter().find(|file| file.has_changed());
        own.map(|file| file.path.as_path()).or_else(|| self.source.changed_file())
    }
}
