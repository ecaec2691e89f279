//! Reads a JSON schema as a list of alternatives for its value, for the syntaxes of calls that are not JSON.

use std::collections::HashSet;

use serde_json::Value;

/// What an absent schema stands for.
pub(crate) static ANY: Value = Value::Bool(true);

const TYPES: [&str; 7] = ["string", "number", "integer", "boolean", "null", "array", "object"];

/// The narrowest of [`TYPES`] that a value has.
pub(crate) fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// One kind of value that a schema allows.
#[derive(Clone, Copy)]
pub(crate) enum Alternative<'a> {
    /// The value of a `const`, or one of an `enum`.
    Exactly(&'a Value),
    /// One of `TYPES`, and the schema whose other keywords narrow it.
    Typed(&'a str, &'a Value),
}

/// All that a schema allows, once its references and branches have been followed.
pub(crate) struct Alternatives<'a> {
    pub list: Vec<Alternative<'a>>,
    /// The schemas on the way that only led to others.
    #[cfg_attr(not(feature = "grammar"), allow(dead_code))]
    pub followed: Vec<&'a Value>,
}

impl Alternative<'_> {
    pub fn admits_type_of(self, value: &Value) -> bool {
        match (self, value) {
            (Self::Exactly(own), _) => own == value,
            (Self::Typed("integer", _), _) => value.as_f64().is_some_and(|number| number.fract() == 0.0),
            (Self::Typed("string", _), Value::String(_))
            | (Self::Typed("number", _), Value::Number(_))
            | (Self::Typed("boolean", _), Value::Bool(_))
            | (Self::Typed("null", _), Value::Null)
            | (Self::Typed("array", _), Value::Array(_))
            | (Self::Typed("object", _), Value::Object(_)) => true,
            _ => false,
        }
    }
}

/// Follows references into `root`, and branches such as `anyOf`. Each schema is visited once, so cycles end.
pub(crate) fn alternatives<'a>(root: &'a Value, schema: &'a Value) -> Result<Alternatives<'a>, String> {
    let mut found = Alternatives { list: Vec::new(), followed: Vec::new() };
    let mut pending = vec![schema];
    let mut seen = HashSet::new();
    while let Some(schema) = pending.pop() {
        let is_new = seen.insert(std::ptr::from_ref(schema));
        if !is_new || schema.as_bool() == Some(false) {
            continue;
        }
        if !schema.is_object() && !schema.is_boolean() {
            return Err("a schema must be an object or a boolean".to_owned());
        }
        let typed = typed_alternatives(schema)?;
        if let Some(values) = listed_values(schema) {
            for value in values {
                if typed.iter().any(|alternative| alternative.admits_type_of(value)) {
                    found.list.push(Alternative::Exactly(value));
                }
            }
        } else if let Some(reference) = schema["$ref"].as_str() {
            let target = reference.strip_prefix('#').and_then(|pointer| root.pointer(pointer));
            pending.push(target.ok_or_else(|| format!("`$ref` {reference:?} is not a place in this schema"))?);
            found.followed.push(schema);
        } else if let Some(branches) = branches(schema) {
            pending.extend(branches.iter().rev());
            found.followed.push(schema);
        } else {
            found.list.extend(typed);
        }
    }
    Ok(found)
}

/// One alternative for each type that the schema names, or for every type if it names none.
fn typed_alternatives(schema: &Value) -> Result<Vec<Alternative<'_>>, String> {
    let types: Vec<&str> = match &schema["type"] {
        Value::Null => TYPES.to_vec(),
        Value::Array(names) => names.iter().map(|name| name.as_str().unwrap_or_default()).collect(),
        name => vec![name.as_str().unwrap_or_default()],
    };
    if !types.iter().all(|name| TYPES.contains(name)) {
        return Err(format!("{} is not a type", schema["type"]));
    }
    Ok(types.into_iter().map(|name| Alternative::Typed(name, schema)).collect())
}

/// The values of `const` or `enum`.
fn listed_values(schema: &Value) -> Option<&[Value]> {
    match schema.get("const") {
        Some(value) => Some(std::slice::from_ref(value)),
        None => array(schema, "enum"),
    }
}

/// The schemas that stand for this one: those of `anyOf` or `oneOf`, or the only one of `allOf`.
fn branches(schema: &Value) -> Option<&[Value]> {
    // An object's branches most often only say which of its own properties go together.
    if schema.get("properties").is_some() {
        return None;
    }
    let only_one = array(schema, "allOf").filter(|all| all.len() == 1);
    array(schema, "anyOf").or(array(schema, "oneOf")).or(only_one)
}

fn array<'a>(schema: &'a Value, keyword: &str) -> Option<&'a [Value]> {
    schema[keyword].as_array().map(Vec::as_slice)
}

/// The schema of an object's property.
#[cfg(feature = "grammar")]
pub(crate) fn property<'a>(object: &'a Value, key: &str) -> &'a Value {
    object["properties"].get(key).or(object.get("additionalProperties")).unwrap_or(&ANY)
}
