//! Takes out of a schema that is not strict what llguidance would refuse. What is left allows all that the schema does.

use serde_json::Value;

use super::bounds::BY_NAME;

/// The keywords that give a value its shape, and that can always be enforced.
const OF_SHAPE: [&str; 10] =
    ["type", "properties", "required", "items", "enum", "const", "anyOf", "$ref", "$defs", "definitions"];

/// How much of a schema is given up.
#[derive(Clone, Copy)]
pub(super) enum Loosening {
    Nothing,
    /// Patterns that look around or refer back.
    HardPatterns,
    AllButShape,
}

pub(super) fn loosen(schema: &mut Value, how: Loosening) {
    let keywords = match schema {
        Value::Array(schemas) => return schemas.iter_mut().for_each(|schema| loosen(schema, how)),
        Value::Object(keywords) => keywords,
        _ => return,
    };
    match how {
        Loosening::Nothing => return,
        Loosening::HardPatterns => keywords.retain(|keyword, value| keyword != "pattern" || !is_hard(value)),
        Loosening::AllButShape => {
            if let Some(branches) = keywords.shift_remove("oneOf") {
                keywords.insert("anyOf".to_owned(), branches);
            }
            let is_closed = |keyword: &str| keyword == "additionalProperties";
            let has_patterns = keywords.contains_key("patternProperties");
            keywords.retain(|keyword, _| OF_SHAPE.contains(&keyword.as_str()) || (is_closed(keyword) && !has_patterns));
        }
    }
    for (keyword, value) in keywords {
        match value {
            _ if keyword == "const" || keyword == "enum" => {}
            Value::Object(named) if BY_NAME.contains(&keyword.as_str()) => {
                named.values_mut().for_each(|schema| loosen(schema, how));
            }
            _ => loosen(value, how),
        }
    }
}

fn is_hard(pattern: &Value) -> bool {
    let signs = ["(?=", "(?!", "(?<=", "(?<!", r"\1", r"\k<", r"\b"];
    pattern.as_str().is_some_and(|pattern| signs.iter().any(|sign| pattern.contains(sign)))
}
