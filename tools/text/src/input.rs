//! The input of an encoder: one text or two, within a length, among the special tokens of its frame.

use serde::{Deserialize, Serialize};

use crate::frame::{Holds, Slot};
use crate::{Error, Tokenizer};

/// What errors call it.
const ORIGIN: &str = "the input";
/// More than the tokens at the end of a text's start that the rest of the text can change.
const SLACK: usize = 128;
/// The bytes that are read at first for each token that is wanted. Few texts have so many.
const USUAL_BYTES: usize = 8;
/// The most that are read for each token of the limit. Only text that the tokenizer drops has so many.
const MOST_BYTES: usize = 64;
/// However low the limit, a text is read this far if it has too few tokens before.
const LEAST_REACH: usize = 1 << 20;

/// The tokens that an encoder is given.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Encoded {
    pub tokens: Vec<u32>,
    /// The token type id of each.
    pub segments: Vec<u32>,
}

/// How long an encoder's input may be.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Length {
    /// In tokens, the special ones among them.
    pub most: usize,
    /// Whether a longer input loses its end. Otherwise it is an [error](Error::is_too_long).
    pub cuts: bool,
}

/// The tokens of a text, or of as much of its start as was needed.
struct Start {
    ids: Vec<u32>,
    is_whole: bool,
}

impl Tokenizer {
    /// Encodes a text or a pair of texts with the model's special tokens, as transformers does with
    /// `truncation="longest_first"`. An empty `pair` is still a second text, as it is in a batch there.
    pub fn encode_input(&self, text: &str, pair: Option<&str>, length: Length) -> Result<Encoded, Error> {
        let Length { most, cuts } = length;
        let frame = if pair.is_some() { &self.frames.pair } else { &self.frames.single };
        let special = frame.iter().filter(|slot| matches!(slot.holds, Holds::Token(_))).count();
        let Some(room) = most.checked_sub(special) else {
            return Err(too_long(format!("its special tokens alone are {special}, and the limit is {most}")));
        };
        let reach = most.saturating_mul(MOST_BYTES).max(LEAST_REACH);
        let pair = pair.unwrap_or_default();
        let mut first = self.start_of(text, room, reach)?;
        let mut second = self.start_of(pair, room, reach)?;

        let count = special + first.ids.len() + second.ids.len();
        let is_whole = first.is_whole && second.is_whole;
        if !cuts && (count > most || !is_whole) {
            let size = match (is_whole, count > most) {
                (true, _) => format!("{count} tokens"),
                (false, true) => format!("more than {} tokens", count.saturating_sub(2 * SLACK).max(most)),
                (false, false) => format!("more than {reach} bytes"),
            };
            return Err(too_long(format!("it has {size}, and the limit is {most} tokens")));
        }
        // An odd token goes to the longer text, and two starts that each fill the room do not tell which that is.
        if !is_whole && room % 2 == 1 && first.ids.len().min(second.ids.len()) > room {
            first = self.start_of(text, usize::MAX, reach)?;
            second = self.start_of(pair, usize::MAX, reach)?;
        }
        if first.ids.len() > second.ids.len() {
            share(room, &mut second.ids, &mut first.ids);
        } else {
            share(room, &mut first.ids, &mut second.ids);
        }

        let encoded = framed(frame, &first.ids, &second.ids);
        if encoded.tokens.is_empty() {
            return Err(Error::new(ORIGIN, "it has no tokens"));
        }
        Ok(encoded)
    }

    /// Encodes ever longer starts of a text, until one has well over `wanted` tokens, or `reach` bytes, or is all of it.
    fn start_of(&self, text: &str, wanted: usize, reach: usize) -> Result<Start, Error> {
        if text.is_empty() {
            return Ok(Start { ids: Vec::new(), is_whole: true });
        }
        let enough = wanted.saturating_add(SLACK);
        let mut cut = enough.saturating_mul(USUAL_BYTES);
        loop {
            let start = &text[..text.floor_char_boundary(cut.min(reach))];
            let ids = self.plain_ids(start).map_err(|error| self.unencodable(&error))?;
            let is_whole = start.len() == text.len();
            if is_whole || ids.len() > enough || cut >= reach {
                return Ok(Start { ids, is_whole });
            }
            cut = cut.saturating_mul(2);
        }
    }
}

fn too_long(cause: String) -> Error {
    Error { too_long: true, ..Error::new(ORIGIN, cause) }
}

/// Cuts two texts to `room` tokens in all. The shorter keeps up to half of them.
fn share(room: usize, shorter: &mut Vec<u32>, longer: &mut Vec<u32>) {
    shorter.truncate(room / 2);
    longer.truncate(room - shorter.len());
}

fn framed(frame: &[Slot], first: &[u32], second: &[u32]) -> Encoded {
    let capacity = frame.len() + first.len() + second.len();
    let mut tokens = Vec::with_capacity(capacity);
    let mut segments = Vec::with_capacity(capacity);
    for slot in frame {
        match slot.holds {
            Holds::Token(id) => tokens.push(id),
            Holds::First => tokens.extend_from_slice(first),
            Holds::Second => tokens.extend_from_slice(second),
        }
        segments.resize(tokens.len(), slot.segment);
    }
    Encoded { tokens, segments }
}
