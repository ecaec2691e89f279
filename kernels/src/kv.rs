//! A page of a KV cache, as the host reads and writes it. `cuda/cache.cuh` does the same on a GPU.

use half::f16;
use hipc_ir::tape::{CacheShape, Kv, STRIP};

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

/// Where element `column` of `row` stands in tiles of `columns`. They are those of a matrix of the cache's floats, so
/// bf16 has its columns in pairs.
#[inline(always)]
fn tiled(kv: Kv, row: usize, column: usize, columns: usize) -> usize {
    let in_tile =
        if kv.is_wide() { column * TILE + row % TILE } else { column / 2 * 2 * TILE + row % TILE * 2 + column % 2 };
    row / TILE * TILE * columns + in_tile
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

    /// An element's place among those of its head. Keys are a row for each slot, and values follow as a row for each
    /// element.
    #[inline(always)]
    fn place(self, at: usize) -> usize {
        let page = self.cache.page;
        let pitch = self.cache.padded_key_width();
        let in_matrix = |row: usize, column: usize, columns: usize| match self.order {
            Order::Rows => row * columns + column,
            Order::Tiles => tiled(self.cache.kv, row, column, columns),
        };
        if self.is_value { page * pitch + in_matrix(at, self.slot, page) } else { in_matrix(self.slot, at, pitch) }
    }

    /// The byte of an element, where each has so many `bytes`.
    #[inline(always)]
    fn element(self, at: usize, bytes: usize) -> usize {
        self.head * self.cache.head_bytes() + bytes * self.place(at)
    }

    /// The bytes of the upper half of an f32, and of its lower half. A GPU has all upper halves of a head first, as if they
    /// were bf16.
    #[inline(always)]
    fn halves(self, at: usize) -> [usize; 2] {
        match self.order {
            Order::Rows => [self.element(at, 2), self.element(at, 2) + 2 * self.cache.head_elements()],
            Order::Tiles => [self.element(at, 4) + 2, self.element(at, 4)],
        }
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
            let elements = own.iter().copied().enumerate();
            match cache.kv {
                Kv::Bf16 => elements.for_each(|(at, value)| half(vector.element(at, 2), to_bf16(value))),
                Kv::F16 => {
                    elements.for_each(|(at, value)| half(vector.element(at, 2), f16::from_f32_const(value).to_bits()))
                }
                Kv::F32 => elements.for_each(|(at, value)| {
                    let [upper, lower] = vector.halves(at);
                    half(upper, (value.to_bits() >> 16) as u16);
                    half(lower, value.to_bits() as u16);
                }),
                Kv::Q8 => {
                    for (first, strip) in (0..).step_by(STRIP).zip(own.chunks(STRIP)) {
                        let scale = scale(strip);
                        half(vector.scale(first), scale);
                        for (at, &value) in (first..).zip(strip) {
                            *page.add(vector.element(at, 1)) = code(value, scale) as u8;
                        }
                    }
                }
            }
        }
    }
}

/// A slot's keys, and then its values.
pub fn read(cache: &CacheShape, order: Order, page: &[u8], slot: usize) -> Vec<f32> {
    let half = |at: usize| u16::from_ne_bytes([page[at], page[at + 1]]);
    let value = move |vector: Vector, at: usize| match cache.kv {
        Kv::Bf16 => from_bf16(half(vector.element(at, 2))),
        Kv::F16 => f16::from_bits(half(vector.element(at, 2))).to_f32(),
        Kv::F32 => {
            let [upper, lower] = vector.halves(at).map(|byte| u32::from(half(byte)));
            f32::from_bits(upper << 16 | lower)
        }
        Kv::Q8 => from_bf16(product(page[vector.element(at, 1)] as i8, half(vector.scale(at)))),
    };
    Vector::all(cache, order, slot).flat_map(|vector| (0..vector.width()).map(move |at| value(vector, at))).collect()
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
