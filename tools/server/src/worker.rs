//! The loop between the clients and one model's runtime. It never waits for a client.

use std::collections::HashMap;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use hipc_dispatch::{Finish, Origin, RequestId, Token};
use hipc_runtime::{Ask, Ending, Failure, Output, Replies};
use hipc_text::Piece;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use super::error::ApiError;
use super::health::Health;
use super::metrics::{Metrics, Outcome};
use super::places::Unfinished;

/// A request on its way from an HTTP thread to the runtime.
pub struct Job {
    /// For each prompt, an ask for each of its replies.
    pub asks: Vec<Vec<Ask>>,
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
    /// Its replies that have not ended.
    open: Vec<RequestId>,
    usage: Usage,
    /// Whether its first token has come.
    started: bool,
}

/// One reply that the runtime has taken.
struct Choice {
    /// The id of its request's first reply, which names the request.
    request: RequestId,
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
    requests: HashMap<RequestId, Active>,
    choices: HashMap<RequestId, Choice>,
}

impl<'a> Worker<'a> {
    pub fn new(model: usize, metrics: &'a Metrics, health: &'a Health) -> Self {
        Self { model, metrics, health, requests: HashMap::new(), choices: HashMap::new() }
    }

    /// Returns when no job is left and none can come.
    pub fn run(mut self, mut replies: Replies, inbox: &Receiver<Job>) {
        loop {
            let awaited = if self.requests.is_empty() { inbox.recv().ok() } else { None };
            if self.requests.is_empty() && awaited.is_none() {
                return;
            }
            for Job { asks, verdict, client } in awaited.into_iter().chain(inbox.try_iter()) {
                _ = verdict.send(self.submit(&mut replies, asks, client));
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

    /// Takes all of a request's replies, or none.
    fn submit(&mut self, replies: &mut Replies, asks: Vec<Vec<Ask>>, client: Client) -> hipc_dispatch::Result<()> {
        let mut request = Active { client, open: Vec::new(), usage: Usage::default(), started: false };
        for of_one_prompt in asks {
            request.usage.prompt += of_one_prompt[0].prompt.tokens.len();
            let mut leader = None;
            for ask in of_one_prompt {
                let id =
                    replies.submit(Ask { follows: leader, ..ask }).inspect_err(|_| self.cancel(replies, &request))?;
                let index = request.open.len();
                request.open.push(id);
                let choice =
                    Choice { request: request.open[0], index, leads: leader.is_none(), tokens: 0, reasoning_tokens: 0 };
                self.choices.insert(id, choice);
                leader.get_or_insert(id);
            }
        }
        self.requests.insert(request.open[0], request);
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
        self.metrics.publish(self.model, replies.stats());
        for (id, outcome) in ended {
            let Some(choice) = self.choices.remove(&id) else { continue };
            match outcome {
                Ok(ending) => self.end(id, &choice, ending),
                Err(failure) => self.fail(replies, choice.request, failure),
            }
        }
    }

    fn take(&mut self, id: RequestId, Output { token, pieces }: Output) {
        let Some(choice) = self.choices.get_mut(&id) else { return };
        let Some(request) = self.requests.get_mut(&choice.request) else { return };
        if token.origin != Origin::Prompt {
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

    fn end(&mut self, id: RequestId, choice: &Choice, Ending { rest, generated }: Ending) {
        let Some(mut request) = self.requests.remove(&choice.request) else { return };
        request.open.retain(|&open| open != id);
        request.usage.cached += if choice.leads { generated.cached } else { 0 };
        request.usage.completion += generated.tokens.len();
        request.usage.reasoning += choice.reasoning_tokens;
        request.send(choice.index, rest, None);
        let finished = Event::Finished { choice: choice.index, finish: generated.finish };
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
    fn fail(&mut self, replies: &mut Replies, request: RequestId, failure: Failure) {
        let Some(request) = self.requests.remove(&request) else { return };
        self.cancel(replies, &request);
        self.metrics.publish(self.model, replies.stats());
        drop(request.client.place);
        self.metrics.count(Outcome::Failed);
        _ = request.client.events.send(Event::Failed(match failure {
            Failure::Text(fault) => ApiError::internal(fault.cause()),
            Failure::Engine(error) => ApiError::failed(error),
        }));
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
