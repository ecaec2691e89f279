//! Reads what a model wrote between the markers of a tool call. It forgives what models often get wrong: white space,
//! JSON's own quotes, arguments as a string, and Python's constants.

use serde_json::{Map, Value};

use crate::dialect::{Calls, Syntax, Tag};
use crate::schema::{Form, forms, property};
use crate::{Call, Tool};

/// `parts` is the text, cut at each quote token. `None` if it is not a call.
pub(crate) fn read(calls: Calls, parts: &[String], tools: &[Tool]) -> Option<Call> {
    let text = parts.first()?.trim_start();
    let (name, arguments) = match calls.syntax {
        Syntax::Json { name, arguments } => {
            let call: Map<String, Value> = serde_json::from_str(text).ok()?;
            let arguments = match call.get(arguments) {
                None | Some(Value::Null) => Map::new(),
                Some(Value::String(text)) => serde_json::from_str(text).ok()?,
                Some(value) => value.as_object()?.clone(),
            };
            (call.get(name)?.as_str()?.to_owned(), arguments)
        }
        Syntax::Quoted { before_name, .. } => {
            let text = text.strip_prefix(before_name)?;
            let (name, first) = text.split_at(text.find('{')?);
            let mut json = with_quoted_keys(first)?;
            let (pairs, []) = parts[1..].as_chunks::<2>() else { return None };
            for [string, between] in pairs {
                json += &format!("{}{}", Value::from(string.as_str()), with_quoted_keys(between)?);
            }
            (name.trim().to_owned(), serde_json::from_str(&json).ok()?)
        }
        Syntax::Tagged { function, parameter } => {
            let (name, rest) = opening(function, text)?;
            let mut rest = rest.trim_end().strip_suffix(&function.close)?.trim();
            let schema = tools.iter().find(|tool| tool.name == name).map(|tool| &tool.parameters);
            let mut arguments = Map::new();
            while !rest.is_empty() {
                let (key, after) = opening(parameter, rest)?;
                // A value may spell the closing tag, unless another parameter follows it.
                let (value, after) = after.match_indices(&parameter.close).find_map(|(at, close)| {
                    let next = after[at + close.len()..].trim_start();
                    (next.is_empty() || next.starts_with(&parameter.before_name)).then_some((&after[..at], next))
                })?;
                let value = value.strip_prefix(calls.gap).unwrap_or(value);
                arguments.insert(key.to_owned(), typed(value.strip_suffix(calls.gap).unwrap_or(value), schema, key));
                rest = after;
            }
            (name.to_owned(), arguments)
        }
    };
    (!name.is_empty()).then_some(Call { name, arguments })
}

/// The name in an opening tag, and what follows the tag.
fn opening<'a>(tag: &Tag, text: &'a str) -> Option<(&'a str, &'a str)> {
    text.strip_prefix(&tag.before_name)?.split_once(&tag.after_name)
}

/// Makes JSON of what stands between two quoted strings.
fn with_quoted_keys(mut text: &str) -> Option<String> {
    let mut json = String::new();
    loop {
        text = text.trim_start();
        if text.starts_with('"') {
            let mut strings = serde_json::Deserializer::from_str(text).into_iter::<String>();
            strings.next()?.ok()?;
            let (string, rest) = text.split_at(strings.byte_offset());
            json += string;
            text = rest;
        }
        let Some(at) = text.find(['{', '}', '[', ']', ',', ':']) else { return Some(json + text) };
        let word = text[..at].trim();
        let mark = &text[at..=at];
        json +=
            &if mark == ":" && !word.is_empty() { Value::from(word).to_string() } else { constant(word).to_owned() };
        json += mark;
        text = &text[at + 1..];
    }
}

fn constant(word: &str) -> &str {
    match word {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        _ => word,
    }
}

/// A bare value is a string, unless it is JSON that the schema takes, or the schema takes no string.
fn typed(text: &str, parameters: Option<&Value>, key: &str) -> Value {
    let parsed = serde_json::from_str::<Value>(constant(text.trim())).ok().filter(|value| !value.is_string());
    let allowed = parameters.and_then(|root| {
        let object = forms(root, root).ok()?.forms.into_iter().find_map(|form| match form {
            Form::Typed("object", object) => Some(object),
            _ => None,
        });
        Some(forms(root, property(object?, key)).ok()?.forms)
    });
    let fits = |value: &Value| {
        allowed.as_ref().is_none_or(|forms| {
            forms.iter().any(|form| form.admits_type_of(value)) || !forms.iter().any(|form| form.is_string())
        })
    };
    parsed.filter(fits).unwrap_or_else(|| text.into())
}
