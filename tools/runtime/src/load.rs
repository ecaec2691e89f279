//! From a program's name and a path or id to a model that is bound, and from there to an engine.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use hipc_arch::{Adapter, AdapterFloats, Checkpoint, Model, Quantization, Random, programs};
use hipc_dispatch::{Engine, Portion, Settings};
use hipc_ir::format::Format;
use hipc_ir::graph::Graph;
use hipc_ir::limits;
use hipc_ir::syntax::Program;

use crate::located::{Located, Need};
use crate::progress::{Activity, Progress};

/// How weights are found and bound to a program. By default it tells nobody of its progress.
#[derive(Clone, Default)]
pub struct Loader {
    /// Where `auto` looks before the built-in programs.
    pub program_folders: Vec<PathBuf>,
    /// What floating-point matrices become while they load.
    pub quantize: Option<Quantization>,
    /// Safetensors files whose tensors the program may read as well.
    pub extra_weights: Vec<PathBuf>,
    pub adapters: Vec<Lora>,
    pub adapter_floats: AdapterFloats,
    /// The context that the user has asked for. A program may choose its RoPE frequencies by it.
    pub context: Option<usize>,
    /// Whether no weight will be read, so that only headers need come from the Hub.
    pub headers_suffice: bool,
    pub progress: Option<Progress>,
}

/// A LoRA adapter that is to be applied.
#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    /// A path, or a Hugging Face id.
    pub source: String,
    /// A factor on its change to each matrix.
    pub scale: f32,
}

/// A program that has been checked against a checkpoint. No weight has been read yet.
pub struct Loaded {
    /// The name or path of the program.
    pub program: String,
    pub definition: Program,
    /// What opened it, and opens its drafter.
    pub(crate) loader: Loader,
    pub checkpoint: Checkpoint,
    pub model: Model,
}

impl Loader {
    /// The path of weights. Of a Hugging Face id, as much is downloaded as is needed, unless there is such a path here.
    #[cfg_attr(not(feature = "hub"), allow(unused_variables))]
    pub fn locate(&self, weights: &str, need: Need) -> Result<Located> {
        #[cfg(feature = "hub")]
        if !hipc_files::is_present(Path::new(weights))
            && let Some(id) = crate::hub::Id::parse(weights)
        {
            return self
                .fetch(&id, need)
                .with_context(|| format!("{weights} is not a path here, and as a Hugging Face id"));
        }
        Ok(PathBuf::from(weights).into())
    }

    #[cfg(feature = "hub")]
    pub fn fetch(&self, id: &crate::hub::Id, need: Need) -> Result<Located> {
        crate::hub::fetch(id, need, &|activity, portion| self.report(activity, portion))
    }

    /// Refuses a config that cannot be read, or for which there is no program: neither the `named` one, nor one for `auto`.
    pub fn vet(&self, path: &Path, named: Option<&Program>) -> Result<()> {
        let checkpoint = Checkpoint::open(path)?;
        if named.is_none() {
            programs::choose(&checkpoint, &self.program_folders)?;
        }
        Ok(())
    }

    /// Opens a checkpoint that is to be bound to the `named` program, or to one that `auto` finds.
    pub(crate) fn checkpoint(&self, weights: &str, named: Option<&Program>) -> Result<Checkpoint> {
        let vet = |path: &Path| self.vet(path, named);
        self.locate(weights, if self.headers_suffice { Need::Headers } else { Need::Weights { vet: &vet } })?.open()
    }

    fn adapter(&self, lora: &Lora) -> Result<(Adapter, f32)> {
        Ok((Adapter::open(&self.locate(&lora.source, Need::Adapter)?.path)?, lora.scale))
    }

    /// Reads headers alone, and accepts a bare config. A broken program is reported before anything is downloaded.
    pub fn open(&self, program: &str, weights: &str) -> Result<Loaded> {
        let named = (program != "auto").then(|| programs::load(program)).transpose()?;
        let adapters = self.adapters.iter().map(|lora| self.adapter(lora)).collect::<Result<Vec<_>>>()?;
        let mut checkpoint = self.checkpoint(weights, named.as_ref())?;
        for path in &self.extra_weights {
            checkpoint.add_extra_weights(path)?;
        }
        let (program, definition) = match named {
            Some(named) => (program.to_owned(), named),
            None => programs::choose(&checkpoint, &self.program_folders)?,
        };
        let mut model = Model::bind_for(self.context, &definition, &checkpoint)?;
        warn_of_unread(&model, &definition, &checkpoint);
        if let Some(format) = self.quantize {
            ensure!(
                format.apply(&mut model),
                "{weights}: --quantize needs floating-point matrices whose rows are whole groups of 32, and it has none"
            );
        }
        for warning in adapters.iter().filter_map(|(adapter, _)| adapter.warning(&definition, checkpoint.kind)) {
            hipc_dispatch::warn(format_args!("{warning}"));
        }
        let model = model.adapted(&definition, checkpoint.kind, &adapters, self.adapter_floats)?;
        Ok(Loaded { program, definition, loader: self.clone(), checkpoint, model })
    }

    /// The same for a model that is to run, which must have weights.
    pub fn open_weights(&self, program: &str, weights: &str) -> Result<Loaded> {
        let loaded = self.open(program, weights)?;
        ensure!(loaded.checkpoint.has_weights(), "{weights}: there is a config, but no weights");
        Ok(loaded)
    }

    fn report(&self, activity: Activity, portion: Portion) {
        if let Some(progress) = &self.progress {
            progress(activity, portion);
        }
    }
}

/// Warns of the keys and files of a checkpoint that its model does not read.
pub(crate) fn warn_of_unread(model: &Model, program: &Program, checkpoint: &Checkpoint) {
    for warning in model.warnings(program, checkpoint) {
        hipc_dispatch::warn(format_args!("{warning}"));
    }
}

/// Names the checkpoint in a fault that is its own.
pub(crate) fn blame(checkpoint: &Path, error: hipc_dispatch::Error) -> anyhow::Error {
    use hipc_dispatch::Error::{Context, Memory, NotFinite, Token};
    match error {
        Context { .. } | Memory { .. } | NotFinite(_) | Token { .. } => {
            anyhow::Error::from(error).context(checkpoint.display().to_string())
        }
        _ => error.into(),
    }
}

impl Loaded {
    /// With random weights of a format, if one is given, in place of its own.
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

    /// The positions that not even `--context` can go past.
    fn position_limit(&self) -> usize {
        self.model.graph.position_limit().unwrap_or(limits::CONTEXT)
    }

    /// The positions that the model was made for.
    pub fn own_context(&self) -> usize {
        self.model.graph.context.unwrap_or(usize::MAX).min(self.position_limit())
    }

    /// The context to make room for: `asked`, or else `needed` and as much of `spare` as the model allows.
    pub fn context(&self, asked: Option<usize>, needed: usize, spare: usize) -> Result<usize> {
        let hard = self.position_limit();
        let own = self.own_context();
        match asked {
            Some(asked) if asked > hard => bail!(
                "{}: --context {asked} is past the model's table of {hard} positions",
                self.checkpoint.origin.display()
            ),
            Some(asked) if needed > asked => bail!("{needed} tokens are past the --context of {asked}"),
            None if needed > own => {
                let is_short_regime = self.model.graph.regime_end == Some(own);
                let advice = if is_short_regime { "; a longer --context sets the model up for more" } else { "" };
                let origin = self.checkpoint.origin.display();
                bail!("{origin}: {needed} tokens are past the model's context of {own}{advice}")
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

    /// `model` is this one, perhaps with a drafter or with other formats.
    pub fn engine_of(&self, model: &Model, settings: &Settings) -> Result<Engine> {
        let show = |stage, portion| self.loader.report(Activity::Engine(stage), portion);
        let engine = Engine::new(model.graph.clone(), model.weights.clone(), settings, &show);
        self.blame(engine)
    }

    /// Names the checkpoint in a fault that is its own.
    pub fn blame<T>(&self, result: hipc_dispatch::Result<T>) -> Result<T> {
        result.map_err(|error| blame(self.checkpoint.path(), error))
    }
}
