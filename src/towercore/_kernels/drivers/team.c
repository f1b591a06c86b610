/* Works out a team's size from all the limits on it, and hands a job's shares to its threads. */
#include "team.h"

#include <fenv.h>
#include <stdlib.h>

#include "simd/loops.h"
#include "system/region.h"

tc_thresholds tc_tuning = {
    .bytes_per_thread = 192 << 10, .products_per_thread = 1 << 18, .stream_bytes = 12 << 20};

static char own_mark; /* Its address, in the unused `pool`, marks towercore's own teams. */
static int omp_num_threads, omp_thread_limit;
static atomic_int requested_threads, quota_cores;
static _Thread_local int thread_limit;
static _Thread_local tc_team current = {.pool = &own_mark};

static int count_in(const char *variable) {
    const char *text = getenv(variable);
    long count = text ? strtol(text, NULL, 10) : 0;
    return (int)TC_MAX(0, TC_MIN(count, TC_MAX_THREADS));
}

__attribute__((constructor)) static void read_environment(void) {
    omp_num_threads = count_in("OMP_NUM_THREADS");
    omp_thread_limit = count_in("OMP_THREAD_LIMIT");
}

tc_team tc_own_team(int num_threads, int num_cpus, const int *cpus) {
    return (tc_team){num_threads, num_cpus, cpus, NULL, &own_mark};
}

tc_team tc_current_team(void) { return current; }

void tc_set_current_team(tc_team team) { current = team; }

tc_team tc_exported_team(void) {
    tc_team team = current;
    team.pool = team.run ? team.pool : NULL;
    return team;
}

void tc_request_threads(int requested) { atomic_store(&requested_threads, requested); }

void tc_set_quota(int quota) { atomic_store(&quota_cores, quota); }

void tc_limit_threads(int limit) { thread_limit = limit; }

int tc_thread_limit(void) { return thread_limit; }

static int capped(int count, int limit) { return limit > 0 ? TC_MIN(count, limit) : count; }

static int default_for(const tc_cpu_mask *mask) {
    return capped(capped(tc_count_cpus(mask), atomic_load(&quota_cores)), omp_num_threads);
}

int tc_default_threads(void) {
    tc_cpu_mask mask;
    tc_get_affinity(&mask);
    return default_for(&mask);
}

/* Returns the number of threads. Unless the team has its own pool, `mask` gets their CPUs. */
static int size_of(const tc_team *team, tc_cpu_mask *mask) {
    const int wanted = TC_MAX(team->num_threads, 0), requested = atomic_load(&requested_threads);
    if (team->run && wanted)
        return wanted;
    if (team->num_cpus > 0)
        tc_mask_of(mask, team->cpus, team->num_cpus);
    else
        tc_get_affinity(mask);
    int size = wanted ? wanted : requested ? capped(requested, team->num_cpus) : default_for(mask);
    if (team->pool != &own_mark)
        size = capped(size, tc_openmp_limit(wanted || requested ? size : 0));
    return capped(capped(capped(size, thread_limit), omp_thread_limit), TC_MAX_THREADS);
}

int tc_team_size(const tc_team *team) {
    tc_cpu_mask mask;
    return size_of(team, &mask);
}

tc_shares tc_share_out(const tc_team *team, size_t work, size_t work_per_thread) {
    const size_t grains = work / work_per_thread;
    tc_shares shares = {1, team, NULL};
    if (!team || grains < 2 || team->num_threads == 1)
        return shares;
    if (!team->run &&
        !((shares.crew = tc_own_crew()) && tc_crew_is_worthwhile(shares.crew, grains)))
        return shares;
    tc_cpu_mask mask;
    const size_t size = (size_t)size_of(team, &mask);
    shares.count = (int)TC_MIN(size, grains);
    if (shares.crew)
        shares.count = tc_crew_choose(shares.crew, shares.count, grains, &mask);
    return shares;
}

typedef struct job_in_mode {
    tc_task task;
    void *job;
    fenv_t mode;
} job_in_mode;

/* Runs a share in the caller's floating-point mode. Rounding, and the flushing of subnormal
 * numbers, are settings of each thread. */
static void run_in_mode(void *argument, int share, int num_shares) {
    const job_in_mode *j = argument;
    fenv_t own;
    fegetenv(&own);
    fesetenv(&j->mode);
    j->task(j->job, share, num_shares);
    fesetenv(&own);
}

void tc_run_shares(tc_shares shares, tc_task task, void *job) {
    job_in_mode wrapped = {.task = task, .job = job};
    if (shares.count > 1) {
        fegetenv(&wrapped.mode);
        task = run_in_mode;
        job = &wrapped;
    }
    if (shares.crew)
        tc_crew_run(shares.crew, task, job, shares.count);
    else if (shares.count > 1)
        shares.team->run(shares.team->pool, task, job, shares.count);
    else
        task(job, 0, 1);
}

#define MAX_QUEUES 32

typedef struct chunked_job {
    tc_chunk_task task;
    const void *job;
    size_t num_chunks, num_queues;
    struct {
        _Alignas(TC_LINE_BYTES) atomic_size_t taken;
    } queues[MAX_QUEUES];
} chunked_job;

/* A thread starts with its own queue, so that its core finds the same bytes in its cache next time.
 * Then it takes what is left of the others. */
static void claim_chunks(void *argument, int share, int num_shares) {
    chunked_job *j = argument;
    (void)num_shares;
    for (size_t turn = 0; turn < j->num_queues; turn++) {
        const size_t queue = ((size_t)share + turn) % j->num_queues;
        const size_t first = tc_share_start(j->num_chunks, queue, j->num_queues);
        const size_t count = tc_share_start(j->num_chunks, queue + 1, j->num_queues) - first;
        atomic_size_t *taken = &j->queues[queue].taken;
        for (size_t i; atomic_load(taken) < count && (i = atomic_fetch_add(taken, 1)) < count;)
            j->task(j->job, first + i, share);
    }
}

void tc_run_chunks(tc_shares shares, size_t num_chunks, tc_chunk_task task, const void *job) {
    if (shares.count == 1 && !shares.crew) {
        for (size_t chunk = 0; chunk < num_chunks; chunk++)
            task(job, chunk, 0);
        return;
    }
    chunked_job j;
    j.task = task;
    j.job = job;
    j.num_chunks = num_chunks;
    j.num_queues = (size_t)TC_MIN(shares.count, MAX_QUEUES);
    for (size_t queue = 0; queue < j.num_queues; queue++)
        atomic_init(&j.queues[queue].taken, 0);
    tc_run_shares(shares, claim_chunks, &j);
}
