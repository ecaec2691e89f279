//! Follows a reply's marked text from place to place: the answer, a thought, a call.

use std::slice::from_ref;

use super::Expected;
use super::pieces::Outlet;
use crate::Tokenizer;
use crate::call::{Attempt, Reader, Start};
use crate::dialect::cursor::{Cursor, Halt, Read};
use crate::dialect::pattern::is_mark;
use crate::dialect::{Dialect, Thoughts};

/// The part of a reply that the next character belongs to.
#[derive(Clone, Copy)]
pub(super) enum Place {
    Answer(After),
    /// Just after the marker of a thought, where its label may stand.
    Label,
    Thought,
    Call {
        start: Start,
    },
    /// The text of a call that could not be read. Nobody knows where its strings end, so markers in it are text. It ends
    /// where one section closes and another opens, unless it `quotes_a_call`, to which that close may belong.
    Unclear {
        quotes_a_call: bool,
    },
}

/// What came last before a place in the answer, white space aside.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum After {
    MessageStart,
    Call,
    LineBreak,
    Text,
}

impl Place {
    pub const MESSAGE_START: Self = Self::Answer(After::MessageStart);
}

/// One reading of the text that waits.
pub(super) struct Places<'a> {
    pub tokenizer: &'a Tokenizer,
    pub dialect: &'a Dialect,
    pub expected: &'a Expected,
    /// It moves on only past what has been sorted.
    pub cursor: Cursor<'a>,
    pub place: &'a mut Place,
    pub outlet: &'a mut Outlet,
}

impl<'a> Places<'a> {
    pub fn read(&mut self) {
        while !self.cursor.rest.is_empty() && !self.outlet.has_stopped() {
            let step = match *self.place {
                Place::Answer(after) => self.answer(after),
                Place::Label => self.label(),
                Place::Thought => self.thought(),
                Place::Call { start } => self.call(start),
                Place::Unclear { quotes_a_call } => self.unclear(quotes_a_call),
            };
            if step.is_err() {
                return;
            }
        }
    }

    fn thoughts(&self) -> Option<&'a Thoughts> {
        self.dialect.thoughts.as_ref().filter(|_| self.expected.thoughts)
    }

    fn reader(&self) -> Reader<'a> {
        Reader {
            dialect: self.dialect,
            tools: &self.expected.tools,
            is_enforced: self.expected.is_enforced(self.tokenizer),
        }
    }

    /// Takes a character, and gives it with any marker spelled out.
    fn take_spelled(&mut self) -> Read<String> {
        let character = self.cursor.take()?;
        Ok(self.dialect.marks.spell(&character.to_string()))
    }

    fn is_special(&self, character: char) -> bool {
        self.dialect.marks.find(character).is_some_and(|mark| self.tokenizer.is_special(mark.id))
    }

    fn answer(&mut self, after: After) -> Read<()> {
        let next = self.cursor.peek()?.ok_or(Halt::Unclear)?;
        let may_be_marker = !next.is_whitespace() || (after == After::MessageStart && self.dialect.turn().is_some());
        if may_be_marker && let Some(place) = self.marker(after)? {
            self.outlet.end_content();
            *self.place = place;
            return Ok(());
        }
        self.answer_text(after)
    }

    /// Takes one character of the answer.
    fn answer_text(&mut self, after: After) -> Read<()> {
        let next = self.cursor.peek()?.ok_or(Halt::Unclear)?;
        let text = self.take_spelled()?;
        if self.is_special(next) {
            self.outlet.hidden(&text);
            return Ok(());
        }
        self.outlet.content(&text);
        *self.place = Place::Answer(match after {
            After::Text if next == '\n' => After::LineBreak,
            _ if next.is_whitespace() => after,
            _ => After::Text,
        });
        Ok(())
    }

    /// Where a marker at the cursor leads, if there is one. That of a call is left for the call's reader.
    fn marker(&mut self, after: After) -> Read<Option<Place>> {
        let may_open = self.dialect.turn().is_none() || after == After::MessageStart;
        let thoughts = self.thoughts();
        if let Some(turn) = self.dialect.turn()
            && self.cursor.eat_pattern(turn)?.is_some()
        {
            return Ok(Some(Place::MESSAGE_START));
        }
        if let Some(thoughts) = thoughts.filter(|thoughts| may_open && self.may_think(thoughts, after))
            && self.cursor.eat_pattern(&thoughts.open)?.is_some()
        {
            return Ok(Some(Place::Label));
        }
        if may_open && let Some(start) = self.start_of_a_call(after)? {
            return Ok(Some(Place::Call { start }));
        }
        if let Some(thoughts) = thoughts {
            let opens_answer = may_open && self.cursor.eat_any(&thoughts.answer_opens)?.is_some();
            if opens_answer || self.cursor.eat_any(&thoughts.answer_closes)?.is_some() {
                return Ok(Some(Place::Answer(After::LineBreak)));
            }
        }
        let close = &self.dialect.calls.close;
        let is_closed_twice = after == After::Call && !close.is_blank() && self.cursor.eat_pattern(close)?.is_some();
        Ok(is_closed_twice.then_some(Place::Answer(after)))
    }

    /// An answer may mention a marker that it can show, so that opens no thought in the middle of a line. Nor does plain
    /// text once the answer has begun.
    fn may_think(&self, thoughts: &Thoughts, after: After) -> bool {
        let is_hidden = self.cursor.rest.starts_with(|next| self.is_special(next));
        let is_first = !self.outlet.has_content();
        is_hidden || is_first || (thoughts.open.has_mark() && after != After::Text)
    }

    fn start_of_a_call(&self, after: After) -> Read<Option<Start>> {
        let calls = &self.dialect.calls;
        if self.expected.tools.is_empty() {
            return Ok(None);
        }
        if self.cursor.sees(&calls.opens)? {
            return Ok(Some(Start::Section));
        }
        let is_bare = if calls.heads.is_empty() {
            calls.bare && !self.outlet.has_content() && self.cursor.rest.starts_with(['{', '['])
        } else {
            // A grammar holds only what follows the opening marker.
            calls.bare && after != After::Text && !self.reader().is_enforced && self.cursor.sees(&calls.heads)?
        };
        Ok(is_bare.then_some(Start::Bare))
    }

    fn label(&mut self) -> Read<()> {
        self.cursor.eat_text(self.thoughts().map_or("", |thoughts| &thoughts.label))?;
        *self.place = Place::Thought;
        Ok(())
    }

    fn thought(&mut self) -> Read<()> {
        let next = self.cursor.peek()?.ok_or(Halt::Unclear)?;
        let close = &self.thoughts().expect("only a dialect with thoughts leads here").close;
        if close.may_start_with(next) && self.cursor.eat_pattern(close)?.is_some() {
            *self.place = Place::MESSAGE_START;
            return Ok(());
        }
        let may_call = !self.expected.tools.is_empty() && self.dialect.turn().is_none() && !next.is_whitespace();
        if may_call && self.cursor.sees(&self.dialect.calls.opens)? && self.has_only_calls_left()? {
            *self.place = Place::Call { start: Start::Section };
            return Ok(());
        }
        let text = self.take_spelled()?;
        self.outlet.reasoning(&text);
        Ok(())
    }

    /// Models sometimes call a tool without closing their thought. Any other call in a thought is only thought about.
    fn has_only_calls_left(&self) -> Read<bool> {
        let mut ahead = self.cursor;
        let mut start = Start::Section;
        loop {
            let whole = match self.reader().read(ahead, start).outcome {
                Err(Halt::Unclear) => return Ok(false),
                outcome => outcome?,
            };
            ahead.rest = &ahead.rest[whole.length..];
            start = if whole.goes_on { Start::Later } else { Start::Section };
            if !whole.goes_on && !ahead.sees(&self.dialect.calls.opens)? {
                return ahead.has_stopped();
            }
        }
    }

    fn call(&mut self, start: Start) -> Read<()> {
        let Attempt { name, arguments, outcome } = self.reader().read(self.cursor, start);
        match outcome {
            Ok(whole) => {
                self.cursor.rest = &self.cursor.rest[whole.length..];
                self.outlet.whole_call(&name, arguments);
                *self.place =
                    if whole.goes_on { Place::Call { start: Start::Later } } else { Place::Answer(After::Call) };
                Ok(())
            }
            Err(Halt::More) => {
                self.outlet.unfinished_call(&name, arguments);
                Err(Halt::More)
            }
            Err(Halt::Unclear) => self.give_up_call(start, &name),
        }
    }

    /// Shows the opening of what is no call. `name` is that of its function, if it came so far.
    fn give_up_call(&mut self, start: Start, name: &str) -> Read<()> {
        if start == Start::Bare && name.is_empty() {
            return self.answer_text(After::Text);
        }
        let mut after_open = self.cursor;
        if start == Start::Section {
            after_open.eat_any(&self.dialect.calls.opens)?;
        }
        let is_known = self.expected.tools.iter().any(|tool| tool.name == name);
        let looks_like_a_call = after_open.peek_solid()?.is_some_and(|next| is_mark(next) || "{[<".contains(next));
        let is_mention = start == Start::Section && !is_known && !looks_like_a_call;

        self.outlet.break_call();
        self.outlet.show(&self.dialect.marks.spell(self.cursor.until(after_open)));
        self.cursor = after_open;
        *self.place = if is_mention { Place::Answer(After::Text) } else { Place::Unclear { quotes_a_call: false } };
        Ok(())
    }

    fn unclear(&mut self, quotes_a_call: bool) -> Read<()> {
        let calls = &self.dialect.calls;
        let is_solid = !self.cursor.rest.starts_with(char::is_whitespace);
        if is_solid && !quotes_a_call {
            let mut ahead = self.cursor;
            if ahead.sees(from_ref(&calls.close))? {
                ahead.eat_pattern(&calls.close)?;
                if ahead.sees(&calls.opens)? {
                    self.outlet.show(&self.dialect.marks.spell(self.cursor.until(ahead)));
                    self.cursor = ahead;
                    *self.place = Place::Answer(After::Text);
                    return Ok(());
                }
            }
            *self.place = Place::Unclear { quotes_a_call: self.cursor.sees(&calls.opens)? };
        }
        let text = self.take_spelled()?;
        self.outlet.show(&text);
        Ok(())
    }
}
