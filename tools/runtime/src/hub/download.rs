//! Brings one file down whole, range by range, and goes on where a cut connection or an earlier run has left it.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::time::Duration;

use anyhow::{Result, bail};
use hipc_dispatch::Portion;
use sha2::{Digest, Sha256};

use super::client::{Client, Fault, Part, RemoteFile};

/// The most that one request asks for. The Hub serves its largest files only in ranges.
const RANGE_BYTES: u64 = 1 << 30;
/// Tries in a row that may bring nothing new, and the wait after the first. Each later wait is twice as long.
const MOST_TRIES: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_millis(250);

/// A file that is being filled, with a digest of all that it has.
struct Filling<'a> {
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

    /// Appends what arrives, up to a length of `total`. A fault of the connection is given back, and one of the disk fails.
    fn append(&mut self, part: Part, total: u64, show: &dyn Fn(Portion)) -> io::Result<Option<Fault>> {
        if part.start != self.bytes {
            self.empty()?;
        }
        let mut source = part.bytes.take(total - self.bytes);
        let mut buffer = vec![0; 1 << 18];
        loop {
            let arrived = match source.read(&mut buffer) {
                Ok(0) => return Ok(None),
                Ok(count) => &buffer[..count],
                Err(error) => return Ok(Some(Fault::Passing(error.to_string()))),
            };
            self.file.write_all(arrived)?;
            self.digest.update(arrived);
            self.bytes += arrived.len() as u64;
            show(Portion { done: self.bytes, total });
        }
    }
}

/// `file` has any start of `remote`, or nothing. On success it has all of it.
pub(super) fn complete(
    client: &Client,
    commit: &str,
    remote: &RemoteFile,
    file: &mut File,
    show: &dyn Fn(Portion),
) -> Result<()> {
    let total = remote.bytes;
    let mut digest = Sha256::new();
    let bytes = io::copy(file, &mut digest)?;
    let mut filling = Filling { file, bytes, digest };
    if filling.bytes > total {
        filling.empty()?;
    }
    let mut furthest = filling.bytes;
    let mut vain_tries = 0;
    while filling.bytes < total {
        let fault = match client.part(commit, remote, filling.bytes..total.min(filling.bytes + RANGE_BYTES)) {
            Ok(part) => filling.append(part, total, show)?,
            Err(Fault::Denied(status)) => bail!("it needs a token in HF_TOKEN and its licence accepted ({status})"),
            Err(fault) => Some(fault),
        };
        if filling.bytes > furthest {
            furthest = filling.bytes;
            vain_tries = 0;
            continue;
        }
        vain_tries += 1;
        if vain_tries == MOST_TRIES {
            let cause = fault.map_or("the Hub sends no more".into(), |fault| fault.to_string());
            bail!("{cause}, after {} of {total} bytes. Another run will go on from there", filling.bytes);
        }
        std::thread::sleep(FIRST_WAIT * (1 << (vain_tries - 1)));
    }
    if remote.is_large && format!("{:x}", filling.digest.clone().finalize()) != remote.blob {
        filling.empty()?;
        bail!("its bytes do not have the SHA-256 that the Hub lists, so they were dropped");
    }
    Ok(())
}
