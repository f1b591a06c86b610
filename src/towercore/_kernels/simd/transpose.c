/* Transposing copies. A tile is transposed in registers and gathered in a buffer, so that both
 * arrays are touched in runs of whole lines: with strides that are powers of two, lines that were
 * used piecemeal would evict each other. */
#include <stdlib.h>

#include "move.h"

/* A tile fills this much of each row of the destination. */
#define PASS_BYTES 256
/* The source is fetched about this far ahead of its use. */
#define FETCH_BYTES 4096
#define MAX_FETCH_COLS 32
/* This holds the smallest band: as many rows as a cache line has elements, each of half a pass. A
 * larger buffer comes from the heap, if that has room. */
#define STACK_BYTES (TC_LINE_BYTES * (PASS_BYTES / 2 + TC_LINE_BYTES + sizeof(char *)))

/* Counts through a group of axes, and keeps the offset on the side where they are scattered. */
typedef struct cursor {
    const tc_axis *axes;
    int count;
    bool in_dst;
    ptrdiff_t offset, index[TC_MAX_GROUPED_AXES];
} cursor;

TC_INLINE ptrdiff_t stride_of(const cursor *c, int d) {
    return c->in_dst ? c->axes[d].dst : c->axes[d].src;
}

TC_INLINE cursor cursor_at(const tc_span_of_axes *span, bool in_dst) {
    cursor c = {span->axes, span->num_axes, in_dst, 0, {0}};
    ptrdiff_t position = (ptrdiff_t)span->first;
    for (int d = 0; position; position /= c.axes[d++].extent) {
        c.index[d] = position % c.axes[d].extent;
        c.offset += c.index[d] * stride_of(&c, d);
    }
    return c;
}

TC_INLINE ptrdiff_t advance(cursor *c) {
    const ptrdiff_t offset = c->offset;
    for (int d = 0; d < c->count; c->index[d++] = 0) {
        c->offset += stride_of(c, d);
        if (++c->index[d] < c->axes[d].extent)
            break;
        c->offset -= c->index[d] * stride_of(c, d);
    }
    return offset;
}

/* Some rows of the destination, which are written together in passes of `pass_cols` columns. The
 * buffer holds one pass. Its rows are `pitch` bytes apart, and each starts with a spare line. */
typedef struct band {
    const tc_transposition *t;
    size_t rows, pass_cols, pitch;
    char *buffer;
    char **dst;
} band;

TC_INLINE void gather_sized(const band *b, const char *const *src, size_t cols, size_t lead,
                            const size_t size) {
    const size_t side = QUAD_BYTES / size, bytes = b->rows * size, pitch = b->pitch;
    for (size_t col = 0; col < cols; col += side) {
        char *dst = b->buffer + TC_LINE_BYTES + col * size;
        for (size_t at = 0; bytes < TC_VECTOR_BYTES && at < bytes; at += QUAD_BYTES) {
            const size_t start = TC_MIN(at, bytes - QUAD_BYTES);
            turn(dst + start / size * pitch, (ptrdiff_t)pitch, src + col, start, size, false);
        }
        for (size_t at = 0; bytes >= TC_VECTOR_BYTES && at < bytes; at += TC_VECTOR_BYTES) {
            /* The last vector overlaps the one before it. */
            const size_t start = TC_MIN(at, bytes - TC_VECTOR_BYTES);
            for (size_t i = 0; lead && at % TC_LINE_BYTES == 0 && i < side; i++)
                __builtin_prefetch(src[col + lead + i] + at, 0, 2);
            turn(dst + start / size * pitch, (ptrdiff_t)pitch, src + col, start, size, true);
        }
        for (size_t i = 0; lead && i < side; i++)
            __builtin_prefetch(src[col + lead + i] + bytes - 1, 0, 2);
    }
}

/* Fills the buffer. Meanwhile it fetches the columns that are `lead` further on in `src`. */
static void gather(const band *b, const char *const *src, size_t cols, size_t lead) {
    const size_t size = b->t->size;
    const ptrdiff_t step = b->t->rows.axes->src;
    const bool in_quads = step == (ptrdiff_t)size && b->rows * size >= QUAD_BYTES;
    if (in_quads && size == 1) {
        gather_sized(b, src, cols, lead, 1);
    } else if (in_quads && size == 2) {
        gather_sized(b, src, cols, lead, 2);
    } else if (in_quads && size == 4) {
        gather_sized(b, src, cols, lead, 4);
    } else if (in_quads && size == 8) {
        gather_sized(b, src, cols, lead, 8);
    } else {
        const ptrdiff_t jump = TC_MAX(1, TC_LINE_BYTES / TC_MAX(1, tc_abs(step)));
        for (size_t col = 0; col < cols; col++) {
            for (ptrdiff_t row = 0; lead && row < (ptrdiff_t)b->rows; row += jump)
                __builtin_prefetch(src[col + lead] + row * step, 0, 2);
            tc_move(b->buffer + TC_LINE_BYTES + col * size, (ptrdiff_t)b->pitch, src[col], step,
                    b->rows, size);
        }
    }
}

/* Streams the whole lines of each row. The end of a pass moves to the spare line, where it joins
 * the start of the next. Only the two ends of a row get ordinary stores. */
static void stream_rows(const band *b, size_t done, size_t bytes, bool is_last) {
    for (size_t row = 0; row < b->rows; row++) {
        char *dst = b->dst[row] + done, *from = b->buffer + row * b->pitch + TC_LINE_BYTES;
        if ((!done || is_last) && row + 4 < b->rows) {
            const char *end = b->dst[row + 4] + (done ? done + bytes : 0);
            if ((uintptr_t)end % TC_LINE_BYTES)
                __builtin_prefetch(end, 1);
        }
        ptrdiff_t at = -(ptrdiff_t)((uintptr_t)dst % TC_LINE_BYTES);
        if (!done && at) {
            at = TC_MIN(at + TC_LINE_BYTES, (ptrdiff_t)bytes);
            memcpy(dst, from, (size_t)at);
        }
        for (; at + TC_LINE_BYTES <= (ptrdiff_t)bytes; at += TC_LINE_BYTES)
            tc_bypass_line(dst + at, from + at);
        if (is_last)
            memcpy(dst + at, from + at, (size_t)((ptrdiff_t)bytes - at));
        else if (at < (ptrdiff_t)bytes)
            memcpy(from - TC_LINE_BYTES, from + bytes - TC_LINE_BYTES, TC_LINE_BYTES);
    }
}

static void write_rows(const band *b, size_t done, size_t cols) {
    const size_t size = b->t->size, bytes = cols * size;
    const ptrdiff_t step = b->t->cols.axes->dst, offset = (ptrdiff_t)done * step;
    for (size_t row = 0; row < b->rows; row++) {
        char *dst = b->dst[row] + offset;
        const char *from = b->buffer + row * b->pitch + TC_LINE_BYTES;
        if (step != (ptrdiff_t)size) {
            tc_move(dst, step, from, (ptrdiff_t)size, cols, size);
            continue;
        }
        for (size_t at = 0; row + 8 < b->rows && at < bytes; at += TC_LINE_BYTES)
            __builtin_prefetch(b->dst[row + 8] + offset + at, 1);
        tc_move(dst, 0, from, 0, 1, bytes);
    }
}

static void run_band(const band *b, const char *start) {
    const tc_transposition *t = b->t;
    const size_t size = t->size, count = t->cols.count;
    const size_t lead = count * b->rows * size <= FETCH_BYTES
                            ? 0
                            : TC_MIN(MAX_FETCH_COLS, tc_ceil_div(FETCH_BYTES, b->rows * size));
    const bool stream =
        t->stream && t->cols.axes->dst == (ptrdiff_t)size && count * size >= 2 * PASS_BYTES;
    const char *src[PASS_BYTES + QUAD_BYTES + MAX_FETCH_COLS];
    cursor next = cursor_at(&t->cols, false);
    size_t listed = 0; /* how many columns from `col` on are in `src` */
    for (size_t col = 0; col < count; col += b->pass_cols) {
        const size_t cols = TC_MIN(b->pass_cols, count - col);
        /* Past the end, the last column is read again, and those values are never stored. */
        for (; listed < cols + lead + QUAD_BYTES / size; listed++)
            src[listed] = col + listed < count ? start + advance(&next) : src[listed - 1];
        gather(b, src, cols, lead);
        if (stream)
            stream_rows(b, col * size, cols * size, col + cols == count);
        else
            write_rows(b, col, cols);
        listed -= cols;
        memmove(src, src + cols, listed * sizeof *src);
    }
}

/* Sizes a band's rows, and returns the bytes of its buffer and its list of rows. */
static size_t measure(band *b, size_t height, size_t pass_bytes) {
    b->pass_cols = pass_bytes / b->t->size;
    const size_t width = TC_MIN(b->t->cols.count, b->pass_cols) * b->t->size;
    /* An odd number of lines, so that the rows fall in different cache sets. */
    b->pitch = ((tc_ceil_div(width, TC_LINE_BYTES) + 1) | 1) * TC_LINE_BYTES;
    return tc_ceil_div(height * (b->pitch + sizeof *b->dst), TC_LINE_BYTES) * TC_LINE_BYTES;
}

void TC_FOR_ISA(tc_transposing)(const tc_transposition *t) {
    _Alignas(TC_LINE_BYTES) char nearby[STACK_BYTES];
    const size_t least = tc_ceil_div(TC_LINE_BYTES, t->size);
    size_t height = TC_MAX(least, TC_MIN(t->rows.count, tc_band_rows(t->size)));
    band b = {.t = t};
    const size_t bytes = measure(&b, height, PASS_BYTES);
    char *heap = bytes > sizeof nearby ? aligned_alloc(TC_LINE_BYTES, bytes) : NULL;
    if (bytes > sizeof nearby && !heap)
        measure(&b, height = least, PASS_BYTES / 2);
    b.buffer = heap ? heap : nearby;
    b.dst = (char **)(b.buffer + height * b.pitch);
    cursor next = cursor_at(&t->rows, true);
    for (size_t row = 0; row < t->rows.count; row += height) {
        b.rows = TC_MIN(height, t->rows.count - row);
        for (size_t i = 0; i < b.rows; i++)
            b.dst[i] = t->dst + advance(&next) + (ptrdiff_t)t->cols.first * t->cols.axes->dst;
        run_band(&b, t->src + (ptrdiff_t)(t->rows.first + row) * t->rows.axes->src);
    }
    free(heap);
}
