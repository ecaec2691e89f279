//! A tape's flow of data, in Graphviz's language.

use std::fmt::Write;

use super::{Access, Place, Tape};
use crate::graph::Graph;

/// Text from a program stays text inside a quoted label.
fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

impl Tape {
    /// One box for each launch, grouped by layer, and one arrow for each buffer that a launch reads from another.
    pub fn dot(&self, graph: &Graph) -> String {
        let mut boxes = String::new();
        let mut arrows = String::new();
        let mut writers = vec![None; self.buffers.len()];
        for (at, launch) in self.launches.iter().enumerate() {
            let kernel = &self.kernels[launch.kernel];
            let mut label = format!("{at} {}", kernel.work.name());
            label.extend(launch.subject(graph).map(|id| format!("\n{}", graph.step_of(id).step)));
            for (param, &arg) in kernel.params.iter().zip(&launch.args) {
                match (self.buffers[arg].place, writers[arg.0]) {
                    _ if param.access == Access::Write => writers[arg.0] = Some(at),
                    (Place::Weight(tensor), _) => _ = write!(label, "\n{}", graph.tensors[tensor].name),
                    (_, Some(writer)) => {
                        _ = writeln!(arrows, "  n{writer} -> n{at} [label={}];", quoted(&param.ty.to_string()))
                    }
                    _ => {}
                }
            }
            let node = format!("n{at} [label={}];", quoted(&label));
            _ = match launch.layer {
                Some(layer) => writeln!(boxes, "  subgraph cluster_{layer} {{ label=\"layer {layer}\"; {node} }}"),
                None => writeln!(boxes, "  {node}"),
            };
        }
        format!("digraph tape {{\n  node [shape=box];\n{boxes}{arrows}}}\n")
    }
}
