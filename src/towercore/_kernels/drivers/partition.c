#include <stdlib.h>
#include <string.h>

#include "ranges.h"
#include "transfer.h"

typedef struct grid {
    const tc_array *whole, *parts;
    const int *axes;
    const size_t *num_splits;
    int num_axes;
    size_t num_parts, bytes;
    size_t *part_step; /* between neighbours along each cut axis */
    bool splitting, padded, contiguous;
} grid;

static tc_status check_axes(grid *g) {
    uint64_t cut = 0;
    g->num_parts = 1;
    for (int k = g->num_axes - 1; k >= 0; k--) {
        int axis = g->axes[k];
        if (axis < 0 || axis >= g->whole->ndim || cut >> axis & 1 || !g->num_splits[k])
            return TC_INVALID_ARGUMENT;
        cut |= (uint64_t)1 << axis;
        g->part_step[k] = g->num_parts;
        if (__builtin_mul_overflow(g->num_parts, g->num_splits[k], &g->num_parts) ||
            g->num_parts > PTRDIFF_MAX / (1 << 16))
            return TC_TOO_LARGE;
    }
    return TC_OK;
}

static tc_status check_parts(grid *g) {
    const tc_array *whole = g->whole;
    g->contiguous = !whole->strides;
    for (size_t p = 0, count, total = 0; p < g->num_parts; p++) {
        const tc_array *part = g->parts + p;
        tc_status status = tc_count(part, &count);
        if (status)
            return status;
        if (__builtin_add_overflow(total, count * part->itemsize, &total) || total > PTRDIFF_MAX)
            return TC_TOO_LARGE;
        if (part->ndim != whole->ndim || part->itemsize != whole->itemsize)
            return TC_SHAPE_MISMATCH;
        /* Along a cut axis, a part is as long as the first part in its row of the grid. */
        ptrdiff_t expected[TC_MAX_DIMS];
        for (int d = 0; d < whole->ndim; d++)
            expected[d] = whole->shape[d];
        for (int k = 0; k < g->num_axes; k++) {
            size_t first =
                g->num_axes == 1 ? p : p / g->part_step[k] % g->num_splits[k] * g->part_step[k];
            expected[g->axes[k]] = g->parts[first].shape[g->axes[k]];
        }
        for (int d = 0; d < whole->ndim; d++)
            if (part->shape[d] != expected[d])
                return TC_SHAPE_MISMATCH;
        g->contiguous &= !part->strides && !tc_swap_between(part->swap_bytes, whole->swap_bytes);
    }
    for (int k = 0; k < g->num_axes; k++) {
        ptrdiff_t length = 0;
        for (size_t i = 0; i < g->num_splits[k]; i++)
            if (__builtin_add_overflow(length, g->parts[i * g->part_step[k]].shape[g->axes[k]],
                                       &length))
                return TC_TOO_LARGE;
        if (length < whole->shape[g->axes[k]])
            return TC_SHAPE_MISMATCH;
        g->padded |= length > whole->shape[g->axes[k]];
    }
    return TC_OK;
}

/* The bytes of one row, if the array is taken as a matrix whose columns start at `axis`. */
static size_t row_bytes(const tc_array *a, int axis) {
    size_t bytes = a->itemsize;
    for (int d = axis; d < a->ndim; d++)
        bytes *= (size_t)a->shape[d];
    return bytes;
}

/* Past a page, the prefetcher has to start again in any case. */
#define MAX_COLUMN_BYTES 4096
#define PARTS_ON_STACK 16

static bool are_columns(const grid *g) {
    if (g->num_axes != 1 || g->num_parts < 2 || !g->contiguous || g->padded ||
        g->bytes <= row_bytes(g->whole, g->axes[0]))
        return false;
    for (size_t p = 0; p < g->num_parts; p++)
        if (row_bytes(g->parts + p, g->axes[0]) > MAX_COLUMN_BYTES)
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
static tc_status run_narrow(const tc_team *team, const grid *g) {
    char *few_parts[PARTS_ON_STACK], **parts = few_parts;
    size_t few_bytes[PARTS_ON_STACK], *part_bytes = few_bytes;
    if (g->num_parts > PARTS_ON_STACK) {
        if (!(parts = malloc(g->num_parts * (sizeof *parts + sizeof *part_bytes))))
            return TC_NO_MEMORY;
        part_bytes = (size_t *)(parts + g->num_parts);
    }
    for (size_t p = 0; p < g->num_parts; p++) {
        part_bytes[p] = row_bytes(g->parts + p, g->axes[0]);
        parts[p] = part_bytes[p] ? g->parts[p].data : g->whole->data;
    }
    narrow_job job = {{g->whole->data, parts, part_bytes, g->num_parts,
                       row_bytes(g->whole, g->axes[0]), 0, 0, tc_streams(g->bytes)},
                      g->splitting ? tc_active->copy->split : tc_active->copy->join};
    tc_run_ranges(team, g->bytes, narrow_range, &job);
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

static tc_array with_strides(tc_array a, ptrdiff_t *strides) {
    tc_fill_strides(strides, a.strides, a.ndim, a.shape, (ptrdiff_t)a.itemsize);
    a.strides = strides;
    return a;
}

static void add_part(tc_listing *boxes, const grid *g, tc_array whole, tc_array part,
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

static tc_status run_boxes(const tc_team *team, const grid *g) {
    const size_t ndim = (size_t)g->whole->ndim;
    const size_t most = g->num_parts * (1 + (g->padded ? (size_t)g->num_axes : 0));
    /* The strides of each array lie after the boxes' shapes. */
    tc_listing boxes;
    const tc_status status = tc_open_listing(&boxes, most, (most + g->num_parts + 1) * ndim, 2);
    if (status)
        return status;
    ptrdiff_t *strides = boxes.numbers + (4 + ndim) * most, corner[TC_MAX_DIMS];
    const tc_array whole = with_strides(*g->whole, strides);
    memset(corner, 0, (size_t)g->num_axes * sizeof *corner);
    for (size_t p = 0; p < g->num_parts; p++) {
        add_part(&boxes, g, whole, with_strides(g->parts[p], strides += ndim), corner);
        int k = g->num_axes - 1;
        for (; k >= 0 && (p + 1) / g->part_step[k] % g->num_splits[k] == 0; k--)
            corner[k] = 0;
        if (k >= 0)
            corner[k] += g->parts[p].shape[g->axes[k]];
    }
    tc_transfer(team, &boxes.layout, tc_column(&boxes, 0), tc_column(&boxes, 1));
    free(boxes.numbers);
    return TC_OK;
}

static tc_status run(const tc_team *team, const tc_array *whole, int num_axes, const int *axes,
                     const size_t *num_splits, const tc_array *parts, bool splitting) {
    if (!whole || !parts || num_axes < 0 || num_axes > TC_MAX_DIMS ||
        (num_axes && (!axes || !num_splits)))
        return TC_INVALID_ARGUMENT;
    size_t part_step[TC_MAX_DIMS];
    grid g = {.whole = whole,
              .parts = parts,
              .axes = axes,
              .num_splits = num_splits,
              .num_axes = num_axes,
              .part_step = part_step,
              .splitting = splitting};
    tc_status status;
    if ((status = tc_count(whole, &g.bytes)) || (status = check_axes(&g)) ||
        (status = check_parts(&g)))
        return status;
    g.bytes *= whole->itemsize;
    return are_columns(&g) ? run_narrow(team, &g) : run_boxes(team, &g);
}

tc_status tc_partition(const tc_team *team, const tc_array *whole, int num_axes, const int *axes,
                       const size_t *num_splits, const tc_array *parts) {
    return run(team, whole, num_axes, axes, num_splits, parts, true);
}

tc_status tc_unpartition(const tc_team *team, const tc_array *whole, int num_axes, const int *axes,
                         const size_t *num_splits, const tc_array *parts) {
    return run(team, whole, num_axes, axes, num_splits, parts, false);
}
