//! Puts units in order, and gathers the row-wise nodes between them into as few kernels as possible.
//!
//! Time goes in phases: row kernels first, then matmuls and attention. Those run as early as they can. A row-wise node
//! runs as late as it can, which puts it in the same kernel as its user. Routing is the exception: it stays with its
//! top-k. Within a phase, row kernels go in turns: a node waits one turn more for what another device computes.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::context::{Class, Context};
use super::unit::{Rows, Unit};
use crate::id::{DeviceId, NodeId};
use crate::primitive::lowering::Read;
use crate::primitive::{Op, RowOp};
use crate::tape::Domain;

/// The first phase in which a node's value can be read, if `phases` says when it runs.
pub(super) fn ready(context: &Context, phases: &[usize], id: NodeId) -> usize {
    phases[id.0] + usize::from(context.class(id) == Class::Heavy)
}

/// The first phase in which each node could run.
pub(super) fn earliest(context: &Context) -> Vec<usize> {
    let mut phases = vec![0; context.graph.node_count()];
    for id in context.graph.ids() {
        phases[id.0] = context.origins(id).map(|origin| ready(context, &phases, origin)).max().unwrap_or(0);
    }
    phases
}

/// Adds row kernels to the heavy units, and gives all in the order in which they run.
pub(super) fn order(context: &Context, earliest: &[usize], heavy: Vec<Unit>) -> Vec<Unit> {
    let mut gathering = Gathering { context, slots: HashMap::new(), groups: BTreeMap::new() };
    for (id, phase) in latest(context, earliest, &heavy) {
        gathering.add_member(id, phase);
    }
    for copy in copies(context, earliest) {
        gathering.add_copy(copy);
    }

    let mut units = Vec::new();
    for (slot, rows) in gathering.groups {
        units.extend(split(context, rows).into_iter().map(|rows| (slot.phase, Unit::Rows(rows))));
    }
    units.extend(heavy.into_iter().map(|unit| (earliest[unit.nodes()[0].0], unit)));
    units.sort_by_key(|&(phase, _)| phase);
    units.into_iter().map(|(_, unit)| unit).collect()
}

/// The last phase in which each row-wise node can run, for those that no heavy unit has taken.
fn latest(context: &Context, earliest: &[usize], heavy: &[Unit]) -> BTreeMap<NodeId, usize> {
    let mut in_heavy_units = HashMap::new();
    for nodes in heavy.iter().map(Unit::nodes) {
        in_heavy_units.extend(nodes.iter().map(|&id| (id, earliest[nodes[0].0])));
    }
    let routing = routing(context, earliest);
    let mut phases = BTreeMap::new();
    let mut deadlines = vec![None::<usize>; context.graph.node_count()];
    for id in context.graph.ids().rev().filter(|&id| matches!(context.class(id), Class::Row | Class::Heavy)) {
        let phase = in_heavy_units.get(&id).copied().unwrap_or_else(|| {
            // A copy of an output runs as early as it can, and so must what it copies.
            let is_copied = context.outputs().any(|output| output != id && context.origin(output) == Some(id));
            let is_early = is_copied || routing.contains(&id);
            let phase = if is_early { earliest[id.0] } else { deadlines[id.0].unwrap_or(earliest[id.0]) };
            phases.insert(id, phase);
            phase
        });
        for origin in context.origins(id) {
            deadlines[origin.0] = Some(deadlines[origin.0].map_or(phase, |other| other.min(phase)));
        }
    }
    phases
}

/// The nodes that choose indices, and the row-wise nodes that follow from those within one phase. Run late, a mixture's
/// weights would stand between its two matmuls, in a launch of their own.
fn routing(context: &Context, earliest: &[usize]) -> HashSet<NodeId> {
    let mut routing = HashSet::new();
    for id in context.graph.ids().filter(|&id| context.class(id) == Class::Row) {
        let follows =
            context.origins(id).any(|origin| routing.contains(&origin) && earliest[origin.0] == earliest[id.0]);
        if follows || context.graph[id].op.chooses_indices() {
            routing.insert(id);
        }
    }
    routing
}

/// A value that a device needs by some phase, in some type.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Need {
    phase: usize,
    read: Read,
    device: DeviceId,
}

/// The first need of each value that no kernel stores in that type by itself. A row-wise node is stored in any type by
/// the kernel that has it, and a heavy one in a single type.
fn copies(context: &Context, earliest: &[usize]) -> Vec<Need> {
    let mut needs = Vec::new();
    for id in context.heavy_nodes() {
        let need = |read| Need { phase: earliest[id.0], read, device: context.device(id) };
        needs.extend(context.reads(id).into_iter().map(need));
    }
    for id in context.outputs() {
        let phase = context.origin(id).map_or(0, |origin| earliest[origin.0] + 1);
        needs.push(Need { phase, read: context.unrounded(id), device: context.device(id) });
    }
    needs.sort();
    let is_stored = |Read { node, ty }| match context.class(node) {
        Class::Row => true,
        Class::Heavy => context.writes(node) == ty,
        Class::Dead | Class::Constant | Class::WhereUsed => false,
    };
    let mut copied = HashSet::new();
    needs.retain(|need| !is_stored(need.read) && copied.insert(need.read));
    needs
}

/// When and where a row kernel runs. Kernels run in the order of their slots.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Slot {
    phase: usize,
    turn: usize,
    domain: Domain,
    device: DeviceId,
}

/// Row-wise work that is being sorted into slots.
struct Gathering<'a> {
    context: &'a Context<'a>,
    /// The slot of each member so far.
    slots: HashMap<NodeId, Slot>,
    groups: BTreeMap<Slot, Rows>,
}

impl Gathering<'_> {
    /// The first turn of a phase in which a device can read a node.
    fn turn_after(&self, origin: NodeId, phase: usize, device: DeviceId) -> usize {
        match self.slots.get(&origin) {
            Some(slot) if slot.phase == phase => slot.turn + usize::from(slot.device != device),
            _ => 0,
        }
    }

    fn group(&mut self, slot: Slot) -> &mut Rows {
        self.groups.entry(slot).or_insert(Rows::new(slot.domain, slot.device))
    }

    /// Members come inputs first.
    fn add_member(&mut self, id: NodeId, phase: usize) {
        let device = self.context.device(id);
        let turn = self.context.origins(id).map(|origin| self.turn_after(origin, phase, device)).max().unwrap_or(0);
        let slot = Slot { phase, turn, domain: self.context.domain(id), device };
        self.slots.insert(id, slot);
        self.group(slot).members.push(id);
    }

    fn add_copy(&mut self, Need { phase, read, device }: Need) {
        let turn = self.context.origin(read.node).map_or(0, |origin| self.turn_after(origin, phase, device));
        self.group(Slot { phase, turn, domain: self.context.domain(read.node), device }).copies.push(read);
    }
}

/// Cuts a group wherever one kernel would grow too large for its back end.
fn split(context: &Context, rows: Rows) -> Vec<Rows> {
    let limits = context.devices[rows.device.0].row_kernels;
    let mut pieces = Vec::new();
    let mut piece = Rows::new(rows.domain, rows.device);
    // For each member of the piece.
    let mut known = HashMap::new();
    for &id in &rows.members {
        if piece.members.len() == limits.nodes || loads(context, id, &known) > limits.loads {
            pieces.push(std::mem::replace(&mut piece, Rows::new(rows.domain, rows.device)));
            known.clear();
        }
        let node = &context.graph[id];
        let is_held = matches!(node.op, Op::Row(RowOp::Reduce { .. })) && node.len <= limits.held_results;
        known.insert(id, if is_held { 1 } else { loads(context, id, &known) });
        piece.members.push(id);
    }
    pieces.push(Rows { copies: rows.copies, ..piece });
    pieces
}

/// The loads that one element of a node comes to, if it is computed where it is used. `known` has those of the nodes in
/// the same kernel, and any other node is one load.
fn loads(context: &Context, id: NodeId, known: &HashMap<NodeId, usize>) -> usize {
    let node = &context.graph[id];
    // Operands at the same index share their work. Any others repeat it.
    let mut shared = 0;
    let mut apart = 0;
    for &input in &node.inputs {
        let own = context.origin(input).and_then(|origin| known.get(&origin).copied()).unwrap_or(1);
        if context.class(input) == Class::WhereUsed || context.graph[input].len != node.len {
            apart += own;
        } else {
            shared = own.max(shared);
        }
    }
    // A rotation reads both elements of a pair.
    let elements = if matches!(node.op, Op::Row(RowOp::Rope(_))) { 2 } else { 1 };
    (apart + shared) * elements
}
