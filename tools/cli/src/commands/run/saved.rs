//! The files of `/save` and `/load`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use hipc_runtime::Conversation;
use hipc_text::Message;
use serde::{Deserialize, Serialize};

use crate::output::OutputFile;

const FORMAT: &str = "hipc-chat";
/// Version 2 has images. A chat that has none is still saved as version 1.
const VERSIONS: [u32; 2] = [1, 2];
/// Far more than any context holds.
const LARGEST: u64 = 256 << 20;
const ROLES: [&str; 3] = ["system", "user", "assistant"];

/// What says whether the rest of a file can be read.
#[derive(Deserialize)]
struct Heading {
    format: Option<String>,
    version: Option<u32>,
}

/// A whole file.
#[derive(Serialize, Deserialize)]
struct Saved {
    format: String,
    version: u32,
    messages: Vec<Turn>,
}

/// One message, as OpenAI's API has it.
#[derive(Serialize, Deserialize)]
struct Turn {
    role: String,
    content: String,
    /// The files of the images that go before a user's text, in base64.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    images: Vec<String>,
}

/// A chat as its file has it.
pub struct Loaded {
    pub messages: Vec<Message>,
    /// The file of each of their images.
    pub files: Vec<Vec<u8>>,
}

/// It replaces only another saved chat.
pub fn save(path: &Path, conversation: &Conversation) -> Result<()> {
    let is_empty = path.metadata().map_or(true, |found| found.len() == 0);
    ensure!(is_empty || load(path).is_ok(), "{}: it exists, and is no saved chat; choose another name", path.display());
    let mut files = conversation.images().iter().map(|image| BASE64_STANDARD.encode(&image.file));
    let turn = |message: &Message| Turn {
        role: message.role.clone(),
        content: message.content.clone(),
        images: files.by_ref().take(message.images.len()).collect(),
    };
    let version = VERSIONS[usize::from(!conversation.images().is_empty())];
    let saved =
        Saved { format: FORMAT.to_owned(), version, messages: conversation.messages().iter().map(turn).collect() };
    let text = serde_json::to_string_pretty(&saved)? + "\n";
    ensure!(
        text.len() as u64 <= LARGEST,
        "a saved chat has at most {LARGEST} bytes, and this one's images are too large"
    );
    let mut file = OutputFile::create(path)?;
    file.write(text.as_bytes())?;
    file.finish()
}

pub fn load(path: &Path) -> Result<Loaded> {
    read(path).with_context(|| path.display().to_string())
}

/// The file does not count as an input of the command, since a later `/save` may replace it.
fn read(path: &Path) -> Result<Loaded> {
    let found = path.metadata()?;
    ensure!(found.is_file() && found.len() <= LARGEST, "a saved chat is a file of at most {LARGEST} bytes");
    let text = std::fs::read_to_string(path)?;
    let text = text.trim_start_matches('\u{feff}');
    let Heading { format, version } = serde_json::from_str(text).context("it is no saved chat")?;
    ensure!(format.as_deref() == Some(FORMAT), "it is no saved chat: its `format` is not `{FORMAT}`");
    ensure!(
        version.is_some_and(|version| VERSIONS.contains(&version)),
        "its `version` is not 1 or 2, which this hipc reads"
    );

    let Saved { messages, .. } = serde_json::from_str(text)?;
    let mut loaded = Loaded { messages: Vec::new(), files: Vec::new() };
    for (index, Turn { role, content, images }) in messages.iter().enumerate() {
        ensure!(ROLES.contains(&role.as_str()), "messages[{index}]: the role {role:?} is none of {}", ROLES.join(", "));
        ensure!(images.is_empty() || role == "user", "messages[{index}]: only a user's message has images");
        for image in images {
            loaded.files.push(BASE64_STANDARD.decode(image).with_context(|| format!("messages[{index}].images"))?);
        }
        loaded.messages.push(Message { images: vec![0; images.len()], ..Message::new(role, content) });
    }
    Ok(loaded)
}
