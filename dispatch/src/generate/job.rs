//! One request on its way through the scheduler.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use hipc_ir::table::NOT_FINITE;

use super::{Finish, Generated, Request, RequestId, Round, Token};
use crate::{Engine, Error, Result};

pub(super) struct Job {
    pub id: RequestId,
    /// Its prompt has moved to `tokens`.
    pub request: Request,
    /// The prompt, and then the reply so far.
    pub tokens: Vec<u32>,
    pub prompt: usize,
    /// Known once it has first started.
    pub cached: Option<usize>,
    pub rounds: Vec<Round>,
    submitted: Instant,
    prefill: Option<Duration>,
}

/// What a step has given a job.
pub(super) struct Sampled<'a> {
    pub tokens: &'a [u32],
    /// What the second row was fed, the third, and so on. A sample counts only while these equal the samples before it.
    pub assumed: &'a [u32],
    /// One row for each token, if the job wants them.
    pub logits: &'a [f32],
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
        self.prefill = self.prefill.or(Some(self.submitted.elapsed()));
        if self.remaining() == 0 {
            return Ok(Some(Finish::Length));
        }
        for (row, &id) in sampled.tokens.iter().enumerate() {
            if id == NOT_FINITE {
                return Err(Error::NotFinite(self.tokens.len() - 1));
            }
            self.tokens.push(id);
            let width = sampled.logits.len() / sampled.tokens.len();
            let token = || match self.request.logprobs {
                Some(count) => Token::scored(id, &sampled.logits[row * width..][..width], count),
                None => Token { id, logprob: None, likeliest: Vec::new() },
            };
            if self.request.stop_tokens.contains(&id) || each(self.id, token()).is_break() {
                return Ok(Some(Finish::Stop));
            }
            if self.remaining() == 0 || self.tokens.len() > engine.context() {
                return Ok(Some(Finish::Length));
            }
            // A head may score more tokens than the model can read.
            engine.admit_after(0, &[id])?;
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
