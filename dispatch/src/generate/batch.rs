//! One step for all running requests: who gets which rows, and what each keeps of them.

use std::ops::ControlFlow;
use std::time::Duration;

use hipc_ir::graph::State;
use hipc_ir::limits::TENTATIVE;

use super::job::Sampled;
use super::{Finish, RequestId, Round, Running, Scheduler, Token};
use crate::state::{Keep, MOST_VERIFIED, Order};
use crate::{Probe, Result, Want};

/// Tokens that a GPU decodes between two waits of the host. A delta rule replays its log in each pass, so it gets half.
const BURST: usize = 8;
/// While others decode, prompts get one in so many of a step's rows.
const PREFILL_SHARE: usize = 4;

/// A running request's part in a step.
pub(super) struct Turn {
    /// Its place among the running.
    pub at: usize,
    tokens: Vec<u32>,
    want: Want,
    drafts: usize,
    repeats: usize,
}

impl Turn {
    fn order(&self, running: &[Running]) -> Order<'_> {
        let Self { at, ref tokens, want, drafts, repeats } = *self;
        let keep = if want == Want::All { Keep::Tentatively } else { Keep::All };
        Order { sequence: running[at].sequence.0, tokens, want, keep, drafts, repeats }
    }

    /// Whether it takes more pages than it must.
    pub fn is_ahead(&self) -> bool {
        self.want == Want::All
    }
}

impl Scheduler {
    fn speculates(&self) -> bool {
        self.engine.state.shape.drafts.is_some() || self.speculation.guess.is_some()
    }

    /// Decoding comes first, and prompts fill the rest. Without `ahead`, no row is tentative.
    pub(super) fn turns(&mut self, ahead: bool) -> Vec<Turn> {
        let mut turns = Vec::new();
        let batch_rows = self.engine.batch_rows();
        let decoding = Vec::from_iter((0..self.running.len()).filter(|&at| self.running[at].decodes).take(batch_rows));
        // Each may have as many rows as any other.
        let prompts = self.running.len() - decoding.len();
        let share = batch_rows.div_ceil(PREFILL_SHARE);
        let free = (batch_rows - if prompts > 0 { share } else { 0 }).min(MOST_VERIFIED.saturating_sub(prompts));
        let rows = (free / decoding.len().max(1)).clamp(1, TENTATIVE);
        let block = self.engine.state.block(0);
        let most = if block > rows {
            0
        } else if block > 0 {
            block - 1
        } else {
            rows - 1
        };
        let length = match self.speculation.length {
            _ if !ahead || !self.speculates() || decoding.is_empty() => 0,
            Some(length) => length.min(most),
            None => self.pace.choose(decoding.len(), most),
        };
        let burst = if ahead && length == 0 { self.burst() } else { 1 };
        for at in decoding {
            let job = &self.running[at].job;
            let room = self.engine.context() - job.tokens.len();
            let useful = if self.speculation.length.is_some() { room } else { room.min(job.remaining() - 1) };
            let mut tokens = job.tokens[job.tokens.len() - 1..].to_vec();
            let mut drafts = length.min(useful);
            drafts *= usize::from(job.request.constraint.is_none());
            if self.engine.state.shape.drafts.is_none()
                && let Some(guess) = self.speculation.guess.as_mut().filter(|_| drafts > 0)
            {
                let guessed = guess(&job.tokens, drafts).into_iter().take(std::mem::take(&mut drafts));
                tokens.extend(guessed.take_while(|&token| self.engine.admit_after(0, &[token]).is_ok()));
            }
            let repeats = (burst - 1).min(room);
            let want = if tokens.len() + drafts + repeats > 1 { Want::All } else { Want::Last };
            turns.push(Turn { at, tokens, want, drafts, repeats });
        }
        let taken: usize = turns.iter().map(|turn| turn.tokens.len() + turn.drafts).sum();
        let mut left = if turns.is_empty() { batch_rows } else { (batch_rows - taken).min(share) };
        for (at, running) in self.running.iter().enumerate().filter(|(_, running)| !running.decodes) {
            let known = self.engine.length(&running.sequence);
            let all = running.job.tokens.len();
            let end =
                running.saves.iter().copied().filter(|&save| save > known).fold(all.min(known + left), usize::min);
            let tokens = running.job.tokens[known..end].to_vec();
            let want = if end == all { Want::Last } else { Want::Nothing };
            left -= tokens.len();
            turns.extend((end > known).then_some(Turn { at, tokens, want, drafts: 0, repeats: 0 }));
        }
        turns
    }

    /// Tokens that the next step decodes for each request, if it has no drafts.
    fn burst(&self) -> usize {
        let compiler = self.engine.compiler();
        let jobs = || self.running.iter().map(|running| &running.job);
        let needs_host = compiler.graph.fetched() > 0
            || self.running.iter().any(|running| !running.decodes)
            || jobs().any(|job| job.request.constraint.is_some() || job.request.logprobs.is_some());
        if !compiler.options.target.is_gpu() || compiler.options.is_split() || needs_host {
            return 1;
        }
        let logs = compiler.graph.states.iter().any(|state| matches!(state, State::Matrices { .. }));
        // Near a reply's end it is a power of two, so that few graphs are captured.
        let longest = jobs().map(|job| job.remaining()).max().unwrap_or(1).max(1);
        (BURST >> u32::from(logs)).min(1 << longest.ilog2())
    }

    /// Gives the time that the step took, or nothing if the cache has too few pages for it.
    pub(super) fn run(&mut self, turns: &[Turn]) -> Result<Option<Duration>> {
        let orders = Vec::from_iter(turns.iter().map(|turn| turn.order(&self.running)));
        self.engine.run(&orders, false, Probe::None)
    }

    /// Gives each request its samples and commits its rows. Gives the places of those that have ended.
    pub(super) fn settle(
        &mut self,
        turns: &[Turn],
        took: Duration,
        each: &mut dyn FnMut(RequestId, Token) -> ControlFlow<()>,
    ) -> Result<Vec<(usize, Result<Finish>)>> {
        let speculates = self.speculates();
        let mut ended = Vec::new();
        let mut row = 0;
        if speculates && turns.iter().all(|turn| self.running[turn.at].decodes) {
            let most = |of: fn(&Turn) -> usize| turns.iter().map(of).max().unwrap_or(0);
            let seconds = took.as_secs_f64() / (1 + most(|turn| turn.repeats)) as f64;
            self.pace.timed(turns.len(), most(|turn| turn.tokens.len() + turn.drafts - 1), seconds);
        }
        let scored =
            turns.iter().any(|turn| turn.want != Want::Nothing && self.running[turn.at].job.request.logprobs.is_some());
        let (logits, width) =
            if scored { (self.engine.logits()?, self.engine.state.shape.vocabulary) } else { (Vec::new(), 0) };
        for (nth, turn) in turns.iter().enumerate() {
            let wanted = turn.order(&self.running).wanted();
            let Running { job, sequence, decodes, saves } = &mut self.running[turn.at];
            let engine = &mut self.engine;
            if wanted > 0 {
                let before = job.tokens.len();
                let assumed = engine.state.tentative(sequence.0).get(1..).unwrap_or_default().to_vec();
                let tokens = engine.step.samples(&engine.state, nth);
                let logits = &logits[row * width..][..wanted * width];
                let outcome = job.take(engine, Sampled { tokens, assumed: &assumed, logits }, each);
                let new = &job.tokens[before..];
                self.totals.generated_tokens += new.len() as u64;
                if turn.is_ahead() {
                    engine.state.commit(sequence.0, new.len());
                }
                if speculates && *decodes && turn.repeats > 0 {
                    job.rounds.extend(new.iter().map(|_| Round { drafted: Vec::new(), accepted: 0 }));
                } else if speculates && *decodes {
                    let accepted = assumed.iter().zip(new).take_while(|(draft, token)| draft == token).count();
                    self.pace.judged(assumed.len().min(new.len()), accepted);
                    self.totals.drafted += assumed.len() as u64;
                    self.totals.accepted += accepted as u64;
                    job.rounds.push(Round { drafted: assumed, accepted });
                }
                (*decodes, row) = (true, row + wanted);
                ended.extend(outcome.transpose().map(|outcome| (turn.at, outcome)));
            }
            if wanted <= 1
                && saves.contains(&engine.length(sequence))
                && ended.last().is_none_or(|last| last.0 != turn.at)
            {
                self.prefixes.snapshot(engine, sequence)?;
            }
        }
        Ok(ended)
    }
}
