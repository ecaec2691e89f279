//! What a tool's schema declares of one value, as far as reading a call needs it.

use serde_json::Value;

use crate::schema::{ANY, Alternative, alternatives, type_name};

/// The kinds of value that may stand in one place. Where the schema says nothing, or is malformed, any may.
#[derive(Clone)]
pub(super) struct Declared<'a> {
    root: &'a Value,
    list: Vec<Alternative<'a>>,
}

impl<'a> Declared<'a> {
    pub fn anything() -> Self {
        Self::whole(&ANY)
    }

    pub fn whole(root: &'a Value) -> Self {
        Self::any_of(root, [root])
    }

    fn any_of(root: &'a Value, schemas: impl IntoIterator<Item = &'a Value>) -> Self {
        let of = |schema| alternatives(root, schema).map(|found| found.list).unwrap_or_default();
        let list = Vec::from_iter(schemas.into_iter().flat_map(of));
        Self { root, list: if list.is_empty() { of(&ANY) } else { list } }
    }

    /// Whether some value of this type may stand here. An `integer` is a `number` too.
    pub fn takes(&self, kind: &str) -> bool {
        self.list.iter().any(|alternative| {
            let own = match *alternative {
                Alternative::Exactly(value) => type_name(value),
                Alternative::Typed(_, schema) if kind == "null" && schema["nullable"] == true => "null",
                Alternative::Typed(name, _) => name,
            };
            own == kind || (own == "number" && kind == "integer")
        })
    }

    /// The same, but an enumeration takes only its own values.
    pub fn admits(&self, value: &Value) -> bool {
        self.list.iter().any(|alternative| alternative.admits_type_of(value))
    }

    /// Whether it is declared as a string, and at most as null besides.
    pub fn is_text(&self) -> bool {
        self.takes("string") && !["integer", "boolean", "array", "object"].iter().any(|kind| self.takes(kind))
    }

    fn schemas(&self, kind: &'static str) -> impl Iterator<Item = &'a Value> {
        self.list.iter().filter_map(move |alternative| match *alternative {
            Alternative::Typed(name, schema) if name == kind => Some(schema),
            _ => None,
        })
    }

    pub fn names(&self, key: &str) -> bool {
        self.schemas("object").any(|object| object["properties"].get(key).is_some())
    }

    pub fn requires(&self, key: &str) -> bool {
        self.schemas("object").filter_map(|object| object["required"].as_array()).flatten().any(|name| name == key)
    }

    pub fn property(&self, key: &str) -> Self {
        let is_named = self.names(key);
        let schema = |object: &'a Value| match object.get("patternProperties") {
            _ if is_named => object["properties"].get(key),
            Some(_) => Some(&ANY),
            None => Some(object.get("additionalProperties").unwrap_or(&ANY)),
        };
        Self::any_of(self.root, self.schemas("object").filter_map(schema))
    }

    pub fn items(&self) -> Self {
        let schema = |array: &'a Value| match array.get("items") {
            Some(items) if !items.is_array() && array.get("prefixItems").is_none() => items,
            _ => &ANY,
        };
        Self::any_of(self.root, self.schemas("array").map(schema))
    }
}
