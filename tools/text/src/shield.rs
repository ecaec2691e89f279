//! Keeps what a message says from being read as a marker.
//!
//! Before the template runs, the first character of each marker in a message is hidden as Unicode noncharacters, one
//! for each four bits of its UTF-8. The markers that the tokenizer then finds are the template's own. The characters
//! come back before the rest is cut into tokens, so it gets the ids of ordinary text.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use serde_json::{Map, Value};
use tokenizers::{Model, NormalizedString, OffsetReferential, OffsetType, PreTokenizer};

/// The noncharacters that stand for the values 0 to 15.
pub(crate) const NIBBLES: RangeInclusive<char> = '\u{fdd0}'..='\u{fddf}';

/// The spellings of markers, which it hides wherever a message's text has them.
#[derive(Clone)]
pub(crate) struct Shield {
    sorted: Vec<String>,
    /// The first character of each spelling.
    firsts: HashSet<char>,
}

impl Shield {
    pub fn new(spellings: impl Iterator<Item = String>) -> Self {
        let mut sorted: Vec<String> = spellings.collect();
        sorted.sort_unstable();
        let firsts = sorted.iter().filter_map(|spelling| spelling.chars().next()).collect();
        Self { sorted, firsts }
    }

    pub fn has(&self, spelling: &str) -> bool {
        self.sorted.binary_search_by(|known| known.as_str().cmp(spelling)).is_ok()
    }

    pub fn add(&mut self, spelling: &str) {
        let at = self.sorted.partition_point(|known| known.as_str() < spelling);
        self.sorted.insert(at, spelling.to_owned());
        self.firsts.extend(spelling.chars().next());
    }

    /// Hides the first character of each marker. The text's own nibbles are hidden too, so that they survive.
    pub fn hide(&self, text: &str) -> String {
        let end = text.trim_end().len();
        let mut hidden = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            let starts_marker = self.firsts.contains(&character) && self.may_start(&text[at..end.max(at)]);
            if starts_marker || NIBBLES.contains(&character) {
                push_nibbles(&mut hidden, character);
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
            Value::Object(fields) => self.hide_in_object(fields).into(),
            _ => value.clone(),
        }
    }

    pub fn hide_in_object(&self, fields: &Map<String, Value>) -> Map<String, Value> {
        fields.iter().map(|(key, item)| (self.hide(key), self.hide_in(item))).collect()
    }

    /// Whether `rest` starts with a spelling, or is the start of one that the template's own text might complete.
    fn may_start(&self, rest: &str) -> bool {
        for (at, character) in rest.char_indices() {
            let start = &rest[..at + character.len_utf8()];
            let nearest = self.sorted.partition_point(|spelling| spelling.as_str() < start);
            match self.sorted.get(nearest) {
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
                // Some vocabularies can build a marker by merging, and it is then spelled a character at a time. The
                // token for unknown text only has a marker's name, which is not in the piece.
                if self.has(&token.value) && piece.contains(&token.value) {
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

/// Writes a character as two nibbles for each byte of its UTF-8, the high one first.
fn push_nibbles(hidden: &mut String, character: char) {
    let mut buffer = [0; 4];
    for byte in character.encode_utf8(&mut buffer).bytes() {
        for value in [byte >> 4, byte & 15] {
            let nibble = NIBBLES.clone().nth(usize::from(value)).expect("there is a nibble for any four bits");
            hidden.push(nibble);
        }
    }
}

/// The character whose UTF-8 has these values of four bits, if they make a whole one.
fn character_of(nibbles: &[u8]) -> Option<char> {
    let (pairs, []) = nibbles.as_chunks::<2>() else { return None };
    let bytes: Vec<u8> = pairs.iter().map(|[high, low]| high << 4 | low).collect();
    let text = std::str::from_utf8(&bytes).ok()?;
    text.chars().next()
}

/// Puts the hidden characters back. Nibbles that make no character become U+FFFD.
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
        let whole = match character_of(&nibbles) {
            Some(whole) => whole,
            // A template that cuts a string may leave nibbles that never make a character.
            None if nibbles.len() == 8 => char::REPLACEMENT_CHARACTER,
            None => continue,
        };
        changes.push((whole, 1 - nibbles.len() as isize));
        nibbles.clear();
    }
    changes.extend(nibbles.drain(..).map(|_| (char::REPLACEMENT_CHARACTER, 0)));
    piece.transform(changes, 0);
}
