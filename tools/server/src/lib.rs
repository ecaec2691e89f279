//! The OpenAI-compatible server.
//!
//! HTTP runs on a few threads of its own. A request is checked, rendered and tokenized there, and becomes a
//! `worker::Job`. The thread that owns the runtime takes jobs between batches, and sends each one's events back.

mod chat;
mod error;
mod fields;
mod listen;
mod metrics;
mod model;
mod request;
mod response;
mod routes;
mod worker;

use std::sync::{Arc, mpsc};

use anyhow::{Result, anyhow};
use hipc_runtime::Runtime;
use tokio::sync::Semaphore;

pub use listen::Port;
pub use model::Model;

/// What all requests share.
struct Server {
    model: Arc<Model>,
    metrics: Arc<metrics::Metrics>,
    api_key: Option<String>,
    /// One permit for each request that may be running or waiting.
    places: Arc<Semaphore>,
    jobs: mpsc::Sender<worker::Job>,
}

/// Serves up to `places` requests at once, until a signal says to stop.
pub fn serve(port: Port, model: Model, mut runtime: Runtime, api_key: Option<String>, places: usize) -> Result<()> {
    let model = Arc::new(model);
    let replies = runtime.replies(&model.text);
    let metrics = Arc::new(metrics::Metrics::new(replies.stats()));
    let (jobs, inbox) = mpsc::channel();
    let permits = Arc::new(Semaphore::new(places));
    let server = Server { model: model.clone(), metrics: metrics.clone(), api_key, places: permits.clone(), jobs };
    let id = model.id.clone();
    let http =
        std::thread::spawn(move || port.serve(routes::router(server), &id, || permits.available_permits() == places));
    worker::run(replies, &metrics, &inbox);
    http.join().map_err(|_| anyhow!("the HTTP thread has failed"))?
}
