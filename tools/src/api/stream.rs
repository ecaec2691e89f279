//! A reply, as it is made.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use hipc_dispatch::{RequestId, Scheduler};
use hipc_text::TextStream;

use super::Error;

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
    scheduler: &'a mut Scheduler,
    id: RequestId,
    text: Option<TextStream<'a>>,
    ready: VecDeque<Result<Piece, Error>>,
    finish: Option<Finish>,
}

impl<'a> Stream<'a> {
    pub(super) fn new(scheduler: &'a mut Scheduler, id: RequestId, text: Option<TextStream<'a>>) -> Self {
        Self { scheduler, id, text, ready: VecDeque::new(), finish: None }
    }

    /// Known once the last piece has been taken, unless the reply failed.
    pub fn finish(&self) -> Option<Finish> {
        self.finish.filter(|_| self.ready.is_empty())
    }

    fn advance(&mut self) {
        let Self { scheduler, text, ready, .. } = self;
        let ended = scheduler.advance(&mut |_, token| {
            let piece = text.as_mut().map_or(Ok(String::new()), |text| text.push(token.id));
            let goes_on = piece.is_ok() && !text.as_ref().is_some_and(TextStream::stopped);
            ready.push_back(piece.map(|text| Piece { token: Some(token.id), text }).map_err(Error::new));
            if goes_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        match ended.into_iter().next().map(|ended| ended.1) {
            Some(Ok(generated)) if ready.iter().all(Result::is_ok) => {
                let rest = text.take().map(TextStream::finish).filter(|rest| !rest.is_empty());
                ready.extend(rest.map(|text| Ok(Piece { token: None, text })));
                self.finish =
                    Some(if generated.finish == hipc_dispatch::Finish::Stop { Finish::Stop } else { Finish::Length });
            }
            Some(Err(error)) => ready.push_back(Err(Error::new(error))),
            _ => {}
        }
    }
}

impl Iterator for Stream<'_> {
    type Item = Result<Piece, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.ready.is_empty() && !self.scheduler.is_idle() {
            self.advance();
        }
        self.ready.pop_front()
    }
}

impl Drop for Stream<'_> {
    fn drop(&mut self) {
        self.scheduler.break_off(self.id);
    }
}
