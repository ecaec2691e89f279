//! AVX-512, and AVX2 as pairs of registers.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Simd, Vectorized, methods};

#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512dq,avx512vnni,avx512bf16")]
pub unsafe fn with_avx512_bf16(code: impl Vectorized) {
    code.run::<Avx512<true>>()
}

#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512dq,avx512vnni")]
pub unsafe fn with_avx512(code: impl Vectorized) {
    code.run::<Avx512<false>>()
}

#[target_feature(enable = "avx2,fma,f16c")]
pub unsafe fn with_avx2(code: impl Vectorized) {
    code.run::<Avx2>()
}

struct Avx512<const BF16: bool>;

impl<const BF16: bool> Simd for Avx512<BF16> {
    type F = __m512;
    type I = __m512i;
    const ROOMY: bool = true;

    methods! {
        fn splat(value: u32) -> __m512i { _mm512_set1_epi32(value as i32) }
        fn load(from: *const u8) -> __m512i { _mm512_loadu_si512(from.cast()) }
        fn store(to: *mut f32, value: __m512) { _mm512_storeu_ps(to, value) }
        fn load_f16(from: *const u8) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
        fn load_u16(from: *const u8) -> __m512i { _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())) }
        fn load_i8(from: *const u8) -> __m512i { _mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())) }
        fn float_bits(bits: __m512i) -> __m512 { _mm512_castsi512_ps(bits) }
        fn to_float(value: __m512i) -> __m512 { _mm512_cvtepi32_ps(value) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn add_int(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn shl(a: __m512i, by: usize) -> __m512i { _mm512_sllv_epi32(a, Self::splat(by as u32)) }
        fn shr(a: __m512i, by: usize) -> __m512i { _mm512_srlv_epi32(a, Self::splat(by as u32)) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn fma(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn prefetch(at: *const u8) { _mm_prefetch::<_MM_HINT_T0>(at.cast()) }
        fn look_up(table: &[u8; 16], bytes: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), bytes)
        }
        fn dot_bytes(sums: __m512i, bytes: __m512i, x: __m512i, _wide: bool) -> __m512i { _mm512_dpbusd_epi32(sums, bytes, x) }
        fn dot_pairs(sums: __m512, pairs: __m512i, x: __m512i) -> __m512 {
            if BF16 {
                return _mm512_dpbf16_ps(sums, transmute::<__m512i, __m512bh>(pairs), transmute::<__m512i, __m512bh>(x));
            }
            Self::fma(Self::low_half(pairs), Self::low_half(x), Self::fma(Self::high_half(pairs), Self::high_half(x), sums))
        }
    }
}

struct Avx2;

type F = [__m256; 2];
type I = [__m256i; 2];

/// An instruction on both halves.
macro_rules! both {
    ($op:ident($($arg:expr),*)) => { [$op($($arg[0]),*), $op($($arg[1]),*)] };
}

impl Simd for Avx2 {
    type F = F;
    type I = I;
    const ROOMY: bool = false;

    methods! {
        fn splat(value: u32) -> I { [_mm256_set1_epi32(value as i32); 2] }
        fn load(from: *const u8) -> I { from.cast::<I>().read_unaligned() }
        fn store(to: *mut f32, value: F) { to.cast::<F>().write_unaligned(value) }
        fn load_f16(from: *const u8) -> F { both!(_mm256_cvtph_ps(from.cast::<[__m128i; 2]>().read_unaligned())) }
        fn load_u16(from: *const u8) -> I { both!(_mm256_cvtepu16_epi32(from.cast::<[__m128i; 2]>().read_unaligned())) }
        fn load_i8(from: *const u8) -> I { both!(_mm256_cvtepi8_epi32([_mm_loadl_epi64(from.cast()), _mm_loadl_epi64(from.add(8).cast())])) }
        fn float_bits(bits: I) -> F { both!(_mm256_castsi256_ps(bits)) }
        fn to_float(value: I) -> F { both!(_mm256_cvtepi32_ps(value)) }
        fn and(a: I, b: I) -> I { both!(_mm256_and_si256(a, b)) }
        fn or(a: I, b: I) -> I { both!(_mm256_or_si256(a, b)) }
        fn add_int(a: I, b: I) -> I { both!(_mm256_add_epi32(a, b)) }
        fn shl(a: I, by: usize) -> I { both!(_mm256_sllv_epi32(a, Self::splat(by as u32))) }
        fn shr(a: I, by: usize) -> I { both!(_mm256_srlv_epi32(a, Self::splat(by as u32))) }
        fn mul(a: F, b: F) -> F { both!(_mm256_mul_ps(a, b)) }
        fn min(a: F, b: F) -> F { both!(_mm256_min_ps(a, b)) }
        fn fma(a: F, b: F, c: F) -> F { both!(_mm256_fmadd_ps(a, b, c)) }
        fn prefetch(at: *const u8) { _mm_prefetch::<_MM_HINT_T0>(at.cast()) }
        fn look_up(table: &[u8; 16], bytes: I) -> I {
            let table = [_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())); 2];
            both!(_mm256_shuffle_epi8(table, bytes))
        }
        fn dot_bytes(sums: I, bytes: I, x: I, wide: bool) -> I {
            // Two products are added in 16 bits, which only bytes below 128 cannot saturate: the top bit goes apart.
            let low = if wide { Self::and(bytes, Self::splat(0x7f7f_7f7f)) } else { bytes };
            let (ones, pairs) = (Self::splat(0x0001_0001), both!(_mm256_maddubs_epi16(low, x)));
            let sums = Self::add_int(sums, both!(_mm256_madd_epi16(pairs, ones)));
            if !wide {
                return sums;
            }
            let top = Self::and(bytes, Self::splat(0x8080_8080));
            let pairs = both!(_mm256_maddubs_epi16(top, x));
            Self::add_int(sums, both!(_mm256_madd_epi16(pairs, ones)))
        }
    }
}
