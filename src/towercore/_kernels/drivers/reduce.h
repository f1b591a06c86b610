/* Reduces the leaves of several trees into those of others. */
#ifndef TC_REDUCE_H
#define TC_REDUCE_H

#include "leaves.h"

/* A tc_reduction that has been checked: the operation suits every dtype, and all trees have the
 * shapes of `layout`, which may be that of the inputs or of the outputs. */
typedef struct tc_tree_reduction {
    tc_op op;
    const double *weights;
    double divisor;
    const tc_layout *layout;
    const ptrdiff_t *input_dtypes, *output_dtypes; /* [leaf], each a tc_dtype */
    size_t num_inputs, num_outputs;
    const tc_site *const *sites; /* [tree][leaf]: the inputs, and then the outputs */
} tc_tree_reduction;

tc_status tc_reduce_trees(const tc_team *team, const tc_tree_reduction *reduction);

#endif
