/* A planned exchange: one tower's partners, and how its leaves become messages and back.
 *
 * What is sent is copied when a fill begins, and what arrives is written only when all of it has.
 */
#ifndef TC_PLANS_H
#define TC_PLANS_H

#include "pipes.h"
#include "roster.h"

typedef struct tc_plan tc_plan;

/* Copies between the leaves and the contents of a message for each partner. */
typedef void (*tc_packing)(const tc_plan *plan, const tc_array *leaves, char *const *messages);

/* Each kind of plan starts with one of these. */
struct tc_plan {
    int num_partners;
    tc_partner *partners; /* in ascending order */
    tc_packing pack, unpack;
    uint64_t key; /* Never 0. It is unlike that of any other plan that may be filling meanwhile. */
};

/* The towers' plans agree, but some must be connected first. */
#define TC_UNCONNECTED ((tc_status)15)

/* Takes the memory for a fill, and looks whether the tower has a pipe to each partner. */
tc_status tc_prepare_fill(tc_port *port, const tc_plan *plan);

/* `calls` has the verdict of each tower of this process on its own plan. All ranks return a status
 * of one kind: success, TC_UNCONNECTED or a refusal. */
tc_status tc_agree_on_plans(const tc_roster *roster, tc_record record, const tc_call *calls);

/* Partners must give the same `digest`. */
tc_status tc_begin_fill(tc_port *port, const tc_plan *plan, const tc_array *leaves,
                        uint64_t digest);
tc_status tc_end_fill(tc_port *port, const tc_plan *plan, const tc_array *leaves);

/* In place of an end. The messages still move, at the tower's next wait, and are thrown away. */
void tc_drop_fill(tc_port *port, const tc_plan *plan);

#endif
