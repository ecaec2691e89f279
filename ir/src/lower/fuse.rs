//! Joins matmuls that share an input, and moves row-wise work into them, as far as their back end can take it.

use std::collections::{BTreeSet, HashMap};

use super::context::{Class, Context};
use super::schedule::ready;
use super::unit::{Products, Rows, Unit};
use crate::format::Format;
use crate::id::{DeviceId, NodeId};
use crate::primitive::lowering::Read;
use crate::primitive::{Op, linear};
use crate::tape::{Domain, Encoding};

/// What the `Linear`s of one launch have in common.
#[derive(PartialEq, Eq, Hash)]
struct Common {
    reads: linear::Inputs<Read>,
    device: DeviceId,
    domain: Domain,
    experts: usize,
    /// Absent if the back end mixes formats.
    format: Option<Format>,
    uses_library: bool,
    /// How a tiled matmul splits its columns depends on all its parts. A drafter must not change the target's bits, so its
    /// own stay apart.
    is_tiled_for_drafter: bool,
}

impl Common {
    fn of(context: &Context, id: NodeId) -> Self {
        let matrix = context.matrix(context.weight(id));
        Self {
            reads: context.linear_reads(id),
            device: context.device(id),
            domain: context.domain(id),
            experts: matrix.experts,
            format: (!context.backend(id).matmuls.mixes_formats).then_some(matrix.format),
            uses_library: context.uses_library(id),
            is_tiled_for_drafter: !context.keeps_bits(id) && context.is_for_drafter(id),
        }
    }
}

/// One unit for all `Linear`s of one input, and one for each other heavy node. Each matrix keeps its own memory and order of
/// sums, so joining changes no bit, unless the matmul is tiled.
pub(super) fn join(context: &Context) -> Vec<Unit> {
    let mut units = Vec::new();
    // The newest unit of each kind, which may have room for another part.
    let mut open = HashMap::<Common, usize>::new();
    for id in context.heavy_nodes() {
        if !matches!(context.graph[id].op, Op::Linear(_)) {
            units.push(Unit::Single(id));
            continue;
        }
        let common = Common::of(context, id);
        let most_parts = context.backend(id).matmuls.parts;
        match open.get(&common).map(|&unit| &mut units[unit]) {
            Some(Unit::Products(products)) if products.parts.len() < most_parts => products.parts.push(id),
            _ => {
                open.insert(common, units.len());
                units.push(Unit::Products(Products::new(id)));
            }
        }
    }
    units
}

/// A matmul takes the elementwise nodes whose other inputs are ready before it starts.
pub(super) fn epilogues(context: &Context, earliest: &[usize], units: &mut [Unit]) {
    let graph = context.graph;
    let mut taken = BTreeSet::new();
    for unit in units {
        let Unit::Products(products) = unit else { continue };
        let first = products.parts[0];
        if context.uses_library(first) || products.parts.iter().any(|&part| graph[part].len != graph[first].len) {
            continue;
        }
        let most_nodes = context.backend(first).matmuls.epilogue_nodes;
        let mut candidates = BTreeSet::from_iter(products.parts.iter().flat_map(|&part| graph.users(part)));
        while products.epilogue.len() < most_nodes
            && let Some(id) = candidates.pop_first()
        {
            if joins_epilogue(context, earliest, products, id) && taken.insert(id) {
                products.epilogue.push(id);
                candidates.extend(graph.users(id));
            }
        }
    }
}

fn joins_epilogue(context: &Context, earliest: &[usize], products: &Products, id: NodeId) -> bool {
    let graph = context.graph;
    let first = products.parts[0];
    let is_elementwise = context.class(id) == Class::Row && matches!(&graph[id].op, Op::Row(op) if op.is_elementwise());
    let is_alike = graph[id].len == graph[first].len
        && context.domain(id) == context.domain(first)
        && context.device(id) == context.device(first);
    if !is_elementwise || !is_alike {
        return false;
    }

    let is_ready = |input: NodeId| {
        context.origin(input).is_none_or(|origin| ready(context, earliest, origin) <= earliest[first.0])
    };
    let is_at_hand =
        |input: &NodeId| products.parts.contains(input) || products.epilogue.contains(input) || is_ready(*input);

    // An epilogue can round a value only as whole products.
    let product_width = context.matrix(context.weight(first)).rows;
    let is_storable = |read: Read| read.ty.encoding == Encoding::F32 || read.ty.width == product_width;
    let heavy_users = graph.users(id).filter(|&user| context.class(user) == Class::Heavy);
    let mut reads = heavy_users.flat_map(|user| context.reads(user)).filter(|read| read.node == id);
    graph[id].inputs.iter().all(is_at_hand) && reads.all(is_storable)
}

/// At very few rows a launch costs more than a norm does, so every block of the next matmul repeats the norm.
pub(super) fn prologues(context: &Context, units: Vec<Unit>) -> Vec<Unit> {
    let mut fused = Vec::new();
    for mut unit in units {
        if let Unit::Products(products) = &mut unit
            && let Some(Unit::Rows(rows)) =
                fused.pop_if(|last| matches!(last, Unit::Rows(rows) if is_prologue(context, rows, products)))
        {
            products.prologue = Some(rows);
        }
        fused.push(unit);
    }
    fused
}

fn is_prologue(context: &Context, rows: &Rows, products: &Products) -> bool {
    let graph = context.graph;
    let first = products.parts[0];
    let Some(limits) = context.backend(first).matmuls.prologues else { return false };
    let linear::Inputs { input, ids: None } = linear::Inputs::of(&graph[first].inputs) else { return false };
    let terms = if context.matrix(context.weight(first)).format.is_wide() { 2 } else { 1 };
    let elements = context.rows(first) * graph[input].len * terms;
    let is_small = context.rows(first) <= limits.rows && elements <= limits.elements;
    let is_beside = rows.device == context.device(first) && rows.domain == context.domain(first);
    let only_rounds = rows.members.is_empty() && rows.copies == [context.linear_reads(first).input];
    let feeds = only_rounds || (rows.members.contains(&input) && rows.copies.is_empty());
    let is_light = |&id: &NodeId| {
        let node = &graph[id];
        node.len <= graph[input].len && !node.op.writes_state() && !node.op.chooses_indices()
    };
    // Other blocks could read what the storing block has not yet written.
    let races =
        products.epilogue.iter().flat_map(|&id| context.origins(id)).any(|origin| rows.members.contains(&origin));
    is_small && is_beside && feeds && rows.members.iter().all(is_light) && !races
}

/// A router's top-k needs whole rows of scores, so it is no epilogue. At very few rows, the block of the matmul that ends
/// last runs it, which spares a launch.
pub(super) fn sequels(context: &Context, units: Vec<Unit>) -> Vec<Unit> {
    let mut fused = Vec::new();
    for unit in units {
        match (fused.last_mut(), unit) {
            (Some(Unit::Products(products)), Unit::Rows(rows)) if is_sequel(context, products, &rows) => {
                products.sequel = Some(rows);
            }
            (_, unit) => fused.push(unit),
        }
    }
    fused
}

fn is_sequel(context: &Context, products: &Products, rows: &Rows) -> bool {
    let graph = context.graph;
    let first = products.parts[0];
    let Some(limits) = context.backend(first).matmuls.sequels else { return false };
    let has_experts = linear::Inputs::of(&graph[first].inputs).ids.is_some();
    let is_beside = rows.device == context.device(first) && rows.domain == context.domain(first);
    let members = || rows.members.iter().map(|&id| &graph[id]);
    let indices: usize = members().filter(|node| node.op.chooses_indices()).map(|node| node.len).sum();
    let routes = (1..=limits.indices).contains(&indices);
    let is_light = members().all(|node| node.len <= limits.elements && !node.op.writes_state());
    let is_free = products.sequel.is_none() && !has_experts;
    context.rows(first) <= limits.rows && is_free && is_beside && routes && is_light
}
