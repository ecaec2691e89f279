//! How a program that embeds hipc loads a model: the Rust library and the Python module.

use anyhow::{Context, Result, ensure};
use hipc_dispatch::{DeviceKind, Settings};
use hipc_text::Tokenizer;

use crate::{Draft, Embedder, Loader, Purpose, Runtime, Sort, Text, TextChoices, usual_settings};

/// The few choices that those offer.
pub struct LibraryOptions {
    pub device: Option<DeviceKind>,
    pub threads: Option<usize>,
    pub context: Option<usize>,
    pub exact: bool,
    pub draft: Option<String>,
    pub self_check: bool,
}

impl LibraryOptions {
    /// A model that is ready for one reply after another, and for the logits of any text.
    pub fn load(&self, program: &str, weights: &str) -> Result<(Runtime, Text)> {
        let loaded = Loader { context: self.context, ..Loader::default() }.open_weights(program, weights)?;
        let text = Text::of(&loaded.checkpoint)?;
        let purpose = Purpose::Chat { scores_texts: true };
        let draft = Draft { source: self.draft.clone(), ..Draft::default() };
        let settings = self.settings(purpose.context(&loaded, self.context, &draft)?);
        Ok((Runtime::start(&loaded, purpose, &settings, &draft)?, text))
    }

    pub fn load_encoder(&self, program: &str, weights: &str) -> Result<LibraryEncoder> {
        ensure!(self.draft.is_none(), "an encoder has no drafter");
        let loader = Loader { sort: Sort::Encoder, context: self.context, ..Loader::default() };
        let loaded = loader.open_weights(program, weights)?;
        let tokenizer =
            Text::tokenizer_of(&loaded.checkpoint)?.with_context(|| format!("{weights}: it has no tokenizer"))?;
        let embedder = Embedder::start(&loaded, &self.settings(Embedder::context(&loaded, self.context)?))?;
        Ok(LibraryEncoder { embedder, tokenizer })
    }

    fn settings(&self, context: usize) -> Settings {
        let mut settings = usual_settings(self.device, context);
        settings.threads = self.threads.unwrap_or(settings.threads);
        settings.lowering.exact = self.exact;
        settings.self_check = self.self_check;
        settings
    }
}

/// An encoder with its tokenizer. Between batches, each method asks `is_wanted` whether to go on.
pub struct LibraryEncoder {
    embedder: Embedder,
    tokenizer: Tokenizer,
}

impl LibraryEncoder {
    /// The elements of an embedding.
    pub fn width(&self) -> usize {
        self.embedder.rules.width
    }

    pub fn embed(
        &mut self,
        texts: &[String],
        choices: &TextChoices,
        is_wanted: impl Fn() -> bool,
    ) -> Result<Vec<Vec<f32>>> {
        let rules = &self.embedder.rules;
        ensure!(!rules.is_reranker, "this model scores pairs of texts, and has no embeddings: use `rerank`");
        let inputs =
            rules.inputs(&self.tokenizer, rules.prompt(choices.prompt_name.as_deref())?, texts, choices.truncate);
        let inputs = inputs.map_err(|bad| bad.explained(|index| format!("texts[{index}]"), "`truncate`"))?;
        self.embedder.encode(&inputs, |_| is_wanted())
    }

    /// The score of each document, in their order.
    pub fn rerank(
        &mut self,
        query: &str,
        documents: &[String],
        truncate: bool,
        is_wanted: impl Fn() -> bool,
    ) -> Result<Vec<f32>> {
        let inputs = self.embedder.rules.ranking(&self.tokenizer, query, documents, truncate);
        let inputs = inputs.map_err(|bad| bad.explained(|index| format!("documents[{index}]"), "`truncate`"))?;
        let vectors = self.embedder.encode(&inputs, |_| is_wanted())?;
        Ok(self.embedder.rules.scores(&vectors))
    }
}
