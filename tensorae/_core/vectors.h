/* Vector primitives, on the GCC and Clang vector extensions.
 *
 * setup.py defines VECTOR_BYTES (16, 32 or 64) and REAL_BYTES (4 or 8). Every primitive has a
 * generic form; an instruction replaces it only where the compiler would not find it. */
#ifndef TENSORAE_VECTORS_H
#define TENSORAE_VECTORS_H

#include <math.h>
#include <stdint.h>
#include <string.h>
#if defined(__x86_64__)
#include <immintrin.h>
/* Vectors wider than the target's get the generic forms. Tests run the AVX-512 layout that way. */
#if VECTOR_BYTES == 16 || (VECTOR_BYTES == 32 && defined(__AVX2__)) || defined(__AVX512F__)
#define NATIVE_X86
#endif
#endif

#define PRIMITIVE static inline __attribute__((always_inline))
#if defined(__clang__)
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define LANES (VECTOR_BYTES / REAL_BYTES)
#define IS_FLOAT32 (REAL_BYTES == 4)

#if IS_FLOAT32
typedef float real;
typedef int32_t lane_int;
typedef uint32_t lane_bits;
#define MANTISSA_BITS 23
#define EXPONENT_BIAS 127
#else
typedef double real;
typedef int64_t lane_int;
typedef uint64_t lane_bits;
#define MANTISSA_BITS 52
#define EXPONENT_BIAS 1023
#endif

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef lane_int ivec __attribute__((vector_size(VECTOR_BYTES)));
typedef lane_bits bitvec __attribute__((vector_size(VECTOR_BYTES)));
/* 32 bits a lane in both precisions, so that both draw the same random numbers. */
typedef uint32_t hashvec __attribute__((vector_size(4 * LANES)));
typedef int32_t signed_hashvec __attribute__((vector_size(4 * LANES)));

#if LANES == 2
#define EACH_LANE(f, s) f(0, s), f(1, s)
#elif LANES == 4
#define EACH_LANE(f, s) f(0, s), f(1, s), f(2, s), f(3, s)
#elif LANES == 8
#define EACH_LANE(f, s) f(0, s), f(1, s), f(2, s), f(3, s), f(4, s), f(5, s), f(6, s), f(7, s)
#else
#define EACH_LANE(f, s)                                                                    \
    f(0, s), f(1, s), f(2, s), f(3, s), f(4, s), f(5, s), f(6, s), f(7, s), f(8, s), f(9, s), \
        f(10, s), f(11, s), f(12, s), f(13, s), f(14, s), f(15, s)
#endif
#define LANE_NUMBER(i, s) i
#define LANE_COPY(i, s) s

/* X86(sqrt) names this build's intrinsic, such as _mm256_sqrt_ps. */
#if defined(NATIVE_X86)
#define JOIN_(a, b, c) a##b##c
#define JOIN(a, b, c) JOIN_(a, b, c)
#if VECTOR_BYTES == 64
#define X86_WIDTH _mm512_
#elif VECTOR_BYTES == 32
#define X86_WIDTH _mm256_
#else
#define X86_WIDTH _mm_
#endif
#if IS_FLOAT32
#define X86(name) JOIN(X86_WIDTH, name, _ps)
#else
#define X86(name) JOIN(X86_WIDTH, name, _pd)
#endif
#endif

/* ---- Memory and lanes ---- */

PRIMITIVE vec load(const real *p) { vec v; memcpy(&v, p, sizeof v); return v; }
PRIMITIVE void store(real *p, vec v) { memcpy(p, &v, sizeof v); }
PRIMITIVE vec splat(real x) { return (vec){EACH_LANE(LANE_COPY, x)}; }
PRIMITIVE ivec splat_int(lane_int x) { return (ivec){EACH_LANE(LANE_COPY, x)}; }
PRIMITIVE ivec lane_numbers(void) { return (ivec){EACH_LANE(LANE_NUMBER, 0)}; }
PRIMITIVE real first_lane(vec v) { return v[0]; }
PRIMITIVE void prefetch(const void *p) { __builtin_prefetch(p, 0, 2); }
/* Also takes the line from any other core that has read it, which a store would wait for. */
PRIMITIVE void prefetch_to_write(const void *p) {
#if defined(NATIVE_X86) && VECTOR_BYTES > 16
    __asm__ volatile("prefetchw %0" : : "m"(*(const char *)p));
#else
    __builtin_prefetch(p, 1, 2);
#endif
}

/* Comparisons give a mask: all bits set in the lanes where they hold. */
PRIMITIVE ivec less(vec a, vec b) { return (ivec)(a < b); }
PRIMITIVE ivec less_int(ivec a, ivec b) { return (ivec)(a < b); }
PRIMITIVE vec keep(ivec mask, vec v) { return (vec)(mask & (ivec)v); }
PRIMITIVE vec choose(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }
/* Bit i is set if lane i of the mask is. */
PRIMITIVE unsigned lane_flags(ivec mask) {
#if defined(NATIVE_X86) && VECTOR_BYTES < 64
    return X86(movemask)((vec)mask);
#elif defined(NATIVE_X86) && IS_FLOAT32
    return _mm512_movepi32_mask((__m512i)mask);
#else
    unsigned flags = 0;
    UNROLLED for (int i = 0; i < LANES; i++) flags |= (unsigned)(mask[i] & 1) << i;
    return flags;
#endif
}
PRIMITIVE int lowest_flag(uint64_t flags) { return __builtin_ctzll(flags); }

PRIMITIVE vec absolute(vec v) { return (vec)((bitvec)v << 1 >> 1); }

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ivec){__VA_ARGS__})
#endif
#define LANE_PARTNER(i, s) ((i ^ s) % LANES)
#define UPPER_ROW(i, s) ((i & s) ? LANES + i - s : i)
#define LOWER_ROW(i, s) ((i & s) ? LANES + i : (i + s) % LANES)

PRIMITIVE real lane_sum(vec v) {
#define FOLD(s) if (s < LANES) v += SHUFFLE(v, v, EACH_LANE(LANE_PARTNER, s));
    FOLD(8) FOLD(4) FOLD(2) FOLD(1)
    return v[0];
}

/* Transpose LANES vectors in place, by swapping off-diagonal blocks of side 8, 4, 2 and 1. */
PRIMITIVE void transpose(vec *rows) {
#define SWAP_BLOCKS(s)                                                  \
    UNROLLED for (int r = 0; r + s < LANES; r++) if (!(r & s)) {        \
        vec upper = rows[r], lower = rows[r + s];                       \
        rows[r] = SHUFFLE(upper, lower, EACH_LANE(UPPER_ROW, s));       \
        rows[r + s] = SHUFFLE(upper, lower, EACH_LANE(LOWER_ROW, s));   \
    }
    SWAP_BLOCKS(8) SWAP_BLOCKS(4) SWAP_BLOCKS(2) SWAP_BLOCKS(1)
}

/* ---- Arithmetic ---- */

/* Both give b where either is NaN, so a NaN passed second is never hidden. */
#if defined(NATIVE_X86)
PRIMITIVE vec larger(vec a, vec b) { return X86(max)(a, b); }
PRIMITIVE vec smaller(vec a, vec b) { return X86(min)(a, b); }
#else
PRIMITIVE vec larger(vec a, vec b) { return choose(less(b, a), a, b); }
PRIMITIVE vec smaller(vec a, vec b) { return choose(less(a, b), a, b); }
#endif

PRIMITIVE real lane_max(vec v) {
#define FOLD_MAX(s) if (s < LANES) v = larger(v, SHUFFLE(v, v, EACH_LANE(LANE_PARTNER, s)));
    FOLD_MAX(8) FOLD_MAX(4) FOLD_MAX(2) FOLD_MAX(1)
    return v[0];
}

PRIMITIVE vec square_root(vec v) {
#if defined(NATIVE_X86)
    return X86(sqrt)(v);
#else
    UNROLLED for (int i = 0; i < LANES; i++) v[i] = IS_FLOAT32 ? sqrtf(v[i]) : sqrt(v[i]);
    return v;
#endif
}

/* 1 / sqrt(v): exact in float64, within 4e-4 in float32. */
PRIMITIVE vec rough_inverse_root(vec v) {
#if defined(NATIVE_X86) && IS_FLOAT32 && VECTOR_BYTES == 64
    return _mm512_rsqrt14_ps(v);
#elif defined(NATIVE_X86) && IS_FLOAT32
    return X86(rsqrt)(v);
#else
    return 1 / square_root(v);
#endif
}

/* Adding this rounds to a whole number and leaves that number in the low bits of the sum. */
#define ROUNDER ((real)(3ULL << (MANTISSA_BITS - 1)))

PRIMITIVE vec round_to_whole(vec v) { return (v + ROUNDER) - ROUNDER; }
PRIMITIVE vec power_of_two(vec whole) {
    return (vec)(((bitvec)(whole + ROUNDER) + EXPONENT_BIAS) << MANTISSA_BITS);
}
/* floor(log2(v)) of a positive normal number. */
PRIMITIVE vec binary_exponent(vec v) {
    return (vec)(((bitvec)v >> MANTISSA_BITS) + (bitvec)splat(ROUNDER)) - (ROUNDER + EXPONENT_BIAS);
}

PRIMITIVE hashvec count_from(uint32_t first) { return (hashvec){EACH_LANE(LANE_NUMBER, 0)} + first; }
PRIMITIVE hashvec splat_hash(uint32_t x) { return (hashvec){EACH_LANE(LANE_COPY, x)}; }
PRIMITIVE vec top_24_bits(hashvec h) { return __builtin_convertvector((signed_hashvec)(h >> 8), vec); }

/* ---- Doubles, in the builds of both precisions ---- */

#define DOUBLE_LANES (VECTOR_BYTES / 8)
typedef double doubles __attribute__((vector_size(VECTOR_BYTES)));
typedef int64_t doubles_mask __attribute__((vector_size(VECTOR_BYTES)));

PRIMITIVE doubles load_doubles(const double *p) { doubles v; memcpy(&v, p, sizeof v); return v; }
PRIMITIVE doubles splat_double(double x) { return x - (doubles){0}; }
PRIMITIVE doubles zero_for_nan(doubles v) { return (doubles)((doubles_mask)(v == v) & (doubles_mask)v); }
PRIMITIVE double sum_of_doubles(doubles v) {
    double half[DOUBLE_LANES / 2], total = 0;
    UNROLLED for (int i = 0; i < DOUBLE_LANES / 2; i++) half[i] = v[i] + v[i + DOUBLE_LANES / 2];
    UNROLLED for (int i = 0; i < DOUBLE_LANES / 2; i++) total = i ? total + half[i] : half[i];
    return total;
}

/* ---- LANES numbers of another type, as reals ---- */

PRIMITIVE vec to_reals(ivec v) { return __builtin_convertvector(v, vec); }

PRIMITIVE vec load_floats(const float *p) {
    float __attribute__((vector_size(4 * LANES))) v;
    memcpy(&v, p, sizeof v);
#if defined(NATIVE_X86) && !IS_FLOAT32 && VECTOR_BYTES > 16
    return X86(cvtps)(v);
#else
    return __builtin_convertvector(v, vec);
#endif
}

PRIMITIVE vec load_bytes(const uint8_t *p) {
#if defined(NATIVE_X86) && LANES == 16
    return X86(cvtepi32)(_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)p)));
#elif defined(NATIVE_X86) && LANES == 8
    return X86(cvtepi32)(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)p)));
#elif defined(NATIVE_X86) && LANES == 4
    int32_t four;
    memcpy(&four, p, sizeof four);
    __m128i zeros = _mm_setzero_si128(), v = _mm_cvtsi32_si128(four);
    return X86(cvtepi32)(_mm_unpacklo_epi16(_mm_unpacklo_epi8(v, zeros), zeros));
#else
    typedef uint16_t shorts __attribute__((vector_size(2 * LANES)));
    uint8_t __attribute__((vector_size(LANES))) v;
    memcpy(&v, p, sizeof v);
    return __builtin_convertvector(
        __builtin_convertvector(__builtin_convertvector(v, shorts), signed_hashvec), vec);
#endif
}

/* A float64 build takes the first alone. */
PRIMITIVE vec doubles_to_reals(doubles low, doubles high) {
#if !IS_FLOAT32
    return (void)high, low;
#else
    typedef float half __attribute__((vector_size(VECTOR_BYTES / 2)));
    half a = __builtin_convertvector(low, half), b = __builtin_convertvector(high, half);
#define LANE_OF_TWO(i, s) (i < DOUBLE_LANES ? a : b)[i % DOUBLE_LANES]
    return (vec){EACH_LANE(LANE_OF_TWO, 0)};
#endif
}

/* ---- Two 16-bit numbers in each lane (used by the float32 builds only) ---- */

PRIMITIVE vec pair_int16(vec low, vec high) {
    return (vec)(((bitvec)(low + ROUNDER) & 0xffff) | ((bitvec)(high + ROUNDER) << 16));
}
PRIMITIVE vec pair_bfloat16(vec low, vec high) {
    return (vec)((((bitvec)low + 0x8000) >> 16) | (((bitvec)high + 0x8000) & 0xffff0000));
}

/* ---- The tile's three multiply-adds ----
 *
 * In assembly, because they must update the sum in place: from intrinsics, GCC 12 moves the sums
 * between registers and spills some, which halves the speed. */

#define ACCUMULATE(instruction) __asm__(instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))

PRIMITIVE vec add_product(vec sum, vec a, vec b) {
#if defined(NATIVE_X86) && VECTOR_BYTES > 16 && IS_FLOAT32
    ACCUMULATE("vfmadd231ps");
#elif defined(NATIVE_X86) && VECTOR_BYTES > 16
    ACCUMULATE("vfmadd231pd");
#else
    sum += a * b;
#endif
    return sum;
}

/* sum + a.low * b.low + a.high * b.high; here the sum's lanes hold 32-bit integers. */
PRIMITIVE vec add_int16_products(vec sum, vec a, vec b) {
#if defined(__AVX512VNNI__) && VECTOR_BYTES == 64
    ACCUMULATE("vpdpwssd");
#elif defined(NATIVE_X86) && VECTOR_BYTES > 16
    vec products;
    __asm__("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=v"(products) : "v"(a), "v"(b));
#else
    ivec low = ((ivec)((bitvec)a << 16) >> 16) * ((ivec)((bitvec)b << 16) >> 16);
    sum = (vec)((ivec)sum + low + ((ivec)a >> 16) * ((ivec)b >> 16));
#endif
    return sum;
}

PRIMITIVE vec add_bfloat16_products(vec sum, vec a, vec b) {
#if defined(__AVX512BF16__) && VECTOR_BYTES == 64
    ACCUMULATE("vdpbf16ps");
#else
    sum = add_product(sum, (vec)((bitvec)a & 0xffff0000), (vec)((bitvec)b & 0xffff0000));
    sum = add_product(sum, (vec)((bitvec)a << 16), (vec)((bitvec)b << 16));
#endif
    return sum;
}

/* ---- Subnormal results are flushed to zero inside a task: x86 computes on them very slowly ---- */

#if defined(__x86_64__)
PRIMITIVE unsigned flush_subnormals(void) {
    unsigned before = _mm_getcsr();
    _mm_setcsr(before | 0x8000);
    return before;
}
PRIMITIVE void restore_subnormals(unsigned before) { _mm_setcsr(before); }
#else
PRIMITIVE unsigned flush_subnormals(void) { return 0; }
PRIMITIVE void restore_subnormals(unsigned before) { (void)before; }
#endif

#endif
