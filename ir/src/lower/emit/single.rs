//! Emits the launch of a node that has a kernel of its own, by lending it the emitter as an [`Emit`].

use super::emitter::Emitter;
use crate::backend::Backend;
use crate::id::{CacheId, NodeId, StateId};
use crate::primitive::lowering::{Emit, Read, Runs};
use crate::tape::{Access, CacheShape, Constant, Operand, RowType, State, Words, Work};

/// The emitter, at one node.
struct AtNode<'e, 'a> {
    emitter: &'e mut Emitter<'a>,
    id: NodeId,
}

impl Emitter<'_> {
    pub fn single(&mut self, id: NodeId) {
        let context = self.context;
        let Runs::Alone(node) = context.graph[id].op.runs() else {
            unreachable!("a heavy node that is no `Linear` runs alone")
        };
        self.device = context.device(id);
        let work = node.emit(&context.unrounded_inputs(id), &mut AtNode { emitter: self, id });
        self.launch(work, context.domain(id), vec![id], Some(id));
    }
}

impl Emit for AtNode<'_, '_> {
    fn backend(&self) -> &Backend {
        self.emitter.backend()
    }

    fn rows(&self) -> usize {
        self.emitter.context.rows(self.id)
    }

    fn keeps_bits(&self) -> bool {
        self.emitter.context.keeps_bits(self.id)
    }

    fn cache_shape(&self, cache: CacheId) -> CacheShape {
        let context = self.emitter.context;
        context.options.cache_shape(context.graph, cache)
    }

    fn read(&mut self, input: Read) -> Operand<RowType> {
        self.emitter.read(input)
    }

    fn write(&mut self) -> Operand<RowType> {
        self.emitter.write(Read { node: self.id, ty: self.emitter.context.writes(self.id) })
    }

    fn constant(&mut self, node: NodeId) -> Operand<Constant> {
        self.emitter.constant(node)
    }

    fn cache(&mut self, cache: CacheId) -> Operand<CacheShape> {
        self.emitter.cache(cache, Access::Read)
    }

    fn state(&mut self, state: StateId) -> Operand<State> {
        self.emitter.state(state)
    }

    fn scratch_rows(&mut self, ty: RowType) -> Operand<RowType> {
        self.emitter.fresh(ty, self.emitter.context.domain(self.id), Access::Scratch)
    }

    fn write_words(&mut self, words: Words) -> Operand<Words> {
        self.emitter.fresh(words, self.emitter.context.domain(self.id), Access::Write)
    }

    fn hand_on(&mut self, work: Work, written: Operand<Words>) -> Operand<Words> {
        let buffer = self.emitter.arg(written);
        self.emitter.launch(work, self.emitter.context.domain(self.id), vec![self.id], Some(self.id));
        self.emitter.operand(buffer, Access::Read)
    }
}
