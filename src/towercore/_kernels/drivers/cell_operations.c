/* The operations of a program that run a built-in cell: its forward pass, its backward pass, and a
 * whole sequence within one step of an imported graph. */
#include <string.h>

#include "operations.h"
#include "system/allocator.h"

/* An inner sequence reuses a ring buffer with about this many rows of records. */
#define INNER_RING_ROWS 48

/* A cell's pass over the steps from `start` up to `stop`. */
static tc_unroll unroll_of(const tc_piece *p, const tc_operation *op, size_t start, size_t stop) {
    const tc_run *run = p->run;
    const tc_cell_pass *pass = &op->detail.cell_pass;
    tc_unroll u = pass->whole;
    u.steps = u.ring_steps = stop - start;
    u.batch = p->rows;
    u.active = run->active ? run->active + start * run->batch : NULL;
    u.resets = run->resets ? run->resets + start * run->batch : NULL;
    const tc_carried *h = run->carried + op->first_carried, *c = h + op->num_carried - 1;
    u.h = h->rows, u.h_start = h->start;
    u.c = c->rows, u.c_start = c->start; /* Only an LSTM reads these. */
    if (op->other != op->source)
        u.h_mask = tc_from_step(run->values[op->other].rows, start);
    u.x = tc_from_step(u.x, start);
    if (pass->keeps_records || run->is_backward)
        u.records = tc_from_step(u.records, start);
    else
        u.ring_steps = TC_MIN(u.steps, run->ring_steps);
    u.starts_at_zero &= !start;
    u.drops_d_state &= !start;
    u.is_odd_call = run->is_odd_call;
    u.scratch = &p->room->kernels;
    return u;
}

tc_status tc_cell_forward(const tc_piece *p, tc_operation *op) {
    tc_cell_pass *pass = &op->detail.cell_pass;
    tc_unroll u = unroll_of(p, op, p->start, p->start + p->steps);
    if (!p->start)
        pass->whole.starts_at_zero = u.starts_at_zero =
            !u.h_start && tc_is_zero_state(pass->cell, &u);
    u.x = tc_rows_in(p, op->source);
    u.y = tc_rows_in(p, op->target);
    return tc_unroll_forward(p->team, pass->cell, &u);
}

/* The weights' gradients are summed in segments of time. Segments start at multiples of their
 * length, wherever the chunks start, so that the bits do not depend on the chunks. */
tc_status tc_cell_backward(const tc_piece *p, const tc_operation *op) {
    const tc_cell_pass *pass = &op->detail.cell_pass;
    const size_t length = p->run->segment_steps, steps = p->run->steps;
    for (size_t stop = p->start + p->steps, start;; stop = start) {
        start = TC_MAX(p->start, (TC_MAX(stop, 1) - 1) / length * length);
        tc_unroll u = unroll_of(p, op, start, stop);
        u.y = tc_from_step(tc_rows_in(p, op->source), start - p->start);
        u.deltas = tc_from_step(u.deltas, start % length);
        tc_status status = tc_unroll_backward(p->team, pass->cell, &u);
        if (status == TC_OK && p->run->values[op->target].size)
            status = tc_input_gradients(p->team, pass->cell, &u,
                                        tc_from_step(tc_rows_in(p, op->target), start - p->start),
                                        pass->adds_to_target);
        if (status == TC_OK && pass->sums.kernel && start % length == 0) {
            const tc_unroll segment = unroll_of(p, op, start, TC_MIN(steps, start + length));
            status = tc_weight_gradients(p->team, tc_current_place(), pass->cell, &segment,
                                         &pass->sums, start + length < steps);
        }
        if (status != TC_OK || start == p->start)
            return status;
    }
}

/* Copies a state of `count` rows between its dense and its padded form. */
static void move_inner_state(const tc_cell *cell, const tc_unroll *u, size_t count, char *dense,
                             ptrdiff_t row_stride, size_t c_offset, bool is_loading) {
    const size_t bytes = cell->units * sizeof(float), padded = cell->at.units * sizeof(float);
    for (size_t part = 0; part <= (cell->kind == TC_LSTM_CELL); part++) {
        for (size_t row = 0; row < count; row++) {
            char *own = (part ? u->c : u->h) + row * padded;
            char *given = dense + part * c_offset + (ptrdiff_t)row * row_stride;
            memcpy(is_loading ? own : given, is_loading ? given : own, bytes);
        }
    }
}

static tc_sequence in_order(char *data, size_t step_bytes, ptrdiff_t row, size_t steps,
                            bool is_reversed) {
    const ptrdiff_t step = (ptrdiff_t)step_bytes;
    return is_reversed ? (tc_sequence){data + (steps - 1) * step_bytes, -step, row, NULL}
                       : (tc_sequence){data, step, row, NULL};
}

/* If the inner sequence has a batch of one, all of the piece's rows run together as the kernel's
 * batch. Otherwise the rows run one after another, each with its own inner batch. */
tc_status tc_inner_sequence(const tc_piece *p, const tc_operation *op) {
    const tc_cell *cell = op->detail.inner.cell;
    const size_t steps = op->detail.inner.steps, batch = op->detail.inner.batch;
    const bool joins_rows = batch == 1, is_reversed = op->detail.inner.is_reversed;
    const size_t x_bytes = cell->inputs * sizeof(float), h_bytes = cell->units * sizeof(float);
    const tc_sequence x = tc_rows_in(p, op->source), state = tc_rows_in(p, op->other);
    const tc_sequence y = tc_rows_in(p, op->target);
    const ptrdiff_t y_row = joins_rows ? y.row : (ptrdiff_t)h_bytes;
    tc_unroll u = {.steps = steps,
                   .batch = joins_rows ? p->rows : batch,
                   .is_odd_call = p->run->is_odd_call,
                   .scratch = &p->room->kernels};
    u.ring_steps = TC_MIN(steps, TC_MAX(2, INNER_RING_ROWS / u.batch));
    const size_t state_bytes = u.batch * cell->at.units * sizeof(float);
    const size_t record_bytes = cell->at.record_size * sizeof(float);
    u.h =
        tc_reserve(&p->room->inner_cells, 2 * state_bytes + u.ring_steps * u.batch * record_bytes);
    if (!u.h)
        return TC_NO_MEMORY;
    u.c = u.h + state_bytes;
    u.records = (tc_sequence){u.c + state_bytes, (ptrdiff_t)(u.batch * record_bytes),
                              (ptrdiff_t)record_bytes, NULL};
    tc_status status = TC_OK;
    for (size_t row = 0; row < (joins_rows ? 1 : p->rows) && status == TC_OK; row++) {
        char *outputs = tc_row_at(&y, 0, row);
        u.x = in_order(tc_row_at(&x, 0, row), batch * x_bytes,
                       joins_rows ? x.row : (ptrdiff_t)x_bytes, steps, is_reversed);
        u.y = in_order(outputs, batch * h_bytes, y_row, steps, is_reversed);
        memset(u.h, 0, 2 * state_bytes);
        move_inner_state(cell, &u, u.batch, tc_row_at(&state, 0, row),
                         joins_rows ? state.row : (ptrdiff_t)h_bytes, batch * h_bytes, true);
        status = tc_unroll_forward(p->team, cell, &u);
        move_inner_state(cell, &u, u.batch, outputs + steps * batch * h_bytes, y_row,
                         batch * h_bytes, false);
    }
    return status;
}
