//! Replies in OpenAI's shape. A whole reply is written as one chunk that has all the outputs, so the two cannot differ.

use std::sync::Arc;
use std::time::SystemTime;

use axum::Json;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use hipc_dispatch::{Finish, Token};
use hipc_text::{Call, Piece};
use serde_json::{Map, Value, json};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::Model;
use super::error::{ApiError, Result};
use super::request::{Delivery, Endpoint};
use super::worker::{Event, Output, Usage};

/// What OpenAI writes for a token that cannot be.
const IMPOSSIBLE: f32 = -9999.0;

/// Turns one request's events into its response.
pub struct Writer {
    model: Arc<Model>,
    delivery: Delivery,
    id: String,
    created: u64,
    /// Tool calls so far.
    calls: usize,
    /// Characters of the tokens so far.
    offset: usize,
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
    pub fn new(model: Arc<Model>, delivery: Delivery) -> Self {
        let id = unique(if delivery.endpoint == Endpoint::Chat { "chatcmpl-" } else { "cmpl-" });
        Self { model, delivery, id, created: now(), calls: 0, offset: 0 }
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
                    return Ok(Json(self.object(Some(choice), Some(usage))).into_response());
                }
                Event::Failed(error) => return Err(error),
            }
        }
        Err(ApiError::internal("the engine has stopped"))
    }

    fn stream(mut self, events: UnboundedReceiver<Event>) -> Response {
        let opening = self.opening_chunk();
        let chunks = UnboundedReceiverStream::new(events).filter_map(move |event| self.chunk(event));
        let lines = tokio_stream::iter(opening).chain(chunks).map(|chunk| chunk.to_string());
        let lines = lines.chain(tokio_stream::once("[DONE]".to_owned()));
        let events = lines.map(|line| Ok::<_, std::convert::Infallible>(sse::Event::default().data(line)));
        Sse::new(events).keep_alive(KeepAlive::default()).into_response()
    }

    /// A chat's stream starts with a chunk that names the role. A completion's has no such chunk.
    fn opening_chunk(&mut self) -> Option<Value> {
        if self.delivery.endpoint != Endpoint::Chat {
            return None;
        }
        let mut choice = self.choice(Output::default(), None);
        choice["delta"] = json!({ "role": "assistant", "content": "" });
        Some(self.object(Some(choice), None))
    }

    /// What a stream says of an event, if anything.
    fn chunk(&mut self, event: Event) -> Option<Value> {
        let choice = match event {
            Event::Output(output) => self.choice(output, None),
            Event::Finished(reason) => self.choice(Output::default(), Some(reason)),
            Event::Used(usage) if self.delivery.usage => return Some(self.object(None, Some(usage))),
            Event::Used(_) => return None,
            Event::Failed(error) => return Some(error.body()),
        };
        Some(self.object(Some(choice), None))
    }

    /// The outer object of a whole reply, or of one chunk.
    fn object(&self, choice: Option<Value>, usage: Option<Usage>) -> Value {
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
        json!({
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model.id,
            "choices": choice.as_slice(),
            "usage": usage,
        })
    }

    /// The one entry of `choices`.
    fn choice(&mut self, output: Output, finish: Option<Finish>) -> Value {
        let parts = self.sort_pieces(output.pieces);
        let reason = finish.map(|finish| match finish {
            Finish::Length => "length",
            Finish::Stop if self.calls > 0 => "tool_calls",
            Finish::Stop => "stop",
        });
        let is_empty_chunk = self.delivery.stream && output.tokens.is_empty();
        let has_logprobs = self.delivery.logprobs && !is_empty_chunk;
        if self.delivery.endpoint == Endpoint::Completion {
            let logprobs = has_logprobs.then(|| self.completion_logprobs(&output.tokens));
            return json!({ "index": 0, "text": parts.content, "logprobs": logprobs, "finish_reason": reason });
        }
        let key = if self.delivery.stream { "delta" } else { "message" };
        let message = self.message(parts);
        let logprobs = has_logprobs.then(|| self.chat_logprobs(&output.tokens));
        json!({ "index": 0, key: message, "logprobs": logprobs, "finish_reason": reason })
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

    fn chat_logprobs(&self, tokens: &[Token]) -> Value {
        let entry = |id: u32, logprob: f32| {
            let bytes = self.model.tokenizer().bytes(id);
            json!({ "token": String::from_utf8_lossy(&bytes), "logprob": logprob.max(IMPOSSIBLE), "bytes": bytes })
        };
        let with_alternatives = |token: &Token| {
            let mut own = entry(token.id, token.logprob.unwrap_or(IMPOSSIBLE));
            own["top_logprobs"] = token.likeliest.iter().map(|&(id, logprob)| entry(id, logprob)).collect();
            own
        };
        json!({ "content": tokens.iter().map(with_alternatives).collect::<Value>(), "refusal": null })
    }

    fn completion_logprobs(&mut self, tokens: &[Token]) -> Value {
        // Tokens are the keys of an object here, so no two may have the same name. A token that holds only part of a
        // character is therefore named by its bytes.
        let name = |id: u32| {
            String::from_utf8(self.model.tokenizer().bytes(id))
                .unwrap_or_else(|error| format!("bytes:{}", error.as_bytes().escape_ascii()))
        };
        let mut names = vec![];
        let mut logprobs = vec![];
        let mut likeliest = vec![];
        let mut offsets = vec![];
        for token in tokens {
            let mut top = Map::new();
            for &(id, logprob) in &token.likeliest {
                top.entry(name(id)).or_insert(logprob.max(IMPOSSIBLE).into());
            }
            names.push(name(token.id));
            logprobs.push(token.logprob.unwrap_or(IMPOSSIBLE).max(IMPOSSIBLE));
            likeliest.push(top);
            offsets.push(self.offset);
            self.offset += characters_begun(&self.model.tokenizer().bytes(token.id));
        }
        json!({ "tokens": names, "token_logprobs": logprobs, "top_logprobs": likeliest, "text_offset": offsets })
    }
}

/// How many characters start in these bytes of UTF-8. Every character has one byte that does not continue another.
fn characters_begun(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| byte >> 6 != 0b10).count()
}

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

fn unique(prefix: &str) -> String {
    format!("{prefix}{:024x}", fastrand::u128(..1 << 96))
}
