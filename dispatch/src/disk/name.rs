//! The names of the files. A name says whose a file is and which tokens lead to it, so a listing is all the index there is.

use std::fmt;

use sha2::{Digest, Sha256};

use crate::state::Kind;

/// A digest of a sequence's tokens from its start, taken block by block. The default is that of no tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Link(u128);

impl Link {
    /// Of the same sequence with more tokens. Clients choose those, so the hash must resist collisions.
    pub fn then(self, tokens: &[u32]) -> Self {
        let digest = Sha256::new().chain_update(self.0.to_le_bytes()).chain_update(bytemuck::cast_slice(tokens));
        Self(u128::from_le_bytes(digest.finalize().as_chunks().0[0]))
    }
}

/// A digest of all that a file's contents depend on, but for its tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Owner(pub u128);

/// Names the file with one extent of a sequence. Every version of the format has such names, so all share one size limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Name {
    pub owner: Owner,
    pub kind: Kind,
    pub start: usize,
    pub end: usize,
    /// Of the tokens up to `start`.
    pub before: Link,
    /// Of those up to `end`.
    pub after: Link,
}

impl Name {
    /// Takes only what a name prints as.
    pub fn parse(text: &str) -> Option<Self> {
        let (stem, ending) = text.split_once('.')?;
        let ["hipc", owner, start, end, before, after] = Vec::from_iter(stem.split('-'))[..] else { return None };
        let digest = |digits| u128::from_str_radix(digits, 16).ok();
        let position = |digits: &str| digits.parse::<u32>().ok().map(|position| position as usize);
        let name = Self {
            owner: Owner(digest(owner)?),
            kind: if ending == "block" { Kind::Block } else { Kind::Point },
            start: position(start)?,
            end: position(end)?,
            before: Link(digest(before)?),
            after: Link(digest(after)?),
        };
        (name.start <= name.end && name.to_string() == text).then_some(name)
    }

    /// Whether a prompt that leads to the file has all of its tokens.
    pub fn is_within(&self, prompt: &[u32]) -> bool {
        prompt.get(self.start..self.end).is_some_and(|tokens| self.before.then(tokens) == self.after)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { owner: Owner(owner), kind, start, end, before: Link(before), after: Link(after) } = self;
        let ending = match kind {
            Kind::Block => "block",
            Kind::Point => "point",
        };
        write!(f, "hipc-{owner:032x}-{start}-{end}-{before:032x}-{after:032x}.{ending}")
    }
}
