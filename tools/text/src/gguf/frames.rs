//! The special tokens around an encoder's input, which a GGUF file gives as three switches and not as a template.

use super::Listing;
use crate::Error;
use crate::frame::{Frames, Holds, Slot};
use crate::kinds::{Algorithm, BosRule, KINDS, Pairing};

/// The tokens that the file asks for before a text, after it, and between two.
struct Marks {
    opening: Option<u32>,
    closing: Option<u32>,
    separator: Option<u32>,
}

pub(super) fn read(listing: &Listing<'_>) -> Result<Frames, Error> {
    let marks = if listing.kind.algorithm == Algorithm::WordPiece { always(listing)? } else { on_request(listing)? };
    let architecture: &str = listing.keys.get("general.architecture")?.unwrap_or_default();
    let pairing = KINDS.pairings.get(architecture).copied().unwrap_or(listing.kind.pairing);
    let opening = marks.opening.map(Holds::Token);
    let closing = marks.closing.map(Holds::Token);
    let separator = marks.separator.map(Holds::Token);
    let first = Some(Holds::First);
    let second = Some(Holds::Second);

    let single = slots(0, &[opening, first, closing]);
    let rest = match pairing {
        Pairing::Segmented => slots(1, &[second, closing]),
        Pairing::Joined => slots(0, &[second, closing]),
        _ if separator.is_some() => slots(0, &[separator, second, closing]),
        Pairing::Repeated => slots(1, &[opening, second, closing]),
        Pairing::RunOn if closing.is_some() => {
            return Ok(Frames { single, pair: slots(0, &[opening, first, second, closing]) });
        }
        Pairing::RunOn => slots(1, &[second]),
    };
    Ok(Frames { pair: [single.as_slice(), &rest].concat(), single })
}

fn slots(segment: u32, contents: &[Option<Holds>]) -> Vec<Slot> {
    contents.iter().flatten().map(|&holds| Slot { holds, segment }).collect()
}

/// WordPiece has its two tokens whatever the switches say, since older files set those wrongly or not at all.
fn always(listing: &Listing<'_>) -> Result<Marks, Error> {
    let closing = listing.require_id(&["seperator", "eos"], "[SEP]")?;
    Ok(Marks { opening: listing.bos()?, closing: Some(closing), separator: None })
}

fn on_request(listing: &Listing<'_>) -> Result<Marks, Error> {
    let Listing { keys, kind, .. } = listing;
    let opens = keys.get("tokenizer.ggml.add_bos_token")?.unwrap_or(kind.bos != BosRule::OnRequest);
    let closes = keys.get("tokenizer.ggml.add_eos_token")?.unwrap_or(kind.eos_by_default);
    let opening = if opens { listing.bos()? } else { None };
    let closing = if closes { listing.id("eos")? } else { None };
    // Older files have no switch for it, and only name the token.
    let switch: Option<bool> = keys.get("tokenizer.ggml.add_sep_token")?;
    let separator = match switch {
        Some(true) => listing.id("seperator")?.or(closing),
        None if opens && closes => listing.id("seperator")?,
        _ => None,
    };
    Ok(Marks { opening, closing, separator })
}
