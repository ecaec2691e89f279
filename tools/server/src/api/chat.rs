//! Reads a request of `/v1/chat/completions`.

use hipc_text::Message;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::completions::{self, LIKELIEST};
use crate::Model;
use crate::error::{ApiError, Result};
use crate::fields::{self, Fields};
use crate::inquiry::content::{Content, Transcript};
use crate::inquiry::images::Attached;
use crate::inquiry::talk::{Talk, ToolChoice, past_call};
use crate::inquiry::tools::{Function, Offer};
use crate::inquiry::{Input, Inquiry};

/// Who wrote a message.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

/// One entry of `messages`. Clients send whole replies back as messages, so other keys are let through.
#[derive(Deserialize)]
struct Turn {
    role: Role,
    #[serde(default)]
    content: Value,
    name: Option<String>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    tool_calls: Option<Vec<PastCall>>,
    tool_call_id: Option<String>,
    /// How some other APIs ask that a last message be continued.
    prefix: Option<bool>,
    audio: Option<IgnoredAny>,
    function_call: Option<IgnoredAny>,
}

/// One entry of a message's `content`, when that is a list.
#[derive(Deserialize)]
struct Part {
    r#type: String,
    #[serde(alias = "refusal")]
    text: Option<String>,
    /// The URL itself, or an object that has it as `url`.
    #[serde(default)]
    image_url: Value,
}

/// A tool call that the assistant made earlier in the chat.
#[derive(Deserialize)]
struct PastCall {
    id: Option<String>,
    function: Invocation,
}

/// The function that a past call named, and the arguments that it gave.
#[derive(Deserialize)]
struct Invocation {
    name: String,
    #[serde(default)]
    arguments: Value,
}

/// A tool, or the choice of one.
#[derive(Deserialize)]
struct Definition {
    r#type: String,
    function: Option<Function>,
}

/// The field `response_format`, or the `text.format` of a response.
#[derive(Deserialize)]
pub(super) struct Format {
    r#type: FormatKind,
    json_schema: Option<NamedSchema>,
    /// The same keys may also stand here.
    schema: Option<Map<String, Value>>,
    strict: Option<bool>,
}

/// Whether the answer is free text, any JSON object, or JSON that fits a schema.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum FormatKind {
    Text,
    JsonObject,
    JsonSchema,
}

/// The field `response_format.json_schema`.
#[derive(Deserialize)]
struct NamedSchema {
    schema: Map<String, Value>,
    strict: Option<bool>,
}

pub fn read(model: &Model, fields: &mut Fields) -> Result<Inquiry> {
    let mut options = completions::options(model, fields)?;
    completions::take_limits(&mut options, fields, 1)?;
    let wants_logprobs = fields.flag("logprobs")?;
    let alternatives = fields.within("top_logprobs", 0..=LIKELIEST)?.unwrap_or(0);
    if alternatives > 0 && !wants_logprobs {
        return Err(ApiError::invalid("top_logprobs", "it needs `logprobs` to be true"));
    }
    options.logprobs = wants_logprobs.then_some(alternatives);
    let delivery = completions::delivery(fields, &options, None)?;
    Ok(Inquiry { input: Input::Talk(Box::new(talk(model, fields)?)), options, delivery })
}

/// The fields that make a chat's prompt.
pub fn talk(model: &Model, fields: &mut Fields) -> Result<Talk> {
    const CONTINUE: &str = "continue_final_message";
    fields.only("modalities", json!(["text"]))?;
    let turns: Vec<Turn> = fields.require("messages")?;
    let continues = fields.flag(CONTINUE)? || turns.last().is_some_and(|last| last.prefix == Some(true));
    fields.only("add_generation_prompt", json!(!continues))?;
    let mut transcript = Transcript::default();
    for (index, turn) in turns.into_iter().enumerate() {
        add_turn(model, &mut transcript, index, turn)?;
    }

    let mut talk = Talk::new("messages", transcript, fields)?;
    talk.chat.effort = fields.take("reasoning_effort")?;
    if let Some(format) = fields.take::<Format>("response_format")? {
        format.apply("response_format", &mut talk)?;
    }
    talk.expected.one_call = fields.take("parallel_tool_calls")? == Some(false);
    talk.offer(offers(fields)?, choice(fields)?)?;
    if continues {
        talk.continue_last_message(CONTINUE)?;
    }
    Ok(talk)
}

impl Role {
    /// As templates know it.
    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::System | Self::Developer => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

/// Checks one entry of `messages`, and puts it in the form that chat templates read.
fn add_turn(model: &Model, transcript: &mut Transcript, index: usize, turn: Turn) -> Result<()> {
    let place = |field: &str| format!("messages[{index}].{field}");
    for (field, value) in [("audio", turn.audio), ("function_call", turn.function_call)] {
        if value.is_some() {
            return Err(ApiError::unsupported(&place(field), "this field is not supported"));
        }
    }
    let role = turn.role.name();
    let content = match turn.content {
        Value::Null if role == "assistant" => Content::default(),
        given => content(model, &place("content"), given, role)?,
    };
    let past = |PastCall { id, function }| (id.unwrap_or_default(), past_call(function.name, function.arguments));
    let calls = turn.tool_calls.unwrap_or_default().into_iter().map(past).collect();
    let reasoning = turn.reasoning_content.or(turn.reasoning);
    let message = Message { name: turn.name, reasoning, calls, call_id: turn.tool_call_id, ..Message::new(role, "") };
    transcript.push(message, content);
    Ok(())
}

/// A content that is a string, or parts.
pub(super) fn content(model: &Model, place: &str, given: Value, role: &str) -> Result<Content> {
    let parts: Vec<Part> = match given {
        Value::String(text) => return Ok(text.as_str().into()),
        parts @ Value::Array(_) => fields::read(place, parts)?,
        _ => return Err(ApiError::invalid(place, "expected a string or a list of parts")),
    };
    let mut content = Content::default();
    for (index, part) in parts.into_iter().enumerate() {
        let place = format!("{place}[{index}]");
        match part.r#type.as_str() {
            "text" | "input_text" | "output_text" | "refusal" => {
                let text = part.text.ok_or_else(|| ApiError::invalid(&format!("{place}.text"), "it is required"))?;
                content.add_text(&text);
            }
            "image_url" | "input_image" => content.add_image(model, role, &place, image(&place, &part.image_url))?,
            other => content.add_other(role, &place, &format!("`{other}` is neither text nor an image"))?,
        }
    }
    Ok(content)
}

/// `place` is that of the part which has this `image_url`.
fn image(place: &str, image_url: &Value) -> Result<Attached> {
    let place = format!("{place}.image_url");
    match image_url.get("url").unwrap_or(image_url).as_str() {
        Some(url) => Attached::of_url(place, url),
        None => Err(ApiError::invalid(&place, "expected a `data:` URL")),
    }
}

/// A template is shown each definition as the client wrote it.
fn offers(fields: &mut Fields) -> Result<Vec<Offer>> {
    let definitions: Vec<Value> = fields.take("tools")?.unwrap_or_default();
    let offer = |(index, definition): (usize, Value)| {
        let place = format!("tools[{index}]");
        let offer = function(&place, definition.clone())?.offer(&format!("{place}.function"), "parameters");
        Ok(Offer { definition, ..offer })
    };
    definitions.into_iter().enumerate().map(offer).collect()
}

fn function(place: &str, definition: Value) -> Result<Function> {
    let definition: Definition = fields::read(place, definition)?;
    if definition.r#type != "function" {
        return Err(ApiError::unsupported(&format!("{place}.type"), "only `function` is supported"));
    }
    definition.function.ok_or_else(|| ApiError::invalid(&format!("{place}.function"), "it is required"))
}

fn choice(fields: &mut Fields) -> Result<ToolChoice> {
    match fields.take(ToolChoice::FIELD)? {
        None => Ok(ToolChoice::Auto),
        Some(Value::String(word)) => ToolChoice::named(&word),
        Some(choice) => Ok(ToolChoice::Only(function(ToolChoice::FIELD, choice)?.name)),
    }
}

impl Format {
    /// `field` is where it stands. A schema is strict unless it says otherwise.
    pub(super) fn apply(self, field: &'static str, talk: &mut Talk) -> Result<()> {
        let nested = self.json_schema.map(|named| ("json_schema.schema", named.schema, named.strict));
        let given = nested.or(self.schema.map(|schema| ("schema", schema, self.strict)));
        match (self.r#type, given) {
            (FormatKind::Text, None) => Ok(()),
            (FormatKind::JsonObject, None) => talk.want_json(field, field, json!({ "type": "object" }), true),
            (FormatKind::JsonSchema | FormatKind::JsonObject, Some((key, schema, strict))) => {
                talk.want_json(field, &format!("{field}.{key}"), schema.into(), strict != Some(false))
            }
            _ => Err(ApiError::invalid(
                &format!("{field}.json_schema"),
                "the type `json_schema` needs it, and `text` takes none",
            )),
        }
    }
}
