//! Our own matmul, with all that can be fused into it.

use serde::Serialize;

use super::input_encoding;
use super::tiled::Tiled;
use crate::primitive::check::{Check, KernelKind, Traits};
use crate::primitive::kernel::{Access, Kernel, Operand};
use crate::primitive::program::{Given, RowProgram};
use crate::types::{Encoding, Matrix, RowType, Type, Typed, Words};

/// The products of one input with several matrices.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Matmul {
    pub input: Input,
    pub parts: Vec<Part>,
    pub routing: Option<Routing>,
    /// Elementwise code on the products, which then all have one length.
    pub epilogue: Option<RowProgram>,
    pub sequel: Option<Sequel>,
    /// The input vectors that one sweep over the weights serves.
    pub sweep: usize,
    /// Without it, each row gets the bits that it would get alone.
    pub tiled: Option<Tiled>,
}

/// A row program that the last block to end runs, on all that the launch has stored.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Sequel {
    pub program: RowProgram,
    /// The blocks that have ended.
    pub counter: Operand<Words>,
}

impl Sequel {
    pub const COUNTER: Words = Words(1);
}

/// Where a matmul gets its vectors.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Input {
    /// An earlier launch has stored them.
    Stored(Operand<RowType>),
    /// Every block computes the program's `value` for itself, and one of them does the program's stores.
    Prologue { program: RowProgram, value: usize },
}

/// One of a matmul's matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Part {
    pub weight: Operand<Matrix>,
    /// Absent where an epilogue takes the product.
    pub output: Option<Operand<RowType>>,
}

/// The experts that each row has chosen. A row and one of its choices are a *pair*.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Routing {
    pub ids: Operand<RowType>,
    /// Experts for each row.
    pub chosen: usize,
    /// What a [`Group`] made of the ids. Without it, the matmul takes the ids as they are.
    pub tasks: Option<Operand<Words>>,
}

/// Sorts pairs by expert, into the tasks of a [`TaskList`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Group {
    pub ids: Operand<RowType>,
    pub output: Operand<Words>,
    pub experts: usize,
    /// The most pairs in a task.
    pub sweep: usize,
}

/// The layout of a [`Group`]'s result: the count of tasks; then the expert, first pair and length of each task that there
/// could be; and then the sorted pairs.
#[derive(Clone, Copy, Debug)]
pub struct TaskList {
    pub pairs: usize,
    pub experts: usize,
    /// The most pairs in a task.
    pub sweep: usize,
}

impl TaskList {
    pub fn most_tasks(self) -> usize {
        self.pairs.min(self.pairs / self.sweep.max(1) + self.experts)
    }

    /// The word at which the sorted pairs start.
    pub fn pairs_at(self) -> usize {
        1 + 3 * self.most_tasks()
    }

    pub fn words(self) -> Words {
        Words(self.pairs_at() + self.pairs)
    }
}

impl Group {
    pub fn task_list(&self, kernel: &Kernel) -> TaskList {
        TaskList { pairs: kernel.rows * kernel.ty(self.ids).width, experts: self.experts, sweep: self.sweep }
    }
}

impl KernelKind for Group {
    fn name(&self) -> &'static str {
        "group"
    }

    fn verify(&self, check: &mut Check) -> Option<()> {
        check.supports(check.backend.matmuls.groups_past_rows.is_some(), "kernel that groups rows by expert");
        let ids = check.operand("ids", self.ids, Access::Read)?;
        check.require(ids.is_exact(), format_args!("`ids` is {ids}, not one vector of f32"));
        check.require(self.sweep > 0, format_args!("a task has room for no pair"));
        check.expect("output", self.output, Access::Write, self.task_list(check.kernel).words());
        Some(())
    }

    fn traits(&self, _: &Kernel) -> Traits {
        Traits::default()
    }
}

impl Matmul {
    /// The products that each row has with each part.
    pub fn chosen(&self) -> usize {
        self.routing.map_or(1, |routing| routing.chosen)
    }

    pub fn prologue(&self) -> Option<&RowProgram> {
        match &self.input {
            Input::Stored(_) => None,
            Input::Prologue { program, .. } => Some(program),
        }
    }

    fn verify_sequel(&self, check: &mut Check, sequel: &Sequel) -> Option<()> {
        let rows = check.kernel.rows;
        let most_rows = check.backend.matmuls.sequels.map_or(0, |sequels| sequels.rows);
        check.supports(rows <= most_rows.min(self.sweep), "sequel for so many rows");
        check.require(self.routing.is_none(), format_args!("a sequel follows experts"));
        check.expect("counter", sequel.counter, Access::Scratch, Sequel::COUNTER);
        let mut stored = Vec::from_iter(self.parts.iter().filter_map(|part| part.output));
        stored.extend(self.prologue().into_iter().chain(&self.epilogue).flat_map(RowProgram::stored_rows));
        sequel.program.verify_with(check, Given { stored: &stored, ..Given::default() })
    }

    /// Gives the type of the vectors that it multiplies.
    fn verify_input(&self, check: &mut Check, first: Matrix) -> Option<RowType> {
        let (program, value) = match &self.input {
            Input::Stored(input) => return check.operand("input", *input, Access::Read),
            Input::Prologue { program, value } => (program, *value),
        };
        check.supports(check.backend.matmuls.prologues.is_some(), "prologues");
        check.require(self.routing.is_none(), format_args!("a prologue feeds experts"));
        let rows = check.kernel.rows;
        check.require(rows <= self.sweep, format_args!("a prologue has {rows} rows, which take more than one sweep"));
        program.verify_with(check, Given::default())?;
        let result = program.values.get(value);
        check.require(result.is_some(), format_args!("its prologue has no value {value}"));
        Some(RowType { encoding: input_encoding(first, check.backend), vectors: 1, width: result?.len })
    }

    fn verify_routing(&self, check: &mut Check, experts: usize) {
        let Some(Routing { ids, chosen, tasks }) = self.routing else {
            return check.require(experts == 1, format_args!("there are {experts} experts, and no ids"));
        };
        check.expect("ids", ids, Access::Read, RowType::f32(chosen));
        if let Some(tasks) = tasks {
            check.supports(check.backend.matmuls.groups_past_rows.is_some(), "matmul that takes grouped rows");
            let list = TaskList { pairs: check.kernel.rows * chosen, experts, sweep: self.sweep };
            check.expect("tasks", tasks, Access::Read, list.words());
        }
    }

    /// Gives the length of the part's products.
    fn verify_part(&self, check: &mut Check, part: Part, first: Matrix, input: RowType) -> Option<usize> {
        let matrix = check.operand("weight", part.weight, Access::Read)?;
        let ty = Type::Matrix(matrix);
        let fits = input.encoding == input_encoding(matrix, check.backend) && input.width == matrix.columns;
        check.require(fits, format_args!("{ty} cannot multiply {input}"));
        check.require(matrix.experts == first.experts, format_args!("its parts differ in their count of experts"));
        check.supports(check.backend.matmuls.mixes_formats || matrix.format == first.format, "matmul of two formats");
        let len = self.chosen() * matrix.rows;
        let has_one_use = part.output.is_some() != self.epilogue.is_some();
        check.require(has_one_use, format_args!("a product goes to an output or an epilogue, not to both or neither"));
        if let Some(output) = part.output {
            check.expect("output", output, Access::Write, RowType::f32(len));
        }
        Some(len)
    }
}

fn verify_epilogue(check: &mut Check, epilogue: &RowProgram, first: Matrix, products: &[usize]) -> Option<()> {
    check.supports(check.backend.matmuls.epilogue_nodes > 0, "epilogues");
    epilogue.verify_with(check, Given { products, ..Given::default() })?;
    for to in epilogue.stored_rows() {
        let ty = RowType::of(check.kernel.params.get(to.param)?.ty)?;
        // An epilogue pads a bf16 vector with its own spare channels, so the vector must be one whole product.
        let is_whole = ty.encoding == Encoding::F32 || ty.width == first.rows;
        check.require(is_whole, format_args!("an epilogue stores {ty}, from products of {}", first.rows));
    }
    Some(())
}

impl KernelKind for Matmul {
    fn name(&self) -> &'static str {
        if self.routing.is_some() { "experts" } else { "matmul" }
    }

    fn verify(&self, check: &mut Check) -> Option<()> {
        check.require(!self.parts.is_empty(), format_args!("there is no matrix"));
        let first = check.operand("weight", self.parts.first()?.weight, Access::Read)?;
        let input = self.verify_input(check, first)?;
        let chosen = self.chosen();
        let serves_each = input.vectors == 1 || input.vectors == chosen;
        check.require(serves_each, format_args!("`input` is {input}, for {chosen} products of a row"));
        self.verify_routing(check, first.experts);
        let products = Vec::from_iter(self.parts.iter().map(|&part| self.verify_part(check, part, first, input)));
        let products = products.into_iter().collect::<Option<Vec<_>>>()?;
        if let Some(epilogue) = &self.epilogue {
            verify_epilogue(check, epilogue, first, &products)?;
        }
        if let Some(sequel) = &self.sequel {
            self.verify_sequel(check, sequel)?;
        }
        let sweeps = check.backend.matmuls.sweeps;
        match self.tiled {
            Some(tiled) => tiled.verify(check, self),
            None => check.supports(sweeps.is_empty() || sweeps.contains(&self.sweep), "sweep of that size"),
        }
        Some(())
    }

    fn traits(&self, _: &Kernel) -> Traits {
        let rounds_weights = self.tiled.is_some_and(|tiled| tiled.rounds_weights);
        Traits { rounds_inside: rounds_weights || self.prologue().is_some(), ..Traits::default() }
    }

    fn details(&self) -> Vec<String> {
        let first = self.prologue().map(|program| format!("first {}", program.summary()));
        let then = self.epilogue.as_ref().map(|program| format!("then {}", program.summary()));
        let last = self.sequel.as_ref().map(|sequel| format!("last {}", sequel.program.summary()));
        let tiles = self.tiled.map(|_| format!("tiles of {} rows", self.sweep));
        [first, then, last, tiles].into_iter().flatten().collect()
    }

    fn programs(&self) -> Vec<&RowProgram> {
        let sequel = self.sequel.as_ref().map(|sequel| &sequel.program);
        [self.prologue(), self.epilogue.as_ref(), sequel].into_iter().flatten().collect()
    }
}
