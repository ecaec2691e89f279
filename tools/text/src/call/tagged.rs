//! Reads arguments that each stand in a tag. Nothing is escaped there, so a string may spell any tag, and a tag that is
//! lost looks like a longer string. What follows a tag tells them apart.

use serde::de::IgnoredAny;

use super::declared::Declared;
use super::json::Json;
use super::literal::{self, NESTING, Presence, Style};
use crate::Tool;
use crate::dialect::cursor::{Cursor, Halt, Read, is_of_a_name};
use crate::dialect::pattern::{Filling, Part, Pattern, is_mark};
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

/// What the text of one value has held so far.
#[derive(Default)]
struct Inside {
    /// Opening tags that have not been closed.
    open_tags: usize,
    /// Whether it quotes the start of a call, whose tags are then not this call's.
    quotes_a_call: bool,
    /// Where the text stood after the last closing tag that no opening tag explains.
    lone_close: Option<usize>,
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

    /// Takes a value and its closing tag. `text` gets as much of the value as is certain.
    fn text_of_value(&mut self, key: &str, text: &mut &'a str) -> Read<()> {
        if let Some([open, close]) = &self.tags.verbatim
            && self.cursor.eat_pattern(open)?.is_some()
        {
            self.up_to(&close.write(Filling::default()), text)?;
            // If its own end was lost, it has run on into the next value.
            let has_run_on = text.contains(&open.write(Filling::default()));
            let is_closed = self.cursor.eat_pattern(&self.tags.close)?.is_some();
            return if is_closed && !has_run_on { Ok(()) } else { Err(Halt::Unclear) };
        }
        if self.is_enforced {
            return self.up_to(&self.tags.end_of_value(key), text);
        }
        // An opening token that comes twice may be a slip, or the start of a text about tags.
        if let Some(Part::Literal(last)) = self.tags.open.solid().last()
            && is_mark(last)
            && self.cursor.peek()? == Some(last)
        {
            return Err(Halt::Unclear);
        }
        let start = *self.cursor;
        let mut inside = Inside::default();
        loop {
            let padded = start.until(*self.cursor);
            *text = padded.strip_suffix(self.tags.pad.as_str()).unwrap_or(padded);
            if self.ends_here(key, padded, &mut inside)? {
                return Ok(());
            }
            self.cursor.take()?;
        }
    }

    fn up_to(&mut self, end: &str, text: &mut &'a str) -> Read<()> {
        let start = *self.cursor;
        loop {
            *text = start.until(*self.cursor);
            if self.cursor.eat_text(end)? {
                return Ok(());
            }
            self.cursor.take()?;
        }
    }

    /// Whether the value, which has `text` so far, ends at the cursor. If so, its closing tag is taken.
    fn ends_here(&mut self, key: &str, text: &str, inside: &mut Inside) -> Read<bool> {
        let here = *self.cursor;
        let next = here.peek()?.ok_or(Halt::Unclear)?;
        let starts = |pattern: &Pattern| pattern.may_start_with(next);

        let mut after = here;
        if starts(&self.tags.close)
            && let Some(closed) = after.eat_pattern(&self.tags.close)?
            && (closed.key.is_empty() || closed.key == key || inside.open_tags > 0)
        {
            if inside.open_tags > 0 {
                inside.open_tags -= 1;
                return Ok(false);
            }
            if after.sees(std::slice::from_ref(&self.tags.open))? || self.ends_call(after, true)? {
                // Two closing tags in a row may be a slip, or the end of a text about tags.
                let is_doubled = inside.lone_close.is_some_and(|end| text[end.min(text.len())..].trim().is_empty());
                if is_doubled || (self.is_mended && inside.lone_close.is_some()) {
                    return Err(Halt::Unclear);
                }
                *self.cursor = after;
                return Ok(true);
            }
            if self.closes_a_tag_of_the_text(key, text) {
                return Ok(false);
            }
            if self.may_precede_a_damaged_tag(text, after)? {
                return Err(Halt::Unclear);
            }
            inside.lone_close = Some(text.len() + here.until(after).len());
            return Ok(false);
        }

        let mut heads = self.calls.opens.iter().chain(&self.calls.heads).filter(|pattern| starts(pattern));
        if let Some(head) = heads.next()
            && here.sees(std::slice::from_ref(head))?
        {
            inside.quotes_a_call = true;
        }
        if starts(&self.tags.open)
            && let Some(opened) = after.eat_pattern(&self.tags.open)?
        {
            return self.ends_at_an_opening(opened.key, text, after, inside);
        }
        let end_of_call = if self.calls.tail.is_blank() { &self.calls.close } else { &self.calls.tail };
        if starts(end_of_call) && inside.open_tags == 0 && !inside.quotes_a_call && self.ends_call(here, false)? {
            return self.supply_close(text, inside);
        }
        Ok(false)
    }

    /// Whether the text has opened more tags of this kind than it has closed, with any attributes, as an XML file may.
    fn closes_a_tag_of_the_text(&self, key: &str, text: &str) -> bool {
        let close = self.tags.close.write(Filling { key, ..Filling::default() });
        let start_of_open = close.replacen('/', "", 1);
        let rests = text.split(start_of_open.trim_end_matches('>')).skip(1);
        rests.filter(|rest| !rest.starts_with(char::is_alphanumeric)).count() > text.matches(&close).count()
    }

    /// Whether a closing tag that ends no value looks as if it should have. The cursor is `after` it.
    fn may_precede_a_damaged_tag(&self, text: &str, mut after: Cursor) -> Read<bool> {
        if after.sees(std::slice::from_ref(&self.calls.tail))? || after.sees(std::slice::from_ref(&self.tags.close))? {
            return Ok(false);
        }
        let is_as_written = text.ends_with(self.tags.pad.as_str()) && after.peek()? == Some('\n');
        let opens_a_tag = after.peek_solid()?.is_some_and(|next| next == '<' || is_mark(next));
        let word = after.take_while(is_of_a_name)?;
        Ok(is_as_written || opens_a_tag || self.declared.names(word))
    }

    /// The same, where the tag of the argument `key` opens inside a value, and ends before `after`.
    fn ends_at_an_opening(&mut self, key: &str, text: &str, after: Cursor, inside: &mut Inside) -> Read<bool> {
        let nests = self.tags.item.is_some() && (text.is_empty() || text.starts_with(is_mark));
        let is_awaited = self.declared.names(key) && !self.keys.contains(&key);
        // One among the words of a line is only mentioned.
        let line = text.rsplit('\n').next().unwrap_or_default();
        let is_mentioned = line.ends_with([' ', '`']) && !line.trim().is_empty();
        let may_be_meant = is_awaited && (self.declared.requires(key) || !after.is_after_a_word()?);
        if is_mentioned && !inside.quotes_a_call && !may_be_meant {
            return Ok(false);
        }
        if is_awaited && !inside.quotes_a_call && !nests {
            // Only if the call would lack the argument is it clear that this is no text.
            let is_clear = inside.open_tags == 0 && self.declared.requires(key);
            return if is_clear { self.supply_close(text, inside) } else { Err(Halt::Unclear) };
        }
        inside.open_tags += 1;
        Ok(false)
    }

    /// Ends a value that has no closing tag, unless it seems to have a damaged one.
    fn supply_close(&mut self, text: &str, inside: &Inside) -> Read<bool> {
        let last_line = text.trim_end().lines().last().unwrap_or_default();
        let has_remains = last_line.contains(|character| "<>".contains(character) || is_mark(character));
        // White space beyond the padding may be the value's, or what would have followed its closing tag.
        let has_loose_space = text.strip_suffix(self.tags.pad.as_str()).unwrap_or(text).ends_with(char::is_whitespace);
        if has_remains || has_loose_space || inside.lone_close.is_some() {
            return Err(Halt::Unclear);
        }
        self.is_mended = true;
        Ok(true)
    }

    /// Whether the call ends here for good: before the next call or the reply's end, no closing tag of a value follows.
    /// Without `allows_prose`, nothing else does either.
    fn ends_call(&self, mut ahead: Cursor, allows_prose: bool) -> Read<bool> {
        let calls = self.calls;
        let has_tail = !calls.tail.is_blank() && ahead.eat_pattern(&calls.tail)?.is_some();
        if ahead.eat_pattern(&calls.close)?.is_none() {
            let next_call = has_tail && (ahead.sees(&calls.heads)? || ahead.sees(&calls.opens)?);
            return Ok(next_call || ahead.has_stopped()?);
        }
        while let Some(next) = ahead.peek()? {
            let starts = |pattern: &Pattern| pattern.may_start_with(next);
            if calls.opens.iter().chain(&calls.heads).any(starts)
                && ((allows_prose && ahead.sees(&calls.opens)?) || self.sees_a_call(ahead)?)
            {
                return Ok(true);
            }
            let closes_a_value = starts(&self.tags.close) && ahead.sees(std::slice::from_ref(&self.tags.close))?;
            if closes_a_value || !(allows_prose || next.is_whitespace()) {
                return Ok(false);
            }
            ahead.take()?;
        }
        Ok(allows_prose || ahead.has_stopped()?)
    }

    /// Whether a call to a known tool comes next.
    fn sees_a_call(&self, mut ahead: Cursor) -> Read<bool> {
        let opened = ahead.eat_any(&self.calls.opens)?;
        let named = ahead.eat_any(&self.calls.heads)?.or(opened);
        Ok(named.is_some_and(|named| self.tools.iter().any(|tool| tool.name == named.name)))
    }
}
