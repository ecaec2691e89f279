//! The oracle for every pass and kernel: the unfused graph, node by node, in plain loops that round nothing to bf16.

use std::collections::HashMap;
use std::sync::Arc;

use hipc_ir::format::{Row, Weights};
use hipc_ir::graph::{Graph, Op};
use hipc_ir::op::index;
use hipc_ir::table::{NO_SLOT, Table};
use hipc_ir::{CacheId, NodeId, TensorId};
use hipc_kernels::cpu::sample::sample;
use rayon::prelude::*;

use crate::Result;
use crate::engine::{Executor, Output, Step};

/// One array for each row, or a single one for a constant.
type Value = Vec<Vec<f32>>;

pub(crate) struct Reference {
    graph: Arc<Graph>,
    weights: Arc<dyn Weights>,
    /// Keys and values, by cache, sequence and position.
    caches: HashMap<(CacheId, u32, usize), [Vec<f32>; 2]>,
    values: Vec<Value>,
    tokens: Vec<u32>,
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest), mut sums) = (a.as_chunks::<8>(), b.as_chunks::<8>(), [0.0; 8]);
    for (a, b) in a.iter().zip(b) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

impl Reference {
    pub fn new(graph: Arc<Graph>, weights: Arc<dyn Weights>) -> Self {
        Self { graph, weights, caches: HashMap::new(), values: Vec::new(), tokens: Vec::new() }
    }

    fn value(&self, id: NodeId, row: usize) -> &[f32] {
        &self.values[id.0][if self.graph[id].constant { 0 } else { row }]
    }

    fn weight_row(&self, tensor: TensorId, row: usize) -> Vec<f32> {
        let mut values = vec![0.0; self.graph.tensors[tensor].columns()];
        self.weights.dequantize(tensor, row, &mut Row::default(), &mut values);
        values
    }

    fn evaluate(&self, id: NodeId, table: Table) -> Value {
        let node = &self.graph[id];
        let (rows, input) = (if node.constant { 1 } else { table.header().rows as usize }, |nth: usize, row| {
            self.value(node.inputs[nth], row)
        });
        let each = |row: &dyn Fn(usize) -> Vec<f32>| (0..rows).map(row).collect();
        match node.op {
            Op::Token => each(&|row| vec![table.row(row).token as f32]),
            Op::Position => each(&|row| vec![table.row(row).rope_position as f32]),
            Op::Literal(ref items) => vec![items.iter().map(|item| item.get()).collect()],
            Op::Tensor(tensor) => vec![self.weights.values(tensor, &self.graph.tensors[tensor])],
            Op::Row(ref op) => {
                each(&|row| op.apply(&Vec::from_iter((0..node.inputs.len()).map(|nth| input(nth, row))), node.len))
            }
            Op::Lookup(tensor) => each(&|row| {
                input(0, row)
                    .iter()
                    .flat_map(|&id| self.weight_row(tensor, index(id, self.graph.tensors[tensor].rows())))
                    .collect()
            }),
            Op::Linear(tensor) if node.inputs.len() == 1 => {
                self.products(tensor, 0, &Vec::from_iter((0..rows).map(|row| input(0, row))))
            }
            Op::Linear(tensor) => each(&|row| {
                let (experts, vectors) =
                    (self.graph.tensors[tensor].experts(), input(0, row).chunks(self.graph.tensors[tensor].columns()));
                input(1, row)
                    .iter()
                    .zip(vectors.cycle())
                    .flat_map(|(&id, x)| self.products(tensor, index(id, experts), &[x]).concat())
                    .collect()
            }),
            Op::CacheWrite(_) => Vec::new(),
            Op::Attend { cache, heads, scale, window } => each(&|row| {
                let entry = table.row(row);
                let seen: Vec<_> =
                    entry.keys(window).map(|position| &self.caches[&(cache, entry.pages, position)]).collect();
                let shape = &self.graph.caches[cache];
                let attend = |(head, query): (usize, &[f32])| {
                    let own = head / (heads / shape.heads);
                    let scores: Vec<_> = seen
                        .iter()
                        .map(|[keys, _]| scale.get() * dot(query, &keys[own * shape.key_width..][..shape.key_width]))
                        .collect();
                    let largest = scores.iter().copied().fold(f32::MIN, f32::max);
                    let weights: Vec<_> = scores.iter().map(|score| (score - largest).exp()).collect();
                    let total: f32 = weights.iter().sum();
                    let mixed = |at: usize| {
                        seen.iter()
                            .zip(&weights)
                            .map(|([_, values], weight)| weight * values[own * shape.value_width + at])
                            .sum::<f32>()
                    };
                    Vec::from_iter((0..shape.value_width).map(|at| mixed(at) / total))
                };
                input(0, row).chunks(shape.key_width).enumerate().flat_map(attend).collect()
            }),
        }
    }

    /// Each vector times one expert's matrix.
    fn products(&self, tensor: TensorId, expert: usize, vectors: &[&[f32]]) -> Value {
        let outputs = self.graph.tensors[tensor].rows() / self.graph.tensors[tensor].experts();
        let with_row = |output: usize| {
            let weights = self.weight_row(tensor, expert * outputs + output);
            Vec::from_iter(vectors.iter().map(|vector| dot(&weights, vector)))
        };
        let columns: Vec<_> = (0..outputs).into_par_iter().with_min_len(256).map(with_row).collect();
        (0..vectors.len()).map(|vector| columns.iter().map(|column| column[vector]).collect()).collect()
    }
}

impl Executor for Reference {
    fn run(&mut self, step: &Step) -> Result<()> {
        let (graph, header) = (self.graph.clone(), step.table.header());
        self.values.clear();
        for id in graph.ids() {
            self.values.push(self.evaluate(id, step.table));
            if let Op::CacheWrite(cache) = graph[id].op {
                for (row, entry) in
                    (0..header.rows as usize).map(|row| (row, step.table.row(row))).filter(|row| row.1.slot != NO_SLOT)
                {
                    let written = [0, 1].map(|nth| self.value(graph[id].inputs[nth], row).to_vec());
                    self.caches.insert((cache, entry.pages, entry.slot as usize), written);
                }
            }
            let spent = |input: &&NodeId| {
                graph.users(**input).all(|user| user <= id)
                    && **input != graph.logits()
                    && !graph.hidden.contains(input)
            };
            graph[id].inputs.iter().filter(spent).for_each(|input| self.values[input.0] = Vec::new());
        }
        self.tokens =
            (0..header.wanted as usize).map(|row| sample(self.value(graph.logits(), row), step.table, row)).collect();
        Ok(())
    }

    fn read(&mut self, output: Output, out: &mut [u32]) -> Result<()> {
        let node = match output {
            Output::Tokens => {
                out.copy_from_slice(&self.tokens);
                return Ok(());
            }
            Output::Logits => self.graph.logits(),
            Output::Hidden(layer) => self.graph.hidden[layer],
        };
        for (row, out) in out.chunks_mut(self.graph[node].len).enumerate() {
            out.iter_mut().zip(self.value(node, row)).for_each(|(out, value)| *out = value.to_bits());
        }
        Ok(())
    }
}
