//! What requests need to know of the model.

use std::sync::{Arc, OnceLock};

use hipc_dispatch::Engine;
use hipc_runtime::{MaybeVision, Text, TextRules, Vision, blindness};
use hipc_text::{Grammars, Tokenizer};

use crate::error::{ApiError, Result};

/// The served model, as the threads that check requests see it.
pub struct Model {
    pub(super) id: String,
    pub(super) text: Text,
    pub(super) context: usize,
    pub(super) vocabulary: usize,
    /// Tokens below this can be fed.
    pub(super) token_limit: usize,
    /// Present for an encoder, which generates nothing.
    pub(super) text_rules: Option<Arc<TextRules>>,
    vision: MaybeVision,
    /// Built for the first request that needs it.
    grammars: OnceLock<std::result::Result<Grammars, hipc_text::Error>>,
}

impl Model {
    /// `text` has a tokenizer.
    pub(super) fn new(
        id: String,
        text: Text,
        engine: &Engine,
        vision: MaybeVision,
        text_rules: Option<Arc<TextRules>>,
    ) -> Self {
        let context = engine.context();
        let tokenizer = text.tokenizer.map(|tokenizer| tokenizer.with_limit(context));
        tokenizer.iter().for_each(Tokenizer::study_templates);
        Self {
            id,
            text: Text { tokenizer, ..text },
            context,
            vocabulary: engine.compiler().graph.vocabulary(),
            token_limit: engine.compiler().graph.token_limit(),
            text_rules,
            vision,
            grammars: OnceLock::new(),
        }
    }

    pub(super) fn tokenizer(&self) -> &Tokenizer {
        self.text.tokenizer.as_ref().expect("a server starts only with a tokenizer")
    }

    pub(super) fn sees(&self) -> bool {
        self.vision.is_ok()
    }

    /// Its tower, for an image in the request's field `param`.
    pub(super) fn vision(&self, param: &str) -> Result<&Vision> {
        self.vision.as_deref().map_err(|cause| ApiError::unsupported(param, blindness(cause)))
    }

    pub(super) fn grammars(&self) -> std::result::Result<&Grammars, hipc_text::Error> {
        let build = || Grammars::new(self.tokenizer(), self.vocabulary, &self.text.stop_tokens());
        self.grammars.get_or_init(build).as_ref().map_err(Clone::clone)
    }
}
