#include "ranges.h"

#include <stdatomic.h>

#include "simd/loops.h"

#define MAX_RANGES_PER_SHARE 16
#define MAX_BALANCED_SHARES 256

typedef struct ranges {
    tc_range_task task;
    const void *job;
    size_t bytes;
    atomic_uint *taken; /* of each share's ranges; NULL if each is one range */
    size_t each;
} ranges;

/* A thread starts with its own share, so that its core finds the same bytes in its cache next time.
 * A large share is cut into ranges, and a thread that has finished takes over the others' last. */
static void run_share(void *argument, int share, int num_shares) {
    const ranges *r = argument;
    const size_t shares = (size_t)num_shares, own = (size_t)share, count = shares * r->each;
    if (!r->taken)
        r->task(r->job, tc_share_start(r->bytes, own, shares),
                tc_share_start(r->bytes, own + 1, shares));
    for (size_t turn = 0; r->taken && turn < shares; turn++) {
        const size_t owner = (own + turn) % shares;
        for (size_t i; (i = atomic_fetch_add(r->taken + owner, 1)) < r->each;)
            r->task(r->job, tc_share_start(r->bytes, owner * r->each + i, count),
                    tc_share_start(r->bytes, owner * r->each + i + 1, count));
    }
    tc_active->copy->fence();
}

void tc_run_ranges(const tc_team *team, size_t bytes, tc_range_task task, const void *job) {
    const int shares = tc_team_shares(team, bytes, tc_tuning.bytes_per_thread);
    if (!bytes)
        return;
    if (shares == 1 && !tc_streams(bytes)) {
        task(job, 0, bytes);
        return;
    }
    atomic_uint taken[MAX_BALANCED_SHARES];
    const size_t each = bytes / (size_t)shares / tc_tuning.bytes_per_thread / 16;
    ranges r = {task, job, bytes, NULL, TC_MIN(each, MAX_RANGES_PER_SHARE)};
    if (each > 1 && shares > 1 && shares <= MAX_BALANCED_SHARES) {
        for (int share = 0; share < shares; share++)
            atomic_init(taken + share, 0);
        r.taken = taken;
    }
    tc_team_run(team, shares, run_share, &r);
}
