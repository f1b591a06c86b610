/* Declares the serial loops, which are compiled once for each instruction set and reached through
 * one table. None of them starts a thread or allocates. */
#ifndef TC_LOOPS_H
#define TC_LOOPS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "towercore.h"

#define TC_LINE_BYTES 64
#define TC_MIN(a, b) ((a) < (b) ? (a) : (b))
#define TC_MAX(a, b) ((a) > (b) ? (a) : (b))

static inline size_t tc_ceil_div(size_t a, size_t b) { return a / b + (a % b != 0); }

/* The start of share `share` when `total` is cut into `num_shares` even ones. */
static inline size_t tc_share_start(size_t total, size_t share, size_t num_shares) {
    return total / num_shares * share + total % num_shares * share / num_shares;
}

static inline ptrdiff_t tc_abs(ptrdiff_t x) { return x < 0 ? -x : x; }

/* A 2-D copy of `size`-byte elements, with strides in bytes. Its two sides do not overlap. */
typedef struct tc_block {
    char *dst;
    const char *src;
    ptrdiff_t dst_row, dst_col, src_row, src_col;
    size_t rows, cols, size;
    int swap_bytes;
    bool stream;
} tc_block;

/* One axis of a copy, with its stride on each side in bytes. */
typedef struct tc_axis {
    ptrdiff_t extent, dst, src;
} tc_axis;

#define TC_MAX_GROUPED_AXES 8

/* Some positions along a group of axes, which are counted as one with the first axis fastest. */
typedef struct tc_span_of_axes {
    const tc_axis *axes;
    int num_axes;
    size_t first, count;
} tc_span_of_axes;

/* A transposing copy of items that are smaller than a cache line. The axes of `rows` are contiguous
 * in the source, and those of `cols` in the destination. */
typedef struct tc_transposition {
    char *dst;
    const char *src;
    size_t size;
    tc_span_of_axes rows, cols;
    bool stream;
} tc_transposition;

/* A transposing tc_block of up to this size is transposed in registers, with no buffer between. */
#define TC_SMALL_BLOCK_BYTES (16 << 10)

/* How many rows a transposition takes at once: enough to read the source in runs of several lines,
 * and few enough that the pages of the destination stay in the TLB. */
static inline size_t tc_band_rows(size_t size) { return TC_MIN(256, 1024 / size); }

/* Rows [begin, end) of a contiguous matrix, and the contiguous parts that share out its columns. */
typedef struct tc_columns {
    char *whole;
    char *const *parts;
    const size_t *part_bytes; /* of one row */
    size_t num_parts, row_bytes, begin, end;
    bool stream;
} tc_columns;

/* Runs of this length are mostly whole cache lines, which can be streamed as they are. */
#define TC_NARROW_BYTES 1024

/* `stream` asks for stores that go past the cache; `fence` must follow before others read them. */
typedef struct tc_copy_loops {
    void (*run)(char *dst, const char *src, size_t bytes, bool stream);
    void (*block)(const tc_block *block);
    void (*transpose)(const tc_transposition *transposition);
    void (*split)(const tc_columns *columns);
    void (*join)(const tc_columns *columns);
    void (*fence)(void);
} tc_copy_loops;

/* Elementwise over `n` aligned values. `dst` may be the very same memory as an input. */
typedef void (*tc_combine)(void *dst, const void *a, const void *b, size_t n);
typedef void (*tc_by_number)(void *dst, const void *a, double number, size_t n);
typedef void (*tc_convert)(void *dst, const void *a, size_t n);

/* An operation that has no meaning for the dtype is NULL. */
typedef struct tc_reduce_loops {
    size_t itemsize, alignment;
    tc_combine add, min, max, multiply;
    tc_by_number scale, divide;
    tc_convert widen;  /* half types to float32; integers and bools to float64 */
    tc_convert narrow; /* half types from float32 */
    /* Writes a + b to two places. Half types have it too, and round once. */
    void (*add_twice)(void *dst, void *twin, const void *a, const void *b, size_t n);
} tc_reduce_loops;

/* c[r][:cols] = (itself, the bias, or 0) + a[r][:depth] @ B, for rows given by their addresses.
 * Each result is summed in order of depth, so its bits do not depend on how work is tiled. */
typedef struct tc_product {
    char *const *a, *const *c;
    size_t a_offset, c_offset; /* in values, added to every row */
    size_t rows, depth, cols;
    const void *panels; /* B, from `pack` */
    size_t panel_depth; /* the depth that B was packed with */
    const void *bias;   /* padded to whole panels, or NULL */
    bool accumulate;
    const void *upcoming; /* the panels that the next product starts with, or NULL */
    /* If this is not 0, B is not packed: B[k][j] is at `k * depth_step + j * panel_depth`, and one
     * of those two steps is 1. With few rows, the terms are then added in another order. */
    size_t depth_step;
    size_t padding;    /* the last columns, which an unpacked B lacks */
    const char *coded; /* A as `quantize` wrote it, which a product of integers reads instead */
} tc_product;

/* How the B of a product is stored. With all but the first, A and C are float32. */
typedef enum tc_format {
    TC_PLAIN_WEIGHTS,
    TC_FLOAT16_WEIGHTS,
    TC_INT16_WEIGHTS, /* Integers have a float32 scale for each column. */
    TC_INT8_WEIGHTS,
    TC_NUM_FORMATS
} tc_format;

/* The loops of products with narrow weights. The width of their panels divides that of float32
 * panels, so both can use the same padding. */
typedef struct tc_narrow_loops {
    /* B[k][j] is item `k * row + j` of `b`. Columns up to `padded_cols` are filled with zeros. */
    void (*pack)(void *panels, const void *b, size_t row, const float *scales, size_t depth,
                 size_t cols, size_t padded_cols);
    /* For integers, it takes all of B's depth, and accumulates only into whole panels. */
    void (*product)(const tc_product *product);
    /* These two are only for integers. Each row of float32 is quantized by itself, from the value
     * at `offset` on, into whole cache lines. */
    size_t (*row_bytes)(size_t depth);
    void (*quantize)(char *coded, char *const *rows, size_t offset, size_t count, size_t depth);
} tc_narrow_loops;

/* The sums of a deeper product of integers could overflow. */
#define TC_MAX_INTEGER_DEPTH 65536

static inline bool tc_is_integer(tc_format format) { return format >= TC_INT16_WEIGHTS; }

static inline size_t tc_weight_size(tc_format format, size_t itemsize) {
    return format == TC_PLAIN_WEIGHTS ? itemsize : format == TC_INT8_WEIGHTS ? 1 : 2;
}

/* The room that a packed column takes, counted in values of A. A column of integers also holds its
 * scale and the sum of its weights. */
static inline size_t tc_column_size(tc_format format, size_t depth) {
    if (format == TC_PLAIN_WEIGHTS)
        return depth;
    return (depth * tc_weight_size(format, 0) + 3) / 4 + (tc_is_integer(format) ? 2 : 0);
}

/* c[i][j] = sum over r of a[r][i] * b[r][j], and b_sums[j] = sum over r of b[r][j]. */
typedef struct tc_outer_sum {
    char *const *a, *const *b;
    size_t a_offset, b_offset; /* in values, added to every row */
    size_t count, rows, cols;
    char *c;
    size_t c_row_bytes;
    void *b_sums;  /* or NULL */
    void *scratch; /* TC_OUTER_SCRATCH_BYTES, aligned to a cache line */
    bool accumulate;
    /* If `gate_stride` is not 0, b consists of gates of `gate_cols` columns, which are padded to
     * whole panels and start that far apart. `c` and `b_sums` have no padding, and their first
     * column belongs to column 0 of b, whatever `b_offset` is. */
    size_t gate_cols, gate_stride;
} tc_outer_sum;

#define TC_OUTER_SCRATCH_BYTES ((size_t)384 << 10)

/* One batch row of one time step, from some unit on. The loops round `units` up to whole vectors.
 * Gates lie `stride` values apart in `gates`, `deltas` and `peepholes`. cells_typed.h has the
 * equations. */
typedef struct tc_cell_row {
    size_t units, stride;
    void *gates, *deltas;
    const void *h_in, *c_in, *peepholes;
    void *h, *c;    /* the new state, or going backward, its gradient */
    double clip;    /* of c; infinity for none */
    bool uses_relu; /* in place of tanh */
} tc_cell_row;

typedef enum tc_cell_formula {
    TC_BASIC_FORWARD,
    TC_BASIC_BACKWARD,
    TC_LSTM_FORWARD,
    TC_LSTM_BACKWARD,
    TC_GRU_AFTER_FORWARD,
    TC_GRU_AFTER_BACKWARD,
    TC_GRU_RESET_FORWARD,
    TC_GRU_RESET_BACKWARD,
    TC_GRU_BLEND_FORWARD,
    TC_GRU_BLEND_BACKWARD,
    TC_NUM_CELL_FORMULAS
} tc_cell_formula;

typedef enum tc_activation { TC_NO_ACTIVATION, TC_RELU, TC_TANH, TC_SIGMOID } tc_activation;

/* An optimizer's coefficients. SGD adds `decay` times a weight to its scaled gradient, and Adam
 * takes that much off the weight itself. */
typedef struct tc_update_rule {
    double gradient_scale, rate, decay, beta1, beta2, epsilon, second_scale;
} tc_update_rule;

/* One parameter's step, from old values to new ones, which overlap nothing. SGD has no second
 * moment, and has a first only with momentum. */
typedef struct tc_update {
    const void *gradient, *weights, *first, *second;
    void *new_weights, *new_first, *new_second;
    tc_update_rule rule;
} tc_update;

/* The loops of one floating-point type. */
typedef struct tc_real_loops {
    size_t itemsize, panel_cols;
    /* B[k][j] is at `b + k * row + j * col`. Panels are [panel][k][panel_cols], padded with 0. */
    void (*pack)(void *panels, const char *b, ptrdiff_t row, ptrdiff_t col, size_t depth,
                 size_t cols);
    void (*product)(const tc_product *product);
    void (*outer_sum)(const tc_outer_sum *sum);
    void (*cell[TC_NUM_CELL_FORMULAS])(const tc_cell_row *row);
    void (*activate)(void *x, size_t n, tc_activation activation); /* in place */
    void (*clip)(void *dst, const void *x, double limit, size_t n);
    void (*clip_backward)(void *dst, const void *gradient, const void *x, double limit, size_t n);
    /* Returns -log softmax(logits)[label], and writes its gradient times `scale`. */
    double (*cross_entropy)(void *gradient, const void *logits, size_t n, size_t label,
                            double scale);
    double (*sum_squares)(const void *x, size_t n);
    void (*update)(const tc_update *update, size_t begin, size_t end);
} tc_real_loops;

/* Saved streams hold these numbers, so new functions go at the end. */
typedef enum tc_function {
    TC_A_PLUS_B,
    TC_A_MINUS_B,
    TC_A_TIMES_B,
    TC_A_OVER_B,
    TC_A_TO_THE_B,
    TC_LESSER,
    TC_GREATER,
    TC_A_EXCEEDS_B, /* 1 or 0 */
    TC_B_WHERE_A,   /* and 0 where a is 0 */
    TC_B_UNLESS_A,
    TC_LEAKY_RELU, /* b is the slope below 0 */
    TC_ELU,        /* b is the limit's magnitude */
    TC_ABS_OF_A,
    TC_ROOT_OF_A,
    TC_EXP_OF_A,
    TC_LOG_OF_A,
    TC_ERF_OF_A,
    TC_SIGMOID_OF_A,
    TC_TANH_OF_A,
    TC_NUM_FUNCTIONS
} tc_function;

/* c[i] = function(a[i * a_step], b[i * b_step]), with steps of 0 or 1. `c` overlaps neither. */
typedef struct tc_mapping {
    tc_function function;
    float *c;
    const float *a, *b;
    size_t size, a_step, b_step;
} tc_mapping;

/* c[r][i] is the sum, or the maximum, over k of a[table[r][k] + i], for i below `width`. A negative
 * entry is left out. Any `weights`, [r * weight_step][k][i], multiply the terms of a sum. */
typedef struct tc_taps {
    const int32_t *table;
    size_t rows, taps, width, weight_step;
    bool is_maximum;
} tc_taps;

typedef struct tc_elementwise_loops {
    void (*map)(const tc_mapping *mapping);
    void (*fold)(const tc_taps *taps, float *c, const float *a, const float *weights);
} tc_elementwise_loops;

typedef struct tc_loops {
    const char *isa;
    const tc_copy_loops *copy;
    /* A transposition in the widest vectors, which `copy` may avoid. They are faster only with
     * streaming stores. */
    void (*wide_transpose)(const tc_transposition *transposition);
    const tc_reduce_loops *reduce; /* indexed by tc_dtype */
    const tc_real_loops *float32, *float64;
    const tc_narrow_loops *float16;
    const tc_elementwise_loops *elementwise;
} tc_loops;

/* The table in use: the best that this CPU runs, until tc_select_isa chooses another. */
extern const tc_loops *tc_active;

/* The loops of each narrow format that go with that table. Those of integers use VNNI, if the CPU
 * has it at that width. */
extern const tc_narrow_loops *tc_narrow[TC_NUM_FORMATS];

/* The size of one core's second-level cache. */
extern size_t tc_l2_bytes;

/* The names of the instruction sets that this CPU runs, best first, and then NULL. */
const char *tc_available_isa(size_t index);

/* False if this CPU does not run `isa`. No kernel may be running. */
bool tc_select_isa(const char *isa);

static inline const tc_real_loops *tc_real(size_t itemsize) {
    return itemsize == sizeof(float) ? tc_active->float32 : tc_active->float64;
}

static inline const tc_reduce_loops *tc_real_reduce(size_t itemsize) {
    return &tc_active->reduce[itemsize == sizeof(float) ? TC_FLOAT32 : TC_FLOAT64];
}

#endif
