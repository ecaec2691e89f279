//! Finds the rows that each node must run on.

use crate::graph::{Graph, Op};
use crate::id::NodeId;
use crate::primitive::logits::Scores;
use crate::tape::{Domain, Key};

/// The nodes whose values a tape keeps for every row.
pub(super) fn taps(graph: &Graph, key: Key) -> &[NodeId] {
    if key.hidden { &graph.hidden } else { &[] }
}

/// The rows of each node: none if it is dead, and only the wanted ones if it feeds nothing but logits or follows a
/// `Pool`.
pub fn prune(graph: &Graph, key: Key, scores: Scores) -> Vec<Option<Domain>> {
    let (carries, writes): (Vec<_>, Vec<_>) =
        graph.writes(key.draft).partition(|&id| matches!(graph[id].op, Op::Carry(_)));
    let for_all = graph.needed_by(writes.iter().chain(taps(graph, key)).copied());
    let for_logits = graph.needed_by(carries.into_iter().chain([scores.logits]).chain(scores.ids));
    // With as many of one as of the other, a single domain lets more fuse.
    let logit_rows = if key.rows == key.logit_rows { Domain::All } else { Domain::Wanted };
    let domain = |id: NodeId| {
        if graph[id].pooled {
            Domain::Wanted
        } else if for_all[id.0] || graph.encodes.is_some() {
            Domain::All
        } else {
            logit_rows
        }
    };
    let is_live = |id: NodeId| for_all[id.0] || for_logits[id.0];
    graph.ids().map(|id| is_live(id).then(|| domain(id))).collect()
}

/// For each node, whether a forward of the target would need it if there were no drafter.
pub(super) fn needed_by_target(graph: &Graph, key: Key, scores: Scores) -> Vec<bool> {
    let writes = graph.writes(false).filter(|&id| !graph.is_drafters(id));
    graph.needed_by(writes.chain(taps(graph, key).iter().copied()).chain([scores.logits]))
}
