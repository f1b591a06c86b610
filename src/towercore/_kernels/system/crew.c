/* Starts a calling thread's helpers, offers them shares of its jobs, and copes with late ones. */
#include "crew.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "region.h"

/* How long a thread spins before it sleeps: a few times the delay of being woken. */
#define SPIN_SECONDS 200e-6
/* Waking a helper costs the caller about as much as a grain of work, and the helper arrives a few
 * grains late. */
#define WAKE_GRAINS 8
/* A job this large gains even from a helper that has only part of a core. */
#define LARGE_GRAINS 256
/* How often a waiting thread checks that the awaited helper is running. The first interval applies
 * while it spins, and the second once it sleeps. */
#define WATCH_SECONDS 25e-6
#define NAP_SECONDS 400e-6
/* A helper that has not answered a call in this time is queueing for a core. */
#define ANSWER_SECONDS 500e-6
/* A helper that lags is left out for a time, which doubles while it keeps lagging. */
#define MIN_REST_SECONDS 1e-3
#define MAX_REST_SECONDS 0.128
/* If helpers cannot be started, the next attempt comes after this time. */
#define RETRY_SECONDS 1.0

/* The states of a helper. A missing one has no thread, because the system would not start it. */
enum { IDLE, OFFERED, TAKEN, MISSING };

typedef struct binding {
    tc_cpu_mask mask;
    tc_memory_policy policy; /* A mode of -1 leaves the policy as it is. */
} binding;

typedef struct helper {
    _Alignas(64) tc_event called;
    atomic_uint answered; /* This is the last count of `called` that it has seen. */
    atomic_int state;
    int share;
    atomic_bool lagged;
    _Alignas(64) tc_event finished;
    long id;
    clockid_t clock;
    /* Only the caller uses the rest. */
    _Alignas(64) unsigned finished_before;
    double called_at, rest_seconds, rest_until;
} helper;

/* Helpers that were started together. */
typedef struct cohort {
    tc_region region;
    tc_crew *crew;
    struct cohort *next;
    helper helpers[];
} cohort;

struct tc_crew {
    /* The job is written before its shares are offered, and read only by one who has taken one. */
    tc_task task;
    void *job;
    int num_shares;
    atomic_int caller_cpu;
    atomic_bool crowded; /* The job has more shares than CPUs. */
    atomic_bool closing;
    atomic_uint version; /* This counts the changes to `binding`. */
    helper **chosen;     /* Share i is offered to chosen[i - 1]. */
    pthread_mutex_t binding_lock;
    binding binding;
    /* Only the caller uses the rest. */
    cohort *cohorts;
    int num_helpers;
    size_t recent_grains;
    double last_job_end, retry_at;
};

static void adopt_binding(tc_crew *crew, binding *own, unsigned *version) {
    if (*version == atomic_load(&crew->version))
        return;
    pthread_mutex_lock(&crew->binding_lock);
    *version = atomic_load(&crew->version);
    *own = crew->binding;
    pthread_mutex_unlock(&crew->binding_lock);
    tc_set_affinity(&own->mask);
    if (own->policy.mode >= 0)
        tc_set_policy(&own->policy);
}

static bool is_on_callers_cpu(const tc_crew *crew) {
    int cpu = tc_current_cpu();
    return cpu >= 0 && cpu == atomic_load(&crew->caller_cpu);
}

/* Moves a helper off the caller's CPU. When Linux sees no idle CPU, it wakes a thread on the CPU of
 * the thread that woke it. */
static void step_aside(const helper *w, int cpu, const tc_cpu_mask *mask) {
    tc_cpu_mask others = *mask;
    tc_drop_cpu(&others, cpu);
    tc_move_thread(w->id, &others, mask);
}

static void serve(void *argument, int index, bool has_thread) {
    tc_crew *crew = ((cohort *)argument)->crew;
    helper *w = ((cohort *)argument)->helpers + index;
    if (!has_thread) {
        atomic_store(&w->state, MISSING);
        return;
    }
    w->id = tc_thread_id();
#ifdef __linux__
    pthread_getcpuclockid(pthread_self(), &w->clock);
#endif
    binding own;
    unsigned version = atomic_load(&crew->version) - 1;
    for (;;) {
        const unsigned seen = tc_event_count(&w->called);
        if (atomic_load(&crew->closing))
            return;
        /* A move may mean queueing for a core, so it comes before the share is taken. */
        adopt_binding(crew, &own, &version);
        if (!atomic_load(&crew->crowded) && is_on_callers_cpu(crew))
            step_aside(w, atomic_load(&crew->caller_cpu), &own.mask);
        atomic_store(&w->answered, seen);
        if (atomic_compare_exchange_strong(&w->state, &(int){OFFERED}, TAKEN)) {
            adopt_binding(crew, &own, &version);
            crew->task(crew->job, w->share, crew->num_shares);
            tc_event_post(&w->finished);
        }
        if (atomic_load(&crew->crowded) || is_on_callers_cpu(crew) ||
            !tc_event_spin(&w->called, seen, SPIN_SECONDS))
            tc_event_sleep(&w->called, seen, -1);
    }
}

static void add_helpers(tc_crew *crew, int count) {
    const size_t bytes = sizeof(cohort) + (size_t)count * sizeof(helper);
    helper **chosen = realloc(crew->chosen, (size_t)(crew->num_helpers + count) * sizeof *chosen);
    cohort *c = chosen ? aligned_alloc(_Alignof(cohort), bytes) : NULL;
    crew->chosen = chosen ? chosen : crew->chosen;
    if (c) {
        memset(c, 0, bytes);
        c->region = (tc_region){.member = serve, .argument = c, .size = count};
        c->crew = crew;
    }
    if (!c || !tc_region_start(&c->region)) {
        free(c);
        crew->retry_at = tc_now() + RETRY_SECONDS;
        return;
    }
    cohort **last = &crew->cohorts;
    while (*last)
        last = &(*last)->next;
    *last = c;
    crew->num_helpers += count;
}

static void end_crew(void *argument) {
    tc_crew *crew = argument;
    atomic_store(&crew->closing, true);
    for (cohort *c = crew->cohorts, *next; c; c = next) {
        for (int i = 0; i < c->region.size; i++)
            tc_event_post(&c->helpers[i].called);
        tc_region_join(&c->region);
        next = c->next;
        free(c);
    }
    pthread_mutex_destroy(&crew->binding_lock);
    free(crew->chosen);
    free(crew);
}

static pthread_key_t crew_key;
static bool has_key;

/* A child would have none of the helpers, so they end before a fork. The parent and the child each
 * start new ones when they next need them. */
static void before_fork(void) {
    tc_crew *crew = pthread_getspecific(crew_key);
    pthread_setspecific(crew_key, NULL);
    if (crew)
        end_crew(crew);
}

__attribute__((constructor)) static void start_up(void) {
    has_key = !pthread_key_create(&crew_key, end_crew) && !pthread_atfork(before_fork, NULL, NULL);
}

tc_crew *tc_own_crew(void) {
    tc_crew *crew = has_key ? pthread_getspecific(crew_key) : NULL;
    if (crew || !has_key || !(crew = calloc(1, sizeof *crew)))
        return crew;
    pthread_mutex_init(&crew->binding_lock, NULL);
    if (pthread_setspecific(crew_key, crew) == 0)
        return crew;
    end_crew(crew);
    return NULL;
}

bool tc_crew_is_worthwhile(tc_crew *crew, size_t grains) {
    if (tc_now() - crew->last_job_end > SPIN_SECONDS)
        crew->recent_grains = 0;
    else if (crew->recent_grains >= 2 * WAKE_GRAINS)
        return true;
    else
        grains += crew->recent_grains;
    /* A single job must be large enough to repay waking the helpers. A run of small jobs must add
     * up to twice as much. */
    bool worthwhile = grains >= (crew->recent_grains ? 2 : 1) * WAKE_GRAINS;
    crew->recent_grains = worthwhile ? 2 * WAKE_GRAINS : grains;
    return worthwhile;
}

/* Gives the helpers the caller's mask and memory policy. Returns false if a helper is reading the
 * previous ones. The caller must not wait for that helper, which may have lost its core. */
static bool publish_binding(tc_crew *crew, const tc_cpu_mask *mask) {
    tc_memory_policy policy;
    if (!tc_policy_in_use() || tc_get_policy(&policy) != 0)
        policy = (tc_memory_policy){.mode = -1};
    if (!memcmp(mask, &crew->binding.mask, sizeof *mask) &&
        !memcmp(&policy, &crew->binding.policy, sizeof policy))
        return true;
    if (pthread_mutex_trylock(&crew->binding_lock) != 0)
        return false;
    crew->binding.mask = *mask;
    crew->binding.policy = policy;
    atomic_fetch_add(&crew->version, 1);
    pthread_mutex_unlock(&crew->binding_lock);
    return true;
}

static bool has_answered(helper *w) {
    return atomic_load(&w->answered) == tc_event_count(&w->called);
}

static bool is_dependable(helper *w, double now) {
    return now >= w->rest_until && (now - w->called_at < ANSWER_SECONDS || has_answered(w));
}

int tc_crew_choose(tc_crew *crew, int size, size_t grains, const tc_cpu_mask *mask) {
    const double now = tc_now();
    if (size < 2 || !publish_binding(crew, mask))
        return 1;
    atomic_store_explicit(&crew->caller_cpu, tc_current_cpu(), memory_order_relaxed);
    atomic_store_explicit(&crew->crowded, size > tc_count_cpus(mask), memory_order_relaxed);
    if (size - 1 > crew->num_helpers && now >= crew->retry_at)
        add_helpers(crew, size - 1 - crew->num_helpers);
    int count = 0, left = size - 1;
    for (cohort *c = crew->cohorts; c; c = c->next)
        for (helper *w = c->helpers; w < c->helpers + c->region.size && left; w++, left--)
            if (atomic_load(&w->state) != MISSING &&
                (grains >= LARGE_GRAINS || is_dependable(w, now)))
                crew->chosen[count++] = w;
    return count + 1;
}

static void offer(helper *w, int share, double now) {
    w->share = share;
    w->finished_before = tc_event_count(&w->finished);
    w->called_at = has_answered(w) ? now : w->called_at;
    atomic_compare_exchange_strong(&w->state, &(int){IDLE}, OFFERED);
    tc_event_post(&w->called);
}

static void rest(helper *w, double now) {
    bool again = now < w->rest_until + MAX_REST_SECONDS / 4;
    w->rest_seconds = again ? fmin(2 * w->rest_seconds, MAX_REST_SECONDS) : MIN_REST_SECONDS;
    w->rest_until = now + w->rest_seconds;
}

void tc_crew_run(tc_crew *crew, tc_task task, void *job, int num_shares) {
    crew->task = task;
    crew->job = job;
    crew->num_shares = num_shares;
    double now = tc_now();
    for (int share = 1; share < num_shares; share++)
        offer(crew->chosen[share - 1], share, now);
    task(job, 0, num_shares);
    for (int share = num_shares - 1; share > 0; share--) {
        int state = OFFERED;
        if (atomic_compare_exchange_strong(&crew->chosen[share - 1]->state, &state, IDLE) ||
            state == MISSING)
            task(job, share, num_shares);
    }
    for (int share = 1; share < num_shares; share++) {
        helper *w = crew->chosen[share - 1];
        if (atomic_load(&w->state) == TAKEN)
            tc_crew_await(crew, share, &w->finished, w->finished_before);
    }
    crew->last_job_end = now = tc_now();
    for (int share = 1; share < num_shares; share++) {
        helper *w = crew->chosen[share - 1];
        atomic_compare_exchange_strong(&w->state, &(int){TAKEN}, IDLE);
        if (atomic_load(&w->lagged) && atomic_exchange(&w->lagged, false))
            rest(w, now);
    }
}

/* The helper that is running `share`, or NULL if the caller is. */
static helper *runner_of(const tc_crew *crew, int share) {
    helper *w = crew && share ? crew->chosen[share - 1] : NULL;
    return w && atomic_load(&w->state) == TAKEN ? w : NULL;
}

static double cpu_seconds(const helper *w) {
    struct timespec time = {0};
    clock_gettime(w->clock, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

void tc_crew_await(tc_crew *crew, int share, tc_event *event, unsigned seen) {
    const bool may_spin = !crew || !atomic_load(&crew->crowded);
    if (tc_event_spin(event, seen, may_spin ? WATCH_SECONDS : 0))
        return;
    helper *w = may_spin && tc_current_cpu() >= 0 ? runner_of(crew, share) : NULL;
    if (may_spin && !w && tc_event_spin(event, seen, SPIN_SECONDS))
        return;
    /* A helper that runs for under a quarter of the time has lost its core, and gets this one. */
    for (const double start = tc_now(); w;) {
        const double ran = cpu_seconds(w), before = tc_now();
        if (before - start < SPIN_SECONDS ? tc_event_spin(event, seen, WATCH_SECONDS)
                                          : tc_event_sleep(event, seen, NAP_SECONDS))
            return;
        if (cpu_seconds(w) - ran < (tc_now() - before) / 4 && tc_event_count(event) == seen) {
            tc_cpu_mask here;
            tc_mask_of(&here, &(int){tc_current_cpu()}, 1);
            atomic_store(&w->lagged, true);
            tc_move_thread(w->id, &here, &crew->binding.mask);
            break;
        }
    }
    tc_event_sleep(event, seen, -1);
}

bool tc_crew_has_lagged(const tc_crew *crew, int share) {
    const helper *w = runner_of(crew, share);
    return w && atomic_load(&w->lagged);
}
