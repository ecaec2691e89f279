//! A folder of things that hipc can make again. An entry that is damaged counts as absent.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Once;

use hipc_files::Temporary;
use sha2::{Digest, Sha256};
use tempfile::{NamedTempFile, TempDir};

use crate::{Error, Result, warn};

/// Each file ends with a SHA-256 of its name and its other bytes.
const SEAL_BYTES: usize = 32;

/// Named entries, each in a file of its own.
pub(crate) struct Store {
    folder: PathBuf,
    /// What it holds, for messages.
    contents: &'static str,
    /// Only the first write that fails gives a warning.
    warned: Once,
    /// Stands in where no folder was given, or it cannot be written.
    temporary: Option<Temporary<TempDir>>,
}

/// What an entry's file must end with.
fn seal(name: &str, bytes: &[u8]) -> [u8; SEAL_BYTES] {
    Sha256::new().chain_update(name).chain_update(bytes).finalize().into()
}

/// Makes the folder if it is absent, and tries whether a file can be written in it.
fn make_writable(folder: &Path) -> io::Result<()> {
    std::fs::create_dir_all(folder)?;
    Temporary::new(|| NamedTempFile::new_in(folder))?;
    Ok(())
}

impl Store {
    /// Falls back to a temporary folder, with a warning if one was given.
    pub fn open(folder: Option<&Path>, contents: &'static str) -> Result<Self> {
        if let Some(folder) = folder {
            match make_writable(folder) {
                Ok(()) => {
                    return Ok(Self { folder: folder.to_owned(), contents, warned: Once::new(), temporary: None });
                }
                Err(error) => warn(format_args!("{contents} will not be kept: {}: {error}", folder.display())),
            }
        }
        let failed = |error| Error::Device(format!("{}: {error}", std::env::temp_dir().display()));
        let temporary = Temporary::new(TempDir::new).map_err(failed)?;
        Ok(Self { folder: temporary.path().to_owned(), contents, warned: Once::new(), temporary: Some(temporary) })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Whether its entries outlast the process.
    pub fn lasts(&self) -> bool {
        self.temporary.is_none()
    }

    pub fn get(&self, name: &str) -> Option<Vec<u8>> {
        let path = self.folder.join(name);
        let mut bytes = std::fs::read(&path).ok()?;
        let found = bytes.split_off(bytes.len().saturating_sub(SEAL_BYTES));
        if found != seal(name, &bytes) {
            tracing::info!("{} is damaged, and will be made again", path.display());
            return None;
        }
        Some(bytes)
    }

    /// The file appears whole or not at all. If it cannot be written, as on a full disk, the run goes on without it.
    pub fn put(&self, name: &str, bytes: &[u8]) {
        if let Err(error) = Self::write(&self.folder, name, bytes) {
            let path = self.folder.join(name);
            let contents = self.contents;
            self.warned
                .call_once(|| warn(format_args!("not all {contents} will be kept: {}: {error}", path.display())));
        }
    }

    /// Writes a sealed entry to a temporary file in `folder`, and then gives that its name.
    pub fn write(folder: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
        let mut file = Temporary::new(|| NamedTempFile::new_in(folder))?;
        file.write_all(bytes)?;
        file.write_all(&seal(name, bytes))?;
        file.finish(|file| file.persist(folder.join(name)))?;
        Ok(())
    }
}
