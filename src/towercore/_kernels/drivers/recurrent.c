#include "recurrent.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "denormals.h"
#include "system/event.h"
#include "team.h"

/* Inputs are projected this many rows at a time, which pays for reading their weights. */
#define CHUNK_ROWS 48
/* Recurrent weights up to these sizes stay in one core's L2, and in its share of L3. */
#define L2_WEIGHT_BYTES (300 << 10)
#define L3_WEIGHT_BYTES (4 << 20)

size_t tc_unit_block(size_t itemsize) {
    return TC_MAX(tc_panel_cols(itemsize), TC_LINE_BYTES / itemsize);
}

/* An odd number of cache lines, so that neighbouring rows fall in different cache sets. */
static size_t odd_lines(size_t values, size_t itemsize) {
    size_t line = TC_LINE_BYTES / itemsize;
    return (values / line | 1) * line;
}

tc_cell_layout tc_layout_of(const tc_cell *cell) {
    size_t block = tc_unit_block(cell->itemsize);
    bool lstm = cell->kind == TC_LSTM_CELL, basic = cell->kind < TC_LSTM_CELL;
    tc_cell_layout at = {.units = tc_ceil_div(cell->units, block) * block,
                         .outputs = tc_ceil_div(cell->outputs, block) * block,
                         .num_gates = basic  ? 1
                                      : lstm ? 4
                                             : 3};
    size_t projection = cell->projected ? at.units + at.outputs : 0;
    at.h_in = (basic ? 1 : 4) * at.units;
    at.c_in = at.h_in + at.outputs;
    at.unprojected = at.c_in + (lstm ? at.units : 0);
    at.unclipped = at.unprojected + at.units;
    at.record_size = odd_lines(at.unprojected + projection, cell->itemsize);
    at.d_projected = at.h_in + (cell->peepholes ? 3 * at.units : 0);
    at.d_unprojected = at.d_projected + at.outputs;
    at.delta_size = odd_lines(at.d_projected + projection, cell->itemsize);
    return at;
}

typedef struct gate {
    _Alignas(TC_LINE_BYTES) atomic_size_t arrivals;
} gate;

typedef struct job {
    const tc_cell *cell;
    const tc_unroll *u;
    tc_cell_layout at;
    bool backward, may_wait;
    size_t list_size; /* of each of a worker's three lists */
    char **lists;
    gate *gates;
} job;

typedef struct range {
    size_t first, count;
} range;

/* Threads form groups, which share out the batch and never meet. The lanes of one group share out
 * the units, and meet once or twice in each step. */
typedef struct worker {
    const job *job;
    const tc_real_loops *loops;
    size_t size; /* of a value */
    range rows, units, outputs;
    gate *gate;
    size_t lanes, arrivals;
    size_t step, count; /* the current step, and how many of the group's rows are active */
    char **records, **h, **deltas; /* of those rows */
} worker;

static void meet(worker *w) {
    if (w->lanes == 1)
        return;
    w->arrivals += w->lanes;
    atomic_fetch_add(&w->gate->arrivals, 1);
    for (unsigned spins = 0; atomic_load(&w->gate->arrivals) < w->arrivals; spins++) {
        if (spins < 1000)
            tc_pause();
        else
            sched_yield();
    }
}

static bool is_active(const tc_unroll *u, size_t step, size_t row) {
    return !u->active || u->active[step * u->batch + row];
}

static bool is_reset(const tc_unroll *u, size_t step, size_t row) {
    return u->resets && u->resets[step * u->batch + row];
}

static char *h_at(const worker *w, size_t row) {
    return w->job->u->h + (row * w->job->at.outputs + w->outputs.first) * w->size;
}

static char *c_at(const worker *w, size_t row) {
    return w->job->u->c + (row * w->job->at.units + w->units.first) * w->size;
}

/* The worker's outputs, without padding. */
static size_t real_outputs(const worker *w) {
    size_t all = w->job->cell->outputs;
    return TC_MIN(all, w->outputs.first + w->outputs.count) - TC_MIN(all, w->outputs.first);
}

static void list_active(worker *w, size_t step) {
    const tc_unroll *u = w->job->u;
    w->step = step;
    w->count = 0;
    for (size_t row = w->rows.first; row < w->rows.first + w->rows.count; row++) {
        if (!is_active(u, step, row))
            continue;
        w->records[w->count] = tc_row_at(&u->records, step % u->num_slots, row);
        w->deltas[w->count] = w->job->backward ? tc_row_at(&u->deltas, step, row) : NULL;
        w->h[w->count++] = u->h + row * w->job->at.outputs * w->size;
    }
}

/* Runs one elementwise stage on the worker's units of each active row. */
static void run_stage(const worker *w, tc_cell_stage stage) {
    const tc_cell *cell = w->job->cell;
    const tc_cell_layout *at = &w->job->at;
    const size_t first = w->units.first * w->size;
    for (size_t row = w->rows.first, i = 0; i < w->count; row++) {
        if (!is_active(w->job->u, w->step, row))
            continue;
        char *record = w->records[i] + first,
             *deltas = w->job->backward ? w->deltas[i] + first : NULL;
        tc_cell_row r = {w->units.count, at->units, record, deltas, record + at->h_in * w->size,
                         NULL,           NULL,      NULL,   NULL,   cell->cell_clip};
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
        w->loops->cell[stage](&r);
        i++;
    }
}

/* A product of the active rows with the columns of `panels` from `col` and its rows from `k`. */
static void multiply(const worker *w, tc_product p, size_t col, size_t k) {
    p.rows = w->count;
    p.panels = (const char *)p.panels + (col * p.panel_depth + k * w->loops->panel_cols) * w->size;
    if (p.cols)
        w->loops->product(&p);
}

static void project_inputs(worker *w, size_t first_step, size_t end_step) {
    const tc_cell *cell = w->job->cell;
    const tc_unroll *u = w->job->u;
    char **x = w->h; /* free until the next step lists its rows */
    w->count = 0;
    for (size_t step = first_step; step < end_step; step++) {
        for (size_t row = w->rows.first; row < w->rows.first + w->rows.count; row++) {
            if (is_active(u, step, row)) {
                x[w->count] = tc_row_at(&u->x, step, row);
                w->records[w->count++] = tc_row_at(&u->records, step % u->num_slots, row);
            }
        }
    }
    for (size_t g = 0; g < w->job->at.num_gates; g++) {
        size_t col = g * w->job->at.units + w->units.first;
        multiply(w,
                 (tc_product){.a = x,
                              .c = w->records,
                              .c_offset = col,
                              .depth = cell->inputs,
                              .cols = w->units.count,
                              .panels = cell->kernel,
                              .panel_depth = cell->inputs,
                              .bias = (const char *)cell->bias + col * w->size},
                 col, 0);
    }
}

/* Applies the step's reset and dropout to a row of the state, or of its gradient. */
static void mask_state(const worker *w, size_t row) {
    const tc_unroll *u = w->job->u;
    if (is_reset(u, w->step, row)) {
        memset(h_at(w, row), 0, w->outputs.count * w->size);
        if (w->job->cell->kind == TC_LSTM_CELL)
            memset(c_at(w, row), 0, w->units.count * w->size);
    } else if (u->h_mask.data && real_outputs(w)) {
        tc_active->reduce[w->size == sizeof(float) ? TC_FLOAT32 : TC_FLOAT64].multiply(
            h_at(w, row), h_at(w, row),
            tc_row_at(&u->h_mask, w->step, row) + w->outputs.first * w->size, real_outputs(w));
    }
}

/* Copies the state into the records, where the other lanes and the backward pass read it. */
static void take_state(const worker *w) {
    const tc_cell_layout *at = &w->job->at;
    for (size_t row = w->rows.first, i = 0; i < w->count; row++) {
        if (!is_active(w->job->u, w->step, row))
            continue;
        mask_state(w, row);
        char *record = w->records[i++];
        memcpy(record + (at->h_in + w->outputs.first) * w->size, h_at(w, row),
               w->outputs.count * w->size);
        if (w->job->cell->kind == TC_LSTM_CELL)
            memcpy(record + (at->c_in + w->units.first) * w->size, c_at(w, row),
                   w->units.count * w->size);
    }
}

/* Adds record[from:] @ recurrent[:, gate] to that gate. With a bias, writes the fourth instead. */
static void recur(const worker *w, size_t from, size_t gate, const char *bias) {
    const tc_cell *cell = w->job->cell;
    size_t units = w->job->at.units, first = w->units.first;
    multiply(w,
             (tc_product){.a = w->records,
                          .a_offset = from,
                          .c = w->records,
                          .c_offset = (bias ? 3 : gate) * units + first,
                          .depth = cell->outputs,
                          .cols = w->units.count,
                          .panels = cell->recurrent,
                          .panel_depth = cell->outputs,
                          .bias = bias ? bias + first * w->size : NULL,
                          .accumulate = !bias},
             gate * units + first, 0);
}

static void project_output(worker *w) {
    const tc_cell *cell = w->job->cell;
    const tc_cell_layout *at = &w->job->at;
    size_t first = w->outputs.first;
    meet(w);
    multiply(w,
             (tc_product){.a = w->records,
                          .a_offset = at->unprojected,
                          .c = w->records,
                          .c_offset = at->unclipped + first,
                          .depth = cell->units,
                          .cols = w->outputs.count,
                          .panels = cell->projection,
                          .panel_depth = cell->units},
             first, 0);
    for (size_t i = 0; i < w->count; i++)
        w->loops->clip(w->h[i] + first * w->size, w->records[i] + (at->unclipped + first) * w->size,
                       cell->projection_clip, w->outputs.count);
}

/* The other lanes have just written parts of h. Left to the product, their lines would come one by
 * one. They have also read the lines that this lane writes in the next step. */
static void fetch_state(const worker *w) {
    const tc_unroll *u = w->job->u;
    const tc_cell_layout *at = &w->job->at;
    for (size_t i = 0; i < w->count; i++)
        for (size_t byte = 0; byte < at->outputs * w->size; byte += TC_LINE_BYTES)
            __builtin_prefetch(w->records[i] + at->h_in * w->size + byte);
    for (size_t row = w->rows.first; u->num_slots > 2 && row < w->rows.first + w->rows.count;
         row++) {
        const char *next = tc_row_at(&u->records, (w->step + 1) % u->num_slots, row);
        for (size_t byte = 0; byte < w->outputs.count * w->size; byte += TC_LINE_BYTES)
            __builtin_prefetch(next + (at->h_in + w->outputs.first) * w->size + byte, 1);
    }
}

static void step_forward(worker *w) {
    const tc_cell *cell = w->job->cell;
    const tc_unroll *u = w->job->u;
    const tc_cell_layout *at = &w->job->at;
    take_state(w);
    meet(w);
    if (w->lanes > 1 && w->count <= 4)
        fetch_state(w);
    /* Odd steps take the gates backwards, and so start with the weights still in the cache. */
    size_t num_gates = cell->kind == TC_GRU_BEFORE_CELL ? 2 : at->num_gates;
    for (size_t i = 0; i < num_gates; i++) {
        size_t gate = w->step % 2 ? num_gates - 1 - i : i;
        recur(w, at->h_in, gate,
              cell->kind == TC_GRU_AFTER_CELL && gate == 2 ? cell->candidate_bias : NULL);
    }
    static const tc_cell_stage stages[] = {TC_TANH_FORWARD, TC_RELU_FORWARD, TC_LSTM_FORWARD,
                                           TC_GRU_AFTER_FORWARD, TC_GRU_RESET_FORWARD};
    run_stage(w, stages[cell->kind]);
    if (cell->kind == TC_GRU_BEFORE_CELL) {
        meet(w);
        recur(w, 3 * at->units, 2, NULL);
        run_stage(w, TC_GRU_BLEND_FORWARD);
    }
    if (cell->projected)
        project_output(w);
    size_t bytes = real_outputs(w) * w->size;
    for (size_t row = w->rows.first; bytes && row < w->rows.first + w->rows.count; row++) {
        char *y = tc_row_at(&u->y, w->step, row) + w->outputs.first * w->size;
        if (is_active(u, w->step, row))
            memcpy(y, h_at(w, row), bytes);
        else
            memset(y, 0, bytes);
    }
}

/* c[c_offset:] (+)= deltas[from] @ recurrent[:, gate].T, where `from` counts gates too. */
static void recur_backward(const worker *w, size_t from, size_t gate, char **c, size_t c_offset,
                           bool accumulate) {
    const tc_cell_layout *at = &w->job->at;
    multiply(w,
             (tc_product){.a = w->deltas,
                          .a_offset = from * at->units,
                          .c = c,
                          .c_offset = c_offset + w->outputs.first,
                          .depth = w->job->cell->units,
                          .cols = w->outputs.count,
                          .panels = w->job->cell->recurrent,
                          .panel_depth = at->num_gates * at->units,
                          .accumulate = accumulate},
             w->outputs.first, gate * at->units);
}

static void project_backward(worker *w) {
    const tc_cell *cell = w->job->cell;
    const tc_cell_layout *at = &w->job->at;
    size_t first = w->outputs.first;
    for (size_t i = 0; i < w->count; i++)
        w->loops->clip_backward(w->deltas[i] + (at->d_projected + first) * w->size,
                                w->h[i] + first * w->size,
                                w->records[i] + (at->unclipped + first) * w->size,
                                cell->projection_clip, w->outputs.count);
    meet(w);
    multiply(w,
             (tc_product){.a = w->deltas,
                          .a_offset = at->d_projected,
                          .c = w->deltas,
                          .c_offset = at->d_unprojected + w->units.first,
                          .depth = cell->outputs,
                          .cols = w->units.count,
                          .panels = cell->projection,
                          .panel_depth = cell->outputs},
             w->units.first, 0);
}

static void step_backward(worker *w) {
    const tc_cell *cell = w->job->cell;
    const tc_unroll *u = w->job->u;
    const size_t end_row = w->rows.first + w->rows.count;
    tc_combine add = tc_active->reduce[w->size == sizeof(float) ? TC_FLOAT32 : TC_FLOAT64].add;
    for (size_t row = w->rows.first; real_outputs(w) && row < end_row; row++)
        if (is_active(u, w->step, row))
            add(h_at(w, row), h_at(w, row),
                tc_row_at(&u->y, w->step, row) + w->outputs.first * w->size, real_outputs(w));
    if (cell->projected)
        project_backward(w);
    static const tc_cell_stage stages[] = {TC_TANH_BACKWARD, TC_RELU_BACKWARD, TC_LSTM_BACKWARD,
                                           TC_GRU_AFTER_BACKWARD, TC_GRU_BLEND_BACKWARD};
    run_stage(w, stages[cell->kind]);
    meet(w);
    size_t num_gates = w->job->at.num_gates;
    if (cell->kind == TC_GRU_BEFORE_CELL) {
        recur_backward(w, 2, 2, w->deltas, 3 * w->job->at.units, false);
        run_stage(w, TC_GRU_RESET_BACKWARD);
        meet(w);
        num_gates = 2;
    }
    /* A GRU's stage has left in h the gradient that bypasses the products. */
    for (size_t gate = 0; gate < num_gates; gate++)
        recur_backward(w, cell->kind == TC_GRU_AFTER_CELL && gate == 2 ? 3 : gate, gate, w->h, 0,
                       gate || cell->kind > TC_LSTM_CELL);
    for (size_t row = w->rows.first; row < end_row; row++)
        if (is_active(u, w->step, row))
            mask_state(w, row);
}

static size_t weights_per_step(const job *j) {
    return j->at.num_gates * j->at.units * j->cell->outputs;
}

/* Lanes pass the state from core to core in every step, which is slow between cores that share no
 * cache. So they are for batches too small to share out, and for weights that every group would
 * otherwise read from afar for only a few rows. */
static size_t count_groups(const job *j, size_t threads) {
    size_t batch = j->u->batch, weights = weights_per_step(j), bytes = weights * j->cell->itemsize;
    bool worth_waiting = j->may_wait && weights * batch >= tc_tuning.products_per_thread / 8;
    size_t min_rows = !worth_waiting             ? 1
                      : bytes <= L2_WEIGHT_BYTES ? 2
                      : bytes <= L3_WEIGHT_BYTES ? 4
                                                 : 24;
    size_t groups = TC_MAX(1, TC_MIN(threads, batch / min_rows));
    while (worth_waiting && threads % groups)
        groups--;
    return groups;
}

static range share_of(size_t total, size_t block, size_t share, size_t num_shares) {
    size_t first = tc_share_start(total / block, share, num_shares);
    return (range){first * block,
                   (tc_share_start(total / block, share + 1, num_shares) - first) * block};
}

static void run_share(void *argument, int share, int num_shares) {
    const job *j = argument;
    const tc_unroll *u = j->u;
    const size_t size = j->cell->itemsize, block = tc_unit_block(size);
    size_t groups = count_groups(j, (size_t)num_shares), lanes = 1;
    if (j->may_wait && weights_per_step(j) * u->batch >= tc_tuning.products_per_thread / 8)
        lanes = TC_MIN((size_t)num_shares / groups, j->at.units / block);
    size_t group = (size_t)share / lanes, lane = (size_t)share % lanes;
    if (group >= groups)
        return;
    char **lists = j->lists + (size_t)share * 3 * j->list_size;
    worker w = {.job = j,
                .loops = tc_real(size),
                .size = size,
                .rows = share_of(u->batch, 1, group, groups),
                .units = share_of(j->at.units, block, lane, lanes),
                .outputs = share_of(j->at.outputs, block, lane, lanes),
                .gate = j->gates + group,
                .lanes = lanes,
                .records = lists,
                .h = lists + j->list_size,
                .deltas = lists + 2 * j->list_size};
    size_t chunk = TC_MIN(u->num_slots, tc_ceil_div(CHUNK_ROWS, w.rows.count));
    unsigned long mode = tc_flush_denormals();
    for (size_t i = 0; i < u->steps; i++) {
        if (!j->backward && i % chunk == 0)
            project_inputs(&w, i, TC_MIN(i + chunk, u->steps));
        list_active(&w, j->backward ? u->steps - 1 - i : i);
        (j->backward ? step_backward : step_forward)(&w);
    }
    tc_restore_denormals(mode);
}

static tc_status run(const tc_team *team, const tc_cell *cell, const tc_unroll *u, bool backward) {
    if (!u->steps || !u->batch)
        return TC_OK;
    job j = {cell, u,   tc_layout_of(cell), backward, team && !team->run, CHUNK_ROWS + u->batch,
             NULL, NULL};
    size_t work = j.at.num_gates * j.at.units * (cell->outputs + (backward ? 0 : cell->inputs));
    int shares =
        tc_team_shares(team, work * TC_MAX(u->batch, 3) * u->steps, tc_tuning.products_per_thread);
    j.lists = malloc((size_t)shares * 3 * j.list_size * sizeof *j.lists);
    j.gates = aligned_alloc(sizeof(gate), (size_t)shares * sizeof(gate));
    tc_status status = j.lists && j.gates ? TC_OK : TC_NO_MEMORY;
    for (int i = 0; status == TC_OK && i < shares; i++)
        atomic_init(&j.gates[i].arrivals, 0);
    if (status == TC_OK)
        tc_team_run(team, shares, run_share, &j);
    free(j.lists);
    free(j.gates);
    return status;
}

tc_status tc_unroll_forward(const tc_team *team, const tc_cell *cell, const tc_unroll *unroll) {
    return run(team, cell, unroll, false);
}

tc_status tc_unroll_backward(const tc_team *team, const tc_cell *cell, const tc_unroll *unroll) {
    return run(team, cell, unroll, true);
}
