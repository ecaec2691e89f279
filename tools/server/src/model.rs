//! What requests need to know of the model.

use std::sync::OnceLock;

use hipc_dispatch::Engine;
use hipc_runtime::Text;
use hipc_text::{Grammars, Tokenizer};

/// The served model, as the threads that check requests see it.
pub struct Model {
    pub(super) id: String,
    pub(super) text: Text,
    pub(super) context: usize,
    pub(super) vocabulary: usize,
    /// Built for the first request that needs it.
    grammars: OnceLock<Result<Grammars, hipc_text::Error>>,
}

impl Model {
    /// `text` has a tokenizer.
    pub(super) fn new(id: String, text: Text, engine: &Engine) -> Self {
        let context = engine.context();
        let tokenizer = text.tokenizer.map(|tokenizer| tokenizer.with_limit(context));
        tokenizer.iter().for_each(Tokenizer::study_templates);
        Self {
            id,
            text: Text { tokenizer, ..text },
            context,
            vocabulary: engine.compiler().graph.vocabulary(),
            grammars: OnceLock::new(),
        }
    }

    pub(super) fn tokenizer(&self) -> &Tokenizer {
        self.text.tokenizer.as_ref().expect("a server starts only with a tokenizer")
    }

    pub(super) fn grammars(&self) -> Result<&Grammars, hipc_text::Error> {
        let build = || Grammars::new(self.tokenizer(), self.vocabulary, &self.text.stop_tokens());
        self.grammars.get_or_init(build).as_ref().map_err(Clone::clone)
    }
}
