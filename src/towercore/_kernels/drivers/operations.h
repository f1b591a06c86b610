/* A model as a flat list of operations, and the kernels' side of each kind. program.h has the loop.
 */
#ifndef TC_OPERATIONS_H
#define TC_OPERATIONS_H

#include "cell_gradients.h"

/* What passes between operations: a row of items for each step and each row of the batch. */
typedef struct tc_value {
    size_t size, itemsize;        /* of a row */
    size_t made_by, last_read_by; /* positions in the list */
    /* The caller gives the rows of all steps. Otherwise tc_lay_out_run finds a buffer. */
    bool is_given;
    bool is_taken_over; /* whether a later value has the same buffer */
    bool is_in_arena;   /* In a graph, its row is `offset` bytes into each row of the arena. */
    size_t offset;
    tc_sequence rows;
    ptrdiff_t item_stride; /* It is `itemsize`, and rows are aligned, for all but TC_COPY_ROWS. */
} tc_value;

/* An array of the state, or of its gradient. The caller's arrays have dense rows. */
typedef struct tc_carried {
    size_t bytes;       /* of a row; 0 for an array that only TC_CALL reads */
    const char *before; /* NULL for zeros */
    const char *start;  /* what a reset gives; NULL for zeros */
    char *after;        /* NULL if it is not wanted; it may be `before` */
    char *rows;         /* the copy that the operations update */
    size_t padded_bytes;
} tc_carried;

/* Saved streams hold these numbers, so new kinds go at the end. */
typedef enum tc_operation_kind {
    TC_LOAD_STATE,   /* begins every list, and acts only in the chunk that runs first */
    TC_STORE_STATE,  /* ends it, and acts only in the last, so a run that fails stores nothing */
    TC_COPY_ROWS,    /* does nothing if both values have the same rows */
    TC_CONVERT_ROWS, /* between float32 and float64; this and the next two give idle rows zeros */
    TC_ADD_ROWS,
    TC_MULTIPLY_ROWS,
    TC_LOOK_UP, /* The caller has checked the ids, which are integers of any width. */
    TC_PRODUCT,
    TC_CELL_FORWARD, /* A cell's `other`, unless it is `source`, is its `h_mask`. */
    TC_CELL_BACKWARD,
    TC_CALL,  /* The caller does this one itself, between two calls of the loop. */
    TC_GRAPH, /* This kind and those after it take only float32. */
    TC_GATHER,
    TC_MAP,  /* is elementwise, and broadcasts an operand of one item */
    TC_FOLD, /* sums, or takes the maximum of, the items that a table lists */
    TC_INNER_SEQUENCE
} tc_operation_kind;

/* A pass of a built-in cell. */
typedef struct tc_cell_pass {
    const tc_cell *cell;
    /* For all steps. The caller sets any records that are kept. Going backward it gives
     * `drops_d_state`, and the forward pass's `x`, `records` and `starts_at_zero`. */
    tc_unroll whole;
    bool keeps_records;
    bool adds_to_target;     /* Going backward, a target of size 0 is not computed. */
    tc_cell_parameters sums; /* the weights' gradients, unless `kernel` is NULL */
} tc_cell_pass;

/* The next `count` items of a gather's target, from its source or else from its other value. */
typedef struct tc_stretch {
    int32_t is_other, start, stride, count;
} tc_stretch;

typedef union tc_detail {
    struct {
        const char *table; /* with contiguous rows */
        size_t num_ids;
    } look_up;
    struct {
        tc_dense dense;
        size_t vectors, stride; /* in a row of the source, and the items from one to the next */
    } product;
    tc_cell_pass cell_pass;
    const struct tc_graph *graph;
    struct {
        const tc_stretch *stretches;
        size_t count;
    } gather;
    tc_function function;
    tc_taps taps; /* `other`, unless it is `source`, has the weights. */
    /* A cell over a sequence that lies within each row, as (steps, batch, inputs). `other` has h
     * and then any c, and the target the outputs of all steps and then the final h and c. */
    struct {
        const tc_cell *cell;
        size_t steps, batch;
        bool is_reversed;
    } inner;
} tc_detail;

typedef struct tc_operation {
    tc_operation_kind kind;
    size_t source, other, target; /* positions among the values */
    size_t first_carried, num_carried;
    tc_detail detail;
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

/* One step of an imported model, as a list of its own. Its values are constants, or parts of an
 * arena that has a row for each row of the batch. Places in that row are counted in items. */
typedef struct tc_graph {
    tc_run list;
    size_t arena_size, input_at, output_at;
    struct tc_graph_state {
        size_t before_at, after_at;
    } *states;   /* one for each array that its operation carries */
    size_t cost; /* of one row, as tc_cost_of_operation counts it */
} tc_graph;

/* Memory that a caller may keep from call to call. It starts as zeros. */
typedef struct tc_room {
    tc_scratch kernels, inner_cells, arenas;
} tc_room;

static inline void tc_free_room(tc_room *room) {
    free(room->kernels.data);
    free(room->inner_cells.data);
    free(room->arenas.data);
}

/* The steps and rows that an operation is to compute, with the team and the memory for that. */
typedef struct tc_piece {
    const tc_team *team;
    const tc_run *run;
    tc_room *room;
    size_t start, steps, first_row, rows;
    tc_sequence arena;
} tc_piece;

/* The rows of a value, from the step `start` on, which is the first of a chunk. */
static inline tc_sequence tc_rows_from(const tc_run *run, const tc_value *value, size_t start) {
    return tc_from_step(value->rows, value->is_given || !start ? start : start % run->buffer_steps);
}

static inline tc_sequence tc_rows_in(const tc_piece *p, size_t position) {
    const tc_value *value = p->run->values + position;
    tc_sequence rows = value->is_in_arena ? p->arena : tc_rows_from(p->run, value, p->start);
    if (value->is_in_arena)
        rows.data += value->offset;
    else if (value->is_given && p->first_row)
        rows.data += (ptrdiff_t)p->first_row * rows.row;
    return rows;
}

/* In row_operations.c. */
void tc_copy_rows(const tc_piece *p, const tc_operation *op);
void tc_operate_on_each_row(const tc_piece *p, const tc_operation *op);
tc_status tc_multiply_rows(const tc_piece *p, const tc_operation *op);

/* In cell_operations.c. */
tc_status tc_cell_forward(const tc_piece *p, tc_operation *op);
tc_status tc_cell_backward(const tc_piece *p, const tc_operation *op);
tc_status tc_inner_sequence(const tc_piece *p, const tc_operation *op);

#endif
