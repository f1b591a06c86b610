/* Cuts a job's bytes into ranges, and runs them as a team's chunks. */
#include "ranges.h"

#include "simd/loops.h"

/* Each share is cut into ranges, so that a thread that is late or slow leaves some to the others. A
 * grain is the least work that is worth a thread. */
#define RANGES_PER_GRAIN 2
#define MAX_RANGES_PER_SHARE 32

typedef struct ranges {
    tc_range_task task;
    const void *job;
    size_t bytes, count;
} ranges;

static void run_range(const void *job, size_t range, int share) {
    const ranges *r = job;
    const size_t begin = tc_share_start(r->bytes, range, r->count);
    const size_t end = tc_share_start(r->bytes, range + 1, r->count);
    (void)share;
    if (begin < end)
        r->task(r->job, begin, end);
    if (tc_streams(r->bytes))
        tc_active->copy->fence();
}

void tc_run_ranges(const tc_team *team, size_t bytes, tc_range_task task, const void *job) {
    const tc_shares shares = tc_share_out(team, bytes, tc_tuning.bytes_per_thread);
    ranges r = {task, job, bytes, 1};
    if (shares.count > 1) {
        const size_t grains = bytes / tc_tuning.bytes_per_thread / (size_t)shares.count;
        r.count = (size_t)shares.count * TC_MIN(grains * RANGES_PER_GRAIN, MAX_RANGES_PER_SHARE);
    }
    tc_run_chunks(shares, r.count, run_range, &r);
}
