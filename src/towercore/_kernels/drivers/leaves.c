/* Builds a layout and its sites from arrays that C code describes. */
#include "leaves.h"

#include <stdlib.h>

tc_status tc_open_listing(tc_listing *l, size_t capacity, size_t num_dims, size_t num_columns) {
    size_t num_sites;
    l->numbers = NULL;
    if (__builtin_mul_overflow(capacity, num_columns, &num_sites) || num_sites > PTRDIFF_MAX / 1024)
        return TC_TOO_LARGE;
    const size_t num_numbers = 4 * capacity + num_dims + 1;
    ptrdiff_t *n =
        malloc(num_numbers * sizeof *n + num_sites * (sizeof(tc_site) + sizeof(tc_steps)));
    if (!n)
        return TC_NO_MEMORY;
    tc_site *sites = (tc_site *)(n + num_numbers);
    *l = (tc_listing){{0, n, n + capacity, n + 2 * capacity, n + 3 * capacity, n + 4 * capacity},
                      capacity,
                      0,
                      n,
                      sites,
                      (tc_steps *)(sites + num_sites)};
    return TC_OK;
}

tc_status tc_list_leaf(tc_listing *l, const tc_array *model) {
    const size_t leaf = l->layout.count++, capacity = l->capacity;
    ptrdiff_t bytes = (ptrdiff_t)model->itemsize;
    l->numbers[capacity + leaf] = bytes;
    l->numbers[2 * capacity + leaf] = model->ndim;
    l->numbers[3 * capacity + leaf] = (ptrdiff_t)l->dims_used;
    for (int d = 0; d < model->ndim; d++)
        bytes *= l->numbers[4 * capacity + l->dims_used++] = model->shape[d];
    const ptrdiff_t start = (ptrdiff_t)tc_start_of(&l->layout, leaf);
    return __builtin_add_overflow(start, bytes, l->numbers + leaf) ? TC_TOO_LARGE : TC_OK;
}

void tc_list_site(tc_listing *l, size_t column, size_t leaf, const tc_array *a) {
    const size_t at = column * l->capacity + leaf;
    /* No type needs more alignment than the largest power of two, up to 16, in its size. */
    const size_t size = a->itemsize | 16, alignment = size & -size;
    const bool is_dense = !a->strides || (a->ndim == 1 && a->strides[0] == (ptrdiff_t)a->itemsize);
    const bool is_simple = is_dense && !a->swap_bytes && (uintptr_t)a->data % alignment == 0;
    l->steps[at] = a->strides && a->ndim == 1
                       ? (tc_steps){NULL, a->strides[0], a->swap_bytes}
                       : (tc_steps){a->strides, (ptrdiff_t)a->itemsize, a->swap_bytes};
    l->sites[at] = (tc_site){a->ndim < 0 ? NULL : a->data, is_simple ? NULL : l->steps + at};
}
