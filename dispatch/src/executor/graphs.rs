//! Keeps a GPU's captured graphs within the memory that was set aside for them.

use std::cell::Cell;
use std::rc::Rc;

use crate::device::{CapturedGraph, Command, Device};
use crate::{Result, warn};

/// The memory of a GPU's graphs, counted in nodes. Each command is one.
pub(super) struct GraphBudget {
    limit: usize,
    held: Rc<Cell<usize>>,
    /// Whether any commands have had to go without a graph.
    has_run_out: bool,
    /// Whether the driver has ever had no memory for a graph, if only until others had made way.
    was_refused: bool,
}

/// A graph, which gives its nodes back when it is dropped.
pub(super) struct Captured {
    pub graph: CapturedGraph,
    nodes: usize,
    held: Rc<Cell<usize>>,
}

impl Drop for Captured {
    fn drop(&mut self) {
        self.held.set(self.held.get() - self.nodes);
    }
}

impl GraphBudget {
    pub fn new(limit: usize) -> Self {
        Self { limit, held: Rc::default(), has_run_out: false, was_refused: false }
    }

    pub fn has_lacked_memory(&self) -> bool {
        self.has_run_out || self.was_refused
    }

    /// Gives nothing if there is no room, even after `make_way` has dropped the graphs that can be captured again.
    ///
    /// # Safety
    /// As for [`Device::capture`].
    pub unsafe fn capture(
        &mut self,
        device: &mut dyn Device,
        commands: &[Command],
        make_way: impl FnOnce(),
    ) -> Result<Option<Captured>> {
        // SAFETY: the caller vouches for the commands.
        let mut captured = unsafe { self.capture_if_it_fits(device, commands)? };
        if captured.is_none() {
            make_way();
            // SAFETY: as above.
            captured = unsafe { self.capture_if_it_fits(device, commands)? };
        }
        if captured.is_none() && !std::mem::replace(&mut self.has_run_out, true) {
            warn(format_args!(
                "{} has no memory for another graph, so some launches go one by one",
                device.description().name
            ));
        }
        Ok(captured)
    }

    /// # Safety
    /// As for [`Device::capture`].
    unsafe fn capture_if_it_fits(&mut self, device: &mut dyn Device, commands: &[Command]) -> Result<Option<Captured>> {
        let nodes = commands.len();
        let needed = self.held.get() + nodes;
        if needed > self.limit {
            return Ok(None);
        }
        // SAFETY: the caller vouches for the commands.
        let Some(graph) = (unsafe { device.capture(commands)? }) else {
            // Graphs take more than was allowed for.
            self.limit = needed - 1;
            self.was_refused = true;
            return Ok(None);
        };
        self.held.set(needed);
        Ok(Some(Captured { graph, nodes, held: self.held.clone() }))
    }
}
