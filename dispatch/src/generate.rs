//! The generation loop.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use crate::{Engine, Error, Feed, Result, Sequence, Want};

#[derive(Clone, Copy, Debug)]
pub struct Limits<'a> {
    pub new_tokens: usize,
    pub stop_tokens: &'a [u32],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// A stop token came, or the caller broke off.
    Stop,
    /// The limit on new tokens was reached, or the context is full.
    Length,
}

#[derive(Clone, Debug)]
pub struct Generated {
    /// With the stop token, if one ended it. The last token has not been fed to the sequence.
    pub tokens: Vec<u32>,
    pub finish: Finish,
    /// Until the first token, and from there on.
    pub prefill: Duration,
    pub decode: Duration,
}

impl Engine {
    /// Appends any number of tokens, in as many steps as they need, and samples the next.
    pub fn feed(&mut self, sequence: &Sequence, tokens: &[u32]) -> Result<u32> {
        self.admit(sequence, tokens)?;
        let (mut chunks, mut next) = (tokens.chunks(self.step_rows()).peekable(), None);
        while let Some(tokens) = chunks.next() {
            let want = if chunks.peek().is_some() { Want::Nothing } else { Want::Last };
            next = self.step(&[Feed { sequence, tokens, want }], false)?.first().copied();
        }
        next.ok_or_else(|| Error::Usage("the prompt has no tokens".into()))
    }

    /// Continues a prompt. `each` is given every new token but a stop token, and may end the run.
    pub fn generate(
        &mut self,
        sequence: &Sequence,
        prompt: &[u32],
        limits: Limits,
        mut each: impl FnMut(u32) -> ControlFlow<()>,
    ) -> Result<Generated> {
        let (started, mut tokens) = (Instant::now(), Vec::new());
        let mut next = self.feed(sequence, prompt)?;
        let prefill = started.elapsed();
        let mut finish = Finish::Length;
        while tokens.len() < limits.new_tokens {
            tokens.push(next);
            if limits.stop_tokens.contains(&next) || each(next).is_break() {
                finish = Finish::Stop;
                break;
            }
            if tokens.len() == limits.new_tokens || self.length(sequence) == self.context() {
                break;
            }
            next = self.feed(sequence, &[next])?;
        }
        Ok(Generated { tokens, finish, prefill, decode: started.elapsed() - prefill })
    }
}
