/* Sums of outer products, which are the gradients of weights. It uses tile_typed.h. */
#include "tile_typed.h"

/* Both sides are packed, since the sum runs over their rows. The depth of a block sets the order of
 * addition, so it is the same for every shape and team. */
#define OUTER_DEPTH 256
#define OUTER_ROWS (1056 / sizeof(real))
#define STRIP_PANELS TILE_PANELS(TC_TILE_ROWS)
/* B is packed this many columns at a time, just before they are used. */
#define BAND_COLS (256 / sizeof(real))
/* One spare line keeps the panels from all starting in the same cache set. */
#define OUTER_PANEL_SIZE (OUTER_DEPTH * PANEL_COLS + TC_LINE_BYTES / sizeof(real))
#define OUTER_TILE_SIZE (OUTER_DEPTH * TC_TILE_ROWS + TC_LINE_BYTES / sizeof(real))
#define OUTER_A_SIZE (OUTER_ROWS / TC_TILE_ROWS * OUTER_TILE_SIZE)

_Static_assert((OUTER_A_SIZE + BAND_COLS / PANEL_COLS * OUTER_PANEL_SIZE) * sizeof(real) <=
                   TC_OUTER_SCRATCH_BYTES,
               "both packed blocks fit in the scratch");

/* A strip of A is copied with two values to spare, which the next row overwrites, so that the copy
 * is of whole vectors. GCC would move a plain memcpy in halves. */
#define SPILL(width) ((width) == PANEL_COLS ? 0 : 2)

TC_INLINE void copy_strip(real *to, const real *from, const size_t width) {
    typedef real wide_strip __attribute__((vector_size(8 * sizeof(real)), aligned(1), may_alias));
    _Static_assert(TC_TILE_ROWS + SPILL(TC_TILE_ROWS) == 8, "a strip and its spill are a vector");
    if (width != PANEL_COLS) {
        *(wide_strip *)to = *(const wide_strip *)from;
        return;
    }
    store(to, load(from));
    store(to + LANES, load(from + LANES));
}

/* Writes rows[:count][offset : offset + cols] as strips of `width` columns, padded with zeros.
 * Eight rows go together, so that each line of a strip is written whole and reads overlap. */
TC_INLINE void pack_strips(real *dst, size_t strip_size, const size_t width, char *const *rows,
                           size_t count, size_t offset, size_t cols) {
    enum { BAND = 8 };
    const size_t whole = (cols - TC_MIN(cols, SPILL(width))) / width * width;
    size_t r = 0;
    for (; r + BAND <= count; r += BAND) {
        real *to = dst + r * width;
        const real *from[BAND];
        TC_UNROLL
        for (size_t i = 0; i < BAND; i++)
            from[i] = (const real *)rows[r + i] + offset;
        for (size_t col = 0; col < whole; col += width, to += strip_size) {
            TC_UNROLL
            for (size_t i = 0; i < BAND; i++)
                copy_strip(to + i * width, from[i] + col, width);
        }
    }
    for (size_t i = 0; i < count; i++) {
        const real *from = (const real *)rows[i] + offset;
        for (size_t col = i < r ? whole : 0; col < cols; col += width)
            for (size_t j = 0; j < width; j++)
                dst[col / width * strip_size + i * width + j] = col + j < cols ? from[col + j] : 0;
    }
}

/* Returns how many of `count` columns of B, from `col` on, come before any padding. `place` gets
 * the first one's column in the results. */
static size_t real_cols(const tc_outer_sum *s, size_t col, size_t count, size_t *place) {
    *place = col += s->b_offset;
    if (!s->gate_stride)
        return count;
    const size_t within = col % s->gate_stride;
    *place = col / s->gate_stride * s->gate_cols + within;
    return TC_MIN(count, s->gate_cols - TC_MIN(within, s->gate_cols));
}

static void add_column_sums(const tc_outer_sum *s, tile t, size_t first_col, size_t cols) {
    for (size_t col = 0, place; col < cols; col += PANEL_COLS, t.b += OUTER_PANEL_SIZE) {
        vec low = splat(0), high = splat(0);
        for (size_t r = 0; r < t.depth; r++) {
            low += load(t.b + r * PANEL_COLS);
            high += load(t.b + r * PANEL_COLS + LANES);
        }
        const size_t count = real_cols(s, first_col + col, TC_MIN(PANEL_COLS, cols - col), &place);
        real *sums = s->b_sums;
        for (size_t j = 0; j < count; j++)
            sums[place + j] =
                (t.mode == ADD_TO_C ? sums[place + j] : 0) + (j < LANES ? low[j] : high[j - LANES]);
    }
}

static void packed_tile(const tile *t, size_t panels) {
    run_tile_of(t, TC_TILE_ROWS, panels, TC_TILE_ROWS);
}

/* Multiplies the packed block of A with the packed band of B, and fetches what is packed next. */
static void outer_band(const tc_outer_sum *s, tile t, const real *a, size_t first_row, size_t rows,
                       size_t first_col, size_t cols, pending next) {
    const real *band = t.b;
    const size_t num_tiles =
        tc_ceil_div(rows, TC_TILE_ROWS) * tc_ceil_div(cols, STRIP_PANELS * PANEL_COLS);
    next.lines_per_turn = tc_ceil_div(next.count * tc_ceil_div(next.bytes, TC_LINE_BYTES),
                                      num_tiles * (OUTER_DEPTH / STEPS_PER_TURN));
    next.lines_per_turn = TC_MAX(4, TC_MIN(8, next.lines_per_turn));
    t.pending = &next;
    for (size_t col = 0, place, panels; col < cols; col += TC_MAX(1, panels) * PANEL_COLS) {
        const size_t left = real_cols(s, first_col + col, cols - col, &place);
        panels = TC_MIN(STRIP_PANELS, left / PANEL_COLS);
        for (size_t row = 0; left && row < rows; row += TC_TILE_ROWS) {
            const size_t tile_rows = TC_MIN(TC_TILE_ROWS, rows - row);
            char *a_rows[1] = {(char *)(a + row / TC_TILE_ROWS * OUTER_TILE_SIZE)};
            char *c_rows[TC_TILE_ROWS];
            _Alignas(TC_LINE_BYTES) real spare[STRIP_PANELS * PANEL_COLS] = {0};
            t.c_offset = 0;
            for (size_t i = 0; i < TC_TILE_ROWS; i++)
                c_rows[i] = i < tile_rows ? s->c + (first_row + row + i) * s->c_row_bytes +
                                                place * sizeof(real)
                                          : (char *)spare;
            t.a = a_rows;
            t.c = c_rows;
            t.b = band + col / PANEL_COLS * OUTER_PANEL_SIZE;
            if (panels)
                packed_tile(&t, panels);
            else
                edge_tile(packed_tile, t, tile_rows, left);
        }
    }
}

static pending part_of(char *const *rows, size_t count, size_t offset, size_t values) {
    return (pending){rows, count, offset * sizeof(real), values * sizeof(real), 0, 0};
}

static void outer_sum(const tc_outer_sum *s) {
    real *a = s->scratch, *b = a + OUTER_A_SIZE;
    const size_t row_blocks = TC_MAX(1, tc_ceil_div(s->rows, OUTER_ROWS));
    const size_t row_step = tc_ceil_div(s->rows, row_blocks * TC_TILE_ROWS) * TC_TILE_ROWS;
    for (size_t r = 0; r == 0 || r < s->count; r += OUTER_DEPTH) {
        tile t = {.depth = TC_MIN(OUTER_DEPTH, s->count - r), .b = b};
        t.panel_size = OUTER_PANEL_SIZE;
        t.mode = r || s->accumulate ? ADD_TO_C : FROM_ZERO;
        for (size_t row = 0; row == 0 || row < s->rows; row += TC_MAX(1, row_step)) {
            const size_t rows = TC_MIN(row_step, s->rows - row);
            pack_strips(a, OUTER_TILE_SIZE, TC_TILE_ROWS, s->a + r, t.depth, s->a_offset + row,
                        rows);
            for (size_t col = 0; col < s->cols; col += BAND_COLS) {
                const size_t cols = TC_MIN(BAND_COLS, s->cols - col), end = col + cols;
                pack_strips(b, OUTER_PANEL_SIZE, PANEL_COLS, s->b + r, t.depth, s->b_offset + col,
                            cols);
                if (s->b_sums && row == 0)
                    add_column_sums(s, t, col, cols);
                pending next = part_of(s->b + r, t.depth, s->b_offset + end, BAND_COLS);
                if (end == s->cols && row + rows < s->rows)
                    next = part_of(s->a + r, t.depth, s->a_offset + row + rows, row_step);
                else if (end == s->cols)
                    next = part_of(s->a + r + t.depth, TC_MIN(OUTER_DEPTH, s->count - r - t.depth),
                                   s->a_offset, row_step);
                if (rows)
                    outer_band(s, t, a, row, rows, col, cols, next);
            }
        }
    }
}
