//! The library's model, over the runtime that `hipc run` and `hipc serve` use.

use anyhow::{Context, anyhow};
use hipc_runtime::{Ask, Conversation, Runtime, Text};
use hipc_text::{Prompt, Tokenizer};

use crate::error::Error;
use crate::options::{Generation, Options};
use crate::stream::Stream;

/// A program with its weights, loaded on a device. It stays on the thread that loaded it.
pub struct Model {
    runtime: Runtime,
    text: Text,
    /// The last chat that was encoded, as far as the next turn's prompt will start with it.
    settled: Vec<u32>,
}

impl Model {
    /// `program` is a `.ron` file, a built-in program's name, or `auto`. `weights` is a folder, a `.safetensors` or `.gguf`
    /// file, or a Hugging Face id.
    ///
    /// Warnings, such as why a GPU is not used, are `tracing` events. If the program has no subscriber, they go to stderr.
    /// Nothing else is printed.
    pub fn load(program: &str, weights: &str, options: &Options) -> Result<Self, Error> {
        let (runtime, text) = options.for_runtime().load(program, weights).map_err(Error)?;
        Ok(Self { runtime, text, settled: Vec::new() })
    }

    fn tokenizer(&self) -> anyhow::Result<&Tokenizer> {
        self.text.tokenizer.as_ref().context("the checkpoint has no tokenizer, which text needs")
    }

    /// The tokens of a text that is to be continued as it is.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.tokenizer().and_then(|tokenizer| Ok(tokenizer.encode(text)?)).map_err(Error)
    }

    /// The prompt for the next reply of a chat. Each message is a role, such as `system`, `user` or `assistant`, and a text.
    pub fn encode_chat(&mut self, messages: &[(&str, &str)]) -> Result<Vec<u32>, Error> {
        let tokenizer = self.tokenizer().map_err(Error)?;
        if !tokenizer.has_chat_template() {
            return Err(Error(anyhow!("the checkpoint has no chat template")));
        }
        let mut conversation = Conversation::new(tokenizer, false, None).map_err(Error)?;
        messages.iter().for_each(|(role, text)| conversation.add(role, text));
        let prompt = conversation.prompt().map_err(Error)?;
        self.settled = prompt.tokens[..prompt.settled].to_vec();
        Ok(prompt.tokens)
    }

    /// Continues a prompt. What it shares with the last prompt and its reply does not run again.
    pub fn generate(&mut self, prompt: &[u32], generation: &Generation) -> Result<Stream<'_>, Error> {
        match generation.stop.as_deref() {
            Some("") => return Err(Error(anyhow!("the stop text is empty"))),
            Some(_) => _ = self.tokenizer().map_err(Error)?,
            None => {}
        }
        let settled = if prompt.starts_with(&self.settled) { self.settled.len() } else { 0 };
        let ask = Ask::new(
            Prompt { settled, ..Prompt::raw(prompt.to_vec()) },
            generation.choices().over(&self.text.defaults),
            generation.max_tokens.unwrap_or(usize::MAX),
            Vec::from_iter(generation.stop.clone()),
        );
        self.runtime.stream(&self.text, ask).map(Stream::new).map_err(Error)
    }

    /// For each of the tokens, the logits of the next.
    pub fn logits(&mut self, tokens: &[u32]) -> Result<Vec<Vec<f32>>, Error> {
        self.runtime.logits(tokens).map_err(Error)
    }
}
