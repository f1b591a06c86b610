/* Runs a partition as a list of copies of boxes, or for narrow columns in one pass. */
#include "partition.h"

#include <stdlib.h>
#include <string.h>

#include "ranges.h"
#include "transfer.h"

static bool is_padded(const tc_grid *g) {
    return tc_total_bytes(g->parts) != tc_total_bytes(g->whole);
}

/* The bytes of one row, if a leaf is taken as a matrix whose columns start at `axis`. */
static size_t row_bytes(const tc_layout *layout, size_t leaf, int axis) {
    size_t bytes = (size_t)layout->itemsizes[leaf];
    for (ptrdiff_t d = axis; d < layout->ndims[leaf]; d++)
        bytes *= (size_t)layout->shapes[layout->shape_at[leaf] + d];
    return bytes;
}

static bool is_contiguous(const tc_layout *layout, size_t leaf, tc_site site) {
    return !site.steps || (!site.steps->strides && site.steps->step == layout->itemsizes[leaf]);
}

/* One pass gains nothing for wider columns, since the prefetcher starts again at each page. */
#define MAX_COLUMN_BYTES 4096
#define PARTS_ON_STACK 16

/* Whether the parts are narrow columns of one matrix, with all arrays contiguous. */
static bool are_columns(const tc_grid *g) {
    if (g->num_axes != 1 || g->parts->count < 2 || is_padded(g) ||
        !is_contiguous(g->whole, 0, *g->whole_site) ||
        tc_total_bytes(g->whole) <= row_bytes(g->whole, 0, g->axes[0]))
        return false;
    for (size_t p = 0; p < g->parts->count; p++)
        if (!is_contiguous(g->parts, p, g->part_sites[p]) ||
            tc_swap_of(g->part_sites[p]) != tc_swap_of(*g->whole_site) ||
            row_bytes(g->parts, p, g->axes[0]) > MAX_COLUMN_BYTES)
            return false;
    return true;
}

typedef struct narrow_job {
    tc_columns columns;
    void (*loop)(const tc_columns *);
} narrow_job;

static void narrow_range(const void *job, size_t begin, size_t end) {
    const narrow_job *j = job;
    tc_columns columns = j->columns;
    columns.begin = begin / columns.row_bytes;
    columns.end = end / columns.row_bytes;
    j->loop(&columns);
}

/* Narrow parts share cache lines and pages, so all are served in one pass over the whole. */
static tc_status run_narrow(const tc_team *team, const tc_grid *g) {
    const size_t count = g->parts->count, bytes = tc_total_bytes(g->whole);
    char *whole = g->whole_site->data, *few_parts[PARTS_ON_STACK], **parts = few_parts;
    size_t few_bytes[PARTS_ON_STACK], *part_bytes = few_bytes, width = 0;
    if (count > PARTS_ON_STACK) {
        if (!(parts = malloc(count * (sizeof *parts + sizeof *part_bytes))))
            return TC_NO_MEMORY;
        part_bytes = (size_t *)(parts + count);
    }
    for (size_t p = 0; p < count; p++) {
        width += part_bytes[p] = row_bytes(g->parts, p, g->axes[0]);
        parts[p] = part_bytes[p] ? g->part_sites[p].data : whole;
    }
    narrow_job job = {{whole, parts, part_bytes, count, width, 0, 0, tc_streams(bytes)},
                      g->splitting ? tc_active->copy->split : tc_active->copy->join};
    tc_run_ranges(team, bytes, narrow_range, &job);
    if (parts != few_parts)
        free(parts);
    return TC_OK;
}

/* Adds the copy of a box of `shape`, whose two corners are `offset` bytes into their arrays. With
 * no `src`, it writes zeros. */
static void add_box(tc_listing *boxes, const ptrdiff_t *shape, tc_array dst, ptrdiff_t dst_offset,
                    const tc_array *src, ptrdiff_t src_offset) {
    const size_t box = boxes->layout.count;
    for (int d = 0; d < dst.ndim; d++)
        if (!shape[d] || !dst.itemsize)
            return;
    tc_array from = src ? *src : (tc_array){.ndim = -1};
    dst.shape = shape;
    dst.data = (char *)dst.data + dst_offset;
    from.data = src ? (char *)from.data + src_offset : NULL;
    tc_list_leaf(boxes, &dst);
    tc_list_site(boxes, 0, box, &dst);
    tc_list_site(boxes, 1, box, &from);
}

static tc_array with_strides(const tc_layout *layout, size_t leaf, tc_site site,
                             ptrdiff_t *strides) {
    tc_array a = tc_array_at(layout, leaf, site, strides);
    tc_fill_strides(strides, a.strides, a.ndim, a.shape, (ptrdiff_t)a.itemsize);
    a.strides = strides;
    return a;
}

/* Adds the boxes of the part at `corner`: its values, and when splitting, its padding. */
static void add_part(tc_listing *boxes, const tc_grid *g, tc_array whole, tc_array part,
                     const ptrdiff_t *corner) {
    ptrdiff_t shape[TC_MAX_DIMS], offset = 0;
    for (int d = 0; d < part.ndim; d++)
        shape[d] = part.shape[d];
    for (int k = 0; k < g->num_axes; k++) {
        int axis = g->axes[k];
        ptrdiff_t start = TC_MIN(corner[k], whole.shape[axis]);
        ptrdiff_t inside = TC_MIN(shape[axis], whole.shape[axis] - start);
        shape[axis] -= inside;
        if (g->splitting)
            add_box(boxes, shape, part, inside * part.strides[axis], NULL, 0);
        shape[axis] = inside;
        offset += start * whole.strides[axis];
    }
    if (g->splitting)
        add_box(boxes, shape, part, 0, &whole, offset);
    else
        add_box(boxes, shape, whole, offset, &part, 0);
}

static tc_status run_boxes(const tc_team *team, const tc_grid *g) {
    const size_t ndim = (size_t)g->whole->ndims[0], count = g->parts->count;
    const size_t most = count * (1 + (is_padded(g) ? (size_t)g->num_axes : 0));
    /* The strides of each array lie after the boxes' shapes. */
    tc_listing boxes;
    const tc_status status = tc_open_listing(&boxes, most, (most + count + 1) * ndim, 2);
    if (status)
        return status;
    ptrdiff_t *strides = boxes.numbers + (4 + ndim) * most, corner[TC_MAX_DIMS];
    size_t index[TC_MAX_DIMS];
    const tc_array whole = with_strides(g->whole, 0, *g->whole_site, strides);
    memset(corner, 0, (size_t)g->num_axes * sizeof *corner);
    memset(index, 0, (size_t)g->num_axes * sizeof *index);
    for (size_t p = 0; p < count; p++) {
        const tc_array part = with_strides(g->parts, p, g->part_sites[p], strides += ndim);
        add_part(&boxes, g, whole, part, corner);
        int k = g->num_axes - 1;
        for (; k >= 0 && ++index[k] == g->num_splits[k]; k--)
            corner[k] = 0, index[k] = 0;
        if (k >= 0)
            corner[k] += part.shape[g->axes[k]];
    }
    tc_transfer(team, &boxes.layout, tc_column(&boxes, 0), tc_column(&boxes, 1));
    free(boxes.numbers);
    return TC_OK;
}

tc_status tc_run_grid(const tc_team *team, const tc_grid *grid) {
    return are_columns(grid) ? run_narrow(team, grid) : run_boxes(team, grid);
}
