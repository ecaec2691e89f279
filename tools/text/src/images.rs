//! Puts the tokens of each image where a chat template wrote its marker.

use std::collections::BTreeSet;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::shield::Shield;
use crate::{Error, Prompt, Tokenizer};

/// Far more than any context holds. It bounds the memory of a prompt that has no limit.
const MOST_ROWS: usize = 1 << 26;

/// What stands for one image in a prompt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImageSpelling {
    /// What the template writes for an image.
    pub marker: String,
    /// What takes the marker's place.
    pub parts: Vec<ImagePart>,
}

/// One stretch of an image's spelling.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ImagePart {
    /// It may spell special tokens, and is tokenized together with the text around it.
    Text(String),
    /// Positions that take rows of the image's embedding. The vocabulary need not have their `token`.
    Rows { count: usize, token: u32 },
}

/// An image, and the bytes of its marker in a rendered chat.
struct Placed<'a> {
    marker: Range<usize>,
    parts: &'a [ImagePart],
}

/// A rendered chat whose markers have been found.
pub(crate) struct Illustrated<'a> {
    text: &'a str,
    images: Vec<Placed<'a>>,
}

impl<'a> Illustrated<'a> {
    /// The error says how the markers fail to match the images.
    pub fn new(text: &'a str, spellings: &'a [ImageSpelling]) -> Result<Self, String> {
        let markers = BTreeSet::from_iter(spellings.iter().map(|spelling| spelling.marker.as_str()));
        for marker in markers {
            let written = text.matches(marker).count();
            let given = spellings.iter().filter(|spelling| spelling.marker == marker).count();
            if written != given {
                return Err(format!(
                    "the chat has {given} image(s), but its template writes the marker `{marker}` {written} time(s)"
                ));
            }
        }
        let mut images = Vec::new();
        let mut end = 0;
        for ImageSpelling { marker, parts } in spellings {
            let misplaced = || format!("the chat's template writes the marker `{marker}` out of turn");
            let start = end + text[end..].find(marker).ok_or_else(misplaced)?;
            end = start + marker.len();
            images.push(Placed { marker: start..end, parts });
        }
        Ok(Self { text, images })
    }

    /// The text from a byte on with each image spelled out, in which no two texts are neighbours. A text comes last.
    pub fn parts_from(&self, mut from: usize) -> Vec<ImagePart> {
        let mut parts = Vec::new();
        let mut text = String::new();
        for image in &self.images {
            if image.marker.end <= from {
                continue;
            }
            text.push_str(&self.text[from.min(image.marker.start)..image.marker.start]);
            for part in image.parts {
                match part {
                    ImagePart::Text(more) => text.push_str(more),
                    ImagePart::Rows { .. } => parts.extend([ImagePart::Text(std::mem::take(&mut text)), part.clone()]),
                }
            }
            from = image.marker.end;
        }
        parts.push(ImagePart::Text(text + &self.text[from..]));
        parts
    }
}

impl Tokenizer {
    /// The tokens of [`Illustrated::parts_from`] after `opening`, all of them settled.
    pub(crate) fn encode_parts(
        &self,
        opening: &[u32],
        parts: &[ImagePart],
        limit: usize,
        shield: &Shield,
    ) -> Result<Prompt, Error> {
        let encode = |text: &str| shield.encode(&self.inner, text);
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let mut tokens = Vec::new();
        let mut image_rows = Vec::new();
        let mut row_token = None;
        for part in parts {
            match *part {
                ImagePart::Text(ref text) => {
                    let Some(id) = row_token else {
                        tokens = self.encode_after(opening, text, limit, encode)?;
                        continue;
                    };
                    // Some tokenizers put a space before the start of a text, and none after a marker.
                    let before = added.get(&id).map_or("", |token| &token.content);
                    let ids = self.encode_after(&[], &format!("{before}{text}"), limit, encode)?;
                    tokens.extend(&ids[ids.len().min(usize::from(!before.is_empty()))..]);
                }
                ImagePart::Rows { count, token } => {
                    let most = limit.min(MOST_ROWS);
                    let end = tokens.len().saturating_add(count);
                    if end > most {
                        return Err(Error::past_the_context(most));
                    }
                    image_rows.push(tokens.len()..end);
                    tokens.resize(end, token);
                    row_token = Some(token);
                }
            }
        }
        Ok(Prompt { image_rows, ..Prompt::raw(tokens) })
    }
}
