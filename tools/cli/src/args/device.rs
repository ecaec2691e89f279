//! The arguments that say what runs a model, and how it is lowered.

use std::sync::LazyLock;

use clap::builder::TypedValueParser;
use hipc_dispatch::{DeviceKind, Isa, Settings};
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
    /// Use at most this many gigabytes of the GPU's memory [default: what is free]
    #[arg(long, value_name = "GB", value_parser = gigabytes)]
    gpu_memory: Option<u64>,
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
}

impl LoweringArgs {
    pub fn options(&self) -> Options {
        let placement = Placement { main_layers: self.gpu_layers, host_experts: self.cpu_experts, host_tables: false };
        Options { exact: self.exact, kv: self.kv, placement, ..Options::default() }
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

        settings
    }
}
