//! From a program's name and a path or id to a model that is bound, and from there to an engine.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use hipc_arch::{Adapter, AdapterFloats, Checkpoint, Model, Quantization, Random, programs};
use hipc_dispatch::{DeviceKind, Encoder, Engine, Portion, Settings};
use hipc_ir::format::Format;
use hipc_ir::graph::Graph;
use hipc_ir::limits;
use hipc_ir::syntax::{Program, Role};

use crate::located::{Located, Need};
use crate::progress::{Activity, Progress};
use crate::vision::{MaybeVision, TowerChoices};

/// The sort of model that a command can use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Sort {
    /// One that generates text.
    #[default]
    Decoder,
    /// One that makes vectors of texts.
    Encoder,
    /// The part of a decoder's checkpoint that makes rows of images.
    Tower,
    /// Whichever the program is. `auto` takes an encoder if the checkpoint says how it pools.
    Any,
}

/// How weights are found and bound to a program. By default it tells nobody of its progress.
#[derive(Clone, Default)]
pub struct Loader {
    pub sort: Sort,
    /// Whether a decoder is to take images, if it has a tower.
    pub sees: bool,
    pub tower: TowerChoices,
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
    /// A decoder's tower, whose rows the model then takes.
    pub vision: MaybeVision,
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
        let with_tower = (self.sees || self.sort == Sort::Tower) && self.tower.mmproj.is_none();
        self.locate(
            weights,
            if self.headers_suffice { Need::Headers } else { Need::Weights { vet: &vet, with_tower } },
        )?
        .open()
    }

    fn adapter(&self, lora: &Lora) -> Result<(Adapter, f32)> {
        Ok((Adapter::open(&self.locate(&lora.source, Need::Adapter)?.path)?, lora.scale))
    }

    /// Reads headers alone, and accepts a bare config. A broken program is reported before anything is downloaded.
    pub fn open(&self, program: &str, weights: &str) -> Result<Loaded> {
        let program = match &self.tower.program {
            Some(tower) if self.sort == Sort::Tower && program == "auto" => tower,
            _ => program,
        };
        let named = (program != "auto").then(|| programs::load(program)).transpose()?;
        let mut adapters = self.adapters.iter().map(|lora| self.adapter(lora)).collect::<Result<Vec<_>>>()?;
        let mut checkpoint = self.checkpoint(weights, named.as_ref())?;
        ensure!(!checkpoint.is_mmproj(), "{weights}: it is a tower's file; name its model, and give this as --mmproj");
        for path in &self.extra_weights {
            checkpoint.add_extra_weights(path)?;
        }
        let named = named.map(|named| (program.to_owned(), named));
        let mut loaded = self.bind(named, checkpoint)?;
        if self.sees && loaded.definition.role() == Role::Model {
            loaded.vision = self.give_sight(&mut loaded, &mut adapters)?;
        }
        if let Some(format) = self.quantize {
            ensure!(
                format.apply(&mut loaded.model),
                "{weights}: --quantize needs floating-point matrices whose rows are whole groups of 32, and it has none"
            );
        }
        loaded.adapted(&adapters)
    }

    /// Binds the `named` program, or the one that `auto` chooses, to the checkpoint as that sort of program sees it.
    pub(crate) fn bind(&self, named: Option<(String, Program)>, checkpoint: Checkpoint) -> Result<Loaded> {
        let is_tower = named.as_ref().map_or(self.sort == Sort::Tower, |(_, named)| named.role() == Role::Tower);
        let checkpoint = if is_tower { self.tower_of(&checkpoint)? } else { checkpoint };
        let (program, definition) = named.map_or_else(|| self.choose(&checkpoint), Ok)?;
        self.check_sort(&program, definition.role(), &checkpoint)?;
        let checkpoint = if definition.role() == Role::Encoder { checkpoint.for_encoder()? } else { checkpoint };

        if self.sort == Sort::Decoder && checkpoint.declares_pooling() {
            let path = checkpoint.path().display();
            hipc_dispatch::warn(format_args!(
                "{path}: it says how its rows are pooled, so it is likely for `hipc embed`"
            ));
        }
        let model = Model::bind_for(self.context, &definition, &checkpoint)?;
        warn_of_unread(&model, &definition, &checkpoint);
        let vision = Err("it was loaded for text alone".to_owned());
        Ok(Loaded { program, definition, loader: self.clone(), checkpoint, model, vision })
    }

    fn tower_of(&self, decoder: &Checkpoint) -> Result<Checkpoint> {
        Ok(decoder.for_tower(self.tower.mmproj.as_deref(), self.tower.image_tokens)?)
    }

    fn choose(&self, checkpoint: &Checkpoint) -> Result<(String, Program)> {
        let choose = match self.sort {
            Sort::Tower => programs::choose_tower,
            Sort::Encoder => programs::choose_encoder,
            Sort::Any if checkpoint.declares_pooling() => programs::choose_encoder,
            Sort::Any | Sort::Decoder => programs::choose,
        };
        Ok(choose(checkpoint, &self.program_folders)?)
    }

    fn check_sort(&self, program: &str, role: Role, checkpoint: &Checkpoint) -> Result<()> {
        let (sort, is) = match role {
            Role::Model | Role::Drafter | Role::Head => (Sort::Decoder, "generates text, as `hipc run` does"),
            Role::Encoder => (Sort::Encoder, "makes vectors of texts, as `hipc embed` does"),
            Role::Tower => (Sort::Tower, "makes rows of images for a decoder, as `hipc embed --image` shows"),
        };
        let wanted = match self.sort {
            wanted if wanted == sort => return Ok(()),
            Sort::Any => return Ok(()),
            Sort::Decoder => "generates no text",
            Sort::Encoder => "is no encoder of texts",
            Sort::Tower => "is no tower",
        };
        bail!("{}: its program `{program}` {wanted}. It {is}", checkpoint.path().display())
    }

    /// As [`Self::open`], for a model that is to run, which must have weights.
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
    use hipc_dispatch::Error::{Context, Memory, NotFinite, Token, VectorNotFinite};
    match error {
        Context { .. } | Memory { .. } | NotFinite(_) | Token { .. } | VectorNotFinite => {
            anyhow::Error::from(error).context(checkpoint.display().to_string())
        }
        _ => error.into(),
    }
}

impl Loaded {
    /// With each adapter added at its scale.
    pub(crate) fn adapted(self, adapters: &[(Adapter, f32)]) -> Result<Self> {
        let kind = self.checkpoint.kind;
        for warning in adapters.iter().filter_map(|(adapter, _)| adapter.warning(&self.definition, kind)) {
            hipc_dispatch::warn(format_args!("{warning}"));
        }
        let model = self.model.adapted(&self.definition, kind, adapters, self.loader.adapter_floats)?;
        Ok(Self { model, ..self })
    }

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

    /// The model is an encoder or a tower.
    pub(crate) fn encoder(&self, settings: &Settings) -> hipc_dispatch::Result<Encoder> {
        let show = |stage, portion| self.loader.report(Activity::Engine(stage), portion);
        // The emulated GPU is itself an instrument.
        let self_check = settings.self_check && settings.device != DeviceKind::Emulated;
        Encoder::new(
            self.model.graph.clone(),
            self.model.weights.clone(),
            &Settings { self_check, ..settings.clone() },
            &show,
        )
    }

    /// Names the checkpoint in a fault that is its own.
    pub fn blame<T>(&self, result: hipc_dispatch::Result<T>) -> Result<T> {
        result.map_err(|error| blame(self.checkpoint.path(), error))
    }
}
