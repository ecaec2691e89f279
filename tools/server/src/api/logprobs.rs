//! A choice's `logprobs`, as JSON text. With 20 alternatives that is hundreds of times the size of a reply, so it is
//! written a piece at a time, as the client reads it.

use std::iter::once;
use std::sync::Arc;

use hipc_dispatch::Token;
use serde_json::{Map, Value, json};

use super::Pieces;
use crate::Model;

/// What OpenAI writes for a token that cannot be.
const IMPOSSIBLE: f32 = -9999.0;
/// The tokens in one piece of an array.
const PIECE: usize = 64;

/// How far a choice's text has come.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    /// The characters of its tokens so far.
    pub characters: usize,
    /// How many at their start are not in the text, such as those of a BOS token.
    pub unshown: usize,
}

/// Some tokens of one reply.
pub struct Scored {
    model: Arc<Model>,
    tokens: Vec<Token>,
    /// For each token, the reply's characters before it.
    offsets: Vec<usize>,
}

impl Scored {
    /// `progress` gains these tokens.
    pub fn new(model: Arc<Model>, tokens: Vec<Token>, progress: &mut Progress) -> Arc<Self> {
        let mut offsets = Vec::new();
        for token in &tokens {
            offsets.push(progress.characters.saturating_sub(progress.unshown));
            progress.characters += characters_begun(&model.tokenizer().bytes(token.id));
        }
        Arc::new(Self { model, tokens, offsets })
    }

    pub fn of_a_chat(self: Arc<Self>) -> Pieces {
        let content = self.array("{\"content\":", Self::with_alternatives);
        Box::new(content.chain(once(",\"refusal\":null}".into())))
    }

    pub fn of_a_completion(self: Arc<Self>) -> Pieces {
        let names = self.array("{\"tokens\":", |all, nth| all.name(all.tokens[nth].id).into());
        let logprobs =
            self.array(",\"token_logprobs\":", |all, nth| all.is_scored(nth).then(|| all.logprob(nth)).into());
        let likeliest = self.array(",\"top_logprobs\":", Self::likeliest_by_name);
        let offsets = self.array(",\"text_offset\":", |all, nth| all.offsets[nth].into());
        Box::new(names.chain(logprobs).chain(likeliest).chain(offsets).chain(once("}".into())))
    }

    /// `before`, and then an array with an `entry` for each token.
    fn array(self: &Arc<Self>, before: &str, entry: fn(&Self, usize) -> Value) -> Pieces {
        let all = self.clone();
        let count = all.tokens.len();
        let piece = move |first: usize| {
            let with_comma = |nth: usize| format!("{}{}", if nth == 0 { "" } else { "," }, entry(&all, nth));
            (first..count.min(first + PIECE)).map(with_comma).collect()
        };
        Box::new(once(format!("{before}[")).chain((0..count).step_by(PIECE).map(piece)).chain(once("]".into())))
    }

    /// Nothing comes before a prompt's first token, so that has no probability.
    fn is_scored(&self, nth: usize) -> bool {
        self.tokens[nth].logprob.is_some()
    }

    fn logprob(&self, nth: usize) -> f32 {
        self.tokens[nth].logprob.unwrap_or(IMPOSSIBLE).max(IMPOSSIBLE)
    }

    fn with_alternatives(&self, nth: usize) -> Value {
        let entry = |id: u32, logprob: f32| {
            let bytes = self.model.tokenizer().bytes(id);
            json!({ "token": String::from_utf8_lossy(&bytes), "logprob": logprob.max(IMPOSSIBLE), "bytes": bytes })
        };
        let token = &self.tokens[nth];
        let mut own = entry(token.id, self.logprob(nth));
        own["top_logprobs"] = token.likeliest.iter().map(|&(id, logprob)| entry(id, logprob)).collect();
        own
    }

    /// A completion's tokens are the keys of an object, so no two may have the same name. A token that holds only part of
    /// a character is therefore named by its bytes.
    fn name(&self, id: u32) -> String {
        let bytes = self.model.tokenizer().bytes(id);
        String::from_utf8(bytes).unwrap_or_else(|error| format!("bytes:{}", error.as_bytes().escape_ascii()))
    }

    fn likeliest_by_name(&self, nth: usize) -> Value {
        let mut top = Map::new();
        for &(id, logprob) in &self.tokens[nth].likeliest {
            top.entry(self.name(id)).or_insert(logprob.max(IMPOSSIBLE).into());
        }
        if self.is_scored(nth) { top.into() } else { Value::Null }
    }
}

/// How many characters start in these bytes of UTF-8. Every character has one byte that does not continue another.
pub fn characters_begun(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| byte >> 6 != 0b10).count()
}
