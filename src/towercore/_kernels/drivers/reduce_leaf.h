/* Reduces part of one leaf, on one thread, in one pass. */
#ifndef TC_REDUCE_LEAF_H
#define TC_REDUCE_LEAF_H

#include "arrays.h"

/* Checked arguments, and the loops that they call for. */
typedef struct tc_leaf {
    const tc_array *inputs, *outputs;
    size_t num_inputs, num_outputs, count;
    const double *weights; /* or NULL */
    double divisor;
    const tc_reduce_loops *input, *work, *output; /* of the three dtypes */
    tc_combine combine;
    bool stream;
} tc_leaf;

/* Does the fraction of the leaf from begin / total to end / total. */
void tc_reduce_leaf(const tc_leaf *leaf, size_t begin, size_t end, size_t total);

#endif
