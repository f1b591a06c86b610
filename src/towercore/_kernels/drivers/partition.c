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
        if (__builtin_add_overflow(total, count * part->itemsize, &total))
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
        g->contiguous &= !part->strides && !tc_swap_between(part, whole);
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

typedef struct transfer_list {
    tc_transfer *items;
    ptrdiff_t *numbers; /* free room for shapes and strides */
    size_t count, bytes;
} transfer_list;

/* Adds the copy of a box of `shape`, whose two corners are `offset` bytes into their arrays. */
static void add(transfer_list *list, const ptrdiff_t *shape, const tc_array *dst,
                ptrdiff_t dst_offset, const tc_array *src, ptrdiff_t src_offset) {
    size_t bytes = dst->itemsize;
    for (int d = 0; d < dst->ndim; d++)
        bytes *= (size_t)(list->numbers[d] = shape[d]);
    if (!bytes)
        return;
    list->items[list->count++] = (tc_transfer){
        .dst = (char *)dst->data + dst_offset,
        .src = src ? (const char *)src->data + src_offset : NULL,
        .shape = list->numbers,
        .dst_strides = dst->strides,
        .src_strides = src ? src->strides : NULL,
        .itemsize = dst->itemsize,
        .end = list->bytes += bytes,
        .ndim = dst->ndim,
        .swap_bytes = src ? tc_swap_between(dst, src) : 0,
    };
    list->numbers += dst->ndim;
}

static tc_array with_strides(transfer_list *list, const tc_array *a) {
    tc_array result = *a;
    tc_fill_strides(list->numbers, a->strides, a->ndim, a->shape, (ptrdiff_t)a->itemsize);
    result.strides = list->numbers;
    list->numbers += a->ndim;
    return result;
}

static void add_part(transfer_list *list, const grid *g, const tc_array *whole, size_t p,
                     const ptrdiff_t *corner) {
    tc_array part = with_strides(list, g->parts + p);
    ptrdiff_t shape[TC_MAX_DIMS], offset = 0;
    for (int d = 0; d < part.ndim; d++)
        shape[d] = part.shape[d];
    for (int k = 0; k < g->num_axes; k++) {
        int axis = g->axes[k];
        ptrdiff_t start = TC_MIN(corner[k], whole->shape[axis]);
        ptrdiff_t inside = TC_MIN(shape[axis], whole->shape[axis] - start);
        shape[axis] -= inside;
        if (g->splitting && shape[axis])
            add(list, shape, &part, inside * part.strides[axis], NULL, 0);
        shape[axis] = inside;
        offset += start * whole->strides[axis];
    }
    if (g->splitting)
        add(list, shape, &part, 0, whole, offset);
    else
        add(list, shape, whole, offset, &part, 0);
}

static tc_status run_transfers(const tc_team *team, const grid *g) {
    size_t per_part = 1 + (g->padded ? (size_t)g->num_axes : 0), most = g->num_parts * per_part;
    size_t numbers = (most + g->num_parts + 1) * (size_t)g->whole->ndim;
    tc_transfer *items = malloc(most * sizeof *items + numbers * sizeof(ptrdiff_t));
    if (!items)
        return TC_NO_MEMORY;
    transfer_list list = {items, (ptrdiff_t *)(items + most), 0, 0};
    tc_array whole = with_strides(&list, g->whole);
    ptrdiff_t corner[TC_MAX_DIMS];
    memset(corner, 0, (size_t)g->num_axes * sizeof *corner);
    for (size_t p = 0; p < g->num_parts; p++) {
        add_part(&list, g, &whole, p, corner);
        int k = g->num_axes - 1;
        for (; k >= 0 && (p + 1) / g->part_step[k] % g->num_splits[k] == 0; k--)
            corner[k] = 0;
        if (k >= 0)
            corner[k] += g->parts[p].shape[g->axes[k]];
    }
    tc_transfer_all(team, list.count, items);
    free(items);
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
    return are_columns(&g) ? run_narrow(team, &g) : run_transfers(team, &g);
}

tc_status tc_partition(const tc_team *team, const tc_array *whole, int num_axes, const int *axes,
                       const size_t *num_splits, const tc_array *parts) {
    return run(team, whole, num_axes, axes, num_splits, parts, true);
}

tc_status tc_unpartition(const tc_team *team, const tc_array *whole, int num_axes, const int *axes,
                         const size_t *num_splits, const tc_array *parts) {
    return run(team, whole, num_axes, axes, num_splits, parts, false);
}
