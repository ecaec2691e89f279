//! NEON with the dot-product extension, as four registers.

use std::arch::aarch64::*;
use std::arch::asm;

use super::{Dot, Simd, Vectorized, methods};

#[target_feature(enable = "neon,dotprod")]
pub unsafe fn with_neon(code: impl Vectorized) {
    code.run::<Neon>()
}

/// Sixteen lanes as four NEON registers.
struct Neon;

/// Sixteen floats.
type F = [float32x4_t; 4];
/// Sixteen 32-bit words.
type I = [uint32x4_t; 4];

/// An instruction on each quarter.
macro_rules! each {
    ($op:ident($($arg:expr),*)) => { [$op($($arg[0]),*), $op($($arg[1]),*), $op($($arg[2]),*), $op($($arg[3]),*)] };
}

/// Adds the products of each lane's signed bytes. Stable Rust has no intrinsic for it.
#[inline]
#[target_feature(enable = "neon,dotprod")]
unsafe fn sdot(mut sums: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack, preserves_flags));
    sums
}

#[inline(always)]
unsafe fn from_f16(halves: uint16x4_t) -> float32x4_t {
    let floats;
    asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack));
    floats
}

impl Simd for Neon {
    type F = F;
    type I = I;
    const ROOMY: bool = false;
    const DOT: Dot = Dot::Signed;

    methods! {
        fn splat(value: u32) -> I { [vdupq_n_u32(value); 4] }
        fn load(from: *const u8) -> I { from.cast::<I>().read_unaligned() }
        fn store(to: *mut f32, value: F) { to.cast::<F>().write_unaligned(value) }
        fn load_f16(from: *const u8) -> F { each!(from_f16(from.cast::<[uint16x4_t; 4]>().read_unaligned())) }
        fn load_u16(from: *const u8) -> I { each!(vmovl_u16(from.cast::<[uint16x4_t; 4]>().read_unaligned())) }
        fn load_i8(from: *const u8) -> I {
            let low = vmovl_s8(vld1_s8(from.cast()));
            let high = vmovl_s8(vld1_s8(from.add(8).cast()));
            let words = [vmovl_s16(vget_low_s16(low)), vmovl_high_s16(low), vmovl_s16(vget_low_s16(high)), vmovl_high_s16(high)];
            each!(vreinterpretq_u32_s32(words))
        }
        fn float_bits(bits: I) -> F { each!(vreinterpretq_f32_u32(bits)) }
        fn to_bits(value: F) -> I { each!(vreinterpretq_u32_f32(value)) }
        fn least(value: F) -> f32 { vminvq_f32(vminq_f32(vminq_f32(value[0], value[1]), vminq_f32(value[2], value[3]))) }
        fn to_float(value: I) -> F { each!(vcvtq_f32_s32(each!(vreinterpretq_s32_u32(value)))) }
        fn and(a: I, b: I) -> I { each!(vandq_u32(a, b)) }
        fn or(a: I, b: I) -> I { each!(vorrq_u32(a, b)) }
        fn add_int(a: I, b: I) -> I { each!(vaddq_u32(a, b)) }
        fn xor(a: I, b: I) -> I { each!(veorq_u32(a, b)) }
        fn shl(a: I, by: usize) -> I { each!(vshlq_u32(a, [vdupq_n_s32(by as i32); 4])) }
        fn shr(a: I, by: usize) -> I { each!(vshlq_u32(a, [vdupq_n_s32(-(by as i32)); 4])) }
        fn mul(a: F, b: F) -> F { each!(vmulq_f32(a, b)) }
        fn min(a: F, b: F) -> F { each!(vbslq_f32(each!(vcltq_f32(a, b)), a, b)) }
        fn fma(a: F, b: F, c: F) -> F { each!(vfmaq_f32(c, a, b)) }
        fn prefetch(at: *const u8) { asm!("prfm pldl1keep, [{}]", in(reg) at, options(readonly, nostack, preserves_flags)) }
        fn prefetch_far(at: *const u8) { asm!("prfm pldl2keep, [{}]", in(reg) at, options(readonly, nostack, preserves_flags)) }
        fn look_up(table: &[u8; 16], bytes: I) -> I {
            let found = each!(vqtbl1q_u8([vld1q_u8(table.as_ptr()); 4], each!(vreinterpretq_u8_u32(bytes))));
            each!(vreinterpretq_u32_u8(found))
        }
        fn dot_bytes(sums: I, bytes: I, x: I) -> I { each!(sdot(sums, bytes, x)) }
    }
}
