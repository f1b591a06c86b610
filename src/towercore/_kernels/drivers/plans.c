/* The agreement on a plan, and the two halves of a fill. */
#include "plans.h"

tc_status tc_prepare_fill(tc_port *port, const tc_plan *plan) {
    if (!tc_next_swap(port, plan->partners, plan->num_partners))
        return TC_NO_MEMORY;
    for (const tc_partner *p = plan->partners; p < plan->partners + plan->num_partners; p++)
        if (p->tower != port->tower && !tc_pipe_to(port, p->tower))
            return TC_UNCONNECTED;
    return TC_OK;
}

tc_status tc_agree_on_plans(const tc_roster *roster, tc_ballot ballot, const tc_call *calls) {
    for (const tc_call *call = calls; call < calls + roster->count; call++) {
        if (call->verdict.status && call->verdict.status != TC_UNCONNECTED)
            return tc_refuse(roster, ballot, call->verdict.status);
        if (call->verdict.digest != calls->verdict.digest)
            return tc_refuse(roster, ballot, TC_TOWER_MISMATCH);
        ballot.amount += call->verdict.status == TC_UNCONNECTED;
        ballot.balance += call->verdict.balance;
    }
    if (!roster->link)
        return ballot.balance ? TC_SHAPE_MISMATCH : ballot.amount ? TC_UNCONNECTED : TC_OK;
    ballot.digest = (int64_t)(calls->verdict.digest | 1);
    const tc_status status = tc_link_agree(roster->link, &ballot);
    for (int rank = 0; !status && rank < roster->link->size; rank++)
        if (roster->link->ballots[rank].amount)
            return TC_UNCONNECTED;
    return status;
}

tc_status tc_begin_fill(tc_port *port, const tc_plan *plan, const tc_array *leaves,
                        uint64_t digest) {
    const tc_swap *swap = tc_next_swap(port, plan->partners, plan->num_partners);
    if (!swap)
        return TC_NO_MEMORY;
    plan->pack(plan, leaves, swap->sent);
    return tc_begin_swap(port, plan->partners, plan->key, digest);
}

tc_status tc_end_fill(tc_port *port, const tc_plan *plan, const tc_array *leaves) {
    const tc_status status = tc_settle(port);
    if (!status)
        plan->unpack(plan, leaves, tc_swap_for(port, plan->key)->received);
    tc_drop_fill(port, plan);
    return status;
}

void tc_drop_fill(tc_port *port, const tc_plan *plan) {
    tc_swap *swap = tc_swap_for(port, plan->key);
    if (swap)
        swap->key = 0;
    tc_sweep(port);
}
