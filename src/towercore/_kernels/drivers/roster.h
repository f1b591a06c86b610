/* The towers of a group, and what each brings to a collective of the C API. */
#ifndef TC_ROSTER_H
#define TC_ROSTER_H

#include "link.h"

/* Where a group's towers are. Those of this process are `count` from position `first`. */
typedef struct tc_roster {
    int size, first, count;
    int max_count;    /* the most towers that any rank has */
    const int *ranks; /* the rank of each position */
    tc_link *link;    /* NULL in one process */
} tc_roster;

/* The position from which `position` gets its value in a shift by `offset`, or -1. */
static inline int tc_sender_to(int position, int64_t offset, bool wrap, int size) {
    const int64_t sender = wrap ? (position - offset % size + size) % size : position - offset;
    return sender >= 0 && sender < size ? (int)sender : -1;
}

typedef enum tc_call_kind {
    TC_NO_CALL,
    TC_BARRIER,
    TC_ALL_REDUCE,
    TC_SHIFT,
    TC_EXCHANGE_HALO
} tc_call_kind;

/* A tower's check of its own plan. The towers' digests must be equal, and their balances must sum
 * to 0. */
typedef struct tc_verdict {
    tc_status status;
    uint64_t digest, balance;
} tc_verdict;

/* One tower's arguments to a collective. */
typedef struct tc_call {
    alignas(TC_LINE_BYTES) tc_call_kind kind;
    int option; /* the operation, or the offset */
    bool wrap;
    tc_dtype dtype;
    const tc_array *input, *output;
    tc_verdict verdict;
} tc_call;

/* Returns `status` for arguments that this rank refuses. It first comes to the agreement with a
 * digest that differs, so that the other ranks fail too, and do not wait for it. */
static inline tc_status tc_refuse(const tc_roster *roster, tc_ballot ballot, tc_status status) {
    ballot.digest = 0;
    const bool is_over = roster->link && tc_link_agree(roster->link, &ballot) == TC_CANCELLED;
    return is_over ? TC_CANCELLED : status;
}

#endif
