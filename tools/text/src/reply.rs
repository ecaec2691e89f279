//! Sorts the tokens of a reply into reasoning, content and tool calls, as they come.
//!
//! Markers count only as tokens, never as text that spells them. The white space around a thought or a call belongs to
//! the template, and is dropped.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::dialect::{Calls, Dialect};
use crate::stops::Stops;
use crate::stream::Characters;
use crate::{Call, Error, Prompt, Tokenizer, call};

/// A function that the model may call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tool {
    pub name: String,
    /// The JSON schema of its arguments.
    pub parameters: Value,
    /// Whether every call must fit all of the schema.
    pub strict: bool,
}

/// What a reply may say outside its thoughts and calls.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum Answer {
    #[default]
    Text,
    /// A value of this schema.
    Json(Value),
    /// Nothing, so it must call a tool.
    Absent,
}

/// What a reply is made of. The default is plain text.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Expected {
    /// Whether thoughts are told from the answer.
    pub thoughts: bool,
    pub answer: Answer,
    pub tools: Vec<Tool>,
    /// Whether the first call ends the reply.
    pub one_call: bool,
    /// Strings that end the reply when its content has one.
    pub stops: Vec<String>,
}

/// A part of a reply that no later token can change.
#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Reasoning(String),
    Content(String),
    Call(Call),
}

/// The part of a reply that the next token belongs to.
enum Place {
    Answer,
    /// After the marker of a thought, with the text that may still be its label.
    Label(String),
    Thought,
    /// The text so far, cut at each quote token.
    Call(Vec<String>),
}

/// One reply that is being read.
pub struct Reply<'a> {
    tokenizer: &'a Tokenizer,
    dialect: Dialect,
    expected: Expected,
    characters: Characters<'a>,
    place: Place,
    stops: Stops,
    reasoning: Trimmer,
    content: Trimmer,
    /// Whether there has been a thought or a call.
    marked: bool,
    /// Whether a whole call has been read.
    called: bool,
    /// What has become certain and is not yet returned.
    pieces: Vec<Piece>,
}

impl<'a> Reply<'a> {
    pub fn new(tokenizer: &'a Tokenizer, prompt: &Prompt, expected: Expected) -> Self {
        let dialect = expected.dialect(tokenizer);
        let left_open = dialect.thoughts.and_then(|thoughts| thoughts.left_open(prompt.generation_prompt()));
        let thinking = left_open == Some(true);
        Self {
            tokenizer,
            dialect,
            characters: Characters::new(tokenizer, &prompt.tokens),
            place: if thinking { Place::Thought } else { Place::Answer },
            stops: Stops::new(&expected.stops),
            expected,
            reasoning: Trimmer::default(),
            content: Trimmer::default(),
            marked: thinking,
            called: false,
            pieces: Vec::new(),
        }
    }

    /// Returns what is now certain. A call comes whole, with its last token.
    pub fn push(&mut self, token: u32) -> Result<Vec<Piece>, Error> {
        let Dialect { thoughts, calls } = self.dialect;
        match (&self.place, thoughts, calls) {
            _ if self.stopped() => {}
            (Place::Call(_), _, Some(calls)) if token == calls.close => self.enter(Place::Answer, true),
            (Place::Call(_), _, Some(calls)) if Some(token) == calls.quote => {
                self.flush();
                if let Place::Call(parts) = &mut self.place {
                    parts.push(String::new());
                }
            }
            // Models sometimes call a tool without closing their thought.
            (Place::Answer | Place::Label(_) | Place::Thought, _, Some(calls)) if token == calls.open => {
                self.enter(Place::Call(vec![String::new()]), false);
            }
            (Place::Answer, Some(thoughts), _) if token == thoughts.open => {
                self.enter(Place::Label(String::new()), false);
            }
            (Place::Label(_) | Place::Thought, Some(thoughts), _) if token == thoughts.close => {
                self.enter(Place::Answer, false);
            }
            _ => {
                let text = self.characters.push(token)?;
                self.write(&text);
            }
        }
        Ok(std::mem::take(&mut self.pieces))
    }

    /// Whether a stop string, or the one call that was allowed, has ended the reply.
    pub fn stopped(&self) -> bool {
        self.stops.met() || (self.called && self.expected.one_call)
    }

    /// Returns what was still held back. A call that was cut short becomes content, as a malformed one does.
    pub fn finish(mut self) -> Vec<Piece> {
        self.enter(Place::Answer, false);
        if !self.called && !self.content.held.is_empty() {
            self.pieces.push(Piece::Content(self.content.held));
        }
        self.pieces
    }

    /// Ends the current place and moves to `place`. `closed` says that a call has met its closing marker.
    fn enter(&mut self, place: Place, closed: bool) {
        self.flush();
        match (std::mem::replace(&mut self.place, place), self.dialect.calls) {
            (Place::Call(parts), Some(calls)) => self.end_call(calls, &parts, closed),
            (Place::Answer, _) => {
                let held = self.stops.flush();
                self.show(&held);
            }
            _ => {}
        }
        self.marked = true;
    }

    /// Reads the call in `parts`. One that is malformed or not `closed` is shown as content, with its markers.
    fn end_call(&mut self, calls: Calls, parts: &[String], closed: bool) {
        if closed && let Some(call) = call::read(calls, parts, &self.expected.tools) {
            self.called = true;
            self.pieces.push(Piece::Call(call));
            return;
        }
        let spell = |id: u32| self.tokenizer.inner.id_to_token(id).unwrap_or_default();
        let open = spell(calls.open);
        let close = if closed { spell(calls.close) } else { String::new() };
        let quote = calls.quote.map(spell).unwrap_or_default();
        self.show(&format!("{open}{}{close}", parts.join(&quote)));
    }

    /// Gives up on an unfinished character, and writes what stands for it.
    fn flush(&mut self) {
        let rest = self.characters.flush();
        self.write(&rest);
    }

    /// Adds text to the current place.
    fn write(&mut self, text: &str) {
        match &mut self.place {
            Place::Answer => {
                let text = if self.marked && !self.content.started { text.trim_start() } else { text };
                self.content.started |= !text.trim().is_empty();
                let text = self.stops.release(text);
                self.show(&text);
            }
            Place::Label(seen) => {
                seen.push_str(text);
                let label = self.dialect.thoughts.map_or("", |thoughts| thoughts.label);
                if seen.len() >= label.len() || !label.starts_with(seen.as_str()) {
                    let text = seen.strip_prefix(label).unwrap_or(seen).to_owned();
                    self.place = Place::Thought;
                    self.write(&text);
                }
            }
            Place::Thought => {
                let text = if self.reasoning.started { text } else { text.trim_start() };
                let text = self.reasoning.release(text);
                if !text.is_empty() {
                    self.pieces.push(Piece::Reasoning(text));
                }
            }
            Place::Call(parts) => {
                if let Some(part) = parts.last_mut() {
                    part.push_str(text);
                }
            }
        }
    }

    /// Adds text to the content. Where a call may follow, white space at its end is held back.
    fn show(&mut self, text: &str) {
        let text = if self.dialect.calls.is_some() { self.content.release(text) } else { text.to_owned() };
        if !text.is_empty() {
            self.pieces.push(Piece::Content(text));
        }
    }
}

impl Expected {
    /// The markers that count in this reply.
    pub(crate) fn dialect(&self, tokenizer: &Tokenizer) -> Dialect {
        let mut dialect = tokenizer.dialect;
        if !self.thoughts {
            dialect.thoughts = None;
        }
        if self.tools.is_empty() {
            dialect.calls = None;
        }
        dialect
    }
}

/// Holds white space back until other text follows it.
#[derive(Default)]
struct Trimmer {
    /// Whether there has been any text but white space.
    started: bool,
    held: String,
}

impl Trimmer {
    fn release(&mut self, text: &str) -> String {
        let (solid, blank) = text.split_at(text.trim_end().len());
        if solid.is_empty() {
            self.held.push_str(blank);
            return String::new();
        }
        self.started = true;
        std::mem::replace(&mut self.held, blank.to_owned()) + solid
    }
}
