//! A model's family of tapes for one target, and what they read. No device is touched.

use std::sync::Arc;

use hipc_ir::TensorId;
use hipc_ir::format::{Format, Weights};
use hipc_ir::graph::{Graph, State};
use hipc_ir::lower::{Options, lower};
use hipc_ir::tape::{Access, Domain, Kernel, Key, Source, Type, Verified, Work, digest};
use hipc_kernels::layout::{Layout, TILE};

use crate::Result;

#[derive(Clone)]
pub struct Compiler {
    pub graph: Arc<Graph>,
    pub options: Options,
    formats: Vec<Format>,
}

impl Compiler {
    pub fn new(graph: Arc<Graph>, weights: &dyn Weights, options: Options) -> Self {
        let formats = (0..graph.tensors.len()).map(|tensor| weights.format(TensorId(tensor))).collect();
        Self { options: Options { placement: options.placement.for_graph(&graph), ..options }, graph, formats }
    }

    pub fn tape(&self, key: Key) -> Result<Verified> {
        Ok(lower(&self.graph, &self.formats, &self.options, key, &|kernel| {
            hipc_kernels::build(self.options.target, kernel)
        })?)
    }

    /// The rows of a prefill chunk. Exact attention on a GPU needs far more scratch for each row.
    pub fn batch_rows(&self) -> usize {
        match (self.options.target.is_gpu(), self.options.exact) {
            (true, false) => 2048,
            (true, true) => 256,
            (false, _) => 512,
        }
    }

    /// One hash for all the tapes that a run may use.
    pub fn family_hash(&self) -> Result<String> {
        let keys = Key::family(self.batch_rows()).into_iter().flat_map(|key| self.with_drafter(key));
        let hashes = keys.map(|key| Ok(self.tape(key)?.hash(&self.graph)));
        Ok(digest(&hashes.collect::<Result<Vec<_>>>()?))
    }

    /// A key, and the same for the drafter if there is one.
    pub(crate) fn with_drafter(&self, key: Key) -> impl Iterator<Item = Key> + use<> {
        std::iter::once(key).chain(self.graph.drafter.as_ref().map(|_| Key { draft: true, hidden: false, ..key }))
    }

    /// The bytes of weights that decoding one token reads: the chosen experts only, and one row of each table.
    pub fn bytes_per_token(&self) -> Result<u64> {
        let tape = self.tape(Key::serving(1, 1, false))?;
        Ok(tape.launches.iter().map(|launch| self.weight_bytes(&tape.kernels[launch.kernel], 1) as u64).sum())
    }

    /// Two for each product of a weight in a prefill: with floats, and with integer codes. What feeds only the logits
    /// counts for the last token alone.
    pub(crate) fn operations(&self, tokens: usize, batch_rows: usize) -> Result<[u64; 2]> {
        let tape = self.tape(Key::serving(tokens.min(batch_rows), 1, false))?;
        let mut counts = [0; 2];
        for kernel in tape.launches.iter().map(|launch| &tape.kernels[launch.kernel]) {
            let Work::Matmul(matmul) = &kernel.work else { continue };
            let rows = if kernel.domain == Domain::All { tokens } else { 1 };
            let vectors = (rows * matmul.routing.map_or(1, |routing| routing.chosen)) as u64;
            for matrix in matmul.parts.iter().map(|part| kernel.matrix(part.weight)) {
                counts[usize::from(matrix.format.is_integer())] += 2 * vectors * (matrix.rows * matrix.columns) as u64;
            }
        }
        Ok(counts)
    }

    /// Every row is taken to choose other experts, as long as there are any.
    fn weight_bytes(&self, kernel: &Kernel, rows: usize) -> usize {
        let layout =
            |param: usize| Layout::new(kernel.matrix(param), self.options.target.side(kernel.on_host).is_gpu());
        let looked_up = kernel.work.programs().flat_map(|program| &program.values).map(|value| match value.source {
            Source::Lookup(table) => rows * layout(table).tile_bytes / TILE * value.len / kernel.matrix(table).columns,
            _ => 0,
        });
        let multiplied = match &kernel.work {
            Work::Matmul(matmul) => {
                let pairs = rows * matmul.routing.map_or(1, |routing| routing.chosen);
                matmul
                    .parts
                    .iter()
                    .map(|part| layout(part.weight))
                    .map(|layout| pairs.min(layout.matrix.experts) * layout.expert_bytes())
                    .sum()
            }
            &Work::Gemm { weight, .. } => layout(weight).bytes(),
            &Work::Expand { weight, output } => layout(weight).bytes() + layout(output).bytes(),
            _ => 0,
        };
        multiplied + looked_up.sum::<usize>()
    }

    /// The bytes that a kernel must move, each counted once, for `rows` of one sequence that then has `length` tokens.
    pub fn traffic(&self, kernel: &Kernel, rows: usize, length: usize) -> u64 {
        let window = if let Work::Attend(attend) = kernel.work {
            attend.window.or(attend.only.map(|only| kernel.form(only).width))
        } else {
            None
        };
        let others = kernel.params.iter().map(|param| match (param.ty, param.access) {
            (_, Access::Scratch | Access::ReadPart) | (Type::Matrix(_) | Type::Expanded { .. }, _) => 0,
            (Type::Rows(form), _) => rows * form.row_bytes(),
            (Type::Constant(words) | Type::Words(words), _) => 4 * words,
            (Type::State(State::History { width, taps, .. }), _) => 4 * width * taps,
            (Type::State(State::Matrices { heads, key_width, value_width }), _) => {
                2 * 4 * heads * key_width * value_width
            }
            (Type::Cache(cache), Access::Write) => rows * cache.page_bytes() / cache.page,
            (Type::Cache(cache), _) => {
                window.map_or(length, |window| length.min(window + rows - 1)) * cache.page_bytes() / cache.page
            }
        });
        (self.weight_bytes(kernel, rows) + others.sum::<usize>()) as u64
    }

    pub fn format(&self, tensor: TensorId) -> Format {
        self.formats[tensor.0]
    }
}
