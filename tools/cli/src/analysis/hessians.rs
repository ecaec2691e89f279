//! Sums of `x xᵀ` over the inputs of a model's linears.

use std::collections::{BTreeMap, BTreeSet};

use hipc_ir::graph::{Graph, Op};
use hipc_ir::op::index;
use hipc_ir::{NodeId, TensorId};
use hipc_runtime::Loaded;

/// The notes of a file of Hessians.
pub const FORMAT: &str = "hipc-calibration";
pub const VERSION: u32 = 1;

/// The matrices that multiply the same vectors. With experts, each has a matrix of its own.
pub struct Input {
    /// One for each use. A model that applies a matrix several times has several.
    pub uses: BTreeSet<Use>,
    pub tensors: Vec<TensorId>,
    pub experts: usize,
    pub width: usize,
}

/// Where a linear gets its vectors.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Use {
    pub node: NodeId,
    /// With experts, the node that says which of them each row goes to.
    pub ids: Option<NodeId>,
}

impl Input {
    pub fn first_use(&self) -> Use {
        *self.uses.first().expect("an input has a use")
    }

    /// Whether a node multiplies by one of these matrices.
    pub fn is_used_by(&self, graph: &Graph, id: NodeId) -> bool {
        matches!(graph[id].op, Op::Linear(matrix) if self.tensors.contains(&matrix))
    }

    pub fn has_experts(&self) -> bool {
        self.uses.iter().any(|used| used.ids.is_some())
    }
}

/// The inputs of all the linears that the logits depend on.
pub fn inputs(graph: &Graph) -> Vec<Input> {
    let live = graph.needed_by([graph.logits()]);
    let mut tensors = Vec::new();
    let mut uses = BTreeMap::<TensorId, BTreeSet<Use>>::new();
    for id in graph.ids().filter(|id| live[id.0]) {
        let Op::Linear(tensor) = graph[id].op else { continue };
        if !uses.contains_key(&tensor) {
            tensors.push(tensor);
        }
        uses.entry(tensor)
            .or_default()
            .insert(Use { node: graph[id].inputs[0], ids: graph[id].inputs.get(1).copied() });
    }
    let mut inputs = BTreeMap::new();
    for tensor in tensors {
        let experts = graph.tensors[tensor].experts();
        let width = graph.tensors[tensor].columns();
        let empty = Input { uses: uses[&tensor].clone(), tensors: Vec::new(), experts, width };
        inputs.entry((&uses[&tensor], experts)).or_insert(empty).tensors.push(tensor);
    }
    inputs.into_values().collect()
}

/// The checkpoint's names for a matrix: one, or one for each expert.
fn stored(loaded: &Loaded, tensor: TensorId) -> &[String] {
    loaded.model.summary.as_ref().map_or(&[], |summary| &summary.stored_names[tensor.0])
}

/// What each matrix's Hessians are called: as the checkpoint calls it. If it is cut from a tensor whose parts have different
/// inputs, a colon and the part's name follow.
pub fn names_in_the_file(loaded: &Loaded, inputs: &[Input]) -> BTreeMap<TensorId, Vec<String>> {
    let mut inputs_of = BTreeMap::<&String, BTreeSet<usize>>::new();
    for (at, input) in inputs.iter().enumerate() {
        for name in input.tensors.iter().flat_map(|&tensor| stored(loaded, tensor)) {
            inputs_of.entry(name).or_default().insert(at);
        }
    }
    let names_of = |tensor: TensorId| {
        let part = loaded.model.graph.tensors[tensor].name.rsplit('.').next().unwrap_or_default();
        let name = |whole: &String| if inputs_of[whole].len() > 1 { format!("{whole}:{part}") } else { whole.clone() };
        (tensor, stored(loaded, tensor).iter().map(name).collect())
    };
    inputs.iter().flat_map(|input| input.tensors.iter().copied()).map(names_of).collect()
}

/// The sum for one expert of one input.
pub struct Sum<'a> {
    pub input: &'a Input,
    expert: usize,
    /// How many vectors have been added.
    pub rows: i64,
    /// The whole matrix. It is empty if only the diagonal is wanted.
    pub values: Vec<f32>,
    /// The diagonal, in f64, so that it stays exact for any length of text.
    pub diagonal: Vec<f64>,
}

impl<'a> Sum<'a> {
    pub fn new(input: &'a Input, expert: usize, whole: bool) -> Self {
        let elements = if whole { input.width * input.width } else { 0 };
        Self { input, expert, rows: 0, values: vec![0.0; elements], diagonal: vec![0.0; input.width] }
    }

    /// Adds a batch's vectors. With experts, `ids` has each row's choices, and only the vectors for this expert count.
    pub fn add(&mut self, vectors: &[f32], ids: Option<&[f32]>) {
        match ids {
            Some(ids) => {
                let routed = self.routed_here(vectors, ids);
                self.add_all(&routed);
            }
            None => self.add_all(vectors),
        }
    }

    /// The vectors that go to this expert. `vectors` has either one for each of `ids`, or one for each row, which all
    /// of that row's choices share.
    fn routed_here(&self, vectors: &[f32], ids: &[f32]) -> Vec<f32> {
        let width = self.input.width;
        let count = vectors.len() / width;
        let mut routed = Vec::new();
        for (choice, &id) in ids.iter().enumerate() {
            if index(id, self.input.experts) == self.expert {
                let vector = choice * count / ids.len();
                routed.extend_from_slice(&vectors[vector * width..][..width]);
            }
        }
        routed
    }

    fn add_all(&mut self, vectors: &[f32]) {
        let width = self.input.width;
        let rows = vectors.len() / width;
        let stride = width as isize;
        self.rows += rows as i64;
        for vector in vectors.chunks(width) {
            for (sum, &x) in self.diagonal.iter_mut().zip(vector) {
                *sum += f64::from(x) * f64::from(x);
            }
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
