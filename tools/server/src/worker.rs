//! The loop between the clients and one model's runtime. It never waits for a client.

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use hipc_dispatch::{Finish, RequestId, Token, TokenKind};
use hipc_runtime::{Ask, Ending, Failure, Output, Replies};
use hipc_text::Piece;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use super::error::ApiError;
use super::health::Health;
use super::inquiry::{AllWanted, Wanted};
use super::metrics::{Metrics, Outcome};
use super::places::Unfinished;

/// How long a model that is being unloaded goes on writing its prefixes to disk.
const LAST_WRITES: Duration = Duration::from_secs(10);

/// A request on its way from an HTTP thread to the runtime.
pub struct Job {
    pub wanted: AllWanted,
    /// Told whether the scheduler took the request.
    pub verdict: oneshot::Sender<hipc_dispatch::Result<()>>,
    pub client: Client,
}

/// The way back to whoever sent a request.
pub struct Client {
    /// Closing the other end cancels the request.
    pub events: UnboundedSender<Event>,
    pub place: Unfinished,
    pub arrived: Instant,
}

/// Each of a request's replies, which is a *choice*, gives outputs and then its finish. The request ends with its usage,
/// or at any time with a failure.
pub enum Event {
    /// It has a token only if log-probabilities are wanted.
    Output {
        choice: usize,
        pieces: Vec<Piece>,
        token: Option<Token>,
    },
    Finished {
        choice: usize,
        finish: Finish,
    },
    Used(Usage),
    Failed(ApiError),
}

/// A request's counts of tokens. A prompt counts once, however many replies it has.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub completion: usize,
    /// Those of the completion up to the last that gave reasoning.
    pub reasoning: usize,
}

/// A request that the runtime has taken.
struct Active {
    client: Client,
    /// Its replies that have been submitted and have not ended, and those that are yet to be.
    open: Vec<RequestId>,
    wanted: AllWanted,
    submitted: usize,
    /// The first reply to the newest of its prompts.
    leader: Option<RequestId>,
    usage: Usage,
    /// Whether its first token has come.
    started: bool,
}

/// One reply that the runtime has taken.
struct OpenChoice {
    /// Its request's serial number.
    request: u64,
    index: usize,
    /// Whether it is the first reply to its prompt.
    leads: bool,
    tokens: usize,
    reasoning_tokens: usize,
}

/// One model's requests.
pub struct Worker<'a> {
    /// The model's place among those that are served.
    model: usize,
    metrics: &'a Metrics,
    health: &'a Health,
    requests: HashMap<u64, Active>,
    /// Requests so far.
    serial: u64,
    choices: HashMap<RequestId, OpenChoice>,
}

impl<'a> Worker<'a> {
    pub fn new(model: usize, metrics: &'a Metrics, health: &'a Health) -> Self {
        Self { model, metrics, health, requests: HashMap::new(), serial: 0, choices: HashMap::new() }
    }

    /// Returns when no job is left and none can come.
    pub fn run(mut self, mut replies: Replies, inbox: &Receiver<Job>) {
        loop {
            let awaited = if self.requests.is_empty() { await_job(&mut replies, inbox) } else { None };
            if self.requests.is_empty() && awaited.is_none() {
                return;
            }
            for Job { wanted, verdict, client } in awaited.into_iter().chain(inbox.try_iter()) {
                let taken = self.submit(&mut replies, wanted, client);
                // The verdict ends the request's lease, so the model must count as busy before it.
                self.metrics.publish(self.model, replies.stats());
                _ = verdict.send(taken);
            }
            let abandoned = Vec::from_iter(self.requests.extract_if(|_, request| request.client.events.is_closed()));
            for (_, request) in abandoned {
                self.cancel(&mut replies, &request);
                self.metrics.count(Outcome::Cancelled);
            }
            self.metrics.publish(self.model, replies.stats());
            if !self.requests.is_empty() {
                self.run_batch(&mut replies);
            }
        }
    }

    fn submit(&mut self, replies: &mut Replies, wanted: AllWanted, client: Client) -> hipc_dispatch::Result<()> {
        self.serial += 1;
        let usage = Usage::default();
        let mut request =
            Active { client, open: Vec::new(), wanted, submitted: 0, leader: None, usage, started: false };
        self.top_up(replies, self.serial, &mut request).inspect_err(|_| self.cancel(replies, &request))?;
        self.requests.insert(self.serial, request);
        Ok(())
    }

    /// Submits a request's replies until it has as many as run at once. So another client waits for no more than those.
    fn top_up(&mut self, replies: &mut Replies, serial: u64, request: &mut Active) -> hipc_dispatch::Result<()> {
        while request.open.len() < replies.width()
            && let Some(Wanted { ask, leads }) = request.wanted.next()
        {
            if leads {
                request.usage.prompt += ask.prompt.tokens.len();
                request.leader = None;
            }
            let id = replies.submit(Ask { follows: request.leader, ..ask })?;
            self.choices.insert(
                id,
                OpenChoice { request: serial, index: request.submitted, leads, tokens: 0, reasoning_tokens: 0 },
            );
            request.leader.get_or_insert(id);
            request.open.push(id);
            request.submitted += 1;
        }
        Ok(())
    }

    fn cancel(&mut self, replies: &mut Replies, request: &Active) {
        for &id in &request.open {
            replies.cancel(id);
            self.choices.remove(&id);
        }
    }

    fn run_batch(&mut self, replies: &mut Replies) {
        self.health.begin_batch();
        let ended = replies.advance(|id, output| self.take(id, output));
        self.health.end_batch(ended.iter().any(|(_, outcome)| is_fault_of_the_engine(outcome)));
        let has_given_up = replies.has_given_up();
        if has_given_up {
            self.health.give_up();
        }
        self.metrics.publish(self.model, replies.stats());
        for (id, outcome) in ended {
            let Some(choice) = self.choices.remove(&id) else { continue };
            match outcome {
                Ok(ending) => self.end(replies, id, &choice, ending),
                Err(failure) => {
                    let Some(request) = self.requests.remove(&choice.request) else { continue };
                    self.fail(replies, request, error_of(failure).passing_if(has_given_up));
                }
            }
        }
    }

    fn take(&mut self, id: RequestId, Output { token, pieces }: Output) {
        let Some(choice) = self.choices.get_mut(&id) else { return };
        let Some(request) = self.requests.get_mut(&choice.request) else { return };
        if token.kind != TokenKind::Prompt {
            choice.tokens += 1;
            if !std::mem::replace(&mut request.started, true) {
                self.metrics.first_token.observe(request.client.arrived.elapsed());
            }
        }
        if pieces.iter().any(|piece| matches!(piece, Piece::Reasoning(_))) {
            choice.reasoning_tokens = choice.tokens;
        }
        request.send(choice.index, pieces, token.logprob.is_some().then_some(token));
    }

    fn end(&mut self, replies: &mut Replies, id: RequestId, choice: &OpenChoice, Ending { rest, generated }: Ending) {
        let Some(mut request) = self.requests.remove(&choice.request) else { return };
        request.open.retain(|&open| open != id);
        request.usage.cached += if choice.leads { generated.cached } else { 0 };
        request.usage.completion += generated.tokens.len();
        request.usage.reasoning += choice.reasoning_tokens;
        request.send(choice.index, rest, None);
        let finished = Event::Finished { choice: choice.index, finish: generated.finish };
        if let Err(error) = self.top_up(replies, choice.request, &mut request) {
            return self.fail(replies, request, ApiError::refused("prompt", &error));
        }
        if !request.open.is_empty() {
            _ = request.client.events.send(finished);
            self.requests.insert(choice.request, request);
            return;
        }
        let Client { events, place, arrived } = request.client;
        // A client that has its answer must find its place free, and its request counted.
        drop(place);
        self.metrics.count(Outcome::Finished);
        self.metrics.duration.observe(arrived.elapsed());
        _ = events.send(finished);
        _ = events.send(Event::Used(request.usage));
    }

    /// One reply's failure is its whole request's.
    fn fail(&mut self, replies: &mut Replies, request: Active, error: ApiError) {
        self.cancel(replies, &request);
        self.metrics.publish(self.model, replies.stats());
        drop(request.client.place);
        self.metrics.count(Outcome::Failed);
        _ = request.client.events.send(Event::Failed(error));
    }
}

/// Writes saved prefixes to disk until a job comes. Gives nothing if none can come.
fn await_job(replies: &mut Replies, inbox: &Receiver<Job>) -> Option<Job> {
    let mut last_open = Instant::now();
    while last_open.elapsed() < LAST_WRITES && replies.write_back() {
        match inbox.try_recv() {
            Ok(job) => return Some(job),
            Err(TryRecvError::Empty) => last_open = Instant::now(),
            Err(TryRecvError::Disconnected) => {}
        }
    }
    inbox.recv().ok()
}

fn error_of(failure: Failure) -> ApiError {
    match failure {
        Failure::Text(fault) => ApiError::internal(fault.cause()),
        Failure::Engine(error) => ApiError::failed(error),
    }
}

/// Whether a request has failed as every other would have.
fn is_fault_of_the_engine(outcome: &Result<Ending, Failure>) -> bool {
    matches!(outcome, Err(Failure::Engine(hipc_dispatch::Error::Device(_))))
}

impl Active {
    /// A client that has gone is noticed before the next batch.
    fn send(&self, choice: usize, pieces: Vec<Piece>, token: Option<Token>) {
        if !pieces.is_empty() || token.is_some() {
            _ = self.client.events.send(Event::Output { choice, pieces, token });
        }
    }
}
