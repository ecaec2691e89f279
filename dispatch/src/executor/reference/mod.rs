//! The oracle for every forward and kernel: the unfused graph, node by node, in plain loops that round nothing to bf16.
//!
//! This file walks the graph, and `primitives.rs` and `attention.rs` have the loops.

mod attention;
mod primitives;

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;

use hipc_ir::format::Weights;
use hipc_ir::graph::{Graph, Op};
use hipc_ir::lower::{Options, prune};
use hipc_ir::primitive::logits::Scores;
use hipc_ir::table::{Header, Table};
use hipc_ir::tape::{Encoding, Key, Kv};
use hipc_ir::{CacheId, NodeId};
use hipc_kernels::cpu::sample::sample;
use hipc_kernels::cuda::Tuning;
use hipc_kernels::kv;
pub(crate) use primitives::dot;
pub use primitives::recurrence_step;
use primitives::{At, Evaluation, Memory, Value};

use super::{Executor, Output, Staged};
use crate::state::{Bank, Fork, FreshPage, Slot};
use crate::{Error, Probe, Result, Seen, noise};

/// The executor that `--device reference` names.
pub(crate) struct Reference {
    graph: Arc<Graph>,
    weights: Arc<dyn Weights>,
    /// Only the caches' format counts here.
    options: Options,
    memory: Memory,
    /// Each node's value in the last forward, until nothing needs it.
    values: Vec<Value>,
    tokens: Vec<u32>,
}

fn show(probe: &mut Probe, node: NodeId, encoding: Encoding, width: usize, values: &mut Value) {
    if let Probe::Values(visit) = probe {
        visit(Seen { launch: None, node, encoding, width, values });
    }
}

/// A constant has one array for all rows.
fn row_of<'a>(graph: &Graph, values: &'a [Value], id: NodeId, row: usize) -> &'a [f32] {
    &values[id.0][if graph[id].constant { 0 } else { row }]
}

/// The rows for which a node reads its inputs.
fn input_rows(graph: &Graph, id: NodeId, table: Table) -> usize {
    if graph[id].constant {
        return 1;
    }
    let is_after_pooling = graph[id].inputs.iter().any(|&input| graph[input].pooled);
    (if is_after_pooling { table.header().wanted } else { table.header().rows }) as usize
}

impl Reference {
    pub fn new(graph: Arc<Graph>, weights: Arc<dyn Weights>, options: Options) -> Self {
        Self { graph, weights, options, memory: Memory::default(), values: Vec::new(), tokens: Vec::new() }
    }

    fn value(&self, id: NodeId, row: usize) -> &[f32] {
        row_of(&self.graph, &self.values, id, row)
    }

    /// `first` stands in for the first input.
    fn evaluate(&mut self, id: NodeId, table: Table, first: Option<&Value>) -> Value {
        let graph = &*self.graph;
        let node = &graph[id];
        let rows = input_rows(graph, id, table);
        let inputs_of = |row: usize| {
            let mut inputs = Vec::from_iter(node.inputs.iter().map(|&input| row_of(graph, &self.values, input, row)));
            if let Some(first) = first {
                inputs[0] = &first[row];
            }
            inputs
        };
        let inputs = (0..rows).map(inputs_of).collect();
        Evaluation { graph, weights: &*self.weights, table, len: node.len, inputs }.of(&node.op, &mut self.memory)
    }

    /// A probe sees a value again wherever a tape would round it, and may round it. This gives what it leaves.
    fn probed_input(&self, id: NodeId, rows: usize, probe: &mut Probe) -> Option<Value> {
        if !matches!(probe, Probe::Values(_)) {
            return None;
        }
        let graph = &self.graph;
        let encoding = noise::input_encoding(graph, &*self.weights, &self.options, id)?;
        let input = graph[id].inputs[0];
        let width = match graph[id].op {
            Op::Linear(tensor) => graph.tensors[tensor].columns(),
            _ => graph[input].len,
        };
        let mut read = Vec::from_iter((0..rows).map(|row| self.value(input, row).to_vec()));
        show(probe, input, encoding, width, &mut read);
        Some(read)
    }

    /// `entries` has each row's keys and then its values, as the node `id` has given them.
    fn write_cache(&mut self, id: NodeId, cache: CacheId, mut entries: Value, table: Table, probe: &mut Probe) {
        let shape = self.options.cache_shape(&self.graph, cache);
        if shape.kv == Kv::Q8 {
            for entry in &mut entries {
                let (keys, values) = entry.split_at_mut(shape.heads * shape.key_width);
                keys.chunks_mut(shape.key_width).chain(values.chunks_mut(shape.value_width.max(1))).for_each(kv::round);
            }
        }
        // A probe sees zeros for a row that writes nothing, as it does on a device.
        for (row, entry) in entries.iter_mut().enumerate() {
            if table.row(row).entry(shape.every).is_none() {
                entry.fill(0.0);
            }
        }
        let width = shape.heads * (shape.key_width + shape.value_width);
        show(probe, id, noise::cache_encoding(shape.kv), width, &mut entries);
        for (row, entry) in entries.into_iter().enumerate() {
            let row = table.row(row);
            if let Some(written) = row.entry(shape.every) {
                self.memory.caches.insert(At::new(cache, &row, written), entry);
            }
        }
    }

    /// Frees the inputs of a node that no later one reads, and that are no output.
    fn drop_spent_inputs(&mut self, id: NodeId, scores: Scores) {
        let graph = &self.graph;
        for &input in &graph[id].inputs {
            let is_output = input == scores.logits || Some(input) == scores.ids || graph.hidden.contains(&input);
            if !is_output && graph.users(input).all(|user| user <= id) {
                self.values[input.0] = Value::new();
            }
        }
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
    let mut reference = Reference::new(graph.clone(), weights, Options::default());
    reference.values = vec![Value::new(); graph.node_count()];
    reference.values[last.0] = residuals;
    for id in after {
        let needs_table = matches!(graph[id].op, Op::Token | Op::Position | Op::Ngram(_) | Op::Given(_) | Op::Pool(_));
        if needs_table || graph[id].op.writes_state() {
            return None;
        }
        reference.values[id.0] = reference.evaluate(id, Table(&header.words()), None);
    }
    Some(std::mem::take(&mut reference.values[graph.logits().0]))
}

/// It prepares nothing, and reads the host's own table.
impl Executor for Reference {
    fn prepare(&mut self, _: &[Key]) -> Result<()> {
        Ok(())
    }

    fn ready_keys(&self) -> Vec<Key> {
        Vec::new()
    }

    fn prepare_chain(&mut self, _: &[Staged]) -> Result<bool> {
        Ok(false)
    }

    fn update(&mut self, _: Table, _: &[Range<usize>], _: &[FreshPage]) -> Result<()> {
        Ok(())
    }

    fn run(&mut self, key: Key, table: Table, mut probe: Probe) -> Result<()> {
        let graph = self.graph.clone();
        let scores = graph.scores(key.draft);
        let live = prune(&graph, key, scores);
        self.values = vec![Value::new(); graph.node_count()];
        for id in graph.ids().filter(|id| live[id.0].is_some()) {
            let first = self.probed_input(id, input_rows(&graph, id, table), &mut probe);
            let mut value = self.evaluate(id, table, first.as_ref());
            if let Op::CacheWrite(cache) = graph[id].op {
                // Its readers take it from the cache, and so are given no elements.
                let rows = value.len();
                self.write_cache(id, cache, value, table, &mut probe);
                value = vec![Vec::new(); rows];
            } else if !graph[id].constant {
                show(&mut probe, id, Encoding::F32, graph[id].len, &mut value);
            }
            self.values[id.0] = value;
            self.drop_spent_inputs(id, scores);
        }
        let token = |row| {
            let ids = scores.ids.map(|ids| self.value(ids, row));
            sample(self.value(scores.logits, row), ids, graph.vocabulary(), table, &table.row(row))
        };
        let sampled = if graph.encodes.is_some() { 0 } else { table.header().wanted as usize };
        self.tokens = (0..sampled).map(token).collect();
        Ok(())
    }

    fn run_chain(&mut self, _: usize, _: &mut [u32]) -> Result<()> {
        unreachable!("it prepares no chain")
    }

    fn tuning(&self) -> Option<Tuning> {
        None
    }

    fn tune(&mut self, _: Tuning) {}

    fn bandwidth(&mut self) -> Result<Option<f64>> {
        Ok(None)
    }

    fn has_given_up(&self) -> bool {
        false
    }

    fn peak(&self, _: bool) -> Option<f64> {
        None
    }

    fn fork(&mut self, fork: &Fork) -> Result<()> {
        fn copy<Id: Copy + Eq + Hash, V: Clone>(all: &mut HashMap<At<Id>, V>, fork: &Fork) {
            let own = all.iter().filter(|(at, _)| at.sequence == fork.from);
            let copies = Vec::from_iter(own.map(|(&at, value)| (At { sequence: fork.to, ..at }, value.clone())));
            all.extend(copies);
        }
        copy(&mut self.memory.caches, fork);
        copy(&mut self.memory.inputs, fork);
        self.memory.shortcuts.clear();
        Ok(())
    }

    fn identity(&self) -> Result<String> {
        Err(Error::Usage("`--device reference` has no pages, and so cannot keep prefixes on disk".into()))
    }

    fn slot_bytes(&self, _: Bank) -> usize {
        unreachable!("it has no slots")
    }

    fn download(&mut self, _: Slot, _: &mut [u8]) -> Result<()> {
        unreachable!("it has no slots")
    }

    fn upload(&mut self, _: Slot, _: &[u8]) -> Result<()> {
        unreachable!("it has no slots")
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
