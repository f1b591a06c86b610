/* Drives the towers' barrier from plain pthreads. Its plain writes race unless the barrier orders
 * them, which ThreadSanitizer would report. */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

#include "system/meeting.h"

enum { MAX_MEMBERS = 8, ROUNDS = 300 };

static tc_meeting *meeting;
static int size, abort_round;
static long given[MAX_MEMBERS], doubled[MAX_MEMBERS], total;

static void double_share(void *job, int share, int num_shares) {
    (void)job;
    for (int i = share; i < size; i += num_shares)
        doubled[i] = 2 * given[i];
}

static void *member(void *argument) {
    int id = (int)(intptr_t)argument;
    for (int round = 0; round < ROUNDS; round++) {
        unsigned ticket;
        if (round == abort_round && id == 0) {
            tc_meeting_abort(meeting);
            return NULL;
        }
        given[id] = round + id;
        if (tc_meeting_arrive(meeting, id, &ticket)) {
            tc_meeting_run(meeting, double_share, NULL, 1 + round % size);
            total = 0;
            for (int i = 0; i < size; i++)
                total += doubled[i];
            tc_meeting_release(meeting);
        } else if (!tc_meeting_wait(meeting, id, ticket)) {
            if (round != abort_round)
                exit(2);
            return NULL;
        }
        if (total != 2L * round * size + size * (size - 1))
            exit(1);
    }
    return NULL;
}

int main(void) {
    for (int trial = 0; trial < 4 * MAX_MEMBERS; trial++) {
        pthread_t threads[MAX_MEMBERS];
        size = 1 + trial / 4;
        abort_round = trial & 1 ? 100 + trial : -1;
        meeting = tc_meeting_new(size, trial & 2 ? 20e-6 : 0);
        for (intptr_t i = 0; i < size; i++)
            pthread_create(&threads[i], NULL, member, (void *)i);
        for (int i = 0; i < size; i++)
            pthread_join(threads[i], NULL);
        tc_meeting_free(meeting);
    }
    return 0;
}
