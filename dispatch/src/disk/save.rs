//! Copies a saved prefix from the devices to the writer, a file at a time.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use super::format::{Head, file_bytes};
use super::name::{Link, Name, Owner};
use super::owner::Answer;
use super::writer::Task;
use super::{Disk, LEAST_TOKENS, body_bytes};
use crate::state::{Extent, Kind, Marks};
use crate::{Engine, Result, Sequence, size, warn};

/// What the disk still lacks of one saved prefix.
pub(crate) enum Backlog {
    Unknown,
    /// These files, unless the folder has them already. All get the same date.
    Files {
        names: VecDeque<Name>,
        used: SystemTime,
    },
    Nothing,
}

/// The extent that a name stands for, in a sequence with these marks.
fn extent_of(name: &Name, marks: Marks) -> Extent {
    let marks = if name.kind == Kind::Block { Marks::at(name.end) } else { marks };
    Extent { kind: name.kind, start: name.start, marks }
}

impl Disk {
    /// Takes the next step of saving a sequence, which no longer changes. Gives the bytes that it has copied, or nothing
    /// if it must wait for the writer or the hashing.
    pub fn save(&mut self, engine: &mut Engine, sequence: &Sequence, backlog: &mut Backlog) -> Option<usize> {
        let answer = self.hashing.answer(Duration::ZERO);
        if engine.length(sequence) < LEAST_TOKENS || answer == Answer::Failed {
            *backlog = Backlog::Nothing;
            return Some(0);
        }
        let Answer::Known(owner) = answer else { return None };
        if !self.writer.has_room() {
            return None;
        }
        let Backlog::Files { names, used } = backlog else {
            *backlog = self.plan(engine, sequence, owner);
            return Some(0);
        };
        let used = *used;
        let Some(name) = names.pop_front() else {
            *backlog = Backlog::Nothing;
            return Some(0);
        };
        if self.writer.will_write(&name) || self.folder.has(&name) {
            return Some(0);
        }
        match contents(engine, sequence, &name) {
            Ok(contents) => {
                let bytes = contents.len();
                self.writer.send(Task::Write { name, contents, used });
                Some(bytes)
            }
            Err(error) => {
                warn(format_args!("a prefix is not kept on disk: {error}"));
                *backlog = Backlog::Nothing;
                Some(0)
            }
        }
    }

    /// Lists a sequence's files, and has those that exist marked as used, so that the others do not displace them.
    fn plan(&mut self, engine: &Engine, sequence: &Sequence, owner: Owner) -> Backlog {
        let mut names = self.chain(engine, sequence, owner);
        let marks = engine.state.marks(sequence.0);
        let mut total = 0;
        let fits = |name: &&Name| {
            total += file_bytes(name, body_bytes(engine, extent_of(name, marks))) as u64;
            total <= self.folder.most_bytes()
        };
        let fitting = names.iter().take_while(fits).count();
        if fitting < names.len() {
            tracing::info!("a prefix of {} tokens is larger than {}", marks.length, size(self.folder.most_bytes()));
            // Where a sequence needs its point, the blocks alone would only displace what is of use.
            names.truncate(if engine.state.blocks_suffice() { fitting } else { 0 });
        }
        let used = SystemTime::now();
        self.writer.send(Task::Touch { names: names.clone(), used });
        Backlog::Files { names: names.into(), used }
    }

    /// The names of a sequence's files, from its start.
    fn chain(&self, engine: &Engine, sequence: &Sequence, owner: Owner) -> Vec<Name> {
        let marks = engine.state.marks(sequence.0);
        let tokens = engine.tokens(sequence);
        let mut names = Vec::new();
        let mut start = 0;
        let mut before = Link::default();
        for block in tokens[..marks.written].chunks_exact(self.block_tokens) {
            let end = start + block.len();
            let after = before.then(block);
            names.push(Name { owner, kind: Kind::Block, start, end, before, after });
            start = end;
            before = after;
        }
        let end = marks.length;
        if start < end || !engine.state.blocks_suffice() {
            names.push(Name { owner, kind: Kind::Point, start, end, before, after: before.then(&tokens[start..end]) });
        }
        names
    }
}

/// The head and the body of one of a sequence's files.
fn contents(engine: &mut Engine, sequence: &Sequence, name: &Name) -> Result<Vec<u8>> {
    let extent = extent_of(name, engine.state.marks(sequence.0));
    let head = Head { extent, tokens: engine.tokens(sequence)[name.start..name.end].to_vec() }.to_bytes();
    let mut contents = vec![0; head.len() + body_bytes(engine, extent)];
    contents[..head.len()].copy_from_slice(&head);
    let mut at = head.len();
    for part in engine.state.parts(extent) {
        let slot = engine.state.slot(sequence.0, part).expect("a sequence has the parts of its own extents");
        let bytes = engine.executor.slot_bytes(part.bank);
        engine.executor.download(slot, &mut contents[at..][..bytes])?;
        at += bytes;
    }
    Ok(contents)
}
