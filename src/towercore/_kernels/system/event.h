/* A counter that threads can wait on: they spin briefly, and then sleep. */
#ifndef TC_EVENT_H
#define TC_EVENT_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

typedef struct tc_event {
    atomic_uint count, sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
} tc_event;

void tc_event_init(tc_event *event);
void tc_event_destroy(tc_event *event);
unsigned tc_event_count(tc_event *event);
void tc_event_post(tc_event *event);

/* Waits until the count is no longer `seen`. False after `timeout` seconds; negative is for ever.
 */
bool tc_event_wait(tc_event *event, unsigned seen, double spin_seconds, double timeout);

/* Threads that wake together would all ask for the GIL, and the losers would sleep until it is
 * free, which takes longer than most of them hold it. So they first queue here, spinning for a
 * short time at most. A thread leaves the queue once it has dropped the GIL to wait again. */
void tc_join_queue(double spin_seconds);
void tc_leave_queue(void);

static inline void tc_pause(void) {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

#endif
