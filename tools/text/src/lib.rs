//! Text on both sides of a model: prompts to token ids, token ids to text, and a checkpoint's generation settings.
//!
//! A checkpoint folder and a GGUF file give the same [`Tokenizer`]. This crate knows nothing of tensors or of the GGUF
//! container, and names no model: what differs between tokenizers is data, in `kinds.json`, and so are the markers of
//! thoughts and tool calls, in `dialects.json`.

mod call;
mod chat;
mod defaults;
mod dialect;
mod export;
mod files;
mod folder;
mod frame;
mod gguf;
#[cfg(feature = "grammar")]
mod grammar;
mod images;
mod input;
mod keys;
mod kinds;
mod reply;
mod schema;
mod shield;
mod stops;
mod stream;
mod template;
mod tojson;
mod tokenizer;

pub use chat::{Call, Chat, Message};
pub use defaults::Defaults;
pub use export::Exported;
#[cfg(feature = "grammar")]
pub use grammar::{Grammar, Grammars};
pub use images::{ImagePart, ImageSpelling};
pub use input::{Encoded, Length};
pub use reply::{Answer, Expected, MadeCall, Piece, Reply, Said, Tool};
pub use tokenizer::{Prompt, Tokenizer};

/// A fault in a checkpoint's tokenizer, chat template or generation settings, or in what they are given.
#[derive(Clone, Debug, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("{origin}: {cause}")]
pub struct Error {
    origin: String,
    cause: String,
    too_long: bool,
}

impl Error {
    fn new(origin: impl std::fmt::Display, cause: impl std::fmt::Display) -> Self {
        Self { origin: origin.to_string(), cause: cause.to_string(), too_long: false }
    }

    fn past_the_context(limit: usize) -> Self {
        let cause = format!("it has more than {limit} tokens, and so is past the context");
        Self { too_long: true, ..Self::new("the prompt", cause) }
    }

    /// The message, without the name of the file.
    pub fn cause(&self) -> &str {
        &self.cause
    }

    /// Whether a prompt was past [`Tokenizer::with_limit`], or an encoder's input past its [`Length`].
    pub fn is_too_long(&self) -> bool {
        self.too_long
    }
}
