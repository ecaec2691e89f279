//! What runs the forwards of a batch: the reference, tapes on devices, or several ranks of those.

mod bound;
mod crew;
mod graphs;
mod launching;
mod loaded;
mod ranks;
mod reference;
mod rig;
mod tapes;

use std::ops::Range;

pub(crate) use crew::{Crew, Hand};
use hipc_ir::table::Table;
use hipc_ir::tape::Key;
use hipc_kernels::cuda::Tuning;
pub(crate) use launching::Launching;
pub(crate) use ranks::Ranks;
pub(crate) use reference::{Reference, dot};
pub use reference::{lens, recurrence_step};
pub(crate) use rig::Rig;
pub(crate) use tapes::TapeExecutor;

use crate::state::{Bank, Fork, FreshPage, Slot};
use crate::{Probe, Result};

/// How much a device keeps for sequences.
#[derive(Clone)]
pub(crate) struct StateSize {
    pub table_words: usize,
    pub pool_pages: Vec<usize>,
    pub sequences: usize,
}

/// What the host may read of a forward.
#[derive(Clone, Copy)]
pub(crate) enum Output {
    Tokens,
    Logits,
    Hidden(usize),
}

/// A forward whose header and rows wait in these words of the table, to be copied to its front.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Staged {
    pub key: Key,
    pub words: Range<usize>,
}

/// Runs forwards of one model, and keeps its sequences' caches and states.
pub(crate) trait Executor {
    /// Does all that can fail before forwards with these keys run, while the sequences are still unchanged.
    fn prepare(&mut self, keys: &[Key]) -> Result<()>;

    /// The keys that need no more preparing.
    fn ready_keys(&self) -> Vec<Key>;

    /// Captures prepared forwards as one graph, in which each takes its tokens from those before. Says whether it could.
    fn prepare_chain(&mut self, forwards: &[Staged]) -> Result<bool>;

    /// Tells it which words of the table have changed, and which pages have just been taken.
    fn update(&mut self, table: Table, changed: &[Range<usize>], fresh: &[FreshPage]) -> Result<()>;

    /// Runs a prepared forward, whose rows are at the front of the table.
    fn run(&mut self, key: Key, table: Table, probe: Probe) -> Result<()>;

    /// Runs the chain that was prepared last, waits for it, and reads the table from the word `at` into `out`.
    fn run_chain(&mut self, at: usize, out: &mut [u32]) -> Result<()>;

    /// The main device's, if that is a GPU.
    fn tuning(&self) -> Option<Tuning>;

    /// Afterwards, every forward must be prepared again. The sequences stay as they are.
    fn tune(&mut self, tuning: Tuning);

    /// As `Device` measures them, if one device does all the work.
    fn bandwidth(&mut self) -> Result<Option<f64>>;

    fn peak(&self, integers: bool) -> Option<f64>;

    /// Whether every later forward will fail, where a new executor's might not.
    fn has_given_up(&self) -> bool;

    /// Copies what a new sequence cannot share with the one that it starts from.
    fn fork(&mut self, fork: &Fork) -> Result<()>;

    /// All that the contents of its slots may depend on, but for the tapes and the weights. An executor that has no slots
    /// gives an error, and the next three are then never called.
    fn identity(&self) -> Result<String>;

    /// The size of each slot of a bank, on all devices together.
    fn slot_bytes(&self, bank: Bank) -> usize;

    /// Copies a slot into `out`, which has its size.
    fn download(&mut self, slot: Slot, out: &mut [u8]) -> Result<()>;

    /// Fills a slot with what a download from its bank gave.
    fn upload(&mut self, slot: Slot, bytes: &[u8]) -> Result<()>;

    /// Fills `out` from the last forward's output, from the table's first row on.
    fn read(&mut self, output: Output, out: &mut [u32]) -> Result<()>;
}
