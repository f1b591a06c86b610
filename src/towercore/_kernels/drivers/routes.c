/* Sends routes to other ranks through a link's boxes, in as many rounds as the largest needs. */
#include "routes.h"

#include <string.h>

#include "span.h"
#include "transfer.h"

/* The routes that pass through one box, and how much of the first has gone. */
typedef struct queue {
    tc_route *route;
    size_t at, total_bytes;
} queue;

/* Advances the queue by up to `room` bytes, and returns how many. Unless `box` is NULL, it copies
 * those bytes to or from the box. */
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

static size_t peek(queue q, size_t room) { return take(&q, room, NULL); }

static uint32_t rounds_for(const queue *q, size_t room) {
    return (uint32_t)tc_ceil_div(q->total_bytes, room - TC_CUT_BYTES);
}

static uint32_t most_rounds(const tc_link *link) {
    uint32_t most = 0;
    for (int peer = 0; peer < link->size; peer++)
        most = TC_MAX(most, link->ballots[peer].num_rounds);
    return most;
}

/* `queues` has one for each rank: this one's goes out, and the others come in. */
static tc_status send_to_all(tc_link *link, tc_ballot ballot, queue *queues) {
    size_t num_senders = 0;
    for (int peer = 0; peer < link->size; peer++)
        num_senders += queues[peer].total_bytes != 0;
    const size_t room = tc_common_room(link, num_senders);
    const tc_ballot *pending = &ballot;
    ballot.num_rounds = rounds_for(queues + link->rank, room);
    for (uint32_t round = 0; !round || round < most_rounds(link); round++) {
        for (int peer = 0; link->num_hosts > 1 && peer < link->size; peer++)
            link->peers[peer].common_bytes = peek(queues[peer], room);
        tc_status status = tc_open_common(link, &pending);
        if (status)
            return status;
        take(queues + link->rank, room, tc_common_box(link, link->rank, TC_OUT));
        if ((status = tc_swap_common(link, &pending)))
            return status;
        for (int peer = 0; peer < link->size; peer++)
            if (peer != link->rank)
                take(queues + peer, room, tc_common_box(link, peer, TC_COMMON_IN));
    }
    return TC_OK;
}

/* In a note, one of these comes before the bytes for each peer. */
typedef struct prefix {
    uint32_t peer, bytes;
} prefix;

static size_t prefixed_bytes(size_t bytes) {
    return sizeof(prefix) + tc_ceil_div(bytes, sizeof(prefix)) * sizeof(prefix);
}

/* Puts all that this rank sends in its note, or returns false if that does not fit. */
static bool write_note(const tc_link *link, const queue *outgoing) {
    char *note = tc_note_of(link, link->rank, TC_OUT);
    size_t used = 0;
    for (int peer = 0; peer < link->size; peer++) {
        queue q = outgoing[peer];
        if (!q.total_bytes)
            continue;
        if (used + prefixed_bytes(q.total_bytes) > link->note_bytes)
            return false;
        *(prefix *)(note + used) = (prefix){(uint32_t)peer, (uint32_t)q.total_bytes};
        used += prefixed_bytes(take(&q, q.total_bytes, note + used + sizeof(prefix)));
    }
    return true;
}

static void read_notes(const tc_link *link, queue *incoming) {
    for (int peer = 0; peer < link->size; peer++) {
        if (!incoming[peer].total_bytes)
            continue;
        char *at = tc_note_of(link, peer, TC_COMMON_IN);
        while (((prefix *)at)->peer != (uint32_t)link->rank)
            at += prefixed_bytes(((prefix *)at)->bytes);
        take(incoming + peer, incoming[peer].total_bytes, at + sizeof(prefix));
    }
}

/* Within one host, the first round is the agreement. Between hosts that comes first, and is the
 * only round if all ranks can send everything in their notes. */
static tc_status send_to_each(tc_link *link, tc_ballot ballot, queue *outgoing, queue *incoming) {
    const tc_ballot *pending = &ballot;
    for (int peer = 0; peer < link->size; peer++) {
        const uint32_t count = rounds_for(outgoing + peer, tc_private_room(link, peer));
        ballot.num_rounds = TC_MAX(ballot.num_rounds, count);
    }
    if (link->num_hosts > 1) {
        ballot.num_rounds *= !write_note(link, outgoing), pending = NULL;
        const tc_status status = tc_link_agree(link, &ballot);
        if (!status && !most_rounds(link))
            read_notes(link, incoming);
        if (status || !most_rounds(link))
            return status;
    }
    for (uint32_t round = 0; !round || round < most_rounds(link); round++, pending = NULL) {
        for (int peer = 0; peer < link->size; peer++) {
            const size_t room = tc_private_room(link, peer);
            tc_peer *p = link->peers + peer;
            p->out_bytes = take(outgoing + peer, room, tc_private_box(link, peer, TC_OUT));
            p->in_bytes = p->area ? 0 : peek(incoming[peer], room);
        }
        const tc_status status = tc_swap_private(link, pending);
        if (status)
            return status;
        for (int peer = 0; peer < link->size; peer++)
            take(incoming + peer, tc_private_room(link, peer), tc_private_box(link, peer, TC_IN));
    }
    return TC_OK;
}

/* Sorts the routes to and from other ranks into a queue for each peer, and runs those. */
static tc_status exchange(tc_link *link, tc_ballot ballot, bool to_all, tc_route *routes,
                          size_t count) {
    queue *incoming = memset(link->words, 0, 2 * (size_t)link->size * sizeof(queue));
    queue *outgoing = incoming + link->size;
    for (size_t i = count; i-- > 0;) {
        tc_route *r = routes + i;
        if (r->source && r->target)
            continue;
        queue *q = r->target ? incoming + r->peer
                   : to_all  ? incoming + link->rank
                             : outgoing + r->peer;
        r->next = q->route, q->route = r;
        q->total_bytes += tc_total_bytes(r->layout);
    }
    return to_all ? send_to_all(link, ballot, incoming)
                  : send_to_each(link, ballot, outgoing, incoming);
}

tc_status tc_run_routes(const tc_team *team, tc_link *link, tc_ballot ballot, bool to_all,
                        tc_route *routes, size_t count) {
    const tc_status status = link ? exchange(link, ballot, to_all, routes, count) : TC_OK;
    for (size_t i = 0; !status && i < count; i++)
        if (routes[i].source && routes[i].target)
            tc_transfer(team, routes[i].layout, routes[i].target, routes[i].source);
    return status;
}
