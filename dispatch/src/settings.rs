//! Every choice that changes how a model runs.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use hipc_ir::limits;
use hipc_ir::lower::Options;
use hipc_ir::tape::STRIP;
use hipc_kernels::cpu::Isa;
use hipc_kernels::cuda::{MOST_SPLITS, Thresholds};

use crate::Workload;

/// What is asked to run a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceKind {
    /// The unfused graph, in plain loops.
    Reference,
    Cpu,
    Cuda,
    /// The `Cuda` executor and its kernels' source, on the host.
    Emulated,
    /// `Cuda` if it can run the model, and otherwise `Cpu`.
    Best,
}

/// The GPUs that a model may use.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Gpus {
    /// The first, and as many more as the model or its ranks need.
    #[default]
    Needed,
    All,
    /// By the driver's numbers, in the order in which the layers go through them.
    These(Vec<usize>),
}

/// Whether a GPU starts a launch while the one before it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overlap {
    On,
    Off,
    /// Makes a race show: every output starts as NaN, and every launch stalls before it writes.
    Stressed,
}

/// The other models that are loaded.
#[derive(Clone, Copy, Debug)]
pub struct Neighbours {
    /// Their [`Engine::promised_host_bytes`](crate::Engine::promised_host_bytes) together.
    pub promised_host_bytes: u64,
}

/// How a model is loaded, and how much it makes room for.
#[derive(Clone, Debug)]
pub struct Settings {
    pub device: DeviceKind,
    pub gpus: Gpus,
    /// How long a rank waits for the others, before the model is given up.
    pub collective_timeout: Duration,
    /// Unless the placement gives a count of layers, a GPU keeps as much as fits.
    pub lowering: Options,
    pub thresholds: Thresholds,
    pub threads: usize,
    pub isa: Isa,
    /// Whether a GPU replays captured graphs.
    pub graphs: bool,
    pub overlap: Overlap,
    /// Positions in one sequence.
    pub context: usize,
    /// Sequences that may be open at once.
    pub sequences: usize,
    /// Whether more may be, as many as a part of the memory that is left over has room for. A scheduler keeps prefixes in
    /// those.
    pub spare_sequences: bool,
    /// Positions in the cache, for all sequences together. Without it, a full context for each, or as much as fits.
    pub cache_tokens: Option<usize>,
    /// The most bytes of each GPU's memory to use, if not all that is free.
    pub gpu_memory: Option<u64>,
    /// What a later load, such as a tower's, will need of the first GPU. The cache leaves that free, as far as it can shrink.
    pub later_bytes: u64,
    /// What other models of this process hold, if any are loaded. This one then fits whole on its device or is refused,
    /// since unloading one of them is better than running partly on the CPU.
    pub neighbours: Option<Neighbours>,
    /// The most rows in a batch. Without it, what suits the device.
    pub batch_rows: Option<usize>,
    /// Where compiled kernels are kept between runs.
    pub kernel_cache: Option<PathBuf>,
    /// Where `hipc tune` keeps what it has found. Without it, a GPU runs with its card's defaults.
    pub tuning_cache: Option<PathBuf>,
    /// A GPU compiles and binds all the tapes for this as it loads. Any other tape waits for the batch that needs it.
    pub workload: Option<Workload>,
    /// Whether a GPU holds the workload's kernels against the CPU as it loads.
    pub self_check: bool,
    /// Where the self-check's verdicts are kept between runs.
    pub verdict_cache: Option<PathBuf>,
    /// Fills each scratch buffer with NaN once it is dead, so that a stale read cannot go unnoticed.
    pub poison: bool,
}

impl Settings {
    pub fn new(device: DeviceKind, context: usize) -> Self {
        Self {
            device,
            gpus: Gpus::Needed,
            collective_timeout: Duration::from_secs(120),
            lowering: Options::default(),
            thresholds: Thresholds::default(),
            threads: num_cpus::get_physical().min(num_cpus::get()),
            isa: Isa::best(),
            graphs: true,
            overlap: Overlap::On,
            context,
            sequences: 1,
            spare_sequences: false,
            cache_tokens: None,
            gpu_memory: None,
            later_bytes: 0,
            neighbours: None,
            batch_rows: None,
            kernel_cache: None,
            tuning_cache: None,
            workload: None,
            self_check: false,
            verdict_cache: None,
            poison: false,
        }
    }

    /// Refuses settings that are out of range, or that do not go together.
    pub fn check(&self) -> crate::Result<()> {
        let page = self.lowering.page;
        let sizes = [
            ("context", self.context, limits::CONTEXT),
            ("count of threads", self.threads, 1024),
            ("count of sequences", self.sequences, 1024),
            ("count of tokens in the cache", self.cache_tokens.unwrap_or(1), 1024 * limits::CONTEXT),
            ("count of rows in a batch", self.batch_rows.unwrap_or(1), 8192),
            ("count of attention splits", self.thresholds.attention_splits, MOST_SPLITS),
            ("count of ranks", self.lowering.ranks, limits::CARDS),
            ("count of GPUs", self.named_gpus().map_or(1, <[usize]>::len), limits::CARDS),
        ];
        let ranks = self.lowering.ranks;
        let named = self.named_gpus().map_or(ranks, <[usize]>::len);
        let fault = match sizes.into_iter().find(|(_, size, most)| !(1..=*most).contains(size)) {
            Some((name, size, most)) => format!("the {name} is {size}, and must be from 1 to {most}"),
            None if !page.is_power_of_two() || page < STRIP => {
                format!("a page has {page} positions, and must have a power of two from {STRIP}")
            }
            None if ranks > 1 && named != ranks => format!("{ranks} ranks need {ranks} GPUs, and --gpus names {named}"),
            None if ranks > 1 && self.lowering.placement.uses_host() => {
                "a model that has several ranks can leave no layers or experts to the CPU".into()
            }
            None => return Ok(()),
        };
        Err(crate::Error::Usage(fault))
    }

    fn named_gpus(&self) -> Option<&[usize]> {
        if let Gpus::These(numbers) = &self.gpus { Some(numbers) } else { None }
    }
}

/// How a sequence picks its tokens. The filters apply in the order of the fields.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// What is added to the logits of some tokens.
    pub biases: BTreeMap<u32, f32>,
    /// Divides the positive logits of tokens that the sequence has, and multiplies the negative ones.
    pub repetition_penalty: f32,
    /// Taken once from the logit of each token that the reply has, and once for each time that it has it.
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// Tokens that are never picked.
    pub banned: Vec<u32>,
    /// 0 always picks the best token.
    pub temperature: f32,
    /// 0 keeps every token.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub seed: u64,
}

impl Sampling {
    /// Each sequence has room for so many biases in the row table.
    pub const MOST_BIASES: usize = 1024;

    pub const GREEDY: Self = Self {
        biases: BTreeMap::new(),
        repetition_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        banned: Vec::new(),
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        seed: 0,
    };

    pub(crate) fn has_penalty(&self) -> bool {
        (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1.0, 0.0, 0.0)
    }

    pub(crate) fn check(&self) -> crate::Result<()> {
        if self.biases.len() > Self::MOST_BIASES || self.biases.values().any(|bias| !(-1e6..=1e6).contains(bias)) {
            let fault = format!("at most {} tokens may have a bias, of at most 1e6 either way", Self::MOST_BIASES);
            return Err(crate::Error::Usage(fault));
        }
        let ranges = [
            ("temperature", self.temperature, 0.0..=f32::MAX),
            ("top-p", self.top_p, 0.0..=1.0),
            ("min-p", self.min_p, 0.0..=1.0),
            ("presence penalty", self.presence_penalty, -1e6..=1e6),
            ("frequency penalty", self.frequency_penalty, -1e6..=1e6),
            ("repetition penalty", self.repetition_penalty, f32::MIN_POSITIVE..=f32::MAX),
        ];
        match ranges.into_iter().find(|(_, value, range)| !range.contains(value)) {
            Some((name, value, _)) => Err(crate::Error::Usage(format!("a {name} of {value} is out of range"))),
            None => Ok(()),
        }
    }
}
