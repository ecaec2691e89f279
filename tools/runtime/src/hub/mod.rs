//! Checkpoints on the Hugging Face Hub, through the standard cache and token.
//!
//! It speaks the Hub's plain HTTP interface, and keeps files where Hugging Face's own clients keep them, so that each
//! finds what the other has fetched.

mod cache;
mod client;
mod download;
mod id;
mod preview;
mod proxy;
mod select;
mod stored;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use cache::Cache;
pub use cache::folder as cache_folder;
use client::{Client, Fault, Listing, MOST_TRIES, RemoteFile};
use hipc_arch::shards::{INDEX, Index};
use hipc_arch::{Adapter, CONFIG_FILES, PROCESSOR_FILES, beside, is_pipeline_file};
use hipc_dispatch::Portion;
pub use id::Id;
use preview::{Preview, Source};
use select::Selection;
pub use stored::{Removed, Stored, list, remove};

use crate::located::{Located, Need};
use crate::progress::Activity;

/// Whether one of the standard switches of the Hub's clients is on.
fn is_set(variable: &str) -> bool {
    std::env::var(variable).is_ok_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

/// Downloads what is needed and not in the cache, and gives the path to open. With no network, the cache alone serves.
pub(crate) fn fetch(id: &Id, need: Need, progress: &dyn Fn(Activity, Portion)) -> Result<Located> {
    let cache = Cache::of(id);
    let earlier = cached(id, need, &cache);
    if is_set("HF_HUB_OFFLINE") {
        return Ok(earlier.context("it is not in the cache, and HF_HUB_OFFLINE is set")?.into());
    }
    let client = Client::new(id);
    // With the model in the cache, a user who is offline does not wait for more tries.
    let tries = if earlier.is_ok() { 1 } else { MOST_TRIES };
    let listing = match (client.list(tries), &earlier) {
        (Ok(listing), _) => listing,
        (Err(Fault::Passing(_)), Ok(path)) => return Ok(path.clone().into()),
        (Err(fault), Ok(path)) => {
            hipc_dispatch::warn(format_args!("{}: {fault}. The version in the cache is used", id.repository()));
            return Ok(path.clone().into());
        }
        (Err(Fault::Passing(cause) | Fault::Proxy(cause)), Err(_)) => {
            return Ok(earlier
                .context(format!("it is not in the cache, and the Hub cannot be reached: {cause}"))?
                .into());
        }
        (Err(Fault::Absent(status)), Err(_)) => bail!(Fault::NoRepository(status)),
        (Err(fault), Err(_)) => bail!(fault),
    };
    let is_new_commit = cache.named_snapshot() != Some(cache.snapshot(&listing.commit));
    let source = Source { client: &client, cache: &cache, commit: &listing.commit };
    let error = match (Remote { id, source, listing: &listing }).fetch(need, progress) {
        Ok(located) => return Ok(located),
        Err(error) => error,
    };
    let is_passing = matches!(error.downcast_ref(), Some(Fault::Passing(_)));
    match earlier {
        Ok(path) if (is_passing && is_new_commit) || is_refused_write(&error) => {
            hipc_dispatch::warn(format_args!("{error:#}. The earlier version in the cache is used"));
            Ok(path.into())
        }
        _ => Err(error),
    }
}

fn is_refused_write(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
    matches!(kind, Some(ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem))
}

/// The path of a model that the cache has whole.
fn cached(id: &Id, need: Need, cache: &Cache) -> Result<PathBuf> {
    let snapshot = cache.named_snapshot().context("nothing of it has been fetched")?;
    let names = cache::files_under(&snapshot);
    let selection = select::select(id, need, &names, || Ok(Index::read(&snapshot.join(INDEX))?))?;
    if let Some(absent) = selection.files().find(|name| !snapshot.join(name).exists()) {
        bail!("it lacks {absent}");
    }
    Ok(selection.path_in(&snapshot))
}

/// One commit of a repository, as the Hub has listed it.
struct Remote<'a> {
    id: &'a Id,
    source: Source<'a>,
    listing: &'a Listing,
}

impl Remote<'_> {
    fn file(&self, path: &str) -> Result<&RemoteFile> {
        let found = self.listing.files.iter().find(|file| file.path == path);
        found.with_context(|| format!("the model needs {path}, which the repository lacks"))
    }

    fn fetch(&self, need: Need, progress: &dyn Fn(Activity, Portion)) -> Result<Located> {
        let Source { cache, commit, .. } = self.source;
        let snapshot = cache.snapshot(commit);
        let names = Vec::from_iter(self.listing.files.iter().map(|file| file.path.clone()));
        let selection = select::select(self.id, need, &names, || self.index(&snapshot))?;
        self.warn_of_adapters(&names, &selection);
        // This refuses an index that names too much before anything large has come.
        let files = selection.files().map(|name| self.file(name)).collect::<Result<Vec<_>>>()?;
        let has_weights = selection.weights.iter().all(|name| snapshot.join(name).exists());
        match need {
            Need::Headers if !has_weights => return self.headers(&selection),
            Need::Adapter if !has_weights && selection.is_gguf => {
                self.vet(&selection, &|path| Ok(Adapter::open(path).map(drop)?))?
            }
            Need::Weights { vet, .. } if !has_weights && !selection.is_adapter() => self.vet(&selection, vet)?,
            _ => {}
        }
        for file in files {
            let show = |portion| progress(Activity::Downloading(&file.path), portion);
            let fetched =
                cache.keep(commit, file, |part| download::complete(self.source.client, commit, file, part, &show));
            fetched.with_context(|| format!("cannot download {}", file.path))?;
        }
        // Only a whole snapshot becomes the one that its revision names.
        cache.name_snapshot(commit)?;
        Ok(selection.path_in(&snapshot).into())
    }

    fn index(&self, snapshot: &Path) -> Result<Index> {
        if snapshot.join(INDEX).exists() {
            return Ok(Index::read(&snapshot.join(INDEX))?);
        }
        let preview = Preview::new(&self.id.repository())?;
        Ok(Index::read(&preview.add_whole(&self.source, self.file(INDEX)?)?)?)
    }

    /// A preview that has the files which say what the model is, and no weights.
    fn configs(&self, selection: &Selection) -> Result<Preview> {
        let preview = Preview::new(&self.id.repository())?;
        for name in selection.side_files.iter().filter(|name| CONFIG_FILES.contains(&name.as_str())) {
            preview.add_whole(&self.source, self.file(name)?)?;
        }
        Ok(preview)
    }

    /// Shows `vet` the config or, of a GGUF model, the first header.
    fn vet(&self, selection: &Selection, vet: &dyn Fn(&Path) -> Result<()>) -> Result<()> {
        let preview = self.configs(selection)?;
        if selection.is_gguf {
            preview.add_header(&self.source, self.file(&selection.weights[0])?)?;
        }
        let refusal = match vet(&selection.path_in(&preview.folder)) {
            Ok(()) => return Ok(()),
            Err(refusal) => format!("{refusal:#}"),
        };
        // The folder is about to go, and means nothing to the user.
        bail!(refusal.replace(&preview.folder.display().to_string(), &self.id.repository()))
    }

    fn headers(&self, selection: &Selection) -> Result<Located> {
        ensure!(!selection.is_adapter(), "it is an adapter, which goes with a model as `--lora {}`", self.id);
        let preview = self.configs(selection)?;
        let shapes_the_model =
            |name: &&String| *name == INDEX || PROCESSOR_FILES.contains(&name.as_str()) || is_pipeline_file(name);
        for name in selection.side_files.iter().filter(shapes_the_model) {
            if name.ends_with(".safetensors") {
                preview.add_header(&self.source, self.file(name)?)?;
            } else {
                preview.add_whole(&self.source, self.file(name)?)?;
            }
        }
        for name in &selection.weights {
            preview.add_header(&self.source, self.file(name)?)?;
        }
        Ok(Located { path: selection.path_in(&preview.folder), headers: Some(preview.into_root()) })
    }

    fn warn_of_adapters(&self, names: &[String], selection: &Selection) {
        let is_left = |name: &&String| beside::is_adapter(name) && !selection.weights.contains(name);
        if !selection.is_adapter()
            && let Some(warning) = beside::warning(&Vec::from_iter(names.iter().filter(is_left).cloned()))
        {
            hipc_dispatch::warn(format_args!("{}: {warning}", self.id.repository()));
        }
    }
}
