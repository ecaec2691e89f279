//! From a graph to a tape. The passes see only primitives, so a user's step is treated exactly as a built-in one, and
//! they know a device only by its [`Backend`].

mod abridge;
mod context;
mod emit;
mod flow;
mod fuse;
mod memory;
mod options;
mod place;
mod prune;
mod schedule;
mod unit;

pub use abridge::Abridged;
use context::Context;
pub use options::Options;
pub use place::{Cards, Placement};
pub use prune::prune;

use crate::backend::{Backend, Build};
use crate::format::Format;
use crate::graph::Graph;
use crate::id::DeviceId;
use crate::tape::{Allocated, Faults, Kernel, Key, Tape, Verified};

/// Asks a device's back end what it makes of a kernel.
pub type Builder<'a> = &'a dyn Fn(DeviceId, &Kernel) -> Build;

/// All that the tapes of one family are made from.
#[derive(Clone, Copy)]
pub struct Lowering<'a> {
    pub graph: &'a Graph,
    /// One for each tensor of the contract.
    pub formats: &'a [Format],
    /// The cards, of which the first is the main device, and then the host if [`Placement`] moves anything there.
    pub devices: &'a [Backend],
    pub options: &'a Options,
}

impl Lowering<'_> {
    /// Runs the passes, in their order.
    pub fn tape(self, key: Key, build: Builder) -> Result<Verified, Faults> {
        let context = Context::prune_and_place(self, key.pooled(self.graph.pooling()));
        let earliest = schedule::earliest(&context);
        let mut heavy = fuse::join(&context);
        fuse::epilogues(&context, &earliest, &mut heavy);
        let units = schedule::order(&context, &earliest, heavy);
        let units = fuse::prologues(&context, units);
        let units = fuse::sequels(&context, units);
        let mut tape = emit::tape(&context, &units, build);
        memory::plan(&mut tape, self.options.reuse_buffers);
        self.verify(tape)
    }

    fn verify(self, tape: Tape) -> Result<Verified, Faults> {
        let caches = self.options.cache_shapes(self.graph);
        tape.verify(self.graph, Allocated { formats: self.formats, caches: &caches })
    }
}
