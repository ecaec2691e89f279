//! What a graph alone tells of the calls that made it: which compute a value, which only hand one on, and which are wasted.

use hipc_ir::graph::{Graph, Op};
use hipc_ir::primitive::RowOp;
use hipc_ir::{NodeId, SiteId};

use crate::analysis::landmarks::{LOGITS, Landmark};

/// For each node, whether it is `from` or depends on it.
pub(super) fn descendants(graph: &Graph, from: NodeId) -> Vec<bool> {
    let mut depends = vec![false; graph.node_count()];
    for id in graph.ids() {
        depends[id.0] = id == from || graph[id].inputs.iter().any(|input| depends[input.0]);
    }
    depends
}

/// Whether another engine may have a node's value as a result of its own. A selection is only another look at a value,
/// and a constant counts only as the whole result of a call.
pub(super) fn is_computed(graph: &Graph, id: NodeId) -> bool {
    let node = &graph[id];
    let is_plain = match &node.op {
        Op::Token | Op::Position | Op::Literal(_) | Op::CacheWrite(_) | Op::ChooseKeys(_) => false,
        Op::Row(RowOp::View(_) | RowOp::Gather { .. }) => false,
        Op::Row(op) => !op.chooses_indices(),
        _ => true,
    };
    is_plain && node.len > 0 && (!node.constant || graph.sites[node.site].gives == Some(id))
}

/// Whether a node is the scores that a call has chosen, as it found them.
pub(super) fn is_chosen_scores(graph: &Graph, id: NodeId) -> bool {
    let chooses = |input: &NodeId| matches!(&graph[*input].op, Op::Row(op) if op.chooses_indices());
    graph[id].inputs.iter().any(|input| chooses(input) && graph[*input].site == graph[id].site)
}

/// The results of the calls that come after one call and before another, each with its call.
pub(super) fn results_between(
    graph: &Graph,
    start: SiteId,
    end: SiteId,
) -> impl DoubleEndedIterator<Item = (SiteId, NodeId)> {
    (start.0 + 1..end.0).filter_map(|call| Some((SiteId(call), graph.sites[call].gives?)))
}

/// The place in the order of calls at which a landmark is taken, if that is not where it is computed.
pub(super) fn taken_at(graph: &Graph, landmark: &Landmark) -> Option<SiteId> {
    if landmark.name == LOGITS {
        return Some(SiteId(graph.sites.len()));
    }
    let layer = landmark.name.strip_prefix("hidden.").and_then(|layer| layer.parse::<usize>().ok());
    let last_in_layer = layer.and_then(|layer| graph.sites.iter().rposition(|site| site.layer == Some(layer)));
    landmark.reader.or(last_in_layer.map(|last| SiteId(last + 1)))
}

/// The last call before `end` that gives a node which an earlier call has computed.
pub(super) fn last_to_hand_on(graph: &Graph, node: NodeId, end: SiteId) -> Option<SiteId> {
    results_between(graph, graph[node].site, end).rfind(|&(_, result)| result == node).map(|(call, _)| call)
}

/// A call that only hands one of a node's inputs on, just after another whose result nothing uses. It has most likely left
/// that result out.
pub(super) fn dropper_before(graph: &Graph, id: NodeId) -> Option<SiteId> {
    let live = graph.needed_by([graph.logits()]);
    let handing_on = graph[id].inputs.iter().filter_map(|&input| last_to_hand_on(graph, input, graph[id].site));
    let follows_waste =
        |&call: &SiteId| results_between(graph, SiteId(0), call).next_back().is_some_and(|(_, node)| !live[node.0]);
    handing_on.filter(follows_waste).max()
}

/// Whether a call had no better value to take than this node: it is the newest result, and no other in its layer is wasted.
pub(super) fn had_no_choice(graph: &Graph, reader: SiteId, node: NodeId) -> bool {
    let live = graph.needed_by([graph.logits()]);
    let layer = graph.sites[reader].layer;
    let mut results = results_between(graph, SiteId(0), reader).filter(|&(call, _)| graph.sites[call].layer == layer);
    let is_newest = results.next_back().is_some_and(|(_, result)| result == node);
    is_newest && results.all(|(_, result)| live[result.0] || is_chosen_scores(graph, result))
}
