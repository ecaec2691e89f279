//! `CacheWrite`: a row's keys and values go into a KV cache. It is a store of a row program.

use super::Op;
use super::check::Check;
use super::expansion::{Expansion, Written};
use super::kernel::{Access, Operand};
use super::signature::{Expands, ParamType, Primitive, Stands, optional, required};
use crate::limits;
use crate::types::{Cache, CacheShape, STRIP};
use crate::value::{Array, Outcome, Reported, Value};

pub(super) const PRIMITIVE: Primitive = Primitive {
    name: "CacheWrite",
    doc: "Stores keys and values, each `[heads, width]`, in a new cache of that name. With `value_width` in \
          place of `values`, the first so many elements of a key are its value, and are stored once. With `every`, only the \
          last of each so many positions is stored.",
    params: &[
        required("cache", ParamType::Name),
        required("keys", ParamType::Value),
        optional("values", ParamType::Value),
        optional("value_width", ParamType::Int),
        optional("every", ParamType::Int),
    ],
    reads_input: false,
    stands: Stands::OutsideExperts,
    expands: Expands::ToEffect(expand),
};

/// The inputs of an [`Op::CacheWrite`].
pub struct Inputs<T> {
    pub keys: T,
    /// Absent for a latent cache.
    pub values: Option<T>,
}

impl<T: Copy> Inputs<T> {
    pub fn of(inputs: &[T]) -> Self {
        Self { keys: inputs[0], values: inputs.get(1).copied() }
    }
}

fn expand(call: &mut dyn Expansion) -> Outcome<()> {
    let name = call.text("cache")?;
    // If this call fails, the readers of its cache fail in silence.
    call.name_cache(name.clone(), Err(Reported));
    let expected = |most: usize| format!("[heads, width], with a width of at most {most}");
    let by_head =
        |value: &Value, most| value.as_array().filter(|heads| heads.shape.len() == 2 && heads.width() <= most);
    let keys = call.needed("keys", &expected(limits::KEY_WIDTH), |keys| by_head(keys, limits::KEY_WIDTH));
    let values = call.given("values", &expected(limits::HEAD_WIDTH), |values| by_head(values, limits::HEAD_WIDTH));
    let every = call.number_in("every", 1..=limits::REACH, 1);
    let keys = keys?;
    let values = values?;
    let heads = keys.shape[0];
    let key_width = keys.width();
    let most = key_width.min(limits::HEAD_WIDTH);
    let within = |value: &Value| usize::try_from(value.as_int()?).ok().filter(|&width| width <= most);
    let latent_width = call.given("value_width", &format!("a width of at most {most}"), within)?;
    if values.is_some() == latent_width.is_some() {
        return call.fail("`CacheWrite` needs either `values` or `value_width`");
    }
    if let Some(values) = values.as_ref().filter(|values| values.shape[0] != heads) {
        return call.fail(format!("{heads} heads of keys, but {} of values", values.shape[0]));
    }
    let cache = call.new_cache(Cache {
        heads,
        key_width,
        value_width: values.as_ref().map_or(0, Array::width),
        latent_width: latent_width.unwrap_or(0),
        // Each reader widens the window to its own. Entries that stand for several positions are all kept.
        window: (every? == 1).then_some(1),
        every: every?,
    })?;
    let inputs = [Some(keys), values].iter().flatten().map(|stored| call.node(stored)).collect();
    let write = call.add_write(Op::CacheWrite(cache), inputs);
    call.name_cache(name, Ok(Written { cache, write }));
    Ok(())
}

/// The rule for a store of keys and values that have so many elements.
pub(super) fn verify(check: &mut Check, to: Operand<CacheShape>, keys: usize, values: usize) -> Option<()> {
    let cache = paged(check, to, Access::Write)?;
    let fits = keys == cache.heads * cache.key_width && values == cache.heads * cache.value_width;
    check.require(fits, format_args!("{keys} elements of keys and {values} of values do not fit the cache"));
    Some(())
}

/// The shape of a cache operand, whose pages must be ones that a kernel can address.
pub(super) fn paged(check: &mut Check, cache: Operand<CacheShape>, access: Access) -> Option<CacheShape> {
    let cache = check.operand("cache", cache, access)?;
    let CacheShape { page, pool, pools, .. } = cache;
    let is_whole = page.is_power_of_two() && page >= STRIP;
    check.require(is_whole, format_args!("a page has {page} positions, not a power of two from {STRIP}"));
    let is_latent = cache.value_width == 0 && cache.latent_width <= cache.key_width;
    check.require(is_latent || cache.latent_width == 0, format_args!("the cache's values are no part of its keys"));
    let has_entries = cache.every == 1 || (cache.every > 1 && cache.window.is_none());
    check.require(has_entries, format_args!("the cache has a window, and an entry for {} positions", cache.every));
    check.require(pool < pools, format_args!("the cache is in pool {pool} of {pools}"));
    Some(cache)
}
