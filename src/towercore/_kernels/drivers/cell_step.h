/* The arithmetic of one step of a cell, on some of the batch's rows and some of the units. */
#ifndef TC_CELL_STEP_H
#define TC_CELL_STEP_H

#include "recurrent.h"

typedef struct tc_cell_range {
    size_t first, count;
} tc_cell_range;

/* What one thread is working on. */
typedef struct tc_cell_work {
    const tc_cell *cell;
    const tc_unroll *u;
    const tc_real_loops *loops;
    size_t size; /* the bytes of one value */
    bool backward;
    bool shares_units;  /* whether other threads compute other units of the same rows */
    size_t chunk_steps; /* how many steps' inputs are projected together */
    tc_cell_range rows, units, outputs;
    size_t step, count; /* the current step, or SIZE_MAX, and how many of the rows are active */
    /* These list the addresses of the active rows. Each list has room for `chunk_steps` steps. */
    char **records, **h;
    union {
        char **inputs, **deltas; /* going forward, and going backward */
    };
    char *coded_state, *coded_inputs; /* quantized rows, if the cell's weights are integers */
} tc_cell_work;

/* A projection, and the candidate of a GRU that resets before the product, are a second product. */
static inline bool tc_has_second_product(const tc_cell *cell) {
    return cell->projected || cell->kind == TC_GRU_BEFORE_CELL;
}

/* Does the part of a step that needs none of the other units. */
void tc_begin_step(tc_cell_work *w, size_t step);

/* Does the step's next product, which reads all units of the previous result, and the elementwise
 * work after it. This ends the step, unless `is_halfway` says that a second product follows. */
void tc_continue_step(tc_cell_work *w, size_t step, bool is_halfway);

#endif
