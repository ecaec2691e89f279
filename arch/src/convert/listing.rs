//! The tensors of a GGUF file that is to be written, and where each tensor of the program lies in them.

use std::collections::BTreeMap;

use hipc_ir::TensorId;
use hipc_ir::expand::FileFacts;
use hipc_ir::format::{Format, Weights};
use hipc_ir::graph::{Blocks, Graph, Op, Tensor};
use hipc_ir::syntax::{Container, Rule, ends_in};

use crate::bind::{Binder, extent};
use crate::catalog::{Catalog, Stored};
use crate::names::{Names, in_gguf, replaced};
use crate::quantizable::quantizable;
use crate::scheme::Scheme;

/// What a tensor is to the model, as far as that decides its type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A table with a row for each token. It may be the head too.
    Embedding {
        is_head: bool,
    },
    Head,
    Matrix,
    /// Anything that is not quantized: gains, biases, routers and other small tensors.
    Exact,
}

/// Where one of the program's tensors lies in one of the file's. A vector's elements count as rows.
#[derive(Clone, Copy)]
pub(super) struct Part {
    pub tensor: TensorId,
    first: usize,
    step: usize,
    /// The rows of the file's tensor, for each expert.
    stride: usize,
}

impl Part {
    /// The row of the file's tensor that has one of this one's, both numbered through all experts.
    pub fn place_of(self, tensor: &Tensor, row: usize) -> usize {
        let rows = extent(tensor);
        row / rows * self.stride + self.first + row % rows * self.step
    }

    pub fn is_whole(self, tensor: &Tensor) -> bool {
        self.stride == extent(tensor)
    }
}

/// One tensor of the file.
pub struct FileTensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub role: Role,
    pub(super) parts: Vec<Part>,
    /// Present for one that is copied from a GGUF file as it is.
    pub(super) original: Option<Stored>,
}

impl FileTensor {
    /// The program's tensors that it holds.
    pub fn holds(&self) -> impl Iterator<Item = TensorId> {
        self.parts.iter().map(|part| part.tensor)
    }

    pub fn columns(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    pub fn weights(&self) -> usize {
        self.shape.iter().product()
    }
}

/// The role of each of a graph's tensors.
fn roles(graph: &Graph) -> Vec<Role> {
    let role_of = |may_be_quantized| if may_be_quantized { Role::Matrix } else { Role::Exact };
    let mut roles = Vec::from_iter(quantizable(graph, 1).into_iter().map(role_of));
    let head = graph.head();
    if let Some(head) = head {
        roles[head.0] = Role::Head;
    }
    for id in graph.ids() {
        match graph[id].op {
            Op::Lookup(table) if roles[table.0] == Role::Exact => {}
            Op::Lookup(table) if graph[graph[id].inputs[0]].op == Op::Token => {
                roles[table.0] = Role::Embedding { is_head: head == Some(table) };
            }
            Op::Lookup(tensor) | Op::Tensor(tensor) => roles[tensor.0] = Role::Exact,
            Op::Linear(matrix) if graph.tensors[matrix].blocks == Some(Blocks::Transposed) => {
                roles[matrix.0] = Role::Exact
            }
            _ => {}
        }
    }
    roles
}

/// One type serves all parts, so if one is exact they all are.
fn role_of(parts: &[Part], roles: &[Role]) -> Role {
    let mut all = parts.iter().map(|part| roles[part.tensor.0]);
    let first = all.next().unwrap_or(Role::Exact);
    if all.all(|role| role == first) { first } else { Role::Exact }
}

/// The tensors that a `Cut` takes from the same one as `tensor`, with that one's name, if the graph has them all.
fn siblings(rule: &Rule, tensor: &Tensor, graph: &Graph) -> Option<(String, Vec<Part>)> {
    let Rule::Cut { from, into, interleaved } = rule else { return None };
    let whole = into.iter().find_map(|part| replaced(&tensor.name, part, from))?;
    let mut parts = Vec::new();
    let mut stride = 0;
    for (nth, part) in into.iter().enumerate() {
        let name = replaced(&whole, from, part)?;
        let tensor = TensorId(graph.tensors.iter().position(|other| other.name == name)?);
        let (first, step) = if *interleaved { (nth, into.len()) } else { (stride, 1) };
        parts.push(Part { tensor, first, step, stride: 0 });
        stride += extent(&graph.tensors[tensor]);
    }
    Some((whole, parts.into_iter().map(|part| Part { stride, ..part }).collect()))
}

/// For a file that is made from another kind of checkpoint. A tensor stands alone, unless the container has no name for it or
/// for a sibling, or lists what they are cut from.
pub(super) fn derived(graph: &Graph, gguf: &Container, written: &FileFacts) -> Result<Vec<FileTensor>, String> {
    let roles = roles(graph);
    let stated = |name: &str| written.tensors.iter().find(|(ending, _)| ends_in(name, ending)).map(|(_, shape)| shape);
    let has_name = |part: &Part| in_gguf(&gguf.rules, &graph.tensors[part.tensor].name).is_some();
    let mut listed = Vec::<FileTensor>::new();
    for (id, tensor) in (0..).map(TensorId).zip(&graph.tensors) {
        if tensor.blocks == Some(Blocks::Transposed) {
            return Err(format!("the file would hold `{}` transposed", tensor.name));
        }
        let mut wholes = gguf.rules.iter().filter_map(|rule| siblings(rule, tensor, graph));
        let whole = wholes
            .find(|(name, parts)| stated(name.trim_end_matches(".bias")).is_some() || !parts.iter().all(has_name));
        let alone = Part { tensor: id, first: 0, step: 1, stride: extent(tensor) };
        let (own_name, parts) = whole.unwrap_or_else(|| (tensor.name.clone(), vec![alone]));
        let name =
            in_gguf(&gguf.rules, &own_name).ok_or_else(|| format!("the container has no name for `{own_name}`"))?;
        if listed.iter().any(|earlier| earlier.name == name) {
            continue;
        }
        let mut shape = tensor.shape.clone();
        if !parts[0].is_whole(&graph.tensors[parts[0].tensor]) {
            shape[usize::from(tensor.stacked)] = parts[0].stride;
        }
        if let Some(Some(other)) = stated(&own_name) {
            if other.iter().product::<usize>() != shape.iter().product::<usize>() {
                return Err(format!("`written_tensors` gives `{own_name}` the shape {other:?}, but it has {shape:?}"));
            }
            shape.clone_from(other);
        }
        let role = if shape.last() == Some(&tensor.columns()) { role_of(&parts, &roles) } else { Role::Exact };
        listed.push(FileTensor { name, shape, role, parts, original: None });
    }
    Ok(listed)
}

/// For a file that is made from a GGUF file: the same tensors, of which only the matrices change.
pub(super) fn copied(
    graph: &Graph,
    weights: &dyn Weights,
    gguf: &Container,
    catalog: &Catalog,
) -> Result<Vec<FileTensor>, String> {
    let roles = roles(graph);
    let names = Names::new(&gguf.rules, Some(catalog));
    let binder = Binder::new(graph, &names, catalog, &Scheme::Gguf);
    let mut parts = BTreeMap::<&str, Vec<Part>>::new();
    for (id, tensor) in (0..).map(TensorId).zip(&graph.tensors) {
        if matches!(weights.format(id), Format::Quantized(format) if format.row_scale) {
            return Err(format!("`{}` has a tensor of scales beside it, which no other type takes", tensor.name));
        }
        let found = binder.find(&tensor.as_stored());
        let Some((found, &[Some(file)])) = found.as_ref().map(|found| (found, &found.files[..])) else {
            return Err(format!("`{}` is not one tensor of the file", tensor.name));
        };
        parts.entry(file).or_default().push(Part {
            tensor: id,
            first: found.first,
            step: found.step,
            stride: found.stride,
        });
    }
    let mut stored = Vec::from_iter(catalog.tensors.values().filter(|stored| !catalog.keys.contains(&stored.name)));
    stored.sort_by_key(|stored| (&stored.file.path, stored.range.start));
    let listed = |stored: &Stored| {
        let parts = parts.remove(stored.name.as_str()).unwrap_or_default();
        let has_its_columns = parts.iter().all(|part| graph.tensors[part.tensor].columns() == stored.columns());
        let role = if has_its_columns { role_of(&parts, &roles) } else { Role::Exact };
        let original = (role == Role::Exact).then(|| stored.clone());
        FileTensor { name: stored.name.clone(), shape: stored.shape.clone(), role, parts, original }
    };
    Ok(stored.into_iter().map(listed).collect())
}
