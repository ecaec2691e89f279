//! The generation loop: continuous batching, prefix reuse and speculation, for one request or many.

mod batch;
mod guess;
mod job;
mod pace;
mod prefixes;
mod request;

use std::collections::VecDeque;
use std::ops::ControlFlow;

pub use guess::{Guess, Speculation, look_back};
use job::Job;
use pace::Pace;
use prefixes::Prefixes;
pub use request::{Capacity, Constraint, Finish, Generated, Request, RequestId, Round, Stats, Token};

use crate::{Engine, Error, Feed, Result, Sampling, Sequence, Want};

/// Tokens that two prompts must share, beyond what could be reused, for a point to be saved where they part.
const WORTH_SAVING: usize = 16;
/// Rows of a step in which all want logits, which bounds its scratch.
pub(crate) const LOGIT_ROWS: usize = 128;

struct Running {
    job: Job,
    sequence: Sequence,
    /// Whether its sequence has all of its tokens but the newest, which the last step sampled.
    decodes: bool,
    /// The lengths at which its sequence is saved.
    saves: Vec<usize>,
}

pub struct Scheduler {
    engine: Engine,
    capacity: Capacity,
    speculation: Speculation,
    pace: Pace,
    prefixes: Prefixes,
    /// Both have the oldest first.
    running: Vec<Running>,
    waiting: VecDeque<Job>,
    ended: Vec<(RequestId, Result<Generated>)>,
    totals: Stats,
    submitted: u64,
}

impl Scheduler {
    /// The engine has no open sequence.
    pub fn new(engine: Engine, capacity: Capacity, speculation: Speculation) -> Result<Self> {
        if capacity.running == 0 || capacity.sequences() > engine.state.shape.sequences {
            return Err(Error::Usage(format!("{capacity:?} does not fit {} sequences", engine.state.shape.sequences)));
        }
        let pace = Pace::new();
        let prefixes = Prefixes::new(capacity.prefixes);
        let (running, waiting, ended, totals) = Default::default();
        Ok(Self { engine, capacity, speculation, pace, prefixes, running, waiting, ended, totals, submitted: 0 })
    }

    pub fn engine(&mut self) -> &mut Engine {
        &mut self.engine
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    fn holders(&self) -> Vec<usize> {
        self.running.iter().map(|running| running.sequence.0).collect()
    }

    pub fn stats(&self) -> Stats {
        let running = self.running.len();
        let waiting = self.waiting.len();
        let prefixes = self.prefixes.len();
        let mut stats = Stats { running, waiting, prefixes, ..self.totals };
        for (_, pages) in self.engine.state.pages(&self.holders()) {
            stats.pages += pages.all;
            stats.free_pages += pages.free;
            stats.cached_pages += pages.all - pages.free - pages.held;
        }
        stats
    }

    /// Refuses at once what could never run.
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        request.sampling.check()?;
        self.engine.admit_after(0, &request.prompt)?;
        if request.prompt.is_empty() {
            return Err(Error::Usage("the prompt has no tokens".into()));
        }
        self.submitted += 1;
        self.waiting.push_back(Job::new(RequestId(self.submitted), request));
        Ok(RequestId(self.submitted))
    }

    /// Frees a request's pages at once. One that has ended is ignored.
    pub fn cancel(&mut self, id: RequestId) {
        self.waiting.retain(|job| job.id != id);
        if let Some(at) = self.running.iter().position(|running| running.job.id == id) {
            self.engine.close(self.running.remove(at).sequence);
        }
    }

    /// As [`Self::cancel`], but keeps what the request has run for a later one.
    pub fn break_off(&mut self, id: RequestId) {
        if let Some(at) = self.running.iter().position(|running| running.job.id == id) {
            self.prefixes.keep(&mut self.engine, self.running.remove(at).sequence);
        }
        self.cancel(id);
    }

    /// Runs one request to its end, on a scheduler that has no other.
    pub fn generate(&mut self, request: Request, mut each: impl FnMut(Token) -> ControlFlow<()>) -> Result<Generated> {
        let id = self.submit(request)?;
        loop {
            if let Some(ended) = self.advance(&mut |_, token| each(token)).into_iter().find(|ended| ended.0 == id) {
                return ended.1;
            }
        }
    }

    /// For each of the tokens, the logits of the next, on a scheduler that has no request. Saved prefixes are dropped.
    pub fn logits(&mut self, tokens: &[u32]) -> Result<Vec<Vec<f32>>> {
        while self.prefixes.evict(&mut self.engine) {}
        self.engine.admit_after(0, tokens)?;
        let sequence = self.engine.open(Sampling::GREEDY)?;
        let width = self.engine.state.shape.vocabulary;
        let mut rows = Vec::new();
        let done = tokens.chunks(self.engine.batch_rows().min(LOGIT_ROWS)).try_for_each(|tokens| {
            self.engine.run_batch(&[Feed { sequence: &sequence, tokens, want: Want::All }], false)?;
            self.engine.logits().map(|logits| rows.extend(logits.chunks(width).map(<[f32]>::to_vec)))
        });
        self.engine.close(sequence);
        done.map(|()| rows)
    }

    /// Runs one step for all running requests, and gives those that have ended. `each` is given every new token but a stop
    /// token, and may end its request.
    pub fn advance(
        &mut self,
        each: &mut dyn FnMut(RequestId, Token) -> ControlFlow<()>,
    ) -> Vec<(RequestId, Result<Generated>)> {
        while self.running.len() < self.capacity.running && self.next_fits() {
            self.start_next();
        }
        self.constrain();
        match self.step(each) {
            Ok(ended) => self.end(ended),
            // The device has failed, and no sequence's state can be trusted.
            Err(error) => {
                let failed = (0..self.running.len()).map(|at| (at, Err(Error::Device(error.to_string()))));
                self.end(failed.collect());
                while self.prefixes.evict(&mut self.engine) {}
            }
        }
        std::mem::take(&mut self.ended)
    }

    /// Whether a request waits, and its tokens fit beside those that run, with a page for each to grow by.
    fn next_fits(&self) -> bool {
        let (Some(job), page) = (self.waiting.front(), self.engine.state.shape.page) else { return false };
        let holders = self.holders();
        let batch_rows = self.engine.batch_rows();
        let new = job.tokens.len() - self.prefixes.held(&self.engine, &job.tokens[..job.tokens.len() - 1], &holders);
        let owed = self.running.iter().map(|running| running.job.tokens.len() - self.engine.length(&running.sequence));
        self.running.is_empty()
            || self.engine.state.pages(&holders).all(|(window, pages)| {
                // A window is filled once, and the rows of a step pass through it.
                let (kept, all) = owed.clone().chain([new]).fold((0, 0), |(kept, all), tokens| {
                    (kept + tokens.min(window.unwrap_or(tokens)) / page + 1, all + tokens / page + 1)
                });
                pages.held + all.min(kept + batch_rows / page) <= pages.all
            })
    }

    fn start_next(&mut self) {
        let Some(mut job) = self.waiting.pop_front() else { return };
        match self.open(&job) {
            Ok((sequence, saves)) => {
                if job.cached.is_none() {
                    job.cached = Some(self.engine.length(&sequence));
                    self.totals.prompt_tokens += job.prompt as u64;
                    self.totals.cached_tokens += self.engine.length(&sequence) as u64;
                }
                self.running.push(Running { job, sequence, decodes: false, saves });
            }
            Err(error) => self.ended.push((job.id, Err(error))),
        }
    }

    /// A job's sequence, and the lengths to save it at.
    fn open(&mut self, job: &Job) -> Result<(Sequence, Vec<usize>)> {
        // The last token must run, for its logits.
        let reusable = &job.tokens[..job.tokens.len() - 1];
        let running = self.holders();
        let start = self.prefixes.start(&mut self.engine, reusable, &running)?;
        let sequence = start.sequence.map_or_else(|| self.engine.open(Sampling::GREEDY), Ok)?;
        self.engine.state.set_sampling(sequence.0, job.request.sampling.clone(), job.prompt);
        // Where any length can be gone back to, the sequence that is kept at the end serves as well.
        let known = self.engine.length(&sequence);
        let needed = self.prefixes.is_on() && !self.engine.state.forgets_nothing();
        let parting = Some(start.shared).filter(|&shared| shared >= known + WORTH_SAVING);
        let saves =
            parting.into_iter().chain([job.request.settled.min(job.prompt)]).filter(|&save| needed && save > known);
        Ok((sequence, saves.collect()))
    }

    /// Gives each constrained request that may sample in this step its allowed tokens.
    fn constrain(&mut self) {
        let mut failed = Vec::new();
        for (at, Running { job, sequence, .. }) in self.running.iter_mut().enumerate() {
            let near = job.tokens.len() - self.engine.length(sequence) <= self.engine.batch_rows();
            match job
                .request
                .constraint
                .as_mut()
                .filter(|_| near)
                .map(|constraint| constraint.allowed(&job.tokens[job.prompt..]))
            {
                Some(Ok(allowed)) => self.engine.state.allow(sequence.0, allowed.as_deref()),
                Some(Err(cause)) => failed.push((at, Err(Error::Usage(cause)))),
                None => {}
            }
        }
        self.end(failed);
    }

    /// When pages are short, saved prefixes go first, then tentative rows, and then the youngest request, which waits and
    /// later runs its tokens again. One request alone always fits.
    fn step(
        &mut self,
        each: &mut dyn FnMut(RequestId, Token) -> ControlFlow<()>,
    ) -> Result<Vec<(usize, Result<Finish>)>> {
        let mut turns = self.turns(true);
        while !turns.is_empty() {
            if let Some(took) = self.run(&turns)? {
                return self.settle(&turns, took, each);
            }
            if self.prefixes.evict(&mut self.engine) {
                continue;
            }
            if !turns.iter().any(batch::Turn::is_ahead) {
                let youngest = self.running.pop().expect("a turn is a running request's");
                assert!(!self.running.is_empty(), "the cache holds a full context");
                self.engine.close(youngest.sequence);
                self.waiting.push_front(youngest.job);
                self.totals.preemptions += 1;
            }
            turns = self.turns(false);
        }
        Ok(Vec::new())
    }

    /// Ends the running requests at these places.
    fn end(&mut self, mut ended: Vec<(usize, Result<Finish>)>) {
        ended.sort_by_key(|ended| std::cmp::Reverse(ended.0));
        for (at, outcome) in ended {
            let Running { job, sequence, .. } = self.running.remove(at);
            match outcome {
                Ok(_) => self.prefixes.keep(&mut self.engine, sequence),
                Err(_) => self.engine.close(sequence),
            }
            self.ended.push((job.id, outcome.map(|finish| job.end(finish))));
        }
    }
}
