//! Saved prefixes on disk, which outlast the process.
//!
//! A prefix is a chain of files. *Blocks* have the pages of a fixed count of tokens, and are shared by all prefixes that
//! start alike, so a conversation's next turn writes only what it adds. A *point* ends the chain, with the last pages, the
//! windows and the states. No failure of the disk fails a request: what cannot be read is computed again.

mod folder;
mod format;
mod load;
mod name;
mod owner;
mod save;
mod search;
mod writer;

use std::time::{Duration, Instant};

pub use folder::PrefixFolder;
use name::Name;
use owner::{Answer, Hashing};
pub(crate) use save::Backlog;
pub(crate) use search::{PassedOver, Route};
use writer::{Task, Writer};

use crate::state::Extent;
use crate::{Engine, Error, Result};

/// A prefix with fewer tokens is not written, and the disk is not read to spare a prompt fewer. A block has at least
/// as many.
const LEAST_TOKENS: usize = 256;
/// After this long, prompts no longer wait for the weights to be hashed.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// One model's use of a [`PrefixFolder`].
pub(crate) struct Disk {
    folder: PrefixFolder,
    block_tokens: usize,
    hashing: Hashing,
    started: Instant,
    /// The first file of each chain that the folder had at the start, whoever owns it.
    first_files: Vec<Name>,
    writer: Writer,
}

impl Disk {
    /// Returns at once. The hashing and the tidying go on in the background.
    pub fn start(folder: PrefixFolder, engine: &Engine) -> Result<Self> {
        let block_tokens = engine.state.block_tokens(LEAST_TOKENS);
        let hashing = Hashing::start(engine, block_tokens)?;
        let first_files = folder.names().filter(|name| name.start == 0).collect();
        let mut writer = Writer::start(folder.clone())
            .map_err(|error| Error::Device(format!("cannot start the thread that writes prefixes: {error}")))?;
        writer.send(Task::Tidy);
        Ok(Self { folder, block_tokens, hashing, started: Instant::now(), first_files, writer })
    }

    /// Whether a prompt had better wait: some model may have saved its start, and it is not yet known whether that is this
    /// one. It waits for no longer than `patience` to learn that.
    pub fn holds_back(&mut self, prompt: &[u32], patience: Duration) -> bool {
        if self.hashing.answer(Duration::ZERO) != Answer::NotYet || self.started.elapsed() > LONGEST_WAIT {
            return false;
        }
        // A part of a longer file may be worth reading, and its name does not tell whether the prompt has that.
        let may_help = |name: &Name| name.end > LEAST_TOKENS || name.is_within(prompt);
        let may_be_saved = prompt.len() >= LEAST_TOKENS && self.first_files.iter().any(may_help);
        may_be_saved && self.hashing.answer(patience) == Answer::NotYet
    }

    /// Whether the folder has all that was meant for it.
    pub fn is_idle(&mut self) -> bool {
        self.writer.is_idle()
    }
}

/// The size of an extent's pages and states.
fn body_bytes(engine: &Engine, extent: Extent) -> usize {
    engine.state.parts(extent).iter().map(|part| engine.executor.slot_bytes(part.bank)).sum()
}
