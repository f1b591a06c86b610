/* How bytes reach other ranks: through shared memory within a host, and otherwise by messages.
 *
 * Ranks work in rounds. Each fills its outboxes, all swap, and each then reads its inboxes until
 * its next swap. A rank has an outbox for every peer, and a common one that all of them can read.
 */
#ifndef TC_LINK_H
#define TC_LINK_H

#include <stdalign.h>

#include "leaves.h"
#include "system/event.h"

/* Two of these, and what passes through them, stay in a core's L2. */
#define TC_BUFFER_BYTES ((size_t)256 << 10)

typedef enum tc_state { TC_READY, TC_FAILED, TC_EXITED } tc_state;

/* What a rank brings to an agreement. */
typedef struct tc_record {
    int64_t state;
    int64_t call, digest; /* of the call's name, and of whatever else must be equal */
    double amount;        /* which may differ */
    int64_t batches;      /* the digest of some global batches with a tag, or 0 */
    uint64_t balance;     /* which may differ, but must sum to 0 over the ranks */
} tc_record;

/* The low bits of `batches` say which batches it covers, and only like ones are compared. */
enum { TC_BATCH_TAG = 255 };
static inline bool tc_batches_differ(int64_t a, int64_t b) {
    return a != b && (a & TC_BATCH_TAG) == (b & TC_BATCH_TAG);
}

/* The shared memory that one rank writes. Rounds use its halves in turn: once
 * all have posted one round, none is still reading the round before. */
typedef struct tc_area {
    char buffers[2][TC_BUFFER_BYTES];
    struct {
        alignas(128) tc_event posted;
        tc_record record;
    } mail[2];
} tc_area;

/* The boxes of a peer. Under a rank's own number, TC_OUT is its common outbox. */
typedef enum tc_box { TC_OUT, TC_IN, TC_COMMON_IN, TC_NUM_BOXES } tc_box;

typedef struct tc_peer {
    tc_area *area; /* NULL if messages reach it */
    int distance;  /* from this rank, in the ring of those that share memory */
    size_t bytes[TC_NUM_BOXES];
} tc_peer;

/* The owner's functions return false if they fail. */
typedef struct tc_carrier {
    bool (*share_records)(void *owner, const tc_record *own); /* fills in the link's `records` */
    bool (*carry)(void *owner); /* moves the boxes of the peers that have no area */
    bool (*idle)(void *owner, double waited_seconds); /* now and then during a long wait */
} tc_carrier;

typedef struct tc_link {
    int rank, size;
    int num_sharing; /* the ranks that have an area, this one included; or 1 */
    bool is_crowded; /* with more ranks than cores, a wait never keeps its core */
    size_t box_bytes;
    uint64_t round;
    atomic_bool is_stopped;
    double waited_seconds; /* in agreements, which is where a rank waits for a late one */
    tc_peer *peers;
    tc_record *records; /* of the last agreement */
    char *boxes;        /* for messages */
    char *scratch;      /* for a schedule, with room for any box */
    const tc_carrier *carrier;
    void *owner;
} tc_link;

#define TC_SCRATCH_WORDS 8

/* More memory for a schedule: TC_SCRATCH_WORDS pointers for each rank, and for two more. */
static inline void *tc_scratch_words(const tc_link *link) {
    return link->scratch + TC_MAX(link->box_bytes, TC_BUFFER_BYTES);
}

/* Readies a rank's own area, before any other looks at it. False if the system cannot back it. */
bool tc_clear_area(tc_area *area);

/* `areas` has one or NULL for each rank, and `max_sharing` is the most ranks that share memory on
 * any host. Returns false, and leaves the link as it was, if there is no memory. */
bool tc_link_attach(tc_link *link, tc_area *const *areas, int max_sharing);
void tc_link_detach(tc_link *link);

/* The room in the common box, in a round that uses no other. */
static inline size_t tc_lone_box_bytes(const tc_link *link) {
    return link->num_sharing == link->size ? TC_BUFFER_BYTES : link->box_bytes;
}

/* An outbox of the coming round, or an inbox of the last. If there are only two ranks, those are
 * the same memory. */
char *tc_box_of(const tc_link *link, int peer, tc_box box);

/* Says how many bytes the coming round has in a peer's boxes. Only messages need to know. */
static inline void tc_expect(tc_link *link, int peer, size_t out, size_t in, size_t common_in) {
    size_t *bytes = link->peers[peer].bytes;
    bytes[TC_OUT] = out, bytes[TC_IN] = in, bytes[TC_COMMON_IN] = common_in;
}

/* Both return TC_TOWER_MISMATCH if the records disagree, and TC_CANCELLED if the owner gave up.
 * A swap with a record is also an agreement, at no cost if all ranks share memory. */
tc_status tc_link_agree(tc_link *link, const tc_record *record);
tc_status tc_link_swap(tc_link *link, const tc_record *record);

/* The first half of an agreement among ranks that all share memory. It never blocks. */
void tc_link_post(tc_link *link, const tc_record *record);

#endif
