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

struct Layout {
    indent: Option<usize>,
    comma: String,
    colon: String,
}

impl Layout {
    fn write(&self, json: &Json, depth: usize) -> String {
        let (open, close, items): (char, char, Vec<String>) = match json {
            Json::Array(items) if !items.is_empty() => {
                ('[', ']', items.iter().map(|item| self.write(item, depth + 1)).collect())
            }
            Json::Object(fields) if !fields.is_empty() => {
                let fields = fields.iter().map(|(key, item)| {
                    format!("{}{}{}", Json::from(key.as_str()), self.colon, self.write(item, depth + 1))
                });
                ('{', '}', fields.collect())
            }
            _ => return json.to_string(),
        };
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
        let hidden = char::from_u32(unit.into()).filter(|character| NIBBLES.contains(character));
        match u8::try_from(unit) {
            Ok(byte) if byte < 0x7f => escaped.push(char::from(byte)),
            // A hidden character is as a rule ASCII, and must stay as it is to be found again.
            _ if hidden.is_some() => escaped.extend(hidden),
            _ => escaped += &format!("\\u{unit:04x}"),
        }
    }
    escaped
}
