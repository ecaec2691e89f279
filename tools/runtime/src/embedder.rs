//! An encoder of texts on its device: embeddings, and scores of documents for a query.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use hipc_dispatch::{Encoder, Engine, Input, Settings};
use hipc_ir::encoder::Encodes;
use hipc_ir::limits;
use hipc_text::{Encoded, Length, Tokenizer};
use serde::Deserialize;

use crate::load::{Loaded, blame};

/// The most tokens of an input, if no context is given and the model allows as many.
const USUAL_CONTEXT: usize = 8192;
/// The names that checkpoints give their prompts for the two sides of a search.
const QUERY_PROMPTS: [&str; 1] = ["query"];
const DOCUMENT_PROMPTS: [&str; 3] = ["document", "passage", "corpus"];

/// What a user has said of how texts become inputs.
#[derive(Clone, Debug, Default)]
pub struct TextChoices {
    /// Whether a text that is too long loses its end. Otherwise it is refused.
    pub truncate: bool,
    /// Which of the checkpoint's prompts goes before each text, if not its default.
    pub prompt_name: Option<String>,
}

/// How one encoder's texts become its inputs, and its vectors scores.
pub struct TextRules {
    /// The most tokens of an input.
    pub context: usize,
    /// Whether it scores a pair of texts, and so gives no embedding.
    pub is_reranker: bool,
    /// The elements of a vector.
    pub width: usize,
    prompts: BTreeMap<String, String>,
    default_prompt: String,
    lowers_case: bool,
}

/// Which of several texts cannot be encoded, and why.
#[derive(Debug)]
pub struct BadText {
    /// A query has none.
    pub index: Option<usize>,
    pub cause: hipc_text::Error,
}

/// An encoder of texts, ready for any batch.
pub struct Embedder {
    pub rules: Arc<TextRules>,
    encoder: Encoder,
    /// What a fault of the model is blamed on.
    checkpoint: PathBuf,
}

impl TextRules {
    fn of(loaded: &Loaded, context: usize) -> Result<Self> {
        let settings = loaded.checkpoint.text_settings()?;
        let graph = &loaded.model.graph;
        let prompt = |(name, text): (String, _)| Some((name, String::deserialize(text).ok()?));
        let mut rules = Self {
            context,
            is_reranker: graph.encodes == Some(Encodes::Text { pairs: true }),
            width: graph.vocabulary(),
            prompts: settings.prompts.into_iter().filter_map(prompt).collect(),
            default_prompt: String::new(),
            lowers_case: settings.do_lower_case,
        };
        let default_prompt = rules.prompt(settings.default_prompt_name.as_deref());
        rules.default_prompt =
            default_prompt.with_context(|| loaded.checkpoint.path().display().to_string())?.to_owned();
        Ok(rules)
    }

    /// The checkpoint's prompt of this name, or its default.
    pub fn prompt(&self, name: Option<&str>) -> Result<&str> {
        let Some(name) = name else { return Ok(&self.default_prompt) };
        let Some(prompt) = self.prompts.get(name) else {
            let known = Vec::from_iter(self.prompts.keys().map(|name| format!("`{name}`")));
            bail!(
                "there is no prompt `{name}`; this model has {}",
                if known.is_empty() { "none".into() } else { known.join(", ") }
            );
        };
        Ok(prompt)
    }

    fn first_prompt(&self, names: &[&str]) -> &str {
        let known = names.iter().filter_map(|&name| self.prompts.get(name));
        known.into_iter().find(|prompt| !prompt.is_empty()).unwrap_or(&self.default_prompt)
    }

    fn prepared(&self, prompt: &str, text: &str) -> String {
        let whole = [prompt, text].concat();
        if self.lowers_case { whole.to_lowercase() } else { whole }
    }

    /// An input for each text, after a `prompt`.
    pub fn inputs(
        &self,
        tokenizer: &Tokenizer,
        prompt: &str,
        texts: &[String],
        cuts: bool,
    ) -> Result<Vec<Encoded>, BadText> {
        let length = Length { most: self.context, cuts };
        each(texts, |text| tokenizer.encode_input(&self.prepared(prompt, text), None, length))
    }

    /// The inputs whose vectors give [`Self::scores`]: a reranker's pairs, or else the query and then each document.
    pub fn ranking(
        &self,
        tokenizer: &Tokenizer,
        query: &str,
        documents: &[String],
        cuts: bool,
    ) -> Result<Vec<Encoded>, BadText> {
        let length = Length { most: self.context, cuts };
        if self.is_reranker {
            let query = self.prepared(&self.default_prompt, query);
            // A query that leaves no room is no fault of the first document.
            tokenizer.encode_input(&query, Some(""), length).map_err(|cause| BadText { index: None, cause })?;
            return each(documents, |document| {
                tokenizer.encode_input(&query, Some(&self.prepared("", document)), length)
            });
        }
        let query = tokenizer.encode_input(&self.prepared(self.first_prompt(&QUERY_PROMPTS), query), None, length);
        let query = query.map_err(|cause| BadText { index: None, cause })?;
        let documents = self.inputs(tokenizer, self.first_prompt(&DOCUMENT_PROMPTS), documents, cuts)?;
        Ok([query].into_iter().chain(documents).collect())
    }

    /// Each document's score: a reranker's own, or else the cosine of its embedding and the query's.
    pub fn scores(&self, vectors: &[Vec<f32>]) -> Vec<f32> {
        if self.is_reranker {
            return vectors.concat();
        }
        let Some((query, documents)) = vectors.split_first() else { return Vec::new() };
        let cosine = |document: &Vec<f32>| dot(query, document) / (norm(query) * norm(document)).max(f64::MIN_POSITIVE);
        documents.iter().map(|document| cosine(document) as f32).collect()
    }
}

fn each(texts: &[String], encode: impl Fn(&str) -> Result<Encoded, hipc_text::Error>) -> Result<Vec<Encoded>, BadText> {
    let encoded = texts
        .iter()
        .enumerate()
        .map(|(index, text)| encode(text).map_err(|cause| BadText { index: Some(index), cause }));
    encoded.collect()
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn norm(vector: &[f32]) -> f64 {
    dot(vector, vector).sqrt()
}

/// Keeps the first so many elements of an embedding, and scales them so that it keeps its norm.
pub fn shorten(vector: &mut Vec<f32>, dimensions: usize) {
    let before = norm(vector);
    vector.truncate(dimensions);
    let gain = before / norm(vector).max(f64::MIN_POSITIVE);
    vector.iter_mut().for_each(|element| *element = (f64::from(*element) * gain) as f32);
}

impl BadText {
    /// With the name that `named` gives a text, and what would cut it.
    pub fn explained(self, named: impl Fn(usize) -> String, switch: &str) -> anyhow::Error {
        let name = self.index.map_or("the query".into(), named);
        let advice = if self.cause.is_too_long() { format!("; {switch} cuts it") } else { String::new() };
        anyhow::anyhow!("{name}: {}{advice}", self.cause.cause())
    }
}

impl Embedder {
    /// The most tokens of an input: `asked`, or else the model's own limit, up to the usual one.
    pub fn context(loaded: &Loaded, asked: Option<usize>) -> Result<usize> {
        let most = limits::INPUT_ROWS;
        ensure!(asked.is_none_or(|asked| asked <= most), "an input runs as one batch, so --context is at most {most}");
        loaded.context(asked, 0, USUAL_CONTEXT)
    }

    /// The context of `settings` is the one that [`Self::context`] gives.
    pub fn start(loaded: &Loaded, settings: &Settings) -> Result<Self> {
        let rules = Arc::new(TextRules::of(loaded, settings.context)?);
        let encoder = loaded.blame(loaded.encoder(settings))?;
        Ok(Self { rules, encoder, checkpoint: loaded.checkpoint.path().to_owned() })
    }

    pub fn engine(&self) -> &Engine {
        self.encoder.engine()
    }

    /// The vectors of as many of the first inputs as make one batch.
    pub fn encode_some<'a>(
        &mut self,
        inputs: impl Iterator<Item = &'a Encoded>,
    ) -> hipc_dispatch::Result<Vec<Vec<f32>>> {
        self.encoder.encode_some(inputs.map(|Encoded { tokens, segments }| Input::Text { tokens, segments }))
    }

    /// The vector of each input. Before each batch, `goes_on` is told how many are done, and may end the work early.
    pub fn encode(&mut self, inputs: &[Encoded], goes_on: impl Fn(usize) -> bool) -> Result<Vec<Vec<f32>>> {
        let mut vectors = Vec::with_capacity(inputs.len());
        while vectors.len() < inputs.len() && goes_on(vectors.len()) {
            let batch = self.encode_some(inputs[vectors.len()..].iter());
            vectors.extend(batch.map_err(|error| blame(&self.checkpoint, error))?);
        }
        Ok(vectors)
    }
}
