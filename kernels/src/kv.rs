//! A page of a KV cache, as the host reads and writes it. `cuda/cache.cuh` does the same on a GPU.

use hipc_ir::tape::{CacheShape, Kv, STRIP};

use crate::cpu::attend::tiled;
use crate::cpu::math::{from_bf16, to_bf16};
use crate::layout::{Order, TILE};

/// The scale of up to [`STRIP`] elements. Magnitudes order as their bits do, so a NaN becomes the scale, and is read back.
#[inline(always)]
fn scale(strip: &[f32]) -> u16 {
    to_bf16(f32::from_bits(strip.iter().fold(0, |peak, value| peak.max(value.abs().to_bits()))) / 127.0)
}

#[inline(always)]
fn code(value: f32, scale: u16) -> i8 {
    if scale == 0 { 0 } else { (value / from_bf16(scale) + 0.5).floor().clamp(-127.0, 127.0) as i8 }
}

#[inline(always)]
fn product(code: i8, scale: u16) -> u16 {
    to_bf16(f32::from(code) * from_bf16(scale))
}

/// Replaces a vector with what an 8-bit cache would give back.
pub fn round(vector: &mut [f32]) {
    for strip in vector.chunks_mut(STRIP) {
        let scale = scale(strip);
        strip.iter_mut().for_each(|value| *value = from_bf16(product(code(*value, scale), scale)));
    }
}

/// One head's key or value, in one slot of a page.
#[derive(Clone, Copy)]
struct Vector<'a> {
    cache: &'a CacheShape,
    order: Order,
    slot: usize,
    head: usize,
    is_value: bool,
}

impl<'a> Vector<'a> {
    /// Every head's key, and then every head's value.
    #[inline(always)]
    fn all(cache: &'a CacheShape, order: Order, slot: usize) -> impl Iterator<Item = Self> {
        (0..2 * cache.heads).map(move |nth| Self {
            cache,
            order,
            slot,
            head: nth % cache.heads,
            is_value: nth >= cache.heads,
        })
    }

    #[inline(always)]
    fn width(self) -> usize {
        if self.is_value { self.cache.value_width } else { self.cache.key_width }
    }

    /// The byte of an element. Keys are a row for each slot, and values follow as a row for each element.
    #[inline(always)]
    fn element(self, at: usize) -> usize {
        let page = self.cache.page;
        let pitch = self.cache.padded_key_width();
        let in_matrix = |row: usize, column: usize, columns: usize| match self.order {
            Order::Rows => row * columns + column,
            Order::Tiles => tiled(row, column, columns),
        };
        let place =
            if self.is_value { page * pitch + in_matrix(at, self.slot, page) } else { in_matrix(self.slot, at, pitch) };
        self.head * self.cache.head_bytes() + if self.cache.kv == Kv::Q8 { place } else { 2 * place }
    }

    /// The byte of its scale.
    #[inline(always)]
    fn scale(self, at: usize) -> usize {
        let strip = (at + if self.is_value { self.cache.padded_key_width() } else { 0 }) / STRIP;
        self.head * self.cache.head_bytes() + self.cache.head_elements() + 2 * (strip * self.cache.page + self.slot)
    }
}

/// # Safety
/// `page` is a whole page of this cache, and nothing else touches this `slot` of it.
#[inline(always)]
pub unsafe fn write(cache: &CacheShape, order: Order, page: *mut u8, slot: usize, keys: &[f32], values: &[f32]) {
    assert!(slot < cache.page);
    for vector in Vector::all(cache, order, slot) {
        let own = &(if vector.is_value { values } else { keys })[vector.head * vector.width()..][..vector.width()];
        // SAFETY: these are the bytes of this slot's elements and scales.
        unsafe {
            let half = |at: usize, bits: u16| page.add(at).cast::<u16>().write_unaligned(bits);
            if cache.kv == Kv::Bf16 {
                own.iter().enumerate().for_each(|(at, &value)| half(vector.element(at), to_bf16(value)));
                continue;
            }
            for (first, strip) in (0..).step_by(STRIP).zip(own.chunks(STRIP)) {
                let scale = scale(strip);
                half(vector.scale(first), scale);
                (first..).zip(strip).for_each(|(at, &value)| *page.add(vector.element(at)) = code(value, scale) as u8);
            }
        }
    }
}

/// A slot's keys, and then its values.
pub fn read(cache: &CacheShape, order: Order, page: &[u8], slot: usize) -> Vec<f32> {
    let half = |at: usize| u16::from_ne_bytes([page[at], page[at + 1]]);
    let bits = move |vector: Vector, at: usize| match cache.kv {
        Kv::Bf16 => half(vector.element(at)),
        Kv::Q8 => product(page[vector.element(at)] as i8, half(vector.scale(at))),
    };
    Vector::all(cache, order, slot)
        .flat_map(|vector| (0..vector.width()).map(move |at| from_bf16(bits(vector, at))))
        .collect()
}

/// Turns the first `slots`, a multiple of [`STRIP`], of one head of a CPU's 8-bit page into the tiles of a bf16 page.
#[inline(always)]
pub(crate) fn expand(cache: &CacheShape, head: &[u8], slots: usize, out: &mut [u16]) {
    const RUN: usize = 2 * TILE;
    let page = cache.page;
    let pitch = cache.padded_key_width();
    let (codes, scales) = head.split_at(cache.head_elements());
    let scale = |strip: usize, slot: usize| u16::from_ne_bytes(scales.as_chunks().0[strip * page + slot]);
    let codes = codes.as_chunks::<RUN>().0;
    let out = out.as_chunks_mut::<RUN>().0;
    // A run of keys has two columns of 16 slots.
    for tile in 0..slots / TILE {
        for strip in 0..pitch / STRIP {
            let scales = std::array::from_fn(|at| scale(strip, tile * TILE + at / 2));
            let first = (tile * pitch + strip * STRIP) / 2;
            for run in first..first + STRIP / 2 {
                expand_run(&codes[run], &scales, &mut out[run]);
            }
        }
    }
    // A run of values has two slots of 16 columns.
    for strip in pitch / STRIP..(pitch + cache.padded_value_width()) / STRIP {
        for pair in 0..slots / 2 {
            let both = [scale(strip, 2 * pair), scale(strip, 2 * pair + 1)];
            let scales = std::array::from_fn(|at| both[at % 2]);
            for run in [strip * page + pair, strip * page + page / 2 + pair] {
                expand_run(&codes[run], &scales, &mut out[run]);
            }
        }
    }
}

#[inline(always)]
fn expand_run(codes: &[u8; 2 * TILE], scales: &[u16; 2 * TILE], out: &mut [u16; 2 * TILE]) {
    for at in 0..2 * TILE {
        out[at] = product(codes[at] as i8, scales[at]);
    }
}
