//! A request's JSON object. Each field is taken out as it is read, so that those nobody read are known.

use std::fmt::Display;
use std::ops::RangeInclusive;

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::error::{ApiError, Result};

/// Fields that cannot change a reply. The server has read `model` before it comes to the others.
const HARMLESS: [&str; 11] = [
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prediction",
    "cache_control",
    "client_metadata",
];
/// Fields of these protocols and of other servers, without which a reply would not be what was asked for.
const UNSUPPORTED: [&str; 23] = [
    "audio",
    "functions",
    "function_call",
    "web_search_options",
    "suffix",
    "echo",
    "previous_response_id",
    "conversation",
    "background",
    "prompt",
    "top_logprobs",
    "mcp_servers",
    "container",
    "grammar",
    "json_schema",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "structured_outputs",
    "prompt_logprobs",
    "min_tokens",
    "chat_template",
];
/// The JSON of values with which those ask for nothing.
const EMPTY: [&str; 6] = ["\"none\"", "false", "0", "\"\"", "[]", "{}"];

/// The fields of a request that have not been read yet.
pub struct Fields {
    unread: Map<String, Value>,
    passed_over: Vec<String>,
}

impl Fields {
    /// A null counts as absent.
    pub fn parse(body: &[u8]) -> Result<Self> {
        let mut fields: Map<String, Value> = serde_json::from_slice(body).map_err(|error| {
            ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", format!("the body is not a JSON object: {error}"))
        })?;
        fields.retain(|_, value| !value.is_null());
        Ok(Self { unread: fields, passed_over: Vec::new() })
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        self.unread.swap_remove(name).map(|value| read(name, value)).transpose()
    }

    /// Whether a field is true.
    pub fn flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.take(name)? == Some(true))
    }

    pub fn has(&self, name: &str) -> bool {
        self.unread.contains_key(name)
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| ApiError::field("missing_required_parameter", name, "it is required"))
    }

    /// Takes a field whose value must lie in a range.
    pub fn within<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        match self.take(name)? {
            Some(value) if !range.contains(&value) => {
                Err(ApiError::invalid(name, format!("{value} is not from {} to {}", range.start(), range.end())))
            }
            value => Ok(value),
        }
    }

    /// Accepts a field that is not supported, as long as it has the value that changes nothing.
    pub fn only(&mut self, name: &str, neutral: Value) -> Result<()> {
        match self.unread.swap_remove(name) {
            Some(value) if value != neutral => Err(ApiError::unsupported(name, format!("only {neutral} is supported"))),
            _ => Ok(()),
        }
    }

    /// Drops fields that cannot change a reply.
    pub fn ignore(&mut self, names: &[&str]) {
        self.unread.retain(|name, _| !names.contains(&name.as_str()));
    }

    /// Notes that a part of a field has been passed over.
    pub fn pass_over(&mut self, what: String) {
        self.passed_over.push(what);
    }

    /// Gives all that has been passed over, with the fields that nobody has read. One of those that is known to ask for
    /// something is refused.
    pub fn finish(mut self) -> Result<Vec<String>> {
        self.ignore(&HARMLESS);
        let asks_something = |value: &Value| !EMPTY.contains(&value.to_string().as_str());
        if let Some(name) = UNSUPPORTED.iter().find(|&&name| self.unread.get(name).is_some_and(asks_something)) {
            return Err(ApiError::unsupported(name, "this field is not supported"));
        }
        self.ignore(&UNSUPPORTED);
        self.passed_over.extend(self.unread.keys().map(|name| format!("the unknown field `{name}`")));
        Ok(self.passed_over)
    }
}

/// Reads the value at `place`. An error names the part of it that is wrong.
pub fn read<T: DeserializeOwned>(place: &str, value: Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let place = match error.path().to_string() {
            path if path == "." => place.to_owned(),
            path if path.starts_with('[') => format!("{place}{path}"),
            path => format!("{place}.{path}"),
        };
        ApiError::invalid(&place, error.inner())
    })
}
