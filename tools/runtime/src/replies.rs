//! The one loop that drives generation: tokens come from the scheduler, and become text until a stop ends the reply.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use hipc_dispatch::{
    Constraint, Finish, Generated, Picture, PlacedPicture, Request, RequestId, Sampling, Scheduler, Stats, Token,
    TokenKind,
};
use hipc_text::{Expected, Piece, Prompt, Reply};

use crate::text::Text;

/// All that decides one reply.
pub struct Ask {
    pub prompt: Prompt,
    /// One for each run of image rows that the prompt has.
    pub pictures: Vec<Arc<Picture>>,
    pub sampling: Sampling,
    /// The most new tokens.
    pub max_tokens: usize,
    /// What the reply's text is made of, and the strings that end it. It counts only with a tokenizer.
    pub expected: Expected,
    /// Whether the reply goes on past the model's stop tokens.
    pub ignores_stop_tokens: bool,
    /// Further tokens that end it, whatever that says.
    pub stop_tokens: Vec<u32>,
    /// Asks for each token's log-probability, and for this many of the likeliest.
    pub logprobs: Option<usize>,
    /// Asks the same of the prompt's tokens.
    pub scores_prompt: bool,
    /// An earlier reply to the same prompt, which this one shares.
    pub follows: Option<RequestId>,
    pub constraint: Option<Box<dyn Constraint>>,
}

impl Ask {
    /// Plain text, which ends before the first of `stops`.
    pub fn new(prompt: Prompt, sampling: Sampling, max_tokens: usize, stops: Vec<String>) -> Self {
        let expected = Expected { stops, ..Expected::default() };
        Self {
            prompt,
            pictures: Vec::new(),
            sampling,
            max_tokens,
            expected,
            ignores_stop_tokens: false,
            stop_tokens: Vec::new(),
            logprobs: None,
            scores_prompt: false,
            follows: None,
            constraint: None,
        }
    }

    /// What the scheduler needs of it.
    pub fn into_request(self, text: &Text) -> Request {
        let mut stop_tokens = self.stop_tokens;
        if !self.ignores_stop_tokens {
            stop_tokens.extend(text.stop_tokens());
        }
        assert_eq!(self.pictures.len(), self.prompt.image_rows.len(), "each run of image rows has its picture");
        let places = self.prompt.image_rows.iter().zip(self.pictures);
        Request {
            pictures: places.map(|(rows, picture)| PlacedPicture { start: rows.start, picture }).collect(),
            prompt: self.prompt.tokens,
            settled: self.prompt.settled,
            sampling: self.sampling,
            new_tokens: self.max_tokens,
            stop_tokens,
            scores_prompt: self.scores_prompt,
            follows: self.follows,
            logprobs: self.logprobs,
            constraint: self.constraint,
        }
    }
}

/// A new token of a reply, and what has become certain with it.
pub struct Output {
    pub token: Token,
    /// Whole characters, and nothing that may yet become a stop string. Empty if there is no tokenizer.
    pub pieces: Vec<Piece>,
}

/// The end of a reply that has not failed.
pub struct Ending {
    /// What was still held back.
    pub rest: Vec<Piece>,
    pub generated: Generated,
}

/// Why a reply has failed after it began.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Engine(hipc_dispatch::Error),
    /// The tokenizer could not decode a token.
    #[error(transparent)]
    Text(hipc_text::Error),
}

/// The text side of a reply that has not ended.
struct Reading<'a> {
    reply: Option<Reply<'a>>,
    fault: Option<hipc_text::Error>,
}

/// The replies that a runtime is working on. Dropping it ends them, and keeps what they have run for later prompts.
pub struct Replies<'a> {
    scheduler: &'a mut Scheduler,
    text: &'a Text,
    open: HashMap<RequestId, Reading<'a>>,
}

impl<'a> Replies<'a> {
    pub(crate) fn new(scheduler: &'a mut Scheduler, text: &'a Text) -> Self {
        Self { scheduler, text, open: HashMap::new() }
    }

    /// Queues a reply. It refuses at once what could never run.
    pub fn submit(&mut self, mut ask: Ask) -> hipc_dispatch::Result<RequestId> {
        let expected = std::mem::take(&mut ask.expected);
        let reply = self.text.tokenizer.as_ref().map(|tokenizer| Reply::new(tokenizer, &ask.prompt, expected));
        let id = self.scheduler.submit(ask.into_request(self.text))?;
        self.open.insert(id, Reading { reply, fault: None });
        Ok(id)
    }

    /// Ends a reply, and frees its pages at once.
    pub fn cancel(&mut self, id: RequestId) {
        self.open.remove(&id);
        self.scheduler.cancel(id);
    }

    pub fn is_idle(&self) -> bool {
        self.open.is_empty()
    }

    /// How many replies run at once.
    pub fn width(&self) -> usize {
        self.scheduler.capacity().running
    }

    pub fn stats(&self) -> Stats {
        self.scheduler.stats()
    }

    /// Whether every reply will fail until the model is loaded again.
    pub fn has_given_up(&mut self) -> bool {
        self.scheduler.engine().has_given_up()
    }

    /// See [`Scheduler::write_back`].
    pub fn write_back(&mut self) -> bool {
        self.scheduler.write_back()
    }

    /// Runs one batch. `each` is given every new token at once, and the replies that have ended come back.
    pub fn advance(&mut self, mut each: impl FnMut(RequestId, Output)) -> Vec<(RequestId, Result<Ending, Failure>)> {
        let ended = self.scheduler.advance(&mut |id, token| {
            let Some(reading) = self.open.get_mut(&id) else { return ControlFlow::Break(()) };
            if let Some(output) = reading.take(token) {
                each(id, output);
            }
            if reading.has_stopped() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        let end = |(id, outcome)| Some((id, self.open.remove(&id)?.end(outcome)));
        ended.into_iter().filter_map(end).collect()
    }
}

impl Drop for Replies<'_> {
    fn drop(&mut self) {
        for &id in self.open.keys() {
            self.scheduler.break_off(id);
        }
    }
}

impl Reading<'_> {
    /// Gives nothing for a token that cannot be decoded, which fails the reply.
    fn take(&mut self, token: Token) -> Option<Output> {
        let (TokenKind::Reply, Some(reply)) = (token.kind, &mut self.reply) else {
            return Some(Output { token, pieces: Vec::new() });
        };
        match reply.push(token.id) {
            Ok(pieces) => Some(Output { token, pieces }),
            Err(fault) => {
                self.fault = Some(fault);
                None
            }
        }
    }

    fn has_stopped(&self) -> bool {
        self.fault.is_some() || self.reply.as_ref().is_some_and(Reply::stopped)
    }

    fn end(self, outcome: hipc_dispatch::Result<Generated>) -> Result<Ending, Failure> {
        if let Some(fault) = self.fault {
            return Err(Failure::Text(fault));
        }
        let generated = outcome.map_err(Failure::Engine)?;
        let has_cut = generated.finish == Finish::Length;
        Ok(Ending { rest: self.reply.map(|reply| reply.finish(has_cut)).unwrap_or_default(), generated })
    }
}
