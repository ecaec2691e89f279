//! Paths, and a request's way in.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::rejection::PathRejection;
use axum::extract::{ConnectInfo, Path, Request, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use super::api::Protocol;
use super::api::tokens::Lookup;
use super::api::vectors::Encoding;
use super::connection::Connection;
use super::error::{ApiError, Result};
use super::log::Record;
use super::metrics::{self, Outcome};
use super::places::Place;
use super::{Server, body, cors, page, respond};

/// Routers ask for these every second, so they get no line in the log.
const POLLED: [&str; 2] = ["/health", "/metrics"];

/// The server, as a handler receives it.
type Shared = State<Arc<Server>>;

/// A request that has a place, and whose body has come.
struct Admitted {
    body: Bytes,
    place: Arc<Place>,
    record: Record,
}

pub fn router(server: Server) -> Router {
    let server = Arc::new(server);
    let report = |State(server): Shared| async move {
        ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], server.service.metrics.render())
    };
    let mut keyed = Router::new().route("/v1/models", get(list_models)).route("/v1/models/{*id}", get(find_model));
    for protocol in Protocol::ALL {
        keyed = keyed.route(protocol.path(), post(move |state, request| generate(state, protocol, request)));
    }
    for lookup in Lookup::ALL {
        keyed = keyed.route(lookup.path(), post(move |state, request| look_up(state, lookup, request)));
    }
    for encoding in Encoding::ALL {
        keyed = keyed.route(encoding.path(), post(move |state, request| encode(state, encoding, request)));
    }
    keyed
        .route_layer(middleware::from_fn_with_state(server.clone(), authorize))
        .route("/health", get(health))
        .route("/metrics", get(report))
        .merge(page::routes())
        .fallback(async |uri: Uri| {
            let message = format!("there is nothing at {}; the API is under /v1", uri.path());
            ApiError::new(StatusCode::NOT_FOUND, "unknown_url", message)
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            let message = format!("{} does not take {method}", uri.path());
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
        })
        .layer(middleware::from_fn_with_state(server.clone(), receive))
        .with_state(server)
}

/// What every request goes through: the check of its host, the leave for other sites, and the log.
async fn receive(State(server): Shared, mut request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let is_of_messages = path.starts_with(Protocol::Messages.path());
    let record = Record::new((!POLLED.contains(&path)).then(|| format!("{} {path}", request.method())));
    request.extensions_mut().insert(record.clone());

    let grant = cors::grant(&server.origins, request.method(), request.headers());
    let mut response = match server.gate.check_host(request.headers()) {
        Err(error) => error.into_response(),
        Ok(()) if grant.is_preflight => StatusCode::NO_CONTENT.into_response(),
        Ok(()) => next.run(request).await,
    };
    response.headers_mut().extend(grant.headers);
    record.status(response.status());
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        record.error(&error);
        if is_of_messages {
            response.headers_mut().remove(header::CONTENT_LENGTH);
            *response.body_mut() = error.body_for_messages().to_string().into();
        }
    }
    response
}

async fn authorize(State(server): Shared, request: Request, next: Next) -> Result<Response> {
    server.gate.check_key(request.headers())?;
    Ok(next.run(request).await)
}

async fn health(State(server): Shared) -> Result<Json<Value>> {
    match server.service.catalog.trouble() {
        None => Ok(Json(json!({ "status": "ok" }))),
        Some(trouble) => Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "not_generating", trouble)),
    }
}

async fn list_models(State(server): Shared) -> Json<Value> {
    Json(json!({ "object": "list", "data": server.service.catalog.cards() }))
}

async fn find_model(
    State(server): Shared,
    id: std::result::Result<Path<String>, PathRejection>,
) -> Result<Json<Value>> {
    let Path(id) = id.map_err(|error| ApiError::invalid("model", error.body_text()))?;
    let catalog = &server.service.catalog;
    Ok(Json(catalog.card(catalog.find(Some(&id))?)))
}

/// When the client goes, this future or the stream that it made is dropped, and with it the receiver of the events.
/// That is how the worker learns to cancel the request.
async fn generate(State(server): Shared, protocol: Protocol, request: Request) -> Result<Response> {
    let Admitted { body, place, record } = admit(&server, request).await?;
    let taken = server.service.submit(protocol, body, server.places.begin_work(&place), record).await;
    respond::respond(taken.inspect_err(|_| server.service.metrics.count(Outcome::Refused))?, place).await
}

async fn look_up(State(server): Shared, lookup: Lookup, request: Request) -> Result<Response> {
    let Admitted { body, place, record } = admit(&server, request).await?;
    Ok(respond::json(server.service.look_up(lookup, body, &server.places.begin_work(&place), &record).await?))
}

async fn encode(State(server): Shared, encoding: Encoding, request: Request) -> Result<Response> {
    let Admitted { body, place, record } = admit(&server, request).await?;
    Ok(respond::json(server.service.encode(encoding, body, server.places.begin_work(&place), &record).await?))
}

async fn admit(server: &Server, mut request: Request) -> Result<Admitted> {
    let extensions = request.extensions_mut();
    let record = extensions.remove::<Record>().expect("the outer layer gives every request one");
    let ConnectInfo(connection) = extensions.remove::<ConnectInfo<Connection>>().expect("the listener gives one");
    let metrics = &server.service.metrics;
    let refused = |_: &ApiError| metrics.count(Outcome::Refused);

    let most_bytes = body::most_bytes(server.service.catalog.may_see());
    let body = body::announced(request, most_bytes).inspect_err(refused)?;
    let Some(place) = server.places.take(&connection).await else {
        metrics.count(Outcome::Busy);
        body::discard(body, most_bytes).await;
        return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", "the queue is full; try again shortly"));
    };
    connection.set_uploading(true);
    let body = body::read(body, most_bytes).await;
    connection.set_uploading(false);
    Ok(Admitted { body: body.inspect_err(refused)?, place, record })
}
