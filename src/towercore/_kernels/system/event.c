/* Implements events with futexes, and the queue in which woken threads wait for the GIL. */
#include "event.h"

#include <math.h>
#include <sched.h>
#include <time.h>

/* A yield that lasts this long has given away a time slice. */
#define SLICE_SECONDS 1e-3
/* The thread then does not yield for this many times as long, which bounds what yields can lose. */
#define CAUTION_FACTOR 32
#define MAX_CAUTION_SECONDS 0.25
/* Without yields, a spin may be keeping the awaited thread off the core, so it is short. */
#define CAUTIOUS_SPIN_SECONDS 30e-6
/* The longest that a thread waits in the queue for the GIL adapts between these bounds. */
#define MIN_QUEUE_SECONDS 4e-6
#define MAX_QUEUE_SECONDS 40e-6
/* Taking the GIL lasts longer than this only if the thread has had to sleep for it. */
#define FREE_GIL_SECONDS 3e-6
/* After this many long waits a thread tries a shorter one, which may cost it such a sleep. */
#define WAITS_PER_TRIAL 16

double tc_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static struct timespec duration(double seconds) {
    return (struct timespec){(time_t)seconds, (long)((seconds - floor(seconds)) * 1e9)};
}

#ifdef __linux__
#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

static void wake_sleepers(tc_event *event) {
    const int operation = event->is_shared ? FUTEX_WAKE : FUTEX_WAKE_PRIVATE;
    syscall(SYS_futex, &event->count, operation, INT_MAX, NULL, NULL, 0);
}

static void doze(tc_event *event, unsigned seen, double seconds) {
    struct timespec time = duration(fmax(seconds, 0));
    const int operation = event->is_shared ? FUTEX_WAIT : FUTEX_WAIT_PRIVATE;
    syscall(SYS_futex, &event->count, operation, seen, seconds < 0 ? NULL : &time, NULL, 0);
}

#else
#include <pthread.h>

/* Other systems have no common futex, so all events share one condition. A wait on another
 * process then lasts until its timeout. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

static void wake_sleepers(tc_event *event) {
    (void)event;
    pthread_mutex_lock(&lock);
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

static void doze(tc_event *event, unsigned seen, double seconds) {
    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    end = duration((double)end.tv_sec + (double)end.tv_nsec * 1e-9 + (seconds < 0 ? 60 : seconds));
    pthread_mutex_lock(&lock);
    if (tc_event_count(event) == seen)
        pthread_cond_timedwait(&changed, &lock, &end);
    pthread_mutex_unlock(&lock);
}
#endif

static void relax(void) {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

void tc_event_post(tc_event *event) {
    atomic_fetch_add(&event->count, 1);
    if (atomic_load(&event->sleepers))
        wake_sleepers(event);
}

/* Most spins end before the clock is first read, which would delay seeing the post. */
bool tc_event_spin(tc_event *event, unsigned seen, double seconds) {
    double end = 0;
    for (unsigned turn = 1; tc_event_count(event) == seen; turn++) {
        if (turn % 32 == 0) {
            double now = tc_now();
            end = end ? end : now + seconds;
            if (now >= end)
                return false;
        }
        relax();
    }
    return true;
}

bool tc_event_sleep(tc_event *event, unsigned seen, double timeout) {
    const double end = tc_now() + timeout;
    atomic_fetch_add(&event->sleepers, 1);
    for (double left = timeout; tc_event_count(event) == seen && left != 0;) {
        doze(event, seen, left);
        left = timeout < 0 ? timeout : fmax(0, end - tc_now());
    }
    atomic_fetch_sub(&event->sleepers, 1);
    return tc_event_count(event) != seen;
}

bool tc_yield(void) {
    static _Thread_local double cautious_until;
    const double before = tc_now();
    if (before < cautious_until)
        return false;
    sched_yield();
    const double after = tc_now();
    if (after - before > SLICE_SECONDS)
        cautious_until = after + fmin(CAUTION_FACTOR * (after - before), MAX_CAUTION_SECONDS);
    return true;
}

bool tc_event_wait(tc_event *event, unsigned seen, double spin_seconds, double timeout) {
    for (const double end = tc_now() + spin_seconds; tc_now() < end;) {
        if (tc_event_count(event) != seen)
            return true;
        if (!tc_yield())
            return tc_event_spin(event, seen, CAUTIOUS_SPIN_SECONDS) ||
                   tc_event_sleep(event, seen, timeout);
    }
    return tc_event_sleep(event, seen, timeout);
}

/* The address of `self` identifies a thread, and `head` is the one whose turn it is. */
static _Thread_local char self;
static char *_Atomic head;

static bool take_turn(void) {
    char *nobody = NULL;
    return !atomic_load(&head) && atomic_compare_exchange_strong(&head, &nobody, &self);
}

bool tc_join_queue(double spin_seconds) {
    const double most = fmin(spin_seconds, MAX_QUEUE_SECONDS);
    for (double start = 0, waited = 0; waited < most; waited = tc_now() - start) {
        for (int look = 0; look < 8; look++, relax())
            if (take_turn())
                return true;
        start = start ? start : tc_now();
        if (waited >= TC_TURN_SECONDS)
            tc_yield();
    }
    atomic_store(&head, &self);
    return false;
}

/* How long this thread waits in the queue, and how its last wait went. */
static _Thread_local struct {
    double seconds, tried_seconds, gave_up_at;
    int num_long_waits; /* Only consecutive ones count. */
} patience = {.seconds = MAX_QUEUE_SECONDS};

void tc_join_queue_in_loop(double spin_seconds) {
    const bool is_trial = patience.num_long_waits == WAITS_PER_TRIAL;
    patience.tried_seconds = fmax(patience.seconds / (is_trial ? 4 : 1), MIN_QUEUE_SECONDS);
    const double start = tc_now();
    const bool has_turn = tc_join_queue(fmin(spin_seconds, patience.tried_seconds));
    const double end = tc_now();
    patience.gave_up_at = has_turn || spin_seconds <= 0 ? 0 : end;
    const bool is_long = !is_trial && end - start > 2 * MIN_QUEUE_SECONDS;
    patience.num_long_waits = is_long ? patience.num_long_waits + 1 : 0;
}

void tc_note_gil_taken(void) {
    if (!patience.gave_up_at)
        return;
    if (tc_now() - patience.gave_up_at < FREE_GIL_SECONDS)
        patience.seconds = patience.tried_seconds;
    else
        patience.seconds =
            fmax(patience.seconds, fmin(2 * patience.tried_seconds, MAX_QUEUE_SECONDS));
}

void tc_leave_queue(void) {
    char *expected = &self;
    atomic_compare_exchange_strong(&head, &expected, NULL);
}
