//! The loop between the clients and the runtime. It never waits for a client.

use std::collections::HashMap;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use hipc_dispatch::{Finish, RequestId, Token};
use hipc_runtime::{Ask, Ending, Failure, Replies};
use hipc_text::Piece;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use super::error::ApiError;
use super::health::Health;
use super::metrics::{Metrics, Outcome};
use super::places::Unfinished;

/// A request on its way from an HTTP thread to the runtime.
pub struct Job {
    pub ask: Ask,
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

/// A request gives any number of outputs, and then either a failure or both a finish and its usage.
pub enum Event {
    Output(Output),
    Finished(Finish),
    Used(Usage),
    Failed(ApiError),
}

/// What has been added to a reply.
#[derive(Default)]
pub struct Output {
    pub pieces: Vec<Piece>,
    /// Only if log-probabilities are wanted.
    pub tokens: Vec<Token>,
}

/// A request's counts of tokens.
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub completion: usize,
}

/// A request that the runtime has taken.
struct Active {
    client: Client,
    prompt_tokens: usize,
    /// Whether its first token has come.
    started: bool,
}

/// Returns when no job is left and none can come.
pub fn run(mut replies: Replies, metrics: &Metrics, health: &Health, inbox: &Receiver<Job>) {
    let mut active = HashMap::<RequestId, Active>::new();
    loop {
        let awaited = if active.is_empty() { inbox.recv().ok() } else { None };
        if active.is_empty() && awaited.is_none() {
            return;
        }
        for Job { ask, verdict, client } in awaited.into_iter().chain(inbox.try_iter()) {
            let prompt_tokens = ask.prompt.tokens.len();
            let taken = replies.submit(ask).map(|id| {
                active.insert(id, Active { client, prompt_tokens, started: false });
            });
            _ = verdict.send(taken);
        }
        for (id, _) in active.extract_if(|_, request| request.client.events.is_closed()) {
            replies.cancel(id);
            metrics.count(Outcome::Cancelled);
        }
        metrics.publish(replies.stats());
        if active.is_empty() {
            continue;
        }
        health.begin_batch();
        let ended = replies.advance(|id, output| {
            if let Some(request) = active.get_mut(&id) {
                request.take(output, metrics);
            }
        });
        health.end_batch(ended.iter().any(|(_, outcome)| is_fault_of_the_engine(outcome)));
        metrics.publish(replies.stats());
        for (id, outcome) in ended {
            if let Some(request) = active.remove(&id) {
                request.end(outcome, metrics);
            }
        }
    }
}

/// Whether a request has failed as every other would have.
fn is_fault_of_the_engine(outcome: &Result<Ending, Failure>) -> bool {
    matches!(outcome, Err(Failure::Engine(hipc_dispatch::Error::Device(_))))
}

impl Active {
    fn take(&mut self, hipc_runtime::Output { token, pieces }: hipc_runtime::Output, metrics: &Metrics) {
        if !std::mem::replace(&mut self.started, true) {
            metrics.first_token.observe(self.client.arrived.elapsed());
        }
        send(&self.client.events, pieces, token.logprob.is_some().then_some(token));
    }

    fn end(self, outcome: Result<Ending, Failure>, metrics: &Metrics) {
        let Client { events, place, arrived } = self.client;
        // A client that has its answer must find its place free, and its request counted.
        drop(place);
        let outcome = outcome.map_err(|failure| match failure {
            Failure::Text(fault) => ApiError::internal(fault.cause()),
            Failure::Engine(error) => ApiError::failed(error),
        });
        match outcome {
            Ok(Ending { rest, generated }) => {
                metrics.count(Outcome::Finished);
                metrics.duration.observe(arrived.elapsed());
                send(&events, rest, None);
                let usage =
                    Usage { prompt: self.prompt_tokens, cached: generated.cached, completion: generated.tokens.len() };
                _ = events.send(Event::Finished(generated.finish));
                _ = events.send(Event::Used(usage));
            }
            Err(error) => {
                metrics.count(Outcome::Failed);
                _ = events.send(Event::Failed(error));
            }
        }
    }
}

/// A client that has gone is noticed before the next batch.
fn send(events: &UnboundedSender<Event>, pieces: Vec<Piece>, token: Option<Token>) {
    if !pieces.is_empty() || token.is_some() {
        _ = events.send(Event::Output(Output { pieces, tokens: token.into_iter().collect() }));
    }
}
