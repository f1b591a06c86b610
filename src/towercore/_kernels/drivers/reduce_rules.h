/* What follows from a reduction's operation, weights and dtypes. */
#ifndef TC_REDUCE_RULES_H
#define TC_REDUCE_RULES_H

#include "reduce_leaf.h"

typedef struct tc_weighing {
    const double *weights; /* or NULL */
    double divisor;
    bool whole; /* the weights suit a sum of integers */
} tc_weighing;

/* `room` has a number for each input, and becomes the weights if there are any. */
tc_status tc_weigh(const tc_reduction *r, double *room, tc_weighing *weighing);

/* Fills in all of `leaf` but its arrays and its count. `output` is NULL for the usual dtype. */
tc_status tc_choose_loops(const tc_reduction *r, const tc_weighing *weighing, tc_dtype input,
                          const tc_dtype *output, tc_leaf *leaf);

/* If so, streaming stores would gain nothing: the output's lines are in the cache already. */
static inline bool tc_is_in_place(const tc_leaf *leaf) {
    for (size_t i = 0; i < leaf->num_inputs; i++)
        if (leaf->inputs[i].data == leaf->outputs->data)
            return true;
    return false;
}

#endif
