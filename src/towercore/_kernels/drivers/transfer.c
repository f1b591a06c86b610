#include "transfer.h"

#include "ranges.h"
#include "strided.h"

typedef struct batch {
    const tc_transfer *transfers;
    size_t count;
    bool stream;
} batch;

static void transfer_strided(const tc_transfer *t, size_t begin, size_t end, size_t bytes,
                             bool stream) {
    ptrdiff_t dst[TC_MAX_DIMS], src[TC_MAX_DIMS];
    tc_fill_strides(dst, t->dst_strides, t->ndim, t->shape, t->dst_step);
    tc_fill_strides(src, t->src_strides, t->ndim, t->shape, t->src_step);
    tc_strided copy;
    tc_begin_strided(&copy, t->dst, t->src, t->itemsize, t->swap_bytes, stream);
    for (; copy.ndim < t->ndim; copy.ndim++)
        copy.axes[copy.ndim] = (tc_axis){t->shape[copy.ndim], dst[copy.ndim], src[copy.ndim]};
    tc_copy_strided(&copy, begin, end, bytes);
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
