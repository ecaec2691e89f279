//! The oracle for every pass and kernel: the unfused graph, node by node, in plain loops that round nothing to bf16.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use hipc_ir::format::{Row, Weights};
use hipc_ir::graph::{Graph, Op};
use hipc_ir::op::index;
use hipc_ir::table::{Header, NO_SLOT, Table};
use hipc_ir::tape::Encoding;
use hipc_ir::{CacheId, NodeId, TensorId};
use hipc_kernels::cpu::sample::sample;
use rayon::prelude::*;

use crate::engine::{Executor, Output, Step};
use crate::{Probe, Result, Seen};

/// One array for each row, or a single one for a constant.
type Value = Vec<Vec<f32>>;

pub(crate) struct Reference {
    graph: Arc<Graph>,
    weights: Arc<dyn Weights>,
    /// Keys and then values, by cache, sequence and position.
    caches: HashMap<(CacheId, u32, usize), Vec<f32>>,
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

    /// `first` stands in for the first input.
    fn evaluate(&self, id: NodeId, table: Table, first: Option<&Value>) -> Value {
        let node = &self.graph[id];
        let rows = if node.constant { 1 } else { table.header().rows as usize };
        let input = |nth: usize, row: usize| {
            first.filter(|_| nth == 0).map_or_else(|| self.value(node.inputs[nth], row), |first| &first[row])
        };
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
            Op::CacheWrite(_) => each(&|row| [input(0, row), input(1, row)].concat()),
            Op::Attend { cache, heads, scale, window } => each(&|row| {
                let (entry, shape) = (table.row(row), &self.graph.caches[cache]);
                let seen: Vec<_> = entry
                    .keys(window)
                    .map(|position| {
                        self.caches[&(cache, entry.pages, position)].split_at(shape.heads * shape.key_width)
                    })
                    .collect();

                let attend = |(head, query): (usize, &[f32])| {
                    let own = head / (heads / shape.heads);
                    let scores: Vec<_> = seen
                        .iter()
                        .map(|(keys, _)| scale.get() * dot(query, &keys[own * shape.key_width..][..shape.key_width]))
                        .collect();
                    let largest = scores.iter().copied().fold(f32::MIN, f32::max);
                    let weights: Vec<_> = scores.iter().map(|score| (score - largest).exp()).collect();
                    let total: f32 = weights.iter().sum();
                    let mixed = |at: usize| {
                        seen.iter()
                            .zip(&weights)
                            .map(|((_, values), weight)| weight * values[own * shape.value_width + at])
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

/// The logits that a model would give if each of `residuals` were what its last layer left. Gives nothing if the logits
/// depend on more than that.
pub fn lens(graph: Arc<Graph>, weights: Arc<dyn Weights>, residuals: Vec<Vec<f32>>) -> Option<Vec<Vec<f32>>> {
    let (last, header) = (*graph.hidden.last()?, Header { rows: residuals.len() as u32, wanted: 0 });
    let (mut after, mut open) = (BTreeSet::new(), vec![graph.logits()]);
    while let Some(id) = open.pop() {
        if id != last && after.insert(id) {
            open.extend(&graph[id].inputs);
        }
    }
    let mut reference = Reference::new(graph.clone(), weights);
    reference.values = vec![Value::new(); graph.node_count()];
    reference.values[last.0] = residuals;
    for id in after {
        if matches!(graph[id].op, Op::Token | Op::Position | Op::Attend { .. } | Op::CacheWrite(_)) {
            return None;
        }
        reference.values[id.0] = reference.evaluate(id, Table(&header.words()), None);
    }
    Some(std::mem::take(&mut reference.values[graph.logits().0]))
}

impl Executor for Reference {
    fn run(&mut self, step: &Step, mut probe: Probe) -> Result<()> {
        let (graph, header) = (self.graph.clone(), step.table.header());
        let probing = matches!(probe, Probe::Values(_));
        let mut show = |node: NodeId, encoding, width, values: &mut Value| {
            if let Probe::Values(visit) = &mut probe {
                visit(Seen { launch: None, node, encoding, width, values });
            }
        };
        self.values.clear();
        for id in graph.ids() {
            let node = &graph[id];
            // A probe sees a value again wherever a tape would round it, and may round it.
            let read = (probing && node.op.is_heavy() && !graph[node.inputs[0]].constant).then(|| {
                let (encoding, width) = match node.op {
                    Op::Linear(tensor) if self.weights.format(tensor).is_integer() => {
                        (Encoding::Int8, graph.tensors[tensor].columns())
                    }
                    _ => (Encoding::Bf16, graph[node.inputs[0]].len),
                };
                let mut read = self.values[node.inputs[0].0].clone();
                show(node.inputs[0], encoding, width, &mut read);
                read
            });
            let mut value = self.evaluate(id, step.table, read.as_ref());
            if let Op::CacheWrite(cache) = node.op {
                let width = graph[node.inputs[0]].len + graph[node.inputs[1]].len;
                show(id, Encoding::Bf16, width, &mut value);
                let entries = (0..).map(|row| step.table.row(row));
                let written = value.drain(..).zip(entries).filter(|(_, entry)| entry.slot != NO_SLOT);
                self.caches.extend(written.map(|(both, entry)| ((cache, entry.pages, entry.slot as usize), both)));
            } else if !node.constant {
                show(id, Encoding::F32, node.len, &mut value);
            }
            self.values.push(value);
            let spent = |input: &&NodeId| {
                graph.users(**input).all(|user| user <= id)
                    && **input != graph.logits()
                    && !graph.hidden.contains(input)
            };
            node.inputs.iter().filter(spent).for_each(|input| self.values[input.0] = Vec::new());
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
