//! Keeps what a message says from being read as a marker.
//!
//! Before the template runs, the first character of each marker in a message is hidden as Unicode noncharacters, one
//! for each four bits of its UTF-8. The markers that the tokenizer then finds are the template's own. The characters
//! come back before the rest is cut into tokens, so it gets the ids of ordinary text.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use serde_json::Value;
use tokenizers::{Model, NormalizedString, OffsetReferential, OffsetType, PreTokenizer};

pub(crate) const NIBBLES: RangeInclusive<char> = '\u{fdd0}'..='\u{fddf}';

/// Spellings that text must not have.
pub(crate) struct Shield {
    sorted: Vec<String>,
    firsts: HashSet<char>,
}

impl Shield {
    pub fn new(spellings: impl Iterator<Item = String>) -> Self {
        let mut sorted: Vec<String> = spellings.collect();
        sorted.sort_unstable();
        Self { firsts: sorted.iter().filter_map(|spelling| spelling.chars().next()).collect(), sorted }
    }

    pub fn hide(&self, text: &str) -> String {
        let end = text.trim_end().len();
        let mut hidden = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            if NIBBLES.contains(&character)
                || self.firsts.contains(&character) && self.may_start(&text[at..end.max(at)])
            {
                let bytes = text[at..at + character.len_utf8()].bytes();
                hidden
                    .extend(bytes.flat_map(|byte| [byte >> 4, byte & 15]).flat_map(|n| NIBBLES.clone().nth(n.into())));
            } else {
                hidden.push(character);
            }
        }
        hidden
    }

    /// Hides the markers of every string and key.
    pub fn hide_in(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.hide(text).into(),
            Value::Array(items) => items.iter().map(|item| self.hide_in(item)).collect(),
            Value::Object(fields) => fields.iter().map(|(key, item)| (self.hide(key), self.hide_in(item))).collect(),
            _ => value.clone(),
        }
    }

    /// Whether `rest` starts with a spelling, or is the start of one that the template's own text might complete.
    fn may_start(&self, rest: &str) -> bool {
        for (at, character) in rest.char_indices() {
            let start = &rest[..at + character.len_utf8()];
            match self.sorted.get(self.sorted.partition_point(|spelling| spelling.as_str() < start)) {
                Some(spelling) if spelling == start => return true,
                Some(spelling) if spelling.starts_with(start) => {}
                _ => return false,
            }
        }
        true
    }

    /// The ids of a text that has hidden characters. These are the stages of the library's `encode`, with one more.
    pub fn encode(&self, tokenizer: &tokenizers::Tokenizer, text: &str) -> tokenizers::Result<Vec<u32>> {
        let mut pieces = tokenizer.get_added_vocabulary().extract_and_normalize(tokenizer.get_normalizer(), text);
        pieces.normalize(|piece| {
            reveal(piece);
            Ok(())
        })?;
        if let Some(splitter) = tokenizer.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut pieces)?;
        }
        let model = tokenizer.get_model();
        let mut ids = Vec::new();
        for (piece, _, marker) in pieces.get_splits(OffsetReferential::Normalized, OffsetType::Byte) {
            if let Some(marker) = marker {
                ids.extend(marker.iter().map(|token| token.id));
                continue;
            }
            for token in model.tokenize(piece)? {
                // Some vocabularies can build a marker by merging. The token for unknown text only has a marker's name.
                if self.sorted.binary_search(&token.value).is_ok() && piece.contains(&token.value) {
                    for character in token.value.chars() {
                        ids.extend(model.tokenize(&character.to_string())?.iter().map(|token| token.id));
                    }
                } else {
                    ids.push(token.id);
                }
            }
        }
        Ok(ids)
    }
}

fn reveal(piece: &mut NormalizedString) {
    if !piece.get().contains(|character| NIBBLES.contains(&character)) {
        return;
    }
    // Each character, with the number of others that go when it comes.
    let mut changes = Vec::new();
    let mut nibbles = Vec::new();
    for character in piece.get().chars() {
        if !NIBBLES.contains(&character) {
            changes.extend(nibbles.drain(..).map(|_| (char::REPLACEMENT_CHARACTER, 0)));
            changes.push((character, 0));
            continue;
        }
        nibbles.push((character as u32 - *NIBBLES.start() as u32) as u8);
        let (pairs, odd) = nibbles.as_chunks::<2>();
        let bytes: Vec<u8> = pairs.iter().map(|[high, low]| high << 4 | low).collect();
        let whole = std::str::from_utf8(&bytes).ok().filter(|_| odd.is_empty()).and_then(|text| text.chars().next());
        // A template that cuts a string may leave nibbles that never make a character.
        if let Some(whole) = whole.or((nibbles.len() == 8).then_some(char::REPLACEMENT_CHARACTER)) {
            changes.push((whole, 1 - nibbles.len() as isize));
            nibbles.clear();
        }
    }
    changes.extend(nibbles.drain(..).map(|_| (char::REPLACEMENT_CHARACTER, 0)));
    piece.transform(changes, 0);
}
