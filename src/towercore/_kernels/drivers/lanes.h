/* Runs a job in phases, each of which needs all results of the one before. A phase is cut into
 * lanes. Each thread has a lane of its own, whose data stays in its cache, and takes over any lane
 * whose thread is late. So the job goes on with as many threads as keep up, and one thread alone
 * can finish it. */
#ifndef TC_LANES_H
#define TC_LANES_H

#include "team.h"

/* It must be all zeros before the job. `claimed` and `done` count phases, and may wrap around. */
typedef struct tc_lane {
    _Alignas(64) atomic_uint claimed;
    atomic_int holder; /* the share that claimed it last */
    _Alignas(64) tc_event done;
} tc_lane;

/* What one thread knows of the job. */
typedef struct tc_phases {
    tc_lane *lanes;
    size_t num_lanes, num_phases;
    tc_crew *crew;
    int share;
    size_t own_lane;
    void (*run)(void *context, size_t phase, size_t lane);
    void *context;
} tc_phases;

/* The thread of lane 0 returns when all phases are done. The others may return sooner. */
void tc_run_phases(const tc_phases *phases);

#endif
