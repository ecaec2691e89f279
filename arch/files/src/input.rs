//! Opening an input, with a message of its own for each way in which that can fail.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

/// How the stand-in that a clone without Git LFS has for a large file begins.
const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// The files that this process has taken as inputs.
static INPUTS: Mutex<BTreeSet<Identity>> = Mutex::new(BTreeSet::new());

/// What all names of one file have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Identity {
    device: u64,
    inode: u64,
}

impl Identity {
    fn of(file: &Metadata) -> Self {
        Self { device: file.dev(), inode: file.ino() }
    }
}

/// Whether anything has this name. A link that leads nowhere is present, so that opening it says what is wrong.
pub fn is_present(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Counts a file among the inputs, if it exists, without opening it.
pub fn protect(path: &Path) {
    if let Ok(found) = fs::metadata(path) {
        INPUTS.lock().unwrap_or_else(PoisonError::into_inner).insert(Identity::of(&found));
    }
}

/// Whether a path leads to a file that has been opened or protected, under any name.
pub fn is_input(path: &Path) -> bool {
    let inputs = INPUTS.lock().unwrap_or_else(PoisonError::into_inner);
    fs::metadata(path).is_ok_and(|found| inputs.contains(&Identity::of(&found)))
}

fn explained(path: &Path, error: io::Error) -> io::Error {
    match error.kind() {
        ErrorKind::NotFound if is_present(path) => io::Error::other("absent: its link leads nowhere"),
        ErrorKind::NotFound => io::Error::new(ErrorKind::NotFound, "absent"),
        _ => io::Error::other(format!("unreadable: {error}")),
    }
}

/// Opens a regular file. The type is checked first, because opening a pipe would block.
pub fn open(path: &Path) -> io::Result<File> {
    let found = fs::metadata(path).map_err(|error| explained(path, error))?;
    if !found.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    open_stream(path)
}

/// Opens a file, or a pipe.
pub fn open_stream(path: &Path) -> io::Result<File> {
    let file = File::open(path).map_err(|error| explained(path, error))?;
    // A pipe cannot be read at an offset, so this takes nothing from one.
    let mut start = [0; LFS_POINTER.len()];
    if file.read_exact_at(&mut start, 0).is_ok() && start == LFS_POINTER {
        return Err(io::Error::other("this is a Git LFS pointer, not the file itself: run `git lfs pull`"));
    }
    protect(path);
    Ok(file)
}

/// A regular UTF-8 file's text, without a byte-order mark.
pub fn read_text(path: &Path, most_bytes: u64) -> io::Result<String> {
    let file = open(path)?;
    let bytes = file.metadata()?.len();
    if bytes > most_bytes {
        return Err(io::Error::other(format!("{bytes} bytes are more than the limit of {most_bytes}")));
    }
    let text = io::read_to_string(file)?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
