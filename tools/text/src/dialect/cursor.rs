//! Reads marked text that may not be complete yet. A step either knows its answer for good, or asks for more text.

use super::pattern::{Filling, NO_STRING, Part, Pattern, Slot, is_mark};

/// Bytes that a slot may hold.
const LONGEST_SLOT: usize = 256;

/// Why a reading cannot go on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Halt {
    /// The text to come decides.
    More,
    /// The text has no single meaning.
    Unclear,
}

pub(crate) type Read<T> = Result<T, Halt>;

/// What comes after the text so far.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum End {
    /// Perhaps more of it.
    Open,
    /// Nothing, since the model has said all that it meant to.
    Stopped,
    /// Nothing, since a limit has cut it short.
    Cut,
}

/// A place in a reply. A copy of it looks ahead.
#[derive(Clone, Copy)]
pub(crate) struct Cursor<'a> {
    pub rest: &'a str,
    pub end: End,
}

pub(crate) fn is_of_a_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_-.".contains(character)
}

/// Whether a character may stand in the name of an argument that is written in a tag.
pub(crate) fn is_of_a_key(character: char) -> bool {
    !is_mark(character) && !"\"'<>\n".contains(character)
}

impl<'a> Cursor<'a> {
    /// At the start of a text that is complete.
    pub fn whole(text: &'a str) -> Self {
        Self { rest: text, end: End::Stopped }
    }

    /// The next character, or nothing at the reply's end.
    pub fn peek(self) -> Read<Option<char>> {
        match self.rest.chars().next() {
            None if self.end == End::Open => Err(Halt::More),
            next => Ok(next),
        }
    }

    /// Takes a character that must be there.
    pub fn take(&mut self) -> Read<char> {
        let character = self.peek()?.ok_or(Halt::Unclear)?;
        self.rest = &self.rest[character.len_utf8()..];
        Ok(character)
    }

    pub fn after_space(self) -> Self {
        Self { rest: self.rest.trim_start(), ..self }
    }

    /// The next character that is no white space.
    pub fn peek_solid(self) -> Read<Option<char>> {
        self.after_space().peek()
    }

    /// Takes white space and `wanted`, if that comes next.
    pub fn eat(&mut self, wanted: char) -> Read<bool> {
        let is_next = self.peek_solid()? == Some(wanted);
        if is_next {
            self.rest = &self.rest.trim_start()[wanted.len_utf8()..];
        }
        Ok(is_next)
    }

    /// The same for any one of some characters.
    pub fn eat_one_of(&mut self, wanted: &str) -> Read<bool> {
        match self.peek_solid()? {
            Some(next) if wanted.contains(next) => self.eat(next),
            _ => Ok(false),
        }
    }

    pub fn expect(&mut self, wanted: char) -> Read<()> {
        if self.eat(wanted)? { Ok(()) } else { Err(Halt::Unclear) }
    }

    /// Takes exactly `text`, if that comes next.
    pub fn eat_text(&mut self, text: &str) -> Read<bool> {
        match self.rest.strip_prefix(text) {
            Some(rest) => self.rest = rest,
            None if self.end == End::Open && text.starts_with(self.rest) => return Err(Halt::More),
            None => return Ok(false),
        }
        Ok(true)
    }

    /// Takes a run of characters, of which only so many are looked at as a slot may hold.
    pub fn take_while(&mut self, belongs: impl Fn(char) -> bool) -> Read<&'a str> {
        let start = *self;
        while start.until(*self).len() < LONGEST_SLOT && self.peek()?.is_some_and(&belongs) {
            self.take()?;
        }
        Ok(start.until(*self))
    }

    /// The text between this place and a later one.
    pub fn until(self, later: Self) -> &'a str {
        &self.rest[..self.rest.len() - later.rest.len()]
    }

    /// Whether what comes next is what follows a word in a line of prose.
    pub fn is_after_a_word(self) -> Read<bool> {
        Ok(self.peek()?.is_some_and(|next| " `.,;:)".contains(next)))
    }

    /// Whether the model has ended its reply here, but for white space.
    pub fn has_stopped(self) -> Read<bool> {
        Ok(self.peek_solid()?.is_none() && self.end == End::Stopped)
    }

    /// Takes white space and a pattern, if that comes next, and gives what its slots hold.
    pub fn eat_pattern(&mut self, pattern: &Pattern) -> Read<Option<Filling<'a>>> {
        let mut ahead = *self;
        let mut filling = Filling::default();
        let mut parts = pattern.solid().peekable();
        while let Some(part) = parts.next() {
            let is_there = match part {
                Part::Literal('"') => {
                    ahead.eat_one_of("\"'")?;
                    true
                }
                Part::Literal(character) => ahead.eat(character)?,
                Part::Slot(slot) => ahead.fill(slot, parts.peek().copied(), &mut filling)?,
            };
            if !is_there {
                return Ok(None);
            }
        }
        *self = ahead;
        Ok(Some(filling))
    }

    /// The same for the first of several that matches. Blank ones do not count.
    pub fn eat_any(&mut self, patterns: &[Pattern]) -> Read<Option<Filling<'a>>> {
        for pattern in patterns.iter().filter(|pattern| !pattern.is_blank()) {
            if let Some(filling) = self.eat_pattern(pattern)? {
                return Ok(Some(filling));
            }
        }
        Ok(None)
    }

    /// Whether one of the patterns comes next.
    pub fn sees(mut self, patterns: &[Pattern]) -> Read<bool> {
        Ok(self.eat_any(patterns)?.is_some())
    }

    /// Reads one slot, which the part `next` follows. Says whether it holds what it must.
    fn fill(&mut self, slot: Slot, next: Option<Part>, filling: &mut Filling<'a>) -> Read<bool> {
        if slot == Slot::Any {
            self.take_while(|character| !"\n{".contains(character) && next != Some(Part::Literal(character)))?;
            return Ok(true);
        }
        *self = self.after_space();
        let text = self.take_while(if slot == Slot::Key { is_of_a_key } else { is_of_a_name })?.trim_end();
        match slot {
            Slot::Name => filling.name = text,
            Slot::Key => filling.key = text,
            Slot::Id => filling.id = text,
            Slot::IsString => filling.kind = if text == "true" { "string" } else { NO_STRING },
            Slot::Type => filling.kind = text,
            Slot::Any => {}
        }
        // A key that starts with a slash is that of a closing tag.
        Ok(!text.is_empty() && !text.starts_with('/'))
    }
}
