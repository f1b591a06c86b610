/* Shares one block of memory among the buffers, the state and the scratch rows of a run. */
#include "program.h"

/* How many of the latest values are searched for a buffer that is no longer read. */
#define LOOK_BACK 8

typedef struct block {
    uintptr_t start;
    size_t used;
} block;

/* Sizes that overflow give SIZE_MAX, which no allocation satisfies. */
static size_t times(size_t a, size_t b) {
    size_t product;
    return __builtin_mul_overflow(a, b, &product) ? SIZE_MAX : product;
}

/* Takes whole cache lines from the block. A block at address 0 only counts what is needed. */
static char *take(block *b, size_t bytes) {
    char *taken = (char *)(b->start + b->used);
    if (__builtin_add_overflow(b->used, times(tc_ceil_div(bytes, TC_LINE_BYTES), TC_LINE_BYTES),
                               &b->used))
        b->used = SIZE_MAX;
    return taken;
}

static tc_sequence in_tile(const tc_run *run, char *data, size_t row_bytes) {
    return (tc_sequence){data, (ptrdiff_t)times(run->tile_rows, row_bytes), (ptrdiff_t)row_bytes,
                         NULL};
}

/* Gives a value its buffer. It takes over that of an earlier value of the same size in this stage,
 * if that is no longer read. */
static void place_value(const tc_run *run, tc_value *value, size_t first, block *b) {
    const size_t row_bytes = value->size * value->itemsize;
    value->is_taken_over = false;
    value->item_stride = (ptrdiff_t)value->itemsize;
    for (size_t back = 1; back <= TC_MIN(LOOK_BACK, (size_t)(value - run->values)); back++) {
        tc_value *old = value - back;
        if (!old->is_given && !old->is_taken_over && old->made_by >= first &&
            old->last_read_by < value->made_by && old->size * old->itemsize == row_bytes) {
            old->is_taken_over = true;
            value->rows = old->rows;
            return;
        }
    }
    const size_t rows = times(run->buffer_steps, run->tile_rows);
    value->rows = in_tile(run, take(b, times(rows, row_bytes)), row_bytes);
}

/* Puts a cell's scratch rows at `data`, and returns their bytes. They are its records if those are
 * not kept, or going backward its deltas. */
static size_t place_scratch(const tc_run *run, tc_cell_pass *pass, char *data) {
    const tc_cell *cell = pass->cell;
    const size_t row_size = run->is_backward ? cell->at.delta_size : cell->at.record_size;
    const size_t steps =
        TC_MIN(run->steps, run->is_backward ? run->segment_steps : run->ring_steps);
    *(run->is_backward ? &pass->whole.deltas : &pass->whole.records) =
        in_tile(run, data, row_size * cell->itemsize);
    return times(times(steps, run->tile_rows), row_size * cell->itemsize);
}

static bool is_cell(const tc_operation *op) {
    return op->kind == TC_CELL_FORWARD || op->kind == TC_CELL_BACKWARD;
}

size_t tc_lay_out_run(tc_run *run, size_t first, size_t end, char *memory) {
    block b = {(uintptr_t)memory, 0};
    for (tc_value *value = run->values; value < run->values + run->num_values; value++)
        if (!value->is_given && first <= value->made_by && value->made_by < end)
            place_value(run, value, first, &b);
    for (const tc_operation *op = run->operations + first; op < run->operations + end; op++) {
        for (size_t part = 0; part < op->num_carried; part++) {
            tc_carried *carried = run->carried + op->first_carried + part;
            const tc_cell *cell = is_cell(op) ? op->detail.cell_pass.cell : NULL;
            carried->padded_bytes =
                cell ? (part ? cell->at.units : cell->at.outputs) * cell->itemsize : carried->bytes;
            carried->rows = take(&b, times(run->tile_rows, carried->padded_bytes));
        }
    }
    /* The cells take turns in the same scratch rows, unless a segment's deltas outlast a chunk. */
    const bool shares = !run->is_backward || run->chunk_steps >= run->steps ||
                        run->chunk_steps % run->segment_steps == 0;
    size_t shared_bytes = 0;
    for (size_t i = first; i < end; i++) {
        tc_cell_pass *pass = &run->operations[i].detail.cell_pass;
        if (!is_cell(run->operations + i) || pass->keeps_records)
            continue;
        const size_t bytes = place_scratch(run, pass, take(&b, 0));
        if (shares)
            shared_bytes = TC_MAX(shared_bytes, bytes);
        else
            take(&b, bytes);
    }
    take(&b, shared_bytes);
    return b.used;
}
