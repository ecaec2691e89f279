//! The loop between the clients and one encoder. The requests that wait share each batch, so a short one passes a long one.

use std::sync::mpsc::Receiver;

use hipc_dispatch::Stats;
use hipc_runtime::Embedder;
use hipc_text::Encoded;
use tokio::sync::oneshot;

use super::error::{ApiError, Result};
use super::health::Health;
use super::metrics::{Metrics, Outcome};
use super::places::Unfinished;

/// A request on its way from an HTTP thread to the encoder.
pub struct EncoderJob {
    /// There is at least one.
    pub inputs: Vec<Encoded>,
    /// Told the vector of each. Closing the other end cancels the request.
    pub answer: oneshot::Sender<Result<Vec<Vec<f32>>>>,
    pub place: Unfinished,
}

/// A request that has been taken, with its vectors so far.
struct Active {
    job: EncoderJob,
    vectors: Vec<Vec<f32>>,
}

/// One encoder's requests.
pub struct EncoderWorker<'a> {
    /// The model's place among those that are served.
    model: usize,
    metrics: &'a Metrics,
    health: &'a Health,
    /// The oldest is first.
    requests: Vec<Active>,
    totals: Stats,
}

/// Whose input each place of a batch has. The requests take turns, with an input each.
fn turns(requests: &[Active]) -> impl Iterator<Item = (usize, &Encoded)> {
    let longest = requests.iter().map(|request| request.job.inputs.len()).max().unwrap_or(0);
    (0..longest).flat_map(move |round| {
        let next = move |(at, request): (usize, &'_ Active)| (at, request.vectors.len() + round);
        let places = requests.iter().enumerate().map(next);
        places.filter_map(|(at, nth)| Some((at, requests[at].job.inputs.get(nth)?)))
    })
}

impl<'a> EncoderWorker<'a> {
    pub fn new(model: usize, metrics: &'a Metrics, health: &'a Health) -> Self {
        Self { model, metrics, health, requests: Vec::new(), totals: Stats::default() }
    }

    /// Returns when no job is left and none can come.
    pub fn run(mut self, embedder: &mut Embedder, inbox: &Receiver<EncoderJob>) {
        loop {
            let awaited = if self.requests.is_empty() { inbox.recv().ok() } else { None };
            self.requests
                .extend(awaited.into_iter().chain(inbox.try_iter()).map(|job| Active { job, vectors: Vec::new() }));
            if self.requests.is_empty() {
                return;
            }
            for _ in self.requests.extract_if(.., |request| request.job.answer.is_closed()) {
                self.metrics.count(Outcome::Cancelled);
            }
            self.publish();
            if !self.requests.is_empty() {
                self.run_batch(embedder);
            }
        }
    }

    fn publish(&self) {
        self.metrics.publish(self.model, Stats { running: self.requests.len(), ..self.totals });
    }

    fn run_batch(&mut self, embedder: &mut Embedder) {
        self.health.begin_batch();
        let encoded = embedder.encode_some(turns(&self.requests).map(|(_, input)| input));
        self.health.end_batch(matches!(encoded, Err(hipc_dispatch::Error::Device(_))));
        let has_given_up = embedder.engine().has_given_up();
        if has_given_up {
            self.health.give_up();
        }
        let vectors = match encoded {
            Ok(vectors) => vectors,
            Err(error) => return self.fail_all(&ApiError::internal(error).passing_if(has_given_up)),
        };
        let owners =
            Vec::from_iter(turns(&self.requests).take(vectors.len()).map(|(at, input)| (at, input.tokens.len())));
        for ((at, tokens), vector) in owners.into_iter().zip(vectors) {
            self.requests[at].vectors.push(vector);
            self.totals.prompt_tokens += tokens as u64;
        }
        let done =
            Vec::from_iter(self.requests.extract_if(.., |request| request.vectors.len() == request.job.inputs.len()));
        self.publish();
        for Active { job, vectors } in done {
            self.answer(job, Outcome::Finished, Ok(vectors));
        }
    }

    /// A batch fails as a whole, and nothing says whose input was at fault.
    fn fail_all(&mut self, error: &ApiError) {
        let failed = std::mem::take(&mut self.requests);
        self.publish();
        for Active { job, .. } in failed {
            self.answer(job, Outcome::Failed, Err(error.clone()));
        }
    }

    /// A client that has its answer must find its place free, and its request counted.
    fn answer(&self, EncoderJob { answer, place, .. }: EncoderJob, outcome: Outcome, vectors: Result<Vec<Vec<f32>>>) {
        drop(place);
        self.metrics.count(outcome);
        _ = answer.send(vectors);
    }
}
