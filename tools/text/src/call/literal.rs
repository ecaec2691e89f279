//! Reads values that are written as JSON, as Python or with quote tokens, and writes them as JSON of their declared types.
//! A number is copied, and so keeps its digits.

use serde_json::Value;
use serde_json::value::RawValue;

use super::declared::Declared;
use super::json::Json;
use super::strings::{self, Quoted};
use crate::dialect::cursor::{Cursor, End, Halt, Read, is_of_a_name};
use crate::dialect::pattern::{Marks, is_mark};

/// Objects and arrays inside each other.
pub(super) const NESTING: usize = 64;

/// How values are written.
#[derive(Clone, Copy)]
pub(super) struct Style<'a> {
    pub marks: &'a Marks,
    /// The token on both sides of a string, if there is one.
    pub quote: Option<char>,
    /// Whether escapes are Python's.
    pub is_python: bool,
}

/// What a value stands in, which says what may follow it.
#[derive(Clone, Copy)]
pub(super) enum Within<'a> {
    Nothing,
    Array { close: char },
    Object { close: char, declared: &'a Declared<'a> },
}

/// Whether a value says anything. An empty one that cannot have its declared type does not, and is left out if it may be.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Presence {
    Written,
    Empty,
}

/// Reads values from a cursor into JSON.
pub(super) struct Literals<'a, 'b> {
    pub cursor: &'b mut Cursor<'a>,
    pub json: &'b mut Json,
    pub style: Style<'b>,
    pub depth: usize,
}

impl Style<'_> {
    pub fn is_quote(self, character: char) -> bool {
        character == '"' || character == '\'' || Some(character) == self.quote
    }

    /// Takes a key and the sign after it, if they come next.
    pub fn key(self, cursor: &mut Cursor) -> Read<Option<String>> {
        let mut ahead = cursor.after_space();
        let key = match ahead.peek()? {
            Some(quote) if self.is_quote(quote) => match strings::plain(&mut ahead, self) {
                Err(Halt::Unclear) => return Ok(None),
                key => key?,
            },
            _ => {
                // Between quote tokens, no key needs quotes.
                let is_free =
                    |character| self.quote.is_some() && !is_mark(character) && !"{}[],:\"".contains(character);
                let word = ahead.take_while(|character| is_of_a_name(character) || is_free(character))?.trim_end();
                if word.is_empty() {
                    return Ok(None);
                }
                word.to_owned()
            }
        };
        if !(ahead.eat(':')? || (self.is_python && ahead.eat('=')?)) {
            return Ok(None);
        }
        *cursor = ahead;
        Ok(Some(key))
    }

    /// Whether a value may end here. After a value that had to be mended, the next key must be a declared one. A declared
    /// key with no comma before it leaves the call unclear.
    pub fn ends_value(self, mut ahead: Cursor, within: Within, is_mended: bool) -> Read<bool> {
        match within {
            Within::Nothing => Ok(ahead.peek_solid()?.is_none()),
            Within::Array { close } => Ok(ahead.eat(',')? || ahead.eat(close)?),
            Within::Object { close, declared } => {
                let has_comma = ahead.eat(',')?;
                if ahead.eat(close)? {
                    return Ok(true);
                }
                match self.key(&mut ahead)? {
                    Some(key) if !has_comma && declared.names(&key) => Err(Halt::Unclear),
                    Some(key) if has_comma && is_mended && !declared.names(&key) => Err(Halt::Unclear),
                    key => Ok(has_comma && key.is_some()),
                }
            }
        }
    }
}

impl Literals<'_, '_> {
    /// The members of an object whose opening has been taken, and `close`. The JSON is left open.
    pub fn members(&mut self, close: char, declared: &Declared) -> Read<()> {
        self.json.text.push('{');
        let mut keys = std::collections::HashSet::new();
        while !self.cursor.eat(close)? {
            let key = self.style.key(self.cursor)?.ok_or(Halt::Unclear)?;
            let before = self.json.push_key(&key, self.style.marks);
            if self.value(&declared.property(&key), Within::Object { close, declared })? == Presence::Empty {
                leave_out(self.json, before, declared.requires(&key))?;
            }
            if !keys.insert(key) {
                return Err(Halt::Unclear);
            }
            if !self.cursor.eat(',')? {
                return self.cursor.expect(close);
            }
        }
        Ok(())
    }

    fn items(&mut self, close: char, declared: &Declared) -> Read<()> {
        self.json.text.push('[');
        while !self.cursor.eat(close)? {
            self.json.separate();
            self.value(declared, Within::Array { close })?;
            self.json.expect_value()?;
            if !self.cursor.eat(',')? {
                return self.cursor.expect(close);
            }
        }
        Ok(())
    }

    pub fn value(&mut self, declared: &Declared, within: Within) -> Read<Presence> {
        *self.cursor = self.cursor.after_space();
        match self.cursor.peek()? {
            Some('{') => self.container('}', "object", declared),
            Some('[') => self.container(']', "array", declared),
            Some('(') if !declared.is_text() && declared.takes("array") => self.container(')', "array", declared),
            Some(quote) if self.style.is_quote(quote) => self.string(declared, within),
            _ => self.word(declared, within),
        }
    }

    /// An object or an array. Where a string is declared, it is that string.
    fn container(&mut self, close: char, kind: &str, declared: &Declared) -> Read<Presence> {
        if self.depth >= NESTING {
            return Err(Halt::Unclear);
        }
        let is_text = !declared.takes(kind) && declared.takes("string");
        let start = *self.cursor;
        self.cursor.take()?;
        let mut unused = Json::default();
        let json = if is_text { &mut unused } else { &mut *self.json };
        let mut inner = Literals { cursor: self.cursor, json, style: self.style, depth: self.depth + 1 };
        if kind == "object" {
            inner.members(close, declared)?;
            inner.json.text.push('}');
        } else {
            inner.items(close, &declared.items())?;
            inner.json.text.push(']');
        }
        if !is_text {
            self.json.settle();
            return Ok(Presence::Written);
        }
        let written = start.until(*self.cursor);
        // Quote tokens are no part of any text that the model meant.
        if self.style.quote.is_some_and(|quote| written.contains(quote)) {
            return Err(Halt::Unclear);
        }
        self.json.push_string(written, self.style.marks);
        Ok(Presence::Written)
    }

    fn string(&mut self, declared: &Declared, within: Within) -> Read<Presence> {
        let Quoted { text, outcome } = strings::value(self.cursor, self.style, within);
        if !declared.takes("string") {
            outcome?;
            return Ok(self.converted(&text, declared));
        }
        match outcome {
            Ok(()) => self.json.push_string(&text, self.style.marks),
            Err(_) => self.json.push_unfinished_string(&text, self.style.marks),
        }
        outcome.map(|()| Presence::Written)
    }

    /// Writes a string as the value of a declared type that it spells. Any other is the model's own mistake, and stays.
    fn converted(&mut self, text: &str, declared: &Declared) -> Presence {
        let mut value = Json::default();
        let presence = typed(text, declared, &mut value, self.style, self.depth + 1);
        let kind = match value.text.chars().next() {
            Some('{') => "object",
            Some('[') => "array",
            _ => scalar(&value.text).map_or("string", |scalar| scalar.kind),
        };
        match presence {
            Ok(Presence::Written) if declared.takes(kind) => self.json.text += &value.text,
            _ => self.json.push_string(text, self.style.marks),
        }
        presence.unwrap_or(Presence::Written)
    }

    /// A value with no opening quote: a number, a constant, or a declared string that has lost one quote or both.
    fn word(&mut self, declared: &Declared, within: Within) -> Read<Presence> {
        let start = *self.cursor;
        let mut ahead = start;
        let word = ahead.take_while(|character| is_of_a_name(character) || character == '+')?;
        let mut word = word.to_owned();
        // A number may be longer than one run.
        while ahead.peek()?.is_some_and(|next| next.is_ascii_digit()) {
            word.push(ahead.take()?);
        }
        if (word.is_empty() || scalar(&word).is_some()) && self.style.ends_value(ahead, within, false)? {
            *self.cursor = ahead;
            return self.scalar(&word, declared);
        }
        if !declared.is_text() || !matches!(within, Within::Object { .. }) {
            return Err(Halt::Unclear);
        }
        let text = strings::unopened(self.cursor, self.style, within)?;
        self.json.push_string(text, self.style.marks);
        Ok(Presence::Written)
    }

    fn scalar(&mut self, word: &str, declared: &Declared) -> Read<Presence> {
        match scalar(word) {
            Some(Scalar { json, kind }) if declared.takes(kind) => self.json.text.push_str(json),
            None if declared.takes("string") => return Err(Halt::Unclear),
            None => return Ok(Presence::Empty),
            Some(Scalar { json, kind: "null" }) => {
                self.json.text.push_str(json);
                return Ok(Presence::Empty);
            }
            Some(_) if declared.takes("string") => self.json.push_string(word, self.style.marks),
            Some(Scalar { json, .. }) => self.json.text.push_str(json),
        }
        Ok(Presence::Written)
    }
}

/// A number or a constant.
struct Scalar<'a> {
    json: &'a str,
    kind: &'static str,
}

fn scalar(word: &str) -> Option<Scalar<'_>> {
    let (json, kind) = match word {
        "true" | "True" | "TRUE" => ("true", "boolean"),
        "false" | "False" | "FALSE" => ("false", "boolean"),
        "null" | "None" | "NULL" => ("null", "null"),
        // A raw value is checked, but not converted.
        _ if word.starts_with(|first: char| first == '-' || first.is_ascii_digit()) => {
            serde_json::from_str::<&RawValue>(word).ok()?;
            let is_whole = word.parse::<f64>().is_ok_and(|number| number.is_infinite() || number.fract() == 0.0);
            (word, if is_whole { "integer" } else { "number" })
        }
        _ => return None,
    };
    Some(Scalar { json, kind })
}

/// Takes back a member whose value is empty, unless it is required.
pub(super) fn leave_out(json: &mut Json, before: usize, is_required: bool) -> Read<()> {
    if is_required {
        return json.expect_value();
    }
    json.text.truncate(before);
    Ok(())
}

/// Writes the value that a whole text spells.
pub(super) fn typed(text: &str, declared: &Declared, json: &mut Json, style: Style, depth: usize) -> Read<Presence> {
    if depth > NESTING {
        return Err(Halt::Unclear);
    }
    let mut cursor = Cursor { rest: text, end: End::Stopped };
    let presence = Literals { cursor: &mut cursor, json, style, depth }.value(declared, Within::Nothing)?;
    if cursor.has_stopped()? { Ok(presence) } else { Err(Halt::Unclear) }
}

/// Whether a text with no quotes is JSON of a declared type other than a string.
pub(super) fn spells_other_than_a_string(text: &str, declared: &Declared) -> bool {
    // Only JSON's and Python's own spellings of a constant win over a string.
    let is_shouted = text.contains(char::is_uppercase) && !text.contains(char::is_lowercase);
    let text = scalar(text.trim()).map_or(text, |scalar| if is_shouted { text } else { scalar.json });
    serde_json::from_str::<Value>(text).is_ok_and(|value| !value.is_string() && declared.admits(&value))
}
