//! A conversation with its tools and the form of its answer, as any protocol gives them.

use hipc_text::{Answer, Call, Chat, Expected};
use serde_json::{Map, Value};

use super::content::Transcript;
use super::images::{self, Attached};
use super::tools::{self, Offer};
use crate::Model;
use crate::error::{ApiError, Result};
use crate::fields::Fields;

/// Some templates take time in proportion to the square of this.
const MESSAGES: usize = 2048;

/// A chat that has been checked, but not yet rendered into a prompt.
pub struct Talk {
    pub chat: Chat,
    /// Those of its messages, in order.
    pub images: Vec<Attached>,
    pub expected: Expected,
    /// The field that has the answer's schema.
    schema_field: &'static str,
}

/// Whether the model is to call tools.
pub enum ToolChoice {
    Auto,
    None,
    Required,
    Only(String),
}

impl ToolChoice {
    pub const FIELD: &str = "tool_choice";

    /// From one of the words of OpenAI's protocols.
    pub fn named(word: &str) -> Result<Self> {
        match word {
            "auto" => Ok(Self::Auto),
            "none" => Ok(Self::None),
            "required" => Ok(Self::Required),
            _ => {
                Err(ApiError::invalid(Self::FIELD, format!("`{word}` is not `auto`, `none`, `required` or a function")))
            }
        }
    }
}

impl Talk {
    /// `field` is the one that had the messages. It takes the template's own variables from `fields`.
    pub fn new(field: &str, transcript: Transcript, fields: &mut Fields) -> Result<Self> {
        let (messages, images) = transcript.finish();
        if !(1..=MESSAGES).contains(&messages.len()) {
            return Err(ApiError::invalid(field, format!("there are {}, not 1 to {MESSAGES}", messages.len())));
        }
        let variables: Map<String, Value> = fields.take("chat_template_kwargs")?.unwrap_or_default();
        if let Some(name) = Chat::RESERVED.iter().find(|&&name| variables.contains_key(name)) {
            return Err(ApiError::invalid(&format!("chat_template_kwargs.{name}"), "the server sets this variable"));
        }
        let expected = Expected { thoughts: true, ..Expected::default() };
        Ok(Self { chat: Chat { messages, variables, ..Chat::default() }, images, expected, schema_field: "" })
    }

    /// Tells its chat how each image is spelt. It comes before the chat is rendered.
    pub fn spell_images(&mut self, model: &Model) -> Result<()> {
        self.chat.images = images::spell(model, &self.images)?;
        Ok(())
    }

    /// Asks for JSON of a schema, which stands in `field`. It comes before [`Self::offer`], since a call may be required.
    pub fn want_json(&mut self, field: &'static str, place: &str, schema: Value, strict: bool) -> Result<()> {
        self.expected.answer = Answer::Json { schema: tools::bounded(place, schema)?, strict };
        self.schema_field = field;
        Ok(())
    }

    pub fn offer(&mut self, offers: Vec<Offer>, choice: ToolChoice) -> Result<()> {
        (self.expected.tools, self.chat.tools) = tools::check(offers)?.into_iter().unzip();
        let expected = &mut self.expected;
        match choice {
            ToolChoice::Auto => {}
            ToolChoice::None => expected.tools.clear(),
            ToolChoice::Required if expected.tools.is_empty() => {
                return Err(ApiError::invalid(ToolChoice::FIELD, "there are no `tools`"));
            }
            ToolChoice::Required => expected.answer = Answer::Absent,
            ToolChoice::Only(name) => {
                expected.tools.retain(|tool| tool.name == name);
                if expected.tools.is_empty() {
                    return Err(ApiError::invalid(ToolChoice::FIELD, format!("`{name}` is not among the `tools`")));
                }
                expected.answer = Answer::Absent;
                expected.one_call = true;
            }
        }
        Ok(())
    }

    /// Has the reply go on with the last message, as `field` asks. It comes last.
    pub fn continue_last_message(&mut self, field: &str) -> Result<()> {
        if !self.chat.messages.last().is_some_and(|last| last.role == "assistant" && last.calls.is_empty()) {
            return Err(ApiError::invalid(field, "only an assistant's last message, with no calls, can be continued"));
        }
        if matches!(self.expected.answer, Answer::Json { .. }) {
            return Err(ApiError::unsupported(field, "a message cannot be continued under a schema"));
        }
        self.chat.continues = true;
        Ok(())
    }

    /// Where tools are shown and none may be called, gives the token to ban. With no such token, the tools are hidden.
    pub fn forbid_calls(&mut self, model: &Model) -> Option<u32> {
        if !self.expected.tools.is_empty() || self.chat.tools.is_empty() {
            return None;
        }
        let marker = model.tokenizer().call_marker();
        if marker.is_none() {
            self.chat.tools.clear();
        }
        marker
    }

    /// The request's field that makes a grammar necessary, if one does. A grammar that does not compile is its fault.
    pub(super) fn enforced_field(&self, model: &Model) -> Option<&'static str> {
        let is_json = matches!(self.expected.answer, Answer::Json { .. });
        self.expected.is_enforced(model.tokenizer()).then_some(if is_json { self.schema_field } else { "tools" })
    }
}

/// A call of the history. Its arguments may be an object, the JSON text of one, or nothing.
///
/// A model that once wrote something else must not end the conversation for good, so that is shown as it was.
pub fn past_call(name: String, arguments: Value) -> Call {
    let arguments = match arguments {
        Value::Object(object) => object,
        Value::Null => Map::new(),
        Value::String(text) if text.trim().is_empty() => Map::new(),
        other => {
            let parsed = other.as_str().and_then(|text| serde_json::from_str(text).ok());
            parsed.unwrap_or_else(|| Map::from_iter([("invalid_arguments".to_owned(), other)]))
        }
    };
    Call { name, arguments }
}
