//! What requests need to know of the model.

use std::sync::OnceLock;

use hipc_text::{Defaults, Expected, Grammar, Grammars, Prompt, Tokenizer};

pub struct Model {
    pub(super) id: String,
    pub(super) tokenizer: Tokenizer,
    pub(super) defaults: Defaults,
    pub(super) stop_tokens: Vec<u32>,
    pub(super) context: usize,
    /// When it was loaded, in seconds since 1970.
    pub(super) created: u64,
    vocabulary: usize,
    /// Built for the first request that needs it.
    grammars: OnceLock<Result<Grammars, hipc_text::Error>>,
}

impl Model {
    pub fn new(id: String, tokenizer: Tokenizer, defaults: Defaults, vocabulary: usize, context: usize) -> Self {
        Self {
            id,
            stop_tokens: [&defaults.stop_tokens[..], tokenizer.stop_tokens()].concat(),
            tokenizer: tokenizer.with_limit(context),
            defaults,
            context,
            created: super::response::now(),
            vocabulary,
            grammars: OnceLock::new(),
        }
    }

    pub(super) fn grammar(&self, prompt: &Prompt, expected: &Expected) -> Result<Grammar, hipc_text::Error> {
        let grammars = self.grammars.get_or_init(|| Grammars::new(&self.tokenizer, self.vocabulary, &self.stop_tokens));
        grammars.as_ref().map_err(Clone::clone)?.compile(&self.tokenizer, prompt, expected)
    }
}
