/* The barrier at which towers meet. The last to arrive leads: it works while the others wait, and
 * then releases them. Meanwhile the waiting threads are its team, so a collective needs no other.
 */
#ifndef TC_MEETING_H
#define TC_MEETING_H

#include <stdbool.h>

#include "towercore.h"

typedef struct tc_meeting tc_meeting;

/* Returns NULL if there is no memory. Members are numbered from 0. */
tc_meeting *tc_meeting_new(int size, double spin_seconds);
void tc_meeting_free(tc_meeting *meeting);

/* Returns at once, with true for the leader. The others pass `*round` to tc_meeting_wait. */
bool tc_meeting_arrive(tc_meeting *meeting, int member, unsigned *round);

/* Works on the leader's jobs until it releases the round (true) or anyone aborts (false). */
bool tc_meeting_wait(tc_meeting *meeting, int member, unsigned round);

void tc_meeting_release(tc_meeting *meeting);

/* Ends every wait, now and later. */
void tc_meeting_abort(tc_meeting *meeting);

bool tc_meeting_is_aborted(tc_meeting *meeting);

/* The leader calls the first two around work on the members' memory, and must not start that work
 * if the first returns false. A member whose wait was aborted calls the third, which returns once
 * no such work is running. It may then free its memory. */
bool tc_meeting_begin_work(tc_meeting *meeting);
void tc_meeting_end_work(tc_meeting *meeting);
void tc_meeting_outwait_work(tc_meeting *meeting);

/* A tc_team's `run`, for the leader alone. Member i takes share i, unless the leader runs out of
 * work before it wakes. `num_shares` is at most the meeting's size. */
void tc_meeting_run(void *meeting, tc_task task, void *job, int num_shares);

#endif
