//! Messages as the protocols put them together: lines of text, with images among them.

use hipc_text::Message;

use super::images::Attached;
use crate::Model;
use crate::error::{ApiError, Result};

/// Stands for what a tool has given that the model cannot take. Refusing it would end an agent's work for good.
const UNSEEN: &str = "[The tool gave an image or a file here, which this model cannot see.]";
/// Stands for an image that a tool has given.
const SHOWN_LATER: &str = "[The tool gave an image here, which the next message shows.]";

/// The content of one message.
#[derive(Default)]
pub struct Content {
    pub text: String,
    /// Each with the byte of the text at which it stands.
    images: Vec<(usize, Attached)>,
    /// Whether the last part was text.
    ends_in_text: bool,
}

/// The messages of a chat so far, with their images in order.
#[derive(Default)]
pub struct Transcript {
    messages: Vec<Message>,
    images: Vec<Attached>,
    /// How many of the last images are tools', and have no message yet.
    unshown: usize,
}

impl Content {
    /// Two texts in a row get a line each. Nothing comes between a text and an image.
    pub fn add_text(&mut self, text: &str) {
        if std::mem::replace(&mut self.ends_in_text, true) {
            self.text.push('\n');
        }
        self.text.push_str(text);
    }

    /// Adds a part that is neither text nor an image, or refuses it for this `cause`.
    pub fn add_other(&mut self, role: &str, place: &str, cause: &str) -> Result<()> {
        if role != "tool" {
            return Err(ApiError::unsupported(&format!("{place}.type"), cause));
        }
        self.add_text(UNSEEN);
        Ok(())
    }

    /// Adds the image that the part at `place` has, or fails to have.
    pub fn add_image(&mut self, model: &Model, role: &str, place: &str, image: Result<Attached>) -> Result<()> {
        if role == "tool" {
            match image.and_then(|image| image.measure(model).map(|_| image)) {
                Ok(image) => {
                    self.add_text(SHOWN_LATER);
                    self.images.push((0, image));
                }
                Err(_) => self.add_text(UNSEEN),
            }
            return Ok(());
        }
        model.vision(&format!("{place}.type"))?;
        if role != "user" {
            return Err(ApiError::invalid(place, "only a user's message or a tool's result may have an image"));
        }
        self.images.push((self.text.len(), image?));
        self.ends_in_text = false;
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.text.is_empty() && self.images.is_empty()
    }
}

impl From<&str> for Content {
    fn from(text: &str) -> Self {
        Self { text: text.to_owned(), images: Vec::new(), ends_in_text: true }
    }
}

impl Transcript {
    /// Adds a message with this content. Few templates write an image in a tool's result, so a user's message after the
    /// results shows theirs.
    pub fn push(&mut self, message: Message, content: Content) {
        let (mut offsets, images): (Vec<_>, Vec<_>) = content.images.into_iter().unzip();
        if message.role == "tool" {
            self.unshown += offsets.drain(..).count();
        } else {
            self.show_results();
        }
        self.messages.push(Message { content: content.text, images: offsets, ..message });
        self.images.extend(images);
    }

    fn show_results(&mut self) {
        if self.unshown > 0 {
            self.messages
                .push(Message { images: vec![0; std::mem::take(&mut self.unshown)], ..Message::new("user", "") });
        }
    }

    /// The last message if it is the assistant's, and otherwise a new one that is.
    pub fn assistant(&mut self) -> &mut Message {
        if self.messages.last().is_none_or(|last| last.role != "assistant") {
            self.push(Message::new("assistant", ""), Content::default());
        }
        self.messages.last_mut().expect("there is one by now")
    }

    pub fn finish(mut self) -> (Vec<Message>, Vec<Attached>) {
        self.show_results();
        (self.messages, self.images)
    }
}
