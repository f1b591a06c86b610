/* Simplifies a strided copy's axes, and runs it as a transposition or as 2-D blocks. */
#include "strided.h"

#include <string.h>

/* A transposition with a shorter side is not worth its buffer, and is copied as blocks. So is one
 * with a contiguous side of exactly this length, which a block splits or joins with shuffles. */
#define MIN_TRANSPOSED_SIDE 8
/* Threads share out a transposition in tiles of one band by about this many bytes. */
#define TILE_ROW_BYTES 2048

/* Lists the axes in the order of the destination's memory, and merges those that continue each
 * other on both sides. One at least is left. */
static void simplify(tc_strided *c, tc_block *block) {
    tc_axis *axes = c->axes;
    int count = 0, merged = 0;
    for (int d = 0; d < c->ndim; d++) {
        tc_axis next = axes[d];
        next.src = c->src ? next.src : next.dst;
        if (next.extent == 1)
            continue;
        if (next.dst < 0) {
            block->dst += (next.extent - 1) * next.dst;
            block->src += (next.extent - 1) * next.src;
            next = (tc_axis){next.extent, -next.dst, -next.src};
        }
        int at = count++;
        for (; at > 0 && axes[at - 1].dst < next.dst; at--)
            axes[at] = axes[at - 1];
        axes[at] = next;
    }
    if (!count)
        axes[0] = (tc_axis){1, (ptrdiff_t)c->itemsize, (ptrdiff_t)c->itemsize};
    for (int d = 1; d < count; d++) {
        tc_axis *outer = &axes[merged], inner = axes[d];
        if (outer->dst == inner.extent * inner.dst && outer->src == inner.extent * inner.src)
            *outer = (tc_axis){outer->extent * inner.extent, inner.dst, inner.src};
        else
            axes[++merged] = inner;
    }
    c->ndim = merged + 1;
}

/* Axes that continue each other on one side of a copy, fastest first. */
typedef struct group {
    tc_axis axes[TC_MAX_GROUPED_AXES];
    int count;
    size_t extent;
} group;

static void join(group *g, const tc_strided *c, int d, uint64_t *taken) {
    g->axes[g->count++] = c->axes[d];
    g->extent *= (size_t)c->axes[d].extent;
    *taken |= (uint64_t)1 << d;
}

/* Adds a free axis that continues the group in the source or the destination, if there is one. */
static bool grow(group *g, bool in_src, const tc_strided *c, uint64_t *taken) {
    const ptrdiff_t step = (ptrdiff_t)g->extent * (in_src ? g->axes->src : g->axes->dst);
    for (int d = 0; d < c->ndim && g->count < TC_MAX_GROUPED_AXES; d++) {
        if (!(*taken >> d & 1) && (in_src ? c->axes[d].src : c->axes[d].dst) == step) {
            join(g, c, d, taken);
            return true;
        }
    }
    return false;
}

/* Whether the copy is a transposition: of `rows`, along which the source runs, and `cols`, along
 * which the destination does. `taken` gets a bit for each of their axes. */
static bool find_groups(const tc_strided *c, int ndim, group *rows, group *cols, uint64_t *taken) {
    int fastest = ndim - 1;
    for (int d = ndim - 2; d >= 0; d--)
        if (c->axes[d].src && tc_abs(c->axes[d].src) < tc_abs(c->axes[fastest].src))
            fastest = d;
    if (fastest == ndim - 1)
        return false;
    join(rows, c, fastest, taken);
    join(cols, c, ndim - 1, taken);
    /* The shorter side has the first pick of each axis. */
    while (rows->extent < cols->extent ? grow(rows, true, c, taken) || grow(cols, false, c, taken)
                                       : grow(cols, false, c, taken) || grow(rows, true, c, taken))
        continue;
    const bool splits = cols->axes->src == MIN_TRANSPOSED_SIDE * rows->axes->src;
    const bool joins = rows->axes->dst == MIN_TRANSPOSED_SIDE * cols->axes->dst;
    return rows->extent >= MIN_TRANSPOSED_SIDE + (size_t)splits &&
           cols->extent >= MIN_TRANSPOSED_SIDE + (size_t)joins;
}

/* Returns false, with nothing done, if the copy is better done by blocks. */
static bool transpose(const tc_strided *c, const tc_block *block, size_t begin, size_t end,
                      size_t total) {
    size_t size = c->itemsize, outer = 1;
    int ndim = c->ndim;
    uint64_t taken = 0;
    if (c->axes[ndim - 1].dst == (ptrdiff_t)size && c->axes[ndim - 1].src == (ptrdiff_t)size) {
        size *= (size_t)c->axes[--ndim].extent;
        taken = (uint64_t)1 << ndim;
    }
    if (!c->src || c->swap_bytes || size >= TC_LINE_BYTES || ndim < 2 ||
        (ndim == 2 &&
         (size_t)(c->axes[0].extent * c->axes[1].extent) * size <= TC_SMALL_BLOCK_BYTES))
        return false;
    group rows = {.extent = 1}, cols = {.extent = 1};
    if (!find_groups(c, ndim, &rows, &cols, &taken))
        return false;
    for (int d = 0; d < ndim; d++)
        outer *= taken >> d & 1 ? 1 : (size_t)c->axes[d].extent;
    const size_t height = tc_band_rows(size), down = tc_ceil_div(rows.extent, height);
    const size_t across = tc_ceil_div(cols.extent * size, TILE_ROW_BYTES),
                 num_tiles = outer * down * across;
    const size_t last = tc_slice_at(end, total, num_tiles);
    for (size_t tile = tc_slice_at(begin, total, num_tiles), tiles; tile < last; tile += tiles) {
        const size_t col = tc_share_start(cols.extent, tile % across, across),
                     row = tile / across % down * height;
        tiles = TC_MIN(across - tile % across, last - tile);
        const size_t end_col = tc_share_start(cols.extent, tile % across + tiles, across);
        tc_transposition t = {block->dst,
                              block->src,
                              size,
                              {rows.axes, rows.count, row, TC_MIN(height, rows.extent - row)},
                              {cols.axes, cols.count, col, end_col - col},
                              c->stream};
        ptrdiff_t rest = (ptrdiff_t)(tile / across / down);
        for (int d = ndim - 1; rest; d--) {
            if (!(taken >> d & 1)) {
                t.dst += rest % c->axes[d].extent * c->axes[d].dst;
                t.src += rest % c->axes[d].extent * c->axes[d].src;
                rest /= c->axes[d].extent;
            }
        }
        (t.stream ? tc_active->wide_transpose : tc_active->copy->transpose)(&t);
    }
    return true;
}

/* Narrows a copy to a fraction of itself, by cutting the outermost long dimension. */
static bool cut(tc_block *block, tc_axis *dims, int ndim, size_t begin, size_t end, size_t total) {
    tc_axis *chosen = dims;
    for (int d = 1; d < ndim && chosen->extent < 64; d++)
        if (dims[d].extent > chosen->extent)
            chosen = dims + d;
    ptrdiff_t first = (ptrdiff_t)tc_slice_at(begin, total, (size_t)chosen->extent);
    block->dst += first * chosen->dst;
    block->src += first * chosen->src;
    chosen->extent = (ptrdiff_t)tc_slice_at(end, total, (size_t)chosen->extent) - first;
    return chosen->extent > 0;
}

/* A block's rows run along the source's fastest dimension if that is not its columns, which makes
 * it a transpose. Failing that, along the next dimension out, unless the block would be tiny. */
static int choose_rows(const tc_axis *dims, int ndim, const tc_block *block) {
    int fastest = ndim - 1, longest = ndim - 1;
    for (int d = ndim - 2; d >= 0; d--) {
        if (dims[d].src && tc_abs(dims[d].src) < tc_abs(dims[fastest].src))
            fastest = d;
        if (dims[d].extent > dims[longest].extent)
            longest = d;
    }
    if (dims[fastest].src && tc_abs(dims[fastest].src) < tc_abs(block->src_col))
        return fastest;
    return (size_t)dims[ndim - 1].extent * block->cols * block->size < 128 ? longest : ndim - 1;
}

static void zero_block(const tc_block *b) {
    for (ptrdiff_t i = 0; i < (ptrdiff_t)b->rows; i++)
        for (ptrdiff_t j = 0; j < (ptrdiff_t)b->cols; j++)
            memset(b->dst + i * b->dst_row + j * b->dst_col, 0, b->size);
}

void tc_copy_strided(tc_strided *c, size_t begin, size_t end, size_t total) {
    tc_block block = {.dst = c->dst,
                      .src = c->src ? c->src : c->dst,
                      .rows = 1,
                      .cols = 1,
                      .size = c->itemsize,
                      .swap_bytes = c->swap_bytes,
                      .stream = c->stream};
    simplify(c, &block);
    if (transpose(c, &block, begin, end, total))
        return;
    tc_axis *dims = c->axes;
    int ndim = c->ndim;
    if (end - begin < total && !cut(&block, dims, ndim, begin, end, total))
        return;
    if (dims[ndim - 1].dst == (ptrdiff_t)block.size && dims[ndim - 1].src == (ptrdiff_t)block.size)
        block.size *= (size_t)dims[--ndim].extent;
    if (ndim) {
        tc_axis cols = dims[--ndim];
        block.cols = (size_t)cols.extent;
        block.dst_col = cols.dst;
        block.src_col = cols.src;
    }
    if (ndim) {
        int rows = choose_rows(dims, ndim, &block);
        block.rows = (size_t)dims[rows].extent;
        block.dst_row = dims[rows].dst;
        block.src_row = dims[rows].src;
        memmove(dims + rows, dims + rows + 1, (size_t)(--ndim - rows) * sizeof *dims);
    }
    ptrdiff_t index[TC_MAX_DIMS];
    memset(index, 0, (size_t)ndim * sizeof *index);
    for (;;) {
        (c->src ? tc_active->copy->block : zero_block)(&block);
        int d = ndim - 1;
        for (; d >= 0 && index[d] + 1 == dims[d].extent; index[d--] = 0) {
            block.dst -= index[d] * dims[d].dst;
            block.src -= index[d] * dims[d].src;
        }
        if (d < 0)
            return;
        index[d]++;
        block.dst += dims[d].dst;
        block.src += dims[d].src;
    }
}
