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
    has_escaped_quote: bool,
    /// An escape that may as well be a backslash and a word, as in `C:\new` or `\theta`.
    has_doubtful_escape: bool,
    /// A backslash that escapes nothing, as in `\d+`.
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
    let start = *cursor;
    let mut seen = Seen::default();
    let mut outcome = seen.read(cursor, style, within);
    if style.quote.is_some_and(|quote| start.rest.starts_with(quote)) {
        let is_closed = outcome.and_then(|()| style.ends_value(*cursor, within, false));
        outcome = match is_closed {
            Ok(true) => Ok(()),
            Err(Halt::More) => Err(Halt::More),
            Ok(false) | Err(Halt::Unclear) => {
                *cursor = start;
                cursor.take().and_then(|_| unclosed(cursor, style, within)).map(|text| seen.text = text.to_owned())
            }
        };
    }
    Quoted { text: seen.text, outcome }
}

/// A string whose closing quote token is lost, in an object. It ends at the first declared key, or at the last brace before
/// a marker, and is taken only if nothing else in it could be structure.
fn unclosed<'a>(cursor: &mut Cursor<'a>, style: Style, within: Within) -> Read<&'a str> {
    let Within::Object { declared, .. } = within else { return Err(Halt::Unclear) };
    let start = *cursor;
    loop {
        let mut after = *cursor;
        let is_end = match after.take()? {
            ',' => style.key(&mut after)?.is_some_and(|key| declared.names(&key)) && after.peek()? == style.quote,
            '}' => after.peek()?.is_some_and(|next| is_mark(next) && Some(next) != style.quote),
            character if is_mark(character) => return Err(Halt::Unclear),
            _ => false,
        };
        if is_end {
            let text = start.until(*cursor);
            let is_balanced = |open: char, close: char| text.matches(open).count() == text.matches(close).count();
            let has_a_key = text.match_indices(',').any(|(at, _)| {
                style
                    .key(&mut Cursor::whole(&text[at + 1..]))
                    .is_ok_and(|key| key.is_some_and(|key| declared.names(&key)))
            });
            let is_clear = is_balanced('{', '}') && is_balanced('[', ']') && !has_a_key && !text.ends_with(['"', '\'']);
            return if is_clear { Ok(text) } else { Err(Halt::Unclear) };
        }
        cursor.take()?;
    }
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
            return if is_plain_word(text) && !style.is_python { Ok(text) } else { Err(Halt::Unclear) };
        }
        *cursor = after;
    }
}

/// Whether a text with no quotes can be nothing but a string: no constant of some language, no sum and no comment.
fn is_plain_word(text: &str) -> bool {
    let is_constant = ["none", "nil", "null", "undefined", "nan"].contains(&text.to_lowercase().as_str());
    let is_plain = text.chars().all(|character| character.is_alphanumeric() || " ._-/".contains(character));
    is_plain && !is_constant && text.contains(char::is_alphabetic) && !text.contains(" /") && !text.contains(" - ")
}

impl Seen {
    fn read(&mut self, cursor: &mut Cursor, style: Style, within: Within) -> Read<()> {
        let quote = cursor.take()?;
        let twice = String::from_iter([quote, quote]);
        let is_triple = !is_mark(quote) && cursor.eat_text(&twice)?;
        loop {
            match cursor.take()? {
                '\\' if !is_mark(quote) => self.escape(cursor, style)?,
                character if character != quote && Some(character) == style.quote => return Err(Halt::Unclear),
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
            'a' | 'v' | 'N' | '0'..='7' | '\n' if style.is_python => return Err(Halt::Unclear),
            _ => None,
        };
        match character {
            Some(character) if is_mark(character) => self.text.push(char::REPLACEMENT_CHARACTER),
            Some(character) => self.text.push(character),
            None => self.text.extend(['\\', letter]),
        }
        match (character, letter) {
            (None, _) => self.has_lone_backslash = true,
            (_, '"' | '\'') => self.has_escaped_quote = true,
            (_, 'n') => {
                self.has_doubtful_escape |= !self.has_escaped_quote && cursor.peek()?.is_some_and(char::is_lowercase)
            }
            _ => self.has_doubtful_escape = true,
        }
        // A lone backslash shows that the model may not be escaping at all. Python has a rule for this.
        if self.has_lone_backslash && self.has_doubtful_escape && !style.is_python {
            Err(Halt::Unclear)
        } else {
            Ok(())
        }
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
