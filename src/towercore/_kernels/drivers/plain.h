/* Copies and reductions of arrays that are contiguous, native and already checked. A pointer says
 * all there is to say about one, which matters when there are thousands of a few bytes each. */
#ifndef TC_PLAIN_H
#define TC_PLAIN_H

#include <stdbool.h>

#include "towercore.h"

/* `end` counts the bytes of this run and of all before it. `dst` may be `src`. */
typedef struct tc_run {
    char *dst;
    const char *src;
    size_t end;
} tc_run;

void tc_copy_runs(const tc_team *team, size_t count, const tc_run *runs);

/* Copies on the calling thread, and leaves `dst` in no cache. */
void tc_copy_past_cache(char *dst, const char *src, size_t bytes);

#define TC_MAX_PLAIN_OPERANDS 128

/* Shares out the columns of a matrix, which is not empty, evenly and on the calling thread. */
void tc_split_plain(char *whole, size_t rows, size_t num_parts, size_t part_bytes,
                    char *const *parts);

/* A leaf is its end (as in tc_run), its tc_dtype, and the aligned data of its inputs and outputs.
 */
typedef union tc_word {
    size_t number;
    char *data;
} tc_word;

/* Like tc_reduce, with `leaves` in place of the reduction's arrays and dtypes. The operation must
 * suit every dtype and keep it. */
tc_status tc_reduce_plain(const tc_team *team, const tc_reduction *reduction,
                          const tc_word *leaves);

/* True if nothing that is written meets anything else, but the very input that it replaces. False
 * leaves the question open. */
bool tc_runs_apart(size_t count, const tc_run *runs);
bool tc_leaves_apart(const tc_reduction *reduction, const tc_word *leaves);

#endif
