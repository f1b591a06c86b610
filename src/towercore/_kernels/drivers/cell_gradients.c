/* The gradients of a cell's inputs and weights, as matrix products with the gates' deltas. */
#include "cell_gradients.h"

#include <string.h>

/* The same sequence from `step` on, with each row starting `bytes` later. */
static tc_sequence from(tc_sequence s, size_t step, size_t bytes) {
    s.data += bytes;
    return tc_from_step(s, step);
}

static tc_rows rows_of(const tc_cell *cell, const tc_unroll *u, size_t first, size_t end) {
    return (tc_rows){end - first, u->batch, cell->itemsize,
                     u->active ? u->active + first * u->batch : NULL, true};
}

tc_status tc_input_gradients(const tc_team *team, const tc_cell *cell, const tc_unroll *u,
                             tc_sequence dx, bool accumulate) {
    const size_t size = cell->itemsize, depth = cell->at.num_gates * cell->units;
    const tc_rows rows = rows_of(cell, u, 0, u->steps);
    for (size_t i = 0; u->active && !dx.first_rows && !accumulate && i < u->steps * u->batch; i++)
        if (!u->active[i])
            memset(tc_row_at(&dx, i / u->batch, i % u->batch), 0, cell->inputs * size);
    /* Gates are multiplied one by one only where padding comes between their deltas. */
    const size_t pieces = cell->units == cell->at.units ? 1 : cell->at.num_gates;
    tc_status status = TC_OK;
    for (size_t i = 0; i < pieces && status == TC_OK; i++) {
        tc_product p = {.a_offset = i * cell->at.units,
                        .depth = depth / pieces,
                        .cols = cell->inputs,
                        .accumulate = accumulate || i > 0};
        tc_aim_product(&p, cell, (tc_cell_matrix){cell->kernel, depth, cell->inputs, 0, true}, 0, 0,
                       i * cell->units);
        status = tc_matmul(team, &rows, u->deltas, dx, (tc_dense){.product = p});
    }
    return status;
}

/* What all the sums of one call share. After a failure, the remaining sums do nothing. */
typedef struct summing {
    const tc_team *team;
    const tc_place *place;
    const tc_cell *cell;
    const tc_unroll *u;
    size_t first, end; /* the steps */
    bool accumulate;
    tc_status status;
} summing;

static void add_products(summing *s, tc_sequence a, tc_sequence b, tc_outer_sum sum) {
    const tc_rows rows = rows_of(s->cell, s->u, s->first, s->end);
    sum.accumulate = s->accumulate;
    if (s->status == TC_OK && (rows.steps || !sum.accumulate))
        s->status = tc_outer_sums(s->team, s->place, &rows, from(a, s->first, 0),
                                  from(b, s->first, 0), sum);
}

/* Sums the outer products of `left` with the deltas, starting at column `delta` of those. For a
 * transposed matrix the two operands change places, and the bias is summed by itself. */
static void add(summing *s, tc_sequence left, size_t delta, tc_outer_sum sum) {
    const size_t size = s->cell->itemsize;
    const tc_sequence deltas = from(s->u->deltas, 0, delta * size);
    if (!s->cell->is_transposed) {
        add_products(s, left, deltas, sum);
        return;
    }
    const size_t step = sum.gate_stride ? sum.gate_stride : sum.cols;
    tc_outer_sum piece = {.rows = sum.gate_stride ? sum.gate_cols : sum.cols,
                          .cols = sum.rows,
                          .c = sum.c,
                          .c_row_bytes = sum.rows * size};
    for (size_t col = 0; sum.rows && col < sum.cols; col += step) {
        add_products(s, from(deltas, 0, col * size), left, piece);
        piece.c += piece.rows * piece.c_row_bytes;
    }
    sum.rows = 0;
    if (sum.b_sums)
        add_products(s, left, deltas, sum);
}

/* Describes a sum into `num_gates` gates of the matrix `c`, whose rows hold all of the cell's
 * gates, and into the same gates of `bias`. */
static tc_outer_sum gates(const tc_cell *cell, size_t num_gates, size_t rows, char *c, char *bias) {
    return (tc_outer_sum){.rows = rows,
                          .cols = num_gates * cell->at.units,
                          .c = c,
                          .c_row_bytes = cell->at.num_gates * cell->units * cell->itemsize,
                          .b_sums = bias,
                          .gate_cols = cell->units,
                          .gate_stride = cell->units == cell->at.units ? 0 : cell->at.units};
}

tc_status tc_weight_gradients(const tc_team *team, const tc_place *place, const tc_cell *cell,
                              const tc_unroll *u, const tc_cell_parameters *sums, bool accumulate) {
    const tc_cell_layout *at = &cell->at;
    const size_t size = cell->itemsize, gate_bytes = cell->units * size;
    const tc_sequence h = from(u->records, 0, at->h_in * size);
    summing s = {team, place, cell, u, 0, u->steps, accumulate, TC_OK};
    add(&s, u->x, 0, gates(cell, at->num_gates, cell->inputs, sums->kernel, sums->bias));
    memcpy(sums->recurrent_bias, sums->bias,
           (cell->kind == TC_GRU_AFTER_CELL ? 2 : at->num_gates) * gate_bytes);
    if (cell->has_peepholes)
        add(&s, h, at->num_gates * at->units, gates(cell, 3, 0, NULL, sums->peepholes));
    if (cell->projected)
        add(&s, from(u->records, 0, at->unprojected * size), at->d_projected,
            (tc_outer_sum){.rows = cell->units,
                           .cols = cell->outputs,
                           .c = sums->projection,
                           .c_row_bytes = cell->outputs * size});

    /* A first step from zeros adds nothing to the recurrent kernel's gradient. */
    s.first = u->starts_at_zero && u->steps;
    const size_t fed_by_h = cell->kind > TC_LSTM_CELL ? 2 : at->num_gates;
    add(&s, h, 0, gates(cell, fed_by_h, cell->outputs, sums->recurrent, NULL));
    const size_t candidate = 2 * gate_bytes * (cell->is_transposed ? cell->outputs : 1);
    if (cell->kind == TC_GRU_BEFORE_CELL) {
        add(&s, from(u->records, 0, 3 * at->units * size), 2 * at->units,
            gates(cell, 1, cell->units, sums->recurrent + candidate, NULL));
    } else if (cell->kind == TC_GRU_AFTER_CELL) {
        char *bias = sums->recurrent_bias + 2 * gate_bytes;
        add(&s, h, 3 * at->units, gates(cell, 1, cell->units, sums->recurrent + candidate, bias));
        /* A first step from zeros still adds to the gradient of the candidate's bias. */
        s.end = s.first, s.first = 0, s.accumulate = true;
        add(&s, h, 3 * at->units, gates(cell, 1, 0, NULL, bias));
    }
    return s.status;
}
