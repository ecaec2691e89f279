//! One plain loop for each primitive. These define what the kernels must compute, so they share no code with them.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use hipc_ir::format::{self, Weights};
use hipc_ir::graph::{Cache, Graph, Op};
use hipc_ir::op::{index, rank};
use hipc_ir::primitive::delta_rule::Matrices;
use hipc_ir::primitive::history::{History, Ring};
use hipc_ir::primitive::{attend, cache_write, choose_keys, conv, delta_rule, linear};
use hipc_ir::table::{Row, Table};
use hipc_ir::{CacheId, StateId, TensorId};
use rayon::prelude::*;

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

/// A delta rule's matrices after some positions, to save starting over.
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
            Op::Ngram(nth) => self.each(|row, _| self.fetched(nth, row)),
            Op::CacheWrite(_) => self.each(|_, inputs| {
                let cache_write::Inputs { keys, values } = cache_write::Inputs::of(inputs);
                [keys, values].concat()
            }),
            Op::Attend(node) => self.each(|row, inputs| self.attend(node, row, attend::Inputs::of(inputs), memory)),
            Op::ChooseKeys(node) => {
                self.each(|row, inputs| self.choose_keys(node, row, choose_keys::Inputs::of(inputs).queries, memory))
            }
            Op::Conv(node) => {
                self.remember(node.ring.state, memory, |inputs| vec![conv::Inputs::of(inputs).input.to_vec()]);
                self.each(|row, inputs| conv(node.ring, row, conv::Inputs::of(inputs).weights, memory))
            }
            Op::DeltaRule(node) => self.delta_rule(node, memory),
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

    fn fetched(&self, ngram: usize, row: &Row) -> Vec<f32> {
        let words = &self.table.0[row.fetched as usize + self.graph.ngrams[ngram].at..][..self.len];
        words.iter().map(|&word| f32::from_bits(word)).collect()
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
        let outputs = self.graph.tensors[matrix].rows() / self.graph.tensors[matrix].experts();
        let with_row = |output: usize| {
            let weights = self.weight_row(matrix, expert * outputs + output);
            Vec::from_iter(vectors.iter().map(|vector| dot(&weights, vector)))
        };
        let columns: Vec<_> = (0..outputs).into_par_iter().with_min_len(256).map(with_row).collect();
        (0..vectors.len()).map(|vector| columns.iter().map(|column| column[vector]).collect()).collect()
    }

    fn attend(&self, node: attend::Node, row: &Row, inputs: attend::Inputs<&[f32]>, memory: &Memory) -> Vec<f32> {
        let Cache { heads: kv_heads, key_width, value_width, .. } = self.graph.caches[node.cache];
        let chosen = inputs.only.map(|list| &list[1..=list[0] as usize]);
        let is_chosen = |position: &usize| {
            chosen.is_none_or(|chosen| chosen.binary_search_by(|key| key.total_cmp(&(*position as f32))).is_ok())
        };
        let visible = row.keys(node.window, node.ahead).filter(is_chosen);
        let entries = Vec::from_iter(visible.map(|position| &memory.caches[&At::new(node.cache, row, position)]));

        let mut result = Vec::new();
        for (head, query) in inputs.queries.chunks(key_width).enumerate() {
            let kv_head = head / (node.heads / kv_heads);
            let key_at = kv_head * key_width;
            let value_at = kv_heads * key_width + kv_head * value_width;
            let scores = entries.iter().map(|entry| node.scale.get() * dot(query, &entry[key_at..][..key_width]));
            let scores = Vec::from_iter(scores);
            let largest = scores.iter().copied().fold(f32::MIN, f32::max);
            let weights = Vec::from_iter(scores.iter().map(|score| (score - largest).exp()));
            let total: f32 = weights.iter().sum();
            for at in value_at..value_at + value_width {
                let mixed: f32 = entries.iter().zip(&weights).map(|(entry, weight)| weight * entry[at]).sum();
                result.push(mixed / total);
            }
        }
        result
    }

    fn choose_keys(&self, node: choose_keys::Node, row: &Row, queries: &[f32], memory: &Memory) -> Vec<f32> {
        let choose_keys::Node { cache, key_width, group, count } = node;
        let score = |nth: usize| {
            let key = &memory.caches[&At::new(cache, row, (nth + 1) * group - 1)][..key_width];
            queries.chunks(key_width).map(|query| dot(query, key).max(0.0)).sum::<f32>()
        };
        let end = row.keys_end as usize;
        let mut groups = Vec::from_iter(0..end / group);
        groups.sort_by_cached_key(|&nth| Reverse(rank(score(nth))));
        let chosen = groups.into_iter().take(count).flat_map(|nth| nth * group..(nth + 1) * group);
        let positions = BTreeSet::from_iter(chosen.chain(end / group * group..end));

        let mut list = vec![positions.len() as f32];
        list.extend(positions.into_iter().map(|position| position as f32));
        list.resize(self.len, 0.0);
        list
    }

    fn delta_rule(&self, node: delta_rule::Node, memory: &mut Memory) -> Value {
        self.remember(node.state, memory, |inputs| inputs.iter().map(|input| input.to_vec()).collect());
        // In the order of their positions, each row goes on from where the last one of its sequence has ended.
        let mut order = Vec::from_iter(0..self.inputs.len());
        order.sort_by_key(|&row| self.table.row(row).position);
        let mut results = vec![Vec::new(); order.len()];
        for row in order {
            results[row] = delta_rule_up_to(node, &self.table.row(row), memory);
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
fn delta_rule_up_to(node: delta_rule::Node, row: &Row, memory: &mut Memory) -> Vec<f32> {
    let Matrices { heads, key_width, value_width } = node.matrices;
    let last = row.position as usize;
    let shortcut = memory.shortcuts.remove(&(node.state, row.sequence)).filter(|shortcut| shortcut.positions <= last);
    let Shortcut { positions: first, mut matrices } =
        shortcut.unwrap_or_else(|| Shortcut { positions: 0, matrices: vec![0.0; heads * key_width * value_width] });
    let mut result = Vec::new();
    for position in first..=last {
        let inputs = Vec::from_iter(memory.inputs[&At::new(node.state, row, position)].iter().map(Vec::as_slice));
        result = delta_step(node.matrices, &mut matrices, delta_rule::Inputs::of(&inputs));
    }
    memory.shortcuts.insert((node.state, row.sequence), Shortcut { positions: last + 1, matrices });
    result
}

/// Takes one position's inputs into a delta rule's `matrices`, and gives its result there.
pub fn delta_step(shape: Matrices, matrices: &mut [f32], inputs: delta_rule::Inputs<&[f32]>) -> Vec<f32> {
    let Matrices { heads, key_width, value_width } = shape;
    let times = |vector: &[f32], matrix: &[f32]| {
        let column = |at: usize| matrix.chunks(value_width).zip(vector).map(|(line, by)| line[at] * by).sum::<f32>();
        Vec::from_iter((0..value_width).map(column))
    };
    let mut result = Vec::new();
    for (head, matrix) in matrices.chunks_mut(key_width * value_width).enumerate() {
        let own = inputs.all().map(|input| &input[head * input.len() / heads..][..input.len() / heads]);
        let delta_rule::Inputs { queries: query, keys: key, values: value, beta, log_decay } =
            delta_rule::Inputs::of(&own);
        matrix.iter_mut().for_each(|element| *element *= log_decay[0].exp());
        let change =
            Vec::from_iter(value.iter().zip(times(key, matrix)).map(|(value, known)| beta[0] * (value - known)));
        for (at, element) in matrix.iter_mut().enumerate() {
            *element += key[at / value_width] * change[at % value_width];
        }
        result.extend(times(query, matrix));
    }
    result
}
