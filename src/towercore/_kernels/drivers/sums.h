/* Adds up a span of a tree, of which the terms lie in flat memory. The schedules of an all-reduce
 * are made of these sums. */
#ifndef TC_SUMS_H
#define TC_SUMS_H

#include "link.h"

/* An all-reduce between ranks that is under way. */
typedef struct tc_rank_job {
    const tc_team *team;
    tc_link *link;
    tc_op op;
    double divisor;          /* of a mean, or 0 until the agreement gives it */
    const tc_ballot *ballot; /* NULL once the ranks have agreed on it */
    const tc_layout *layout;
    const ptrdiff_t *dtypes;
    const tc_site *source, *target; /* A leaf is at one site in both, or overlaps nothing. */
} tc_rank_job;

typedef struct tc_sum {
    size_t begin, end; /* the span */
    int first, count;  /* the ranks, which are a whole subtree of the pairwise order */
    bool reads_source; /* whether this rank's term is the job's source */
    bool is_last;      /* whether it gives the result, and so divides a mean */
    bool writes_target, writes_flat;
    char *flat; /* room for the span, which is scratch unless the sum `writes_flat` */
} tc_sum;

/* Where each rank's term of the next sum begins. NULL leaves a rank out. */
static inline char **tc_terms(const tc_link *link) { return link->words; }

/* Adds the terms of the sum's ranks, which the caller has put in tc_terms. */
void tc_add_up(const tc_rank_job *job, const tc_sum *sum);

/* Where one of `num_slices` slices of a chunk begins. Chunks past the last are empty. */
size_t tc_slice_edge(const tc_rank_job *job, size_t chunk_bytes, size_t chunk, int num_slices,
                     int slice);

#endif
