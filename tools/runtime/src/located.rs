//! Where a model's files are on this machine, and how much of them a caller needs.

use std::path::{Path, PathBuf};

use anyhow::Result;
use hipc_arch::Checkpoint;
use hipc_files::Temporary;
use tempfile::TempDir;

/// What must be downloaded of a model that is on the Hub.
#[derive(Clone, Copy)]
pub enum Need<'a> {
    /// Its configs and the headers of its weights.
    Headers,
    /// Its adapter, and not its model.
    Adapter,
    /// All of it. Before any weights come, `vet` gets a path that has the config, and may refuse it. A GGUF
    /// model's `mmproj` comes only `with_tower`.
    Weights { vet: &'a dyn Fn(&Path) -> Result<()>, with_tower: bool },
}

impl Need<'_> {
    /// All of it, whatever it is.
    pub const ANYTHING: Self = Need::Weights { vet: &|_| Ok(()), with_tower: true };
}

/// A path that can be opened.
pub struct Located {
    pub path: PathBuf,
    /// Present if the path is in a temporary folder, whose files have headers and no values.
    pub(crate) headers: Option<Temporary<TempDir>>,
}

impl From<PathBuf> for Located {
    fn from(path: PathBuf) -> Self {
        Self { path, headers: None }
    }
}

impl Located {
    pub fn open(&self) -> Result<Checkpoint> {
        let checkpoint = Checkpoint::open(&self.path)?;
        Ok(if self.headers.is_some() { checkpoint.without_values() } else { checkpoint })
    }
}
