/* Implements the towers' barrier, and the sharing of its leader's jobs among those that wait. */
#include "meeting.h"

#include <stdlib.h>

#include "event.h"

/* A member with a core of its own keeps it this long, since a yield outlasts a small collective. */
#define KEEP_SECONDS 10e-6

struct tc_meeting {
    int size, leader;
    double spin_seconds;
    atomic_int arrived;
    atomic_uint round;
    atomic_bool aborted;
    tc_event news;     /* This is posted for a release, an abort or a job. */
    tc_event progress; /* This counts finished shares. */
    /* The job is written before its shares are offered, and read only by one who has claimed one.
     */
    tc_task task;
    void *job;
    int num_shares;
    char apart[64]; /* This keeps what follows out of the cache line on which members spin. */
    atomic_bool working;
    atomic_bool offered[];
};

tc_meeting *tc_meeting_new(int size, double spin_seconds) {
    tc_meeting *m = calloc(1, sizeof *m + (size_t)size * sizeof(atomic_bool));
    if (m) {
        m->size = size;
        m->spin_seconds = spin_seconds;
    }
    return m;
}

void tc_meeting_free(tc_meeting *m) { free(m); }

bool tc_meeting_arrive(tc_meeting *m, int member, unsigned *round) {
    *round = atomic_load(&m->round);
    if (atomic_fetch_add(&m->arrived, 1) + 1 != m->size)
        return false;
    m->leader = member;
    return true;
}

static void try_share(tc_meeting *m, int share) {
    if (atomic_load(&m->offered[share]) && atomic_exchange(&m->offered[share], false)) {
        m->task(m->job, share, m->num_shares);
        tc_event_post(&m->progress);
    }
}

bool tc_meeting_wait(tc_meeting *m, int member, unsigned round) {
    for (;;) {
        unsigned seen = tc_event_count(&m->news);
        /* This is read before the round, so that a release that came before an abort wins. */
        bool aborted = atomic_load(&m->aborted);
        if (atomic_load(&m->round) != round)
            return true;
        if (aborted)
            return false;
        try_share(m, member);
        if (!(m->spin_seconds > 0 && tc_event_spin(&m->news, seen, KEEP_SECONDS)))
            tc_event_wait(&m->news, seen, m->spin_seconds, -1);
    }
}

void tc_meeting_release(tc_meeting *m) {
    atomic_store(&m->arrived, 0);
    atomic_fetch_add(&m->round, 1);
    tc_event_post(&m->news);
}

void tc_meeting_abort(tc_meeting *m) {
    atomic_store(&m->aborted, true);
    tc_event_post(&m->news);
}

bool tc_meeting_is_aborted(tc_meeting *m) { return atomic_load(&m->aborted); }

bool tc_meeting_begin_work(tc_meeting *m) {
    atomic_store(&m->working, true);
    return !atomic_load(&m->aborted);
}

void tc_meeting_end_work(tc_meeting *m) {
    atomic_store(&m->working, false);
    if (atomic_load(&m->aborted))
        tc_event_post(&m->news);
}

void tc_meeting_outwait_work(tc_meeting *m) {
    for (;;) {
        unsigned seen = tc_event_count(&m->news);
        if (!atomic_load(&m->working))
            return;
        tc_event_sleep(&m->news, seen, -1);
    }
}

void tc_meeting_run(void *meeting, tc_task task, void *job, int num_shares) {
    tc_meeting *m = meeting;
    unsigned seen, finished = tc_event_count(&m->progress) + (unsigned)num_shares;
    m->task = task;
    m->job = job;
    m->num_shares = num_shares;
    for (int share = 0; share < num_shares; share++)
        atomic_store(&m->offered[share], true);
    tc_event_post(&m->news);
    for (int i = 0; i < num_shares; i++)
        try_share(m, (m->leader + i) % num_shares);
    while ((seen = tc_event_count(&m->progress)) != finished)
        tc_event_wait(&m->progress, seen, m->spin_seconds, -1);
}
