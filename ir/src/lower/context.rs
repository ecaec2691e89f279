//! What every pass asks about a node: where it runs, on which rows, and in which types it reads and writes.

use std::collections::BTreeSet;

use super::prune::{needed_by_target, prune, taps};
use super::{Lowering, Options};
use crate::backend::Backend;
use crate::format::Format;
use crate::graph::Graph;
use crate::id::{DeviceId, NodeId, TensorId};
use crate::primitive::linear;
use crate::primitive::logits::Scores;
use crate::primitive::lowering::{Read, Runs};
use crate::tape::{CacheShape, Domain, Key, Matrix, RowType};

/// How a node comes to be computed in one tape.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Class {
    Dead,
    /// Folded at load.
    Constant,
    /// Costs nothing, so each kernel that needs it computes it.
    WhereUsed,
    /// A member of a row program.
    Row,
    /// A matmul, or a node with a kernel of its own.
    Heavy,
}

/// One tape's graph, with each node's rows and device decided.
pub(super) struct Context<'a> {
    pub graph: &'a Graph,
    pub devices: &'a [Backend],
    pub options: &'a Options,
    pub key: Key,
    pub scores: Scores,
    formats: &'a [Format],
    caches: Vec<CacheShape>,
    domains: Vec<Option<Domain>>,
    needed_by_target: Vec<bool>,
    placed: Vec<DeviceId>,
}

impl<'a> Context<'a> {
    pub fn prune_and_place(lowering: Lowering<'a>, key: Key) -> Self {
        let Lowering { graph, formats, devices, options } = lowering;
        let mut scores = graph.scores(key.draft);
        let few_rows = devices[DeviceId::MAIN.0].few_rows;
        let rows_change_bits = !options.exact && few_rows.is_some_and(|few| key.rows > few.max(key.logit_rows));
        if rows_change_bits && !key.draft {
            // The target's logits must have the bits that they would have with no drafter.
            scores.logits = graph.drafter.as_ref().and_then(|drafter| drafter.logits_apart).unwrap_or(scores.logits);
        }
        let domains = prune(graph, key, scores);
        let needed_by_target = needed_by_target(graph, key, scores);
        let placed = options.placement.devices(graph, devices.len());
        let caches = options.cache_shapes(graph);
        Self { graph, devices, options, key, scores, formats, caches, domains, needed_by_target, placed }
    }

    pub fn class(&self, id: NodeId) -> Class {
        if self.domains[id.0].is_none() {
            return Class::Dead;
        }
        if self.graph[id].constant {
            return Class::Constant;
        }
        match self.graph[id].op.runs() {
            Runs::AtLoad => Class::Constant,
            Runs::WhereUsed(_) => Class::WhereUsed,
            Runs::InRowKernel(_) => Class::Row,
            Runs::InMatmul(_) | Runs::Alone(_) => Class::Heavy,
        }
    }

    /// Whether a live node runs only for a drafter's sake.
    pub fn is_for_drafter(&self, id: NodeId) -> bool {
        self.key.draft || !self.needed_by_target[id.0]
    }

    pub fn heavy_nodes(&self) -> impl Iterator<Item = NodeId> {
        self.graph.ids().filter(|&id| self.class(id) == Class::Heavy)
    }

    pub fn device(&self, id: NodeId) -> DeviceId {
        self.placed[id.0]
    }

    pub fn backend(&self, id: NodeId) -> &'a Backend {
        &self.devices[self.device(id).0]
    }

    pub fn domain(&self, id: NodeId) -> Domain {
        self.domains[id.0].unwrap_or(Domain::All)
    }

    pub fn rows(&self, id: NodeId) -> usize {
        self.key.rows_of(self.domain(id))
    }

    /// The node that a launch must compute before `id` can be read, if any.
    pub fn origin(&self, mut id: NodeId) -> Option<NodeId> {
        while self.class(id) == Class::WhereUsed {
            id = *self.graph[id].inputs.first()?;
        }
        (self.class(id) != Class::Constant).then_some(id)
    }

    /// The origins of a node's inputs.
    pub fn origins(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        self.graph[id].inputs.iter().filter_map(|&input| self.origin(input))
    }

    pub fn matrix(&self, tensor: TensorId) -> Matrix {
        Matrix::of(&self.graph.tensors[tensor], self.formats[tensor.0])
    }

    /// The tensor of a `Linear`.
    pub fn weight(&self, id: NodeId) -> TensorId {
        let Runs::InMatmul(tensor) = self.graph[id].op.runs() else {
            unreachable!("only a `Linear` is a part of a matmul")
        };
        tensor
    }

    /// A node's value, with no rounding.
    pub fn unrounded(&self, node: NodeId) -> Read {
        Read { node, ty: RowType::f32(self.graph[node].len) }
    }

    pub fn unrounded_inputs(&self, id: NodeId) -> Vec<Read> {
        self.graph[id].inputs.iter().map(|&input| self.unrounded(input)).collect()
    }

    /// What a `Linear` reads.
    pub fn linear_reads(&self, id: NodeId) -> linear::Inputs<Read> {
        linear::reads(&self.unrounded_inputs(id), self.matrix(self.weight(id)), self.backend(id))
    }

    /// The inputs of a heavy node, in the types in which it reads them.
    pub fn reads(&self, id: NodeId) -> Vec<Read> {
        if let Runs::Alone(node) = self.graph[id].op.runs() {
            return node.reads(&self.unrounded_inputs(id), self.backend(id), &self.caches);
        }
        let linear::Inputs { input, ids } = self.linear_reads(id);
        [input].into_iter().chain(ids).collect()
    }

    /// The type in which a heavy node writes. It rounds for the matmuls after it if it can, and they are its only users.
    pub fn writes(&self, id: NodeId) -> RowType {
        let exact = RowType::f32(self.graph[id].len);
        let Runs::Alone(node) = self.graph[id].op.runs() else { return exact };
        let mut wanted = BTreeSet::new();
        for user in self.graph.users(id) {
            match self.class(user) {
                Class::Dead => {}
                Class::Heavy => {
                    wanted.extend(self.reads(user).iter().filter(|read| read.node == id).map(|read| read.ty))
                }
                Class::Constant | Class::WhereUsed | Class::Row => return exact,
            }
        }
        let is_output = || self.outputs().any(|output| output == id);
        match Vec::from_iter(wanted)[..] {
            [rounded] if node.can_round_output(self.backend(id), rounded) && !is_output() => rounded,
            _ => exact,
        }
    }

    pub fn taps(&self) -> &'a [NodeId] {
        taps(self.graph, self.key)
    }

    /// The nodes that are stored for the sampler or the host.
    pub fn outputs(&self) -> impl Iterator<Item = NodeId> {
        [self.scores.logits].into_iter().chain(self.scores.ids).chain(self.taps().iter().copied())
    }

    /// Whether a node's kernel must give each row the bits that the row would get alone.
    pub fn keeps_bits(&self, id: NodeId) -> bool {
        self.options.exact || self.backend(id).few_rows.is_none_or(|few| self.rows(id) <= few)
    }

    /// Whether a `Linear` goes to its back end's library.
    pub fn uses_library(&self, id: NodeId) -> bool {
        let Some(library) = self.backend(id).matmuls.library else { return false };
        let Matrix { format, rows, columns, .. } = self.matrix(self.weight(id));
        let pays = if format == Format::BF16 {
            self.rows(id) > library.takes_past_rows
        } else {
            self.rows(id) > library.expands_past_rows && rows * columns <= library.most_expanded
        };
        let has_experts = linear::Inputs::of(&self.graph[id].inputs).ids.is_some();
        // The library would round a wide matrix and its input to bf16.
        !has_experts && !self.keeps_bits(id) && !format.is_wide() && pays
    }
}
