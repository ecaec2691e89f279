//! The `tojson` filter of transformers, which is Python's `json.dumps`. The built-in filter escapes `'` and `<` for
//! HTML, which would change the prompt.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, Value};
use serde_json::Value as Json;

use crate::shield::NIBBLES;

pub(crate) fn tojson(value: &Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let ensure_ascii = ensure_ascii.or(options.get::<Option<Value>>("ensure_ascii")?);
    let sort_keys = options.get::<Option<Value>>("sort_keys")?;
    let indent = options.get::<Option<usize>>("indent")?;
    let (comma, colon) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None if indent.is_some() => (",".to_owned(), ": ".to_owned()),
        None => (", ".to_owned(), ": ".to_owned()),
    };
    options.assert_all_used()?;

    let mut json =
        serde_json::to_value(value).map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    if sort_keys.is_some_and(|flag| flag.is_true()) {
        json.sort_all_objects();
    }
    let text = Layout { indent, comma, colon }.write(&json, 0);
    Ok(if ensure_ascii.is_some_and(|flag| flag.is_true()) { escape_to_ascii(&text) } else { text })
}

/// As `json.dumps` writes it by default, but with every character as itself.
pub(crate) fn spaced_json(json: &Json) -> String {
    Layout { indent: None, comma: ", ".to_owned(), colon: ": ".to_owned() }.write(json, 0)
}

/// The indentation and the separators that `json.dumps` was asked for.
struct Layout {
    indent: Option<usize>,
    comma: String,
    colon: String,
}

impl Layout {
    fn write(&self, json: &Json, depth: usize) -> String {
        match json {
            Json::Array(items) if !items.is_empty() => {
                let items: Vec<String> = items.iter().map(|item| self.write(item, depth + 1)).collect();
                self.enclose('[', &items, ']', depth)
            }
            Json::Object(fields) if !fields.is_empty() => {
                let mut items = Vec::new();
                for (key, item) in fields {
                    let key = Json::from(key.as_str());
                    items.push(format!("{key}{}{}", self.colon, self.write(item, depth + 1)));
                }
                self.enclose('{', &items, '}', depth)
            }
            _ => json.to_string(),
        }
    }

    /// Joins the items of an array or an object, between its brackets.
    fn enclose(&self, open: char, items: &[String], close: char, depth: usize) -> String {
        let inner = self.line_break(depth + 1);
        let outer = self.line_break(depth);
        let separator = format!("{}{inner}", self.comma);
        format!("{open}{inner}{}{outer}{close}", items.join(separator.as_str()))
    }

    fn line_break(&self, depth: usize) -> String {
        self.indent.map(|indent| format!("\n{}", " ".repeat(indent * depth))).unwrap_or_default()
    }
}

fn escape_to_ascii(text: &str) -> String {
    let mut escaped = String::new();
    for unit in text.encode_utf16() {
        match char::from_u32(unit.into()) {
            Some(character) if unit < 0x7f => escaped.push(character),
            // A character that the shield hid is as a rule ASCII. Its nibbles must stay as they are to be found again.
            Some(character) if NIBBLES.contains(&character) => escaped.push(character),
            _ => escaped += &format!("\\u{unit:04x}"),
        }
    }
    escaped
}
