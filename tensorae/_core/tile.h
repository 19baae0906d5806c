/* The register tile: up to TILE_ROWS x TILE_COLUMNS sums of a matrix product.
 *
 * Operands are arrays of words. A word is one real, or two 16-bit numbers. */
#ifndef TENSORAE_TILE_H
#define TENSORAE_TILE_H

#include <stddef.h>

#include "vectors.h"

#define TILE_ROWS 6
#if VECTOR_BYTES == 64 || defined(__aarch64__) /* 32 registers */
#define TILE_VECTORS 4
#else
#define TILE_VECTORS 2
#endif
#define TILE_COLUMNS (TILE_VECTORS * LANES)

typedef enum { FULL, INT16, BFLOAT16 } Format;

typedef struct {
    ptrdiff_t n_words;
    const real *left, *right; /* left[row * left_stride + word], right[word * right_stride + column] */
    ptrdiff_t left_stride, right_stride;
    const real *left_units, *right_units; /* INT16: the value of 1 in each row and each column */
    real *sums;
    ptrdiff_t sums_stride;
    int carry;         /* add to the sums instead of replacing them */
    const real *ahead; /* n_ahead runs of TILE_COLUMNS reals to prefetch meanwhile */
    ptrdiff_t ahead_stride, n_ahead;
} Tile;

/* Without this GCC gathers all the integer products before their sums, and spills registers. */
#if defined(__AVX512F__) || (defined(__x86_64__) && VECTOR_BYTES < 64)
#define HOLD_IN_REGISTER(v) __asm__("" : "+v"(v))
#else
#define HOLD_IN_REGISTER(v)
#endif

PRIMITIVE void tile_step(Format format, int n_rows, int n_vectors, vec sums[][TILE_VECTORS],
                         const real *left, ptrdiff_t left_stride, const real *right) {
    vec b[TILE_VECTORS];
    UNROLLED for (int v = 0; v < n_vectors; v++) b[v] = load(right + v * LANES);
    UNROLLED for (int r = 0; r < n_rows; r++) {
        vec a = splat(left[r * left_stride]);
        UNROLLED for (int v = 0; v < n_vectors; v++) {
            vec sum = format == FULL    ? sums[r][v] + a * b[v]
                      : format == INT16 ? add_int16_products(sums[r][v], a, b[v])
                                        : add_bfloat16_products(sums[r][v], a, b[v]);
            HOLD_IN_REGISTER(sum);
            sums[r][v] = sum;
        }
    }
}

PRIMITIVE void tile_of_size(Format format, int n_rows, int n_vectors, const Tile *t) {
    vec sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int r = 0; r < n_rows; r++)
        UNROLLED for (int v = 0; v < n_vectors; v++) sums[r][v] = splat(0);

    const real *left = t->left, *right = t->right, *ahead = t->ahead, *end = left + t->n_words;
    const ptrdiff_t left_stride = t->left_stride, right_stride = t->right_stride;
    /* Spread over the loop, prefetches overlap the arithmetic; in one burst they would stall it. */
    for (ptrdiff_t n = t->n_ahead < t->n_words / 2 ? t->n_ahead : t->n_words / 2; n > 0; n--) {
        UNROLLED for (int i = 0; i < TILE_COLUMNS; i += 64 / REAL_BYTES) prefetch(ahead + i);
        ahead += t->ahead_stride;
        UNROLLED for (int i = 0; i < 2; i++, left++, right += right_stride)
            tile_step(format, n_rows, n_vectors, sums, left, left_stride, right);
    }
    _Pragma("GCC unroll 2") for (; left < end; left++, right += right_stride)
        tile_step(format, n_rows, n_vectors, sums, left, left_stride, right);

    real *const out = t->sums;
    const real *const left_units = t->left_units, *const right_units = t->right_units;
    const ptrdiff_t out_stride = t->sums_stride;
    const int carry = t->carry;
    UNROLLED for (int r = 0; r < n_rows; r++)
        UNROLLED for (int v = 0; v < n_vectors; v++) {
            vec sum = sums[r][v];
            if (format == INT16) sum = integers_to_reals(sum) * load(right_units + v * LANES) * left_units[r];
            HOLD_IN_REGISTER(sum); /* also stops a fusion that would round some sizes differently */
            real *place = out + r * out_stride + v * LANES;
            store(place, carry ? sum + load(place) : sum);
        }
}

/* One copy of the loop for each format and size, so that its sums stay in registers. */
#define TILE_CASE(format, rows, vectors)                                      \
    case (format * 8 + rows) * 8 + vectors:                                   \
        if (vectors <= TILE_VECTORS && (format == FULL || IS_FLOAT32))        \
            tile_of_size(format, rows, vectors <= TILE_VECTORS ? vectors : 1, t); \
        break;
#define TILE_WIDTHS(f, r) TILE_CASE(f, r, 1) TILE_CASE(f, r, 2) TILE_CASE(f, r, 3) TILE_CASE(f, r, 4)
#define TILE_SIZES(f) \
    TILE_WIDTHS(f, 1) TILE_WIDTHS(f, 2) TILE_WIDTHS(f, 3) TILE_WIDTHS(f, 4) TILE_WIDTHS(f, 5) TILE_WIDTHS(f, 6)

static __attribute__((noinline)) void multiply_tile(Format format, int n_rows, int n_vectors, const Tile *t) {
    switch ((format * 8 + n_rows) * 8 + n_vectors) {
        TILE_SIZES(FULL) TILE_SIZES(INT16) TILE_SIZES(BFLOAT16)
    }
}

#endif
