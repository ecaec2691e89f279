//! NEON with the dot-product extension, and with or without that for int8 matrices, as four registers.

use std::arch::aarch64::*;
use std::arch::asm;

use super::{Dot, Simd, Vectorized, methods};

#[target_feature(enable = "neon,dotprod")]
pub unsafe fn with_neon(code: impl Vectorized) {
    code.run::<Neon<false>>()
}

#[target_feature(enable = "neon,dotprod,i8mm")]
pub unsafe fn with_i8mm(code: impl Vectorized) {
    code.run::<Neon<true>>()
}

/// Sixteen lanes as four NEON registers.
struct Neon<const I8MM: bool>;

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

/// Each operand is two rows of eight signed bytes. Adds the products of `a`'s first row with those of `b`, and then of its second.
#[inline]
#[target_feature(enable = "neon,i8mm")]
unsafe fn smmla(mut sums: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    asm!("smmla {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack, preserves_flags));
    sums
}

#[inline(always)]
unsafe fn from_f16(halves: uint16x4_t) -> float32x4_t {
    let floats;
    asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack));
    floats
}

impl<const I8MM: bool> Simd for Neon<I8MM> {
    type F = F;
    type I = I;
    const ROOMY: bool = false;
    const DOT: Dot = Dot::Signed;
    const BY_TWOS: bool = I8MM;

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
        fn store_u8(to: *mut u8, value: I) {
            let [a, b, c, d] = each!(vreinterpretq_u16_u32(value));
            vst1q_u8(to, vuzp1q_u8(vreinterpretq_u8_u16(vuzp1q_u16(a, b)), vreinterpretq_u8_u16(vuzp1q_u16(c, d))))
        }
        fn max_int(a: I, b: I) -> I { each!(vmaxq_u32(a, b)) }
        fn unzip(a: I, b: I) -> [I; 2] {
            let firsts = [a[0], a[2], b[0], b[2]];
            let seconds = [a[1], a[3], b[1], b[3]];
            [each!(vuzp1q_u32(firsts, seconds)), each!(vuzp2q_u32(firsts, seconds))]
        }
        fn add(a: F, b: F) -> F { each!(vaddq_f32(a, b)) }
        fn sub(a: F, b: F) -> F { each!(vsubq_f32(a, b)) }
        fn any_less(a: F, b: F) -> bool {
            let less = each!(vcltq_f32(a, b));
            vmaxvq_u32(vorrq_u32(vorrq_u32(less[0], less[1]), vorrq_u32(less[2], less[3]))) != 0
        }
        fn mul(a: F, b: F) -> F { each!(vmulq_f32(a, b)) }
        fn min(a: F, b: F) -> F { each!(vbslq_f32(each!(vcltq_f32(a, b)), a, b)) }
        fn fma(a: F, b: F, c: F) -> F { each!(vfmaq_f32(c, a, b)) }
        fn prefetch(at: *const u8) { asm!("prfm pldl1keep, [{}]", in(reg) at, options(readonly, nostack, preserves_flags)) }
        fn look_up(table: &[u8; 16], bytes: I) -> I {
            let found = each!(vqtbl1q_u8([vld1q_u8(table.as_ptr()); 4], each!(vreinterpretq_u8_u32(bytes))));
            each!(vreinterpretq_u32_u8(found))
        }
        fn dot_bytes(sums: I, bytes: I, x: I) -> I { each!(sdot(sums, bytes, x)) }
        // Of each quarter's four rows, the first result has two and the second the other two. So have the sums.
        fn interleave(bytes: [I; 2]) -> [I; 2] { [each!(vzip1q_u32(bytes[0], bytes[1])), each!(vzip2q_u32(bytes[0], bytes[1]))] }
        fn dot_by_twos(sums: [I; 2], bytes: [I; 2], x: [*const u8; 2]) -> [I; 2] {
            if !I8MM {
                unreachable!("only `BY_TWOS` has this product");
            }
            let x = [vreinterpretq_u32_u8(vcombine_u8(vld1_u8(x[0]), vld1_u8(x[1]))); 4];
            [each!(smmla(sums[0], x, bytes[0])), each!(smmla(sums[1], x, bytes[1]))]
        }
        fn by_vector(sums: [I; 2]) -> [I; 2] {
            let first_rows = each!(vreinterpretq_u64_u32(sums[0]));
            let last_rows = each!(vreinterpretq_u64_u32(sums[1]));
            let first_vector = each!(vzip1q_u64(first_rows, last_rows));
            let second_vector = each!(vzip2q_u64(first_rows, last_rows));
            [each!(vreinterpretq_u32_u64(first_vector)), each!(vreinterpretq_u32_u64(second_vector))]
        }
    }
}
