/* Messages between two towers, for exchanges that wait only for their neighbours.
 *
 * A swap sends one message to each of some towers and receives one from each, even if it is empty.
 * So no tower gets far ahead of another, and both notice if they have begun different swaps.
 * Within a host the bytes pass through a ring. Otherwise the port's owner carries them.
 */
#ifndef TC_PIPES_H
#define TC_PIPES_H

#include <stdalign.h>

#include "arrays.h"
#include "system/event.h"

#define TC_RING_BYTES ((size_t)64 << 10)

/* Each count has the run's number above it, so whatever a failed run has left counts as 0. */
typedef struct tc_ring {
    alignas(128) _Atomic uint64_t written;
    alignas(128) _Atomic uint64_t taken;
    alignas(128) char data[TC_RING_BYTES];
} tc_ring;

/* What a tower sleeps on. */
typedef struct tc_bell {
    alignas(128) tc_event event;
} tc_bell;

/* One tower's end of its connection with another. It lasts from run to run. */
typedef struct tc_pipe {
    alignas(128) tc_ring *out; /* NULL if the owner carries its messages */
    tc_ring *in;
    tc_bell *bell; /* the other tower's */
    int tower;
    _Atomic uint64_t num_begun; /* counts swaps, with the run's number above it */
    uint32_t num_sent, num_received;
    uint32_t written, taken, known_taken;
} tc_pipe;

/* What a tower keeps from run to run. */
typedef struct tc_station {
    tc_bell *bell;
    tc_pipe **pipes;               /* [tower], or NULL until there are any */
    struct tc_swap *_Atomic spare; /* the memory of its last run's swaps, whose pages are ready */
} tc_station;

/* What a swap has for one tower. The sizes are of the contents of the two messages. */
typedef struct tc_partner {
    int tower;
    size_t num_sent, num_received; /* of the pieces in them, for the plan's own use */
    size_t sent_bytes, received_bytes;
} tc_partner;

/* The two messages between a tower and one partner, and how much of each has moved. */
typedef struct tc_boxes {
    tc_pipe *pipe; /* NULL for a tower's message to itself */
    char *outbox, *inbox;
    size_t out_bytes, in_bytes, sent, received;
    uint32_t number; /* among the pipe's swaps */
} tc_boxes;

typedef struct tc_swap {
    struct tc_swap *next;
    uint64_t plan; /* the key of that, or 0 once no one will read its inboxes */
    uint64_t digest;
    size_t room;
    int count;
    char **sent, **received; /* the contents of each partner's outbox and inbox */
    tc_boxes boxes[];
} tc_swap;

/* A tower's swaps during one run. */
typedef struct tc_port {
    tc_station *station;
    int tower;
    uint32_t run;
    bool may_spin;            /* whether the tower has a core of its own */
    const int *has_failed;    /* which ends every wait */
    tc_swap *swaps, *spare;   /* those that have begun, oldest first; and memory for the next */
    bool is_pending;          /* whether any of their bytes have yet to move */
    _Atomic uint64_t awaited; /* 0, or the other tower above the number of the swap, from 1 */
    int odd_tower;            /* that has begun another swap than this one */
    double waited_seconds;
    /* Moves what it can of the messages that have no ring. Returns 1 if none is still leaving, 0 if
     * some are, and -1 if it has failed. */
    int (*carry)(void *owner);
    bool (*pass_turn)(void *owner); /* NULL unless towers run one at a time */
    void *owner;
} tc_port;

/* These ready memory, which other processes may share. */
void tc_clear_ring(tc_ring *ring);
void tc_clear_bells(tc_bell *bells, int count);

/* Gives a station a pipe to one of `num_towers`. False if there is no memory. */
bool tc_connect(tc_station *station, int num_towers, int tower, tc_ring *out, tc_ring *in,
                tc_bell *bell);
void tc_close_station(tc_station *station, int num_towers);

static inline tc_pipe *tc_pipe_to(const tc_port *port, int tower) {
    return port->station->pipes ? port->station->pipes[tower] : NULL;
}

/* The number of swaps that the port's tower has begun with another in this run. */
uint32_t tc_num_begun(const tc_port *port, int tower);

/* A swap in the port's spare memory, whose outboxes the caller fills; or NULL if there is none. */
tc_swap *tc_next_swap(tc_port *port, const tc_partner *partners, int count);

/* Begins that swap, and moves what it can without waiting. */
tc_status tc_begin_swap(tc_port *port, const tc_partner *partners, uint64_t plan, uint64_t digest);

/* Waits until all of the port's swaps have been sent and received. It returns TC_TOWER_MISMATCH if
 * another tower has begun a different one, and TC_CANCELLED if the run has failed. */
tc_status tc_settle(tc_port *port);

/* The swap that has been begun for the plan that has this key, or NULL. */
tc_swap *tc_swap_for(const tc_port *port, uint64_t plan);

/* Reclaims the memory of settled swaps that have no plan. */
void tc_sweep(tc_port *port);

/* Leaves the port's spare memory at its station, for the next run. */
void tc_leave_spare(tc_port *port);
void tc_close_port(tc_port *port);

#endif
