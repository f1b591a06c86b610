/* Shares a cell's pass over a sequence among threads. The threads form groups, which divide the
 * batch and never wait for each other. Within a group each thread has a lane, which is a range of
 * the units. Lanes wait for each other before each product that needs all units of the previous
 * result, so a step has one phase for each such product. */
#include "recurrent.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "cell_step.h"
#include "denormals.h"
#include "lanes.h"
#include "relay.h"

/* Inputs are multiplied this many rows at a time, so that their weights are read less often. */
#define CHUNK_ROWS 96
/* Recurrent weights up to these sizes stay in one core's L2, and in its share of L3. */
#define L2_WEIGHT_BYTES (tc_l2_bytes / 5 * 3)
#define L3_WEIGHT_BYTES (3 << 20)

typedef struct job {
    const tc_cell *cell;
    const tc_unroll *u;
    bool backward;
    size_t groups, lanes_per_group, chunk_steps;
    size_t list_size;                      /* of each of a thread's three lists */
    size_t coded_bytes, coded_state_bytes; /* of a thread's quantized rows, and their first part */
    char **lists, *coded;
    tc_lane *lanes;
    tc_chain *chains;
    tc_crew *crew;
} job;

/* A thread's place in the job, which changes when it takes over another's rows or units. */
typedef struct seat {
    const job *job;
    size_t group, lane;
    tc_cell_work work;
} seat;

static tc_cell_range share_of(size_t total, size_t block, size_t share, size_t num_shares) {
    size_t first = tc_share_start(total / block, share, num_shares);
    return (tc_cell_range){first * block,
                           (tc_share_start(total / block, share + 1, num_shares) - first) * block};
}

static void enter_group(seat *s, size_t group) {
    s->group = group;
    s->work.rows = share_of(s->job->u->batch, 1, group, s->job->groups);
    s->work.step = SIZE_MAX; /* so that its rows are listed anew */
}

static void enter_lane(seat *s, size_t lane) {
    const job *j = s->job;
    const size_t block = tc_unit_block(j->cell->itemsize);
    s->lane = lane;
    s->work.units = share_of(j->cell->at.units, block, lane, j->lanes_per_group);
    s->work.outputs = share_of(j->cell->at.outputs, block, lane, j->lanes_per_group);
}

/* Each phase but the first is one product of a step. The phase that ends a step begins the next. */
static void run_phase(void *context, size_t phase, size_t lane) {
    seat *s = context;
    const job *j = s->job;
    const size_t steps = j->u->steps;
    const bool has_second = tc_has_second_product(j->cell), is_halfway = has_second && phase % 2;
    const size_t begun = (phase + has_second) >> has_second;
    if (lane != s->lane)
        enter_lane(s, lane);
    if (begun)
        tc_continue_step(&s->work, j->backward ? steps - begun : begun - 1, is_halfway);
    if (!is_halfway && begun < steps)
        tc_begin_step(&s->work, j->backward ? steps - 1 - begun : begun);
}

static void run_group_phase(void *context, size_t phase, size_t group) {
    seat *s = context;
    if (group != s->group)
        enter_group(s, group);
    run_phase(s, phase, 0);
}

static void run_share(void *argument, int share, int num_shares) {
    const job *j = argument;
    const size_t group = (size_t)share / j->lanes_per_group;
    const size_t num_phases = 1 + (j->u->steps << tc_has_second_product(j->cell));
    (void)num_shares;
    char **lists = j->lists + (size_t)share * 3 * j->list_size;
    char *coded = j->coded + (size_t)share * j->coded_bytes;
    seat s = {.job = j,
              .lane = SIZE_MAX,
              .work = {.cell = j->cell,
                       .u = j->u,
                       .loops = tc_real(j->cell->itemsize),
                       .size = j->cell->itemsize,
                       .backward = j->backward,
                       .shares_units = j->lanes_per_group > 1,
                       .chunk_steps = j->chunk_steps,
                       .records = lists,
                       .h = lists + j->list_size,
                       .deltas = lists + 2 * j->list_size,
                       .coded_state = coded,
                       .coded_inputs = coded + j->coded_state_bytes}};
    enter_group(&s, group);
    unsigned long mode = tc_flush_denormals();
    if (j->lanes_per_group == 1)
        tc_run_relay(j->chains, j->groups, num_phases, group, run_group_phase, &s);
    else
        tc_run_phases(&(tc_phases){.lanes = j->lanes + group * j->lanes_per_group,
                                   .num_lanes = j->lanes_per_group,
                                   .num_phases = num_phases,
                                   .crew = j->crew,
                                   .share = share,
                                   .own_lane = (size_t)share % j->lanes_per_group,
                                   .run = run_phase,
                                   .context = &s});
    tc_restore_denormals(mode);
}

/* Chooses the numbers of groups and lanes. Lanes pass the state from core to core in every step,
 * which is slow between cores that share no cache. So they are used only if the batch is too small
 * to divide, or if each group would have too few rows to repay reading the weights from a distant
 * cache, or packing them for itself. */
static void form_groups(job *j, size_t threads) {
    const size_t batch = j->u->batch,
                 weights = j->cell->at.num_gates * j->cell->at.units * j->cell->outputs;
    const size_t bytes = weights * tc_weight_size(j->cell->format, j->cell->itemsize);
    const bool worth_waiting =
        tc_cost_of(weights * batch, j->cell->format) >= tc_tuning.products_per_thread / 8;
    const size_t min_rows = !worth_waiting             ? 1
                            : j->cell->is_unpacked     ? 128
                            : bytes <= L2_WEIGHT_BYTES ? 2
                            : bytes <= L3_WEIGHT_BYTES ? 4
                                                       : 16;
    j->groups = TC_MAX(1, TC_MIN(threads, batch / min_rows));
    while (worth_waiting && threads % j->groups)
        j->groups--;
    const size_t blocks = j->cell->at.units / tc_unit_block(j->cell->itemsize);
    j->lanes_per_group = worth_waiting ? TC_MIN(threads / j->groups, blocks) : 1;
}

static tc_status run(const tc_team *team, const tc_cell *cell, const tc_unroll *u, bool backward) {
    if (!u->steps || !u->batch)
        return TC_OK;
    job j = {.cell = cell, .u = u, .backward = backward};
    size_t work =
        cell->at.num_gates * cell->at.units * (cell->outputs + (backward ? 0 : cell->inputs));
    tc_shares shares =
        tc_share_out(team, tc_cost_of(work * TC_MAX(u->batch, 3) * u->steps, cell->format),
                     tc_tuning.products_per_thread);
    form_groups(&j, (size_t)shares.count);
    const size_t count = j.groups * j.lanes_per_group;
    shares.count = (int)count;
    j.crew = shares.crew;
    const size_t most_rows = tc_ceil_div(u->batch, j.groups);
    j.chunk_steps = TC_MIN(u->ring_steps, tc_ceil_div(CHUNK_ROWS, most_rows));
    /* Whole lines, so that no two threads write to the same one. */
    j.list_size = tc_ceil_div(j.chunk_steps * most_rows, TC_LINE_BYTES) * TC_LINE_BYTES;
    const size_t zeroed = count * (sizeof(tc_lane) + sizeof(tc_chain));
    if (tc_is_integer(cell->format)) {
        const tc_narrow_loops *loops = tc_narrow[cell->format];
        j.coded_state_bytes = most_rows * loops->row_bytes(TC_MAX(cell->units, cell->outputs));
        j.coded_bytes =
            j.coded_state_bytes + j.chunk_steps * most_rows * loops->row_bytes(cell->inputs);
    }
    const size_t bytes = zeroed + count * (3 * j.list_size * sizeof *j.lists + j.coded_bytes);
    tc_lane few[16]; /* This is enough for a single step, which an allocation would slow down. */
    tc_scratch own = {0};
    j.lanes =
        bytes <= sizeof few ? few : (tc_lane *)tc_reserve(u->scratch ? u->scratch : &own, bytes);
    if (!j.lanes)
        return TC_NO_MEMORY;
    memset(j.lanes, 0, zeroed);
    j.chains = (tc_chain *)(j.lanes + count);
    j.lists = (char **)(j.chains + count);
    j.coded = (char *)(j.lists + count * 3 * j.list_size);
    tc_run_shares(shares, run_share, &j);
    free(own.data);
    return TC_OK;
}

tc_status tc_unroll_forward(const tc_team *team, const tc_cell *cell, const tc_unroll *unroll) {
    return run(team, cell, unroll, false);
}

tc_status tc_unroll_backward(const tc_team *team, const tc_cell *cell, const tc_unroll *unroll) {
    return run(team, cell, unroll, true);
}
