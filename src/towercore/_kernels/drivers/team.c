#include "team.h"

#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "simd/loops.h"
#include "system/affinity.h"
#include "system/headroom.h"

#ifdef _OPENMP
#include <omp.h>
#endif

tc_thresholds tc_tuning = {
    .bytes_per_thread = 192 << 10, .products_per_thread = 1 << 18, .stream_bytes = 12 << 20};

static atomic_int requested_threads, quota_cores;
static _Thread_local tc_team current;

tc_team tc_current_team(void) { return current; }

void tc_set_current_team(tc_team team) { current = team; }

void tc_set_quota(int quota) { atomic_store(&quota_cores, quota); }

#ifdef _OPENMP

typedef struct binding {
    tc_cpu_mask mask;
    tc_memory_policy policy;
} binding;

/* What a thread knows of the OpenMP threads that it leads. */
static _Thread_local struct {
    int size;
    bool forbidden;
    size_t binding_hash;
} led;

/* OpenMP's limit at load and at tc_request_threads. Any other value was set by threadpoolctl. */
static int initial_limit;
static atomic_int limit_at_request;

void tc_forbid_openmp_here(void) { led.forbidden = true; }

int tc_openmp_version(void) { return _OPENMP; }

void tc_request_threads(int requested) {
    atomic_store(&limit_at_request, omp_get_max_threads());
    atomic_store(&requested_threads, requested);
}

#ifndef KMP_VERSION_MAJOR
/* A child of fork has none of libgomp's threads, but would wait for them. So end them first; the
 * parent starts new ones when it next needs them. LLVM's runtime looks after this itself. */
static _Thread_local bool ended_before_fork;

static void before_fork(void) {
    ended_before_fork = !led.forbidden && omp_pause_resource_all(omp_pause_soft) == 0;
    if (ended_before_fork)
        led.size = 0;
}

static void in_child(void) { led.forbidden = !ended_before_fork; }
#endif

__attribute__((constructor)) static void start_up(void) {
    initial_limit = omp_get_max_threads();
#ifndef KMP_VERSION_MAJOR
    pthread_atfork(before_fork, NULL, in_child);
#endif
}

static int thread_limit(int num_cpus) {
    int requested = atomic_load(&requested_threads), quota = atomic_load(&quota_cores);
    int limit = omp_get_max_threads();
    if (requested) {
        bool lowered = limit != initial_limit && limit != atomic_load(&limit_at_request);
        limit = lowered ? TC_MIN(limit, requested) : requested;
        return num_cpus ? TC_MIN(limit, num_cpus) : limit;
    }
    limit = TC_MIN(limit, quota ? quota : INT_MAX);
    num_cpus = num_cpus ? num_cpus : tc_count_usable_cpus();
    return TC_MIN(limit, num_cpus);
}

static size_t read_binding(binding *b, const tc_team *team) {
    if (team && team->num_cpus)
        tc_mask_of(&b->mask, team->cpus, team->num_cpus);
    else
        tc_get_affinity(&b->mask);
    if (!tc_policy_in_use() || tc_get_policy(&b->policy) != 0)
        b->policy = (tc_memory_policy){.mode = -1};
    size_t hash = (size_t)b->policy.mode * 2 + 1;
    for (size_t i = 0; i < TC_MAX_CPUS / TC_WORD_BITS; i++) {
        unsigned long nodes = i < TC_MAX_NODES / TC_WORD_BITS ? b->policy.nodes[i] : 0;
        if (b->mask.words[i] | nodes) {
            const unsigned long words[] = {i, b->mask.words[i], nodes};
            for (size_t j = 0; j < 3; j++) {
                hash = (hash ^ words[j]) * (size_t)0x9e3779b97f4a7c15u;
                hash ^= hash >> 29;
            }
        }
    }
    return hash;
}

static void adopt(const binding *b, size_t hash) {
    static _Thread_local size_t adopted;
    if (adopted == hash)
        return;
    adopted = hash;
    tc_set_affinity(&b->mask);
    if (b->policy.mode >= 0)
        tc_set_policy(&b->policy);
}

static void run_region(const binding *b, size_t hash, int size, int num_shares, tc_task task,
                       void *job) {
    /* Under OMP_PROC_BIND, a thread's first region moves it to the first place. */
    tc_cpu_mask own;
    bool restore = omp_get_proc_bind() != omp_proc_bind_false && tc_get_affinity(&own) == 0;
    led.size = size;
    led.binding_hash = hash;
#pragma omp parallel num_threads(size)
    {
        int member = omp_get_thread_num(), count = TC_MIN(num_shares, omp_get_num_threads());
        if (member)
            adopt(b, hash);
        else if (restore)
            tc_set_affinity(&own);
        if (member < count)
            task(job, member, count);
    }
}

static bool run_openmp(const tc_team *team, int num_shares, tc_task task, void *job) {
    if (led.forbidden || omp_in_parallel())
        return false;
    /* Always the whole team, of which some may idle: libgomp ends the threads that a smaller
     * region leaves out. It also ends the process if it cannot start one, so try that first. */
    int size = team->num_threads > 0 ? team->num_threads : thread_limit(team->num_cpus);
    int have = TC_MAX(led.size, 1);
    if (size > have)
        size = have + tc_thread_headroom(size - have);
    if (size < 2)
        return false;
    binding b;
    size_t hash = read_binding(&b, team);
    run_region(&b, hash, size, num_shares, task, job);
    return true;
}

void tc_team_settle(void) {
    if (led.size < 2 || led.forbidden || omp_in_parallel())
        return;
    binding b;
    size_t hash = read_binding(&b, NULL);
    if (hash != led.binding_hash)
        run_region(&b, hash, led.size, 0, NULL, NULL);
}

#else

void tc_forbid_openmp_here(void) {}

int tc_openmp_version(void) { return 0; }

void tc_request_threads(int requested) { atomic_store(&requested_threads, requested); }

void tc_team_settle(void) {}

static int thread_limit(int num_cpus) {
    (void)num_cpus;
    return 1;
}

#endif

int tc_default_threads(void) { return thread_limit(0); }

int tc_team_shares(const tc_team *team, size_t work, size_t work_per_thread) {
    size_t useful = work / work_per_thread;
    if (!team || useful < 2)
        return 1;
    int size = team->num_threads > 0 ? team->num_threads : thread_limit(team->num_cpus);
    return (int)TC_MIN((size_t)size, useful);
}

void tc_team_run(const tc_team *team, int num_shares, tc_task task, void *job) {
    if (num_shares > 1 && team->run) {
        team->run(team->pool, task, job, num_shares);
        return;
    }
#ifdef _OPENMP
    if (num_shares > 1 && run_openmp(team, num_shares, task, job))
        return;
#endif
    task(job, 0, 1);
}
