//! Rewrites a chat into one that its template can write whole. What the template can write already is left as it is.

use std::collections::HashMap;

use serde_json::{Map, json};

use super::{Call, Chat, Manner, Message};
use crate::dialect::Dialect;
use crate::tojson::spaced_json;

impl Chat {
    /// Its text has been shielded, so the markers that this adds are the only ones.
    pub(crate) fn adapted(mut self, manner: &Manner, dialect: &Dialect) -> Self {
        let lacks = manner.lacks;
        if lacks.tools && !self.tools.is_empty() {
            self.describe_tools(dialect);
        }
        if manner.wants_short_ids || dialect.calls.past_id.is_some() {
            self.rename_calls(dialect.calls.past_id.as_deref());
        }
        if lacks.several_calls {
            self.pair_calls_with_results();
        }
        if lacks.calls {
            self.spell_calls(dialect);
        }
        if lacks.results {
            self.spell_results();
        }
        let ends_with_result = self.messages.last().is_some_and(|last| last.role == "tool");
        let lacks_system = lacks.system || (lacks.system_before_results && ends_with_result);
        if lacks.later_system || lacks_system {
            self.keep_one_system_message(lacks_system);
        }
        if lacks.repeated_roles {
            self.join_neighbours(|message| message.role != "tool");
        }
        self
    }

    /// Moves the tools into the system message, with how to call them.
    fn describe_tools(&mut self, dialect: &Dialect) {
        let lines = self.tools.drain(..).map(|tool| spaced_json(tool.get("function").unwrap_or(&tool)));
        let tools = Vec::from_iter(lines).join("\n");
        let arguments = Map::from_iter([("argument_name".to_owned(), json!("value"))]);
        let example = dialect.write_calls(&[&Call { name: "tool_name".to_owned(), arguments }]);
        let text = format!(
            "You can call these tools:\n{tools}\n\nTo call one, write:\n{example}\n\n\
             Its result comes in the next message. If you need no tool, just answer."
        );
        match self.messages.first_mut().filter(|first| first.role == "system") {
            Some(system) => system.append(&text, &[]),
            None => self.messages.insert(0, Message::new("system", &text)),
        }
    }

    /// Gives each call an id of the form that the template wants, and each result that of its call.
    fn rename_calls(&mut self, form: Option<&str>) {
        let mut renamed = HashMap::new();
        let mut count = 0;
        for message in &mut self.messages {
            for (id, call) in &mut message.calls {
                let new = match form {
                    Some(form) => form.replace("{id}", &count.to_string()).replace("{name}", &call.name),
                    None => format!("call{count:05}"),
                };
                count += 1;
                renamed.insert(std::mem::replace(id, new.clone()), new);
            }
            if message.role == "tool" {
                let known = renamed.get(message.call_id.as_deref().unwrap_or_default());
                message.call_id = Some(known.map_or("unknown00", String::as_str).to_owned());
            }
        }
    }

    /// Gives each call a message of its own, which its result follows.
    fn pair_calls_with_results(&mut self) {
        let mut given = std::mem::take(&mut self.messages).into_iter().peekable();
        while let Some(mut message) = given.next() {
            if message.calls.len() < 2 {
                self.messages.push(message);
                continue;
            }
            let mut results = Vec::from_iter(std::iter::from_fn(|| given.next_if(|next| next.role == "tool")));
            let mut calls = std::mem::take(&mut message.calls);
            // Images are known by their order, so results that have some stay in theirs, and the calls move.
            let keeps_order = results.iter().any(|result| !result.images.is_empty());
            if keeps_order {
                calls.sort_by_key(|(id, _)| answer_to(id, &results));
            }
            for (id, call) in calls {
                let answer = answer_to(&id, &results);
                let first = std::mem::replace(&mut message, Message::new("assistant", ""));
                self.messages.push(Message { calls: vec![(id, call)], ..first });
                if let Some(at) = answer {
                    let start = if keeps_order { 0 } else { at };
                    self.messages.extend(results.drain(start..=at));
                }
            }
            self.messages.extend(results);
        }
    }

    fn spell_calls(&mut self, dialect: &Dialect) {
        for message in self.messages.iter_mut().filter(|message| !message.calls.is_empty()) {
            let calls = Vec::from_iter(message.calls.iter().map(|(_, call)| call));
            message.append(&dialect.write_calls(&calls), &[]);
            message.calls.clear();
        }
    }

    /// Makes a user's message of each run of results.
    fn spell_results(&mut self) {
        const OPENING: &str = "<tool_response>\n";
        for message in self.messages.iter_mut().filter(|message| message.role == "tool") {
            message.content = format!("{OPENING}{}\n</tool_response>", message.content);
            message.images.iter_mut().for_each(|at| *at += OPENING.len());
        }
        self.join_neighbours(|message| message.role == "tool");
        for message in self.messages.iter_mut().filter(|message| message.role == "tool") {
            *message =
                Message { images: std::mem::take(&mut message.images), ..Message::new("user", &message.content) };
        }
    }

    /// Joins those that open the chat. A later one stays in its place as the user's, so the prompt before it is unchanged.
    fn keep_one_system_message(&mut self, keeps_none: bool) {
        self.join_neighbours(|message| message.role == "system");
        let kept = usize::from(!keeps_none);
        for message in self.messages.iter_mut().skip(kept).filter(|message| message.role == "system") {
            message.role = "user".to_owned();
        }
    }

    /// Joins each message to the one before it, if they have one role and `is_joined` says so.
    fn join_neighbours(&mut self, is_joined: impl Fn(&Message) -> bool) {
        self.messages.dedup_by(|message, before| {
            let joins = message.role == before.role && before.calls.is_empty() && is_joined(message);
            if joins {
                before.append(&message.content, &message.images);
                before.reasoning = message.reasoning.take().or(before.reasoning.take());
                before.calls.append(&mut message.calls);
            }
            joins
        });
    }
}

impl Message {
    /// Adds a paragraph, in which images stand at these offsets.
    fn append(&mut self, text: &str, images: &[usize]) {
        let adds_any = !text.is_empty() || !images.is_empty();
        if adds_any && !self.is_blank() {
            self.content.push_str("\n\n");
        }
        self.images.extend(images.iter().map(|at| self.content.len() + at));
        self.content.push_str(text);
    }
}

/// The place of the first result that may answer a call.
fn answer_to(id: &str, results: &[Message]) -> Option<usize> {
    results.iter().position(|result| result.call_id.as_ref().is_none_or(|own| own == id))
}
