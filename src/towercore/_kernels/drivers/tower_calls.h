/* The collectives of the C API. The last tower to arrive at the meeting performs them for all. */
#ifndef TC_TOWER_CALLS_H
#define TC_TOWER_CALLS_H

#include "roster.h"

/* Allocates `count` calls and `extra_bytes` more, all zeroed, for the caller to free. Returns NULL
 * if there is no memory. */
tc_call *tc_new_calls(int count, size_t extra_bytes);

/* A code for a call's kind and options. Towers may meet only if theirs are equal. */
static inline int64_t tc_name_of(const tc_call *call) {
    return ((int64_t)call->option * 2 + call->wrap) * 8 + call->kind;
}

/* `calls` has one for each tower of this process, all with the same tc_name_of. All ranks then
 * succeed, or all refuse, unless the link has stopped or another rank has failed or made a
 * different call. */
tc_status tc_perform_calls(const tc_team *team, const tc_roster *roster, const tc_call *calls);

#endif
