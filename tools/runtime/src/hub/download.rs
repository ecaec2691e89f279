//! Brings one file down whole, range by range, and goes on where a cut connection or an earlier run has left it.

use std::fs::File;
use std::io::{self, Read, Seek, Write};

use anyhow::{Result, bail, ensure};
use hipc_dispatch::Portion;
use sha2::{Digest, Sha256};

use super::client::{Client, Fault, MOST_TRIES, Part, RemoteFile, back_off};

/// The most that one request asks for. The Hub serves its largest files only in ranges.
const RANGE_BYTES: u64 = 1 << 30;

/// A file that is being filled, with a digest of all that it has.
struct Filling<'a> {
    remote: &'a RemoteFile,
    file: &'a mut File,
    bytes: u64,
    digest: Sha256,
}

impl Filling<'_> {
    fn empty(&mut self) -> io::Result<()> {
        self.bytes = 0;
        self.digest.reset();
        self.file.set_len(0)?;
        self.file.rewind()
    }

    /// Appends what arrives. A fault of the connection is given back, and one of the disk fails.
    fn append(&mut self, mut part: Part, show: &dyn Fn(Portion)) -> io::Result<Option<Fault>> {
        let total = self.remote.bytes;
        if part.start != self.bytes {
            self.empty()?;
        }
        let mut buffer = vec![0; 1 << 18];
        loop {
            let arrived = match part.bytes.read(&mut buffer) {
                Ok(0) => return Ok(None),
                Ok(count) => &buffer[..count],
                Err(error) => return Ok(Some(Fault::Passing(error.to_string()))),
            };
            if self.bytes + arrived.len() as u64 > total {
                self.empty()?;
                return Ok(Some(Fault::Passing("the answer is longer than the file that the Hub lists".into())));
            }
            self.file.write_all(arrived)?;
            self.digest.update(arrived);
            self.bytes += arrived.len() as u64;
            show(Portion { done: self.bytes, total });
        }
    }

    /// Fetches all that the file lacks, for as long as tries bring something new.
    fn fill(&mut self, client: &Client, commit: &str, show: &dyn Fn(Portion)) -> Result<()> {
        let total = self.remote.bytes;
        let mut furthest = self.bytes;
        let mut vain_tries = 0;
        while self.bytes < total {
            // Only a digest could show that two parts do not belong together, so a small file comes in one.
            if !self.remote.is_large {
                self.empty()?;
            }
            let fault = match client.part(commit, self.remote, self.bytes..total.min(self.bytes + RANGE_BYTES)) {
                Ok(part) => self.append(part, show)?,
                Err(fault @ Fault::Passing(_)) => Some(fault),
                Err(lasting) => bail!(lasting),
            };
            if self.bytes > furthest {
                furthest = self.bytes;
                vain_tries = 0;
                continue;
            }
            vain_tries += 1;
            if vain_tries == MOST_TRIES {
                let cause = fault.map_or("the Hub sends no more".into(), |fault| fault.to_string());
                let message = format!("{cause}, after {} of {total} bytes", self.bytes);
                bail!(Fault::Passing(message));
            }
            back_off(vain_tries);
        }
        Ok(())
    }

    /// Empties a whole file whose digest is wrong, and says whether it was right.
    fn keep_if_right(&mut self) -> io::Result<bool> {
        let is_right = !self.remote.is_large || format!("{:x}", self.digest.clone().finalize()) == self.remote.blob;
        if !is_right {
            self.empty()?;
        }
        Ok(is_right)
    }
}

/// `file` has what an earlier run left of `remote`, or nothing. On success it has all of it.
pub(super) fn complete(
    client: &Client,
    commit: &str,
    remote: &RemoteFile,
    file: &mut File,
    show: &dyn Fn(Portion),
) -> Result<()> {
    let mut digest = Sha256::new();
    let left = io::copy(file, &mut digest)?;
    let mut filling = Filling { remote, file, bytes: left, digest };
    if remote.is_large && (1..=remote.bytes).contains(&left) {
        filling.fill(client, commit, show)?;
        if filling.keep_if_right()? {
            return Ok(());
        }
    }
    filling.empty()?;
    filling.fill(client, commit, show)?;
    ensure!(filling.keep_if_right()?, "its bytes do not have the SHA-256 that the Hub lists, so they were dropped");
    Ok(())
}
