/* A small tree goes whole to every rank, and each adds up all of it. A large one goes in chunks, of
 * which each rank adds up one slice and sends the sum to all, together with the next chunk. */
#include "all_reduce.h"

#include <math.h>

#include "reduce.h"
#include "reduce_rules.h"
#include "span.h"

/* If all ranks' trees are this small together, a second round would cost more than it saves. Two
 * ranks read as much of each other's either way, and could not keep a sum in their outbox while
 * they read an inbox. */
#define WHOLE_BYTES ((size_t)64 << 10)

typedef struct job {
    const tc_team *team;
    tc_link *link;
    tc_rank_reduction r;
    size_t total_bytes, chunk_bytes;
} job;

double tc_sum_of_amounts(const tc_link *link) {
    double sum = 0;
    for (int rank = 0; rank < link->size; rank++)
        sum += link->records[rank].amount;
    return sum != 0 && isfinite(sum) && !tc_is_extreme(sum) ? sum : 0;
}

static tc_status swap(job *j, bool is_first) {
    const tc_status status = tc_link_swap(j->link, is_first ? &j->r.record : NULL);
    if (status || j->r.op != TC_MEAN || j->r.divisor != 0)
        return status;
    return (j->r.divisor = tc_sum_of_amounts(j->link)) == 0 ? TC_TOWER_MISMATCH : TC_OK;
}

/* Reduces the bytes `from` to `to` of a span that starts at `begin`. They are of the dtype of
 * `leaf`. The other ranks' are in `box`, and the result goes to the target and, if `keeps`, to
 * `flat`, which otherwise is scratch. */
static void combine_run(const job *j, size_t leaf, size_t begin, size_t from, size_t to, tc_box box,
                        char *flat, bool keeps) {
    const tc_link *link = j->link;
    const tc_layout *layout = j->r.layout;
    const size_t size = (size_t)link->size, offset = from - begin;
    const ptrdiff_t itemsize = layout->itemsizes[leaf], bytes = (ptrdiff_t)(to - from);
    const ptrdiff_t ndim = 1, shape_at = 0, length = bytes / itemsize;
    const tc_steps unaligned = {NULL, itemsize, 0};
    const tc_steps *steps = offset % (size_t)itemsize ? &unaligned : NULL;
    const tc_site here = {flat + offset, steps};
    char *own = tc_span_address(layout, j->r.source, from, to);
    char *target = tc_span_address(layout, j->r.target, from, to);

    tc_site *sites = tc_scratch_words(link);
    const tc_site **trees = (const tc_site **)(sites + size + 2);
    for (size_t tree = 0; tree < size + 2; tree++)
        trees[tree] = sites + tree;
    for (int rank = 0; rank < link->size; rank++)
        if (link->records[rank].amount == 0)
            sites[rank] = (tc_site){NULL, NULL};
        else if (rank != link->rank)
            sites[rank] = (tc_site){tc_box_of(link, rank, box) + offset, steps};
        else
            sites[rank] = own ? (tc_site){own, NULL} : here;
    sites[size] = target ? (tc_site){target, NULL} : here;
    sites[size + 1] = here;

    if (!own)
        tc_read_span(layout, j->r.source, from, to, here.data);
    const tc_layout run = {1, &bytes, &itemsize, &ndim, &shape_at, &length};
    const ptrdiff_t *dtype = j->r.dtypes + leaf;
    /* Without weights it cannot fail. */
    tc_reduce_trees(j->team, &(tc_tree_reduction){j->r.op, NULL, j->r.divisor, &run, dtype, dtype,
                                                  size, target && keeps ? 2 : 1, trees});
    if (!target)
        tc_write_span(layout, j->r.target, from, to, here.data);
}

/* Neighbouring leaves of one dtype are reduced as one, however small they are. */
static void combine(const job *j, size_t begin, size_t end, tc_box box, char *flat, bool keeps) {
    const ptrdiff_t *ends = j->r.layout->ends, *dtypes = j->r.dtypes;
    size_t leaf = tc_leaf_at(j->r.layout, begin);
    for (size_t from = begin, to; from < end; from = to, leaf++) {
        while ((size_t)ends[leaf] < end && dtypes[leaf + 1] == dtypes[leaf])
            leaf++;
        if ((to = TC_MIN((size_t)ends[leaf], end)) > from)
            combine_run(j, leaf, begin, from, to, box, flat, keeps);
    }
}

/* Where a slice of a chunk begins. Chunks past the last are empty. */
static size_t edge(const job *j, size_t chunk, int slice) {
    const size_t start = TC_MIN(chunk * j->chunk_bytes, j->total_bytes);
    const size_t bytes = TC_MIN(j->chunk_bytes, j->total_bytes - start);
    const size_t share = tc_ceil_div(bytes, TC_LINE_BYTES * (size_t)j->link->size) * TC_LINE_BYTES;
    return tc_cut_at(j->r.layout, start + TC_MIN(bytes, share * (size_t)slice));
}

static size_t slice_bytes(const job *j, size_t chunk, int slice) {
    return edge(j, chunk, slice + 1) - edge(j, chunk, slice);
}

static tc_status send_whole(job *j) {
    tc_link *link = j->link;
    j->chunk_bytes = tc_lone_box_bytes(link) - TC_CUT_BYTES;
    for (size_t begin = 0, end, chunk = 0; !chunk || begin < j->total_bytes; begin = end, chunk++) {
        end = tc_cut_at(j->r.layout, begin + j->chunk_bytes);
        tc_read_span(j->r.layout, j->r.source, begin, end, tc_box_of(link, link->rank, TC_OUT));
        for (int rank = 0; rank < link->size; rank++)
            tc_expect(link, rank, rank == link->rank ? end - begin : 0, 0, end - begin);
        const tc_status status = swap(j, !chunk);
        if (status)
            return status;
        combine(j, begin, end, TC_COMMON_IN, link->scratch, false);
    }
    return TC_OK;
}

static tc_status send_slices(job *j) {
    tc_link *link = j->link;
    const int own = link->rank;
    j->chunk_bytes = (link->box_bytes - TC_CUT_BYTES) * (size_t)link->size;
    for (size_t chunk = 0; chunk <= tc_ceil_div(j->total_bytes, j->chunk_bytes); chunk++) {
        const size_t begin = edge(j, chunk, own), end = edge(j, chunk, own + 1);
        for (int rank = 0; rank < link->size; rank++) {
            const size_t sum_bytes = chunk ? slice_bytes(j, chunk - 1, rank) : 0;
            const size_t from = edge(j, chunk, rank), to = edge(j, chunk, rank + 1);
            if (rank != own)
                tc_read_span(j->r.layout, j->r.source, from, to, tc_box_of(link, rank, TC_OUT));
            tc_expect(link, rank, rank == own ? sum_bytes : to - from, end - begin, sum_bytes);
        }
        const tc_status status = swap(j, !chunk);
        if (status)
            return status;
        for (int rank = 0; chunk && rank < link->size; rank++)
            if (rank != own)
                tc_write_span(j->r.layout, j->r.target, edge(j, chunk - 1, rank),
                              edge(j, chunk - 1, rank + 1), tc_box_of(link, rank, TC_COMMON_IN));
        combine(j, begin, end, TC_IN, tc_box_of(link, own, TC_OUT), true);
    }
    return TC_OK;
}

tc_status tc_all_reduce_ranks(const tc_team *team, tc_link *link, const tc_rank_reduction *r) {
    job j = {team, link, *r, tc_total_bytes(r->layout), 0};
    const bool is_whole = link->size <= 2 || j.total_bytes <= WHOLE_BYTES / (size_t)link->size;
    return is_whole ? send_whole(&j) : send_slices(&j);
}
