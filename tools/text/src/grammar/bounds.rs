//! Schemas that are made from a typed language bound each value by its type's range. llguidance overflows on some of
//! those bounds, and unrolls others. They are replaced by bounds that it can take, and that allow no more.

use serde_json::Value;

/// The largest i64, cut to 15 digits so that any JSON parser reads it back exactly.
const FARTHEST: f64 = 9.22337203685477e18;
/// No reply has room for more characters or items than this, so such a limit says nothing.
const OUT_OF_REACH: f64 = (1 << 24) as f64;
/// Keywords whose own keys are names, and not keywords.
pub(super) const BY_NAME: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];

pub(super) fn bring_within_reach(schema: &mut Value) {
    let keywords = match schema {
        Value::Array(schemas) => return schemas.iter_mut().for_each(bring_within_reach),
        Value::Object(keywords) => keywords,
        _ => return,
    };
    // An integer's upper bound saturates by itself, at the largest i64.
    let is_integer = keywords.get("type").is_some_and(|name| name == "integer");
    keywords.retain(|keyword, value| {
        let is_count = matches!(keyword.as_str(), "maxLength" | "maxItems" | "maxProperties");
        !is_count || value.as_f64().is_none_or(|most| most < OUT_OF_REACH)
    });
    for (keyword, value) in keywords {
        match (keyword.as_str(), value.as_f64()) {
            ("minimum" | "exclusiveMinimum", Some(least)) if least < -FARTHEST => *value = (-FARTHEST).into(),
            ("maximum" | "exclusiveMaximum", Some(most)) if most > FARTHEST && !is_integer => *value = FARTHEST.into(),
            ("const" | "enum", _) => {}
            (name, _) if BY_NAME.contains(&name) => {
                value.as_object_mut().into_iter().flat_map(|named| named.values_mut()).for_each(bring_within_reach)
            }
            _ => bring_within_reach(value),
        }
    }
}
