//! A conversation, and the variables that a template knows it by.
//!
//! Templates differ in what they can write. `probe` finds that out by trying, and `adapt` rewrites a chat so that its
//! template loses nothing of it.

mod adapt;
mod manner;
pub(crate) mod probe;

pub(crate) use manner::Manner;
use serde_json::{Map, Value};

use crate::shield::Shield;
use crate::{Error, ImageSpelling};

/// One turn of a chat.
#[derive(Clone, Debug, Default)]
pub struct Message {
    /// `system`, `user`, `assistant` or `tool`, or any other role that the template knows.
    pub role: String,
    pub content: String,
    /// The byte offsets into `content` at which images stand, in ascending order. Several may stand at one.
    pub images: Vec<usize>,
    pub name: Option<String>,
    /// What an assistant thought before it answered.
    pub reasoning: Option<String>,
    /// An assistant's calls, each with its id.
    pub calls: Vec<(String, Call)>,
    /// The id of the call that a tool answers.
    pub call_id: Option<String>,
}

/// A request to run a tool.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub name: String,
    pub arguments: Map<String, Value>,
}

/// All that a template is given.
#[derive(Clone, Debug, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    /// One for each image of the messages, in order.
    pub images: Vec<ImageSpelling>,
    /// Definitions in OpenAI's form.
    pub tools: Vec<Value>,
    /// The template's own switches. They cannot replace one of [`Chat::RESERVED`].
    pub variables: Map<String, Value>,
    /// Whether the model is to think. Without it, `effort` says so, or else the template.
    pub thinks: Option<bool>,
    /// How hard, in the words of OpenAI's `reasoning_effort`.
    pub effort: Option<String>,
    /// Whether the reply goes on with the last message, which is the assistant's.
    pub continues: bool,
}

impl Message {
    pub fn new(role: &str, content: &str) -> Self {
        Self { role: role.to_owned(), content: content.to_owned(), ..Self::default() }
    }

    /// The text before each image, and that after the last. The offsets have been checked.
    fn texts(&self) -> Vec<&str> {
        let mut texts = Vec::new();
        let mut start = 0;
        for &end in &self.images {
            texts.push(&self.content[start..end]);
            start = end;
        }
        texts.push(&self.content[start..]);
        texts
    }

    /// Whether it has neither text nor images.
    fn is_blank(&self) -> bool {
        self.content.is_empty() && self.images.is_empty()
    }

    fn shielded(&self, markers: &Shield, special: &Shield) -> Self {
        // A reply shows the markers that are not special tokens, and templates look for them to drop old thoughts.
        let content_shield = if self.role == "assistant" { special } else { markers };
        let hide = |text: &Option<String>| text.as_deref().map(|text| markers.hide(text));
        let hide_call = |(id, call): &(String, Call)| {
            let arguments = markers.hide_in_object(&call.arguments);
            (markers.hide(id), Call { name: markers.hide(&call.name), arguments })
        };
        let mut content = String::new();
        let mut images = Vec::new();
        for (index, text) in self.texts().into_iter().enumerate() {
            if index > 0 {
                images.push(content.len());
            }
            content.push_str(&content_shield.hide(text));
        }
        Self {
            role: markers.hide(&self.role),
            content,
            images,
            name: hide(&self.name),
            reasoning: hide(&self.reasoning),
            calls: self.calls.iter().map(hide_call).collect(),
            call_id: hide(&self.call_id),
        }
    }
}

impl Chat {
    pub const RESERVED: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

    /// Refuses images that stand nowhere in their message, or that do not match the spellings.
    pub(crate) fn check_images(&self) -> Result<(), Error> {
        let refuse = |cause: String| Err(Error::new("the chat", cause));
        for (index, Message { content, images, .. }) in self.messages.iter().enumerate() {
            if !images.is_sorted() || !images.iter().all(|&at| content.is_char_boundary(at)) {
                return refuse(format!(
                    "the images of message {index} stand at {images:?}, which are not ascending places between the \
                     characters of its {} bytes",
                    content.len()
                ));
            }
        }
        let placed: usize = self.messages.iter().map(|message| message.images.len()).sum();
        if placed != self.images.len() {
            return refuse(format!("its messages have {placed} image(s), but {} are spelled", self.images.len()));
        }
        if self.images.iter().any(|image| image.marker.is_empty()) {
            return refuse("the marker of an image is empty".to_owned());
        }
        Ok(())
    }

    /// With the markers in its text hidden. `markers` has every token that gives a chat its structure, and `special` those
    /// of them that a reply never shows.
    pub(crate) fn shielded(&self, markers: &Shield, special: &Shield) -> Self {
        Self {
            messages: self.messages.iter().map(|message| message.shielded(markers, special)).collect(),
            images: self.images.clone(),
            tools: self.tools.iter().map(|tool| markers.hide_in(tool)).collect(),
            variables: markers.hide_in_object(&self.variables),
            effort: self.effort.as_deref().map(|effort| markers.hide(effort)),
            ..*self
        }
    }
}

impl From<Vec<Message>> for Chat {
    fn from(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }
}
