//! Starts waiting requests, in order, each from the longest prefix that can be reused.

use super::job::Job;
use super::{Running, Scheduler};
use crate::state::Pages;
use crate::{Result, Sampling, Sequence};

/// Tokens that two prompts must share, beyond what could be reused, for a point to be saved where they part.
const WORTH_SAVING: usize = 16;

/// A new sequence that has a prompt's first tokens, which may be none.
pub(super) struct Opened {
    pub sequence: Sequence,
    /// The most that the prompt shares with any earlier one, even where no sequence can go on from there.
    pub shared: usize,
}

impl Scheduler {
    /// Starts requests until one has no place or does not fit.
    pub(super) fn start_waiting(&mut self) {
        while self.running.len() < self.capacity.running && self.next_fits() && !self.next_awaits_disk() {
            self.start_next();
        }
    }

    /// Whether a request waits, needs no prompt that is still running, and fits beside those that run, with a page for each to grow by.
    fn next_fits(&self) -> bool {
        let Some(job) = self.waiting.front() else { return false };
        if self.running.is_empty() {
            return true;
        }
        let is_awaited = |running: &Running| !running.decodes && job.request.follows == Some(running.job.id);
        if self.prefixes.is_on() && self.running.iter().any(is_awaited) {
            return false;
        }
        let holders = self.holders();
        let new_tokens = job.tokens.len() - self.prefixes.held(&self.engine, job.reusable(), &holders);
        let mut pools = self.engine.state.pages(&holders);
        pools.all(|pool| pool.held + self.pages_needed(pool, new_tokens) <= pool.all)
    }

    /// The further pages of one pool that the running requests need, with a new one that has so many tokens to run.
    fn pages_needed(&self, pool: Pages, new_tokens: usize) -> usize {
        let Pages { window, span: page, .. } = pool;
        let unfed = self.running.iter().map(|running| running.unfed(&self.engine));
        let mut for_all_tokens = 0;
        let mut for_windows = 0;
        for tokens in unfed.chain([new_tokens]) {
            for_all_tokens += tokens / page + 1;
            for_windows += tokens.min(window.unwrap_or(tokens)) / page + 1;
        }
        // A window is filled once. After that it gives back as many pages as it takes, but only when a batch has run.
        let for_a_batch = self.engine.batch_rows() / page;
        usize::min(for_all_tokens, for_windows + for_a_batch)
    }

    fn start_next(&mut self) {
        let Some(mut job) = self.waiting.pop_front() else { return };
        match self.open(&job) {
            Ok((sequence, saves)) => {
                // A request that starts again, after it was made to wait, is not counted twice.
                if job.cached.is_none() {
                    let cached = self.engine.length(&sequence);
                    job.cached = Some(cached);
                    self.totals.prompt_tokens += job.prompt as u64;
                    self.totals.cached_tokens += cached as u64;
                }
                self.running.push(Running { job, sequence, decodes: false, saves, mask: None });
            }
            Err(error) => self.ended.push((job.id, Err(error))),
        }
    }

    /// A job's sequence, and the lengths to save it at.
    fn open(&mut self, job: &Job) -> Result<(Sequence, Vec<usize>)> {
        let Opened { sequence, shared } = self.open_from_anywhere(job.reusable())?;
        self.engine.state.set_sampling(sequence.0, job.request.sampling.clone(), job.prompt);
        self.engine.state.place_pictures(sequence.0, job.pictures.clone());
        let saves = self.lengths_to_save(job, self.engine.length(&sequence), shared);
        Ok((sequence, saves))
    }

    /// A new sequence with as many of `tokens` as a saved or a running one has.
    pub(super) fn open_from_memory(&mut self, tokens: &[u32]) -> Result<Opened> {
        let running = self.holders();
        let start = self.prefixes.start(&mut self.engine, tokens, &running)?;
        let sequence = match start.sequence {
            Some(sequence) => sequence,
            None => self.engine.open(Sampling::GREEDY)?,
        };
        Ok(Opened { sequence, shared: start.shared })
    }

    /// The job's sequence starts with `known` tokens, and its prompt has `shared` in common with another sequence.
    fn lengths_to_save(&self, job: &Job, known: usize, shared: usize) -> Vec<usize> {
        let mut saves = Vec::new();
        // Where any length can be gone back to, the sequence that is kept at the end serves as well.
        if !self.prefixes.is_on() || self.engine.state.forgets_nothing() {
            return saves;
        }
        if shared >= known + WORTH_SAVING {
            saves.push(shared);
        }
        // A prompt's last token always runs, so the same prompt after a restart has no use for a point at its very end.
        let furthest = if self.disk.is_some() { job.prompt - 1 } else { job.prompt };
        let settled = job.request.settled.min(furthest);
        if settled > known {
            saves.push(settled);
        }
        saves
    }
}
