//! `ChooseKeys`: the keys that sparse attention may see.

use std::fmt;

use serde::Serialize;

use super::check::{Check, KernelKind, Traits};
use super::expansion::{Expansion, Written};
use super::kernel::{Access, Kernel, Operand};
use super::lowering::{Emit, OwnKernel, Read};
use super::signature::{Expands, ParamType, Primitive, Stands, required};
use super::{Op, Work, cache_write};
use crate::backend::Backend;
use crate::id::CacheId;
use crate::limits;
use crate::types::{Cache, CacheShape, Encoding, Kv, RowType};
use crate::value::{Array, Outcome};

pub(super) const PRIMITIVE: Primitive = Primitive {
    name: "ChooseKeys",
    doc: "Chooses the positions that a sparse `Attend` sees, for its `only`. Positions go in groups of `group`. The key \
          of a group is that of its last position, in a cache with one head. A group scores `sum(max(query . key, 0))` \
          over the input's heads. The best `count` whole groups are chosen, and so is the unfinished newest one.",
    params: &[required("cache", ParamType::Name), required("group", ParamType::Int), required("count", ParamType::Int)],
    reads_input: true,
    stands: Stands::OutsideExperts,
    expands: Expands::ToValue(expand),
};

/// The choice in the graph. It gives how many positions it has chosen, then those in order, and then zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Node {
    pub cache: CacheId,
    pub key_width: usize,
    /// Positions in a group.
    pub group: usize,
    /// Whole groups to choose.
    pub count: usize,
}

/// The inputs of a [`Node`].
pub struct Inputs<T> {
    pub queries: T,
    /// The write that it must follow.
    pub write: T,
}

impl<T: Copy> Inputs<T> {
    pub fn of(inputs: &[T]) -> Self {
        Self { queries: inputs[0], write: inputs[1] }
    }
}

/// The choice as a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct ChooseKeys {
    pub queries: Operand<RowType>,
    pub cache: Operand<CacheShape>,
    pub output: Operand<RowType>,
    pub group: usize,
    pub count: usize,
}

/// An unfinished group has at most `group - 1` positions, which leaves one place for their count.
fn result_len(group: usize, count: usize) -> usize {
    (count + 1) * group
}

fn expand(call: &mut dyn Expansion) -> Outcome<Array> {
    let name = call.text("cache")?;
    let queries = call.input();
    let group = call.size_to("group", limits::REACH);
    let count = call.size_to("count", limits::CHOSEN_GROUPS);
    let queries = queries?;
    let group = group?;
    let count = count?;
    let Written { cache, write } = call.read_cache(&name, None)?;
    let Cache { heads, key_width, .. } = call.cache(cache);
    if heads != 1 || queries.width() != key_width || queries.len() > limits::CHOOSING_WIDTH {
        let found = format!("queries are {:?} and the keys of `{name}` {:?}", queries.shape, [heads, key_width]);
        let wanted = format!("one head as wide as the queries, and those at most {} elements", limits::CHOOSING_WIDTH);
        return call.fail(format!("{found}: it needs {wanted}"));
    }
    let inputs = vec![call.node(&queries), write];
    call.add(Op::ChooseKeys(Node { cache, key_width, group, count }), inputs, vec![result_len(group, count)], 1)
}

impl Node {
    fn queries(&self, inputs: &[Read]) -> Read {
        Inputs::of(inputs).queries.rounded(Encoding::Bf16, self.key_width)
    }
}

impl OwnKernel for Node {
    fn reads(&self, inputs: &[Read], _: &Backend, _: &[CacheShape]) -> Vec<Read> {
        vec![self.queries(inputs)]
    }

    fn rounds_input(&self) -> bool {
        true
    }

    fn can_round_output(&self, _: &Backend, _: usize) -> bool {
        false
    }

    fn emit(&self, inputs: &[Read], launch: &mut dyn Emit) -> Work {
        Work::ChooseKeys(ChooseKeys {
            queries: launch.read(self.queries(inputs)),
            output: launch.write(),
            cache: launch.cache(self.cache),
            group: self.group,
            count: self.count,
        })
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "choose cache{}({} groups of {})", self.cache.0, self.count, self.group)
    }
}

impl KernelKind for ChooseKeys {
    fn name(&self) -> &'static str {
        "choose"
    }

    fn verify(&self, check: &mut Check) -> Option<()> {
        let Self { group, count, .. } = *self;
        let cache = cache_write::paged(check, self.cache, Access::Read)?;
        let queries = check.operand("queries", self.queries, Access::Read)?;
        let is_key = queries.encoding == Encoding::Bf16 && queries.width == cache.key_width;
        check.require(is_key, format_args!("`queries` is {queries}, not vectors of {} bf16", cache.key_width));
        check.require(cache.kv == Kv::Bf16, format_args!("the cache is not of bf16"));
        check.require(cache.heads == 1, format_args!("the cache has {} heads, not one", cache.heads));
        check.require(cache.window.is_none(), format_args!("the cache keeps only a window of its keys"));
        check.require(group > 0 && count > 0, format_args!("it chooses {count} groups of {group}"));
        check.expect("output", self.output, Access::Write, RowType::f32(result_len(group, count)));
        Some(())
    }

    fn traits(&self, _: &Kernel) -> Traits {
        Traits { gives_indices: true, ..Traits::default() }
    }
}
