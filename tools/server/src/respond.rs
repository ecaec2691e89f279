//! A request's events as an HTTP response, whole or streamed.
//!
//! Its place is kept until the reply's last part is written, since what waits for a slow client takes memory.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::http::header;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};

use super::api::{Frame, Pieces};
use super::error::Result;
use super::places::Place;
use super::service::Taken;
use super::worker::Event;

/// A whole reply of up to so many bytes is sent with its length. A longer one is written as it is read.
const SHORT_REPLY: usize = 64 << 10;

pub async fn respond(taken: Taken, place: Arc<Place>) -> Result<Response> {
    if taken.is_stream { Ok(streamed(taken, place)) } else { Ok(json(body(taken.whole().await?, place))) }
}

pub fn json(body: impl IntoResponse) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}

fn body(mut text: Pieces, place: Arc<Place>) -> Body {
    let mut start = String::new();
    while start.len() <= SHORT_REPLY {
        match text.next() {
            Some(piece) => start += &piece,
            None => return Body::from(start),
        }
    }
    let mut place = Some(place);
    let mut text = std::iter::once(start).chain(text).peekable();
    let next = move || {
        let piece = text.next();
        if text.peek().is_none() {
            place.take();
        }
        piece.map(Ok::<_, Infallible>)
    };
    Body::from_stream(stream::iter(std::iter::from_fn(next)))
}

fn streamed(taken: Taken, place: Arc<Place>) -> Response {
    let Taken { mut events, mut writer, record, choices: mut unfinished, .. } = taken;
    let mut place = Some(place);
    let opening = writer.opening();
    let frames = stream::poll_fn(move |context| events.poll_recv(context)).flat_map(move |event| {
        match &event {
            Event::Output { .. } => {}
            Event::Finished { .. } => unfinished -= 1,
            Event::Used(usage) => record.usage(*usage),
            Event::Failed(error) => record.error(error),
        }
        // A client that has its answer must find its place free.
        if unfinished == 0 || matches!(event, Event::Failed(_)) {
            place.take();
        }
        stream::iter(writer.frames(event))
    });
    let events = stream::iter(opening).chain(frames).map(|Frame { name, data }| {
        let named = name.map_or_else(sse::Event::default, |name| sse::Event::default().event(name));
        Ok::<_, Infallible>(named.data(data))
    });
    Sse::new(events).keep_alive(KeepAlive::default()).into_response()
}
