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
#define BLOCK_DEPTH 256 /* fixed, because sums are rounded at the end of each block */
#define LEFT_STRIDE (BLOCK_DEPTH + 16)

typedef enum { FULL, INT16, BFLOAT16 } Format;

typedef struct {
    ptrdiff_t n_words; /* at least 1 */
    const real *left;  /* left[row * left_stride + word * left_step] */
    const real *right; /* right[word * right_stride + column] */
    /* The 16-bit formats are always packed: for them these are LEFT_STRIDE, 1 and TILE_COLUMNS, and
     * zeros follow an odd number of words. */
    ptrdiff_t left_stride, left_step, right_stride;
    const real *left_units, *right_units; /* INT16: the value of 1 in each row and each column */
    real *sums;
    ptrdiff_t sums_stride;
    const real *start; /* what the sums are added to, which may be their own place; or NULL */
    ptrdiff_t start_stride;
    ptrdiff_t n_panels, panel_stride; /* so many tiles side by side; each prefetches the same */
    const real *ahead; /* n_ahead runs of TILE_COLUMNS reals to prefetch meanwhile */
    ptrdiff_t ahead_stride, n_ahead;
    int writes_ahead;
} Tile;

PRIMITIVE void tile_step(Format format, int n_rows, int n_vectors, vec sums[][TILE_VECTORS],
                         const real *left, ptrdiff_t left_stride, const real *right) {
    vec b[TILE_VECTORS];
    UNROLLED for (int v = 0; v < n_vectors; v++) b[v] = load(right + v * LANES);
    UNROLLED for (int r = 0; r < n_rows; r++) {
        vec a = splat(left[r * left_stride]);
        UNROLLED for (int v = 0; v < n_vectors; v++)
            sums[r][v] = format == FULL    ? add_product(sums[r][v], a, b[v])
                         : format == INT16 ? add_int16_products(sums[r][v], a, b[v])
                                           : add_bfloat16_products(sums[r][v], a, b[v]);
    }
}

PRIMITIVE void tile_of_size(Format format, int n_rows, int n_vectors, const Tile *t, ptrdiff_t panel) {
    vec sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int r = 0; r < n_rows; r++)
        UNROLLED for (int v = 0; v < n_vectors; v++) sums[r][v] = splat(0);

    const ptrdiff_t left_step = format == FULL ? t->left_step : 1;
    const real *left = t->left, *ahead = t->ahead, *end = left + t->n_words * left_step;
    const real *right = t->right + panel * t->panel_stride;
    const ptrdiff_t left_stride = format == FULL ? t->left_stride : LEFT_STRIDE;
    const ptrdiff_t right_stride = format == FULL ? t->right_stride : TILE_COLUMNS;
    /* Spread over the loop, prefetches overlap the arithmetic; in one burst they would stall it.
     * Keep this one loop: given two, GCC 12 spills the sums. */
    const int words_a_turn = format == INT16 && VECTOR_BYTES == 32 ? 2 : 1;
    const real *const end_of_prefetch = left + words_a_turn * t->n_ahead * left_step;
    const ptrdiff_t ahead_stride = t->ahead_stride;
    do {
        if (__builtin_expect(left < end_of_prefetch, 0)) {
            UNROLLED for (int i = 0; i < TILE_COLUMNS; i += 64 / REAL_BYTES)
                t->writes_ahead ? prefetch_to_write(ahead + i) : prefetch(ahead + i);
            ahead += ahead_stride;
        }
        UNROLLED for (int i = 0; i < words_a_turn; i++, left += left_step, right += right_stride)
            tile_step(format, n_rows, n_vectors, sums, left, left_stride, right);
    } while (left < end);

    const ptrdiff_t column = panel * TILE_COLUMNS;
    real *const out = t->sums + column;
    const real *const left_units = t->left_units, *const right_units = t->right_units + column;
    const real *const start = t->start;
    const ptrdiff_t out_stride = t->sums_stride, start_stride = t->start_stride;
    UNROLLED for (int r = 0; r < n_rows; r++)
        UNROLLED for (int v = 0; v < n_vectors; v++) {
            real *place = out + r * out_stride + v * LANES;
            vec before = start ? load(start + r * start_stride + column + v * LANES) : splat(0);
            if (format == INT16) {
                vec scaled = to_reals((ivec)sums[r][v]) * load(right_units + v * LANES);
                store(place, add_product(before, scaled, splat(left_units[r])));
            } else {
                store(place, before + sums[r][v]);
            }
        }
}

/* One copy of the loop for each format and size, so that its sums stay in registers. */
#define TILE_CASE(format, rows, vectors)                                      \
    case (format * 8 + rows) * 8 + vectors:                                   \
        if (vectors <= TILE_VECTORS && (format == FULL || IS_FLOAT32))        \
            for (ptrdiff_t panel = 0; panel < t->n_panels; panel++)           \
                tile_of_size(format, rows, vectors <= TILE_VECTORS ? vectors : 1, t, panel); \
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
