#include "transfer.h"

#include <string.h>

#include "ranges.h"

typedef struct dim {
    ptrdiff_t extent, dst, src;
} dim;

typedef struct batch {
    const tc_transfer *transfers;
    size_t count;
    bool stream;
} batch;

/* Lists the dimensions in the order of the destination's memory, and merges those that continue
 * each other on both sides. Returns how many there are: one at least. */
static int simplify(const tc_transfer *t, tc_block *block, dim *dims) {
    ptrdiff_t dst[TC_MAX_DIMS], src[TC_MAX_DIMS];
    tc_fill_strides(dst, t->dst_strides, t->ndim, t->shape, t->dst_step);
    tc_fill_strides(src, t->src ? t->src_strides : dst, t->ndim, t->shape, t->src_step);
    int count = 0, merged = 0;
    for (int d = 0; d < t->ndim; d++) {
        dim next = {t->shape[d], dst[d], src[d]};
        if (next.extent == 1)
            continue;
        if (next.dst < 0) {
            block->dst += (next.extent - 1) * next.dst;
            block->src += (next.extent - 1) * next.src;
            next = (dim){next.extent, -next.dst, -next.src};
        }
        int at = count++;
        for (; at > 0 && dims[at - 1].dst < next.dst; at--)
            dims[at] = dims[at - 1];
        dims[at] = next;
    }
    if (!count)
        dims[0] = (dim){1, (ptrdiff_t)t->itemsize, (ptrdiff_t)t->itemsize};
    for (int d = 1; d < count; d++) {
        dim *outer = &dims[merged], inner = dims[d];
        if (outer->dst == inner.extent * inner.dst && outer->src == inner.extent * inner.src)
            *outer = (dim){outer->extent * inner.extent, inner.dst, inner.src};
        else
            dims[++merged] = inner;
    }
    return merged + 1;
}

/* Narrows a transfer to its bytes [begin, end), by cutting the outermost long dimension. */
static bool cut(tc_block *block, dim *dims, int ndim, size_t begin, size_t end, size_t bytes) {
    dim *chosen = dims;
    for (int d = 1; d < ndim && chosen->extent < 64; d++)
        if (dims[d].extent > chosen->extent)
            chosen = dims + d;
    ptrdiff_t first = (ptrdiff_t)tc_slice_at(begin, bytes, (size_t)chosen->extent);
    block->dst += first * chosen->dst;
    block->src += first * chosen->src;
    chosen->extent = (ptrdiff_t)tc_slice_at(end, bytes, (size_t)chosen->extent) - first;
    return chosen->extent > 0;
}

/* A block's rows run along the source's fastest dimension if that is not its columns, which makes
 * it a transpose. Failing that, along the next dimension out, unless the block would be tiny. */
static int choose_rows(const dim *dims, int ndim, const tc_block *block) {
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

static void transfer_strided(const tc_transfer *t, size_t begin, size_t end, size_t bytes,
                             bool stream) {
    tc_block block = {.dst = t->dst,
                      .src = t->src ? t->src : t->dst,
                      .rows = 1,
                      .cols = 1,
                      .size = t->itemsize,
                      .swap_bytes = t->swap_bytes,
                      .stream = stream};
    dim dims[TC_MAX_DIMS];
    int ndim = simplify(t, &block, dims);
    if (end - begin < bytes && !cut(&block, dims, ndim, begin, end, bytes))
        return;
    if (dims[ndim - 1].dst == (ptrdiff_t)block.size && dims[ndim - 1].src == (ptrdiff_t)block.size)
        block.size *= (size_t)dims[--ndim].extent;
    if (ndim) {
        dim cols = dims[--ndim];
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
        (t->src ? tc_active->copy->block : zero_block)(&block);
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

static void transfer_range(const void *job, size_t begin, size_t end) {
    const batch *b = job;
    const tc_transfer *all = b->transfers;
    size_t i = tc_find_item(&all->end, sizeof *all, b->count, begin);
    for (size_t start = i ? all[i - 1].end : 0; i < b->count && start < end; start = all[i++].end) {
        const tc_transfer *t = all + i;
        size_t from = TC_MAX(begin, start) - start, to = TC_MIN(end, t->end) - start;
        ptrdiff_t size = (ptrdiff_t)t->itemsize;
        if (from == to)
            continue;
        if (t->dst_strides || t->src_strides || t->dst_step != size || t->src_step != size ||
            t->swap_bytes || !t->src)
            transfer_strided(t, from, to, t->end - start, b->stream);
        else
            tc_active->copy->run(t->dst + from, t->src + from, to - from, b->stream);
    }
}

void tc_transfer_all(const tc_team *team, size_t count, const tc_transfer *transfers) {
    size_t bytes = count ? transfers[count - 1].end : 0;
    batch b = {transfers, count, tc_streams(bytes)};
    tc_run_ranges(team, bytes, transfer_range, &b);
}
