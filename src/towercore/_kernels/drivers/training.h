/* The loss, the embedding's gradient and the optimizers, on contiguous float32 or float64 values.
 * No result depends on the team. */
#ifndef TC_TRAINING_H
#define TC_TRAINING_H

#include <stdint.h>

#include "simd/loops.h"

/* Writes each row's loss, and its gradient times `scale`. A negative label gives zeros for both,
 * and its row is not read. Other labels are under `classes`. */
void tc_cross_entropy(const tc_team *team, size_t itemsize, size_t rows, size_t classes,
                      const void *logits, const int64_t *labels, double scale, double *losses,
                      void *gradient);

/* table[ids[r]] += values[r], in order of r. Negative ids are skipped. */
void tc_add_rows(size_t itemsize, size_t rows, size_t cols, const int64_t *ids, const void *values,
                 void *table);

/* The sum of the squares of `count` values, accumulated in float64. */
double tc_sum_squares(const tc_team *team, size_t itemsize, const void *values, size_t count);

/* Updates `count` parameters as one job. Laid end to end, parameter i has the values from starts[i]
 * up to starts[i + 1], and starts[0] is 0. One with no `new_weights` only has its moments copied.
 */
void tc_apply_updates(const tc_team *team, size_t itemsize, size_t count, const tc_update *updates,
                      const size_t *starts);

#endif
