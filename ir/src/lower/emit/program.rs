//! Emits row programs.

use std::collections::{BTreeSet, HashMap};

use super::emitter::Emitter;
use crate::id::{BufferId, NodeId};
use crate::lower::context::Class;
use crate::lower::unit::Rows;
use crate::primitive::history::{Ring, RingOperand};
use crate::primitive::lowering::{Read, RowWise, Runs};
use crate::primitive::program::{Instruction, RowProgram, Source, Store};
use crate::primitive::{Op, RowOp, cache_write};
use crate::tape::{Access, Encoding, RowType, Work};

/// A row program that is being written, with the value that stands for each node.
#[derive(Default)]
pub(super) struct ProgramBuilder {
    pub program: RowProgram,
    pub values: HashMap<NodeId, usize>,
}

impl ProgramBuilder {
    /// Gives the value that stands for the node.
    pub fn push(&mut self, id: NodeId, source: Source, operands: Vec<usize>, len: usize) -> usize {
        self.program.values.push(Instruction { source, operands, len });
        *self.values.entry(id).or_insert(self.program.values.len() - 1)
    }
}

/// One run of floats in each row of a buffer.
struct RowPart {
    buffer: BufferId,
    start: usize,
}

impl Emitter<'_> {
    pub fn row_kernel(&mut self, rows: &Rows) {
        self.device = rows.device;
        let program = self.row_program(rows).program;
        self.launch(Work::Rows(program), rows.domain, rows.members.clone(), rows.members.last().copied());
    }

    pub fn row_program(&mut self, rows: &Rows) -> ProgramBuilder {
        let mut builder = ProgramBuilder::default();
        self.members(&mut builder, &rows.members);
        for &copy in &rows.copies {
            self.store(&mut builder, copy);
        }
        builder
    }

    /// A program that only stores a value in another type.
    pub fn copy_program(&mut self, value: Read) -> RowProgram {
        let mut builder = ProgramBuilder::default();
        self.store(&mut builder, value);
        builder.program
    }

    /// Computes each node, and stores it in every type that other launches need.
    pub fn members(&mut self, builder: &mut ProgramBuilder, members: &[NodeId]) {
        let encodes_int8 = self.backend().matmuls.int8_inputs;
        let storable = |ty: RowType| match ty.encoding {
            Encoding::Int8 if !encodes_int8 => RowType::f32(ty.elements()),
            _ => ty,
        };
        for &node in members {
            self.compute(builder, node);
            let needed = self.needs.remove(&node).unwrap_or_default();
            for ty in BTreeSet::from_iter(needed.into_iter().map(storable)) {
                self.store(builder, Read { node, ty });
            }
        }
    }

    pub fn store(&mut self, builder: &mut ProgramBuilder, stored: Read) {
        let value = self.value(builder, stored.node);
        let to = self.write(stored);
        builder.program.stores.push(Store::Value { value, to });
    }

    /// The value of a node that the program has computed already, or else can load or repeat.
    fn value(&mut self, builder: &mut ProgramBuilder, id: NodeId) -> usize {
        if let Some(&known) = builder.values.get(&id) {
            return known;
        }
        let node = &self.context.graph[id];
        let source = match self.context.class(id) {
            Class::WhereUsed => match self.row_part(builder, id) {
                Some(RowPart { buffer, start }) => Source::LoadPart(self.new_operand(buffer, Access::ReadPart, start)),
                None => return self.compute(builder, id),
            },
            Class::Constant if matches!(node.op, Op::Row(RowOp::Scalar(_))) => return self.compute(builder, id),
            Class::Constant => Source::Constant(self.constant(id)),
            Class::Row | Class::Heavy | Class::Dead => {
                let value = self.context.unrounded(id);
                self.stored_by_this_launch(value).map_or_else(|| Source::Load(self.read(value)), Source::Reload)
            }
        };
        builder.push(id, source, Vec::new(), node.len)
    }

    /// Where a node is, if it is a view of one run of a stored value.
    fn row_part(&self, builder: &ProgramBuilder, id: NodeId) -> Option<RowPart> {
        let node = &self.context.graph[id];
        let Op::Row(RowOp::View(view)) = &node.op else { return None };
        let whole = node.inputs[0];
        // A part is never read of what this launch writes.
        let is_own = self.stored_by_this_launch(self.context.unrounded(whole)).is_some();
        if !view.is_contiguous() || builder.values.contains_key(&whole) || is_own {
            return None;
        }
        Some(RowPart { buffer: self.stored(self.context.unrounded(whole))?, start: view.offset })
    }

    fn ring(&mut self, ring: Ring) -> RingOperand {
        RingOperand { state: self.state(ring.state), history: ring.history }
    }

    /// Gives the node's value or, for a node that only stores, that of its first input.
    fn compute(&mut self, builder: &mut ProgramBuilder, id: NodeId) -> usize {
        let graph = self.context.graph;
        let node = &graph[id];
        let operands = Vec::from_iter(node.inputs.iter().map(|&input| self.value(builder, input)));
        let (Runs::WhereUsed(row_wise) | Runs::InRowKernel(row_wise)) = node.op.runs() else {
            unreachable!("a node of another class is loaded, not computed")
        };
        let source = match row_wise {
            RowWise::Token => Source::Token,
            RowWise::Position => Source::Position,
            RowWise::Fetched(nth) => Source::Fetched(graph.ngrams[nth].at),
            RowWise::Given(at) => Source::Fetched(at),
            RowWise::Lookup(table) => Source::Lookup(self.weight(table, Access::Read)),
            RowWise::Op(op) => Source::Op(op.clone()),
            RowWise::Carried(ring) => Source::Carried(self.ring(ring)),
            RowWise::Carry(ring) => {
                builder.program.stores.push(Store::Carry { value: operands[0], to: self.ring(ring) });
                return operands[0];
            }
            RowWise::Cache(cache) => {
                let cache_write::Inputs { keys, values } = cache_write::Inputs::of(&operands);
                let to = self.cache(cache, Access::Write);
                let buffer = self.arg(to);
                self.buffers[buffer].value = Some(id);
                builder.program.stores.push(Store::Cache { keys, values, to });
                return keys;
            }
        };
        builder.push(id, source, operands, node.len)
    }
}
