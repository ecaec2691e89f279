//! Paths, and a request's way in.

use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{ConnectInfo, Path, Request, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use super::connection::Connection;
use super::error::{ApiError, Result};
use super::metrics::{self, Outcome};
use super::places::Place;
use super::prepare::Prepared;
use super::request::{self, Endpoint};
use super::response::Writer;
use super::worker::{Client, Event, Job};
use super::{Model, Server, body};

/// The server, as a handler receives it.
type Shared = State<Arc<Server>>;

pub fn router(server: Server) -> Router {
    let server = Arc::new(server);
    let report = |State(server): Shared| async move {
        ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], server.metrics.render())
    };
    Router::new()
        .route("/v1/chat/completions", post(|state, from, request| generate(state, from, Endpoint::Chat, request)))
        .route("/v1/completions", post(|state, from, request| generate(state, from, Endpoint::Completion, request)))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*id}", get(find_model))
        .route_layer(middleware::from_fn_with_state(server.clone(), authorize))
        .route("/health", get(health))
        .route("/metrics", get(report))
        .fallback(async |uri: Uri| {
            let message = format!("there is nothing at {}; the API is under /v1", uri.path());
            ApiError::new(StatusCode::NOT_FOUND, "unknown_url", message)
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            let message = format!("{} does not take {method}", uri.path());
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
        })
        .layer(middleware::from_fn_with_state(server.clone(), check_host))
        .with_state(server)
}

async fn authorize(State(server): Shared, request: Request, next: Next) -> Result<Response> {
    server.gate.check_key(request.headers())?;
    Ok(next.run(request).await)
}

async fn check_host(State(server): Shared, request: Request, next: Next) -> Result<Response> {
    server.gate.check_host(request.headers())?;
    Ok(next.run(request).await)
}

async fn health(State(server): Shared) -> Result<Json<Value>> {
    match server.health.trouble() {
        None => Ok(Json(json!({ "status": "ok" }))),
        Some(trouble) => Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "not_generating", trouble)),
    }
}

async fn list_models(State(server): Shared) -> Json<Value> {
    Json(json!({ "object": "list", "data": [card(&server.model)] }))
}

async fn find_model(
    State(server): Shared,
    id: std::result::Result<Path<String>, PathRejection>,
) -> Result<Json<Value>> {
    let Path(id) = id.map_err(|error| ApiError::invalid("model", error.body_text()))?;
    request::known(&server.model, &id)?;
    Ok(Json(card(&server.model)))
}

fn card(model: &Model) -> Value {
    json!({
        "id": model.id,
        "object": "model",
        "created": model.created,
        "owned_by": "hipc",
        "max_model_len": model.context,
    })
}

/// When the client goes, this future or the stream that it made is dropped, and with it the receiver of the events.
/// That is how the worker learns to cancel the request.
async fn generate(
    State(server): Shared,
    ConnectInfo(connection): ConnectInfo<Connection>,
    endpoint: Endpoint,
    request: Request,
) -> Result<Response> {
    let refused = |_: &ApiError| server.metrics.count(Outcome::Refused);
    let body = body::announced(request).inspect_err(refused)?;
    let Some(place) = server.places.take(&connection).await else {
        server.metrics.count(Outcome::Busy);
        body::discard(body).await;
        return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", "the queue is full; try again shortly"));
    };
    let (sender, events) = mpsc::unbounded_channel();
    let writer = submit(&server, &connection, endpoint, body, place, sender).await.inspect_err(refused)?;
    writer.respond(events).await
}

/// Waits until the scheduler has taken the request, so that a stream too is refused with a status.
async fn submit(
    server: &Server,
    connection: &Connection,
    endpoint: Endpoint,
    body: Body,
    place: Arc<Place>,
    events: mpsc::UnboundedSender<Event>,
) -> Result<Writer> {
    connection.set_uploading(true);
    let body = body::read(body).await;
    connection.set_uploading(false);

    let client = Client { events, place: server.places.begin_work(&place), arrived: Instant::now() };
    let Prepared { ask, delivery } = server.preparer.prepare(endpoint, body?, &client.place).await?;
    let (verdict, taken) = oneshot::channel();
    _ = server.jobs.send(Job { ask, verdict, client });
    let taken = taken.await.map_err(|_| ApiError::internal("the engine has stopped"))?;
    taken.map_err(|error| ApiError::refused(endpoint.prompt(), &error))?;
    Ok(Writer::new(server.model.clone(), delivery, place))
}
