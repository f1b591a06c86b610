/* Drives chunks, lanes and relays on teams of several sizes. Their plain writes race unless the
 * team orders them, which ThreadSanitizer would report.
 *
 * The argument is how many threads may exist at once, or "held" for threads that are created but do
 * not run until all of the jobs are over. */
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "drivers/lanes.h"
#include "drivers/relay.h"

#define CHECK(condition) ((condition) ? (void)0 : (fputs(#condition "\n", stderr), _exit(1)))

enum { MAX_SHARES = 5, CHUNKS = 40, PHASES = 60, ROUNDS = 150 };

static atomic_int room = 1000, trades, stand_ins;
static pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;

typedef struct start {
    void *(*function)(void *);
    void *argument;
} start;

static void *pass_gate(void *argument) {
    const start s = *(start *)argument;
    free(argument);
    pthread_mutex_lock(&gate);
    pthread_mutex_unlock(&gate);
    void *result = s.function(s.argument);
    room++;
    return result;
}

int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
                          void *(*function)(void *), void *argument) {
    if (room-- <= 0) {
        room++;
        return EAGAIN;
    }
    start *s = malloc(sizeof *s);
    *s = (start){function, argument};
    return __real_pthread_create(thread, attributes, pass_gate, s);
}

static struct {
    tc_shares shares;
    int round;
    tc_lane lanes[MAX_SHARES];
    tc_chain chains[MAX_SHARES];
    long visits[CHUNKS], values[2][MAX_SHARES];
} job;

/* One share in turn stalls, as if it had lost its core. */
static void dawdle(int share, size_t phase) {
    if (share == job.round % MAX_SHARES && phase % 16 == 5)
        usleep(300);
}

static void visit(const void *unused, size_t chunk, int share) {
    (void)unused;
    dawdle(share, chunk);
    job.visits[chunk]++;
}

/* Each lane checks that all have written the last phase. */
static void lane_phase(void *share, size_t phase, size_t lane) {
    for (int i = 0; i < job.shares.count; i++)
        CHECK(job.values[phase % 2][i] == (long)phase);
    dawdle(*(int *)share, phase);
    stand_ins += lane != (size_t)*(int *)share;
    job.values[(phase + 1) % 2][lane] = (long)phase + 1;
}

static void run_lane(void *unused, int share, int count) {
    (void)unused;
    tc_run_phases(&(tc_phases){job.lanes, (size_t)count, PHASES, job.shares.crew, share,
                               (size_t)share, lane_phase, &share});
}

/* One share is slower in every phase, so that the others trade with it. */
static void chain_phase(void *share, size_t phase, size_t chain) {
    CHECK(job.values[0][chain]++ == (long)phase);
    trades += chain != (size_t)*(int *)share;
    if (job.round % 10 == 0)
        usleep(*(int *)share ? 20 : 120);
}

static void run_chain(void *unused, int share, int count) {
    (void)unused;
    tc_run_relay(job.chains, (size_t)count, PHASES, (size_t)share, chain_phase, &share);
}

static void begin(const tc_team *team, int round) {
    memset(&job, 0, sizeof job);
    job.round = round;
    job.shares = tc_share_out(team, round % 2 ? 1000 : 20, 1);
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    const bool held = strcmp(arguments[1], "held") == 0;
    if (held)
        pthread_mutex_lock(&gate);
    else
        room = atoi(arguments[1]);
    const bool has_threads = !held && room;
    for (int round = 0; round < ROUNDS; round++) {
        const tc_team team = {.num_threads = MAX_SHARES - round / 10 % 4};
        begin(&team, round);
        tc_run_chunks(job.shares, CHUNKS, visit, NULL);
        for (int i = 0; i < CHUNKS; i++)
            CHECK(job.visits[i] == 1);
        begin(&team, round);
        tc_run_shares(job.shares, run_lane, NULL);
        for (int i = 0; i < job.shares.count; i++)
            CHECK(job.values[PHASES % 2][i] == PHASES);
        begin(&team, round);
        tc_run_shares(job.shares, run_chain, NULL);
        for (int i = 0; i < job.shares.count; i++)
            CHECK(job.values[0][i] == PHASES);
    }
    CHECK(!has_threads || trades);
    CHECK(!(has_threads || held) || stand_ins);
    _exit(0);
}
