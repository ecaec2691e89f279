//! Prompts to token ids. `folder.rs` and `gguf.rs` build the tokenizer.

use std::collections::BTreeMap;

use crate::dialect::Dialect;
use crate::shield::Shield;
use crate::template::{ChatTemplate, Rendered, SpecialTokens};
use crate::{Chat, Error};

/// A checkpoint's vocabulary, chat template and special tokens.
pub struct Tokenizer {
    /// The file that errors name.
    pub(crate) origin: String,
    pub(crate) inner: tokenizers::Tokenizer,
    /// What a raw prompt opens with: as a rule BOS, or nothing.
    pub(crate) opening: Vec<u32>,
    /// Whether chats get `opening` too, should their template omit it.
    open_chats: bool,
    /// A broken template keeps its error until a chat needs it, so that raw prompts still work.
    template: Option<Result<ChatTemplate, Error>>,
    stop_tokens: Vec<u32>,
    pub(crate) dialect: Dialect,
    /// The special tokens.
    special: Shield,
    /// The special tokens, and the other added ones that the template spells.
    markers: Shield,
    /// See [`Tokenizer::with_limit`].
    limit: usize,
    pub(crate) guesses: Vec<Error>,
    pub(crate) in_folder: InFolder,
}

/// What a folder's files say, and only the writer of GGUF needs.
#[derive(Default)]
pub(crate) struct InFolder {
    pub special: SpecialTokens,
    /// The text of each chat template, by its name.
    pub templates: BTreeMap<String, String>,
}

/// The tokens that a reply follows.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Prompt {
    pub tokens: Vec<u32>,
    /// How many of them a later prompt is likely to start with: in a chat, all before the generation prompt.
    pub settled: usize,
}

impl Prompt {
    /// A text that is continued as it is, and so may be extended later.
    pub fn raw(tokens: Vec<u32>) -> Self {
        Self { settled: tokens.len(), tokens }
    }

    pub(crate) fn generation_prompt(&self) -> &[u32] {
        self.tokens.get(self.settled..).unwrap_or_default()
    }
}

impl Tokenizer {
    pub(crate) fn new(
        origin: String,
        inner: tokenizers::Tokenizer,
        opening: Vec<u32>,
        open_chats: bool,
        template: Option<Result<ChatTemplate, Error>>,
        stop_tokens: Vec<u32>,
    ) -> Self {
        let source = match &template {
            Some(Ok(template)) => template.source(),
            _ => "",
        };
        let dialect = Dialect::recognize(source, &inner);
        let special = shield(&inner, "");
        let markers = shield(&inner, source);
        Self {
            origin,
            inner,
            opening,
            open_chats,
            template,
            stop_tokens,
            dialect,
            special,
            markers,
            limit: usize::MAX,
            guesses: Vec::new(),
            in_folder: InFolder::default(),
        }
    }

    /// The rules that its files leave open, which the user should be warned of.
    pub fn guesses(&self) -> &[Error] {
        &self.guesses
    }

    /// Makes a text far longer than `tokens` an [error](Error::is_too_long), found without encoding all of it.
    pub fn with_limit(self, tokens: usize) -> Self {
        Self { limit: tokens.max(1), ..self }
    }

    /// Encodes raw text with exactly the BOS that the model expects: never missing, and never doubled if the text
    /// starts with it. No EOS is added, since the model is to continue the text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.encode_after(&self.opening, text, |text| self.plain_ids(text))
    }

    pub(crate) fn plain_ids(&self, text: &str) -> tokenizers::Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, false)?.get_ids().to_vec())
    }

    /// Refuses a text that is far past the limit, before anything else is done with it.
    pub fn admit(&self, text: &str) -> Result<(), Error> {
        self.refuse_if_huge(text, &|text| self.plain_ids(text))
    }

    /// Whether the checkpoint has a chat template, be it usable or not.
    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// Whether the chat template reads a variable of this name.
    pub fn template_reads(&self, variable: &str) -> bool {
        matches!(&self.template, Some(Ok(template)) if template.source().contains(variable))
    }

    /// The token that opens a tool call, if the template writes calls in a form that [`Reply`](crate::Reply) reads.
    pub fn call_marker(&self) -> Option<u32> {
        self.dialect.calls.map(|calls| calls.open)
    }

    /// Renders the checkpoint's template with `add_generation_prompt` and encodes it, as `apply_chat_template` does in
    /// transformers, except that a marker spelled in a message stays text. A template that is absent, or cannot be
    /// parsed or rendered, is an error.
    pub fn encode_chat(&self, chat: &Chat) -> Result<Prompt, Error> {
        let template = match &self.template {
            Some(template) => template.as_ref().map_err(Error::clone)?,
            None => return Err(Error::new(&self.origin, "the checkpoint has no chat template; give it raw text")),
        };
        let variables = chat.template_variables(&self.markers, &self.special);
        let Rendered { text, history } = template.render(&variables)?;
        let encode = |text: &str| self.markers.encode(&self.inner, text);
        let opening: &[u32] = if self.open_chats { &self.opening } else { &[] };
        let tokens = self.encode_after(opening, &text, encode)?;
        let tail = self.encode_after(&[], &text[history..], encode)?;
        Ok(Prompt { settled: tokens.len().saturating_sub(tail.len()), tokens })
    }

    /// The stop tokens that the tokenizer itself knows. [`Defaults`](crate::Defaults) may name more.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }

    /// The ids of `text` after `opening`, which is not doubled if they start with it.
    fn encode_after(
        &self,
        opening: &[u32],
        text: &str,
        encode: impl Fn(&str) -> tokenizers::Result<Vec<u32>>,
    ) -> Result<Vec<u32>, Error> {
        self.refuse_if_huge(text, &encode)?;
        let ids = encode(text).map_err(|error| self.unencodable(&error))?;
        let rest = ids.strip_prefix(opening).unwrap_or(&ids);
        Ok([opening, rest].concat())
    }

    /// Encodes ever longer starts of a text, until one is past the limit or the rest is short.
    fn refuse_if_huge(&self, text: &str, encode: &dyn Fn(&str) -> tokenizers::Result<Vec<u32>>) -> Result<(), Error> {
        /// More than the tokens that cutting a text in the middle of a word can add.
        const SLACK: usize = 64;
        let mut cut = self.limit.saturating_mul(8);
        while cut < text.len() {
            let start = &text[..text.floor_char_boundary(cut)];
            if encode(start).map_err(|error| self.unencodable(&error))?.len() > self.limit + SLACK {
                let cause = format!("it has more than {} tokens, and so is past the context", self.limit);
                return Err(Error { too_long: true, ..Error::new("the prompt", cause) });
            }
            cut *= 2;
        }
        Ok(())
    }

    fn unencodable(&self, cause: &tokenizers::Error) -> Error {
        Error::new(&self.origin, format!("cannot encode the prompt: {cause}"))
    }
}

/// A shield for the special tokens, and for the other added tokens that `template` spells.
fn shield(inner: &tokenizers::Tokenizer, template: &str) -> Shield {
    let is_spelled = |text: &str| !text.trim().is_empty() && template.contains(text);
    let added = inner.get_added_vocabulary().get_added_tokens_decoder().values();
    let markers = added.filter(|token| token.special || is_spelled(&token.content));
    Shield::new(markers.map(|token| token.content.clone()))
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tokenizer").field("origin", &self.origin).finish_non_exhaustive()
    }
}
