//! Turns ordered units into kernels, buffers and launches.

mod emitter;
mod matmul;
mod program;
mod single;

use std::collections::{BTreeSet, HashMap};

use emitter::Emitter;

use super::Builder;
use super::context::{Class, Context};
use super::unit::Unit;
use crate::id::{BufferId, NodeId};
use crate::primitive::logits::{Sample, Scores};
use crate::primitive::lowering::Read;
use crate::tape::{Access, Domain, Launch, RowType, Tape, Work};

/// For each node, the types in which launches other than its own read it.
type Needs = HashMap<NodeId, BTreeSet<RowType>>;

/// The tape's arena is not yet planned.
pub(super) fn tape(context: &Context, units: &[Unit], build: Builder) -> Tape {
    let mut emitter = Emitter::new(context, needs(context, units), build);
    for unit in units {
        match unit {
            Unit::Rows(rows) => emitter.row_kernel(rows),
            Unit::Products(products) => emitter.products(products, unit.nodes()),
            Unit::Single(node) => emitter.single(*node),
        }
    }
    let Sampled { logits, tokens } = emitter.sample();
    let hidden = context.taps().iter().filter_map(|&tap| emitter.stored_anywhere(context.unrounded(tap))).collect();

    let Emitter { buffers, kernels, builds, launches, .. } = emitter;
    let devices = context.devices.to_vec();
    let mut tape =
        Tape { devices, key: context.key, arena_bytes: 0, buffers, kernels, builds, launches, logits, tokens, hidden };
    count_to_layers(&mut tape.launches);
    for at in 1..tape.launches.len() {
        tape.launches[at].overlaps = tape.can_overlap(&tape.launches[at - 1], &tape.launches[at]);
    }
    tape
}

/// Work from outside the layers that is scheduled among them counts to the layer that it interrupts.
fn count_to_layers(launches: &mut [Launch]) {
    let last_in_a_layer = launches.iter().rposition(|launch| launch.layer.is_some()).unwrap_or(0);
    for at in 1..last_in_a_layer {
        launches[at].layer = launches[at].layer.or(launches[at - 1].layer);
    }
}

fn needs(context: &Context, units: &[Unit]) -> Needs {
    let mut reads = Vec::from_iter(context.outputs().map(|output| context.unrounded(output)));
    for unit in units {
        let nodes = unit.nodes();
        reads.extend(reads_of(context, unit, &nodes).into_iter().filter(|read| !nodes.contains(&read.node)));
    }
    let mut needs = Needs::new();
    for Read { node, ty } in reads {
        needs.entry(node).or_default().insert(ty);
    }
    needs
}

/// All that a unit reads, of its own `nodes` too.
fn reads_of(context: &Context, unit: &Unit, nodes: &[NodeId]) -> Vec<Read> {
    let mut reads = Vec::new();
    for &id in nodes {
        match context.class(id) {
            Class::Heavy => reads.extend(context.reads(id)),
            _ => reads.extend(context.origins(id).map(|origin| context.unrounded(origin))),
        }
    }
    if let Unit::Rows(rows) = unit {
        let copied = rows.copies.iter().filter_map(|copy| context.origin(copy.node));
        reads.extend(copied.map(|origin| context.unrounded(origin)));
    }
    reads
}

/// The sampler's input and its result.
struct Sampled {
    logits: BufferId,
    tokens: BufferId,
}

impl Emitter<'_> {
    fn sample(&mut self) -> Sampled {
        let context = self.context;
        let Scores { logits: node, ids } = context.scores;
        self.device = context.device(node);
        let logits = self.read(context.unrounded(node));
        let ids = ids.map(|ids| self.read(context.unrounded(ids)));
        let sampled = Sampled { logits: self.arg(logits), tokens: self.scratch(Sample::TOKEN, Domain::Wanted) };
        let tokens = self.operand(sampled.tokens, Access::Write);
        let sample = Sample { logits, ids, tokens, vocabulary: context.graph.vocabulary() };
        self.launch(Work::Sample(sample), Domain::Wanted, Vec::new(), Some(node));
        sampled
    }
}
