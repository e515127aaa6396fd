/* The compiler's vector type, and the operations on it that Cython cannot express. vectors.pxd
   declares and documents them. Some have branches for AVX-512, AVX2, NEON and generic vectors.
   setup.py defines VECTOR_BYTES, IS_FLOAT32, IS_EMULATED and the constants of polynomials.py. */
#include <stdint.h>

/* An emulated build uses only the compiler's generic vectors, so it runs on any CPU. */
#define X86_BYTES (IS_EMULATED ? 0 : VECTOR_BYTES)
#if defined(__aarch64__) && !IS_EMULATED
#define HAS_NEON
#endif
#if X86_BYTES > 16
#include <immintrin.h>
#elif defined(HAS_NEON)
#include <arm_neon.h>
#endif

#if IS_FLOAT32
typedef float real;
typedef int32_t lane_bits;
#define LANES (VECTOR_BYTES / 4)
#define TYPED_INTRINSIC(intrinsic) intrinsic##_ps
#else
typedef double real;
typedef int64_t lane_bits;
#define LANES (VECTOR_BYTES / 8)
#define TYPED_INTRINSIC(intrinsic) intrinsic##_pd
#endif

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real unaligned_vec __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
typedef lane_bits bits __attribute__((vector_size(VECTOR_BYTES)));

static const real EXP_COEFFICIENTS[] = {EXP_VALUES};
static const real LOG_COEFFICIENTS[] = {LOG_VALUES};
static const real LN2_PARTS[] = {LN2_VALUES};
#define EXP_TERMS (int)(sizeof EXP_COEFFICIENTS / sizeof(real))
#define LOG_TERMS (int)(sizeof LOG_COEFFICIENTS / sizeof(real))

#define splat(x) ((real)(x) - (vec){0})
#define load(source) ((vec)*(const unaligned_vec *)(source))
#define store(target, v) (*(unaligned_vec *)(target) = (v))
#define prefetch __builtin_prefetch
/* Without keep_in_register, GCC loads a value again for each instruction that uses it. */
#if X86_BYTES > 16 && !defined(__clang__)
#define keep_in_register(value) __asm__("" : "+v"(value))
/* Without keep_in_order, GCC undoes the interleaving of independent dependency chains. */
#define keep_in_order(value) __asm__ volatile("" : "+v"(value))
#else
#define keep_in_register(value) ((void)0)
#define keep_in_order(value) ((void)0)
#endif
/* Without keep_address_in_register, GCC derives related pointers again in each iteration. */
#define keep_address_in_register(address) __asm__("" : "+r"(address))
/* Every function of a .pxd file is inlined into its callers. A large kernel therefore has a wrapper,
   which hides the function's address from the optimiser, so that it is compiled only once. */
#define prevent_inlining(function) __asm__("" : "+r"(function))
#define get_lane(v, i) ((v)[i])
#define shift_bits_left(v, count) ((vec)((bits)(v) << (count)))
#define shift_bits_right(v, count) ((vec)((bits)(v) >> (count)))
#define keep_bits(v, mask) ((vec)((bits)(v) & (bits)(mask)))
#define clear_bits(v, mask) ((vec)((bits)(v) & ~(bits)(mask)))
#define set_bits(v, mask) ((vec)((bits)(v) | (bits)(mask)))
#define flip_bits(v, mask) ((vec)((bits)(v) ^ (bits)(mask)))
#define select_bits(mask, a, b) ((vec)(((mask) & (bits)(a)) | (~(mask) & (bits)(b))))

/* ALTERNATE_INDICES(i) expands to the LANES shuffle indices i, i + 2, i + 4 and so on. */
#define ALTERNATE_INDICES_2(i) i, i + 2
#define ALTERNATE_INDICES_4(i) ALTERNATE_INDICES_2(i), ALTERNATE_INDICES_2(i + 4)
#define ALTERNATE_INDICES_8(i) ALTERNATE_INDICES_4(i), ALTERNATE_INDICES_4(i + 8)
#define ALTERNATE_INDICES_16(i) ALTERNATE_INDICES_8(i), ALTERNATE_INDICES_8(i + 16)
#if LANES == 16
#define ALTERNATE_INDICES ALTERNATE_INDICES_16
#elif LANES == 8
#define ALTERNATE_INDICES ALTERNATE_INDICES_8
#elif LANES == 4
#define ALTERNATE_INDICES ALTERNATE_INDICES_4
#else
#define ALTERNATE_INDICES ALTERNATE_INDICES_2
#endif
#ifdef __clang__
#define select_alternate_lanes(a, b, first) __builtin_shufflevector(a, b, ALTERNATE_INDICES(first))
#else
#define select_alternate_lanes(a, b, first) __builtin_shuffle(a, b, (bits){ALTERNATE_INDICES(first)})
#endif

#if X86_BYTES == 32 && IS_FLOAT32
#define add_pairs_within_halves(a, b) ((vec)_mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd))
#define add_halves(a, b) ((vec)_mm256_blend_ps(a, b, 0xf0) + _mm256_permute2f128_ps(a, b, 0x21))
#elif X86_BYTES == 32
#define add_pairs_within_halves(a, b) ((vec)_mm256_unpacklo_pd(a, b) + _mm256_unpackhi_pd(a, b))
#define add_halves(a, b) ((vec)_mm256_blend_pd(a, b, 0xc) + _mm256_permute2f128_pd(a, b, 0x21))
#else
#define add_pairs_within_halves(a, b) (select_alternate_lanes(a, b, 0) + select_alternate_lanes(a, b, 1))
#define add_halves add_pairs_within_halves
#endif

typedef double quad __attribute__((vector_size(32)));
typedef double unaligned_quad __attribute__((vector_size(32), aligned(1), may_alias));
typedef int64_t quad_bits __attribute__((vector_size(32), aligned(1), may_alias));
static const int64_t QUAD_MASKS[] = {-1, -1, -1, -1, 0, 0, 0, 0};
#define ZERO_QUAD ((quad){0})
#define load_quad(source) ((quad)*(const unaligned_quad *)(source))
/* Scalar loads are faster than a gather instruction. */
#define gather_quad(table, indices) ((quad){(table)[(indices)[0]], (table)[(indices)[1]], \
    (table)[(indices)[2]], (table)[(indices)[3]]})
#define keep_first_lanes(v, count) ((quad)((quad_bits)(v) & *(const quad_bits *)(QUAD_MASKS + 4 - (count))))
#define sum_quad(v) ({ \
    double __attribute__((vector_size(16))) low = {(v)[0], (v)[1]}, high = {(v)[2], (v)[3]}; \
    low += high; \
    low[0] + low[1]; })

#define INTEGER_LANE_INDICES ((bits){ALTERNATE_INDICES(0)} >> 1)
#define LANE_INDICES __builtin_convertvector(INTEGER_LANE_INDICES, vec)
#define to_bits(v) __builtin_convertvector(v, bits)
#ifdef __clang__
static inline vec permute_lanes(vec v, bits sources) {
    vec result;
    for (int i = 0; i < LANES; i++) result[i] = v[sources[i] & (LANES - 1)];
    return result;
}
#else
#define permute_lanes __builtin_shuffle
#endif

/* load_first reads `count` values and no further; the other lanes are zero. */
#if X86_BYTES == 64
#define load_first(source, count) TYPED_INTRINSIC(_mm512_maskz_loadu)((1u << (count)) - 1, source)
#elif X86_BYTES == 32
#define load_first(source, count) \
    TYPED_INTRINSIC(_mm256_maskload)(source, (__m256i)(INTEGER_LANE_INDICES < (lane_bits)(count)))
#elif IS_EMULATED
static __attribute__((noinline)) vec load_first(const real *source, int64_t count) {
    vec result = {0};
    __builtin_memcpy(&result, source, count * sizeof(real));
    return result;
}
#elif IS_FLOAT32
#define load_first(source, count) ((vec){(source)[0], (count) > 1 ? (source)[1] : 0, \
    (count) > 2 ? (source)[2] : 0, (count) > 3 ? (source)[3] : 0})
#else
#define load_first(source, count) ((vec){(source)[0], (count) > 1 ? (source)[1] : 0})
#endif

#if X86_BYTES == 64
#if IS_FLOAT32
#define compare_lanes _mm512_cmp_ps_mask
#else
#define compare_lanes _mm512_cmp_pd_mask
#endif
#define select_if_less(a, b, if_true, if_false) \
    TYPED_INTRINSIC(_mm512_mask_blend)(compare_lanes(a, b, _CMP_LT_OQ), if_false, if_true)
#define select_if_equal(a, b, if_true, if_false) \
    TYPED_INTRINSIC(_mm512_mask_blend)(compare_lanes(a, b, _CMP_EQ_OQ), if_false, if_true)
#else
#define select_if_less(a, b, if_true, if_false) select_bits((bits)((a) < (b)), if_true, if_false)
#define select_if_equal(a, b, if_true, if_false) select_bits((bits)((a) == (b)), if_true, if_false)
#endif

/* add_widened adds a vector's lanes to LANES float64 totals. */
#if IS_FLOAT32 && X86_BYTES > 16
typedef double unaligned_totals __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
#if X86_BYTES == 64
#define WIDEN_HALF(v, half) _mm512_cvtps_pd(_mm512_extractf32x8_ps(v, half))
#else
#define WIDEN_HALF(v, half) _mm256_cvtps_pd(_mm256_extractf128_ps(v, half))
#endif
#define add_widened(target, v) \
    (((unaligned_totals *)(target))[0] += WIDEN_HALF(v, 0), \
     ((unaligned_totals *)(target))[1] += WIDEN_HALF(v, 1))
#else
#define add_widened(target, v) for (int lane_ = 0; lane_ < LANES; lane_++) (target)[lane_] += (v)[lane_]
#endif

/* The remaining macros implement load_widened, which reads LANES values of a packed type and
   converts them to `real`. Their `name` is the type's suffix in the x86 intrinsics. */
#define LOAD_AS(type, source) ({ \
    type __attribute__((vector_size(LANES * sizeof(type)))) narrow; \
    __builtin_memcpy(&narrow, source, sizeof narrow); \
    narrow; })
#define CONVERT(type, source) __builtin_convertvector(LOAD_AS(type, source), vec)
#ifdef HAS_NEON /* One table lookup puts each value in the low bytes of its lane. */
#define ZERO_EXTEND(type, source) ({ \
    uint64_t word = 0; \
    __builtin_memcpy(&word, source, LANES * sizeof(type)); \
    (bits)vqtbl1q_u8((uint8x16_t)vdupq_n_u64(word), (uint8x16_t)( \
        sizeof(type) == 1 ? INTEGER_LANE_INDICES | -256 \
                          : (INTEGER_LANE_INDICES * 0x202 + 0x100) | -65536)); })
#define SIGN_BIT(type) (lane_bits)((type)-1 < 0 ? 1 << (sizeof(type) == 1 ? 7 : 15) : 0)
#define WIDEN_8_OR_16_BITS(name, type, source) \
    __builtin_convertvector((ZERO_EXTEND(type, source) ^ SIGN_BIT(type)) - SIGN_BIT(type), vec)
#define WIDEN_32_BITS(name, type, source) CONVERT(type, source)
#elif X86_BYTES <= 16
#define WIDEN_8_OR_16_BITS(name, type, source) CONVERT(type, source)
#define WIDEN_32_BITS(name, type, source) CONVERT(type, source)
#else /* GCC would convert these lane by lane. */
#if X86_BYTES == 64
#define X86_INTRINSIC(name) _mm512_##name
#else
#define X86_INTRINSIC(name) _mm256_##name
#endif
#define LOAD_BYTES(count, source) __builtin_choose_expr((count) == 32, \
    _mm256_loadu_si256((const __m256i *)(source)), __builtin_choose_expr((count) == 16, \
    _mm_loadu_si128((const __m128i *)(source)), __builtin_choose_expr((count) == 8, \
    _mm_loadl_epi64((const __m128i *)(source)), _mm_cvtsi32_si128(*(const unaligned_int *)(source)))))
typedef int32_t unaligned_int __attribute__((aligned(1), may_alias));
#if IS_FLOAT32
#define WIDEN_8_OR_16_BITS(name, type, source) __builtin_convertvector( \
    (bits)X86_INTRINSIC(cvt##name##_epi32)(LOAD_BYTES(LANES * sizeof(type), source)), vec)
#define WIDEN_32_BITS(name, type, source) CONVERT(type, source)
#else
#define WIDEN_8_OR_16_BITS(name, type, source) \
    INT64_TO_VEC((bits)X86_INTRINSIC(cvt##name##_epi64)(LOAD_BYTES(LANES * sizeof(type), source)))
#define WIDEN_32_BITS(name, type, source) \
    ((vec)X86_INTRINSIC(cvt##name##_pd)(AS_##name LOAD_BYTES(LANES * 4, source)))
#define AS_epi32
#if X86_BYTES == 64
#define AS_ps (__m256)
#define INT64_TO_VEC(integers) __builtin_convertvector(integers, vec)
#else /* AVX2 cannot convert int64. Adding n to the bits of 1.5 * 2**52 adds n to its value. */
#define AS_ps (__m128)
#define INT64_TO_VEC(integers) ((vec)((integers) + (bits)splat(0x1.8p52)) - 0x1.8p52)
#endif
#endif
#endif
#define HAS_HALF_LOADS (X86_BYTES > 16)
#if !HAS_HALF_LOADS
#define load_halves(source) splat(0)
#elif IS_FLOAT32
#define load_halves(source) ((vec)X86_INTRINSIC(cvtph_ps)(LOAD_BYTES(2 * LANES, source)))
#elif X86_BYTES == 64
#define load_halves(source) ((vec)_mm512_cvtps_pd(_mm256_cvtph_ps(LOAD_BYTES(16, source))))
#else
#define load_halves(source) ((vec)_mm256_cvtps_pd(_mm_cvtph_ps(LOAD_BYTES(8, source))))
#endif
/* A tiny value is the second-highest byte of a float64 that is otherwise zero: see packing.pxd. */
#if IS_FLOAT32
#define WIDEN_TINY(source) splat(0)
#elif defined(HAS_NEON)
#define WIDEN_TINY(source) ((vec)(ZERO_EXTEND(uint8_t, source) << 48))
#elif X86_BYTES <= 16
#define WIDEN_TINY(source) ((vec)(__builtin_convertvector(LOAD_AS(uint8_t, source), bits) << 48))
#else
#define TINY_SHUFFLE_MASK ((INTEGER_LANE_INDICES << 48) + (int64_t)0x8000808080808080)
#if X86_BYTES == 64
#define WIDEN_TINY(source) \
    ((vec)_mm512_shuffle_epi8(_mm512_broadcastq_epi64(LOAD_BYTES(8, source)), (__m512i)TINY_SHUFFLE_MASK))
#else
#define WIDEN_TINY(source) \
    ((vec)_mm256_shuffle_epi8(_mm256_set1_epi32(*(const unaligned_int *)(source)), (__m256i)TINY_SHUFFLE_MASK))
#endif
#endif
#define load_widened(source) _Generic(*(source), char: WIDEN_TINY(source), \
    uint8_t: WIDEN_8_OR_16_BITS(epu8, uint8_t, source), \
    int8_t: WIDEN_8_OR_16_BITS(epi8, int8_t, source), \
    uint16_t: WIDEN_8_OR_16_BITS(epu16, uint16_t, source), \
    int16_t: WIDEN_8_OR_16_BITS(epi16, int16_t, source), \
    float: WIDEN_32_BITS(ps, float, source), int32_t: WIDEN_32_BITS(epi32, int32_t, source), \
    double: CONVERT(double, source))

/* load_shared widens vector `index` from `source` on. In AVX2, `share` vectors of tiny values, which
   is 2 or 4, come from one load. */
#if X86_BYTES == 32 && !IS_FLOAT32
#define load_shared(source, index, share) _Generic(*(source), char: (vec)_mm256_shuffle_epi8( \
    (share) == 4 ? _mm256_broadcastsi128_si256(LOAD_BYTES(16, (source) + (index) / 4 * 16)) \
                 : _mm256_broadcastq_epi64(LOAD_BYTES(8, (source) + (index) / 2 * 8)), \
    (__m256i)(TINY_SHUFFLE_MASK + ((int64_t)((index) % (share) * 4) << 48))), \
    default: load_widened((source) + (index) * LANES))
#else
#define load_shared(source, index, share) load_widened((source) + (index) * LANES)
#endif
