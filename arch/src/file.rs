//! Opening files, with a message of its own for each way in which that can fail.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;

use crate::error::Error;

/// Bytes in a config or an index.
const LARGEST_JSON: u64 = 64 << 20;

/// Opens a regular file, and gives its size in bytes. The type is checked first, because opening a pipe would block.
fn open(path: &Path) -> Result<(File, u64), Error> {
    let unreadable = |error: io::Error| Error::file(path, format!("unreadable: {error}"));
    match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound && path.is_symlink() => {
            Err(Error::file(path, "absent: its link leads nowhere"))
        }
        Err(error) if error.kind() == ErrorKind::NotFound => Err(Error::file(path, "absent")),
        Err(error) => Err(unreadable(error)),
        Ok(found) if !found.is_file() => Err(Error::file(path, "not a regular file")),
        Ok(found) => Ok((File::open(path).map_err(unreadable)?, found.len())),
    }
}

/// A regular UTF-8 file's text, without a byte-order mark.
pub fn read_text(path: &Path, most_bytes: u64) -> Result<String, Error> {
    let (file, bytes) = open(path)?;
    if bytes > most_bytes {
        return Err(Error::file(path, format!("{bytes} bytes are more than the limit of {most_bytes}")));
    }
    let text = io::read_to_string(file).map_err(|error| Error::file(path, error))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub(crate) fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let text = read_text(path, LARGEST_JSON)?;
    serde_json::from_str(&text).map_err(|error| Error::file(path, error))
}

/// A file that is mapped into memory, read-only.
#[derive(Debug)]
pub(crate) struct Mapped {
    pub path: PathBuf,
    pub bytes: Mmap,
}

impl Mapped {
    pub fn open(path: &Path) -> Result<Arc<Self>, Error> {
        let (file, _) = open(path)?;
        // SAFETY: the map is only read. As with any mapped file, another process must not change it while we run.
        let mapped = unsafe { Mmap::map(&file) };
        let bytes = mapped.map_err(|error| Error::file(path, format!("unreadable: {error}")))?;
        Ok(Arc::new(Self { path: path.to_owned(), bytes }))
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
