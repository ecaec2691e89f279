//! The tools and the schemas of a request, within their limits.

use hipc_text::Tool;
use serde_json::{Map, Value, json};

use crate::error::{ApiError, Result};

const TOOLS: usize = 128;
const NAME_BYTES: usize = 128;
/// Bytes of one schema, as compact JSON.
const SCHEMA_BYTES: usize = 64 << 10;
/// Objects and arrays inside each other in one schema.
const SCHEMA_NESTING: usize = 48;
/// JSON values in the schemas of all tools together, which stay in memory for as long as their request.
const TOOL_VALUES: usize = 1 << 16;

/// A function that a request offers.
pub struct Offer {
    /// The field that has its name, and the one that has its schema.
    pub name_field: String,
    pub schema_field: String,
    pub name: String,
    pub parameters: Option<Map<String, Value>>,
    pub strict: bool,
    /// What the template is shown, in the form of OpenAI's chat completions.
    pub definition: Value,
}

/// A function, with the keys that every protocol has for one.
#[derive(serde::Deserialize)]
pub struct Function {
    pub name: String,
    pub description: Option<String>,
    #[serde(alias = "input_schema")]
    pub parameters: Option<Map<String, Value>>,
    pub strict: Option<bool>,
}

impl Function {
    /// `place` is the field that it was read from, and `schema_key` the protocol's name for its schema.
    pub fn offer(self, place: &str, schema_key: &str) -> Offer {
        let mut function = json!({ "name": self.name });
        if let Some(description) = self.description {
            function["description"] = description.into();
        }
        if let Some(parameters) = &self.parameters {
            function["parameters"] = parameters.clone().into();
        }
        Offer {
            name_field: format!("{place}.name"),
            schema_field: format!("{place}.{schema_key}"),
            name: self.name,
            parameters: self.parameters,
            strict: self.strict == Some(true),
            definition: json!({ "type": "function", "function": function }),
        }
    }
}

/// Checks the offers, and gives each with its definition.
pub(super) fn check(offers: Vec<Offer>) -> Result<Vec<(Tool, Value)>> {
    if offers.len() > TOOLS {
        return Err(ApiError::invalid("tools", format!("there are {}, and the most is {TOOLS}", offers.len())));
    }
    let mut tools: Vec<(Tool, Value)> = Vec::new();
    for Offer { name_field, schema_field, name, parameters, strict, definition } in offers {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
        let is_taken = tools.iter().any(|(tool, _)| tool.name == name);
        if !is_plain || !(1..=NAME_BYTES).contains(&name.len()) || is_taken {
            let cause = format!("`{name}` is not a unique name of 1 to {NAME_BYTES} letters, digits, `_`, `-` or `.`");
            return Err(ApiError::invalid(&name_field, cause));
        }
        let schema = match parameters {
            Some(schema) => Value::from(schema),
            None => json!({ "type": "object", "properties": {}, "additionalProperties": false }),
        };
        tools.push((Tool { name, parameters: bounded(&schema_field, schema)?, strict }, definition));
    }
    let values: usize = tools.iter().map(|(tool, _)| count_values(&tool.parameters)).sum();
    if values > TOOL_VALUES {
        let cause = format!("their schemas have {values} values, and the most is {TOOL_VALUES}");
        return Err(ApiError::invalid("tools", cause));
    }
    Ok(tools)
}

/// Gives a schema back, unless it is too large or too deep.
pub fn bounded(place: &str, schema: Value) -> Result<Value> {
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
