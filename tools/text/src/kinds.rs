//! The schema of `kinds.json`: what a tokenizer needs and its files do not record.

use std::sync::LazyLock;

use serde::Deserialize;

pub(crate) static KINDS: LazyLock<Kinds> =
    LazyLock::new(|| serde_json::from_str(include_str!("kinds.json")).expect("kinds.json fits its schema"));

/// The whole of `kinds.json`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Kinds {
    pub gguf: Vec<Kind>,
    /// Tokens that end a reply. GGUF conversion keeps only one EOS id, so the others are found by their spelling.
    pub stop_spellings: Vec<String>,
    /// Values of `tokenizer_class` whose models need a BOS even where their files ask for none.
    pub classes_with_bos: Vec<String>,
}

/// One kind of GGUF tokenizer.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Kind {
    /// The value of `tokenizer.ggml.model`.
    pub model: String,
    /// The values of `tokenizer.ggml.pre` that select this row. Empty if the model ignores that key.
    pub pre: Vec<String>,
    /// Tokens spell bytes. Otherwise they spell characters, with U+2581 for a space and `<0xNN>` for what is missing.
    pub byte_level: bool,
    /// Patterns, applied in turn, that cut text into pieces. No merge crosses a cut.
    pub splits: Vec<String>,
    /// A piece that is already a token skips merging.
    pub whole_pieces: bool,
    /// The file lists no merges, and its scores rank the tokens.
    pub ranked_by_score: bool,
    /// The default of `tokenizer.ggml.normalizer.nfc`.
    pub nfc: bool,
    /// The default of `tokenizer.ggml.add_space_prefix`.
    pub space_prefix: bool,
    pub bos: BosRule,
}

/// When a prompt opens with BOS.
#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub(crate) enum BosRule {
    /// If the checkpoint asks for it.
    #[default]
    OnRequest,
    /// Unless the checkpoint declines it.
    ByDefault,
    /// Whatever the checkpoint says, and in chats too.
    Always,
}
