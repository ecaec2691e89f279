//! From what a person gives to token ids.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hipc_arch::Checkpoint;
use hipc_dispatch::Sampling;
use hipc_ir::syntax::ContainerKind;
use hipc_text::{Defaults, Message, Prompt, Tokenizer};

/// Far more than any context holds.
const LARGEST_PROMPT: u64 = 64 << 20;

pub fn tokenizer(checkpoint: &Checkpoint) -> Result<Option<Tokenizer>> {
    Ok(match checkpoint.kind {
        ContainerKind::Gguf => Tokenizer::from_gguf(&checkpoint.origin.to_string_lossy(), &checkpoint.keys)?,
        _ => Tokenizer::from_folder(&checkpoint.folder)?,
    })
}

pub fn defaults(checkpoint: &Checkpoint) -> Result<Defaults> {
    Ok(match checkpoint.kind {
        ContainerKind::Gguf => Defaults::from_gguf(&checkpoint.keys),
        _ => Defaults::from_folder(&checkpoint.folder)?,
    })
}

/// The checkpoint's own settings over ours, with a new seed.
pub fn sampling(defaults: &Defaults) -> Sampling {
    Sampling {
        repetition_penalty: defaults.repetition_penalty.unwrap_or(1.0),
        banned: defaults.suppress_tokens.clone(),
        temperature: defaults.temperature.unwrap_or(0.7),
        top_k: defaults.top_k.unwrap_or(0),
        top_p: defaults.top_p.unwrap_or(1.0),
        min_p: defaults.min_p.unwrap_or(0.0),
        // Small enough for any JSON reader to keep whole.
        seed: fastrand::u32(..).into(),
        ..Sampling::GREEDY
    }
}

/// A file's text, or stdin's, without what editors add: a byte-order mark, carriage returns and a final newline.
pub fn read(path: Option<&Path>) -> Result<String> {
    let name = path.map_or("stdin".into(), |path| path.display().to_string());
    let source: Box<dyn Read> = match path {
        Some(path) => Box::new(std::fs::File::open(path).with_context(|| name.clone())?),
        None => Box::new(std::io::stdin()),
    };
    let text = std::io::read_to_string(source.take(LARGEST_PROMPT + 1)).with_context(|| name.clone())?;
    ensure!(text.len() as u64 <= LARGEST_PROMPT, "{name}: a prompt has at most {LARGEST_PROMPT} bytes");
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    ensure!(!text.trim().is_empty(), "{name}: the prompt is empty");
    Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
}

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
        system.into_iter().for_each(|system| conversation.add("system", system));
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
        (self.messages.len() > first + 2).then(|| self.messages.drain(first..first + 2)).is_some()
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
