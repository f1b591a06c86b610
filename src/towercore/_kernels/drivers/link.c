#include "link.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* A round of messages carries about this much, in boxes that are still worth a message. */
#define ROUND_BYTES ((size_t)4 << 20)
#define MIN_MESSAGE_BOX_BYTES ((size_t)64 << 10)
#define MAX_MESSAGE_BOX_BYTES ((size_t)1 << 20)

/* A wait keeps its core for about as long as a partner takes to fill a buffer. It then yields
 * between looks, and at last sleeps, for a small part of the time that it has already waited. */
#define KEEP_SECONDS 20e-6
#define YIELD_SECONDS 200e-6
#define MIN_SLEEP_SECONDS 0.5e-3
#define MAX_SLEEP_SECONDS 2e-3

bool tc_clear_area(tc_area *area) {
#ifdef MADV_POPULATE_WRITE
    /* The first write to a page would raise SIGBUS if /dev/shm were full. Old kernels refuse. */
    if (madvise(area, sizeof *area, MADV_POPULATE_WRITE) != 0 && errno != EINVAL)
        return false;
#endif
    memset(area->mail, 0, sizeof area->mail);
    area->mail[0].posted.is_shared = area->mail[1].posted.is_shared = true;
    return true;
}

bool tc_link_attach(tc_link *link, tc_area *const *areas, int max_sharing) {
    const size_t size = (size_t)link->size;
    tc_link new = {link->rank, link->size, 0, .carrier = link->carrier, .owner = link->owner};
    new.box_bytes = max_sharing > 1 ? TC_BUFFER_BYTES / (size_t)max_sharing
                                    : TC_MAX(ROUND_BYTES / size, MIN_MESSAGE_BOX_BYTES);
    new.box_bytes = TC_MIN(new.box_bytes, MAX_MESSAGE_BOX_BYTES) / TC_LINE_BYTES * TC_LINE_BYTES;
    new.peers = calloc(size, sizeof *new.peers);
    new.records = calloc(size, sizeof *new.records);
    for (int step = 0; new.peers && step < link->size; step++) {
        const int peer = (link->rank + step) % link->size;
        if (areas[peer] || !step)
            new.peers[peer] = (tc_peer){areas[peer], new.num_sharing++, {0}};
    }
    const size_t num_boxes = TC_NUM_BOXES * (max_sharing == link->size ? 1 : size);
    const size_t words = (size + 2) * TC_SCRATCH_WORDS;
    const size_t room = TC_MAX(new.box_bytes, TC_BUFFER_BYTES);
    new.boxes = aligned_alloc(TC_LINE_BYTES, num_boxes * new.box_bytes);
    new.scratch = aligned_alloc(TC_LINE_BYTES, room + words * sizeof(void *));
    const bool has_memory = new.peers && new.records && new.boxes && new.scratch;
    tc_link_detach(has_memory ? link : &new);
    if (has_memory)
        *link = new;
    return has_memory;
}

void tc_link_detach(tc_link *link) {
    free(link->peers);
    free(link->records);
    free(link->boxes);
    free(link->scratch);
}

/* Two ranks hand their buffers to each other. Each then writes the lines that it has just read and
 * still has in its cache, which is up to half again as fast as taking back its own. */
static char *buffer_of(const tc_link *link, int rank, uint64_t round) {
    if (link->size == 2)
        return link->peers[((uint64_t)rank + round) % 2].area->buffers[0];
    return link->peers[rank].area->buffers[round % 2];
}

char *tc_box_of(const tc_link *link, int peer, tc_box box) {
    const tc_peer *p = link->peers + peer;
    const size_t number = (size_t)peer * TC_NUM_BOXES + (peer == link->rank ? 0 : box);
    if (!p->area)
        return link->boxes + number * link->box_bytes;
    if (box == TC_OUT)
        return buffer_of(link, link->rank, link->round) + (size_t)p->distance * link->box_bytes;
    const int distance = box == TC_IN ? link->num_sharing - p->distance : 0;
    return buffer_of(link, peer, link->round - 1) + (size_t)distance * link->box_bytes;
}

static tc_status compare_records(const tc_link *link) {
    const tc_record *first = link->records;
    int64_t batches = 0;
    uint64_t balance = 0;
    for (const tc_record *r = first; r < first + link->size; r++) {
        batches = batches ? batches : r->batches;
        if (r->state != TC_READY || r->call != first->call || r->digest != first->digest ||
            tc_batches_differ(r->batches, batches))
            return TC_TOWER_MISMATCH;
        balance += r->balance;
    }
    return balance ? TC_TOWER_MISMATCH : TC_OK;
}

void tc_link_post(tc_link *link, const tc_record *record) {
    tc_area *own = link->peers[link->rank].area;
    const size_t half = link->round++ % 2;
    if (record)
        link->records[link->rank] = *record;
    if (own && record)
        own->mail[half].record = *record;
    if (own)
        tc_event_post(&own->mail[half].posted);
}

/* `since` is when this round's waiting began. */
static bool await_post(tc_link *link, tc_event *posted, unsigned seen, double since) {
    if (!link->is_crowded && tc_event_spin(posted, seen, KEEP_SECONDS))
        return true;
    for (double spin = YIELD_SECONDS, sleep = MIN_SLEEP_SECONDS;
         !tc_event_wait(posted, seen, spin, sleep); spin = 0) {
        const double waited = tc_now() - since;
        if (!link->carrier->idle(link->owner, waited) || link->is_stopped)
            return false;
        sleep = fmin(fmax(waited / 32, MIN_SLEEP_SECONDS), MAX_SLEEP_SECONDS);
    }
    return true;
}

static tc_status await_round(tc_link *link, bool has_records) {
    const size_t half = (link->round - 1) % 2;
    const unsigned seen = (unsigned)((link->round - 1) / 2);
    const double since = tc_now();
    for (int peer = 0; peer < link->size; peer++) {
        tc_area *area = link->peers[peer].area;
        if (!area || peer == link->rank)
            continue;
        tc_event *posted = &area->mail[half].posted;
        if (tc_event_count(posted) == seen && !await_post(link, posted, seen, since))
            return TC_CANCELLED;
        if (has_records)
            link->records[peer] = area->mail[half].record;
    }
    if (!has_records)
        return TC_OK;
    link->waited_seconds += tc_now() - since;
    return compare_records(link);
}

tc_status tc_link_agree(tc_link *link, const tc_record *record) {
    if (link->num_sharing == link->size)
        return tc_link_swap(link, record);
    const double since = tc_now();
    if (link->is_stopped || !link->carrier->share_records(link->owner, record))
        return TC_CANCELLED;
    link->waited_seconds += tc_now() - since;
    return compare_records(link);
}

tc_status tc_link_swap(tc_link *link, const tc_record *record) {
    if (link->is_stopped)
        return TC_CANCELLED;
    if (link->num_sharing == link->size) {
        tc_link_post(link, record);
        return await_round(link, record != NULL);
    }
    const tc_status status = record ? tc_link_agree(link, record) : TC_OK;
    if (status)
        return status;
    tc_link_post(link, NULL);
    return link->carrier->carry(link->owner) ? await_round(link, false) : TC_CANCELLED;
}
