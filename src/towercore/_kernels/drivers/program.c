/* The loop over a list of operations, and the tiles of rows that run an imported graph. */
#include "program.h"

#include <string.h>

#include "denormals.h"
#include "team.h"

/* The rows in a graph's tile. The minimum pays for reading the weights, and above it a tile has as
 * many as stay in the cache. Only a tile past MAX_ARENA_BYTES gets fewer than the minimum. */
#define MIN_GRAPH_ROWS 6
#define MAX_GRAPH_ROWS 48
#define MAX_ARENA_BYTES (16 << 20)

static size_t cost_of_cell(const tc_cell *cell) {
    return tc_cost_of(cell->at.num_gates * cell->at.units * (cell->inputs + cell->units + 32),
                      cell->format);
}

size_t tc_cost_of_operation(const tc_run *run, const tc_operation *op) {
    const tc_detail *d = &op->detail;
    switch (op->kind) {
    case TC_PRODUCT:
        return tc_cost_of(run->values[op->target].size * d->product.dense.product.depth,
                          d->product.dense.format);
    case TC_CELL_FORWARD:
    case TC_CELL_BACKWARD:
        return cost_of_cell(d->cell_pass.cell);
    case TC_INNER_SEQUENCE:
        return cost_of_cell(d->inner.cell) * d->inner.steps * d->inner.batch;
    case TC_GRAPH:
        return d->graph->cost;
    case TC_GATHER:
    case TC_MAP:
    case TC_FOLD:
        return 8 * run->values[op->target].size * (op->kind == TC_FOLD ? d->taps.taps : 1);
    default:
        return 0;
    }
}

/* Loads the state in the chunk that runs first, or stores it in the chunk that runs last. */
static void move_state(const tc_piece *p, bool is_loading) {
    const tc_run *run = p->run;
    if (is_loading == run->is_backward ? p->start + p->steps < run->steps : p->start > 0)
        return;
    for (size_t leaf = 0; leaf < run->num_carried; leaf++) {
        const tc_carried *c = run->carried + leaf;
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

static tc_status run_graph(const tc_piece *p, const tc_operation *op);

static tc_status operate(const tc_piece *p, tc_operation *op) {
    switch (op->kind) {
    case TC_LOAD_STATE:
    case TC_STORE_STATE:
        move_state(p, op->kind == TC_LOAD_STATE);
        return TC_OK;
    case TC_COPY_ROWS:
        tc_copy_rows(p, op);
        return TC_OK;
    case TC_PRODUCT:
        return tc_multiply_rows(p, op);
    case TC_CELL_FORWARD:
        return tc_cell_forward(p, op);
    case TC_CELL_BACKWARD:
        return tc_cell_backward(p, op);
    case TC_INNER_SEQUENCE:
        return tc_inner_sequence(p, op);
    case TC_GRAPH:
        return run_graph(p, op);
    case TC_CALL:
        return TC_UNSUPPORTED;
    default:
        tc_operate_on_each_row(p, op);
        return TC_OK;
    }
}

static tc_status run_list(const tc_piece *p, size_t first, size_t end) {
    tc_status status = TC_OK;
    for (size_t i = first; i < end && status == TC_OK; i++)
        status = operate(p, p->run->operations + i);
    return status;
}

tc_status tc_run_chunk(const tc_team *team, tc_run *run, size_t first, size_t end, size_t start,
                       tc_room *room) {
    tc_room own = {0};
    tc_piece p = {.team = team, .run = run, .room = room ? room : &own, .start = start};
    p.steps = TC_MIN(run->chunk_steps, run->steps - start);
    size_t tiles = run->batch > run->tile_rows ? tc_ceil_div(run->batch, run->tile_rows) : 1;
    tc_status status = TC_OK;
    for (; tiles && status == TC_OK; tiles--, p.first_row += p.rows) {
        p.rows = tc_ceil_div(run->batch - p.first_row, tiles);
        status = run_list(&p, first, end);
    }
    if (!room)
        tc_free_room(&own);
    return status;
}

typedef struct graph_job {
    const tc_piece *outer;
    const tc_operation *op;
    size_t num_tiles, tile_rows, row_bytes;
    char *arenas; /* one for each share */
    bool is_shared;
    atomic_int *status;
} graph_job;

/* Copies one row's input and state into its row of the arena, or its output and state out. */
static void move_graph_row(const graph_job *j, size_t step, size_t row, float *arena, bool is_in) {
    const tc_piece *p = j->outer;
    const tc_graph *graph = j->op->detail.graph;
    const size_t position = is_in ? j->op->source : j->op->target;
    const tc_sequence rows = tc_rows_in(p, position);
    char *outer = tc_row_at(&rows, step, row);
    memcpy(is_in ? (char *)(arena + graph->input_at) : outer,
           is_in ? outer : (char *)(arena + graph->output_at),
           p->run->values[position].size * sizeof(float));
    const bool is_reset = p->run->resets && p->run->resets[(p->start + step) * p->run->batch + row];
    for (size_t i = 0; i < j->op->num_carried; i++) {
        const tc_carried *c = p->run->carried + j->op->first_carried + i;
        const char *before = is_reset ? c->start : c->rows;
        if (!is_in)
            memcpy(c->rows + row * c->bytes, arena + graph->states[i].after_at, c->bytes);
        else if (before)
            memcpy(arena + graph->states[i].before_at, before + row * c->bytes, c->bytes);
        else
            memset(arena + graph->states[i].before_at, 0, c->bytes);
    }
}

/* Takes the active rows of one tile through the graph's list, a step after another. */
static void run_graph_tile(const void *argument, size_t tile, int share) {
    const graph_job *j = argument;
    const tc_piece *outer = j->outer;
    const tc_run *run = outer->run;
    const tc_sequence y = tc_rows_in(outer, j->op->target);
    const size_t first = tc_share_start(outer->rows, tile, j->num_tiles);
    const size_t end = tc_share_start(outer->rows, tile + 1, j->num_tiles);
    tc_room own = {0};
    tc_run list = j->op->detail.graph->list;
    tc_piece p = {.team = j->is_shared ? NULL : outer->team, .run = &list, .steps = 1};
    p.room = share ? &own : outer->room;
    p.arena.data = j->arenas + (size_t)share * j->tile_rows * j->row_bytes;
    p.arena.row = (ptrdiff_t)j->row_bytes;
    const unsigned long mode = tc_flush_denormals();
    for (size_t step = 0; step < outer->steps; step++) {
        size_t rows[MAX_GRAPH_ROWS];
        p.rows = 0;
        for (size_t row = first; row < end; row++) {
            if (!run->active || run->active[(outer->start + step) * run->batch + row])
                rows[p.rows++] = row;
            else
                memset(tc_row_at(&y, step, row), 0,
                       run->values[j->op->target].size * sizeof(float));
        }
        for (size_t i = 0; i < p.rows; i++)
            move_graph_row(j, step, rows[i], (float *)tc_row_at(&p.arena, 0, i), true);
        list.is_odd_call = (step + run->is_odd_call) % 2;
        const tc_status status = p.rows ? run_list(&p, 0, list.num_operations) : TC_OK;
        if (status != TC_OK)
            atomic_store(j->status, status);
        for (size_t i = 0; i < p.rows; i++)
            move_graph_row(j, step, rows[i], (float *)tc_row_at(&p.arena, 0, i), false);
    }
    tc_restore_denormals(mode);
    if (share)
        tc_free_room(&own);
}

/* Threads share out tiles of rows. With a single row, they share its large products instead. */
static tc_status run_graph(const tc_piece *p, const tc_operation *op) {
    const tc_graph *graph = op->detail.graph;
    atomic_int status = TC_OK;
    graph_job j = {.outer = p, .op = op, .status = &status};
    if (!p->rows || !p->steps)
        return TC_OK;
    /* An odd number of cache lines, so that neighbouring rows fall in different cache sets. */
    j.row_bytes =
        (tc_ceil_div(graph->arena_size * sizeof(float), TC_LINE_BYTES) | 1) * TC_LINE_BYTES;
    j.tile_rows = TC_MIN(MAX_GRAPH_ROWS, TC_MAX(MIN_GRAPH_ROWS, tc_l2_bytes / 2 / j.row_bytes));
    j.tile_rows = TC_MIN(p->rows, TC_MAX(1, TC_MIN(j.tile_rows, MAX_ARENA_BYTES / j.row_bytes)));
    tc_shares shares = {1, p->team, NULL};
    if (p->rows > 1)
        shares =
            tc_share_out(p->team, graph->cost * p->rows * p->steps, tc_tuning.products_per_thread);
    const size_t count = TC_MIN((size_t)shares.count, p->rows);
    shares.count = (int)count;
    j.is_shared = p->rows > 1;
    j.num_tiles = TC_MIN(p->rows, tc_ceil_div(p->rows, j.tile_rows * count) * count);
    j.arenas = tc_reserve(&p->room->arenas, count * j.tile_rows * j.row_bytes);
    tc_run_chunks(shares, j.arenas ? j.num_tiles : 0, run_graph_tile, &j);
    return j.arenas ? (tc_status)atomic_load(&status) : TC_NO_MEMORY;
}
