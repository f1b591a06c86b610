#include "recurrent.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "denormals.h"
#include "lanes.h"
#include "relay.h"

/* Inputs are projected this many rows at a time, which pays for reading their weights. */
#define CHUNK_ROWS 96
/* Recurrent weights up to these sizes stay in one core's L2, and in its share of L3. */
#define L2_WEIGHT_BYTES (tc_l2_bytes / 5 * 3)
#define L3_WEIGHT_BYTES (3 << 20)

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

typedef struct job {
    const tc_cell *cell;
    const tc_unroll *u;
    tc_cell_layout at;
    bool backward;
    size_t groups, lanes_per_group;
    size_t chunk_steps; /* how many steps' inputs are projected together */
    size_t list_size;   /* of each of a worker's three lists */
    char **lists;
    tc_lane *lanes;
    tc_chain *chains;
    tc_crew *crew;
} job;

typedef struct range {
    size_t first, count;
} range;

/* Threads form groups, which share out the batch and never meet. The lanes of one group share out
 * the units, so a step has a phase for each product that needs all units of the last result. */
typedef struct worker {
    const job *job;
    const tc_real_loops *loops;
    size_t size; /* of a value */
    size_t group, lane;
    range rows, units, outputs; /* of that group and that lane */
    size_t step, count;         /* the current step, and how many of the group's rows are active */
    char **records, **h, **deltas; /* of those rows */
} worker;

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
    const size_t slot = step % u->num_slots;
    w->step = step;
    w->count = 0;
    for (size_t row = w->rows.first; row < w->rows.first + w->rows.count; row++) {
        if (!is_active(u, step, row))
            continue;
        w->records[w->count] = tc_row_at(&u->records, slot, row);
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

/* The columns of a packed matrix from `col`, and its rows from `k`. */
static const void *panels_at(const worker *w, const void *panels, size_t depth, size_t col,
                             size_t k) {
    return (const char *)panels + (col * depth + k * w->loops->panel_cols) * w->size;
}

static const void *recurrent_gate(const worker *w, size_t gate) {
    const job *j = w->job;
    if (j->backward)
        return panels_at(w, j->cell->recurrent, j->at.num_gates * j->at.units, w->outputs.first,
                         gate * j->at.units);
    return panels_at(w, j->cell->recurrent, j->cell->outputs, gate * j->at.units + w->units.first,
                     0);
}

/* A product of the active rows. */
static void multiply(const worker *w, tc_product p) {
    p.rows = w->count;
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
    const size_t num_gates = w->job->at.num_gates, units = w->job->at.units;
    for (size_t gate = 0; gate < num_gates; gate++) {
        const size_t col = gate * units + w->units.first;
        multiply(w, (tc_product){.a = x,
                                 .c = w->records,
                                 .c_offset = col,
                                 .depth = cell->inputs,
                                 .cols = w->units.count,
                                 .panels = panels_at(w, cell->kernel, cell->inputs, col, 0),
                                 .panel_depth = cell->inputs,
                                 .bias = (const char *)cell->bias + col * w->size,
                                 .upcoming =
                                     gate + 1 < num_gates
                                         ? panels_at(w, cell->kernel, cell->inputs, col + units, 0)
                                         : NULL});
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
static void recur(const worker *w, size_t from, size_t gate, size_t next_gate, const char *bias) {
    const tc_cell *cell = w->job->cell;
    size_t units = w->job->at.units, first = w->units.first;
    multiply(w, (tc_product){.a = w->records,
                             .a_offset = from,
                             .c = w->records,
                             .c_offset = (bias ? 3 : gate) * units + first,
                             .depth = cell->outputs,
                             .cols = w->units.count,
                             .panels = recurrent_gate(w, gate),
                             .panel_depth = cell->outputs,
                             .bias = bias ? bias + first * w->size : NULL,
                             .accumulate = !bias,
                             .upcoming = recurrent_gate(w, next_gate)});
}

static void project_output(const worker *w) {
    const tc_cell *cell = w->job->cell;
    const tc_cell_layout *at = &w->job->at;
    size_t first = w->outputs.first;
    multiply(w, (tc_product){.a = w->records,
                             .a_offset = at->unprojected,
                             .c = w->records,
                             .c_offset = at->unclipped + first,
                             .depth = cell->units,
                             .cols = w->outputs.count,
                             .panels = panels_at(w, cell->projection, cell->units, first, 0),
                             .panel_depth = cell->units});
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

static void begin_forward(worker *w, size_t step) {
    if (step % w->job->chunk_steps == 0)
        project_inputs(w, step, TC_MIN(step + w->job->chunk_steps, w->job->u->steps));
    list_active(w, step);
    take_state(w);
}

static void gates_forward(const worker *w) {
    const tc_cell *cell = w->job->cell;
    if (w->job->lanes_per_group > 1 && w->count <= 4)
        fetch_state(w);
    /* Odd steps take the gates backwards, and so start with the weights still in the cache. */
    const size_t last = (cell->kind == TC_GRU_BEFORE_CELL ? 2 : w->job->at.num_gates) - 1;
    for (size_t i = 0; i <= last; i++) {
        const size_t next = TC_MIN(i + 1, last), gate = w->step % 2 ? last - i : i;
        recur(w, w->job->at.h_in, gate, w->step % 2 ? last - next : next,
              cell->kind == TC_GRU_AFTER_CELL && gate == 2 ? cell->candidate_bias : NULL);
    }
    static const tc_cell_stage stages[] = {TC_TANH_FORWARD, TC_RELU_FORWARD, TC_LSTM_FORWARD,
                                           TC_GRU_AFTER_FORWARD, TC_GRU_RESET_FORWARD};
    run_stage(w, stages[cell->kind]);
}

static void second_forward(const worker *w) {
    if (w->job->cell->projected) {
        project_output(w);
        return;
    }
    recur(w, 3 * w->job->at.units, 2, 2, NULL);
    run_stage(w, TC_GRU_BLEND_FORWARD);
}

static void end_forward(const worker *w) {
    const tc_unroll *u = w->job->u;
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
    multiply(w, (tc_product){.a = w->deltas,
                             .a_offset = from * at->units,
                             .c = c,
                             .c_offset = c_offset + w->outputs.first,
                             .depth = w->job->cell->units,
                             .cols = w->outputs.count,
                             .panels = recurrent_gate(w, gate),
                             .panel_depth = at->num_gates * at->units,
                             .accumulate = accumulate,
                             .upcoming = recurrent_gate(w, (gate + 1) % at->num_gates)});
}

static void stage_backward(const worker *w) {
    static const tc_cell_stage stages[] = {TC_TANH_BACKWARD, TC_RELU_BACKWARD, TC_LSTM_BACKWARD,
                                           TC_GRU_AFTER_BACKWARD, TC_GRU_BLEND_BACKWARD};
    run_stage(w, stages[w->job->cell->kind]);
}

static void begin_backward(worker *w, size_t step) {
    const tc_cell *cell = w->job->cell;
    const tc_unroll *u = w->job->u;
    const tc_cell_layout *at = &w->job->at;
    const size_t first = w->outputs.first;
    tc_combine add = tc_active->reduce[w->size == sizeof(float) ? TC_FLOAT32 : TC_FLOAT64].add;
    list_active(w, step);
    for (size_t row = w->rows.first; real_outputs(w) && row < w->rows.first + w->rows.count; row++)
        if (is_active(u, step, row))
            add(h_at(w, row), h_at(w, row), tc_row_at(&u->y, step, row) + first * w->size,
                real_outputs(w));
    if (!cell->projected) {
        stage_backward(w);
        return;
    }
    for (size_t i = 0; i < w->count; i++)
        w->loops->clip_backward(w->deltas[i] + (at->d_projected + first) * w->size,
                                w->h[i] + first * w->size,
                                w->records[i] + (at->unclipped + first) * w->size,
                                cell->projection_clip, w->outputs.count);
}

static void second_backward(const worker *w) {
    const tc_cell *cell = w->job->cell;
    const tc_cell_layout *at = &w->job->at;
    if (!cell->projected) {
        recur_backward(w, 2, 2, w->deltas, 3 * at->units, false);
        run_stage(w, TC_GRU_RESET_BACKWARD);
        return;
    }
    multiply(
        w, (tc_product){.a = w->deltas,
                        .a_offset = at->d_projected,
                        .c = w->deltas,
                        .c_offset = at->d_unprojected + w->units.first,
                        .depth = cell->outputs,
                        .cols = w->units.count,
                        .panels = panels_at(w, cell->projection, cell->outputs, w->units.first, 0),
                        .panel_depth = cell->outputs});
    stage_backward(w);
}

static void gates_backward(const worker *w) {
    const tc_cell_kind kind = w->job->cell->kind;
    const size_t num_gates = kind == TC_GRU_BEFORE_CELL ? 2 : w->job->at.num_gates;
    /* A GRU's stage has left in h the gradient that bypasses the products. */
    for (size_t gate = 0; gate < num_gates; gate++)
        recur_backward(w, kind == TC_GRU_AFTER_CELL && gate == 2 ? 3 : gate, gate, w->h, 0,
                       gate || kind > TC_LSTM_CELL);
}

static void end_backward(const worker *w) {
    for (size_t row = w->rows.first; row < w->rows.first + w->rows.count; row++)
        if (is_active(w->job->u, w->step, row))
            mask_state(w, row);
}

/* A projection, and the candidate of a GRU that resets before the product, are a second product. */
static bool has_second_product(const tc_cell *cell) {
    return cell->projected || cell->kind == TC_GRU_BEFORE_CELL;
}

static range share_of(size_t total, size_t block, size_t share, size_t num_shares) {
    size_t first = tc_share_start(total / block, share, num_shares);
    return (range){first * block,
                   (tc_share_start(total / block, share + 1, num_shares) - first) * block};
}

static void enter_group(worker *w, size_t group) {
    w->group = group;
    w->rows = share_of(w->job->u->batch, 1, group, w->job->groups);
    w->step = SIZE_MAX; /* so that its rows are listed anew */
}

static void enter_lane(worker *w, size_t lane) {
    const job *j = w->job;
    const size_t block = tc_unit_block(w->size);
    w->lane = lane;
    w->units = share_of(j->at.units, block, lane, j->lanes_per_group);
    w->outputs = share_of(j->at.outputs, block, lane, j->lanes_per_group);
}

/* Each phase but the first is one product of a step. The phase that ends a step begins the next. */
static void run_phase(void *context, size_t phase, size_t lane) {
    worker *w = context;
    const job *j = w->job;
    const size_t steps = j->u->steps;
    const bool has_second = has_second_product(j->cell), is_halfway = has_second && phase % 2;
    const size_t begun = (phase + has_second) >> has_second;
    if (lane != w->lane)
        enter_lane(w, lane);
    if (begun) {
        const size_t step = j->backward ? steps - begun : begun - 1;
        if (step != w->step)
            list_active(w, step);
        if (j->backward)
            (is_halfway ? second_backward : gates_backward)(w);
        else
            (has_second && !is_halfway ? second_forward : gates_forward)(w);
        if (is_halfway)
            return;
        (j->backward ? end_backward : end_forward)(w);
    }
    if (begun < steps && j->backward)
        begin_backward(w, steps - 1 - begun);
    else if (begun < steps)
        begin_forward(w, begun);
}

static void run_group_phase(void *context, size_t phase, size_t group) {
    worker *w = context;
    if (group != w->group)
        enter_group(w, group);
    run_phase(w, phase, 0);
}

static void run_share(void *argument, int share, int num_shares) {
    const job *j = argument;
    const size_t group = (size_t)share / j->lanes_per_group;
    const size_t num_phases = 1 + (j->u->steps << has_second_product(j->cell));
    (void)num_shares;
    char **lists = j->lists + (size_t)share * 3 * j->list_size;
    worker w = {.job = j,
                .loops = tc_real(j->cell->itemsize),
                .size = j->cell->itemsize,
                .lane = SIZE_MAX,
                .records = lists,
                .h = lists + j->list_size,
                .deltas = lists + 2 * j->list_size};
    enter_group(&w, group);
    unsigned long mode = tc_flush_denormals();
    if (j->lanes_per_group == 1)
        tc_run_relay(j->chains, j->groups, num_phases, group, run_group_phase, &w);
    else
        tc_run_phases(&(tc_phases){.lanes = j->lanes + group * j->lanes_per_group,
                                   .num_lanes = j->lanes_per_group,
                                   .num_phases = num_phases,
                                   .crew = j->crew,
                                   .share = share,
                                   .own_lane = (size_t)share % j->lanes_per_group,
                                   .run = run_phase,
                                   .context = &w});
    tc_restore_denormals(mode);
}

/* Lanes pass the state from core to core in every step, which is slow between cores that share no
 * cache. So they are for batches too small to share out, and for weights that every group would
 * otherwise read from afar for only a few rows. */
static void form_groups(job *j, size_t threads) {
    const size_t batch = j->u->batch, weights = j->at.num_gates * j->at.units * j->cell->outputs;
    const size_t bytes = weights * j->cell->itemsize;
    const bool worth_waiting = weights * batch >= tc_tuning.products_per_thread / 8;
    const size_t min_rows = !worth_waiting             ? 1
                            : bytes <= L2_WEIGHT_BYTES ? 2
                            : bytes <= L3_WEIGHT_BYTES ? 4
                                                       : 16;
    j->groups = TC_MAX(1, TC_MIN(threads, batch / min_rows));
    while (worth_waiting && threads % j->groups)
        j->groups--;
    const size_t blocks = j->at.units / tc_unit_block(j->cell->itemsize);
    j->lanes_per_group = worth_waiting ? TC_MIN(threads / j->groups, blocks) : 1;
}

static tc_status run(const tc_team *team, const tc_cell *cell, const tc_unroll *u, bool backward) {
    if (!u->steps || !u->batch)
        return TC_OK;
    job j = {.cell = cell, .u = u, .at = tc_layout_of(cell), .backward = backward};
    size_t work = j.at.num_gates * j.at.units * (cell->outputs + (backward ? 0 : cell->inputs));
    tc_shares shares =
        tc_share_out(team, work * TC_MAX(u->batch, 3) * u->steps, tc_tuning.products_per_thread);
    form_groups(&j, (size_t)shares.count);
    const size_t count = j.groups * j.lanes_per_group;
    shares.count = (int)count;
    j.crew = shares.crew;
    const size_t most_rows = tc_ceil_div(u->batch, j.groups);
    j.chunk_steps = TC_MIN(u->num_slots, tc_ceil_div(CHUNK_ROWS, most_rows));
    /* Whole lines, so that no two threads write to the same one. */
    j.list_size = tc_ceil_div(j.chunk_steps * most_rows, TC_LINE_BYTES) * TC_LINE_BYTES;
    const size_t zeroed = count * (sizeof(tc_lane) + sizeof(tc_chain));
    j.lanes = aligned_alloc(TC_LINE_BYTES, zeroed + count * 3 * j.list_size * sizeof *j.lists);
    if (!j.lanes)
        return TC_NO_MEMORY;
    memset(j.lanes, 0, zeroed);
    j.chains = (tc_chain *)(j.lanes + count);
    j.lists = (char **)(j.chains + count);
    tc_run_shares(shares, run_share, &j);
    free(j.lanes);
    return TC_OK;
}

tc_status tc_unroll_forward(const tc_team *team, const tc_cell *cell, const tc_unroll *unroll) {
    return run(team, cell, unroll, false);
}

tc_status tc_unroll_backward(const tc_team *team, const tc_cell *cell, const tc_unroll *unroll) {
    return run(team, cell, unroll, true);
}
