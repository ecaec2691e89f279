//! The grammar of a whole reply: a thought, and then an answer or calls.

use serde_json::json;

use super::arguments::Arguments;
use super::lark::{Rules, TEXT};
use super::spelling::{any_id, sequence, up_to, written};
use crate::dialect::pattern::{Filling, Pattern};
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
    /// What follows that, to the end of the last section.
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
        self.dialect.thoughts.as_ref().filter(|_| self.expected.thoughts)
    }

    fn spelled(&self, pattern: &Pattern) -> String {
        sequence(&written(pattern, Filling::default()), &self.dialect.marks)
    }

    /// The rest of a thought that the prompt left open, nothing if the prompt closed one, and otherwise an optional thought.
    fn thought(&mut self, left_open: Option<bool>) -> Result<String, String> {
        let Some(thoughts) = self.thoughts().filter(|_| left_open != Some(false)) else { return Ok(String::new()) };
        let breaks = if matches!(self.expected.answer, Answer::Text) { "" } else { r"/\n{1,2}/?" };
        let text = up_to(&mut self.rules, TEXT, &written(&thoughts.close, Filling::default()), &self.dialect.marks)?;
        let Some(turn) = self.dialect.turn().map(|turn| self.spelled(turn)) else {
            let rest = format!("{text} {breaks}");
            return Ok(if left_open.is_some() { rest } else { format!("({} {rest})?", self.spelled(&thoughts.open)) });
        };
        // Some prompts leave even the opening of the first message to the model.
        let whole = format!("({turn})? ({} {text} {turn})?", self.spelled(&thoughts.open));
        Ok(if left_open.is_some() { format!("{text} {turn}") } else { whole })
    }

    fn answer(&mut self) -> Result<String, String> {
        let calls = if self.expected.tools.is_empty() { None } else { Some(self.calls()?) };
        let mut choices = Vec::new();
        if let Some(CallRules { opening, rest }) = &calls {
            // Prose may come before a marker, where it needs no message of its own.
            let has_frame = self.thoughts().is_some_and(|thoughts| !thoughts.answer_opens.is_empty());
            let opening = if matches!(self.expected.answer, Answer::Text) && !opening.is_empty() && !has_frame {
                let marker = opening.trim_end();
                let space = sequence(&opening[marker.len()..], &self.dialect.marks);
                format!("{} {space}", up_to(&mut self.rules, TEXT, marker, &self.dialect.marks)?)
            } else {
                sequence(opening, &self.dialect.marks)
            };
            choices.push(format!("{opening} {rest}"));
        }
        let content = match &self.expected.answer {
            Answer::Text if calls.as_ref().is_some_and(|calls| calls.opening.is_empty()) => PROSE.to_owned(),
            Answer::Text => TEXT.to_owned(),
            Answer::Json { schema, strict } => self.rules.json(schema, Some(INDENT), *strict)?,
            Answer::Absent if calls.is_some() => return Ok(choices.remove(0)),
            Answer::Absent => return Err("a call is required, and there is no tool to call".to_owned()),
        };
        choices.push(self.framed(&content));
        Ok(choices.join(" | "))
    }

    /// An answer, between the markers that the dialect has for one.
    fn framed(&self, content: &str) -> String {
        let Some(thoughts) = self.thoughts() else { return content.to_owned() };
        let open = thoughts.answer_opens.first().map(|open| self.spelled(open)).unwrap_or_default();
        let closes = thoughts.answer_closes.iter().map(|close| format!(" ({})?", self.spelled(close)));
        // With a turn, the frame is what tells an answer from a call. Otherwise the prompt may have written it already.
        let open = if open.is_empty() || self.dialect.turn().is_some() { open } else { format!("({open})?") };
        format!("{open} {content}{}", String::from_iter(closes))
    }

    fn calls(&mut self) -> Result<CallRules, String> {
        let Dialect { calls, marks, .. } = self.dialect;
        // An opening that names the function has a part that all calls share, and a part of each one's own.
        let open = written(&calls.opens[0], Filling { name: "\u{1}", ..Filling::default() });
        let (opening, own) = open.split_once('\u{1}').map_or((open.as_str(), None), |(all, own)| (all, Some(own)));

        let mut bodies = Vec::new();
        for tool in &self.expected.tools {
            let named = own.map(|own| format!("{}{own}", tool.name)).unwrap_or_default();
            bodies.push(self.call(tool, &named).map_err(|cause| format!("tool `{}`: {cause}", tool.name))?);
        }
        let call = self.rules.rule(&bodies.join(" | "))?;
        let mut body = call.clone();
        if let Some(between) = calls.between.as_ref().filter(|_| !self.expected.one_call) {
            body += &format!(" ({} {call})*", self.spelled(between));
        }
        if let Syntax::Envelope(Envelope { listed: true, .. }) = calls.syntax {
            body = format!(r#""[" {body} "]""#);
        }
        let mut rest = self.rules.rule(&format!("{body} {}", self.spelled(&calls.close)))?;
        if let Some(next) = calls.next.as_ref().filter(|_| !self.expected.one_call) {
            let again = written(next, Filling::default()) + opening;
            rest = format!("{rest} ({} {rest})*", sequence(&again, marks));
        }
        Ok(CallRules { opening: opening.to_owned(), rest })
    }

    /// One call to `tool`. `before` is marked text that comes before its head.
    fn call(&mut self, tool: &Tool, before: &str) -> Result<String, String> {
        let Dialect { calls, marks, .. } = self.dialect;
        let filling = Filling { name: &tool.name, ..Filling::default() };
        let mut head = before.to_owned() + &calls.heads.first().map(|head| written(head, filling)).unwrap_or_default();
        let mut tail = written(&calls.tail, filling);
        let arguments = match &calls.syntax {
            Syntax::Json => self.object(tool)?,
            Syntax::Envelope(envelope) => {
                head += &envelope.opening(&tool.name, any_id());
                tail.insert(0, '}');
                self.object(tool)?
            }
            Syntax::Quoted { quote } => {
                let quote = self.spelled(quote);
                Arguments::new(&mut self.rules, tool).quoted(&quote)?
            }
            Syntax::Python => Arguments::new(&mut self.rules, tool).python()?,
            Syntax::Tagged(tags) => Arguments::new(&mut self.rules, tool).tagged(tags, marks)?,
        };
        Ok(format!("{} {arguments} {}", sequence(&head, marks), sequence(&tail, marks)))
    }

    fn object(&mut self, tool: &Tool) -> Result<String, String> {
        let mut schema = tool.parameters.clone();
        if let Some(keywords) = schema.as_object_mut() {
            keywords.insert("type".to_owned(), json!("object"));
        }
        self.rules.json(&schema, Some(" "), tool.strict)
    }
}
