//! Text on both sides of a model: prompts to token ids, token ids to text, and a checkpoint's generation settings.
//!
//! A checkpoint folder and a GGUF file give the same [`Tokenizer`]. This crate knows nothing of tensors or of the GGUF
//! container, and names no model: what differs between tokenizers is data, in `kinds.json`.

mod chat;
mod defaults;
mod files;
mod folder;
mod gguf;
mod keys;
mod kinds;
mod stream;
mod tojson;
mod tokenizer;

pub use chat::Message;
pub use defaults::Defaults;
pub use stream::TextStream;
pub use tokenizer::Tokenizer;

/// A fault in a checkpoint's tokenizer, chat template or generation settings.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{origin}: {cause}")]
pub struct Error {
    origin: String,
    cause: String,
}

impl Error {
    fn new(origin: impl std::fmt::Display, cause: impl std::fmt::Display) -> Self {
        Self { origin: origin.to_string(), cause: cause.to_string() }
    }
}
