//! The flags of a model's tower, which reads its images.

use std::path::PathBuf;

use hipc_runtime::TowerChoices;

use super::values::count;

/// For the commands that take images.
#[derive(clap::Args, Clone, Default)]
pub struct TowerArgs {
    /// The GGUF file of a GGUF model's tower [default: the one beside it]
    #[arg(long, value_name = "FILE")]
    mmproj: Option<PathBuf>,
    /// The tower's program [default: auto]
    #[arg(long, value_name = "PROGRAM")]
    tower_program: Option<String>,
    /// Shrink images until each takes about this many tokens, where the model allows that [default: the tower's own]
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 20))]
    image_tokens: Option<usize>,
}

impl TowerArgs {
    pub fn choices(&self) -> TowerChoices {
        TowerChoices {
            program: self.tower_program.clone(),
            mmproj: self.mmproj.clone(),
            image_tokens: self.image_tokens,
        }
    }

    /// For another model, which only has its images shrunk in the same way.
    #[cfg(feature = "server")]
    pub fn for_another_model(&self) -> Self {
        Self { image_tokens: self.image_tokens, ..Self::default() }
    }
}
