//! Brings one file down whole, range by range, and goes on where a cut connection or an earlier run has left it.

use std::fs::File;
use std::io::{self, Read, Seek, Write};

use anyhow::{Result, bail, ensure};
use hipc_dispatch::Portion;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::client::{Client, Fault, MOST_TRIES, Part, RemoteFile, back_off};

/// The most that one request asks for. The Hub serves its largest files only in ranges.
const RANGE_BYTES: u64 = 1 << 30;

/// A mirror may list weights as git lists a small file, so the size counts too.
fn is_worth_resuming(remote: &RemoteFile) -> bool {
    remote.is_large || remote.bytes > 1 << 20
}

/// The digest that gives a file's contents their id on the Hub, as far as it has been fed.
enum Checksum {
    /// Of a large file's bytes.
    Sha256(Sha256),
    /// Git's, of a short header and the bytes.
    Blob(Sha1),
}

impl Checksum {
    fn start(remote: &RemoteFile) -> Self {
        // Git's own ids are as long as a SHA-1.
        if remote.is_large || remote.blob.len() != 2 * Sha1::output_size() {
            return Self::Sha256(Sha256::new());
        }
        Self::Blob(Sha1::new_with_prefix(format!("blob {}\0", remote.bytes)))
    }

    fn input(&mut self) -> &mut dyn Write {
        match self {
            Self::Sha256(digest) => digest,
            Self::Blob(digest) => digest,
        }
    }

    fn name(&self) -> &'static str {
        match self {
            Self::Sha256(_) => "SHA-256",
            Self::Blob(_) => "git id",
        }
    }

    fn hex(&self) -> String {
        match self {
            Self::Sha256(digest) => format!("{:x}", digest.clone().finalize()),
            Self::Blob(digest) => format!("{:x}", digest.clone().finalize()),
        }
    }
}

/// A file that is being filled, with a digest of all that it has.
struct Filling<'a> {
    remote: &'a RemoteFile,
    file: &'a mut File,
    bytes: u64,
    digest: Checksum,
}

impl Filling<'_> {
    fn empty(&mut self) -> io::Result<()> {
        self.bytes = 0;
        self.digest = Checksum::start(self.remote);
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
            self.digest.input().write_all(arrived)?;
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
            // A small file comes in one part, so a wrong answer that was cut short spoils no later try.
            if !is_worth_resuming(self.remote) {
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
        let is_right = self.digest.hex().eq_ignore_ascii_case(&self.remote.blob);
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
    let mut digest = Checksum::start(remote);
    let left = io::copy(file, digest.input())?;
    let mut filling = Filling { remote, file, bytes: left, digest };
    if is_worth_resuming(remote) && (1..=remote.bytes).contains(&left) {
        filling.fill(client, commit, show)?;
        if filling.keep_if_right()? {
            return Ok(());
        }
    }
    filling.empty()?;
    filling.fill(client, commit, show)?;
    let checksum = filling.digest.name();
    ensure!(filling.keep_if_right()?, "its bytes do not have the {checksum} that the Hub lists, so they were dropped");
    Ok(())
}
