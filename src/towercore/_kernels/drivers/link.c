/* The rounds of a link. Each is begun by a post, and then advanced until it has ended. */
#include "link.h"

#include <math.h>
#include <string.h>

/* A wait spins for about as long as a peer takes to fill a buffer. It then yields between polls,
 * and at last sleeps, for a small part of the time that it has already waited. */
#define SPIN_SECONDS 20e-6
#define YIELD_SECONDS 200e-6
#define MIN_SLEEP_SECONDS 0.5e-3
#define MAX_SLEEP_SECONDS 2e-3
/* MPI's messages move only while a rank polls, so a wait for them yields for longer: for the usual
 * delay of a late rank in an agreement, and for a whole round of data once all ranks have come. */
#define YIELD_FOR_BALLOTS_SECONDS 10e-3
#define YIELD_FOR_DATA_SECONDS 0.1
/* A sleep that replaces a yield on a busy core. It is short, since MPI moves one step a poll. */
#define NAP_SECONDS 10e-6

/* What the leaders exchange in a round. With one host, every round is of the first kind. */
enum { NOTHING, BALLOTS, BOARD };
/* The states of a round. */
enum { ENDED, AWAITS_MEMBERS, AWAITS_CARRIER, AWAITS_LEADER };

static tc_mail *mail_of(const tc_link *link, int peer) {
    return (tc_mail *)(link->peers[peer].area + 2 * link->buffer_bytes);
}

/* The count that a member's event has until it posts the round that is under way. */
static unsigned unposted(const tc_link *link) { return (unsigned)((link->round - 1) / 2); }

bool tc_has_posted(const tc_link *link, int peer) {
    return tc_event_count(&mail_of(link, peer)[(link->round - 1) % 2].posted) != unposted(link);
}

static tc_ballot *ballot_of(const tc_link *link, int peer, tc_box box) {
    if (link->num_hosts > 1)
        return (tc_ballot *)tc_note_of(link, peer, box) - 1;
    return &mail_of(link, peer)[(link->round - (box != TC_OUT)) % 2].ballot;
}

static void post(tc_link *link, int kind) {
    tc_event_post(&mail_of(link, link->rank)[link->round++ % 2].posted);
    link->kind = link->num_hosts > 1 ? kind : NOTHING, link->num_seen = 0;
    link->state = link->kind != NOTHING && link->member ? AWAITS_LEADER : AWAITS_MEMBERS;
}

void tc_link_post(tc_link *link, const tc_ballot *ballot) {
    *ballot_of(link, link->rank, TC_OUT) = *ballot;
    link->num_agreements++;
    post(link, BALLOTS);
}

/* The leader begins to exchange its host's ballots, or its part of the board. */
static bool begin_gather(tc_link *link) {
    char *board = link->board + (link->round - 1) % 2 * link->board_bytes;
    if (link->kind == BALLOTS) {
        board = (char *)ballot_of(link, 0, TC_COMMON_IN);
        memset(link->out.counts, 0, (size_t)link->num_hosts * sizeof(size_t));
        for (int peer = 0; peer < link->size; peer++)
            link->out.counts[link->peers[peer].host] += sizeof(tc_ballot) + link->note_bytes;
    }
    return link->carrier->gather(link->owner, board, link->out.counts);
}

int tc_link_poll(tc_link *link) {
    tc_event *relayed = &mail_of(link, link->members[0])->relayed;
    if (link->state == AWAITS_MEMBERS) {
        for (; link->num_seen < link->num_members; link->num_seen++)
            if (!tc_has_posted(link, link->members[link->num_seen]))
                return 0;
        if (link->kind != NOTHING && !begin_gather(link))
            return -1;
        link->state = link->kind == NOTHING ? ENDED : AWAITS_CARRIER;
    }
    if (link->state == AWAITS_CARRIER) {
        const int outcome = link->carrier->test(link->owner);
        if (outcome <= 0)
            return outcome;
        if (link->kind != NOTHING)
            tc_event_post(relayed);
    } else if (link->state == AWAITS_LEADER) {
        if (tc_event_count(relayed) == link->num_relays)
            return 0;
        link->num_relays++;
    }
    link->state = ENDED;
    return 1;
}

/* Returns when it is worth polling again. */
static void pause_for(tc_link *link, double waited) {
    const double sleep = fmin(waited / 32, MAX_SLEEP_SECONDS);
    if (link->state == AWAITS_CARRIER) {
        const double patience =
            link->kind == BALLOTS ? YIELD_FOR_BALLOTS_SECONDS : YIELD_FOR_DATA_SECONDS;
        if (waited > patience || !tc_yield())
            tc_event_sleep(&(tc_event){0}, 0, waited > patience ? sleep : NAP_SECONDS);
        return;
    }
    const bool is_relay = link->state == AWAITS_LEADER;
    tc_mail *mail = mail_of(link, link->members[is_relay ? 0 : link->num_seen]);
    tc_event *event = is_relay ? &mail->relayed : &mail[(link->round - 1) % 2].posted;
    const unsigned seen = is_relay ? link->num_relays : unposted(link);
    const bool is_early = waited < YIELD_SECONDS;
    if (!(is_early && !link->is_crowded && tc_event_spin(event, seen, SPIN_SECONDS)))
        tc_event_wait(event, seen, is_early ? YIELD_SECONDS : 0, fmax(sleep, MIN_SLEEP_SECONDS));
}

/* Polls until the round has ended. `waited_seconds` may be NULL. */
static tc_status await_end(tc_link *link, double *waited_seconds) {
    int outcome = tc_link_poll(link);
    if (outcome)
        return outcome > 0 ? TC_OK : TC_CANCELLED;
    const double since = tc_now();
    for (double waited = 0, last_idle = 0; !outcome; outcome = tc_link_poll(link)) {
        if (waited - last_idle >= MIN_SLEEP_SECONDS) {
            if (!link->carrier->idle(link->owner, last_idle = waited) || link->is_stopped)
                return TC_CANCELLED;
        }
        pause_for(link, waited);
        waited = tc_now() - since;
        if (waited_seconds)
            *waited_seconds = waited;
    }
    return outcome > 0 ? TC_OK : TC_CANCELLED;
}

bool tc_calls_agree(const tc_link *link) {
    int64_t batches = 0;
    for (const tc_ballot *r = link->ballots; r < link->ballots + link->size; r++) {
        batches = batches ? batches : r->batches;
        const bool are_comparable = (r->batches & TC_BATCH_TAG) == (batches & TC_BATCH_TAG);
        if (r->state != TC_READY || r->call != link->ballots->call ||
            (are_comparable && r->batches != batches))
            return false;
    }
    return true;
}

tc_status tc_link_agree(tc_link *link, const tc_ballot *ballot) {
    if (link->is_stopped)
        return TC_CANCELLED;
    double waited = 0;
    tc_link_post(link, ballot);
    if (await_end(link, &waited))
        return TC_CANCELLED;
    link->waited_seconds += waited;
    uint64_t balance = 0;
    bool are_equal = true;
    for (int peer = 0; peer < link->size; peer++) {
        link->ballots[peer] = *ballot_of(link, peer, TC_COMMON_IN);
        are_equal &= link->ballots[peer].digest == ballot->digest;
        balance += link->ballots[peer].balance;
    }
    return are_equal && !balance && tc_calls_agree(link) ? TC_OK : TC_TOWER_MISMATCH;
}

static tc_status swap(tc_link *link, int kind) {
    if (link->is_stopped)
        return TC_CANCELLED;
    post(link, kind);
    return await_end(link, NULL);
}

tc_status tc_swap_in_host(tc_link *link) { return swap(link, NOTHING); }

tc_status tc_open_common(tc_link *link, const tc_ballot **ballot) {
    if (link->num_hosts == 1)
        return TC_OK;
    /* If all boxes fit in the notes, the agreement carries them, and there is no other round. */
    bool are_notes = *ballot != NULL;
    for (int peer = 0; are_notes && peer < link->size; peer++) {
        link->peers[peer].common = tc_note_of(link, peer, TC_OUT);
        are_notes = link->peers[peer].common_bytes <= link->note_bytes;
    }
    if (are_notes)
        return TC_OK;
    const tc_status status = *ballot ? tc_link_agree(link, *ballot) : TC_OK;
    char *box = tc_next_board(link);
    *ballot = NULL;
    memset(link->out.counts, 0, (size_t)link->num_hosts * sizeof(size_t));
    for (int position = 0; position < link->size; position++) {
        tc_peer *peer = link->peers + link->by_host[position];
        const size_t bytes = tc_ceil_div(peer->common_bytes, TC_LINE_BYTES) * TC_LINE_BYTES;
        peer->common = box, box += bytes, link->out.counts[peer->host] += bytes;
    }
    return status;
}

tc_status tc_swap_common(tc_link *link, const tc_ballot **ballot) {
    const tc_status status = *ballot ? tc_link_agree(link, *ballot) : swap(link, BOARD);
    *ballot = NULL;
    return status;
}

/* Waits for an operation of the carrier's that belongs to no round. */
static tc_status await_carrier(tc_link *link, bool has_begun) {
    link->kind = NOTHING, link->state = AWAITS_CARRIER;
    return has_begun ? await_end(link, NULL) : TC_CANCELLED;
}

tc_status tc_leaders_swap(tc_link *link) {
    return await_carrier(link, link->carrier->swap(link->owner, true, &link->out, &link->in));
}

tc_status tc_leaders_gather(tc_link *link, char *board) {
    return await_carrier(link, link->carrier->gather(link->owner, board, link->out.counts));
}

tc_status tc_swap_private(tc_link *link, const tc_ballot *ballot) {
    if (link->num_hosts == 1)
        return ballot ? tc_link_agree(link, ballot) : swap(link, NOTHING);
    for (int peer = 0; peer < link->size; peer++) {
        const tc_peer *p = link->peers + peer;
        link->out.counts[peer] = p->area ? 0 : p->out_bytes;
        link->in.counts[peer] = p->area ? 0 : p->in_bytes;
        link->out.offsets[peer] = link->in.offsets[peer] = (size_t)peer * link->message_bytes;
    }
    const tc_status status =
        await_carrier(link, link->carrier->swap(link->owner, false, &link->out, &link->in));
    return status ? status : swap(link, NOTHING);
}
