/* Matrix products over the rows of a sequence. Threads share out tiles of the result and never the
 * summed dimension, so the bits do not depend on the team. */
#ifndef TC_MATMUL_H
#define TC_MATMUL_H

#include "scratch.h"
#include "simd/loops.h"
#include "system/pool.h"

/* A (time, batch, features) view whose features are contiguous and aligned. Strides are bytes. */
typedef struct tc_sequence {
    char *data;
    ptrdiff_t step, row;
    /* If this is not NULL, the sequence is ragged, like PyTorch's packed ones. It stores only the
     * active rows, which are the first of each step, and this has the index of each step's first
     * row. */
    const ptrdiff_t *first_rows;
} tc_sequence;

static inline char *tc_row_at(const tc_sequence *s, size_t step, size_t row) {
    const ptrdiff_t start =
        s->first_rows ? s->first_rows[step] * s->row : (ptrdiff_t)step * s->step;
    return s->data + start + (ptrdiff_t)row * s->row;
}

static inline tc_sequence tc_from_step(tc_sequence s, size_t step) {
    if (s.first_rows)
        s.first_rows += step;
    else if (s.data)
        s.data += (ptrdiff_t)step * s.step;
    return s;
}

/* Which rows take part. The others are neither read nor written. */
typedef struct tc_rows {
    size_t steps, batch, itemsize;
    const unsigned char *active; /* [step][row], or NULL for all */
    bool flush_denormals;
} tc_rows;

/* The width of a panel. A packed matrix has `depth` rows, and `cols` rounded up to this. */
size_t tc_panel_cols(size_t itemsize);

/* Packs a matrix of `depth` by `cols`, whose strides `row` and `col` are in bytes, into panels. */
void tc_pack_matrix(const tc_team *team, size_t itemsize, void *panels, const char *matrix,
                    ptrdiff_t row, ptrdiff_t col, size_t depth, size_t cols);

/* How many multiply-adds of floats take as long as `products` of them in this format. */
static inline size_t tc_cost_of(size_t products, tc_format format) {
    return format == TC_INT8_WEIGHTS    ? products / 4
           : format == TC_INT16_WEIGHTS ? products / 2
                                        : products;
}

static inline void tc_multiply(const tc_product *p, tc_format format, size_t itemsize) {
    (format == TC_PLAIN_WEIGHTS ? tc_real(itemsize)->product : tc_narrow[format]->product)(p);
}

/* A product with the format of its weights, and the activation that follows it. */
typedef struct tc_dense {
    tc_product product;
    tc_format format; /* of B; for integers, the rows of A are quantized first */
    tc_activation activation;
    tc_scratch *scratch; /* or NULL */
} tc_dense;

/* A matrix to be packed, with strides in bytes. A narrow one must be contiguous, and `itemsize` is
 * then that of its bias, inputs and results. Only integers have `scales`, and `bias` may be
 * NULL. */
typedef struct tc_matrix {
    tc_format format;
    size_t itemsize, depth, cols;
    const char *data;
    ptrdiff_t row, col;
    const float *scales;
    const void *bias;
} tc_matrix;

size_t tc_packed_bytes(const tc_matrix *matrix);
/* `packed` must have tc_packed_bytes of room, and start a cache line. */
tc_dense tc_pack_dense(const tc_team *team, const tc_matrix *matrix, char *packed);

/* c = activation(a @ B + bias) in the active rows. `dense` gives all but the rows. */
tc_status tc_matmul(const tc_team *team, const tc_rows *rows, tc_sequence a, tc_sequence c,
                    tc_dense dense);
/* Sums the outer products of the active rows of `a` and `b`. `sum` gives all but the rows. Scratch
 * memory comes from `place`. */
tc_status tc_outer_sums(const tc_team *team, const tc_place *place, const tc_rows *rows,
                        tc_sequence a, tc_sequence b, tc_outer_sum sum);

#endif
