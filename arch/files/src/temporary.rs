//! Temporary files and folders. A signal runs no destructor, so they are also listed where its handler finds them.

use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fs, io};

static LISTED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn listed() -> MutexGuard<'static, Vec<PathBuf>> {
    LISTED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A file or folder that removes itself when it is dropped, and that [`remove_temporaries`] removes too.
pub struct Temporary<T> {
    /// It is dropped first, so the path is listed for as long as it exists.
    inner: T,
    _entry: Entry,
}

/// A path's place in the list.
struct Entry(PathBuf);

impl Drop for Entry {
    fn drop(&mut self) {
        listed().retain(|path| *path != self.0);
    }
}

impl<T: AsRef<Path>> Temporary<T> {
    pub fn new(create: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let mut listed = listed();
        let inner = create()?;
        let path = inner.as_ref().to_owned();
        listed.push(path.clone());
        Ok(Self { inner, _entry: Entry(path) })
    }

    /// Hands it to `keep`, which gives it its lasting name.
    pub fn finish<R>(self, keep: impl FnOnce(T) -> R) -> R {
        keep(self.inner)
    }
}

impl<T> Deref for Temporary<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T> DerefMut for Temporary<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}

/// For a process that is about to end. A thread that makes or drops a temporary after this waits for that end.
pub fn remove_temporaries() {
    let listed = listed();
    for path in listed.iter() {
        _ = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    }
    std::mem::forget(listed);
}
