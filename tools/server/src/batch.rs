//! Answers requests that come from no client, as many at once as keep the scheduler full.

use std::sync::Arc;

use anyhow::{Result, bail};
use axum::http::StatusCode;
use tokio::task::JoinSet;

use super::api::Protocol;
use super::api::vectors::Encoding;
use super::catalog::Models;
use super::error::ApiError;
use super::log::Record;
use super::places::Unfinished;
use super::service::{self, Service};

/// One request, with whatever its caller knows it by.
pub struct Order<K> {
    pub key: K,
    /// One of [`batch_paths`].
    pub path: String,
    pub body: String,
}

/// What the server would have responded.
pub struct Answer {
    pub status: u16,
    /// JSON text.
    pub body: String,
}

/// The paths that an order may have.
pub fn batch_paths() -> Vec<&'static str> {
    [&Protocol::ALL.map(Protocol::path)[..], &Encoding::ALL.map(Encoding::path)].concat()
}

/// Works on up to `width` orders at once, and gives each answer to `done` as it comes. An error of `done` ends it, and so
/// does an engine that gives up: its orders get no answer, and so can be given again.
pub fn answer_all<K: Send + 'static>(
    models: Models,
    width: usize,
    mut orders: impl Iterator<Item = Order<K>>,
    mut done: impl FnMut(K, Answer) -> Result<()>,
) -> Result<()> {
    let service = Arc::new(Service::start(models)?);
    let outcome = service::threads()?.block_on(async {
        let mut running = JoinSet::new();
        loop {
            for Order { key, path, body } in orders.by_ref().take(width - running.len()) {
                let service = service.clone();
                running.spawn(async move { (key, answer(&service, &path, body).await) });
            }
            let Some(ended) = running.join_next().await else { return Ok(()) };
            let (key, answer) = ended?;
            done(key, answer?)?;
        }
    });
    service.catalog.unload_all();
    outcome
}

async fn answer(service: &Service, path: &str, body: String) -> Result<Answer> {
    let protocol = Protocol::ALL.into_iter().find(|protocol| protocol.path() == path);
    let whole = async {
        if let Some(encoding) = Encoding::ALL.into_iter().find(|encoding| encoding.path() == path) {
            return service.encode(encoding, body.into(), Unfinished::default(), &Record::new(None)).await;
        }
        let unknown = || ApiError::new(StatusCode::NOT_FOUND, "unknown_url", format!("there is nothing at {path}"));
        let taken = service
            .submit(protocol.ok_or_else(unknown)?, body.into(), Unfinished::default(), Record::new(None))
            .await?;
        if taken.is_stream {
            return Err(ApiError::unsupported("stream", "a batch has only whole replies"));
        }
        Ok(taken.whole().await?.collect())
    };
    match whole.await {
        Ok(body) => Ok(Answer { status: StatusCode::OK.as_u16(), body }),
        Err(error) if error.is_passing => bail!("{}; run the command again to go on from here", error.message()),
        Err(error) => {
            let body = if protocol == Some(Protocol::Messages) { error.body_for_messages() } else { error.body() };
            Ok(Answer { status: error.status().as_u16(), body: body.to_string() })
        }
    }
}
