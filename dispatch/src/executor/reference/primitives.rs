//! One plain loop for each primitive. These define what the kernels must compute, so they share no code with them.

use std::collections::HashMap;

use hipc_ir::format::{self, Weights};
use hipc_ir::graph::{Graph, Op};
use hipc_ir::op::Binary;
use hipc_ir::op::index;
use hipc_ir::primitive::history::{History, Ring};
use hipc_ir::primitive::pool::{self, How};
use hipc_ir::primitive::recurrence::{Decay, Matrices};
use hipc_ir::primitive::{cache_write, conv, linear, recurrence};
use hipc_ir::table::{Row, Table};
use hipc_ir::{CacheId, StateId, TensorId};
use rayon::prelude::*;

use super::attention::{Keys, attend, choose_keys};

/// One array for each row, or a single one for a constant.
pub(super) type Value = Vec<Vec<f32>>;

/// One position of one sequence, in a cache or a state.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct At<Id> {
    pub id: Id,
    pub sequence: usize,
    pub position: usize,
}

impl<Id> At<Id> {
    pub fn new(id: Id, row: &Row, position: usize) -> Self {
        Self { id, sequence: row.sequence as usize, position }
    }
}

/// All that the sequences have had. Nothing is paged or forgotten, so a row that runs again simply replaces its entry.
#[derive(Default)]
pub(super) struct Memory {
    /// Keys, and then values.
    pub caches: HashMap<At<CacheId>, Vec<f32>>,
    /// The inputs that each recurrent node has had.
    pub inputs: HashMap<At<StateId>, Vec<Vec<f32>>>,
    /// By state and sequence.
    pub shortcuts: HashMap<(StateId, u32), Shortcut>,
}

/// A recurrence's matrices after some positions, to save starting over.
pub(super) struct Shortcut {
    positions: usize,
    matrices: Vec<f32>,
}

/// One node, in one forward.
pub(super) struct Evaluation<'a> {
    pub graph: &'a Graph,
    pub weights: &'a dyn Weights,
    pub table: Table<'a>,
    /// Elements in one row of its result.
    pub len: usize,
    /// For each row, the node's inputs.
    pub inputs: Vec<Vec<&'a [f32]>>,
}

pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (a, a_rest) = a.as_chunks::<8>();
    let (b, b_rest) = b.as_chunks::<8>();
    let mut sums = [0.0; 8];
    for (a, b) in a.iter().zip(b) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

impl Evaluation<'_> {
    pub fn of(&self, op: &Op, memory: &mut Memory) -> Value {
        match *op {
            Op::Token => self.each(|row, _| vec![self.table.token(row) as f32]),
            Op::Position => self.each(|row, _| vec![row.rope_position as f32]),
            Op::Literal(ref items) => vec![items.iter().map(|item| item.get()).collect()],
            Op::Tensor(tensor) => vec![self.weights.values(tensor, &self.graph.tensors[tensor])],
            Op::Row(ref op) => self.inputs.iter().map(|inputs| op.apply(inputs, self.len)).collect(),
            Op::Lookup(table) => self.inputs.iter().map(|inputs| self.look_up(table, inputs[0])).collect(),
            Op::Linear(matrix) => self.linear(matrix),
            Op::Ngram(nth) => self.each(|row, _| self.fetched(self.graph.ngrams[nth].at, row)),
            Op::Given(floats) => self.each(|row, _| self.fetched(floats.at, row)),
            Op::Collective(_) => unreachable!("the reference runs a model's own graph, and never its ranks'"),
            Op::Pool(node) => self.pool(node),
            Op::CacheWrite(_) => self.each(|_, inputs| {
                let cache_write::Inputs { keys, values } = cache_write::Inputs::of(inputs);
                [keys, values.unwrap_or_default()].concat()
            }),
            Op::Attend(ref node) => {
                self.each(|row, inputs| attend(node, node.inputs(inputs), self.keys(node.cache, row, memory)))
            }
            Op::ChooseKeys(node) => self
                .each(|row, inputs| choose_keys(node.rules, node.inputs(inputs), self.keys(node.cache, row, memory))),
            Op::Variable(_) => unreachable!("a variable is part of an attention"),
            Op::Conv(node) => {
                self.remember(node.ring.state, memory, |inputs| vec![conv::Inputs::of(inputs).input.to_vec()]);
                self.each(|row, inputs| conv(node.ring, row, conv::Inputs::of(inputs).weights, memory))
            }
            Op::Recurrence(node) => self.recurrence(node, memory),
            Op::Carry(ring) => {
                self.remember(ring.state, memory, |inputs| vec![inputs[0].to_vec()]);
                self.each(|_, _| Vec::new())
            }
            Op::Carried(ring) => self.each(|row, _| {
                let kept = memory.inputs.get(&At::new(ring.state, row, row.position.saturating_sub(1) as usize));
                kept.map_or_else(|| vec![0.0; self.len], |kept| kept[0].clone())
            }),
        }
    }

    /// A result for each row, from its entry in the table and its inputs.
    fn each(&self, result: impl Fn(&Row, &[&[f32]]) -> Vec<f32>) -> Value {
        self.inputs.iter().enumerate().map(|(row, inputs)| result(&self.table.row(row), inputs)).collect()
    }

    fn keys<'m>(&self, id: CacheId, row: &'m Row, memory: &'m Memory) -> Keys<'m> {
        Keys { id, cache: self.graph.caches[id], row, memory }
    }

    /// Keeps some of each row's inputs, for later positions.
    fn remember(&self, state: StateId, memory: &mut Memory, kept: impl Fn(&[&[f32]]) -> Vec<Vec<f32>>) {
        for (row, inputs) in self.inputs.iter().enumerate() {
            let row = self.table.row(row);
            memory.inputs.insert(At::new(state, &row, row.position as usize), kept(inputs));
        }
    }

    fn weight_row(&self, tensor: TensorId, row: usize) -> Vec<f32> {
        let mut values = vec![0.0; self.graph.tensors[tensor].columns()];
        self.weights.dequantize(tensor, row, &mut format::Row::default(), &mut values);
        values
    }

    fn look_up(&self, table: TensorId, ids: &[f32]) -> Vec<f32> {
        let rows = self.graph.tensors[table].rows();
        ids.iter().flat_map(|&id| self.weight_row(table, index(id, rows))).collect()
    }

    fn fetched(&self, first: usize, row: &Row) -> Vec<f32> {
        let words = &self.table.0[row.fetched as usize + first..][..self.len];
        words.iter().map(|&word| f32::from_bits(word)).collect()
    }

    fn pool(&self, node: pool::Node) -> Value {
        let pooled = |nth: usize| {
            let rows = Vec::from_iter(node.rows(self.table, nth).map(|row| self.inputs[row][0]));
            let column = |at: usize| rows.iter().map(move |row| f64::from(row[at]));
            match node.how {
                How::Mean => (0..self.len).map(|at| (column(at).sum::<f64>() / rows.len() as f64) as f32).collect(),
                How::Max => {
                    (0..self.len).map(|at| column(at).fold(f64::MIN, |a, b| Binary::Max.apply(a, b)) as f32).collect()
                }
                How::First => rows[0].to_vec(),
                How::Last => rows[rows.len() - 1].to_vec(),
                How::Join => rows.concat(),
            }
        };
        (0..self.table.header().wanted as usize).map(pooled).collect()
    }

    fn linear(&self, matrix: TensorId) -> Value {
        let tensor = &self.graph.tensors[matrix];
        let rows = Vec::from_iter(self.inputs.iter().map(|inputs| linear::Inputs::of(inputs)));
        if rows.iter().all(|row| row.ids.is_none()) {
            return self.products(matrix, 0, &Vec::from_iter(rows.iter().map(|row| row.input)));
        }
        let with_experts = |linear::Inputs { input, ids }: linear::Inputs<&[f32]>| {
            // One vector serves all the chosen experts, or each has its own.
            let pairs = ids.unwrap_or_default().iter().zip(input.chunks(tensor.columns()).cycle());
            pairs.flat_map(|(&id, x)| self.products(matrix, index(id, tensor.experts()), &[x]).concat()).collect()
        };
        rows.into_iter().map(with_experts).collect()
    }

    /// Each vector times one expert's matrix.
    fn products(&self, matrix: TensorId, expert: usize, vectors: &[&[f32]]) -> Value {
        let outputs = self.graph.tensors[matrix].expert_rows();
        let with_row = |output: usize| {
            let weights = self.weight_row(matrix, expert * outputs + output);
            Vec::from_iter(vectors.iter().map(|vector| dot(&weights, vector)))
        };
        let columns: Vec<_> = (0..outputs).into_par_iter().with_min_len(256).map(with_row).collect();
        (0..vectors.len()).map(|vector| columns.iter().map(|column| column[vector]).collect()).collect()
    }

    fn recurrence(&self, node: recurrence::Node, memory: &mut Memory) -> Value {
        let rate = self.inputs.first().and_then(|inputs| node.matrices.inputs(inputs).rate);
        let of_rows = |inputs: &[&[f32]]| inputs.len() - usize::from(rate.is_some());
        self.remember(node.state, memory, |inputs| {
            inputs[..of_rows(inputs)].iter().map(|input| input.to_vec()).collect()
        });
        // In the order of their positions, each row goes on from where the last one of its sequence has ended.
        let mut order = Vec::from_iter(0..self.inputs.len());
        order.sort_by_key(|&row| self.table.row(row).position);
        let mut results = vec![Vec::new(); order.len()];
        for row in order {
            results[row] = recurrence_up_to(node, rate, &self.table.row(row), memory);
        }
        results
    }
}

fn conv(ring: Ring, row: &Row, weights: &[f32], memory: &Memory) -> Vec<f32> {
    let History { width, taps, dilation } = ring.history;
    let earlier = |tap: usize| {
        let position = (row.position as usize).checked_sub((taps - 1 - tap) * dilation)?;
        Some((tap, &memory.inputs[&At::new(ring.state, row, position)][0]))
    };
    let inputs = Vec::from_iter((0..taps).filter_map(earlier));
    (0..width).map(|at| inputs.iter().map(|(tap, input)| weights[tap * width + at] * input[at]).sum()).collect()
}

/// The result at a row's position, from the inputs of all positions up to it.
fn recurrence_up_to(node: recurrence::Node, rate: Option<&[f32]>, row: &Row, memory: &mut Memory) -> Vec<f32> {
    let Matrices { heads, key_width, value_width, .. } = node.matrices;
    let last = row.position as usize;
    let shortcut = memory.shortcuts.remove(&(node.state, row.sequence)).filter(|shortcut| shortcut.positions <= last);
    let Shortcut { positions: first, mut matrices } =
        shortcut.unwrap_or_else(|| Shortcut { positions: 0, matrices: vec![0.0; heads * key_width * value_width] });
    let mut result = Vec::new();
    for position in first..=last {
        let inputs = Vec::from_iter(memory.inputs[&At::new(node.state, row, position)].iter().map(Vec::as_slice));
        result =
            recurrence_step(node.matrices, &mut matrices, recurrence::Inputs { rate, ..node.matrices.inputs(&inputs) });
    }
    memory.shortcuts.insert((node.state, row.sequence), Shortcut { positions: last + 1, matrices });
    result
}

/// Takes one position's inputs into a recurrence's `matrices`, and gives its result there.
pub fn recurrence_step(shape: Matrices, matrices: &mut [f32], inputs: recurrence::Inputs<&[f32]>) -> Vec<f32> {
    let Matrices { heads, key_heads, key_width, value_width, .. } = shape;
    let times = |vector: &[f32], matrix: &[f32]| {
        let column = |at: usize| matrix.chunks(value_width).zip(vector).map(|(line, by)| line[at] * by).sum::<f32>();
        Vec::from_iter((0..value_width).map(column))
    };
    let mut result = Vec::new();
    for (head, matrix) in matrices.chunks_mut(key_width * value_width).enumerate() {
        let key_at = head / (heads / key_heads) * key_width;
        let query = &inputs.queries[key_at..][..key_width];
        let key = &inputs.keys[key_at..][..key_width];
        let log_decay = &inputs.log_decay[head * shape.decay_width()..];
        for (at, element) in matrix.iter_mut().enumerate() {
            let own = match shape.decay {
                Decay::ByHead => log_decay[0],
                Decay::ByKey => log_decay[at / value_width],
                Decay::ByValue => log_decay[at % value_width],
            };
            *element *= (own * inputs.rate.map_or(1.0, |rate| rate[head * key_width * value_width + at])).exp();
        }
        let mut change = inputs.values[head * value_width..][..value_width].to_vec();
        if let Some(beta) = inputs.beta {
            change.iter_mut().zip(times(key, matrix)).for_each(|(value, known)| *value = beta[head] * (*value - known));
        }
        for (at, element) in matrix.iter_mut().enumerate() {
            *element += key[at / value_width] * change[at % value_width];
        }
        result.extend(times(query, matrix));
    }
    result
}
