//! The protocols. Each reads its fields into the one [`Inquiry`], and writes the one stream of [`Event`]s in its own shape.

mod blocks;
pub mod chat;
mod completions;
mod logprobs;
pub mod messages;
mod prompts;
mod responses;
pub mod tokens;
pub mod vectors;

use std::iter::once;
use std::sync::Arc;
use std::time::SystemTime;

use hipc_dispatch::{Finish, Token};
use hipc_text::Piece;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Model;
use crate::error::Result;
use crate::fields::Fields;
use crate::inquiry::{Checked, Inquiry};
use crate::worker::{Event, Usage};

/// A route that generates text.
#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    ChatCompletions,
    Completions,
    Responses,
    Messages,
}

/// How the client wants its reply.
#[derive(Serialize, Deserialize)]
pub struct Delivery {
    pub stream: bool,
    pub form: Form,
}

/// What a protocol's writer needs to know of the request.
#[derive(Serialize, Deserialize)]
pub enum Form {
    Completions(completions::Form),
    Responses(responses::write::Form),
    Messages,
}

/// Text that adds up to one JSON value.
pub type Pieces = Box<dyn Iterator<Item = String> + Send>;

/// One server-sent event.
pub struct Frame {
    pub name: Option<String>,
    pub data: String,
}

/// All that one reply of a request has given.
#[derive(Default)]
pub struct Choice {
    pub pieces: Vec<Piece>,
    /// Only if log-probabilities are wanted.
    pub tokens: Vec<Token>,
    pub finish: Option<Finish>,
}

/// Writes one request's response, either as a stream or whole.
pub trait Writer: Send {
    /// What a stream starts with.
    fn opening(&mut self) -> Vec<Frame>;

    /// What a stream says of an event. It ends with the usage or a failure.
    fn frames(&mut self, event: Event) -> Vec<Frame>;

    fn whole(&mut self, choices: Vec<Choice>, usage: Usage) -> Pieces;
}

impl Protocol {
    pub const ALL: [Self; 4] = [Self::ChatCompletions, Self::Completions, Self::Responses, Self::Messages];

    pub fn path(self) -> &'static str {
        match self {
            Self::ChatCompletions => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
        }
    }

    /// The field that holds the prompt.
    pub fn prompt_field(self) -> &'static str {
        match self {
            Self::ChatCompletions | Self::Messages => "messages",
            Self::Completions => "prompt",
            Self::Responses => "input",
        }
    }

    pub fn read(self, model: &Model, fields: &mut Fields) -> Result<Inquiry> {
        match self {
            Self::ChatCompletions => chat::read(model, fields),
            Self::Completions => prompts::read(model, fields),
            Self::Responses => responses::read::read(model, fields),
            Self::Messages => messages::read::read(model, fields),
        }
    }
}

pub fn writer(model: Arc<Model>, checked: &Checked) -> Box<dyn Writer> {
    match &checked.delivery.form {
        Form::Completions(form) => {
            Box::new(completions::Completions::new(model, form.clone(), checked.delivery.stream))
        }
        Form::Responses(form) => Box::new(responses::write::Responses::new(&model, form.clone())),
        Form::Messages => Box::new(messages::write::Messages::new(&model, checked.prompts[0].tokens.len())),
    }
}

impl Frame {
    /// With the name that its `type` gives it.
    fn typed(data: &Value) -> Self {
        Self { name: data["type"].as_str().map(str::to_owned), data: data.to_string() }
    }
}

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

pub fn unique(prefix: &str) -> String {
    format!("{prefix}{:024x}", fastrand::u128(..1 << 96))
}

/// The text of an object, with `value` in place of the null that it has under `key`.
fn with_member(object: &Value, key: &str, value: Pieces) -> Pieces {
    let text = object.to_string();
    // A string has its quotes escaped, so only the key itself is spelled like this.
    let (before, after) = text.split_once(&format!("\"{key}\":null")).expect("the object has that key");
    Box::new(once(format!("{before}\"{key}\":")).chain(value).chain(once(after.to_owned())))
}
