//! Every choice that changes how a model runs.

use std::path::PathBuf;

use hipc_ir::lower::Options;
use hipc_ir::tape::Target;
use hipc_kernels::cpu::Isa;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceKind {
    /// The unfused graph, in plain loops.
    Reference,
    Cpu,
    Cuda,
    /// The `Cuda` executor and its kernels' source, on the host.
    Emulated,
}

impl DeviceKind {
    /// A usable GPU if there is one, and otherwise the CPU.
    pub fn best() -> Self {
        match crate::device::Cuda::probe() {
            Ok(_) => Self::Cuda,
            Err(why) => {
                tracing::info!("running on the CPU: {why}");
                Self::Cpu
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub device: DeviceKind,
    /// The device replaces the target.
    pub lowering: Options,
    pub threads: usize,
    pub isa: Isa,
    /// Whether a GPU replays captured graphs.
    pub graphs: bool,
    /// Positions in one sequence.
    pub context: usize,
    /// Sequences that may be open at once.
    pub sequences: usize,
    /// The most rows in a step. Without it, what suits the device.
    pub step_rows: Option<usize>,
    /// Where compiled kernels are kept between runs.
    pub kernel_cache: Option<PathBuf>,
    /// Fills each scratch buffer with NaN once it is dead, so that a stale read cannot go unnoticed.
    pub poison: bool,
}

impl Settings {
    pub fn new(device: DeviceKind, context: usize) -> Self {
        Self {
            device,
            lowering: Options::new(Target::Cpu),
            threads: num_cpus::get_physical().min(num_cpus::get()),
            isa: Isa::best(),
            graphs: true,
            context,
            sequences: 1,
            step_rows: None,
            kernel_cache: None,
            poison: false,
        }
    }
}

/// How a sequence picks its tokens. The filters apply in the order of the fields.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// Divides the positive logits of tokens that the sequence has, and multiplies the negative ones.
    pub repetition_penalty: f32,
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
    pub const GREEDY: Self = Self {
        repetition_penalty: 1.0,
        banned: Vec::new(),
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        seed: 0,
    };

    pub(crate) fn check(&self) -> crate::Result<()> {
        let ranges = [
            ("temperature", self.temperature, 0.0..=f32::MAX),
            ("top-p", self.top_p, 0.0..=1.0),
            ("min-p", self.min_p, 0.0..=1.0),
            ("repetition penalty", self.repetition_penalty, f32::MIN_POSITIVE..=f32::MAX),
        ];
        match ranges.into_iter().find(|(_, value, range)| !range.contains(value)) {
            Some((name, value, _)) => Err(crate::Error::Usage(format!("a {name} of {value} is out of range"))),
            None => Ok(()),
        }
    }
}
