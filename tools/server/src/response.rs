//! Replies in OpenAI's shape. A whole reply is written as one chunk that has all the outputs, so the two cannot differ.

use std::convert::Infallible;
use std::iter::once;
use std::sync::Arc;
use std::time::SystemTime;

use axum::body::Body;
use axum::http::header;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use hipc_dispatch::Finish;
use hipc_text::{Call, Piece};
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::Model;
use super::error::{ApiError, Result};
use super::logprobs::{Pieces, Scored};
use super::places::Place;
use super::request::{Delivery, Endpoint};
use super::worker::{Event, Output, Usage};

/// Turns one request's events into its response.
pub struct Writer {
    model: Arc<Model>,
    delivery: Delivery,
    id: String,
    created: u64,
    /// Tool calls so far.
    calls: usize,
    /// Characters of the tokens so far.
    characters: usize,
    /// It is kept until the reply's last part is written, since the events that wait for a slow client take memory.
    place: Option<Arc<Place>>,
}

/// The one entry of `choices`. Its `logprobs` are null, and stand beside it if there are any.
struct Choice {
    entry: Value,
    logprobs: Option<Pieces>,
}

/// The pieces of one output, sorted by kind.
#[derive(Default)]
struct Parts {
    reasoning: String,
    content: String,
    /// Tool calls, each as its JSON.
    calls: Vec<Value>,
}

impl Writer {
    pub fn new(model: Arc<Model>, delivery: Delivery, place: Arc<Place>) -> Self {
        let id = unique(if delivery.endpoint == Endpoint::Chat { "chatcmpl-" } else { "cmpl-" });
        Self { model, delivery, id, created: now(), calls: 0, characters: 0, place: Some(place) }
    }

    pub async fn respond(self, events: UnboundedReceiver<Event>) -> Result<Response> {
        if self.delivery.stream { Ok(self.stream(events)) } else { self.whole(events).await }
    }

    async fn whole(mut self, mut events: UnboundedReceiver<Event>) -> Result<Response> {
        let mut all = Output::default();
        let mut finish = None;
        while let Some(event) = events.recv().await {
            match event {
                Event::Output(output) => {
                    all.pieces.extend(output.pieces);
                    all.tokens.extend(output.tokens);
                }
                Event::Finished(reason) => finish = Some(reason),
                Event::Used(usage) => {
                    let choice = self.choice(all, finish);
                    let text = self.object(Some(choice), Some(usage));
                    return Ok(([(header::CONTENT_TYPE, "application/json")], self.body(text)).into_response());
                }
                Event::Failed(error) => return Err(error),
            }
        }
        Err(ApiError::internal("the engine has stopped"))
    }

    /// Log-probabilities are written as they are read, and the place is kept until the last of them.
    fn body(mut self, text: Pieces) -> Body {
        if !self.delivery.logprobs {
            return Body::from(String::from_iter(text));
        }
        let mut text = text.peekable();
        let next = move || {
            let piece = text.next();
            if text.peek().is_none() {
                self.place.take();
            }
            piece.map(Ok::<_, Infallible>)
        };
        Body::from_stream(tokio_stream::iter(std::iter::from_fn(next)))
    }

    fn stream(mut self, events: UnboundedReceiver<Event>) -> Response {
        let opening = self.opening_chunk();
        let chunks = UnboundedReceiverStream::new(events).filter_map(move |event| self.chunk(event));
        let lines = tokio_stream::iter(opening).chain(chunks);
        let lines = lines.chain(tokio_stream::once("[DONE]".to_owned()));
        let events = lines.map(|line| Ok::<_, Infallible>(sse::Event::default().data(line)));
        Sse::new(events).keep_alive(KeepAlive::default()).into_response()
    }

    /// A chat's stream starts with a chunk that names the role. A completion's has no such chunk.
    fn opening_chunk(&mut self) -> Option<String> {
        if self.delivery.endpoint != Endpoint::Chat {
            return None;
        }
        let mut choice = self.choice(Output::default(), None);
        choice.entry["delta"] = json!({ "role": "assistant", "content": "" });
        Some(self.object(Some(choice), None).collect())
    }

    /// What a stream says of an event, if anything.
    fn chunk(&mut self, event: Event) -> Option<String> {
        // A client that has its answer must find its place free.
        if !matches!(event, Event::Output(_)) {
            self.place = None;
        }
        let choice = match event {
            Event::Output(output) => self.choice(output, None),
            Event::Finished(reason) => self.choice(Output::default(), Some(reason)),
            Event::Used(usage) if self.delivery.usage => return Some(self.object(None, Some(usage)).collect()),
            Event::Used(_) => return None,
            Event::Failed(error) => return Some(error.body().to_string()),
        };
        Some(self.object(Some(choice), None).collect())
    }

    /// The outer object of a whole reply, or of one chunk.
    fn object(&self, choice: Option<Choice>, usage: Option<Usage>) -> Pieces {
        let kind = match self.delivery.endpoint {
            Endpoint::Chat if self.delivery.stream => "chat.completion.chunk",
            Endpoint::Chat => "chat.completion",
            Endpoint::Completion => "text_completion",
        };
        let usage = usage.map(|Usage { prompt, cached, completion }| {
            json!({
                "prompt_tokens": prompt,
                "completion_tokens": completion,
                "total_tokens": prompt + completion,
                "prompt_tokens_details": { "cached_tokens": cached },
            })
        });
        let object = json!({
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model.id,
            "choices": choice.as_ref().map(|choice| &choice.entry).as_slice(),
            "usage": usage,
        });
        let text = object.to_string();
        let Some(logprobs) = choice.and_then(|choice| choice.logprobs) else { return Box::new(once(text)) };
        // A string has its quotes escaped, so only the key itself is spelled like this.
        let (before, after) = text.split_once("\"logprobs\":null").expect("a choice has that key");
        Box::new(once(format!("{before}\"logprobs\":")).chain(logprobs).chain(once(after.to_owned())))
    }

    fn choice(&mut self, output: Output, finish: Option<Finish>) -> Choice {
        let parts = self.sort_pieces(output.pieces);
        let reason = finish.map(|finish| match finish {
            Finish::Length => "length",
            Finish::Stop if self.calls > 0 => "tool_calls",
            Finish::Stop => "stop",
        });
        let is_empty_chunk = self.delivery.stream && output.tokens.is_empty();
        let has_logprobs = self.delivery.logprobs && !is_empty_chunk;
        let scored = has_logprobs.then(|| Scored::new(self.model.clone(), output.tokens, &mut self.characters));
        if self.delivery.endpoint == Endpoint::Completion {
            let entry = json!({ "index": 0, "text": parts.content, "logprobs": null, "finish_reason": reason });
            return Choice { entry, logprobs: scored.map(Scored::of_a_completion) };
        }
        let key = if self.delivery.stream { "delta" } else { "message" };
        let entry = json!({ "index": 0, key: self.message(parts), "logprobs": null, "finish_reason": reason });
        Choice { entry, logprobs: scored.map(Scored::of_a_chat) }
    }

    fn sort_pieces(&mut self, pieces: Vec<Piece>) -> Parts {
        let mut parts = Parts::default();
        for piece in pieces {
            match piece {
                Piece::Reasoning(text) => parts.reasoning += &text,
                Piece::Content(text) => parts.content += &text,
                Piece::Call(call) => parts.calls.push(self.next_call(call)),
            }
        }
        parts
    }

    /// Counts a tool call, and gives it an id. In a stream it also has its place among the reply's calls.
    fn next_call(&mut self, call: Call) -> Value {
        let function = json!({ "name": call.name, "arguments": Value::from(call.arguments).to_string() });
        let mut entry = json!({ "id": unique("call_"), "type": "function", "function": function });
        if self.delivery.stream {
            entry["index"] = self.calls.into();
        }
        self.calls += 1;
        entry
    }

    /// A chat's whole message or, in a stream, only what is new of it.
    fn message(&self, parts: Parts) -> Value {
        let Parts { reasoning, content, calls } = parts;
        let mut message = if self.delivery.stream {
            json!({})
        } else {
            // A message without text has an empty content, or a null one if it has calls.
            let no_text = if calls.is_empty() { json!("") } else { Value::Null };
            json!({ "role": "assistant", "content": no_text, "refusal": null })
        };
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        if !content.is_empty() {
            message["content"] = content.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        message
    }
}

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

fn unique(prefix: &str) -> String {
    format!("{prefix}{:024x}", fastrand::u128(..1 << 96))
}
