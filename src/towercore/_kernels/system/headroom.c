#include "headroom.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#ifdef __linux__
#include <sys/syscall.h>
#endif

typedef struct probe {
    pthread_t thread;
    pthread_mutex_t *gate;
    long id;
} probe;

static void *wait_at_gate(void *argument) {
    probe *p = argument;
#ifdef __linux__
    p->id = syscall(SYS_gettid);
#endif
    pthread_mutex_lock(p->gate);
    pthread_mutex_unlock(p->gate);
    return NULL;
}

int tc_thread_headroom(int wanted) {
    /* One to spare, because other threads may be starting theirs at the same moment. */
    probe *probes = calloc((size_t)wanted + 1, sizeof *probes);
    pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
    int started = 0;
    pthread_mutex_lock(&gate);
    for (; probes && started <= wanted; started++) {
        probes[started].gate = &gate;
        if (pthread_create(&probes[started].thread, NULL, wait_at_gate, &probes[started]) != 0)
            break;
    }
    pthread_mutex_unlock(&gate);
    for (int i = 0; i < started; i++) {
        pthread_join(probes[i].thread, NULL);
#ifdef __linux__
        /* A joined thread counts against the limits until the kernel has reaped it. */
        for (int tries = 0; tries < 1000 && !syscall(SYS_tgkill, getpid(), probes[i].id, 0);
             tries++)
            sched_yield();
#endif
    }
    free(probes);
    return started ? started - 1 : 0;
}
