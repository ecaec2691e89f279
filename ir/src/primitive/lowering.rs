//! What the passes ask of a node, and what a node may ask of the emitter while it becomes a launch.

use super::history::Ring;
use super::kernel::Operand;
use super::{RowOp, Work};
use crate::backend::Backend;
use crate::id::{CacheId, NodeId, StateId, TensorId};
use crate::types::{CacheShape, Constant, Encoding, RowType, State, Words};

/// Which launch computes a node.
#[derive(Clone, Copy)]
pub(crate) enum Runs<'a> {
    /// None: it is folded as the model loads.
    AtLoad,
    /// It costs nothing, so each kernel that needs it computes it: a view, or what the row table holds.
    WhereUsed(RowWise<'a>),
    /// A row kernel, or the prologue or epilogue of a matmul.
    InRowKernel(RowWise<'a>),
    /// A matmul by this matrix, perhaps beside others of the same input.
    InMatmul(TensorId),
    /// A kernel of its own.
    Alone(&'a dyn OwnKernel),
}

/// What a node becomes in a row program. Each is the `Source` or the `Store` of that name, before it has operands.
#[derive(Clone, Copy)]
pub(crate) enum RowWise<'a> {
    Token,
    Position,
    /// The fetched floats of this one of the graph's n-gram tables.
    Fetched(usize),
    /// The fetched floats from this one on.
    Given(usize),
    Lookup(TensorId),
    Op(&'a RowOp),
    Carried(Ring),
    Carry(Ring),
    Cache(CacheId),
}

/// What a node does with the memory that a sequence keeps from one forward to the next.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kept {
    Nothing,
    ReadsCache(CacheId),
    WritesCache(CacheId),
    ReadsState,
    WritesState,
}

/// The value of a node, in the type in which a launch reads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Read {
    pub node: NodeId,
    pub ty: RowType,
}

impl Read {
    /// The same value, rounded as vectors of `width`. These are the rounding points, and fusion moves none.
    pub fn rounded(self, encoding: Encoding, width: usize) -> Self {
        Self { ty: RowType { encoding, vectors: self.ty.elements() / width, width }, ..self }
    }
}

/// A node that has a kernel of its own. Its methods are given the node's inputs, each with no rounding.
pub(crate) trait OwnKernel {
    /// The inputs that the kernel reads as rows, in the types in which it reads them.
    fn reads(&self, inputs: &[Read], backend: &Backend, caches: &[CacheShape]) -> Vec<Read>;

    /// Whether [`Self::reads`] rounds the first input.
    fn rounds_input(&self) -> bool;

    /// Whether this back end's kernel can store its result in this type, which is not f32.
    fn can_round_output(&self, backend: &Backend, ty: RowType) -> bool;

    /// Asks for each operand, and describes the kernel of the node's last launch.
    fn emit(&self, inputs: &[Read], launch: &mut dyn Emit) -> Work;
}

/// The launch that is being made for one node. Each method that gives an operand also gives the kernel a parameter.
pub(crate) trait Emit {
    fn backend(&self) -> &Backend;
    /// The most rows that it runs on.
    fn rows(&self) -> usize;
    /// Whether it must give each row the bits that the row would get alone.
    fn keeps_bits(&self) -> bool;
    fn cache_shape(&self, cache: CacheId) -> CacheShape;

    /// One of [`OwnKernel::reads`].
    fn read(&mut self, input: Read) -> Operand<RowType>;
    /// The node's result.
    fn write(&mut self) -> Operand<RowType>;
    fn constant(&mut self, node: NodeId) -> Operand<Constant>;
    /// A cache to read.
    fn cache(&mut self, cache: CacheId) -> Operand<CacheShape>;
    /// A state to read and write.
    fn state(&mut self, state: StateId) -> Operand<State>;
    /// Rows that only this launch uses.
    fn scratch_rows(&mut self, ty: RowType) -> Operand<RowType>;
    /// Words to write, for the node's next launch.
    fn write_words(&mut self, words: Words) -> Operand<Words>;

    /// Ends this launch, and starts another for the same node. Gives the new launch what this one has `written`.
    fn hand_on(&mut self, work: Work, written: Operand<Words>) -> Operand<Words>;
}
