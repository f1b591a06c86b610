/* Copies spans between a tree's leaves and flat memory. */
#include "span.h"

#include "strided.h"

/* How far ahead leaves are prefetched, since the hardware cannot guess where they are. */
#define LEAVES_AHEAD 16

/* A wide item, such as a string, may be cut between any two of its characters. */
static size_t unit_of(size_t itemsize) {
    return itemsize <= TC_CUT_BYTES ? itemsize : itemsize % 4 ? 1 : 4;
}

size_t tc_cut_at(const tc_layout *layout, size_t position) {
    const size_t total = tc_total_bytes(layout);
    if (!position || position >= total)
        return TC_MIN(position, total);
    const size_t leaf = tc_leaf_at(layout, position);
    return position -
           (position - tc_start_of(layout, leaf)) % unit_of((size_t)layout->itemsizes[leaf]);
}

char *tc_span_address(const tc_layout *layout, const tc_site *sites, size_t begin, size_t end) {
    size_t leaf = tc_leaf_at(layout, begin);
    while ((size_t)layout->ends[leaf] == begin)
        leaf++;
    if (sites[leaf].steps || (size_t)layout->ends[leaf] < end)
        return NULL;
    return sites[leaf].data + (begin - tc_start_of(layout, leaf));
}

/* The copy of a strided leaf. In `axes`, `src` is its stride and `dst` that of the flat memory. */
typedef struct walk {
    tc_axis axes[TC_MAX_DIMS];
    int ndim, swap_bytes;
    size_t unit;
    bool reading;
} walk;

/* Copies `count` whole slices along axis `d`. */
static void copy_slices(const walk *w, int d, size_t count, char *data, char *flat) {
    tc_strided copy;
    tc_begin_strided(&copy, w->reading ? flat : data, w->reading ? data : flat, w->unit,
                     w->swap_bytes, false);
    for (; d < w->ndim; d++) {
        const tc_axis a = w->axes[d];
        copy.axes[copy.ndim++] = w->reading ? a : (tc_axis){a.extent, a.src, a.dst};
    }
    copy.axes[0].extent = (ptrdiff_t)count;
    tc_copy_strided(&copy, 0, 1, 1);
}

/* Copies the bytes `from` to `to` of the array at `data`, whose first axis is `d`: the end of one
 * slice, some whole ones, and the start of another. */
static void copy_part(const walk *w, int d, char *data, size_t from, size_t to, char *flat) {
    const size_t slice_bytes = (size_t)w->axes[d].dst;
    while (from < to) {
        char *slice = data + (ptrdiff_t)(from / slice_bytes) * w->axes[d].src;
        const size_t into = from % slice_bytes, count = into ? 0 : (to - from) / slice_bytes;
        const size_t bytes = count ? count * slice_bytes : TC_MIN(slice_bytes - into, to - from);
        if (count)
            copy_slices(w, d, count, slice, flat);
        else
            copy_part(w, d + 1, slice, into, into + bytes, flat);
        from += bytes, flat += bytes;
    }
}

static void copy_strided(const tc_layout *layout, size_t leaf, tc_site site, size_t from, size_t to,
                         char *flat, bool reading) {
    ptrdiff_t given[TC_MAX_DIMS], strides[TC_MAX_DIMS];
    const tc_array a = tc_array_at(layout, leaf, site, given);
    tc_fill_strides(strides, a.strides, a.ndim, a.shape, (ptrdiff_t)a.itemsize);
    walk w;
    w.ndim = 0, w.swap_bytes = a.swap_bytes, w.unit = unit_of(a.itemsize), w.reading = reading;
    /* At most 62 axes are longer than 1, which leaves room for one within the item. */
    ptrdiff_t bytes = layout->ends[leaf] - (ptrdiff_t)tc_start_of(layout, leaf);
    for (int d = 0; d < a.ndim; d++)
        if (a.shape[d] > 1)
            w.axes[w.ndim++] = (tc_axis){a.shape[d], bytes /= a.shape[d], strides[d]};
    const ptrdiff_t unit = (ptrdiff_t)w.unit;
    w.axes[w.ndim++] = (tc_axis){bytes / unit, unit, unit};
    copy_part(&w, 0, site.data, from, to, flat);
}

static inline void copy_span(const tc_layout *layout, const tc_site *sites, size_t begin,
                             size_t end, char *flat, bool reading) {
    void (*copy)(char *, const char *, size_t, bool) = tc_active->copy->run;
    for (size_t leaf = tc_leaf_at(layout, begin); begin < end; leaf++) {
        const size_t from = begin - tc_start_of(layout, leaf);
        const size_t bytes = TC_MIN(end, (size_t)layout->ends[leaf]) - begin;
        const tc_site site = sites[leaf];
        if (leaf + LEAVES_AHEAD < layout->count)
            __builtin_prefetch(sites[leaf + LEAVES_AHEAD].data);
        if (!bytes)
            continue;
        if (site.steps)
            copy_strided(layout, leaf, site, from, from + bytes, flat, reading);
        else if (reading)
            copy(flat, site.data + from, bytes, false);
        else
            copy(site.data + from, flat, bytes, false);
        begin += bytes, flat += bytes;
    }
}

void tc_read_span(const tc_layout *layout, const tc_site *sites, size_t begin, size_t end,
                  char *flat) {
    copy_span(layout, sites, begin, end, flat, true);
}

void tc_write_span(const tc_layout *layout, const tc_site *sites, size_t begin, size_t end,
                   const char *flat) {
    copy_span(layout, sites, begin, end, (char *)flat, false);
}
