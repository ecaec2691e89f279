//! Brings a model onto a device: it is fitted, loaded, checked and made ready. The default device falls back to the CPU.

use std::sync::Arc;
use std::time::Instant;

use hipc_ir::format::Weights;
use hipc_ir::graph::Graph;
use hipc_ir::lower::Options;
use hipc_ir::tape::Verified;
use hipc_kernels::Target;

use crate::device::{Cpu, Cuda, Description, Device, Emulated};
use crate::executor::{Executor, Reference, StateSize, TapeExecutor};
use crate::fit::Fit;
use crate::room::Room;
use crate::self_check::SelfCheck;
use crate::state::{Shape, Sizes, State};
use crate::tune::KeptTuning;
use crate::workload::encoder_keys;
use crate::{Compiler, DeviceKind, Error, Overlap, Progress, Result, Settings, Stage, warn};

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
            DeviceKind::Cpu => self.on(self.cpu()),
            DeviceKind::Cuda => self.on_the_gpu(),
            DeviceKind::Emulated => self.on(Box::new(Emulated::new(self.settings)?)),
            DeviceKind::Best => self.on_the_best(),
        }
    }

    fn on_the_best(&self) -> Result<Resident> {
        // A count of layers is given where a result must repeat, so it is never changed.
        let is_placed = self.settings.lowering.placement.main_layers.is_some();
        match self.on_the_gpu() {
            Err(Error::NoDriver) => tracing::info!("running on the CPU: no NVIDIA driver was found"),
            Err(error @ Error::Memory { .. }) if is_placed || self.settings.neighbours.is_some() => return Err(error),
            Err(cause @ (Error::Device(_) | Error::Memory { .. })) => {
                warn(format_args!("running on the CPU, since the GPU cannot be used: {cause}"))
            }
            loaded => return loaded,
        }
        self.on(self.cpu())
    }

    fn on_the_gpu(&self) -> Result<Resident> {
        self.on(Box::new(Cuda::open(self.settings)?))
    }

    fn cpu(&self) -> Box<dyn Device> {
        let mut cpu = Cpu::new(self.settings, self.weights.clone());
        cpu.keeps_tables = self.graph.encodes.is_some();
        Box::new(cpu)
    }

    /// With the placement that was asked for, which fitting may change.
    fn compiler(&self, target: Target, needs_exact: bool) -> Compiler {
        let Settings { lowering, overlap, thresholds, .. } = *self.settings;
        let exact = lowering.exact || needs_exact;
        let reuse_buffers = lowering.reuse_buffers && overlap != Overlap::Stressed;
        let options = Options { exact, reuse_buffers, ..lowering };
        let mut compiler = Compiler::new(self.graph.clone(), &**self.weights, target, options);
        compiler.thresholds = thresholds;
        compiler
    }

    /// It reads every weight for every batch, so it is no more use than the CPU where those do not fit.
    fn on_the_reference(&self) -> Result<Resident> {
        let compiler = self.compiler(Target::Cpu, false);
        let fit = Fit::find(&compiler, self.settings, REFERENCE_ROWS, &Room::of_the_host())?;
        let executor = Box::new(Reference::new(self.graph.clone(), self.weights.clone(), compiler.options));
        Ok(Resident {
            executor,
            state: self.state(&fit),
            host_cache_bytes: fit.host_cache_bytes(),
            gpu_bytes: 0,
            compiler: fit.compiler,
            name: "reference".into(),
            kept_tuning: None,
        })
    }

    /// Checks that the model fits before it allocates or loads anything.
    fn on(&self, mut device: Box<dyn Device>) -> Result<Resident> {
        let Self { settings, weights, progress, .. } = *self;
        let Description { mut name, target, needs_exact, tuning, .. } = device.description();
        let compiler = self.compiler(target, needs_exact);
        let kept_tuning = match (&settings.tuning_cache, tuning) {
            (Some(folder), Some(defaults)) => Some(KeptTuning::new(folder, &name, defaults.card, &compiler)),
            _ => None,
        };
        if let Some(tuning) = kept_tuning.as_ref().and_then(KeptTuning::get) {
            tracing::info!("using what `hipc tune` has found: {tuning:?}");
            device.tune(tuning);
        }
        let room = Room::of(&*device, &compiler, settings)?;
        let fit = Fit::find(&compiler, settings, compiler.batch_rows(), &room)?;
        let tapes = self.tapes_to_prepare(&fit)?;
        let checks_itself = settings.self_check && !tapes.is_empty();
        let check = checks_itself.then(|| SelfCheck::plan(&*device, &fit.compiler, settings, &tapes)).transpose()?;

        let mut devices = vec![device];
        if fit.shares.len() > 1 {
            let host = self.cpu();
            name += &format!(" and {}: {}", host.description().name, fit.compiler.placement());
            devices.push(host);
        }
        let mut executor = TapeExecutor::new(devices, &fit, weights, settings, room.graph_nodes, progress)?;
        if let Some(check) = check {
            check.run(&mut executor, weights, progress)?;
        }
        let state = self.state(&fit);
        let table_words = state.words.table().0.len();
        let size = StateSize { table_words, pool_pages: fit.pool_pages.clone(), sequences: fit.sequences };
        executor.furnish(&fit.shares, &size)?;
        if !tapes.is_empty() {
            let started = Instant::now();
            Stage::Compiling.go_through(&tapes, progress, |tape| executor.compile(tape))?;
            executor.bind_all(tapes)?;
            tracing::info!("bound {} tape(s) in {:.0?}", executor.ready_keys().len(), started.elapsed());
        }
        let host_cache_bytes = fit.host_cache_bytes();
        let gpu_bytes = fit.gpu_bytes();
        Ok(Resident {
            executor: Box::new(executor),
            compiler: fit.compiler,
            state,
            name,
            kept_tuning,
            host_cache_bytes,
            gpu_bytes,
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
