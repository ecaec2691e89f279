//! The library's public API, over the loop that `hipc run` and `hipc serve` use.

mod options;
mod stream;

use anyhow::{Context, anyhow};
use hipc_dispatch::{Capacity, Request, Scheduler};
use hipc_text::{Defaults, Tokenizer};
pub use options::{Device, Generation, Options};
pub use stream::{Finish, Piece, Stream};

use crate::draft::{DraftArgs, Service};
use crate::load::{self, BindArgs};
use crate::prompt::{self, Conversation};

const USUAL_CONTEXT: usize = 16_384;

/// A fault. Its message names the file, the place and the cause.
pub struct Error(anyhow::Error);

impl Error {
    fn new(error: impl Into<anyhow::Error>) -> Self {
        Self(error.into())
    }
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:#}", self.0)
    }
}

impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self}")
    }
}

impl std::error::Error for Error {}

/// A program with its weights, loaded on a device. It stays on the thread that loaded it.
pub struct Model {
    scheduler: Scheduler,
    tokenizer: Option<Tokenizer>,
    defaults: Defaults,
    /// The last chat that was encoded, as far as the next turn's prompt will start with it.
    settled: Vec<u32>,
}

impl Model {
    /// `program` is a `.ron` file, a built-in program's name, or `auto`. `weights` is a folder, a `.safetensors` or `.gguf`
    /// file, or a Hugging Face id.
    ///
    /// Warnings, such as why a GPU is not used, are `tracing` events. If the program has no subscriber, they go to stderr.
    pub fn load(program: &str, weights: &str, options: &Options) -> Result<Self, Error> {
        let load = || {
            let loaded = load::bind(program, weights, &BindArgs::default())?;
            anyhow::ensure!(loaded.checkpoint.has_weights(), "{weights}: there is a config, but no weights");
            let tokenizer = prompt::tokenizer(&loaded.checkpoint)?;
            let defaults = prompt::defaults(&loaded.checkpoint)?;
            let context = loaded.context(options.context, 0, USUAL_CONTEXT)?;
            let mut settings = load::usual_settings(options.device.map(Into::into), context);
            settings.threads = options.threads.unwrap_or(settings.threads);
            settings.lowering.exact = options.exact.unwrap_or(false);
            settings.cache_tokens = Some(context);
            let draft = DraftArgs { draft: options.draft.clone(), ..DraftArgs::default() };
            let self_check = options.self_check.unwrap_or(true);
            let service = Service { capacity: Capacity::CHAT, only_prompt: None, scores_texts: true, self_check };
            let scheduler = loaded.ready_scheduler(&draft, &settings, service)?;
            Ok(Self { scheduler, tokenizer, defaults, settled: Vec::new() })
        };
        load().map_err(Error)
    }

    fn tokenizer(&self) -> anyhow::Result<&Tokenizer> {
        self.tokenizer.as_ref().context("the checkpoint has no tokenizer, which text needs")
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
        let sampling = generation.over(prompt::sampling(&self.defaults));
        let tokenizer = self.tokenizer.as_ref();
        match generation.stop.as_deref() {
            Some("") => return Err(Error(anyhow!("the stop text is empty"))),
            Some(_) => _ = self.tokenizer().map_err(Error)?,
            None => {}
        }
        let request = Request {
            settled: if prompt.starts_with(&self.settled) { self.settled.len() } else { 0 },
            stop_tokens: [&self.defaults.stop_tokens[..], tokenizer.map_or(&[], Tokenizer::stop_tokens)].concat(),
            ..Request::new(prompt.to_vec(), sampling, generation.max_tokens.unwrap_or(usize::MAX))
        };
        let id = self.scheduler.submit(request).map_err(Error::new)?;
        Ok(Stream::new(
            &mut self.scheduler,
            id,
            tokenizer.map(|tokenizer| tokenizer.stream(prompt, generation.stop.as_slice())),
        ))
    }

    /// For each of the tokens, the logits of the next.
    pub fn logits(&mut self, tokens: &[u32]) -> Result<Vec<Vec<f32>>, Error> {
        self.scheduler.logits(tokens).map_err(Error::new)
    }
}
