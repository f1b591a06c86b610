/* A crew is the helpers that run kernels for one calling thread. The caller offers each a share of
 * a job, and takes back any that has not been started by the time it has finished its own, so it
 * never waits for a helper to arrive. A crew ends with its thread, and before that thread forks. */
#ifndef TC_CREW_H
#define TC_CREW_H

#include "affinity.h"
#include "event.h"
#include "towercore.h"

#define TC_MAX_THREADS 4096

typedef struct tc_crew tc_crew;

/* The calling thread's crew, which has no helpers at first. NULL if there is no memory. */
tc_crew *tc_own_crew(void);

/* Whether a job of this many grains is worth sharing. A grain is the least work that is worth
 * giving to a thread that is already spinning. Small jobs in quick succession add up. */
bool tc_crew_is_worthwhile(tc_crew *crew, size_t grains);

/* Chooses helpers for the next job, which are to run on `mask`. Returns the number of shares, at
 * most `size`, of which the first is the caller's. */
int tc_crew_choose(tc_crew *crew, int size, size_t grains, const tc_cpu_mask *mask);

/* Runs a job of one share, or of at most as many as tc_crew_choose has just returned. */
void tc_crew_run(tc_crew *crew, tc_task task, void *job, int num_shares);

/* Inside a job, waits for the thread that is running `share` to post `event`. If that is a helper
 * that has lost its core, it is moved to this one, and then left out of small jobs for a while.
 * `crew` is NULL in a job that is not a crew's. */
void tc_crew_await(tc_crew *crew, int share, tc_event *event, unsigned seen);

/* Whether the thread that is running `share` has been moved in that way during this job. */
bool tc_crew_has_lagged(const tc_crew *crew, int share);

#endif
