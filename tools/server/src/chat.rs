//! The fields that only a chat has: messages, tools and the format of the answer.

use hipc_text::{Answer, Call, Chat, Expected, Message, Tool};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::Model;
use super::error::{ApiError, Result};
use super::fields::{Fields, read};
use super::request::Input;

/// Some templates take time in proportion to the square of this.
const MESSAGES: usize = 2048;
const TOOLS: usize = 128;
const NAME_BYTES: usize = 128;
/// Bytes of one schema, as compact JSON.
const SCHEMA_BYTES: usize = 64 << 10;
/// Objects and arrays inside each other in one schema.
const SCHEMA_NESTING: usize = 48;
/// JSON values in the schemas of all tools together, which stay in memory for as long as their request.
const TOOL_VALUES: usize = 1 << 16;

/// Who wrote a message.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Role {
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
    audio: Option<IgnoredAny>,
    function_call: Option<IgnoredAny>,
}

/// One entry of a message's `content`, when that is a list.
#[derive(Deserialize)]
struct Part {
    r#type: String,
    text: Option<String>,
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

/// A function that the model may call, with the JSON schema of its arguments.
#[derive(Deserialize)]
struct Function {
    name: String,
    parameters: Option<Map<String, Value>>,
    strict: Option<bool>,
}

/// The field `response_format`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Format {
    r#type: FormatKind,
    json_schema: Option<NamedSchema>,
}

/// Whether the answer is free text, any JSON object, or JSON that fits a schema.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum FormatKind {
    Text,
    JsonObject,
    JsonSchema,
}

/// The field `response_format.json_schema`, of which only the schema itself is read.
#[derive(Deserialize)]
struct NamedSchema {
    schema: Map<String, Value>,
}

/// A chat's own fields, checked but not yet rendered into a prompt.
pub struct ChatRequest {
    chat: Chat,
    expected: Expected,
    /// Whether the model is shown tools that it must not call.
    forbidden: bool,
}

impl ChatRequest {
    /// Takes the chat's fields out of a request, and checks them.
    pub fn take(model: &Model, fields: &mut Fields) -> Result<Self> {
        fields.only("modalities", json!(["text"]))?;
        let turns: Vec<Turn> = fields.require("messages")?;
        if !(1..=MESSAGES).contains(&turns.len()) {
            return Err(ApiError::invalid("messages", format!("there are {}, not 1 to {MESSAGES}", turns.len())));
        }
        let mut messages = Vec::new();
        for (index, turn) in turns.into_iter().enumerate() {
            messages.push(message(model, index, turn)?);
        }
        let chat =
            Chat { messages, tools: fields.take("tools")?.unwrap_or_default(), variables: variables(model, fields)? };
        let mut expected = Expected {
            thoughts: true,
            answer: answer(fields.take("response_format")?)?,
            tools: tools(model, &chat.tools)?,
            one_call: fields.take("parallel_tool_calls")? == Some(false),
            stops: Vec::new(),
        };
        choose(fields.take("tool_choice")?, &mut expected)?;
        let forbidden = expected.tools.is_empty() && !chat.tools.is_empty();
        Ok(Self { chat, expected, forbidden })
    }

    /// Renders the template.
    pub fn input(self, model: &Model) -> Result<Input> {
        let Self { chat, expected, forbidden } = self;
        let prompt = model.tokenizer().encode_chat(&chat).map_err(|error| ApiError::text("messages", &error))?;
        let banned = if forbidden { model.tokenizer().call_marker() } else { None };
        Ok(Input { prompt, expected, banned })
    }
}

/// The request's field that makes a grammar necessary, if one does. A grammar that does not compile is its fault.
pub fn enforced_field(expected: &Expected) -> Option<&'static str> {
    match expected.answer {
        Answer::Json(_) => Some("response_format"),
        Answer::Absent => Some("tools"),
        Answer::Text if expected.tools.iter().any(|tool| tool.strict) => Some("tools"),
        Answer::Text => None,
    }
}

/// Checks one entry of `messages`, and puts it in the form that chat templates read.
fn message(model: &Model, index: usize, turn: Turn) -> Result<Message> {
    let place = |field: &str| format!("messages[{index}].{field}");
    for (field, value) in [("audio", turn.audio), ("function_call", turn.function_call)] {
        if value.is_some() {
            return Err(ApiError::unsupported(&place(field), "this field is not supported"));
        }
    }
    let role = match turn.role {
        Role::System | Role::Developer => "system",
        Role::User => "user",
        Role::Assistant => "assistant",
        Role::Tool => "tool",
    };
    let content = match turn.content {
        Value::Null if role == "assistant" => String::new(),
        Value::String(text) => text,
        parts @ Value::Array(_) => text(&place("content"), parts)?,
        _ => return Err(ApiError::invalid(&place("content"), "expected a string or a list of text parts")),
    };
    let mut calls = Vec::new();
    for (at, PastCall { id, function }) in turn.tool_calls.unwrap_or_default().into_iter().enumerate() {
        if !model.tokenizer().template_reads("tool_calls") {
            return Err(ApiError::unsupported(&place("tool_calls"), "the model's chat template has no tool calls"));
        }
        let arguments = call_arguments(function.arguments).map_err(|error| {
            let place = place(&format!("tool_calls[{at}].function.arguments"));
            ApiError::invalid(&place, format!("not an object: {error}"))
        })?;
        calls.push((id.unwrap_or_default(), Call { name: function.name, arguments }));
    }
    let reasoning = turn.reasoning_content.or(turn.reasoning);
    Ok(Message { role: role.to_owned(), content, name: turn.name, reasoning, calls, call_id: turn.tool_call_id })
}

/// A past call's arguments, which may be an object, the JSON text of one, or nothing.
fn call_arguments(arguments: Value) -> serde_json::Result<Map<String, Value>> {
    match arguments {
        Value::Null => Ok(Map::new()),
        Value::String(text) if text.trim().is_empty() => Ok(Map::new()),
        Value::String(text) => serde_json::from_str(&text),
        object => serde_json::from_value(object),
    }
}

/// The parts of a content, one to a line.
fn text(place: &str, parts: Value) -> Result<String> {
    let parts: Vec<Part> = read(place, parts)?;
    let mut lines = Vec::new();
    for (index, part) in parts.into_iter().enumerate() {
        if part.r#type != "text" {
            let cause = format!("`{}` is not `text`", part.r#type);
            return Err(ApiError::unsupported(&format!("{place}[{index}].type"), cause));
        }
        let Some(line) = part.text else {
            return Err(ApiError::invalid(&format!("{place}[{index}].text"), "it is required"));
        };
        lines.push(line);
    }
    Ok(lines.join("\n"))
}

/// The variables that the request gives to the chat template.
fn variables(model: &Model, fields: &mut Fields) -> Result<Map<String, Value>> {
    const EFFORT: &str = "reasoning_effort";
    let mut variables: Map<String, Value> = fields.take("chat_template_kwargs")?.unwrap_or_default();
    if let Some(name) = Chat::RESERVED.iter().find(|&&name| variables.contains_key(name)) {
        return Err(ApiError::invalid(&format!("chat_template_kwargs.{name}"), "the server sets this variable"));
    }
    if let Some(effort) = fields.take::<String>(EFFORT)? {
        if !model.tokenizer().template_reads(EFFORT) {
            return Err(ApiError::unsupported(EFFORT, "the model's chat template has no such setting"));
        }
        variables.insert(EFFORT.to_owned(), effort.into());
    }
    Ok(variables)
}

/// Checks the entries of `tools`.
fn tools(model: &Model, definitions: &[Value]) -> Result<Vec<Tool>> {
    if !definitions.is_empty() && model.tokenizer().call_marker().is_none() {
        return Err(ApiError::unsupported(
            "tools",
            "the model's chat template writes no tool calls that hipc can read",
        ));
    }
    if definitions.len() > TOOLS {
        return Err(ApiError::invalid("tools", format!("there are {}, and the most is {TOOLS}", definitions.len())));
    }
    let mut tools: Vec<Tool> = Vec::new();
    for (index, definition) in definitions.iter().enumerate() {
        let place = format!("tools[{index}]");
        let Function { name, parameters, strict } = function(&place, definition.clone())?;
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
        let is_taken = tools.iter().any(|tool| tool.name == name);
        if !is_plain || !(1..=NAME_BYTES).contains(&name.len()) || is_taken {
            let cause = format!("`{name}` is not a unique name of 1 to {NAME_BYTES} letters, digits, `_`, `-` or `.`");
            return Err(ApiError::invalid(&format!("{place}.function.name"), cause));
        }
        let schema = match parameters {
            Some(schema) => Value::from(schema),
            None => json!({ "type": "object", "properties": {}, "additionalProperties": false }),
        };
        let parameters = bounded(&format!("{place}.function.parameters"), schema)?;
        tools.push(Tool { name, parameters, strict: strict == Some(true) });
    }
    let values: usize = tools.iter().map(|tool| count_values(&tool.parameters)).sum();
    if values > TOOL_VALUES {
        return Err(ApiError::invalid(
            "tools",
            format!("their schemas have {values} values, and the most is {TOOL_VALUES}"),
        ));
    }
    Ok(tools)
}

fn function(place: &str, definition: Value) -> Result<Function> {
    let definition: Definition = read(place, definition)?;
    if definition.r#type != "function" {
        return Err(ApiError::unsupported(&format!("{place}.type"), "only `function` is supported"));
    }
    definition.function.ok_or_else(|| ApiError::invalid(&format!("{place}.function"), "it is required"))
}

/// Applies `tool_choice`, which may narrow the tools and may require a call in place of an answer.
fn choose(choice: Option<Value>, expected: &mut Expected) -> Result<()> {
    const FIELD: &str = "tool_choice";
    let Some(choice) = choice else { return Ok(()) };
    match choice.as_str() {
        Some("auto") => {}
        Some("none") => expected.tools.clear(),
        Some("required") if expected.tools.is_empty() => return Err(ApiError::invalid(FIELD, "there are no `tools`")),
        Some("required") => expected.answer = Answer::Absent,
        Some(other) => {
            return Err(ApiError::invalid(FIELD, format!("`{other}` is not `auto`, `none`, `required` or a function")));
        }
        None => {
            let name = function(FIELD, choice)?.name;
            expected.tools.retain(|tool| tool.name == name);
            if expected.tools.is_empty() {
                return Err(ApiError::invalid(FIELD, format!("`{name}` is not among the `tools`")));
            }
            expected.answer = Answer::Absent;
            expected.one_call = true;
        }
    }
    Ok(())
}

/// What `response_format` asks of the answer.
fn answer(format: Option<Format>) -> Result<Answer> {
    const FIELD: &str = "response_format.json_schema";
    let Some(format) = format else { return Ok(Answer::Text) };
    match (format.r#type, format.json_schema) {
        (FormatKind::Text, None) => Ok(Answer::Text),
        (FormatKind::JsonObject, None) => Ok(Answer::Json(json!({ "type": "object" }))),
        (FormatKind::JsonSchema, Some(named)) => {
            let schema = bounded(&format!("{FIELD}.schema"), named.schema.into())?;
            Ok(Answer::Json(schema))
        }
        _ => Err(ApiError::invalid(FIELD, "the type `json_schema` needs it, and no other type takes it")),
    }
}

/// Gives a schema back, unless it is too large or too deep.
fn bounded(place: &str, schema: Value) -> Result<Value> {
    let bytes = schema.to_string().len();
    let depth = nesting(&schema);
    if bytes > SCHEMA_BYTES {
        return Err(ApiError::invalid(place, format!("the schema has {bytes} bytes, and the most is {SCHEMA_BYTES}")));
    }
    if depth > SCHEMA_NESTING {
        return Err(ApiError::invalid(
            place,
            format!("the schema nests {depth} deep, and the most is {SCHEMA_NESTING}"),
        ));
    }
    Ok(schema)
}

fn nesting(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(nesting).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(nesting).max().unwrap_or(0),
        _ => 0,
    }
}

fn count_values(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(count_values).sum::<usize>(),
        Value::Object(fields) => 1 + fields.values().map(count_values).sum::<usize>(),
        _ => 1,
    }
}
