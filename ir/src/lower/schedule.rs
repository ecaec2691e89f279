//! Puts units in order, and gathers the row-wise nodes between them into as few kernels as possible.
//!
//! Time goes in phases: row kernels first, then matmuls and attention. Those run as early as they can. A row-wise node
//! runs as late as it can, which puts it in the same kernel as its user.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{Class, Context, Rows, Unit};
use crate::NodeId;
use crate::graph::Op;
use crate::op::RowOp;
use crate::tape::{Domain, RowType};

/// Nodes in one row kernel.
const MOST_MEMBERS: usize = 96;
/// Generated code computes an element where it is used. This bounds the loads that one element may come to.
const MOST_COST: usize = 256;

/// The first phase in which each node could run.
pub(super) fn earliest(context: &Context) -> Vec<usize> {
    let mut phases = vec![0; context.graph.node_count()];
    for id in context.graph.ids() {
        let after = |origin: NodeId| phases[origin.0] + usize::from(context.class(origin) == Class::Heavy);
        phases[id.0] = context.origins(id).map(after).max().unwrap_or(0);
    }
    phases
}

pub(super) fn order(context: &Context, earliest: &[usize], heavy: Vec<Unit>) -> Vec<Unit> {
    let graph = context.graph;
    let mut placed = HashMap::new();
    for nodes in heavy.iter().map(Unit::nodes) {
        placed.extend(nodes.iter().map(|&id| (id, earliest[nodes[0].0])));
    }
    let mut phases = BTreeMap::new();
    let mut deadlines: Vec<Option<usize>> = vec![None; graph.node_count()];
    for id in graph.ids().rev().filter(|&id| matches!(context.class(id), Class::Row | Class::Heavy)) {
        let phase = placed.get(&id).copied().unwrap_or_else(|| {
            // A copy of an output runs as early as it can, and so must what it copies.
            let pinned = context.outputs().any(|output| output != id && context.origin(output) == Some(id));
            let phase = deadlines[id.0].filter(|_| !pinned).unwrap_or(earliest[id.0]);
            phases.insert(id, phase);
            phase
        });
        for origin in context.origins(id) {
            deadlines[origin.0] = Some(deadlines[origin.0].map_or(phase, |other| other.min(phase)));
        }
    }

    // Within a phase, a row-wise node waits one turn more for what the other device computes.
    let mut groups = Groups::new();
    let mut turns = HashMap::new();
    let turn_after = |turns: &HashMap<NodeId, usize>, origin: NodeId, phase: usize, on_host: bool| {
        (phases.get(&origin) == Some(&phase))
            .then(|| turns[&origin] + usize::from(context.on_host[origin.0] != on_host))
    };
    for (&id, &phase) in &phases {
        let on_host = context.on_host[id.0];
        let turn =
            context.origins(id).filter_map(|origin| turn_after(&turns, origin, phase, on_host)).max().unwrap_or(0);
        turns.insert(id, turn);
        group(&mut groups, (phase, turn, context.domain(id), on_host)).members.push(id);
    }

    // A row-wise node is stored in any form by the kernel that has it. Anything else may need a copy.
    let heavy_reads = graph.ids().filter(|&id| context.class(id) == Class::Heavy).flat_map(|id| {
        context.reads(id).into_iter().map(move |(input, form)| (earliest[id.0], input, form, context.on_host[id.0]))
    });
    let after = |id: NodeId| context.origin(id).map_or(0, |origin| earliest[origin.0] + 1);
    let mut reads: Vec<_> = heavy_reads
        .chain(context.outputs().map(|id| (after(id), id, RowType::f32(graph[id].len), context.on_host[id.0])))
        .collect();
    reads.sort();
    let mut copied = HashSet::new();
    for (phase, id, form, on_host) in reads {
        let stored =
            context.class(id) == Class::Row || (context.class(id) == Class::Heavy && context.writes(id) == form);
        if !stored && copied.insert((id, form)) {
            let turn = context.origin(id).and_then(|origin| turn_after(&turns, origin, phase, on_host)).unwrap_or(0);
            group(&mut groups, (phase, turn, context.domain(id), on_host)).copies.push((id, form));
        }
    }

    let rows = groups
        .into_iter()
        .flat_map(|((phase, ..), rows)| split(context, rows).into_iter().map(move |rows| (phase, Unit::Rows(rows))));
    let mut units: Vec<_> = rows.chain(heavy.into_iter().map(|unit| (earliest[unit.nodes()[0].0], unit))).collect();
    units.sort_by_key(|unit| unit.0);
    units.into_iter().map(|unit| unit.1).collect()
}

/// By phase, turn, domain and device.
type Groups = BTreeMap<(usize, usize, Domain, bool), Rows>;

fn group(groups: &mut Groups, key @ (_, _, domain, on_host): (usize, usize, Domain, bool)) -> &mut Rows {
    groups.entry(key).or_insert(Rows { domain, on_host, members: Vec::new(), copies: Vec::new() })
}

/// Cuts a group wherever one kernel would grow too large.
fn split(context: &Context, rows: Rows) -> Vec<Rows> {
    let graph = context.graph;
    let empty = || Rows { members: Vec::new(), copies: Vec::new(), ..rows };
    let mut pieces = Vec::new();
    let mut piece = empty();
    let mut costs = HashMap::new();
    for &id in &rows.members {
        let cost = |costs: &HashMap<NodeId, usize>| {
            let of =
                |input: &NodeId| context.origin(*input).and_then(|origin| costs.get(&origin).copied()).unwrap_or(1);
            let inputs = &graph[id].inputs;
            // Operands at the same index share their work. Any others repeat it.
            let moved =
                |input: &&NodeId| context.class(**input) == Class::Floating || graph[**input].len != graph[id].len;
            let apart: usize = inputs.iter().filter(moved).map(of).sum();
            let shared = inputs.iter().filter(|input| !moved(input)).map(of).max().unwrap_or(0);
            (apart + shared) * if matches!(graph[id].op, Op::Row(RowOp::Rope { .. })) { 2 } else { 1 }
        };
        if piece.members.len() == MOST_MEMBERS || cost(&costs) > MOST_COST {
            pieces.push(std::mem::replace(&mut piece, empty()));
            costs.clear();
        }
        costs.insert(id, cost(&costs));
        piece.members.push(id);
    }
    pieces.push(Rows { copies: rows.copies, ..piece });
    pieces
}
