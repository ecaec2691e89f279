//! AVX-512, and AVX2 as pairs of registers.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Dot, Simd, Vectorized, methods};

#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512dq,avx512vnni,avx512bf16")]
pub unsafe fn with_avx512_bf16(code: impl Vectorized) {
    code.run::<Avx512<true, true>>()
}

#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512dq,avx512vnni")]
pub unsafe fn with_avx512_vnni(code: impl Vectorized) {
    code.run::<Avx512<true, false>>()
}

#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512dq")]
pub unsafe fn with_avx512(code: impl Vectorized) {
    code.run::<Avx512<false, false>>()
}

#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
pub unsafe fn with_avx_vnni(code: impl Vectorized) {
    code.run::<Avx2<true>>()
}

#[target_feature(enable = "avx2,fma,f16c")]
pub unsafe fn with_avx2(code: impl Vectorized) {
    code.run::<Avx2<false>>()
}

/// [`Simd::gather`], as two loads and a blend for each lane. The gather instruction is microcode on many processors. On Zen 3
/// it takes half as long again, and nothing else runs beside it.
#[inline(always)]
unsafe fn gather(table: *const u32, indices: *const u16) -> I {
    // A volatile read keeps an index a load, which is cheaper than taking it out of a register.
    macro_rules! lane {
        ($nth:expr) => {
            _mm256_set1_ps(*table.cast::<f32>().add(indices.add(2 * $nth).read_volatile().into()))
        };
    }
    macro_rules! eight {
        ($first:literal) => {{
            let lanes_01 = _mm256_blend_ps::<0b0000_0010>(lane!($first), lane!($first + 1));
            let lanes_23 = _mm256_blend_ps::<0b0000_1000>(lane!($first + 2), lane!($first + 3));
            let lanes_45 = _mm256_blend_ps::<0b0010_0000>(lane!($first + 4), lane!($first + 5));
            let lanes_67 = _mm256_blend_ps::<0b1000_0000>(lane!($first + 6), lane!($first + 7));
            let low = _mm256_blend_ps::<0b0000_1100>(lanes_01, lanes_23);
            let high = _mm256_blend_ps::<0b1100_0000>(lanes_45, lanes_67);
            _mm256_castps_si256(_mm256_blend_ps::<0b1111_0000>(low, high))
        }};
    }
    [eight!(0), eight!(8)]
}

/// Sixteen lanes as one AVX-512 register, with or without the instructions for byte and bf16 products.
struct Avx512<const VNNI: bool, const BF16: bool>;

impl<const VNNI: bool, const BF16: bool> Simd for Avx512<VNNI, BF16> {
    type F = __m512;
    type I = __m512i;
    const ROOMY: bool = true;
    const DOT: Dot = if VNNI { Dot::Unsigned } else { Dot::Short };
    const PAIRS: bool = BF16;

    methods! {
        fn splat(value: u32) -> __m512i { _mm512_set1_epi32(value as i32) }
        fn load(from: *const u8) -> __m512i { _mm512_loadu_si512(from.cast()) }
        fn store(to: *mut f32, value: __m512) { _mm512_storeu_ps(to, value) }
        fn store_first(to: *mut f32, count: usize, value: __m512) { _mm512_mask_storeu_ps(to, ((1u32 << count) - 1) as u16, value) }
        fn load_f16(from: *const u8) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
        fn load_u16(from: *const u8) -> __m512i { _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())) }
        fn load_i8(from: *const u8) -> __m512i { _mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())) }
        fn float_bits(bits: __m512i) -> __m512 { _mm512_castsi512_ps(bits) }
        fn to_bits(value: __m512) -> __m512i { _mm512_castps_si512(value) }
        fn least(value: __m512) -> f32 { _mm512_reduce_min_ps(value) }
        fn to_float(value: __m512i) -> __m512 { _mm512_cvtepi32_ps(value) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn add_int(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn shl(a: __m512i, by: usize) -> __m512i { _mm512_sllv_epi32(a, Self::splat(by as u32)) }
        fn shr(a: __m512i, by: usize) -> __m512i { _mm512_srlv_epi32(a, Self::splat(by as u32)) }
        fn store_u16(to: *mut u16, value: __m512i) { _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(value)) }
        fn store_u8(to: *mut u8, value: __m512i) { _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(value)) }
        fn max_int(a: __m512i, b: __m512i) -> __m512i { _mm512_max_epu32(a, b) }
        fn unzip(a: __m512i, b: __m512i) -> [__m512i; 2] {
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            [_mm512_permutex2var_epi32(a, even, b), _mm512_permutex2var_epi32(a, Self::or(even, Self::splat(1)), b)]
        }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn any_less(a: __m512, b: __m512) -> bool { _mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b) != 0 }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn fma(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn prefetch(at: *const u8) { _mm_prefetch::<_MM_HINT_T0>(at.cast()) }
        fn look_up(table: &[u8; 16], bytes: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), bytes)
        }
        fn gather(table: *const u32, indices: *const u16) -> __m512i { transmute::<I, __m512i>(gather(table, indices)) }
        fn dot_bytes(sums: __m512i, bytes: __m512i, x: __m512i) -> __m512i {
            if VNNI { _mm512_dpbusd_epi32(sums, bytes, x) } else { _mm512_add_epi16(sums, _mm512_maddubs_epi16(bytes, x)) }
        }
        fn widen_shorts(sums: __m512i, factor: i16) -> __m512i { _mm512_madd_epi16(sums, _mm512_set1_epi16(factor)) }
        fn dot_pairs(sums: __m512, pairs: __m512i, x: __m512i) -> __m512 {
            if !BF16 {
                unreachable!("without `PAIRS`, inputs are f32");
            }
            _mm512_dpbf16_ps(sums, transmute::<__m512i, __m512bh>(pairs), transmute::<__m512i, __m512bh>(x))
        }
    }
}

/// Sixteen lanes as two AVX2 registers, with or without the instruction for byte products.
struct Avx2<const VNNI: bool>;

/// Sixteen floats.
type F = [__m256; 2];
/// Sixteen 32-bit words.
type I = [__m256i; 2];

/// An instruction on both halves.
macro_rules! both {
    ($op:ident($($arg:expr),*)) => { [$op($($arg[0]),*), $op($($arg[1]),*)] };
}

/// The two lanes of every four that `WHICH` names, in order.
#[inline(always)]
unsafe fn pick<const WHICH: i32>([low, high]: I) -> __m256i {
    let pairs = _mm256_shuffle_ps::<WHICH>(_mm256_castsi256_ps(low), _mm256_castsi256_ps(high));
    _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_castps_si256(pairs))
}

/// Keeps the work on these sums where the source has it. Left to itself, the compiler finishes one half of the lanes before
/// it starts the other, and spills what both need.
#[inline]
#[target_feature(enable = "avx")]
unsafe fn in_order([mut low, mut high]: I) -> I {
    asm!("/* {} {} */", inout(ymm_reg) low, inout(ymm_reg) high, options(nomem, nostack, preserves_flags));
    [low, high]
}

/// The same address, of which the compiler knows nothing.
#[inline(always)]
unsafe fn hidden(mut address: *const u8) -> *const u8 {
    asm!("/* {} */", inout(reg) address, options(readonly, nostack, preserves_flags));
    address
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type F = F;
    type I = I;
    const ROOMY: bool = false;
    const DOT: Dot = if VNNI { Dot::Unsigned } else { Dot::Short };

    methods! {
        fn splat(value: u32) -> I { [_mm256_set1_epi32(value as i32); 2] }
        fn load(from: *const u8) -> I { from.cast::<I>().read_unaligned() }
        fn store(to: *mut f32, value: F) { to.cast::<F>().write_unaligned(value) }
        fn load_f16(from: *const u8) -> F { both!(_mm256_cvtph_ps(from.cast::<[__m128i; 2]>().read_unaligned())) }
        fn load_u16(from: *const u8) -> I { both!(_mm256_cvtepu16_epi32(from.cast::<[__m128i; 2]>().read_unaligned())) }
        fn load_i8(from: *const u8) -> I { both!(_mm256_cvtepi8_epi32([_mm_loadl_epi64(from.cast()), _mm_loadl_epi64(from.add(8).cast())])) }
        fn float_bits(bits: I) -> F { both!(_mm256_castsi256_ps(bits)) }
        fn to_bits(value: F) -> I { both!(_mm256_castps_si256(value)) }
        fn least(value: F) -> f32 {
            let eight = _mm256_min_ps(value[0], value[1]);
            let four = _mm_min_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_min_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_min_ss(two, _mm_movehdup_ps(two)))
        }
        fn to_float(value: I) -> F { both!(_mm256_cvtepi32_ps(value)) }
        fn and(a: I, b: I) -> I { both!(_mm256_and_si256(a, b)) }
        fn or(a: I, b: I) -> I { both!(_mm256_or_si256(a, b)) }
        fn add_int(a: I, b: I) -> I { both!(_mm256_add_epi32(a, b)) }
        fn xor(a: I, b: I) -> I { both!(_mm256_xor_si256(a, b)) }
        fn shl(a: I, by: usize) -> I { both!(_mm256_sllv_epi32(a, Self::splat(by as u32))) }
        fn shr(a: I, by: usize) -> I { both!(_mm256_srlv_epi32(a, Self::splat(by as u32))) }
        fn load_again(from: *const u8) -> I { Self::load(hidden(from)) }
        fn store_u8(to: *mut u8, value: I) {
            let [low, high] = Self::and(value, Self::splat(255));
            let shorts = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(low, high));
            _mm_storeu_si128(to.cast(), _mm_packus_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256::<1>(shorts)))
        }
        fn max_int(a: I, b: I) -> I { both!(_mm256_max_epu32(a, b)) }
        fn unzip(a: I, b: I) -> [I; 2] {
            const EVEN: i32 = 0b10_00_10_00;
            const ODD: i32 = 0b11_01_11_01;
            [[pick::<EVEN>(a), pick::<EVEN>(b)], [pick::<ODD>(a), pick::<ODD>(b)]]
        }
        fn add(a: F, b: F) -> F { both!(_mm256_add_ps(a, b)) }
        fn sub(a: F, b: F) -> F { both!(_mm256_sub_ps(a, b)) }
        fn any_less(a: F, b: F) -> bool {
            let less = _mm256_or_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(a[0], b[0]), _mm256_cmp_ps::<_CMP_LT_OQ>(a[1], b[1]));
            _mm256_movemask_ps(less) != 0
        }
        fn mul(a: F, b: F) -> F { both!(_mm256_mul_ps(a, b)) }
        fn min(a: F, b: F) -> F { both!(_mm256_min_ps(a, b)) }
        fn fma(a: F, b: F, c: F) -> F { both!(_mm256_fmadd_ps(a, b, c)) }
        fn prefetch(at: *const u8) { _mm_prefetch::<_MM_HINT_T0>(at.cast()) }
        fn look_up(table: &[u8; 16], bytes: I) -> I {
            let table = [_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())); 2];
            both!(_mm256_shuffle_epi8(table, bytes))
        }
        fn gather(table: *const u32, indices: *const u16) -> I { gather(table, indices) }
        fn dot_bytes(sums: I, bytes: I, x: I) -> I {
            if VNNI {
                return in_order(both!(_mm256_dpbusd_avx_epi32(sums, bytes, x)));
            }
            let pairs = both!(_mm256_maddubs_epi16(bytes, x));
            in_order(both!(_mm256_add_epi16(sums, pairs)))
        }
        fn widen_shorts(sums: I, factor: i16) -> I { both!(_mm256_madd_epi16(sums, [_mm256_set1_epi16(factor); 2])) }
    }
}
