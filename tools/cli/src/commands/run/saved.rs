//! The files of `/save` and `/load`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use hipc_text::Message;
use serde::{Deserialize, Serialize};

use crate::output::OutputFile;

const FORMAT: &str = "hipc-chat";
const VERSION: u32 = 1;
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
}

/// It replaces only another saved chat.
pub fn save(path: &Path, messages: &[Message]) -> Result<()> {
    let is_empty = path.metadata().map_or(true, |found| found.len() == 0);
    ensure!(is_empty || load(path).is_ok(), "{}: it exists, and is no saved chat; choose another name", path.display());
    let turn = |message: &Message| Turn { role: message.role.clone(), content: message.content.clone() };
    let saved = Saved { format: FORMAT.to_owned(), version: VERSION, messages: messages.iter().map(turn).collect() };
    let mut file = OutputFile::create(path)?;
    file.write((serde_json::to_string_pretty(&saved)? + "\n").as_bytes())?;
    file.finish()
}

pub fn load(path: &Path) -> Result<Vec<Message>> {
    read(path).with_context(|| path.display().to_string())
}

/// The file does not count as an input of the command, since a later `/save` may replace it.
fn read(path: &Path) -> Result<Vec<Message>> {
    let found = path.metadata()?;
    ensure!(found.is_file() && found.len() <= LARGEST, "a saved chat is a file of at most {LARGEST} bytes");
    let text = std::fs::read_to_string(path)?;
    let text = text.trim_start_matches('\u{feff}');
    let Heading { format, version } = serde_json::from_str(text).context("it is no saved chat")?;
    ensure!(format.as_deref() == Some(FORMAT), "it is no saved chat: its `format` is not `{FORMAT}`");
    ensure!(version == Some(VERSION), "its `version` is not {VERSION}, which this hipc reads");

    let Saved { messages, .. } = serde_json::from_str(text)?;
    for (index, Turn { role, .. }) in messages.iter().enumerate() {
        ensure!(ROLES.contains(&role.as_str()), "messages[{index}]: the role {role:?} is none of {}", ROLES.join(", "));
    }
    Ok(messages.iter().map(|turn| Message::new(&turn.role, &turn.content)).collect())
}
