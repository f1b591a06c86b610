/* Gathers, scatters, adds and sorts rows, for `route` and for plans of ghosts. */
#include "rows.h"

#include <string.h>

/* The hardware cannot predict where listed rows are, so they are prefetched this far ahead. */
#define ROWS_AHEAD 32
/* Neighbouring rows mostly go to one tower, so they are first examined this many at a time. */
#define STRETCH 16

/* A row is made of contiguous pieces of one size. Usually it is a single piece. */
typedef struct row_pieces {
    const tc_array *a;
    ptrdiff_t strides[TC_MAX_DIMS];
    int end;      /* The axes from 1 to end - 1 count the pieces. */
    size_t bytes; /* the size of a piece */
} row_pieces;

static void find_pieces(row_pieces *r, const tc_array *a) {
    tc_fill_strides(r->strides, a->strides, a->ndim, a->shape, (ptrdiff_t)a->itemsize);
    r->a = a, r->end = a->ndim, r->bytes = a->itemsize;
    while (r->end > 1 &&
           (a->shape[r->end - 1] == 1 || r->strides[r->end - 1] == (ptrdiff_t)r->bytes))
        r->bytes *= (size_t)a->shape[--r->end];
}

/* The address of piece `number` of row 0. */
static char *piece_at(const row_pieces *r, size_t number) {
    char *data = r->a->data;
    for (int d = r->end - 1; d > 0; number /= (size_t)r->a->shape[d--])
        data += (ptrdiff_t)(number % (size_t)r->a->shape[d]) * r->strides[d];
    return data;
}

/* Reverses the bytes of each `unit`, unless that is 0. */
static void swap_in_place(char *flat, size_t bytes, int unit) {
    for (char *at = flat; unit && at < flat + bytes; at += unit) {
        for (int i = 0; i < unit / 2; i++) {
            const char byte = at[i];
            at[i] = at[unit - 1 - i], at[unit - 1 - i] = byte;
        }
    }
}

static inline __attribute__((always_inline)) void copy_piece(char *data, ptrdiff_t stride,
                                                             const ptrdiff_t *rows, size_t count,
                                                             char *flat, size_t row_bytes,
                                                             size_t bytes, bool reading) {
    for (size_t i = 0; i < count; i++, flat += row_bytes) {
        char *row = data + rows[i] * stride;
        if (i + ROWS_AHEAD < count)
            __builtin_prefetch(data + rows[i + ROWS_AHEAD] * stride);
        memcpy(reading ? flat : row, reading ? row : flat, bytes);
    }
}

/* Small pieces get a loop with a constant size, so that the compiler inlines memcpy. */
static inline __attribute__((always_inline)) void
copy_rows(const tc_array *a, const ptrdiff_t *rows, size_t count, char *flat, bool reading) {
    const size_t row_bytes = tc_row_bytes(a);
    row_pieces r;
    find_pieces(&r, a);
    for (size_t at = 0; count && at < row_bytes; at += r.bytes) {
        char *data = piece_at(&r, at / r.bytes);
#define COPY(bytes)                                                                                \
    copy_piece(data, r.strides[0], rows, count, flat + at, row_bytes, bytes, reading)
        switch (r.bytes) {
        case 1:
            COPY(1);
            break;
        case 2:
            COPY(2);
            break;
        case 4:
            COPY(4);
            break;
        case 8:
            COPY(8);
            break;
        case 12:
            COPY(12);
            break;
        case 16:
            COPY(16);
            break;
        case 24:
            COPY(24);
            break;
        case 32:
            COPY(32);
            break;
        default:
            COPY(r.bytes);
        }
    }
}

void tc_read_rows(const tc_array *a, const ptrdiff_t *rows, size_t count, char *flat) {
    copy_rows(a, rows, count, flat, true);
    swap_in_place(flat, count * tc_row_bytes(a), a->swap_bytes);
}

void tc_write_rows(const tc_array *a, const ptrdiff_t *rows, size_t count, char *flat) {
    swap_in_place(flat, count * tc_row_bytes(a), a->swap_bytes);
    copy_rows(a, rows, count, flat, false);
}

/* Rows in ascending order are mostly consecutive, and each such stretch takes a single copy. */
static void read_ascending_rows(const tc_array *a, const ptrdiff_t *rows, size_t count,
                                char *flat) {
    const size_t row_bytes = tc_row_bytes(a);
    size_t done = 0;
    for (size_t at = 0, end; !a->strides && !a->swap_bytes && at + STRETCH <= count; at = end) {
        for (end = at; end + STRETCH <= count &&
                       rows[end + STRETCH - 1] - rows[at] == (ptrdiff_t)(end + STRETCH - 1 - at);)
            end += STRETCH;
        if (end == at) {
            end += STRETCH;
            continue;
        }
        while (end < count && rows[end] == rows[end - 1] + 1)
            end++;
        if (done < at)
            tc_read_rows(a, rows + done, at - done, flat + done * row_bytes);
        tc_active->copy->run(flat + at * row_bytes, (char *)a->data + (size_t)rows[at] * row_bytes,
                             (end - at) * row_bytes, false);
        done = end;
    }
    tc_read_rows(a, rows + done, count - done, flat + done * row_bytes);
}

static void read_chunk(const void *reads, size_t chunk, int share) {
    const tc_row_read *r = (const tc_row_read *)reads + chunk;
    ptrdiff_t strides[TC_MAX_DIMS];
    const tc_array a = tc_array_at(r->layout, r->leaf, r->site, strides);
    read_ascending_rows(&a, r->rows, r->count, r->flat);
    (void)share;
}

void tc_read_all_rows(const tc_team *team, const tc_row_read *reads, size_t count) {
    size_t bytes = 0;
    for (const tc_row_read *r = reads; r < reads + count; r++) {
        const size_t leaf_bytes =
            (size_t)r->layout->ends[r->leaf] - tc_start_of(r->layout, r->leaf);
        bytes += leaf_bytes / (size_t)r->layout->shapes[r->layout->shape_at[r->leaf]] * r->count;
    }
    tc_run_chunks(tc_share_out(team, bytes, tc_tuning.bytes_per_thread), count, read_chunk, reads);
}

/* Neither the rows nor the message need be aligned, so the sums are made in aligned buffers of this
 * size. */
#define BATCH_BYTES 1024

void tc_add_to_rows(const tc_array *a, tc_dtype dtype, const ptrdiff_t *rows, size_t count,
                    const char *flat) {
    _Alignas(TC_LINE_BYTES) char sums[BATCH_BYTES], old[BATCH_BYTES], terms[BATCH_BYTES];
    const tc_reduce_loops *loops = tc_active->reduce + dtype;
    const size_t row_bytes = tc_row_bytes(a);
    row_pieces r;
    find_pieces(&r, a);
    for (size_t at = 0, bytes; count && at < row_bytes; at += bytes) {
        bytes = TC_MIN(r.bytes - at % r.bytes, BATCH_BYTES);
        const ptrdiff_t length = (ptrdiff_t)(bytes / a->itemsize);
        const tc_array part = {piece_at(&r, at / r.bytes) + at % r.bytes,
                               (ptrdiff_t[]){a->shape[0], length},
                               (ptrdiff_t[]){r.strides[0], (ptrdiff_t)a->itemsize},
                               a->itemsize,
                               2,
                               a->swap_bytes};
        /* Rows in ascending order are distinct, and so can be added at once. */
        for (size_t first = 0, n; first < count; first += n) {
            for (n = 1; first + n < count && (n + 1) * bytes <= BATCH_BYTES &&
                        rows[first + n] > rows[first + n - 1];)
                n++;
            for (size_t i = 0; i < n; i++)
                memcpy(terms + i * bytes, flat + (first + i) * row_bytes + at, bytes);
            tc_read_rows(&part, rows + first, n, old);
            if (dtype == TC_BOOL)
                loops->max(sums, old, terms, n * (size_t)length);
            else /* The half types have `add_twice`, but no `add`. */
                loops->add_twice(sums, sums, old, terms, n * (size_t)length);
            tc_write_rows(&part, rows + first, n, sums);
        }
    }
}

/* Writes the key of `row`. Returns STRETCH if a whole stretch from there has that key, or else 1.
 */
static size_t stretch_at(const int64_t *keys, size_t row, size_t count, uint64_t *key) {
    const int64_t first = ((const volatile int64_t *)keys)[row];
    int64_t differs = row % STRETCH || row + STRETCH > count;
    if (!differs)
        for (size_t i = 0; i < STRETCH; i++)
            differs |= keys[row + i] ^ first;
    *key = (uint64_t)first;
    return differs ? 1 : STRETCH;
}

size_t tc_sort_rows(const int64_t *keys, size_t count, size_t num_keys, ptrdiff_t *rows,
                    ptrdiff_t *starts, ptrdiff_t *cursors) {
    uint64_t key;
    memset(starts, 0, (num_keys + 1) * sizeof *starts);
    for (size_t row = 0, length; row < count; row += length) {
        length = stretch_at(keys, row, count, &key);
        if (key >= num_keys)
            return row;
        starts[key + 1] += (ptrdiff_t)length;
    }
    for (size_t number = 0; number < num_keys; number++)
        starts[number + 1] += cursors[number] = starts[number];
    for (size_t row = 0, length; row < count; row += length) {
        length = stretch_at(keys, row, count, &key);
        if (key >= num_keys || cursors[key] + (ptrdiff_t)length > starts[key + 1])
            return row;
        ptrdiff_t *place = rows + cursors[key];
        cursors[key] += (ptrdiff_t)length, *place = (ptrdiff_t)row;
        for (size_t i = 0; length > 1 && i < STRETCH; i++)
            place[i] = (ptrdiff_t)(row + i);
    }
    return count;
}
