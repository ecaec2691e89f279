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

const NOT_THERE: &str = "it is not in the cache. `hipc list` shows what is";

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
        all.push(stored(None, "safetensors", selection));
    }
    all.extend(select::adapter(&names).map(|selection| stored(None, "adapter", selection)));
    // The whole name, since a shorter one might mean another file on the Hub.
    for model in list_gguf_models(names.iter().copied()) {
        all.push(stored(Some(model.to_owned()), "gguf", Selection::of_gguf(model)));
    }
    all
}

/// What has gone from the cache.
pub struct Removed {
    /// As `list` spelt it.
    pub what: String,
    pub bytes: u64,
}

/// Removes a repository or, if the id says so, one of its revisions or GGUF models.
pub fn remove(id: &Id) -> Result<Removed> {
    let cache = Cache::of(id);
    let folder = cache.folder();
    ensure!(folder.is_dir(), NOT_THERE);
    let before = bytes_under(folder);
    let mut what = id.clone();
    match (&id.revision, &id.choice) {
        (None, None) => remove_folder(folder)?,
        (_, Some(choice)) => what.choice = Some(remove_gguf(id, choice, &cache)?),
        (Some(_), None) => remove_revision(&cache)?,
    }
    // A download that is under way has a blob, and no link yet.
    if folder.is_dir() && ["blobs", "snapshots"].iter().all(|inner| cache::files_under(&folder.join(inner)).is_empty())
    {
        remove_folder(folder)?;
    }
    Ok(Removed { what: what.to_string(), bytes: before.saturating_sub(bytes_under(folder)) })
}

fn remove_folder(folder: &Path) -> Result<()> {
    fs::remove_dir_all(folder).with_context(|| format!("cannot remove {}", folder.display()))
}

/// Its files stay if another branch or tag names them too.
fn remove_revision(cache: &Cache) -> Result<()> {
    let snapshot = cache.named_snapshot().context(NOT_THERE)?;
    if cache.forget(&snapshot)? {
        return Ok(());
    }
    remove_links(cache, cache::files_under(&snapshot).iter().map(|name| snapshot.join(name)).collect())?;
    remove_folder(&snapshot)
}

/// Removes one model from the id's revision or, with none, from every snapshot. It gives the name of the model's first file.
fn remove_gguf(id: &Id, choice: &str, cache: &Cache) -> Result<String> {
    let snapshots = match id.revision {
        Some(_) => vec![cache.named_snapshot().context(NOT_THERE)?],
        None => cache.snapshots().iter().map(|(commit, _)| cache.snapshot(commit)).collect(),
    };
    let names = BTreeSet::from_iter(snapshots.iter().flat_map(|snapshot| cache::files_under(snapshot)));
    let models = list_gguf_models(names.iter().map(String::as_str));
    let is_whole_name = choice.ends_with(".gguf") && names.contains(choice);
    let first = match (is_whole_name, &select::fitting(&models, choice)[..]) {
        (true, _) => choice,
        (_, [only]) => only,
        (_, []) => bail!(NOT_THERE),
        (_, several) => bail!("name one of these whole: {}", several.join(", ")),
    };
    let parts = Selection::of_gguf(first).weights;
    let links = snapshots.iter().flat_map(|snapshot| parts.iter().map(|part| snapshot.join(part)));
    remove_links(cache, links.filter(|link| hipc_files::is_present(link)).collect())?;
    Ok(first.to_owned())
}

/// Removes links from snapshots, and then those of their blobs that no other link leads to.
fn remove_links(cache: &Cache, links: Vec<PathBuf>) -> Result<()> {
    let remove_file =
        |path: PathBuf| fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()));
    let blobs = BTreeSet::from_iter(links.iter().filter_map(|link| blob_of(link)));
    links.into_iter().try_for_each(remove_file)?;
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
