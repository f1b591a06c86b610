/* The microkernel of the matrix product C = A @ B: a tile of C, summed in registers. B is packed in
 * panels, which are strips of two vectors' width. It uses real.h. */
#ifndef TC_TILE_TYPED_H
#define TC_TILE_TYPED_H

#include "real.h"

/* The type in which B is stored. */
#ifdef HALF_WEIGHTS
typedef uint16_t weight;
#define load_weights tc_widen_halves
#else
typedef real weight;
#define load_weights load
#endif

#define PANEL_COLS (2 * LANES)
#define WEIGHT_ROW_BYTES (PANEL_COLS * sizeof(weight))
#define PANEL_ROW_BYTES (2 * TC_VECTOR_BYTES)
/* A tile spans as many panels as its registers allow, to keep enough independent sums in flight. */
#define MAX_TILE_PANELS 4
#define TILE_PANELS(rows) TC_MIN(MAX_TILE_PANELS, TC_TILE_SUMS / 2 / (rows))

typedef enum tile_mode { FROM_ZERO, FROM_BIAS, FROM_C, ADD_TO_C } tile_mode;

/* Parts of some rows that are needed soon. A tile prefetches a few cache lines of them every few
 * steps, since a burst would fill the core's buffers for cache misses, and stall it. */
typedef struct pending {
    char *const *rows;
    size_t count, offset, bytes;
    size_t lines_per_turn, done_bytes;
} pending;

#define STEPS_PER_TURN 16

TC_INLINE void fetch_turn(pending *p) {
    for (size_t line = 0; line < p->lines_per_turn && p->count; line++) {
        __builtin_prefetch(tc_ahead(*p->rows, (ptrdiff_t)(p->offset + p->done_bytes)), 0, 2);
        if ((p->done_bytes += TC_LINE_BYTES) >= p->bytes)
            p->done_bytes = 0, p->rows++, p->count--;
    }
}

typedef struct tile {
    char *const *a, *const *c;
    size_t a_offset, c_offset, depth, panel_size;
    const weight *b;
    const real *bias;
    /* Panels that a later tile reads. Every other step fetches a line of each into L2, and moves on
     * by `upcoming_step` bytes. */
    const void *upcoming;
    size_t upcoming_step;
    pending *pending;
    tile_mode mode;
} tile;

typedef vec tile_sums[TC_TILE_ROWS][2 * MAX_TILE_PANELS];

/* With fewer rows, loads and not arithmetic set the pace, and fetching would only add to them. */
#define FETCHES(rows) ((rows) > 3)

/* Adds the products of one column of A, at `at` in each row, with one row of B. */
TC_INLINE void add_step(tile_sums sums, const real *const *a, size_t at, const weight *b,
                        size_t panel_size, const int rows, const int panels) {
    vec left[TC_TILE_ROWS], right[2 * MAX_TILE_PANELS];
    /* The operand with fewer vectors is held in registers, while the other is loaded. */
    const int held_rows = rows < 2 * panels ? rows : 0;
    TC_UNROLL
    for (int i = 0; i < held_rows; i++)
        left[i] = splat(a[i][at]);
    TC_UNROLL
    for (int j = 0; j < 2 * panels; j++) {
        const weight *from = b + j / 2 * panel_size + j % 2 * LANES;
        right[j] = load_weights(from);
        if (FETCHES(rows) && TC_FETCH_STEPS > 0)
            __builtin_prefetch(tc_ahead(from, TC_FETCH_STEPS * WEIGHT_ROW_BYTES));
        TC_UNROLL
        for (int i = 0; i < held_rows; i++)
            sums[i][j] = madd(left[i], right[j], sums[i][j]);
    }
    TC_UNROLL
    for (int i = held_rows; i < rows; i++) {
        left[i] = splat(a[i][at]);
        TC_UNROLL
        for (int j = 0; j < 2 * panels; j++)
            sums[i][j] = madd(left[i], right[j], sums[i][j]);
    }
}

/* With an `a_step` of 1, A has a pointer for each row. Otherwise it is [k][a_step], at a[0]. */
TC_INLINE void run_tile(const tile *t, const int rows, const int panels, const size_t a_step) {
    static const _Alignas(TC_LINE_BYTES) real zeros[MAX_TILE_PANELS * PANEL_COLS];
    const tile_mode mode = t->mode;
    tile_sums sums;
    const real *a[TC_TILE_ROWS];
    TC_UNROLL
    for (int i = 0; i < rows; i++) {
        a[i] = a_step == 1 ? (const real *)t->a[i] + t->a_offset : (const real *)t->a[0] + i;
        const real *c = (const real *)t->c[i] + t->c_offset;
        const real *start = mode == FROM_C ? c : mode == FROM_BIAS ? t->bias : zeros;
        TC_UNROLL
        for (int j = 0; j < 2 * panels; j++)
            sums[i][j] = load(start + j * LANES);
        for (size_t at = 0; mode != FROM_C && at < (size_t)panels * PANEL_ROW_BYTES;
             at += TC_LINE_BYTES)
            __builtin_prefetch((const char *)c + at, 1);
    }
    const weight *b = t->b;
    const size_t panel_size = t->panel_size, depth = t->depth, upcoming_step = t->upcoming_step;
    const void *upcoming = t->upcoming;
    size_t k = 0;
    while (k + 2 <= depth) {
        size_t end = depth;
        if (FETCHES(rows) && t->pending->count) {
            fetch_turn(t->pending);
            end = TC_MIN(depth, k + STEPS_PER_TURN);
        }
#pragma GCC unroll 2
        for (; k + 2 <= end; k += 2, b += 2 * PANEL_COLS) {
            TC_UNROLL
            for (int p = 0; p < panels; p++)
                if (FETCHES(rows) && a_step == 1)
                    __builtin_prefetch(tc_ahead(upcoming, p * panel_size * sizeof(weight)), 0, 2);
            upcoming = tc_ahead(upcoming, upcoming_step);
            add_step(sums, a, k * a_step, b, panel_size, rows, panels);
            add_step(sums, a, (k + 1) * a_step, b + PANEL_COLS, panel_size, rows, panels);
        }
    }
    if (k < depth)
        add_step(sums, a, k * a_step, b, panel_size, rows, panels);
    TC_UNROLL
    for (int i = 0; i < rows; i++) {
        real *c = (real *)t->c[i] + t->c_offset;
        /* Only outer sums, whose A is packed, add to C. */
        const bool adds = a_step != 1 && mode == ADD_TO_C;
        TC_UNROLL
        for (int j = 0; j < 2 * panels; j++)
            store(c + j * LANES, adds ? load(c + j * LANES) + sums[i][j] : sums[i][j]);
    }
}

TC_INLINE void run_tile_of(const tile *t, const int rows, size_t panels, const size_t a_step) {
    if (TILE_PANELS(rows) >= 4 && panels == 4)
        run_tile(t, rows, 4, a_step);
    else if (TILE_PANELS(rows) >= 3 && panels == 3)
        run_tile(t, rows, 3, a_step);
    else if (TILE_PANELS(rows) >= 2 && panels == 2)
        run_tile(t, rows, 2, a_step);
    else
        run_tile(t, rows, 1, a_step);
}

typedef void (*tile_loop)(const tile *t, size_t panels);

/* Runs a tile of one panel, of which only `rows` x `cols` exists in C. */
static void edge_tile(tile_loop loop, tile t, size_t rows, size_t cols) {
    real buffer[TC_TILE_ROWS][PANEL_COLS] = {{0}};
    char *const *c = t.c, *buffer_rows[TC_TILE_ROWS];
    size_t offset = t.c_offset;
    for (size_t i = 0; i < TC_TILE_ROWS; i++)
        buffer_rows[i] = (char *)buffer[i];
    for (size_t i = 0; i < rows && (t.mode == FROM_C || t.mode == ADD_TO_C); i++)
        memcpy(buffer[i], (real *)c[i] + offset, cols * sizeof(real));
    t.c = buffer_rows;
    t.c_offset = 0;
    loop(&t, 1);
    for (size_t i = 0; i < rows; i++)
        memcpy((real *)c[i] + offset, buffer[i], cols * sizeof(real));
}

#endif
