//! Finds the call that has made the first wrong value wrong.

use std::collections::BTreeSet;

use anyhow::Result;
use hipc_ir::NodeId;
use hipc_ir::graph::{Graph, Op};
use hipc_ir::primitive::RowOp;

use crate::analysis::landmarks::Landmark;
use crate::analysis::run::Run;
use crate::analysis::trail::Trail;
use crate::analysis::verdict::{Finding, Suspects};

/// The nodes that a wrong value depends on, back as far as the values that were compared, and no further than its layer.
fn since_compared(graph: &Graph, findings: &[Finding], wrong: NodeId) -> BTreeSet<NodeId> {
    let compared = BTreeSet::from_iter(findings.iter().map(|finding| finding.node));
    let is_in_another_layer = |id: NodeId| graph.layer_of(id).is_some() && graph.layer_of(id) != graph.layer_of(wrong);
    let mut nodes = BTreeSet::new();
    let mut open = graph[wrong].inputs.clone();
    while let Some(id) = open.pop() {
        if !compared.contains(&id) && !is_in_another_layer(id) && nodes.insert(id) {
            open.extend(&graph[id].inputs);
        }
    }
    nodes
}

/// Whether another engine may have a node's value as a result of its own. A view is only another look at a value.
fn is_computed(graph: &Graph, id: NodeId) -> bool {
    let node = &graph[id];
    let is_plain = match &node.op {
        Op::Token | Op::Position | Op::CacheWrite(_) | Op::ChooseKeys(_) | Op::Row(RowOp::View(_)) => false,
        Op::Row(op) => !op.chooses_indices(),
        _ => true,
    };
    is_plain && !node.constant && node.len > 0
}

/// Those of the nodes whose value for the last token is in the trail, to within `limit`.
fn in_trail(run: &Run, trail: Trail, nodes: &[NodeId], limit: f64) -> Result<Vec<NodeId>> {
    let graph = &run.loaded.model.graph;
    let landmarks = Vec::from_iter(nodes.iter().map(|&node| Landmark::inner(node.0.to_string(), node)));
    let trace = run.record(&landmarks)?;
    let mut found = Vec::new();
    for landmark in landmarks {
        let row = trace.row(&landmark.name, trace.tokens - 1).unwrap_or_default();
        let mut is_there = trail.has(row, limit)?;
        // The trail has each chosen expert's values apart.
        let mixture = graph.mixtures.iter().find(|mixture| (mixture.ids..=mixture.each).contains(&landmark.node));
        if let Some(mixture) = mixture.filter(|_| !is_there) {
            let parts = row.chunks((row.len() / graph[mixture.ids].len).max(1));
            is_there = !parts.map(|part| trail.has(part, limit)).collect::<Result<Vec<_>>>()?.contains(&false);
        }
        if is_there {
            found.push(landmark.node);
        }
    }
    Ok(found)
}

/// Without a trail, the caret is on the call that gave the wrong value. With one, it is on the first call that gave a
/// value which the other run has nowhere. `run` is on the reference, which can show any node.
pub(super) fn suspects(run: &Run, trail: Option<Trail>, findings: &[Finding], wrong: &Finding) -> Result<Suspects> {
    let graph = &run.loaded.model.graph;
    let nodes = since_compared(graph, findings, wrong.node);
    let mut suspects = Suspects { blamed: wrong.node, nodes: Vec::from_iter(nodes), notes: Vec::new() };
    let mut computed = Vec::from_iter(suspects.nodes.iter().copied().filter(|&id| is_computed(graph, id)));
    let is_elsewhere = |&id: &NodeId| graph[id].site != graph[wrong.node].site;
    let Some(trail) = trail.filter(|_| computed.iter().any(is_elsewhere)) else { return Ok(suspects) };

    computed.push(wrong.node);
    let mut right = in_trail(run, trail, &computed, wrong.limit)?;
    if right.contains(&wrong.node) {
        // The last token does not show the fault.
        return Ok(suspects);
    }
    // What has led to a right value is right, though the other engine may have it in another form.
    let agreeing = findings.iter().filter(|finding| !finding.is_wrong() && finding.node < wrong.node);
    right.extend(agreeing.map(|finding| finding.node));
    let is_cleared = graph.needed_by(right);
    suspects.nodes = Vec::from_iter(computed.into_iter().filter(|id| !is_cleared[id.0]));
    suspects.blamed = suspects.nodes.first().copied().unwrap_or(wrong.node);
    if is_elsewhere(&suspects.blamed) {
        suspects.notes.push(format!("the dump has no value like this call's, which leads to {}", wrong.what));
    }
    Ok(suspects)
}
