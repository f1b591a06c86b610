/* One step of a built-in cell, forward or backward: its matrix products and the elementwise
 * formulas between them. A thread computes only its own range of the rows and of the units. */
#include "cell_step.h"

#include <stdint.h>
#include <string.h>

/* Recurrent weights up to this size stay in L1, so the order of the gates makes no difference. */
#define SMALL_WEIGHT_BYTES (32 << 10)

typedef tc_cell_work work;

bool tc_is_zero_state(const tc_cell *cell, const tc_unroll *u) {
    const uint64_t magnitudes = cell->itemsize == sizeof(float) ? 0x7fffffff7fffffff : INT64_MAX;
    uint64_t word = 0;
    for (size_t at = 0; at < u->batch * cell->at.outputs * cell->itemsize; at += sizeof word) {
        memcpy(&word, u->h + at, sizeof word);
        if (word & magnitudes)
            return false;
    }
    return true;
}

static bool is_active(const tc_unroll *u, size_t step, size_t row) {
    return !u->active || u->active[step * u->batch + row];
}

static bool is_reset(const tc_unroll *u, size_t step, size_t row) {
    return u->resets && u->resets[step * u->batch + row];
}

static char *h_at(const work *w, size_t row) {
    return w->u->h + (row * w->cell->at.outputs + w->outputs.first) * w->size;
}

static char *c_at(const work *w, size_t row) {
    return w->u->c + (row * w->cell->at.units + w->units.first) * w->size;
}

/* How many of the thread's outputs are not padding. */
static size_t real_outputs(const work *w) {
    size_t all = w->cell->outputs;
    return TC_MIN(all, w->outputs.first + w->outputs.count) - TC_MIN(all, w->outputs.first);
}

/* Lists the addresses of the thread's rows that run in `step`, as the products take them. */
static void list_active(work *w, size_t step) {
    const tc_unroll *u = w->u;
    const size_t in_ring = step % u->ring_steps;
    w->step = step;
    w->count = 0;
    for (size_t row = w->rows.first; row < w->rows.first + w->rows.count; row++) {
        if (!is_active(u, step, row))
            continue;
        w->records[w->count] = tc_row_at(&u->records, in_ring, row);
        if (w->backward)
            w->deltas[w->count] = tc_row_at(&u->deltas, step, row);
        w->h[w->count++] = u->h + row * w->cell->at.outputs * w->size;
    }
}

/* Runs one elementwise formula on the thread's units of each active row. */
static void run_formula(const work *w, tc_cell_formula formula) {
    const tc_cell *cell = w->cell;
    const tc_cell_layout *at = &w->cell->at;
    const size_t first = w->units.first * w->size;
    /* Whole vectors of padding are left as they are. */
    const size_t count = TC_MIN(w->units.count, cell->units - TC_MIN(cell->units, w->units.first));
    for (size_t row = w->rows.first, i = 0; i < w->count; row++) {
        if (!is_active(w->u, w->step, row))
            continue;
        char *record = w->records[i] + first, *deltas = w->backward ? w->deltas[i] + first : NULL;
        tc_cell_row r = {count,          at->units, record, deltas, record + at->h_in * w->size,
                         NULL,           NULL,      NULL,   NULL,   cell->cell_clip,
                         cell->uses_relu};
        if (!cell->projected)
            r.h = w->h[i] + first;
        else
            r.h =
                deltas ? deltas + at->d_unprojected * w->size : record + at->unprojected * w->size;
        if (cell->kind == TC_LSTM_CELL) {
            r.c_in = record + at->c_in * w->size;
            r.c = c_at(w, row);
            r.peepholes = cell->peepholes ? (const char *)cell->peepholes + first : NULL;
        }
        w->loops->cell[formula](&r);
        i++;
    }
}

/* Products with integers read their left side from `coded`. */
static void quantize(const work *w, char *coded, char *const *rows, size_t offset, size_t depth) {
    if (tc_is_integer(w->cell->format))
        tc_narrow[w->cell->format]->quantize(coded, rows, offset, w->count, depth);
}

/* Multiplies the active rows by the thread's columns of one gate, or going backward, by the rows of
 * that gate. The weights of gate `next` are prefetched meanwhile, unless that is negative. */
static inline void multiply(const work *w, tc_product *p, tc_cell_matrix matrix, size_t col,
                            size_t gate, int next) {
    const size_t across = w->backward ? 0 : 1, down = w->backward ? w->cell->units : 0;
    p->rows = w->count;
    if (!p->cols)
        return;
    if (next >= 0) {
        tc_aim_product(p, w->cell, matrix, (size_t)next * across, col, (size_t)next * down);
        p->upcoming = p->panels;
    }
    tc_aim_product(p, w->cell, matrix, gate * across, col, gate * down);
    tc_multiply(p, w->cell->format, w->size);
}

/* These describe a matrix with a column for each unit, and one with a column for each output. */
static tc_cell_matrix to_units(const work *w, const void *data, size_t depth) {
    return (tc_cell_matrix){data, depth, w->cell->units, w->cell->at.units, w->backward};
}

static tc_cell_matrix to_outputs(const work *w, const void *data, size_t depth) {
    return (tc_cell_matrix){data, depth, w->cell->outputs, w->cell->at.outputs, w->backward};
}

/* A small cell computes its gates in one product, which fills the tiles and saves calls. */
static bool joins_gates(const work *w) {
    const tc_cell *cell = w->cell;
    return !w->shares_units && !cell->is_unpacked &&
           cell->at.num_gates * cell->at.units * cell->outputs *
                   tc_weight_size(cell->format, w->size) <=
               SMALL_WEIGHT_BYTES;
}

/* Lists the inputs and the records of the thread's active rows in a range of steps. */
static void list_inputs(work *w, size_t first_step, size_t end_step) {
    const tc_unroll *u = w->u;
    w->count = 0;
    for (size_t step = first_step, in_ring = step % u->ring_steps; step < end_step; step++) {
        for (size_t row = w->rows.first; row < w->rows.first + w->rows.count; row++) {
            if (is_active(u, step, row)) {
                w->inputs[w->count] = tc_row_at(&u->x, step, row);
                w->records[w->count++] = tc_row_at(&u->records, in_ring, row);
            }
        }
        in_ring = in_ring + 1 < u->ring_steps ? in_ring + 1 : 0;
    }
    quantize(w, w->coded_inputs, w->inputs, 0, w->cell->inputs);
}

/* Writes the bias plus the inputs' product to `count` gates. */
static void project(const work *w, size_t gate, size_t count, int next_gate) {
    const tc_cell *cell = w->cell;
    const size_t col = gate * cell->at.units + w->units.first;
    multiply(w,
             &(tc_product){.a = w->inputs,
                           .coded = w->coded_inputs,
                           .c = w->records,
                           .c_offset = col,
                           .depth = cell->inputs,
                           .cols = count * w->units.count,
                           .bias = (const char *)cell->bias + col * w->size},
             to_units(w, cell->kernel, cell->inputs), w->units.first, gate, next_gate);
}

static void project_inputs(work *w, size_t first_step, size_t end_step) {
    const size_t num_gates = w->cell->at.num_gates, count = joins_gates(w) ? num_gates : 1;
    list_inputs(w, first_step, end_step);
    for (size_t gate = 0; gate < num_gates; gate += count)
        project(w, gate, count, gate + count < num_gates ? (int)gate + 1 : -1);
}

/* Resets the thread's part of a row of the state to its value in `start`, or to zeros if that is
 * NULL. The rows of `start` have `width` values. */
static void restart(const work *w, char *part, tc_cell_range range, const char *start, size_t row,
                    size_t width) {
    memset(part, 0, range.count * w->size);
    if (start && range.first < width)
        memcpy(part, start + (row * width + range.first) * w->size,
               TC_MIN(range.count, width - range.first) * w->size);
}

/* Applies the step's reset and dropout to a row of the state, or of its gradient. */
static void mask_state(const work *w, size_t row) {
    const tc_unroll *u = w->u;
    if (is_reset(u, w->step, row)) {
        restart(w, h_at(w, row), w->outputs, u->h_start, row, w->cell->outputs);
        if (w->cell->kind == TC_LSTM_CELL)
            restart(w, c_at(w, row), w->units, u->c_start, row, w->cell->units);
    }
    if (u->h_mask.data && real_outputs(w))
        tc_real_reduce(w->size)->multiply(
            h_at(w, row), h_at(w, row),
            tc_row_at(&u->h_mask, w->step, row) + w->outputs.first * w->size, real_outputs(w));
}

/* Copies the state into the records, where the other lanes and the backward pass read it. */
static void take_state(const work *w) {
    const tc_cell_layout *at = &w->cell->at;
    for (size_t row = w->rows.first, i = 0; i < w->count; row++) {
        if (!is_active(w->u, w->step, row))
            continue;
        mask_state(w, row);
        char *record = w->records[i++];
        memcpy(record + (at->h_in + w->outputs.first) * w->size, h_at(w, row),
               w->outputs.count * w->size);
        if (w->cell->kind == TC_LSTM_CELL)
            memcpy(record + (at->c_in + w->units.first) * w->size, c_at(w, row),
                   w->units.count * w->size);
    }
}

/* Adds record[from:] @ recurrent to `count` gates. With a `bias`, the product plus that bias goes
 * to the record's fourth gate instead, where a GRU's reset gate will multiply it. */
static void recur(const work *w, size_t from, size_t gate, size_t count, size_t next_gate,
                  const char *bias) {
    const tc_cell *cell = w->cell;
    size_t units = w->cell->at.units, first = w->units.first;
    const bool is_zero = w->step == 0 && w->u->starts_at_zero;
    if (is_zero && !bias)
        return;
    multiply(w,
             &(tc_product){.a = w->records,
                           .a_offset = from,
                           .coded = w->coded_state,
                           .c = w->records,
                           .c_offset = (bias ? 3 : gate) * units + first,
                           .depth = is_zero ? 0 : cell->outputs,
                           .cols = count * w->units.count,
                           .bias = bias ? bias + first * w->size : NULL,
                           .accumulate = !bias},
             to_units(w, cell->recurrent, cell->outputs), first, gate, (int)next_gate);
}

static void project_output(const work *w) {
    const tc_cell *cell = w->cell;
    const tc_cell_layout *at = &w->cell->at;
    size_t first = w->outputs.first;
    quantize(w, w->coded_state, w->records, at->unprojected, cell->units);
    multiply(w,
             &(tc_product){.a = w->records,
                           .a_offset = at->unprojected,
                           .coded = w->coded_state,
                           .c = w->records,
                           .c_offset = at->unclipped + first,
                           .depth = cell->units,
                           .cols = w->outputs.count},
             to_outputs(w, cell->projection, cell->units), first, 0, -1);
    for (size_t i = 0; i < w->count; i++)
        w->loops->clip(w->h[i] + first * w->size, w->records[i] + (at->unclipped + first) * w->size,
                       cell->projection_clip, w->outputs.count);
}

/* Prefetches h, which the other lanes have just written: the product would wait for its cache lines
 * one by one. Also prefetches for writing the lines that this lane fills in the next step, since
 * the other lanes have read them. */
static void fetch_state(const work *w) {
    const tc_unroll *u = w->u;
    const tc_cell_layout *at = &w->cell->at;
    for (size_t i = 0; i < w->count; i++)
        for (size_t byte = 0; byte < at->outputs * w->size; byte += TC_LINE_BYTES)
            __builtin_prefetch(w->records[i] + at->h_in * w->size + byte);
    for (size_t row = w->rows.first; u->ring_steps > 2 && row < w->rows.first + w->rows.count;
         row++) {
        if (!is_active(u, (w->step + 1) % u->steps, row))
            continue;
        const char *next = tc_row_at(&u->records, (w->step + 1) % u->ring_steps, row);
        for (size_t byte = 0; byte < w->outputs.count * w->size; byte += TC_LINE_BYTES)
            __builtin_prefetch(next + (at->h_in + w->outputs.first) * w->size + byte, 1);
    }
}

static void begin_forward(work *w, size_t step) {
    if (w->u->steps > 1 && step % w->chunk_steps == 0)
        project_inputs(w, step, TC_MIN(step + w->chunk_steps, w->u->steps));
    list_active(w, step);
    take_state(w);
}

/* A call of one step multiplies each gate's inputs just before its state, as if their weights were
 * one matrix. Odd steps go through the gates in reverse order, and so start with the weights that
 * are still in cache. */
static void gates_forward(work *w) {
    const tc_cell *cell = w->cell;
    const bool is_lone = w->u->steps == 1, is_odd = (w->step + w->u->is_odd_call) % 2;
    if (w->shares_units && w->count <= 4)
        fetch_state(w);
    if (is_lone)
        list_inputs(w, 0, 1);
    quantize(w, w->coded_state, w->records, cell->at.h_in, cell->outputs);
    /* A GRU's last gate, the candidate, is not like its others. */
    const size_t num_gates = cell->at.num_gates, alike = cell->kind > TC_LSTM_CELL ? 2 : num_gates;
    const bool joins = joins_gates(w), reverses = is_odd && !joins;
    for (size_t i = 0, count; i < num_gates; i += count) {
        const size_t after = TC_MIN(i + 1, num_gates - 1);
        const size_t gate = reverses ? num_gates - 1 - i : i;
        const size_t next = reverses ? num_gates - 1 - after : after;
        count = joins && !i ? alike : 1;
        if (is_lone)
            project(w, gate, count, (int)next);
        if (gate < alike || cell->kind == TC_GRU_AFTER_CELL)
            recur(w, cell->at.h_in, gate, count, next, gate < alike ? NULL : cell->candidate_bias);
    }
    static const tc_cell_formula formulas[] = {TC_BASIC_FORWARD, TC_LSTM_FORWARD,
                                               TC_GRU_AFTER_FORWARD, TC_GRU_RESET_FORWARD};
    run_formula(w, formulas[cell->kind]);
}

/* The step's second product: an LSTM's projection, or the candidate of a GRU that resets first. */
static void second_forward(work *w) {
    if (w->cell->projected) {
        project_output(w);
        return;
    }
    quantize(w, w->coded_state, w->records, 3 * w->cell->at.units, w->cell->units);
    recur(w, 3 * w->cell->at.units, 2, 1, 2, NULL);
    run_formula(w, TC_GRU_BLEND_FORWARD);
}

/* Copies h to the output. A skipped row gets zeros, unless the output is ragged and so lacks it. */
static void end_forward(const work *w) {
    const tc_unroll *u = w->u;
    size_t bytes = real_outputs(w) * w->size;
    for (size_t row = w->rows.first; bytes && row < w->rows.first + w->rows.count; row++) {
        if (u->y.first_rows && !is_active(u, w->step, row))
            break;
        char *y = tc_row_at(&u->y, w->step, row) + w->outputs.first * w->size;
        if (is_active(u, w->step, row))
            memcpy(y, h_at(w, row), bytes);
        else
            memset(y, 0, bytes);
    }
}

/* c[c_offset:] (+)= deltas[from] @ recurrent[:, gate].T, where `from` counts gates too. */
static void recur_backward(const work *w, size_t from, size_t gate, char **c, size_t c_offset,
                           bool accumulate) {
    const tc_cell_layout *at = &w->cell->at;
    multiply(w,
             &(tc_product){.a = w->deltas,
                           .a_offset = from * at->units,
                           .c = c,
                           .c_offset = c_offset + w->outputs.first,
                           .depth = w->cell->units,
                           .cols = w->outputs.count,
                           .accumulate = accumulate},
             to_outputs(w, w->cell->recurrent, at->num_gates * w->cell->units), w->outputs.first,
             gate, (int)((gate + 1) % at->num_gates));
}

static void formula_backward(const work *w) {
    static const tc_cell_formula formulas[] = {TC_BASIC_BACKWARD, TC_LSTM_BACKWARD,
                                               TC_GRU_AFTER_BACKWARD, TC_GRU_BLEND_BACKWARD};
    run_formula(w, formulas[w->cell->kind]);
}

static void begin_backward(work *w, size_t step) {
    const tc_cell *cell = w->cell;
    const tc_unroll *u = w->u;
    const tc_cell_layout *at = &w->cell->at;
    const size_t first = w->outputs.first;
    tc_combine add = tc_real_reduce(w->size)->add;
    list_active(w, step);
    for (size_t row = w->rows.first; real_outputs(w) && row < w->rows.first + w->rows.count; row++)
        if (is_active(u, step, row))
            add(h_at(w, row), h_at(w, row), tc_row_at(&u->y, step, row) + first * w->size,
                real_outputs(w));
    if (!cell->projected) {
        formula_backward(w);
        return;
    }
    for (size_t i = 0; i < w->count; i++)
        w->loops->clip_backward(w->deltas[i] + (at->d_projected + first) * w->size,
                                w->h[i] + first * w->size,
                                w->records[i] + (at->unclipped + first) * w->size,
                                cell->projection_clip, w->outputs.count);
}

static void second_backward(const work *w) {
    const tc_cell *cell = w->cell;
    const tc_cell_layout *at = &w->cell->at;
    if (!cell->projected) {
        recur_backward(w, 2, 2, w->deltas, 3 * at->units, false);
        run_formula(w, TC_GRU_RESET_BACKWARD);
        return;
    }
    multiply(w,
             &(tc_product){.a = w->deltas,
                           .a_offset = at->d_projected,
                           .c = w->deltas,
                           .c_offset = at->d_unprojected + w->units.first,
                           .depth = cell->outputs,
                           .cols = w->units.count},
             to_units(w, cell->projection, cell->outputs), w->units.first, 0, -1);
    formula_backward(w);
}

static void gates_backward(const work *w) {
    const tc_cell_kind kind = w->cell->kind;
    const size_t num_gates = kind == TC_GRU_BEFORE_CELL ? 2 : w->cell->at.num_gates;
    if (w->step == 0 && w->u->drops_d_state)
        return;
    /* A GRU's formula has left in h the gradient that bypasses the products. */
    for (size_t gate = 0; gate < num_gates; gate++)
        recur_backward(w, kind == TC_GRU_AFTER_CELL && gate == 2 ? 3 : gate, gate, w->h, 0,
                       gate || kind > TC_LSTM_CELL);
}

static void end_backward(const work *w) {
    for (size_t row = w->rows.first; row < w->rows.first + w->rows.count; row++)
        if (is_active(w->u, w->step, row))
            mask_state(w, row);
}

void tc_begin_step(work *w, size_t step) {
    (w->backward ? begin_backward : begin_forward)(w, step);
}

void tc_continue_step(work *w, size_t step, bool is_halfway) {
    if (step != w->step)
        list_active(w, step);
    if (w->backward)
        (is_halfway ? second_backward : gates_backward)(w);
    else
        (tc_has_second_product(w->cell) && !is_halfway ? second_forward : gates_forward)(w);
    if (!is_halfway)
        (w->backward ? end_backward : end_forward)(w);
}
