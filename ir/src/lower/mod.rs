//! From a graph to a tape. The passes see only primitives, so a user's step is treated exactly as a built-in one.

mod abridge;
mod emit;
mod fuse;
mod memory;
mod place;
mod schedule;

pub use abridge::{Abridged, abridge};
pub use place::Placement;

use crate::drafter::Scores;
use crate::format::Format;
use crate::graph::{Graph, Op};
use crate::op::RowOp;
use crate::tape::{Build, CacheShape, Domain, Encoding, Fault, Kernel, Key, Kv, Matrix, RowType, Target, Verified};
use crate::{CacheId, NodeId, TensorId};

/// The rows up to which a GPU gives the same bits as for one.
pub const FEW_ROWS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    pub target: Target,
    /// Keeps a GPU to its few-row kernels at any row count.
    pub exact: bool,
    pub kv: Kv,
    /// Positions in a cache page: a power of two, at least 32.
    pub page: usize,
    /// The most blocks that share one row's keys, in a GPU's few-row attention: 1 to 32.
    pub attention_splits: usize,
    /// Up to this many rows, a GPU's matmul computes its own input and experts are not grouped.
    pub fused_rows: usize,
    /// Past this many rows, a GPU expands weights that are not bf16 and calls its library.
    pub expand_rows: usize,
    /// Whether a dead buffer's memory serves a later one.
    pub reuse_buffers: bool,
    /// It counts only on a GPU.
    pub placement: Placement,
}

impl Options {
    pub fn new(target: Target) -> Self {
        Self {
            target,
            exact: false,
            kv: Kv::Bf16,
            page: 64,
            attention_splits: 32,
            fused_rows: 2,
            expand_rows: 128,
            reuse_buffers: true,
            placement: Placement::default(),
        }
    }

    /// Whether the host runs part of a GPU's tape.
    pub fn is_split(&self) -> bool {
        self.target.is_gpu() && self.placement != Placement::default()
    }

    /// For each node, whether the host runs it in a GPU's place.
    pub fn on_host(&self, graph: &Graph) -> Vec<bool> {
        if self.is_split() { self.placement.on_host(graph) } else { vec![false; graph.node_count()] }
    }

    /// The window of each pool of pages.
    pub fn pools(graph: &Graph) -> Vec<Option<usize>> {
        Vec::from_iter(std::collections::BTreeSet::from_iter(graph.caches.iter().map(|cache| cache.window)))
    }

    pub fn cache_shape(&self, graph: &Graph, id: CacheId) -> CacheShape {
        let (crate::graph::Cache { heads, key_width, value_width, window }, pools) =
            (graph.caches[id].clone(), Self::pools(graph));
        let pool = pools.partition_point(|&other| other < window);
        // Keys that choose other keys are few, and an error there changes what is seen.
        let chooses = || graph.ids().any(|node| matches!(graph[node].op, Op::ChooseKeys { cache, .. } if cache == id));
        let kv = if self.kv == Kv::Q8 && !chooses() { Kv::Q8 } else { Kv::Bf16 };
        CacheShape { heads, key_width, value_width, window, page: self.page, pool, pools: pools.len(), kv }
    }
}

/// `formats` has one entry for each tensor of the contract. `build` is the backend's view of a kernel.
pub fn lower(
    graph: &Graph,
    formats: &[Format],
    options: &Options,
    key: Key,
    build: &dyn Fn(&Kernel) -> Build,
) -> Result<Verified, Fault> {
    let mut scores = graph.scores(key.draft);
    if options.target.is_gpu() && !options.exact && !key.draft && key.rows > FEW_ROWS.max(key.logit_rows) {
        scores.logits = graph.drafter.as_ref().and_then(|drafter| drafter.logits_apart).unwrap_or(scores.logits);
    }
    let domains = prune(graph, key, scores);
    let on_host = options.on_host(graph);
    let context = Context { graph, formats, options, key, scores, domains, on_host };
    let earliest = schedule::earliest(&context);
    let mut heavy = fuse::merge(&context);
    fuse::epilogues(&context, &earliest, &mut heavy);
    let units = schedule::order(&context, &earliest, heavy);
    let units = fuse::prologues(&context, units);
    let mut tape = emit::tape(&context, &units, build);
    memory::plan(&mut tape, options.reuse_buffers);
    tape.verify()
}

/// The rows that each node runs on: none if it is dead, and only the wanted ones if it feeds nothing but logits.
pub fn prune(graph: &Graph, key: Key, scores: Scores) -> Vec<Option<Domain>> {
    let (carries, writes): (Vec<_>, Vec<_>) =
        graph.writes(key.draft).partition(|&id| matches!(graph[id].op, Op::Carry(_)));
    let all = graph.needed_by(writes.into_iter().chain(graph.hidden.iter().copied().filter(|_| key.hidden)));
    // With as many of one as of the other, a single domain lets more fuse.
    let logit_rows = if key.rows == key.logit_rows { Domain::All } else { Domain::Wanted };
    let logits = graph.needed_by(carries.into_iter().chain([scores.logits]).chain(scores.ids));
    all.into_iter()
        .zip(logits)
        .map(|(all, logits)| if all { Some(Domain::All) } else { logits.then_some(logit_rows) })
        .collect()
}

/// What becomes one launch, or a short fixed run of them.
#[derive(Debug)]
enum Unit {
    Rows(Rows),
    Products(Products),
    /// Any other node with a kernel of its own.
    Single(NodeId),
}

#[derive(Debug)]
struct Rows {
    domain: Domain,
    on_host: bool,
    members: Vec<NodeId>,
    /// Values from elsewhere that it only stores in another form.
    copies: Vec<(NodeId, RowType)>,
}

#[derive(Debug)]
struct Products {
    /// `Linear` nodes with the same input.
    parts: Vec<NodeId>,
    prologue: Option<Rows>,
    epilogue: Vec<NodeId>,
}

impl Unit {
    fn nodes(&self) -> Vec<NodeId> {
        match self {
            Unit::Rows(rows) => rows.members.clone(),
            Unit::Products(products) => {
                let before = products.prologue.iter().flat_map(|rows| &rows.members);
                before.chain(&products.parts).chain(&products.epilogue).copied().collect()
            }
            Unit::Single(node) => vec![*node],
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Dead,
    /// Folded at load.
    Constant,
    /// Costs nothing, so each kernel that needs it computes it: views, and what the row table holds.
    Floating,
    Row,
    /// Has a kernel of its own.
    Heavy,
}

struct Context<'a> {
    graph: &'a Graph,
    formats: &'a [Format],
    options: &'a Options,
    key: Key,
    scores: Scores,
    domains: Vec<Option<Domain>>,
    on_host: Vec<bool>,
}

impl Context<'_> {
    fn class(&self, id: NodeId) -> Class {
        match self.graph[id].op {
            _ if self.domains[id.0].is_none() => Class::Dead,
            _ if self.graph[id].constant => Class::Constant,
            Op::Token | Op::Position | Op::Ngram(_) | Op::Row(RowOp::View(_)) => Class::Floating,
            ref op if op.is_heavy() => Class::Heavy,
            _ => Class::Row,
        }
    }

    fn on_gpu(&self, id: NodeId) -> bool {
        self.options.target.is_gpu() && !self.on_host[id.0]
    }

    fn domain(&self, id: NodeId) -> Domain {
        self.domains[id.0].unwrap_or(Domain::All)
    }

    fn rows(&self, id: NodeId) -> usize {
        self.key.rows_of(self.domain(id))
    }

    /// The node that a launch must compute before `id` can be read, if any.
    fn origin(&self, mut id: NodeId) -> Option<NodeId> {
        while self.class(id) == Class::Floating {
            id = *self.graph[id].inputs.first()?;
        }
        (self.class(id) != Class::Constant).then_some(id)
    }

    fn origins(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        self.graph[id].inputs.iter().filter_map(|&input| self.origin(input))
    }

    fn tensor(&self, id: NodeId) -> TensorId {
        match self.graph[id].op {
            Op::Linear(tensor) | Op::Lookup(tensor) => tensor,
            ref op => unreachable!("{op:?} has no matrix"),
        }
    }

    fn matrix(&self, id: NodeId) -> Matrix {
        let tensor = &self.graph.tensors[self.tensor(id)];
        let format = self.formats[self.tensor(id).0];
        Matrix { format, experts: tensor.experts(), rows: tensor.rows() / tensor.experts(), columns: tensor.columns() }
    }

    /// The inputs of a heavy node, in the forms that it reads. These are the rounding points; fusion moves none.
    fn reads(&self, id: NodeId) -> Vec<(NodeId, RowType)> {
        let node = &self.graph[id];
        let exact = |&input: &NodeId| (input, RowType::f32(self.graph[input].len));
        let (encoding, width) = match node.op {
            Op::Conv(_) => return vec![exact(&node.inputs[0])],
            Op::DeltaRule(_) => return node.inputs.iter().map(exact).collect(),
            Op::Attend { cache, .. } | Op::ChooseKeys { cache, .. } => {
                (Encoding::Bf16, self.graph.caches[cache].key_width)
            }
            _ if self.matrix(id).format.is_integer() && !self.on_gpu(id) => (Encoding::Int8, self.matrix(id).columns),
            _ => (Encoding::Bf16, self.matrix(id).columns),
        };
        let first = (node.inputs[0], RowType { encoding, vectors: self.graph[node.inputs[0]].len / width, width });
        // Attention's second input only orders it after a write.
        let ids = node.inputs.iter().skip(if matches!(node.op, Op::Linear(_)) { 1 } else { 2 });
        std::iter::once(first).chain(ids.map(exact)).collect()
    }

    /// The form that a heavy node writes. A GPU's attention rounds for the matmuls after it, if they are its only users.
    fn writes(&self, id: NodeId) -> RowType {
        let len = self.graph[id].len;
        let rounded = RowType { encoding: Encoding::Bf16, vectors: 1, width: len };
        let takes_rounded = |user: NodeId| match self.class(user) {
            Class::Heavy => self.reads(user).iter().all(|read| read.0 != id || read.1 == rounded),
            class => class == Class::Dead,
        };
        let direct =
            self.on_gpu(id) && matches!(self.graph[id].op, Op::Attend { .. }) && len.is_multiple_of(crate::tape::STRIP);
        if direct && self.graph.users(id).all(takes_rounded) && !self.outputs().any(|output| output == id) {
            rounded
        } else {
            RowType::f32(len)
        }
    }

    fn outputs(&self) -> impl Iterator<Item = NodeId> {
        let hidden = self.graph.hidden.iter().copied().filter(|_| self.key.hidden);
        std::iter::once(self.scores.logits).chain(self.scores.ids).chain(hidden)
    }

    fn uses_few_row_kernels(&self, id: NodeId) -> bool {
        self.options.exact || self.rows(id) <= FEW_ROWS
    }

    /// Whether a `Linear` goes to the GPU's library.
    fn uses_library(&self, id: NodeId) -> bool {
        /// Elements of the largest matrix that is worth its scratch.
        const MOST_EXPANDED: usize = 1 << 28;
        let Matrix { format, rows, columns, .. } = self.matrix(id);
        let fits =
            format == Format::BF16 || (self.rows(id) > self.options.expand_rows && rows * columns <= MOST_EXPANDED);
        self.on_gpu(id) && self.graph[id].inputs.len() == 1 && !self.uses_few_row_kernels(id) && fits
    }
}
