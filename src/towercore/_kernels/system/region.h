/* Long-lived threads, as a standing OpenMP region. A background thread leads the region, so the
 * thread that asks for it enters none, and never waits at its barriers. */
#ifndef TC_REGION_H
#define TC_REGION_H

#include <pthread.h>
#include <stdbool.h>

/* Starts a thread that blocks all signals except those for its own faults, so that the program's
 * threads receive them. Returns false if it cannot. */
bool tc_start_thread(pthread_t *thread, void *(*function)(void *), void *argument);

/* The owner fills in the first three fields, and keeps the region in place until it is joined. */
typedef struct tc_region {
    /* Called once for each index under `size`. It gets a thread of its own if one can be started,
     * and must return at once if not. */
    void (*member)(void *argument, int index, bool has_thread);
    void *argument;
    int size;
    pthread_t leader;
} tc_region;

/* Returns without waiting for any member. False if not even the first can be started. */
bool tc_region_start(tc_region *region);

/* Waits until all members have returned. */
void tc_region_join(tc_region *region);

/* The number of threads that OpenMP would give to a region that the calling thread opened, if it
 * asked for `wanted`. A `wanted` of 0 asks for the default. Without OpenMP, this sets no limit. */
int tc_openmp_limit(int wanted);

/* The date of the OpenMP specification, as yyyymm; 0 in a build without it. */
int tc_openmp_version(void);

#endif
