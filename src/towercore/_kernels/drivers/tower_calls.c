/* Checks the arrays that towers bring from C, and hands them to the drivers that Python's
 * collectives also use. */
#include "tower_calls.h"

#include <stdlib.h>
#include <string.h>

#include "all_reduce.h"
#include "plans.h"
#include "reduce_rules.h"
#include "routes.h"
#include "transfer.h"

/* One call's memory. The listing has one leaf, and columns for each tower's input and output. */
typedef struct job {
    const tc_team *team;
    const tc_roster *roster;
    const tc_call *calls;
    tc_ballot ballot;
    tc_listing listing;
    void *table;
    char *copies;
} job;

tc_call *tc_new_calls(int count, size_t extra_bytes) {
    const size_t bytes = (size_t)count * sizeof(tc_call) + extra_bytes;
    tc_call *calls = aligned_alloc(alignof(tc_call), bytes);
    return calls ? memset(calls, 0, bytes) : NULL;
}

static tc_status check_like(const tc_array *a, const tc_array *model) {
    size_t count;
    const tc_status status = a ? tc_count(a, &count) : TC_INVALID_ARGUMENT;
    if (status || a->ndim != model->ndim || a->itemsize != model->itemsize)
        return status ? status : TC_SHAPE_MISMATCH;
    for (int d = 0; d < a->ndim; d++)
        if (a->shape[d] != model->shape[d])
            return TC_SHAPE_MISMATCH;
    return TC_OK;
}

static tc_status list_arrays(job *j) {
    const size_t count = (size_t)j->roster->count;
    const tc_array *model = j->calls->input;
    tc_status status = TC_OK;
    for (const tc_call *c = j->calls; !status && c < j->calls + count; c++)
        if (!(status = check_like(c->input, model)) && !(status = check_like(c->output, model)))
            status = c->dtype == j->calls->dtype ? TC_OK : TC_SHAPE_MISMATCH;
    if (status || (status = tc_open_listing(&j->listing, 1, (size_t)model->ndim, 2 * count)))
        return status;
    for (size_t i = 0; i < count; i++) {
        tc_list_site(&j->listing, i, 0, j->calls[i].input);
        tc_list_site(&j->listing, count + i, 0, j->calls[i].output);
    }
    uint64_t digest = model->itemsize * 32 + j->calls->dtype;
    for (int d = 0; d < model->ndim; d++)
        digest = ((digest ^ digest >> 29) + (uint64_t)model->shape[d]) * 0x9E3779B97F4A7C15u;
    j->ballot.digest = (int64_t)(digest | 1);
    /* This has room for two routes for each tower, or else for a pointer to each site. */
    j->table = malloc(2 * count * sizeof(tc_route));
    return j->table ? tc_list_leaf(&j->listing, model) : TC_NO_MEMORY;
}

static tc_status all_reduce(job *j) {
    const size_t count = (size_t)j->roster->count;
    const tc_op op = (tc_op)j->calls->option;
    const tc_layout *layout = &j->listing.layout;
    const ptrdiff_t dtype = j->calls->dtype;
    tc_leaf leaf;
    tc_status status = (unsigned)op > TC_PROD
                           ? TC_INVALID_ARGUMENT
                           : tc_choose_loops(op, &(tc_weighing){NULL, 1, true}, j->calls->dtype,
                                             j->calls->dtype, &leaf);
    if (status || leaf.input->itemsize != (size_t)layout->itemsizes[0])
        return tc_refuse(j->roster, j->ballot, status ? status : TC_SHAPE_MISMATCH);
    const tc_site **trees = j->table;
    for (size_t i = 0; i < 2 * count; i++)
        trees[i] = j->listing.sites + i;
    const ptrdiff_t wide_dtype = leaf.work - tc_active->reduce;
    const ptrdiff_t itemsize = (ptrdiff_t)leaf.work->itemsize;
    const ptrdiff_t bytes = layout->ends[0] / layout->itemsizes[0] * itemsize;
    const tc_layout wide = {1, &bytes, &itemsize, layout->ndims, layout->shape_at, layout->shapes};
    const bool has_subtotal =
        j->roster->link && tc_sends_sums(j->roster, false) && (count > 1 || wide_dtype != dtype);
    if (has_subtotal && !(j->copies = malloc((size_t)bytes + 1)))
        return tc_refuse(j->roster, j->ballot, TC_NO_MEMORY);
    const tc_subtotal subtotal = {&wide, &wide_dtype, &(tc_site){j->copies, NULL}};
    const tc_tree_reduction local = {op, NULL, 0, layout, &dtype, &dtype, count, count, NULL};
    j->ballot.amount = (double)count;
    return tc_reduce_towers(j->team, j->roster->link, j->ballot, local, trees,
                            has_subtotal ? &subtotal : NULL);
}

static tc_status shift(job *j) {
    const tc_roster *r = j->roster;
    const tc_layout *layout = &j->listing.layout;
    const size_t bytes = tc_total_bytes(layout);
    tc_site *inputs = j->listing.sites, *outputs = inputs + r->count;
    /* An input that is also its tower's output is copied first, since another tower still needs it.
     */
    for (int i = 0; i < r->count; i++) {
        if (inputs[i].data != outputs[i].data)
            continue;
        if (!j->copies && !(j->copies = calloc((size_t)r->count, bytes + 1)))
            return tc_refuse(j->roster, j->ballot, TC_NO_MEMORY);
        const tc_site copy = {j->copies + (size_t)i * bytes, NULL};
        tc_transfer(j->team, layout, &copy, inputs + i);
        inputs[i] = copy;
    }
    tc_route *routes = j->table, *route = routes;
    for (int to = 0; to < r->size; to++) {
        const int from = tc_sender_to(to, j->calls->option, j->calls->wrap, r->size);
        const bool sends = from >= r->first && from < r->first + r->count;
        const bool receives = to >= r->first && to < r->first + r->count;
        if (from >= 0 && (sends || receives))
            *route++ = (tc_route){layout, receives ? outputs + (to - r->first) : NULL,
                                  sends ? inputs + (from - r->first) : NULL,
                                  r->ranks[sends ? to : from], NULL};
    }
    return tc_run_routes(j->team, r->link, j->ballot, false, routes, (size_t)(route - routes));
}

tc_status tc_perform_calls(const tc_team *team, const tc_roster *roster, const tc_call *calls) {
    job j = {team, roster, calls, {.state = TC_READY, .call = tc_name_of(calls)}, .table = NULL};
    if (calls->kind == TC_BARRIER)
        return roster->link ? tc_link_agree(roster->link, &j.ballot) : TC_OK;
    if (calls->kind == TC_EXCHANGE_HALO)
        return tc_agree_on_plans(roster, j.ballot, calls);
    tc_status status = list_arrays(&j);
    if (status)
        status = tc_refuse(roster, j.ballot, status);
    else
        status = calls->kind == TC_SHIFT ? shift(&j) : all_reduce(&j);
    free(j.listing.numbers);
    free(j.table);
    free(j.copies);
    return status;
}
