//! The schema of `kinds.json`: what a tokenizer needs and its files do not record.

use std::collections::HashMap;
use std::sync::LazyLock;

use serde::Deserialize;

pub(crate) static KINDS: LazyLock<Kinds> =
    LazyLock::new(|| serde_json::from_str(include_str!("kinds.json")).expect("kinds.json fits its schema"));

/// The whole of `kinds.json`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Kinds {
    /// Regular expressions that cut text, by the names that rows give them.
    pub patterns: HashMap<String, String>,
    pub gguf: Vec<Kind>,
    /// Names of models and pre-tokenizers that GGUF files have and no row does, each with the reason.
    pub refused: HashMap<String, String>,
    /// Tokens that end a reply. GGUF conversion keeps only one EOS id, so the others are found by their spelling.
    pub stop_spellings: Vec<String>,
    /// By `general.architecture`, the pairings that hold whatever the kind is.
    pub pairings: HashMap<String, Pairing>,
    pub pauses: Vec<Pause>,
    pub trimming_markers: Vec<TrimmingMarkers>,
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
    pub algorithm: Algorithm,
    /// Tokens spell bytes. Otherwise they spell characters, with U+2581 for a space and `<0xNN>` for what is missing.
    pub byte_level: bool,
    /// Names of patterns, applied in turn, that cut text into pieces. No merge crosses a cut.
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
    /// The default of `tokenizer.ggml.add_eos_token`, which only an encoder's input heeds.
    pub eos_by_default: bool,
    pub pairing: Pairing,
    /// Tokens that end a reply in this kind alone.
    pub stop_spellings: Vec<String>,
}

/// How a piece of text is cut into tokens.
#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Algorithm {
    #[default]
    Bpe,
    WordPiece,
    Unigram,
}

/// How an encoder is given two texts, `a` and `b`. Each BOS and EOS is there only if one text would have it.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Pairing {
    /// `BOS a EOS`, then `BOS b EOS` as a second segment. With a separator it is `BOS a EOS SEP b EOS`, in one.
    #[default]
    Repeated,
    /// `BOS a b EOS`, or the same as above with a separator.
    RunOn,
    /// `BOS a EOS b EOS`.
    Joined,
    /// `BOS a EOS`, then `b EOS` as a second segment.
    Segmented,
}

/// A token that ends a reply in most vocabularies, but in some only ends one of a reply's several messages.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Pause {
    pub spelling: String,
    /// It is no stop token in a vocabulary that has all of these.
    pub beside: Vec<String>,
}

/// A family whose markers take in the whitespace after them. That is `rstrip` in `tokenizer.json`, and GGUF drops it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TrimmingMarkers {
    /// The value of `general.architecture`.
    pub architecture: String,
    /// The value of `tokenizer.ggml.model`.
    pub model: String,
    /// The markers that leave it.
    pub except: Vec<String>,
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
