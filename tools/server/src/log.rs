//! The server's lines on stderr: one for each request, and one for each thing that it has passed over.

use std::collections::HashSet;
use std::fmt::{Arguments, Write as _};
use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::http::StatusCode;

use super::error::{ApiError, shortened};
use super::worker::Usage;
use super::{locked, socket};

/// Whoever starts a server with a pipe for stderr may read no further than its address. Lines are dropped while so many
/// bytes are unread, since a full pipe would stop the server.
const MOST_UNREAD: usize = 32 << 10;
/// Things that are remembered as passed over. Any further ones are not logged.
const MOST_NOTED: usize = 256;

/// A client's text may be in it, so control characters are escaped.
pub fn line(text: Arguments) {
    if socket::unread_bytes(libc::STDERR_FILENO) > MOST_UNREAD {
        return;
    }
    let mut line = String::new();
    for character in text.to_string().chars() {
        if character.is_control() { line.extend(character.escape_default()) } else { line.push(character) }
    }
    _ = std::io::stderr().write_all((line + "\n").as_bytes());
}

/// What requests have had that the server does not know.
#[derive(Default)]
pub struct PassedOver(Mutex<HashSet<String>>);

impl PassedOver {
    /// Logs each the first time that it comes.
    pub fn note(&self, things: &[String]) {
        let mut noted = locked(&self.0);
        for thing in things.iter().map(shortened) {
            if noted.len() < MOST_NOTED && noted.insert(thing.clone()) {
                line(format_args!("Ignoring {thing}, in this request and any later one"));
            }
        }
    }
}

/// One request's line. It is written when the last copy is dropped, which in a stream is at its end.
#[derive(Clone)]
pub struct Record(Arc<Mutex<Facts>>);

/// What is known of a request so far.
struct Facts {
    /// The method and the path. Absent if the request gets no line.
    request: Option<String>,
    arrived: Instant,
    status: Option<StatusCode>,
    model: Option<String>,
    usage: Option<Usage>,
    error: Option<String>,
}

impl Record {
    pub fn new(request: Option<String>) -> Self {
        let facts = Facts { request, arrived: Instant::now(), status: None, model: None, usage: None, error: None };
        Self(Arc::new(Mutex::new(facts)))
    }

    pub fn status(&self, status: StatusCode) {
        locked(&self.0).status = Some(status);
    }

    pub fn model(&self, id: &str) {
        locked(&self.0).model = Some(id.to_owned());
    }

    pub fn usage(&self, usage: Usage) {
        locked(&self.0).usage = Some(usage);
    }

    pub fn error(&self, error: &ApiError) {
        locked(&self.0).error = Some(error.message().to_owned());
    }
}

impl Drop for Facts {
    fn drop(&mut self) {
        let Some(request) = &self.request else { return };
        let status = self.status.map_or("cancelled".to_owned(), |status| status.as_u16().to_string());
        let mut text = format!("{} {status} {:.3}s", shortened(request), self.arrived.elapsed().as_secs_f64());
        if let Some(model) = &self.model {
            _ = write!(text, " {model}");
        }
        if let Some(Usage { prompt, cached, completion, .. }) = self.usage {
            _ = write!(text, ": {prompt} prompt tokens ({cached} cached), {completion} new");
        }
        if let Some(error) = &self.error {
            _ = write!(text, ": {error}");
        }
        line(format_args!("{text}"));
    }
}
