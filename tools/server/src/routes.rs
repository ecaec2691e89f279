//! Paths, the API key, and a request's way in.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Bytes, HttpBody};
use axum::extract::rejection::PathRejection;
use axum::extract::{DefaultBodyLimit, FromRequest, Path, Request, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use tokio::sync::{mpsc, oneshot};

use super::error::{ApiError, Result};
use super::metrics::{self, Outcome};
use super::request::{self, Delivery, Endpoint, Prepared};
use super::response::Writer;
use super::worker::{Client, Event, Job};
use super::{Model, Server};

const BODY_BYTES: usize = 8 << 20;
const BODY_TIME: Duration = Duration::from_secs(60);

/// The server, as a handler receives it.
type Shared = State<Arc<Server>>;

pub fn router(server: Server) -> Router {
    let server = Arc::new(server);
    let report = |State(server): Shared| async move {
        ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], server.metrics.render())
    };
    Router::new()
        .route("/v1/chat/completions", post(|state, request| generate(state, Endpoint::Chat, request)))
        .route("/v1/completions", post(|state, request| generate(state, Endpoint::Completion, request)))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*id}", get(find_model))
        .route_layer(middleware::from_fn_with_state(server.clone(), authorize))
        .route("/health", get(async || Json(json!({ "status": "ok" }))))
        .route("/metrics", get(report))
        .fallback(async |uri: Uri| {
            let message = format!("there is nothing at {}; the API is under /v1", uri.path());
            ApiError::new(StatusCode::NOT_FOUND, "unknown_url", message)
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            let message = format!("{} does not take {method}", uri.path());
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
        })
        .layer(DefaultBodyLimit::max(BODY_BYTES))
        .with_state(server)
}

async fn authorize(State(server): Shared, request: Request, next: Next) -> Result<Response> {
    if let Some(key) = &server.api_key
        && !has_key(request.headers(), key)
    {
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message));
    }
    Ok(next.run(request).await)
}

/// Compares in constant time, so that the delay of a refusal does not tell how much of a key was right.
fn has_key(headers: &HeaderMap, key: &str) -> bool {
    let given = bearer_token(headers).unwrap_or("");
    bool::from(key.as_bytes().ct_eq(given.as_bytes()))
}

/// The `KEY` of `Authorization: Bearer KEY`.
fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let value = headers.get(header::AUTHORIZATION)?.to_str().ok()?;
    let (scheme, token) = value.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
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
async fn generate(State(server): Shared, endpoint: Endpoint, request: Request) -> Result<Response> {
    let refused = |_: &ApiError| server.metrics.count(Outcome::Refused);
    let body = body(request).await.inspect_err(refused)?;
    let Ok(place) = server.places.clone().try_acquire_owned() else {
        server.metrics.count(Outcome::Busy);
        return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", "the queue is full; try again shortly"));
    };
    let (sender, events) = mpsc::unbounded_channel::<Event>();
    let client = Client { events: sender, place, arrived: Instant::now() };
    let delivery = submit(&server, endpoint, body, client).await.inspect_err(refused)?;
    Writer::new(server.model.clone(), delivery).respond(events).await
}

/// The `Content-Type`, without parameters such as `; charset=utf-8`.
fn media_type(headers: &HeaderMap) -> Option<&str> {
    let value = headers.get(header::CONTENT_TYPE)?.to_str().ok()?;
    value.split(';').next().map(str::trim)
}

/// Reads a JSON request's body, within the limits on its size and its time.
async fn body(request: Request) -> Result<Bytes> {
    // A web page may send other types to any address without asking first. Refusing them keeps pages from using a
    // server on the user's own machine.
    let is_json = media_type(request.headers()).is_some_and(|kind| kind.eq_ignore_ascii_case("application/json"));
    if !is_json {
        let message = "the body must have `Content-Type: application/json`";
        return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "invalid_content_type", message));
    }
    let too_large = || {
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", format!("a body has at most {BODY_BYTES} bytes"))
    };
    if request.body().size_hint().lower() > BODY_BYTES as u64 {
        return Err(too_large());
    }
    match tokio::time::timeout(BODY_TIME, Bytes::from_request(request, &())).await {
        Ok(Ok(body)) => Ok(body),
        Ok(Err(error)) if error.status() == StatusCode::PAYLOAD_TOO_LARGE => Err(too_large()),
        Ok(Err(error)) => Err(ApiError::new(error.status(), "invalid_body", error.body_text())),
        Err(_) => {
            let message = format!("the body did not arrive within {} seconds", BODY_TIME.as_secs());
            Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "body_timeout", message))
        }
    }
}

/// Waits until the scheduler has taken the request, so that a stream too is refused with a status.
async fn submit(server: &Server, endpoint: Endpoint, body: Bytes, client: Client) -> Result<Delivery> {
    let model = server.model.clone();
    // The work goes on if the client leaves, so it keeps the client's place until it ends.
    let work = tokio::task::spawn_blocking(move || Ok((request::prepare(&model, endpoint, &body)?, client)));
    let (Prepared { ask, delivery }, client) = work.await.map_err(ApiError::internal)??;
    let (verdict, taken) = oneshot::channel();
    _ = server.jobs.send(Job { ask, verdict, client });
    let taken = taken.await.map_err(|_| ApiError::internal("the engine has stopped"))?;
    taken.map_err(|error| ApiError::refused(endpoint.prompt(), &error))?;
    Ok(delivery)
}
