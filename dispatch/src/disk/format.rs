//! The bytes of a file. Numbers are little-endian.
//!
//! ```text
//! head:      "hipc-kv\n"  version  start  length  written  target taken in  drafter taken in  token...   (u32 each)
//! body:      the extent's pages, pool by pool, and then its states, as the devices hold them
//! checksum:  XXH3-128 of the file's name, its head and its body
//! ```
//!
//! No length is read from a file: its name gives the count of tokens, and the model gives the size of the body.

use std::fs::File;
use std::io::{self, ErrorKind, Read};

use twox_hash::XxHash3_128;

use super::name::Name;
use crate::state::{Extent, Marks};

/// It must rise with any change to these bytes, the layout of a page or of a state among them. It is a part of each owner,
/// so releases that differ in it can share a folder.
pub(super) const VERSION: u32 = 1;

const MAGIC: &[u8; 8] = b"hipc-kv\n";
/// The words between the magic and the tokens.
const FIXED_WORDS: usize = 6;
const CHECKSUM_BYTES: usize = 16;

/// What a file says of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Head {
    pub extent: Extent,
    /// Those of the extent alone.
    pub tokens: Vec<u32>,
}

fn head_bytes(tokens: usize) -> usize {
    MAGIC.len() + 4 * (FIXED_WORDS + tokens)
}

/// The size of a file.
pub(super) fn file_bytes(name: &Name, body_bytes: usize) -> usize {
    head_bytes(name.end - name.start) + body_bytes + CHECKSUM_BYTES
}

/// What a file must end with, if `contents` are its head and its body.
pub(super) fn checksum(name: &Name, contents: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let mut hasher = XxHash3_128::new();
    hasher.write(name.to_string().as_bytes());
    hasher.write(contents);
    hasher.finish_128().to_le_bytes()
}

/// The error for a file that will never be of use.
pub(super) fn damaged(cause: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, cause.into())
}

impl Head {
    pub fn to_bytes(&self) -> Vec<u8> {
        let Extent { start, marks: Marks { length, written, target_taken_in, drafter_taken_in }, .. } = self.extent;
        let positions = [start, length, written, target_taken_in, drafter_taken_in].map(|position| position as u32);
        let words = [VERSION].into_iter().chain(positions).chain(self.tokens.iter().copied());
        MAGIC.iter().copied().chain(words.flat_map(u32::to_le_bytes)).collect()
    }

    /// Reads a head alone, which no checksum has yet vouched for. The caller has bounded the name's count of tokens.
    pub fn read(mut file: File, name: &Name) -> io::Result<Self> {
        let mut bytes = vec![0; head_bytes(name.end - name.start)];
        if file.metadata()?.len() < bytes.len() as u64 {
            return Err(damaged("it ends within its head"));
        }
        file.read_exact(&mut bytes)?;
        Self::parse(&bytes, name)
    }

    /// `bytes` are as many as the name's head has.
    fn parse(bytes: &[u8], name: &Name) -> io::Result<Self> {
        let words = bytes.strip_prefix(MAGIC).ok_or_else(|| damaged("it does not start as a saved prefix does"))?;
        let mut words = Vec::from_iter(words.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)));
        let tokens = words.split_off(FIXED_WORDS);
        let [version, start, length, written, target_taken_in, drafter_taken_in] =
            std::array::from_fn::<_, FIXED_WORDS, _>(|at| words[at] as usize);
        if version != VERSION as usize {
            return Err(damaged(format!("its version is {version}, and not {VERSION}")));
        }
        if start != name.start || length != name.end {
            return Err(damaged(format!("it has the positions from {start} to {length}, and its name has others")));
        }
        if name.before.then(&tokens) != name.after {
            return Err(damaged("its tokens are not those that its name stands for"));
        }
        let marks = Marks { length, written, target_taken_in, drafter_taken_in };
        Ok(Self { extent: Extent { kind: name.kind, start, marks }, tokens })
    }

    /// Reads a whole file into `buffer`, and gives its body if it is sound and has this head.
    pub fn read_body<'a>(
        &self,
        mut file: File,
        name: &Name,
        body_bytes: usize,
        buffer: &'a mut Vec<u8>,
    ) -> io::Result<&'a [u8]> {
        let expected = file_bytes(name, body_bytes);
        let found = file.metadata()?.len();
        if found != expected as u64 {
            return Err(damaged(format!("it has {found} bytes, and not {expected}")));
        }
        buffer.resize(expected, 0);
        file.read_exact(buffer)?;
        let (contents, ending) = buffer.split_at(expected - CHECKSUM_BYTES);
        let (head, body) = contents.split_at(contents.len() - body_bytes);
        if Self::parse(head, name)? != *self {
            return Err(damaged("its head is not the one that its name stands for"));
        }
        if ending != checksum(name, contents) {
            return Err(damaged("its checksum is wrong"));
        }
        Ok(body)
    }
}
