//! Finds the files that have most of a prompt. It reads names and heads, and no body.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::format::{Head, damaged};
use super::name::{Link, Name};
use super::owner::Answer;
use super::{Disk, LEAST_TOKENS};
use crate::state::{Extent, Kind, Marks, State};

/// The files that one prompt has tried in vain.
#[derive(Default)]
pub(crate) struct PassedOver(pub(super) HashSet<Name>);

/// A file, and the head that it must have.
pub(super) struct Entry {
    pub name: Name,
    pub head: Head,
}

/// The files from which a prompt can go on.
pub(crate) struct Route {
    /// Blocks from the start, and then one file of which the prompt may have only a part.
    pub(super) entries: Vec<Entry>,
    /// Of the sequence that they give.
    pub(super) marks: Marks,
}

/// What the disk has of a prompt.
#[derive(Default)]
pub(crate) struct Found {
    pub route: Option<Route>,
    /// The tokens that it shares with saved blocks, even if no sequence can go on from there.
    pub shared: usize,
}

/// The last file of a route.
struct Last {
    entry: Entry,
    /// How many of the prompt's tokens the route has.
    length: usize,
}

impl Disk {
    /// Gives a route only if that is worth reading for a prompt whose first `known` tokens are in memory.
    pub fn search(&mut self, state: &State, prompt: &[u32], known: usize, passed_over: &PassedOver) -> Found {
        let least = known + LEAST_TOKENS;
        let Answer::Known(owner) = self.hashing.answer(Duration::ZERO) else { return Found::default() };
        if prompt.len() < least {
            return Found::default();
        }
        let mut following = HashMap::<Link, Vec<Name>>::new();
        for name in self.folder.names() {
            if name.owner == owner && !passed_over.0.contains(&name) {
                following.entry(name.before).or_default().push(name);
            }
        }

        let mut entries = Vec::new();
        let mut before = Link::default();
        for tokens in prompt.chunks_exact(self.block_tokens) {
            let start = entries.len() * self.block_tokens;
            let end = start + tokens.len();
            let name = Name { owner, kind: Kind::Block, start, end, before, after: before.then(tokens) };
            if !following.get(&before).is_some_and(|names| names.contains(&name)) {
                break;
            }
            let extent = Extent { kind: Kind::Block, start, marks: Marks::at(end) };
            entries.push(Entry { name, head: Head { extent, tokens: tokens.to_vec() } });
            before = name.after;
        }
        let shared = entries.len() * self.block_tokens;

        // From the deepest block back, until a file follows with which the prompt can go on.
        loop {
            let mut names = following.remove(&before).unwrap_or_default();
            names.retain(|name| name.start == entries.len() * self.block_tokens);
            if let Some(Last { entry, length }) = self.best_of(&names, state, prompt, least) {
                let marks = entry.head.extent.marks.cut(length);
                entries.push(entry);
                return Found { route: Some(Route { entries, marks }), shared };
            }
            let Some(block) = entries.pop() else { return Found { route: None, shared } };
            before = block.name.before;
        }
    }

    /// Of files that start where the prompt has led, the one that takes it furthest, and at least to `least`.
    fn best_of(&self, names: &[Name], state: &State, prompt: &[u32], mut least: usize) -> Option<Last> {
        // How far each could take it, as its name tells.
        let mut reaches = Vec::new();
        for name in names {
            if name.end < least || (name.kind == Kind::Block && !state.blocks_suffice()) {
                continue;
            }
            if name.is_within(prompt) {
                reaches.push((name, name.end));
            } else if !state.shape.has_states {
                reaches.push((name, prompt.len().min(name.end - 1)));
            }
        }
        reaches.sort_by_key(|&(_, reach)| Reverse(reach));

        let mut best = None;
        for (&name, reach) in reaches {
            if reach < least {
                break;
            }
            let Some(head) = self.head(&name, state) else { continue };
            let common = head.tokens.iter().zip(&prompt[name.start..]).take_while(|(a, b)| a == b).count();
            let length = name.start + common;
            if length >= least && state.can_resume(head.extent, length) {
                best = Some(Last { entry: Entry { name, head }, length });
                least = length + 1;
            }
        }
        best
    }

    /// A file's head, if this model could have written it.
    fn head(&self, name: &Name, state: &State) -> Option<Head> {
        self.folder.read(name, |file| {
            // A point has less than a block, and what a drafter is behind.
            if name.end - name.start > 2 * self.block_tokens {
                return Err(damaged("its name has more tokens than any file"));
            }
            let head = Head::read(file, name)?;
            let marks = head.extent.marks;
            if !state.allows(marks) || marks.written < name.start {
                return Err(damaged(format!("no sequence of this model has {marks:?}")));
            }
            Ok(head)
        })
    }
}
