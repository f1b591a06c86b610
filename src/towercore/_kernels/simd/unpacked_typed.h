/* Matrix products that read B where it is, for so few rows that packing it would take longer. It
 * uses real.h. */
#ifndef TC_UNPACKED_TYPED_H
#define TC_UNPACKED_TYPED_H

#include "real.h"

/* Twelve sums, three vectors of A and one of B fit in 16 registers. */
#define DOT_ROWS 3
#define DOT_COLS 4
/* B's rows are read this many at a time, each from end to end. */
#define STREAMS 4

static void start_results(const tc_product *p) {
    for (size_t row = 0; row < p->rows && !p->accumulate; row++) {
        real *c = (real *)p->c[row] + p->c_offset;
        if (p->bias)
            memcpy(c, p->bias, p->cols * sizeof(real));
        else
            memset(c, 0, p->cols * sizeof(real));
    }
}

TC_INLINE real sum_of_lanes(vec v) {
    typedef real quad __attribute__((vector_size(16)));
    const union {
        vec whole;
        quad quads[sizeof(vec) / sizeof(quad)];
    } parts = {v};
    quad sum = parts.quads[0];
    TC_UNROLL
    for (size_t i = 1; i < sizeof(vec) / sizeof(quad); i++)
        sum += parts.quads[i];
    enum { HALF = sizeof(quad) / sizeof(real) / 2 };
    return HALF == 1 ? sum[0] + sum[1] : (sum[0] + sum[HALF]) + (sum[1] + sum[2 * HALF - 1]);
}

/* Adds a tile of dot products to C. */
TC_INLINE void add_dots(const tc_product *p, size_t row, size_t col, const int rows,
                        const int cols) {
    const real *a[DOT_ROWS], *b = (const real *)p->panels + col * p->panel_depth;
    const size_t depth = p->depth, whole = depth / LANES * LANES, stride = p->panel_depth;
    vec sums[DOT_ROWS][DOT_COLS] = {{{0}}};
    TC_UNROLL
    for (int i = 0; i < rows; i++)
        a[i] = (const real *)p->a[row + i] + p->a_offset;
    for (size_t k = 0; k < whole; k += LANES) {
        TC_UNROLL
        for (int j = 0; j < cols; j++) {
            const vec right = load(b + j * stride + k);
            if (!row)
                __builtin_prefetch(tc_ahead(b + j * stride + k, cols * stride * sizeof(real)));
            TC_UNROLL
            for (int i = 0; i < rows; i++)
                sums[i][j] = madd(load(a[i] + k), right, sums[i][j]);
        }
    }
    TC_UNROLL
    for (int i = 0; i < rows; i++) {
        TC_UNROLL
        for (int j = 0; j < cols; j++)
            ((real *)p->c[row + i])[p->c_offset + col + j] += sum_of_lanes(sums[i][j]);
    }
    for (size_t k = whole; k < depth; k++)
        for (int i = 0; i < rows; i++)
            for (int j = 0; j < cols; j++)
                ((real *)p->c[row + i])[p->c_offset + col + j] += a[i][k] * b[j * stride + k];
}

TC_INLINE void add_dots_of_all_rows(const tc_product *p, size_t col, const int cols) {
    size_t row = 0;
    for (; row + DOT_ROWS <= p->rows; row += DOT_ROWS)
        add_dots(p, row, col, DOT_ROWS, cols);
    if (p->rows - row == 2)
        add_dots(p, row, col, 2, cols);
    else if (p->rows - row == 1)
        add_dots(p, row, col, 1, cols);
}

/* Adds to each row of C some rows of B, weighted by that row of A. */
TC_INLINE void add_streams(const tc_product *p, size_t k, size_t cols, const int streams) {
    const size_t stride = p->depth_step, whole = cols / LANES * LANES;
    const real *b = (const real *)p->panels + k * stride;
    for (size_t row = 0; row < p->rows; row++) {
        const real *a = (const real *)p->a[row] + p->a_offset + k;
        real *c = (real *)p->c[row] + p->c_offset;
        vec left[STREAMS];
        TC_UNROLL
        for (int i = 0; i < streams; i++)
            left[i] = splat(a[i]);
        for (size_t col = 0; col < whole; col += LANES) {
            vec sum = load(c + col);
            TC_UNROLL
            for (int i = 0; i < streams; i++) {
                sum = madd(left[i], load(b + i * stride + col), sum);
                if (!row)
                    __builtin_prefetch(tc_ahead(b + col, (i + streams) * stride * sizeof(real)));
            }
            store(c + col, sum);
        }
        for (size_t col = whole; col < cols; col++)
            for (int i = 0; i < streams; i++)
                c[col] += a[i] * b[i * stride + col];
    }
}

static void unpacked_product(const tc_product *p) {
    const size_t cols = p->cols - p->padding;
    size_t at = 0;
    start_results(p);
    if (p->depth_step == 1) {
        for (; at + DOT_COLS <= cols; at += DOT_COLS)
            add_dots_of_all_rows(p, at, DOT_COLS);
        for (; at < cols; at++)
            add_dots_of_all_rows(p, at, 1);
        return;
    }
    for (; at + STREAMS <= p->depth; at += STREAMS)
        add_streams(p, at, cols, STREAMS);
    for (; at < p->depth; at++)
        add_streams(p, at, cols, 1);
}

#endif
