//! One repository's folder in the standard cache. `blobs/<id>` has the contents of a file, `snapshots/<commit>/<path>`
//! links to them, and `refs/<revision>` names the commit that a branch or a tag had when it was last fetched.

use std::fs::{self, File, TryLockError};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::client::{GATED, RemoteFile};
use super::id::{Id, MAIN};

/// A path from the environment, unless the variable is absent or empty.
pub(super) fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Where the Hub's clients keep the token and, unless it is moved, the cache.
pub(super) fn home() -> PathBuf {
    let all_caches = || {
        variable("XDG_CACHE_HOME").unwrap_or_else(|| dirs::home_dir().unwrap_or_else(std::env::temp_dir).join(".cache"))
    };
    variable("HF_HOME").unwrap_or_else(|| all_caches().join("huggingface"))
}

/// The folder of the whole cache.
pub fn folder() -> PathBuf {
    variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home().join("hub"))
}

/// The paths of all files under a folder, from there on.
pub(super) fn files_under(folder: &Path) -> Vec<String> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            paths.extend(files_under(&entry.path()).into_iter().map(|inner| format!("{name}/{inner}")));
        } else {
            paths.push(name);
        }
    }
    paths
}

/// Ids become the names of files, so one that is not a digest is refused.
fn is_digest(id: &str) -> bool {
    (40..=64).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Opens a file to read and to append to, with its folder made if need be.
pub(super) fn open(path: &Path) -> Result<File> {
    let opened = fs::create_dir_all(path.with_file_name(""))
        .and_then(|()| File::options().read(true).append(true).create(true).open(path));
    opened.with_context(|| format!("cannot write {}", path.display()))
}

/// Waits for the lock on a download, and says whether it has it. Some network file systems have no locks.
fn take(lock: &File, name: &str) -> bool {
    match lock.try_lock() {
        Ok(()) => true,
        Err(TryLockError::WouldBlock) => {
            hipc_dispatch::warn(format_args!("another process is downloading {name}, so this one waits for it"));
            lock.lock().is_ok()
        }
        Err(TryLockError::Error(_)) => false,
    }
}

/// The repositories that the cache has a folder for.
pub(super) fn repositories() -> Vec<Id> {
    let names = fs::read_dir(folder()).into_iter().flatten().flatten().map(|entry| entry.file_name());
    names.filter_map(|name| Id::parse(&name.to_str()?.strip_prefix("models--")?.replacen("--", "/", 1))).collect()
}

/// The folders of one repository, and the revision that is wanted of it.
pub(super) struct Cache {
    files: PathBuf,
    locks: PathBuf,
    revision: String,
}

impl Cache {
    pub fn of(id: &Id) -> Self {
        let name = format!("models--{}--{}", id.owner, id.name);
        Self {
            files: folder().join(&name),
            locks: folder().join(".locks").join(name),
            revision: id.revision().to_owned(),
        }
    }

    pub fn folder(&self) -> &Path {
        &self.files
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.files.join("snapshots").join(commit)
    }

    /// The snapshot that was last fetched for a branch or a tag. A commit names its own.
    fn snapshot_of(&self, revision: &str) -> Option<PathBuf> {
        let named = fs::read_to_string(self.files.join("refs").join(revision));
        let commit = named.as_deref().map_or(revision, str::trim);
        Some(self.snapshot(commit)).filter(|snapshot| is_digest(commit) && snapshot.is_dir())
    }

    /// The snapshot of the wanted revision.
    pub fn named_snapshot(&self) -> Option<PathBuf> {
        self.snapshot_of(&self.revision)
    }

    /// The branches and tags that name a snapshot, with the main branch first.
    fn names_of(&self, snapshot: &Path) -> Vec<String> {
        let mut names = files_under(&self.files.join("refs"));
        names.retain(|name| self.snapshot_of(name).as_deref() == Some(snapshot));
        names.sort_by_key(|name| (name != MAIN, name.clone()));
        names
    }

    /// Each snapshot's commit, with a revision that names it.
    pub fn snapshots(&self) -> Vec<(String, String)> {
        let entries = fs::read_dir(self.files.join("snapshots")).into_iter().flatten().flatten();
        let commits = entries.filter_map(|entry| entry.file_name().into_string().ok()).filter(|name| is_digest(name));
        let named = |commit: String| {
            let revision = self.names_of(&self.snapshot(&commit)).into_iter().next().unwrap_or_else(|| commit.clone());
            (commit, revision)
        };
        commits.map(named).collect()
    }

    /// Makes the wanted revision name a commit. A cache that is up to date may be read-only.
    pub fn name_snapshot(&self, commit: &str) -> Result<()> {
        if self.named_snapshot() == Some(self.snapshot(commit)) {
            return Ok(());
        }
        let path = self.files.join("refs").join(&self.revision);
        let written = fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::write(&path, commit));
        written.with_context(|| format!("cannot write {}", path.display()))
    }

    /// Removes the wanted revision's name, and says whether another still names its snapshot. A commit goes with all its names.
    pub fn forget(&self, snapshot: &Path) -> Result<bool> {
        let (own, others): (Vec<_>, Vec<_>) =
            self.names_of(snapshot).into_iter().partition(|name| *name == self.revision || is_digest(&self.revision));
        for name in own {
            let path = self.files.join("refs").join(name);
            fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
        }
        Ok(!others.is_empty())
    }

    /// Where a commit's snapshot has a file, or would have it.
    pub fn place_of(&self, commit: &str, file: &RemoteFile) -> Result<PathBuf> {
        let path = Path::new(&file.path);
        let is_inside = path.components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_inside && is_digest(commit), "the Hub lists it outside the cache");
        Ok(self.snapshot(commit).join(path))
    }

    /// Puts a file in a commit's snapshot. If the cache lacks its contents, `complete` must fill what there is of them.
    pub fn keep(&self, commit: &str, file: &RemoteFile, complete: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
        let link = self.place_of(commit, file)?;
        if !link.exists() {
            self.link(&link, file, complete)?;
        }
        // Users edit a config in place, so a file that is there is kept, whatever its length.
        if link.metadata().is_ok_and(|found| found.len() != file.bytes) {
            let link = link.display();
            hipc_dispatch::warn(format_args!(
                "{link} is not as the Hub has it. If you did not edit it, delete it and what it links to"
            ));
        }
        Ok(())
    }

    /// Makes a snapshot's link to a file's blob, and first the blob if there is none.
    fn link(&self, link: &Path, file: &RemoteFile, complete: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
        // The Hub hides the ids of a gated repository.
        ensure!(is_digest(&file.blob), "{GATED} (the Hub hides its id)");

        // Another process, or one of Hugging Face's clients, may be fetching the same file.
        let lock = open(&self.locks.join(format!("{}.lock", file.blob)))?;
        let is_ours_alone = take(&lock, &file.path);
        let blob = self.files.join("blobs").join(&file.blob);
        if !blob.exists() && !link.exists() {
            let ending =
                if is_ours_alone { "incomplete".into() } else { format!("{:x}.incomplete", fastrand::u64(..)) };
            let unfinished = blob.with_extension(ending);
            let completed = complete(&mut open(&unfinished)?);
            if completed.is_err() && !is_ours_alone {
                // No later run would find it.
                _ = fs::remove_file(&unfinished);
            }
            completed?;
            fs::rename(&unfinished, &blob).with_context(|| format!("cannot write {}", blob.display()))?;
            remove_abandoned_parts(&blob, &file.blob);
        }
        if link.exists() {
            return Ok(());
        }
        let depth = Path::new(&file.path).components().count();
        let from_link = Path::new(&"../".repeat(depth + 1)).join("blobs").join(&file.blob);
        make_link(link, &from_link, &blob).with_context(|| format!("cannot write {}", link.display()))
    }
}

/// `from_link` is the way from the link's folder to the blob.
fn make_link(link: &Path, from_link: &Path, blob: &Path) -> std::io::Result<()> {
    fs::create_dir_all(link.with_file_name(""))?;
    // One whose blob was deleted may be in the way.
    if !link.exists() {
        _ = fs::remove_file(link);
    }
    #[cfg(unix)]
    if std::os::unix::fs::symlink(from_link, link).is_ok() {
        return Ok(());
    }
    // Another process may have been first. Otherwise this file system has no links.
    if link.exists() { Ok(()) } else { fs::rename(blob, link) }
}

/// Removes the parts of a blob that runs with no lock have left. A part that is still growing is another process's.
fn remove_abandoned_parts(blob: &Path, id: &str) {
    const ABANDONED_AFTER: Duration = Duration::from_secs(600);
    for entry in fs::read_dir(blob.with_file_name("")).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let idle = entry.metadata().ok().and_then(|found| found.modified().ok()?.elapsed().ok());
        if name.starts_with(id) && name.ends_with(".incomplete") && idle > Some(ABANDONED_AFTER) {
            _ = fs::remove_file(entry.path());
        }
    }
}
