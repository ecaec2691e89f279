//! The library's encoder, over the runtime that `hipc embed` uses.

use hipc_runtime::LibraryEncoder;

use crate::error::Error;
use crate::options::{Encoding, Options};

/// A model that makes vectors of texts, or scores pairs of them. It stays on the thread that loaded it.
///
/// ```no_run
/// use hipc::{Encoder, Encoding, Options};
///
/// let mut encoder = Encoder::load("auto", "sentence-transformers/all-MiniLM-L6-v2", &Options::default())?;
/// let vectors = encoder.embed(&["A cat sleeps.", "Rain falls."], &Encoding::default())?;
/// # Ok::<(), hipc::Error>(())
/// ```
pub struct Encoder(LibraryEncoder);

fn owned(texts: &[impl AsRef<str>]) -> Vec<String> {
    texts.iter().map(|text| text.as_ref().to_owned()).collect()
}

impl Encoder {
    /// As [`Model::load`](crate::Model::load). The context is the most tokens of a text, and there is no drafter.
    pub fn load(program: &str, weights: &str, options: &Options) -> Result<Self, Error> {
        options.for_runtime().load_encoder(program, weights).map(Self).map_err(Error)
    }

    /// The embedding of each text, pooled and normalized as the checkpoint says.
    pub fn embed(&mut self, texts: &[impl AsRef<str>], encoding: &Encoding) -> Result<Vec<Vec<f32>>, Error> {
        self.0.embed(&owned(texts), &encoding.choices(), || true).map_err(Error)
    }

    /// Each document's score for the query, in their order: a reranker's own, or else the cosine of two embeddings.
    pub fn rerank(
        &mut self,
        query: &str,
        documents: &[impl AsRef<str>],
        encoding: &Encoding,
    ) -> Result<Vec<f32>, Error> {
        self.0.rerank(query, &owned(documents), encoding.choices().truncate, || true).map_err(Error)
    }
}
