//! Checkpoints: their files and configs, the tensor contract, and binding their tensors to a program.
//!
//! It knows nothing of devices. Weights stay in their mapped files until something reads a row.

mod bind;
mod checkpoint;
mod contract;
mod file;
mod gguf;
mod model;
mod module;
pub mod names;
pub mod programs;
mod quantize;
mod random;
mod safetensors;
mod scheme;
mod survey;

pub use checkpoint::Checkpoint;
pub use contract::{FormatShare, Summary};
pub use file::read_text;
pub use gguf::{BLOCK_TYPES, BlockType, list_models as list_gguf_models};
use hipc_ir::diagnostic::Report;
pub use model::Model;
pub use quantize::Quantization;
pub use random::{RANDOM_FORMATS, Random};
pub use survey::Survey;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A fault in one file, with its name first.
    #[error("{0}")]
    File(String),
    /// Faults in a program, or between it and a checkpoint.
    #[error(transparent)]
    Report(#[from] Report),
}

impl Error {
    pub(crate) fn file(path: &std::path::Path, cause: impl std::fmt::Display) -> Self {
        Self::File(format!("{}: {cause}", path.display()))
    }
}
