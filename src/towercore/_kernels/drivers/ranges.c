#include "ranges.h"

#include <stdatomic.h>

#include "simd/loops.h"

#define MAX_RANGES_PER_SHARE 16

typedef struct ranges {
    tc_range_task task;
    const void *job;
    size_t bytes;
    atomic_size_t taken;
} ranges;

/* A job that fits in the cache is cut evenly, so that each core finds its part there next time.
 * A larger one is cut finer, and whoever is free takes the next range. */
static void run_share(void *argument, int share, int num_shares) {
    ranges *r = argument;
    size_t shares = (size_t)num_shares, each = r->bytes / shares / tc_tuning.bytes_per_thread / 16;
    size_t count = shares == 1 ? 1 : shares * TC_MAX(1, TC_MIN(each, MAX_RANGES_PER_SHARE));
    for (size_t i = (size_t)share; i < count; i = shares + atomic_fetch_add(&r->taken, 1))
        r->task(r->job, tc_share_start(r->bytes, i, count), tc_share_start(r->bytes, i + 1, count));
    tc_active->copy->fence();
}

void tc_run_ranges(const tc_team *team, size_t bytes, tc_range_task task, const void *job) {
    ranges r = {task, job, bytes, 0};
    int shares = tc_team_shares(team, bytes, tc_tuning.bytes_per_thread);
    if (bytes && shares == 1 && !tc_streams(bytes))
        task(job, 0, bytes);
    else if (bytes)
        tc_team_run(team, shares, run_share, &r);
}
