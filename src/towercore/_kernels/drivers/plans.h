/* A planned exchange: one tower's partners, and how its leaves become messages and back.
 *
 * A fill copies what it sends when it begins, and writes what it receives only when all has
 * arrived. */
#ifndef TC_PLANS_H
#define TC_PLANS_H

#include "pipes.h"
#include "roster.h"

typedef struct tc_plan tc_plan;

/* Copies between the leaves and the contents of a message for each partner. */
typedef void (*tc_packing)(const tc_plan *plan, const tc_array *leaves, char *const *messages);

/* The first member of each kind of plan, such as tc_halo_plan. */
struct tc_plan {
    int num_partners;
    tc_partner *partners; /* in ascending order of position */
    tc_packing pack, unpack;
    uint64_t key; /* finds its swap among those of other plans that are filling; never 0 */
};

/* An internal status: the towers' plans agree, but some partners have no pipe yet. */
#define TC_UNCONNECTED ((tc_status)15)

/* Allocates the memory for a fill. Returns TC_UNCONNECTED if the tower lacks a pipe to a partner.
 */
tc_status tc_prepare_fill(tc_port *port, const tc_plan *plan);

/* Compares the plans of all towers, in one round between ranks. `calls` has the verdict of each
 * tower of this process on its own plan. All ranks return the same kind of status: success,
 * TC_UNCONNECTED or a refusal. */
tc_status tc_agree_on_plans(const tc_roster *roster, tc_ballot ballot, const tc_call *calls);

/* The first packs the messages and starts to send them, and the second waits and unpacks. Partners
 * must give the same `digest`. */
tc_status tc_begin_fill(tc_port *port, const tc_plan *plan, const tc_array *leaves,
                        uint64_t digest);
tc_status tc_end_fill(tc_port *port, const tc_plan *plan, const tc_array *leaves);

/* Abandons a fill, in place of tc_end_fill. Its messages still move at the tower's next wait, and
 * are then thrown away. */
void tc_drop_fill(tc_port *port, const tc_plan *plan);

#endif
