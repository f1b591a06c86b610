#include "routes.h"

#include <string.h>

#include "span.h"
#include "transfer.h"

/* The routes that pass through one box, and how much of the first has gone. */
typedef struct queue {
    tc_route *route;
    size_t at, total_bytes;
} queue;

/* Takes what fits in `room`, and returns its size. If there is a box, it copies that to or from it.
 */
static size_t take(queue *q, size_t room, char *box) {
    size_t used = 0;
    for (const tc_route *r; (r = q->route); q->route = r->next, q->at = 0) {
        const size_t begin = q->at;
        q->at = tc_cut_at(r->layout, begin + room - used);
        if (box && r->source)
            tc_read_span(r->layout, r->source, begin, q->at, box + used);
        else if (box)
            tc_write_span(r->layout, r->target, begin, q->at, box + used);
        used += q->at - begin;
        if (q->at < tc_total_bytes(r->layout))
            break;
    }
    return used;
}

static tc_status exchange(tc_link *link, tc_record record, bool to_all, tc_route *routes,
                          size_t count) {
    const size_t size = (size_t)link->size;
    const size_t room = to_all ? tc_lone_box_bytes(link) : link->box_bytes;
    queue *outgoing = memset(tc_scratch_words(link), 0, 2 * size * sizeof(queue));
    queue *incoming = outgoing + size;
    size_t longest = 0;
    for (size_t i = count; i-- > 0;) {
        tc_route *r = routes + i;
        if (r->source && r->target)
            continue;
        queue *q = r->target ? incoming + r->peer : outgoing + (to_all ? link->rank : r->peer);
        r->next = q->route, q->route = r;
        q->total_bytes += tc_total_bytes(r->layout);
        longest = TC_MAX(longest, q->total_bytes);
    }
    size_t num_rounds = 1;
    record.amount = (double)tc_ceil_div(longest, room - TC_CUT_BYTES);
    for (size_t round = 0; round < num_rounds; round++) {
        for (int peer = 0; peer < link->size; peer++) {
            queue ahead = incoming[peer];
            const size_t sent = take(outgoing + peer, room, tc_box_of(link, peer, TC_OUT));
            const size_t expected = take(&ahead, room, NULL);
            tc_expect(link, peer, sent, to_all ? 0 : expected, to_all ? expected : 0);
        }
        const tc_status status = tc_link_swap(link, round ? NULL : &record);
        if (status)
            return status;
        for (int peer = 0; peer < link->size; peer++) {
            num_rounds = TC_MAX(num_rounds, (size_t)link->records[peer].amount);
            take(incoming + peer, room, tc_box_of(link, peer, to_all ? TC_COMMON_IN : TC_IN));
        }
    }
    return TC_OK;
}

tc_status tc_run_routes(const tc_team *team, tc_link *link, tc_record record, bool to_all,
                        tc_route *routes, size_t count) {
    const tc_status status = link ? exchange(link, record, to_all, routes, count) : TC_OK;
    for (size_t i = 0; !status && i < count; i++)
        if (routes[i].source && routes[i].target)
            tc_transfer(team, routes[i].layout, routes[i].target, routes[i].source);
    return status;
}
