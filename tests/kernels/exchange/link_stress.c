/* Threads stand in for the ranks of one host, and run a seeded mix of collectives with random
 * delays. Their plain reads and writes of the shared areas race unless the rounds order them, which
 * ThreadSanitizer would report. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "drivers/tower_calls.h"

#define CHECK(condition) ((condition) ? (void)0 : (fputs(#condition "\n", stderr), _exit(1)))

enum { MAX_RANKS = 5, CALLS = 400, MAX_LENGTH = 1 << 17 };

static int size;
static const int ranks[MAX_RANKS] = {0, 1, 2, 3, 4};
static const int hosts[MAX_RANKS] = {0};
static char *areas[MAX_RANKS];

static bool keep_waiting(void *owner, double waited_seconds) {
    (void)owner;
    return waited_seconds < 60;
}

static void call_once(const tc_roster *roster, unsigned *seed, int64_t *values, int64_t *out) {
    const int rank = roster->first, offset = rand_r(seed) % size, serial = rand_r(seed);
    const tc_call_kind kind = TC_BARRIER + rand_r(seed) % 3;
    const bool disagrees = kind != TC_BARRIER && rand_r(seed) % 10 == 0;
    const ptrdiff_t length = (MAX_LENGTH >> rand_r(seed) % 18) - (disagrees && !rank);
    out = rand_r(seed) % 2 ? values : out;
    for (ptrdiff_t i = 0; i < length; i++)
        values[i] = serial + 10 * i + rank;
    const tc_array input = {values, &length, NULL, 8, 1, 0}, output = {out, &length, NULL, 8, 1, 0};
    const tc_call call = {kind,   kind == TC_SHIFT ? offset : TC_SUM, true, TC_INT64, &input,
                          &output};
    CHECK(tc_perform_calls(NULL, roster, &call) == (disagrees ? TC_TOWER_MISMATCH : TC_OK));
    for (ptrdiff_t i = 0; kind != TC_BARRIER && !disagrees && i < length; i++)
        CHECK(out[i] == (kind == TC_SHIFT ? serial + 10 * i + (rank + size - offset) % size
                                          : size * (serial + 10 * i) + size * (size - 1) / 2));
}

static void *run_rank(void *argument) {
    const int rank = *(const int *)argument;
    const tc_carrier carrier = {.idle = keep_waiting};
    tc_link link = {.rank = rank, .size = size, .carrier = &carrier};
    const tc_roster roster = {size, rank, 1, 1, ranks, &link};
    int64_t *values = malloc(2 * MAX_LENGTH * sizeof *values);
    unsigned shared_seed = (unsigned)size, own_seed = (unsigned)rank;
    CHECK(values && tc_link_attach(&link, hosts, areas, TC_BUFFER_BYTES, NULL));
    for (int call = 0; call < CALLS; call++) {
        if (rand_r(&own_seed) % 8 == 0)
            usleep((unsigned)rand_r(&own_seed) % 1000);
        call_once(&roster, &shared_seed, values, values + MAX_LENGTH);
    }
    tc_link_detach(&link);
    free(values);
    return NULL;
}

int main(void) {
    for (int rank = 0; rank < MAX_RANKS; rank++)
        CHECK(!posix_memalign((void **)&areas[rank], (size_t)getpagesize(),
                              tc_area_bytes(TC_BUFFER_BYTES)));
    for (size = 2; size <= MAX_RANKS; size++) {
        pthread_t threads[MAX_RANKS];
        for (int rank = 0; rank < size; rank++)
            CHECK(tc_clear_area(areas[rank], TC_BUFFER_BYTES));
        for (int rank = 0; rank < size; rank++)
            pthread_create(&threads[rank], NULL, run_rank, (void *)&ranks[rank]);
        for (int rank = 0; rank < size; rank++)
            pthread_join(threads[rank], NULL);
    }
    return 0;
}
