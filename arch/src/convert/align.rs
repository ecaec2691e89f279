//! Holds the graph of a GGUF file against its source's, node by node. That shows that the file's keys describe the same model,
//! which matrix stands for which, and what each small tensor of the file must hold.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use hipc_ir::format::Weights;
use hipc_ir::graph::{Graph, Op};
use hipc_ir::op::{Binary, Real, Unary};
use hipc_ir::primitive::{RowOp, attend};
use hipc_ir::{NodeId, TensorId};

/// A key keeps an f32, so a number that is worked out from keys may be off by this share.
const TOLERANCE: f32 = 1e-5;
/// What stands for a divisor that must give zero.
const HUGE: f32 = 1e30;

/// What the file's tensors are, in the source's order of rows and columns.
#[derive(Default)]
pub(super) struct Alignment {
    /// For each of its matrices, the source's.
    pub matrices: BTreeMap<TensorId, TensorId>,
    /// The values of each of its small tensors.
    pub small: HashMap<TensorId, Vec<f32>>,
    /// Whether the graphs pair or pick elements differently. They are then the same model only if rows move to match.
    pub relies_on_order: bool,
}

/// A node of the file's graph, and its twin in the source's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Twins {
    file: NodeId,
    source: NodeId,
}

/// The two graphs, with what has been found so far.
struct Aligner<'a> {
    file: &'a Graph,
    source: &'a Graph,
    weights: &'a dyn Weights,
    found: Alignment,
}

fn is_close(one: f32, other: f32) -> bool {
    (one - other).abs() <= TOLERANCE * other.abs() + 1.0 / HUGE.sqrt() || one.to_bits() == other.to_bits()
}

/// The shorter repeats, as an operand does.
fn are_close(one: &[f32], other: &[f32]) -> bool {
    (0..one.len().max(other.len())).all(|at| is_close(one[at % one.len()], other[at % other.len()]))
}

/// `weights` are the source's. The error says where the two first differ.
pub(super) fn align(file: &Graph, source: &Graph, weights: &dyn Weights) -> Result<Alignment, String> {
    let mut aligner = Aligner { file, source, weights, found: Alignment::default() };
    for twins in aligner.walk()? {
        aligner.settle(twins)?;
    }
    Ok(aligner.found)
}

impl Aligner<'_> {
    /// Compares all that depends on the tokens, and gives the constants that it reads.
    fn walk(&mut self) -> Result<BTreeSet<Twins>, String> {
        let mut constants = BTreeSet::new();
        let mut seen = BTreeSet::new();
        let mut open = vec![Twins { file: self.file.logits(), source: self.source.logits() }];
        while let Some(twins) = open.pop() {
            let ours = &self.file[twins.file];
            let theirs = &self.source[twins.source];
            if ours.constant && theirs.constant {
                constants.insert(twins);
            } else if seen.insert(twins) {
                let is_alike = ours.len == theirs.len && ours.inputs.len() == theirs.inputs.len();
                if !is_alike || !self.is_same(&ours.op, &theirs.op) {
                    let own = self.source.describe(twins.source);
                    let other = self.file.describe(twins.file);
                    return Err(self.at(twins, &format!("has {own}, where the file would have {other}")));
                }
                let mut inputs = Vec::from_iter(
                    ours.inputs.iter().zip(&theirs.inputs).map(|(&file, &source)| Twins { file, source }),
                );
                if matches!(ours.op, Op::Row(RowOp::Gather { .. })) && self.are_other_indices(inputs[1]) {
                    self.found.relies_on_order = true;
                    inputs.pop();
                }
                open.extend(inputs);
            }
        }
        Ok(constants)
    }

    fn are_other_indices(&self, twins: Twins) -> bool {
        match (&self.file[twins.file].op, &self.source[twins.source].op) {
            (Op::Literal(ours), Op::Literal(theirs)) => ours != theirs,
            _ => false,
        }
    }

    fn is_same(&mut self, ours: &Op, theirs: &Op) -> bool {
        let are_alike = |one: Real, other: Real| is_close(one.get(), other.get());
        match (ours, theirs) {
            (&Op::Linear(file), &Op::Linear(source)) | (&Op::Lookup(file), &Op::Lookup(source)) => {
                let is_its_only_twin = *self.found.matrices.entry(file).or_insert(source) == source;
                is_its_only_twin && self.file.tensors[file].shape == self.source.tensors[source].shape
            }
            (&Op::Row(RowOp::Rope(file)), &Op::Row(RowOp::Rope(source))) => {
                self.found.relies_on_order |= file.adjacent != source.adjacent;
                file.width == source.width && file.pairs == source.pairs
            }
            (Op::Row(RowOp::Norm(file)), Op::Row(RowOp::Norm(source))) => {
                file.width == source.width && are_alike(file.eps, source.eps)
            }
            (Op::Attend(file), Op::Attend(source)) => {
                // A window that the context never fills is no window.
                let seen = |node: &attend::Node| {
                    node.window.filter(|&window| self.source.context.is_none_or(|context| window < context))
                };
                let rest = attend::Node { scale: source.scale, window: source.window, ..file.clone() };
                are_alike(file.scale, source.scale) && seen(file) == seen(source) && rest == *source
            }
            (&Op::CacheWrite(file), &Op::CacheWrite(source)) => {
                file == source && self.file.caches[file].every == self.source.caches[source].every
            }
            _ => ours == theirs,
        }
    }

    /// A message about a place in the program.
    fn at(&self, twins: Twins, difference: &str) -> String {
        let step = self.source.step_of(twins.source);
        let layer = step.layer.map(|layer| format!(" of layer {layer}")).unwrap_or_default();
        format!("`{}`{layer} ({}) {difference}", step.step, self.source.sources.place(step.span))
    }

    fn value_in_source(&self, id: NodeId) -> Vec<f32> {
        self.source.fold(id, &|tensor| self.weights.values(tensor, &self.source.tensors[tensor]))
    }

    /// The tensors that a constant of the file's graph needs, and that have no values yet.
    fn unknowns(&self, id: NodeId) -> Vec<TensorId> {
        let tensor_of = |id: NodeId| if let Op::Tensor(tensor) = self.file[id].op { Some(tensor) } else { None };
        let tensors = self.file.recipe(id).into_iter().filter_map(tensor_of);
        tensors.filter(|tensor| !self.found.small.contains_key(tensor)).collect()
    }

    fn value_in_file(&self, id: NodeId) -> Option<Vec<f32>> {
        self.unknowns(id).is_empty().then(|| self.file.fold(id, &|tensor| self.found.small[&tensor].clone()))
    }

    /// Gives the small tensors of a constant the values with which it equals its twin. Most have those of their namesakes.
    fn settle(&mut self, twins: Twins) -> Result<(), String> {
        let goal = self.value_in_source(twins.source);
        let is_met = |this: &Self| this.value_in_file(twins.file).is_some_and(|value| are_close(&value, &goal));
        let unknowns = self.unknowns(twins.file);
        for &tensor in &unknowns {
            self.take_from_namesake(tensor);
        }
        if is_met(self) {
            return Ok(());
        }
        for &tensor in &unknowns {
            let earlier = self.found.small.remove(&tensor);
            self.solve(twins.file, goal.clone());
            if is_met(self) {
                return Ok(());
            }
            self.found.small.remove(&tensor);
            self.found.small.extend(earlier.map(|values| (tensor, values)));
        }
        let difference = match (unknowns.first(), self.value_in_file(twins.file)) {
            (Some(&tensor), _) => {
                format!("has values that no `{}` of the file would give", self.file.tensors[tensor].name)
            }
            (None, value) => {
                let value = value.unwrap_or_default();
                let pairs = goal.iter().cycle().zip(value.iter().cycle()).take(goal.len().max(value.len()));
                let (own, other) =
                    pairs.into_iter().find(|&(&own, &other)| !is_close(other, own)).unwrap_or((&0.0, &0.0));
                format!("has the constant {own}, where the file would have {other}")
            }
        };
        Err(self.at(twins, &difference))
    }

    fn take_from_namesake(&mut self, tensor: TensorId) {
        let wanted = &self.file.tensors[tensor];
        let namesake = self.source.tensors.iter().position(|own| own.name == wanted.name && own.shape == wanted.shape);
        if let Some(namesake) = namesake.map(TensorId) {
            self.found.small.insert(tensor, self.weights.values(namesake, wanted));
        }
    }

    /// Undoes the operations between a constant and the one tensor of it that is unknown, if each can be undone.
    fn solve(&mut self, id: NodeId, goal: Vec<f32>) -> Option<()> {
        let node = &self.file[id];
        if let Op::Tensor(tensor) = node.op {
            if goal.len() != node.len {
                return None;
            }
            self.found.small.insert(tensor, goal);
            return Some(());
        }
        let side = node.inputs.iter().position(|&input| !self.unknowns(input).is_empty())?;
        let unknown = node.inputs[side];
        let mut earlier = vec![0.0; self.file[unknown].len];
        match node.op {
            Op::Row(RowOp::View(ref view)) => {
                goal.iter().enumerate().for_each(|(at, &value)| earlier[view.source(at)] = value)
            }
            Op::Row(RowOp::Unary(Unary::Exp)) => {
                earlier = goal.iter().map(|&value| Unary::Log.apply(value.into()) as f32).collect()
            }
            Op::Row(RowOp::Binary(op)) => {
                let known = self.value_in_file(node.inputs[1 - side])?;
                for (at, operand) in earlier.iter_mut().enumerate() {
                    let result = goal[at % goal.len()];
                    let other = known[at % known.len()];
                    *operand = match (op, side) {
                        (Binary::Add, _) => result - other,
                        (Binary::Sub, 0) => result + other,
                        (Binary::Sub, _) => other - result,
                        (Binary::Mul, _) => result / other,
                        (Binary::Div, 0) => result * other,
                        (Binary::Div, _) => (other / result).clamp(-HUGE, HUGE),
                        _ => return None,
                    };
                }
            }
            _ => return None,
        }
        self.solve(unknown, earlier)
    }
}
