//! Prompts to token ids. `folder.rs` and `gguf.rs` build the tokenizer.

use crate::chat::{ChatTemplate, Message};
use crate::{Error, TextStream};

/// A checkpoint's vocabulary, chat template and special tokens.
pub struct Tokenizer {
    /// The file that errors name.
    pub(crate) origin: String,
    pub(crate) inner: tokenizers::Tokenizer,
    /// What a raw prompt opens with: as a rule BOS, or nothing.
    pub(crate) opening: Vec<u32>,
    /// Whether chats get `opening` too, should their template omit it.
    pub(crate) open_chats: bool,
    /// A broken template keeps its error until a chat needs it, so that raw prompts still work.
    pub(crate) template: Option<Result<ChatTemplate, Error>>,
    pub(crate) stop_tokens: Vec<u32>,
}

impl Tokenizer {
    /// Encodes raw text with exactly the BOS that the model expects: never missing, and never doubled if the text
    /// starts with it. No EOS is added, since the model is to continue the text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.encode_after(&self.opening, text)
    }

    /// Whether the checkpoint has a chat template, be it usable or not.
    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// Renders the checkpoint's template with `add_generation_prompt` and encodes it, as `apply_chat_template` does in
    /// transformers. A template that is absent, or cannot be parsed or rendered, is an error.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>, Error> {
        let text = match &self.template {
            Some(Ok(template)) => template.render(messages)?,
            Some(Err(error)) => return Err(error.clone()),
            None => return Err(Error::new(&self.origin, "the checkpoint has no chat template; give it raw text")),
        };
        let opening: &[u32] = if self.open_chats { &self.opening } else { &[] };
        self.encode_after(opening, &text)
    }

    /// The stop tokens that the tokenizer itself knows. [`Defaults`](crate::Defaults) may name more.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }

    /// Streams the text that follows `prompt`, up to the first of `stops`. Special tokens are skipped. The prompt
    /// decides whether the first token keeps its leading space.
    pub fn stream(&self, prompt: &[u32], stops: &[String]) -> TextStream<'_> {
        TextStream::new(self, prompt, stops)
    }

    fn encode_after(&self, opening: &[u32], text: &str) -> Result<Vec<u32>, Error> {
        let encoding = self
            .inner
            .encode_fast(text, false)
            .map_err(|error| Error::new(&self.origin, format!("cannot encode the prompt: {error}")))?;
        let ids = encoding.get_ids();
        Ok([opening, ids.strip_prefix(opening).unwrap_or(ids)].concat())
    }
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tokenizer").field("origin", &self.origin).finish_non_exhaustive()
    }
}
