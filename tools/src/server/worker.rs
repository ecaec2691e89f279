//! The loop that drives the scheduler. It never waits for a client.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use hipc_dispatch::{Finish, Generated, Request, RequestId, Scheduler, Token};
use hipc_text::{Expected, Piece, Prompt, Reply, Tokenizer};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::error::ApiError;
use super::metrics::{Metrics, Outcome};

pub struct Job {
    pub request: Request,
    pub expected: Expected,
    /// Told whether the scheduler took the request.
    pub verdict: oneshot::Sender<hipc_dispatch::Result<()>>,
    pub client: Client,
}

pub struct Client {
    /// Closing the other end cancels the request.
    pub events: UnboundedSender<Event>,
    pub place: OwnedSemaphorePermit,
    pub arrived: Instant,
}

/// A request gives any number of outputs, and then either a failure or both a finish and its usage.
pub enum Event {
    Output(Output),
    Finished(Finish),
    Used(Usage),
    Failed(ApiError),
}

#[derive(Default)]
pub struct Output {
    pub pieces: Vec<Piece>,
    /// Only if log-probabilities are wanted.
    pub tokens: Vec<Token>,
}

pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub completion: usize,
}

struct Active<'a> {
    client: Client,
    reply: Reply<'a>,
    prompt: usize,
    started: bool,
    fault: Option<hipc_text::Error>,
}

/// Returns when no job is left and none can come.
pub fn run(mut scheduler: Scheduler, tokenizer: &Tokenizer, metrics: &Metrics, inbox: &Receiver<Job>) {
    let mut active: HashMap<RequestId, Active> = HashMap::new();
    loop {
        let awaited = if active.is_empty() { inbox.recv().ok() } else { None };
        if active.is_empty() && awaited.is_none() {
            return;
        }
        for Job { request, expected, verdict, client } in awaited.into_iter().chain(inbox.try_iter()) {
            let prompt = Prompt { tokens: request.prompt.clone(), settled: request.settled };
            let taken = scheduler.submit(request).map(|id| {
                let reply = Reply::new(tokenizer, &prompt, expected);
                active.insert(id, Active { client, reply, prompt: prompt.tokens.len(), started: false, fault: None });
            });
            _ = verdict.send(taken);
        }
        for (id, _) in active.extract_if(|_, request| request.client.events.is_closed()) {
            scheduler.cancel(id);
            metrics.count(Outcome::Cancelled);
        }
        metrics.publish(scheduler.stats());
        if active.is_empty() {
            continue;
        }
        let ended = scheduler.advance(&mut |id, token| match active.get_mut(&id) {
            Some(request) => request.take(token, metrics),
            None => ControlFlow::Break(()),
        });
        metrics.publish(scheduler.stats());
        for (id, result) in ended {
            if let Some(request) = active.remove(&id) {
                request.end(result, metrics);
            }
        }
    }
}

impl Active<'_> {
    fn take(&mut self, token: Token, metrics: &Metrics) -> ControlFlow<()> {
        if !std::mem::replace(&mut self.started, true) {
            metrics.first_token.observe(self.client.arrived.elapsed());
        }
        match self.reply.push(token.id) {
            Ok(pieces) => send(&self.client.events, pieces, token.logprob.is_some().then_some(token)),
            Err(error) => self.fault = Some(error),
        }
        if self.fault.is_some() || self.reply.stopped() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn end(self, result: hipc_dispatch::Result<Generated>, metrics: &Metrics) {
        let Client { events, place, arrived } = self.client;
        // A client that has its answer must find its place free, and its request counted.
        drop(place);
        let result = match self.fault {
            Some(fault) => Err(ApiError::internal(fault.cause())),
            None => result.map_err(ApiError::failed),
        };
        match result {
            Ok(generated) => {
                metrics.count(Outcome::Finished);
                metrics.duration.observe(arrived.elapsed());
                send(&events, self.reply.finish(), None);
                let usage = Usage { prompt: self.prompt, cached: generated.cached, completion: generated.tokens.len() };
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

/// A client that has gone is noticed before the next step.
fn send(events: &UnboundedSender<Event>, pieces: Vec<Piece>, token: Option<Token>) {
    if !pieces.is_empty() || token.is_some() {
        _ = events.send(Event::Output(Output { pieces, tokens: token.into_iter().collect() }));
    }
}
