//! One reply with no tools, as an iterator.

use std::collections::VecDeque;
use std::path::Path;

use anyhow::Result;
use hipc_dispatch::Generated;
use hipc_text::Said;

use crate::load::blame;
use crate::replies::{Ask, Ending, Failure, Output, Replies};

/// What a [`Stream`] gives: any number of tokens, and then the end or a fault.
pub enum Event {
    /// A new token, and what has become certain with it.
    Token { id: u32, said: Said },
    /// With what was still held back.
    End { said: Said, generated: Generated },
}

/// The events of one reply. The model runs only while the next is asked for, and dropping the stream ends the reply.
pub struct Stream<'a> {
    replies: Replies<'a>,
    checkpoint: &'a Path,
    ready: VecDeque<Result<Event>>,
}

impl<'a> Stream<'a> {
    pub(crate) fn start(mut replies: Replies<'a>, ask: Ask, checkpoint: &'a Path) -> Result<Self> {
        replies.submit(ask).map_err(|error| blame(checkpoint, error))?;
        Ok(Self { replies, checkpoint, ready: VecDeque::new() })
    }

    /// Takes the end of the reply, if that is the next event and has no text. It runs nothing.
    pub fn take_silent_end(&mut self) -> Option<Generated> {
        let is_silent_end =
            |event: &mut Result<Event>| matches!(event, Ok(Event::End { said, .. }) if said.content.is_empty());
        match self.ready.pop_front_if(is_silent_end)? {
            Ok(Event::End { generated, .. }) => Some(generated),
            _ => None,
        }
    }

    /// The next event, or nothing once `is_interrupted` says so. That is asked before each batch, of a long prompt too.
    pub fn next_unless(&mut self, is_interrupted: impl Fn() -> bool) -> Option<Result<Event>> {
        while self.ready.is_empty() && !self.replies.is_idle() && !is_interrupted() {
            self.advance();
        }
        self.ready.pop_front()
    }

    fn advance(&mut self) {
        let ended = self.replies.advance(|_, Output { token, pieces }| {
            self.ready.push_back(Ok(Event::Token { id: token.id, said: Said::from_iter(pieces) }));
        });
        for (_, outcome) in ended {
            self.ready.push_back(match outcome {
                Ok(Ending { rest, generated }) => Ok(Event::End { said: Said::from_iter(rest), generated }),
                Err(Failure::Engine(error)) => Err(blame(self.checkpoint, error)),
                Err(Failure::Text(error)) => Err(error.into()),
            });
        }
    }
}

impl Iterator for Stream<'_> {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_unless(|| false)
    }
}
