/* Runs a built-in cell over a sequence, forward and backward.
 *
 * Every width below is padded with zeros to a multiple of tc_unit_block, so that no loop has a
 * tail. A padded unit stays at zero, and so does its gradient. */
#ifndef TC_RECURRENT_H
#define TC_RECURRENT_H

#include "matmul.h"

typedef enum tc_cell_kind {
    TC_TANH_CELL,
    TC_RELU_CELL,
    TC_LSTM_CELL,
    TC_GRU_AFTER_CELL, /* the reset gate applies after the recurrent product */
    TC_GRU_BEFORE_CELL
} tc_cell_kind;

typedef struct tc_cell {
    tc_cell_kind kind;
    size_t itemsize, inputs, units,
        outputs; /* unpadded; `outputs` differs only with a projection */
    bool projected;
    /* Packed matrices: (inputs, gates * units), (outputs, gates * units) and (units, outputs), with
     * padded columns. The backward pass takes the transposes of the last two, of which the first is
     * padded in depth as well, and leaves the inputs to the caller. */
    const void *kernel, *recurrent, *projection;
    const void *bias;           /* gates * units */
    const void *candidate_bias; /* units, for TC_GRU_AFTER_CELL */
    const void *peepholes;      /* 3 * units, or NULL */
    double cell_clip, projection_clip;
} tc_cell;

/* For each step and batch row, the forward pass writes a record and the backward pass a row of
 * deltas. Both start with the gates. These are the positions of the rest, in values. */
typedef struct tc_cell_layout {
    size_t units, outputs; /* padded */
    size_t num_gates;
    size_t h_in, c_in, unprojected, unclipped, record_size;
    size_t d_projected, d_unprojected, delta_size;
} tc_cell_layout;

typedef struct tc_unroll {
    size_t steps, batch;
    const unsigned char *active; /* [step][row]; an idle row keeps its state and outputs zeros */
    const unsigned char *resets; /* [step][row]; zeroes the state before the step */
    tc_sequence h_mask;          /* multiplies h before the step. These three may be NULL */
    char *h, *c;                 /* [row][padded]: the state or its gradient, updated in place */
    tc_sequence x, y;            /* going backward, `y` is its gradient and `x` is unused */
    tc_sequence records, deltas;
    size_t num_slots; /* step t has record t % num_slots; 2 or more, unless there is one step */
} tc_unroll;

size_t tc_unit_block(size_t itemsize);
tc_cell_layout tc_layout_of(const tc_cell *cell);
tc_status tc_unroll_forward(const tc_team *team, const tc_cell *cell, const tc_unroll *unroll);
tc_status tc_unroll_backward(const tc_team *team, const tc_cell *cell, const tc_unroll *unroll);

#endif
