//! One request on its way through the scheduler.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use hipc_ir::table::NOT_FINITE;

use super::{Finish, Generated, Request, RequestId, Round, Token};
use crate::{Engine, Error, Result};

/// A request and its reply so far. It outlives its sequence if it is preempted.
pub(super) struct Job {
    pub id: RequestId,
    /// Its prompt has moved to `tokens`.
    pub request: Request,
    /// The prompt, and then the reply so far.
    pub tokens: Vec<u32>,
    /// The prompt's length.
    pub prompt: usize,
    /// The prompt's tokens that did not have to run. It is known once the job has first started.
    pub cached: Option<usize>,
    pub rounds: Vec<Round>,
    submitted: Instant,
    /// The time from its submission to its first sample.
    prefill: Option<Duration>,
}

/// What a batch has given a job.
pub(super) struct Sampled<'a> {
    pub tokens: &'a [u32],
    /// What the second row was fed, the third, and so on. A sample counts only while these equal the samples before it.
    pub assumed: &'a [u32],
    /// One row for each token, if the job wants them.
    pub logits: &'a [f32],
}

impl Sampled<'_> {
    /// A row's sample, with its log-probability and so many of the likeliest tokens if those are asked for.
    fn token(&self, row: usize, logprobs: Option<usize>) -> Token {
        let id = self.tokens[row];
        let Some(count) = logprobs else { return Token { id, logprob: None, likeliest: Vec::new() } };
        let width = self.logits.len() / self.tokens.len();
        Token::scored(id, &self.logits[row * width..][..width], count)
    }
}

impl Job {
    pub fn new(id: RequestId, mut request: Request) -> Self {
        let tokens = std::mem::take(&mut request.prompt);
        let submitted = Instant::now();
        Self { id, request, prompt: tokens.len(), tokens, cached: None, rounds: Vec::new(), submitted, prefill: None }
    }

    pub fn reply(&self) -> &[u32] {
        &self.tokens[self.prompt..]
    }

    /// Its last token. It always has one, since an empty prompt is refused.
    pub fn newest(&self) -> u32 {
        self.tokens[self.tokens.len() - 1]
    }

    /// The tokens that may come from a saved prefix. The last one must run, for its logits.
    pub fn reusable(&self) -> &[u32] {
        &self.tokens[..self.tokens.len() - 1]
    }

    /// New tokens that it may still have.
    pub fn remaining(&self) -> usize {
        self.request.new_tokens - self.reply().len()
    }

    /// Adds the samples that count to the reply, and says how it has ended, if it has.
    pub fn take(
        &mut self,
        engine: &Engine,
        sampled: Sampled,
        each: &mut dyn FnMut(RequestId, Token) -> ControlFlow<()>,
    ) -> Result<Option<Finish>> {
        if self.prefill.is_none() {
            self.prefill = Some(self.submitted.elapsed());
        }
        if self.remaining() == 0 {
            return Ok(Some(Finish::Length));
        }
        for (row, &id) in sampled.tokens.iter().enumerate() {
            if id == NOT_FINITE {
                return Err(Error::NotFinite(self.tokens.len() - 1));
            }
            self.tokens.push(id);
            if self.request.stop_tokens.contains(&id) {
                return Ok(Some(Finish::Stop));
            }
            let token = sampled.token(row, self.request.logprobs);
            if each(self.id, token).is_break() {
                return Ok(Some(Finish::Stop));
            }
            if self.remaining() == 0 || self.tokens.len() > engine.context() {
                return Ok(Some(Finish::Length));
            }
            // A head may score more tokens than the model can read.
            engine.admit_after(0, &[id])?;
            // The next row's sample counts only if that row was fed this token.
            if sampled.assumed.get(row) != Some(&id) {
                break;
            }
        }
        Ok(None)
    }

    pub fn end(mut self, finish: Finish) -> Generated {
        let tokens = self.tokens.split_off(self.prompt);
        let prefill = self.prefill.unwrap_or_default();
        let decode = self.submitted.elapsed() - prefill;
        Generated { tokens, finish, cached: self.cached.unwrap_or(0), rounds: self.rounds, prefill, decode }
    }
}
