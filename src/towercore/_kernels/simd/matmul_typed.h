/* Matrix products on packed panels. Rows are given by address, so that strided and ragged
 * sequences need no copy. */
#include "real.h"

/* 6 x 2 accumulators, two vectors of B and one of A fit in 16 registers. */
#define TILE_ROWS 6
#define PANEL_COLS (2 * LANES)
/* With few rows, a tile spans several panels, to keep enough independent sums in flight. */
#define MAX_TILE_PANELS 4
/* A panel of this depth takes half of L1, and this many rows of A then fit in L2. */
#define BLOCK_DEPTH 256
#define BLOCK_ROWS 96

static void pack(void *panels, const char *b, ptrdiff_t row, ptrdiff_t col, size_t depth,
                 size_t cols) {
    size_t whole = cols / PANEL_COLS, rest = cols % PANEL_COLS;
    real *last = (real *)panels + whole * depth * PANEL_COLS;
    if (rest)
        memset(last, 0, depth * PANEL_COLS * sizeof(real));
    for (size_t p = 0; p < whole + (rest != 0); p++) {
        tc_block block = {.dst = (char *)((real *)panels + p * depth * PANEL_COLS),
                          .src = b + (ptrdiff_t)(p * PANEL_COLS) * col,
                          .dst_row = PANEL_COLS * sizeof(real),
                          .dst_col = sizeof(real),
                          .src_row = row,
                          .src_col = col,
                          .rows = depth,
                          .cols = p < whole ? PANEL_COLS : rest,
                          .size = sizeof(real)};
        if (col == sizeof(real)) /* each row of the panel is one run */
            block = (tc_block){
                block.dst, block.src, 0, block.dst_row, 0, row, 1, depth, block.cols * sizeof(real),
                0,         false};
        TC_FOR_ISA(tc_copy).block(&block);
    }
}

typedef enum tile_mode { FROM_ZERO, FROM_BIAS, FROM_C, ADD_TO_C } tile_mode;

typedef struct tile {
    char *const *a, *const *c;
    size_t a_offset, c_offset, depth, panel_size;
    const real *b, *bias;
    uintptr_t upcoming; /* memory to prefetch, a line for every four steps */
    tile_mode mode;
} tile;

TC_INLINE void run_tile(const tile *t, const int rows, const int panels, const size_t a_step) {
    vec sums[TILE_ROWS][2 * MAX_TILE_PANELS];
    const real *a[TILE_ROWS];
    TC_UNROLL
    for (int i = 0; i < rows; i++) {
        a[i] = a_step == 1 ? (const real *)t->a[i] + t->a_offset : (const real *)t->a[0] + i;
        const real *start = t->mode == FROM_BIAS ? t->bias : (const real *)t->c[i] + t->c_offset;
        if (t->mode == FROM_ZERO || t->mode == ADD_TO_C)
            __builtin_prefetch(start, 1);
        TC_UNROLL
        for (int j = 0; j < 2 * panels; j++)
            sums[i][j] =
                t->mode == FROM_BIAS || t->mode == FROM_C ? load(start + j * LANES) : splat(0);
    }
    const real *b = t->b;
    const size_t panel_size = t->panel_size, depth = t->depth;
    const uintptr_t upcoming = t->upcoming;
#pragma GCC unroll 4
    for (size_t k = 0; k < depth; k++, b += PANEL_COLS) {
        if (panels == 1)
            __builtin_prefetch((const void *)(upcoming + k * (TC_LINE_BYTES / 2)), 0, 2);
        TC_UNROLL
        for (int p = 0; p < panels; p++) {
            vec low = load(b + p * panel_size), high = load(b + p * panel_size + LANES);
            TC_UNROLL
            for (int i = 0; i < rows; i++) {
                vec x = splat(a[i][k * a_step]);
                sums[i][2 * p] = madd(x, low, sums[i][2 * p]);
                sums[i][2 * p + 1] = madd(x, high, sums[i][2 * p + 1]);
            }
        }
    }
    TC_UNROLL
    for (int i = 0; i < rows; i++) {
        real *c = (real *)t->c[i] + t->c_offset;
        TC_UNROLL
        for (int j = 0; j < 2 * panels; j++)
            store(c + j * LANES,
                  t->mode == ADD_TO_C ? load(c + j * LANES) + sums[i][j] : sums[i][j]);
    }
}

typedef void (*tile_loop)(const tile *);

static void tile_1(const tile *t) { run_tile(t, 1, 1, 1); }
static void tile_2(const tile *t) { run_tile(t, 2, 1, 1); }
static void tile_3(const tile *t) { run_tile(t, 3, 1, 1); }
static void tile_4(const tile *t) { run_tile(t, 4, 1, 1); }
static void tile_5(const tile *t) { run_tile(t, 5, 1, 1); }
static void tile_6(const tile *t) { run_tile(t, 6, 1, 1); }
static void wide_tile_1(const tile *t) { run_tile(t, 1, MAX_TILE_PANELS, 1); }
static void wide_tile_1_of_3(const tile *t) { run_tile(t, 1, 3, 1); }
static void wide_tile_1_of_2(const tile *t) { run_tile(t, 1, 2, 1); }
static void wide_tile_2(const tile *t) { run_tile(t, 2, 2, 1); }
static void wide_tile_3(const tile *t) { run_tile(t, 3, 2, 1); }
/* A is [k][TILE_ROWS], at a[0]. */
static void packed_tile(const tile *t) { run_tile(t, TILE_ROWS, 1, TILE_ROWS); }

static const tile_loop tiles[] = {NULL, tile_1, tile_2, tile_3, tile_4, tile_5, tile_6};
/* By rows and panels. */
static const tile_loop wide_tiles[][MAX_TILE_PANELS + 1] = {
    [1] = {[2] = wide_tile_1_of_2, wide_tile_1_of_3, wide_tile_1},
    [2] = {[2] = wide_tile_2},
    [3] = {[2] = wide_tile_3}};

/* Runs a tile of which only `rows` x `cols` exists in C. */
static void edge_tile(tile_loop loop, tile t, size_t rows, size_t cols) {
    real buffer[TILE_ROWS][PANEL_COLS] = {{0}};
    char *const *c = t.c, *buffer_rows[TILE_ROWS];
    size_t offset = t.c_offset;
    for (size_t i = 0; i < TILE_ROWS; i++)
        buffer_rows[i] = (char *)buffer[i];
    for (size_t i = 0; i < rows && (t.mode == FROM_C || t.mode == ADD_TO_C); i++)
        memcpy(buffer[i], (real *)c[i] + offset, cols * sizeof(real));
    t.c = buffer_rows;
    t.c_offset = 0;
    loop(&t);
    for (size_t i = 0; i < rows; i++)
        memcpy((real *)c[i] + offset, buffer[i], cols * sizeof(real));
}

static void product_block(const tc_product *p, size_t first_row, size_t rows, size_t k,
                          size_t depth) {
    tile t = {
        .a_offset = p->a_offset + k, .depth = depth, .panel_size = p->panel_depth * PANEL_COLS};
    t.mode = k || p->accumulate ? FROM_C : p->bias ? FROM_BIAS : FROM_ZERO;
    /* Tiles of even height: 16 rows are 6 + 5 + 5, since a short tile cannot fill the FMA units. */
    size_t num_tiles = tc_ceil_div(rows, TILE_ROWS), height = rows / num_tiles;
    size_t num_taller = rows % num_tiles;
    size_t most_panels = rows > 3 ? 1 : rows == 1 ? MAX_TILE_PANELS : 2;
    for (size_t col = 0; col < p->cols;) {
        size_t left = p->cols - col;
        t.a = p->a + first_row;
        t.c = p->c + first_row;
        t.c_offset = p->c_offset + col;
        t.b = (const real *)p->panels + col * p->panel_depth + k * PANEL_COLS;
        t.bias = p->bias ? (const real *)p->bias + col : NULL;
        size_t panels = TC_MIN(most_panels, left / PANEL_COLS);
        if (panels == MAX_TILE_PANELS && left / PANEL_COLS == panels + 1)
            panels--; /* which leaves no panel alone */
        if (panels > 1) {
            wide_tiles[rows][panels](&t);
            col += panels * PANEL_COLS;
            continue;
        }
        uintptr_t next = (uintptr_t)t.b + t.panel_size * sizeof(real);
        for (size_t i = 0; i < num_tiles; i++) {
            size_t tile_rows = height + (i < num_taller);
            /* The last two tiles each fetch half of the next panel. */
            t.upcoming = next + (i + 1 == num_tiles ? depth * PANEL_COLS * sizeof(real) / 2 : 0);
            if (left >= PANEL_COLS)
                tiles[tile_rows](&t);
            else
                edge_tile(tiles[tile_rows], t, tile_rows, left);
            t.a += tile_rows;
            t.c += tile_rows;
        }
        col += PANEL_COLS;
    }
}

static void product(const tc_product *p) {
    if (!p->rows)
        return;
    /* A single tile uses each value of B once, so blocking would only break up its stream. */
    if (p->rows <= TILE_ROWS) {
        product_block(p, 0, p->rows, 0, p->depth);
        return;
    }
    size_t row_step = tc_ceil_div(p->rows, tc_ceil_div(p->rows, BLOCK_ROWS));
    size_t depth_blocks = (p->depth + BLOCK_DEPTH / 2) / BLOCK_DEPTH;
    size_t depth_step = tc_ceil_div(p->depth, TC_MAX(1, depth_blocks));
    for (size_t row = 0; row < p->rows; row += row_step) {
        size_t k = 0;
        do {
            product_block(p, row, TC_MIN(row_step, p->rows - row), k,
                          TC_MIN(depth_step, p->depth - k));
            k += depth_step;
        } while (k < p->depth);
    }
}

/* An outer sum packs both sides, since it sums over their rows. The depth of a block sets the order
 * of addition, so it is the same for every shape and team. */
#define OUTER_DEPTH 256
#define OUTER_ROWS (1056 / sizeof(real))
#define OUTER_COLS (2048 / sizeof(real))
/* One spare line keeps the panels from all starting in the same cache set. */
#define OUTER_PANEL_SIZE (OUTER_DEPTH * PANEL_COLS + TC_LINE_BYTES / sizeof(real))
#define OUTER_TILE_SIZE (OUTER_DEPTH * TILE_ROWS + TC_LINE_BYTES / sizeof(real))
#define OUTER_A_SIZE (OUTER_ROWS / TILE_ROWS * OUTER_TILE_SIZE)

_Static_assert((OUTER_A_SIZE + OUTER_COLS / PANEL_COLS * OUTER_PANEL_SIZE) * sizeof(real) <=
                   TC_OUTER_SCRATCH_BYTES,
               "both packed blocks fit in the scratch");

/* GCC would move a memcpy of this size in half vectors. */
TC_INLINE void copy_strip(real *to, const real *from, const size_t width) {
    if (width != PANEL_COLS) {
        memcpy(to, from, width * sizeof(real));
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
    const size_t whole = cols - cols % width;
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

static void add_column_sums(real *sums, const real *panels, size_t count, size_t cols) {
    for (size_t col = 0; col < cols; col += PANEL_COLS, panels += OUTER_PANEL_SIZE) {
        vec low = splat(0), high = splat(0);
        for (size_t r = 0; r < count; r++) {
            low += load(panels + r * PANEL_COLS);
            high += load(panels + r * PANEL_COLS + LANES);
        }
        for (size_t j = 0; j < TC_MIN(PANEL_COLS, cols - col); j++)
            sums[col + j] += j < LANES ? low[j] : high[j - LANES];
    }
}

static void outer_block(const tc_outer_sum *s, tile t, real *a, size_t first_row, size_t rows,
                        size_t first_col, size_t cols) {
    const real *panels = t.b;
    for (size_t row = 0; row < rows; row += TILE_ROWS, a += OUTER_TILE_SIZE) {
        size_t tile_rows = TC_MIN(TILE_ROWS, rows - row);
        char *a_rows[1] = {(char *)a}, *c_rows[TILE_ROWS];
        for (size_t i = 0; i < tile_rows; i++)
            c_rows[i] = s->c + (first_row + row + i) * s->c_row_bytes;
        t.a = a_rows;
        t.c = c_rows;
        t.upcoming = (uintptr_t)(a + OUTER_TILE_SIZE);
        t.b = panels;
        for (size_t col = 0; col < cols; col += PANEL_COLS, t.b += OUTER_PANEL_SIZE) {
            t.c_offset = first_col + col;
            if (tile_rows == TILE_ROWS && cols - col >= PANEL_COLS)
                packed_tile(&t);
            else
                edge_tile(packed_tile, t, tile_rows, TC_MIN(PANEL_COLS, cols - col));
        }
    }
}

static void outer_sum(const tc_outer_sum *s) {
    real *a = s->scratch, *b = a + OUTER_A_SIZE;
    if (s->b_sums && !s->accumulate)
        memset(s->b_sums, 0, s->cols * sizeof(real));
    for (size_t col = 0; col < s->cols; col += OUTER_COLS) {
        size_t cols = TC_MIN(OUTER_COLS, s->cols - col), r = 0;
        do {
            tile t = {.depth = TC_MIN(OUTER_DEPTH, s->count - r), .b = b};
            t.mode = r || s->accumulate ? ADD_TO_C : FROM_ZERO;
            pack_strips(b, OUTER_PANEL_SIZE, PANEL_COLS, s->b + r, t.depth, s->b_offset + col,
                        cols);
            if (s->b_sums)
                add_column_sums((real *)s->b_sums + col, b, t.depth, cols);
            for (size_t row = 0; row < s->rows; row += OUTER_ROWS) {
                size_t rows = TC_MIN(OUTER_ROWS, s->rows - row);
                pack_strips(a, OUTER_TILE_SIZE, TILE_ROWS, s->a + r, t.depth, s->a_offset + row,
                            rows);
                outer_block(s, t, a, row, rows, col, cols);
            }
            r += OUTER_DEPTH;
        } while (r < s->count);
    }
}
