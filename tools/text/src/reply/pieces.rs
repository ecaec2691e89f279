//! What a reply gives out, and the last things that are held back: white space, and what may become a stop string.

use super::Expected;
use super::code::Code;
use crate::stops::Stops;

/// A call is held back until it is whole or has so many bytes of arguments. So a short one is never half given.
const HELD_ARGUMENTS: usize = 128;

/// A part of a reply that no later token can change.
#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Reasoning(String),
    Content(String),
    /// A call to this function begins. Its arguments follow, and then its end or its break.
    CallStart(String),
    /// A part of the call's JSON, which is valid only once the call has ended.
    Arguments(String),
    CallEnd,
    /// The call has proved unclear, or was cut short. All its text follows as content.
    CallBroken,
    /// The stop string that has ended the reply. It is the last piece.
    Stop(String),
}

/// A call that a model has made.
#[derive(Clone, Debug, PartialEq)]
pub struct MadeCall {
    pub name: String,
    /// The text of a JSON object, in which numbers have the model's own digits.
    pub arguments: String,
}

/// The pieces of a reply, put together.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Said {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<MadeCall>,
    pub stop: Option<String>,
}

impl FromIterator<Piece> for Said {
    fn from_iter<I: IntoIterator<Item = Piece>>(pieces: I) -> Self {
        let mut said = Self::default();
        said.extend(pieces);
        said
    }
}

impl Extend<Piece> for Said {
    fn extend<I: IntoIterator<Item = Piece>>(&mut self, pieces: I) {
        for piece in pieces {
            match piece {
                Piece::Reasoning(text) => self.reasoning += &text,
                Piece::Content(text) => self.content += &text,
                Piece::CallStart(name) => self.calls.push(MadeCall { name, arguments: String::new() }),
                Piece::Arguments(text) => self.calls.last_mut().expect("a call has begun").arguments += &text,
                Piece::CallEnd => {}
                Piece::CallBroken => _ = self.calls.pop(),
                Piece::Stop(text) => self.stop = Some(text),
            }
        }
    }
}

/// Where the sorted text of one reply goes.
pub(super) struct Outlet {
    pieces: Vec<Piece>,
    stops: Stops,
    reasoning: Trimmer,
    content: Trimmer,
    code: Code,
    /// Whether the content so far is that of an earlier message.
    is_between_messages: bool,
    may_call: bool,
    one_call: bool,
    /// Whether there has been a thought or a call.
    is_after_marker: bool,
    /// Whether a whole call has been read.
    called: bool,
    /// The arguments that have been given out, of a call that has begun.
    given: Option<String>,
}

impl Outlet {
    pub fn new(expected: &Expected) -> Self {
        Self {
            pieces: Vec::new(),
            stops: Stops::new(&expected.stops),
            reasoning: Trimmer::default(),
            content: Trimmer::default(),
            code: Code::default(),
            is_between_messages: false,
            may_call: !expected.tools.is_empty(),
            one_call: expected.one_call,
            is_after_marker: false,
            called: false,
            given: None,
        }
    }

    pub fn take(&mut self) -> Vec<Piece> {
        std::mem::take(&mut self.pieces)
    }

    pub fn has_stopped(&self) -> bool {
        self.stops.met().is_some() || (self.called && self.one_call)
    }

    pub fn has_content(&self) -> bool {
        self.content.started
    }

    pub fn reasoning(&mut self, text: &str) {
        let text = if self.reasoning.started { text } else { text.trim_start() };
        let text = self.reasoning.release(text);
        match self.pieces.last_mut() {
            _ if text.is_empty() => {}
            Some(Piece::Reasoning(last)) => *last += &text,
            _ => self.pieces.push(Piece::Reasoning(text)),
        }
    }

    /// Whether a space or a backtick is the last of the thought so far.
    pub fn is_within_a_line_of_thought(&self) -> bool {
        self.reasoning.held == " " || (self.reasoning.held.is_empty() && self.reasoning.last == Some('`'))
    }

    /// A later thought starts a new paragraph.
    pub fn end_thought(&mut self) {
        if self.reasoning.started {
            self.reasoning.held = "\n\n".to_owned();
        }
    }

    /// So does the content of a later message.
    pub fn end_message(&mut self) {
        self.is_between_messages = self.content.started;
        self.code = Code::default();
    }

    pub fn is_in_code(&self) -> bool {
        self.code.is_inside()
    }

    pub fn content(&mut self, text: &str) {
        if std::mem::take(&mut self.is_between_messages) {
            self.show("\n\n");
        }
        text.chars().for_each(|character| self.code.push(character));
        let text = if self.is_after_marker && !self.content.started { text.trim_start() } else { text };
        self.content.started |= !text.trim().is_empty();
        let text = self.stops.release(text);
        self.show(&text);
    }

    /// A special token in the content, which is not shown, but which a stop string may spell.
    pub fn hidden(&mut self, spelling: &str) {
        let text = self.stops.release_around(spelling);
        self.show(&text);
    }

    pub fn stop_at(&mut self, spelling: String) {
        self.end_content();
        self.stops.meet(spelling);
    }

    /// A thought or a call comes next.
    pub fn end_content(&mut self) {
        let held = self.stops.flush();
        self.show(&held);
        self.is_after_marker = true;
    }

    /// Adds content in which no stop string counts. Where a call may follow, white space at its end is held back.
    pub fn show(&mut self, text: &str) {
        let text = if self.may_call { self.content.release(text) } else { text.to_owned() };
        match self.pieces.last_mut() {
            _ if text.is_empty() => {}
            Some(Piece::Content(last)) => *last += &text,
            _ => self.pieces.push(Piece::Content(text)),
        }
    }

    /// The certain start of a call's arguments.
    pub fn unfinished_call(&mut self, name: &str, arguments: String) {
        let given = self.given.as_deref().unwrap_or_default();
        if arguments.len() >= HELD_ARGUMENTS && arguments.starts_with(given) {
            self.give(name, arguments);
        }
    }

    pub fn whole_call(&mut self, name: &str, arguments: String) {
        if self.given.as_ref().is_some_and(|given| !arguments.starts_with(given)) {
            self.break_call();
        }
        self.give(name, arguments);
        self.pieces.push(Piece::CallEnd);
        self.given = None;
        self.called = true;
    }

    pub fn break_call(&mut self) {
        if self.given.take().is_some() {
            self.pieces.push(Piece::CallBroken);
        }
    }

    fn give(&mut self, name: &str, arguments: String) {
        if self.given.is_none() {
            self.pieces.push(Piece::CallStart(name.to_owned()));
        }
        let new = &arguments[self.given.as_ref().map_or(0, String::len)..];
        if !new.is_empty() {
            self.pieces.push(Piece::Arguments(new.to_owned()));
        }
        self.given = Some(arguments);
    }

    pub fn finish(mut self) -> Vec<Piece> {
        self.end_content();
        if !self.called && !self.content.held.is_empty() {
            self.pieces.push(Piece::Content(self.content.held));
        }
        self.pieces.extend(self.stops.met().map(|stop| Piece::Stop(stop.to_owned())));
        self.pieces
    }
}

/// Holds white space back until other text follows it.
#[derive(Default)]
struct Trimmer {
    /// Whether there has been any text but white space.
    started: bool,
    held: String,
    /// The last character that it has given out.
    last: Option<char>,
}

impl Trimmer {
    fn release(&mut self, text: &str) -> String {
        let (solid, blank) = text.split_at(text.trim_end().len());
        if solid.is_empty() {
            self.held.push_str(blank);
            return String::new();
        }
        self.started = true;
        self.last = solid.chars().next_back();
        std::mem::replace(&mut self.held, blank.to_owned()) + solid
    }
}
