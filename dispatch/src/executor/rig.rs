//! One tape on a loaded model, with caches, states and a row table of its own, and every buffer open to the host.

use std::ops::Range;

use hipc_ir::table::Table;
use hipc_ir::tape::{Constant, Place, Type, Verified, Words};
use hipc_ir::{BufferId, DeviceId};

use super::{Executor, Launching, Staged, StateSize, TapeExecutor};
use crate::device::{Address, Device};
use crate::fit::Share;
use crate::{Probe, Result};

/// One tape under test. It replaces the executor's caches and states, so the executor must be furnished
/// again afterwards.
pub(crate) struct Rig<'a> {
    executor: &'a mut TapeExecutor,
    pub tape: &'a Verified,
    /// The card that is under test. It has the arena and the row table that can be read.
    pub card: DeviceId,
    size: StateSize,
}

impl<'a> Rig<'a> {
    pub fn new(executor: &'a mut TapeExecutor, tape: &'a Verified, card: DeviceId, size: StateSize) -> Result<Self> {
        let mut shares = Share::empty(&executor.compiler);
        Share::take_in(&mut shares, tape);
        executor.furnish(&shares, &size)?;
        let mut rig = Self { executor, tape, card, size };
        rig.set_launching(Launching::SERIAL)?;
        Ok(rig)
    }

    /// Binds the tape again. Its buffers stay where they are.
    pub fn set_launching(&mut self, launching: Launching) -> Result<()> {
        self.executor.set_launching(launching);
        self.executor.bind_all(vec![self.tape.clone()])
    }

    /// The bytes of a buffer, as far as its first `rows`. Weights count as empty.
    pub fn length(&self, id: BufferId, rows: usize) -> usize {
        let buffer = &self.tape.buffers[id];
        match buffer.ty {
            Type::Rows(ty) => rows.min(buffer.rows) * ty.row_bytes(),
            Type::Constant(Constant(words)) | Type::Words(Words(words)) => 4 * words,
            Type::Expanded(_) => buffer.bytes().unwrap_or(0) as usize,
            Type::Cache(cache) => self.size.pool_pages[cache.pool] * cache.page_bytes(),
            Type::State(state) => self.size.sequences * 4 * state.floats,
            Type::Matrix(_) => 0,
        }
    }

    /// The buffers that its launches use.
    pub fn buffers(&self) -> impl Iterator<Item = BufferId> + use<> {
        let lifetimes = self.tape.lifetimes().into_iter().enumerate();
        lifetimes.filter(|(_, life)| life.is_some()).map(|(id, _)| BufferId(id))
    }

    fn locate(&mut self, id: BufferId) -> (&mut dyn Device, Address) {
        let address = self.executor.bound[&self.tape.key].addresses[id.0];
        let device = self.tape.buffers[id].device;
        (&mut *self.executor.devices[device.0].device, address)
    }

    /// Waits for all earlier work. The buffer is one of [`Self::buffers`].
    pub fn read(&mut self, id: BufferId, rows: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.length(id, rows)];
        let (device, address) = self.locate(id);
        if !bytes.is_empty() {
            // SAFETY: the buffer was given that length when the tape was furnished and bound.
            unsafe { device.download(address, &mut bytes)? };
        }
        Ok(bytes)
    }

    /// The buffer is one of [`Self::buffers`], and no constant.
    pub fn write(&mut self, id: BufferId, bytes: &[u8]) -> Result<()> {
        assert!(
            bytes.len() <= self.length(id, usize::MAX) && !matches!(self.tape.buffers[id].place, Place::Constant(_))
        );
        let (device, address) = self.locate(id);
        // SAFETY: the buffer has that many bytes.
        unsafe { device.upload(address, bytes) }
    }

    /// These bytes of the GPU's arena.
    pub fn read_arena(&mut self, range: Range<u64>) -> Result<Vec<u8>> {
        let loaded = &mut self.executor.devices[self.card.0];
        let from = loaded.arena_at(&range);
        let mut bytes = vec![0; (range.end - range.start) as usize];
        // SAFETY: the arena has these bytes.
        unsafe { loaded.device.download(from, &mut bytes)? };
        Ok(bytes)
    }

    /// The bytes of these words in the GPU's row table.
    pub fn read_table(&mut self, words: Range<usize>) -> Result<Vec<u8>> {
        let loaded = &mut self.executor.devices[self.card.0];
        let from = loaded.table_at(&words);
        let mut bytes = vec![0; 4 * words.len()];
        // SAFETY: the table has these words.
        unsafe { loaded.device.download(from, &mut bytes)? };
        Ok(bytes)
    }

    /// Fills all scratch with NaN.
    pub fn spoil_arena(&mut self) -> Result<()> {
        self.executor.devices.iter_mut().try_for_each(|loaded| loaded.spoil_arena())
    }

    /// Gives the GPU a whole row table.
    pub fn set_table(&mut self, table: Table) -> Result<()> {
        self.executor.update(table, std::slice::from_ref(&(0..table.0.len())), &[])
    }

    /// Runs one launch, and waits for it.
    ///
    /// # Safety
    /// The GPU has this table, whose rows fit the tape's key and whose pages and sequences fit the rig's size. The
    /// launches before this one have run on it.
    pub unsafe fn launch(&mut self, at: usize, table: Table) -> Result<()> {
        // SAFETY: the caller vouches for the table.
        unsafe { self.executor.launch_one(self.tape.key, at, table)? };
        self.wait()
    }

    /// Runs the whole tape once for each of `forwards`, as a batch does, and waits for it. A forward is the table's front. Where
    /// several can be one graph, they wait in the table from the word `staging`.
    ///
    /// # Safety
    /// Each forward's rows fit the tape's key, and its pages and sequences fit the rig's size.
    pub unsafe fn run(&mut self, table: Table, forwards: &[Vec<u32>], staging: usize) -> Result<()> {
        let key = self.tape.key;
        let front = 0..Table::row_offset(key.rows);
        let place = |nth: usize| staging + nth * front.len()..staging + (nth + 1) * front.len();
        let staged = Vec::from_iter((0..forwards.len()).map(|nth| Staged { key, words: place(nth) }));
        let mut words = table.0.to_vec();
        if forwards.len() > 1 && self.executor.prepare_chain(&staged)? {
            words[front.clone()].fill(0);
            for (nth, forward) in forwards.iter().enumerate() {
                words[place(nth)].copy_from_slice(forward);
            }
            self.set_table(Table(&words))?;
            return self.executor.run_chain(0, &mut []);
        }
        self.set_table(table)?;
        for forward in forwards {
            words[front.clone()].copy_from_slice(forward);
            self.executor.update(Table(&words), std::slice::from_ref(&front), &[])?;
            self.executor.capture_library(key, Table(&words).header());
            self.executor.run(key, Table(&words), Probe::None)?;
            self.wait()?;
        }
        Ok(())
    }

    /// It fails for good once the GPU has crashed.
    pub fn wait(&mut self) -> Result<()> {
        self.executor.wait()
    }
}
