/* Messages between two towers, for exchanges that wait only for their neighbours.
 *
 * A swap sends one message to each partner and receives one from each, even if it is empty. So no
 * tower gets far ahead of another, and both notice if they have begun different swaps. Within a
 * host the bytes pass through a ring buffer. Between hosts the port's `carry` function moves them.
 *
 * A run is one call of for_each_tower. A count that two threads share is stamped: its high 32 bits
 * are the number of the run. So whatever a failed run has left reads as 0, and needs no cleaning.
 */
#ifndef TC_PIPES_H
#define TC_PIPES_H

#include <stdalign.h>

#include "arrays.h"
#include "system/event.h"

#define TC_RING_BYTES ((size_t)64 << 10)

/* A ring buffer with one writer and one reader. Both counts of bytes are stamped. */
typedef struct tc_ring {
    alignas(128) _Atomic uint64_t written;
    alignas(128) _Atomic uint64_t taken;
    alignas(128) char data[TC_RING_BYTES];
} tc_ring;

/* The event on which a tower sleeps, and which its partners post when they move bytes. */
typedef struct tc_bell {
    alignas(128) tc_event event;
} tc_bell;

/* One tower's end of its connection with another. It lasts from run to run. */
typedef struct tc_pipe {
    alignas(128) tc_ring *out; /* NULL if `carry` moves its messages */
    tc_ring *in;
    tc_bell *bell; /* the other tower's */
    int tower;
    _Atomic uint64_t num_begun; /* a stamped count of swaps */
    uint32_t num_sent, num_received;
    uint32_t written, taken; /* this end's positions in `out` and in `in` */
    uint32_t known_taken;    /* the other end's position in `out`, when last read */
} tc_pipe;

/* What a tower keeps from run to run. */
typedef struct tc_station {
    tc_bell *bell;
    tc_pipe **pipes;               /* [tower], or NULL until there are any */
    struct tc_swap *_Atomic spare; /* the last run's memory for swaps, already paged in */
} tc_station;

/* What a plan exchanges with one tower. The sizes in bytes leave out the messages' headers. */
typedef struct tc_partner {
    int tower;
    size_t num_sent, num_received; /* rows of ghosts, or directions of halos */
    size_t sent_bytes, received_bytes;
} tc_partner;

/* The two messages between a tower and one partner, and how much of each has moved. */
typedef struct tc_boxes {
    tc_pipe *pipe; /* NULL for a tower's message to itself */
    char *outbox, *inbox;
    size_t out_bytes, in_bytes, sent, received;
    uint32_t number; /* the swap's place among those on this pipe, from 0 */
} tc_boxes;

/* One message to and from each of `count` partners. The messages follow it in memory. */
typedef struct tc_swap {
    struct tc_swap *next;
    uint64_t key; /* its plan's, or 0 once no one will read its inboxes */
    uint64_t digest;
    size_t room; /* the bytes of the whole allocation */
    int count;
    char **sent, **received; /* the contents of each partner's outbox and inbox */
    tc_boxes boxes[];
} tc_swap;

/* A tower's swaps during one run. */
typedef struct tc_port {
    tc_station *station;
    int tower;
    uint32_t run;
    bool may_spin;          /* whether the tower has a core of its own */
    const int *has_failed;  /* the run's flag, which ends every wait */
    tc_swap *swaps, *spare; /* those that have begun, oldest first; and memory for the next */
    bool is_pending;        /* whether any of their bytes have yet to move */
    /* For finding deadlocks: 0, or the tower that this one waits for in the high 32 bits, and the
     * swap's number plus 1 in the low ones. */
    _Atomic uint64_t awaited;
    int odd_tower; /* after TC_TOWER_MISMATCH, the tower that began a different swap */
    double waited_seconds;
    /* Moves what it can of the messages that have no ring. Returns 1 if none is still leaving, 0 if
     * some are, and -1 if it has failed. */
    int (*carry)(void *owner);
    bool (*pass_turn)(void *owner); /* NULL unless towers run one at a time */
    void *owner;
} tc_port;

/* These initialize memory, which other processes may share. */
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

/* Lays out a swap in the port's spare memory, for the caller to fill its outboxes. Returns NULL if
 * there is no memory. */
tc_swap *tc_next_swap(tc_port *port, const tc_partner *partners, int count);

/* Begins that swap, and moves what it can without waiting. */
tc_status tc_begin_swap(tc_port *port, const tc_partner *partners, uint64_t key, uint64_t digest);

/* Waits until all of the port's swaps have been sent and received. It returns TC_TOWER_MISMATCH if
 * another tower has begun a different one, and TC_CANCELLED if the run has failed. */
tc_status tc_settle(tc_port *port);

/* The swap that has been begun for the plan that has this key, or NULL. */
tc_swap *tc_swap_for(const tc_port *port, uint64_t key);

/* Reclaims the swaps whose key is 0, if no bytes are pending. The largest becomes the spare. */
void tc_sweep(tc_port *port);

/* Leaves the port's spare memory at its station, for the next run. */
void tc_leave_spare(tc_port *port);
void tc_close_port(tc_port *port);

#endif
