//! One request on its way through the scheduler.

use std::time::{Duration, Instant};

use hipc_ir::table::NOT_FINITE;

use super::{Each, Finish, Generated, Request, RequestId, Round, Token, TokenKind};
use crate::state::PictureRows;
use crate::{Engine, Error, Result};

/// A request and its reply so far. It outlives its sequence if it is preempted.
pub(super) struct Job {
    pub id: RequestId,
    /// Its prompt has moved to `tokens`.
    pub request: Request,
    /// The prompt, and then the reply so far. A picture's rows have its marks.
    pub tokens: Vec<u32>,
    /// The rows of each of the request's pictures.
    pub pictures: Vec<PictureRows>,
    /// The prompt's length.
    pub prompt: usize,
    /// The prompt's tokens that did not have to run. It is known once the job has first started.
    pub cached: Option<usize>,
    pub rounds: Vec<Round>,
    /// The rows of its prompt whose logits have scored the token after them.
    pub scored: usize,
    submitted: Instant,
    /// The time from its submission to its first sample.
    prefill: Option<Duration>,
}

impl Job {
    pub fn new(id: RequestId, mut request: Request, pictures: Vec<PictureRows>) -> Self {
        let tokens = std::mem::take(&mut request.prompt);
        let submitted = Instant::now();
        Self {
            id,
            request,
            prompt: tokens.len(),
            tokens,
            pictures,
            cached: None,
            rounds: Vec::new(),
            scored: 0,
            submitted,
            prefill: None,
        }
    }

    pub fn reply(&self) -> &[u32] {
        &self.tokens[self.prompt..]
    }

    /// Its last token. It always has one, since an empty prompt is refused.
    pub fn newest(&self) -> u32 {
        self.tokens[self.tokens.len() - 1]
    }

    /// The tokens that may come from a saved prefix. Those whose logits are still wanted must run.
    pub fn reusable(&self) -> &[u32] {
        let first_wanted = if self.is_scoring() { self.scored } else { self.tokens.len() - 1 };
        &self.tokens[..first_wanted]
    }

    /// New tokens that it may still have.
    pub fn remaining(&self) -> usize {
        self.request.new_tokens - self.reply().len()
    }

    /// Whether some of its prompt's tokens have yet to be scored.
    pub fn is_scoring(&self) -> bool {
        self.request.scores_prompt && self.scored + 1 < self.prompt
    }

    /// The tokens that its constraint allows next, if it has one and that rules any out.
    pub fn allowed(&mut self) -> Result<Option<Vec<u32>>> {
        let Some(constraint) = self.request.constraint.as_mut() else { return Ok(None) };
        constraint.allowed(&self.tokens[self.prompt..]).map_err(Error::Usage)
    }

    /// Scores the next token of its prompt, by the logits of the row before it.
    pub fn score(&mut self, logits: &[f32]) -> Result<Token> {
        if !logits.iter().all(|logit| logit.is_finite()) {
            return Err(Error::NotFinite(self.scored));
        }
        self.scored += 1;
        let id = self.tokens[self.scored];
        if id as usize >= logits.len() {
            return Err(Error::Token { token: id, vocabulary: logits.len() });
        }
        Ok(Token { kind: TokenKind::Prompt, ..Token::scored(id, logits, self.request.logprobs.unwrap_or(0)) })
    }

    /// Adds a sample to the reply, and says how that has ended, if it has. `logits` are read only for log-probabilities.
    pub fn take(&mut self, engine: &Engine, id: u32, logits: &[f32], each: Each) -> Result<Option<Finish>> {
        if self.prefill.is_none() {
            self.prefill = Some(self.submitted.elapsed());
        }
        if self.remaining() == 0 {
            return Ok(Some(Finish::Length));
        }
        if id == NOT_FINITE {
            return Err(Error::NotFinite(self.tokens.len() - 1));
        }
        self.tokens.push(id);
        let token = match self.request.logprobs {
            Some(count) => Token::scored(id, logits, count),
            None => Token { id, kind: TokenKind::Reply, logprob: None, likeliest: Vec::new() },
        };
        if self.request.stop_tokens.contains(&id) {
            if self.request.scores_prompt {
                _ = each(self.id, Token { kind: TokenKind::Stop, ..token });
            }
            return Ok(Some(Finish::Stop));
        }
        if each(self.id, token).is_break() {
            return Ok(Some(Finish::Stop));
        }
        if self.remaining() == 0 || self.tokens.len() > engine.context() {
            return Ok(Some(Finish::Length));
        }
        // A head may score more tokens than the model can read.
        engine.admit_after(0, &[id])?;
        Ok(None)
    }

    pub fn end(mut self, finish: Finish) -> Generated {
        let tokens = self.tokens.split_off(self.prompt);
        let prefill = self.prefill.unwrap_or_default();
        let decode = self.submitted.elapsed() - prefill;
        Generated { tokens, finish, cached: self.cached.unwrap_or(0), rounds: self.rounds, prefill, decode }
    }
}
