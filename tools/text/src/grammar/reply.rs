//! The grammar of a whole reply: a thought, and then an answer or calls.

use serde_json::{Value, json};

use super::arguments::Arguments;
use super::lark::{Rules, TEXT};
use super::spelling::{ID, SPACE, exactly, loosely, up_to, written};
use crate::dialect::pattern::{Filling, Part, Pattern, Slot};
use crate::dialect::rows::Envelope;
use crate::dialect::{Dialect, Syntax, Thoughts};
use crate::{Answer, Expected, Tool};

/// Where JSON allows white space. Its length is bounded, or a weak model would never leave it.
const INDENT: &str = r" ?|\n[ \t]{0,40}";
/// An answer that cannot be taken for a call with no marker.
const PROSE: &str = r"/([^{\[\s](?s:.*))?/";

/// Writes the grammar of one reply.
pub(super) struct Writer<'a> {
    pub rules: Rules,
    pub dialect: &'a Dialect,
    pub expected: &'a Expected,
}

/// The rules for a reply's calls.
struct CallRules {
    /// Marked text that every section opens with.
    opening: String,
    /// What follows that, to the end of the section.
    rest: String,
}

impl<'a> Writer<'a> {
    /// `left_open` says what the prompt has done with the thought.
    pub fn source(mut self, left_open: Option<bool>) -> Result<String, String> {
        let thought = self.thought(left_open)?;
        let answer = self.answer()?;
        self.rules.define("start", &format!("{thought} ({answer})"))?;
        Ok(self.rules.into_source())
    }

    fn thoughts(&self) -> Option<&'a Thoughts> {
        self.expected.thoughts_of(self.dialect)
    }

    fn spelled(&self, pattern: &Pattern) -> String {
        exactly(&written(pattern, Filling::default()), &self.dialect.marks)
    }

    /// The rest of a thought that the prompt left open, nothing if the prompt closed one, and otherwise an optional thought.
    fn thought(&mut self, left_open: Option<bool>) -> Result<String, String> {
        let (Some(thoughts), None | Some(true)) = (self.thoughts(), left_open) else { return Ok(String::new()) };
        let breaks = if matches!(self.expected.answer, Answer::Text) { "" } else { r"/\n{1,3}/?" };
        let text = up_to(&mut self.rules, TEXT, &written(&thoughts.close, Filling::default()), &self.dialect.marks)?;
        let open = self.spelled(&thoughts.open);
        Ok(match (self.dialect.turn().map(|turn| self.spelled(turn)), left_open) {
            (None, Some(_)) => format!("{text} {breaks}"),
            (None, None) => format!(r#""\n"? ({open} {text} {breaks})?"#),
            (Some(turn), Some(_)) => format!("{text} {turn}"),
            // Some prompts leave even the opening of the first message to the model.
            (Some(turn), None) => format!("({turn})? ({open} {text} {turn})?"),
        })
    }

    fn answer(&mut self) -> Result<String, String> {
        let calls = if self.expected.tools.is_empty() { None } else { Some(self.calls()?) };
        let content = match (&self.expected.answer, &calls) {
            (Answer::Text, Some(calls)) if calls.opening.is_empty() => PROSE.to_owned(),
            (Answer::Text, _) => TEXT.to_owned(),
            (Answer::Json { schema, strict }, _) => self.rules.json(schema, Some(INDENT), *strict)?,
            (Answer::Absent, Some(calls)) => return self.sections(calls),
            (Answer::Absent, None) => return Err("a call is required, and there is no tool to call".to_owned()),
        };
        let answer = self.framed(&content);
        Ok(match calls {
            Some(calls) => format!("{answer} | {}", self.sections(&calls)?),
            None => answer,
        })
    }

    /// An answer, between the markers that the dialect has for one.
    fn framed(&self, content: &str) -> String {
        let Some(thoughts) = self.thoughts() else { return content.to_owned() };
        let open = thoughts.answer_opens.first().map(|open| self.spelled(open)).unwrap_or_default();
        // With a turn, the frame is what tells an answer from a call. Otherwise the prompt may have written it already.
        let open = if open.is_empty() || self.dialect.turn().is_some() { open } else { format!("({open})?") };
        format!("{open} {content}{}", self.answer_closes())
    }

    fn answer_closes(&self) -> String {
        let closes = self.thoughts().map_or(&[][..], |thoughts| &thoughts.answer_closes);
        closes.iter().map(|close| format!(" ({})?", self.spelled(close))).collect()
    }

    /// A framed answer that may come before calls. Where only calls are wanted, it is empty.
    fn preamble(&self) -> Option<String> {
        let thoughts = self.thoughts().filter(|thoughts| !thoughts.answer_opens.is_empty())?;
        let opens = Vec::from_iter(thoughts.answer_opens.iter().map(|open| self.spelled(open))).join(" | ");
        let text = if matches!(self.expected.answer, Answer::Text) { TEXT } else { "" };
        // A frame that is plain text would be taken for more of the answer.
        let close = thoughts.answer_closes.first().unwrap_or(&thoughts.close);
        close
            .has_mark()
            .then(|| format!("(({opens}) {text} {} {})?", self.spelled(close), self.spelled(&thoughts.turn)))
    }

    /// A reply's sections of calls, with what may stand around them.
    fn sections(&mut self, CallRules { opening, rest }: &CallRules) -> Result<String, String> {
        let Dialect { calls, marks, .. } = self.dialect;
        let preamble = self.preamble();
        let next = if self.expected.one_call { None } else { calls.next.as_ref() };
        if matches!(self.expected.answer, Answer::Text) && !opening.is_empty() && preamble.is_none() {
            // Prose may mention a marker that is plain text, so there the white space after it counts too.
            let marker = if calls.opens[0].has_mark() { opening.trim_end() } else { opening };
            let section = format!("{} {SPACE} {rest}", up_to(&mut self.rules, TEXT, marker, marks)?);
            return Ok(if next.is_some() { format!("({section})+ {TEXT}") } else { format!("{section} {SPACE}") });
        }
        let section = format!("{} {rest}", loosely(opening, marks));
        let later = next
            .map(|next| format!("({SPACE} {} {section})*", loosely(written(next, Filling::default()).trim(), marks)));
        Ok(format!(
            "{} {section} {} {SPACE}{}",
            preamble.unwrap_or_default(),
            later.unwrap_or_default(),
            self.answer_closes()
        ))
    }

    fn calls(&mut self) -> Result<CallRules, String> {
        let Dialect { calls, marks, .. } = self.dialect;
        // An opening that names the function has a part that all calls share, and a part of each one's own.
        let name_at = calls.opens[0].0.iter().position(|&part| part == Part::Slot(Slot::Name));
        let (shared, own) = calls.opens[0].0.split_at(name_at.unwrap_or(calls.opens[0].0.len()));
        let own = Pattern(own.to_vec());

        let mut bodies = Vec::new();
        for tool in &self.expected.tools {
            bodies.push(self.call(tool, &own).map_err(|cause| format!("tool `{}`: {cause}", tool.name))?);
        }
        let call = self.rules.rule(&bodies.join(" | "))?;
        let mut body = call.clone();
        if let Some(between) = &calls.between
            && !self.expected.one_call
        {
            body += &format!(" ({} {SPACE} {call})*", exactly(written(between, Filling::default()).trim(), marks));
        }
        if let Syntax::Envelope(Envelope { listed: true, .. }) = calls.syntax {
            body = format!(r#""[" {SPACE} {body} {SPACE} "]""#);
        }
        let rest =
            self.rules.rule(&format!("{body} {}", loosely(&written(&calls.close, Filling::default()), marks)))?;
        Ok(CallRules { opening: written(&Pattern(shared.to_vec()), Filling::default()), rest })
    }

    /// One call to `tool`, with what comes `before` its head.
    fn call(&mut self, tool: &Tool, before: &Pattern) -> Result<String, String> {
        let Dialect { calls, marks, .. } = self.dialect;
        let filling = Filling { name: &tool.name, ..Filling::default() };
        let head =
            written(before, filling) + &calls.heads.first().map(|head| written(head, filling)).unwrap_or_default();
        let arguments = match &calls.syntax {
            Syntax::Json => self.object(tool)?,
            Syntax::Envelope(envelope) => {
                let members = loosely(&envelope.opening(&tool.name, ID).replacen('{', "{ ", 1), marks);
                // Some formats number a call after its arguments.
                let id = loosely(&format!(r#", "id": "{ID}""#), marks);
                let id = if envelope.listed && envelope.id.is_none() { format!("({id})?") } else { String::new() };
                format!(r#"{members} {} {id} {SPACE} "}}""#, self.object(tool)?)
            }
            Syntax::Quoted { quote } => {
                let quote = self.spelled(quote);
                Arguments::new(&mut self.rules, tool).quoted(&quote)?
            }
            Syntax::Python => Arguments::new(&mut self.rules, tool).python()?,
            Syntax::Tagged(tags) => Arguments::new(&mut self.rules, tool).tagged(tags, marks)?,
        };
        Ok(format!("{} {arguments} {}", loosely(&head, marks), loosely(&written(&calls.tail, filling), marks)))
    }

    fn object(&mut self, tool: &Tool) -> Result<String, String> {
        let mut schema = tool.parameters.clone();
        if let Some(keywords) = schema.as_object_mut() {
            keywords.insert("type".to_owned(), json!("object"));
            // A model that was not trained on tools tends to copy their schemas into its arguments.
            if !self.dialect.is_native && names_all_its_keys(&tool.parameters) {
                keywords.entry("additionalProperties").or_insert(json!(false));
            }
        }
        self.rules.json(&schema, Some(INDENT), tool.strict)
    }
}

/// Whether an object's schema lists its keys in `properties`, and has no keyword that could ask for another.
fn names_all_its_keys(schema: &Value) -> bool {
    let may_add_keys = ["$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"];
    let Some(named) = schema["properties"].as_object().filter(|named| !named.is_empty()) else { return false };
    let mut required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    required.all(|key| named.contains_key(key)) && may_add_keys.iter().all(|keyword| schema.get(keyword).is_none())
}
