/* Threads in a circle swap messages of many sizes through pipes, in one run after another. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "drivers/pipes.h"

enum { NUM_TOWERS = 3, NUM_RUNS = 3, NUM_SWAPS = 300 };

static void copy(char *dst, const char *src, size_t bytes, bool stream) {
    (void)stream;
    memcpy(dst, src, bytes);
}

const tc_loops *tc_active = &(tc_loops){.copy = &(tc_copy_loops){.run = copy}};

static tc_ring rings[NUM_TOWERS][NUM_TOWERS];
static tc_bell bells[NUM_TOWERS];
static tc_station stations[NUM_TOWERS];
static const int has_failed;

static void require(bool holds, const char *what) {
    if (!holds)
        fprintf(stderr, "%s\n", what), exit(1);
}

/* Every seventh is larger than a ring. */
static size_t size_of(int swap, int sender) {
    return swap % 7 ? (size_t)(swap * 37 + sender) % 500 : 3 * TC_RING_BYTES + (size_t)sender;
}

static void *live(void *argument) {
    tc_port *port = argument;
    const int own = port->tower;
    for (int number = 0; number < NUM_SWAPS; number++) {
        tc_partner partners[NUM_TOWERS];
        for (int other = 0; other < NUM_TOWERS; other++)
            partners[other] =
                (tc_partner){other, 0, 0, size_of(number, own), size_of(number, other)};
        tc_swap *swap = tc_next_swap(port, partners, NUM_TOWERS);
        require(swap, "there is no memory");
        for (int other = 0; other < NUM_TOWERS; other++)
            memset(swap->sent[other], number + 3 * own + other, size_of(number, own));
        require(!tc_begin_swap(port, partners, 1, (uint64_t)number), "a swap did not begin");
        if (number % 5 != own) { /* Otherwise it moves along with the next. */
            require(!tc_settle(port), "a swap did not end");
            for (int other = 0; other < NUM_TOWERS; other++)
                for (size_t at = 0; at < size_of(number, other); at += 97)
                    require(swap->received[other][at] == (char)(number + 3 * other + own),
                            "a byte is wrong");
        }
        swap->key = 0;
        tc_sweep(port);
    }
    require(!tc_settle(port), "the last swap did not end");
    tc_leave_spare(port);
    tc_close_port(port);
    return NULL;
}

int main(void) {
    for (int own = 0; own < NUM_TOWERS; own++) {
        stations[own].bell = bells + own;
        for (int other = 0; other < NUM_TOWERS; other++)
            require(tc_connect(stations + own, NUM_TOWERS, other, &rings[own][other],
                               &rings[other][own], bells + other),
                    "there is no memory");
    }
    for (uint32_t run = 1; run <= NUM_RUNS; run++) {
        pthread_t threads[NUM_TOWERS];
        tc_port ports[NUM_TOWERS];
        for (int own = 0; own < NUM_TOWERS; own++) {
            ports[own] = (tc_port){stations + own, own, run, run % 2, &has_failed};
            pthread_create(threads + own, NULL, live, ports + own);
        }
        for (int own = 0; own < NUM_TOWERS; own++)
            pthread_join(threads[own], NULL);
    }
    for (int own = 0; own < NUM_TOWERS; own++)
        tc_close_station(stations + own, NUM_TOWERS);
}
