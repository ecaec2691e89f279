//! Rules for a tool's arguments in the syntaxes that are not JSON. Whatever is JSON within them is left to llguidance.
//!
//! An object gets only the properties that its schema names, if it names any.

use std::collections::HashMap;

use llguidance::regex_to_lark;
use serde_json::{Value, json};

use super::lark::{Rules, TEXT, literal};
use super::spelling::{SPACE, exactly, up_to, written};
use crate::Tool;
use crate::dialect::Tags;
use crate::dialect::cursor::{is_of_a_key, is_of_a_name};
use crate::dialect::pattern::{Filling, Marks};
use crate::schema::{ANY, Alternative, alternatives, property, type_name};

/// Objects and arrays inside each other, through references too.
const NESTING: usize = 32;
/// Properties of one object.
const PROPERTIES: usize = 256;
/// The greatest bound on a length.
const LENGTH: u64 = 1 << 16;

/// Keywords that narrow a value, and that these rules honour unless they stand beside a reference or branches.
const HONOURED: &str = "items minItems maxItems minLength maxLength pattern required additionalProperties minimum \
    maximum exclusiveMinimum exclusiveMaximum multipleOf";
/// Those that they do not honour.
const IGNORED: &str = "oneOf not if format prefixItems contains uniqueItems minProperties maxProperties \
    patternProperties propertyNames dependencies dependentRequired dependentSchemas unevaluatedItems \
    unevaluatedProperties";

/// Writes the rules for one tool's arguments. Its methods return the text that a larger rule includes.
pub(super) struct Arguments<'a> {
    rules: &'a mut Rules,
    tool: &'a Tool,
    /// The rule of each schema that has one, which lets a schema refer to itself.
    known: HashMap<*const Value, String>,
    /// How many values enclose the one whose rule is being written.
    depth: usize,
}

/// One key that an object may have, with the schema of its value.
struct Property<'a> {
    key: &'a str,
    schema: &'a Value,
    required: bool,
}

/// The rules for one property of an object whose members stand between commas.
struct Entry {
    /// The rule of its key and value, for when it comes first.
    first: String,
    /// The rule for when it follows another: with a comma, and optional unless the property is required.
    later: String,
    required: bool,
}

impl<'a> Arguments<'a> {
    pub fn new(rules: &'a mut Rules, tool: &'a Tool) -> Self {
        Self { rules, tool, known: HashMap::new(), depth: 0 }
    }

    /// See [`Syntax::Quoted`](crate::dialect::Syntax::Quoted). `quote` is the token, as a grammar names it.
    pub fn quoted(mut self, quote: &str) -> Result<String, String> {
        let mut choices = Vec::new();
        for object in self.objects()? {
            choices.push(self.quoted_object(object, quote)?);
        }
        either(choices)
    }

    /// See [`Syntax::Python`](crate::dialect::Syntax::Python). Values are written as JSON, which is read there too.
    pub fn python(mut self) -> Result<String, String> {
        let mut choices = Vec::new();
        for object in self.objects()? {
            let mut entries = Vec::new();
            for Property { key, schema, required } in properties(object)? {
                if key.is_empty() || !key.chars().all(is_of_a_name) {
                    self.do_without(key, required)?;
                    continue;
                }
                let value = self.json(json!({ "allOf": [schema] })).map_err(|cause| format!("`{key}`: {cause}"))?;
                let constants = self.python_constants(schema)?;
                let first = self.rules.rule(&format!("{} ({value}{constants})", literal(&format!("{key}="))))?;
                let later = self.rules.rule(&format!(r#"(", " {first}){}"#, optional_unless(required)))?;
                entries.push(Entry { first, later, required });
            }
            choices.push(format!(r#""(" ({}) ")""#, entry_sequences(&entries).join(" | ")));
        }
        either(choices)
    }

    /// Further choices for a value: Python's own spellings of the constants that it may be.
    fn python_constants(&self, schema: &'a Value) -> Result<String, String> {
        let allowed = alternatives(&self.tool.parameters, schema)?.list;
        let constants = [(json!(true), "True"), (json!(false), "False"), (Value::Null, "None")];
        let fitting = constants.iter().filter(|(value, _)| allowed.iter().any(|kind| kind.admits_type_of(value)));
        Ok(fitting.map(|(_, word)| format!(" | {}", literal(word))).collect())
    }

    /// See [`Syntax::Tagged`](crate::dialect::Syntax::Tagged).
    pub fn tagged(mut self, tags: &Tags, marks: &Marks) -> Result<String, String> {
        let mut choices = Vec::new();
        for object in self.objects()? {
            let mut in_order = literal("");
            for Property { key, schema, required } in properties(object)? {
                if key.is_empty() || key.trim() != key || key.starts_with('/') || !key.chars().all(is_of_a_key) {
                    self.do_without(key, required)?;
                    continue;
                }
                let tagged = self.in_tags(key, schema, tags, marks).map_err(|cause| format!("`{key}`: {cause}"))?;
                in_order += &format!(" ({tagged} {SPACE}){}", optional_unless(required));
            }
            choices.push(in_order);
        }
        either(choices)
    }

    /// For a key that the syntax cannot write.
    fn do_without(&self, key: &str, required: bool) -> Result<(), String> {
        if required || self.tool.strict {
            Err(format!("the model's calls cannot spell the key {key:?}"))
        } else {
            Ok(())
        }
    }

    /// A value between its tags.
    fn in_tags(&mut self, key: &str, schema: &'a Value, tags: &Tags, marks: &Marks) -> Result<String, String> {
        let filling = |kind| Filling { key, kind, ..Filling::default() };
        let open = |kind| exactly(&(written(&tags.open, filling(kind)) + &tags.pad), marks);
        let close = tags.end_of_value(key);
        let alternatives = self.alternatives(schema)?;
        let mut choices = Vec::new();
        if let Some(names) = named_strings(&alternatives) {
            choices.push(format!("{} {}", open("string"), up_to(self.rules, &names, &close, marks)?));
        }
        for alternative in alternatives {
            let (kind, json) = match alternative {
                Alternative::Exactly(Value::String(_)) => continue,
                Alternative::Exactly(value) => (type_name(value), json!({ "const": value })),
                Alternative::Typed("string", schema) => {
                    self.honours(schema)?;
                    choices.push(format!("{} {}", open("string"), self.tagged_string(schema, tags, &close, marks)?));
                    continue;
                }
                Alternative::Typed(name, schema) => (name, only(name, schema)),
            };
            choices.push(format!("{} {} {}", open(kind), self.json(json)?, exactly(&close, marks)));
        }
        either(choices)
    }

    /// A string and what ends it, which is the marked text `close`.
    fn tagged_string(&mut self, schema: &Value, tags: &Tags, close: &str, marks: &Marks) -> Result<String, String> {
        let text = string(schema)?;
        let Some(verbatim) = &tags.verbatim else { return up_to(self.rules, &text, close, marks) };
        let [before, after] = verbatim.each_ref().map(|marker| literal(&written(marker, Filling::default())));
        let plain = up_to(self.rules, &format!("({text}) & ~({before} {TEXT})"), close, marks)?;
        let wrapped = format!("{before} (({text}) & ~({TEXT} {after} {TEXT})) {after}");
        Ok(format!("({plain} | {})", up_to(self.rules, &wrapped, close, marks)?))
    }

    /// The name of the rule for a value in the quoted syntax. Each schema gets one rule.
    fn quoted_value(&mut self, schema: &'a Value, quote: &str) -> Result<String, String> {
        if let Some(name) = self.known.get(&std::ptr::from_ref(schema)) {
            return Ok(name.clone());
        }
        if self.depth == NESTING {
            return Err(format!("the schema nests more than {NESTING} deep"));
        }
        let name = self.rules.name();
        self.known.insert(schema, name.clone());
        self.depth += 1;
        let choices = self.quoted_choices(schema, quote)?;
        self.depth -= 1;
        self.rules.define(&name, &either(choices)?)?;
        Ok(name)
    }

    /// Each way to write a value of `schema` in the quoted syntax.
    fn quoted_choices(&mut self, schema: &'a Value, quote: &str) -> Result<Vec<String>, String> {
        let alternatives = self.alternatives(schema)?;
        let mut choices = Vec::new();
        if let Some(names) = named_strings(&alternatives) {
            choices.push(format!("{quote} {} {quote}", self.rules.terminal(&names)?));
        }
        for alternative in alternatives {
            if let Alternative::Typed("string" | "array" | "object", schema) = alternative {
                self.honours(schema)?;
            }
            let choice = match alternative {
                Alternative::Exactly(Value::String(_)) => continue,
                Alternative::Exactly(value) => quoted_constant(value, quote),
                Alternative::Typed("string", schema) => {
                    format!("{quote} {} {quote}", self.rules.terminal(&string(schema)?)?)
                }
                Alternative::Typed("array", schema) => self.quoted_array(schema, quote)?,
                Alternative::Typed("object", schema) => self.quoted_object(schema, quote)?,
                Alternative::Typed(name, schema) => self.rules.json(&only(name, schema), None, self.tool.strict)?,
            };
            choices.push(choice);
        }
        Ok(choices)
    }

    fn quoted_array(&mut self, schema: &'a Value, quote: &str) -> Result<String, String> {
        let (fewest, most) = bounds(schema, "minItems", "maxItems")?;
        let items = schema.get("items").filter(|items| !items.is_array()).unwrap_or(&ANY);
        let no_item_fits = items.as_bool() == Some(false);
        if most == Some(0) || (no_item_fits && fewest == 0) {
            return Ok(r#""[" "]""#.to_owned());
        }
        let item = self.quoted_value(items, quote)?;
        let more = match most.map(|most| most - 1) {
            Some(0) => String::new(),
            most => format!(r#"("," {item}){}"#, repeat(fewest.saturating_sub(1), most)),
        };
        Ok(format!(r#""[" ({item} {more}){} "]""#, optional_unless(fewest > 0)))
    }

    fn quoted_object(&mut self, schema: &'a Value, quote: &str) -> Result<String, String> {
        let mut properties = properties(schema)?;
        properties.sort_by_key(|property| property.key.to_lowercase());
        let others = schema.get("additionalProperties").unwrap_or(&ANY);
        let names_no_key = properties.is_empty() && schema.get("properties").is_none();
        if names_no_key && others.as_bool() != Some(false) {
            let entry = format!("/[A-Za-z_][A-Za-z0-9_.-]*:/ {}", self.quoted_value(others, quote)?);
            return Ok(format!(r#""{{" ({entry} ("," {entry})*)? "}}""#));
        }
        let mut entries = Vec::new();
        for property in properties {
            entries.push(self.quoted_entry(property, quote)?);
        }
        Ok(format!(r#""{{" ({}) "}}""#, entry_sequences(&entries).join(" | ")))
    }

    fn quoted_entry(&mut self, property: Property<'a>, quote: &str) -> Result<Entry, String> {
        let Property { key, schema, required } = property;
        if key.is_empty() || key.trim() != key || key.contains(['{', '}', '[', ']', ',', ':', '"']) {
            return Err(format!("the model's calls cannot spell the key {key:?}"));
        }
        let value = self.quoted_value(schema, quote).map_err(|cause| format!("`{key}`: {cause}"))?;
        let first = self.rules.rule(&format!("{} {value}", literal(&format!("{key}:"))))?;
        let later = self.rules.rule(&format!(r#"("," {first}){}"#, optional_unless(required)))?;
        Ok(Entry { first, later, required })
    }

    /// The schemas that the arguments as a whole may have.
    fn objects(&self) -> Result<Vec<&'a Value>, String> {
        let mut objects = Vec::new();
        for alternative in self.alternatives(&self.tool.parameters)? {
            if let Alternative::Typed("object", schema) = alternative {
                self.honours(schema)?;
                objects.push(schema);
            }
        }
        Ok(objects)
    }

    /// What `schema` allows. A keyword beside a reference or branches would be lost, so a strict tool may have none.
    fn alternatives(&self, schema: &'a Value) -> Result<Vec<Alternative<'a>>, String> {
        let found = alternatives(&self.tool.parameters, schema)?;
        for schema in found.followed {
            self.refuse(schema, HONOURED)?;
            self.refuse(schema, IGNORED)?;
        }
        Ok(found.list)
    }

    /// Fails if the tool is strict and `schema` has a keyword that these rules would ignore.
    fn honours(&self, schema: &Value) -> Result<(), String> {
        self.refuse(schema, IGNORED)?;
        self.refuse(schema, "anyOf allOf")
    }

    /// Fails if the tool is strict and `schema` has one of `keywords`, which are separated by white space.
    fn refuse(&self, schema: &Value, keywords: &str) -> Result<(), String> {
        if !self.tool.strict {
            return Ok(());
        }
        match keywords.split_whitespace().find(|keyword| schema.get(keyword).is_some()) {
            Some(keyword) => {
                Err(format!("`{keyword}` cannot be enforced here in the model's calls; turn `strict` off"))
            }
            None => Ok(()),
        }
    }

    /// JSON of a part of the tool's schema. Its references lead into a copy of the whole.
    fn json(&mut self, mut part: Value) -> Result<String, String> {
        if redirect(&mut part) {
            let mut whole = self.tool.parameters.clone();
            redirect(&mut whole);
            part["$defs"] = json!({ "whole": whole });
        }
        self.rules.json(&part, Some(" "), self.tool.strict)
    }
}

/// The ways to fill an object's braces. The first entry has no comma, and may be any up to the first that is required.
/// If none is required, the object may also be empty.
fn entry_sequences(entries: &[Entry]) -> Vec<String> {
    let mut sequences = Vec::new();
    for (at, entry) in entries.iter().enumerate() {
        let mut sequence = entry.first.clone();
        for next in &entries[at + 1..] {
            sequence.push(' ');
            sequence.push_str(&next.later);
        }
        sequences.push(sequence);
        if entry.required {
            return sequences;
        }
    }
    sequences.push(literal(""));
    sequences
}

/// Makes references lead into `$defs/whole`, and says whether there were any.
fn redirect(schema: &mut Value) -> bool {
    let mut any = false;
    if let Some(Value::String(reference)) = schema.get_mut("$ref") {
        *reference = reference.replacen('#', "#/$defs/whole", 1);
        any = true;
    }
    match schema {
        Value::Array(items) => {
            for item in items {
                any |= redirect(item);
            }
        }
        Value::Object(fields) => {
            for item in fields.values_mut() {
                any |= redirect(item);
            }
        }
        _ => {}
    }
    any
}

/// `schema`, narrowed to one type.
fn only(name: &str, schema: &Value) -> Value {
    let mut keywords = schema.as_object().cloned().unwrap_or_default();
    if !matches!(name, "array" | "object") {
        // These say nothing of such a type, and may hold references.
        keywords.retain(|keyword, _| !matches!(keyword.as_str(), "items" | "properties" | "additionalProperties"));
    }
    keywords.insert("type".to_owned(), name.into());
    keywords.into()
}

fn either(choices: Vec<String>) -> Result<String, String> {
    if choices.is_empty() {
        Err("no value fits the schema".to_owned())
    } else {
        Ok(format!("({})", choices.join(" | ")))
    }
}

/// The suffix that makes a group optional, or none.
fn optional_unless(required: bool) -> &'static str {
    if required { "" } else { "?" }
}

/// The properties that an object's schema lists or requires, less the optional ones that no value fits.
fn properties(object: &Value) -> Result<Vec<Property<'_>>, String> {
    let required: Vec<&str> = object["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let mut keys: Vec<&str> = object["properties"].as_object().into_iter().flatten().map(|(key, _)| &**key).collect();
    if keys.len().max(required.len()) > PROPERTIES {
        return Err(format!("an object has more than {PROPERTIES} properties"));
    }
    for key in &required {
        if !keys.contains(key) {
            keys.push(key);
        }
    }
    let mut found = Vec::new();
    for key in keys {
        let schema = property(object, key);
        let is_required = required.contains(&key);
        if is_required || schema.as_bool() != Some(false) {
            found.push(Property { key, schema, required: is_required });
        }
    }
    Ok(found)
}

/// The least and the greatest length, from the keywords `low` and `high`.
fn bounds(schema: &Value, low: &str, high: &str) -> Result<(u64, Option<u64>), String> {
    let fewest = schema[low].as_u64().unwrap_or(0);
    let most = schema[high].as_u64();
    if fewest > most.unwrap_or(LENGTH).min(LENGTH) {
        return Err(format!("`{low}` is above `{high}`, or above {LENGTH}"));
    }
    Ok((fewest, most.map(|most| most.min(LENGTH))))
}

/// A count of repeats, such as `{1,3}` or `{1,}`.
fn repeat(fewest: u64, most: Option<u64>) -> String {
    format!("{{{fewest},{}}}", most.map(|most| most.to_string()).unwrap_or_default())
}

/// The strings of an enumeration, as the body of one terminal. The parser could follow only so many alternatives.
fn named_strings(alternatives: &[Alternative]) -> Option<String> {
    let names = alternatives.iter().filter_map(|alternative| match alternative {
        Alternative::Exactly(Value::String(text)) => Some(literal(text)),
        _ => None,
    });
    names.reduce(|all, name| all + " | " + &name)
}

/// The text of a string, as the body of a terminal.
fn string(schema: &Value) -> Result<String, String> {
    let (fewest, most) = bounds(schema, "minLength", "maxLength")?;
    let length = format!("/(?s:.{})/", repeat(fewest, most));
    let Some(pattern) = schema["pattern"].as_str() else { return Ok(length) };
    // A pattern may match anywhere, unless it is anchored.
    let (before, pattern) = match pattern.strip_prefix('^') {
        Some(rest) => ("", rest),
        None => (TEXT, pattern),
    };
    let (after, pattern) = match pattern.strip_suffix('$') {
        Some(rest) if !ends_in_escape(rest) => ("", rest),
        _ => (TEXT, pattern),
    };
    Ok(format!("{length} & ({before} /(?:{})/ {after})", regex_to_lark(pattern, "dw")))
}

/// Whether the character after `pattern` would be escaped, as it is by an odd number of backslashes.
fn ends_in_escape(pattern: &str) -> bool {
    let backslashes = pattern.len() - pattern.trim_end_matches('\\').len();
    !backslashes.is_multiple_of(2)
}

/// Exactly `value`, in the quoted syntax.
fn quoted_constant(value: &Value, quote: &str) -> String {
    let list =
        |open: &str, items: Vec<String>, close: &str| format!(r#""{open}" {} "{close}""#, items.join(r#" "," "#));
    match value {
        Value::String(text) => format!("{quote} {} {quote}", literal(text)),
        Value::Array(items) => list("[", items.iter().map(|item| quoted_constant(item, quote)).collect(), "]"),
        Value::Object(fields) => {
            let entry = |(key, item)| format!("{} {}", literal(&format!("{key}:")), quoted_constant(item, quote));
            list("{", fields.iter().map(entry).collect(), "}")
        }
        _ => literal(&value.to_string()),
    }
}
