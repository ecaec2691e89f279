//! The crate's error type.

use std::fmt::Display;
use std::path::Path;

use hipc_ir::diagnostic::Report;

/// Why a checkpoint or a program could not be loaded, or the two could not be joined.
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
    pub(crate) fn file(path: &Path, cause: impl Display) -> Self {
        Self::File(format!("{}: {cause}", path.display()))
    }
}
