//! The scheduler's use of the disk: saved prefixes go there between batches, and a prompt may start from there.

use std::time::Duration;

use super::Scheduler;
use super::admission::Opened;
use super::prefixes::Saved;
use crate::disk::{Disk, PassedOver, Route};
use crate::{PrefixFolder, Result, Sequence};

/// Between two batches, no further file is copied from the devices once so many bytes have been.
const BYTES_PER_BATCH: usize = 16 << 20;
/// How long a scheduler with nothing to run waits for the disk, before its caller may look for other work.
const TICK: Duration = Duration::from_millis(2);

/// What has come of reading a route.
enum Loaded {
    Whole,
    /// Another route may do.
    BadFile,
    NoRoom,
}

impl Scheduler {
    /// From now on, saved prefixes are also written to the folder, and prompts start from what it has for this model.
    /// Whenever the scheduler is idle, its caller must call [`Self::write_back`].
    pub fn keep_prefixes_in(&mut self, folder: PrefixFolder) -> Result<()> {
        self.disk = Some(Disk::start(folder, &self.engine)?);
        Ok(())
    }

    /// Goes on writing saved prefixes for a moment, and says whether any is left to write.
    pub fn write_back(&mut self) -> bool {
        let copied = self.copy_to_disk();
        let Some(disk) = &mut self.disk else { return false };
        let is_left = self.prefixes.first_unwritten().is_some() || !disk.is_idle();
        if is_left && copied == 0 {
            std::thread::sleep(TICK);
        }
        is_left
    }

    /// Hands the writer a little of what the disk lacks, and gives the bytes of that. It never waits.
    pub(super) fn copy_to_disk(&mut self) -> usize {
        let Some(disk) = &mut self.disk else { return 0 };
        let mut copied = 0;
        while copied < BYTES_PER_BATCH
            && let Some(Saved { sequence, backlog }) = self.prefixes.first_unwritten()
            && let Some(bytes) = disk.save(&mut self.engine, sequence, backlog)
        {
            copied += bytes;
        }
        copied
    }

    /// Whether the next request is to wait until it is known which files are this model's.
    pub(super) fn next_awaits_disk(&mut self) -> bool {
        let Some(disk) = &mut self.disk else { return false };
        let patience = if self.running.is_empty() { TICK } else { Duration::ZERO };
        self.waiting.front().is_some_and(|job| disk.holds_back(job.reusable(), patience))
    }

    /// A new sequence with as many of `tokens` as the memory and the disk have.
    pub(super) fn open_from_anywhere(&mut self, tokens: &[u32]) -> Result<Opened> {
        let mut passed_over = PassedOver::default();
        loop {
            let mut opened = self.open_from_memory(tokens)?;
            let Some(disk) = &mut self.disk else { return Ok(opened) };
            let found = disk.search(&self.engine.state, tokens, self.engine.length(&opened.sequence), &passed_over);
            opened.shared = opened.shared.max(found.shared);
            let Some(route) = found.route else { return Ok(opened) };
            let loaded = self.load(&opened.sequence, &route, tokens, &mut passed_over);
            if matches!(loaded, Ok(Loaded::Whole)) {
                return Ok(opened);
            }
            self.engine.close(opened.sequence);
            if matches!(loaded?, Loaded::NoRoom) {
                return self.open_from_memory(tokens);
            }
        }
    }

    /// Takes a sequence to the end of a route. Saved prefixes make way for it. Unless it is whole, it must be closed.
    fn load(
        &mut self,
        sequence: &Sequence,
        route: &Route,
        tokens: &[u32],
        passed_over: &mut PassedOver,
    ) -> Result<Loaded> {
        let kept = route.strip(&mut self.engine, sequence);
        while !route.take_pages(&mut self.engine, sequence, tokens) {
            if !self.prefixes.evict(&mut self.engine) {
                return Ok(Loaded::NoRoom);
            }
        }
        let disk = self.disk.as_mut().expect("a route comes from the disk");
        let is_whole = disk.load(&mut self.engine, sequence, route, kept, passed_over)?;
        Ok(if is_whole { Loaded::Whole } else { Loaded::BadFile })
    }
}
