//! Finds where a value in tags ends. Nothing is escaped there, so a string may spell any tag, and a tag that is lost looks
//! like a longer string. What follows a tag tells them apart.

use super::Tagged;
use crate::dialect::cursor::{Cursor, Halt, Read, is_of_a_name};
use crate::dialect::pattern::{Filling, Part, Pattern, is_mark};

/// What the text of one value has held so far.
#[derive(Default)]
struct Inside {
    /// Opening tags that have not been closed.
    open_tags: usize,
    /// Whether it quotes the start of a call, whose tags are then not this call's.
    quotes_a_call: bool,
    /// Whether one of those may be an argument that the tool does not declare.
    opens_a_stranger: bool,
    /// Whether it has a closing tag that no opening tag explains.
    has_lone_close: bool,
    /// Where the text stood after the last of those, if that was written just as one that ends a value.
    spare_close: Option<usize>,
}

impl<'a> Tagged<'a, '_> {
    /// Takes a value and its closing tag. `text` gets as much of the value as is certain.
    pub(super) fn text_of_value(&mut self, key: &str, text: &mut &'a str) -> Read<()> {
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
            if inside.open_tags > 0 && !self.ends_despite_open_tags(after, inside)? {
                inside.open_tags -= 1;
                return Ok(false);
            }
            if after.sees(std::slice::from_ref(&self.tags.open))? || self.ends_call(after, true)? {
                // Two closing tags in a row may be a slip, or the end of a text about tags.
                let is_doubled = inside.spare_close.is_some_and(|end| text[end.min(text.len())..].trim().is_empty());
                if is_doubled || (self.is_mended && inside.has_lone_close) {
                    return Err(Halt::Unclear);
                }
                *self.cursor = after;
                return Ok(true);
            }
            if self.closes_a_tag_of_the_text(key, text) {
                return Ok(false);
            }
            if self.precedes_a_damaged_tag(after)? {
                return Err(Halt::Unclear);
            }
            inside.has_lone_close = true;
            let is_as_written = text.ends_with(self.tags.pad.as_str());
            inside.spare_close = is_as_written.then(|| text.len() + here.until(after).len());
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

    /// Whether an argument is declared, and has not come yet.
    fn awaits(&self, key: &str) -> bool {
        self.declared.names(key) && !self.keys.contains(&key)
    }

    /// Tags of arguments that have come already are text, and need not be closed. The cursor is `after` a closing tag.
    fn ends_despite_open_tags(&self, mut after: Cursor, inside: &Inside) -> Read<bool> {
        if inside.quotes_a_call || inside.opens_a_stranger {
            return Ok(false);
        }
        match after.eat_pattern(&self.tags.open)? {
            Some(next) => Ok(self.awaits(next.key)),
            None => self.ends_call(after, true),
        }
    }

    /// Whether what comes `after` a closing tag looks like the remains of the next argument's opening tag.
    fn precedes_a_damaged_tag(&self, after: Cursor) -> Read<bool> {
        let ends = [&self.calls.tail, &self.calls.close, &self.tags.close].map(Pattern::clone);
        if after.sees(&ends)? {
            return Ok(false);
        }
        let line = after.after_space().take_while(|character| character != '\n')?;
        let is_of_a_tag = |character: char| "<>=".contains(character) || is_mark(character);
        let first_tag = line.split_inclusive('>').next().unwrap_or_default();
        let names_an_argument = first_tag.split(|character| !is_of_a_name(character)).any(|word| self.awaits(word));
        Ok(line.starts_with(is_mark) || (names_an_argument && first_tag.contains(is_of_a_tag)))
    }

    /// Whether the value ends where the tag of the argument `key` opens inside it. That tag ends before `after`.
    fn ends_at_an_opening(&mut self, key: &str, text: &str, after: Cursor, inside: &mut Inside) -> Read<bool> {
        let nests = self.tags.item.is_some() && (text.is_empty() || text.starts_with(is_mark));
        let is_awaited = self.awaits(key);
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
        inside.opens_a_stranger |= nests || !self.declared.names(key);
        Ok(false)
    }

    /// Ends a value that has no closing tag, unless it seems to have a damaged one.
    fn supply_close(&mut self, text: &str, inside: &Inside) -> Read<bool> {
        let last_line = text.trim_end().lines().last().unwrap_or_default();
        let has_remains = last_line.contains(|character| "<>".contains(character) || is_mark(character));
        // White space beyond the padding may be the value's, or what would have followed its closing tag.
        let has_loose_space = text.strip_suffix(self.tags.pad.as_str()).unwrap_or(text).ends_with(char::is_whitespace);
        if has_remains || has_loose_space || inside.has_lone_close {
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
        let has_close = ahead.eat_pattern(&calls.close)?.is_some();
        if !has_tail && !has_close {
            return ahead.has_stopped();
        }
        // A tag that opens before any closes is the next call's, whatever has become of that call's head.
        let of_the_next_call = || calls.opens.iter().chain([&self.tags.open]);
        while let Some(next) = ahead.peek()? {
            let starts = |pattern: &Pattern| pattern.may_start_with(next);
            for pattern in of_the_next_call().filter(|pattern| starts(pattern)) {
                if allows_prose && ahead.sees(std::slice::from_ref(pattern))? {
                    return Ok(true);
                }
            }
            if calls.opens.iter().chain(&calls.heads).any(starts) && self.sees_a_call(ahead)? {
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
