//! A folder's tokenizer and generation settings as the keys of a GGUF file, which is the inverse of `gguf/`.
//!
//! GGUF has only a name for the rules around a vocabulary. So each row of `kinds.json` is tried, and one is taken only if the
//! tokenizer that is read back from the keys gives the same ids.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::models::ModelWrapper;
use tokenizers::models::bpe::BPE;
use tokenizers::{
    Model, NormalizedString, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer,
};

use crate::frame::Holds;
use crate::gguf::{BYTE, CONTROL, MERGES, MODEL, NORMAL, PRE, TOKENS, TYPES, UNKNOWN, UNUSED, USER_DEFINED, assemble};
use crate::kinds::{Algorithm, KINDS, Kind};
use crate::template::DEFAULT_TEMPLATE;
use crate::{Chat, Defaults, Error, Message, Tokenizer};

/// A text on which the known kinds differ.
const PROBE: &str = include_str!("probe.txt");
/// A letter and an accent, which NFC joins.
const DECOMPOSED: &str = "e\u{301}";

/// What is needed of a BPE model, which the library shows only by writing it out.
#[derive(Deserialize)]
struct Merges {
    merges: Vec<(String, String)>,
}

fn normalized(tokenizer: &tokenizers::Tokenizer, text: &str) -> Option<NormalizedString> {
    let mut text = NormalizedString::from(text);
    tokenizer.get_normalizer().map_or(Ok(()), |normalizer| normalizer.normalize(&mut text)).ok()?;
    Some(text)
}

/// The pieces of the probe that no merge crosses.
fn pieces(tokenizer: &tokenizers::Tokenizer) -> Option<Vec<String>> {
    let mut text = PreTokenizedString::from(normalized(tokenizer, PROBE)?);
    tokenizer.get_pre_tokenizer().map_or(Ok(()), |cutter| cutter.pre_tokenize(&mut text)).ok()?;
    let pieces = text.get_splits(OffsetReferential::Original, OffsetType::None);
    Some(pieces.into_iter().map(|(piece, ..)| piece.to_owned()).collect())
}

fn is_byte(token: &str) -> bool {
    token.len() == 6 && token.starts_with("<0x") && token.ends_with('>')
}

/// A tokenizer as a GGUF file has it.
#[derive(Debug)]
pub struct Exported {
    /// They have the chat templates too.
    pub keys: Map<String, Value>,
    /// What GGUF has no key for, and the user should be warned of.
    pub losses: Vec<Error>,
}

/// The first few of some tokens, for a message.
fn some_of(tokens: &[String]) -> String {
    const SHOWN: usize = 4;
    let shown = Vec::from_iter(tokens.iter().take(SHOWN).map(|token| format!("{token:?}"))).join(", ");
    if tokens.len() > SHOWN { format!("{shown} and {} more", tokens.len() - SHOWN) } else { shown }
}

impl Tokenizer {
    /// For a tokenizer that was read from a folder, and a model with so many tokens.
    pub fn export(&self, architecture: &str, vocabulary: usize, defaults: &Defaults) -> Result<Exported, Error> {
        let refuse = |cause: &str| Error::new(&self.origin, format!("it cannot be written as GGUF: {cause}"));
        let ModelWrapper::BPE(model) = self.inner.get_model() else { return Err(refuse("its model is not BPE")) };
        let merges = serde_json::to_value(model).and_then(serde_json::from_value);
        let Merges { merges } = merges.map_err(|error| refuse(&error.to_string()))?;
        let own_tokens = model.get_vocab_size();
        if own_tokens > vocabulary {
            return Err(refuse(&format!("it has {own_tokens} tokens, and the model only {vocabulary}")));
        }
        let composes = normalized(&self.inner, DECOMPOSED).is_some_and(|text| !text.get().contains(DECOMPOSED));
        let has_space_prefix = self.plain_ids("a").ok() != self.inner.token_to_id("a").map(|id| vec![id]);
        let mut common = self.vocabulary_keys(vocabulary, model.byte_fallback);
        common.extend(self.special_keys(vocabulary, defaults));
        common.extend(self.template_keys());

        for kind in self.likely_kinds(model, architecture, composes) {
            let mut keys = Map::new();
            keys.insert("general.architecture".into(), architecture.into());
            keys.insert(MODEL.into(), kind.model.as_str().into());
            if let Some(pre) = kind.pre.first() {
                keys.insert(PRE.into(), pre.as_str().into());
            }
            if kind.nfc != composes {
                keys.insert("tokenizer.ggml.normalizer.nfc".into(), composes.into());
            }
            if !kind.byte_level {
                keys.insert("tokenizer.ggml.add_space_prefix".into(), has_space_prefix.into());
            }
            keys.extend(common.clone());
            keys.extend([self.merge_key(kind, &merges, vocabulary)]);
            if let Ok(Some(read)) = Self::from_gguf(&self.origin, &keys)
                && read.plain_ids(PROBE).ok() == self.plain_ids(PROBE).ok()
            {
                return Ok(Exported { keys, losses: self.losses_in(&read, vocabulary, defaults) });
            }
        }
        Err(refuse("it cuts text into tokens as none of GGUF's named tokenizers does"))
    }

    /// The kinds that cut the probe into the same pieces, the likeliest first.
    fn likely_kinds(&self, model: &BPE, architecture: &str, composes: bool) -> Vec<&'static Kind> {
        let own_pieces = pieces(&self.inner);
        let cuts_alike = |kind: &&Kind| {
            let empty = assemble(BPE::default(), Vec::new(), kind, composes, false).ok();
            if kind.byte_level { empty.as_ref().and_then(pieces) == own_pieces } else { model.byte_fallback }
        };
        let merging = KINDS.gguf.iter().filter(|kind| kind.algorithm == Algorithm::Bpe);
        let mut kinds = Vec::from_iter(merging.filter(cuts_alike));
        kinds.sort_by_key(|kind| {
            let is_for_others = kind.model != architecture;
            (is_for_others, !kind.ranked_by_score, kind.whole_pieces != model.ignore_merges, kind.nfc != composes)
        });
        kinds
    }

    /// Where the tokenizer that was `read` back treats markers, chats or the end of a reply otherwise.
    fn losses_in(&self, read: &Self, vocabulary: usize, defaults: &Defaults) -> Vec<Error> {
        let mut losses = Vec::new();
        let is_read_otherwise = |token: &String| {
            let text = format!("a {token} b");
            read.plain_ids(&text).ok() != self.plain_ids(&text).ok()
        };
        let added = self.inner.get_added_vocabulary().get_vocab().iter().filter(|&(_, &id)| (id as usize) < vocabulary);
        let mut changed = Vec::from_iter(added.map(|(token, _)| token.clone()).filter(is_read_otherwise));
        changed.sort();
        if !changed.is_empty() {
            losses.push(format!("text beside {} gets other ids", some_of(&changed)));
        }

        let chat = Chat { messages: vec![Message::new("user", "Hello")], ..Chat::default() };
        if self.encode_chat(&chat).is_ok_and(|prompt| read.encode_chat(&chat).ok() != Some(prompt)) {
            losses
                .push("a chat gets other ids, perhaps since the template reads a token's name that GGUF lacks".into());
        }

        let unknown_stops = defaults.stop_tokens.iter().filter(|id| !read.stop_tokens().contains(id));
        let unknown_stops = Vec::from_iter(unknown_stops.filter_map(|&id| self.inner.id_to_token(id)));
        if !unknown_stops.is_empty() {
            losses.push(format!("{} will not end a reply", some_of(&unknown_stops)));
        }
        losses.into_iter().map(|loss| Error::new(&self.origin, format!("in the GGUF file, {loss}"))).collect()
    }

    /// Each template as it was written, since another engine may parse one that hipc does not.
    fn template_keys(&self) -> Map<String, Value> {
        let mut keys = Map::new();
        let mut others = Vec::new();
        for (name, source) in &self.template_texts {
            if name == DEFAULT_TEMPLATE {
                keys.insert("tokenizer.chat_template".into(), source.as_str().into());
            } else {
                keys.insert(format!("tokenizer.chat_template.{name}"), source.as_str().into());
                others.push(name.as_str());
            }
        }
        if !others.is_empty() {
            keys.insert("tokenizer.chat_templates".into(), others.into());
        }
        keys
    }

    /// Every token's spelling and type. A model may have rows for which its tokenizer has no token.
    fn vocabulary_keys(&self, vocabulary: usize, has_bytes: bool) -> Map<String, Value> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let mut tokens = Vec::new();
        let mut types = Vec::new();
        for id in 0..vocabulary as u32 {
            let token = self.inner.id_to_token(id);
            types.push(match (&token, added.get(&id)) {
                (None, _) => UNUSED,
                (Some(token), _) if has_bytes && is_byte(token) => BYTE,
                (Some(token), _) if has_bytes && self.named_tokens.get("unk_token") == Some(token) => UNKNOWN,
                (_, Some(added)) if added.special => CONTROL,
                (_, Some(_)) => USER_DEFINED,
                (_, None) => NORMAL,
            });
            tokens.push(token.unwrap_or_else(|| format!("[PAD{id}]")));
        }
        Map::from_iter([(TOKENS.into(), tokens.into()), (TYPES.into(), types.into())])
    }

    /// The merges as a list, or as scores: a token ranks as the first merge that makes it.
    fn merge_key(&self, kind: &Kind, merges: &[(String, String)], vocabulary: usize) -> (String, Value) {
        if !kind.ranked_by_score {
            return (MERGES.into(), merges.iter().map(|(left, right)| format!("{left} {right}")).collect());
        }
        let mut ranks = HashMap::new();
        for (left, right) in merges {
            let next = ranks.len();
            ranks.entry(self.inner.token_to_id(&format!("{left}{right}"))).or_insert(next);
        }
        let score = |id: usize| -(ranks.get(&Some(id as u32)).copied().unwrap_or(ranks.len()) as f64);
        ("tokenizer.ggml.scores".into(), (0..vocabulary).map(score).collect())
    }

    /// The tokens that have a meaning of their own.
    fn special_keys(&self, vocabulary: usize, defaults: &Defaults) -> Map<String, Value> {
        let named = |name: &str| self.named_tokens.get(name).and_then(|token| self.inner.token_to_id(token));
        let mut stops = self.stop_tokens().to_vec();
        stops.extend(defaults.stop_tokens.iter().filter(|id| !self.stop_tokens().contains(id)));
        // The token that closes an encoder's input can only be named as the EOS.
        let closing = self.frames.single.last().map(|slot| slot.holds);
        if let Some(Holds::Token(closing)) = closing {
            stops.retain(|&id| id != closing);
            stops.insert(0, closing);
        }
        let ids = [
            ("bos", self.opening.first().copied().or(named("bos_token"))),
            ("eos", stops.first().copied()),
            ("eot", stops.get(1).copied()),
            ("eom", stops.get(2).copied()),
            ("unknown", named("unk_token")),
            ("padding", named("pad_token")),
        ];
        let mut keys = Map::new();
        for (name, id) in ids {
            if let Some(id) = id.filter(|&id| (id as usize) < vocabulary) {
                keys.insert(format!("tokenizer.ggml.{name}_token_id"), id.into());
            }
        }
        keys.insert("tokenizer.ggml.add_bos_token".into(), (!self.opening.is_empty()).into());
        if matches!(closing, Some(Holds::Token(_))) {
            keys.insert("tokenizer.ggml.add_eos_token".into(), true.into());
        }
        keys
    }
}

impl Defaults {
    /// The keys that [`Self::from_gguf`] reads. Stop tokens are among the tokenizer's keys.
    pub fn gguf_keys(&self) -> Map<String, Value> {
        let settings = [
            ("temp", self.temperature.map(Value::from)),
            ("top_k", self.top_k.map(Value::from)),
            ("top_p", self.top_p.map(Value::from)),
            ("min_p", self.min_p.map(Value::from)),
            ("penalty_repeat", self.repetition_penalty.map(Value::from)),
        ];
        let mut keys = Map::from_iter(
            settings.into_iter().filter_map(|(name, value)| Some((format!("general.sampling.{name}"), value?))),
        );
        if !self.suppress_tokens.is_empty() {
            keys.insert("tokenizer.ggml.suppress_tokens".into(), self.suppress_tokens.clone().into());
        }
        keys
    }
}
