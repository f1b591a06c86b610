#include "event.h"

#include <sched.h>
#include <time.h>

#ifdef __APPLE__
#define TIMEOUT_CLOCK CLOCK_REALTIME /* its condition variables know no other */
#else
#define TIMEOUT_CLOCK CLOCK_MONOTONIC
#endif

static double now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

void tc_event_init(tc_event *event) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
#ifndef __APPLE__
    pthread_condattr_setclock(&attributes, TIMEOUT_CLOCK);
#endif
    pthread_cond_init(&event->changed, &attributes);
    pthread_condattr_destroy(&attributes);
    pthread_mutex_init(&event->lock, NULL);
    atomic_init(&event->count, 0);
    atomic_init(&event->sleepers, 0);
}

void tc_event_destroy(tc_event *event) {
    /* Only a forked child can have sleepers left, and destroying would wait for them. */
    if (atomic_load(&event->sleepers))
        return;
    pthread_cond_destroy(&event->changed);
    pthread_mutex_destroy(&event->lock);
}

unsigned tc_event_count(tc_event *event) { return atomic_load(&event->count); }

void tc_event_post(tc_event *event) {
    atomic_fetch_add(&event->count, 1);
    if (atomic_load(&event->sleepers)) {
        /* Once the lock has been free, a sleeper that missed the count is inside its wait. */
        pthread_mutex_lock(&event->lock);
        pthread_mutex_unlock(&event->lock);
        pthread_cond_broadcast(&event->changed);
    }
}

bool tc_event_wait(tc_event *event, unsigned seen, double spin_seconds, double timeout) {
    /* Yielding matters: the thread that will post may be waiting for this very core. */
    for (double end = now(CLOCK_MONOTONIC) + spin_seconds; now(CLOCK_MONOTONIC) < end;) {
        if (tc_event_count(event) != seen)
            return true;
        sched_yield();
    }
    double end = now(TIMEOUT_CLOCK) + timeout;
    struct timespec deadline = {(time_t)end, (long)((end - (double)(time_t)end) * 1e9)};
    pthread_mutex_lock(&event->lock);
    atomic_fetch_add(&event->sleepers, 1);
    for (int error = 0; !error && tc_event_count(event) == seen;)
        error = timeout < 0 ? pthread_cond_wait(&event->changed, &event->lock)
                            : pthread_cond_timedwait(&event->changed, &event->lock, &deadline);
    atomic_fetch_sub(&event->sleepers, 1);
    pthread_mutex_unlock(&event->lock);
    return tc_event_count(event) != seen;
}

#define MAX_QUEUE_SECONDS 40e-6

static _Thread_local char self;
static char *_Atomic head;

void tc_join_queue(double spin_seconds) {
    double seconds = spin_seconds < MAX_QUEUE_SECONDS ? spin_seconds : MAX_QUEUE_SECONDS;
    for (double end = now(CLOCK_MONOTONIC) + seconds; now(CLOCK_MONOTONIC) < end; sched_yield()) {
        char *nobody = NULL;
        if (atomic_compare_exchange_strong(&head, &nobody, &self))
            return;
    }
    atomic_store(&head, &self);
}

void tc_leave_queue(void) {
    char *expected = &self;
    atomic_compare_exchange_strong(&head, &expected, NULL);
}
