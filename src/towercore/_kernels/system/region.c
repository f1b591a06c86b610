#include "region.h"

#include <limits.h>
#include <signal.h>
#include <stdlib.h>

/* Far more than the kernels need, and independent of the process's stack limit. */
#define STACK_BYTES (1 << 20)

/* The new thread leaves to the program's own threads all signals but those of its own faults. */
static bool start_thread(pthread_t *thread, void *(*function)(void *), void *argument) {
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGFPE);
    sigdelset(&blocked, SIGILL);
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0)
        return false;
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    bool started = pthread_create(thread, &attributes, function, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return started;
}

#ifdef _OPENMP
#include <omp.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include "affinity.h"

#ifdef __linux__
#include <sys/syscall.h>
#endif

int tc_openmp_version(void) { return _OPENMP; }

int tc_openmp_limit(int wanted) {
    /* LLVM's runtime resets a thread's mask at that thread's first call. */
    static _Thread_local bool has_called;
    tc_cpu_mask mask;
    bool restore = !has_called && tc_get_affinity(&mask) == 0;
    int limit = omp_get_max_threads();
    has_called = true;
    if (restore)
        tc_set_affinity(&mask);
    return omp_in_parallel() ? 1 : wanted ? wanted : limit;
}

/* Held from a trial of the room for threads until they have started. */
static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;

static void unlock_in_child(void) { starting = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }

__attribute__((constructor)) static void survive_fork(void) {
    pthread_atfork(NULL, NULL, unlock_in_child);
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

/* Finds out by starting them, which covers the cgroup's pids.max and RLIMIT_NPROC alike. */
static bool has_room_for(int threads) {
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
#ifdef __linux__
        /* A joined thread counts against the limits until the kernel has reaped it. */
        for (int tries = 0; tries < 1000 && !syscall(SYS_tgkill, getpid(), probes[i].id, 0);
             tries++)
            sched_yield();
#endif
    }
    free(probes);
    return started == threads;
}

static bool is_limited(int resource) {
    struct rlimit limit;
    return getrlimit(resource, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY;
}

/* An OpenMP runtime ends the process if it cannot start a thread. Under a limit on memory any
 * allocation elsewhere could bring that about, and a stack size of the user's may be too large or
 * too small. Returns false, with nothing done, in those cases and if threads are scarce. */
static bool lead_openmp(const tc_region *region) {
    if (is_limited(RLIMIT_AS) || is_limited(RLIMIT_DATA) || getenv("OMP_STACKSIZE") ||
        getenv("OMP_STACKSIZE_ALL") || getenv("GOMP_STACKSIZE") || getenv("KMP_STACKSIZE"))
        return false;
    pthread_mutex_lock(&starting);
    /* A few to spare, because other threads may be starting theirs at the same moment. */
    if (!has_room_for(region->size + 3)) {
        pthread_mutex_unlock(&starting);
        return false;
    }
    omp_set_dynamic(0);
#pragma omp parallel num_threads(region->size)
    {
        if (omp_get_thread_num() == 0) {
            pthread_mutex_unlock(&starting);
            for (int index = omp_get_num_threads(); index < region->size; index++)
                region->member(region->argument, index, false);
        }
        region->member(region->argument, omp_get_thread_num(), true);
    }
#ifndef KMP_VERSION_MAJOR
    /* Left to itself, libgomp would end this thread's team only after the region had been joined.
     */
    omp_pause_resource_all(omp_pause_soft);
#endif
    return true;
}

#else

int tc_openmp_version(void) { return 0; }

int tc_openmp_limit(int wanted) { return wanted ? wanted : INT_MAX; }

static bool lead_openmp(const tc_region *region) {
    (void)region;
    return false;
}

#endif

typedef struct seat {
    const tc_region *region;
    int index;
} seat;

/* Without OpenMP, each member starts the next, for as long as the system allows. */
static void *run_chain(void *argument) {
    const seat own = *(const seat *)argument;
    const tc_region *region = own.region;
    seat next = {region, own.index + 1};
    pthread_t thread;
    bool started = next.index < region->size && start_thread(&thread, run_chain, &next);
    for (int index = own.index + 1; !started && index < region->size; index++)
        region->member(region->argument, index, false);
    region->member(region->argument, own.index, true);
    if (started)
        pthread_join(thread, NULL);
    return NULL;
}

static void *lead(void *argument) {
    const tc_region *region = argument;
    return region->size > 1 && lead_openmp(region) ? NULL : run_chain(&(seat){region, 0});
}

bool tc_region_start(tc_region *region) { return start_thread(&region->leader, lead, region); }

void tc_region_join(tc_region *region) { pthread_join(region->leader, NULL); }
