//! Builds a tokenizer from GGUF metadata, which holds the vocabulary but only the name of the rules around it.

mod bpe;
mod charsmap;
mod frames;
mod stages;
mod unigram;
mod word_piece;

pub(crate) use bpe::assemble;
use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::AddedToken;
use tokenizers::models::bpe::Vocab;

use crate::keys::Keys;
use crate::kinds::{Algorithm, BosRule, KINDS, Kind};
use crate::template::{SpecialTokens, TOOL_TEMPLATE, TemplateSources, Templates};
use crate::{Error, Tokenizer};

pub(crate) const MODEL: &str = "tokenizer.ggml.model";
pub(crate) const PRE: &str = "tokenizer.ggml.pre";
pub(crate) const TOKENS: &str = "tokenizer.ggml.tokens";
pub(crate) const TYPES: &str = "tokenizer.ggml.token_type";
pub(crate) const MERGES: &str = "tokenizer.ggml.merges";
const SPACE_PREFIX: &str = "tokenizer.ggml.add_space_prefix";

// Values of `tokenizer.ggml.token_type`.
pub(crate) const NORMAL: i32 = 1;
pub(crate) const UNKNOWN: i32 = 2;
pub(crate) const CONTROL: i32 = 3;
pub(crate) const USER_DEFINED: i32 = 4;
pub(crate) const UNUSED: i32 = 5;
pub(crate) const BYTE: i32 = 6;

/// How a vocabulary of characters spells a space.
const SPACE: &str = "\u{2581}";

/// The tokens of a file, with its other keys and the row of `kinds.json` that it names.
struct Listing<'a> {
    keys: Keys<'a>,
    kind: &'a Kind,
    tokens: &'a [&'a str],
    types: &'a [i32],
}

impl Listing<'_> {
    fn id(&self, name: &str) -> Result<Option<u32>, Error> {
        token_id(self.keys, name, self.tokens.len())
    }

    /// The id that the file gives under the first of these names, or else that of the token's usual spelling.
    fn require_id(&self, names: &[&str], spelling: &str) -> Result<u32, Error> {
        for name in names {
            if let Some(id) = self.id(name)? {
                return Ok(id);
            }
        }
        let key = format!("tokenizer.ggml.{}_token_id", names[0]);
        let missing = || self.keys.error(&key, format!("is missing, and no token is spelled `{spelling}`"));
        Ok(self.tokens.iter().position(|&token| token == spelling).ok_or_else(missing)? as u32)
    }

    /// The token that may open a text. WordPiece always has one.
    fn bos(&self) -> Result<Option<u32>, Error> {
        if self.kind.algorithm == Algorithm::WordPiece {
            return self.require_id(&["bos", "cls"], "[CLS]").map(Some);
        }
        self.id("bos")
    }

    /// The token for text that no other spells.
    fn unknown(&self) -> Result<u32, Error> {
        let typed = self.types.iter().position(|&kind| kind == UNKNOWN);
        let usual = if self.kind.algorithm == Algorithm::WordPiece { "[UNK]" } else { "<unk>" };
        self.require_id(&["unknown"], typed.map_or(usual, |id| self.tokens[id]))
    }

    fn scores(&self) -> Result<Vec<f32>, Error> {
        let key = "tokenizer.ggml.scores";
        per_token(self.keys, key, self.tokens.len())?.ok_or_else(|| self.keys.error(key, "is missing"))
    }
}

impl Tokenizer {
    /// Builds the tokenizer of the GGUF file named `origin`. `keys` holds its metadata flat, by full key, such as
    /// `tokenizer.ggml.tokens`. `Ok(None)` if the file has no tokenizer.
    pub fn from_gguf(origin: &str, keys: &Map<String, Value>) -> Result<Option<Self>, Error> {
        let keys = Keys { origin, map: keys };
        let mut tokens: Vec<&str> = keys.get(TOKENS)?.unwrap_or_default();
        if tokens.is_empty() || matches!(keys.get::<&str>(MODEL)?, Some("none" | "no_vocab")) {
            return Ok(None);
        }
        let kind = kind(keys)?;
        let types: Vec<i32> = per_token(keys, TYPES, tokens.len())?.unwrap_or_else(|| vec![NORMAL; tokens.len()]);
        let respelled;
        if kind.algorithm == Algorithm::WordPiece {
            respelled = word_piece::original_spellings(&tokens, &types);
            tokens = respelled.iter().map(String::as_str).collect();
        }
        let special = special_tokens(keys, &tokens)?;
        let listing = Listing { keys, kind, tokens: &tokens, types: &types };
        let bos = listing.bos()?;
        let vocab = vocabulary(&tokens, &types);
        let stop_tokens = stop_tokens(keys, kind, tokens.len(), &vocab)?;
        let added = with_trimming(keys, kind, added_tokens(&tokens, &types, bos, &stop_tokens))?;

        let inner = match kind.algorithm {
            Algorithm::Bpe => bpe::build(&listing, vocab, added, &special)?,
            Algorithm::WordPiece => word_piece::build(&listing, vocab, added)?,
            Algorithm::Unigram => unigram::build(&listing, added)?,
        };

        let templates = template_sources(keys)
            .map(|found| Some(found?.parse(&special)))
            .unwrap_or_else(|error| Some(Templates::broken(error)));
        let always_bos = kind.bos == BosRule::Always;
        let needs_bos =
            always_bos || keys.get("tokenizer.ggml.add_bos_token")?.unwrap_or(kind.bos == BosRule::ByDefault);
        if needs_bos && bos.is_none() {
            return Err(keys.error("tokenizer.ggml.bos_token_id", "is missing, but this tokenizer adds a BOS"));
        }
        let wants_bos = needs_bos || templates.as_ref().is_some_and(Templates::open_with_bos);
        let opening = match bos {
            Some(bos) if wants_bos => vec![bos],
            _ => Vec::new(),
        };
        let mut tokenizer = Self::new(origin.to_owned(), inner, opening, always_bos, templates, stop_tokens, special);
        tokenizer.frames = frames::read(&listing)?;
        tokenizer.guesses = guesses(keys, kind)?;
        Ok(Some(tokenizer))
    }
}

/// The rules that the file does not give, and that could be other than those which are taken for them.
fn guesses(keys: Keys<'_>, kind: &Kind) -> Result<Vec<Error>, Error> {
    let mut guesses = Vec::new();
    let has_split_rule = !kind.pre.is_empty();
    if has_split_rule && matches!(keys.get(PRE)?, None | Some("default")) {
        let guess = &kind.pre[0];
        let cause = format!(
            "names no pre-tokenizer, so `{guess}` is guessed and text may get wrong ids; convert the model again"
        );
        guesses.push(keys.error(PRE, cause));
    }
    if !keys.map.contains_key(TYPES) {
        guesses.push(keys.error(TYPES, "is missing, so only the first and the stop tokens are taken to be special"));
    }
    Ok(guesses)
}

/// The row of `kinds.json` that the file names. A guessed split pattern gives plausible but wrong ids, so an unknown
/// name is refused.
fn kind(keys: Keys<'_>) -> Result<&'static Kind, Error> {
    let refuse = |key: &str, name: &str, mut known: Vec<&str>| {
        if let Some(reason) = KINDS.refused.get(name) {
            return keys.error(key, format!("`{name}` is not supported: {reason}"));
        }
        known.sort_unstable();
        known.dedup();
        keys.error(key, format!("`{name}` is not supported; the supported names are {}", known.join(", ")))
    };
    let model: &str = keys.require(MODEL)?;
    let rows: Vec<&'static Kind> = KINDS.gguf.iter().filter(|kind| kind.model == model).collect();
    if rows.is_empty() {
        return Err(refuse(MODEL, model, KINDS.gguf.iter().map(|kind| kind.model.as_str()).collect()));
    }
    let pre: &str = keys.get(PRE)?.unwrap_or("default");
    let row = rows.iter().copied().find(|kind| kind.pre.is_empty() || kind.pre.iter().any(|name| name == pre));
    row.ok_or_else(|| refuse(PRE, pre, rows.iter().flat_map(|kind| &kind.pre).map(String::as_str).collect()))
}

/// An array that has one item for each of `count` tokens.
fn per_token<'a, T: Deserialize<'a>>(keys: Keys<'a>, key: &str, count: usize) -> Result<Option<Vec<T>>, Error> {
    match keys.get::<Vec<T>>(key)? {
        Some(items) if items.len() != count => {
            Err(keys.error(key, format!("has {} items, but there are {count} tokens", items.len())))
        }
        items => Ok(items),
    }
}

fn token_id(keys: Keys<'_>, name: &str, count: usize) -> Result<Option<u32>, Error> {
    let key = format!("tokenizer.ggml.{name}_token_id");
    match keys.get::<i64>(&key)? {
        // Converters write -1 for "none", signed or not.
        None | Some(-1 | 0xffff_ffff) => Ok(None),
        Some(id) => match u32::try_from(id) {
            Ok(id) if (id as usize) < count => Ok(Some(id)),
            _ => Err(keys.error(&key, format!("is {id}, but there are {count} tokens"))),
        },
    }
}

/// Any template but the default one has a key of its own.
fn template_sources(keys: Keys<'_>) -> Result<Option<TemplateSources>, Error> {
    let Some(mut sources) = TemplateSources::from_key(keys, "tokenizer.chat_template")? else { return Ok(None) };
    if let Some(source) = keys.get(&format!("tokenizer.chat_template.{TOOL_TEMPLATE}"))? {
        sources.by_name.insert(TOOL_TEMPLATE.to_owned(), source);
    }
    Ok(Some(sources))
}

/// The spellings of the tokens that a chat template knows by name.
fn special_tokens(keys: Keys<'_>, tokens: &[&str]) -> Result<SpecialTokens, Error> {
    let mut special = SpecialTokens::new();
    for (variable, name) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
        if let Some(id) = token_id(keys, name, tokens.len())? {
            special.insert(format!("{variable}_token"), tokens[id as usize].to_owned());
        }
    }
    Ok(special)
}

/// The id of each token. Padding stays out of the vocabulary, so that it decodes to nothing.
fn vocabulary(tokens: &[&str], types: &[i32]) -> Vocab {
    let used = (0u32..).zip(tokens).filter(|&(id, _)| types[id as usize] != UNUSED);
    used.map(|(id, &token)| (token.to_owned(), id)).collect()
}

/// The tokens that end a reply, in order: those that the file names, and those with a known spelling.
fn stop_tokens(keys: Keys<'_>, kind: &Kind, count: usize, vocab: &Vocab) -> Result<Vec<u32>, Error> {
    let mut stops = Vec::new();
    for name in ["eos", "eot", "eom"] {
        if let Some(id) = token_id(keys, name, count)? {
            stops.push(id);
        }
    }
    let spellings = KINDS.stop_spellings.iter().chain(&kind.stop_spellings);
    stops.extend(spellings.filter_map(|spelling| vocab.get(spelling).copied()));
    for pause in &KINDS.pauses {
        if pause.beside.iter().all(|spelling| vocab.contains_key(spelling)) {
            let paused = vocab.get(&pause.spelling).copied();
            stops.retain(|&id| Some(id) != paused);
        }
    }
    stops.sort_unstable();
    stops.dedup();
    Ok(stops)
}

/// The tokens that are matched whole, before any merge.
fn added_tokens(tokens: &[&str], types: &[i32], bos: Option<u32>, stop_tokens: &[u32]) -> Vec<AddedToken> {
    let mut added = Vec::new();
    for (id, &token) in (0u32..).zip(tokens) {
        let is_special = match types[id as usize] {
            UNKNOWN | CONTROL => true,
            // Converters leave some markers typed as normal tokens, which would fall apart in a prompt.
            NORMAL if bos == Some(id) || stop_tokens.contains(&id) => true,
            USER_DEFINED => false,
            _ => continue,
        };
        added.push(AddedToken::from(token, is_special).normalized(false));
    }
    added
}

/// Makes the markers take in the whitespace after them, in a family where they do.
fn with_trimming(keys: Keys<'_>, kind: &Kind, mut added: Vec<AddedToken>) -> Result<Vec<AddedToken>, Error> {
    let architecture: &str = keys.get("general.architecture")?.unwrap_or_default();
    for family in &KINDS.trimming_markers {
        if family.architecture == architecture && family.model == kind.model {
            for token in &mut added {
                token.rstrip = !family.except.contains(&token.content);
            }
        }
    }
    Ok(added)
}
