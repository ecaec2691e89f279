//! The oracle for every pass and kernel: the unfused graph, node by node, in plain loops that round nothing to bf16.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex, PoisonError};

use hipc_ir::format::{Row, Weights};
use hipc_ir::graph::{Graph, Op, State};
use hipc_ir::lower::{Options, prune};
use hipc_ir::op::{index, rank};
use hipc_ir::table::{self, Header, NO_SLOT, Table};
use hipc_ir::tape::{Encoding, Key, Kv, Target};
use hipc_ir::{CacheId, NodeId, StateId, TensorId};
use hipc_kernels::cpu::sample::sample;
use hipc_kernels::kv;
use rayon::prelude::*;

use super::{Executor, Output};
use crate::state::Fork;
use crate::{Probe, Result, Seen, noise};

/// One array for each row, or a single one for a constant.
type Value = Vec<Vec<f32>>;
type Matrices = (usize, Vec<f32>);

pub(crate) struct Reference {
    graph: Arc<Graph>,
    weights: Arc<dyn Weights>,
    /// Only the caches' format counts here.
    options: Options,
    /// Keys and then values, by cache, sequence and position.
    caches: HashMap<(CacheId, u32, usize), Vec<f32>>,
    /// Every input of each convolution, delta rule and carry, by state, sequence and position.
    history: HashMap<(StateId, u32, usize), Value>,
    /// A delta rule's matrices after some number of positions, to save starting over.
    matrices: Mutex<HashMap<(StateId, u32), Matrices>>,
    values: Vec<Value>,
    tokens: Vec<u32>,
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

impl Reference {
    pub fn new(graph: Arc<Graph>, weights: Arc<dyn Weights>, options: Options) -> Self {
        Self {
            graph,
            weights,
            options,
            caches: HashMap::new(),
            history: HashMap::new(),
            matrices: Mutex::default(),
            values: Vec::new(),
            tokens: Vec::new(),
        }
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
            Op::Token => each(&|row| vec![table.token(&table.row(row)) as f32]),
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
                let experts = self.graph.tensors[tensor].experts();
                let vectors = input(0, row).chunks(self.graph.tensors[tensor].columns());
                input(1, row)
                    .iter()
                    .zip(vectors.cycle())
                    .flat_map(|(&id, x)| self.products(tensor, index(id, experts), &[x]).concat())
                    .collect()
            }),
            Op::Ngram(nth) => each(&|row| {
                table.0[table.row(row).fetched as usize + self.graph.ngrams[nth].at..][..node.len]
                    .iter()
                    .map(|&word| f32::from_bits(word))
                    .collect()
            }),
            Op::Conv(state) => each(&|row| self.conv(state, &table.row(row), input(1, row))),
            Op::DeltaRule(state) => {
                let mut order: Vec<_> = (0..rows).collect();
                order.sort_by_key(|&row| table.row(row).position);
                let results =
                    BTreeMap::from_iter(order.into_iter().map(|row| (row, self.delta_rule(state, &table.row(row)))));
                results.into_values().collect()
            }
            Op::ChooseKeys { cache, group, count } => each(&|row| {
                let entry = table.row(row);
                let width = self.graph.caches[cache].key_width;
                let key = |nth: usize| &self.caches[&(cache, entry.sequence, nth * group + group - 1)][..width];
                let score =
                    |nth: usize| input(0, row).chunks(width).map(|query| dot(query, key(nth)).max(0.0)).sum::<f32>();
                let end = entry.keys_end as usize;
                let mut groups = Vec::from_iter(0..entry.keys_end as usize / group);
                groups.sort_by_cached_key(|&nth| std::cmp::Reverse(rank(score(nth))));
                let positions = groups
                    .into_iter()
                    .take(count)
                    .flat_map(|nth| nth * group..(nth + 1) * group)
                    .chain(end / group * group..end);
                let positions = BTreeSet::from_iter(positions);
                std::iter::once(positions.len())
                    .chain(positions)
                    .chain(std::iter::repeat(0))
                    .take(node.len)
                    .map(|number| number as f32)
                    .collect()
            }),
            Op::CacheWrite(_) => each(&|row| [input(0, row), input(1, row)].concat()),
            Op::Carry(_) => each(&|_| Vec::new()),
            Op::Carried(state) => each(&|row| {
                let entry = table.row(row);
                let kept = self.history.get(&(state, entry.sequence, entry.position.saturating_sub(1) as usize));
                kept.map_or_else(|| vec![0.0; node.len], |kept| kept[0].clone())
            }),
            Op::Attend { cache, heads, scale, window, ahead } => each(&|row| {
                let entry = table.row(row);
                let shape = &self.graph.caches[cache];
                let only = node.inputs.get(2).map(|_| &input(2, row)[1..=input(2, row)[0] as usize]);
                let visible = entry.keys(window, ahead).filter(|&position| {
                    only.is_none_or(|only| only.binary_search_by(|key| key.total_cmp(&(position as f32))).is_ok())
                });
                let seen: Vec<_> = visible
                    .map(|position| {
                        self.caches[&(cache, entry.sequence, position)].split_at(shape.heads * shape.key_width)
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

    fn conv(&self, state: StateId, row: &table::Row, weights: &[f32]) -> Vec<f32> {
        let State::History { width, taps, dilation } = self.graph.states[state] else {
            unreachable!("a convolution has a history")
        };
        let earlier = |tap: usize| {
            Some(
                &self.history
                    [&(state, row.sequence, (row.position as usize).checked_sub((taps - 1 - tap) * dilation)?)][0],
            )
        };
        let inputs: Vec<_> = (0..taps).filter_map(|tap| Some((tap, earlier(tap)?))).collect();
        (0..width).map(|at| inputs.iter().map(|(tap, input)| weights[tap * width + at] * input[at]).sum()).collect()
    }

    fn delta_rule(&self, state: StateId, row: &table::Row) -> Vec<f32> {
        let State::Matrices { heads, key_width, value_width } = self.graph.states[state] else {
            unreachable!("a delta rule has matrices")
        };
        let mut saved = self.matrices.lock().unwrap_or_else(PoisonError::into_inner);
        let position = row.position as usize;
        let usable = saved.remove(&(state, row.sequence)).filter(|(taken, _)| *taken <= position);
        let (taken, mut matrices) = usable.unwrap_or((0, vec![0.0; heads * key_width * value_width]));
        let read = |matrix: &[f32], by: &[f32]| {
            Vec::from_iter(
                (0..value_width)
                    .map(|at| matrix.chunks(value_width).zip(by).map(|(line, by)| line[at] * by).sum::<f32>()),
            )
        };
        let mut result = Vec::new();
        for inputs in (taken..=position).map(|position| &self.history[&(state, row.sequence, position)]) {
            result.clear();
            for (head, matrix) in matrices.chunks_mut(key_width * value_width).enumerate() {
                let [query, key, value, beta, log_decay] = std::array::from_fn(|nth| {
                    &inputs[nth][head * inputs[nth].len() / heads..][..inputs[nth].len() / heads]
                });
                matrix.iter_mut().for_each(|element| *element *= log_decay[0].exp());
                let change =
                    Vec::from_iter(value.iter().zip(read(matrix, key)).map(|(value, known)| beta[0] * (value - known)));
                matrix
                    .iter_mut()
                    .enumerate()
                    .for_each(|(at, element)| *element += key[at / value_width] * change[at % value_width]);
                result.extend(read(matrix, query));
            }
        }
        saved.insert((state, row.sequence), (position + 1, matrices));
        result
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
    let last = *graph.hidden.last()?;
    let header = Header { rows: residuals.len() as u32, ..Header::default() };
    let mut after = BTreeSet::new();
    let mut open = vec![graph.logits()];
    while let Some(id) = open.pop() {
        if id != last && after.insert(id) {
            open.extend(&graph[id].inputs);
        }
    }
    let mut reference = Reference::new(graph.clone(), weights, Options::new(Target::Cpu));
    reference.values = vec![Value::new(); graph.node_count()];
    reference.values[last.0] = residuals;
    for id in after {
        if matches!(graph[id].op, Op::Token | Op::Position | Op::Ngram(_)) || graph[id].op.writes_state() {
            return None;
        }
        reference.values[id.0] = reference.evaluate(id, Table(&header.words()), None);
    }
    Some(std::mem::take(&mut reference.values[graph.logits().0]))
}

impl Executor for Reference {
    fn run(&mut self, key: Key, table: Table, mut probe: Probe) -> Result<()> {
        let graph = self.graph.clone();
        let header = table.header();
        let probing = matches!(probe, Probe::Values(_));
        let mut show = |node: NodeId, encoding, width, values: &mut Value| {
            if let Probe::Values(visit) = &mut probe {
                visit(Seen { launch: None, node, encoding, width, values });
            }
        };
        let scores = graph.scores(key.draft);
        let live = prune(&graph, key, scores);
        self.values = vec![Value::new(); graph.node_count()];
        for id in graph.ids().filter(|id| live[id.0].is_some()) {
            let node = &graph[id];
            // A probe sees a value again wherever a tape would round it, and may round it.
            let read = (probing && node.op.rounds_input() && !graph[node.inputs[0]].constant).then(|| {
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
            if let Op::Conv(state) | Op::DeltaRule(state) | Op::Carry(state) = node.op {
                for (row, entry) in (0..header.rows as usize).map(|row| (row, table.row(row))) {
                    let inputs = node.inputs.iter().map(|&input| self.value(input, row).to_vec());
                    let inputs = inputs.take(if node.op == Op::Conv(state) { 1 } else { 5 }).collect();
                    self.history.insert((state, entry.sequence, entry.position as usize), inputs);
                }
            }
            let mut value = self.evaluate(id, table, read.as_ref());
            if let Op::CacheWrite(cache) = node.op {
                let width = graph[node.inputs[0]].len + graph[node.inputs[1]].len;
                let shape = self.options.cache_shape(&graph, cache);
                for both in value.iter_mut().filter(|_| shape.kv == Kv::Q8) {
                    let (keys, values) = both.split_at_mut(graph[node.inputs[0]].len);
                    keys.chunks_mut(shape.key_width).chain(values.chunks_mut(shape.value_width)).for_each(kv::round);
                }
                show(id, noise::cache_encoding(shape.kv), width, &mut value);
                let entries = (0..).map(|row| table.row(row));
                let written = value.drain(..).zip(entries).filter(|(_, entry)| entry.slot != NO_SLOT);
                self.caches.extend(written.map(|(both, entry)| ((cache, entry.sequence, entry.slot as usize), both)));
            } else if !node.constant {
                show(id, Encoding::F32, node.len, &mut value);
            }
            self.values[id.0] = value;
            let spent = |input: &&NodeId| {
                graph.users(**input).all(|user| user <= id)
                    && **input != scores.logits
                    && Some(**input) != scores.ids
                    && !graph.hidden.contains(input)
            };
            node.inputs.iter().filter(spent).for_each(|input| self.values[input.0] = Vec::new());
        }
        let token = |row| {
            sample(
                self.value(scores.logits, row),
                scores.ids.map(|ids| self.value(ids, row)),
                graph.vocabulary(),
                table,
                row,
            )
        };
        self.tokens = (0..header.wanted as usize).map(token).collect();
        Ok(())
    }

    fn fork(&mut self, fork: &Fork) -> Result<()> {
        fn copy<K: Copy + Eq + std::hash::Hash, V: Clone>(all: &mut HashMap<(K, u32, usize), V>, fork: &Fork) {
            let own = all
                .iter()
                .filter(|(key, _)| key.1 as usize == fork.from)
                .map(|(key, value)| ((key.0, fork.to as u32, key.2), value.clone()));
            all.extend(own.collect::<Vec<_>>());
        }
        copy(&mut self.caches, fork);
        copy(&mut self.history, fork);
        self.matrices = Mutex::default();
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
