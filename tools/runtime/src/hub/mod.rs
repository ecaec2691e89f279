//! Checkpoints on the Hugging Face Hub, through the standard cache and token.
//!
//! It speaks the Hub's plain HTTP interface, and keeps files where Hugging Face's own clients keep them, so that each
//! finds what the other has fetched.

mod cache;
mod client;
mod download;
mod proxy;
mod select;

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use cache::Cache;
pub use cache::folder as cache_folder;
use client::{Client, Fault, Listing, MOST_TRIES};
use hipc_arch::beside;
use hipc_dispatch::Portion;
pub(crate) use select::Id;

use crate::progress::Activity;

/// Whether one of the standard switches of the Hub's clients is on.
fn is_set(variable: &str) -> bool {
    std::env::var(variable).is_ok_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

/// Downloads what is not in the cache, and gives the path to open. With no network, the cache alone serves.
pub(crate) fn fetch(id: &Id, progress: &dyn Fn(Activity, Portion)) -> Result<PathBuf> {
    let cache = Cache::of(id);
    if is_set("HF_HUB_OFFLINE") {
        return cached(id, &cache, "HF_HUB_OFFLINE is set");
    }
    let client = Client::new(id);
    // With the model in the cache, a user who is offline does not wait for more tries.
    let earlier = cached(id, &cache, "").ok();
    let tries = if earlier.is_some() { 1 } else { MOST_TRIES };
    let listing = match client.list(tries) {
        Ok(listing) => listing,
        Err(Fault::Passing(cause)) => return cached(id, &cache, &cause),
        Err(Fault::Proxy(cause)) => {
            let path = cached(id, &cache, &cause)?;
            hipc_dispatch::warn(format_args!("{cause}. The version in the cache is used"));
            return Ok(path);
        }
        Err(fault @ Fault::Denied(_)) => bail!("the Hub has no such model, or {fault}"),
        Err(Fault::Absent) => bail!("the Hub has no such model, or it needs a token in HF_TOKEN (404 Not Found)"),
    };
    let is_new_commit = cache.newest() != Some(cache.snapshot(&listing.commit));
    let error = match download_snapshot(id, &client, &cache, listing, progress) {
        Ok(path) => return Ok(path),
        Err(error) => error,
    };
    let is_passing = matches!(error.downcast_ref(), Some(Fault::Passing(_)));
    if is_passing
        && is_new_commit
        && let Some(path) = earlier
    {
        hipc_dispatch::warn(format_args!("{error:#}. The earlier version in the cache is used"));
        return Ok(path);
    }
    Err(error)
}

/// Brings down the files that the id names. Only when all are there does their snapshot become the newest.
fn download_snapshot(
    id: &Id,
    client: &Client,
    cache: &Cache,
    listing: Listing,
    progress: &dyn Fn(Activity, Portion),
) -> Result<PathBuf> {
    let Listing { commit, files } = listing;
    let names = Vec::from_iter(files.iter().map(|file| file.path.clone()));
    let selection = id.select(&names)?;
    for file in files.iter().filter(|file| selection.files.contains(&file.path.as_str())) {
        let show = |portion| progress(Activity::Downloading(&file.path), portion);
        let fetched = cache.keep(&commit, file, |part| download::complete(client, &commit, file, part, &show));
        fetched.with_context(|| format!("cannot download {}", file.path))?;
    }
    cache.set_newest(&commit)?;
    let is_left = |name: &String| !selection.files.contains(&name.as_str()) && beside::is_adapter(name);
    if let Some(warning) = beside::warning(&Vec::from_iter(names.iter().filter(|name| is_left(name)).cloned())) {
        hipc_dispatch::warn(format_args!("{}/{}: {warning}", id.owner, id.name));
    }
    Ok(selection.path_in(cache.snapshot(&commit)))
}

/// `why` says why the Hub is not asked.
fn cached(id: &Id, cache: &Cache, why: &str) -> Result<PathBuf> {
    let absent = || format!("it is not in the cache, and the Hub cannot be reached: {why}");
    let snapshot = cache.newest().with_context(absent)?;
    let names = cache::files_under(&snapshot);
    Ok(id.select(&names).with_context(absent)?.path_in(snapshot))
}
