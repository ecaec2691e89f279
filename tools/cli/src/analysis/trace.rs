//! A run's values at its landmarks, and how far two such records are apart.

use std::collections::HashMap;

use hipc_dispatch::noise::Distance;
use hipc_dispatch::recurrence_step;
use hipc_ir::graph::{Graph, Op};
use hipc_ir::primitive::recurrence;
use hipc_ir::tape::Kv;

use super::landmarks::{Kind, LOGITS, Landmark, delta_inputs};

/// The values that one run, or a dump of one, has at its landmarks.
#[derive(Default)]
pub struct Trace {
    pub tokens: usize,
    /// By a landmark's name: its rows, one after another.
    pub values: HashMap<String, Vec<f32>>,
    /// The only tokens that have logits, in a dump that keeps a sample.
    pub columns: Option<Vec<u32>>,
    /// Whether the CPU ran any of it.
    pub on_cpu: bool,
    /// Whether a GPU ran any of it.
    pub on_gpu: bool,
    /// The format of its caches. A dump has none.
    pub kv: Option<Kv>,
}

/// One row of a landmark, in two traces.
pub struct RowPair<'a> {
    pub position: usize,
    pub found: Vec<f32>,
    pub expected: &'a [f32],
}

/// One row's error.
#[derive(Clone, Copy, Default)]
pub struct RowError {
    pub position: usize,
    pub error: f64,
}

/// Each row's distance from the expected one, relative to that.
pub fn errors(rows: &[RowPair]) -> Vec<RowError> {
    let distances = Vec::from_iter(rows.iter().map(|row| Distance::new(&row.found, row.expected)));
    let usual_size = Distance::usual_size(&distances);
    let error =
        |(row, distance): (&RowPair, Distance)| RowError { position: row.position, error: distance.error(usual_size) };
    rows.iter().zip(distances).map(error).collect()
}

/// The share of experts that only one of two rows has chosen.
fn unshared(row: &RowPair) -> RowError {
    let shared = row.found.iter().filter(|id| row.expected.contains(id)).count();
    let most = row.found.len().max(row.expected.len());
    RowError { position: row.position, error: 1.0 - shared as f64 / most as f64 }
}

impl Trace {
    /// One token's row of a landmark that has a row for each.
    pub fn row(&self, name: &str, position: usize) -> Option<&[f32]> {
        let values = self.values.get(name)?;
        let width = values.len() / self.tokens;
        Some(&values[position * width..][..width])
    }

    /// Brings a run's raw values into the form that each landmark's kind describes.
    pub fn settle(&mut self, graph: &Graph, landmarks: &[Landmark]) {
        for landmark in landmarks {
            match (&landmark.kind, &graph[landmark.node].op) {
                (Kind::ByExpert { chosen }, _) => self.sort_by_expert(&landmark.name, chosen),
                (Kind::State { module }, Op::Recurrence(rule)) => {
                    let state = self.last_state(module, rule.matrices, landmark.width(graph));
                    self.values.insert(landmark.name.clone(), state);
                }
                _ => {}
            }
        }
        // The others have needed these in the router's order.
        for landmark in landmarks.iter().filter(|landmark| landmark.kind == Kind::Chosen) {
            self.sort_by_expert(&landmark.name, &landmark.name);
        }
    }

    fn sort_by_expert(&mut self, name: &str, chosen: &str) {
        let mut sorted = Vec::new();
        for position in 0..self.tokens {
            let (Some(row), Some(ids)) = (self.row(name, position), self.row(chosen, position)) else { return };
            let mut parts = Vec::from_iter(ids.iter().zip(row.chunks(row.len() / ids.len())));
            parts.sort_by(|(one, _), (other, _)| one.total_cmp(other));
            sorted.extend(parts.into_iter().flat_map(|(_, part)| part));
        }
        self.values.insert(name.to_owned(), sorted);
    }

    /// What the recurrence makes of the inputs that this run gave it. A device's own state shows in the rule's results.
    fn last_state(&self, module: &str, shape: recurrence::Matrices, elements: usize) -> Vec<f32> {
        let names = delta_inputs(module);
        let mut matrices = vec![0.0; elements];
        for position in 0..self.tokens {
            let inputs = names.each_ref().map(|name| self.row(name, position).expect("a state comes with its inputs"));
            recurrence_step(shape, &mut matrices, shape.inputs(&inputs));
        }
        matrices
    }

    /// A landmark's rows here and in `expected`, if both have it at one size. Where the two have chosen other experts,
    /// the experts' values have nothing in common, and those rows are left out.
    pub fn rows_beside<'a>(&self, expected: &'a Trace, landmark: &Landmark) -> Option<Vec<RowPair<'a>>> {
        let rows = landmark.rows(self.tokens);
        let all_found = self.values.get(&landmark.name)?;
        let all_expected = expected.values.get(&landmark.name)?;
        let columns = expected.columns.as_ref().filter(|_| landmark.name == LOGITS);
        let has_one_size = all_found.len() == all_expected.len() || columns.is_some() || landmark.kind == Kind::Chosen;
        if !has_one_size || all_expected.is_empty() {
            return None;
        }
        let mut pairs = Vec::new();
        let both = all_found.chunks(all_found.len() / rows).zip(all_expected.chunks(all_expected.len() / rows));
        for (position, (found, expected_row)) in (self.tokens - rows..).zip(both) {
            if let Kind::ByExpert { chosen } = &landmark.kind
                && self.row(chosen, position) != expected.row(chosen, position)
            {
                continue;
            }
            // A column past a row's end gives NaN.
            let at = |&column: &u32| found.get(column as usize).copied().unwrap_or(f32::NAN);
            let found = columns.map_or_else(|| found.to_vec(), |columns| columns.iter().map(at).collect());
            pairs.push(RowPair { position, found, expected: expected_row });
        }
        (!pairs.is_empty()).then_some(pairs)
    }

    /// The error of each row that can be compared with `expected`.
    pub fn errors(&self, expected: &Trace, landmark: &Landmark) -> Option<Vec<RowError>> {
        let rows = self.rows_beside(expected, landmark)?;
        Some(if landmark.kind == Kind::Chosen { rows.iter().map(unshared).collect() } else { errors(&rows) })
    }
}
