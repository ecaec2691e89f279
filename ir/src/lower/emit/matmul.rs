//! Emits the launches of `Linear`s: one fused matmul, or a library's product for each.

use super::emitter::Emitter;
use super::program::ProgramBuilder;
use crate::backend::{Tiles, sweep_for};
use crate::format::Format;
use crate::id::NodeId;
use crate::lower::unit::Products;
use crate::primitive::linear::{
    ColumnSplit, Expand, Extent, Gemm, GemmWeight, Group, Input, Matmul, Part, Routing, Sequel, TaskList, Tiled,
};
use crate::primitive::lowering::Read;
use crate::primitive::program::{RowProgram, Source};
use crate::tape::{Access, Expanded, Operand, Words, Work};

impl Emitter<'_> {
    /// `nodes` are all of the unit's.
    pub fn products(&mut self, products: &Products, nodes: Vec<NodeId>) {
        let first = products.parts[0];
        self.device = self.context.device(first);
        if self.context.uses_library(first) {
            products.parts.iter().for_each(|&part| self.gemm(part));
        } else {
            self.matmul(products, nodes);
        }
    }

    fn gemm(&mut self, id: NodeId) {
        let context = self.context;
        let tensor = context.weight(id);
        let matrix = context.matrix(tensor);
        let domain = context.domain(id);
        let stored = self.weight(tensor, Access::Read);
        let weight = if matrix.format == Format::BF16 {
            GemmWeight::Stored(stored)
        } else {
            let expanded = self.scratch(Expanded { rows: matrix.rows, columns: matrix.columns }, domain);
            let expand = Expand { weight: stored, output: self.operand(expanded, Access::Write) };
            self.launch(Work::Expand(expand), domain, Vec::new(), Some(id));
            GemmWeight::Expanded(self.operand(expanded, Access::Read))
        };
        let input = self.read(context.linear_reads(id).input);
        let output = self.write(context.unrounded(id));
        self.launch(Work::Gemm(Gemm { input, weight, output }), domain, vec![id], Some(id));
    }

    fn matmul(&mut self, products: &Products, nodes: Vec<NodeId>) {
        let context = self.context;
        let first = products.parts[0];
        let reads = context.linear_reads(first);
        let tiles = if context.keeps_bits(first) { None } else { self.backend().matmuls.tiles };
        let sweep = match tiles {
            Some(tiles) => sweep_for(tiles.sweeps, self.likely_vectors(first)),
            None => sweep_for(self.backend().matmuls.sweeps, context.rows(first)),
        };
        let routing = reads.ids.map(|ids| self.routing(first, ids, sweep));
        let input = match &products.prologue {
            Some(rows) => {
                let builder = self.row_program(rows);
                Input::Prologue { value: builder.values[&reads.input.node], program: builder.program }
            }
            None => Input::Stored(self.read(reads.input)),
        };
        // Which expert to read is known only after the wait.
        let reads_early = self.backend().matmuls.reads_early && routing.is_none();
        let access = if reads_early { Access::ReadEarly } else { Access::Read };
        let has_epilogue = !products.epilogue.is_empty();
        let mut parts = Vec::new();
        for &id in &products.parts {
            let weight = self.weight(context.weight(id), access);
            let output = (!has_epilogue).then(|| self.write(context.unrounded(id)));
            parts.push(Part { weight, output });
        }
        let epilogue = has_epilogue.then(|| self.epilogue(products));
        let tiled = tiles.map(|tiles| self.tiled(products, tiles, sweep));
        let sequel = products
            .sequel
            .as_ref()
            .map(|rows| Sequel { program: self.row_program(rows).program, counter: self.counters(Sequel::COUNTER) });
        let matmul = Matmul { input, parts, routing, epilogue, sequel, sweep, tiled };
        self.launch(Work::Matmul(matmul), context.domain(first), nodes, Some(first));
    }

    /// The vectors that one matrix of a `Linear` should have room for. An expert gets twice its even share.
    fn likely_vectors(&self, id: NodeId) -> usize {
        let context = self.context;
        let rows = context.rows(id);
        let Some(ids) = context.linear_reads(id).ids else { return rows };
        let experts = context.matrix(context.weight(id)).experts;
        (2 * rows * ids.ty.width).div_ceil(experts).min(rows)
    }

    fn tiled(&mut self, products: &Products, tiles: Tiles, sweep: usize) -> Tiled {
        let context = self.context;
        let first = products.parts[0];
        let matrices = Vec::from_iter(products.parts.iter().map(|&part| context.matrix(context.weight(part))));
        let extent = Extent::new(matrices.iter().copied(), context.rows(first), sweep);
        let unsplit_blocks = extent.sweeps * extent.channels.div_ceil(tiles.channels);
        let blocks =
            (tiles.blocks / unsplit_blocks).min(matrices[0].columns / tiles.least_columns).min(tiles.most_splits);
        // Experts have a block for each task, and so enough of them.
        let is_split = blocks > 1 && context.linear_reads(first).ids.is_none();
        let split = is_split.then(|| ColumnSplit {
            blocks,
            partials: self.fresh(extent.partials(blocks), context.domain(first), Access::Scratch),
            counters: self.counters(extent.counters()),
        });
        Tiled { rounds_weights: sweep > tiles.rounds_past && matches!(matrices[0].format, Format::Quantized(_)), split }
    }

    fn epilogue(&mut self, products: &Products) -> RowProgram {
        let mut builder = ProgramBuilder::default();
        for (part, &id) in products.parts.iter().enumerate() {
            builder.push(id, Source::Product(part), Vec::new(), self.context.graph[id].len);
            if self.needs.contains_key(&id) {
                self.store(&mut builder, self.context.unrounded(id));
            }
        }
        self.members(&mut builder, &products.epilogue);
        builder.program
    }

    /// `first` is the matmul's first part.
    fn routing(&mut self, first: NodeId, ids: Read, sweep: usize) -> Routing {
        let rows = self.context.rows(first);
        let is_grouped = self.backend().matmuls.groups_past_rows.is_some_and(|few| rows > few);
        let tasks = is_grouped.then(|| self.task_list(first, ids, sweep));
        Routing { ids: self.read(ids), chosen: ids.ty.width, tasks }
    }

    /// Matmuls with the same ids share one grouping, which the first of them launches.
    fn task_list(&mut self, first: NodeId, ids: Read, sweep: usize) -> Operand<Words> {
        let context = self.context;
        let domain = context.domain(first);
        let experts = context.matrix(context.weight(first)).experts;
        let key = (ids.node, domain, experts, self.device);
        if !self.task_lists.contains_key(&key) {
            let list = TaskList { pairs: context.rows(first) * ids.ty.width, experts, sweep };
            let tasks = self.scratch(list.words(), domain);
            let group = Group { ids: self.read(ids), output: self.operand(tasks, Access::Write), experts, sweep };
            self.launch(Work::Group(group), domain, Vec::new(), Some(first));
            self.task_lists.insert(key, tasks);
        }
        self.operand(self.task_lists[&key], Access::Read)
    }
}
