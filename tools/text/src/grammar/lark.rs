//! Writes the grammar of a whole reply, in llguidance's dialect of Lark.

use serde_json::{Value, json};

use super::arguments::Arguments;
use crate::dialect::{Calls, Dialect, Syntax, Thoughts};
use crate::{Answer, Expected, Prompt, Tool};

/// Bytes of generated grammar.
const LARGEST: usize = 1 << 20;

/// Any text with no marker.
pub(super) const TEXT: &str = "/(?s:.*)/";

/// Where JSON allows white space. Its length is bounded, or a weak model would never leave it.
const INDENT: &str = r" ?|\n[ \t]{0,40}";

/// The rules of a grammar.
#[derive(Default)]
pub(super) struct Rules {
    source: String,
    /// How many names have been given out.
    names: usize,
}

impl Rules {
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

/// The source of the grammar for a reply to `prompt`.
pub(super) fn reply(dialect: Dialect, prompt: &Prompt, expected: &Expected) -> Result<String, String> {
    let mut rules = Rules::default();
    let calls = match dialect.calls {
        Some(markers) => Some(calls(&mut rules, markers, expected)?),
        None => None,
    };
    let answer = match (&expected.answer, calls) {
        (Answer::Text, None) => TEXT.to_owned(),
        (Answer::Text, Some(calls)) => format!("{TEXT} {calls}?"),
        (Answer::Json(schema), None) => rules.json(schema, Some(INDENT), true)?,
        (Answer::Json(schema), Some(calls)) => format!("{} | {calls}", rules.json(schema, Some(INDENT), true)?),
        (Answer::Absent, Some(calls)) => calls,
        (Answer::Absent, None) => return Err("a call is required, and there is no tool to call".to_owned()),
    };
    let thought = match dialect.thoughts {
        Some(markers) => thought(markers, prompt, &expected.answer),
        None => String::new(),
    };
    rules.define("start", &format!("{thought} ({answer})"))?;
    Ok(rules.source)
}

/// What may come before the answer: the rest of a thought that the prompt left open, nothing if the prompt closed one,
/// and otherwise an optional thought.
fn thought(thoughts: Thoughts, prompt: &Prompt, answer: &Answer) -> String {
    let breaks = if matches!(answer, Answer::Text) { "" } else { r"/\n{1,2}/?" };
    let rest = format!("{TEXT} {} {breaks}", token(thoughts.close));
    match thoughts.left_open(prompt.generation_prompt()) {
        Some(true) => rest,
        Some(false) => String::new(),
        None => format!("({} {rest})?", token(thoughts.open)),
    }
}

/// The rule for one call, or for a run of them if the reply may have several.
fn calls(rules: &mut Rules, calls: Calls, expected: &Expected) -> Result<String, String> {
    let mut bodies = Vec::new();
    for tool in &expected.tools {
        bodies.push(body(rules, calls, tool).map_err(|cause| format!("tool `{}`: {cause}", tool.name))?);
    }
    let call = rules.rule(&format!("{} ({}) {}", token(calls.open), bodies.join(" | "), token(calls.close)))?;
    if expected.one_call { Ok(call) } else { rules.rule(&format!("{call} ({} {call})*", literal(calls.gap))) }
}

/// What stands between the markers of a call to `tool`.
fn body(rules: &mut Rules, calls: Calls, tool: &Tool) -> Result<String, String> {
    let name = &tool.name;
    let gap = calls.gap;
    let between =
        |before: &str, arguments: &str, after: &str| format!("{} {arguments} {}", literal(before), literal(after));
    match calls.syntax {
        Syntax::Json { name: name_key, arguments: arguments_key } => {
            let mut schema = tool.parameters.clone();
            if let Some(keywords) = schema.as_object_mut() {
                keywords.insert("type".to_owned(), json!("object"));
            }
            let before = format!("{gap}{{{}: {}, {}: ", json!(name_key), json!(name), json!(arguments_key));
            let arguments = rules.json(&schema, Some(" "), tool.strict)?;
            let after = format!("}}{gap}");
            Ok(between(&before, &arguments, &after))
        }
        Syntax::Quoted { before_name, .. } => {
            let quote = calls.quote.map(token).unwrap_or_default();
            let before = format!("{gap}{before_name}{name}");
            let arguments = Arguments::new(rules, tool).quoted(&quote)?;
            Ok(between(&before, &arguments, gap))
        }
        Syntax::Tagged { function, parameter } => {
            let before = format!("{gap}{}{name}{}{gap}", function.before_name, function.after_name);
            let arguments = Arguments::new(rules, tool).tagged(parameter, gap)?;
            let after = format!("{}{gap}", function.close);
            Ok(between(&before, &arguments, &after))
        }
    }
}
