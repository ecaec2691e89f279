//! What OpenAI's two kinds of completion share: some fields, and the shape of a reply.

use std::iter::once;
use std::sync::Arc;

use hipc_dispatch::{Finish, Token, TokenKind};
use hipc_text::{Piece, Said};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::logprobs::{Progress, Scored};
use super::{Choice, Delivery, Frame, Pieces, Writer, now, unique, with_member};
use crate::Model;
use crate::error::Result;
use crate::fields::Fields;
use crate::inquiry::{MOST_CHOICES, Options};
use crate::worker::{Event, Usage};

/// Alternatives that a token's log-probability may come with.
pub const LIKELIEST: usize = 20;

/// What the writer needs to know of the request.
#[derive(Clone, Serialize, Deserialize)]
pub struct Form {
    /// For each raw prompt, what is repeated of it. Absent in a chat.
    prompts: Option<Vec<Option<Echo>>>,
    /// Replies to each prompt.
    choices: usize,
    /// Whether a stream ends with a chunk of usage.
    usage: bool,
    logprobs: bool,
}

/// A prompt, as it stands before its replies.
#[derive(Clone, Serialize, Deserialize)]
pub struct Echo {
    pub text: String,
    /// The scheduler gives all the others, with their scores.
    pub first_token: u32,
    /// As in [`Progress`].
    pub unshown: usize,
}

/// The field `stream_options`.
#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

pub fn options(model: &Model, fields: &mut Fields) -> Result<Options> {
    let choices = fields.within("n", 1..=MOST_CHOICES)?.unwrap_or(1);
    Ok(Options { choices, ..Options::take(model, fields, "stop")? })
}

/// The newer field wins.
pub fn take_limits(options: &mut Options, fields: &mut Fields, least: u32) -> Result<()> {
    options.take_limit(fields, "max_tokens", least)?;
    options.take_limit(fields, "max_completion_tokens", least)
}

pub fn delivery(fields: &mut Fields, options: &Options, prompts: Option<Vec<Option<Echo>>>) -> Result<Delivery> {
    let usage =
        fields.take::<StreamOptions>("stream_options")?.is_some_and(|options| options.include_usage == Some(true));
    let form = Form { prompts, choices: options.choices, usage, logprobs: options.logprobs.is_some() };
    Ok(Delivery { stream: fields.flag("stream")?, form: super::Form::Completions(form) })
}

/// Writes a completion or a chat completion.
pub struct Completions {
    model: Arc<Model>,
    form: Form,
    is_stream: bool,
    id: String,
    created: u64,
    states: Vec<State>,
}

/// What has been written of one choice.
#[derive(Clone, Default)]
struct State {
    progress: Progress,
    /// Calls that a stream has begun, and those that it has ended.
    begun: usize,
    whole: usize,
}

/// One entry of `choices`. Its `logprobs` are null, and stand beside it if there are any.
struct Entry {
    json: Value,
    logprobs: Option<Pieces>,
}

impl Completions {
    pub fn new(model: Arc<Model>, form: Form, is_stream: bool) -> Self {
        let id = unique(if form.prompts.is_some() { "cmpl-" } else { "chatcmpl-" });
        let count = form.choices * form.prompts.as_ref().map_or(1, Vec::len);
        Self { model, form, is_stream, id, created: now(), states: vec![State::default(); count] }
    }

    fn is_chat(&self) -> bool {
        self.form.prompts.is_none()
    }

    /// What a choice starts with, if it repeats its prompt.
    fn echo(&mut self, index: usize) -> Option<Choice> {
        let Echo { text, first_token, unshown } = self.form.prompts.as_ref()?[index / self.form.choices].clone()?;
        self.states[index].progress.unshown = unshown;
        let first = Token { id: first_token, kind: TokenKind::Prompt, logprob: None, likeliest: Vec::new() };
        Some(Choice { pieces: vec![Piece::Content(text)], tokens: vec![first], finish: None })
    }

    fn chunk(&self, entry: Option<Entry>, usage: Option<Usage>) -> Frame {
        Frame { name: None, data: self.object(Vec::from_iter(entry), usage).collect() }
    }

    /// The outer object of a whole reply, or of one chunk.
    fn object(&self, entries: Vec<Entry>, usage: Option<Usage>) -> Pieces {
        let kind = match (self.is_chat(), self.is_stream) {
            (true, true) => "chat.completion.chunk",
            (true, false) => "chat.completion",
            (false, _) => "text_completion",
        };
        let usage = usage.map(|Usage { prompt, cached, completion, .. }| {
            json!({
                "prompt_tokens": prompt,
                "completion_tokens": completion,
                "total_tokens": prompt + completion,
                "prompt_tokens_details": { "cached_tokens": cached },
            })
        });
        let object = json!({
            "id": self.id, "object": kind, "created": self.created, "model": self.model.id, "choices": null, "usage": usage,
        });
        let with_comma = |(nth, entry): (usize, Entry)| {
            let text = match entry.logprobs {
                Some(logprobs) => with_member(&entry.json, "logprobs", logprobs),
                None => Box::new(once(entry.json.to_string())),
            };
            (nth > 0).then(|| ",".to_owned()).into_iter().chain(text)
        };
        let list = once("[".to_owned()).chain(entries.into_iter().enumerate().flat_map(with_comma));
        with_member(&object, "choices", Box::new(list.chain(once("]".to_owned()))))
    }

    fn entry(&mut self, index: usize, choice: Choice) -> Entry {
        let (key, body) = match (self.is_chat(), self.is_stream) {
            (true, true) => ("delta", self.delta(index, choice.pieces)),
            (true, false) => ("message", self.message(index, choice.pieces)),
            (false, _) => ("text", Said::from_iter(choice.pieces).content.into()),
        };
        let is_chat = self.is_chat();
        let state = &mut self.states[index];
        let reason = choice.finish.map(|finish| match finish {
            Finish::Length => "length",
            Finish::Stop if state.whole > 0 => "tool_calls",
            Finish::Stop => "stop",
        });
        let is_empty_chunk = self.is_stream && choice.tokens.is_empty();
        let has_logprobs = self.form.logprobs && !is_empty_chunk;
        let scored = has_logprobs.then(|| Scored::new(self.model.clone(), choice.tokens, &mut state.progress));
        Entry {
            json: json!({ "index": index, key: body, "logprobs": null, "finish_reason": reason }),
            logprobs: scored.map(if is_chat { Scored::of_a_chat } else { Scored::of_a_completion }),
        }
    }

    /// A chat's whole message. One without text has an empty content, or a null one if it has calls.
    fn message(&mut self, index: usize, pieces: Vec<Piece>) -> Value {
        let Said { reasoning, content, calls, .. } = Said::from_iter(pieces);
        self.states[index].whole = calls.len();
        let content = (calls.is_empty() || !content.is_empty()).then_some(content);
        let mut message = json!({ "role": "assistant", "content": content, "refusal": null });
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.iter().map(|call| new_call(&call.name, &call.arguments)).collect();
        }
        message
    }

    /// What is new of a chat's message.
    fn delta(&mut self, index: usize, pieces: Vec<Piece>) -> Value {
        let state = &mut self.states[index];
        let mut calls: Vec<Value> = Vec::new();
        let mut texts = Said::default();
        for piece in pieces {
            match piece {
                Piece::CallStart(name) => {
                    let mut call = new_call(&name, "");
                    call["index"] = state.begun.into();
                    calls.push(call);
                    state.begun += 1;
                }
                Piece::Arguments(text) => match calls.last_mut().filter(|call| call["index"] == state.begun - 1) {
                    Some(call) => append(&mut call["function"]["arguments"], &text),
                    None => calls.push(json!({ "index": state.begun - 1, "function": { "arguments": text } })),
                },
                Piece::CallEnd => state.whole += 1,
                Piece::CallBroken => {}
                text => texts.extend([text]),
            }
        }
        let mut delta = json!({});
        for (key, text) in [("reasoning_content", texts.reasoning), ("content", texts.content)] {
            if !text.is_empty() {
                delta[key] = text.into();
            }
        }
        if !calls.is_empty() {
            delta["tool_calls"] = calls.into();
        }
        delta
    }
}

impl Writer for Completions {
    /// A chat's choices each start with their role, and a completion's with any echo.
    fn opening(&mut self) -> Vec<Frame> {
        let mut frames = Vec::new();
        for index in 0..self.states.len() {
            let start = if self.is_chat() { Some(Choice::default()) } else { self.echo(index) };
            let Some(start) = start else { continue };
            let mut entry = self.entry(index, start);
            if self.is_chat() {
                entry.json["delta"] = json!({ "role": "assistant", "content": "" });
            }
            frames.push(self.chunk(Some(entry), None));
        }
        frames
    }

    fn frames(&mut self, event: Event) -> Vec<Frame> {
        let done = Frame { name: None, data: "[DONE]".to_owned() };
        let entry = match event {
            Event::Output { choice, pieces, token } => {
                self.entry(choice, Choice { pieces, tokens: Vec::from_iter(token), finish: None })
            }
            Event::Finished { choice, finish } => {
                self.entry(choice, Choice { finish: Some(finish), ..Choice::default() })
            }
            Event::Used(usage) if self.form.usage => return vec![self.chunk(None, Some(usage)), done],
            Event::Used(_) => return vec![done],
            Event::Failed(error) => return vec![Frame { name: None, data: error.body().to_string() }, done],
        };
        vec![self.chunk(Some(entry), None)]
    }

    fn whole(&mut self, choices: Vec<Choice>, usage: Usage) -> Pieces {
        let mut entries = Vec::new();
        for (index, choice) in choices.into_iter().enumerate() {
            let mut all = self.echo(index).unwrap_or_default();
            all.pieces.extend(choice.pieces);
            all.tokens.extend(choice.tokens);
            entries.push(self.entry(index, Choice { finish: choice.finish, ..all }));
        }
        self.object(entries, Some(usage))
    }
}

fn new_call(name: &str, arguments: &str) -> Value {
    json!({ "id": unique("call_"), "type": "function", "function": { "name": name, "arguments": arguments } })
}

fn append(string: &mut Value, more: &str) {
    if let Value::String(text) = string {
        text.push_str(more);
    }
}
