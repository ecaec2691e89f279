//! Prompts to token ids. `folder.rs` and `gguf/` build the tokenizer.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::OnceLock;

use crate::chat::probe::{self, Findings};
use crate::dialect::Dialect;
use crate::files::read_text;
use crate::frame::Frames;
use crate::images::Illustrated;
use crate::shield::Shield;
use crate::template::{LIMITS, Rendered, SpecialTokens, TemplateSources, Templates};
use crate::{Chat, Error};

/// A checkpoint's vocabulary, chat template and special tokens.
pub struct Tokenizer {
    /// The file that errors name.
    pub(crate) origin: String,
    pub(crate) inner: tokenizers::Tokenizer,
    /// What a raw prompt opens with: as a rule BOS, or nothing.
    pub(crate) opening: Vec<u32>,
    /// What stands around an encoder's input.
    pub(crate) frames: Frames,
    /// Whether chats get `opening` too, should their template omit it.
    open_chats: bool,
    templates: Option<Templates>,
    /// The tokens that a template knows by name.
    pub(crate) named_tokens: SpecialTokens,
    stop_tokens: Vec<u32>,
    /// They are learned when a chat first needs them.
    habits: OnceLock<Habits>,
    /// The special tokens.
    special: Shield,
    /// The special tokens, and the other added ones that the template spells.
    markers: Shield,
    /// See [`Tokenizer::with_limit`].
    limit: usize,
    pub(crate) guesses: Vec<Error>,
    /// The text of each of a folder's chat templates, by its name. Only the writer of GGUF needs it.
    pub(crate) template_texts: BTreeMap<String, String>,
}

/// How a checkpoint's templates write chats, and its model replies.
struct Habits {
    findings: Findings,
    dialect: Dialect,
}

/// The tokens that a reply follows.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Prompt {
    pub tokens: Vec<u32>,
    /// How many of them a later prompt is likely to start with: in a chat, all before the generation prompt.
    pub settled: usize,
    /// The positions of each [`ImagePart::Rows`](crate::ImagePart::Rows) of the chat's images, in order.
    pub image_rows: Vec<Range<usize>>,
}

impl Prompt {
    /// A text that is continued as it is, and so may be extended later.
    pub fn raw(tokens: Vec<u32>) -> Self {
        Self { settled: tokens.len(), tokens, image_rows: Vec::new() }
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
        templates: Option<Templates>,
        stop_tokens: Vec<u32>,
        named_tokens: SpecialTokens,
    ) -> Self {
        let special = shield(&inner, "");
        let markers = shield(&inner, &templates.as_ref().map(Templates::sources).unwrap_or_default());
        Self {
            origin,
            inner,
            opening,
            frames: Frames::default(),
            open_chats,
            templates,
            named_tokens,
            stop_tokens,
            habits: OnceLock::new(),
            special,
            markers,
            limit: usize::MAX,
            guesses: Vec::new(),
            template_texts: BTreeMap::new(),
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
        self.encode_after(&self.opening, text, self.limit, |text| self.plain_ids(text))
    }

    pub(crate) fn plain_ids(&self, text: &str) -> tokenizers::Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, false)?.get_ids().to_vec())
    }

    /// Refuses a text that is far past the limit, before anything else is done with it.
    pub fn admit(&self, text: &str) -> Result<(), Error> {
        self.refuse_if_huge(text, self.limit, &|text| self.plain_ids(text))
    }

    /// Whether the checkpoint has a chat template, be it usable or not.
    pub fn has_chat_template(&self) -> bool {
        self.templates.is_some()
    }

    /// With the Jinja template in a file, in place of the checkpoint's own.
    pub fn with_template_file(self, path: &Path) -> Result<Self, Error> {
        let source = read_text(path)?.ok_or_else(|| Error::new(path.display(), "there is no such file"))?;
        let templates = TemplateSources::single(path.display().to_string(), source).parse(&self.named_tokens);
        let template = templates.for_chat(false)?;
        if !template.source().contains("messages") {
            return Err(Error::new(path.display(), "it never reads `messages`, so it is no chat template"));
        }
        let markers = shield(&self.inner, template.source());
        Ok(Self { templates: Some(templates), markers, habits: OnceLock::new(), ..self })
    }

    /// Learns what the templates can write, which is otherwise done when a chat first needs it. A process that forks for
    /// its chats calls this before, so that it is done once.
    pub fn study_templates(&self) {
        self.habits();
    }

    fn habits(&self) -> &Habits {
        self.habits.get_or_init(|| {
            let findings = self.findings().unwrap_or_default();
            Habits { dialect: Dialect::new(findings.choice, &self.inner), findings }
        })
    }

    /// Nothing if no template works, or if trying one passes the limits. Using it then says why.
    fn findings(&self) -> Option<Findings> {
        let templates = self.templates.as_ref()?;
        let plain = templates.for_chat(false).or_else(|_| templates.for_chat(true)).ok()?;
        let with_tools = templates.for_chat(true).unwrap_or(plain);
        let done = hipc_confine::run(LIMITS, &|| true, || probe::study(plain, with_tools, &self.inner));
        Some(done.ok()?.value)
    }

    pub(crate) fn dialect(&self) -> &Dialect {
        &self.habits().dialect
    }

    /// A token that every tool call needs and nothing else does, if there is one.
    pub fn call_marker(&self) -> Option<u32> {
        let dialect = self.dialect();
        if dialect.is_native { dialect.call_token() } else { None }
    }

    /// Whether a prompt ends inside a thought. `None` if it leaves the choice to the model.
    pub(crate) fn leaves_thought_open(&self, prompt: &Prompt) -> Option<bool> {
        let Dialect { marks, thoughts, .. } = self.dialect();
        let mut marked = String::new();
        for &id in prompt.generation_prompt() {
            match marks.of_token(id) {
                Some(mark) => marked.push(mark),
                None => marked.push_str(&String::from_utf8_lossy(&self.bytes(id))),
            }
        }
        thoughts.as_ref()?.left_open(&marked)
    }

    /// The text of some tokens, with special ones spelled out. An id that the vocabulary lacks is an error.
    pub fn decode(&self, ids: &[u32]) -> Result<String, Error> {
        if let Some(id) = ids.iter().find(|&&id| self.inner.id_to_token(id).is_none()) {
            return Err(Error::new(&self.origin, format!("token {id} is not in the vocabulary")));
        }
        self.inner.decode(ids, false).map_err(|error| Error::new(&self.origin, format!("cannot decode: {error}")))
    }

    /// Encodes raw text of any length. Only `with_opening` does it get what [`Self::encode`] puts first.
    pub fn encode_whole(&self, text: &str, with_opening: bool) -> Result<Vec<u32>, Error> {
        let opening: &[u32] = if with_opening { &self.opening } else { &[] };
        self.encode_after(opening, text, usize::MAX, |text| self.plain_ids(text))
    }

    /// Renders the checkpoint's template with `add_generation_prompt` and encodes it, as `apply_chat_template` does in
    /// transformers, except that a marker spelled in a message stays text, and that what the template cannot write is
    /// put in a form that it can. A template that is absent, or cannot be
    /// parsed or rendered, is an error.
    pub fn encode_chat(&self, chat: &Chat) -> Result<Prompt, Error> {
        self.encode_chat_within(chat, self.limit)
    }

    /// The same for a chat of any length.
    pub fn encode_whole_chat(&self, chat: &Chat) -> Result<Prompt, Error> {
        self.encode_chat_within(chat, usize::MAX)
    }

    fn encode_chat_within(&self, chat: &Chat, limit: usize) -> Result<Prompt, Error> {
        let no_template = || Error::new(&self.origin, "the checkpoint has no chat template; give it raw text");
        let has_tools = !chat.tools.is_empty();
        let template = self.templates.as_ref().ok_or_else(no_template)?.for_chat(has_tools)?;
        let Habits { findings, dialect } = self.habits();
        let manner = if has_tools { &findings.with_tools } else { &findings.plain };
        chat.check_images()?;
        let markers = with_image_markers(&self.markers, chat);
        let special = with_image_markers(&self.special, chat);
        let variables = manner.variables(&chat.shielded(&markers, &special).adapted(manner, dialect));
        let Rendered { text, history } =
            if chat.continues { template.render_unfinished(variables)? } else { template.render(&variables)? };
        let text = Illustrated::new(&text, &chat.images).map_err(|cause| Error::new(&self.origin, cause))?;
        let opening: &[u32] = if self.open_chats { &self.opening } else { &[] };
        let whole = self.encode_parts(opening, &text.parts_from(0), limit, &markers)?;
        let tail = self.encode_parts(&[], &text.parts_from(history), limit, &markers)?;
        Ok(Prompt { settled: whole.tokens.len().saturating_sub(tail.tokens.len()), ..whole })
    }

    /// The stop tokens that the tokenizer itself knows. [`Defaults`](crate::Defaults) may name more.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }

    /// The ids of `text` after `opening`, which is not doubled if they start with it.
    pub(crate) fn encode_after(
        &self,
        opening: &[u32],
        text: &str,
        limit: usize,
        encode: impl Fn(&str) -> tokenizers::Result<Vec<u32>>,
    ) -> Result<Vec<u32>, Error> {
        self.refuse_if_huge(text, limit, &encode)?;
        let ids = encode(text).map_err(|error| self.unencodable(&error))?;
        let rest = ids.strip_prefix(opening).unwrap_or(&ids);
        Ok([opening, rest].concat())
    }

    /// Encodes ever longer starts of a text, until one is past the limit or the rest is short.
    fn refuse_if_huge(
        &self,
        text: &str,
        limit: usize,
        encode: &dyn Fn(&str) -> tokenizers::Result<Vec<u32>>,
    ) -> Result<(), Error> {
        /// More than the tokens that cutting a text in the middle of a word can add.
        const SLACK: usize = 64;
        let mut cut = limit.saturating_mul(8);
        while cut < text.len() {
            let start = &text[..text.floor_char_boundary(cut)];
            if encode(start).map_err(|error| self.unencodable(&error))?.len() > limit + SLACK {
                return Err(Error::past_the_context(limit));
            }
            cut *= 2;
        }
        Ok(())
    }

    pub(crate) fn unencodable(&self, cause: &tokenizers::Error) -> Error {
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

/// The marker of an image need not be a token, so a shield may not know it yet.
fn with_image_markers<'a>(shield: &'a Shield, chat: &Chat) -> Cow<'a, Shield> {
    let mut shield = Cow::Borrowed(shield);
    for image in &chat.images {
        if !shield.has(&image.marker) {
            shield.to_mut().add(&image.marker);
        }
    }
    shield
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tokenizer").field("origin", &self.origin).finish_non_exhaustive()
    }
}
