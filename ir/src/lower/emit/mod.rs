//! Turns ordered units into kernels, buffers and launches.

mod emitter;
mod matmul;
mod program;
mod sample;
mod single;

use std::collections::{BTreeSet, HashMap};

use emitter::Emitter;
use sample::Sampled;

use super::context::{Class, Context};
use super::unit::{Products, Rows, Unit};
use super::{Builder, flow};
use crate::id::NodeId;
use crate::primitive::lowering::Read;
use crate::tape::{Launch, RowType, Tape};

/// For each node, the types in which launches other than its own read it, and its own launch's sequel.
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
    let cards = context.options.placement.cards.count();
    if cards > 1 {
        flow::order(&mut tape, cards);
    }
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
        match unit {
            Unit::Rows(rows) => reads.extend(reads_of_rows(context, rows)),
            Unit::Single(node) => reads.extend(reads_of(context, &[*node])),
            Unit::Products(products @ Products { prologue, sequel, .. }) => {
                reads.extend(prologue.iter().flat_map(|rows| reads_of_rows(context, rows)));
                reads.extend(reads_of(context, &products.nodes_before_sequel()));
                // A sequel reads from memory even what its own launch has computed.
                reads.extend(sequel.iter().flat_map(|rows| reads_of_rows(context, rows)));
            }
        }
    }
    let mut needs = Needs::new();
    for Read { node, ty } in reads {
        needs.entry(node).or_default().insert(ty);
    }
    needs
}

/// All that these nodes read of others.
fn reads_of(context: &Context, nodes: &[NodeId]) -> Vec<Read> {
    let mut reads = Vec::new();
    for &id in nodes {
        match context.class(id) {
            Class::Heavy => reads.extend(context.reads(id)),
            _ => reads.extend(context.origins(id).map(|origin| context.unrounded(origin))),
        }
    }
    reads.retain(|read| !nodes.contains(&read.node));
    reads
}

/// The same for a row program, with what it copies.
fn reads_of_rows(context: &Context, rows: &Rows) -> Vec<Read> {
    let copied = rows.copies.iter().filter_map(|copy| context.origin(copy.node));
    let others = copied.filter(|origin| !rows.members.contains(origin));
    others.map(|origin| context.unrounded(origin)).chain(reads_of(context, &rows.members)).collect()
}
