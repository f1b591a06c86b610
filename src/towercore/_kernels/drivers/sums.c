/* Turns a sum over flat terms into calls of the reduction of trees. */
#include "sums.h"

#include "reduce.h"
#include "span.h"

/* Adds the bytes `from` to `to`, which are of the dtype of `leaf`. */
static void add_run(const tc_rank_job *j, const tc_sum *s, size_t leaf, size_t from, size_t to) {
    const tc_link *link = j->link;
    const size_t count = (size_t)s->count, offset = from - s->begin;
    const ptrdiff_t itemsize = j->layout->itemsizes[leaf], bytes = (ptrdiff_t)(to - from);
    const ptrdiff_t ndim = 1, shape_at = 0, length = bytes / itemsize;
    const tc_steps unaligned = {NULL, itemsize, 0};
    const uintptr_t low_bits = (uintptr_t)TC_MIN(itemsize, 16) - 1;
    const tc_site flat = {s->flat + offset,
                          (uintptr_t)(s->flat + offset) & low_bits ? &unaligned : NULL};

    char **terms = tc_terms(link);
    tc_site *sites = (tc_site *)(terms + link->size);
    const tc_site **trees = (const tc_site **)(sites + count + 2);
    for (size_t tree = 0; tree < count + 2; tree++)
        trees[tree] = sites + tree;
    for (int i = 0; i < s->count; i++) {
        char *term = terms[s->first + i] ? terms[s->first + i] + offset : NULL;
        sites[i] = (tc_site){term, (uintptr_t)term & low_bits ? &unaligned : NULL};
    }
    if (s->reads_source) {
        char *own = tc_span_address(j->layout, j->source, from, to);
        if (!own)
            tc_read_span(j->layout, j->source, from, to, flat.data);
        sites[link->rank - s->first] = own ? (tc_site){own, NULL} : flat;
    }
    char *target = s->writes_target ? tc_span_address(j->layout, j->target, from, to) : NULL;
    sites[count] = target ? (tc_site){target, NULL} : flat;
    sites[count + 1] = flat;

    const tc_layout run = {1, &bytes, &itemsize, &ndim, &shape_at, &length};
    const ptrdiff_t *dtype = j->dtypes + leaf;
    const size_t num_outputs = target && s->writes_flat ? 2 : 1;
    /* Without weights it cannot fail. */
    tc_reduce_trees(j->team, &(tc_tree_reduction){j->op, NULL, s->is_last ? j->divisor : 1, &run,
                                                  dtype, dtype, count, num_outputs, trees});
    if (s->writes_target && !target)
        tc_write_span(j->layout, j->target, from, to, flat.data);
}

/* Neighbouring leaves of one dtype are added as one, however small they are. */
void tc_add_up(const tc_rank_job *j, const tc_sum *s) {
    const ptrdiff_t *ends = j->layout->ends, *dtypes = j->dtypes;
    size_t leaf = tc_leaf_at(j->layout, s->begin);
    for (size_t from = s->begin, to; from < s->end; from = to, leaf++) {
        while ((size_t)ends[leaf] < s->end && dtypes[leaf + 1] == dtypes[leaf])
            leaf++;
        if ((to = TC_MIN((size_t)ends[leaf], s->end)) > from)
            add_run(j, s, leaf, from, to);
    }
}

size_t tc_slice_edge(const tc_rank_job *j, size_t chunk_bytes, size_t chunk, int num_slices,
                     int slice) {
    const size_t total = tc_total_bytes(j->layout), start = TC_MIN(chunk * chunk_bytes, total);
    const size_t bytes = TC_MIN(chunk_bytes, total - start);
    const size_t share = tc_ceil_div(bytes, TC_LINE_BYTES * (size_t)num_slices) * TC_LINE_BYTES;
    return tc_cut_at(j->layout, start + TC_MIN(bytes, share * (size_t)slice));
}
