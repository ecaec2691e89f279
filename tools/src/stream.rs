//! A reply, as it is made.

use hipc_dispatch::Generated;
use hipc_runtime::Event;
use hipc_text::Said;

use crate::error::Error;

/// A new token, and the text that has become certain with it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Piece {
    /// Absent in a last piece that only gives up text which was held back.
    pub token: Option<u32>,
    /// Whole characters, and nothing that may yet become the stop text. Empty if the checkpoint has no tokenizer.
    pub text: String,
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended it, or the stop text came.
    Stop,
    /// The limit on new tokens was reached, or the context is full.
    Length,
}

/// The pieces of a reply. The model runs only while the next is asked for, and dropping the stream ends the reply.
pub struct Stream<'a> {
    events: hipc_runtime::Stream<'a>,
    finish: Option<Finish>,
}

impl<'a> Stream<'a> {
    pub(crate) fn new(events: hipc_runtime::Stream<'a>) -> Self {
        Self { events, finish: None }
    }

    /// Known once the last piece has been taken, unless the reply failed.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    fn end(&mut self, generated: &Generated) {
        self.finish = Some(match generated.finish {
            hipc_dispatch::Finish::Stop => Finish::Stop,
            hipc_dispatch::Finish::Length => Finish::Length,
        });
    }
}

impl Iterator for Stream<'_> {
    type Item = Result<Piece, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        match self.events.next()? {
            Ok(Event::Token { id, said: Said { content: text, .. } }) => {
                // If this is the last piece, the finish must be known with it.
                if let Some(generated) = self.events.take_silent_end() {
                    self.end(&generated);
                }
                Some(Ok(Piece { token: Some(id), text }))
            }
            Ok(Event::End { said: Said { content: text, .. }, generated }) => {
                self.end(&generated);
                (!text.is_empty()).then_some(Ok(Piece { token: None, text }))
            }
            Err(error) => Some(Err(Error(error))),
        }
    }
}
