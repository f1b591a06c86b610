/* The gradients of a cell's inputs and weights, from the deltas that tc_unroll_backward wrote. */
#ifndef TC_CELL_GRADIENTS_H
#define TC_CELL_GRADIENTS_H

#include "recurrent.h"

/* Fills `dx`, with zeros in the rows that were skipped. With `accumulate`, adds to it instead. */
tc_status tc_input_gradients(const tc_team *team, const tc_cell *cell, const tc_unroll *unroll,
                             tc_sequence dx, bool accumulate);

/* Writes the sums over these steps to `sums`, or with `accumulate` adds them. `sums` has both
 * biases, even if the cell does not. Scratch memory comes from `place`. */
tc_status tc_weight_gradients(const tc_team *team, const tc_place *place, const tc_cell *cell,
                              const tc_unroll *unroll, const tc_cell_parameters *sums,
                              bool accumulate);

#endif
