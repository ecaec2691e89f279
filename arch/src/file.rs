//! Reading text files, and mapping those of weights.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use memmap2::Mmap;

use crate::error::Error;

/// Bytes in a config or an index.
const LARGEST_JSON: u64 = 64 << 20;

/// The addresses of each file that is mapped.
static MAPS: Mutex<Vec<(Range<usize>, PathBuf)>> = Mutex::new(Vec::new());

/// A regular UTF-8 file's text, without a byte-order mark.
pub fn read_text(path: &Path, most_bytes: u64) -> Result<String, Error> {
    hipc_files::read_text(path, most_bytes).map_err(|error| Error::file(path, error))
}

pub(crate) fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let text = read_text(path, LARGEST_JSON)?;
    serde_json::from_str(&hipc_files::standard_json(&text)).map_err(|error| Error::file(path, error))
}

/// An object, which is empty if there is no such file.
pub(crate) fn read_json_if_present(path: &Path) -> Result<serde_json::Map<String, serde_json::Value>, Error> {
    if hipc_files::is_present(path) { read_json(path) } else { Ok(serde_json::Map::new()) }
}

/// Shows the file of weights that is mapped at an address, if one is. It neither waits nor allocates, so the handler of
/// a bus error may call it.
pub fn with_file_at(address: usize, show: impl FnOnce(&Path)) {
    let Ok(maps) = MAPS.try_lock() else { return };
    if let Some((_, path)) = maps.iter().find(|(addresses, _)| addresses.contains(&address)) {
        show(path);
    }
}

/// What changes when a file is written to. A new name, a new mode or a new file under its name changes neither.
#[derive(Debug, PartialEq)]
struct Stamp {
    bytes: u64,
    modified: SystemTime,
}

impl Stamp {
    fn of(file: &File) -> io::Result<Self> {
        let found = file.metadata()?;
        Ok(Self { bytes: found.len(), modified: found.modified()? })
    }
}

/// A file that is mapped into memory, read-only.
#[derive(Debug)]
pub(crate) struct Mapped {
    pub path: PathBuf,
    pub bytes: Mmap,
    file: File,
    /// From before it was mapped.
    stamp: Stamp,
}

impl Drop for Mapped {
    fn drop(&mut self) {
        let start = self.bytes.as_ptr().addr();
        MAPS.lock().unwrap_or_else(PoisonError::into_inner).retain(|(addresses, _)| addresses.start != start);
    }
}

impl Mapped {
    pub fn open(path: &Path) -> Result<Arc<Self>, Error> {
        let unreadable = |error| Error::file(path, format!("unreadable: {error}"));
        let file = hipc_files::open(path).map_err(|error| Error::file(path, error))?;
        let stamp = Stamp::of(&file).map_err(unreadable)?;
        // SAFETY: the map is only read, as plain bytes. If another process writes to the file, what was computed from
        // it is thrown away: see `has_changed`.
        let bytes = unsafe { Mmap::map(&file) }.map_err(unreadable)?;
        let start = bytes.as_ptr().addr();
        MAPS.lock().unwrap_or_else(PoisonError::into_inner).push((start..start + bytes.len(), path.to_owned()));
        Ok(Arc::new(Self { path: path.to_owned(), bytes, file, stamp }))
    }

    /// Whether the file has been written to since it was mapped.
    pub fn has_changed(&self) -> bool {
        Stamp::of(&self.file).ok().as_ref() != Some(&self.stamp)
    }

    /// Drops pages from this process. They come back from the file if they are read again.
    pub fn release(&self, range: Range<usize>) {
        // Reading one byte may have mapped the whole huge page around it.
        const AROUND: usize = 2 << 20;
        let start = range.start / AROUND * AROUND;
        let end = range.end.next_multiple_of(AROUND).min(self.bytes.len());
        let range = start..end;
        #[cfg(unix)]
        // SAFETY: the map is read-only and backed by the file, so dropping pages changes no byte that anyone sees.
        unsafe {
            _ = self.bytes.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, range.start, range.len());
        }
    }
}
