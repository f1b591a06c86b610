/* The C API's streams: a saved program, a table of states, and all the memory that a step needs. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "program_file.h"

#define MAX_SLOTS ((size_t)1 << 24)
#define MAX_TILE_ROWS 48

struct tc_stream {
    tc_saved_program program;
    tc_stream_info info;
    tc_room room;
    char *workspace;
    ptrdiff_t *slots;    /* of the present call */
    unsigned char *seen; /* all zeros between calls */
};

static tc_status read_file(const char *path, tc_saved_program *program) {
    /* Without O_NONBLOCK, opening a named pipe would wait for its writer. */
    const int descriptor = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, "rb");
    struct stat found;
    if (!file) {
        if (descriptor >= 0)
            close(descriptor);
        return TC_UNREADABLE_FILE;
    }
    tc_status status = TC_UNREADABLE_FILE;
    if (fstat(descriptor, &found) == 0 && S_ISREG(found.st_mode)) {
        const size_t bytes = (size_t)found.st_size;
        const char *problem;
        char *contents = bytes > TC_MAX_FILE_BYTES ? NULL : malloc(bytes + 1);
        if (!contents)
            status = bytes > TC_MAX_FILE_BYTES ? TC_TOO_LARGE : TC_NO_MEMORY;
        else if (fread(contents, 1, bytes, file) == bytes)
            status = tc_read_program(contents, bytes, program, &problem);
        free(contents);
    }
    fclose(file);
    return status;
}

static tc_dtype dtype_of(const tc_value *value) {
    return value->itemsize == sizeof(float) ? TC_FLOAT32 : TC_FLOAT64;
}

static size_t bytes_in(const tc_stream *s, bool is_output) {
    const tc_value *values = s->program.run.values;
    return is_output ? s->info.output_size * values[s->program.outputs[0]].itemsize
                     : s->info.input_size * values[0].itemsize;
}

/* A tile has enough rows to pay for reading the weights. Only a huge model gets fewer, which bounds
 * its buffers and the work of warm_up. */
static size_t tile_rows_of(const tc_saved_program *program, size_t num_slots) {
    size_t rows = TC_MIN(num_slots, MAX_TILE_ROWS);
    while (rows > 1 && (rows * program->slot_items > TC_MAX_SLOT_ITEMS ||
                        rows * (rows + 1) / 2 * program->step_cost > 4 * TC_MAX_STEP_COST))
        rows--;
    return rows;
}

/* The kernels take scratch memory as they first need it, and keep it. How much they need depends
 * only on the number of rows in a tile, though fewer rows may need more. So after a step with each
 * such number, no step allocates. */
static tc_status warm_up(tc_stream *s) {
    const size_t most = s->program.run.tile_rows;
    char *x = calloc(most, bytes_in(s, false)), *y = calloc(most, bytes_in(s, true));
    tc_status status = x && y ? TC_OK : TC_NO_MEMORY;
    for (size_t rows = most; rows && status == TC_OK; rows--)
        status = tc_stream_step(s, rows, NULL, x, y);
    free(x);
    free(y);
    return status == TC_OK ? tc_stream_reset(s, most, NULL) : status;
}

static tc_status prepare(tc_stream *s, size_t num_slots) {
    tc_saved_program *program = &s->program;
    tc_run *run = &program->run;
    s->info = (tc_stream_info){num_slots, run->values[0].size, 0,
                               program->num_ids ? TC_INT64 : dtype_of(run->values),
                               dtype_of(run->values + program->outputs[0])};
    for (size_t i = 0; i < program->num_outputs; i++)
        s->info.output_size += run->values[program->outputs[i]].size;
    for (size_t leaf = 0; leaf < run->num_carried; leaf++) {
        tc_carried *c = run->carried + leaf;
        if (!(c->before = c->after = calloc(num_slots, c->bytes)))
            return TC_NO_MEMORY;
    }
    run->steps = run->chunk_steps = run->buffer_steps = run->ring_steps = run->segment_steps = 1;
    run->tile_rows = tile_rows_of(program, num_slots);
    run->slots = s->slots = malloc(num_slots * sizeof *s->slots);
    s->seen = calloc(num_slots, 1);
    const size_t bytes = tc_lay_out_run(run, 0, run->num_operations, NULL);
    s->workspace = bytes > PTRDIFF_MAX ? NULL : aligned_alloc(TC_LINE_BYTES, bytes + TC_LINE_BYTES);
    if (!s->slots || !s->seen || !s->workspace)
        return TC_NO_MEMORY;
    tc_lay_out_run(run, 0, run->num_operations, s->workspace);
    return warm_up(s);
}

tc_status tc_stream_open(const char *path, size_t num_slots, tc_stream **stream) {
    if (!path || !stream || !num_slots)
        return TC_INVALID_ARGUMENT;
    if (num_slots > MAX_SLOTS)
        return TC_TOO_LARGE;
    tc_stream *s = calloc(1, sizeof *s);
    tc_status status = s ? read_file(path, &s->program) : TC_NO_MEMORY;
    if (status != TC_OK) {
        free(s);
        return status;
    }
    if ((status = prepare(s, num_slots)) == TC_OK)
        *stream = s;
    else
        tc_stream_close(s);
    return status;
}

tc_stream_info tc_stream_describe(const tc_stream *s) { return s ? s->info : (tc_stream_info){0}; }

/* Keeps the slots, and returns whether they are distinct and in range. */
static bool choose(tc_stream *s, size_t count, const size_t *slots) {
    size_t chosen = 0;
    for (; chosen < count; chosen++) {
        const size_t slot = slots ? slots[chosen] : chosen;
        if (slot >= s->info.num_slots || s->seen[slot])
            break;
        s->seen[slot] = true;
        s->slots[chosen] = (ptrdiff_t)slot;
    }
    for (size_t i = 0; i < chosen; i++)
        s->seen[s->slots[i]] = false;
    return chosen == count;
}

tc_status tc_stream_step(tc_stream *s, size_t count, const size_t *slots, const void *x, void *y) {
    if (!s || !choose(s, count, slots))
        return TC_INVALID_ARGUMENT;
    if (!count)
        return TC_OK;
    tc_run *run = &s->program.run;
    const size_t x_bytes = bytes_in(s, false), y_bytes = bytes_in(s, true);
    const uintptr_t from = (uintptr_t)x, to = (uintptr_t)y;
    if (!x || !y || from % run->values[0].itemsize || to % (y_bytes / s->info.output_size) ||
        (from < to + count * y_bytes && to < from + count * x_bytes))
        return TC_INVALID_ARGUMENT;
    for (size_t i = 0; s->program.num_ids && i < count * s->info.input_size; i++)
        if (((const uint64_t *)x)[i] >= s->program.num_ids)
            return TC_INVALID_ARGUMENT;
    run->values[0].rows = (tc_sequence){(char *)x, 0, (ptrdiff_t)x_bytes, NULL};
    for (size_t i = 0; i < s->program.num_outputs; i++) {
        tc_value *output = run->values + s->program.outputs[i];
        output->rows = (tc_sequence){y, 0, (ptrdiff_t)y_bytes, NULL};
        y = (char *)y + output->size * output->itemsize;
    }
    run->batch = count;
    run->is_odd_call = !run->is_odd_call;
    return tc_run_chunk(NULL, run, 0, run->num_operations, 0, &s->room);
}

tc_status tc_stream_reset(tc_stream *s, size_t count, const size_t *slots) {
    if (!s || !choose(s, count, slots))
        return TC_INVALID_ARGUMENT;
    const tc_run *run = &s->program.run;
    for (size_t leaf = 0; leaf < run->num_carried; leaf++)
        for (size_t i = 0, bytes = run->carried[leaf].bytes; i < count; i++)
            memset(run->carried[leaf].after + (size_t)s->slots[i] * bytes, 0, bytes);
    return TC_OK;
}

void tc_stream_close(tc_stream *s) {
    if (!s)
        return;
    for (size_t leaf = 0; leaf < s->program.run.num_carried; leaf++)
        free(s->program.run.carried[leaf].after);
    tc_free_program(&s->program);
    tc_free_room(&s->room);
    free(s->workspace);
    free(s->slots);
    free(s->seen);
    free(s);
}
