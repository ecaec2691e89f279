//! How `hipc serve` and `hipc batch` load a model for many requests at once.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use hipc_dispatch::{Capacity, Neighbours, PrefixFolder};
use hipc_runtime::{Draft, Purpose, Runtime, Text};
use hipc_server::Source;

use crate::args::{DeviceArgs, DraftArgs, ModelArgs, ModelName, SelfCheckArgs, count};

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
        Ok(Self { model, chat_template: None, ..self.clone() }.into_source(id, Draft::default()))
    }

    fn into_source(self, id: &str, draft: Draft) -> Source {
        Source { id: id.to_owned(), load: Arc::new(move |neighbours| self.load(&draft, neighbours)) }
    }

    fn load(&self, draft: &Draft, neighbours: Option<Neighbours>) -> Result<(Runtime, Text)> {
        let loaded = self.model.load(None, &self.device)?;
        let text = Text::of(&loaded.checkpoint)?.with_template(self.chat_template.as_deref())?;
        ensure!(text.tokenizer.is_some(), "{}: it has no tokenizer, which a server needs", self.model.name.weights);
        let prefixes = self.prefixes.unwrap_or(LEAST_PREFIXES);
        let purpose = Purpose::Serve(Capacity { running: self.parallel, prefixes });
        let context = purpose.context(&loaded, self.device.context, draft)?;
        let mut settings = self.self_check.over(self.device.settings(context));
        settings.cache_tokens = self.cache_tokens;
        settings.spare_sequences = self.prefixes.is_none();
        settings.neighbours = neighbours;
        let mut runtime = Runtime::start(&loaded, purpose, &settings, draft)?;
        if let Some(folder) = &self.prefix_folder {
            runtime.keep_prefixes_in(folder.clone())?;
        }
        Ok((runtime, text))
    }
}
