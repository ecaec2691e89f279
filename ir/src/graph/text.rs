//! A graph as text for people: one line for each node, under a heading for each layer.

use std::fmt::Write;

use super::Graph;
use crate::id::NodeId;

impl Graph {
    pub fn text(&self) -> String {
        let mut text = format!(
            "graph: {} nodes, {} tensors, {} caches, {} states\n",
            self.node_count(),
            self.tensors.len(),
            self.caches.len(),
            self.states.len()
        );
        let mut heading = String::new();
        for id in self.ids() {
            let own = self.heading(id);
            if own != heading {
                _ = writeln!(text, "{own}:");
                heading = own;
            }
            _ = writeln!(text, "  {}", self.line(id));
        }
        _ = writeln!(text, "logits: n{}", self.logits().0);
        if let Some(drafter) = &self.drafter {
            _ = writeln!(text, "the drafter's logits: n{}", drafter.scores.logits.0);
            if let Some(apart) = drafter.logits_apart {
                _ = writeln!(text, "logits in large batches, from a copy of the last nodes: n{}", apart.0);
            }
        }
        text
    }

    fn heading(&self, id: NodeId) -> String {
        let owner = if self.is_drafters(id) { "drafter, " } else { "" };
        match self.layer_of(id) {
            Some(layer) => format!("{owner}layer {layer}"),
            None => format!("{owner}outside the layers"),
        }
    }

    /// Such as `n5:[64] = linear @layers.0.q <- n4  (Attention, model.ron:13)`.
    fn line(&self, id: NodeId) -> String {
        let node = &self[id];
        let mut line = format!("n{}:[{}] = {}", id.0, node.len, node.op.describe(&self.tensors, &self.ngrams));
        if !node.inputs.is_empty() {
            let inputs = Vec::from_iter(node.inputs.iter().map(|input| format!("n{}", input.0)));
            _ = write!(line, " <- {}", inputs.join(", "));
        }
        let constant = if node.constant { "constant; " } else { "" };
        let place = self.sources.place(self.sites[node.site].span);
        format!("{line}  ({constant}{}, {place})", self.step_of(id).step)
    }
}
