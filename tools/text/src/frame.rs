//! The special tokens and segments around an encoder's text, or its pair of texts.

use tokenizers::{Encoding, Token};

/// One place of a frame.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub holds: Holds,
    pub segment: u32,
}

/// What stands in a slot.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Holds {
    Token(u32),
    First,
    Second,
}

/// How one text is framed, and how two are.
#[derive(Default)]
pub(crate) struct Frames {
    pub single: Vec<Slot>,
    pub pair: Vec<Slot>,
}

// Ids that no vocabulary has, by which each text is found again.
const FIRST: u32 = u32::MAX;
const SECOND: u32 = u32::MAX - 1;

impl Frames {
    /// Learns them from what the tokenizer's post-processor does to texts of one token.
    pub fn of_post_processor(inner: &tokenizers::Tokenizer) -> tokenizers::Result<Self> {
        Ok(Self { single: processed(inner, None)?, pair: processed(inner, Some(stand_in(SECOND, 1)))? })
    }
}

fn stand_in(id: u32, segment: u32) -> Encoding {
    Encoding::from_tokens(vec![Token::new(id, String::new(), (0, 0))], segment)
}

fn processed(inner: &tokenizers::Tokenizer, second: Option<Encoding>) -> tokenizers::Result<Vec<Slot>> {
    // The library panics on a template that names a token or a text which it was not given.
    let process = std::panic::AssertUnwindSafe(|| inner.post_process(stand_in(FIRST, 0), second, true));
    let framed = std::panic::catch_unwind(process).unwrap_or_else(|_| Err("its post-processor is malformed".into()))?;
    let mut slots = Vec::new();
    for (&id, &segment) in framed.get_ids().iter().zip(framed.get_type_ids()) {
        let holds = match id {
            FIRST => Holds::First,
            SECOND => Holds::Second,
            _ => Holds::Token(id),
        };
        slots.push(Slot { holds, segment });
    }
    Ok(slots)
}
