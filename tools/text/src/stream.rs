//! Token ids to text, one token at a time.
//!
//! Each token becomes bytes, bytes become whole characters, and characters wait while they may start a stop string.
//! The library's own stream works on decoded text, where one stray byte can spoil characters already shown.

use tokenizers::{Decoder, DecoderWrapper};

use crate::{Error, Tokenizer};

/// The text of one reply. Made by [`Tokenizer::stream`].
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The last token that gave text. Decoders treat the first token of a text differently.
    previous: Option<String>,
    /// The start of a character.
    partial: Vec<u8>,
    /// Text that may be the start of a stop string.
    held: String,
    stops: Vec<String>,
    stopped: bool,
}

impl<'a> TextStream<'a> {
    pub(crate) fn new(tokenizer: &'a Tokenizer, prompt: &[u32], stops: &[String]) -> Self {
        let stops = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        let mut stream =
            Self { tokenizer, previous: None, partial: Vec::new(), held: String::new(), stops, stopped: false };
        // An unfinished character has at most three bytes, so the last three tokens hold all the state there is.
        let tail: Vec<u32> = prompt.iter().copied().rev().filter(|&id| stream.spelling(id).is_some()).take(3).collect();
        for id in tail.into_iter().rev() {
            // The prompt's text is not shown, and a decoder that fails here fails again in `push`.
            let _ = stream.characters(id);
        }
        stream
    }

    /// Returns the text that is now safe to show: whole characters, and nothing that may still become a stop string.
    /// Ids that the tokenizer lacks, as in a padded vocabulary, give no text.
    pub fn push(&mut self, token: u32) -> Result<String, Error> {
        if self.stopped {
            return Ok(String::new());
        }
        let text = self.characters(token)?;
        Ok(self.release(&text))
    }

    /// Whether a stop string has been met. The stop string and what follows it are never returned.
    pub fn stopped(&self) -> bool {
        self.stopped
    }

    /// Returns what was still held back. An unfinished character becomes U+FFFD.
    pub fn finish(mut self) -> String {
        if self.stopped {
            return String::new();
        }
        let rest = String::from_utf8_lossy(&self.partial).into_owned();
        let mut text = self.release(&rest);
        text.push_str(&self.held);
        text
    }

    /// `None` for a token that gives no text.
    fn spelling(&self, id: u32) -> Option<String> {
        let inner = &self.tokenizer.inner;
        let special = inner.get_added_vocabulary().get_added_tokens_decoder().get(&id).is_some_and(|t| t.special);
        if special { None } else { inner.id_to_token(id) }
    }

    /// The characters that this token completes.
    fn characters(&mut self, id: u32) -> Result<String, Error> {
        let Some(spelling) = self.spelling(id) else { return Ok(String::new()) };
        let bytes = self
            .bytes(id, &spelling)
            .map_err(|error| Error::new(&self.tokenizer.origin, format!("cannot decode token {id}: {error}")))?;
        self.previous = Some(spelling);
        self.partial.extend(bytes);

        let last = self.partial.utf8_chunks().last().map(|chunk| chunk.invalid()).unwrap_or_default();
        let unfinished = std::str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        let whole = self.partial.len() - if unfinished { last.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.partial[..whole]).into_owned();
        self.partial.drain(..whole);
        Ok(text)
    }

    fn bytes(&self, id: u32, spelling: &str) -> tokenizers::Result<Vec<u8>> {
        let inner = &self.tokenizer.inner;
        let decoder = inner.get_decoder();
        let added = inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id);
        if let Some(bytes) = decoder.and_then(|decoder| raw_bytes(decoder, spelling, added)) {
            return Ok(bytes);
        }
        let decode = |tokens: Vec<String>| match decoder {
            Some(decoder) => decoder.decode(tokens),
            None => Ok(tokens.join(" ")),
        };
        let Some(previous) = &self.previous else { return Ok(decode(vec![spelling.to_owned()])?.into_bytes()) };
        let before = decode(vec![previous.clone()])?;
        let after = decode(vec![previous.clone(), spelling.to_owned()])?;
        Ok(after.strip_prefix(before.as_str()).unwrap_or(spelling).as_bytes().to_vec())
    }

    /// Adds `text` to what is held, and takes out all that no stop string can claim.
    fn release(&mut self, text: &str) -> String {
        self.held.push_str(text);
        if let Some(at) = self.stops.iter().filter_map(|stop| self.held.find(stop.as_str())).min() {
            self.stopped = true;
            self.held.truncate(at);
            return std::mem::take(&mut self.held);
        }
        let may_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let safe = self.held.char_indices().map(|(at, _)| at).find(may_stop).unwrap_or(self.held.len());
        self.held.drain(..safe).collect()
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
