//! Kernels as data. A kernel names its buffers by their place among its parameters, so equal layers share kernels.

use serde::Serialize;

use super::{CacheShape, Domain, Matrix, RowType, Target, Type};
use crate::op::{Real, RowOp};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Kernel {
    pub work: Work,
    pub params: Vec<Param>,
    pub domain: Domain,
    /// The most rows that it runs on.
    pub rows: usize,
    /// Whether the CPU runs it, in a GPU's tape.
    pub on_host: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Param {
    pub ty: Type,
    pub access: Access,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Access {
    Read,
    /// Read before an overlapped launch waits for the one above it.
    ReadEarly,
    /// Of each row, one run of floats is read. The launch says where it starts, so layers that each read their own part of
    /// a buffer still share a kernel.
    ReadPart,
    Write,
    /// Written and read by the launch alone.
    Scratch,
    /// Read as the last step left it, and written.
    Update,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Work {
    Rows(RowProgram),
    Matmul(Matmul),
    /// A library's product of bf16 rows and a row-major bf16 matrix.
    Gemm {
        input: usize,
        weight: usize,
        output: usize,
    },
    /// Dequantizes a matrix for [`Work::Gemm`].
    Expand {
        weight: usize,
        output: usize,
    },
    /// Sorts (row, choice) pairs by expert, into tasks of at most `batch` pairs.
    Group {
        ids: usize,
        output: usize,
        experts: usize,
        batch: usize,
    },
    Attend(Attend),
    ChooseKeys {
        queries: usize,
        cache: usize,
        output: usize,
        group: usize,
        count: usize,
    },
    Conv {
        input: usize,
        weights: usize,
        state: usize,
        output: usize,
    },
    /// `inputs` are as the graph's. It takes `chunk` rows at a time, and only a chunk of 1 gives any rows the same bits.
    DeltaRule {
        inputs: [usize; 5],
        state: usize,
        output: usize,
        chunk: usize,
    },
    /// With `ids`, the logits are those tokens' alone, of a vocabulary of `vocabulary`.
    Sample {
        logits: usize,
        ids: Option<usize>,
        vocabulary: usize,
        tokens: usize,
    },
    /// Copies rows from the host to the GPU, or back.
    Transfer {
        input: usize,
        output: usize,
    },
}

/// Straight-line code over one row's arrays.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct RowProgram {
    pub values: Vec<Instruction>,
    pub stores: Vec<Store>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Instruction {
    pub source: Source,
    /// Earlier values.
    pub operands: Vec<usize>,
    pub len: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Source {
    /// A parameter: f32 rows or a part of them, or a constant.
    Load(usize),
    Token,
    Position,
    /// The row's fetched floats, from this one on.
    Fetched(usize),
    /// What the history in this parameter has at the position before.
    Carried(usize),

    /// Rows of the table in this parameter.
    Lookup(usize),
    /// In an epilogue, the product with this part.
    Product(usize),
    Op(RowOp),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Store {
    /// Encodes a value as the parameter's type says.
    Value {
        value: usize,
        to: usize,
    },
    Cache {
        keys: usize,
        values: usize,
        to: usize,
    },
    /// Puts a value in a history, at the row's position.
    Carry {
        value: usize,
        to: usize,
    },
}

/// The products of one input with several matrices.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Matmul {
    pub input: Input,
    pub parts: Vec<Part>,
    pub routing: Option<Routing>,
    /// Elementwise code on the products, which then all have one length.
    pub epilogue: Option<RowProgram>,
    /// The input vectors that one pass over the weights serves.
    pub batch: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Input {
    Param(usize),
    /// Every block computes `value` for itself, and one of them does the program's stores.
    Prologue {
        program: RowProgram,
        value: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Part {
    pub weight: usize,
    /// Absent where an epilogue takes the product.
    pub output: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Routing {
    pub ids: usize,
    /// Experts for each row.
    pub chosen: usize,
    /// What [`Work::Group`] made of the ids. Without it, each pair is a task of its own.
    pub tasks: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Attend {
    pub queries: usize,
    pub cache: usize,
    pub output: usize,
    pub scale: Real,
    pub window: Option<usize>,
    pub ahead: bool,
    /// What [`Work::ChooseKeys`] gave.
    pub only: Option<usize>,
    /// Blocks that share one row's keys. With more than one, a block serves a single row.
    pub splits: usize,
    /// The parameters for the blocks' partial results and arrival counts.
    pub partials: Option<(usize, usize)>,
}

/// What a backend made of a kernel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Build {
    /// A digest of the source that runs it.
    pub source: String,
    pub geometry: Option<Geometry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Geometry {
    pub grid: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Work {
    pub fn name(&self) -> &'static str {
        match self {
            Work::Rows(_) => "rows",
            Work::Matmul(Matmul { routing: None, .. }) => "matmul",
            Work::Matmul(_) => "experts",
            Work::Gemm { .. } => "gemm",
            Work::Expand { .. } => "expand",
            Work::Group { .. } => "group",
            Work::Attend(_) => "attend",
            Work::ChooseKeys { .. } => "choose",
            Work::Conv { .. } => "conv",
            Work::DeltaRule { .. } => "delta",
            Work::Sample { .. } => "sample",
            Work::Transfer { .. } => "send",
        }
    }

    /// Whether a GPU runs it as a kernel of ours, which may overlap another and be captured.
    pub fn is_ours(&self) -> bool {
        !matches!(self, Work::Gemm { .. } | Work::Transfer { .. })
    }

    /// The row programs in it, in the order in which they run.
    pub fn programs(&self) -> impl Iterator<Item = &RowProgram> {
        let programs = match self {
            Work::Rows(program) => [Some(program), None],
            Work::Matmul(Matmul { input: Input::Prologue { program, .. }, epilogue, .. }) => {
                [Some(program), epilogue.as_ref()]
            }
            Work::Matmul(Matmul { epilogue, .. }) => [None, epilogue.as_ref()],
            _ => [None, None],
        };
        programs.into_iter().flatten()
    }

    /// The most tasks that grouping `pairs` can give.
    pub fn most_tasks(pairs: usize, experts: usize, batch: usize) -> usize {
        pairs.min(pairs / batch + experts)
    }

    /// A count, then (expert, first, length) for each task, then the sorted pairs.
    pub fn task_words(pairs: usize, experts: usize, batch: usize) -> usize {
        1 + 3 * Self::most_tasks(pairs, experts, batch) + pairs
    }
}

/// The typed views of parameters. Each panics on another type, which a verified tape never has.
impl Kernel {
    /// Two launches in a row overlap if this holds for both of their kernels.
    pub fn may_overlap(&self, target: Target) -> bool {
        target.overlaps() && self.work.is_ours() && !self.on_host
    }

    pub fn form(&self, param: usize) -> RowType {
        match self.params[param].ty {
            Type::Rows(form) => form,
            other => panic!("parameter {param} is {other}, not rows"),
        }
    }

    pub fn matrix(&self, param: usize) -> Matrix {
        match self.params[param].ty {
            Type::Matrix(matrix) => matrix,
            Type::Expanded { rows, columns } => {
                Matrix { format: crate::format::Format::BF16, experts: 1, rows, columns }
            }
            other => panic!("parameter {param} is {other}, not a matrix"),
        }
    }

    pub fn state(&self, param: usize) -> crate::graph::State {
        match self.params[param].ty {
            Type::State(state) => state,
            other => panic!("parameter {param} is {other}, not a state"),
        }
    }

    pub fn cache(&self, param: usize) -> CacheShape {
        match self.params[param].ty {
            Type::Cache(cache) => cache,
            other => panic!("parameter {param} is {other}, not a cache"),
        }
    }
}
