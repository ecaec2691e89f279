//! The models that the cache has, and removing them. Other clients of the Hub keep theirs in the same place.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hipc_arch::list_gguf_models;
use hipc_arch::shards::{INDEX, Index};
use serde::Serialize;

use super::cache::{self, Cache};
use super::id::{Id, MAIN};
use super::select::{self, Selection};

/// One model or adapter in the cache, or the remains of a repository that has none.
#[derive(Debug, Serialize)]
pub struct Stored {
    /// As a command takes it.
    pub id: String,
    /// `safetensors`, `gguf`, `adapter` or `other`.
    pub kind: &'static str,
    pub bytes: u64,
    /// Whether it has all the files that it needs.
    pub complete: bool,
    pub path: PathBuf,
}

/// The bytes of these files, or of what they link to.
fn bytes_of<'a>(folder: &Path, names: impl Iterator<Item = &'a String>) -> u64 {
    names.filter_map(|name| folder.join(name).metadata().ok()).map(|found| found.len()).sum()
}

/// The bytes that a folder takes, with nothing counted for a link.
fn bytes_under(folder: &Path) -> u64 {
    let files = cache::files_under(folder).into_iter().filter_map(|name| folder.join(name).symlink_metadata().ok());
    files.filter(|found| found.is_file()).map(|found| found.len()).sum()
}

/// Everything in the cache, in the order of the ids.
pub fn list() -> Vec<Stored> {
    let mut all = Vec::new();
    for id in cache::repositories() {
        let cache = Cache::of(&id);
        let before = all.len();
        for (commit, revision) in cache.snapshots() {
            let revision = (revision != MAIN).then_some(revision);
            all.extend(in_snapshot(&Id { revision, ..id.clone() }, &cache.snapshot(&commit)));
        }
        if all.len() == before {
            let path = cache.folder().to_owned();
            all.push(Stored { id: id.to_string(), kind: "other", bytes: bytes_under(&path), complete: false, path });
        }
    }
    all.sort_by(|one, other| one.id.cmp(&other.id));
    all
}

fn in_snapshot(id: &Id, snapshot: &Path) -> Vec<Stored> {
    let names = cache::files_under(snapshot);
    let names = BTreeSet::from_iter(names.iter().map(String::as_str));
    let stored = |choice: Option<String>, kind, selection: Selection| Stored {
        id: Id { choice, ..id.clone() }.to_string(),
        kind,
        bytes: bytes_of(snapshot, selection.files()),
        complete: selection.files().all(|name| snapshot.join(name).exists()),
        path: selection.path_in(snapshot),
    };
    let mut all = Vec::new();
    if let Ok(Some(selection)) = select::safetensors(&names, || Ok(Index::read(&snapshot.join(INDEX))?)) {
        all.push(stored(None, if selection.is_adapter() { "adapter" } else { "safetensors" }, selection));
    }
    let models = list_gguf_models(names.iter().copied());
    for &model in &models {
        let ending = select::stem(model).rsplit(['-', '.', '/']).next().unwrap_or(model);
        let choice = if select::fitting(&models, ending) == [model] { ending } else { model };
        all.push(stored(Some(choice.to_owned()), "gguf", Selection::of_gguf(model)));
    }
    all
}

/// Removes a repository or, if the id says so, one of its revisions or GGUF models. It gives the bytes that are freed.
pub fn remove(id: &Id) -> Result<u64> {
    let cache = Cache::of(id);
    let folder = cache.folder();
    ensure!(folder.is_dir(), "it is not in the cache. `hipc list` shows what is");
    let before = bytes_under(folder);
    if id.revision.is_some() || id.choice.is_some() {
        remove_part(id, &cache)?;
        if cache.snapshots().iter().any(|(commit, _)| !cache::files_under(&cache.snapshot(commit)).is_empty()) {
            return Ok(before.saturating_sub(bytes_under(folder)));
        }
    }
    fs::remove_dir_all(folder).with_context(|| format!("cannot remove {}", folder.display()))?;
    Ok(before)
}

/// Removes links from one snapshot, and then the blobs that no other link leads to.
fn remove_part(id: &Id, cache: &Cache) -> Result<()> {
    let snapshot = cache.named_snapshot().context("the cache lacks that revision. `hipc list` shows what it has")?;
    let mut names = cache::files_under(&snapshot);
    if id.choice.is_some() {
        let selection = select::select(id, &names, || bail!("a GGUF model has no index"))?;
        names.retain(|name| selection.weights.contains(name));
    }
    let blobs = BTreeSet::from_iter(names.iter().filter_map(|name| blob_of(&snapshot.join(name))));
    let remove_file =
        |path: PathBuf| fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()));
    for name in names {
        remove_file(snapshot.join(name))?;
    }
    if id.choice.is_none() {
        cache.forget(&snapshot)?;
    }
    let snapshots = cache.folder().join("snapshots");
    let in_use =
        BTreeSet::from_iter(cache::files_under(&snapshots).iter().filter_map(|name| blob_of(&snapshots.join(name))));
    let unused = blobs.difference(&in_use).map(|blob| cache.folder().join("blobs").join(blob));
    unused.filter(|blob| hipc_files::is_present(blob)).try_for_each(remove_file)
}

/// The name of the blob that a snapshot's file links to.
fn blob_of(link: &Path) -> Option<PathBuf> {
    Some(fs::read_link(link).ok()?.file_name()?.into())
}
