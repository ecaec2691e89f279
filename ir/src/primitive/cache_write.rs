//! `CacheWrite`: a row's keys and values go into a KV cache. It is a store of a row program.

use super::Op;
use super::check::Check;
use super::expansion::{Expansion, Written};
use super::kernel::{Access, Operand};
use super::signature::{Expands, ParamType, Primitive, Stands, required};
use crate::limits;
use crate::types::{Cache, CacheShape, STRIP};
use crate::value::{Outcome, Reported, Value};

pub(super) const PRIMITIVE: Primitive = Primitive {
    name: "CacheWrite",
    doc: "Stores keys and values, each `[heads, width]`, in a new cache of that name.",
    params: &[
        required("cache", ParamType::Name),
        required("keys", ParamType::Value),
        required("values", ParamType::Value),
    ],
    reads_input: false,
    stands: Stands::OutsideExperts,
    expands: Expands::ToEffect(expand),
};

/// The inputs of an [`Op::CacheWrite`].
pub struct Inputs<T> {
    pub keys: T,
    pub values: T,
}

impl<T: Copy> Inputs<T> {
    pub fn of(inputs: &[T]) -> Self {
        Self { keys: inputs[0], values: inputs[1] }
    }
}

fn expand(call: &mut dyn Expansion) -> Outcome<()> {
    let name = call.text("cache")?;
    // If this call fails, the readers of its cache fail in silence.
    call.name_cache(name.clone(), Err(Reported));
    let expected = format!("[heads, width], with a width of at most {}", limits::HEAD_WIDTH);
    let by_head =
        |value: &Value| value.as_array().filter(|heads| heads.shape.len() == 2 && heads.width() <= limits::HEAD_WIDTH);
    let keys = call.needed("keys", &expected, by_head);
    let values = call.needed("values", &expected, by_head);
    let keys = keys?;
    let values = values?;
    let heads = keys.shape[0];
    if heads != values.shape[0] {
        return call.fail(format!("{heads} heads of keys, but {} of values", values.shape[0]));
    }
    // Each reader widens the window to its own.
    let cache =
        call.new_cache(Cache { heads, key_width: keys.width(), value_width: values.width(), window: Some(1) })?;
    let inputs = vec![call.node(&keys), call.node(&values)];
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
    check.require(pool < pools, format_args!("the cache is in pool {pool} of {pools}"));
    Some(cache)
}
