//! The rules of a grammar, in llguidance's dialect of Lark.

use serde_json::{Value, json};

/// Bytes of generated grammar.
const LARGEST: usize = 1 << 20;

/// Any text with no marker.
pub(super) const TEXT: &str = "/(?s:.*)/";

/// The rules of a grammar.
#[derive(Default)]
pub(super) struct Rules {
    source: String,
    /// How many names have been given out.
    names: usize,
}

impl Rules {
    pub fn into_source(self) -> String {
        self.source
    }

    /// A name that no rule has yet.
    pub fn name(&mut self) -> String {
        self.names += 1;
        format!("r{}", self.names)
    }

    pub fn define(&mut self, name: &str, body: &str) -> Result<(), String> {
        self.source += &format!("{name}: {body}\n");
        if self.source.len() > LARGEST {
            Err(format!("the schemas need more than {LARGEST} bytes of rules"))
        } else {
            Ok(())
        }
    }

    /// Defines a rule under a new name, which it returns.
    pub fn rule(&mut self, body: &str) -> Result<String, String> {
        let name = self.name();
        self.define(&name, body)?;
        Ok(name)
    }

    /// A rule that the lexer matches as one piece.
    pub fn terminal(&mut self, body: &str) -> Result<String, String> {
        let name = self.name().to_uppercase();
        self.define(&name, body)?;
        Ok(name)
    }

    /// JSON of `schema`, with `space` between its tokens. Unless `strict`, keywords that llguidance lacks are ignored.
    pub fn json(&mut self, schema: &Value, space: Option<&str>, strict: bool) -> Result<String, String> {
        let mut schema = if schema.is_object() { schema.clone() } else { json!({ "allOf": [schema] }) };
        schema["x-guidance"] = json!({ "whitespace_flexible": false, "whitespace_pattern": space, "lenient": !strict });
        self.rule(&format!("%json {schema}"))
    }
}

pub(super) fn literal(text: &str) -> String {
    // Lark's strings are JSON's, but for this one character.
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

pub(super) fn token(id: u32) -> String {
    format!("<[{id}]>")
}
