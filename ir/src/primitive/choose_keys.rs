//! `ChooseKeys`: the keys that sparse attention may see.

use std::fmt;

use serde::Serialize;

use super::check::{Check, KernelKind, Traits};
use super::expansion::{ARRAY, Expansion, Written};
use super::kernel::{Access, Kernel, Operand};
use super::lowering::{Emit, OwnKernel, Read};
use super::signature::{Expands, ParamType, Primitive, Stands, optional, required};
use super::{Op, Work, cache_write};
use crate::backend::Backend;
use crate::id::CacheId;
use crate::limits;
use crate::types::{Cache, CacheShape, Encoding, Kv, RowType, STRIP};
use crate::value::{Array, Outcome, Value};

pub(super) const PRIMITIVE: Primitive = Primitive {
    name: "ChooseKeys",
    doc: "Chooses the keys that a sparse `Attend` sees, for its `only`. A key scores `sum(weights * max(query . key, 0))` \
          over the input's heads. Keys go in groups of `group`, which score as their last key does. The best `count` whole \
          groups are chosen, and so is the unfinished newest one. The other parameters vary each of these rules.",
    params: &[
        required("cache", ParamType::Name),
        required("count", ParamType::Int),
        optional("group", ParamType::Int),
        optional("weights", ParamType::Value),
        optional("rectify", ParamType::Bool),
        optional("by_best", ParamType::Bool),
        optional("competes", ParamType::Bool),
        optional("first", ParamType::Int),
        optional("last", ParamType::Int),
        optional("among", ParamType::Value),
        optional("choices", ParamType::Int),
    ],
    reads_input: true,
    stands: Stands::OutsideExperts,
    expands: Expands::ToValue(expand),
};

/// How keys are chosen. The groups that can be are the *candidates*. Ties go to the earliest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Rules {
    /// Keys in a group.
    pub group: usize,
    /// Candidates to choose.
    pub count: usize,
    /// Whether a head's product with a key counts only if it is positive.
    pub rectifies: bool,
    /// Whether a group scores as its best key does. Otherwise it scores as its last, or 0 while it lacks that.
    pub by_best: bool,
    /// Whether the unfinished newest group is a candidate. Otherwise it is always added.
    pub competes: bool,
    /// So many of the oldest candidates, and of the newest, come before all others.
    pub first: usize,
    pub last: usize,
    /// The heads are shared out among so many choices, each of which gives a list.
    pub choices: usize,
}

impl Rules {
    /// A list has how many keys were chosen, then those in order, and then zeros. An unfinished group has at most
    /// `group - 1` keys, which leaves one place for the count.
    pub fn list_len(self) -> usize {
        (self.count + 1) * self.group
    }

    /// The candidates of a row that sees so many keys.
    pub fn candidates(self, keys: usize) -> usize {
        if self.competes { keys.div_ceil(self.group) } else { keys / self.group }
    }

    /// Why they cannot choose from a cache that has `key_heads`, with queries that have `heads`, if they cannot.
    fn fault(self, heads: usize, key_heads: usize) -> Option<String> {
        let Self { group, count, first, last, choices, .. } = self;
        if group == 0 || count == 0 || first + last > count {
            return Some(format!("it chooses {count} groups of {group}, of which {first} and {last} are forced"));
        }
        let is_shared_out = heads.is_multiple_of(choices) && [1, choices].contains(&key_heads);
        (!is_shared_out)
            .then(|| format!("{heads} heads of queries and {key_heads} of keys cannot make {choices} choices"))
    }
}

/// The choice in the graph. It gives its lists, end to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Node {
    pub cache: CacheId,
    pub key_width: usize,
    pub rules: Rules,
    pub has_weights: bool,
}

/// The inputs of a [`Node`].
pub struct Inputs<T> {
    pub queries: T,
    /// The write that it must follow.
    pub write: T,
    /// One for each head.
    pub weights: Option<T>,
    /// An earlier choice. Candidates whose first key it lacks come after all others.
    pub among: Option<T>,
}

/// The choice as a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct ChooseKeys {
    pub queries: Operand<RowType>,
    pub weights: Option<Operand<RowType>>,
    pub among: Option<Operand<RowType>>,
    pub cache: Operand<CacheShape>,
    pub output: Operand<RowType>,
    pub rules: Rules,
}

fn read_rules(call: &mut dyn Expansion) -> Outcome<Rules> {
    let group = call.number_in("group", 1..=limits::REACH, 1);
    let count = call.size_to("count", limits::CHOSEN_GROUPS);
    Ok(Rules {
        group: group?,
        count: count?,
        rectifies: call.given("rectify", "true or false", Value::as_bool)?.unwrap_or(true),
        by_best: call.flag("by_best")?,
        competes: call.flag("competes")?,
        first: call.number_in("first", 0..=limits::CHOSEN_GROUPS, 0)?,
        last: call.number_in("last", 0..=limits::CHOSEN_GROUPS, 0)?,
        choices: call.number_in("choices", 1..=limits::TOP_K, 1)?,
    })
}

fn expand(call: &mut dyn Expansion) -> Outcome<Array> {
    let name = call.text("cache")?;
    let queries = call.input();
    let rules = read_rules(call);
    let queries = queries?;
    let rules = rules?;
    let Written { cache, write } = call.read_cache(&name, None)?;
    let Cache { heads: key_heads, key_width, every, .. } = call.cache(cache);
    let heads = queries.len() / queries.width();
    if queries.width() != key_width || heads * key_width.next_multiple_of(STRIP) > limits::CHOOSING_WIDTH {
        let found = format!("queries are {:?} and the keys of `{name}` {:?}", queries.shape, [key_heads, key_width]);
        let wanted = format!("keys as wide as the queries, and those at most {} elements", limits::CHOOSING_WIDTH);
        return call.fail(format!("{found}: it needs {wanted}"));
    }
    if let Some(fault) = rules.fault(heads, key_heads) {
        return call.fail(fault);
    }
    let by_head = |value: &Value| value.as_array().filter(|weights| weights.len() == heads);
    let weights = call.given("weights", &format!("{heads} weights, one for each head"), by_head)?;
    let weights = weights.map(|weights| call.node(&weights));
    let among = call.given("among", ARRAY, Value::as_array)?.map(|earlier| call.node(&earlier));
    let is_one_list = |among| match call.op(among) {
        Op::ChooseKeys(earlier) => earlier.rules.choices == 1 && call.cache(earlier.cache).every == every,
        _ => false,
    };
    if !among.is_none_or(is_one_list) {
        return call
            .fail("`among` takes what a `ChooseKeys` gave, with one choice, from a cache with the same `every`");
    }
    let inputs = [call.node(&queries), write].into_iter().chain(weights).chain(among).collect();
    let node = Node { cache, key_width, rules, has_weights: weights.is_some() };
    call.add(Op::ChooseKeys(node), inputs, vec![rules.choices * rules.list_len()], 1)
}

impl Node {
    pub fn inputs<T: Copy>(&self, inputs: &[T]) -> Inputs<T> {
        let weights = self.has_weights.then(|| inputs[2]);
        let among = inputs.get(2 + usize::from(self.has_weights)).copied();
        Inputs { queries: inputs[0], write: inputs[1], weights, among }
    }

    fn rounded(&self, queries: Read) -> Read {
        queries.rounded(Encoding::Bf16, self.key_width)
    }
}

impl OwnKernel for Node {
    fn reads(&self, inputs: &[Read], _: &Backend, _: &[CacheShape]) -> Vec<Read> {
        let Inputs { queries, weights, among, .. } = self.inputs(inputs);
        [self.rounded(queries)].into_iter().chain(weights).chain(among).collect()
    }

    fn rounds_input(&self) -> bool {
        true
    }

    fn can_round_output(&self, _: &Backend, _: RowType) -> bool {
        false
    }

    fn emit(&self, inputs: &[Read], launch: &mut dyn Emit) -> Work {
        let Inputs { queries, weights, among, .. } = self.inputs(inputs);
        Work::ChooseKeys(ChooseKeys {
            queries: launch.read(self.rounded(queries)),
            weights: weights.map(|weights| launch.read(weights)),
            among: among.map(|among| launch.read(among)),
            output: launch.write(),
            cache: launch.cache(self.cache),
            rules: self.rules,
        })
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "choose cache{}({} groups of {})", self.cache.0, self.rules.count, self.rules.group)
    }
}

impl KernelKind for ChooseKeys {
    fn name(&self) -> &'static str {
        "choose"
    }

    fn verify(&self, check: &mut Check) -> Option<()> {
        let cache = cache_write::paged(check, self.cache, Access::Read)?;
        let queries = check.operand("queries", self.queries, Access::Read)?;
        let is_key = queries.encoding == Encoding::Bf16 && queries.width == cache.key_width;
        check.require(is_key, format_args!("`queries` is {queries}, not vectors of {} bf16", cache.key_width));
        check.require(cache.kv == Kv::Bf16, format_args!("the cache is not of bf16"));
        check.require(cache.window.is_none(), format_args!("the cache keeps only a window of its keys"));
        if let Some(fault) = self.rules.fault(queries.vectors, cache.heads) {
            check.require(false, format_args!("{fault}"));
        }
        if let Some(weights) = self.weights {
            check.expect("weights", weights, Access::Read, RowType::f32(queries.vectors));
        }
        if let Some(among) = self.among {
            let list = check.operand("among", among, Access::Read)?;
            check.require(list.is_exact(), format_args!("`among` is {list}, not one vector of f32"));
        }
        check.expect("output", self.output, Access::Write, RowType::f32(self.rules.choices * self.rules.list_len()));
        Some(())
    }

    fn traits(&self, _: &Kernel) -> Traits {
        Traits { gives_indices: true, ..Traits::default() }
    }
}
