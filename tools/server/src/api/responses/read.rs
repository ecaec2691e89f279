//! Reads a request of `/v1/responses`.

use hipc_text::Message;
use serde::Deserialize;
use serde_json::{Value, json};

use super::write::{self, Callee};
use crate::Model;
use crate::api::chat::{self, Format, Role};
use crate::api::{Delivery, Form};
use crate::error::{ApiError, Result};
use crate::fields::{self, Fields};
use crate::inquiry::content::Transcript;
use crate::inquiry::talk::{Talk, ToolChoice, past_call};
use crate::inquiry::tools::{Function, Offer};
use crate::inquiry::{Input, Inquiry, Options};

/// One entry of `input`.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Item {
    Message {
        role: Role,
        content: Value,
    },
    Reasoning {
        content: Option<Vec<Thought>>,
        summary: Option<Vec<Thought>>,
    },
    FunctionCall {
        call_id: String,
        name: String,
        namespace: Option<String>,
        #[serde(default)]
        arguments: Value,
    },
    CustomToolCall {
        call_id: String,
        name: String,
        namespace: Option<String>,
        input: String,
    },
    #[serde(alias = "custom_tool_call_output")]
    FunctionCallOutput {
        call_id: String,
        output: Value,
    },
    #[serde(other)]
    Other,
}

/// One part of a past thought, or of its summary.
#[derive(Deserialize)]
struct Thought {
    text: String,
}

/// Tools under one name.
#[derive(Deserialize)]
struct Namespace {
    name: String,
    tools: Vec<Value>,
}

/// The field `reasoning`.
#[derive(Default, Deserialize)]
struct Reasoning {
    effort: Option<String>,
}

/// The field `text`.
#[derive(Default, Deserialize)]
struct Text {
    format: Option<Format>,
}

/// The tools of a request, as functions with one name each.
#[derive(Default)]
struct Tools {
    offers: Vec<Offer>,
    callees: Vec<Callee>,
}

pub fn read(model: &Model, fields: &mut Fields) -> Result<Inquiry> {
    // Nothing is stored or encrypted, and a prompt that is too long is refused.
    fields.ignore(&["truncation", "max_tool_calls", "stream_options"]);
    if fields.take::<Vec<String>>("include")?.is_some_and(|all| all.iter().any(|part| part.ends_with("logprobs"))) {
        return Err(ApiError::unsupported("include", "log-probabilities are given only by the completions routes"));
    }
    let mut options = Options::take(model, fields, "stop")?;
    options.take_limit(fields, "max_output_tokens", 1)?;

    let instructions: Option<String> = fields.take("instructions")?;
    let mut transcript = Transcript::default();
    if let Some(text) = &instructions {
        transcript.push(Message::new("system", ""), text.as_str().into());
    }
    add_input(model, &mut transcript, fields.require("input")?)?;
    let mut talk = Talk::new("input", transcript, fields)?;
    talk.chat.effort = fields.take::<Reasoning>("reasoning")?.unwrap_or_default().effort;
    if let Some(format) = fields.take::<Text>("text")?.unwrap_or_default().format {
        format.apply("text.format", &mut talk)?;
    }

    let given_tools: Vec<Value> = fields.take("tools")?.unwrap_or_default();
    let given_choice = fields.take(ToolChoice::FIELD)?.unwrap_or(json!("auto"));
    let is_parallel = fields.take("parallel_tool_calls")? != Some(false);
    let mut tools = Tools::default();
    tools.add(fields, "tools", None, &given_tools)?;
    talk.expected.one_call = !is_parallel;
    talk.offer(tools.offers, choice(&given_choice)?)?;

    let repeated = json!({
        "instructions": instructions,
        "max_output_tokens": (options.max_tokens < usize::MAX).then_some(options.max_tokens),
        "parallel_tool_calls": is_parallel,
        "tool_choice": given_choice,
        "tools": given_tools,
    });
    let form = Form::Responses(write::Form { repeated, callees: tools.callees });
    Ok(Inquiry {
        input: Input::Talk(Box::new(talk)),
        options,
        delivery: Delivery { stream: fields.flag("stream")?, form },
    })
}

/// The one name by which the model knows a tool.
fn full_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or(name.to_owned(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

fn add_input(model: &Model, transcript: &mut Transcript, input: Value) -> Result<()> {
    let items: Vec<Value> = match input {
        Value::String(text) => vec![json!({ "role": "user", "content": text })],
        list => fields::read("input", list)?,
    };
    for (index, mut item) in items.into_iter().enumerate() {
        if let Some(keys) = item.as_object_mut() {
            keys.entry("type").or_insert(json!("message"));
        }
        let place = format!("input[{index}]");
        add_item(model, transcript, &place, fields::read(&place, item)?)?;
    }
    Ok(())
}

/// An assistant's thought, text and calls are each an item, and come together in one message.
fn add_item(model: &Model, transcript: &mut Transcript, place: &str, item: Item) -> Result<()> {
    match item {
        Item::Message { role, content } => {
            let content = chat::content(model, &format!("{place}.content"), content, role.name())?;
            match role {
                Role::Assistant => add_paragraph(&mut transcript.assistant().content, &content.text),
                _ => transcript.push(Message::new(role.name(), ""), content),
            }
        }
        Item::Reasoning { content, summary } => {
            for thought in content.filter(|parts| !parts.is_empty()).or(summary).unwrap_or_default() {
                add_paragraph(transcript.assistant().reasoning.get_or_insert_default(), &thought.text);
            }
        }
        Item::FunctionCall { call_id, name, namespace, arguments } => {
            transcript.assistant().calls.push((call_id, past_call(full_name(namespace.as_deref(), &name), arguments)));
        }
        Item::CustomToolCall { call_id, name, namespace, input } => {
            let arguments = json!({ write::CUSTOM_KEY: input });
            add_item(model, transcript, place, Item::FunctionCall { call_id, name, namespace, arguments })?;
        }
        Item::FunctionCallOutput { call_id, output } => {
            let content = chat::content(model, &format!("{place}.output"), output, "tool")?;
            transcript.push(Message { call_id: Some(call_id), ..Message::new("tool", "") }, content);
        }
        Item::Other => {
            let cause = "only messages, reasoning, and the calls and outputs of the client's tools are supported";
            return Err(ApiError::unsupported(&format!("{place}.type"), cause));
        }
    }
    Ok(())
}

fn add_paragraph(text: &mut String, more: &str) {
    if !text.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(more);
}

impl Tools {
    /// A hosted tool, such as a web search, would run on OpenAI's side. The model is not shown it.
    fn add(&mut self, fields: &mut Fields, list: &str, namespace: Option<&str>, tools: &[Value]) -> Result<()> {
        for (index, tool) in tools.iter().enumerate() {
            let place = format!("{list}[{index}]");
            match tool["type"].as_str() {
                Some(kind @ ("function" | "custom")) => {
                    let mut function: Function = fields::read(&place, tool.clone())?;
                    let is_custom = kind == "custom";
                    if is_custom {
                        take_free_text(&mut function, &tool["format"]);
                    }
                    let name = std::mem::take(&mut function.name);
                    function.name = full_name(namespace, &name);
                    let namespace = namespace.map(str::to_owned);
                    self.callees.push(Callee { full_name: function.name.clone(), name, namespace, is_custom });
                    self.offers.push(function.offer(&place, "parameters"));
                }
                Some("namespace") if namespace.is_none() => {
                    let Namespace { name, tools } = fields::read(&place, tool.clone())?;
                    self.add(fields, &format!("{place}.tools"), Some(&name), &tools)?;
                }
                Some(hosted) => fields.pass_over(format!("tools of the type `{hosted}`")),
                None => return Err(ApiError::invalid(&format!("{place}.type"), "it is required")),
            }
        }
        Ok(())
    }
}

/// Makes a custom tool a function of one string. Its grammar is shown to the model, and not enforced.
fn take_free_text(function: &mut Function, format: &Value) {
    let mut text = json!({ "type": "string", "description": "The tool's whole input" });
    if let Some(grammar) = format["definition"].as_str() {
        text["description"] = format!("The tool's whole input, which must follow this grammar:\n{grammar}").into();
    }
    let schema =
        json!({ "type": "object", "properties": { write::CUSTOM_KEY: text }, "required": [write::CUSTOM_KEY] });
    function.parameters = schema.as_object().cloned();
}

fn choice(choice: &Value) -> Result<ToolChoice> {
    match (choice.as_str(), choice["type"].as_str(), choice["name"].as_str()) {
        (Some(word), ..) => ToolChoice::named(word),
        (_, Some("function" | "custom"), Some(name)) => {
            Ok(ToolChoice::Only(full_name(choice["namespace"].as_str(), name)))
        }
        _ => {
            Err(ApiError::unsupported(ToolChoice::FIELD, "it must be a word, or name a `function` or a `custom` tool"))
        }
    }
}
