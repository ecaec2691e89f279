//! Which matrices of a graph may be quantized, and the formats that `--quantize` offers. Random weights use both too.

use hipc_ir::format::{Code, Float, Format, Quantized, Scale};
use hipc_ir::graph::{Graph, Op};

/// Columns that share a scale in [`Q8_0`] and [`Q4_0`].
pub(crate) const GROUP: usize = 32;
pub(crate) const Q8_0: Format = with_f16_scales(Code::Int { bits: 8, zero: 128 });
pub(crate) const Q4_0: Format = with_f16_scales(Code::Int { bits: 4, zero: 8 });

const fn with_f16_scales(code: Code) -> Format {
    Format::Quantized(Quantized { code, group: GROUP, scale: Scale::Float(Float::F16), bias: false, row_scale: false })
}

/// Whether each tensor is a matrix whose rows are whole groups of `group` columns. Routers are left out: they are small,
/// and an error there changes which experts run.
pub(crate) fn quantizable(graph: &Graph, group: usize) -> Vec<bool> {
    let mut chosen = vec![false; graph.tensors.len()];
    // Whether a node's value decides a choice of experts or of keys. That spreads backwards through row-wise nodes.
    let mut routes = vec![false; graph.node_count()];
    for id in graph.ids().rev() {
        let node = &graph[id];
        match node.op {
            Op::Row(ref op) if routes[id.0] || op.chooses_indices() => {
                for input in &node.inputs {
                    routes[input.0] = true;
                }
            }
            Op::ChooseKeys(_) => routes[node.inputs[0].0] = true,
            Op::Linear(tensor) | Op::Lookup(tensor) => {
                let whole_groups = graph.tensors[tensor].columns().is_multiple_of(group);
                chosen[tensor.0] = whole_groups && !routes[id.0];
            }
            _ => {}
        }
    }
    chosen
}
