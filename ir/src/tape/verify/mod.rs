//! The verifier. Executors take only a [`Verified`] tape, and [`Rule`] lists what that proves.
//!
//! It goes on past each fault, so one run reports them all. A buffer or a kernel is judged once, at its first launch.
//! Each kernel's own rule is in its primitive's module.

mod buffers;
mod kernels;
mod launches;
mod ranks;

use std::collections::HashMap;
use std::ops::Deref;

pub use ranks::Meeting;

use super::{CacheShape, Domain, Place, Tape, Work};
use crate::fault::{Fault, Faults, Rule};
use crate::format::Format;
use crate::graph::Graph;
use crate::id::{BufferId, DeviceId};
use crate::primitive::linear::Group;
use crate::primitive::merge::Partials;

/// A tape that keeps every [`Rule`]. It cannot be changed.
#[derive(Clone, Debug)]
pub struct Verified(Tape);

impl Deref for Verified {
    type Target = Tape;

    fn deref(&self) -> &Tape {
        &self.0
    }
}

/// What the executor allocates for all the tapes of a family, and so what each tape must agree with.
#[derive(Clone, Copy)]
pub struct Allocated<'a> {
    /// One for each tensor of the graph.
    pub formats: &'a [Format],
    /// One for each cache of the graph.
    pub caches: &'a [CacheShape],
}

impl Tape {
    /// `graph` is the one that the tape was lowered from.
    pub fn verify(self, graph: &Graph, allocated: Allocated) -> Result<Verified, Faults> {
        let mut faults = Verifier::new(&self, graph, allocated).run();
        faults.sort_by_key(|fault| fault.launch);
        if faults.is_empty() { Ok(Verified(self)) } else { Err(Faults(faults)) }
    }
}

/// A walk down one tape.
struct Verifier<'a> {
    tape: &'a Tape,
    graph: &'a Graph,
    allocated: Allocated<'a>,
    /// The launch that has been reached.
    at: usize,
    /// For each buffer, the rows that the launches so far have written.
    written: Vec<Option<Domain>>,
    /// The device of each cache and state so far.
    homes: HashMap<Place, DeviceId>,
    /// The grouping that has written each list of tasks so far.
    task_lists: HashMap<BufferId, Group>,
    /// The layout in which an attention has written each buffer of partials so far.
    partials: HashMap<BufferId, Partials>,
    judged_buffers: Vec<bool>,
    judged_kernels: Vec<bool>,
    faults: Vec<Fault>,
}

impl<'a> Verifier<'a> {
    fn new(tape: &'a Tape, graph: &'a Graph, allocated: Allocated<'a>) -> Self {
        // A drafter may read caches that only its target writes.
        let written = tape.buffers.iter().map(|buffer| {
            let is_targets = tape.key.draft && matches!(buffer.place, Place::Cache(_)) && buffer.value.is_none();
            is_targets.then_some(Domain::All)
        });
        Self {
            tape,
            graph,
            allocated,
            homes: HashMap::new(),
            task_lists: HashMap::new(),
            partials: HashMap::new(),
            at: 0,
            written: written.collect(),
            judged_buffers: vec![false; tape.buffers.len()],
            judged_kernels: vec![false; tape.kernels.len()],
            faults: Vec::new(),
        }
    }

    fn run(mut self) -> Vec<Fault> {
        // Every other rule follows the ids, so none can be tried unless they all lead somewhere.
        self.check_ids();
        if !self.faults.is_empty() {
            return self.faults;
        }
        for at in 0..self.tape.launches.len() {
            self.at = at;
            self.check_launch();
        }
        self.at = self.tape.launches.len();
        self.check_outputs();
        self.check_sampler();
        self.check_arena();
        self.faults
    }

    fn fault(&mut self, rule: Rule, reason: String) {
        self.faults.push(Fault { rule, launch: self.at, reason });
    }

    fn check_ids(&mut self) {
        let tape = self.tape;
        let is_buffer =
            |id: BufferId| tape.buffers.get(id.0).is_some_and(|buffer| buffer.device.0 < tape.devices.len());
        for (at, launch) in tape.launches.iter().enumerate() {
            self.at = at;
            if launch.device.0 >= tape.devices.len() {
                self.fault(Rule::Signature, format!("there is no device {}", launch.device.0));
            }
            for arg in launch.args.iter().filter(|&&arg| !is_buffer(arg)) {
                self.fault(Rule::Signature, format!("no device has a buffer t{}", arg.0));
            }
            let (Some(kernel), Some(_)) = (tape.kernels.get(launch.kernel.0), tape.builds.get(launch.kernel.0)) else {
                self.fault(Rule::Signature, format!("there is no kernel {}", launch.kernel.0));
                continue;
            };
            let params = kernel.params.len();
            if launch.args.len() != params || launch.starts.len() != params {
                self.fault(Rule::Signature, format!("its arguments do not match its kernel's {params} parameters"));
            }
        }
        self.at = tape.launches.len();
        for output in tape.outputs().filter(|&output| !is_buffer(output)) {
            self.fault(Rule::Signature, format!("no device has the output t{}", output.0));
        }
    }

    fn is_written(&self, id: BufferId, read: Domain) -> bool {
        self.written[id.0].is_some_and(|written| written == Domain::All || read == Domain::Wanted)
    }

    fn check_outputs(&mut self) {
        let tape = self.tape;
        let graph = self.graph;
        let sampled = [tape.logits].into_iter().chain(tape.tokens).map(|output| (output, Domain::Wanted));
        let is_pooled = |tap: BufferId| tape.buffers[tap].value.is_some_and(|node| graph[node].pooled);
        let taps = tape.hidden.iter().map(|&tap| (tap, if is_pooled(tap) { Domain::Wanted } else { Domain::All }));
        for (output, domain) in sampled.chain(taps) {
            if !self.is_written(output, domain) {
                self.fault(Rule::WrittenBeforeRead, format!("no launch writes all rows of the output t{}", output.0));
            }
        }
    }

    /// The sampler posts its tokens in the row table, which every other launch reads. So it must come after them all.
    fn check_sampler(&mut self) {
        let tape = self.tape;
        let mut has_sampler = false;
        for (at, launch) in tape.launches.iter().enumerate() {
            let Work::Sample(sample) = tape.kernels[launch.kernel].work else { continue };
            self.at = at;
            has_sampler = true;
            if at + 1 < tape.launches.len() {
                self.fault(Rule::RowTable, "the sampler writes to the row table, and later launches read it".into());
            }
            if launch.args.get(sample.logits.param) != Some(&tape.logits) {
                self.fault(Rule::RowTable, format!("the sampler does not read the logits, t{}", tape.logits.0));
            }
            if launch.args.get(sample.tokens.param) != tape.tokens.as_ref() {
                self.fault(Rule::RowTable, "the sampler does not write the tokens".into());
            }
        }
        self.at = tape.launches.len();
        if !has_sampler && self.graph.encodes.is_none() {
            self.fault(Rule::RowTable, "no sampler posts a token for the next forward".into());
        }
    }
}
