//! From a request's body to its events, for the routes and for batch jobs alike.

use std::sync::Arc;
use std::time::Instant;

use axum::body::Bytes;
use serde::Deserialize;
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::sync::oneshot;

use super::Model;
use super::api::tokens::Lookup;
use super::api::vectors::{self, Encoding};
use super::api::{self, Choice, Pieces, Protocol, Writer};
use super::catalog::{Catalog, Models};
use super::encoder_worker::EncoderJob;
use super::error::{ApiError, Result};
use super::log::{PassedOver, Record};
use super::metrics::{Metrics, Outcome};
use super::places::Unfinished;
use super::post::{Inbox, Lease};
use super::prepare::{self, Prepared, Preparer};
use super::worker::{Client, Event, Job, Usage};

/// What all requests share.
pub struct Service {
    pub catalog: Arc<Catalog>,
    pub metrics: Arc<Metrics>,
    preparer: Preparer,
    passed_over: PassedOver,
}

/// A request that the scheduler has taken. Dropping it cancels the request.
pub struct Taken {
    pub events: UnboundedReceiver<Event>,
    pub writer: Box<dyn Writer>,
    pub is_stream: bool,
    pub record: Record,
    pub choices: usize,
}

/// The one field that is read before a request is prepared.
#[derive(Deserialize)]
struct Named {
    model: Option<String>,
}

/// The threads that requests run on. There are few, because the engine needs the cores. Their stacks are large, because
/// templates and schemas recurse.
pub fn threads() -> std::io::Result<tokio::runtime::Runtime> {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.worker_threads(2).max_blocking_threads(prepare::THREADS).thread_stack_size(16 << 20).enable_all().build()
}

impl Service {
    /// Loads the first model.
    pub fn start(models: Models) -> anyhow::Result<Self> {
        let metrics = Arc::new(Metrics::new(models.sources.len()));
        let catalog = Arc::new(Catalog::start(models, metrics.clone())?);
        Ok(Self { catalog, metrics, preparer: Preparer::new(), passed_over: PassedOver::default() })
    }

    /// The model that a body names. One that is no JSON object goes to any model that is loaded, to be refused there.
    async fn lease(&self, body: &[u8], record: &Record) -> Result<Arc<Lease>> {
        let is_object = body.trim_ascii_start().starts_with(b"{");
        let at = match serde_json::from_slice(body) {
            Ok(Named { model }) if is_object => self.catalog.find(model.as_deref())?,
            Err(error) if is_object && error.is_data() => return Err(ApiError::invalid("model", error)),
            _ => self.catalog.first_loaded().unwrap_or(0),
        };
        record.model(self.catalog.id(at));
        self.catalog.lease(at).await
    }

    /// Waits until the scheduler has taken the request, so that a stream too is refused with a status.
    pub async fn submit(&self, protocol: Protocol, body: Bytes, place: Unfinished, record: Record) -> Result<Taken> {
        let arrived = Instant::now();
        let lease = self.lease(&body, &record).await?;
        let Inbox::Decoder(jobs) = &lease.inbox else {
            return Err(ApiError::wrong_model(
                &lease.model.id,
                "generates no text: it encodes texts",
                "/v1/embeddings or /v1/rerank",
            ));
        };
        let Prepared { wanted, checked } = self.preparer.prepare(&lease.model, protocol, body, &place).await?;
        self.passed_over.note(&checked.unknown);

        let choices = checked.choices();
        let (sender, events) = mpsc::unbounded_channel();
        let (verdict, taken) = oneshot::channel();
        _ = jobs.send(Job { wanted, verdict, client: Client { events: sender, place, arrived } });
        let taken = taken.await.map_err(|_| ApiError::internal("the engine has stopped"))?;
        taken.map_err(|error| ApiError::refused(protocol.prompt_field(), &error))?;
        let writer = api::writer(lease.model.clone(), &checked);
        Ok(Taken { events, writer, is_stream: checked.delivery.stream, record, choices })
    }

    /// The JSON text of the answer.
    pub async fn look_up(&self, lookup: Lookup, body: Bytes, place: &Unfinished, record: &Record) -> Result<String> {
        let lease = self.lease(&body, record).await?;
        let answer = move |model: &Model, body: &[u8]| lookup.answer(model, body);
        let found = self.preparer.read(&lease.model, body, lookup.field(), place, answer).await?.value;
        self.passed_over.note(&found.unknown);
        Ok(found.body)
    }

    /// The JSON text of the answer. Dropping the future cancels the request.
    pub async fn encode(&self, encoding: Encoding, body: Bytes, place: Unfinished, record: &Record) -> Result<String> {
        let arrived = Instant::now();
        let refused = |_: &ApiError| self.metrics.count(Outcome::Refused);
        let lease = self.lease(&body, record).await.inspect_err(refused)?;
        let model = &lease.model;
        let (Inbox::Encoder(jobs), Some(rules)) = (&lease.inbox, &model.text_rules) else {
            let route = Protocol::ChatCompletions.path();
            return Err(ApiError::wrong_model(&model.id, "is no encoder: it generates text", route))
                .inspect_err(refused);
        };
        let own_rules = rules.clone();
        let check = move |model: &Model, body: &[u8]| encoding.check(model, &own_rules, body);
        let checked = self.preparer.read(model, body, encoding.field(), &place, check).await.inspect_err(refused)?;
        let vectors::Checked { inputs, form, unknown } = checked.value;
        self.passed_over.note(&unknown);

        let tokens = inputs.iter().map(|input| input.tokens.len()).sum();
        let (answer, answered) = oneshot::channel();
        _ = jobs.send(EncoderJob { inputs, answer, place });
        let vectors = answered.await.map_err(|_| ApiError::internal("the engine has stopped"))??;
        record.usage(Usage { prompt: tokens, ..Usage::default() });
        self.metrics.duration.observe(arrived.elapsed());
        Ok(form.write(model, rules, vectors, tokens))
    }
}

impl Taken {
    /// Waits for every reply, and gives the text of the whole response.
    pub async fn whole(mut self) -> Result<Pieces> {
        let mut choices = Vec::from_iter((0..self.choices).map(|_| Choice::default()));
        while let Some(event) = self.events.recv().await {
            match event {
                Event::Output { choice, pieces, token } => {
                    choices[choice].pieces.extend(pieces);
                    choices[choice].tokens.extend(token);
                }
                Event::Finished { choice, finish } => choices[choice].finish = Some(finish),
                Event::Used(usage) => {
                    self.record.usage(usage);
                    return Ok(self.writer.whole(choices, usage));
                }
                Event::Failed(error) => return Err(error),
            }
        }
        Err(ApiError::internal("the engine has stopped"))
    }
}
