//! The spellings of `dialects.json`, as patterns over a reply's text.
//!
//! A marker that the vocabulary has as a token counts only as that token, and never as text that spells it. So a reply
//! is read as *marked text*, in which each such token is one Unicode noncharacter, and patterns are written likewise.

use std::ops::RangeInclusive;

/// The characters that stand for tokens. No row spells more than these, and any further token would count as text.
const MARKS: RangeInclusive<char> = '\u{fde0}'..='\u{fdef}';

/// The type of a value that is only said to be no string.
pub(crate) const NO_STRING: &str = "other";

pub(crate) fn is_mark(character: char) -> bool {
    MARKS.contains(&character)
}

/// The tokens that one dialect spells.
#[derive(Clone, Default)]
pub(crate) struct Marks(Vec<Mark>);

/// A token, and the character that stands for it.
#[derive(Clone)]
pub(crate) struct Mark {
    pub character: char,
    pub id: u32,
    pub spelling: String,
}

/// What a pattern leaves open.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Slot {
    /// The function's name.
    Name,
    /// An argument's name.
    Key,
    /// The call's number or id.
    Id,
    /// `true` or `false`, for whether the value is a string.
    IsString,
    /// The value's type, as JSON names it.
    Type,
    /// Anything but a line break or the start of an object, up to what the pattern has next. It is written as nothing.
    Any,
}

const SLOTS: [(&str, Slot); 6] = [
    ("{name}", Slot::Name),
    ("{key}", Slot::Key),
    ("{id}", Slot::Id),
    ("{is_string}", Slot::IsString),
    ("{type}", Slot::Type),
    ("{any}", Slot::Any),
];

/// One element of a pattern.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Part {
    /// A character of marked text.
    Literal(char),
    Slot(Slot),
}

/// Marked text with slots. It is written exactly. It is read with any white space, and with `"`, `'` or nothing for a quote.
#[derive(Clone, Debug, Default)]
pub(crate) struct Pattern(pub Vec<Part>);

/// What goes in a pattern's slots.
#[derive(Clone, Copy, Default)]
pub(crate) struct Filling<'a> {
    pub name: &'a str,
    pub key: &'a str,
    pub id: &'a str,
    /// A type, as a schema names it. It is empty if the text does not say, and [`NO_STRING`] if it says only that.
    pub kind: &'a str,
}

impl Marks {
    /// The added tokens that stand in any of `spellings`. Where two overlap, the longer counts.
    pub fn of<'a>(spellings: impl Iterator<Item = &'a str>, tokenizer: &tokenizers::Tokenizer) -> Self {
        let mut unclaimed = Vec::from_iter(spellings).join("\0");
        let added = tokenizer.get_added_vocabulary().get_vocab().iter();
        // Some vocabularies add runs of white space, or single characters, which are no markers.
        let is_marker = |text: &str| text.len() > 2 && !text.trim().is_empty();
        let mut found = Vec::from_iter(added.filter(|(text, _)| is_marker(text) && unclaimed.contains(*text)));
        found.sort_by_key(|(text, id)| (std::cmp::Reverse(text.len()), **id));
        found.retain(|(text, _)| {
            let is_present = unclaimed.contains(*text);
            unclaimed = unclaimed.replace(*text, "\0");
            is_present
        });
        let marks = found.into_iter().zip(MARKS);
        Self(marks.map(|((spelling, &id), character)| Mark { character, id, spelling: spelling.clone() }).collect())
    }

    #[cfg(feature = "grammar")]
    pub fn all(&self) -> &[Mark] {
        &self.0
    }

    pub fn of_token(&self, id: u32) -> Option<char> {
        self.0.iter().find(|mark| mark.id == id).map(|mark| mark.character)
    }

    pub fn find(&self, character: char) -> Option<&Mark> {
        self.0.iter().find(|mark| mark.character == character)
    }

    /// The marked text of a text in which every spelling of a marker is that marker.
    pub fn mark(&self, text: &str) -> String {
        let replace = |text: String, mark: &Mark| text.replace(&mark.spelling, &mark.character.to_string());
        self.0.iter().fold(text.to_owned(), replace)
    }

    /// Marked text, with each marker spelled out.
    pub fn spell(&self, marked: &str) -> String {
        let mut text = String::with_capacity(marked.len());
        for character in marked.chars() {
            match is_mark(character).then(|| self.find(character)).flatten() {
                Some(mark) => text.push_str(&mark.spelling),
                None => text.push(character),
            }
        }
        text
    }

    pub fn pattern(&self, spelling: &str) -> Pattern {
        let marked = self.mark(spelling);
        let mut rest = marked.as_str();
        let mut parts = Vec::new();
        while let Some(character) = rest.chars().next() {
            let slot = SLOTS.iter().find(|(name, _)| rest.starts_with(name));
            parts.push(slot.map_or(Part::Literal(character), |&(_, slot)| Part::Slot(slot)));
            rest = &rest[slot.map_or(character.len_utf8(), |(name, _)| name.len())..];
        }
        Pattern(parts)
    }
}

impl Pattern {
    /// Its parts, without the white space.
    pub fn solid(&self) -> impl Iterator<Item = Part> + Clone {
        self.0.iter().copied().filter(|part| !matches!(part, Part::Literal(character) if character.is_whitespace()))
    }

    pub fn is_blank(&self) -> bool {
        self.solid().next().is_none()
    }

    pub fn may_start_with(&self, character: char) -> bool {
        self.solid().next() == Some(Part::Literal(character))
    }

    pub fn has_mark(&self) -> bool {
        self.solid().any(|part| matches!(part, Part::Literal(character) if is_mark(character)))
    }

    /// As marked text.
    pub fn write(&self, filling: Filling) -> String {
        let mut text = String::new();
        for part in &self.0 {
            match part {
                Part::Literal(character) => text.push(*character),
                Part::Slot(Slot::Name) => text.push_str(filling.name),
                Part::Slot(Slot::Key) => text.push_str(filling.key),
                Part::Slot(Slot::Id) => text.push_str(filling.id),
                Part::Slot(Slot::IsString) => text.push_str(if filling.kind == "string" { "true" } else { "false" }),
                Part::Slot(Slot::Type) if filling.kind == "integer" => text.push_str("number"),
                Part::Slot(Slot::Type) => text.push_str(filling.kind),
                Part::Slot(Slot::Any) => {}
            }
        }
        text
    }
}
