//! Tensor parallelism, as a pass over the graph. It sees only primitives, so any program's steps shard alike.
//!
//! It gives one graph that every *rank* runs, each on its own part of the tensors, with collectives where they must meet. Since
//! the ranks differ only in the values of their weights and constants, they all have the same tape.
//!
//! | Step | In |
//! |---|---|
//! | Which elements of each node a rank computes | `plan.rs`, by the rules of `pieces.rs` |
//! | Where terms are added up | `sums.rs` |
//! | The graph | `build.rs` |
//! | A rank's weights | `tensors.rs` |

mod build;
mod cut;
mod nodes;
mod origin;
mod pieces;
mod plan;
mod sums;
mod tensors;

use std::collections::HashMap;
use std::sync::Arc;

use build::Builder;
pub use origin::Origin;
use plan::{Form, Plan, Planner};
pub use tensors::RankWeights;
use tensors::Source;

use super::{Graph, Op};
use crate::format::{Float, Format};
use crate::id::{NodeId, TensorId};

/// How a model is to be sharded.
#[derive(Clone, Copy)]
pub struct Sharding {
    pub ranks: usize,
    /// Whether a sum must have the same bits for any count of rows.
    pub exact: bool,
}

/// Why ranks hold more of a matrix between them than there is of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Repeat {
    /// To cut it would cost a collective, and spare too little.
    TooSmall,
    /// Its rows serve heads or groups that are too few for the ranks, or do not divide among them.
    SharedRows,
    /// Its columns are groups that are too few for the ranks, or do not divide among them.
    SharedColumns,
    /// It is a table that has no row for each token.
    Table,
}

/// A model, as its ranks run it.
pub struct Sharded {
    pub whole: Arc<Graph>,
    /// What each rank runs. Its tensors have the ids of those that they are parts of, and then further ones.
    pub graph: Arc<Graph>,
    /// For each of that graph's tensors.
    pub formats: Vec<Format>,
    sources: Vec<Source>,
    origins: HashMap<NodeId, Origin>,
    repeats: HashMap<TensorId, Repeat>,
}

impl Sharded {
    /// `formats` has one for each of the model's tensors.
    pub fn new(whole: Arc<Graph>, formats: &[Format], sharding: Sharding) -> Self {
        let plan = Planner::new(&whole, formats, sharding.ranks).plan();
        let mut builder = Builder::new(&whole, &plan, sharding);
        builder.build();
        let Builder { graph, sources, origins, .. } = builder;
        let format_of = |source: &Source| match source {
            Source::Part { tensor, .. } => formats[tensor.0],
            Source::Rank => Format::Float(Float::F32),
        };
        let formats = sources.iter().map(format_of).collect();
        let repeats = repeats(&whole, &plan);
        Self { whole, graph: Arc::new(graph), formats, sources, origins, repeats }
    }

    /// Absent for a node that only prepares another, and for one of which no rank has some elements.
    pub fn origin(&self, own: NodeId) -> Option<&Origin> {
        self.origins.get(&own)
    }

    /// The model's tensor that one of the ranks' is a part of.
    pub fn part_of(&self, own: TensorId) -> Option<TensorId> {
        match self.sources[own.0] {
            Source::Part { tensor, .. } => Some(tensor),
            Source::Rank => None,
        }
    }

    /// The cause, should the ranks hold some of this matrix of the model more than once.
    pub fn cause_of_repeats(&self, tensor: TensorId) -> Option<Repeat> {
        self.repeats.get(&tensor).copied()
    }
}

fn repeats(whole: &Graph, plan: &Plan) -> HashMap<TensorId, Repeat> {
    let cause = |id: NodeId| match (&whole[id].op, &plan.forms[id.0]) {
        (_, Form::Dead) => None,
        (&Op::Linear(matrix), Form::Whole) if plan.too_small.contains(&id) => Some((matrix, Repeat::TooSmall)),
        (&Op::Linear(matrix), Form::Whole | Form::Columns(_)) => Some((matrix, Repeat::SharedColumns)),
        (&Op::Lookup(table), Form::Whole) => Some((table, Repeat::Table)),
        (&(Op::Linear(matrix) | Op::Lookup(matrix)), _) => Some((matrix, Repeat::SharedRows)),
        _ => None,
    };
    whole.ids().filter_map(cause).collect()
}
