/* A model as a flat list of operations, and the one loop that runs it over a chunk of time.
 *
 * A backward pass is another such list, whose chunks come last first. No result depends on how time
 * is cut into chunks, or the batch into tiles. */
#ifndef TC_PROGRAM_H
#define TC_PROGRAM_H

#include "cell_gradients.h"

/* What passes between operations: a row of items for each step and each row of the batch. */
typedef struct tc_value {
    size_t size, itemsize;        /* of a row */
    size_t made_by, last_read_by; /* positions in the list */
    /* The caller gives the rows of all steps. Otherwise tc_lay_out_run finds a buffer. */
    bool is_given;
    tc_sequence rows;
    ptrdiff_t item_stride; /* It is `itemsize`, and rows are aligned, for all but TC_COPY_ROWS. */
    bool is_taken_over;    /* whether a later value has the same buffer */
} tc_value;

/* An array of the state, or of its gradient. The caller's arrays have dense rows. */
typedef struct tc_carried {
    size_t bytes, padded_bytes; /* of a row; 0 for an array that only TC_CALL reads */
    const char *before;         /* NULL for zeros */
    char *after;                /* NULL if it is not wanted; it may be `before` */
    char *rows;                 /* the padded copy that the operations update */
} tc_carried;

typedef enum tc_operation_kind {
    TC_LOAD_STATE,   /* begins every list, and acts only in the chunk that runs first */
    TC_STORE_STATE,  /* ends it, and acts only in the last, so a run that fails stores nothing */
    TC_COPY_ROWS,    /* does nothing if both values have the same rows */
    TC_CONVERT_ROWS, /* between float32 and float64; this and the next two give idle rows zeros */
    TC_ADD_ROWS,
    TC_MULTIPLY_ROWS,
    TC_LOOK_UP, /* The caller has checked the ids, which are integers of any width. */
    TC_PRODUCT,
    TC_CELL_FORWARD,
    TC_CELL_BACKWARD,
    TC_CALL /* The caller does this one itself, between two calls of the loop. */
} tc_operation_kind;

/* A pass of a built-in cell. */
typedef struct tc_cell_pass {
    const tc_cell *cell;
    size_t first_carried; /* that of h, which c follows */
    /* For all steps. The caller sets the starts, and any records that are kept. Going backward it
     * gives `drops_d_state`, and the forward pass's `x`, `records` and `starts_at_zero`. */
    tc_unroll whole;
    bool keeps_records;
    bool adds_to_target;     /* Going backward, a target of size 0 is not computed. */
    tc_cell_parameters sums; /* the weights' gradients, unless `kernel` is NULL */
} tc_cell_pass;

typedef struct tc_operation {
    tc_operation_kind kind;
    /* Positions among the values. A cell's `other`, unless it is `source`, is its `h_mask`. */
    size_t source, other, target;
    const char *table; /* with `num_ids` contiguous rows */
    size_t num_ids;
    tc_dense dense; /* A row of its source may hold several vectors. */
    tc_cell_pass cell_pass;
} tc_operation;

/* A list, with the arrays and the sizes of one call. */
typedef struct tc_run {
    tc_operation *operations;
    tc_value *values; /* in the order in which they are made */
    tc_carried *carried;
    size_t num_operations, num_values, num_carried;
    bool is_backward, is_odd_call;
    size_t steps, batch;
    const unsigned char *active, *resets; /* as in tc_unroll */
    const ptrdiff_t *slots; /* each row's place in the caller's state; NULL if in its own row */
    /* A chunk starts at a multiple of `chunk_steps`. Buffers hold `buffer_steps`, which is a
     * multiple of that, and `tile_rows`, which is the whole batch unless one call does the run. */
    size_t chunk_steps, buffer_steps, tile_rows;
    size_t ring_steps;    /* of records that are not kept: 2 or more, unless there is one step */
    size_t segment_steps; /* after which the gradients of weights are summed */
} tc_run;

/* Returns the bytes that some operations need. Unless `memory` is NULL, it also gives them those.
 * `memory` starts a cache line. */
size_t tc_lay_out_run(tc_run *run, size_t first, size_t end, char *memory);

/* The rows of a value, from the step `start` on, which is the first of a chunk. */
static inline tc_sequence tc_rows_from(const tc_run *run, const tc_value *value, size_t start) {
    return tc_from_step(value->rows, value->is_given || !start ? start : start % run->buffer_steps);
}

/* Runs the operations from `first` up to `end` on the chunk that begins at `start`. Threads may run
 * other parts of the list meanwhile, on other chunks and with another `scratch`. */
tc_status tc_run_chunk(const tc_team *team, tc_run *run, size_t first, size_t end, size_t start,
                       tc_scratch *scratch);

#endif
