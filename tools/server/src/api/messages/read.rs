//! Reads a request of `/v1/messages`.

use hipc_text::Message;
use serde::Deserialize;
use serde_json::Value;

use crate::Model;
use crate::api::chat::{Format, Role};
use crate::api::{Delivery, Form};
use crate::error::{ApiError, Result};
use crate::fields::{self, Fields};
use crate::inquiry::content::{Content, Transcript};
use crate::inquiry::images::Attached;
use crate::inquiry::talk::{Talk, ToolChoice, past_call};
use crate::inquiry::tools::{Function, Offer};
use crate::inquiry::{Input, Inquiry, Options};

/// How a block of the system prompt starts that is meant for Anthropic's servers. It differs between conversations, and
/// would keep them from sharing a prefix.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";
/// The effort that stands for a budget of fewer than so many tokens.
const EFFORT_OF_BUDGET: [(u64, &str); 3] = [(4096, "low"), (16_384, "medium"), (u64::MAX, "high")];

/// One entry of `messages`.
#[derive(Deserialize)]
struct Turn {
    role: Role,
    content: Value,
}

/// One block of a content.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block {
    Text {
        text: String,
    },
    Thinking {
        thinking: String,
    },
    RedactedThinking,
    ToolUse {
        id: String,
        name: String,
        #[serde(default)]
        input: Value,
    },
    ToolResult {
        tool_use_id: String,
        #[serde(default)]
        content: Value,
        is_error: Option<bool>,
    },
    ToolReference {
        tool_name: String,
    },
    Image {
        #[serde(default)]
        source: Value,
    },
    #[serde(other)]
    Other,
}

/// The field `tool_choice`.
#[derive(Deserialize)]
struct GivenChoice {
    r#type: ChoiceKind,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

/// Its `type`.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum ChoiceKind {
    Auto,
    Any,
    Tool,
    None,
}

/// The field `thinking`.
#[derive(Deserialize)]
struct Thinking {
    r#type: String,
    budget_tokens: Option<u64>,
}

/// The field `output_config`.
#[derive(Default, Deserialize)]
struct OutputConfig {
    effort: Option<String>,
    format: Option<Format>,
}

pub fn read(model: &Model, fields: &mut Fields) -> Result<Inquiry> {
    let mut options = Options::take(model, fields, "stop_sequences")?;
    options.take_limit(fields, "max_tokens", 1)?;
    let delivery = Delivery { stream: fields.flag("stream")?, form: Form::Messages };
    Ok(Inquiry { input: Input::Talk(Box::new(talk(model, fields)?)), options, delivery })
}

/// The fields that make the prompt.
pub fn talk(model: &Model, fields: &mut Fields) -> Result<Talk> {
    let mut transcript = Transcript::default();
    if let Some(system) = fields.take("system")? {
        add_turn(model, &mut transcript, "system", "system", system)?;
    }
    let turns: Vec<Turn> = fields.require("messages")?;
    if turns.is_empty() {
        return Err(ApiError::invalid("messages", "there are none"));
    }
    for (index, Turn { role, content }) in turns.into_iter().enumerate() {
        add_turn(model, &mut transcript, &format!("messages[{index}].content"), role.name(), content)?;
    }
    let mut talk = Talk::new("messages", transcript, fields)?;
    let continues = talk.chat.messages.last().is_some_and(|last| last.role == "assistant");

    let OutputConfig { effort, format } = fields.take("output_config")?.unwrap_or_default();
    let thinking = fields.take::<Thinking>("thinking")?.filter(|thinking| thinking.r#type != "disabled");
    talk.chat.thinks = Some(thinking.is_some());
    talk.chat.effort = effort.or_else(|| effort_of(thinking?.budget_tokens?));
    for (field, format) in [("output_format", fields.take("output_format")?), ("output_config.format", format)] {
        format.map(|format: Format| format.apply(field, &mut talk)).transpose()?;
    }
    let choice = fields.take::<GivenChoice>(ToolChoice::FIELD)?;
    talk.expected.one_call = choice.as_ref().is_some_and(|choice| choice.disable_parallel_tool_use == Some(true));
    talk.offer(offers(fields)?, choice.map_or(Ok(ToolChoice::Auto), GivenChoice::translate)?)?;
    if continues {
        talk.continue_last_message("messages")?;
    }
    Ok(talk)
}

fn effort_of(budget: u64) -> Option<String> {
    EFFORT_OF_BUDGET.iter().find(|(bound, _)| budget < *bound).map(|(_, effort)| (*effort).to_owned())
}

/// A string counts as one block of text.
fn blocks(place: &str, content: Value) -> Result<Vec<Block>> {
    match content {
        Value::Null => Ok(Vec::new()),
        Value::String(text) => Ok(vec![Block::Text { text }]),
        list => fields::read(place, list),
    }
}

/// Each result becomes a message of its own, before one that has all the rest.
fn add_turn(model: &Model, transcript: &mut Transcript, place: &str, role: &str, given: Value) -> Result<()> {
    let mut message = Message::new(role, "");
    let mut content = Content::default();
    let mut has_results = false;
    for (index, block) in blocks(place, given)?.into_iter().enumerate() {
        let place = format!("{place}[{index}]");
        match block {
            Block::Text { text } if role == "system" && text.starts_with(BILLING_HEADER) && !text.contains('\n') => {}
            Block::Thinking { thinking } => *message.reasoning.get_or_insert_default() += &thinking,
            Block::RedactedThinking => {}
            Block::ToolUse { id, name, input } => message.calls.push((id, past_call(name, input))),
            Block::ToolResult { tool_use_id, content, is_error } => {
                let content = result(model, &format!("{place}.content"), content, is_error == Some(true))?;
                transcript.push(Message { call_id: Some(tool_use_id), ..Message::new("tool", "") }, content);
                has_results = true;
            }
            block => add_block(model, &mut content, &place, role, block)?,
        }
    }
    let may_be_left_out = has_results || role == "system";
    if !(content.is_empty() && may_be_left_out) {
        transcript.push(message, content);
    }
    Ok(())
}

/// Adds a block that is no thought, call or result.
fn add_block(model: &Model, content: &mut Content, place: &str, role: &str, block: Block) -> Result<()> {
    match block {
        Block::Text { text } | Block::ToolReference { tool_name: text } => content.add_text(&text),
        Block::Image { source } => content.add_image(model, role, place, image(place, &source))?,
        _ => {
            content.add_other(role, place, "only text, images, thinking, tool calls and their results are supported")?
        }
    }
    Ok(())
}

/// `place` is that of the block which has this `source`.
fn image(place: &str, source: &Value) -> Result<Attached> {
    match (source["data"].as_str(), source["url"].as_str()) {
        (Some(data), _) => Ok(Attached::of_base64(format!("{place}.source.data"), data)),
        (None, Some(url)) => Attached::of_url(format!("{place}.source.url"), url),
        (None, None) => Err(ApiError::invalid(&format!("{place}.source"), "expected the type `base64`, with `data`")),
    }
}

fn result(model: &Model, place: &str, given: Value, is_error: bool) -> Result<Content> {
    let mut content = Content::default();
    for (index, block) in blocks(place, given)?.into_iter().enumerate() {
        add_block(model, &mut content, &format!("{place}[{index}]"), "tool", block)?;
    }
    if is_error {
        content.text.insert_str(0, "Error: ");
    }
    Ok(content)
}

/// A tool of another type is Anthropic's own, and has no schema here.
fn offers(fields: &mut Fields) -> Result<Vec<Offer>> {
    let mut offers = Vec::new();
    for (index, tool) in fields.take::<Vec<Value>>("tools")?.unwrap_or_default().into_iter().enumerate() {
        let place = format!("tools[{index}]");
        match tool["type"].as_str() {
            None | Some("custom") => offers.push(fields::read::<Function>(&place, tool)?.offer(&place, "input_schema")),
            Some(hosted) => fields.pass_over(format!("tools of the type `{hosted}`")),
        }
    }
    Ok(offers)
}

impl GivenChoice {
    fn translate(self) -> Result<ToolChoice> {
        Ok(match self.r#type {
            ChoiceKind::Auto => ToolChoice::Auto,
            ChoiceKind::Any => ToolChoice::Required,
            ChoiceKind::None => ToolChoice::None,
            ChoiceKind::Tool => {
                ToolChoice::Only(self.name.ok_or_else(|| ApiError::invalid("tool_choice.name", "it is required"))?)
            }
        })
    }
}
