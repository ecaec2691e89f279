//! Reads arguments that each stand in a tag, and gives each its declared type.

mod value_end;

use serde::de::IgnoredAny;

use super::declared::Declared;
use super::json::Json;
use super::literal::{self, NESTING, Presence, Style};
use crate::Tool;
use crate::dialect::cursor::{Cursor, Halt, Read};
use crate::dialect::pattern::{Filling, is_mark};
use crate::dialect::{Calls, Tags};

/// A text of more bytes than this is none of `true`, `false` and `null`, with any padding.
const LONGEST_CONSTANT: usize = 16;

/// The arguments of one call.
pub(super) struct Tagged<'a, 'b> {
    pub cursor: &'b mut Cursor<'a>,
    pub json: &'b mut Json,
    pub style: Style<'b>,
    pub calls: &'b Calls,
    pub tags: &'b Tags,
    pub tools: &'b [Tool],
    pub declared: &'b Declared<'b>,
    /// Whether a grammar has held the model to the exact form.
    pub is_enforced: bool,
    pub keys: Vec<&'a str>,
    /// Whether a closing tag has had to be supplied.
    pub is_mended: bool,
}

impl<'a> Tagged<'a, '_> {
    /// Reads every argument. The JSON is left open.
    pub fn members(&mut self) -> Read<()> {
        self.json.text.push('{');
        while let Some(Filling { key, kind, .. }) = self.cursor.eat_pattern(&self.tags.open)? {
            if self.keys.contains(&key) {
                return Err(Halt::Unclear);
            }
            self.keys.push(key);
            let declared = self.declared.property(key);
            let before = self.json.push_key(key, self.style.marks);
            self.cursor.eat_text(&self.tags.pad)?;

            let mut text = "";
            let outcome = self.text_of_value(key, &mut text);
            let is_said_to_be_text = kind == "string" && declared.takes("string");
            let is_said_to_be_other = !kind.is_empty() && kind != "string";
            let is_text = is_said_to_be_text || (!is_said_to_be_other && self.is_surely_text(text, &declared));
            if outcome == Err(Halt::More) && is_text {
                self.json.push_unfinished_string(text, self.style.marks);
            }
            outcome?;
            let presence = if is_said_to_be_text {
                self.json.push_string(text, self.style.marks);
                Presence::Written
            } else if is_said_to_be_other && serde_json::from_str::<IgnoredAny>(text).is_ok() {
                literal::typed(text, &declared, self.json, self.style, 0)?
            } else {
                self.value(text, &declared, 0)?
            };
            if presence == Presence::Empty {
                literal::leave_out(self.json, before, self.declared.requires(key))?;
            }
            self.json.settle();
        }
        // Some models close a tag that they never opened, in a call with no arguments.
        if self.keys.is_empty() && self.tags.item.is_none() {
            self.cursor.eat_pattern(&self.tags.close)?;
        }
        Ok(())
    }

    /// Whether a value that starts with `text` can only be a string.
    fn is_surely_text(&self, text: &str, declared: &Declared) -> bool {
        let solid = text.trim_start();
        let may_be_other = |first: char| "[{-".contains(first) || first.is_ascii_digit() || is_mark(first);
        let is_no_literal = declared.is_text() || !solid.starts_with(may_be_other);
        declared.takes("string") && solid.trim_end().len() > LONGEST_CONSTANT && is_no_literal
    }

    fn value(&mut self, text: &str, declared: &Declared, depth: usize) -> Read<Presence> {
        let has_tags = Cursor::whole(text).eat_pattern(&self.tags.open)?.is_some();
        if let Some(item) = self.tags.item.as_deref()
            && has_tags
            && !declared.is_text()
        {
            return self.nested(text, item, declared, depth + 1);
        }
        if declared.takes("string") && !literal::spells_other_than_a_string(text, declared) {
            self.json.push_string(text, self.style.marks);
            return Ok(Presence::Written);
        }
        // Where tags stand in tags, that is how an empty array or object looks.
        if self.tags.item.is_some() && text.is_empty() && (declared.takes("array") || declared.takes("object")) {
            self.json.text.push_str(if declared.takes("array") { "[]" } else { "{}" });
            return Ok(Presence::Written);
        }
        literal::typed(text, declared, self.json, self.style, depth)
    }

    /// An array or an object that is written as tags. `item` is the key of an array's items.
    fn nested(&mut self, text: &str, item: &str, declared: &Declared, depth: usize) -> Read<Presence> {
        let children = self.children(text)?;
        let is_array = declared.takes("array") && children.iter().all(|(key, _)| *key == item);
        if depth > NESTING || !(is_array || declared.takes("object")) {
            return Err(Halt::Unclear);
        }
        self.json.text.push(if is_array { '[' } else { '{' });
        for (nth, &(key, text)) in children.iter().enumerate() {
            if is_array {
                self.json.separate();
                self.value(text, &declared.items(), depth)?;
                self.json.expect_value()?;
                continue;
            }
            if children[..nth].iter().any(|(earlier, _)| *earlier == key) {
                return Err(Halt::Unclear);
            }
            let before = self.json.push_key(key, self.style.marks);
            if self.value(text, &declared.property(key), depth)? == Presence::Empty {
                literal::leave_out(self.json, before, declared.requires(key))?;
            }
        }
        self.json.text.push(if is_array { ']' } else { '}' });
        Ok(Presence::Written)
    }

    /// The key and the text of each outermost tag in a text.
    fn children<'t>(&self, text: &'t str) -> Read<Vec<(&'t str, &'t str)>> {
        let mut cursor = Cursor::whole(text);
        let mut children = Vec::new();
        while let Some(Filling { key, .. }) = cursor.eat_pattern(&self.tags.open)? {
            let open = self.tags.open.write(Filling { key, ..Filling::default() });
            let close = self.tags.close.write(Filling { key, ..Filling::default() });
            let start = cursor;
            let mut unclosed = 1;
            while unclosed > 0 {
                if cursor.eat_text(&close)? {
                    unclosed -= 1;
                } else if cursor.eat_text(&open)? {
                    unclosed += 1;
                } else {
                    cursor.take()?;
                }
            }
            let with_close = start.until(cursor);
            children.push((key, &with_close[..with_close.len() - close.len()]));
        }
        if cursor.has_stopped()? { Ok(children) } else { Err(Halt::Unclear) }
    }
}
