/* A counter that threads can wait on. Posting never blocks. */
#ifndef TC_EVENT_H
#define TC_EVENT_H

#include <stdatomic.h>
#include <stdbool.h>

/* An event is initialised by setting it to zeros, and needs no cleaning up. */
typedef struct tc_event {
    atomic_uint count, sleepers;
    bool is_shared; /* Set this before the first use, if other processes wait on it. */
} tc_event;

/* Seconds on the monotonic clock. */
double tc_now(void);

static inline unsigned tc_event_count(tc_event *event) { return atomic_load(&event->count); }

void tc_event_post(tc_event *event);

/* These three wait until the count is no longer `seen`, and return false if time runs out first.
 * A negative timeout never expires. The first keeps the core, and the second gives it up. The third
 * yields the core between checks for `spin_seconds`, and then sleeps. */
bool tc_event_spin(tc_event *event, unsigned seen, double seconds);
bool tc_event_sleep(tc_event *event, unsigned seen, double timeout);
bool tc_event_wait(tc_event *event, unsigned seen, double spin_seconds, double timeout);

/* Lets a thread that is waiting for this core run. Returns false, and does nothing, while the core
 * is known to be shared with a busy thread, which would keep it for a whole time slice. */
bool tc_yield(void);

/* About the longest that a small step holds the GIL. A thread in the queue spins for this long
 * before it starts to yield its core. */
#define TC_TURN_SECONDS 10e-6

/* Threads that wake together would all ask for the GIL, and the losers would sleep until it is
 * free, which takes longer than most of them hold it. So they first queue here, spinning for a
 * short time at most. A thread leaves the queue once it has dropped the GIL to wait again.
 * Joining returns false if the thread gave up waiting for its turn. */
bool tc_join_queue(double spin_seconds);
void tc_leave_queue(void);

/* The thread ahead may release the GIL for a computation without leaving the queue, and waiting for
 * it is then wasted. So a thread in a loop joins with the first of these, and calls the second once
 * it has the GIL. Its waits get shorter for as long as it finds the GIL free after giving up. */
void tc_join_queue_in_loop(double spin_seconds);
void tc_note_gil_taken(void);

#endif
