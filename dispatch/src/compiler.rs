//! A model's family of tapes for one target, and what they need. No device is touched.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use hipc_ir::format::{Format, Weights};
use hipc_ir::graph::{Graph, State};
use hipc_ir::limits::TENTATIVE;
use hipc_ir::lower::{Options, lower};
use hipc_ir::tape::{Access, Kernel, Key, Place, Source, Tape, Type, Verified, Work, digest};
use hipc_ir::{CacheId, TensorId};
use hipc_kernels::layout::{Layout, TILE};

use crate::{Error, Result, Settings, size};

#[derive(Clone)]
pub struct Compiler {
    pub graph: Arc<Graph>,
    pub options: Options,
    formats: Vec<Format>,
}

/// Bytes of a device's memory.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub weights: u64,
    pub caches: u64,
    pub scratch: u64,
}

impl Footprint {
    pub fn total(&self) -> u64 {
        self.weights.saturating_add(self.caches).saturating_add(self.scratch)
    }
}

impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} ({} of weights, {} of cache, {} of scratch)",
            size(self.total()),
            size(self.weights),
            size(self.caches),
            size(self.scratch)
        )
    }
}

impl Compiler {
    pub fn new(graph: Arc<Graph>, weights: &dyn Weights, options: Options) -> Self {
        let formats = (0..graph.tensors.len()).map(|tensor| weights.format(TensorId(tensor))).collect();
        Self { graph, options, formats }
    }

    pub fn tape(&self, key: Key) -> Result<Verified> {
        Ok(lower(&self.graph, &self.formats, &self.options, key, &|kernel| {
            hipc_kernels::build(self.options.target, kernel)
        })?)
    }

    /// The rows of a prefill chunk. Exact attention on a GPU needs far more scratch for each row.
    pub fn step_rows(&self) -> usize {
        match (self.options.target.is_gpu(), self.options.exact) {
            (true, false) => 2048,
            (true, true) => 256,
            (false, _) => 512,
        }
    }

    /// One hash for all the tapes that a run may use.
    pub fn family_hash(&self) -> Result<String> {
        let hashes = Key::family(self.step_rows()).into_iter().map(|key| Ok(self.tape(key)?.hash(&self.graph)));
        Ok(digest(&hashes.collect::<Result<Vec<_>>>()?))
    }

    /// The matrices that must lie packed in a device's memory. The CPU looks rows up in the checkpoint itself.
    pub(crate) fn packed(&self, tape: &Tape) -> BTreeMap<TensorId, Layout> {
        let (mut packed, gpu) = (BTreeMap::new(), self.options.target.is_gpu());
        for launch in
            tape.launches.iter().filter(|launch| gpu || !matches!(tape.kernels[launch.kernel].work, Work::Rows(_)))
        {
            for buffer in launch.args.iter().map(|&arg| &tape.buffers[arg]) {
                if let (Place::Weight(tensor), Type::Matrix(matrix)) = (buffer.place, buffer.ty) {
                    packed.insert(tensor, Layout::new(matrix, gpu));
                }
            }
        }
        packed
    }

    /// Pages in each pool. A windowed one holds its window, the key before it, tentative rows, and the rows of a step.
    pub(crate) fn pool_pages(&self, context: usize, step_rows: usize, sequences: usize) -> Vec<usize> {
        let (page, all) = (self.options.page, context.div_ceil(self.options.page));
        let pages = |window: Option<usize>| {
            window.map_or(all, |window| all.min((window + TENTATIVE + step_rows).div_ceil(page) + 1))
        };
        Options::pools(&self.graph).into_iter().map(|window| sequences * pages(window)).collect()
    }

    pub(crate) fn cache_bytes(&self, cache: CacheId, pool_pages: &[usize]) -> usize {
        let shape = self.options.cache_shape(&self.graph, cache);
        shape.page_bytes().saturating_mul(pool_pages[shape.pool])
    }

    pub fn footprint(&self, context: usize, step_rows: usize, sequences: usize) -> Result<Footprint> {
        let step_rows = step_rows.min(context * sequences);
        let (tape, pages) =
            (self.tape(Key::serving(step_rows, 1, false))?, self.pool_pages(context, step_rows, sequences));
        let sum =
            |sizes: &mut dyn Iterator<Item = usize>| sizes.fold(0u64, |sum, bytes| sum.saturating_add(bytes as u64));
        Ok(Footprint {
            weights: sum(&mut self.packed(&tape).values().map(Layout::bytes)),
            caches: sum(&mut (0..self.graph.caches.len())
                .map(|cache| self.cache_bytes(CacheId(cache), &pages))
                .chain(self.graph.states.iter().map(|state| 4 * state.floats() * sequences))),
            scratch: tape.arena_bytes,
        })
    }

    /// Refuses a model that needs more than is `available` on a device.
    pub(crate) fn fit(&self, settings: &Settings, usual_rows: usize, available: u64, device: &str) -> Result<()> {
        let needed = self.footprint(settings.context, settings.step_rows.unwrap_or(usual_rows), settings.sequences)?;
        tracing::info!("{device} will hold {needed}");
        if needed.total() > available {
            Err(Error::Memory { needed, available, device: device.to_owned() })
        } else {
            Ok(())
        }
    }

    /// The bytes of weights that decoding one token reads: the chosen experts only, and one row of each table.
    pub fn bytes_per_token(&self) -> Result<u64> {
        let tape = self.tape(Key::serving(1, 1, false))?;
        Ok(tape.launches.iter().map(|launch| self.weight_bytes(&tape.kernels[launch.kernel], 1) as u64).sum())
    }

    /// Every row is taken to choose other experts, as long as there are any.
    fn weight_bytes(&self, kernel: &Kernel, rows: usize) -> usize {
        let layout = |param: usize| Layout::new(kernel.matrix(param), self.options.target.is_gpu());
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
