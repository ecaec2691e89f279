//! The server, with OpenAI's protocols and Anthropic's.
//!
//! HTTP runs on a few threads of its own. A request first takes a *place*, which it keeps until its client has the reply.
//! Its protocol in `api` translates it to an `inquiry`, which is checked, rendered and tokenized within limits, and becomes
//! a `worker::Job`. The thread that owns its model's runtime takes jobs between batches, and sends each one's events back,
//! for the protocol to write. An encoder's requests go the same way, through `api::vectors` to an `encoder_worker`.

mod access;
mod api;
mod batch;
mod body;
mod catalog;
mod connection;
mod cors;
mod encoder_worker;
mod error;
mod fields;
mod health;
mod inquiry;
mod listen;
mod log;
mod metrics;
mod model;
mod page;
mod places;
mod post;
mod prepare;
mod respond;
mod routes;
mod service;
mod socket;
mod worker;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use access::Access;
use anyhow::Result;
pub use batch::{Answer, Order, answer_all, batch_paths};
pub use catalog::{Load, Models, Source};
pub use cors::Origin;
pub use listen::Port;
use model::Model;
pub use post::Started;

/// What all HTTP requests share.
struct Server {
    service: service::Service,
    gate: access::Gate,
    origins: Vec<Origin>,
    places: Arc<places::Places>,
}

/// Loads the first model, and serves up to `places` requests at once until a signal says to stop.
pub fn serve(port: Port, models: Models, access: Access, places: usize) -> Result<()> {
    let service = service::Service::start(models)?;
    let catalog = service.catalog.clone();
    let places = Arc::new(places::Places::new(places));
    let gate = access::Gate::new(&access, port.is_local());
    let server = Server { service, gate, origins: access.origins, places: places.clone() };
    let served = port.serve(routes::router(server), catalog.id(0), &places);
    catalog.unload_all();
    served
}

/// What a lock of the server guards is sound after any statement, so a panic elsewhere does not spoil it.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
