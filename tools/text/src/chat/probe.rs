//! Learns a template's habits by giving it small chats, and looking at what it writes. Many templates build their markers
//! from parts, so their source does not tell.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::manner::Lacks;
use super::{Call, Chat, Manner, Message};
use crate::Tool;
use crate::call::{Reader, Start};
use crate::dialect::cursor::Cursor;
use crate::dialect::rows::ROWS;
use crate::dialect::{Choice, Dialect};
use crate::template::ChatTemplate;

// Words that no template has, by which each part of a chat is found again.
const QUESTION: &str = "Quokka";
const OTHER: &str = "Numbat";
const THOUGHT: &str = "Bilby";
const RESULT: &str = "Dunnart";
const TOOL: &str = "bettong";
/// Characters between a call's last value and its end.
const LONGEST_ENDING: usize = 100;
/// An id that the strictest template takes.
const SHORT_ID: &str = "a1b2c3d4e";
/// The efforts that are taken to mean something to a template which accepts any.
const USUAL_EFFORTS: [&str; 3] = ["low", "medium", "high"];

/// All that has been learned of a checkpoint's templates.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Findings {
    pub choice: Choice,
    pub plain: Manner,
    pub with_tools: Manner,
}

/// One template that is being tried.
struct Probe<'a> {
    template: &'a ChatTemplate,
    tokenizer: &'a tokenizers::Tokenizer,
    manner: Manner,
}

/// `with_tools` serves chats that have tools, and may be `plain` itself. The work is of unknown cost.
pub(crate) fn study(plain: &ChatTemplate, with_tools: &ChatTemplate, tokenizer: &tokenizers::Tokenizer) -> Findings {
    let mut probe = Probe::new(with_tools, tokenizer);
    let all_rows = Vec::from_iter(0..ROWS.calls.len());
    let calls = probe.find_written_calls(&all_rows).or_else(|| probe.find_signs());
    let choice = Choice { thoughts: probe.find_thoughts(), calls };
    let manner = |template| Probe::new(template, tokenizer).into_manner(choice);
    let plain_manner = manner(plain);
    let tools_manner = if std::ptr::eq(plain, with_tools) { plain_manner.clone() } else { manner(with_tools) };
    Findings { choice, plain: plain_manner, with_tools: tools_manner }
}

fn call(value: &str) -> Call {
    Call { name: TOOL.to_owned(), arguments: Map::from_iter([("place".to_owned(), json!(value))]) }
}

fn parameters() -> Value {
    json!({ "type": "object", "properties": { "place": { "type": "string", "description": "Where" } }, "required": [] })
}

fn asking() -> Chat {
    let function = json!({ "name": TOOL, "description": "Looks", "parameters": parameters() });
    Chat { tools: vec![json!({ "type": "function", "function": function })], ..talk(&[("user", QUESTION)]) }
}

fn talk(turns: &[(&str, &str)]) -> Chat {
    Vec::from_iter(turns.iter().map(|(role, content)| Message::new(role, content))).into()
}

/// A chat whose second message makes a call for each id and value, and whose later ones answer them.
fn calling(calls: &[(&str, &str)]) -> Chat {
    let mut chat = asking();
    let made = calls.iter().map(|(id, value)| ((*id).to_owned(), call(value))).collect();
    chat.messages.push(Message { calls: made, ..Message::new("assistant", "") });
    for (id, _) in calls {
        chat.messages.push(Message { call_id: Some((*id).to_owned()), ..Message::new("tool", RESULT) });
    }
    chat
}

impl<'a> Probe<'a> {
    /// It has learned the form of content, which every other trial depends on.
    fn new(template: &'a ChatTemplate, tokenizer: &'a tokenizers::Tokenizer) -> Self {
        let mut probe = Self { template, tokenizer, manner: Manner::default() };
        probe.try_parts();
        probe
    }

    /// Finds which roles need a string, and whether a user's message needs a list of parts.
    fn try_parts(&mut self) {
        let samples = [
            ("system", talk(&[("system", RESULT), ("user", QUESTION)])),
            ("assistant", talk(&[("user", QUESTION), ("assistant", RESULT), ("user", QUESTION)])),
            ("tool", calling(&[(SHORT_ID, OTHER)])),
        ];
        let roles = Vec::from_iter(samples.iter().map(|&(role, _)| role));
        let question = talk(&[("user", RESULT)]);
        self.manner.wants_parts = !self.writes(&question, false, &[]) && self.writes(&question, true, &[]);
        let wants_parts = self.manner.wants_parts;
        let needs_string = |(role, chat): &&(&str, Chat)| {
            let others = Vec::from_iter(roles.iter().copied().filter(|other| other != role));
            self.writes(chat, wants_parts, &roles) && !self.writes(chat, true, &others)
        };
        let found = samples.iter().filter(needs_string).map(|&(role, _)| role.to_owned()).collect();
        self.manner.roles_without_parts = found;
    }

    /// Whether [`RESULT`] is written as text, and not as an item of a printed list, with content in this form.
    fn writes(&self, chat: &Chat, wants_parts: bool, roles_without_parts: &[&str]) -> bool {
        let roles_without_parts = roles_without_parts.iter().map(|&role| role.to_owned()).collect();
        let manner = Manner { wants_parts, roles_without_parts, ..self.manner.clone() };
        let text = self.template.render_once(&manner.variables(chat), true).unwrap_or_default();
        let Some((before, _)) = text.split_once(RESULT) else { return false };
        let is_quoted = before.ends_with(['"', '\'']);
        let follows_key = before.trim_end_matches(['"', '\'', '\\', ':', ' ']).ends_with("text");
        !(wants_parts && is_quoted && follows_key)
    }

    fn render(&self, chat: &Chat) -> Option<String> {
        self.template.render_once(&self.manner.variables(chat), true).ok()
    }

    /// Whether the chat is written with all of these words, in this order.
    fn shows(&self, chat: &Chat, words: &[&str]) -> bool {
        let Some(text) = self.render(chat) else { return false };
        words.iter().try_fold(text.as_str(), |rest, word| Some(rest.split_once(word)?.1)).is_some()
    }

    fn dialect(&self, row: usize) -> Dialect {
        Dialect::new(Choice { thoughts: None, calls: Some(row) }, self.tokenizer)
    }

    /// The one of these rows that reads a past call as the template writes it. The manner is left as that needs.
    fn find_written_calls(&mut self, rows: &[usize]) -> Option<usize> {
        let dialects = Vec::from_iter(rows.iter().map(|&row| (row, self.dialect(row))));
        let has_reply = talk(&[("user", QUESTION), ("assistant", OTHER), ("user", QUESTION)]);
        self.manner.wants_thoughts = self.render(&has_reply).is_none();
        let own_ids = dialects.iter().filter_map(|(_, dialect)| dialect.calls.past_id.as_ref());
        let mut ids = vec![SHORT_ID.to_owned()];
        ids.extend(own_ids.map(|form| form.replace("{name}", TOOL).replace("{id}", "0")));
        for id in &ids {
            for (as_text, null_content) in [(false, false), (false, true), (true, false), (true, true)] {
                self.manner.wants_arguments_as_text = as_text;
                self.manner.wants_null_content = null_content;
                let Some(text) = self.render(&calling(&[(id, OTHER)])) else { continue };
                let Some((_, reply)) = text.rsplit_once(QUESTION) else { continue };
                let scored = dialects.iter().filter_map(|(row, dialect)| Some((likeness(dialect, reply)?, *row)));
                // Of equals, the last is the greatest, so this takes the first.
                if let Some((_, row)) = scored.rev().max_by_key(|&(likeness, _)| likeness) {
                    return Some(row);
                }
            }
        }
        self.manner.wants_arguments_as_text = false;
        self.manner.wants_null_content = false;
        None
    }

    /// The row whose signs the template's source has. It must spell the opening marker too, unless that is a token.
    fn find_signs(&self) -> Option<usize> {
        let source = self.template.source();
        (0..ROWS.calls.len()).find(|&at| {
            let row = &ROWS.calls[at];
            let has_signs = !row.signs.is_empty() && row.signs.iter().all(|sign| source.contains(sign));
            has_signs && (source.contains(row.opens[0].trim()) || self.dialect(at).calls.opens[0].has_mark())
        })
    }

    /// The first row whose markers the template spells, in its source or in a past reply.
    fn find_thoughts(&self) -> Option<usize> {
        let mut chat = talk(&[("user", QUESTION), ("assistant", OTHER)]);
        chat.messages[1].reasoning = Some(THOUGHT.to_owned());
        let evidence = self.render(&chat).unwrap_or_default() + self.template.source();
        let spells = |marker: &String| evidence.contains(&marker.replace("{any}", ""));
        ROWS.thoughts.iter().position(|row| {
            if !row.signs.is_empty() {
                return row.signs.iter().all(spells);
            }
            // Some only cut old thoughts off, at their close.
            let has_open = spells(&row.open) || self.tokenizer.token_to_id(&row.open).is_some();
            has_open && [&row.turn, &row.close].into_iter().chain(row.answer_opens.first()).all(spells)
        })
    }

    fn into_manner(mut self, choice: Choice) -> Manner {
        let is_taught = choice.calls.is_none();
        self.manner.lacks = Lacks { tools: is_taught, calls: is_taught, results: is_taught, ..Lacks::default() };
        // Such a template needs variables of its own, and otherwise gives its own error when it is used.
        if self.render(&talk(&[("user", QUESTION)])).is_none() && self.render(&asking()).is_none() {
            return self.manner;
        }
        self.try_calls(choice);
        // A tool's result may show only now that its call has the right form.
        self.try_parts();
        self.try_roles();
        self.try_thinking();
        self.manner
    }

    /// A chat with tools if the template needs some.
    fn talk(&self, turns: &[(&str, &str)]) -> Chat {
        let needs_tools = self.render(&talk(&[("user", QUESTION)])).is_none();
        Chat { tools: if needs_tools { asking().tools } else { Vec::new() }, ..talk(turns) }
    }

    fn try_roles(&mut self) {
        let has_whole = |turns: &[(&str, &str)]| {
            let text = self.render(&self.talk(turns)).unwrap_or_default();
            turns.iter().all(|(_, content)| text.contains(content))
        };
        let later = [("system", THOUGHT), ("system", RESULT), ("user", QUESTION), ("system", OTHER)];
        let system = !has_whole(&[("system", OTHER), ("user", QUESTION)]);
        let later_system = !has_whole(&later);
        let repeated_roles = !has_whole(&[("user", OTHER), ("user", QUESTION)]);
        self.manner.lacks = Lacks { system, later_system, repeated_roles, ..self.manner.lacks };
    }

    fn try_calls(&mut self, choice: Choice) {
        let writes_calls = self.find_written_calls(choice.calls.as_slice()).is_some();
        let one_call = calling(&[(SHORT_ID, OTHER)]);
        let two_calls = calling(&[(SHORT_ID, OTHER), ("b1b2c3d4e", THOUGHT)]);
        let bare_tool = Chat { tools: vec![json!({ "type": "function", "function": { "name": TOOL } })], ..asking() };
        let mut bare_parameter = asking();
        bare_parameter.tools[0]["function"]["parameters"]["properties"]["place"] = json!({ "type": "string" });
        let is_native = choice.calls.is_some();

        self.manner.lacks.calls = !writes_calls;
        self.manner.lacks.tools = !is_native || !self.shows(&asking(), &[TOOL]);
        self.manner.lacks.results = !is_native || !self.shows(&one_call, &[RESULT]);
        self.manner.lacks.several_calls = writes_calls && !self.shows(&two_calls, &[OTHER, THOUGHT]);
        self.manner.wants_short_ids = writes_calls && self.render(&calling(&[("a_longer_call_id", OTHER)])).is_none();
        self.manner.wants_whole_tools = self.render(&bare_tool).is_none() || self.render(&bare_parameter).is_none();

        let mut instructed = one_call.clone();
        instructed.messages.insert(0, Message::new("system", THOUGHT));
        self.manner.lacks.system_before_results = self.render(&instructed).is_some_and(|text| !text.contains(THOUGHT));
    }

    fn try_thinking(&mut self) {
        let mut thinking = calling(&[(SHORT_ID, OTHER)]);
        thinking.messages[1].reasoning = Some(THOUGHT.to_owned());
        let key = ROWS.reasoning_keys.iter().find(|&key| {
            self.manner.reasoning_key = Some(key.clone());
            self.shows(&thinking, &[THOUGHT])
        });
        self.manner.reasoning_key = key.cloned();
        thinking.messages[1].content = QUESTION.to_owned();
        self.manner.lacks.thought_beside_content = key.is_some() && self.render(&thinking).is_none();

        let plain = self.talk(&[("user", QUESTION)]);
        let with = |name: &str, value: &Value| {
            self.render(&Chat { variables: Map::from_iter([(name.to_owned(), value.clone())]), ..plain.clone() })
        };
        let source = self.template.source();
        let switches = (0..ROWS.switches.len()).filter(|&at| {
            let switch = &ROWS.switches[at];
            let both = || with(&switch.variable, &switch.on).zip(with(&switch.variable, &switch.off));
            source.contains(&switch.variable) && both().is_some_and(|(on, off)| on != off)
        });
        let variable = ROWS.effort_variables.iter().find(|&variable| source.contains(variable));
        let name = variable.map_or("", String::as_str);
        let takes_any = with(name, &json!(OTHER)).is_some();
        let efforts = (0..ROWS.efforts.len()).filter(|&at| {
            let effort = ROWS.efforts[at].as_str();
            let is_quoted = source.contains(&format!("'{effort}'")) || source.contains(&format!("\"{effort}\""));
            let is_meant = !takes_any || is_quoted || USUAL_EFFORTS.contains(&effort);
            variable.is_some() && is_meant && with(name, &json!(effort)).is_some()
        });
        (self.manner.switches, self.manner.efforts) = (switches.collect(), efforts.collect());
        self.manner.effort_variable = variable.cloned();
    }
}

/// If the dialect reads the probe's call in `reply`, for how many bytes the text is exactly what it would write itself.
fn likeness(dialect: &Dialect, reply: &str) -> Option<usize> {
    let own = dialect.marks.mark(&dialect.write_calls(&[&call(OTHER)]));
    let marked = dialect.marks.mark(reply);
    let mut best = None;
    for (at, _) in marked[..marked.find(OTHER)?].char_indices() {
        let rest = &marked[at..];
        // A call with no marker would be found inside those of other formats, so it must be exact.
        let is_bare = dialect.calls.opens[0].is_blank();
        let is_the_call = if is_bare { rest.starts_with(&own) } else { starts_with_the_call(dialect, rest) };
        if is_the_call {
            best = best.max(Some(rest.bytes().zip(own.bytes()).take_while(|(theirs, ours)| theirs == ours).count()));
        }
    }
    best
}

/// What follows the call is another turn's, so the reply may end anywhere after the call's value.
fn starts_with_the_call(dialect: &Dialect, marked: &str) -> bool {
    if Cursor::whole(marked).sees(&dialect.calls.opens) != Ok(true) {
        return false;
    }
    let tools = [Tool { name: TOOL.to_owned(), parameters: parameters(), strict: false }];
    let reader = Reader { dialect, tools: &tools, is_enforced: false };
    let wanted = Value::from(call(OTHER).arguments).to_string();
    let value = marked.find(OTHER).unwrap_or_default();
    let ends = marked.char_indices().map(|(at, _)| at).filter(|&at| at > value).take(LONGEST_ENDING);
    ends.chain([marked.len()]).any(|end| {
        let attempt = reader.read(Cursor::whole(&marked[..end]), Start::Section);
        attempt.outcome.is_ok() && attempt.name == TOOL && attempt.arguments == wanted
    })
}
