//! `Attend`: causal attention over a paged KV cache.

use std::fmt;

use serde::Serialize;

use super::check::{Check, KernelKind, Traits};
use super::expansion::{ARRAY, Expansion, SIZE, Section, Written};
use super::kernel::{Access, Kernel, Operand};
use super::lowering::{Emit, OwnKernel, Read};
use super::merge::{self, Merge, Partials};
use super::signature::{Expands, ParamType, Primitive, Stands, optional, required};
use super::{Op, Work, cache_write};
use crate::backend::{Backend, Splits};
use crate::id::CacheId;
use crate::limits;
use crate::op::Real;
use crate::types::{Cache, CacheShape, Encoding, RowType, Words};
use crate::value::{Array, Outcome, Value};

pub(super) const PRIMITIVE: Primitive = Primitive {
    name: "Attend",
    doc: "Causal attention of the queries `[heads, width]` over the newest cache of that name. The result is one flat \
          vector. With `window`, a query sees only that many of the newest keys. With `only`, it sees those that a \
          `ChooseKeys` gave. In a drafter's block, `ahead` shows it the later rows too.",
    params: &[
        required("cache", ParamType::Name),
        required("scale", ParamType::Float),
        optional("window", ParamType::Int),
        optional("only", ParamType::Value),
        optional("ahead", ParamType::Bool),
    ],
    reads_input: true,
    stands: Stands::OutsideExperts,
    expands: Expands::ToValue(expand),
};

/// Attention in the graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Node {
    pub cache: CacheId,
    /// Heads of queries, which are a multiple of the cache's.
    pub heads: usize,
    pub key_width: usize,
    pub scale: Real,
    pub window: Option<usize>,
    /// Whether a row sees the later rows of its run too.
    pub ahead: bool,
}

/// The inputs of a [`Node`].
pub struct Inputs<T> {
    pub queries: T,
    /// The write that it must follow. A constant stands for one that an earlier forward has made.
    pub write: T,
    /// What a `ChooseKeys` gave.
    pub only: Option<T>,
}

impl<T: Copy> Inputs<T> {
    pub fn of(inputs: &[T]) -> Self {
        Self { queries: inputs[0], write: inputs[1], only: inputs.get(2).copied() }
    }
}

/// Attention as a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Attend {
    pub queries: Operand<RowType>,
    pub cache: Operand<CacheShape>,
    /// What a `ChooseKeys` gave.
    pub only: Option<Operand<RowType>>,
    pub output: Output,
    pub scale: Real,
    pub window: Option<usize>,
    pub ahead: bool,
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
    let Cache { heads: kv_heads, key_width, value_width, .. } = call.cache(cache);
    let heads = match queries.shape[..] {
        [heads, width] if width == key_width && heads.is_multiple_of(kv_heads) => heads,
        ref shape => {
            let wanted = format!("a multiple of {kv_heads} heads of width {key_width}");
            return call.fail(format!("queries have the shape {shape:?}, but the cache `{name}` needs {wanted}"));
        }
    };
    let only = call.given("only", ARRAY, Value::as_array)?.map(|chosen| call.node(&chosen));
    if only.is_some_and(|only| window.is_some() || !matches!(call.op(only), Op::ChooseKeys(_))) {
        return call.fail("`only` takes what a `ChooseKeys` gave, and goes with no `window`");
    }
    let ahead = call.flag("ahead")?;
    if ahead && (only.is_some() || call.section() != Section::Draft) {
        return call.fail("`ahead` is for a drafter's `steps`, and goes with no `only`");
    }
    let inputs = [call.node(&queries), write].into_iter().chain(only).collect();
    let node = Node { cache, heads, key_width, scale, window, ahead };
    call.add(Op::Attend(node), inputs, vec![heads * value_width], 1)
}

/// How a back end takes the queries for a cache.
fn query_encoding(cache: CacheShape, backend: &Backend) -> Encoding {
    if cache.kv.is_wide() { backend.wide_inputs } else { Encoding::Bf16 }
}

impl Node {
    fn rounded(&self, queries: Read, cache: CacheShape, backend: &Backend) -> Read {
        queries.rounded(query_encoding(cache, backend), self.key_width)
    }

    fn partials(&self, splits: Splits, launch: &dyn Emit) -> Partials {
        let cache = launch.cache_shape(self.cache);
        let rows = launch.rows();
        let useful = self.window.map_or(usize::MAX, |window| window.div_ceil(splits.keys) + 1);
        let most = (splits.blocks / cache.heads).min(splits.most).min(useful).max(1);
        let full = Partials { rows, heads: self.heads, width: cache.value_width, most, room: rows * most };
        if launch.keeps_bits() {
            return full;
        }
        let spare = splits.spare_words / (self.heads * full.head_words());
        Partials { room: full.room.min(rows + spare), ..full }
    }
}

impl OwnKernel for Node {
    fn reads(&self, inputs: &[Read], backend: &Backend, caches: &[CacheShape]) -> Vec<Read> {
        let Inputs { queries, only, .. } = Inputs::of(inputs);
        [self.rounded(queries, caches[self.cache.0], backend)].into_iter().chain(only).collect()
    }

    fn rounds_input(&self) -> bool {
        true
    }

    fn can_round_output(&self, backend: &Backend, len: usize) -> bool {
        merge::can_round(backend, len)
    }

    fn emit(&self, inputs: &[Read], launch: &mut dyn Emit) -> Work {
        let inputs = Inputs::of(inputs);
        let queries = launch.read(self.rounded(inputs.queries, launch.cache_shape(self.cache), launch.backend()));
        let only = inputs.only.map(|only| launch.read(only));
        let cache = launch.cache(self.cache);
        let Self { scale, window, ahead, .. } = *self;
        let attend = |output| Work::Attend(Attend { queries, cache, only, output, scale, window, ahead });
        let Some(splits) = launch.backend().attention.splits else { return attend(Output::Whole(launch.write())) };

        let layout = self.partials(splits, launch);
        let keeps_bits = launch.keeps_bits();
        let written = launch.write_words(layout.words());
        let partials = launch.hand_on(attend(Output::Split(Split { partials: written, layout, keeps_bits })), written);
        Work::Merge(Merge { partials, layout, output: launch.write(), keeps_bits })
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

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "attend cache{}({} heads, scale {}", self.cache.0, self.heads, self.scale.get())?;
        if let Some(window) = self.window {
            write!(f, ", window {window}")?;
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
        }

        match self.output {
            Output::Whole(output) => {
                check.supports(check.backend.attention.splits.is_none(), "attention that is not split");
                check.expect("output", output, Access::Write, RowType::f32(heads * cache.value_width));
            }
            Output::Split(split) => split.verify(check, heads, cache.value_width),
        }
        Some(())
    }

    fn traits(&self, kernel: &Kernel) -> Traits {
        let chosen = self.only.map(|only| kernel.ty(only).width);
        // The softmax's weights are rounded for their product with the values.
        Traits { rounds_inside: true, keys_read: self.window.or(chosen), ..Traits::default() }
    }

    fn details(&self) -> Vec<String> {
        Vec::from_iter(self.window.map(|window| format!("window {window}")))
    }
}
