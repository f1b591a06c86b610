/* The operations that have no state, and take each row by itself. */
#include <string.h>

#include "operations.h"
#include "strided.h"

void tc_copy_rows(const tc_piece *p, const tc_operation *op) {
    const tc_value *source = p->run->values + op->source;
    const tc_sequence from = tc_rows_in(p, op->source), to = tc_rows_in(p, op->target);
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

static uint64_t id_at(const void *ids, size_t i, size_t itemsize) {
    return itemsize == 8   ? ((const uint64_t *)ids)[i]
           : itemsize == 4 ? ((const uint32_t *)ids)[i]
           : itemsize == 2 ? ((const uint16_t *)ids)[i]
                           : ((const uint8_t *)ids)[i];
}

static void look_up(const tc_operation *op, const tc_value *source, char *to, size_t row_bytes,
                    const char *ids) {
    for (size_t i = 0; i < source->size; i++) {
        /* Another thread may have written to the ids since they were checked. */
        const uint64_t id = TC_MIN(id_at(ids, i, source->itemsize), op->detail.look_up.num_ids - 1);
        const size_t bytes = row_bytes / source->size;
        memcpy(to + i * bytes, op->detail.look_up.table + id * bytes, bytes);
    }
}

static void gather(const tc_operation *op, float *to, const float *source, const float *other) {
    const tc_stretch *s = op->detail.gather.stretches, *end = s + op->detail.gather.count;
    for (; s < end; s++) {
        const float *from = (s->is_other ? other : source) + s->start;
        const ptrdiff_t count = s->count, stride = s->stride;
        if (stride == 1 && count >= 8) {
            memmove(to, from, (size_t)count * sizeof *to);
        } else {
#pragma GCC unroll 4
            for (ptrdiff_t i = 0; i < count; i++)
                to[i] = from[i * stride];
        }
        to += count;
    }
}

static inline void operate_on_row(const tc_operation *op, const tc_value *values, void *c,
                                  const void *a, const void *b) {
    const size_t size = values[op->target].size, itemsize = values[op->target].itemsize;
    const tc_reduce_loops *loops = &tc_active->reduce[itemsize == 4 ? TC_FLOAT32 : TC_FLOAT64];
    if (op->kind == TC_MAP)
        tc_active->elementwise->map(&(tc_mapping){op->detail.function, c, a, b, size,
                                                  values[op->source].size > 1,
                                                  values[op->other].size > 1});
    else if (op->kind == TC_GATHER)
        gather(op, c, a, b);
    else if (op->kind == TC_FOLD)
        tc_active->elementwise->fold(&op->detail.taps, c, a, op->other == op->source ? NULL : b);
    else if (op->kind == TC_LOOK_UP)
        look_up(op, values + op->source, c, size * itemsize, a);
    else if (op->kind == TC_CONVERT_ROWS)
        convert(c, a, size, itemsize == sizeof(double));
    else
        (op->kind == TC_ADD_ROWS ? loops->add : loops->multiply)(c, a, b, size);
}

void tc_operate_on_each_row(const tc_piece *p, const tc_operation *op) {
    const tc_run *run = p->run;
    const tc_value *target = run->values + op->target;
    const tc_sequence a = tc_rows_in(p, op->source), b = tc_rows_in(p, op->other);
    const tc_sequence c = tc_rows_in(p, op->target);
    for (size_t step = 0; step < p->steps; step++) {
        for (size_t row = 0; row < p->rows; row++) {
            if (run->active && !run->active[(p->start + step) * run->batch + row])
                memset(tc_row_at(&c, step, row), 0, target->size * target->itemsize);
            else
                operate_on_row(op, run->values, tc_row_at(&c, step, row), tc_row_at(&a, step, row),
                               tc_row_at(&b, step, row));
        }
    }
}

tc_status tc_multiply_rows(const tc_piece *p, const tc_operation *op) {
    const size_t size = p->run->values[op->source].itemsize, vectors = op->detail.product.vectors;
    const tc_sequence a = tc_rows_in(p, op->source), c = tc_rows_in(p, op->target);
    tc_dense dense = op->detail.product.dense;
    dense.scratch = &p->room->kernels;
    if (vectors == 1)
        return tc_matmul(p->team, &(tc_rows){p->steps, p->rows, size, NULL, false}, a, c, dense);
    /* With several vectors in a row, the rows and their vectors are the product's two axes. */
    tc_sequence left = {NULL, a.row, (ptrdiff_t)(op->detail.product.stride * size), NULL};
    tc_sequence result = {NULL, c.row, (ptrdiff_t)(dense.product.cols * size), NULL};
    tc_status status = TC_OK;
    for (size_t step = 0; step < p->steps && status == TC_OK; step++) {
        left.data = tc_row_at(&a, step, 0);
        result.data = tc_row_at(&c, step, 0);
        status = tc_matmul(p->team, &(tc_rows){p->rows, vectors, size, NULL, false}, left, result,
                           dense);
    }
    return status;
}
