//! Reads one tool call from the text that a model has written so far.
//!
//! A call whose meaning is clear is read, whatever its slips. Any other is [`Halt::Unclear`], and none is guessed at.

mod declared;
mod envelope;
mod json;
mod literal;
mod strings;
mod tagged;
pub(crate) mod write;

use declared::Declared;
use json::Json;
use literal::{Literals, Style};
use tagged::Tagged;

use crate::Tool;
use crate::dialect::cursor::{Cursor, Halt, Read, is_of_a_name};
use crate::dialect::pattern::{Part, Pattern, is_mark};
use crate::dialect::{Dialect, Syntax, Tags};

/// What a call's text starts with.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Start {
    /// The opening of a section.
    Section,
    /// The call itself, with no such opening.
    Bare,
    /// The call itself, after another of its section.
    Later,
}

/// Reads the calls of one reply.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    pub dialect: &'a Dialect,
    pub tools: &'a [Tool],
    /// Whether a grammar holds the model to the exact form.
    pub is_enforced: bool,
}

/// A call, as far as it could be read.
pub(crate) struct Attempt {
    /// Empty until it is known.
    pub name: String,
    /// JSON that later text can only add to. It is closed only if the call is whole.
    pub arguments: String,
    pub outcome: Read<Whole>,
}

/// The end of a call that has been read.
#[derive(Clone, Copy)]
pub(crate) struct Whole {
    /// The bytes of its text.
    pub length: usize,
    pub then: Then,
}

/// What comes after a call.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Then {
    /// Another, in the same section.
    NextCall,
    SectionEnd,
}

/// One call that is being read.
struct Reading<'a, 'b> {
    reader: Reader<'b>,
    cursor: Cursor<'a>,
    start: Start,
    name: String,
    json: Json,
}

impl Reader<'_> {
    pub fn read(self, cursor: Cursor, start: Start) -> Attempt {
        let mut reading = Reading { reader: self, cursor, start, name: String::new(), json: Json::default() };
        let outcome = reading.call();
        let Reading { name, json: Json { mut text, certain }, .. } = reading;
        if outcome.is_ok() {
            text.push('}');
        } else {
            text.truncate(certain);
        }
        let length = cursor.until(reading.cursor).len();
        Attempt { name, arguments: text, outcome: outcome.map(|then| Whole { length, then }) }
    }
}

impl<'b> Reading<'_, 'b> {
    fn style(&self) -> Style<'b> {
        let dialect = self.reader.dialect;
        let quote = match &dialect.calls.syntax {
            Syntax::Quoted { quote } => quote.solid().next(),
            _ => None,
        };
        let quote = if let Some(Part::Literal(quote)) = quote { Some(quote) } else { None };
        Style { marks: &dialect.marks, quote, is_python: matches!(dialect.calls.syntax, Syntax::Python) }
    }

    fn call(&mut self) -> Read<Then> {
        let calls = &self.reader.dialect.calls;
        if self.start == Start::Section {
            let opened = self.cursor.eat_any(&calls.opens)?.ok_or(Halt::Unclear)?;
            self.name = opened.name.to_owned();
        }
        match &calls.syntax {
            Syntax::Envelope(envelope) => self.envelope(envelope.keys.is_none())?,
            // Models of any format fall back on the commonest one.
            _ if !calls.heads.is_empty() && self.cursor.peek_solid()? == Some('{') => self.envelope(false)?,
            syntax => self.head_and_arguments(syntax)?,
        }
        // Plain text that looks like a call may be about one, and where a head is only a name, any word would pass for it.
        let is_doubtful =
            !calls.opens.iter().any(Pattern::has_mark) || (self.has_plain_head() && self.json.text == "{");
        if is_doubtful && self.tool(&self.name).is_none() {
            return Err(Halt::Unclear);
        }
        self.json.settle();
        self.ending()
    }

    fn head_and_arguments(&mut self, syntax: &Syntax) -> Read<()> {
        let calls = &self.reader.dialect.calls;
        if !calls.heads.is_empty() {
            let is_usual = self.cursor.sees(&calls.heads[..1])?;
            let head = self.cursor.eat_any(&calls.heads)?.ok_or(Halt::Unclear)?;
            self.take_name(head.name)?;
            // In a head that has slipped, an unknown name may be anything.
            if !is_usual && self.tool(&self.name).is_none() {
                return Err(Halt::Unclear);
            }
        }
        match syntax {
            Syntax::Python => {
                self.cursor.expect('(')?;
                self.members(')')
            }
            Syntax::Tagged(tags) => self.tagged(tags),
            _ if self.has_no_arguments()? => {
                self.json.text.push('{');
                Ok(())
            }
            _ => self.arguments(),
        }
    }

    fn tagged(&mut self, tags: &Tags) -> Read<()> {
        let Reader { dialect, tools, is_enforced } = self.reader;
        let mut tagged = Tagged {
            style: self.style(),
            declared: &self.declared(),
            cursor: &mut self.cursor,
            json: &mut self.json,
            calls: &dialect.calls,
            tags,
            tools,
            is_enforced,
            keys: Vec::new(),
            is_mended: false,
        };
        tagged.members()?;
        // A head that was written twice must not become a call of its own.
        if !tagged.keys.is_empty() {
            return Ok(());
        }
        let repeats_head = !self.has_plain_head() && self.cursor.sees(&dialect.calls.heads)?;
        if repeats_head || self.cursor.sees(&dialect.calls.opens)? { Err(Halt::Unclear) } else { Ok(()) }
    }

    /// Whether a tool that takes nothing is called without even an empty object.
    fn has_no_arguments(&self) -> Read<bool> {
        let takes_nothing =
            |tool: &Tool| tool.parameters["properties"].as_object().is_none_or(|named| named.is_empty());
        let has_ended = self.cursor.has_stopped()? || self.cursor.peek_solid()?.is_some_and(is_mark);
        Ok(has_ended && self.tool(&self.name).is_some_and(takes_nothing))
    }

    fn tool(&self, name: &str) -> Option<&'b Tool> {
        self.reader.tools.iter().find(|tool| tool.name == name)
    }

    /// A name that a call spells twice must be the same. With no marker, only a known one makes a call.
    fn take_name(&mut self, name: &str) -> Read<()> {
        let unprefixed = name.strip_prefix("functions.").filter(|rest| self.tool(rest).is_some());
        let name = if self.tool(name).is_some() { name } else { unprefixed.unwrap_or(name) };
        let is_name = !name.is_empty() && name.chars().all(is_of_a_name);
        let agrees = self.name.is_empty() || self.name == name;
        if !is_name || !agrees || (self.start == Start::Bare && self.tool(name).is_none()) {
            return Err(Halt::Unclear);
        }
        self.name = name.to_owned();
        Ok(())
    }

    fn declared(&self) -> Declared<'b> {
        self.tool(&self.name).map_or_else(Declared::anything, |tool| Declared::whole(&tool.parameters))
    }

    fn members(&mut self, close: char) -> Read<()> {
        let declared = self.declared();
        Literals { style: self.style(), cursor: &mut self.cursor, json: &mut self.json, depth: 0 }
            .members(close, &declared)
    }

    /// An object, a string that spells one, or null.
    fn arguments(&mut self) -> Read<()> {
        if self.cursor.eat('{')? {
            return self.members('}');
        }
        self.cursor = self.cursor.after_space();
        let is_nothing =
            self.cursor.eat_text("null")? || self.cursor.eat_text("None")? || self.cursor.eat_text("[]")?;
        let text = if is_nothing { String::new() } else { self.string()? };
        let mut inner = Cursor::whole(if text.is_empty() { "{}" } else { &text });
        inner.expect('{')?;
        let declared = self.declared();
        Literals { style: self.style(), cursor: &mut inner, json: &mut self.json, depth: 0 }.members('}', &declared)?;
        if inner.has_stopped()? { Ok(()) } else { Err(Halt::Unclear) }
    }

    fn string(&mut self) -> Read<String> {
        let style = self.style();
        self.cursor = self.cursor.after_space();
        if !self.cursor.peek()?.is_some_and(|next| style.is_quote(next)) {
            return Err(Halt::Unclear);
        }
        strings::plain(&mut self.cursor, style)
    }

    /// What follows the arguments. A lost closing marker is forgiven where the model has plainly moved on.
    fn ending(&mut self) -> Read<Then> {
        let calls = &self.reader.dialect.calls;
        let is_envelope = matches!(calls.syntax, Syntax::Envelope(_));
        if !matches!(calls.syntax, Syntax::Tagged(_)) {
            self.cursor.eat('}')?;
        }
        self.cursor.eat_pattern(&calls.tail)?;
        self.cursor.eat_one_of(",;")?;
        let has_bracket = is_envelope && self.cursor.eat(']')?;
        let is_closed = !calls.close.is_blank() && self.cursor.eat_pattern(&calls.close)?.is_some();
        if is_closed || self.cursor.sees(&calls.opens)? {
            return Ok(Then::SectionEnd);
        }
        let next_call =
            if is_envelope { self.cursor.peek_solid()? == Some('{') } else { self.sees_a_head(self.cursor)? };
        if next_call && !has_bracket {
            return Ok(Then::NextCall);
        }
        let is_clear = match self.cursor.peek_solid()? {
            None => calls.close.is_blank() || self.cursor.has_stopped()?,
            Some(_) => self.start != Start::Bare && calls.close.is_blank() && self.has_only_prose_left()?,
        };
        if is_clear { Ok(Then::SectionEnd) } else { Err(Halt::Unclear) }
    }

    /// A head that is only a name would match any word, so there a known tool's arguments must follow.
    fn sees_a_head(&self, mut ahead: Cursor) -> Read<bool> {
        let calls = &self.reader.dialect.calls;
        let Some(head) = ahead.eat_any(&calls.heads)? else { return Ok(false) };
        let is_only_a_name = self.has_plain_head();
        let has_arguments =
            is_only_a_name && self.tool(head.name).is_some() && matches!(ahead.peek_solid()?, Some('(' | '{'));
        Ok(!head.name.is_empty() && (!is_only_a_name || has_arguments))
    }

    /// Whether a call's head may be its name alone.
    fn has_plain_head(&self) -> bool {
        self.reader.dialect.calls.heads.iter().any(|head| head.solid().count() == 1)
    }

    /// A format with no closing marker may go on with prose, but not with the remains of an object that ended too soon.
    fn has_only_prose_left(&self) -> Read<bool> {
        let mut ahead = self.cursor;
        let mut open_braces = 0;
        let dialect = self.reader.dialect;
        let turn = dialect.turn().map_or(&[][..], std::slice::from_ref);
        while let Some(next) = ahead.peek()? {
            match next {
                _ if is_mark(next) && (ahead.sees(&dialect.calls.opens)? || ahead.sees(turn)?) => break,
                '{' => open_braces += 1,
                '}' if open_braces == 0 => return Ok(false),
                '}' => open_braces -= 1,
                _ => {}
            }
            ahead.take()?;
        }
        let prose = self.cursor.until(ahead).trim();
        let has_a_string_end = ["\"}", "\"]", "\":", "\",\"", "\", \""].iter().any(|end| prose.contains(end));
        Ok(!has_a_string_end && !prose.starts_with(['"', ':']) && !prose.ends_with('}'))
    }
}
