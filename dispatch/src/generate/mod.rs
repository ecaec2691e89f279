//! The generation loop: continuous batching, prefix reuse and speculation, for one request or many.

mod admission;
mod guess;
mod job;
mod on_disk;
mod pace;
mod pictures;
mod prefixes;
mod request;
mod settle;
mod turns;

use std::collections::VecDeque;
use std::ops::ControlFlow;

pub use guess::{Guess, Speculation, look_back};
use job::Job;
use pace::Pace;
pub use pictures::{LazyTower, PlacedPicture};
use prefixes::{MakesWay, Prefixes};
pub use request::{Capacity, Constraint, Finish, Generated, Request, RequestId, Round, Stats, Token, TokenKind};
use turns::Turn;

use crate::disk::Disk;
use crate::{Engine, Error, Feed, Probe, Result, Sampling, Sequence, Want};

/// Rows of a batch in which all want logits, which bounds its scratch.
pub(crate) const LOGIT_ROWS: usize = 128;

/// Is given each new token, and may end its request.
type Each<'a> = &'a mut dyn FnMut(RequestId, Token) -> ControlFlow<()>;

/// A request that has started, with its sequence.
struct Running {
    job: Job,
    sequence: Sequence,
    /// Whether its sequence has all of its tokens but the newest, which the last batch sampled.
    decodes: bool,
    /// The lengths at which its sequence is saved.
    saves: Vec<usize>,
    /// The tokens that its constraint allows next, if that rules any out.
    mask: Option<Vec<u32>>,
}

impl Running {
    /// How many of its tokens its sequence does not have yet.
    fn unfed(&self, engine: &Engine) -> usize {
        self.job.tokens.len() - engine.length(&self.sequence)
    }

    /// Whether the host has work to do for it after every forward.
    fn needs_host(&self) -> bool {
        let request = &self.job.request;
        !self.decodes || request.constraint.is_some() || request.logprobs.is_some()
    }
}

/// A running request that has come to its end.
struct Ending {
    /// Its place among the running.
    at: usize,
    outcome: Result<Finish>,
}

/// Generates replies to any number of requests on one [`Engine`], by continuous batching.
///
/// A request is queued by [`Self::submit`]. Each call of [`Self::advance`] then starts the waiting requests that fit, and
/// runs one batch for those that run: decoding requests get their rows first, and prefill takes what is left.
/// [`Self::generate`] does both for a single request.
///
/// The sequence of a request that has ended is kept as a prefix, as far as the [`Capacity`] allows, and a later prompt
/// that starts with the same tokens goes on from it. When the KV cache runs short of pages, the youngest request is
/// preempted: it waits, and later runs its tokens again.
pub struct Scheduler {
    engine: Engine,
    capacity: Capacity,
    speculation: Speculation,
    pace: Pace,
    prefixes: Prefixes,
    /// Where the prefixes are kept as well, if anywhere.
    disk: Option<Disk>,
    /// Present if requests may have pictures.
    tower: Option<LazyTower>,
    /// The oldest is first.
    running: Vec<Running>,
    /// The oldest is first.
    waiting: VecDeque<Job>,
    /// What the current call of `advance` will give.
    ended: Vec<(RequestId, Result<Generated>)>,
    /// Only the fields that count from the start are kept here.
    totals: Stats,
    /// Requests so far, which is also the newest one's id.
    submitted: u64,
}

impl Scheduler {
    /// The engine has no open sequence.
    pub fn new(engine: Engine, capacity: Capacity, speculation: Speculation) -> Result<Self> {
        if engine.state.shape.pooling.is_some() {
            return Err(Error::Usage("an encoder generates no tokens".into()));
        }
        let sequences = engine.state.shape.sequences;
        if capacity.running == 0 || capacity.sequences() > sequences {
            return Err(Error::Usage(format!("{capacity:?} does not fit {sequences} sequences")));
        }
        let prefixes = if engine.has_spare_sequences {
            Prefixes::new(sequences - capacity.running, MakesWay::LeastWorth)
        } else {
            Prefixes::new(capacity.prefixes, MakesWay::Oldest)
        };
        Ok(Self {
            engine,
            capacity,
            speculation,
            pace: Pace::new(),
            prefixes,
            disk: None,
            tower: None,
            running: Vec::new(),
            waiting: VecDeque::new(),
            ended: Vec::new(),
            totals: Stats::default(),
            submitted: 0,
        })
    }

    pub fn engine(&mut self) -> &mut Engine {
        &mut self.engine
    }

    pub fn capacity(&self) -> Capacity {
        self.capacity
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// Whether there is a source of drafts.
    fn speculates(&self) -> bool {
        self.engine.state.shape.drafts.is_some() || self.speculation.guess.is_some()
    }

    /// The sequences of the running requests.
    fn holders(&self) -> Vec<usize> {
        self.running.iter().map(|running| running.sequence.0).collect()
    }

    pub fn stats(&self) -> Stats {
        let running = self.running.len();
        let waiting = self.waiting.len();
        let prefixes = self.prefixes.len();
        let mut stats = Stats { running, waiting, prefixes, ..self.totals };
        for pool in self.engine.state.pages(&self.holders()) {
            stats.pages += pool.all;
            stats.free_pages += pool.free;
            stats.cached_pages += pool.all - pool.free - pool.held;
        }
        stats
    }

    /// Queues a request. Refuses at once what could never run.
    pub fn submit(&mut self, mut request: Request) -> Result<RequestId> {
        request.sampling.check()?;
        self.engine.admit_after(0, &request.prompt)?;
        if request.prompt.is_empty() {
            return Err(Error::Usage("the prompt has no tokens".into()));
        }
        let pictures = self.mark_pictures(&mut request)?;
        self.submitted += 1;
        let id = RequestId(self.submitted);
        self.waiting.push_back(Job::new(id, request, pictures));
        Ok(id)
    }

    /// Frees a request's pages at once. One that has ended is ignored.
    pub fn cancel(&mut self, id: RequestId) {
        self.waiting.retain(|job| job.id != id);
        if let Some(at) = self.running.iter().position(|running| running.job.id == id) {
            let running = self.running.remove(at);
            self.engine.close(running.sequence);
        }
    }

    /// As [`Self::cancel`], but keeps what the request has run for a later one.
    pub fn break_off(&mut self, id: RequestId) {
        if let Some(at) = self.running.iter().position(|running| running.job.id == id) {
            let running = self.running.remove(at);
            self.prefixes.keep(&mut self.engine, running.sequence);
        }
        self.cancel(id);
    }

    /// Runs one request to its end, on a scheduler that has no other.
    pub fn generate(&mut self, request: Request, mut each: impl FnMut(Token) -> ControlFlow<()>) -> Result<Generated> {
        let id = self.submit(request)?;
        loop {
            let ended = self.advance(&mut |_, token| each(token));
            for (ended_id, outcome) in ended {
                if ended_id == id {
                    return outcome;
                }
            }
        }
    }

    /// For each of the tokens, the logits of the next, on a scheduler that has no request. Saved prefixes are dropped.
    pub fn logits(&mut self, tokens: &[u32]) -> Result<Vec<Vec<f32>>> {
        let mut rows = Vec::new();
        self.read_text(tokens, false, &mut |engine| {
            let width = engine.state.shape.vocabulary;
            rows.extend(engine.logits()?.chunks(width).map(<[f32]>::to_vec));
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(rows)
    }

    /// Runs a text in batches whose rows all have logits and, with `hidden`, each layer's residual. `read` takes what it
    /// needs after each, and may stop early. The scheduler has no request, and saved prefixes are dropped.
    pub fn read_text(
        &mut self,
        tokens: &[u32],
        hidden: bool,
        read: &mut dyn FnMut(&mut Engine) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        self.prefixes.evict_all(&mut self.engine);
        self.engine.admit_after(0, tokens)?;
        let sequence = self.engine.open(Sampling::GREEDY)?;
        let mut feed_all = || {
            for tokens in tokens.chunks(self.engine.batch_rows().min(LOGIT_ROWS)) {
                self.engine.run_batch(&[Feed { sequence: &sequence, tokens, want: Want::All }], hidden)?;
                if read(&mut self.engine)?.is_break() {
                    break;
                }
            }
            Ok(())
        };
        let outcome = feed_all();
        self.engine.close(sequence);
        outcome
    }

    /// Runs one batch for all running requests, and gives those that have ended. `each` is given every new token but a stop
    /// token, and may end its request.
    pub fn advance(&mut self, each: Each) -> Vec<(RequestId, Result<Generated>)> {
        self.copy_to_disk();
        self.start_waiting();
        self.constrain();
        match self.run_batch(each) {
            Ok(endings) => self.end(endings),
            Err(error) => self.fail_all(&error),
        }
        std::mem::take(&mut self.ended)
    }

    /// Works out the mask of each constrained request that may sample in this batch.
    fn constrain(&mut self) {
        let mut failed = Vec::new();
        for (at, running) in self.running.iter_mut().enumerate() {
            let may_sample = running.unfed(&self.engine) <= self.engine.batch_rows();
            if !may_sample {
                continue;
            }
            match running.job.allowed() {
                Ok(allowed) => running.mask = allowed,
                Err(error) => failed.push(Ending { at, outcome: Err(error) }),
            }
        }
        self.end(failed);
    }

    /// Tells the device what each constrained turn may sample.
    fn apply_masks(&mut self, turns: &[Turn]) {
        for turn in turns {
            let Running { job, sequence, mask, .. } = &self.running[turn.at];
            if job.request.constraint.is_some() {
                let mask = if self.samples_on_the_host(turn) { None } else { mask.as_deref() };
                self.engine.state.allow(sequence.0, mask);
            }
        }
    }

    /// Runs and settles one batch. When pages are short, saved prefixes go first, then tentative rows, and then the
    /// youngest request. One request alone always fits.
    fn run_batch(&mut self, each: Each) -> Result<Vec<Ending>> {
        let mut turns = self.turns(true);
        while !turns.is_empty() {
            let failed = self.show_pictures(&turns);
            if !failed.is_empty() {
                return Ok(failed);
            }
            self.apply_masks(&turns);
            let orders = Vec::from_iter(turns.iter().map(|turn| turn.order(&self.running)));
            if let Some(took) = self.engine.run(&orders, false, Probe::None)? {
                return self.settle(&turns, took, each);
            }
            // The cache has too few pages for these turns, and nothing has run.
            if self.prefixes.evict(&mut self.engine) {
                continue;
            }
            if !turns.iter().any(Turn::is_ahead) {
                self.preempt_youngest();
            }
            turns = self.turns(false);
        }
        Ok(Vec::new())
    }

    /// Frees the pages of the request that started last. It is the next to start, and then runs its tokens again.
    fn preempt_youngest(&mut self) {
        let youngest = self.running.pop().expect("a turn is a running request's");
        assert!(!self.running.is_empty(), "the cache holds a full context");
        self.engine.close(youngest.sequence);
        self.waiting.push_front(youngest.job);
        self.totals.preemptions += 1;
    }

    /// Ends every running request and drops every prefix. Once the device has failed, no sequence's state can be trusted.
    fn fail_all(&mut self, error: &Error) {
        let failed = |at| Ending { at, outcome: Err(Error::Device(error.to_string())) };
        let endings = Vec::from_iter((0..self.running.len()).map(failed));
        self.end(endings);
        self.prefixes.evict_all(&mut self.engine);
    }

    /// Takes requests out of the running. The sequence of one that has not failed is kept as a prefix.
    fn end(&mut self, mut endings: Vec<Ending>) {
        // From the back, so that no removal moves a request that is yet to go.
        endings.sort_by_key(|ending| std::cmp::Reverse(ending.at));
        for Ending { at, outcome } in endings {
            let Running { job, sequence, .. } = self.running.remove(at);
            match outcome {
                Ok(_) => self.prefixes.keep(&mut self.engine, sequence),
                Err(_) => self.engine.close(sequence),
            }
            self.ended.push((job.id, outcome.map(|finish| job.end(finish))));
        }
    }
}
