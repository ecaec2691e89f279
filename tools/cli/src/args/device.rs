//! The arguments that say what runs a model, and how it is lowered.

use std::sync::{LazyLock, Once};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::builder::TypedValueParser;
use hipc_arch::Model;
use hipc_dispatch::{Compiler, DeviceKind, Gpus, Isa, Settings, Target};
use hipc_ir::limits;
use hipc_ir::lower::{Options, Placement};
use hipc_ir::tape::Kv;
use hipc_runtime::usual_settings;

use super::values::{count, gigabytes, one_of};

fn instruction_set() -> impl TypedValueParser<Value = Isa> {
    static AVAILABLE: LazyLock<Vec<(&str, Isa)>> =
        LazyLock::new(|| Isa::available().into_iter().map(|isa| (isa.name(), isa)).collect());
    one_of(AVAILABLE.as_slice())
}

pub const DEVICES: [(&str, DeviceKind); 4] = [
    ("reference", DeviceKind::Reference),
    ("cpu", DeviceKind::Cpu),
    ("cuda", DeviceKind::Cuda),
    ("emulated", DeviceKind::Emulated),
];

/// The flags of the device.
#[derive(clap::Args, Clone)]
pub struct DeviceArgs {
    /// The executor [default: cuda if it can run the model, else cpu]
    #[arg(long, value_parser = one_of(&DEVICES))]
    device: Option<DeviceKind>,
    /// CPU threads [default: the physical cores]
    #[arg(long, value_name = "N", value_parser = count(1..=1024))]
    threads: Option<usize>,
    /// The CPU's instruction set, of those that this processor has [default: the first]
    #[arg(long, value_parser = instruction_set())]
    isa: Option<Isa>,
    /// On a GPU, launch kernels one by one in place of replaying a graph
    #[arg(long)]
    no_graph: bool,
    /// Positions to make room for [default: what the command needs, within the model's context]
    #[arg(long, value_name = "N", value_parser = count(1..=limits::CONTEXT))]
    pub context: Option<usize>,
    #[command(flatten)]
    lowering: LoweringArgs,
    /// Use at most this many gigabytes of each GPU's memory [default: what is free]
    #[arg(long, value_name = "GB", value_parser = gigabytes)]
    gpu_memory: Option<u64>,
    /// With --tensor-parallel, the seconds that the GPUs may take over one batch before the run fails [default: 120]
    #[arg(long, value_name = "S", requires = "tensor_parallel", value_parser = count(1..=1_000_000))]
    collective_timeout: Option<usize>,
}

/// For the commands that give replies.
#[derive(clap::Args, Clone)]
pub struct SelfCheckArgs {
    /// Use a GPU without first holding its kernels against the CPU
    #[arg(long)]
    no_self_check: bool,
}

impl SelfCheckArgs {
    pub fn over(&self, settings: Settings) -> Settings {
        Settings { self_check: !self.no_self_check, ..settings }
    }
}

const CACHE_FORMATS: [(&str, Kv); 4] = [("bf16", Kv::Bf16), ("f16", Kv::F16), ("f32", Kv::F32), ("q8", Kv::Q8)];

/// `all`, or the numbers of GPUs between commas.
fn gpus(text: &str) -> Result<Gpus, String> {
    if text.trim().eq_ignore_ascii_case("all") {
        return Ok(Gpus::All);
    }
    let mut numbers = Vec::new();
    for word in text.split(',').map(str::trim) {
        let number =
            word.parse().map_err(|_| format!("`{word}` is no GPU's number: expected `all`, or a list such as 0,1"))?;
        if numbers.contains(&number) {
            return Err(format!("GPU {number} is named twice"));
        }
        numbers.push(number);
    }
    if numbers.len() > limits::CARDS {
        return Err(format!("a model runs on at most {} GPUs", limits::CARDS));
    }
    Ok(Gpus::These(numbers))
}

/// The flags that change a tape.
#[derive(clap::Args, Clone)]
pub struct LoweringArgs {
    /// On a GPU, give any number of rows the bits that one row gets
    #[arg(long)]
    exact: bool,
    /// The format of the KV cache [default: f16 for F16 and F32 weights, otherwise bf16]
    #[arg(long, value_name = "FORMAT", ignore_case = true, value_parser = one_of(&CACHE_FORMATS))]
    kv: Option<Kv>,
    /// Keep the last N layers on the GPU, and run the others on the CPU [default: as many as fit]
    #[arg(long, value_name = "N")]
    gpu_layers: Option<usize>,
    /// Run the experts on the CPU, beside a GPU
    #[arg(long)]
    cpu_experts: bool,
    /// The GPUs to split the layers among, such as 0,1 or `all` [default: the first, and more if the model needs them]
    #[arg(long, value_name = "LIST", value_parser = gpus)]
    gpus: Option<Gpus>,
    /// Cut every layer among N GPUs of one kind, which exchange their results through NCCL
    #[arg(long, value_name = "N", conflicts_with_all = ["gpu_layers", "cpu_experts"], value_parser = count(1..=limits::CARDS))]
    tensor_parallel: Option<usize>,
}

impl LoweringArgs {
    fn options(&self) -> Options {
        let placement =
            Placement { main_layers: self.gpu_layers, host_experts: self.cpu_experts, ..Placement::default() };
        let ranks = self.tensor_parallel.unwrap_or(1);
        Options { exact: self.exact, kv: self.kv, placement, ranks, ..Options::default() }
    }

    /// For a target that need not be present. Its cards are taken to be alike, and each to hold one sequence of this context.
    pub fn compiler(&self, model: &Model, target: Target, context: usize) -> Result<Compiler> {
        let lowering = self.options();
        let gpus = self.gpus.clone().unwrap_or_default();
        Settings { lowering, gpus: gpus.clone(), ..Settings::new(DeviceKind::Cpu, context) }.check()?;
        ensure!(gpus == Gpus::Needed || !target.is_host(), "--gpus needs a GPU's --target, such as sm_90");
        let compiler = Compiler::new(model.graph.clone(), &*model.weights, target, lowering);
        match gpus {
            Gpus::These(numbers) if lowering.ranks == 1 => Ok(compiler.on_equal_cards(&numbers, context)?),
            Gpus::All if lowering.ranks == 1 => {
                bail!("this command looks at no GPU, so --gpus needs a list such as 0,1")
            }
            _ => Ok(compiler),
        }
    }
}

impl DeviceArgs {
    pub fn is_reference(&self) -> bool {
        self.device == Some(DeviceKind::Reference)
    }

    pub fn settings(&self, context: usize) -> Settings {
        let mut settings = usual_settings(self.device, context);
        settings.threads = self.threads.unwrap_or(settings.threads);
        settings.isa = self.isa.unwrap_or(settings.isa);
        settings.lowering = self.lowering.options();
        settings.gpu_memory = self.gpu_memory;
        settings.graphs = !self.no_graph;
        settings.gpus = self.lowering.gpus.clone().unwrap_or_default();
        settings.collective_timeout =
            self.collective_timeout.map_or(settings.collective_timeout, |seconds| Duration::from_secs(seconds as u64));
        self.warn_of_idle_flags();
        settings
    }

    fn warn_of_idle_flags(&self) {
        static WARNED: Once = Once::new();
        let LoweringArgs { gpus, tensor_parallel, .. } = &self.lowering;
        let warning = match self.device {
            Some(DeviceKind::Reference) if gpus.is_some() || tensor_parallel.is_some() => {
                "`reference` runs the whole model in one piece, whatever --gpus and --tensor-parallel say"
            }
            Some(DeviceKind::Cpu) if gpus.is_some() => "--gpus does nothing with --device cpu",
            _ => return,
        };
        WARNED.call_once(|| tracing::warn!("{warning}"));
    }
}
