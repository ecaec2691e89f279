//! A request's body, within the limits on its type, its size and its time.

use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use futures_util::StreamExt;

use super::error::{ApiError, Result};

const MOST_BYTES: usize = 8 << 20;
/// Enough for a chat that has several photos as a phone takes them.
const MOST_BYTES_WITH_IMAGES: usize = 64 << 20;
const MOST_TIME: Duration = Duration::from_secs(60);
/// How long a refusal waits for a body that nobody will read.
const DISCARD_TIME: Duration = Duration::from_secs(1);

/// The `Content-Type`, without parameters such as `; charset=utf-8`.
fn media_type(headers: &HeaderMap) -> Option<&str> {
    let value = headers.get(header::CONTENT_TYPE)?.to_str().ok()?;
    value.split(';').next().map(str::trim)
}

/// The limit on a body, for a server that may be sent images or not.
pub fn most_bytes(takes_images: bool) -> usize {
    if takes_images { MOST_BYTES_WITH_IMAGES } else { MOST_BYTES }
}

fn too_large(most_bytes: usize) -> ApiError {
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", format!("a body has at most {most_bytes} bytes"))
}

/// A request's body, unless its head is reason enough to refuse it.
pub fn announced(request: Request, most_bytes: usize) -> Result<Body> {
    // A web page may send other types to any address without asking first. Refusing them keeps pages from using a
    // server on the user's own machine.
    let is_json = media_type(request.headers()).is_some_and(|kind| kind.eq_ignore_ascii_case("application/json"));
    if !is_json {
        let message = "the body must have `Content-Type: application/json`";
        return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "invalid_content_type", message));
    }
    if request.body().size_hint().lower() > most_bytes as u64 {
        return Err(too_large(most_bytes));
    }
    Ok(request.into_body())
}

/// Gives `take` each part as it arrives.
async fn receive(body: Body, most_bytes: usize, mut take: impl FnMut(&[u8])) -> Result<()> {
    let mut parts = body.into_data_stream();
    let mut bytes = 0;
    while let Some(part) = parts.next().await {
        let part = part.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, "invalid_body", error))?;
        bytes += part.len();
        if bytes > most_bytes {
            return Err(too_large(most_bytes));
        }
        take(&part);
    }
    Ok(())
}

pub async fn read(body: Body, most_bytes: usize) -> Result<Bytes> {
    let mut whole = Vec::with_capacity(body.size_hint().lower() as usize);
    let received =
        tokio::time::timeout(MOST_TIME, receive(body, most_bytes, |part| whole.extend_from_slice(part))).await;
    let late = |_| {
        let message = format!("the body did not arrive within {} seconds", MOST_TIME.as_secs());
        ApiError::new(StatusCode::REQUEST_TIMEOUT, "body_timeout", message)
    };
    received.map_err(late)??;
    Ok(whole.into())
}

/// Reads a body and keeps none of it. A client that is still sending would see a broken connection, and not its refusal.
pub async fn discard(body: Body, most_bytes: usize) {
    _ = tokio::time::timeout(DISCARD_TIME, receive(body, most_bytes, |_| {})).await;
}
