//! Brings the files of a route onto the devices.

use std::time::SystemTime;

use super::search::{Entry, PassedOver, Route};
use super::writer::Task;
use super::{Disk, body_bytes};
use crate::{Engine, Result, Sequence};

impl Route {
    /// Strips a sequence that has some of the route's tokens to the blocks that it need not read. Gives where those end.
    pub fn strip(&self, engine: &mut Engine, sequence: &Sequence) -> usize {
        let written = engine.state.marks(sequence.0).written;
        let starts = self.entries.iter().map(|entry| entry.name.start);
        let kept = starts.filter(|&start| start <= written).max().unwrap_or(0);
        engine.state.strip(sequence.0, kept);
        kept
    }

    /// Gives the stripped sequence the route's part of the prompt, with pages that are yet to be filled. Says whether the
    /// cache had those.
    pub fn take_pages(&self, engine: &mut Engine, sequence: &Sequence, prompt: &[u32]) -> bool {
        engine.state.refill(sequence.0, prompt, self.marks)
    }
}

impl Disk {
    /// Fills a sequence's pages from the position `kept` on, and its states. Says whether every file was sound. If one was
    /// not, it is passed over from now on, and the sequence must be closed.
    pub fn load(
        &mut self,
        engine: &mut Engine,
        sequence: &Sequence,
        route: &Route,
        kept: usize,
        passed_over: &mut PassedOver,
    ) -> Result<bool> {
        let mut buffer = Vec::new();
        let mut is_whole = true;
        for Entry { name, head } in route.entries.iter().filter(|entry| entry.name.start >= kept) {
            let bytes = body_bytes(engine, head.extent);
            let Some(mut body) = self.folder.read(name, |file| head.read_body(file, name, bytes, &mut buffer)) else {
                passed_over.0.insert(*name);
                is_whole = false;
                continue;
            };
            // The files after a bad one are still checked. A loss of power tears many, and only those that have been
            // removed are written again.
            if !is_whole {
                continue;
            }
            for part in engine.state.parts(head.extent) {
                let (own, rest) = body.split_at(engine.executor.slot_bytes(part.bank));
                body = rest;
                // The prompt may part from the last file before its last page.
                if let Some(slot) = engine.state.slot(sequence.0, part) {
                    engine.executor.upload(slot, own)?;
                }
            }
        }
        if is_whole && self.writer.has_room() {
            let names = route.entries.iter().map(|entry| entry.name).collect();
            self.writer.send(Task::Touch { names, used: SystemTime::now() });
        }
        Ok(is_whole)
    }
}
