//! Writes a reply of `/v1/responses`.

use hipc_dispatch::Finish;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Model;
use crate::api::blocks::{Block, Blocks, Change, Kind, Step};
use crate::api::{Choice, Frame, Pieces, Writer, now, unique};
use crate::worker::{Event, Usage};

/// The one argument of the function that stands for a custom tool.
pub const CUSTOM_KEY: &str = "input";

/// What the writer needs to know of the request.
#[derive(Clone, Serialize, Deserialize)]
pub struct Form {
    /// The fields that a response repeats.
    pub repeated: Value,
    pub callees: Vec<Callee>,
}

/// A tool, as the client knows it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Callee {
    /// As the model knows it.
    pub full_name: String,
    pub name: String,
    pub namespace: Option<String>,
    /// Whether it takes free text.
    pub is_custom: bool,
}

/// Writes one response.
pub struct Responses {
    form: Form,
    id: String,
    model: String,
    created: u64,
    blocks: Blocks,
    /// Events so far.
    sequence: usize,
}

impl Responses {
    pub fn new(model: &Model, form: Form) -> Self {
        Self {
            form,
            id: unique("resp_"),
            model: model.id.clone(),
            created: now(),
            blocks: Blocks::default(),
            sequence: 0,
        }
    }

    fn status(&self) -> &'static str {
        match self.blocks.finish {
            None => "in_progress",
            Some(Finish::Stop) => "completed",
            Some(Finish::Length) => "incomplete",
        }
    }

    fn response(&self, usage: Option<Usage>) -> Value {
        let usage = usage.map(|Usage { prompt, cached, completion, reasoning }| {
            json!({
                "input_tokens": prompt,
                "input_tokens_details": { "cached_tokens": cached, "cache_write_tokens": 0 },
                "output_tokens": completion,
                "output_tokens_details": { "reasoning_tokens": reasoning },
                "total_tokens": prompt + completion,
            })
        });
        let response = json!({
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": self.status(),
            "error": null,
            "incomplete_details": (self.blocks.finish == Some(Finish::Length)).then(|| json!({ "reason": "max_output_tokens" })),
            "output": Vec::from_iter((0..self.blocks.all.len()).map(|index| self.whole_item(index))),
            "store": false,
            "usage": usage,
        });
        joined(response, self.form.repeated.clone())
    }

    fn callee(&self, block: &Block) -> Option<&Callee> {
        let Kind::Call { name } = &block.kind else { return None };
        self.form.callees.iter().find(|callee| callee.full_name == *name)
    }

    fn is_custom(&self, block: &Block) -> bool {
        self.callee(block).is_some_and(|callee| callee.is_custom)
    }

    fn whole_item(&self, index: usize) -> Value {
        let block = &self.blocks.all[index];
        let is_last = index + 1 == self.blocks.all.len();
        let is_cut = is_last && self.blocks.finish == Some(Finish::Length) && !matches!(block.kind, Kind::Call { .. });
        self.item(block, Some(&block.text), if block.is_broken || is_cut { "incomplete" } else { "completed" })
    }

    /// With no `text`, it has only just opened.
    fn item(&self, block: &Block, text: Option<&str>, status: &str) -> Value {
        let parts = Vec::from_iter(text.map(|text| part(block, text)));
        let own = match &block.kind {
            Kind::Reasoning => json!({ "type": "reasoning", "summary": [], "content": parts }),
            Kind::Text => json!({ "type": "message", "role": "assistant", "content": parts }),
            Kind::Call { name } => {
                let text = text.unwrap_or_default();
                let mut call = if self.is_custom(block) {
                    json!({ "type": "custom_tool_call", "input": free_text(text) })
                } else {
                    json!({ "type": "function_call", "arguments": text })
                };
                call["call_id"] = format!("call_{}", block.serial).into();
                call["name"] = self.callee(block).map_or(name, |callee| &callee.name).as_str().into();
                if let Some(namespace) = self.callee(block).and_then(|callee| callee.namespace.as_deref()) {
                    call["namespace"] = namespace.into();
                }
                call
            }
        };
        joined(json!({ "id": item_id(block), "status": status }), own)
    }

    /// The events of one step, each as its type and its own fields.
    fn events(&self, Step { index, change }: Step) -> Vec<(&'static str, Value)> {
        let block = &self.blocks.all[index];
        let of_item = |fields| joined(json!({ "item_id": item_id(block), "output_index": index }), fields);
        let of_part = |fields| of_item(joined(json!({ "content_index": 0 }), fields));
        let is_call = matches!(block.kind, Kind::Call { .. });
        let text = &block.text;
        match change {
            Change::Opened => {
                let item = json!({ "output_index": index, "item": self.item(block, None, "in_progress") });
                let part = (!is_call).then(|| ("content_part.added", of_part(json!({ "part": part(block, "") }))));
                [("output_item.added", item)].into_iter().chain(part).collect()
            }
            // A custom tool's text is known only once its JSON is whole.
            Change::Grown(_) if self.is_custom(block) => Vec::new(),
            Change::Grown(delta) => vec![match block.kind {
                Kind::Reasoning => ("reasoning_text.delta", of_part(json!({ "delta": delta }))),
                Kind::Text => ("output_text.delta", of_part(json!({ "delta": delta, "logprobs": [] }))),
                Kind::Call { .. } => ("function_call_arguments.delta", of_item(json!({ "delta": delta }))),
            }],
            Change::Closed => {
                let item = self.whole_item(index);
                let mut events = match &block.kind {
                    Kind::Reasoning => vec![("reasoning_text.done", of_part(json!({ "text": text })))],
                    Kind::Text => vec![("output_text.done", of_part(json!({ "text": text, "logprobs": [] })))],
                    Kind::Call { .. } if self.is_custom(block) => vec![
                        ("custom_tool_call_input.delta", of_item(json!({ "delta": item["input"] }))),
                        ("custom_tool_call_input.done", of_item(json!({ "input": item["input"] }))),
                    ],
                    Kind::Call { .. } => {
                        vec![(
                            "function_call_arguments.done",
                            of_item(json!({ "name": item["name"], "arguments": text })),
                        )]
                    }
                };
                events.extend((!is_call).then(|| ("content_part.done", of_part(json!({ "part": part(block, text) })))));
                events.push(("output_item.done", json!({ "output_index": index, "item": item })));
                events
            }
        }
    }

    fn frame(&mut self, kind: &str, fields: Value) -> Frame {
        let head = json!({ "type": format!("response.{kind}"), "sequence_number": self.sequence });
        self.sequence += 1;
        Frame::typed(&joined(head, fields))
    }
}

impl Writer for Responses {
    fn opening(&mut self) -> Vec<Frame> {
        let fields = json!({ "response": self.response(None) });
        vec![self.frame("created", fields.clone()), self.frame("in_progress", fields)]
    }

    fn frames(&mut self, event: Event) -> Vec<Frame> {
        let steps = match event {
            Event::Output { pieces, .. } => self.blocks.add(pieces),
            Event::Finished { finish, .. } => self.blocks.end(finish),
            Event::Used(usage) => {
                return vec![self.frame(self.status(), json!({ "response": self.response(Some(usage)) }))];
            }
            Event::Failed(error) => {
                let failure =
                    json!({ "status": "failed", "error": { "code": "server_error", "message": error.message() } });
                return vec![self.frame("failed", json!({ "response": joined(self.response(None), failure) }))];
            }
        };
        let events = Vec::from_iter(steps.into_iter().flat_map(|step| self.events(step)));
        events.into_iter().map(|(kind, fields)| self.frame(kind, fields)).collect()
    }

    fn whole(&mut self, mut choices: Vec<Choice>, usage: Usage) -> Pieces {
        self.blocks = Blocks::whole(choices.swap_remove(0));
        Box::new(std::iter::once(self.response(Some(usage)).to_string()))
    }
}

fn item_id(block: &Block) -> String {
    let prefix = match block.kind {
        Kind::Reasoning => "rs",
        Kind::Text => "msg",
        Kind::Call { .. } => "fc",
    };
    format!("{prefix}_{}", block.serial)
}

/// The one part of a thought or of a message.
fn part(block: &Block, text: &str) -> Value {
    match block.kind {
        Kind::Reasoning => json!({ "type": "reasoning_text", "text": text }),
        _ => json!({ "type": "output_text", "text": text, "annotations": [], "logprobs": [] }),
    }
}

/// A custom tool's input. It is empty if the call is not whole, so that no tool runs a part of one.
fn free_text(arguments: &str) -> String {
    let arguments: Value = serde_json::from_str(arguments).unwrap_or_default();
    arguments[CUSTOM_KEY].as_str().unwrap_or_default().to_owned()
}

/// One object with the keys of two.
fn joined(mut first: Value, second: Value) -> Value {
    if let (Some(all), Value::Object(more)) = (first.as_object_mut(), second) {
        all.extend(more);
    }
    first
}
