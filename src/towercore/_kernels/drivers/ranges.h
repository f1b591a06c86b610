/* Shares out a job that streams through memory, by bytes and not by array. */
#ifndef TC_RANGES_H
#define TC_RANGES_H

#include "team.h"

typedef void (*tc_range_task)(const void *job, size_t begin, size_t end);

/* Whether a job of this size may use streaming stores. */
static inline bool tc_streams(size_t bytes) { return bytes >= tc_tuning.stream_bytes; }

/* Calls `task` on ranges that cover [0, bytes), and then fences its streaming stores. */
void tc_run_ranges(const tc_team *team, size_t bytes, tc_range_task task, const void *job);

#endif
