//! Follows a reply's marked text from place to place: the answer, a thought, a call.

use std::slice::from_ref;

use super::Expected;
use super::pieces::Outlet;
use crate::Tokenizer;
use crate::call::{Attempt, Reader, Start, Then};
use crate::dialect::cursor::{Cursor, Halt, Read};
use crate::dialect::pattern::{Pattern, is_mark};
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
    /// where its section closes at the end of a line or before another, unless it `quotes_a_call`, whose close that may be.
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
        self.expected.thoughts_of(self.dialect)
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
        let may_be_marker = !next.is_whitespace() || after == After::MessageStart;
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
            self.outlet.end_message();
            return Ok(Some(Place::MESSAGE_START));
        }
        if let Some(thoughts) = thoughts
            && may_open
            && self.may_think(after)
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

    /// Once an answer has begun, a marker that it can show is only mentioned.
    fn may_think(&self, after: After) -> bool {
        self.sees_a_special_token() || !self.outlet.has_content() || after == After::Call
    }

    fn sees_a_special_token(&self) -> bool {
        self.cursor.rest.starts_with(|next| self.is_special(next))
    }

    fn start_of_a_call(&self, after: After) -> Read<Option<Start>> {
        let calls = &self.dialect.calls;
        let is_enforced = self.reader().is_enforced;
        let is_quoted = self.outlet.is_in_code() && !self.sees_a_special_token() && !is_enforced;
        if self.expected.tools.is_empty() || is_quoted {
            return Ok(None);
        }
        if self.cursor.sees(&calls.opens)? {
            return Ok(Some(Start::Section));
        }
        // A grammar holds only what follows the opening marker, if the format has one.
        if !calls.bare || (is_enforced && !calls.opens[0].is_blank()) {
            return Ok(None);
        }
        let is_bare = if calls.heads.is_empty() {
            !self.outlet.has_content() && self.cursor.rest.starts_with(['{', '['])
        } else {
            after != After::Text && self.cursor.sees(&calls.heads)?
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
        if !next.is_whitespace() && self.ends_thought()? {
            self.outlet.end_thought();
            *self.place = Place::MESSAGE_START;
            return Ok(());
        }
        let mut end = self.cursor;
        end.take()?;
        let may_call = !self.expected.tools.is_empty() && self.dialect.turn().is_none() && !next.is_whitespace();
        if may_call && let Some(after) = self.after_calls()? {
            // Models sometimes call a tool without closing their thought. Any other call there is only thought about.
            if after.has_stopped()? {
                *self.place = Place::Call { start: Start::Section };
                return Ok(());
            }
            end = after;
        }
        self.outlet.reasoning(&self.dialect.marks.spell(self.cursor.until(end)));
        self.cursor = end;
        Ok(())
    }

    /// Whether the thought ends at the cursor. If so, its closing marker is taken.
    fn ends_thought(&mut self) -> Read<bool> {
        let thoughts = self.thoughts().expect("only a dialect with thoughts leads here");
        let mut after = self.cursor;
        if after.eat_pattern(&thoughts.close)?.is_none() {
            // Where a reply has several messages, the next one ends a thought that was not closed.
            let is_marker = self.dialect.turn().is_some() && self.sees_a_special_token();
            return Ok(is_marker && (after.sees(from_ref(&thoughts.turn))? || after.sees(&thoughts.answer_opens)?));
        }
        // A close among the words of a line is only mentioned, if another follows.
        let can_be_shown = !self.sees_a_special_token();
        let is_among_words = can_be_shown && self.outlet.is_within_a_line_of_thought() && after.is_after_a_word()?;
        if is_among_words && !self.reader().is_enforced && has_later(after, &thoughts.close)? {
            return Ok(false);
        }
        self.cursor = after;
        Ok(true)
    }

    /// The place after the run of sound calls that starts at the cursor, if one does.
    fn after_calls(&self) -> Read<Option<Cursor<'a>>> {
        let mut ahead = self.cursor;
        let mut found = None;
        let mut then = Then::SectionEnd;
        while then == Then::NextCall || ahead.sees(&self.dialect.calls.opens)? {
            let start = if then == Then::NextCall { Start::Later } else { Start::Section };
            let whole = match self.reader().read(ahead, start).outcome {
                Err(Halt::Unclear) => break,
                outcome => outcome?,
            };
            ahead.rest = &ahead.rest[whole.length..];
            then = whole.then;
            found = Some(ahead);
        }
        Ok(found)
    }

    fn call(&mut self, start: Start) -> Read<()> {
        let Attempt { name, arguments, outcome } = self.reader().read(self.cursor, start);
        match outcome {
            Ok(whole) => {
                self.cursor.rest = &self.cursor.rest[whole.length..];
                self.outlet.whole_call(&name, arguments);
                *self.place = if whole.then == Then::NextCall {
                    Place::Call { start: Start::Later }
                } else {
                    Place::Answer(After::Call)
                };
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
        if !self.cursor.rest.starts_with(char::is_whitespace) {
            if self.cursor.sees(self.dialect.turn().map_or(&[], from_ref))? {
                *self.place = Place::Answer(After::Text);
                return Ok(());
            }
            let mut ahead = self.cursor;
            let is_closed = !quotes_a_call && ahead.eat_any(from_ref(&calls.close))?.is_some();
            if is_closed && (ahead.peek()? == Some('\n') || ahead.sees(&calls.opens)?) {
                self.outlet.show(&self.dialect.marks.spell(self.cursor.until(ahead)));
                self.cursor = ahead;
                *self.place = Place::Answer(After::Text);
                return Ok(());
            }
            *self.place = Place::Unclear { quotes_a_call: quotes_a_call || self.cursor.sees(&calls.opens)? };
        }
        let text = self.take_spelled()?;
        self.outlet.show(&text);
        Ok(())
    }
}

/// Whether a pattern stands anywhere from here to the reply's end.
fn has_later(mut ahead: Cursor, pattern: &Pattern) -> Read<bool> {
    while let Some(next) = ahead.peek()? {
        if pattern.may_start_with(next) && ahead.sees(from_ref(pattern))? {
            return Ok(true);
        }
        ahead.take()?;
    }
    Ok(false)
}
