//! Matrices whose columns a quantizer has grouped out of order, as GPTQ's act-order does.
//!
//! Kernels need each group's columns together. So such a matrix is read with its columns sorted, and the graph sorts its
//! input likewise.

use std::collections::HashMap;
use std::sync::Arc;

use hipc_ir::TensorId;
use hipc_ir::format::Float;
use hipc_ir::graph::{Blocks, Graph, Op};

use crate::made::{Changes, Made};

/// For each expert of a matrix, the program's column at each place. It is absent for one that is in order.
pub(crate) type Orders = Vec<Option<Arc<[u32]>>>;

/// The program's column at a place in a row of one expert.
pub(crate) fn column_at(orders: &Orders, expert: usize, place: usize) -> usize {
    orders[expert % orders.len()].as_ref().map_or(place, |order| order[place] as usize)
}

/// What sorts the input of each of these matrices. Those with one order share its tensor, and so their sorted input.
pub(crate) fn sort_inputs<'a>(graph: &'a Graph, sorted: &HashMap<TensorId, Orders>) -> Result<Changes<'a>, String> {
    let mut changes = Changes::new(graph);
    let mut tensors = HashMap::new();
    for id in graph.ids() {
        let op = &graph[id].op;
        let (Op::Linear(matrix) | Op::Lookup(matrix) | Op::Tensor(matrix)) = *op else { continue };
        let Some(orders) = sorted.get(&matrix) else { continue };
        let tensor = &graph.tensors[matrix];
        if *op != Op::Linear(matrix) {
            return Err(format!("`{}` has its columns out of order, which only a `Linear` can take", tensor.name));
        }
        // Turning a block puts its columns back.
        if tensor.blocks == Some(Blocks::Transposed) {
            continue;
        }
        let order = *tensors.entry((orders, tensor.experts(), tensor.stacked)).or_insert_with(|| {
            let (orders, columns) = (orders.clone(), tensor.columns());
            let places = move |expert| (0..columns).map(|place| column_at(&orders, expert, place) as f32).collect();
            changes.add(tensor, "input_order", &[columns], Made::of_floats(Float::F32, places))
        });
        changes.amendments.entry(op.clone()).or_default().input_order = Some(order);
    }
    Ok(changes)
}
