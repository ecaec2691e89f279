//! Reads a JSON schema as the forms that its value may take, for the syntaxes of calls that are not JSON.

use std::collections::HashSet;

use serde_json::Value;

/// What an absent schema stands for.
pub(crate) static ANY: Value = Value::Bool(true);

const TYPES: [&str; 7] = ["string", "number", "integer", "boolean", "null", "array", "object"];

#[derive(Clone, Copy)]
pub(crate) enum Form<'a> {
    Exactly(&'a Value),
    /// One of `TYPES`, and the schema whose other keywords narrow it.
    Typed(&'a str, &'a Value),
}

pub(crate) struct Forms<'a> {
    pub forms: Vec<Form<'a>>,
    /// The schemas on the way that only led to others.
    #[cfg_attr(not(feature = "grammar"), allow(dead_code))]
    pub passed: Vec<&'a Value>,
}

impl Form<'_> {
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

    pub fn is_string(self) -> bool {
        matches!(self, Self::Exactly(Value::String(_)) | Self::Typed("string", _))
    }
}

/// Follows references into `root`, and alternatives. Each schema is visited once, so cycles end.
pub(crate) fn forms<'a>(root: &'a Value, schema: &'a Value) -> Result<Forms<'a>, String> {
    let mut found = Forms { forms: Vec::new(), passed: Vec::new() };
    let mut pending = vec![schema];
    let mut seen = HashSet::new();
    while let Some(schema) = pending.pop() {
        if !seen.insert(std::ptr::from_ref(schema)) || schema.as_bool() == Some(false) {
            continue;
        }
        if !schema.is_object() && !schema.is_boolean() {
            return Err("a schema must be an object or a boolean".to_owned());
        }
        let list = |key: &str| schema[key].as_array().map(Vec::as_slice);
        let types: Vec<&str> = match &schema["type"] {
            Value::Null => TYPES.to_vec(),
            Value::Array(names) => names.iter().map(|name| name.as_str().unwrap_or_default()).collect(),
            name => vec![name.as_str().unwrap_or_default()],
        };
        if !types.iter().all(|name| TYPES.contains(name)) {
            return Err(format!("{} is not a type", schema["type"]));
        }
        let typed = types.iter().map(|name| Form::Typed(name, schema));
        // An object's alternatives most often only say which of its own properties go together.
        let alternatives = list("anyOf").or(list("oneOf")).or(list("allOf").filter(|all| all.len() == 1));
        if let Some(values) = schema.get("const").map(std::slice::from_ref).or(list("enum")) {
            let fits = |value: &&Value| typed.clone().any(|form| form.admits_type_of(value));
            found.forms.extend(values.iter().filter(fits).map(Form::Exactly));
        } else if let Some(reference) = schema["$ref"].as_str() {
            let target = reference.strip_prefix('#').and_then(|pointer| root.pointer(pointer));
            pending.push(target.ok_or_else(|| format!("`$ref` {reference:?} is not a place in this schema"))?);
            found.passed.push(schema);
        } else if let Some(alternatives) = alternatives.filter(|_| schema.get("properties").is_none()) {
            pending.extend(alternatives.iter().rev());
            found.passed.push(schema);
        } else {
            found.forms.extend(typed);
        }
    }
    Ok(found)
}

/// The schema of an object's property.
pub(crate) fn property<'a>(object: &'a Value, key: &str) -> &'a Value {
    object["properties"].get(key).or(object.get("additionalProperties")).unwrap_or(&ANY)
}
