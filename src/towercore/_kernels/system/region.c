/* Starts long-lived threads, as an OpenMP region where that is safe and otherwise one by one. */
#include "region.h"

#include <limits.h>
#include <signal.h>
#include <stdlib.h>

/* Far more than the kernels need, and independent of the process's stack limit. */
#define STACK_BYTES (1 << 20)

bool tc_start_thread(pthread_t *thread, void *(*function)(void *), void *argument) {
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

#include "affinity.h"
#include "headroom.h"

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

/* Only LLVM's runtime has this. It may be loaded under libgomp's name, as it is in conda. */
extern int kmp_get_stacksize(void) __attribute__((weak));

static bool had_stack_size;

static bool has_stack_size(void) {
    return getenv("OMP_STACKSIZE") || getenv("OMP_STACKSIZE_ALL") || getenv("GOMP_STACKSIZE");
}

/* The runtime reads the environment as it is loaded. LLVM's takes the mask of the first thread that
 * calls it for the machine's, so that call is made before any thread is pinned. */
__attribute__((constructor)) static void start_up(void) {
    had_stack_size = has_stack_size();
    tc_openmp_limit(0);
}

/* Clang calls its runtime on entry to any function that holds a region, so this one stands alone.
 */
__attribute__((noinline)) static void run_region(const tc_region *region) {
    omp_set_dynamic(0);
#pragma omp parallel num_threads(region->size)
    {
        if (omp_get_thread_num() == 0)
            for (int index = omp_get_num_threads(); index < region->size; index++)
                region->member(region->argument, index, false);
        region->member(region->argument, omp_get_thread_num(), true);
    }
    /* Left to itself, libgomp would end this thread's team only after the region had been joined.
     */
    omp_pause_resource_all(omp_pause_soft);
}

/* Returns false, with nothing done, where a region would do harm. An OpenMP runtime ends the
 * process if it cannot start a thread, and a stack size of the user's may be too large or too
 * small. LLVM's would hand the threads on to other libraries with their bindings, and cannot end a
 * region while a fork is being prepared. */
static bool lead_openmp(const tc_region *region) {
    if (kmp_get_stacksize || had_stack_size || has_stack_size() || !tc_has_ample_room(region->size))
        return false;
    run_region(region);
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

/* One member of a region that runs on plain threads. */
typedef struct seat {
    const tc_region *region;
    int index;
} seat;

/* Without a region, each member starts the next, for as long as the system allows. */
static void *run_chain(void *argument) {
    const seat own = *(const seat *)argument;
    const tc_region *region = own.region;
    seat next = {region, own.index + 1};
    pthread_t thread;
    bool started = next.index < region->size && tc_start_thread(&thread, run_chain, &next);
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

bool tc_region_start(tc_region *region) { return tc_start_thread(&region->leader, lead, region); }

void tc_region_join(tc_region *region) { pthread_join(region->leader, NULL); }
