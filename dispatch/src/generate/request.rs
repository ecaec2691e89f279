//! What is asked of the scheduler, and what comes back.

use std::time::Duration;

use super::PlacedPicture;
use crate::Sampling;

/// A prompt, and how its reply is to be made.
pub struct Request {
    pub prompt: Vec<u32>,
    /// In the order of their places.
    pub pictures: Vec<PlacedPicture>,
    /// How many of the prompt's tokens a later prompt will likely start with. A point to resume from is saved there.
    pub settled: usize,
    pub sampling: Sampling,
    /// The most tokens that the reply may have.
    pub new_tokens: usize,
    pub stop_tokens: Vec<u32>,
    /// Asks for each token's log-probability, and for this many of the likeliest.
    pub logprobs: Option<usize>,
    /// Asks the same of every token of the prompt but the first. None of it can then come from a saved prefix.
    pub scores_prompt: bool,
    /// An earlier request with the same prompt. This one starts when that prompt has run, and so shares it.
    pub follows: Option<RequestId>,
    pub constraint: Option<Box<dyn Constraint>>,
}

impl Request {
    pub fn new(prompt: Vec<u32>, sampling: Sampling, new_tokens: usize) -> Self {
        Self {
            prompt,
            pictures: Vec::new(),
            settled: 0,
            sampling,
            new_tokens,
            stop_tokens: Vec::new(),
            logprobs: None,
            scores_prompt: false,
            follows: None,
            constraint: None,
        }
    }
}

/// Limits what a reply may say, token by token.
pub trait Constraint: Send {
    /// One bit for each token that may follow, or nothing if any may. Missing words are 0. The reply only ever grows, but
    /// the same one may come twice.
    fn allowed(&mut self, reply: &[u32]) -> Result<Option<Vec<u32>>, String>;
}

/// Names a request among those of one scheduler.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(pub(super) u64);

/// One token of a reply, or of a prompt that is scored.
///
/// Log-probabilities are those of the model's own logits, before any penalty, temperature or filter.
#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub id: u32,
    pub kind: TokenKind,
    pub logprob: Option<f32>,
    /// Tokens with their log-probabilities, the likeliest first.
    pub likeliest: Vec<(u32, f32)>,
}

/// What a token is to its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    Prompt,
    Reply,
    /// It has ended the reply. Only a request that scores its prompt is shown this one.
    Stop,
}

impl Token {
    /// A token with its log-probability, and with the `count` likeliest in its row of logits.
    pub(super) fn scored(id: u32, logits: &[f32], count: usize) -> Self {
        let best = logits.iter().copied().fold(f32::MIN, f32::max);
        let total: f64 = logits.iter().map(|logit| f64::from((logit - best).exp())).sum();
        let log_total = total.ln() as f32;
        let logprob_of = |logit: f32| logit - best - log_total;

        let mut likeliest = Vec::<(u32, f32)>::new();
        for (token, &logit) in (0..).zip(logits) {
            let logprob = logprob_of(logit);
            let beats_the_last = likeliest.last().is_some_and(|&(_, last)| last < logprob);
            if likeliest.len() < count || beats_the_last {
                let place = likeliest.partition_point(|&(_, known)| known >= logprob);
                likeliest.insert(place, (token, logprob));
                likeliest.truncate(count);
            }
        }
        Self { id, kind: TokenKind::Reply, logprob: Some(logprob_of(logits[id as usize])), likeliest }
    }
}

/// Why a reply has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// A stop token came, or the caller broke off.
    Stop,
    /// The limit on new tokens was reached, or the context is full.
    Length,
}

/// One forward of the target over a drafter's tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Round {
    pub drafted: Vec<u32>,
    /// How many of them the reply has.
    pub accepted: usize,
}

/// A reply that has ended, and how it was made.
#[derive(Clone, Debug)]
pub struct Generated {
    /// With the stop token, if one ended it.
    pub tokens: Vec<u32>,
    pub finish: Finish,
    /// The prompt's tokens that did not have to run.
    pub cached: usize,
    /// Empty without a drafter.
    pub rounds: Vec<Round>,
    /// From the request's submission until its first token.
    pub prefill: Duration,
    /// From there to its end.
    pub decode: Duration,
}

/// Requests that may run at once, and points that are kept for later requests to resume from.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub running: usize,
    pub prefixes: usize,
}

impl Capacity {
    pub const ONE: Self = Self { running: 1, prefixes: 0 };
    /// A template may rewrite the last reply, so the point before it is kept as well as its end.
    pub const CHAT: Self = Self { running: 1, prefixes: 2 };

    /// What its engine's settings must allow.
    pub fn sequences(self) -> usize {
        self.running + self.prefixes
    }
}

/// What a scheduler holds at the moment, and what it has done so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stats {
    pub running: usize,
    pub waiting: usize,
    pub prefixes: usize,
    pub pages: usize,
    pub free_pages: usize,
    /// Those that only saved prefixes hold.
    pub cached_pages: usize,
    // The rest count from the start.
    pub preemptions: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub generated_tokens: u64,
    /// Those that the tower has run on.
    pub pictures: u64,
    pub drafted: u64,
    pub accepted: u64,
}
