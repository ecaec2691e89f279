//! From what a person says to a prompt's tokens.

use anyhow::{Result, ensure};
use hipc_text::{Message, Prompt, Tokenizer};

/// The turns so far, as a chat or as one run of text.
pub struct Conversation<'a> {
    tokenizer: &'a Tokenizer,
    raw: bool,
    messages: Vec<Message>,
}

impl<'a> Conversation<'a> {
    pub fn new(tokenizer: &'a Tokenizer, raw: bool, system: Option<&str>) -> Result<Self> {
        ensure!(
            system.is_none() || tokenizer.has_chat_template(),
            "--system needs a chat template, and this checkpoint has none"
        );
        if !raw && !tokenizer.has_chat_template() {
            tracing::warn!("this checkpoint has no chat template, so the prompt is continued as it is");
        }
        let mut conversation = Self { tokenizer, raw: raw || !tokenizer.has_chat_template(), messages: Vec::new() };
        if let Some(system) = system {
            conversation.add("system", system);
        }
        Ok(conversation)
    }

    pub fn add(&mut self, role: &str, content: &str) {
        self.messages.push(Message::new(role, content));
    }

    pub fn take_back(&mut self) {
        self.messages.pop();
    }

    /// Forgets the oldest question and its answer, if the newest message is not one of them.
    pub fn forget(&mut self) -> bool {
        let first = usize::from(self.messages.first().is_some_and(|message| message.role == "system"));
        let has_older_turn = self.messages.len() > first + 2;
        if has_older_turn {
            self.messages.drain(first..first + 2);
        }
        has_older_turn
    }

    /// The prompt for the next reply.
    pub fn prompt(&self) -> Result<Prompt> {
        let prompt = if self.raw {
            let text = String::from_iter(self.messages.iter().map(|message| message.content.as_str()));
            Prompt::raw(self.tokenizer.encode(&text)?)
        } else {
            self.tokenizer.encode_chat(&self.messages.clone().into())?
        };
        ensure!(!prompt.tokens.is_empty(), "the prompt is empty");
        Ok(prompt)
    }

    pub fn tokens(&self) -> Result<Vec<u32>> {
        Ok(self.prompt()?.tokens)
    }
}
