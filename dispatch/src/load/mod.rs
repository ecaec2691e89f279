//! Brings a model onto its devices: it is fitted, loaded, checked and made ready. The default device falls back to the CPU.

mod by_layers;
mod by_ranks;
mod cards;

use std::sync::Arc;

use cards::Kind;
use hipc_ir::format::Weights;
use hipc_ir::graph::Graph;
use hipc_ir::lower::Options;
use hipc_ir::tape::Verified;
use hipc_kernels::Target;

use crate::executor::{Executor, Reference, StateSize};
use crate::fit::{Fit, Search};
use crate::room::Room;
use crate::state::{Shape, Sizes, State};
use crate::tune::KeptTuning;
use crate::workload::encoder_keys;
use crate::{Compiler, DeviceKind, Error, Gpus, Overlap, Progress, Result, Settings, warn};

/// The reference keeps every row's logits, so it takes a prompt in small batches.
const REFERENCE_ROWS: usize = 64;

/// A model on its device, with no sequence open.
pub(crate) struct Resident {
    pub executor: Box<dyn Executor>,
    pub compiler: Compiler,
    pub state: State,
    /// The device, in words.
    pub name: String,
    /// Present for a GPU, if the settings have a folder for tunings.
    pub kept_tuning: Option<KeptTuning>,
    pub host_cache_bytes: u64,
    pub gpu_bytes: u64,
    /// The number of its first GPU, or 0.
    pub first_gpu: usize,
}

/// What a load starts from.
pub(crate) struct Loader<'a> {
    pub graph: &'a Arc<Graph>,
    pub weights: &'a Arc<dyn Weights>,
    pub settings: &'a Settings,
    pub progress: Progress<'a>,
}

impl Loader<'_> {
    pub fn load(&self) -> Result<Resident> {
        match self.settings.device {
            DeviceKind::Reference => self.on_the_reference(),
            DeviceKind::Cpu => self.on(Kind::Cpu),
            DeviceKind::Cuda => self.on(Kind::Cuda),
            DeviceKind::Emulated => self.on(Kind::Emulated),
            DeviceKind::Best => self.on_the_best(),
        }
    }

    fn on_the_best(&self) -> Result<Resident> {
        // Whoever names GPUs, or asks for ranks, has no use for the CPU in their place.
        if self.settings.gpus != Gpus::Needed || self.settings.lowering.ranks > 1 {
            return self.on(Kind::Cuda);
        }
        // A count of layers is given where a result must repeat, so it is never changed.
        let is_placed = self.settings.lowering.placement.main_layers.is_some();
        match self.on(Kind::Cuda) {
            Err(Error::NoDriver) => tracing::info!("running on the CPU: no NVIDIA driver was found"),
            Err(error @ Error::Memory { .. }) if is_placed || self.settings.neighbours.is_some() => return Err(error),
            Err(cause @ (Error::Device(_) | Error::Memory { .. })) => {
                warn(format_args!("running on the CPU, since the GPU cannot be used: {cause}"))
            }
            loaded => return loaded,
        }
        self.on(Kind::Cpu)
    }

    /// Checks that the model fits before it allocates or loads anything.
    fn on(&self, kind: Kind) -> Result<Resident> {
        if self.settings.lowering.ranks > 1 { self.by_ranks(kind) } else { self.by_layers(kind) }
    }

    /// With the placement that was asked for, which fitting may change.
    fn compiler(&self, target: Target, needs_exact: bool) -> Compiler {
        let Settings { lowering, overlap, thresholds, .. } = *self.settings;
        let exact = lowering.exact || needs_exact;
        let reuse_buffers = lowering.reuse_buffers && overlap != Overlap::Stressed;
        // The reference judges the ranks, so it has none.
        let ranks = if self.settings.device == DeviceKind::Reference { 1 } else { lowering.ranks };
        let options = Options { exact, reuse_buffers, ranks, ..lowering };
        let mut compiler = Compiler::new(self.graph.clone(), &**self.weights, target, options);
        compiler.thresholds = thresholds;
        compiler
    }

    /// It reads every weight for every batch, so it is no more use than the CPU where those do not fit.
    fn on_the_reference(&self) -> Result<Resident> {
        let compiler = self.compiler(Target::Cpu, false);
        let rooms = &[Room::of_the_host()];
        let fit =
            Search { compiler: &compiler, settings: self.settings, usual_rows: REFERENCE_ROWS, rooms }.find()?.fit;
        let executor = Box::new(Reference::new(self.graph.clone(), self.weights.clone(), compiler.options));
        Ok(Resident {
            executor,
            state: self.state(&fit),
            host_cache_bytes: fit.host_cache_bytes(),
            gpu_bytes: 0,
            first_gpu: 0,
            compiler: fit.compiler,
            name: "reference".into(),
            kept_tuning: None,
        })
    }

    /// The CPU compiles nothing, so it takes each tape when a batch first needs it.
    fn tapes_to_prepare(&self, fit: &Fit) -> Result<Vec<Verified>> {
        match self.settings.workload {
            Some(workload) if !fit.compiler.target.is_host() => {
                let keys = match self.graph.pooling() {
                    Some(pooling) => encoder_keys(fit.batch_rows, pooling),
                    None => workload.keys(fit.batch_rows, self.graph.drafts()),
                };
                keys.into_iter().map(|key| fit.compiler.tape(key)).collect()
            }
            _ => Ok(Vec::new()),
        }
    }

    fn state(&self, fit: &Fit) -> State {
        let graph = self.graph;
        let page = fit.compiler.options.page;
        let shape = Shape::of(
            graph,
            Sizes { batch_rows: fit.batch_rows, context: fit.context, sequences: fit.sequences, page },
        );
        State::new(shape, graph.pools().into_iter().zip(fit.pool_pages.iter().copied()))
    }
}

fn state_size(fit: &Fit, state: &State) -> StateSize {
    StateSize { table_words: state.words.table().0.len(), pool_pages: fit.pool_pages.clone(), sequences: fit.sequences }
}
