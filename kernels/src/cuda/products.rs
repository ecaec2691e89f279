//! What the two matmul kernels have in common: the constants that `products.cuh` needs, and the code for a product.

use hipc_ir::primitive::linear::{Matmul, TaskList};
use hipc_ir::tape::{Kernel, RowType};

use super::code::address;
use super::constants::Constants;
use super::rows::Generator;
use crate::layout::{Layout, Order};

pub(super) const HEADER: &str = include_str!("products.cuh");

/// The work of one matmul launch, before it is cut into blocks.
pub(super) struct Products<'a> {
    kernel: &'a Kernel,
    matmul: &'a Matmul,
    layouts: Vec<Layout>,
    /// The first part's. All have its format and its columns.
    pub layout: Layout,
    /// Sweeps over the weights: one for each run of rows, or each task of an expert.
    pub tasks: usize,
    /// The parts whose products go to one epilogue, or else 1.
    pub turns: usize,
    /// The tiles of each turn.
    pub tiles: usize,
}

/// A C++ expression for the entry of `values` that `part` picks.
fn by_part(values: impl DoubleEndedIterator<Item = String> + ExactSizeIterator) -> String {
    values.enumerate().rev().fold(String::new(), |rest, (at, value)| {
        if rest.is_empty() { value } else { format!("part == {at} ? {value} : {rest}") }
    })
}

impl<'a> Products<'a> {
    pub fn new(kernel: &'a Kernel, matmul: &'a Matmul) -> Self {
        let layouts = Vec::from_iter(matmul.parts.iter().map(|part| Layout::new(kernel.ty(part.weight), Order::Rows)));
        let layout = layouts[0];
        let pairs = kernel.rows * matmul.chosen();
        let tasks = match matmul.routing.map(|routing| routing.tasks) {
            Some(Some(_)) => TaskList { pairs, experts: layout.matrix.experts, sweep: matmul.sweep }.most_tasks(),
            Some(None) => pairs,
            None => kernel.rows.div_ceil(matmul.sweep),
        };
        let turns = if matmul.epilogue.is_some() { layouts.len() } else { 1 };
        let tiles = layouts.iter().map(|layout| layout.tiles).sum::<usize>() / turns;
        Self { kernel, matmul, layouts, layout, tasks, turns, tiles }
    }

    /// Whether experts are run with no grouping, which leaves no task empty.
    pub fn has_task_for_each_choice(&self) -> bool {
        self.matmul.routing.is_some_and(|routing| routing.tasks.is_none())
    }

    /// The body of the function that is given one channel's products.
    fn finish(&self) -> String {
        let Self { kernel, matmul, .. } = self;
        if let Some(program) = &matmul.epilogue {
            return Generator::new(kernel, program).epilogue(self.layout.matrix.rows, matmul.chosen());
        }
        let width = by_part(self.layouts.iter().map(|layout| layout.matrix.rows.to_string()));
        let output = by_part(matmul.parts.iter().map(|part| part.output.map(address).unwrap_or_default()));
        let store = format!("((float*)({output}))[u64(pair) * width + channel] = products[0];");
        format!("const u32 width = {width};\n    if (channel < width) {store}")
    }

    /// Starts a `Spec`, for input vectors of this type.
    pub fn spec(&self, input: RowType) -> Constants {
        let matmul = self.matmul;
        let chosen = matmul.chosen();
        let task_list = matmul.routing.and_then(|routing| routing.tasks);
        // With no routing this is never used, so any address will do.
        let unrouted = address(matmul.parts[0].weight);
        let routes = task_list.map(address).or(matmul.routing.map(|routing| address(routing.ids))).unwrap_or(unrouted);
        let tiles = by_part(self.layouts.iter().map(|layout| layout.tiles.to_string()));
        let weights = by_part(matmul.parts.iter().map(|part| address(part.weight)));
        let finish_head =
            "DEVICE static void finish(const Args& args, u32 part, u32 pair, u32 channel, const float* products)";
        Constants::new("Spec")
            .line(format!("using Format = Matrix{};", matmul.parts[0].weight.param))
            .numbers(&[("PARTS", self.layouts.len()), ("TURNS", self.turns), ("SWEEP", matmul.sweep)])
            .numbers(&[("PITCH", input.pitch()), ("PAIRS_PER_VECTOR", chosen / input.vectors)])
            .numbers(&[("ROUTED", matmul.routing.is_some().into()), ("GROUPED", task_list.is_some().into())])
            .numbers(&[("TASKS", task_list.map_or(0, |_| self.tasks)), ("CHOSEN", chosen)])
            .numbers(&[("EXPERTS", self.layout.matrix.experts)])
            .getter("const u32* routes", format!("(const u32*){routes}"))
            .line(format!("DEVICE static u32 tiles(u32 part) {{ return {tiles}; }}"))
            .line(format!("DEVICE static const u8* weights(const Args& args, u32 part) {{ return {weights}; }}"))
            .line(format!("{finish_head} {{\n    {}\n  }}", self.finish()))
    }
}
