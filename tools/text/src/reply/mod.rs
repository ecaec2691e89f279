//! Sorts the tokens of a reply into reasoning, content and tool calls, as they come.
//!
//! Tokens become [marked text](crate::dialect::pattern), which waits until its meaning is certain. `places` reads it, and
//! `pieces` is what comes out. The white space around a thought or a call belongs to the template, and is dropped.

mod code;
mod expected;
mod pieces;
mod places;

pub use expected::{Answer, Expected, Tool};
use pieces::Outlet;
pub use pieces::{MadeCall, Piece, Said};
use places::{Place, Places};

use crate::dialect::Dialect;
use crate::dialect::cursor::{Cursor, End};
use crate::dialect::pattern::is_mark;
use crate::stream::Characters;
use crate::{Error, Prompt, Tokenizer};

/// Waiting text is read again from its start, so a long one is read only when it has grown by one part in so many.
const REREAD_SHARE: usize = 1024;

/// One reply that is being read.
pub struct Reply<'a> {
    tokenizer: &'a Tokenizer,
    /// Absent in plain text.
    dialect: Option<&'a Dialect>,
    expected: Expected,
    characters: Characters<'a>,
    /// Marked text that has yet to be sorted.
    waiting: String,
    /// Its length when it was last read.
    read_length: usize,
    place: Place,
    outlet: Outlet,
}

impl<'a> Reply<'a> {
    pub fn new(tokenizer: &'a Tokenizer, prompt: &Prompt, expected: Expected) -> Self {
        let dialect = (expected.thoughts || !expected.tools.is_empty()).then(|| tokenizer.dialect());
        let is_thinking = expected.thoughts && tokenizer.leaves_thought_open(prompt) == Some(true);
        let mut outlet = Outlet::new(&expected);
        if is_thinking {
            outlet.end_content();
        }
        Self {
            tokenizer,
            dialect,
            characters: Characters::new(tokenizer, &prompt.tokens),
            waiting: String::new(),
            read_length: 0,
            place: if is_thinking { Place::Thought } else { Place::MESSAGE_START },
            outlet,
            expected,
        }
    }

    /// Returns what is now certain.
    pub fn push(&mut self, token: u32) -> Result<Vec<Piece>, Error> {
        if self.stopped() {
            return Ok(Vec::new());
        }
        let mark = self.dialect.and_then(|dialect| dialect.marks.of_token(token));
        if mark.is_some() || self.tokenizer.is_special(token) {
            self.push_marker(token, mark);
        } else {
            let text = self.characters.push(token)?;
            self.push_text(&text);
        }
        if mark.is_some() || self.waiting.len() >= self.read_length + self.read_length / REREAD_SHARE {
            self.read(End::Open);
        }
        Ok(self.outlet.take())
    }

    /// Whether a stop string, or the one call that was allowed, has ended the reply.
    pub fn stopped(&self) -> bool {
        self.outlet.has_stopped()
    }

    /// Returns what was still held back. If a limit `has_cut` the reply, a call that is not closed is not read.
    pub fn finish(mut self, has_cut: bool) -> Vec<Piece> {
        self.flush();
        self.read(if has_cut { End::Cut } else { End::Stopped });
        self.outlet.finish()
    }

    /// A special token, or one that the dialect has a `mark` for.
    fn push_marker(&mut self, token: u32, mark: Option<char>) {
        let spelling = self.tokenizer.inner.id_to_token(token).unwrap_or_default();
        if self.expected.stops.contains(&spelling) {
            self.flush();
            self.read(End::Stopped);
            self.outlet.stop_at(spelling);
        } else if let Some(mark) = mark {
            self.flush();
            self.waiting.push(mark);
        } else if matches!(self.place, Place::Answer(_)) {
            self.outlet.hidden(&spelling);
        } else {
            // A thought or an argument that quotes a chat's markers must keep them.
            self.flush();
            self.push_text(&spelling);
        }
    }

    fn push_text(&mut self, text: &str) {
        let unmarked = |character| if is_mark(character) { char::REPLACEMENT_CHARACTER } else { character };
        match self.dialect {
            Some(_) => self.waiting.extend(text.chars().map(unmarked)),
            None => self.outlet.content(text),
        }
    }

    /// Gives up on an unfinished character, and writes what stands for it.
    fn flush(&mut self) {
        let rest = self.characters.flush();
        self.push_text(&rest);
    }

    /// Sorts as much of the waiting text as is certain.
    fn read(&mut self, end: End) {
        let Some(dialect) = self.dialect else { return };
        let mut places = Places {
            tokenizer: self.tokenizer,
            dialect,
            expected: &self.expected,
            cursor: Cursor { rest: &self.waiting, end },
            place: &mut self.place,
            outlet: &mut self.outlet,
        };
        places.read();
        self.read_length = places.cursor.rest.len();
        self.waiting.drain(..self.waiting.len() - self.read_length);
    }
}
