//! What a checkpoint says of text: its tokenizer, and its own settings for a reply.

use std::path::Path;

use anyhow::{Result, bail};
use hipc_arch::Checkpoint;
use hipc_ir::syntax::ContainerKind;
use hipc_text::{Defaults, Tokenizer};

/// A checkpoint's tokenizer and generation settings.
pub struct Text {
    /// Without one, prompts and replies are token ids alone.
    pub tokenizer: Option<Tokenizer>,
    pub defaults: Defaults,
}

impl Text {
    pub fn of(checkpoint: &Checkpoint) -> Result<Self> {
        Ok(Self { tokenizer: Self::tokenizer_of(checkpoint)?, defaults: Self::defaults_of(checkpoint)? })
    }

    /// With the chat template in a file, if one is given, in place of the checkpoint's.
    pub fn with_template(self, file: Option<&Path>) -> Result<Self> {
        let tokenizer = match (self.tokenizer, file) {
            (Some(tokenizer), Some(file)) => Some(tokenizer.with_template_file(file)?),
            (None, Some(file)) => {
                bail!("{}: a chat template needs a tokenizer, and the checkpoint has none", file.display())
            }
            (tokenizer, None) => tokenizer,
        };
        Ok(Self { tokenizer, ..self })
    }

    pub fn tokenizer_of(checkpoint: &Checkpoint) -> Result<Option<Tokenizer>> {
        let tokenizer = match checkpoint.kind {
            ContainerKind::Gguf => Tokenizer::from_gguf(&checkpoint.origin.to_string_lossy(), &checkpoint.keys)?,
            ContainerKind::Safetensors | ContainerKind::Mlx => Tokenizer::from_folder(&checkpoint.folder)?,
        };
        for guess in tokenizer.iter().flat_map(Tokenizer::guesses) {
            hipc_dispatch::warn(format_args!("{guess}"));
        }
        Ok(tokenizer)
    }

    pub fn defaults_of(checkpoint: &Checkpoint) -> Result<Defaults> {
        Ok(match checkpoint.kind {
            ContainerKind::Gguf => Defaults::from_gguf(&checkpoint.keys),
            ContainerKind::Safetensors | ContainerKind::Mlx => Defaults::from_folder(&checkpoint.folder)?,
        })
    }

    /// The tokens that end a reply: those of the generation settings, and those of the tokenizer.
    pub fn stop_tokens(&self) -> Vec<u32> {
        let of_tokenizer = self.tokenizer.as_ref().map_or(&[][..], Tokenizer::stop_tokens);
        [&self.defaults.stop_tokens[..], of_tokenizer].concat()
    }
}
