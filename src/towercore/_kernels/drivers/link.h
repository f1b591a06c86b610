/* How bytes reach other ranks: through shared memory within a host, and otherwise by messages.
 *
 * Ranks work in rounds. Each fills its outboxes, all swap, and each then reads its inboxes until
 * its next swap. A rank has a private outbox for every peer, and a common one that all can read.
 *
 * An agreement is a round in which the ranks also compare one small ballot each. A schedule is the
 * sequence of rounds that makes up a collective.
 *
 * The ranks of a host are its members, and the first of them is its leader. Between hosts, ballots
 * and common boxes lie on a board, which is memory that the members share. The leaders exchange
 * their parts of the board in one collective of the carrier's, such as MPI's all-gather, so each
 * byte reaches a host once.
 */
#ifndef TC_LINK_H
#define TC_LINK_H

#include <stdalign.h>

#include "leaves.h"
#include "system/event.h"

/* Two buffers of this size, and what passes through them, stay in a core's L2. */
#define TC_BUFFER_BYTES ((size_t)256 << 10)

typedef enum tc_state { TC_READY, TC_FAILED, TC_EXITED } tc_state;

/* What a rank brings to an agreement. */
typedef struct tc_ballot {
    int32_t state;
    uint32_t num_rounds;  /* that this rank needs, which may differ */
    int64_t call, digest; /* of the call's name, and of whatever else must be equal */
    double amount;        /* a number for all to read, such as this rank's weight */
    int64_t batches;      /* the digest of some global batches with a tag, or 0 */
    uint64_t balance;     /* which may differ, but must sum to 0 over the ranks */
} tc_ballot;

/* The low bits of `batches` say which batches it covers. Only those of equal tags are compared. */
enum { TC_BATCH_TAG = 255 };

/* A member's area of shared memory has two buffers, and then two of these. A member posts a round
 * when it has filled its outboxes. Rounds use the two in turn, which is safe because once all have
 * posted one round, none is still reading the round before. */
typedef struct tc_mail {
    alignas(128) tc_event posted;
    tc_ballot ballot;
    tc_event relayed; /* In a leader's first tc_mail, this counts its rounds between hosts. */
} tc_mail;

/* The boxes of a peer. Under a rank's own number, TC_OUT is its common outbox. */
typedef enum tc_box { TC_OUT, TC_IN, TC_COMMON_IN } tc_box;

typedef struct tc_peer {
    char *area;   /* NULL if it is on another host */
    int host;     /* Hosts are numbered from 0, in the order of their leaders. */
    int position; /* in `by_host` */
    int distance; /* from this rank, in the ring of members */
    /* Between hosts, a schedule says how much the coming round has in the peer's boxes. */
    size_t out_bytes, in_bytes, common_bytes;
    char *common; /* its common box on the board, in the coming round */
} tc_peer;

/* Where in a buffer each peer's message is. */
typedef struct tc_messages {
    char *buffer;
    size_t *counts, *offsets;
} tc_messages;

/* The functions that carry bytes between hosts, which the link's owner supplies. The first two
 * begin an operation, and return false if they fail. */
typedef struct tc_carrier {
    /* An all-gather among the leaders, in place. `board` has counts[host] bytes for each host. */
    bool (*gather)(void *owner, char *board, const size_t *counts);
    /* An all-to-all among the leaders, or else among all ranks. */
    bool (*swap)(void *owner, bool among_leaders, const tc_messages *out, const tc_messages *in);
    int (*test)(void *owner); /* 1 once the operation has ended, 0 until then, -1 if it failed */
    bool (*idle)(void *owner, double waited_seconds); /* now and then during a long wait */
} tc_carrier;

typedef struct tc_link {
    int rank, size;
    int num_hosts, num_members, member;
    int *members, *by_host; /* the ranks of this host; and all ranks, sorted by host */
    size_t buffer_bytes, box_bytes, message_bytes, note_bytes, board_bytes;
    bool is_crowded; /* With more ranks than cores, a wait never spins. */
    atomic_bool is_stopped;
    uint64_t round, num_agreements; /* Only the second is the same on all hosts. */
    unsigned num_relays;            /* how many of the leader's `relayed` this member has seen */
    /* Of the round that is under way: what the leaders exchange, what this rank is waiting for, and
     * how many members it has seen post. */
    int kind, state, num_seen;
    double waited_seconds; /* in agreements, which is where a rank waits for a late one */
    tc_peer *peers;
    tc_ballot *ballots; /* of the last agreement */
    char *board;
    tc_messages out, in;
    char *scratch;  /* for a schedule: room for a common box, and then `words` */
    void *words;    /* TC_SCRATCH_WORDS pointers for each rank, and for two more */
    char *unshared; /* stands in for an area or a board that is not shared */
    const tc_carrier *carrier;
    void *owner;
} tc_link;

#define TC_SCRATCH_WORDS 8

static inline size_t tc_area_bytes(size_t buffer_bytes) {
    return 2 * (buffer_bytes + sizeof(tc_mail));
}

/* Prepares a rank's own area, before any other reads it. It fails as tc_populate does. */
bool tc_clear_area(char *area, size_t buffer_bytes);

/* The shared memory that a host's board takes, given each rank's host. It is 0 for one host. */
size_t tc_board_size(int size, const int *hosts);

/* Has the system allocate the pages of shared memory now. Returns false if it has none left. */
bool tc_populate(char *memory, size_t bytes);

/* Sets each rank's host, and allocates the link's memory. `areas` has an area for each member. It
 * and `board` may be NULL if this rank is the only one. Returns false, and leaves the link as it
 * was, if there is no memory. */
bool tc_link_attach(tc_link *link, const int *hosts, char *const *areas, size_t buffer_bytes,
                    char *board);
void tc_link_detach(tc_link *link);

/* A box in shared memory: an outbox of the coming round, or an inbox of the last. If there are only
 * two ranks, those are the same memory. */
char *tc_shared_box(const tc_link *link, int peer, tc_box box);

/* A private box of any peer's, and the room in it. */
char *tc_private_box(const tc_link *link, int peer, tc_box box);
static inline size_t tc_private_room(const tc_link *link, int peer) {
    return link->peers[peer].area ? link->box_bytes : link->message_bytes;
}

/* A common box in a round that uses no other, and the room in it if this many ranks send. */
static inline char *tc_common_box(const tc_link *link, int peer, tc_box box) {
    return link->num_hosts > 1 ? link->peers[peer].common : tc_shared_box(link, peer, box);
}
static inline size_t tc_common_room(const tc_link *link, size_t num_senders) {
    const size_t share = link->board_bytes / TC_MAX(num_senders, 1);
    return link->num_hosts > 1 ? share / TC_LINE_BYTES * TC_LINE_BYTES : link->buffer_bytes;
}

/* An agreement carries a note of up to `note_bytes` from each rank to all, at no further cost.
 * This is where a rank writes its own (TC_OUT), or afterwards finds a peer's (TC_COMMON_IN). */
char *tc_note_of(const tc_link *link, int peer, tc_box box);

/* The half of the board that the coming round uses. */
char *tc_next_board(const tc_link *link);

/* These return TC_TOWER_MISMATCH if the ballots disagree, and TC_CANCELLED if the owner gave up. */
tc_status tc_link_agree(tc_link *link, const tc_ballot *ballot);

/* A round of common boxes: set each peer's `common_bytes`, open, fill, and swap. One of the two
 * calls makes the agreement on `*ballot`, unless that is NULL, and sets it to NULL. */
tc_status tc_open_common(tc_link *link, const tc_ballot **ballot);
tc_status tc_swap_common(tc_link *link, const tc_ballot **ballot);

/* A round of private boxes, which can be an agreement too only if there is one host. */
tc_status tc_swap_private(tc_link *link, const tc_ballot *ballot);

/* A round among the members of each host alone. */
tc_status tc_swap_in_host(tc_link *link);

/* Only leaders call these. They exchange `link->out` and `link->in`, or the board, and wait. */
tc_status tc_leaders_swap(tc_link *link);
tc_status tc_leaders_gather(tc_link *link, char *board);

/* An agreement that never blocks: post it, and poll until that is 1, or -1 for a failure. */
void tc_link_post(tc_link *link, const tc_ballot *ballot);
int tc_link_poll(tc_link *link);

/* Whether a member has come to the round that is under way. */
bool tc_has_posted(const tc_link *link, int peer);

/* Whether the ballots of the last agreement differ in no more than digests and balances. */
bool tc_calls_agree(const tc_link *link);

#endif
