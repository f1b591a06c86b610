/* What follows from a reduction's operation, weights and dtypes. */
#ifndef TC_REDUCE_RULES_H
#define TC_REDUCE_RULES_H

#include "reduce_leaf.h"

typedef struct tc_weighing {
    const double *weights; /* or NULL */
    double divisor;
    bool whole; /* the weights suit a sum of integers */
} tc_weighing;

/* Checks the weights and works out the divisor. `divisor` is 0 unless the caller sets that of a
 * mean. `room` has a number for each input, and receives the weights, which may be rescaled. */
tc_status tc_weigh(tc_op op, const double *weights, size_t num_inputs, double divisor, double *room,
                   tc_weighing *weighing);

/* Whether a mean's weights have a sum so large or small that tc_weigh rescales them. */
bool tc_is_extreme(double divisor);

/* The result's dtype, unless the reduction is a partial one. */
tc_dtype tc_usual_output(tc_op op, tc_dtype input);

/* Fills in the leaf's weights, divisor and loops. */
tc_status tc_choose_loops(tc_op op, const tc_weighing *weighing, tc_dtype input, tc_dtype output,
                          tc_leaf *leaf);

#endif
