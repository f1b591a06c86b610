/* Reduces part of one leaf, on one thread, in one pass. */
#ifndef TC_REDUCE_LEAF_H
#define TC_REDUCE_LEAF_H

#include "leaves.h"

/* The reduction of one leaf: its checked arguments, and the loops that they need. */
typedef struct tc_leaf {
    const tc_site *const *sites; /* [tree][index]: the inputs, and then the outputs */
    size_t index, num_inputs, num_outputs;
    const ptrdiff_t *shape;
    int ndim;
    size_t count;          /* of values */
    const double *weights; /* or NULL */
    double divisor;
    const tc_reduce_loops *input, *work, *output; /* by dtype; the arithmetic is in `work` */
    tc_combine combine;
    bool stream;
} tc_leaf;

/* Does the fraction of the leaf from begin / total to end / total. */
void tc_reduce_leaf(const tc_leaf *leaf, size_t begin, size_t end, size_t total);

#endif
