//! What each running request keeps of a batch that has run.

use std::time::Duration;

use super::turns::Turn;
use super::{Each, Ending, Finish, Round, Running, Scheduler};
use crate::{Result, Want};

/// One turn's rows in a batch that has run.
#[derive(Clone, Copy)]
struct Rows<'a> {
    /// The turn's place in the batch.
    order: usize,
    logits: &'a [f32],
    /// It is 0 if the logits have stayed on the device.
    width: usize,
}

impl<'a> Rows<'a> {
    fn logits(self, row: usize) -> &'a [f32] {
        &self.logits[row * self.width..][..self.width]
    }
}

impl Scheduler {
    /// Gives each request its samples and commits its rows. Gives those that have ended.
    pub(super) fn settle(&mut self, turns: &[Turn], took: Duration, each: Each) -> Result<Vec<Ending>> {
        self.time_round(turns, took);
        // Logits leave the device only if the host needs them. Otherwise each row of them is empty.
        let is_read = turns.iter().any(|turn| self.reads_logits(turn));
        let logits = if is_read { self.engine.logits()? } else { Vec::new() };
        let width = if is_read { self.engine.state.shape.vocabulary } else { 0 };

        let mut endings = Vec::new();
        let mut row = 0;
        for (nth, turn) in turns.iter().enumerate() {
            let wanted = turn.order(&self.running).wanted();
            let own = Rows { order: nth, logits: &logits[row * width..][..wanted * width], width };
            row += wanted;
            let outcome = match turn.want {
                Want::Nothing => Ok(None),
                _ if turn.scores => self.take_scores(turn, own, each),
                _ => self.take_samples(turn, own, each),
            };
            if let Some(outcome) = outcome.transpose() {
                endings.push(Ending { at: turn.at, outcome });
            } else if !turn.is_ahead() {
                self.save_if_due(turn.at)?;
            }
        }
        Ok(endings)
    }

    fn reads_logits(&self, turn: &Turn) -> bool {
        let wants_logprobs = turn.want != Want::Nothing && self.running[turn.at].job.request.logprobs.is_some();
        wants_logprobs || turn.scores || self.samples_on_the_host(turn)
    }

    /// What a constraint allows in a row depends on the drafts before it, which the host learns only after the batch. So
    /// such a turn runs with no mask, and the host samples each row again with its own.
    pub(super) fn samples_on_the_host(&self, turn: &Turn) -> bool {
        turn.is_ahead() && self.running[turn.at].job.request.constraint.is_some()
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

    /// Scores a part of a prompt. If that is its end, the last row's sample starts the reply.
    fn take_scores(&mut self, turn: &Turn, rows: Rows, each: Each) -> Result<Option<Finish>> {
        let running = &mut self.running[turn.at];
        let job = &mut running.job;
        // After a preemption, rows run again that have been scored already.
        let first_position = self.engine.length(&running.sequence) - turn.tokens.len();
        let mut row = (job.scored - first_position).min(turn.tokens.len());
        while row < turn.tokens.len() && job.is_scoring() {
            let token = job.score(rows.logits(row))?;
            if each(job.id, token).is_break() {
                return Ok(Some(Finish::Stop));
            }
            row += 1;
        }
        if row == turn.tokens.len() {
            return Ok(None);
        }
        let sample = self.engine.batch.samples(&self.engine.state, rows.order)[row];
        let outcome = job.take(&self.engine, sample, rows.logits(row), each);
        self.totals.generated_tokens += job.reply().len() as u64;
        running.decodes = true;
        outcome
    }

    /// Adds a turn's samples to its reply, for as long as each is what the next row was fed, which `assumed` has.
    fn extend_reply(&mut self, turn: &Turn, rows: Rows, assumed: &[u32], each: Each) -> Result<Option<Finish>> {
        let on_the_host = self.samples_on_the_host(turn);
        let Running { job, sequence, .. } = &mut self.running[turn.at];
        let engine = &mut self.engine;
        for row in 0..=assumed.len() {
            let sample = if on_the_host {
                engine.state.allow(sequence.0, job.allowed()?.as_deref());
                engine.batch.sample_again(&engine.state, rows.order, row, rows.logits(row))
            } else {
                engine.batch.samples(&engine.state, rows.order)[row]
            };
            let finish = job.take(engine, sample, rows.logits(row), each)?;
            if finish.is_some() || assumed.get(row) != Some(&sample) {
                return Ok(finish);
            }
        }
        Ok(None)
    }

    /// Gives a turn its samples, and commits the rows that led to those that count. Says how its request has ended, if it
    /// has.
    fn take_samples(&mut self, turn: &Turn, rows: Rows, each: Each) -> Result<Option<Finish>> {
        let Running { job, sequence, .. } = &self.running[turn.at];
        let before = job.tokens.len();
        // The first tentative row has the request's own newest token.
        let assumed = self.engine.state.tentative(sequence.0).get(1..).unwrap_or_default().to_vec();
        let outcome = self.extend_reply(turn, rows, &assumed, each);

        let Running { job, sequence, .. } = &self.running[turn.at];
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
