//! Writes a reply of `/v1/messages`.

use hipc_dispatch::Finish;
use serde_json::{Value, json};

use crate::Model;
use crate::api::blocks::{Block, Blocks, Change, Kind, Step};
use crate::api::{Choice, Frame, Pieces, Writer, unique, with_member};
use crate::worker::{Event, Usage};

/// Writes one message.
pub struct Messages {
    id: String,
    model: String,
    prompt_tokens: usize,
    blocks: Blocks,
}

impl Messages {
    pub fn new(model: &Model, prompt_tokens: usize) -> Self {
        Self { id: unique("msg_"), model: model.id.clone(), prompt_tokens, blocks: Blocks::default() }
    }

    fn stop_reason(&self) -> Option<&'static str> {
        Some(match self.blocks.finish? {
            Finish::Length => "max_tokens",
            Finish::Stop if self.blocks.has_call() => "tool_use",
            Finish::Stop if self.blocks.stop.is_some() => "stop_sequence",
            Finish::Stop => "end_turn",
        })
    }

    fn message(&self, content: Value, usage: Usage) -> Value {
        json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": self.stop_reason(),
            "stop_sequence": self.blocks.stop,
            "usage": counts(usage),
        })
    }

    fn frame(&self, Step { index, change }: Step) -> Frame {
        let block = &self.blocks.all[index];
        Frame::typed(&match change {
            Change::Opened => {
                json!({ "type": "content_block_start", "index": index, "content_block": shape(block, "") })
            }
            Change::Grown(text) => {
                let delta = match block.kind {
                    Kind::Reasoning => json!({ "type": "thinking_delta", "thinking": text }),
                    Kind::Text => json!({ "type": "text_delta", "text": text }),
                    Kind::Call { .. } => json!({ "type": "input_json_delta", "partial_json": text }),
                };
                json!({ "type": "content_block_delta", "index": index, "delta": delta })
            }
            Change::Closed => json!({ "type": "content_block_stop", "index": index }),
        })
    }
}

impl Writer for Messages {
    fn opening(&mut self) -> Vec<Frame> {
        let message = self.message(json!([]), Usage { prompt: self.prompt_tokens, ..Usage::default() });
        vec![Frame::typed(&json!({ "type": "message_start", "message": message }))]
    }

    fn frames(&mut self, event: Event) -> Vec<Frame> {
        let steps = match event {
            Event::Output { pieces, .. } => self.blocks.add(pieces),
            Event::Finished { finish, .. } => self.blocks.end(finish),
            Event::Used(usage) => {
                let delta = json!({ "stop_reason": self.stop_reason(), "stop_sequence": self.blocks.stop });
                let last = json!({ "type": "message_delta", "delta": delta, "usage": counts(usage) });
                return vec![Frame::typed(&last), Frame::typed(&json!({ "type": "message_stop" }))];
            }
            Event::Failed(error) => return vec![Frame::typed(&error.body_for_messages())],
        };
        steps.into_iter().map(|step| self.frame(step)).collect()
    }

    fn whole(&mut self, mut choices: Vec<Choice>, usage: Usage) -> Pieces {
        self.blocks = Blocks::whole(choices.swap_remove(0));
        let content = format!("[{}]", Vec::from_iter(self.blocks.all.iter().map(text_of)).join(","));
        with_member(&self.message(Value::Null, usage), "content", Box::new(std::iter::once(content)))
    }
}

/// A block with this text, or a call with no arguments.
fn shape(block: &Block, text: &str) -> Value {
    match &block.kind {
        Kind::Reasoning => json!({ "type": "thinking", "thinking": text, "signature": "" }),
        Kind::Text => json!({ "type": "text", "text": text }),
        Kind::Call { name } => {
            json!({ "type": "tool_use", "id": format!("toolu_{}", block.serial), "name": name, "input": {} })
        }
    }
}

/// A whole block. A call's arguments are put in as text, since parsing them would round their numbers.
fn text_of(block: &Block) -> String {
    let mut json = shape(block, &block.text);
    if !matches!(block.kind, Kind::Call { .. }) {
        return json.to_string();
    }
    json["input"] = Value::Null;
    with_member(&json, "input", Box::new(std::iter::once(block.text.clone()))).collect()
}

/// Here `input_tokens` leaves out those that were cached.
fn counts(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt - usage.cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached,
        "output_tokens": usage.completion,
    })
}
