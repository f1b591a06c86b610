/* The one reduction over towers, for calls from Python and from C, in one process or in many. */
#ifndef TC_ALL_REDUCE_H
#define TC_ALL_REDUCE_H

#include "reduce.h"
#include "roster.h"

/* Scratch in which a rank adds up its own towers, in the dtypes that are sent to other ranks. */
typedef struct tc_subtotal {
    const tc_layout *layout;
    const ptrdiff_t *dtypes;
    const tc_site *sites;
} tc_subtotal;

/* Whether the ranks send partial sums, in which half types are float32, and not their own trees. */
static inline bool tc_sends_sums(const tc_roster *roster, bool has_weights) {
    const tc_link *link = roster->link;
    return has_weights || roster->max_count > 1 || link->num_hosts > 1;
}

/* The sum of the ranks' weights in the last agreement, which is a mean's divisor. It is 0 if the
 * weights have to be refused or rescaled first. */
double tc_sum_of_amounts(const tc_link *link);

/* Gives every output the same bits, in the kernel's fixed order: each rank's towers, and then the
 * ranks. `r` describes this process's trees. `sites` lists its inputs and then its outputs, and may
 * be overwritten. Without a `subtotal`, there is one input, which is sent as it is.
 *
 * The ballot's amount is this rank's weight, and a rank of weight 0 is left out. If `r` has no
 * divisor, the sum of the amounts is used. If the ballots disagree, or give a mean no divisor, it
 * returns TC_TOWER_MISMATCH on all ranks with nothing written. TC_NO_MEMORY comes before any round.
 */
tc_status tc_reduce_towers(const tc_team *team, tc_link *link, tc_ballot ballot,
                           tc_tree_reduction r, const tc_site **sites, const tc_subtotal *subtotal);

#endif
