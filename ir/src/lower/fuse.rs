//! Merges matmuls that share an input, and moves row-wise work into them.

use std::collections::{BTreeSet, HashMap};

use super::{Class, Context, Products, Rows, Unit};
use crate::NodeId;
use crate::graph::Op;
use crate::op::RowOp;
use crate::tape::Encoding;

/// Matrices in one launch, and nodes in one epilogue.
const MOST_PARTS: usize = 4;
const MOST_EPILOGUE: usize = 48;
/// Elements of a prologue's result, for all rows: it must fit in shared memory beside the weights.
const MOST_PROLOGUE: usize = 12 << 10;

/// One unit for all `Linear`s of one input, and one for each other heavy node. Each matrix keeps its own memory and order of
/// sums, so merging changes no bit.
pub(super) fn merge(context: &Context) -> Vec<Unit> {
    let mut units = Vec::new();
    let mut open = HashMap::new();
    for id in context.graph.ids().filter(|&id| context.class(id) == Class::Heavy) {
        if !matches!(context.graph[id].op, Op::Linear(_)) {
            units.push(Unit::Single(id));
            continue;
        }
        let matrix = context.matrix(id);
        // A GPU kernel is compiled for one format.
        let route = context.on_gpu(id).then(|| (matrix.format, context.uses_library(id)));
        let key = (context.reads(id), context.domain(id), matrix.experts, route);
        match open.get(&key).map(|&unit: &usize| &mut units[unit]) {
            Some(Unit::Products(products)) if products.parts.len() < MOST_PARTS => products.parts.push(id),
            _ => {
                open.insert(key, units.len());
                units.push(Unit::Products(Products { parts: vec![id], prologue: None, epilogue: Vec::new() }));
            }
        }
    }
    units
}

/// On a GPU, a matmul takes the elementwise nodes whose other inputs are ready before it starts.
pub(super) fn epilogues(context: &Context, earliest: &[usize], units: &mut [Unit]) {
    let graph = context.graph;
    let mut taken = BTreeSet::new();
    for unit in units.iter_mut() {
        let Unit::Products(Products { parts, epilogue, .. }) = unit else { continue };
        let first = parts[0];
        // An epilogue can round a value only as whole products.
        let storable = |id: NodeId| {
            let reads = graph
                .users(id)
                .filter(|&user| context.class(user) == Class::Heavy)
                .flat_map(|user| context.reads(user));
            reads
                .filter(|read| read.0 == id)
                .all(|(_, form)| form.encoding == Encoding::F32 || form.width == context.matrix(first).rows)
        };
        if !context.on_gpu(first)
            || context.uses_library(first)
            || parts.iter().any(|&part| graph[part].len != graph[first].len)
        {
            continue;
        }
        let ready = |id: NodeId| {
            context.origin(id).is_none_or(|origin| {
                earliest[origin.0] + usize::from(context.class(origin) == Class::Heavy) <= earliest[first.0]
            })
        };
        let mut open: BTreeSet<_> = parts.iter().flat_map(|&part| graph.users(part)).collect();
        while let Some(id) = open.pop_first().filter(|_| epilogue.len() < MOST_EPILOGUE) {
            let elementwise =
                context.class(id) == Class::Row && matches!(&graph[id].op, Op::Row(op) if op.is_elementwise());
            let at_hand =
                graph[id].inputs.iter().all(|input| parts.contains(input) || epilogue.contains(input) || ready(*input));
            let alike = graph[id].len == graph[first].len && context.domain(id) == context.domain(first);
            if elementwise && at_hand && alike && context.on_gpu(id) && storable(id) && taken.insert(id) {
                epilogue.push(id);
                open.extend(graph.users(id));
            }
        }
    }
}

/// At very few rows a launch costs more than a norm does, so every block of the next matmul repeats the norm.
pub(super) fn prologues(context: &Context, units: Vec<Unit>) -> Vec<Unit> {
    let mut fused = Vec::new();
    for mut unit in units {
        if let Unit::Products(products) = &mut unit
            && let Some(Unit::Rows(rows)) =
                fused.pop_if(|last| matches!(last, Unit::Rows(rows) if fits(context, rows, products)))
        {
            products.prologue = Some(rows);
        }
        fused.push(unit);
    }
    fused
}

fn fits(context: &Context, rows: &Rows, products: &Products) -> bool {
    let graph = context.graph;
    let first = products.parts[0];
    let &[input] = &graph[first].inputs[..] else { return false };
    let few = context.rows(first) <= context.options.fused_rows.min(8)
        && context.rows(first) * graph[input].len <= MOST_PROLOGUE;
    let light = |&id: &NodeId| match graph[id].op {
        Op::Row(RowOp::TopK { .. }) | Op::CacheWrite(_) | Op::Carry(_) => false,
        _ => graph[id].len <= graph[input].len,
    };
    // Other blocks could read what the storing block has not yet written.
    let races =
        products.epilogue.iter().flat_map(|&id| context.origins(id)).any(|origin| rows.members.contains(&origin));
    let feeds = rows.members.contains(&input) && rows.domain == context.domain(first) && rows.copies.is_empty();
    context.on_gpu(first) && !rows.on_host && few && feeds && rows.members.iter().all(light) && !races
}
