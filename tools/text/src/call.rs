//! Reads what a model wrote between the markers of a tool call. It forgives what models often get wrong: white space,
//! JSON's own quotes, arguments as a string, and Python's constants.

use serde_json::{Map, Value};

use crate::dialect::{Calls, Syntax, Tag};
use crate::schema::{Alternative, alternatives, property};
use crate::{Call, Tool};

/// `parts` is the text, cut at each quote token. `None` if it is not a call.
pub(crate) fn read(calls: Calls, parts: &[String], tools: &[Tool]) -> Option<Call> {
    let text = parts.first()?.trim_start();
    let call = match calls.syntax {
        Syntax::Json { name, arguments } => read_json(text, name, arguments)?,
        Syntax::Quoted { before_name, .. } => read_quoted(text.strip_prefix(before_name)?, &parts[1..])?,
        Syntax::Tagged { function, parameter } => read_tagged(text, function, parameter, calls.gap, tools)?,
    };
    if call.name.is_empty() { None } else { Some(call) }
}

/// See [`Syntax::Json`].
fn read_json(text: &str, name_key: &str, arguments_key: &str) -> Option<Call> {
    let call: Map<String, Value> = serde_json::from_str(text).ok()?;
    let arguments = match call.get(arguments_key) {
        None | Some(Value::Null) => Map::new(),
        Some(Value::String(text)) => serde_json::from_str(text).ok()?,
        Some(value) => value.as_object()?.clone(),
    };
    let name = call.get(name_key)?.as_str()?.to_owned();
    Some(Call { name, arguments })
}

/// See [`Syntax::Quoted`]. `head` runs from the name to the first quote token. After it, `parts` alternates between a
/// string and what stands before the next one.
fn read_quoted(head: &str, parts: &[String]) -> Option<Call> {
    let (name, first) = head.split_at(head.find('{')?);
    let mut json = with_quoted_keys(first)?;
    let (pairs, []) = parts.as_chunks::<2>() else { return None };
    for [string, between] in pairs {
        json += &Value::from(string.as_str()).to_string();
        json += &with_quoted_keys(between)?;
    }
    let arguments = serde_json::from_str(&json).ok()?;
    Some(Call { name: name.trim().to_owned(), arguments })
}

/// See [`Syntax::Tagged`].
fn read_tagged(text: &str, function: &Tag, parameter: &Tag, gap: &str, tools: &[Tool]) -> Option<Call> {
    let (name, body) = opening(function, text)?;
    let mut rest = body.trim_end().strip_suffix(&function.close)?.trim();
    let schema = tools.iter().find(|tool| tool.name == name).map(|tool| &tool.parameters);
    let mut arguments = Map::new();
    while !rest.is_empty() {
        let (key, after_opening) = opening(parameter, rest)?;
        let (value, after_closing) = closing(parameter, after_opening)?;
        let value = value.strip_prefix(gap).unwrap_or(value);
        let value = value.strip_suffix(gap).unwrap_or(value);
        arguments.insert(key.to_owned(), typed(value, schema, key));
        rest = after_closing;
    }
    Some(Call { name: name.to_owned(), arguments })
}

/// The name in an opening tag, and what follows the tag.
fn opening<'a>(tag: &Tag, text: &'a str) -> Option<(&'a str, &'a str)> {
    text.strip_prefix(&tag.before_name)?.split_once(&tag.after_name)
}

/// The value before a closing tag, and what follows the tag. A value may itself spell the closing tag, so that counts
/// only where the text ends or another tag opens.
fn closing<'a>(tag: &Tag, text: &'a str) -> Option<(&'a str, &'a str)> {
    for (at, close) in text.match_indices(&tag.close) {
        let next = text[at + close.len()..].trim_start();
        if next.is_empty() || next.starts_with(&tag.before_name) {
            return Some((&text[..at], next));
        }
    }
    None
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
        let is_key = mark == ":" && !word.is_empty();
        if is_key {
            json += &Value::from(word).to_string();
        } else {
            json += constant(word);
        }
        json += mark;
        text = &text[at + 1..];
    }
}

/// JSON's spelling of one of Python's constants. Any other word stays as it is.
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
    let parsed = match serde_json::from_str::<Value>(constant(text.trim())) {
        Ok(Value::String(_)) | Err(_) => return text.into(),
        Ok(value) => value,
    };
    let Some(allowed) = parameters.and_then(|root| argument_alternatives(root, key)) else { return parsed };
    let takes_parsed = allowed.iter().any(|alternative| alternative.admits_type_of(&parsed));
    let takes_string = allowed.iter().any(|alternative| alternative.is_string());
    if takes_parsed || !takes_string { parsed } else { text.into() }
}

/// What a tool's schema allows for the argument `key`. `None` if the schema is malformed or allows no object.
fn argument_alternatives<'a>(root: &'a Value, key: &str) -> Option<Vec<Alternative<'a>>> {
    let whole = alternatives(root, root).ok()?;
    let object = whole.list.into_iter().find_map(|alternative| match alternative {
        Alternative::Typed("object", object) => Some(object),
        _ => None,
    })?;
    let argument = alternatives(root, property(object, key)).ok()?;
    Some(argument.list)
}
