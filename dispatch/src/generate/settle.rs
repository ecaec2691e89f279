//! What each running request keeps of a batch that has run.

use std::ops::ControlFlow;
use std::time::Duration;

use super::job::Sampled;
use super::turns::Turn;
use super::{Ending, Finish, RequestId, Round, Running, Scheduler, Token};
use crate::{Result, Want};

impl Scheduler {
    /// Gives each request its samples and commits its rows. Gives those that have ended.
    pub(super) fn settle(
        &mut self,
        turns: &[Turn],
        took: Duration,
        each: &mut dyn FnMut(RequestId, Token) -> ControlFlow<()>,
    ) -> Result<Vec<Ending>> {
        self.time_round(turns, took);
        // Logits leave the device only for log-probabilities. Otherwise each row of them is empty.
        let is_scored = turns.iter().any(|turn| self.wants_logprobs(turn));
        let logits = if is_scored { self.engine.logits()? } else { Vec::new() };
        let width = if is_scored { self.engine.state.shape.vocabulary } else { 0 };

        let mut endings = Vec::new();
        let mut row = 0;
        for (nth, turn) in turns.iter().enumerate() {
            let wanted = turn.order(&self.running).wanted();
            if wanted > 0 {
                let own_logits = &logits[row * width..][..wanted * width];
                row += wanted;
                if let Some(outcome) = self.take_samples(nth, turn, own_logits, each).transpose() {
                    endings.push(Ending { at: turn.at, outcome });
                    continue;
                }
            }
            if wanted <= 1 {
                self.save_if_due(turn.at)?;
            }
        }
        Ok(endings)
    }

    fn wants_logprobs(&self, turn: &Turn) -> bool {
        turn.want != Want::Nothing && self.running[turn.at].job.request.logprobs.is_some()
    }

    /// Tells the pace what a round has cost. A batch that has a prompt in it says nothing of that.
    fn time_round(&mut self, turns: &[Turn], took: Duration) {
        let all_decode = turns.iter().all(|turn| self.running[turn.at].decodes);
        if !self.speculates() || !all_decode {
            return;
        }
        let drafts = turns.iter().map(|turn| turn.rows() - 1).max().unwrap_or(0);
        let rounds = 1 + turns.iter().map(|turn| turn.repeats).max().unwrap_or(0);
        self.pace.timed(turns.len(), drafts, took.as_secs_f64() / rounds as f64);
    }

    /// Gives the batch's `nth` turn its samples, and commits the rows that led to those that count. Says how its request
    /// has ended, if it has.
    fn take_samples(
        &mut self,
        nth: usize,
        turn: &Turn,
        logits: &[f32],
        each: &mut dyn FnMut(RequestId, Token) -> ControlFlow<()>,
    ) -> Result<Option<Finish>> {
        let Running { job, sequence, .. } = &mut self.running[turn.at];
        let before = job.tokens.len();
        // The first tentative row has the request's own newest token.
        let assumed = self.engine.state.tentative(sequence.0).get(1..).unwrap_or_default().to_vec();
        let tokens = self.engine.batch.samples(&self.engine.state, nth);
        let outcome = job.take(&self.engine, Sampled { tokens, assumed: &assumed, logits }, each);

        let new_tokens = job.tokens.len() - before;
        self.totals.generated_tokens += new_tokens as u64;
        if turn.is_ahead() {
            self.engine.state.commit(sequence.0, new_tokens);
        }
        if self.speculates() && self.running[turn.at].decodes {
            self.record_rounds(turn, assumed, before);
        }
        self.running[turn.at].decodes = true;
        outcome
    }

    /// Notes how a turn's drafts have fared. Its request had `before` tokens until this batch.
    fn record_rounds(&mut self, turn: &Turn, assumed: Vec<u32>, before: usize) {
        let job = &mut self.running[turn.at].job;
        let new = &job.tokens[before..];
        if turn.repeats > 0 {
            // Each token of a burst is a round with no drafts.
            job.rounds.extend(new.iter().map(|_| Round { drafted: Vec::new(), accepted: 0 }));
            return;
        }
        let accepted = assumed.iter().zip(new).take_while(|(draft, token)| draft == token).count();
        self.pace.judged(assumed.len().min(new.len()), accepted);
        self.totals.drafted += assumed.len() as u64;
        self.totals.accepted += accepted as u64;
        job.rounds.push(Round { drafted: assumed, accepted });
    }

    /// Saves a running request's sequence as a prefix, if it has just reached one of the lengths for that.
    fn save_if_due(&mut self, at: usize) -> Result<()> {
        let Running { sequence, saves, .. } = &self.running[at];
        if saves.contains(&self.engine.length(sequence)) {
            self.prefixes.snapshot(&mut self.engine, sequence)?;
        }
        Ok(())
    }
}
