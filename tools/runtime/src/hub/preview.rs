//! A temporary copy of a model that has its configs and its headers, and holes where its weights would be.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use hipc_arch::HeaderLength;
use hipc_files::Temporary;
use tempfile::TempDir;

use super::cache::{self, Cache};
use super::client::{Client, Fault, MOST_TRIES, RemoteFile, back_off};
use super::download;

/// What the first request for a header asks for. A small file comes whole.
const FIRST_BYTES: u64 = 64 << 10;
/// Far above the header of any published file.
const LARGEST_HEADER: u64 = 1 << 30;

/// The copy, which is removed when this is dropped.
pub(super) struct Preview {
    root: Temporary<TempDir>,
    /// Inside the root, and named as the repository is, since messages show it.
    pub folder: PathBuf,
}

/// Where the files of a preview come from.
pub(super) struct Source<'a> {
    pub client: &'a Client,
    pub cache: &'a Cache,
    pub commit: &'a str,
}

impl Preview {
    pub fn new(repository: &str) -> Result<Self> {
        let root = Temporary::new(|| tempfile::Builder::new().prefix("hipc-headers-").tempdir());
        let root = root.context("cannot make a temporary folder")?;
        Ok(Self { folder: root.path().join(repository), root })
    }

    pub fn into_root(self) -> Temporary<TempDir> {
        self.root
    }

    /// Adds a file with all its bytes, and gives its path.
    pub fn add_whole(&self, source: &Source, remote: &RemoteFile) -> Result<PathBuf> {
        self.add(source, remote, |file| download::complete(source.client, source.commit, remote, file, &|_| {}))
    }

    /// Adds a file of weights that has its true size, and its header alone.
    pub fn add_header(&self, source: &Source, remote: &RemoteFile) -> Result<PathBuf> {
        self.add(source, remote, |file| {
            file.write_all(&header(source, remote)?)?;
            Ok(file.set_len(remote.bytes)?)
        })
    }

    /// A file that the cache has is linked, so that an edit which the user has made to it counts.
    fn add(&self, source: &Source, remote: &RemoteFile, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<PathBuf> {
        let add = || -> Result<PathBuf> {
            let cached = source.cache.place_of(source.commit, remote)?;
            let path = self.folder.join(&remote.path);
            if path.exists() {
                return Ok(path);
            }
            if cached.exists() {
                link(&cached, &path).with_context(|| format!("cannot write {}", path.display()))?;
            } else {
                fill(&mut cache::open(&path)?)?;
            }
            Ok(path)
        };
        add().with_context(|| format!("cannot download {}", remote.path))
    }
}

fn link(target: &Path, path: &Path) -> io::Result<()> {
    fs::create_dir_all(path.with_file_name(""))?;
    std::os::unix::fs::symlink(std::path::absolute(target)?, path)
}

/// The start of a file, as far as its header reaches or somewhat further.
fn header(source: &Source, remote: &RemoteFile) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    let mut wanted = FIRST_BYTES;
    loop {
        extend(source, remote, &mut start, wanted.min(remote.bytes))?;
        let had = start.len() as u64;
        wanted = match HeaderLength::of(&start) {
            HeaderLength::Known(length) => length,
            HeaderLength::Longer => 4 * had,
        };
        // The reader of the file says what is wrong with a header that has no end.
        if wanted <= had || had == remote.bytes || wanted > LARGEST_HEADER {
            return Ok(start);
        }
    }
}

/// Makes `start` the file's first `length` bytes.
fn extend(source: &Source, remote: &RemoteFile, start: &mut Vec<u8>, length: u64) -> Result<()> {
    let mut failed = 0;
    while (start.len() as u64) < length {
        let had = start.len();
        let fault = match source.client.part(source.commit, remote, had as u64..length) {
            Ok(part) => {
                start.truncate(part.start as usize);
                let read = part.bytes.take(length - part.start).read_to_end(start);
                Fault::Passing(read.map_or_else(|error| error.to_string(), |_| "the Hub sends no more".into()))
            }
            Err(fault @ Fault::Passing(_)) => fault,
            Err(lasting) => bail!(lasting),
        };
        if start.len() <= had {
            failed += 1;
            if failed == MOST_TRIES {
                bail!(fault);
            }
            back_off(failed);
        }
    }
    Ok(())
}
