//! From what a person says to a prompt's tokens.

use std::sync::Arc;

use anyhow::{Result, ensure};
use hipc_dispatch::Picture;
use hipc_text::{Chat, Message, Prompt, Tokenizer};

use crate::vision::Image;

/// The turns so far, as a chat or as one run of text.
pub struct Conversation<'a> {
    tokenizer: &'a Tokenizer,
    raw: bool,
    messages: Vec<Message>,
    /// Those of all the messages, in order.
    images: Vec<Image>,
    /// How many after the system message are left out of prompts.
    forgotten: usize,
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
        let mut conversation = Self {
            tokenizer,
            raw: raw || !tokenizer.has_chat_template(),
            messages: Vec::new(),
            images: Vec::new(),
            forgotten: 0,
        };
        if let Some(system) = system {
            conversation.add("system", system);
        }
        Ok(conversation)
    }

    pub fn add(&mut self, role: &str, content: &str) {
        self.messages.push(Message::new(role, content));
    }

    /// The images go before the text.
    pub fn add_with_images(&mut self, role: &str, content: &str, images: Vec<Image>) {
        self.messages.push(Message { images: vec![0; images.len()], ..Message::new(role, content) });
        self.images.extend(images);
    }

    pub fn take_back(&mut self) {
        self.messages.pop();
        self.images.truncate(count_images(&self.messages));
    }

    pub fn is_raw(&self) -> bool {
        self.raw
    }

    /// All of them, even those that are forgotten.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// Likewise their images.
    pub fn images(&self) -> &[Image] {
        &self.images
    }

    /// There is an image for each place that the messages have for one, and a system message has none.
    pub fn replace(&mut self, messages: Vec<Message>, images: Vec<Image>) {
        self.messages = messages;
        self.images = images;
        self.forgotten = 0;
    }

    /// The place of the first message after the system message.
    fn first_turn(&self) -> usize {
        usize::from(self.system().is_some())
    }

    pub fn system(&self) -> Option<&str> {
        self.messages.first().filter(|first| first.role == "system").map(|first| first.content.as_str())
    }

    pub fn set_system(&mut self, text: Option<&str>) {
        self.messages.splice(..self.first_turn(), text.map(|text| Message::new("system", text)));
    }

    /// Drops all but the system message.
    pub fn clear(&mut self) {
        self.replace(self.messages[..self.first_turn()].to_vec(), Vec::new());
    }

    /// Leaves the oldest question and its answer out of later prompts, if a later question remains.
    pub fn forget(&mut self) -> bool {
        let remembered = &self.messages[self.first_turn() + self.forgotten..];
        let before_next = remembered.iter().skip(1).position(|message| message.role == "user");
        before_next.inspect(|count| self.forgotten += count + 1).is_some()
    }

    /// Undoes [`Self::forget`].
    pub fn remember_all(&mut self) {
        self.forgotten = 0;
    }

    fn remembered_images(&self) -> &[Image] {
        &self.images[count_images(&self.messages[..self.first_turn() + self.forgotten])..]
    }

    /// The pictures for the rows of [`Self::prompt`].
    pub fn pictures(&self) -> Vec<Arc<Picture>> {
        self.remembered_images().iter().flat_map(|image| image.pictures.iter().cloned()).collect()
    }

    /// The prompt for the next reply.
    pub fn prompt(&self) -> Result<Prompt> {
        let (system, turns) = self.messages.split_at(self.first_turn());
        let messages = [system, &turns[self.forgotten..]].concat();
        let images = Vec::from_iter(self.remembered_images().iter().map(|image| image.spelling.clone()));
        ensure!(images.is_empty() || !self.raw, "an image needs a chat template, which says where it goes");
        let prompt = if self.raw {
            Prompt::raw(self.tokenizer.encode(&String::from_iter(messages.into_iter().map(|message| message.content)))?)
        } else {
            self.tokenizer.encode_chat(&Chat { messages, images, ..Chat::default() })?
        };
        ensure!(!prompt.tokens.is_empty(), "the prompt is empty");
        Ok(prompt)
    }

    pub fn tokens(&self) -> Result<Vec<u32>> {
        Ok(self.prompt()?.tokens)
    }
}

fn count_images(messages: &[Message]) -> usize {
    messages.iter().map(|message| message.images.len()).sum()
}
