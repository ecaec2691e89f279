//! A conversation, and the variables that a template knows it by.

use serde_json::{Map, Value, json};

use crate::shield::Shield;

/// One turn of a chat.
#[derive(Clone, Debug, Default)]
pub struct Message {
    /// `system`, `user`, `assistant` or `tool`, or any other role that the template knows.
    pub role: String,
    pub content: String,
    pub name: Option<String>,
    /// What an assistant thought before it answered.
    pub reasoning: Option<String>,
    /// An assistant's calls, each with its id.
    pub calls: Vec<(String, Call)>,
    /// The id of the call that a tool answers.
    pub call_id: Option<String>,
}

/// A request to run a tool.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub name: String,
    pub arguments: Map<String, Value>,
}

/// All that a template is given.
#[derive(Clone, Debug, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    /// Definitions in OpenAI's form.
    pub tools: Vec<Value>,
    /// The template's own switches. They cannot replace one of [`Chat::RESERVED`].
    pub variables: Map<String, Value>,
}

impl Message {
    pub fn new(role: &str, content: &str) -> Self {
        Self { role: role.to_owned(), content: content.to_owned(), ..Self::default() }
    }

    /// The message as a template sees it, with the markers in its text hidden.
    fn variable(&self, markers: &Shield, special: &Shield) -> Value {
        // A reply shows the markers that are not special tokens, and templates look for them to drop old thoughts.
        let content_shield = if self.role == "assistant" { special } else { markers };
        let mut fields = json!({ "role": markers.hide(&self.role), "content": content_shield.hide(&self.content) });
        if let Some(name) = &self.name {
            fields["name"] = markers.hide(name).into();
        }
        if let Some(reasoning) = &self.reasoning {
            fields["reasoning_content"] = markers.hide(reasoning).into();
        }
        if !self.calls.is_empty() {
            let calls: Value = self.calls.iter().map(|(id, call)| call.variable(id)).collect();
            fields["tool_calls"] = markers.hide_in(&calls);
        }
        if let Some(call_id) = &self.call_id {
            fields["tool_call_id"] = markers.hide(call_id).into();
        }
        fields
    }
}

impl Call {
    /// The call as a template sees it, in OpenAI's form.
    fn variable(&self, id: &str) -> Value {
        json!({ "id": id, "type": "function", "function": { "name": self.name, "arguments": self.arguments } })
    }
}

impl Chat {
    pub const RESERVED: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

    /// `markers` has every token that gives a chat its structure, and `special` those of them that a reply never shows.
    pub(crate) fn template_variables(&self, markers: &Shield, special: &Shield) -> Map<String, Value> {
        let messages = self.messages.iter().map(|message| message.variable(markers, special)).collect();
        let tools = self.tools.iter().map(|tool| markers.hide_in(tool)).collect();
        let mut variables = Map::from_iter([("documents".to_owned(), Value::Null)]);
        variables.extend(self.variables.iter().map(|(name, value)| (name.clone(), markers.hide_in(value))));
        variables.insert("messages".to_owned(), messages);
        variables.insert("tools".to_owned(), if self.tools.is_empty() { Value::Null } else { tools });
        variables
    }
}

impl From<Vec<Message>> for Chat {
    fn from(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }
}
