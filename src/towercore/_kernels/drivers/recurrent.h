/* Runs a built-in cell over a sequence, forward and backward. */
#ifndef TC_RECURRENT_H
#define TC_RECURRENT_H

#include "cell_weights.h"

/* One pass of a cell over some steps. `active`, `resets` and `h_mask.data` may be NULL. */
typedef struct tc_unroll {
    size_t steps, batch;
    const unsigned char *active;   /* [step][row]; an idle row keeps its state and outputs zeros */
    const unsigned char *resets;   /* [step][row]; restarts the state before the step */
    tc_sequence h_mask;            /* dropout's factors, which multiply h before the step */
    char *h, *c;                   /* [row][padded]: the state or its gradient, updated in place */
    const char *h_start, *c_start; /* [row][unpadded]: what a reset gives; NULL for zeros */
    tc_sequence x, y; /* inputs and outputs; going backward, `y` is the outputs' gradient */
    tc_sequence records, deltas;
    size_t ring_steps;   /* step t has record t % ring_steps; 2 or more, unless there is one step */
    bool starts_at_zero; /* h is all zeros before step 0, which then needs no recurrent product */
    bool drops_d_state;  /* the gradient of the state before step 0 is not wanted, and is garbage */
    bool is_odd_call;    /* Successive calls alternate, to start with the weights still in cache. */
    tc_scratch *scratch; /* or NULL */
} tc_unroll;

/* Whether all of `h` is zero, of either sign. */
bool tc_is_zero_state(const tc_cell *cell, const tc_unroll *unroll);

/* The cell must have been packed for the pass. The backward pass fills the deltas, from which
 * cell_gradients.h computes the gradients. */
tc_status tc_unroll_forward(const tc_team *team, const tc_cell *cell, const tc_unroll *unroll);
tc_status tc_unroll_backward(const tc_team *team, const tc_cell *cell, const tc_unroll *unroll);

#endif
