//! What one template can write, and the variables in the form that it reads them.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Call, Chat, Message};
use crate::dialect::rows::ROWS;

/// What a template has shown that it can write. The default is one that takes any chat as it is.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Manner {
    pub lacks: Lacks,
    /// Whether it reads content only as a list of parts, and drops or refuses a string.
    pub wants_parts: bool,
    /// The roles whose content it writes properly only from a string.
    pub roles_without_parts: Vec<String>,
    /// Whether a past call's arguments must be JSON text, and not an object.
    pub wants_arguments_as_text: bool,
    /// Whether it writes calls only if the content beside them is null.
    pub wants_null_content: bool,
    /// Whether a call's id must have nine letters and digits.
    pub wants_short_ids: bool,
    /// Whether every tool must have parameters, and it and each of those a description.
    pub wants_whole_tools: bool,
    /// Whether every assistant's message must have a thought, be it empty.
    pub wants_thoughts: bool,
    /// The key of a past thought, if not `reasoning_content`.
    pub reasoning_key: Option<String>,
    /// The switches that change its prompt, and the efforts that it knows, by their places in `dialects.json`.
    pub switches: Vec<usize>,
    pub efforts: Vec<usize>,
    /// The variable that takes an effort, if it reads one.
    pub effort_variable: Option<String>,
}

/// What a template refuses, or leaves out in silence.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Lacks {
    pub system: bool,
    /// One that is not the first message.
    pub later_system: bool,
    /// One in a chat that ends with a tool's result.
    pub system_before_results: bool,
    /// Two messages in a row with one role.
    pub repeated_roles: bool,
    pub tools: bool,
    pub calls: bool,
    pub several_calls: bool,
    pub results: bool,
    /// A thought, content and calls in one message.
    pub thought_beside_content: bool,
}

impl Manner {
    pub fn variables(&self, chat: &Chat) -> Map<String, Value> {
        let messages = chat.messages.iter().map(|message| self.message(message, !chat.images.is_empty())).collect();
        let tools = chat.tools.iter().map(|tool| self.tool(tool)).collect();
        let mut variables = Map::from_iter([("documents".to_owned(), Value::Null)]);
        self.set_thinking(chat, &mut variables);
        variables.extend(chat.variables.clone());
        variables.insert("messages".to_owned(), messages);
        variables.insert("tools".to_owned(), if chat.tools.is_empty() { Value::Null } else { tools });
        variables
    }

    /// Sets each switch that the template has, and the nearest effort that it knows.
    fn set_thinking(&self, chat: &Chat, variables: &mut Map<String, Value>) {
        let least = ROWS.efforts[0].as_str();
        let Some(thinks) = chat.thinks.or(chat.effort.as_ref().map(|effort| effort != least)) else { return };
        for switch in self.switches.iter().map(|&at| &ROWS.switches[at]) {
            variables.insert(switch.variable.clone(), if thinks { &switch.on } else { &switch.off }.clone());
        }
        let effort = match (thinks, &chat.effort) {
            (true, Some(effort)) => effort,
            (false, _) if self.switches.is_empty() => least,
            _ => return,
        };
        let Some(variable) = &self.effort_variable else { return };
        let wanted = ROWS.efforts.iter().position(|known| known == effort);
        // Of two that are as near, the higher is taken.
        let nearest = wanted.and_then(|wanted| self.efforts.iter().rev().min_by_key(|known| known.abs_diff(wanted)));
        variables.insert(variable.clone(), nearest.map_or(effort, |&at| &ROWS.efforts[at]).into());
    }

    fn tool(&self, tool: &Value) -> Value {
        let mut tool = tool.clone();
        if self.wants_whole_tools
            && let Some(Value::Object(function)) = tool.get_mut("function")
        {
            function.entry("description").or_insert(json!(""));
            let parameters = function.entry("parameters").or_insert(json!({ "type": "object", "properties": {} }));
            let named = parameters.get_mut("properties").and_then(Value::as_object_mut).into_iter().flatten();
            for parameter in named.filter_map(|(_, parameter)| parameter.as_object_mut()) {
                parameter.entry("description").or_insert(json!(""));
            }
        }
        tool
    }

    /// A chat that has images is given as the processors of transformers take it, with every text as a part.
    fn content(&self, message: &Message, among_images: bool) -> Value {
        let prefers_parts = self.wants_parts || (among_images && !message.is_blank());
        let is_parts = prefers_parts && !self.roles_without_parts.contains(&message.role);
        if !is_parts && message.images.is_empty() {
            return message.content.as_str().into();
        }
        let mut parts = Vec::new();
        for (index, text) in message.texts().into_iter().enumerate() {
            if index > 0 {
                parts.push(json!({ "type": "image" }));
            }
            // Templates read the first part without asking whether there is one.
            if !text.is_empty() || message.is_blank() {
                parts.push(json!({ "type": "text", "text": text }));
            }
        }
        parts.into()
    }

    fn message(&self, message: &Message, among_images: bool) -> Value {
        let has_calls = !message.calls.is_empty();
        let mut fields = json!({ "role": message.role, "content": self.content(message, among_images) });
        if has_calls && message.is_blank() && self.wants_null_content {
            fields["content"] = Value::Null;
        }
        if let Some(name) = &message.name {
            fields["name"] = name.as_str().into();
        }
        let has_no_room = has_calls && !message.is_blank() && self.lacks.thought_beside_content;
        let stand_in = (self.wants_thoughts && message.role == "assistant").then_some("");
        if let Some(reasoning) = message.reasoning.as_deref().or(stand_in)
            && !has_no_room
        {
            fields[self.reasoning_key.as_ref().unwrap_or(&ROWS.reasoning_keys[0])] = reasoning.into();
        }
        if has_calls {
            fields["tool_calls"] = message.calls.iter().map(|(id, call)| self.call(id, call)).collect();
        }
        if let Some(call_id) = &message.call_id {
            fields["tool_call_id"] = call_id.as_str().into();
        }
        fields
    }

    /// In OpenAI's form.
    fn call(&self, id: &str, call: &Call) -> Value {
        let mut arguments = Value::from(call.arguments.clone());
        if self.wants_arguments_as_text {
            arguments = crate::tojson::spaced_json(&arguments).into();
        }
        json!({ "id": id, "type": "function", "function": { "name": call.name, "arguments": arguments } })
    }
}
