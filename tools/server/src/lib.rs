//! The OpenAI-compatible server.
//!
//! HTTP runs on a few threads of its own. A request first takes a *place*, which it keeps until its client has the reply.
//! It is then checked, rendered and tokenized within limits, and becomes a `worker::Job`. The thread that owns the runtime
//! takes jobs between batches, and sends each one's events back.

mod access;
mod body;
mod chat;
mod connection;
mod error;
mod fields;
mod health;
mod listen;
mod logprobs;
mod metrics;
mod model;
mod places;
mod prepare;
mod request;
mod response;
mod routes;
mod socket;
mod worker;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};

use anyhow::{Result, anyhow};
use hipc_runtime::Runtime;

pub use access::Access;
pub use listen::Port;
pub use model::Model;

/// What all requests share.
struct Server {
    model: Arc<Model>,
    metrics: Arc<metrics::Metrics>,
    health: Arc<health::Health>,
    gate: access::Gate,
    places: Arc<places::Places>,
    preparer: prepare::Preparer,
    jobs: mpsc::Sender<worker::Job>,
}

/// Serves up to `places` requests at once, until a signal says to stop.
pub fn serve(port: Port, model: Model, mut runtime: Runtime, access: Access, places: usize) -> Result<()> {
    let model = Arc::new(model);
    let replies = runtime.replies(&model.text);
    let metrics = Arc::new(metrics::Metrics::new(replies.stats()));
    let health = Arc::new(health::Health::default());
    let places = Arc::new(places::Places::new(places));
    let (jobs, inbox) = mpsc::channel();
    let server = Server {
        model: model.clone(),
        metrics: metrics.clone(),
        health: health.clone(),
        gate: access::Gate::new(access, port.is_local()),
        places: places.clone(),
        preparer: prepare::Preparer::new(model.clone()),
        jobs,
    };
    let id = model.id.clone();
    let http = std::thread::spawn(move || port.serve(routes::router(server), &id, &places));
    worker::run(replies, &metrics, &health, &inbox);
    http.join().map_err(|_| anyhow!("the HTTP thread has failed"))?
}

/// What a lock of the server guards is sound after any statement, so a panic elsewhere does not spoil it.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
