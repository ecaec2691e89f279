//! Finds where a string ends, though its quotes and escapes may be wrong. A slip is mended only if one reading is left.

use super::literal::{Style, Within};
use crate::dialect::cursor::{Cursor, Halt, Read};
use crate::dialect::pattern::is_mark;

/// A string, as far as it could be read.
pub(super) struct Quoted {
    pub text: String,
    pub outcome: Read<()>,
}

/// What a string has held so far.
#[derive(Default)]
struct Seen {
    text: String,
    /// Quotes that were not escaped, and did not end it.
    strays: usize,
    has_escape: bool,
    /// A backslash that escapes nothing, as in a pattern or a Windows path.
    has_lone_backslash: bool,
}

/// A string that ends at its first closing quote, such as a key.
pub(super) fn plain(cursor: &mut Cursor, style: Style) -> Read<String> {
    let quote = cursor.take()?;
    let mut seen = Seen::default();
    loop {
        match cursor.take()? {
            character if character == quote => return Ok(seen.text),
            '\\' if !is_mark(quote) => seen.escape(cursor, style)?,
            '\n' => return Err(Halt::Unclear),
            character => seen.text.push(character),
        }
    }
}

/// A string that stands as a value. The cursor is at its opening quote.
pub(super) fn value(cursor: &mut Cursor, style: Style, within: Within) -> Quoted {
    let mut seen = Seen::default();
    let outcome = seen.read(cursor, style, within);
    Quoted { text: seen.text, outcome }
}

/// A string with no opening quote, in an object. It ends at a closing quote or, if it is short and plain, with none.
pub(super) fn unopened<'a>(cursor: &mut Cursor<'a>, style: Style, within: Within) -> Read<&'a str> {
    let start = *cursor;
    loop {
        let text = start.until(*cursor);
        let mut after = *cursor;
        let character = after.take()?;
        if character == '"' || Some(character) == style.quote {
            let is_escaped = character == '"' && text.contains('\\');
            if is_escaped || !style.ends_value(after, within, true)? {
                return Err(Halt::Unclear);
            }
            *cursor = after;
            return Ok(text);
        }
        if ",})".contains(character) && style.ends_value(*cursor, within, true)? {
            let text = text.trim_end();
            let is_plain = |character: char| !is_mark(character) && !",'\\\n{[()]}".contains(character);
            return if text.chars().all(is_plain) { Ok(text) } else { Err(Halt::Unclear) };
        }
        *cursor = after;
    }
}

impl Seen {
    fn read(&mut self, cursor: &mut Cursor, style: Style, within: Within) -> Read<()> {
        let quote = cursor.take()?;
        let twice = String::from_iter([quote, quote]);
        let is_triple = !is_mark(quote) && cursor.eat_text(&twice)?;
        loop {
            match cursor.take()? {
                '\\' if !is_mark(quote) => self.escape(cursor, style)?,
                character if character != quote => self.text.push(character),
                _ if is_mark(quote) => return Ok(()),
                _ if is_triple && cursor.eat_text(&twice)? => return Ok(()),
                _ if is_triple => self.text.push(quote),
                _ if style.ends_value(*cursor, within, self.strays > 0)? => {
                    return if self.strays.is_multiple_of(2) { Ok(()) } else { Err(Halt::Unclear) };
                }
                _ => self.stray(quote, *cursor, within)?,
            }
        }
    }

    /// Takes a quote that does not end the string as text, if it looks like an apostrophe or like one of a pair. Any other
    /// may be the end of a string whose comma is lost, or the start of the next after one that was never closed.
    fn stray(&mut self, quote: char, after: Cursor, within: Within) -> Read<()> {
        let next = after.peek()?.ok_or(Halt::Unclear)?;
        let is_apostrophe = quote == '\'' && next.is_alphanumeric() && self.text.ends_with(char::is_alphanumeric);
        if !is_apostrophe {
            let opens = self.strays.is_multiple_of(2);
            let cannot_open = next.is_whitespace() || next == quote || ",:;+)]}".contains(next);
            let may_end_a_key = after.peek_solid()? == Some(':');
            if !matches!(within, Within::Object { .. }) || may_end_a_key || (opens && cannot_open) {
                return Err(Halt::Unclear);
            }
            self.strays += 1;
        }
        self.text.push(quote);
        Ok(())
    }

    /// What follows a backslash.
    fn escape(&mut self, cursor: &mut Cursor, style: Style) -> Read<()> {
        let letter = cursor.take()?;
        let character = match letter {
            '"' | '\'' | '\\' => Some(letter),
            '/' if !style.is_python => Some(letter),
            'n' => Some('\n'),
            't' => Some('\t'),
            'r' => Some('\r'),
            'b' => Some('\u{8}'),
            'f' => Some('\u{c}'),
            'u' => Some(code_point(cursor)?),
            'x' if style.is_python => char::from_u32(hexadecimal(cursor, 2)?),
            'U' if style.is_python => char::from_u32(hexadecimal(cursor, 8)?),
            'a' | 'v' | '0'..='7' | '\n' if style.is_python => return Err(Halt::Unclear),
            _ => None,
        };
        match character {
            Some(character) if is_mark(character) => self.text.push(char::REPLACEMENT_CHARACTER),
            Some(character) => self.text.push(character),
            None => self.text.extend(['\\', letter]),
        }
        self.has_escape |= character.is_some() && !"\"'".contains(letter);
        self.has_lone_backslash |= character.is_none();
        // In `C:\new\dir` the second backslash shows that the first may be no escape. Python has a rule for this.
        if self.has_escape && self.has_lone_backslash && !style.is_python { Err(Halt::Unclear) } else { Ok(()) }
    }
}

/// The character after `\u`, which may be written as two halves.
fn code_point(cursor: &mut Cursor) -> Read<char> {
    let mut units = vec![hexadecimal(cursor, 4)? as u16];
    if (0xd800..0xdc00).contains(&units[0]) && cursor.eat_text("\\u")? {
        units.push(hexadecimal(cursor, 4)? as u16);
    }
    char::decode_utf16(units).next().and_then(Result::ok).ok_or(Halt::Unclear)
}

fn hexadecimal(cursor: &mut Cursor, digits: usize) -> Read<u32> {
    let mut number = 0;
    for _ in 0..digits {
        number = number << 4 | cursor.take()?.to_digit(16).ok_or(Halt::Unclear)?;
    }
    Ok(number)
}
