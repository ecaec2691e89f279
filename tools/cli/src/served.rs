//! How `hipc serve` and `hipc batch` load a model for many requests at once.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use hipc_dispatch::{Capacity, Neighbours, PrefixFolder, Settings};
use hipc_ir::encoder::Encodes;
use hipc_runtime::{Draft, Embedder, Loaded, Loader, Purpose, Runtime, Sort, Text};
use hipc_server::{Source, Started};

use crate::args::{DeviceArgs, DraftArgs, ModelArgs, ModelName, SelfCheckArgs, TowerArgs, count};

/// The prefixes that the cache is sized for, unless a flag gives their number. More are kept if there is room.
const LEAST_PREFIXES: usize = 16;

/// The arguments that those two commands share.
#[derive(clap::Args, Clone)]
pub struct ServedArgs {
    #[command(flatten)]
    model: ModelArgs,
    /// A Jinja chat template to use in place of the checkpoint's
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// Requests that run at once
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = count(1..=256))]
    pub parallel: usize,
    /// Prompts that are kept for later ones to start from [default: as many as fit]
    #[arg(long, value_name = "N", value_parser = count(0..=512))]
    prefixes: Option<usize>,
    /// Positions in the cache, for all requests together [default: as many as fit, up to a whole context each]
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 30))]
    cache_tokens: Option<usize>,
    #[command(flatten)]
    tower: TowerArgs,
    /// Take no images, and so neither download a tower nor leave room for one
    #[arg(long, conflicts_with_all = ["mmproj", "tower_program"])]
    no_images: bool,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    self_check: SelfCheckArgs,
    #[command(flatten)]
    draft: DraftArgs,
    /// Where every model keeps its prefixes as well. Only a server has flags for that.
    #[arg(skip)]
    prefix_folder: Option<PrefixFolder>,
}

impl ServedArgs {
    /// The same, with saved prefixes kept in a folder too.
    pub fn keeping_prefixes_in(self, path: &Path, most_bytes: u64) -> Result<Self> {
        ensure!(self.prefixes != Some(0), "--cache-dir keeps saved prefixes, and with --prefixes 0 none is saved");
        Ok(Self { prefix_folder: Some(PrefixFolder::open(path, most_bytes)?), ..self })
    }

    /// The model that the command names. Its id is its weights as typed, unless one is given.
    pub fn source(&self, id: Option<&String>) -> Source {
        self.clone().into_source(id.unwrap_or(&self.model.name.weights), self.draft.options())
    }

    /// Another model, on the same device and with the same room. Its headers are read now, so that a wrong name fails at once.
    pub fn further_source(&self, id: &str, weights: &str) -> Result<Source> {
        let name = ModelName { program: "auto".to_owned(), weights: weights.to_owned() };
        let model = ModelArgs { name, binding: self.model.binding.for_another_model() };
        model.describe(None, self.device.context)?;
        Ok(Self { model, chat_template: None, tower: self.tower.for_another_model(), ..self.clone() }
            .into_source(id, Draft::default()))
    }

    fn into_source(self, id: &str, draft: Draft) -> Source {
        Source { id: id.to_owned(), load: Arc::new(move |neighbours| self.load(&draft, neighbours)) }
    }

    fn load(&self, draft: &Draft, neighbours: Option<Neighbours>) -> Result<(Started, Text)> {
        let weights = &self.model.name.weights;
        let loader = Loader {
            sort: Sort::Any,
            sees: !self.no_images,
            tower: self.tower.choices(),
            ..self.model.loader(&self.device)
        };
        let loaded = self.model.load_with(&loader, None)?;
        let text = Text::of(&loaded.checkpoint)?.with_template(self.chat_template.as_deref())?;
        ensure!(text.tokenizer.is_some(), "{weights}: it has no tokenizer, which a server needs");
        let started = match loaded.model.graph.encodes {
            None => Started::Decoder(Box::new(self.start_decoder(&loaded, draft, neighbours)?)),
            Some(Encodes::Text { .. }) => Started::Encoder(Box::new(self.start_encoder(&loaded, draft, neighbours)?)),
            Some(Encodes::Image(_)) => {
                bail!("{}: a tower is served with its decoder, as --tower-program", loaded.program)
            }
        };
        Ok((started, text))
    }

    fn settings(&self, context: usize, neighbours: Option<Neighbours>) -> Settings {
        Settings { neighbours, ..self.self_check.over(self.device.settings(context)) }
    }

    fn start_decoder(&self, loaded: &Loaded, draft: &Draft, neighbours: Option<Neighbours>) -> Result<Runtime> {
        let prefixes = self.prefixes.unwrap_or(LEAST_PREFIXES);
        let purpose = Purpose::Serve(Capacity { running: self.parallel, prefixes });
        let mut settings = self.settings(purpose.context(loaded, self.device.context, draft)?, neighbours);
        settings.cache_tokens = self.cache_tokens;
        settings.spare_sequences = self.prefixes.is_none();
        let mut runtime = Runtime::start(loaded, purpose, &settings, draft)?;
        if let Some(folder) = &self.prefix_folder {
            runtime.keep_prefixes_in(folder.clone())?;
        }
        Ok(runtime)
    }

    /// One `--context` serves all of a server's models, and is most often meant for a decoder. So it only lowers an
    /// encoder's own limit.
    fn start_encoder(&self, loaded: &Loaded, draft: &Draft, neighbours: Option<Neighbours>) -> Result<Embedder> {
        ensure!(draft.source.is_none(), "{}: an encoder has no drafter", self.model.name.weights);
        let asked = self.device.context.map(|asked| asked.min(loaded.own_context()).min(hipc_ir::limits::INPUT_ROWS));
        Embedder::start(loaded, &self.settings(Embedder::context(loaded, asked)?, neighbours))
    }
}
