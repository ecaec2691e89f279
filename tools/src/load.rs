//! The arguments that commands share, and what they load.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, bail, ensure};
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use hipc_arch::{Checkpoint, Model, Quantization, RANDOM_FORMATS, Random, programs};
use hipc_dispatch::{Capacity, DeviceKind, Engine, Isa, Settings};
use hipc_ir::format::Format;
use hipc_ir::graph::Graph;
use hipc_ir::limits;
use hipc_ir::lower::{Options, Placement};
use hipc_ir::syntax::Program;
use hipc_ir::tape::Kv;

use crate::draft::Service;
use crate::output::LoadProgress;

pub const QUANTIZATIONS: [(&str, Quantization); 2] = [("q8_0", Quantization::Q8_0), ("q4_0", Quantization::Q4_0)];

/// A parser for one of a few named values.
pub fn one_of<T: Copy + Send + Sync + 'static>(
    values: &'static [(&'static str, T)],
) -> impl TypedValueParser<Value = T> {
    let find = |name: String| {
        values.iter().find(|value| value.0.eq_ignore_ascii_case(&name)).map(|value| value.1).ok_or("unknown value")
    };
    PossibleValuesParser::new(values.iter().map(|value| value.0)).try_map(find)
}

fn instruction_set() -> impl TypedValueParser<Value = Isa> {
    static AVAILABLE: LazyLock<Vec<(&str, Isa)>> =
        LazyLock::new(|| Isa::available().into_iter().map(|isa| (isa.name(), isa)).collect());
    one_of(AVAILABLE.as_slice())
}

pub fn count(range: std::ops::RangeInclusive<usize>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(*range.start() as u64..=*range.end() as u64)
}

pub fn between(low: f32, high: f32) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| {
        text.parse()
            .ok()
            .filter(|value| (low..=high).contains(value))
            .ok_or(format!("expected a number from {low} to {high}"))
    }
}

#[derive(clap::Args)]
pub struct ModelArgs {
    /// A `.ron` file, a built-in program's name, or `auto`
    pub program: String,
    /// A folder, a `.safetensors` or `.gguf` file, or a Hugging Face id, with `:Q4_K_M` to pick a GGUF file
    pub weights: String,
    #[command(flatten)]
    pub binding: BindArgs,
}

#[derive(clap::Args, Default)]
pub struct BindArgs {
    /// A folder of programs that `auto` tries before the built-in ones; may be repeated
    #[arg(long, value_name = "DIR")]
    programs: Vec<PathBuf>,
    /// Quantize floating-point matrices while they load
    #[arg(long, value_name = "FORMAT", ignore_case = true, value_parser = one_of(&QUANTIZATIONS))]
    quantize: Option<Quantization>,
}

impl BindArgs {
    /// For weights that serve as a reference.
    pub fn unquantized(&self) -> Self {
        Self { programs: self.programs.clone(), quantize: None }
    }
}

#[derive(clap::Args)]
pub struct RandomArgs {
    /// Use random weights of this format; a bare `config.json` will then do
    #[arg(long, value_name = "FORMAT", ignore_case = true, conflicts_with = "quantize", value_parser = one_of(&RANDOM_FORMATS))]
    pub random: Option<Format>,
}

pub struct Loaded {
    pub program: String,
    pub definition: Program,
    /// Where `auto` looks before the built-in programs.
    pub program_folders: Vec<PathBuf>,
    pub checkpoint: Checkpoint,
    pub model: Model,
}

pub fn locate(weights: &str) -> Result<PathBuf> {
    #[cfg(feature = "hub")]
    if let Some(id) = crate::hub::Id::parse(weights).filter(|_| !Path::new(weights).exists()) {
        return id.fetch().with_context(|| format!("{weights} is not a path here, and as a Hugging Face id"));
    }
    Ok(weights.into())
}

/// Reads headers alone. A broken program is reported before anything is downloaded.
pub fn bind(program: &str, weights: &str, binding: &BindArgs) -> Result<Loaded> {
    let named = (program != "auto").then(|| programs::load(program)).transpose()?;
    let checkpoint = Checkpoint::open(&locate(weights)?)?;
    let (name, program) = match named {
        Some(named) => (program.to_owned(), named),
        None => programs::choose(&checkpoint, &binding.programs)?,
    };
    let mut model = Model::bind(&program, &checkpoint)?;
    if let Some(format) = binding.quantize {
        ensure!(
            format.apply(&mut model),
            "{weights}: --quantize needs floating-point matrices whose rows are whole groups of 32, and it has none"
        );
    }
    Ok(Loaded { program: name, definition: program, program_folders: binding.programs.clone(), checkpoint, model })
}

impl ModelArgs {
    /// Accepts a bare config.
    pub fn describe(&self, random: Option<Format>) -> Result<Loaded> {
        let loaded = bind(&self.program, &self.weights, &self.binding)?;
        loaded.warn_of_unknown_formats(random);
        Ok(loaded.randomized(random))
    }

    pub fn load(&self, random: Option<Format>) -> Result<Loaded> {
        let loaded = self.describe(random)?;
        ensure!(
            loaded.checkpoint.has_weights() || random.is_some(),
            "{}: there is a config, but no weights",
            self.weights
        );
        Ok(loaded)
    }
}

impl Loaded {
    pub fn randomized(mut self, format: Option<Format>) -> Self {
        if let Some(format) = format {
            self.model.weights = Arc::new(Random::new(self.model.graph.clone(), format));
        }
        self
    }

    pub fn warn_of_unknown_formats(&self, random: Option<Format>) {
        if random.is_none() && !self.checkpoint.has_weights() && self.checkpoint.declares_quantization() {
            tracing::warn!("a config alone does not say which matrices are quantized, so all are taken as floats");
        }
    }

    /// Checks ids that came from `source`, and may be any integers.
    pub fn tokens(&self, ids: &[i128], source: &Path) -> Result<Vec<u32>> {
        let limit = self.model.graph.token_limit();
        let token = |&id: &i128| u32::try_from(id).ok().filter(|&id| (id as usize) < limit);
        let outside = |id| format!("{}: token {id} is outside the vocabulary of {limit}", source.display());
        ids.iter().map(|id| token(id).with_context(|| outside(id))).collect()
    }

    /// Checks ids from the command line.
    pub fn given_tokens(&self, ids: &[i128]) -> Result<Vec<u32>> {
        self.tokens(ids, &self.checkpoint.origin)
    }

    /// The same ones in every run.
    pub fn random_tokens(&self, count: usize) -> Vec<u32> {
        let mut random = fastrand::Rng::with_seed(0);
        let limit = self.model.graph.token_limit() as u32;
        (0..count).map(|_| random.u32(..limit)).collect()
    }

    /// The context to make room for: `asked`, or else `needed` and as much of `spare` as the model allows.
    pub fn context(&self, asked: Option<usize>, needed: usize, spare: usize) -> Result<usize> {
        let hard = self.model.graph.position_limit().unwrap_or(limits::CONTEXT);
        let own = self.model.graph.context.unwrap_or(hard).min(hard);
        match asked {
            Some(asked) if asked > hard => bail!(
                "{}: --context {asked} is past the model's table of {hard} positions",
                self.checkpoint.origin.display()
            ),
            Some(asked) if needed > asked => bail!("{needed} tokens are past the --context of {asked}"),
            None if needed > own => {
                bail!("{}: {needed} tokens are past the model's context of {own}", self.checkpoint.origin.display())
            }
            Some(asked) if asked > own => {
                hipc_dispatch::warn(format_args!("the model was made for a context of {own}, and --context is {asked}"))
            }
            _ => {}
        }
        Ok(asked.unwrap_or(needed.saturating_add(spare).min(own)).max(1))
    }

    pub fn engine(&self, settings: &Settings) -> Result<Engine> {
        self.engine_of(&self.model, settings)
    }

    /// `graph` is the model's, with other taps.
    pub fn engine_for(&self, graph: Arc<Graph>, settings: &Settings) -> Result<Engine> {
        self.engine_of(&Model { graph, weights: self.model.weights.clone(), summary: None }, settings)
    }

    /// `model` is this one, perhaps with a drafter.
    pub fn engine_of(&self, model: &Model, settings: &Settings) -> Result<Engine> {
        let progress = LoadProgress::default();
        let show = |stage, portion| progress.show(stage, portion);
        let engine = Engine::new(model.graph.clone(), model.weights.clone(), settings, &show);
        self.blame(engine)
    }

    /// Names the checkpoint in a fault that is its own.
    pub fn blame<T>(&self, result: hipc_dispatch::Result<T>) -> Result<T> {
        use hipc_dispatch::Error::{Context, Memory, NotFinite, Token};
        result.map_err(|error| match error {
            Context { .. } | Memory { .. } | NotFinite(_) | Token { .. } => {
                anyhow::anyhow!("{}: {error}", self.checkpoint.path().display())
            }
            _ => error.into(),
        })
    }
}

pub const DEVICES: [(&str, DeviceKind); 4] = [
    ("reference", DeviceKind::Reference),
    ("cpu", DeviceKind::Cpu),
    ("cuda", DeviceKind::Cuda),
    ("emulated", DeviceKind::Emulated),
];

#[derive(clap::Args)]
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
    #[arg(long, value_name = "GB", value_parser = between(0.0, 1e6))]
    gpu_memory: Option<f32>,
}

/// For the commands that give replies.
#[derive(clap::Args)]
pub struct SelfCheckArgs {
    /// Use a GPU without first holding its kernels against the CPU
    #[arg(long)]
    no_self_check: bool,
}

impl SelfCheckArgs {
    pub fn service(&self, capacity: Capacity) -> Service {
        Service { capacity, only_prompt: None, scores_texts: false, self_check: !self.no_self_check }
    }
}

#[derive(clap::Args)]
pub struct LoweringArgs {
    /// On a GPU, give any number of rows the bits that one row gets
    #[arg(long)]
    exact: bool,
    /// The format of the K/V cache
    #[arg(long, value_name = "FORMAT", default_value = "bf16", ignore_case = true, value_parser = one_of(&[("bf16", Kv::Bf16), ("q8", Kv::Q8)]))]
    kv: Kv,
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

/// A device's usual settings, with compiled kernels and the self-check's verdicts kept for the user.
pub fn usual_settings(device: Option<DeviceKind>, context: usize) -> Settings {
    Settings {
        kernel_cache: kernel_cache(),
        verdict_cache: user_cache("self-check"),
        ..Settings::new(device.unwrap_or(DeviceKind::Best), context)
    }
}

pub fn kernel_cache() -> Option<PathBuf> {
    user_cache("kernels")
}

fn user_cache(name: &str) -> Option<PathBuf> {
    dirs::cache_dir().map(|cache| cache.join("hipc").join(name))
}

impl DeviceArgs {
    pub fn settings(&self, context: usize) -> Settings {
        let mut settings = usual_settings(self.device, context);
        settings.threads = self.threads.unwrap_or(settings.threads);
        settings.isa = self.isa.unwrap_or(settings.isa);
        settings.lowering = self.lowering.options();
        settings.gpu_memory = self.gpu_memory.map(|gigabytes| (f64::from(gigabytes) * 1e9) as u64);
        settings.graphs = !self.no_graph;

        settings
    }
}

/// Token ids between commas or spaces, with or without square brackets.
#[derive(Clone)]
pub struct TokenList(pub Vec<i128>);

impl std::str::FromStr for TokenList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let ids = text
            .trim()
            .trim_matches(['[', ']'])
            .split(|c: char| c == ',' || c.is_whitespace())
            .filter(|id| !id.is_empty());
        let ids =
            ids.map(|id| id.parse().map_err(|_| format!("`{id}` is not a token id"))).collect::<Result<Vec<_>, _>>()?;
        if ids.is_empty() { Err("there is no token id".into()) } else { Ok(Self(ids)) }
    }
}
