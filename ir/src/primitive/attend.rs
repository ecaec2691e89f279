//! `Attend`: attention over a paged KV cache.

use std::fmt;

use serde::Serialize;

use super::check::{Check, KernelKind, Traits};
use super::expansion::{ARRAY, Expansion, SIZE, Section, Written};
use super::kernel::{Access, Kernel, Operand};
use super::lowering::{Emit, OwnKernel, Read};
use super::merge::{self, Merge, Partials};
use super::score::{self, Formula, Table};
use super::signature::{Expands, ParamType, Primitive, Stands, optional, required};
use super::{Op, Work, cache_write, sight};
use crate::backend::{Backend, Splits};
use crate::id::{CacheId, NodeId};
use crate::limits;
use crate::op::{Axis, Real, View};
use crate::types::{Cache, CacheShape, Constant, Encoding, RowType, Words};
use crate::value::{Array, Outcome, Value};

pub(super) const PRIMITIVE: Primitive = Primitive {
    name: "Attend",
    doc: "Causal attention of the queries `[heads, width]` over the newest cache of that name. The result is one flat \
          vector. With `window`, a query sees only that many of the newest keys. With `only`, it sees those that a \
          `ChooseKeys` gave. In an encoder or a drafter's block, `ahead` shows it the later rows too, or the next \
          `reach` of them. `score` is an expression that replaces each score. `lse` names the log-sum-exp of each head's scores, which gives sinks.",
    params: &[
        required("cache", ParamType::Name),
        required("scale", ParamType::Float),
        optional("window", ParamType::Int),
        optional("only", ParamType::Value),
        optional("ahead", ParamType::Bool),
        optional("reach", ParamType::Int),
        optional("score", ParamType::Formula),
        optional("lse", ParamType::Binding),
    ],
    reads_input: true,
    stands: Stands::OutsideExperts,
    expands: Expands::ToValue(expand),
};

/// The log-sum-exp of a query that sees no key. It is finite, so that the difference of two is a number.
pub const EMPTY_LSE: f32 = -1e30;

/// Attention in the graph.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Node {
    pub cache: CacheId,
    /// Heads of queries, which are a multiple of the cache's.
    pub heads: usize,
    pub key_width: usize,
    pub scale: Real,
    pub window: Option<usize>,
    /// Whether a row sees later rows too: those that the row table says, up to `reach` of them.
    pub ahead: bool,
    pub reach: Option<usize>,
    /// The lists of chosen keys that a row has: none, one, or one for each of the cache's heads.
    pub lists: usize,
    pub formula: Option<Formula>,
    /// Whether each head's log-sum-exp follows the results of all heads.
    pub gives_lse: bool,
}

/// The inputs of a [`Node`].
pub struct Inputs<T> {
    pub queries: T,
    /// The write that it must follow. A constant stands for one that an earlier forward has made.
    pub write: T,
    /// What a `ChooseKeys` gave.
    pub only: Option<T>,
    /// The two tables of its formula.
    pub constants: Option<T>,
    pub row: Option<T>,
}

/// Attention as a kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Attend {
    pub queries: Operand<RowType>,
    pub cache: Operand<CacheShape>,
    /// What a `ChooseKeys` gave, which is so many `lists`.
    pub only: Option<Operand<RowType>>,
    pub lists: usize,
    pub output: Output,
    pub scale: Real,
    pub window: Option<usize>,
    pub ahead: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reach: Option<usize>,
    pub score: Option<Score>,
    pub gives_lse: bool,
}

/// A kernel's formula, with the tables that it loads from.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Score {
    pub formula: Formula,
    pub constants: Option<Operand<Constant>>,
    pub row: Option<Operand<RowType>>,
}

/// What an attention kernel stores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Output {
    /// The result itself.
    Whole(Operand<RowType>),
    Split(Split),
}

/// Several blocks share one row's keys, and leave partial results for a [`Merge`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Split {
    pub partials: Operand<Words>,
    pub layout: Partials,
    /// Whether a row's splits follow from its own position alone. Otherwise they follow from all the rows' work.
    pub keeps_bits: bool,
}

fn expand(call: &mut dyn Expansion) -> Outcome<Array> {
    let name = call.text("cache")?;
    let queries = call.input();
    let scale = call.needed("scale", "a number", Value::as_number);
    let window = call.given("window", SIZE, Value::as_size)?.filter(|&window| window < limits::CONTEXT);
    let queries = queries?;
    let scale = Real::new(scale? as f32);
    let Written { cache, write } = call.read_cache(&name, window)?;
    let declared @ Cache { heads: kv_heads, key_width, every, .. } = call.cache(cache);
    if declared.read_width() == 0 {
        return call.fail(format!("the cache `{name}` has no values"));
    }
    let heads = match queries.shape[..] {
        [heads, width] if width == key_width && heads.is_multiple_of(kv_heads) => heads,
        ref shape => {
            let wanted = format!("a multiple of {kv_heads} heads of width {key_width}");
            return call.fail(format!("queries have the shape {shape:?}, but the cache `{name}` needs {wanted}"));
        }
    };
    let only = call.given("only", ARRAY, Value::as_array)?.map(|chosen| call.node(&chosen));
    let lists = only.map_or(Ok(0), |only| lists_in(call, only, declared))?;
    if window.is_some() && (only.is_some() || every > 1) {
        return call.fail("`window` goes with no `only`, and with no cache that has `every`");
    }
    let asks_ahead = call.flag("ahead")?;
    let reach = call.given("reach", SIZE, Value::as_size)?.filter(|&reach| reach < limits::CONTEXT);
    if asks_ahead && !matches!(call.section(), Section::Draft | Section::Encoder) {
        return call.fail("`ahead` is for an encoder, or a drafter's `steps`");
    }
    if reach.is_some() && !asks_ahead {
        return call.fail("`reach` goes with `ahead`");
    }
    let ahead = asks_ahead || sight::is_two_way(call, window);
    if ahead && (only.is_some() || every > 1) {
        return call.fail("an attention that sees ahead has no `only`, and no cache with `every`");
    }
    let score = score::compile(call)?;
    let tables = score.iter().flat_map(|score| [score.constants, score.row]).flatten();
    let inputs = [call.node(&queries), write].into_iter().chain(only).chain(tables).collect();
    let formula = score.map(|score| score.formula);
    let gives_lse = call.gives("lse");
    let node = Node { cache, heads, key_width, scale, window, ahead, reach, lists, formula, gives_lse };
    let results = heads * declared.read_width();
    let all = call.add(Op::Attend(node), inputs, vec![result_len(heads, declared.read_width(), gives_lse)], 1)?;
    if !gives_lse {
        return Ok(all);
    }
    let lse = call.view(&all, View::new(results, [Axis { size: heads, stride: 1 }]), vec![heads])?;
    call.bind("lse", lse);
    call.view(&all, View::new(0, [Axis { size: results, stride: 1 }]), vec![results])
}

/// How many lists the argument `only` has, which must suit the cache.
fn lists_in(call: &mut dyn Expansion, only: NodeId, cache: Cache) -> Outcome<usize> {
    let Op::ChooseKeys(choice) = *call.op(only) else { return call.fail("`only` takes what a `ChooseKeys` gave") };
    let lists = choice.rules.choices;
    if lists != 1 && lists != cache.heads {
        return call.fail(format!("`only` has {lists} choices, for a cache with {} heads", cache.heads));
    }
    if call.cache(choice.cache).every != cache.every {
        return call.fail("`only` was chosen from a cache with another `every`");
    }
    Ok(lists)
}

/// The elements of an attention's result, for so many heads of values of a width.
pub fn result_len(heads: usize, width: usize, gives_lse: bool) -> usize {
    heads * (width + usize::from(gives_lse))
}

/// How a back end takes the queries for a cache.
fn query_encoding(cache: CacheShape, backend: &Backend) -> Encoding {
    if cache.kv.is_wide() { backend.wide_inputs } else { Encoding::Bf16 }
}

/// The most later rows that an attention shows a row.
fn most_ahead(ahead: bool, reach: Option<usize>) -> usize {
    if ahead { reach.unwrap_or(limits::CONTEXT) } else { 0 }
}

impl Attend {
    /// The most later rows that it shows a row.
    pub fn most_ahead(&self) -> usize {
        most_ahead(self.ahead, self.reach)
    }
}

impl Node {
    /// The most later rows that it shows a row.
    pub fn most_ahead(&self) -> usize {
        most_ahead(self.ahead, self.reach)
    }

    pub fn inputs<T: Copy>(&self, inputs: &[T]) -> Inputs<T> {
        let loads = |table| self.formula.as_ref().is_some_and(|formula| formula.loads(table));
        let mut rest = inputs[2..].iter().copied();
        let mut next_if = |is_there: bool| is_there.then(|| rest.next()).flatten();
        Inputs {
            queries: inputs[0],
            write: inputs[1],
            only: next_if(self.lists > 0),
            constants: next_if(loads(Table::Constants)),
            row: next_if(loads(Table::Row)),
        }
    }

    fn rounded(&self, queries: Read, cache: CacheShape, backend: &Backend) -> Read {
        queries.rounded(query_encoding(cache, backend), self.key_width)
    }

    fn partials(&self, splits: Splits, launch: &dyn Emit) -> Partials {
        let cache = launch.cache_shape(self.cache);
        let rows = launch.rows();
        let useful =
            self.window.map_or(usize::MAX, |window| (window + self.reach.unwrap_or(0)).div_ceil(splits.keys) + 1);
        let most = (splits.blocks / cache.heads).min(splits.most).min(useful).max(1);
        let full = Partials { rows, heads: self.heads, width: cache.read_width(), most, room: rows * most };
        if launch.keeps_bits() {
            return full;
        }
        let spare = splits.spare_words / (self.heads * full.head_words());
        Partials { room: full.room.min(rows + spare), ..full }
    }
}

impl OwnKernel for Node {
    fn reads(&self, inputs: &[Read], backend: &Backend, caches: &[CacheShape]) -> Vec<Read> {
        let Inputs { queries, only, row, .. } = self.inputs(inputs);
        [self.rounded(queries, caches[self.cache.0], backend)].into_iter().chain(only).chain(row).collect()
    }

    fn rounds_input(&self) -> bool {
        true
    }

    fn can_round_output(&self, backend: &Backend, ty: RowType) -> bool {
        !self.gives_lse && merge::can_round(backend, self.heads, ty)
    }

    fn emit(&self, inputs: &[Read], launch: &mut dyn Emit) -> Work {
        let inputs = self.inputs(inputs);
        let queries = launch.read(self.rounded(inputs.queries, launch.cache_shape(self.cache), launch.backend()));
        let only = inputs.only.map(|only| launch.read(only));
        let cache = launch.cache(self.cache);
        let score = self.formula.clone().map(|formula| Score {
            formula,
            constants: inputs.constants.map(|constants| launch.constant(constants.node)),
            row: inputs.row.map(|row| launch.read(row)),
        });
        let Self { scale, window, ahead, reach, lists, gives_lse, .. } = *self;
        let attend = |output| {
            Work::Attend(Attend { queries, cache, only, lists, output, scale, window, ahead, reach, score, gives_lse })
        };
        let Some(splits) = launch.backend().attention.splits else { return attend(Output::Whole(launch.write())) };

        let layout = self.partials(splits, launch);
        let keeps_bits = launch.keeps_bits();
        let written = launch.write_words(layout.words());
        let partials = launch.hand_on(attend(Output::Split(Split { partials: written, layout, keeps_bits })), written);
        let may_be_empty = launch.cache_shape(self.cache).every > 1;
        Work::Merge(Merge { partials, layout, output: launch.write(), keeps_bits, gives_lse, may_be_empty })
    }
}

impl Split {
    fn verify(self, check: &mut Check, heads: usize, width: usize) {
        let Self { partials, layout, keeps_bits } = self;
        let rows = check.kernel.rows;
        let fits = layout.rows == rows && layout.heads == heads && layout.width == width;
        check.require(fits, format_args!("{layout:?} is not for {rows} rows of {heads} heads of {width}"));
        let blocks = layout.most;
        let most = check.backend.attention.splits.map_or(0, |splits| splits.most);
        check.require((1..=most).contains(&blocks), format_args!("{blocks} blocks share a head, of at most {most}"));
        let needed = if keeps_bits { rows * blocks } else { rows };
        check.require(layout.room >= needed, format_args!("there is room for {} partials, of {needed}", layout.room));
        check.expect("partials", partials, Access::Write, layout.words());
    }
}

impl Score {
    fn verify(&self, check: &mut Check) -> Option<()> {
        check.require(self.formula.is_in_order(), format_args!("the terms of its score are not in order"));
        let has_tables = self.formula.loads(Table::Constants) == self.constants.is_some()
            && self.formula.loads(Table::Row) == self.row.is_some();
        check.require(has_tables, format_args!("its score loads from other tables than it is given"));
        if let Some(constants) = self.constants {
            check.operand("constants", constants, Access::Read)?;
        }
        if let Some(row) = self.row {
            let table = check.operand("row", row, Access::Read)?;
            check.require(table.is_exact(), format_args!("`row` is {table}, not one vector of f32"));
        }
        Some(())
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "attend cache{}({} heads, scale {}", self.cache.0, self.heads, self.scale.get())?;
        if let Some(window) = self.window {
            write!(f, ", window {window}")?;
        }
        if let Some(reach) = self.reach {
            write!(f, ", reach {reach}")?;
        }
        if self.formula.is_some() {
            f.write_str(", score")?;
        }
        if self.gives_lse {
            f.write_str(", lse")?;
        }
        f.write_str(if self.ahead { ", ahead)" } else { ")" })
    }
}

impl KernelKind for Attend {
    fn name(&self) -> &'static str {
        "attend"
    }

    fn verify(&self, check: &mut Check) -> Option<()> {
        let cache = cache_write::paged(check, self.cache, Access::Read)?;
        let queries = check.operand("queries", self.queries, Access::Read)?;
        let heads = queries.vectors;
        let encoding = query_encoding(cache, check.backend);
        let is_key = queries.encoding == encoding && queries.width == cache.key_width;
        check.require(is_key, format_args!("`queries` is {queries}, not vectors of {} {encoding}", cache.key_width));
        let is_grouped = heads.is_multiple_of(cache.heads);
        check.require(is_grouped, format_args!("{heads} heads of queries cannot share {} of keys", cache.heads));
        if let Some(kept) = cache.window {
            let is_kept = self.window.is_some_and(|window| window <= kept);
            check.require(is_kept, format_args!("it sees more keys than the {kept} that the cache keeps"));
        }
        if let Some(only) = self.only {
            let list = check.operand("only", only, Access::Read)?;
            check.require(list.is_exact(), format_args!("`only` is {list}, not one vector of f32"));
            check.require(self.window.is_none(), format_args!("it has both a window and chosen keys"));
            let has_lists = [1, cache.heads].contains(&self.lists) && list.width.is_multiple_of(self.lists);
            check.require(has_lists, format_args!("`only` is not {} lists, for {} heads", self.lists, cache.heads));
        }
        let counts_positions = self.window.is_some() || self.ahead;
        check.require(
            cache.every == 1 || !counts_positions,
            format_args!("it counts positions, and the cache does not"),
        );
        check.require(cache.read_width() > 0, format_args!("the cache has no values"));
        if let Some(score) = &self.score {
            score.verify(check)?;
        }

        match self.output {
            Output::Whole(output) => {
                check.supports(check.backend.attention.splits.is_none(), "attention that is not split");
                let len = result_len(heads, cache.read_width(), self.gives_lse);
                check.expect("output", output, Access::Write, RowType::f32(len));
            }
            Output::Split(split) => split.verify(check, heads, cache.read_width()),
        }
        Some(())
    }

    fn traits(&self, kernel: &Kernel) -> Traits {
        let chosen = self.only.map(|only| kernel.ty(only).width / self.lists);
        // The softmax's weights are rounded for their product with the values.
        Traits { rounds_inside: true, keys_read: self.window.or(chosen), ..Traits::default() }
    }

    fn details(&self) -> Vec<String> {
        let window = self.window.map(|window| format!("window {window}"));
        let score = self.score.as_ref().map(|score| format!("score of {} terms", score.formula.0.len()));
        let reach = self.reach.map(|reach| format!("reach {reach}"));
        window.into_iter().chain(reach).chain(score).collect()
    }
}
