/* Threads claim lanes with a compare-and-swap, so each lane of each phase is run exactly once. */
#include "lanes.h"

/* A thread that keeps up finishes or claims its lane within this time. The others do not read its
 * claim until then, so that the cache line stays with that thread. */
#define PATIENCE_SECONDS 1.5e-6

/* Runs a lane of this phase, unless another thread has claimed it. Returns whether it did. */
static bool try_lane(const tc_phases *p, size_t phase, size_t index) {
    tc_lane *lane = p->lanes + index;
    unsigned unclaimed = (unsigned)phase;
    if (atomic_load(&lane->claimed) != unclaimed ||
        !atomic_compare_exchange_strong(&lane->claimed, &unclaimed, (unsigned)phase + 1))
        return false;
    atomic_store_explicit(&lane->holder, p->share, memory_order_relaxed);
    p->run(p->context, phase, index);
    tc_event_post(&lane->done);
    return true;
}

/* Returns whether this thread had to run another's lane. `is_short_handed` says that it did so in
 * the previous phase. The late thread is then likely still away, and is not waited for. */
static bool run_phase(const tc_phases *p, size_t phase, bool is_short_handed) {
    bool stood_in = false;
    try_lane(p, phase, p->own_lane);
    for (size_t turn = 1; turn < p->num_lanes; turn++) {
        const size_t index = (p->own_lane + turn) % p->num_lanes;
        if (is_short_handed ||
            !tc_event_spin(&p->lanes[index].done, (unsigned)phase, PATIENCE_SECONDS))
            stood_in |= try_lane(p, phase, index);
    }
    for (tc_lane *lane = p->lanes; lane < p->lanes + p->num_lanes; lane++)
        if (!tc_event_spin(&lane->done, (unsigned)phase, PATIENCE_SECONDS))
            tc_crew_await(p->crew, atomic_load(&lane->holder), &lane->done, (unsigned)phase);
    return stood_in;
}

void tc_run_phases(const tc_phases *p) {
    bool is_short_handed = false;
    for (size_t phase = 0; phase < p->num_phases; phase++) {
        if (p->own_lane && tc_crew_has_lagged(p->crew, p->share))
            return;
        /* A thread that is late skips to the last phase in which its lane was run. */
        const unsigned ahead = tc_event_count(&p->lanes[p->own_lane].done) - (unsigned)phase;
        phase += ahead ? ahead - 1 : 0;
        is_short_handed = run_phase(p, phase, is_short_handed);
    }
}
