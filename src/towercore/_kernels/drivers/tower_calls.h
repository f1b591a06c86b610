/* The collectives of the C API, as the tower that leads a meeting performs them for all. */
#ifndef TC_TOWER_CALLS_H
#define TC_TOWER_CALLS_H

#include "roster.h"

/* `count` calls of zeros, followed by `extra_bytes` more, for the caller to free; or NULL. */
tc_call *tc_new_calls(int count, size_t extra_bytes);

/* Equal for calls that may meet. */
static inline int64_t tc_name_of(const tc_call *call) {
    return ((int64_t)call->option * 2 + call->wrap) * 8 + call->kind;
}

/* `calls` has one for each tower of this process, all with one name. Unless the link has stopped,
 * or its records show another call or a failure, all ranks then return a status of the same kind:
 * success or not. */
tc_status tc_perform_calls(const tc_team *team, const tc_roster *roster, const tc_call *calls);

#endif
