/* The schedule of an all-reduce between ranks. */
#ifndef TC_ALL_REDUCE_H
#define TC_ALL_REDUCE_H

#include "link.h"

typedef struct tc_rank_reduction {
    tc_op op;
    /* Its amount is this rank's weight, which its leaves already include. A rank of weight 0 is
     * left out. */
    tc_record record;
    double divisor; /* of a mean, or 0 for the sum of the amounts */
    const tc_layout *layout;
    const ptrdiff_t *dtypes;        /* [leaf], each a tc_dtype that suits the operation */
    const tc_site *source, *target; /* a leaf is at one site in both, or else overlaps nothing */
} tc_rank_reduction;

/* What the amounts of the last agreement make a mean's divisor. It is 0 if they have to be refused
 * or rescaled first. */
double tc_sum_of_amounts(const tc_link *link);

/* Gives every rank the same bits, in the kernel's fixed order. If the records disagree, or give a
 * mean no divisor, it returns TC_TOWER_MISMATCH on all ranks with nothing written. */
tc_status tc_all_reduce_ranks(const tc_team *team, tc_link *link, const tc_rank_reduction *r);

#endif
