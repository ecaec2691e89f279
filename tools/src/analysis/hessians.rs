//! Sums of `x xᵀ` over the inputs of a model's linears.

use std::collections::BTreeMap;

use hipc_ir::graph::{Graph, Op};
use hipc_ir::op::index;
use hipc_ir::{NodeId, TensorId};

/// The linears that read one input. With experts, each has a matrix of its own.
pub struct Input {
    pub node: NodeId,
    pub ids: Option<NodeId>,
    pub tensors: Vec<TensorId>,
    pub experts: usize,
    pub width: usize,
}

pub fn inputs(graph: &Graph) -> Vec<Input> {
    let live = graph.needed_by([graph.logits()]);
    let mut inputs = BTreeMap::new();
    for id in graph.ids().filter(|id| live[id.0]) {
        let Op::Linear(tensor) = graph[id].op else { continue };
        let node = graph[id].inputs[0];
        let ids = graph[id].inputs.get(1).copied();
        let experts = graph.tensors[tensor].experts();
        let width = graph.tensors[tensor].columns();
        inputs
            .entry((node, ids, experts))
            .or_insert(Input { node, ids, tensors: Vec::new(), experts, width })
            .tensors
            .push(tensor);
    }
    inputs.into_values().collect()
}

/// The sum for one expert of one input.
pub struct Sum<'a> {
    pub input: &'a Input,
    expert: usize,
    pub rows: i64,
    /// A whole matrix, or its diagonal.
    pub values: Vec<f32>,
    /// The diagonal again, exact for any length of text.
    pub diagonal: Vec<f64>,
}

impl<'a> Sum<'a> {
    pub fn new(input: &'a Input, expert: usize, whole: bool) -> Self {
        Self {
            input,
            expert,
            rows: 0,
            values: vec![0.0; if whole { input.width * input.width } else { 0 }],
            diagonal: vec![0.0; input.width],
        }
    }

    /// Adds a step's vectors. There is one for each of `ids`, or one for each row's.
    pub fn add(&mut self, vectors: &[f32], ids: Option<&[f32]>) {
        let width = self.input.width;
        let routed = ids.map(|ids| {
            let mine = (0..ids.len()).filter(|&pair| index(ids[pair], self.input.experts) == self.expert);
            Vec::from_iter(
                mine.flat_map(|pair| &vectors[pair * (vectors.len() / width) / ids.len() * width..][..width]).copied(),
            )
        });
        let vectors = routed.as_deref().unwrap_or(vectors);
        let rows = vectors.len() / width;
        let stride = width as isize;
        self.rows += rows as i64;
        for vector in vectors.chunks(width) {
            self.diagonal.iter_mut().zip(vector).for_each(|(sum, &x)| *sum += f64::from(x) * f64::from(x));
        }
        if rows > 0 && self.values.len() == width * width {
            // SAFETY: `vectors` is `[rows, width]`, read once transposed and once as it is, and `values` is `[width, width]`.
            unsafe {
                matrixmultiply::sgemm(
                    width,
                    rows,
                    width,
                    1.0,
                    vectors.as_ptr(),
                    1,
                    stride,
                    vectors.as_ptr(),
                    stride,
                    1,
                    1.0,
                    self.values.as_mut_ptr(),
                    stride,
                    1,
                )
            };
        }
    }
}
