#include "program.h"

#include <string.h>

#include "strided.h"
#include "system/allocator.h"

/* Some steps of some rows, and what works on them. */
typedef struct piece {
    const tc_team *team;
    tc_run *run;
    tc_scratch *scratch;
    size_t start, steps, first_row, rows;
} piece;

static tc_sequence rows_of(const piece *p, size_t position) {
    const tc_value *value = p->run->values + position;
    tc_sequence rows = tc_rows_from(p->run, value, p->start);
    if (value->is_given && p->first_row)
        rows.data += (ptrdiff_t)p->first_row * rows.row;
    return rows;
}

static void move_state(const piece *p, bool is_loading) {
    const tc_run *run = p->run;
    if (is_loading == run->is_backward ? p->start + p->steps < run->steps : p->start > 0)
        return;
    for (const tc_carried *c = run->carried; c < run->carried + run->num_carried; c++) {
        if (is_loading && c->bytes && (!c->before || c->bytes < c->padded_bytes))
            memset(c->rows, 0, p->rows * c->padded_bytes);
        for (size_t i = 0; (is_loading ? c->before : c->after) && i < p->rows; i++) {
            const size_t row = run->slots ? (size_t)run->slots[p->first_row + i] : p->first_row + i;
            if (is_loading)
                memcpy(c->rows + i * c->padded_bytes, c->before + row * c->bytes, c->bytes);
            else
                memcpy(c->after + row * c->bytes, c->rows + i * c->padded_bytes, c->bytes);
        }
    }
}

static void copy_rows(const piece *p, const tc_operation *op) {
    const tc_value *source = p->run->values + op->source;
    const tc_sequence from = rows_of(p, op->source), to = rows_of(p, op->target);
    if (from.data == to.data || !(p->steps && p->rows && source->size))
        return;
    tc_strided copy;
    tc_begin_strided(&copy, to.data, from.data, source->itemsize, 0, false);
    copy.axes[copy.ndim++] = (tc_axis){(ptrdiff_t)p->steps, to.step, from.step};
    copy.axes[copy.ndim++] = (tc_axis){(ptrdiff_t)p->rows, to.row, from.row};
    copy.axes[copy.ndim++] =
        (tc_axis){(ptrdiff_t)source->size, (ptrdiff_t)source->itemsize, source->item_stride};
    tc_copy_strided(&copy, 0, 1, 1);
}

static void convert(void *to, const void *from, size_t size, bool widens) {
    for (size_t i = 0; widens && i < size; i++)
        ((double *)to)[i] = ((const float *)from)[i];
    for (size_t i = 0; !widens && i < size; i++)
        ((float *)to)[i] = (float)((const double *)from)[i];
}

static void elementwise(const piece *p, const tc_operation *op) {
    const tc_run *run = p->run;
    const size_t size = run->values[op->target].size, itemsize = run->values[op->target].itemsize;
    const tc_reduce_loops *loops = &tc_active->reduce[itemsize == 4 ? TC_FLOAT32 : TC_FLOAT64];
    const tc_combine combine = op->kind == TC_ADD_ROWS ? loops->add : loops->multiply;
    const tc_sequence a = rows_of(p, op->source), b = rows_of(p, op->other);
    const tc_sequence c = rows_of(p, op->target);
    for (size_t step = 0; step < p->steps; step++) {
        for (size_t row = 0; row < p->rows; row++) {
            char *result = tc_row_at(&c, step, row);
            if (run->active && !run->active[(p->start + step) * run->batch + row])
                memset(result, 0, size * itemsize);
            else if (op->kind == TC_CONVERT_ROWS)
                convert(result, tc_row_at(&a, step, row), size, itemsize == sizeof(double));
            else
                combine(result, tc_row_at(&a, step, row), tc_row_at(&b, step, row), size);
        }
    }
}

static uint64_t id_at(const void *ids, size_t i, size_t itemsize) {
    return itemsize == 8   ? ((const uint64_t *)ids)[i]
           : itemsize == 4 ? ((const uint32_t *)ids)[i]
           : itemsize == 2 ? ((const uint16_t *)ids)[i]
                           : ((const uint8_t *)ids)[i];
}

static void look_up(const piece *p, const tc_operation *op) {
    const tc_value *source = p->run->values + op->source, *target = p->run->values + op->target;
    const tc_sequence ids = rows_of(p, op->source), vectors = rows_of(p, op->target);
    const size_t bytes = target->size * target->itemsize / TC_MAX(1, source->size);
    for (size_t step = 0; step < p->steps; step++) {
        for (size_t row = 0; row < p->rows; row++) {
            for (size_t i = 0; i < source->size; i++) {
                /* Another thread may have written to the ids since they were checked. */
                const uint64_t id = id_at(tc_row_at(&ids, step, row), i, source->itemsize);
                memcpy(tc_row_at(&vectors, step, row) + i * bytes,
                       op->table + TC_MIN(id, op->num_ids - 1) * bytes, bytes);
            }
        }
    }
}

static tc_status product(const piece *p, const tc_operation *op) {
    const tc_value *source = p->run->values + op->source;
    const tc_sequence a = rows_of(p, op->source), c = rows_of(p, op->target);
    const size_t size = source->itemsize, depth = op->dense.product.depth;
    tc_dense dense = op->dense;
    dense.scratch = p->scratch;
    if (source->size == depth)
        return tc_matmul(p->team, &(tc_rows){p->steps, p->rows, size, NULL, false}, a, c, dense);
    /* With several vectors in a row, the rows and their vectors are the product's two axes. */
    const tc_rows vectors = {p->rows, source->size / depth, size, NULL, false};
    tc_status status = TC_OK;
    for (size_t step = 0; step < p->steps && status == TC_OK; step++)
        status =
            tc_matmul(p->team, &vectors,
                      (tc_sequence){tc_row_at(&a, step, 0), a.row, (ptrdiff_t)(depth * size), NULL},
                      (tc_sequence){tc_row_at(&c, step, 0), c.row,
                                    (ptrdiff_t)(dense.product.cols * size), NULL},
                      dense);
    return status;
}

/* A cell's pass over the steps from `start` up to `stop`. */
static tc_unroll unroll_of(const piece *p, const tc_operation *op, size_t start, size_t stop) {
    const tc_run *run = p->run;
    const tc_cell_pass *pass = &op->cell_pass;
    tc_unroll u = pass->whole;
    u.steps = u.num_slots = stop - start;
    u.batch = p->rows;
    u.active = run->active ? run->active + start * run->batch : NULL;
    u.resets = run->resets ? run->resets + start * run->batch : NULL;
    u.h = run->carried[pass->first_carried].rows;
    u.c = pass->cell->kind == TC_LSTM_CELL ? run->carried[pass->first_carried + 1].rows : NULL;
    if (op->other != op->source)
        u.h_mask = tc_from_step(run->values[op->other].rows, start);
    u.x = tc_from_step(u.x, start);
    if (pass->keeps_records || run->is_backward)
        u.records = tc_from_step(u.records, start);
    else
        u.num_slots = TC_MIN(u.steps, run->ring_steps);
    u.starts_at_zero &= !start;
    u.drops_d_state &= !start;
    u.is_odd_call = run->is_odd_call;
    u.scratch = p->scratch;
    return u;
}

static tc_status cell_forward(const piece *p, tc_operation *op) {
    tc_cell_pass *pass = &op->cell_pass;
    tc_unroll u = unroll_of(p, op, p->start, p->start + p->steps);
    if (!p->start)
        pass->whole.starts_at_zero = u.starts_at_zero =
            !u.h_start && tc_is_zero_state(pass->cell, &u);
    u.x = rows_of(p, op->source);
    u.y = rows_of(p, op->target);
    return tc_unroll_forward(p->team, pass->cell, &u);
}

/* Segments of time start at multiples of their length, wherever the chunks do. */
static tc_status cell_backward(const piece *p, const tc_operation *op) {
    const tc_cell_pass *pass = &op->cell_pass;
    const size_t length = p->run->segment_steps, steps = p->run->steps;
    for (size_t stop = p->start + p->steps, start;; stop = start) {
        start = TC_MAX(p->start, (TC_MAX(stop, 1) - 1) / length * length);
        tc_unroll u = unroll_of(p, op, start, stop);
        u.y = tc_from_step(rows_of(p, op->source), start - p->start);
        u.deltas = tc_from_step(u.deltas, start % length);
        tc_status status = tc_unroll_backward(p->team, pass->cell, &u);
        if (status == TC_OK && p->run->values[op->target].size)
            status = tc_input_gradients(p->team, pass->cell, &u,
                                        tc_from_step(rows_of(p, op->target), start - p->start),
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

static tc_status operate(const piece *p, tc_operation *op) {
    switch (op->kind) {
    case TC_LOAD_STATE:
    case TC_STORE_STATE:
        move_state(p, op->kind == TC_LOAD_STATE);
        return TC_OK;
    case TC_COPY_ROWS:
        copy_rows(p, op);
        return TC_OK;
    case TC_CONVERT_ROWS:
    case TC_ADD_ROWS:
    case TC_MULTIPLY_ROWS:
        elementwise(p, op);
        return TC_OK;
    case TC_LOOK_UP:
        look_up(p, op);
        return TC_OK;
    case TC_PRODUCT:
        return product(p, op);
    case TC_CELL_FORWARD:
        return cell_forward(p, op);
    case TC_CELL_BACKWARD:
        return cell_backward(p, op);
    default:
        return TC_UNSUPPORTED;
    }
}

tc_status tc_run_chunk(const tc_team *team, tc_run *run, size_t first, size_t end, size_t start,
                       tc_scratch *scratch) {
    piece p = {team, run, scratch, start, TC_MIN(run->chunk_steps, run->steps - start), 0, 0};
    size_t tiles = run->batch > run->tile_rows ? tc_ceil_div(run->batch, run->tile_rows) : 1;
    for (; tiles; tiles--, p.first_row += p.rows) {
        p.rows = tc_ceil_div(run->batch - p.first_row, tiles);
        for (size_t i = first; i < end; i++) {
            const tc_status status = operate(&p, run->operations + i);
            if (status != TC_OK)
                return status;
        }
    }
    return TC_OK;
}
