/* Moves the messages of swaps through rings, and waits for them. */
#include "pipes.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A wait spins at first, then yields between polls, and at last sleeps. Messages between hosts move
 * only while the tower polls, so for those it yields for longer. */
#define SPIN_SECONDS 10e-6
#define YIELD_SECONDS 200e-6
#define YIELD_FOR_CARRIER_SECONDS 10e-3
#define NAP_SECONDS 10e-6
#define MAX_CARRIER_SLEEP_SECONDS 2e-3
#define MAX_SLEEP_SECONDS 20e-3 /* A sleeper then checks whether the run has failed. */

/* A message starts with the swap's digest, and its own size. */
#define HEADER_BYTES 16
#define MIN_USED_BYTES ((size_t)3 << 10) /* how much of a ring even the smallest messages use */

static uint64_t stamped(const tc_port *port, uint32_t count) {
    return (uint64_t)port->run << 32 | count;
}

static uint32_t unstamped(const tc_port *port, _Atomic uint64_t *word) {
    const uint64_t value = atomic_load(word);
    return value >> 32 == port->run ? (uint32_t)value : 0;
}

void tc_clear_ring(tc_ring *ring) { ring->written = ring->taken = 0; }

void tc_clear_bells(tc_bell *bells, int count) {
    for (int i = 0; i < count; i++)
        bells[i] = (tc_bell){{.is_shared = true}};
}

bool tc_connect(tc_station *station, int num_towers, int tower, tc_ring *out, tc_ring *in,
                tc_bell *bell) {
    if (!station->pipes && !(station->pipes = calloc((size_t)num_towers, sizeof(tc_pipe *))))
        return false;
    tc_pipe *pipe = station->pipes[tower];
    if (!pipe && !(pipe = aligned_alloc(alignof(tc_pipe), sizeof *pipe)))
        return false;
    *pipe = (tc_pipe){.out = out, .in = in, .bell = bell, .tower = tower};
    station->pipes[tower] = pipe;
    return true;
}

void tc_close_station(tc_station *station, int num_towers) {
    for (int tower = 0; station->pipes && tower < num_towers; tower++)
        free(station->pipes[tower]);
    free(station->pipes);
    free(station->spare);
}

uint32_t tc_num_begun(const tc_port *port, int tower) {
    tc_pipe *pipe = tc_pipe_to(port, tower);
    return pipe ? unstamped(port, &pipe->num_begun) : 0;
}

/* Messages take whole cache lines, so that no line of a ring is read while the next message is
 * written to it. */
static size_t box_bytes(size_t contents) {
    return tc_ceil_div(HEADER_BYTES + contents, TC_LINE_BYTES) * TC_LINE_BYTES;
}

tc_swap *tc_next_swap(tc_port *port, const tc_partner *partners, int count) {
    const size_t table_bytes =
        box_bytes(sizeof(tc_swap) + (size_t)count * (sizeof(tc_boxes) + 2 * sizeof(char *)));
    size_t room = table_bytes;
    for (const tc_partner *p = partners; p < partners + count; p++)
        room += box_bytes(p->sent_bytes) + box_bytes(p->received_bytes);
    if (!port->spare)
        port->spare = atomic_exchange(&port->station->spare, NULL);
    if (!port->spare || port->spare->room < room) {
        free(port->spare);
        if (!(port->spare = aligned_alloc(TC_LINE_BYTES, room)))
            return NULL;
        port->spare->room = room;
    }
    tc_swap *swap = port->spare;
    char *at = (char *)swap + table_bytes;
    swap->count = count;
    swap->sent = (char **)(swap->boxes + count), swap->received = swap->sent + count;
    for (int i = 0; i < count; i++) {
        const size_t out_bytes = box_bytes(partners[i].sent_bytes);
        const size_t in_bytes = box_bytes(partners[i].received_bytes);
        char *inbox = partners[i].tower == port->tower ? at : at + out_bytes;
        swap->boxes[i] = (tc_boxes){NULL, at, inbox, out_bytes, in_bytes, 0, 0, 0};
        swap->sent[i] = at + HEADER_BYTES, swap->received[i] = inbox + HEADER_BYTES;
        memset(at + out_bytes - TC_LINE_BYTES, 0, TC_LINE_BYTES);
        at += out_bytes + in_bytes;
    }
    return swap;
}

static void ring_bell(tc_bell *bell) {
    if (atomic_load(&bell->event.sleepers))
        tc_event_post(&bell->event);
}

/* A piece stops at the ring's end, and leaves half of the ring for the other side to work in. */
static size_t piece_at(uint32_t position, size_t most) {
    return TC_MIN(TC_MIN(most, TC_RING_BYTES / 2), TC_RING_BYTES - position % TC_RING_BYTES);
}

/* The position of the next message. After small messages both ends go back to the ring's start, so
 * that the rest of its pages are never touched. */
static uint32_t after_message(uint32_t position, size_t bytes) {
    const size_t used = position % TC_RING_BYTES;
    return position +
           (uint32_t)(used > TC_MAX(MIN_USED_BYTES, 4 * bytes) ? TC_RING_BYTES - used : 0);
}

static size_t room_in(const tc_pipe *pipe) {
    const size_t held = pipe->written - pipe->known_taken;
    return held < TC_RING_BYTES ? TC_RING_BYTES - held : 0;
}

static void send(const tc_port *port, tc_boxes *b) {
    for (tc_pipe *pipe = b->pipe; b->sent < b->out_bytes;) {
        size_t bytes = piece_at(pipe->written, b->out_bytes - b->sent);
        if (bytes > room_in(pipe))
            pipe->known_taken = unstamped(port, &pipe->out->taken);
        if (!(bytes = TC_MIN(bytes, room_in(pipe))))
            return;
        char *place = pipe->out->data + pipe->written % TC_RING_BYTES;
        tc_active->copy->run(place, b->outbox + b->sent, bytes, false);
        b->sent += bytes, pipe->written += (uint32_t)bytes;
        if (b->sent == b->out_bytes)
            pipe->written = after_message(pipe->written, b->out_bytes);
        atomic_store(&pipe->out->written, stamped(port, pipe->written));
        ring_bell(pipe->bell);
    }
}

static void receive(const tc_port *port, tc_boxes *b) {
    for (tc_pipe *pipe = b->pipe; b->received < b->in_bytes;) {
        const uint32_t ready = unstamped(port, &pipe->in->written) - pipe->taken;
        const size_t bytes = piece_at(pipe->taken, TC_MIN(b->in_bytes - b->received, ready));
        if (!bytes)
            return;
        const char *place = pipe->in->data + pipe->taken % TC_RING_BYTES;
        tc_active->copy->run(b->inbox + b->received, place, bytes, false);
        b->received += bytes, pipe->taken += (uint32_t)bytes;
        if (b->received == b->in_bytes)
            pipe->taken = after_message(pipe->taken, b->in_bytes);
        atomic_store(&pipe->in->taken, stamped(port, pipe->taken));
        ring_bell(pipe->bell);
    }
}

/* What one poll of all swaps has found. */
typedef struct progress {
    size_t bytes_left;
    bool needs_carrier;
    const tc_boxes *unheard; /* the first message of which nothing has arrived */
} progress;

/* A pipe's messages move in the order in which their swaps began. */
static tc_status advance_rings(tc_port *port, progress *seen) {
    *seen = (progress){0};
    for (tc_swap *swap = port->swaps; swap; swap = swap->next) {
        for (tc_boxes *b = swap->boxes; b < swap->boxes + swap->count; b++) {
            tc_pipe *pipe = b->pipe;
            if (!pipe)
                continue;
            if (pipe->out && pipe->num_sent == b->number)
                send(port, b), pipe->num_sent += b->sent == b->out_bytes;
            if (pipe->out && pipe->num_received == b->number)
                receive(port, b), pipe->num_received += b->received == b->in_bytes;
            if (b->received &&
                memcmp(b->inbox, (uint64_t[]){swap->digest, b->in_bytes}, HEADER_BYTES))
                return port->odd_tower = pipe->tower, TC_TOWER_MISMATCH;
            seen->bytes_left += b->out_bytes - b->sent + b->in_bytes - b->received;
            seen->needs_carrier |= !pipe->out;
            seen->unheard = seen->unheard || b->received ? seen->unheard : b;
        }
    }
    return TC_OK;
}

static tc_status advance(tc_port *port, progress *seen) {
    if (__atomic_load_n(port->has_failed, __ATOMIC_RELAXED))
        return TC_CANCELLED;
    tc_status status = advance_rings(port, seen);
    int has_left = 1;
    if (!status && seen->needs_carrier)
        status =
            (has_left = port->carry(port->owner)) < 0 ? TC_CANCELLED : advance_rings(port, seen);
    port->is_pending = status || seen->bytes_left || !has_left;
    return status;
}

tc_status tc_begin_swap(tc_port *port, const tc_partner *partners, uint64_t key, uint64_t digest) {
    if (__atomic_load_n(port->has_failed, __ATOMIC_RELAXED))
        return TC_CANCELLED;
    tc_swap *swap = port->spare, **last = &port->swaps;
    while (*last)
        last = &(*last)->next;
    *last = swap, port->spare = swap->next = NULL, swap->key = key, swap->digest = digest;
    for (int i = 0; i < swap->count; i++) {
        tc_boxes *b = swap->boxes + i;
        memcpy(b->outbox, (uint64_t[]){digest, b->out_bytes}, HEADER_BYTES);
        if (partners[i].tower == port->tower)
            continue;
        tc_pipe *pipe = b->pipe = tc_pipe_to(port, partners[i].tower);
        if (atomic_load(&pipe->num_begun) >> 32 != port->run)
            pipe->num_sent = pipe->num_received = pipe->written = pipe->taken = pipe->known_taken =
                0;
        b->number = unstamped(port, &pipe->num_begun);
        atomic_store_explicit(&pipe->num_begun, stamped(port, b->number + 1), memory_order_release);
    }
    return advance(port, &(progress){0});
}

/* The tower counts itself as a sleeper before its last poll, so that it misses no wake-up. */
static tc_status sleep_for_news(tc_port *port, progress *seen, double seconds) {
    tc_event *bell = &port->station->bell->event;
    const unsigned count = tc_event_count(bell);
    const size_t bytes_left = seen->bytes_left;
    atomic_fetch_add(&bell->sleepers, 1);
    const tc_status status = advance_rings(port, seen);
    if (!status && seen->bytes_left == bytes_left)
        tc_event_sleep(bell, count, seconds);
    atomic_fetch_sub(&bell->sleepers, 1);
    return status;
}

static tc_status pause_for(tc_port *port, progress *seen, double waited) {
    if (port->pass_turn && !port->pass_turn(port->owner))
        return TC_CANCELLED;
    if (port->may_spin && waited < SPIN_SECONDS && !seen->needs_carrier)
        return TC_OK;
    const bool must_poll = seen->needs_carrier || port->pass_turn;
    const bool is_early = waited < (must_poll ? YIELD_FOR_CARRIER_SECONDS : YIELD_SECONDS);
    if (is_early && tc_yield())
        return TC_OK;
    const double between_polls = fmin(waited / 32, MAX_CARRIER_SLEEP_SECONDS);
    return sleep_for_news(port, seen,
                          !must_poll ? MAX_SLEEP_SECONDS
                          : is_early ? NAP_SECONDS
                                     : between_polls);
}

tc_status tc_settle(tc_port *port) {
    if (!port->is_pending)
        return __atomic_load_n(port->has_failed, __ATOMIC_RELAXED) ? TC_CANCELLED : TC_OK;
    progress seen;
    tc_status status;
    size_t bytes_left = 0;
    double began = 0, since = 0, now = 0;
    while (!(status = advance(port, &seen)) && port->is_pending) {
        const tc_boxes *b = seen.unheard;
        atomic_store_explicit(&port->awaited,
                              b ? (uint64_t)b->pipe->tower << 32 | (b->number + 1) : 0,
                              memory_order_release);
        now = tc_now(), began = began ? began : now;
        since = since && seen.bytes_left == bytes_left ? since : now;
        bytes_left = seen.bytes_left;
        if ((status = pause_for(port, &seen, now - since)))
            break;
    }
    port->waited_seconds += now - began;
    atomic_store_explicit(&port->awaited, 0, memory_order_release);
    return status;
}

tc_swap *tc_swap_for(const tc_port *port, uint64_t key) {
    tc_swap *swap = port->swaps;
    while (swap && swap->key != key)
        swap = swap->next;
    return swap;
}

void tc_sweep(tc_port *port) {
    for (tc_swap **place = &port->swaps, *swap; !port->is_pending && (swap = *place);) {
        if (swap->key) {
            place = &swap->next;
            continue;
        }
        *place = swap->next;
        const bool is_kept = !port->spare || port->spare->room < swap->room;
        free(is_kept ? port->spare : swap);
        port->spare = is_kept ? swap : port->spare;
    }
}

void tc_leave_spare(tc_port *port) {
    if (port->spare)
        port->spare = atomic_exchange(&port->station->spare, port->spare);
}

void tc_close_port(tc_port *port) {
    for (tc_swap *swap; (swap = port->swaps); free(swap))
        port->swaps = swap->next;
    free(port->spare);
    port->spare = NULL, port->is_pending = false;
}
