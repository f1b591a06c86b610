/* The one loop, which runs a list of operations over a chunk of time.
 *
 * A backward pass is another such list, whose chunks come last first. No result depends on how time
 * is cut into chunks, or the batch into tiles. */
#ifndef TC_PROGRAM_H
#define TC_PROGRAM_H

#include "operations.h"

/* A step takes about this many rows for each thread through all operations. That pays for reading
 * the weights, and the buffers stay in the cache however many slots there are. */
#define TC_STEP_ROWS 96

/* About how many multiply-adds of floats would take as long as one row's step. */
size_t tc_cost_of_operation(const tc_run *run, const tc_operation *op);

/* Returns the bytes that some operations need. Unless `memory` is NULL, it also gives them those.
 * `memory` starts a cache line. */
size_t tc_lay_out_run(tc_run *run, size_t first, size_t end, char *memory);

/* Runs the operations from `first` up to `end` on the chunk that begins at `start`. Threads may run
 * other parts of the list meanwhile, on other chunks and with another `room`, which may be NULL. */
tc_status tc_run_chunk(const tc_team *team, tc_run *run, size_t first, size_t end, size_t start,
                       tc_room *room);

#endif
