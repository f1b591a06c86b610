/* Cuts the packing of a matrix, a product and a sum of outer products into chunks for a team. */
#include "matmul.h"

#include <stdlib.h>
#include <string.h>

#include "denormals.h"
#include "team.h"

/* Each chunk reads the whole of the other operand, so it needs about this many rows or columns to
 * be worth that. */
#define CHUNK_ROWS 96
#define CHUNK_COLS 256

size_t tc_panel_cols(size_t itemsize) { return tc_real(itemsize)->panel_cols; }

/* How many chunks to cut `extent` into, of which none should be under `least`. A few for each share
 * let a thread that is late or slow leave some to the others. */
static size_t count_chunks(tc_shares shares, size_t extent, size_t least) {
    const size_t count = (size_t)shares.count;
    return count == 1 ? 1 : count * TC_MAX(1, TC_MIN(8, extent / least / count));
}

/* Where a chunk of `cols` starts, in whole pairs of panels. */
static size_t panel_start(const tc_real_loops *loops, size_t cols, size_t chunk, size_t chunks) {
    const size_t unit =
        cols >= 4 * loops->panel_cols * chunks ? 2 * loops->panel_cols : loops->panel_cols;
    return TC_MIN(cols, tc_share_start(tc_ceil_div(cols, unit), chunk, chunks) * unit);
}

typedef struct pack_job {
    const tc_real_loops *loops;
    char *panels;
    const char *matrix;
    ptrdiff_t row, col;
    size_t depth, cols, chunks;
} pack_job;

static void pack_chunk(const void *argument, size_t chunk, int share) {
    const pack_job *j = argument;
    size_t first = panel_start(j->loops, j->cols, chunk, j->chunks);
    size_t cols = panel_start(j->loops, j->cols, chunk + 1, j->chunks) - first;
    (void)share;
    if (cols)
        j->loops->pack(j->panels + first * j->depth * j->loops->itemsize,
                       j->matrix + (ptrdiff_t)first * j->col, j->row, j->col, j->depth, cols);
}

void tc_pack_matrix(const tc_team *team, size_t itemsize, void *panels, const char *matrix,
                    ptrdiff_t row, ptrdiff_t col, size_t depth, size_t cols) {
    tc_shares shares = tc_share_out(team, depth * cols * itemsize, tc_tuning.bytes_per_thread);
    pack_job job = {
        tc_real(itemsize), panels, matrix, row, col, depth, cols, count_chunks(shares, cols, 128)};
    tc_run_chunks(shares, job.chunks, pack_chunk, &job);
}

static size_t padded_cols(const tc_matrix *m) {
    return tc_ceil_div(m->cols, tc_panel_cols(m->itemsize)) * tc_panel_cols(m->itemsize);
}

size_t tc_packed_bytes(const tc_matrix *m) {
    return (tc_column_size(m->format, m->depth) + 1) * padded_cols(m) * m->itemsize;
}

tc_dense tc_pack_dense(const tc_team *team, const tc_matrix *m, char *packed) {
    const size_t padded = padded_cols(m);
    char *bias = packed + tc_column_size(m->format, m->depth) * padded * m->itemsize;
    if (m->format == TC_PLAIN_WEIGHTS)
        tc_pack_matrix(team, m->itemsize, packed, m->data, m->row, m->col, m->depth, m->cols);
    else
        tc_narrow[m->format]->pack(packed, m->data, m->cols, m->scales, m->depth, m->cols, padded);
    memset(bias, 0, padded * m->itemsize);
    if (m->bias)
        memcpy(bias, m->bias, m->cols * m->itemsize);
    const tc_product product = {.depth = m->depth,
                                .cols = m->cols,
                                .panels = packed,
                                .panel_depth = m->depth,
                                .bias = m->bias ? bias : NULL};
    return (tc_dense){.product = product, .format = m->format};
}

/* Lists the addresses of the active rows of two sequences, in `scratch`. Those of the second start
 * at index `steps * batch`, and `more_bytes` are free after the list. Returns NULL if there is no
 * memory. */
static char **list_rows(const tc_rows *rows, tc_sequence a, tc_sequence b, size_t *count,
                        tc_scratch *scratch, size_t more_bytes) {
    size_t most = rows->steps * rows->batch;
    char **list = (char **)tc_reserve(scratch, 2 * most * sizeof *list + more_bytes);
    *count = 0;
    for (size_t t = 0; list && t < rows->steps; t++) {
        for (size_t r = 0; r < rows->batch; r++) {
            if (!rows->active || rows->active[t * rows->batch + r]) {
                list[*count] = tc_row_at(&a, t, r);
                list[most + (*count)++] = tc_row_at(&b, t, r);
            }
        }
    }
    return list;
}

typedef struct product_job {
    const tc_rows *rows;
    tc_dense dense;
    char *coded; /* for each share, a block of quantized rows */
    size_t coded_bytes;
    bool by_rows;
    size_t chunks;
} product_job;

static void multiply_integers(tc_product p, const tc_narrow_loops *loops, char *coded) {
    p.coded = coded;
    for (size_t left = p.rows; left; left -= p.rows, p.a += p.rows, p.c += p.rows) {
        p.rows = TC_MIN(left, CHUNK_ROWS);
        loops->quantize(coded, p.a, p.a_offset, p.rows, p.depth);
        loops->product(&p);
    }
}

static void product_chunk(const void *argument, size_t chunk, int share) {
    const product_job *j = argument;
    const tc_real_loops *loops = tc_real(j->rows->itemsize);
    const tc_format format = j->dense.format;
    tc_product p = j->dense.product;
    if (j->by_rows) {
        size_t first = tc_share_start(p.rows, chunk, j->chunks);
        p.rows = tc_share_start(p.rows, chunk + 1, j->chunks) - first;
        p.a += first;
        p.c += first;
        p.upcoming = p.panels;
    } else {
        const size_t column = tc_column_size(format, p.panel_depth);
        p.c_offset = panel_start(loops, p.cols, chunk, j->chunks);
        p.cols = panel_start(loops, p.cols, chunk + 1, j->chunks) - p.c_offset;
        if (!p.cols)
            return;
        p.panels = (const char *)p.panels + p.c_offset * column * loops->itemsize;
        p.bias = p.bias ? (const char *)p.bias + p.c_offset * loops->itemsize : NULL;
    }
    unsigned long mode = j->rows->flush_denormals ? tc_flush_denormals() : 0;
    if (tc_is_integer(format))
        multiply_integers(p, tc_narrow[format], j->coded + (size_t)share * j->coded_bytes);
    else
        tc_multiply(&p, format, loops->itemsize);
    for (size_t i = 0; j->dense.activation && i < p.rows; i++)
        loops->activate(p.c[i] + p.c_offset * loops->itemsize, p.cols, j->dense.activation);
    if (j->rows->flush_denormals)
        tc_restore_denormals(mode);
}

tc_status tc_matmul(const tc_team *team, const tc_rows *rows, tc_sequence a, tc_sequence c,
                    tc_dense dense) {
    const size_t most = rows->steps * rows->batch;
    product_job job = {.rows = rows, .dense = dense};
    tc_product *p = &job.dense.product;
    for (size_t i = 0; rows->active && i < most; i++)
        p->rows += rows->active[i] != 0;
    p->rows = rows->active ? p->rows : most;
    tc_shares shares = tc_share_out(team, tc_cost_of(p->rows * p->depth * p->cols, dense.format),
                                    tc_tuning.products_per_thread);
    if (tc_is_integer(dense.format))
        job.coded_bytes = TC_MIN(most, CHUNK_ROWS) * tc_narrow[dense.format]->row_bytes(p->depth);
    tc_scratch own = {0};
    char **list = list_rows(rows, a, c, &p->rows, dense.scratch ? dense.scratch : &own,
                            (size_t)shares.count * job.coded_bytes);
    if (!list)
        return TC_NO_MEMORY;
    p->a = list;
    p->c = list + most;
    job.coded = (char *)(list + 2 * most);
    job.by_rows = p->rows >= p->cols || p->rows >= CHUNK_ROWS * (size_t)shares.count;
    job.chunks = job.by_rows ? count_chunks(shares, p->rows, CHUNK_ROWS)
                             : count_chunks(shares, p->cols, CHUNK_COLS);
    tc_run_chunks(shares, job.chunks, product_chunk, &job);
    free(own.data);
    return TC_OK;
}

typedef struct outer_job {
    const tc_rows *rows;
    tc_outer_sum sum;
    size_t chunks;
} outer_job;

static void outer_chunk(const void *argument, size_t chunk, int share) {
    const outer_job *j = argument;
    const tc_real_loops *loops = tc_real(j->rows->itemsize);
    tc_outer_sum s = j->sum;
    s.scratch = (char *)s.scratch + (size_t)share * TC_OUTER_SCRATCH_BYTES;
    if (s.rows > s.cols) {
        s.a_offset = tc_share_start(s.rows, chunk, j->chunks);
        s.rows = tc_share_start(s.rows, chunk + 1, j->chunks) - s.a_offset;
        s.c += s.a_offset * s.c_row_bytes;
        s.b_sums = chunk ? NULL : s.b_sums;
    } else {
        s.b_offset = panel_start(loops, s.cols, chunk, j->chunks);
        s.cols = panel_start(loops, s.cols, chunk + 1, j->chunks) - s.b_offset;
    }
    unsigned long mode = j->rows->flush_denormals ? tc_flush_denormals() : 0;
    loops->outer_sum(&s);
    if (j->rows->flush_denormals)
        tc_restore_denormals(mode);
}

tc_status tc_outer_sums(const tc_team *team, const tc_place *place, const tc_rows *rows,
                        tc_sequence a, tc_sequence b, tc_outer_sum s) {
    char **list = list_rows(rows, a, b, &s.count, &(tc_scratch){0}, 0);
    /* Packing a side costs about as much as 8 rows of the other do. */
    tc_shares shares =
        tc_share_out(team, s.count * TC_MAX(s.rows, 8) * s.cols, tc_tuning.products_per_thread);
    tc_pages scratch = tc_pool_take((size_t)shares.count * TC_OUTER_SCRATCH_BYTES, place);
    tc_status status = list && scratch.data ? TC_OK : TC_NO_MEMORY;
    if (status == TC_OK) {
        s.a = list;
        s.b = list + rows->steps * rows->batch;
        s.scratch = scratch.data;
        outer_job job = {rows, s, count_chunks(shares, TC_MAX(s.rows, s.cols), CHUNK_COLS)};
        tc_run_chunks(shares, job.chunks, outer_chunk, &job);
    }
    if (scratch.data)
        tc_pool_give(scratch);
    free(list);
    return status;
}
