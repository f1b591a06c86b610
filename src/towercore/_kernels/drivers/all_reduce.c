/* The schedules of an all-reduce between ranks.
 *
 * A small tree goes whole to every rank, and each adds up all of it. A large one goes in chunks, of
 * which each rank adds up one slice and sends the sum to all, together with the next chunk. Between
 * hosts, a large one takes the schedule in host_sums.c. */
#include "all_reduce.h"

#include <math.h>
#include <string.h>

#include "host_sums.h"
#include "reduce_rules.h"
#include "span.h"
#include "transfer.h"

/* If all ranks' trees are this small together, a second round would cost more than it saves. Two
 * ranks always send whole trees: slices would save them no reads, and their inbox and outbox are
 * the same memory. */
#define WHOLE_BYTES ((size_t)64 << 10)

double tc_sum_of_amounts(const tc_link *link) {
    double sum = 0;
    for (int rank = 0; rank < link->size; rank++)
        sum += link->ballots[rank].amount;
    return sum != 0 && isfinite(sum) && !tc_is_extreme(sum) ? sum : 0;
}

/* Passes on the status of a round. After the first, it finds a mean's divisor. */
static tc_status note_round(tc_rank_job *j, tc_status status) {
    if (status || j->op != TC_MEAN || j->divisor != 0)
        return status;
    return (j->divisor = tc_sum_of_amounts(j->link)) == 0 ? TC_TOWER_MISMATCH : TC_OK;
}

/* Adds up a span of all ranks' trees into the target, and into `outbox` unless that is NULL. The
 * other ranks' terms are in their `box`. */
static void add_boxes(const tc_rank_job *j, size_t begin, size_t end, tc_box box, char *outbox) {
    const tc_link *link = j->link;
    for (int rank = 0; rank < link->size; rank++)
        tc_terms(link)[rank] = rank == link->rank || link->ballots[rank].amount == 0 ? NULL
                               : box == TC_IN ? tc_shared_box(link, rank, box)
                                              : tc_common_box(link, rank, box);
    tc_add_up(j, &(tc_sum){begin, end, 0, link->size, link->ballots[link->rank].amount != 0, true,
                           true, outbox != NULL, outbox ? outbox : link->scratch});
}

static tc_status send_whole(tc_rank_job *j) {
    tc_link *link = j->link;
    const size_t room = tc_common_room(link, (size_t)link->size) - TC_CUT_BYTES;
    for (size_t begin = 0, end; j->ballot || begin < tc_total_bytes(j->layout); begin = end) {
        end = tc_cut_at(j->layout, begin + room);
        for (int rank = 0; rank < link->size; rank++)
            link->peers[rank].common_bytes = end - begin;
        tc_status status = tc_open_common(link, &j->ballot);
        if (status)
            return status;
        tc_read_span(j->layout, j->source, begin, end, tc_common_box(link, link->rank, TC_OUT));
        if ((status = note_round(j, tc_swap_common(link, &j->ballot))))
            return status;
        add_boxes(j, begin, end, TC_COMMON_IN, NULL);
    }
    return TC_OK;
}

static size_t edge(const tc_rank_job *j, size_t chunk_bytes, size_t chunk, int rank) {
    return tc_slice_edge(j, chunk_bytes, chunk, j->link->size, rank);
}

static tc_status send_slices(tc_rank_job *j) {
    tc_link *link = j->link;
    const int own = link->rank;
    const size_t bytes = (link->box_bytes - TC_CUT_BYTES) * (size_t)link->size;
    for (size_t chunk = 0; chunk <= tc_ceil_div(tc_total_bytes(j->layout), bytes); chunk++) {
        for (int rank = 0; rank < link->size; rank++)
            if (rank != own)
                tc_read_span(j->layout, j->source, edge(j, bytes, chunk, rank),
                             edge(j, bytes, chunk, rank + 1), tc_shared_box(link, rank, TC_OUT));
        const tc_status status = note_round(j, tc_swap_private(link, chunk ? NULL : j->ballot));
        if (status)
            return status;
        for (int rank = 0; chunk && rank < link->size; rank++)
            if (rank != own)
                tc_write_span(j->layout, j->target, edge(j, bytes, chunk - 1, rank),
                              edge(j, bytes, chunk - 1, rank + 1),
                              tc_shared_box(link, rank, TC_COMMON_IN));
        add_boxes(j, edge(j, bytes, chunk, own), edge(j, bytes, chunk, own + 1), TC_IN,
                  tc_shared_box(link, own, TC_OUT));
    }
    return TC_OK;
}

static tc_status reduce_ranks(tc_rank_job *j) {
    tc_link *link = j->link;
    if (link->size <= 2 || tc_total_bytes(j->layout) <= WHOLE_BYTES / (size_t)link->size)
        return send_whole(j);
    if (link->num_hosts == 1)
        return send_slices(j);
    const tc_status status = note_round(j, tc_link_agree(link, j->ballot));
    return status ? status : tc_reduce_by_hosts(j);
}

tc_status tc_reduce_towers(const tc_team *team, tc_link *link, tc_ballot ballot,
                           tc_tree_reduction r, const tc_site **sites,
                           const tc_subtotal *subtotal) {
    r.sites = sites;
    if (!link)
        return tc_reduce_trees(team, &r);
    const tc_site **outputs = sites + r.num_inputs, *first_output = *outputs;
    tc_rank_job j = {team,     link,           r.op,   r.divisor,   &ballot,
                     r.layout, r.input_dtypes, *sites, first_output};
    tc_status status = TC_OK;
    if (subtotal) {
        *outputs = j.source = subtotal->sites, j.layout = subtotal->layout,
        j.dtypes = subtotal->dtypes;
        status =
            tc_reduce_trees(team, &(tc_tree_reduction){r.op, r.weights, 1, r.layout, r.input_dtypes,
                                                       j.dtypes, r.num_inputs, 1, sites});
        *outputs = first_output;
    }
    /* Half types are rounded only at the end, so until then their total stays in `subtotal`. */
    const bool is_rounded =
        subtotal && memcmp(j.dtypes, r.output_dtypes, j.layout->count * sizeof *j.dtypes);
    j.target = is_rounded ? j.source : j.target;
    if (status || (status = reduce_ranks(&j)))
        return status;
    if (is_rounded) {
        outputs[-1] = j.target;
        return tc_reduce_trees(team, &(tc_tree_reduction){r.op, NULL, 1, j.layout, j.dtypes,
                                                          r.output_dtypes, 1, r.num_outputs,
                                                          outputs - 1});
    }
    for (size_t i = 1; i < r.num_outputs; i++)
        tc_transfer(team, j.layout, outputs[i], j.target);
    return TC_OK;
}
