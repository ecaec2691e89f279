//! Rules for a tool's arguments in the syntaxes that are not JSON. Whatever is JSON within them is left to llguidance.
//!
//! An object gets only the properties that its schema names, if it names any.

use std::collections::HashMap;

use llguidance::regex_to_lark;
use serde_json::{Value, json};

use super::lark::{Rules, TEXT, literal};
use crate::Tool;
use crate::dialect::Tag;
use crate::schema::{ANY, Form, forms, property};

/// Objects and arrays inside each other, through references too.
const NESTING: usize = 32;
/// Properties of one object.
const PROPERTIES: usize = 256;
/// The greatest bound on a length.
const LENGTH: u64 = 1 << 16;

/// Keywords that narrow a value, and that these rules honour unless they stand beside a reference or alternatives.
const HONOURED: &str = "items minItems maxItems minLength maxLength pattern required additionalProperties minimum \
    maximum exclusiveMinimum exclusiveMaximum multipleOf";
/// Those that they do not honour.
const IGNORED: &str = "oneOf not if format prefixItems contains uniqueItems minProperties maxProperties \
    patternProperties propertyNames dependencies dependentRequired dependentSchemas unevaluatedItems \
    unevaluatedProperties";

pub(super) struct Arguments<'a> {
    rules: &'a mut Rules,
    tool: &'a Tool,
    /// The rule of each schema that has one, which lets a schema refer to itself.
    known: HashMap<*const Value, String>,
    depth: usize,
}

struct Property<'a> {
    key: &'a str,
    schema: &'a Value,
    required: bool,
}

impl<'a> Arguments<'a> {
    pub fn new(rules: &'a mut Rules, tool: &'a Tool) -> Self {
        Self { rules, tool, known: HashMap::new(), depth: 0 }
    }

    /// See [`Syntax::Quoted`](crate::dialect::Syntax::Quoted). `quote` is the token, as a grammar names it.
    pub fn quoted(mut self, quote: &str) -> Result<String, String> {
        let objects = self.objects()?.into_iter().map(|object| self.quoted_object(object, quote));
        either(objects.collect::<Result<_, _>>()?)
    }

    /// See [`Syntax::Tagged`](crate::dialect::Syntax::Tagged).
    pub fn tagged(mut self, tag: &Tag, gap: &str) -> Result<String, String> {
        let close = literal(&format!("{gap}{}{gap}", tag.close));
        let mut alternatives = Vec::new();
        for object in self.objects()? {
            let mut sequence = literal("");
            for Property { key, schema, required } in properties(object)? {
                if key.contains(&tag.after_name) {
                    return Err(format!("the model's calls cannot spell the key {key:?}"));
                }
                let open = literal(&format!("{}{key}{}{gap}", tag.before_name, tag.after_name));
                let value = self.bare(schema, &close).map_err(|cause| format!("`{key}`: {cause}"))?;
                sequence += &format!(" ({open} {value}){}", if required { "" } else { "?" });
            }
            alternatives.push(sequence);
        }
        either(alternatives)
    }

    /// A value and its closing tag.
    fn bare(&mut self, schema: &'a Value, close: &str) -> Result<String, String> {
        let forms = self.forms(schema)?;
        let mut alternatives = Vec::new();
        if let Some(names) = named_strings(&forms) {
            alternatives.push(self.rules.terminal(&format!("({names}) {close}"))?);
        }
        for form in forms {
            alternatives.push(match form {
                Form::Exactly(Value::String(_)) => continue,
                Form::Exactly(value) => format!("{} {close}", self.json(json!({ "const": value }))?),
                Form::Typed("string", schema) => {
                    self.honours(schema)?;
                    let name = self.rules.name();
                    let whole = self.rules.terminal(&format!("({}) {close}", string(schema)?))?;
                    // It ends at the first closing tag.
                    self.rules.define(&format!("{name}[lazy]"), &whole).map(|()| name)?
                }
                Form::Typed(name, schema) => format!("{} {close}", self.json(only(name, schema))?),
            });
        }
        either(alternatives)
    }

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
        let forms = self.forms(schema)?;
        let mut alternatives = Vec::new();
        if let Some(names) = named_strings(&forms) {
            alternatives.push(format!("{quote} {} {quote}", self.rules.terminal(&names)?));
        }
        for form in forms {
            if let Form::Typed("string" | "array" | "object", schema) = form {
                self.honours(schema)?;
            }
            alternatives.push(match form {
                Form::Exactly(Value::String(_)) => continue,
                Form::Exactly(value) => quoted_constant(value, quote),
                Form::Typed("string", schema) => format!("{quote} {} {quote}", self.rules.terminal(&string(schema)?)?),
                Form::Typed("array", schema) => self.quoted_array(schema, quote)?,
                Form::Typed("object", schema) => self.quoted_object(schema, quote)?,
                Form::Typed(name, schema) => self.rules.json(&only(name, schema), None, self.tool.strict)?,
            });
        }
        self.depth -= 1;
        self.rules.define(&name, &either(alternatives)?).map(|()| name)
    }

    fn quoted_array(&mut self, schema: &'a Value, quote: &str) -> Result<String, String> {
        let (fewest, most) = bounds(schema, "minItems", "maxItems")?;
        let items = schema.get("items").filter(|items| !items.is_array()).unwrap_or(&ANY);
        if most == Some(0) || items.as_bool() == Some(false) && fewest == 0 {
            return Ok(r#""[" "]""#.to_owned());
        }
        let item = self.quoted_value(items, quote)?;
        let more = match most.map(|most| most - 1) {
            Some(0) => String::new(),
            most => format!(r#"("," {item}){}"#, repeat(fewest.saturating_sub(1), most)),
        };
        Ok(format!(r#""[" ({item} {more}){} "]""#, if fewest == 0 { "?" } else { "" }))
    }

    fn quoted_object(&mut self, schema: &'a Value, quote: &str) -> Result<String, String> {
        let mut properties = properties(schema)?;
        properties.sort_by_key(|property| property.key.to_lowercase());
        let others = schema.get("additionalProperties").unwrap_or(&ANY);
        if properties.is_empty() && schema.get("properties").is_none() && others.as_bool() != Some(false) {
            let entry = format!("/[A-Za-z_][A-Za-z0-9_.-]*:/ {}", self.quoted_value(others, quote)?);
            return Ok(format!(r#""{{" ({entry} ("," {entry})*)? "}}""#));
        }
        let mut entries = Vec::new();
        for Property { key, schema, required } in properties {
            if key.is_empty() || key.trim() != key || key.contains(['{', '}', '[', ']', ',', ':', '"']) {
                return Err(format!("the model's calls cannot spell the key {key:?}"));
            }
            let value = self.quoted_value(schema, quote).map_err(|cause| format!("`{key}`: {cause}"))?;
            let entry = self.rules.rule(&format!("{} {value}", literal(&format!("{key}:"))))?;
            let later = self.rules.rule(&format!(r#"("," {entry}){}"#, if required { "" } else { "?" }))?;
            entries.push((entry, later, required));
        }
        // The first entry has no comma, and may be any up to the first that is required.
        let required = entries.iter().position(|entry| entry.2);
        let from = |first: usize| {
            entries[first + 1..].iter().fold(entries[first].0.clone(), |rule, next| rule + " " + &next.1)
        };
        let mut starts: Vec<String> = (0..required.map_or(entries.len(), |at| at + 1)).map(from).collect();
        starts.extend(required.is_none().then(|| literal("")));
        Ok(format!(r#""{{" ({}) "}}""#, starts.join(" | ")))
    }

    /// The schemas that the arguments as a whole may have.
    fn objects(&self) -> Result<Vec<&'a Value>, String> {
        let objects = self.forms(&self.tool.parameters)?.into_iter().filter_map(|form| match form {
            Form::Typed("object", schema) => Some(self.honours(schema).map(|()| schema)),
            _ => None,
        });
        objects.collect()
    }

    fn forms(&self, schema: &'a Value) -> Result<Vec<Form<'a>>, String> {
        let found = forms(&self.tool.parameters, schema)?;
        for schema in found.passed {
            self.refuse(schema, HONOURED)?;
            self.refuse(schema, IGNORED)?;
        }
        Ok(found.forms)
    }

    fn honours(&self, schema: &Value) -> Result<(), String> {
        self.refuse(schema, IGNORED)?;
        self.refuse(schema, "anyOf allOf")
    }

    fn refuse(&self, schema: &Value, keywords: &str) -> Result<(), String> {
        match keywords.split_whitespace().find(|keyword| self.tool.strict && schema.get(keyword).is_some()) {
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

/// Makes references lead into `$defs/whole`, and says whether there were any.
fn redirect(schema: &mut Value) -> bool {
    let mut any = false;
    if let Some(Value::String(reference)) = schema.get_mut("$ref").filter(|reference| reference.is_string()) {
        *reference = reference.replacen('#', "#/$defs/whole", 1);
        any = true;
    }
    match schema {
        Value::Array(items) => items.iter_mut().for_each(|item| any |= redirect(item)),
        Value::Object(fields) => fields.values_mut().for_each(|item| any |= redirect(item)),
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

fn either(alternatives: Vec<String>) -> Result<String, String> {
    if alternatives.is_empty() {
        Err("no value fits the schema".to_owned())
    } else {
        Ok(format!("({})", alternatives.join(" | ")))
    }
}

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
    let all =
        keys.into_iter().map(|key| Property { key, schema: property(object, key), required: required.contains(&key) });
    Ok(all.filter(|property| property.required || property.schema.as_bool() != Some(false)).collect())
}

fn bounds(schema: &Value, low: &str, high: &str) -> Result<(u64, Option<u64>), String> {
    let fewest = schema[low].as_u64().unwrap_or(0);
    let most = schema[high].as_u64();
    if fewest > most.unwrap_or(LENGTH).min(LENGTH) {
        return Err(format!("`{low}` is above `{high}`, or above {LENGTH}"));
    }
    Ok((fewest, most.map(|most| most.min(LENGTH))))
}

fn repeat(fewest: u64, most: Option<u64>) -> String {
    format!("{{{fewest},{}}}", most.map(|most| most.to_string()).unwrap_or_default())
}

/// The strings of an enumeration, as the body of one terminal. The parser could follow only so many alternatives.
fn named_strings(forms: &[Form]) -> Option<String> {
    let names = forms.iter().filter_map(|form| match form {
        Form::Exactly(Value::String(text)) => Some(literal(text)),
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
    let (before, pattern) = pattern.strip_prefix('^').map_or((TEXT, pattern), |rest| ("", rest));
    let unescaped = |rest: &&str| (rest.len() - rest.trim_end_matches('\\').len()).is_multiple_of(2);
    let (after, pattern) = pattern.strip_suffix('$').filter(unescaped).map_or((TEXT, pattern), |rest| ("", rest));
    Ok(format!("{length} & ({before} /(?:{})/ {after})", regex_to_lark(pattern, "dw")))
}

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
