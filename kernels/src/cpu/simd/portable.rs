//! Lanes as arrays, for any processor. Its two products are those of the newest x86 instructions, so the code around
//! them is tested on every machine.

use std::array::from_fn;
use std::mem::transmute;

use super::{Dot, Simd, methods};

/// Sixteen lanes as an array, in plain Rust.
pub struct Portable;

/// Sixteen floats.
type F = [f32; 16];
/// Sixteen 32-bit words.
type I = [u32; 16];

impl Simd for Portable {
    type F = F;
    type I = I;
    const ROOMY: bool = false;
    const DOT: Dot = Dot::Unsigned;
    const PAIRS: bool = true;

    methods! {
        fn splat(value: u32) -> I { [value; 16] }
        fn load(from: *const u8) -> I { from.cast::<I>().read_unaligned() }
        fn store(to: *mut f32, value: F) { to.cast::<F>().write_unaligned(value) }
        fn float_bits(bits: I) -> F { transmute::<I, F>(bits) }
        fn to_bits(value: F) -> I { transmute::<F, I>(value) }
    }

    // The kernels have each of these hundreds of times over, and with no instruction set to inherit they can be calls.
    methods! {
        never:
        fn load_f16(from: *const u8) -> F { from.cast::<[half::f16; 16]>().read_unaligned().map(half::f16::to_f32) }
        fn load_u16(from: *const u8) -> I { from.cast::<[u16; 16]>().read_unaligned().map(u32::from) }
        fn load_i8(from: *const u8) -> I { from.cast::<[i8; 16]>().read().map(|byte| byte as u32) }
        fn to_float(value: I) -> F { value.map(|lane| lane as i32 as f32) }
        fn and(a: I, b: I) -> I { from_fn(|i| a[i] & b[i]) }
        fn or(a: I, b: I) -> I { from_fn(|i| a[i] | b[i]) }
        fn xor(a: I, b: I) -> I { from_fn(|i| a[i] ^ b[i]) }
        fn add_int(a: I, b: I) -> I { from_fn(|i| a[i].wrapping_add(b[i])) }
        fn shl(a: I, by: usize) -> I { a.map(|lane| lane << by) }
        fn shr(a: I, by: usize) -> I { a.map(|lane| lane >> by) }
        fn store_u8(to: *mut u8, value: I) { to.cast::<[u8; 16]>().write(value.map(|lane| lane as u8)) }
        fn max_int(a: I, b: I) -> I { from_fn(|i| a[i].max(b[i])) }
        fn unzip(a: I, b: I) -> [I; 2] { [0, 1].map(|first| from_fn(|i| [a, b].as_flattened()[2 * i + first])) }
        fn add(a: F, b: F) -> F { from_fn(|i| a[i] + b[i]) }
        fn sub(a: F, b: F) -> F { from_fn(|i| a[i] - b[i]) }
        fn any_less(a: F, b: F) -> bool { (0..16).any(|i| a[i] < b[i]) }
        fn mul(a: F, b: F) -> F { from_fn(|i| a[i] * b[i]) }
        fn min(a: F, b: F) -> F { from_fn(|i| if a[i] < b[i] { a[i] } else { b[i] }) }
        fn fma(a: F, b: F, c: F) -> F { from_fn(|i| a[i].mul_add(b[i], c[i])) }
        fn look_up(table: &[u8; 16], bytes: I) -> I {
            bytes.map(|lane| u32::from_le_bytes(lane.to_le_bytes().map(|byte| table[usize::from(byte & 15)])))
        }
        fn dot_bytes(sums: I, bytes: I, x: I) -> I {
            let product = |i: usize, at: u32| (bytes[i] >> at & 255).wrapping_mul((x[i] >> at) as i8 as u32);
            from_fn(|i| [0, 8, 16, 24].into_iter().fold(sums[i], |sum, at| sum.wrapping_add(product(i, at))))
        }
        fn dot_pairs(sums: F, pairs: I, x: I) -> F {
            let high = |word: u32| f32::from_bits(word & 0xffff_0000);
            let low = |word: u32| f32::from_bits(word << 16);
            from_fn(|i| low(pairs[i]).mul_add(low(x[i]), high(pairs[i]).mul_add(high(x[i]), sums[i])))
        }
    }
}
