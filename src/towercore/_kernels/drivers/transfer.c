/* Copies leaves, with each thread taking a range of their bytes. */
#include "transfer.h"

#include "ranges.h"
#include "strided.h"

/* Leaves are prefetched this far ahead, since the hardware cannot guess where they are. */
#define LEAVES_AHEAD 16

typedef struct job {
    tc_layout layout;
    const tc_site *targets, *sources;
    bool stream;
} job;

static void strides_of(const tc_layout *layout, size_t leaf, tc_site site, ptrdiff_t *strides) {
    tc_fill_strides(strides, site.steps ? site.steps->strides : NULL, (int)layout->ndims[leaf],
                    layout->shapes + layout->shape_at[leaf],
                    site.steps ? site.steps->step : layout->itemsizes[leaf]);
}

bool tc_same_site(const tc_layout *layout, size_t leaf, tc_site a, tc_site b) {
    if (a.data != b.data || tc_swap_of(a) != tc_swap_of(b))
        return false;
    if (a.steps == b.steps)
        return true;
    ptrdiff_t first[TC_MAX_DIMS], second[TC_MAX_DIMS];
    strides_of(layout, leaf, a, first);
    strides_of(layout, leaf, b, second);
    for (ptrdiff_t d = 0; d < layout->ndims[leaf]; d++)
        if (layout->shapes[layout->shape_at[leaf] + d] > 1 && first[d] != second[d])
            return false;
    return true;
}

static void copy_strided(const job *j, size_t leaf, size_t begin, size_t end, size_t bytes) {
    const tc_layout *layout = &j->layout;
    const tc_site target = j->targets[leaf], source = j->sources[leaf];
    if (target.data == source.data && tc_same_site(layout, leaf, target, source))
        return;
    const ptrdiff_t *shape = layout->shapes + layout->shape_at[leaf];
    const int swap = source.data ? tc_swap_between(tc_swap_of(target), tc_swap_of(source)) : 0;
    ptrdiff_t dst[TC_MAX_DIMS], src[TC_MAX_DIMS];
    strides_of(layout, leaf, target, dst);
    strides_of(layout, leaf, source, src);
    tc_strided copy;
    tc_begin_strided(&copy, target.data, source.data, (size_t)layout->itemsizes[leaf], swap,
                     j->stream);
    for (; copy.ndim < layout->ndims[leaf]; copy.ndim++)
        copy.axes[copy.ndim] = (tc_axis){shape[copy.ndim], dst[copy.ndim], src[copy.ndim]};
    tc_copy_strided(&copy, begin, end, bytes);
}

static void copy_range(const void *argument, size_t begin, size_t end) {
    const job j = *(const job *)argument;
    void (*copy)(char *, const char *, size_t, bool) = tc_active->copy->run;
    size_t leaf = tc_leaf_at(&j.layout, begin);
    for (size_t start = tc_start_of(&j.layout, leaf), stop; start < end; start = stop, leaf++) {
        stop = (size_t)j.layout.ends[leaf];
        const size_t from = TC_MAX(begin, start) - start, to = TC_MIN(end, stop) - start;
        const tc_site target = j.targets[leaf], source = j.sources[leaf];
        if (leaf + LEAVES_AHEAD < j.layout.count) {
            __builtin_prefetch(j.sources[leaf + LEAVES_AHEAD].data);
            __builtin_prefetch(j.targets[leaf + LEAVES_AHEAD].data, 1);
        }
        if (from == to)
            continue;
        if (target.steps || source.steps || !source.data)
            copy_strided(argument, leaf, from, to, stop - start);
        else if (target.data != source.data)
            copy(target.data + from, source.data + from, to - from, j.stream);
    }
}

void tc_transfer(const tc_team *team, const tc_layout *layout, const tc_site *targets,
                 const tc_site *sources) {
    const size_t bytes = tc_total_bytes(layout);
    tc_run_ranges(team, bytes, copy_range, &(job){*layout, targets, sources, tc_streams(bytes)});
}

void tc_find_spots(const tc_layout *layout, const ptrdiff_t *buffer_of, const ptrdiff_t *offsets,
                   const tc_site *buffers, tc_site *spots) {
    const ptrdiff_t *itemsizes = layout->itemsizes;
    for (size_t leaf = 0, count = layout->count; leaf < count; leaf++) {
        tc_site spot = {NULL, NULL};
        if (buffer_of[leaf] >= 0 && (spot = buffers[buffer_of[leaf]]).data)
            spot.data += offsets[leaf] * (spot.steps ? spot.steps->step : itemsizes[leaf]);
        spots[leaf] = spot;
    }
}
