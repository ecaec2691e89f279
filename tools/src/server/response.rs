//! Replies in OpenAI's shape. A whole reply is written as one chunk that has all the outputs, so the two cannot differ.

use std::sync::Arc;
use std::time::SystemTime;

use axum::Json;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use hipc_dispatch::{Finish, Token};
use hipc_text::Piece;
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

pub struct Writer {
    model: Arc<Model>,
    delivery: Delivery,
    id: String,
    created: u64,
    calls: usize,
    /// Characters of the tokens so far.
    offset: usize,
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
        let opening = (self.delivery.endpoint == Endpoint::Chat).then(|| {
            let mut choice = self.choice(Output::default(), None);
            choice["delta"] = json!({ "role": "assistant", "content": "" });
            self.object(Some(choice), None)
        });
        let chunks = UnboundedReceiverStream::new(events).filter_map(move |event| {
            let choice = match event {
                Event::Output(output) => self.choice(output, None),
                Event::Finished(reason) => self.choice(Output::default(), Some(reason)),
                Event::Used(usage) => return self.delivery.usage.then(|| self.object(None, Some(usage))),
                Event::Failed(error) => return Some(error.body()),
            };
            Some(self.object(Some(choice), None))
        });
        let lines = tokio_stream::iter(opening).chain(chunks).map(|chunk| chunk.to_string());
        let lines = lines.chain(tokio_stream::once("[DONE]".to_owned()));
        let events = lines.map(|line| Ok::<_, std::convert::Infallible>(sse::Event::default().data(line)));
        Sse::new(events).keep_alive(KeepAlive::default()).into_response()
    }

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

    fn choice(&mut self, output: Output, finish: Option<Finish>) -> Value {
        let mut reasoning = String::new();
        let mut content = String::new();
        let mut calls = Vec::new();
        for piece in output.pieces {
            match piece {
                Piece::Reasoning(text) => reasoning += &text,
                Piece::Content(text) => content += &text,
                Piece::Call(call) => {
                    let function = json!({ "name": call.name, "arguments": Value::from(call.arguments).to_string() });
                    let mut call = json!({ "id": unique("call_"), "type": "function", "function": function });
                    if self.delivery.stream {
                        call["index"] = self.calls.into();
                    }
                    self.calls += 1;
                    calls.push(call);
                }
            }
        }
        let reason = finish.map(|finish| match finish {
            Finish::Length => "length",
            Finish::Stop if self.calls > 0 => "tool_calls",
            Finish::Stop => "stop",
        });
        let has_logprobs = self.delivery.logprobs && !(self.delivery.stream && output.tokens.is_empty());
        if self.delivery.endpoint == Endpoint::Completion {
            let logprobs = has_logprobs.then(|| self.completion_logprobs(&output.tokens));
            return json!({ "index": 0, "text": content, "logprobs": logprobs, "finish_reason": reason });
        }

        let (key, mut message) = if self.delivery.stream {
            ("delta", json!({}))
        } else {
            ("message", json!({ "role": "assistant", "content": calls.is_empty().then_some(""), "refusal": null }))
        };
        for (name, text) in [("reasoning_content", reasoning), ("content", content)] {
            if !text.is_empty() {
                message[name] = text.into();
            }
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        let logprobs = has_logprobs.then(|| self.chat_logprobs(&output.tokens));
        json!({ "index": 0, key: message, "logprobs": logprobs, "finish_reason": reason })
    }

    fn chat_logprobs(&self, tokens: &[Token]) -> Value {
        let entry = |id: u32, logprob: f32| {
            let bytes = self.model.tokenizer.bytes(id);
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
        // Tokens are keys here, so the parts of characters need names that differ.
        let name = |id: u32| {
            String::from_utf8(self.model.tokenizer.bytes(id))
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
            // Every character has one byte that does not continue another.
            self.offset += self.model.tokenizer.bytes(token.id).iter().filter(|&&byte| byte >> 6 != 0b10).count();
        }
        json!({ "tokens": names, "token_logprobs": logprobs, "top_logprobs": likeliest, "text_offset": offsets })
    }
}

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

fn unique(prefix: &str) -> String {
    format!("{prefix}{:024x}", fastrand::u128(..1 << 96))
}
