/* Reads the limits on this process's memory and threads. */
#include "headroom.h"

#include <sys/resource.h>

static rlim_t limit_of(int resource) {
    struct rlimit limit;
    return getrlimit(resource, &limit) == 0 ? limit.rlim_cur : 0;
}

bool tc_has_memory_rlimit(void) {
    return limit_of(RLIMIT_AS) != RLIM_INFINITY || limit_of(RLIMIT_DATA) != RLIM_INFINITY;
}

#ifdef __linux__
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "affinity.h"

/* This is far more threads than others could start between reading a limit and using the room. */
#define SPARE_THREADS 1024

static long number_in(const char *folder, const char *name, const char *format, long otherwise) {
    char path[PATH_MAX + 16];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    long number;
    const bool found = file && fscanf(file, format, &number) == 1;
    if (file)
        fclose(file);
    return found ? number : otherwise;
}

/* Looks at this process's cgroup and those above it, in version 2 and in version 1. */
static bool cgroups_allow(long threads) {
    FILE *list = fopen("/proc/self/cgroup", "re");
    bool allowed = list != NULL;
    for (char line[PATH_MAX / 2]; allowed && fgets(line, sizeof line, list);) {
        const bool unified = strncmp(line, "0::", 3) == 0;
        const char *path = strchr(line, '/');
        if (!path || !(unified || strstr(line, ":pids:")))
            continue;
        char folder[PATH_MAX], *end;
        snprintf(folder, sizeof folder, "/sys/fs/cgroup%s%.*s", unified ? "" : "/pids",
                 (int)strcspn(path, "\n"), path);
        for (; (end = strrchr(folder, '/')); *end = 0)
            allowed &= number_in(folder, "pids.max", "%ld", LONG_MAX) - threads >=
                       number_in(folder, "pids.current", "%ld", 0);
    }
    if (list)
        fclose(list);
    return allowed;
}

typedef struct probe {
    pthread_t thread;
    pthread_mutex_t *gate;
    long id;
} probe;

static void *wait_at_gate(void *argument) {
    probe *p = argument;
    p->id = tc_thread_id();
    pthread_mutex_lock(p->gate);
    pthread_mutex_unlock(p->gate);
    return NULL;
}

/* A trial finds the limits that cannot be read, such as one on a cgroup outside a container. */
static bool can_start(int threads) {
    probe *probes = calloc((size_t)threads, sizeof *probes);
    pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
    int started = 0;
    pthread_mutex_lock(&gate);
    for (; probes && started < threads; started++) {
        probes[started].gate = &gate;
        if (pthread_create(&probes[started].thread, NULL, wait_at_gate, &probes[started]) != 0)
            break;
    }
    pthread_mutex_unlock(&gate);
    for (int i = 0; i < started; i++) {
        pthread_join(probes[i].thread, NULL);
        /* A joined thread counts against the limits until the kernel has reaped it. */
        for (int tries = 0; tries < 1000 && !syscall(SYS_tgkill, getpid(), probes[i].id, 0);
             tries++)
            sched_yield();
    }
    free(probes);
    return started == threads;
}

bool tc_has_ample_room(int threads) {
    /* Under a limit on memory, any one allocation can take all of the room. */
    if (tc_has_memory_rlimit())
        return false;
    /* RLIMIT_NPROC limits the user's threads. Linux gives only the whole machine's number, which is
     * an upper bound. */
    const long running = number_in("/proc", "loadavg", "%*s %*s %*s %*d/%ld", -1);
    return running >= 0 && limit_of(RLIMIT_NPROC) >= (rlim_t)(running + threads + SPARE_THREADS) &&
           cgroups_allow(threads + SPARE_THREADS) && can_start(threads);
}

#else

bool tc_has_ample_room(int threads) {
    (void)threads;
    return false;
}

#endif
