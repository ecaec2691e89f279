//! Token ids to text, one token at a time.
//!
//! Each token becomes bytes, and bytes become whole characters. Ids that the tokenizer lacks, as in a padded vocabulary,
//! give no text, and nor do special tokens. The prompt decides whether the first token keeps its leading space.
//!
//! The library's own stream works on decoded text, where one stray byte can spoil characters already shown.

use tokenizers::{Decoder, DecoderWrapper};

use crate::{Error, Tokenizer};

/// Turns tokens into whole characters, and keeps the bytes of an unfinished one for the next token.
pub(crate) struct Characters<'a> {
    tokenizer: &'a Tokenizer,
    /// The last token that gave text. Decoders treat the first token of a text differently.
    previous: Option<String>,
    /// The start of a character.
    partial: Vec<u8>,
}

impl<'a> Characters<'a> {
    pub fn new(tokenizer: &'a Tokenizer, prompt: &[u32]) -> Self {
        let mut characters = Self { tokenizer, previous: None, partial: Vec::new() };
        // An unfinished character has at most three bytes, so the last three tokens hold all the state there is.
        let tail: Vec<u32> = prompt.iter().copied().rev().filter(|&id| tokenizer.shown(id).is_some()).take(3).collect();
        for id in tail.into_iter().rev() {
            // The prompt's text is not shown, and a decoder that fails here fails again on the reply.
            let _ = characters.push(id);
        }
        characters
    }

    /// The characters that this token completes.
    pub fn push(&mut self, id: u32) -> Result<String, Error> {
        let Some(spelling) = self.tokenizer.shown(id) else { return Ok(String::new()) };
        let bytes = self
            .tokenizer
            .bytes_after(self.previous.as_deref(), id, &spelling)
            .map_err(|error| Error::new(&self.tokenizer.origin, format!("cannot decode token {id}: {error}")))?;
        self.previous = Some(spelling);
        self.partial.extend(bytes);

        let whole = self.partial.len() - unfinished_len(&self.partial);
        let text = String::from_utf8_lossy(&self.partial[..whole]).into_owned();
        self.partial.drain(..whole);
        Ok(text)
    }

    /// Gives up on an unfinished character, which becomes U+FFFD.
    pub fn flush(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.partial)).into_owned()
    }
}

/// How many bytes at the end are the start of a character, which more bytes could complete.
fn unfinished_len(bytes: &[u8]) -> usize {
    let Some(chunk) = bytes.utf8_chunks().last() else { return 0 };
    let invalid = chunk.invalid();
    let cut_short = std::str::from_utf8(invalid).is_err_and(|error| error.error_len().is_none());
    if cut_short { invalid.len() } else { 0 }
}

impl Tokenizer {
    /// What a token stands for in the middle of a text. A special token gives its spelling, and an unknown id nothing.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        let Some(spelling) = self.inner.id_to_token(id) else { return Vec::new() };
        self.bytes_after(Some("a"), id, &spelling).unwrap_or_default()
    }

    pub(crate) fn is_special(&self, id: u32) -> bool {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id).is_some_and(|token| token.special)
    }

    /// The spelling of a token that gives text.
    fn shown(&self, id: u32) -> Option<String> {
        if self.is_special(id) { None } else { self.inner.id_to_token(id) }
    }

    /// The bytes that a token adds to a text whose last token is spelled `previous`.
    fn bytes_after(&self, previous: Option<&str>, id: u32, spelling: &str) -> tokenizers::Result<Vec<u8>> {
        let decoder = self.inner.get_decoder();
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id);
        if let Some(bytes) = decoder.and_then(|decoder| raw_bytes(decoder, spelling, added)) {
            return Ok(bytes);
        }
        let decode = |tokens: &[&str]| match decoder {
            Some(decoder) => decoder.decode(tokens.iter().map(|&token| token.to_owned()).collect()),
            None => Ok(tokens.join(" ")),
        };
        let Some(previous) = previous else { return Ok(decode(&[spelling])?.into_bytes()) };
        let before = decode(&[previous])?;
        let after = decode(&[previous, spelling])?;
        Ok(after.strip_prefix(before.as_str()).unwrap_or(spelling).as_bytes().to_vec())
    }
}

/// The bytes of a token that `decoder` reads as bytes, which need not be whole characters.
fn raw_bytes(decoder: &DecoderWrapper, spelling: &str, added: bool) -> Option<Vec<u8>> {
    match decoder {
        DecoderWrapper::Sequence(stages) => {
            stages.get_decoders().iter().find_map(|stage| raw_bytes(stage, spelling, added))
        }
        // Added tokens are stored as plain text.
        DecoderWrapper::ByteLevel(_) if added => Some(spelling.as_bytes().to_vec()),
        DecoderWrapper::ByteLevel(_) => spelling.chars().map(byte_of).collect(),
        DecoderWrapper::ByteFallback(_) => {
            let digits = spelling.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
            Some(vec![u8::from_str_radix(digits, 16).ok()?])
        }
        _ => None,
    }
}

/// In a byte-level vocabulary a printable byte is its Latin-1 character, and the others count up from U+0100.
fn byte_of(character: char) -> Option<u8> {
    let printable = |byte: &u8| matches!(*byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff);
    match u8::try_from(character) {
        Ok(byte) => Some(byte).filter(printable),
        Err(_) => (0..=u8::MAX).filter(|byte| !printable(byte)).nth(character as usize - 0x100),
    }
}
