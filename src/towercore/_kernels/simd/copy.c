/* Loops that move bytes: runs, strided blocks and narrow columns. */
#include "move.h"

#define MAX_SHUFFLED_PARTS 8
/* Small enough that reads and streaming stores alternate within the reach of the prefetcher. */
#define SPOOL_BYTES 2048
#define PREFETCH_BYTES 2048

typedef struct shuffles {
    void (*split)(char *const *parts, char *whole, size_t n, size_t count);
    void (*join)(char *const *parts, char *whole, size_t n, size_t count);
    void (*move)(char *dst, ptrdiff_t dst_step, const char *src, ptrdiff_t src_step, size_t n);
} shuffles;

#define BITS 8
#include "shuffles_typed.h"
#define BITS 16
#include "shuffles_typed.h"
#define BITS 32
#include "shuffles_typed.h"
#define BITS 64
#include "shuffles_typed.h"

static const shuffles *shuffles_for(size_t size) {
    static const shuffles *const by_size[] = {
        [1] = &shuffles_8, [2] = &shuffles_16, [4] = &shuffles_32, [8] = &shuffles_64};
    return size <= 8 ? by_size[size] : NULL;
}

static bool can_shuffle(size_t size, size_t num_parts) {
    return shuffles_for(size) && ((num_parts >= 2 && num_parts <= 4) || num_parts == 8);
}

TC_INLINE void prefetch(const char *start, size_t offset, size_t bytes) {
    for (size_t i = 0; i < bytes; i += TC_LINE_BYTES)
        __builtin_prefetch(tc_ahead(start, (ptrdiff_t)(offset + i)));
}

/* Copies whole cache lines with streaming stores. Partial lines get only ordinary stores, since a
 * line that is written both ways is flushed twice. */
static void stream_run(char *dst, const char *src, size_t bytes) {
    size_t done = TC_MIN(bytes, -(uintptr_t)dst % TC_LINE_BYTES);
    if (done)
        memcpy(dst, src, done);
    for (; done + TC_LINE_BYTES <= bytes; done += TC_LINE_BYTES)
        tc_bypass_line(dst + done, src + done);
    if (done < bytes)
        memcpy(dst + done, src + done, bytes - done);
}

static void copy_run(char *dst, const char *src, size_t bytes, bool stream) {
    if (stream && bytes >= TC_NARROW_BYTES)
        stream_run(dst, src, bytes);
    else if (bytes >= TC_NARROW_BYTES && ((uintptr_t)dst - (uintptr_t)src - 1) % 4096 < 63)
        /* memcpy may use `rep movsb`, which on Zen 3 is many times slower if `dst` is just ahead of
         * `src` within a page, as it is for large arrays allocated one after the other. */
        tc_move(dst, 0, src, 0, 1, bytes);
    else
        memcpy(dst, src, bytes);
}

/* Collects small writes to consecutive addresses in the cache, and streams them as whole lines. */
typedef struct spool {
    char *dst, *buffer; /* the buffer has two lines to spare */
    size_t held;
} spool;

TC_INLINE char *spool_room(const spool *s) { return s->buffer + s->held; }

static void spool_commit(spool *s, size_t bytes) {
    size_t total = s->held + bytes;
    s->held = TC_MIN(total, ((uintptr_t)s->dst + total) % TC_LINE_BYTES);
    size_t ready = total - s->held;
    stream_run(s->dst, s->buffer, ready);
    s->dst += ready;
    char rest[TC_LINE_BYTES];
    memcpy(rest, s->buffer + ready, sizeof rest);
    memcpy(s->buffer, rest, sizeof rest);
}

static void spool_finish(const spool *s) { memcpy(s->dst, s->buffer, s->held); }

/* Copies each element as pieces of a constant size, of which the last may overlap the others. */
TC_INLINE void move_pieces(char *dst, ptrdiff_t dst_step, const char *src, ptrdiff_t src_step,
                           size_t n, size_t size, size_t piece, bool many) {
    for (ptrdiff_t i = 0; i < (ptrdiff_t)n; i++) {
        char *to = dst + i * dst_step;
        const char *from = src + i * src_step;
        memcpy(to, from, piece);
        for (size_t at = piece; many && at + piece < size; at += piece)
            *(tc_bytes *)(to + at) = *(const tc_bytes *)(from + at);
        memcpy(to + size - piece, from + size - piece, piece);
    }
}

void tc_move(char *dst, ptrdiff_t dst_step, const char *src, ptrdiff_t src_step, size_t n,
             size_t size) {
    if (shuffles_for(size))
        shuffles_for(size)->move(dst, dst_step, src, src_step, n);
    else if (size < 4)
        move_pieces(dst, dst_step, src, src_step, n, size, 2, false);
    else if (size < 8)
        move_pieces(dst, dst_step, src, src_step, n, size, 4, false);
    else if (size < 16)
        move_pieces(dst, dst_step, src, src_step, n, size, 8, false);
    else if (size == 16)
        move_pieces(dst, dst_step, src, src_step, n, 16, 16, false);
    else if (size <= 32)
        move_pieces(dst, dst_step, src, src_step, n, size, 16, false);
    else if (size <= TC_VECTOR_BYTES)
        move_pieces(dst, dst_step, src, src_step, n, size, TC_VECTOR_BYTES / 2, false);
    else if (size <= 2 * TC_VECTOR_BYTES)
        move_pieces(dst, dst_step, src, src_step, n, size, TC_VECTOR_BYTES, false);
    else
        move_pieces(dst, dst_step, src, src_step, n, size, TC_VECTOR_BYTES, true);
}

static void move_columns(const tc_columns *c, char *const *parts, char *whole, size_t rows,
                         bool splitting, bool shuffled) {
    if (shuffled) {
        const shuffles *s = shuffles_for(c->part_bytes[0]);
        (splitting ? s->split : s->join)(parts, whole, rows, c->num_parts);
        return;
    }
    for (size_t p = 0; p < c->num_parts; whole += c->part_bytes[p++]) {
        size_t size = c->part_bytes[p];
        if (size && splitting)
            tc_move(parts[p], (ptrdiff_t)size, whole, (ptrdiff_t)c->row_bytes, rows, size);
        else if (size)
            tc_move(whole, (ptrdiff_t)c->row_bytes, parts[p], (ptrdiff_t)size, rows, size);
    }
}

/* With many parts, take enough rows at a time to fill a few lines of each. */
static void many_columns(const tc_columns *c, bool splitting) {
    size_t step = TC_MAX(4, 4 * TC_LINE_BYTES * c->num_parts / c->row_bytes);
    for (size_t row = c->begin; row < c->end; row += step) {
        tc_columns one = *c;
        one.num_parts = 1;
        char *whole = c->whole + row * c->row_bytes;
        for (size_t p = 0; p < c->num_parts; whole += c->part_bytes[p++]) {
            char *part = c->parts[p] + row * c->part_bytes[p];
            one.part_bytes = c->part_bytes + p;
            move_columns(&one, &part, whole, TC_MIN(step, c->end - row), splitting, false);
        }
    }
}

/* With a wide part, each row of each part is a run of its own. */
static void wide_columns(const tc_columns *c, bool splitting) {
    char *whole = c->whole + c->begin * c->row_bytes;
    for (size_t row = c->begin; row < c->end; row++) {
        for (size_t p = 0; p < c->num_parts; whole += c->part_bytes[p++]) {
            char *part = c->parts[p] + row * c->part_bytes[p];
            copy_run(splitting ? part : whole, splitting ? whole : part, c->part_bytes[p],
                     c->stream);
        }
    }
}

/* One pass over the matrix, a block of rows at a time. */
static void columns(const tc_columns *c, bool splitting) {
    for (size_t p = 0; p < c->num_parts; p++) {
        if (c->part_bytes[p] >= TC_NARROW_BYTES) {
            wide_columns(c, splitting);
            return;
        }
    }
    if (c->num_parts > MAX_SHUFFLED_PARTS) {
        many_columns(c, splitting);
        return;
    }
    bool shuffled = can_shuffle(c->part_bytes[0], c->num_parts);
    for (size_t p = 1; p < c->num_parts; p++)
        shuffled &= c->part_bytes[p] == c->part_bytes[0];
    size_t step = TC_MAX(1, (c->stream ? 1 : 4) * SPOOL_BYTES / c->row_bytes);
    if (step > 32)
        step -= step % 32; /* whole vectors, so that the shuffles have no scalar tail */

    _Alignas(TC_LINE_BYTES) char buffer[MAX_SHUFFLED_PARTS * (TC_NARROW_BYTES + 2 * TC_LINE_BYTES)];
    spool spools[MAX_SHUFFLED_PARTS] = {{0}};
    size_t num_spools = !c->stream ? 0 : splitting ? c->num_parts : 1;
    const size_t *spool_bytes = splitting ? c->part_bytes : &c->row_bytes;
    for (size_t p = 0, used = 0; p < num_spools; p++) {
        char *dst = (splitting ? c->parts[p] : c->whole) + c->begin * spool_bytes[p];
        spools[p] = (spool){dst, buffer + used, 0};
        used += step * spool_bytes[p] + 2 * TC_LINE_BYTES;
    }
    for (size_t row = c->begin; row < c->end; row += step) {
        size_t rows = TC_MIN(step, c->end - row);
        char *whole = c->whole + row * c->row_bytes, *parts[MAX_SHUFFLED_PARTS];
        for (size_t p = 0; p < c->num_parts; p++)
            parts[p] = c->parts[p] + row * c->part_bytes[p];
        for (size_t p = 0; p < num_spools; p++)
            *(splitting ? &parts[p] : &whole) = spool_room(&spools[p]);
        if (c->stream && splitting)
            prefetch(whole, PREFETCH_BYTES, rows * c->row_bytes);
        move_columns(c, parts, whole, rows, splitting, shuffled);
        for (size_t p = 0; p < num_spools; p++)
            spool_commit(&spools[p], rows * spool_bytes[p]);
    }
    for (size_t p = 0; p < num_spools; p++)
        spool_finish(&spools[p]);
}

static void split(const tc_columns *c) { columns(c, true); }

static void join(const tc_columns *c) { columns(c, false); }

/* A transpose with one short side, such as an image's channels, is a split or a join. */
static bool transpose_narrow(const tc_block *b) {
    ptrdiff_t size = (ptrdiff_t)b->size;
    bool splitting = can_shuffle(b->size, b->rows) && b->src_col == (ptrdiff_t)b->rows * size;
    bool joining = can_shuffle(b->size, b->cols) && b->dst_row == (ptrdiff_t)b->cols * size;
    if (!splitting && !joining)
        return false;
    size_t count = splitting ? b->rows : b->cols, part_bytes[MAX_SHUFFLED_PARTS];
    char *parts[MAX_SHUFFLED_PARTS], *src = (char *)b->src;
    for (ptrdiff_t p = 0; p < (ptrdiff_t)count; p++) {
        parts[p] = splitting ? b->dst + p * b->dst_row : src + p * b->src_col;
        part_bytes[p] = b->size;
    }
    tc_columns c = {splitting ? src : b->dst,      parts,    part_bytes, count, count * b->size, 0,
                    splitting ? b->cols : b->rows, b->stream};
    columns(&c, splitting);
    return true;
}

/* Transposes a block in squares, or returns false if its elements are not of `size` or it is too
 * small. The last square on each side overlaps the one before it. */
TC_INLINE bool transpose_sized(const tc_block *block, const size_t size) {
    const tc_block b = *block;
    const size_t side = QUAD_BYTES / size, height = TC_VECTOR_BYTES / size;
    if (b.size != size || b.rows < side || b.cols < side)
        return false;
    for (size_t next_col = 0; next_col < b.cols; next_col += side) {
        const size_t col = TC_MIN(next_col, b.cols - side);
        const char *src[QUAD_BYTES];
        TC_UNROLL
        for (size_t i = 0; i < side; i++)
            src[i] = b.src + (ptrdiff_t)(col + i) * b.src_col;
        char *dst = b.dst + col * size;
        size_t row = 0;
        for (; row + height <= b.rows; row += height)
            turn(dst + (ptrdiff_t)row * b.dst_row, b.dst_row, src, row * size, size, true);
        for (; row < b.rows; row += side) {
            const size_t start = TC_MIN(row, b.rows - side);
            turn(dst + (ptrdiff_t)start * b.dst_row, b.dst_row, src, start * size, size, false);
        }
    }
    return true;
}

/* A block that fits in L1 needs none of tc_transpose's buffering. */
static bool transpose_small(const tc_block *b) {
    return b->rows * b->cols * b->size <= TC_SMALL_BLOCK_BYTES &&
           (transpose_sized(b, 1) || transpose_sized(b, 2) || transpose_sized(b, 4) ||
            transpose_sized(b, 8));
}

TC_INLINE void reverse_unit(char *dst, const char *src, size_t unit) {
    if (unit == 2) {
        *(word_16 *)dst = __builtin_bswap16(*(const word_16 *)src);
    } else if (unit == 4) {
        *(word_32 *)dst = __builtin_bswap32(*(const word_32 *)src);
    } else if (unit == 8) {
        *(word_64 *)dst = __builtin_bswap64(*(const word_64 *)src);
    } else {
        for (size_t i = 0; i < unit; i++)
            dst[i] = src[unit - 1 - i];
    }
}

/* Copies a run, reversing the bytes of each unit. The common unit of 4 has a loop of its own. */
static void swap_run(char *restrict dst, const char *restrict src, size_t bytes, size_t unit) {
    for (size_t at = 0; unit == 4 && at < bytes; at += 4)
        reverse_unit(dst + at, src + at, 4);
    for (size_t at = 0; unit != 4 && at < bytes; at += unit)
        reverse_unit(dst + at, src + at, unit);
}

static void copy_row(const tc_block *b, char *dst, const char *src) {
    if (b->swap_bytes || b->size >= TC_NARROW_BYTES) {
        for (ptrdiff_t j = 0; j < (ptrdiff_t)b->cols; j++) {
            if (b->swap_bytes)
                swap_run(dst + j * b->dst_col, src + j * b->src_col, b->size,
                         (size_t)b->swap_bytes);
            else
                copy_run(dst + j * b->dst_col, src + j * b->src_col, b->size, b->stream);
        }
    } else if (b->stream && b->dst_col == (ptrdiff_t)b->size && b->cols * b->size >= SPOOL_BYTES) {
        _Alignas(TC_LINE_BYTES) char buffer[SPOOL_BYTES + 2 * TC_LINE_BYTES];
        spool s = {dst, buffer, 0};
        for (size_t col = 0, step = SPOOL_BYTES / b->size; col < b->cols; col += step) {
            size_t n = TC_MIN(step, b->cols - col);
            tc_move(spool_room(&s), b->dst_col, src + (ptrdiff_t)col * b->src_col, b->src_col, n,
                    b->size);
            spool_commit(&s, n * b->size);
        }
        spool_finish(&s);
    } else {
        tc_move(dst, b->dst_col, src, b->src_col, b->cols, b->size);
    }
}

static void copy_block(const tc_block *b) {
    const ptrdiff_t size = (ptrdiff_t)b->size;
    if (b->rows > 1 && !b->swap_bytes && size < TC_LINE_BYTES) {
        if (b->src_row == size && b->dst_col == size && (transpose_small(b) || transpose_narrow(b)))
            return;
        if (b->cols < 8 && b->rows > b->cols) {
            /* Rows this short would be all loop overhead, so go down the columns. */
            for (ptrdiff_t row = 0; row < (ptrdiff_t)b->rows; row += 128)
                for (ptrdiff_t j = 0; j < (ptrdiff_t)b->cols; j++)
                    tc_move(b->dst + row * b->dst_row + j * b->dst_col, b->dst_row,
                            b->src + row * b->src_row + j * b->src_col, b->src_row,
                            TC_MIN(128, b->rows - (size_t)row), b->size);
            return;
        }
    }
    for (ptrdiff_t i = 0; i < (ptrdiff_t)b->rows; i++)
        copy_row(b, b->dst + i * b->dst_row, b->src + i * b->src_row);
}

static void fence(void) { tc_bypass_fence(); }

const tc_copy_loops TC_FOR_ISA(tc_copy) = {copy_run, copy_block, tc_transpose, split, join, fence};
