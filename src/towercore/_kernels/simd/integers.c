/* Matrix products of integers of WEIGHT_BITS, which is 8 or 16, with exact sums in 32 bits.
 *
 * The rows of A are quantized to integers, called codes. A row stands for scale * (code - zero),
 * and a column of B for its own scale times its weights. The build names one header of dot/ in
 * TC_DOT_HEADER, which defines these for both values of WEIGHT_BITS:
 *
 *   TC_DOT         the end of the name of this file's table of loops
 *   code           the type in which a code is stored; GROUP of them fill a lane of `ints`
 *   load_weights   loads GROUP weights for each lane, in the form that `dot` takes
 *   dot            adds to each lane the GROUP products of its codes and weights */
#include <float.h>

#define REAL_BITS 32
#include "real.h"

typedef int32_t ints __attribute__((vector_size(TC_VECTOR_BYTES)));

#if WEIGHT_BITS == 8
typedef int8_t weight;
#define FORMAT TC_INT8_WEIGHTS
#define TABLE TC_PASTE(tc_int8, TC_DOT)
#else
typedef int16_t weight;
#define FORMAT TC_INT16_WEIGHTS
#define TABLE TC_PASTE(tc_int16, TC_DOT)
#endif

#include TC_DOT_HEADER

#define GROUP (sizeof(int32_t) / sizeof(code))
#define PANEL_COLS (2 * LANES)
#define MAX_TILE_PANELS 4
#define TILE_PANELS(rows) TC_MIN(MAX_TILE_PANELS, TC_TILE_SUMS / 2 / (rows))
/* This many rows of codes stay in the cache while all of B is read. */
#define BLOCK_ROWS 96

typedef struct panel {
    float scales[PANEL_COLS];
    int32_t sums[PANEL_COLS]; /* of each column's weights, which a row's zero multiplies */
    weight weights[];         /* [depth / GROUP][PANEL_COLS][GROUP] */
} panel;

typedef struct coded_row {
    float scale;
    int32_t zero;
    code codes[];
} coded_row;

static size_t row_bytes(size_t depth) {
    return tc_ceil_div(sizeof(coded_row) + tc_ceil_div(depth, GROUP) * sizeof(int32_t),
                       TC_LINE_BYTES) *
           TC_LINE_BYTES;
}

static void pack(void *panels, const void *b, size_t row, const float *scales, size_t depth,
                 size_t cols, size_t padded_cols) {
    const size_t column_bytes = tc_column_size(FORMAT, depth) * sizeof(float);
    memset(panels, 0, padded_cols * column_bytes);
    for (size_t first = 0; first < cols; first += PANEL_COLS) {
        panel *p = (panel *)((char *)panels + first * column_bytes);
        const size_t width = TC_MIN(PANEL_COLS, cols - first);
        memcpy(p->scales, scales + first, width * sizeof *scales);
        for (size_t k = 0; k < depth; k++) {
            weight *to = p->weights + k / GROUP * GROUP * PANEL_COLS + k % GROUP;
            for (size_t j = 0; j < width; j++)
                p->sums[j] += to[j * GROUP] = ((const weight *)b)[k * row + first + j];
        }
    }
}

/* Writes a row's scale, and returns whether its codes are still to be written. A row that is too
 * small for a scale counts as zeros, and one that is not finite as NaN. */
static bool begin_row(coded_row *row, float scale, size_t depth) {
    const size_t groups = tc_ceil_div(depth, GROUP);
    if (!(scale >= FLT_MIN && scale <= FLT_MAX)) {
        memset(row, 0, sizeof *row + groups * sizeof(int32_t));
        row->scale = scale < FLT_MIN ? 0 : NAN;
        return false;
    }
    *row = (coded_row){scale, 0};
    memset(row->codes + (groups - 1) * GROUP, 0, sizeof(int32_t));
    return true;
}

#if WEIGHT_BITS == 8
/* The codes, from 0 to 255, span the row's values and zero, so that zero is represented exactly. */
static void quantize_row(coded_row *restrict row, const float *restrict x, size_t depth) {
    /* As signed integers the bits of positive floats keep their order, and as unsigned ones those
     * of negative floats do. Infinities and NaN come last in both. */
    int32_t high_bits = 0;
    uint32_t low_bits = 0x80000000;
    for (size_t k = 0; k < depth; k++) {
        uint32_t bits;
        memcpy(&bits, x + k, sizeof bits);
        high_bits = TC_MAX(high_bits, (int32_t)bits);
        low_bits = TC_MAX(low_bits, bits);
    }
    float high, low;
    memcpy(&high, &high_bits, sizeof high);
    memcpy(&low, &low_bits, sizeof low);
    const float scale = high * (1.f / 255) - low * (1.f / 255);
    if (!begin_row(row, scale, depth))
        return;
    const float inverse = 1 / scale;
    row->zero = (int32_t)(0.5f - low * inverse);
    const float offset = (float)row->zero + 0.5f;
    for (size_t k = 0; k < depth; k++) {
        const int32_t rounded = (int32_t)(x[k] * inverse + offset);
        row->codes[k] = (code)TC_MIN(rounded, 255);
    }
}
#else
/* The codes have an L2 norm of at most 46,340, as a column of weights has, so no sum of their
 * products passes 2^31. Rounding can add half the root of `depth` to a norm. */
static void quantize_row(coded_row *restrict row, const float *restrict x, size_t depth) {
    int32_t largest_bits = 0; /* Infinities and NaN come last in this order. */
    for (size_t k = 0; k < depth; k++) {
        int32_t bits;
        memcpy(&bits, x + k, sizeof bits);
        largest_bits = TC_MAX(largest_bits, bits & INT32_MAX);
    }
    float largest;
    memcpy(&largest, &largest_bits, sizeof largest);
    if (!begin_row(row, largest * (1.f / 32767), depth))
        return;
    /* In units of the largest value, no square overflows. A sixteenth keeps the inverse normal. */
    const float unit = 1 / (largest * 0x1p-4f);
    vec squares = {0};
    float sum = 0;
    size_t k = 0;
    for (; k + LANES <= depth; k += LANES)
        squares = madd(load(x + k) * unit, load(x + k) * unit, squares);
    for (; k < depth; k++)
        sum += x[k] * unit * (x[k] * unit);
    for (size_t lane = 0; lane < LANES; lane++)
        sum += squares[lane];
    /* The margin of a thousandth covers the rounding of that sum. */
    const float most_norm = (46340 - SQRT((float)depth) / 2) * 0.999f;
    row->scale *= TC_MAX(1, SQRT(sum) * (0x1p-4f * 32767) / most_norm);
    const float inverse = 1 / row->scale, shifter = 0x1.8p23f; /* Adding it rounds to an integer. */
    for (k = 0; k < depth; k++)
        row->codes[k] = (code)(int32_t)(x[k] * inverse + shifter - shifter);
}
#endif

static void quantize(char *coded, char *const *rows, size_t offset, size_t count, size_t depth) {
    for (size_t i = 0; i < count; i++, coded += row_bytes(depth))
        quantize_row((coded_row *)coded, (const float *)rows[i] + offset, depth);
}

typedef struct tile {
    const char *a, *b;
    char *const *c;
    const float *bias;
    size_t row_bytes, panel_bytes, groups, c_offset;
    bool accumulate;
} tile;

typedef ints tile_sums[TC_TILE_ROWS][2 * MAX_TILE_PANELS];

TC_INLINE void store_sums(const tile *t, tile_sums sums, const int rows, const int panels) {
    static const float zeros[MAX_TILE_PANELS * PANEL_COLS];
    TC_UNROLL
    for (int i = 0; i < rows; i++) {
        const coded_row *row = (const coded_row *)(t->a + i * t->row_bytes);
        const ints zero = (WEIGHT_BITS == 8 ? row->zero : 0) - (ints){0};
        const vec scale = splat(row->scale);
        float *c = (float *)t->c[i] + t->c_offset;
        const float *start = t->accumulate ? c : t->bias ? t->bias : zeros;
        TC_UNROLL
        for (int j = 0; j < 2 * panels; j++) {
            const panel *p = (const panel *)(t->b + j / 2 * t->panel_bytes);
            const ints sum = sums[i][j] - zero * (ints) * (const tc_bytes *)&p->sums[j % 2 * LANES];
            store(c + j * LANES,
                  madd(__builtin_convertvector(sum, vec) * load(p->scales + j % 2 * LANES), scale,
                       load(start + j * LANES)));
        }
    }
}

TC_INLINE void run_tile(const tile *given, const int rows, const int panels) {
    const tile t = *given;
    tile_sums sums;
    TC_UNROLL
    for (int i = 0; i < rows; i++) {
        TC_UNROLL
        for (int j = 0; j < 2 * panels; j++)
            sums[i][j] = (ints){0};
    }
    const size_t vector_bytes = LANES * GROUP * sizeof(weight);
    const char *a = t.a + sizeof(coded_row), *b = t.b + sizeof(panel);
    for (size_t k = 0; k < t.groups; k++, a += sizeof(int32_t), b += 2 * vector_bytes) {
        ints left[TC_TILE_ROWS], right[2 * MAX_TILE_PANELS];
        /* The operand with fewer vectors is held in registers, while the other is loaded. */
        const int held_rows = rows < 2 * panels ? rows : 0;
        int32_t codes;
        TC_UNROLL
        for (int i = 0; i < held_rows; i++) {
            memcpy(&codes, a + i * t.row_bytes, sizeof codes);
            left[i] = codes - (ints){0};
        }
        TC_UNROLL
        for (int j = 0; j < 2 * panels; j++) {
            right[j] = load_weights(b + j / 2 * t.panel_bytes + j % 2 * vector_bytes);
            TC_UNROLL
            for (int i = 0; i < held_rows; i++)
                sums[i][j] = dot(sums[i][j], left[i], right[j]);
        }
        TC_UNROLL
        for (int i = held_rows; i < rows; i++) {
            memcpy(&codes, a + i * t.row_bytes, sizeof codes);
            TC_UNROLL
            for (int j = 0; j < 2 * panels; j++)
                sums[i][j] = dot(sums[i][j], codes - (ints){0}, right[j]);
        }
    }
    store_sums(&t, sums, rows, panels);
}

TC_INLINE void run_tile_of(const tile *t, const int rows, size_t panels) {
    if (TILE_PANELS(rows) >= 4 && panels == 4)
        run_tile(t, rows, 4);
    else if (TILE_PANELS(rows) >= 2 && panels == 2)
        run_tile(t, rows, 2);
    else
        run_tile(t, rows, 1);
}

static void tile_1(const tile *t, size_t panels) { run_tile_of(t, 1, panels); }
static void tile_2(const tile *t, size_t panels) { run_tile_of(t, 2, panels); }
static void tile_3(const tile *t, size_t panels) { run_tile_of(t, 3, panels); }
static void tile_4(const tile *t, size_t panels) { run_tile_of(t, 4, panels); }
static void tile_5(const tile *t, size_t panels) { run_tile_of(t, 5, panels); }
static void tile_6(const tile *t, size_t panels) { run_tile_of(t, 6, panels); }

static void (*const tiles[])(const tile *, size_t) = {NULL,   tile_1, tile_2, tile_3,
                                                      tile_4, tile_5, tile_6};

/* Runs a tile of one panel, of which only `cols` columns exist in C. */
static void edge_tile(tile t, size_t rows, size_t cols) {
    float buffer[TC_TILE_ROWS][PANEL_COLS];
    char *const *c = t.c, *buffer_rows[TC_TILE_ROWS];
    const size_t offset = t.c_offset;
    for (size_t i = 0; i < TC_TILE_ROWS; i++)
        buffer_rows[i] = (char *)buffer[i];
    t.c = buffer_rows, t.c_offset = 0;
    tiles[rows](&t, 1);
    for (size_t i = 0; i < rows; i++)
        memcpy((float *)c[i] + offset, buffer[i], cols * sizeof(float));
}

/* Goes across B in strips of a tile's width, and down each strip with tiles of even height. */
static void product_block(const tc_product *p, size_t first_row, size_t rows) {
    const size_t column_bytes = tc_column_size(FORMAT, p->panel_depth) * sizeof(float);
    tile t = {.row_bytes = row_bytes(p->panel_depth),
              .panel_bytes = PANEL_COLS * column_bytes,
              .groups = tc_ceil_div(p->panel_depth, GROUP),
              .accumulate = p->accumulate};
    size_t num_tiles = 1, height = rows, num_taller = 0;
    if (rows > TC_TILE_ROWS) { /* Divisions would slow a small step down. */
        num_tiles = tc_ceil_div(rows, TC_TILE_ROWS);
        height = rows / num_tiles, num_taller = rows % num_tiles;
    }
    const size_t tallest = height + (num_taller != 0);
    for (size_t col = 0, panels = MAX_TILE_PANELS; col < p->cols; col += panels * PANEL_COLS) {
        const size_t left = p->cols - col;
        while (panels > 1 && (2 * panels * tallest > TC_TILE_SUMS || panels * PANEL_COLS > left))
            panels /= 2;
        t.a = p->coded + first_row * t.row_bytes;
        t.b = (const char *)p->panels + col * column_bytes;
        t.c = p->c + first_row;
        t.c_offset = p->c_offset + col;
        t.bias = p->bias ? (const float *)p->bias + col : NULL;
        for (size_t i = 0; i < num_tiles; i++) {
            const size_t tile_rows = height + (i < num_taller);
            if (left >= PANEL_COLS)
                tiles[tile_rows](&t, panels);
            else
                edge_tile(t, tile_rows, left);
            t.a += tile_rows * t.row_bytes;
            t.c += tile_rows;
        }
    }
}

static void product(const tc_product *p) {
    for (size_t row = 0; row < p->rows; row += BLOCK_ROWS)
        product_block(p, row, TC_MIN(BLOCK_ROWS, p->rows - row));
}

const tc_narrow_loops TABLE = {pack, product, row_bytes, quantize};
